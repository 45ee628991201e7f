"""Runs a schedule under the mask transform."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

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


class ScheduleInterpreter(Interpreter):
    """The mask transform, with a schedule in place of any jaxpr.

    Args:
        offers: Whether the kernels are offered beside their plain form, or called.
    """

    def __init__(
        self, extents: Extents, constants: Mapping[int, Array], *, offers: bool, **options: bool
    ) -> None:
        super().__init__(extents, constants, **options)
        self._offers = offers

    def run(self, body: Jaxpr | Schedule, operands: Sequence[Operand]) -> list[Operand]:
        if not isinstance(body, Schedule):
            return super().run(body, operands)
        env = dict(zip(body.invars, operands, strict=True))
        env |= {v: self.constant(x, v.aval) for v, x in body.constants.items()}
        buffers = Buffers(self, env, set(body.packed))
        for step in body.steps:
            if isinstance(step, PlainStep):
                self.step(step.eqn, env, _rule_with_bodies(step) if step.bodies else None)
                continue
            plain = None
            if self._offers:  # Nothing else may use these values: with the kernel they are dead.
                plain = collections.ChainMap({}, env)
                for eqn in step.eqns:
                    self.step(eqn, plain)
            with self.attributed_to(step.eqns[-1]):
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
        if var not in jaxpr.packed and (form := jaxpr.form(var)) is not None:
            consts[i] = _InScan(site.extents, data[i], operands[i].shape)
            consts[i].packed = packing.pack_traced(data[i], form)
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
    """The arrays of one schedule as the kernel takes them, whose axes may be in another order.

    Args:
        packed: The variables that arrive packed.
    """

    def __init__(self, interpreter: Interpreter, env: Env, packed: set[Var]) -> None:
        self._interpreter = interpreter
        self._extents = interpreter.extents
        self._env = env
        self._packed = packed
        self._buffers: dict[Var, tuple[Array, Sequence[int]]] = {}
        self._vectors: dict[tuple[plan.Number, ...], Array] = {}
        self._stacked: set[Var] = set()
        self._step: Array = None

    def run(self, call: Call, plain: Env | None) -> dict[Var, Operand]:
        """The results of a call. Given their `plain` form, the kernel is only offered."""
        arrays = [self._input(base, call.dims[base]) for base in call.inputs]
        text, keys = plan.write(self._plans(call))
        if plain is None:
            structs = []
            for var, order in call.outputs.items():
                shape = self._extents.shape(tuple(call.dims[var][axis] for axis in order))
                structs.append(jax.ShapeDtypeStruct(shape, var.aval.dtype))
            results = calls.call(text, self._vector(keys), arrays, structs)
        else:
            laid_out = [
                lax.transpose(_with_shape(plain[var], call.dims[var]), order)
                for var, order in call.outputs.items()
            ]
            results = calls.offer(text, self._vector(keys), arrays, laid_out, self._extents.live)
        operands = {}
        for (var, order), result in zip(call.outputs.items(), results, strict=True):
            self._buffers[var] = result, order
            data = lax.transpose(result, np.argsort(order).tolist())
            shape = self._interpreter.shape_of(var.aval)
            operand = reshaped(Operand(self._extents, data, call.dims[var]), shape)
            operands[var] = self._interpreter.finish(operand, var.aval, shape)
        return operands

    def _input(self, base: Var, dims: Shape) -> Array:
        if base not in self._buffers:
            match self._interpreter.read(self._env, base):
                case _InScan(slice_of=(stack, step)):
                    # XLA would copy the slice, which for weights takes as long as the product.
                    data, self._step = lax.reshape(stack, (stack.shape[0], *dims)), step
                    self._stacked.add(base)
                case _InScan(packed=packed):
                    data = lax.reshape(packed, dims)
                    self._packed.add(base)
                case x:
                    data = _with_shape(x, dims)
            self._buffers[base] = data, range(len(dims))
        return self._buffers[base][0]

    def _plans(self, call: Call) -> list[plan.KernelPlan]:
        positions = {base: i for i, base in enumerate((*call.inputs, *call.outputs))}

        def placed(view: plan.BufferView, base: Var) -> plan.BufferView:
            order = call.outputs[base] if base in call.outputs else self._buffers[base][1]
            starts = [view.starts[axis] for axis in order]
            if base in self._stacked:
                starts.insert(0, _STEP)
            moved = {axis: i + len(starts) - len(order) for i, axis in enumerate(order)}
            moves = [(moved.get(axis, -1), step) for axis, step in view.moves]
            return plan.BufferView(positions[base], starts, moves, base in self._packed)

        return [
            each.plan._replace(views=[*map(placed, each.plan.views, each.bases)])
            for each in call.written
        ]

    def _vector(self, keys: Sequence[Any]) -> Array:
        if tuple(keys) not in self._vectors:
            values = [self._step if key is _STEP else self._extents.value(key) for key in keys]
            self._vectors[tuple(keys)] = jnp.stack(values) if keys else np.zeros(1, np.int32)
        return self._vectors[tuple(keys)]


def _with_shape(x: Operand, dims: Shape) -> Array:
    return (x if x.shape == dims else reshaped(x, dims)).leading().data
