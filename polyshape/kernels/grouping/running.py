"""Runs one call of the kernel under the mask transform."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing.extents import Extents
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules.reshape import reshaped
from polyshape.kernels import calls, plan
from polyshape.kernels.grouping.schedule import Call
from polyshape.lowering.dims import Shape

# In the vector of true sizes, the key of the step of the `scan` whose body is being run.
_STEP = "step"


class Buffers:
    """The arrays of one schedule as the kernel takes them, whose axes may be in another order.

    Args:
        read: Gives the operand of a variable or a literal.
        packed: The variables that arrive packed.
    """

    def __init__(
        self, extents: Extents, read: Callable[[Any], Operand], packed: Collection[Any]
    ) -> None:
        self._extents = extents
        self._read = read
        self._packed = set(map(id, packed))
        self._buffers: dict[int, tuple[Any, Sequence[int]]] = {}
        self._vectors: dict[tuple[Any, ...], Any] = {}
        self._stacked: set[int] = set()
        self._step: Any = None

    def run(
        self, call: Call, shapes: Mapping[Any, Shape], plain: Mapping[Any, Operand] | None
    ) -> dict[Any, Operand]:
        """The results, of true `shapes`. Given their `plain` form, the kernel is only offered."""
        inputs, outputs = call.inputs, call.outputs
        arrays = [self._input(base, call.dims[id(base)]) for base in inputs]
        text, keys = plan.write(self._plans(call))
        if plain is None:
            structs = []
            for var, order in outputs.items():
                shape = self._extents.shape(tuple(call.dims[id(var)][axis] for axis in order))
                structs.append(jax.ShapeDtypeStruct(shape, var.aval.dtype))
            results = calls.call(text, self._vector(keys), arrays, structs)
        else:
            laid_out = [
                lax.transpose(self._as(plain[var], call.dims[id(var)]), order)
                for var, order in outputs.items()
            ]
            results = calls.offer(text, self._vector(keys), arrays, laid_out, self._extents.live)
        operands = {}
        for (var, order), result in zip(outputs.items(), results, strict=True):
            self._buffers[id(var)] = result, order
            data = lax.transpose(result, np.argsort(order).tolist())
            operands[var] = reshaped(Operand(self._extents, data, call.dims[id(var)]), shapes[var])
        return operands

    def _as(self, x: Operand, dims: Shape) -> Any:
        return (x if x.shape == dims else reshaped(x, dims)).leading().data

    def _input(self, base: Any, dims: Shape) -> Any:
        if id(base) not in self._buffers:
            x = self._read(base)
            if x.packed is not None:
                data = lax.reshape(x.packed, dims)
                self._packed.add(id(base))
            elif x.slice_of is None:
                data = self._as(x, dims)
            else:  # XLA would copy the slice, which for weights takes as long as the product.
                stack, self._step = x.slice_of
                data = lax.reshape(stack, (stack.shape[0], *dims))
                self._stacked.add(id(base))
            self._buffers[id(base)] = data, range(len(dims))
        return self._buffers[id(base)][0]

    def _plans(self, call: Call) -> list[plan.Plan]:
        positions = {id(base): i for i, base in enumerate((*call.inputs, *call.outputs))}
        orders = {id(var): order for var, order in call.outputs.items()}

        def placed(view: plan.View, key: int) -> plan.View:
            order = orders[key] if key in orders else self._buffers[key][1]
            starts = [view.starts[axis] for axis in order]
            if key in self._stacked:
                starts.insert(0, _STEP)
            moved = {axis: i + len(starts) - len(order) for i, axis in enumerate(order)}
            moves = [(moved.get(axis, -1), step) for axis, step in view.moves]
            return plan.View(positions[key], starts, moves, key in self._packed)

        return [
            each.plan._replace(views=[*map(placed, each.plan.views, map(id, each.bases))])
            for each in call.written
        ]

    def _vector(self, keys: Sequence[Any]) -> Any:
        if tuple(keys) not in self._vectors:
            values = [self._step if key is _STEP else self._extents.value(key) for key in keys]
            self._vectors[tuple(keys)] = jnp.stack(values) if keys else np.zeros(1, np.int32)
        return self._vectors[tuple(keys)]
