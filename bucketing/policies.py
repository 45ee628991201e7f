"""Bucket policies: the size that a dimension is padded to."""

from __future__ import annotations

import bisect
import dataclasses
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.errors import ShapeError, SpecError, Suggestion


def checked_int(value: Any, what: str, least: int) -> int:
    """`value` as an int from `least` to int32's limit, or a `SpecError` about `what`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise SpecError(f"{what} must be an integer; got {value!r}.")
    if not least <= value <= INT32_MAX:
        raise SpecError(f"{what} must be from {least} to {INT32_MAX}; got {value}.")
    return int(value)


@dataclasses.dataclass(frozen=True)
class Policy:
    """Maps a size to its bucket: `policy(17)`. Made by the functions of `ps.buckets`."""

    kind: str
    values: tuple[int, ...] = ()

    def __call__(self, size: int) -> int:
        size = operator.index(size)
        if size < 0:
            raise ShapeError(f"A size cannot be negative; got {size}.")
        if self.kind == "exact":
            return size
        if self.kind == "list":
            if size > self.values[-1]:
                raise ShapeError(
                    f"The size {size} is past the last bucket, {self.values[-1]}.",
                    Suggestion("add a larger bucket."),
                )
            return self.values[bisect.bisect_left(self.values, size)]
        (least,) = self.values
        if size <= least:
            return least
        top = 1 << (size - 1).bit_length()
        step = {"linear": least, "power_of_two": top, "two_bit": max(top // 4, 1)}[self.kind]
        return -(-size // step) * step

    @property
    def last(self) -> int | None:
        """The last entry of a list."""
        return self.values[-1] if self.kind == "list" else None

    def capped(self, size: int, high: int) -> int:
        """The bucket for `size`, where `high` is the last bucket."""
        return high if size > (self.last or size) else min(self(size), high)

    def between(self, low: int, high: int) -> Iterator[int]:
        """The buckets of the sizes from `low` to `high`."""
        while low <= high:
            bucket = self.capped(low, high)
            yield bucket
            low = bucket + 1

    def __repr__(self) -> str:
        if self.kind == "list":
            return str(list(self.values))
        keyword = "" if self.kind == "linear" else "min="
        return f"{self.kind}({''.join(f'{keyword}{v}' for v in self.values)})"


def power_of_two(min: int = 1) -> Policy:
    """1, 2, 4, 8, ...: the fewest compiles. Sizes up to `min` share one bucket."""
    return Policy("power_of_two", (checked_int(min, "power_of_two's min", 1),))


def two_bit(min: int = 1) -> Policy:
    """1, 2, 3, 4, 6, 8, 12, 16, ...: under a third of a bucket is padding."""
    return Policy("two_bit", (checked_int(min, "two_bit's min", 1),))


def linear(step: int) -> Policy:
    """The multiples of `step`."""
    return Policy("linear", (checked_int(step, "linear's step", 1),))


def exact() -> Policy:
    """No padding: one compile per size."""
    return Policy("exact")


def as_policy(value: Any) -> Policy:
    """A policy, from a policy or a list of sizes."""
    if isinstance(value, Policy):
        return value
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict):
        sizes = sorted({checked_int(size, "A bucket", 1) for size in value})
        if sizes:
            return Policy("list", tuple(sizes))
    raise SpecError(
        f"{value!r} is not a bucket policy.",
        Suggestion(
            "use ps.buckets.power_of_two(), two_bit(), linear(step), exact(), or a list of sizes."
        ),
    )


def restore(kind: str, values: list[int]) -> Policy:
    """The policy with these fields, checked as if a user had made it."""
    makers: dict[str, Any] = {f.__name__: f for f in (power_of_two, two_bit, linear, exact)}
    policy: Policy = as_policy(values) if kind == "list" else makers[kind](*values)
    return policy
