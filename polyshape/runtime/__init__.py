"""Serves calls. One goes through `method.py`, `runner.py`, `store.py` and `launch.py`."""
