"""Turns a function into a `Trace`."""
