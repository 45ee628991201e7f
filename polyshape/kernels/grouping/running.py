"""Runs a schedule under the mask transform."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing.extents import Extents
from polyshape.bucketing.interpreter import Env, Interpreter
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules.control import scan_with
from polyshape.bucketing.rules.reshape import reshaped
from polyshape.bucketing.site import RULES, Rule, Site
from polyshape.kernels import calls, packing, plan
from polyshape.kernels.grouping.schedule import Call, PlainStep, Schedule
from polyshape.lowering import compat
from polyshape.lowering.dims import Shape, names
from polyshape.lowering.types import Array, Jaxpr, Var

# In the vector of true sizes, the key of the step of the `scan` whose body is being run.
_STEP = "step"
# In the order of a buffer's axes, one that its views do not know of.
_OTHER_AXIS = -2


class Flag(NamedTuple):
    """In that vector, the key of one of the interpreter's `flags`."""

    number: int


class ScheduleInterpreter(Interpreter):
    """The mask transform, with a schedule in place of any jaxpr.

    Args:
        offers: Whether the kernels are offered beside their plain form, or called.
        flags: A vector that says which weights arrive packed, where that may change.
    """

    def __init__(
        self,
        extents: Extents,
        constants: Mapping[int, Array],
        *,
        offers: bool,
        flags: Array = None,
        **options: bool,
    ) -> None:
        super().__init__(extents, constants, **options)
        self._offers, self._flags = offers, flags

    def value(self, key: Any) -> Array:
        """That of a size or a flag."""
        return self._flags[key.number] if isinstance(key, Flag) else self.extents.value(key)

    def run(self, body: Jaxpr | Schedule, operands: Sequence[Operand]) -> list[Operand]:
        if not isinstance(body, Schedule):
            return super().run(body, operands)
        env = dict(zip(body.invars, operands, strict=True))
        env |= {v: self.constant(x, v.aval) for v, x in body.constants.items()}
        buffers = Buffers(self, env, body)
        for step in body.steps:
            if isinstance(step, PlainStep):
                self.step(step.eqn, env, _rule_with_bodies(step) if step.bodies else None)
                continue
            plain = None
            if self._offers:  # Nothing else may use these values: with the kernel they are dead.
                plain = collections.ChainMap({}, env)
                for eqn in step.eqns:
                    self.step(eqn, plain)
            with self.attributed_to(step.main):
                env |= buffers.run(step, plain)
        return [self.read(env, atom) for atom in body.outvars]


def _rule_with_bodies(step: PlainStep) -> Rule:
    name = step.eqn.primitive.name
    fn = _scan if name == "scan" else RULES[name].fn
    return RULES[name]._replace(fn=lambda *args, **params: fn(*args, **params | step.params))


class _InScan(Operand):
    """An operand of a `scan`'s body, which the kernel may read from another array.

    Attributes:
        packed: A copy that was packed before the loop.
        slice_of: The array that it is a slice of, and the index.
    """

    packed: Array = None
    slice_of: tuple[Array, Array] | None = None


def _scan(site: Site, *operands: Operand, jaxpr: Schedule, **params: Any) -> list[Array]:
    """Packs once what each step reads, and tells the kernel where in its stack each slice is."""
    fixed, carried = compat.scan_counts(params, operands)
    data = [x.data for x in operands]
    consts, initial, xs = data[:fixed], data[fixed : fixed + carried], data[fixed + carried :]
    for i, var in enumerate(jaxpr.invars[:fixed]):
        flag = jaxpr.packed.get(var, 0)
        if flag != 1 and (form := jaxpr.form(var)) is not None:
            consts[i] = _InScan(site.extents, data[i], operands[i].shape)
            consts[i].packed = packed = packing.pack_traced(data[i], form)
            if flag != 0:
                is_packed = cast(ScheduleInterpreter, site.interpreter).value(flag) != 0
                consts[i].packed = lax.select(is_packed, data[i], packed)
    run = functools.partial(site.interpreter.call_nested, jaxpr, *consts)
    if not isinstance(params["length"], int):
        return scan_with(site, run, initial, xs, params)

    def run_numbered(*args: Array) -> list[Array]:
        number, *row = args[carried:]
        for i, stack in enumerate(operands[fixed + carried :]):
            if not names(*stack.shape):
                row[i] = _InScan(site.extents, row[i], stack.shape[1:])
                row[i].slice_of = stack.data, number
        return run(*args[:carried], *row)

    numbers = lax.iota(np.int32, params["length"])
    return scan_with(site, run_numbered, initial, [numbers, *xs], params)


class Buffers:
    """The arrays of one schedule as the kernel takes them, whose axes may be in another order."""

    def __init__(self, interpreter: ScheduleInterpreter, env: Env, schedule: Schedule) -> None:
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
                case _InScan(slice_of=(stack, step)):
                    # XLA would copy the slice, which for weights takes as long as the product.
                    data, self._step = lax.reshape(stack, (stack.shape[0], *dims)), step
                    self._stacked.add(base)
                case _InScan(packed=packed):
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
            values = [self._step if key is _STEP else self._interpreter.value(key) for key in keys]
            self._vectors[tuple(keys)] = jnp.stack(values) if keys else np.zeros(1, np.int32)
        return self._vectors[tuple(keys)]


def _with_shape(x: Operand, dims: Shape) -> Array:
    return (x if x.shape == dims else reshaped(x, dims)).leading().data
