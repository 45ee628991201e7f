"""Packs the weights of a `ps.jit` function once they have proved not to change.

A `jax.Array` that comes a second time is packed, and the copy lives as long as it does. A vector of
flags tells the kernels which weights are, so one executable takes them either way.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from polyshape.kernels.packing import Form
from polyshape.lowering import compat
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.weights import Packed


class _Copy(NamedTuple):
    packed: Packed
    sample: bytes


# By the id of an array and a form. None for one that has come once.
_seen: dict[tuple[int, Form], _Copy | None] = {}
_SAMPLED = 16


class WithSteadyWeights:
    """A `jax.jit` function. The rest is by position among its inputs."""

    def __init__(
        self, jitted: Any, forms: Mapping[int, Form], flags: int, donated: Collection[int]
    ) -> None:
        self._jitted, self._flags, self._count = jitted, flags, len(forms)
        self._forms = [(n, i, forms[i]) for n, i in enumerate(forms) if i not in donated]
        self.lower = jitted.lower

    def __call__(self, *given: Array) -> Any:
        inputs = list(given)
        flags = inputs[self._flags] = np.zeros(self._count, np.int32)
        for number, position, form in self._forms:
            if (packed := _packed(given[position], form)) is not None:
                inputs[position], flags[number] = packed.array, 1
        return self._jitted(*inputs)


def _packed(x: Array, form: Form) -> Packed | None:
    if type(x) is not compat.ArrayImpl:  # A NumPy array may be changed in place.
        return None
    key = id(x), form
    if key not in _seen:
        _seen[key] = None
        weakref.finalize(x, _seen.pop, key, None)
        return None
    found, sample = _seen[key], None if x.is_deleted() else _sample(x)
    if sample is None or (found is not None and found.sample != sample):
        found = _seen[key] = None
    elif found is None:
        found = _seen[key] = _Copy(Packed(x, x.sharding if x.committed else None, form), sample)
    return found.packed if found else None


def _sample(x: Array) -> bytes:
    """JAX forbids changing an array, but one that shares the memory of NumPy or PyTorch may be."""
    return np.asarray(x).reshape(-1)[:: x.size // _SAMPLED | 1].tobytes()
