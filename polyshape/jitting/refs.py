"""`jax.Ref` arguments. Each one's array is donated to the call, which returns its next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from polyshape.call_op import chosen
from polyshape.frontend.meshes import NeedsPlainJit
from polyshape.inputs.trees import Path, label
from polyshape.jitting import derived, transforms
from polyshape.jitting.op import Op
from polyshape.jitting.placement import data_of
from polyshape.lowering import compat
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.types import Array


def as_values(op: Op, arrays: Sequence[Array]) -> tuple[Op, list[Array]]:
    """The op that takes each Ref's value in its place, and its arrays."""
    if compat.is_tracing():
        raise NeedsPlainJit("it takes a jax.Ref under a transformation")
    flags = tuple(isinstance(x, jax.Ref) for x in arrays)
    first: dict[int, Path] = {}
    for path, ref in chosen(flags, [*zip(op.signature.arrays, arrays, strict=True)]):
        if first.setdefault(id(ref), path) != path:
            raise ShapeError(
                f"The arguments {label(first[id(ref)])} and {label(path)} are the same jax.Ref.",
                Suggestion("pass it once, as jax.jit requires too."),
            )
    values = [data_of(x) if isinstance(x, jax.Ref) else x for x in arrays]
    donated = {*op.options.donated, *chosen(flags, range(len(flags)))}
    return op.derive(derived.with_refs, (flags,), op.shapes, values, (), sorted(donated)), values


def call(op: Op, arrays: Sequence[Array]) -> Any:
    outcome, outputs = transforms.call(*as_values(op, arrays))
    result, values, _ = outcome.unflatten(outputs)
    for ref, value in zip((x for x in arrays if isinstance(x, jax.Ref)), values, strict=True):
        compat.set_ref_buffer(ref, value)
    return result
