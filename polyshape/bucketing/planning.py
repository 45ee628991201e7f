"""The best buckets for observed traffic."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from polyshape.bucketing.policies import Policy, checked_int
from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.types import Array

MAX_RECORDED = 4096
# The table of choices has a row per bucket and a column per distinct size.
MAX_TABLE = 50_000_000
Cost = Callable[[int], float]


def histogram(observed: Iterable[int] | Mapping[int, int]) -> tuple[Array, Array]:
    """The distinct sizes in order, and how often each occurs. 0 counts as 1, the least bucket."""
    if not isinstance(observed, Iterable) or isinstance(observed, str | bytes):
        raise SpecError(f"The observed sizes must be a list or a dict of counts; got {observed!r}.")
    try:
        sizes = np.asarray(observed if hasattr(observed, "dtype") else list(observed))
    except ValueError:
        raise SpecError(
            "The observed sizes must be a flat list; they hold lists.",
            Suggestion("pass the length of each."),
        ) from None
    if not sizes.size:
        raise SpecError("There are no observed sizes.", Suggestion("pass at least one."))
    if sizes.ndim != 1:
        raise SpecError(
            f"The observed sizes must be a flat list; they have shape {sizes.shape}.",
            Suggestion("plan each dimension by itself."),
        )
    if sizes.dtype.kind not in "iu" or sizes.min() < 0 or sizes.max() > INT32_MAX:
        for i, size in enumerate(sizes.tolist()):
            whole = isinstance(size, float) and size.is_integer()
            checked_int(int(size) if whole else size, f"Observed size number {i}", 0)
    distinct, index = np.unique(np.maximum(sizes.astype(np.int64), 1), return_inverse=True)
    weights = None
    if isinstance(observed, Mapping):
        weights = np.array(list(observed.values()))
        if weights.dtype.kind not in "iuf" or not np.all(np.isfinite(weights) & (weights >= 0)):
            raise SpecError("The count of each observed size must be a number, 0 or more.")
    return distinct, np.bincount(index, weights).astype(np.float64)


def _costs(sizes: Array, cost: Cost | None) -> Array:
    if cost is not None and not callable(cost):
        raise SpecError(f"cost must be a function of a bucket's size; got {cost!r}.")
    costs = np.array(sizes if cost is None else [cost(size) for size in sizes.tolist()], np.float64)
    if costs.shape != sizes.shape or not np.isfinite(costs).all():
        raise SpecError("cost must return one finite number for each size.")
    return costs


def _add_bucket(before: Array, calls: Array, costs: Array) -> tuple[Array, Array]:
    """For each j, the least `before[i] + costs[j] * (calls[j + 1] - calls[i])` over i <= j, and i.

    As costs do not fall, the best i never falls either. So the middle j of a range bounds the
    search on both its sides, and all ranges of one depth are searched in one array operation.
    """
    best, choice = np.empty(len(costs)), np.empty(len(costs), np.int32)
    first, last = np.array([0]), np.array([len(costs) - 1])
    low, high = first, last
    while len(first):
        middle = (first + last) // 2
        widths = np.minimum(high, middle) - low + 1
        starts = np.cumsum(widths) - widths
        i = np.arange(widths.sum()) + np.repeat(low - starts, widths)
        values = before[i] - np.repeat(costs[middle], widths) * calls[i]
        least = np.minimum.reduceat(values, starts)
        hits = np.flatnonzero(values == np.repeat(least, widths))
        choice[middle] = picked = i[hits[np.searchsorted(hits, starts)]]
        best[middle] = least + costs[middle] * calls[middle + 1]
        halves = np.hstack([(first, middle - 1, low, picked), (middle + 1, last, picked, high)])
        first, last, low, high = halves[:, halves[0] <= halves[1]]
    return best, choice


def plans(
    observed: Iterable[int] | Mapping[int, int], count: int, cost: Cost | None = None
) -> list[tuple[Policy, float]]:
    """The best policy, and its total cost, for each number of buckets from 1 to `count`."""
    count = checked_int(count, "The number of buckets", 1)
    sizes, counts = histogram(observed)
    costs = _costs(sizes, cost)
    calls = np.concatenate([[0], np.cumsum(counts)])
    # A size that costs more than a larger one is never the better bucket.
    useful = np.append(costs[:-1] < np.minimum.accumulate(costs[::-1])[::-1][1:], True)
    sizes, costs, calls = sizes[useful], costs[useful], np.append(0, calls[1:][useful])
    count = min(count, len(sizes))
    if count * len(sizes) > MAX_TABLE:
        raise SpecError(
            f"{count} buckets for {len(sizes)} distinct sizes is past the limit of {MAX_TABLE} "
            "for their product.",
            Suggestion("ask for fewer buckets, or round the sizes up first."),
        )
    best, choices = costs * calls[1:], [np.zeros(len(sizes), np.int32)]
    found = []
    while True:
        edges, end = [], len(sizes)
        for choice in reversed(choices):
            if end:
                edges.append(int(sizes[end - 1]))
                end = choice[end - 1]
        found.append((Policy("list", tuple(edges[::-1])), float(best[-1])))
        if len(found) == count:
            return found
        best, choice = _add_bucket(np.append(0, best), calls, costs)
        choices.append(choice)


def plan(
    observed_sizes: Iterable[int] | Mapping[int, int], count: int, cost: Cost | None = None
) -> Policy:
    """At most `count` buckets that serve the observed sizes at the least total cost.

    Args:
        observed_sizes: Sizes, or a dict from size to count, such as `model.observed["seq"]`.
        count: How many compiles to allow.
        cost: The cost of one call at a bucket's size. Default: the size.
    """
    return plans(observed_sizes, count, cost)[-1][0]


class Recorder:
    """Counts sizes in bounded memory: past `MAX_RECORDED` distinct ones, it rounds them up."""

    def __init__(self) -> None:
        self._counts: collections.Counter[int] = collections.Counter()
        self._bits = 32
        self._largest = 0
        self._lock = threading.Lock()

    def add(self, size: int, count: int) -> None:
        with self._lock:
            self._largest = max(self._largest, size)
            self._counts[self._rounded(size)] += count
            while len(self._counts) > MAX_RECORDED:
                self._bits -= 1
                finer, self._counts = self._counts, collections.Counter()
                for seen, times in finer.items():
                    self._counts[self._rounded(seen)] += times

    def counts(self) -> dict[int, int]:
        found: collections.Counter[int] = collections.Counter()
        with self._lock:
            for size, count in sorted(self._counts.items()):
                found[min(size, self._largest)] += count
        return dict(found)

    def _rounded(self, size: int) -> int:
        step = 1 << max(size.bit_length() - self._bits, 0)
        return -(-size // step) * step
