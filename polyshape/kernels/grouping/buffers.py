"""Hands the arrays of a schedule to the kernel, and takes its results back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing.interpreter import Env, Interpreter
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules.reshape import reshaped
from polyshape.kernels import calls, plan
from polyshape.kernels.grouping.schedule import Call, Schedule
from polyshape.lowering.dims import Shape
from polyshape.lowering.types import Array, Var

# In the vector of true sizes, the key of the step of the `scan` whose body is being run.
_STEP = "step"
# In the order of a buffer's axes, one that its views do not know of.
_OTHER_AXIS = -2


class InScan(Operand):
    """An operand of a `scan`'s body, which the kernel may read from another array.

    Attributes:
        packed: A copy that was packed before the loop.
        slice_of: The array that it is a slice of, and the index.
    """

    packed: Array = None
    slice_of: tuple[Array, Array] | None = None


class Buffers:
    """The arrays of one schedule as the kernel takes them, whose axes may be in another order.

    `value` gives that of a key in the vector of true sizes.
    """

    def __init__(
        self, interpreter: Interpreter, value: Callable[[Any], Array], env: Env, schedule: Schedule
    ) -> None:
        self._value = value
        self._interpreter = interpreter
        self._extents = interpreter.extents
        self._env = env
        self._packed = dict(schedule.packed)
        self._buffers: dict[Var, Array] = {}
        self._orders: dict[Var, Sequence[int]] = {}
        self._vectors: dict[tuple[plan.Number, ...], Array] = {}
        # For some buffers, the further axes of size 1 that they have.
        self._units: dict[Var, Sequence[int]] = {}
        self._stacked: set[Var] = set()
        self._step: Array = None
        self._kept = schedule.last_uses()
        self._names = {var: i for i, var in enumerate(self._kept)}
        self._unfinished = set(self._kept.values())
        self._ticket: Array = np.int32(0)

    def run(self, call: Call, plain: Env | None) -> dict[Var, Operand]:
        """The results of a call. Given their `plain` form, the kernel is only offered."""
        inputs, taken = self._apart(call.inputs)
        outputs, made = self._apart(call.outputs)
        arrays = [self._input(base, call.dims[base]) for base in inputs]
        self._orders |= call.outputs
        dims = {
            var: tuple(call.dims[var][axis] for axis in self._orders[var]) for var in call.outputs
        }
        results: list[Array]
        if plain is None:
            results = [
                jax.ShapeDtypeStruct(self._extents.shape(dims[v]), v.aval.dtype) for v in outputs
            ]
        else:
            results = [
                lax.transpose(_with_shape(plain[v], call.dims[v]), self._orders[v]) for v in outputs
            ]
        kept, bases = None, [*inputs, *outputs]
        if taken or made:
            self._unfinished.discard(call)
            kept = plan.Kept(
                [(self._names[var], self._kept[var] is call) for var in taken],
                [(self._names[var], var.aval.dtype, dims[var]) for var in made],
                is_last=not self._unfinished,
            )
            bases = [None, *inputs, *taken, None, *outputs, *made]
            arrays, results = [self._ticket, *arrays], [np.int32(0), *results]

        text, keys = plan.write(self._plans(call, bases), kept)
        vector, live = self._vector(keys), self._extents.live
        if plain is None:
            results = calls.call(text, vector, arrays, results, must_run=bool(kept))
        else:
            results = calls.offer(text, vector, arrays, results, live, must_run=bool(kept))
        if kept:
            self._ticket, *results = results
        self._buffers |= zip(outputs, results, strict=True)
        operands = {var: self._operand(var, call.dims[var]) for var in outputs}
        return operands if plain is None else operands | {var: plain[var] for var in made}

    def _apart(self, bases: Collection[Var]) -> tuple[list[Var], list[Var]]:
        """Those that XLA holds, and those in the workspace."""
        return [x for x in bases if x not in self._kept], [x for x in bases if x in self._kept]

    def _operand(self, var: Var, dims: Shape) -> Operand:
        data = lax.transpose(self._buffers[var], np.argsort(self._orders[var]).tolist())
        shape = self._interpreter.shape_of(var.aval)
        operand = reshaped(Operand(self._extents, data, dims), shape)
        return self._interpreter.finish(operand, var.aval, shape)

    def _input(self, base: Var, dims: Shape) -> Array:
        if base not in self._buffers:
            self._orders[base] = range(len(dims))
            match self._interpreter.read(self._env, base):
                case InScan(slice_of=(stack, step)):
                    # XLA would copy the slice, which for weights takes as long as the product.
                    data, self._step = lax.reshape(stack, (stack.shape[0], *dims)), step
                    self._stacked.add(base)
                case InScan(packed=packed):
                    data = lax.reshape(packed, dims)
                    self._packed[base] = 1
                case x if dims == tuple(size for size in x.shape if size != 1):
                    # With a reshape after it, XLA would not update a cache in place.
                    data = x.leading().data
                    self._units[base] = [axis for axis, size in enumerate(x.shape) if size == 1]
                case x:
                    data = _with_shape(x, dims)
            self._buffers[base] = data
        return self._buffers[base]

    def _plans(self, call: Call, bases: Sequence[Var]) -> list[plan.KernelPlan]:
        positions = {base: i for i, base in enumerate(bases)}

        def placed(view: plan.BufferView, base: Var) -> plan.BufferView:
            order = list(self._orders[base])
            for position in self._units.get(base, [0] * (base in self._stacked)):
                order.insert(position, _OTHER_AXIS)
            starts: list[Any] = [0 if axis == _OTHER_AXIS else view.starts[axis] for axis in order]
            if base in self._stacked:
                starts[0] = _STEP
            moved = {axis: i for i, axis in enumerate(order)}
            moves = [(moved.get(axis, -1), step) for axis, step in view.moves]
            return plan.BufferView(positions[base], starts, moves, self._packed.get(base, 0))

        return [
            each.plan._replace(views=[*map(placed, each.plan.views, each.bases)])
            for each in call.written
        ]

    def _vector(self, keys: Sequence[Any]) -> Array:
        if tuple(keys) not in self._vectors:
            values = [self._step if key is _STEP else self._value(key) for key in keys]
            self._vectors[tuple(keys)] = jnp.stack(values) if keys else np.zeros(1, np.int32)
        return self._vectors[tuple(keys)]


def _with_shape(x: Operand, dims: Shape) -> Array:
    return (x if x.shape == dims else reshaped(x, dims)).leading().data
