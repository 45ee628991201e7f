"""Runs a schedule under the mask transform."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from jax import lax

from polyshape.bucketing.extents import Extents
from polyshape.bucketing.interpreter import Interpreter
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules.control import scan_with
from polyshape.bucketing.site import RULES, Rule, Site
from polyshape.kernels import packing
from polyshape.kernels.grouping.buffers import Buffers, InScan
from polyshape.kernels.grouping.schedule import PlainStep, Schedule
from polyshape.lowering import compat
from polyshape.lowering.dims import names
from polyshape.lowering.types import Array, Jaxpr


class Flag(NamedTuple):
    """In the vector of true sizes, the key of one of the interpreter's `flags`."""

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
        buffers = Buffers(self, self.value, env, body)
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


def _scan(site: Site, *operands: Operand, jaxpr: Schedule, **params: Any) -> list[Array]:
    """Packs once what each step reads, and tells the kernel where in its stack each slice is."""
    fixed, carried = compat.scan_counts(params, operands)
    data = [x.data for x in operands]
    consts, initial, xs = data[:fixed], data[fixed : fixed + carried], data[fixed + carried :]
    for i, var in enumerate(jaxpr.invars[:fixed]):
        flag = jaxpr.packed.get(var, 0)
        if flag != 1 and (form := jaxpr.form(var)) is not None:
            consts[i] = InScan(site.extents, data[i], operands[i].shape)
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
                row[i] = InScan(site.extents, row[i], stack.shape[1:])
                row[i].slice_of = stack.data, number
        return run(*args[:carried], *row)

    numbers = lax.iota(np.int32, params["length"])
    return scan_with(site, run_numbered, initial, [numbers, *xs], params)
