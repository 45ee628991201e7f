"""Times alternatives in turns, so that drift in the machine's speed reaches all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def seconds(fn: Callable[[], Any]) -> float:
    start = time.perf_counter()
    result = fn()
    if not isinstance(result, np.ndarray):  # It is ready, and asking takes microseconds.
        jax.block_until_ready(result)
    return time.perf_counter() - start


def medians(*fns: Callable[[], Any], rounds: int) -> list[float]:
    """The median time of each function, after one call that is not counted."""
    times: list[list[float]] = [[] for _ in fns]
    for turn in range(rounds + 1):
        for i in range(len(fns))[:: 1 if turn % 2 else -1]:
            times[i].append(seconds(fns[i]))
    return [statistics.median(each[1:]) for each in times]
