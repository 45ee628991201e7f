"""Bucket policies: the size that a dimension is padded to."""

from __future__ import annotations

import bisect
import dataclasses
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.errors import ShapeError, SpecError, Suggestion


class NoBucket(ShapeError):
    """Each size is valid, but no bucket holds them together."""


def checked_int(value: object, what: str, least: int) -> int:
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
    per: str | None = None

    def __call__(self, size: int) -> int:
        size = operator.index(size)
        if size < 0:
            raise ShapeError(f"A size cannot be negative; got {size}.")
        if self.kind == "exact":
            return size
        if self.kind == "budget":
            raise SpecError(
                f"{self} has no buckets of its own: they follow those of {self.per!r}.",
                Suggestion("use another policy for a dimension whose buckets are fixed at export."),
            )
        if self.last is not None:
            if size > self.last:
                raise ShapeError(
                    f"The size {size} is past the last bucket, {self.last}.",
                    Suggestion("add a larger bucket."),
                )
            listed = sorted(self.values)
            return listed[bisect.bisect_left(listed, size)]
        (least,) = self.values
        if size <= least:
            return least
        if self.kind == "power_of_four":
            return least << 2 * -(-((size - 1) // least).bit_length() // 2)
        top = 1 << (size - 1).bit_length()
        steps = {"linear": least, "power_of_two": top, "two_bit": top // 4, "three_bit": top // 8}
        step = max(steps[self.kind], 1)
        return -(-size // step) * step

    @property
    def last(self) -> int | None:
        """The last entry of a list."""
        return max(self.values) if self.kind in ("list", "joint") else None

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
        if self.kind == "joint":
            return f"joint({list(self.values)})"
        if self.kind == "budget":
            return f"budget({self.values[0]}, per={self.per!r})"
        keyword = "" if self.kind == "linear" else "min="
        return f"{self.kind}({''.join(f'{keyword}{v}' for v in self.values)})"


def power_of_four(min: int = 2) -> Policy:
    """2, 8, 32, 128, ...: `min`, times 4 each time. It suits a model that runs in the kernels."""
    return Policy("power_of_four", (checked_int(min, "power_of_four's min", 1),))


def power_of_two(min: int = 1) -> Policy:
    """1, 2, 4, 8, ...: few compiles. Sizes up to `min` share one bucket."""
    return Policy("power_of_two", (checked_int(min, "power_of_two's min", 1),))


def two_bit(min: int = 1) -> Policy:
    """1, 2, 3, 4, 6, 8, 12, 16, ...: under a third of a bucket is padding."""
    return Policy("two_bit", (checked_int(min, "two_bit's min", 1),))


def three_bit(min: int = 1) -> Policy:
    """1 to 8, 10, 12, 14, 16, 20, ...: under a fifth of a bucket is padding."""
    return Policy("three_bit", (checked_int(min, "three_bit's min", 1),))


def linear(step: int) -> Policy:
    """The multiples of `step`."""
    return Policy("linear", (checked_int(step, "linear's step", 1),))


def exact() -> Policy:
    """No padding: one compile per size."""
    return Policy("exact")


def budget(elements: int, per: str) -> Policy:
    """One bucket for each bucket of the dimension `per`: `elements` divided by it.

    With `{"batch": budget(4096, per="seq")}`, a `seq` bucket of 128 has a batch of 32.
    """
    if not isinstance(per, str):
        raise SpecError(f"budget's per must name a dimension; got {per!r}.")
    return Policy("budget", (checked_int(elements, "budget's elements", 1),), per)


def joint(points: Iterable[Mapping[str, int]]) -> dict[str, Policy]:
    """The only combinations of buckets, such as `[{"batch": 32, "seq": 16}, ...]`.

    A call takes the smallest that holds it. Add other dimensions' policies to the result with `|`.
    """
    listed = list(points) if isinstance(points, Iterable) else []
    if not listed or not all(
        isinstance(p, Mapping) and p and p.keys() == listed[0].keys() for p in listed
    ):
        raise SpecError(
            f"joint needs dicts of sizes that all name the same dimensions; got {points!r}.",
            Suggestion('write [{"batch": 32, "seq": 16}, {"batch": 4, "seq": 128}].'),
        )
    return {
        name: Policy("joint", tuple(checked_int(p[name], f"A bucket of {name}", 1) for p in listed))
        for name in listed[0]
    }


def choose(
    policies: Mapping[str, Policy], highs: Mapping[str, int], sizes: Mapping[str, int]
) -> dict[str, int]:
    """The bucket of each dimension in `sizes`."""
    chosen = {
        name: policies[name].capped(size, highs[name])
        for name, size in sizes.items()
        if policies[name].kind not in ("joint", "budget")
    }
    if tied := [name for name in sizes if policies[name].kind == "joint"]:
        points = zip(*(policies[name].values for name in tied), strict=True)
        fitting = [p for p in points if all(sizes[n] <= b for n, b in zip(tied, p, strict=True))]
        if not fitting:
            raise NoBucket(
                f"No joint bucket holds {', '.join(f'{n}={sizes[n]}' for n in tied)}.",
                Suggestion("add a bucket, or send smaller requests."),
            )
        best = zip(tied, min(fitting, key=math.prod), strict=True)
        chosen |= {name: min(bucket, highs[name]) for name, bucket in best}
    for name, size in sizes.items():
        policy = policies[name]
        if policy.per is not None:
            length = chosen[policy.per]
            chosen[name] = min(policy.values[0] // max(length, 1), highs[name])
            if size > chosen[name]:
                raise NoBucket(
                    f"{name}={size} is past its budget: {policy.values[0]} elements leave "
                    f"{chosen[name]} where {policy.per} is padded to {length}.",
                    Suggestion("raise the budget, or send smaller requests."),
                )
    return {name: chosen[name] for name in sizes}


def as_policy(value: object) -> Policy:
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
            "use ps.buckets.power_of_two(), two_bit(), three_bit(), linear(step), exact(), or a "
            "list of sizes."
        ),
    )


def restore(kind: str, values: list[int], per: str | None) -> Policy:
    """The policy with these fields, checked as if a user had made it."""
    if kind == "joint":
        return joint({"": value} for value in values)[""]
    if kind == "budget":
        return budget(values[0], per)  # type: ignore[arg-type]
    makers: dict[str, Any] = {
        f.__name__: f for f in (power_of_four, power_of_two, two_bit, three_bit, linear, exact)
    }
    policy: Policy = as_policy(values) if kind == "list" else makers[kind](*values)
    return policy
