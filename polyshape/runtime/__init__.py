"""Runs a call: pick a variant and an executable, pad, run, crop."""
