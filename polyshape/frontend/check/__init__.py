"""The check: a symbolic trace is a guess, and is used only where a trace at real ints agrees.

`checker.py` asks `runs.py` for traces, at the sizes from `samples.py`. `truth.py` compares two, by
the numbers that `numbering.py` gives their values.
"""
