"""The check: a symbolic trace is a guess, and is used only where a trace at real ints agrees.

`runs.py` decides when the function runs, and `samples.py` at which sizes. `truth.py` compares two
traces, by the numbers that `numbering.py` gives their values.
"""
