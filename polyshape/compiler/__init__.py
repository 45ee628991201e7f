"""Turns traces into programs. `pipeline.py` lists the passes."""
