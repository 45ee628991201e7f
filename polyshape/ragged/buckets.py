"""The buckets of a batch. They follow from its sizes alone, so all workers choose alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from polyshape.bucketing.policies import Policy, as_policy, power_of_two, two_bit
from polyshape.inputs.dim import Dim
from polyshape.inputs.options import check_names
from polyshape.inputs.ragged import Room
from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.types import Array

_DOUBLING = power_of_two()
_LONGEST = power_of_two(min=8)
# From 16 on these are multiples of 8, so that most meshes divide them.
_ROWS = two_bit(min=16)
# Where lanes would be this much larger than the rows, finer rows save little and cost compiles.
_SPARSE = 4


def choose_rooms(
    dims: Mapping[str, Dim], sizes: Mapping[str, Array], buckets: Any, shards: int
) -> tuple[dict[str, Dim], dict[str, Room]]:
    """The dimensions, with a list's last entry as a default max, and the buckets of each."""
    policies = _policies(buckets, dims)
    blocks = {name: each.reshape(shards, -1) for name, each in sizes.items()}
    totals = {name: int(each.sum(1, dtype="int64").max()) for name, each in blocks.items()}
    most = {name: int(each.max()) for name, each in sizes.items()}
    limited, rooms = dict(dims), {}
    for name, dim in dims.items():
        block, policy = blocks[name].shape[1], policies.get(name)
        if policy is None:
            means = {n: _DOUBLING(-(-total // block)) for n, total in totals.items()}
            longest = _default_longest(name, most, means)
        else:
            longest = policy(most[name])
            if policy.last is not None and not dim.bounded:
                limited[name] = dataclasses.replace(dim, max=policy.last)
        longest = max(min(longest, dim.high), 1)
        total, policy = max(totals[name], 1), policies.get(f"sum({name})", policy)
        if policy is None:
            is_sparse = block * longest >= _SPARSE * _DOUBLING(total)
            rows = _ROWS(_DOUBLING(total) if is_sparse else total)
        elif policy.last is None or total <= policy.last or f"sum({name})" in policies:
            rows = policy(total)
        else:
            rows = policy.last * _DOUBLING(-(-total // policy.last))
        if rows > INT32_MAX:
            raise ShapeError(
                f"The sizes of {name} add up to {total}, whose bucket is past int32.",
                Suggestion("stack fewer examples."),
            )
        rooms[name] = Room(block, longest, rows)
    return limited, rooms


def _default_longest(name: str, most: Mapping[str, int], means: Mapping[str, int]) -> int:
    """A graph with many nodes has many edges. So uneven dimensions go up a bucket together."""
    skews = {other: _DOUBLING(most[other]) // means[other] for other in most}
    follows = skews[name] > 1 and max(skews.values()) > skews[name]
    return _LONGEST(most[name] * (2 if follows else 1))


def _policies(buckets: Any, dims: Mapping[str, Dim]) -> dict[str, Policy]:
    if not isinstance(buckets, Mapping):
        return {} if buckets is None else dict.fromkeys(dims, as_policy(buckets))
    sums = {f"sum({name})" for name in dims}
    check_names("buckets", (key for key in buckets if key not in sums), dims)
    return {key: as_policy(policy) for key, policy in buckets.items()}
