"""The mask transform: runs a symbolic jaxpr on padded arrays and true sizes.

It works on the jaxpr because only there is a size used as a number (`dim_as_value`, which becomes
the true size) distinct from a size used as a shape (which becomes the capacity). Padding holds
garbage, and a rule puts in a neutral value just before its op reads across a padded axis.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from polyshape.bucketing import arrays, custom, rules
from polyshape.bucketing.extents import Extents
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import RULES, Site, Unpaddable, map_dims
from polyshape.bucketing.survey import DEBUG_EFFECTS, Survey, equations, subjaxprs
from polyshape.kernels.grouping import rewrites
from polyshape.kernels.grouping.running import Buffers
from polyshape.kernels.grouping.schedule import Call, Nested, Schedule
from polyshape.lowering import compat
from polyshape.lowering.dims import Shape


def _gives_mask(eqn: Any, operands: list[Operand]) -> bool:
    if eqn.primitive.name in ("reshape", "squeeze", "transpose"):
        return operands[0].is_mask
    return rewrites.is_mask(eqn)


def _loops_on_data(eqn: Any) -> bool:
    inner = (each for jaxpr in subjaxprs(eqn) for each in equations(jaxpr))
    return any(each.primitive.name == "while" for each in (eqn, *inner))


class Interpreter:
    """Runs jaxprs on padded arrays, each op by its mask rule.

    Args:
        extents: The capacities and true sizes.
        constants: Replacements for the jaxpr's constants, by id.
        strip_debug: Whether to leave out `jax.debug` callbacks.
        same_scope: Whether unpadded variables keep the jaxpr's own symbolic dimensions.
        offers: Whether the kernels of a schedule are offered beside their plain form, or called.
    """

    def __init__(
        self,
        extents: Extents,
        constants: Mapping[int, Any],
        *,
        strip_debug: bool = False,
        same_scope: bool = False,
        offers: bool = False,
    ) -> None:
        self.extents = extents
        self.recomputing = False
        self._constants = constants
        self._stripped = frozenset(DEBUG_EFFECTS if strip_debug else ())
        self._same_scope = same_scope
        self._offers = offers
        self._survey = Survey(frozenset(constants), self._stripped | {"composite"})

    def shape_of(self, aval: Any) -> Shape:
        return self.extents.capacities.shape(getattr(aval, "shape", ()))

    def call(self, jaxpr: Any, *args: Any) -> list[Any]:
        """Runs a jaxpr on arrays at capacity whose real elements come first."""
        operands = [self._wrap(x, v.aval) for x, v in zip(args, jaxpr.invars, strict=True)]
        return [result.leading().data for result in self.run(jaxpr, operands)]

    def call_nested(self, jaxpr: Any, *args: Any) -> list[Any]:
        """`call`, from inside a loop or a branch."""
        with self.extents.nested():
            return self.call(jaxpr, *args)

    def run(self, body: Any, operands: Sequence[Operand]) -> list[Operand]:
        """Runs a jaxpr or a schedule."""
        if not isinstance(body, Schedule):
            jaxpr, consts = compat.open_jaxpr(body)
            constants = dict(zip(jaxpr.constvars, consts, strict=True))
            body = Schedule(jaxpr.invars, constants, jaxpr.eqns, jaxpr.outvars)
        env = dict(zip(body.invars, operands, strict=True))
        env |= {v: self._constant(const, v.aval) for v, const in body.constants.items()}
        buffers = Buffers(self.extents, lambda atom: self._read(env, atom), body.packed)
        for step in body.steps:
            if isinstance(step, Call):
                env |= self._kernel(step, env, buffers)
            elif isinstance(step, Nested):
                self._step(step.eqn, env, step.params)
            elif step.primitive.name not in self._stripped:
                self._step(step, env, {})
        return [self._read(env, atom) for atom in body.outvars]

    def _read(self, env: Mapping[Any, Operand], atom: Any) -> Operand:
        return self._constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else env[atom]

    def _step(self, eqn: Any, env: MutableMapping[Any, Operand], bodies: Mapping[str, Any]) -> None:
        try:
            with self._attributed_to(eqn), eqn.ctx.manager:
                results = self._equation(eqn, [self._read(env, x) for x in eqn.invars], bodies)
        except Unpaddable as error:
            error.eqns.append(eqn)
            raise
        env.update(zip(eqn.outvars, results, strict=True))

    def _kernel(self, call: Call, env: dict[Any, Operand], buffers: Buffers) -> dict[Any, Operand]:
        plain = None
        if self._offers:  # Nothing else may use these values: with the kernel they are dead code.
            plain = collections.ChainMap({}, env)
            for eqn in call.eqns:
                self._step(eqn, plain, {})
        shapes = {v: self.shape_of(v.aval) for v in call.outputs}
        with self._attributed_to(call.eqns[-1]):
            results = buffers.run(call, shapes, plain)
            return {v: self._finish(x, v.aval, shapes[v]) for v, x in results.items()}

    def _attributed_to(self, eqn: Any) -> Any:
        """Gives new ops the equation's source. Inside JAX's own functions, the caller's stays."""
        traceback = eqn.source_info.traceback
        stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        has_user = next(compat.user_frames(traceback), None) is not None
        return source_info_util.user_context(traceback if has_user else None, name_stack=stack)

    def _constant(self, value: Any, aval: Any) -> Operand:
        data = self._constants.get(id(value), value)
        if isinstance(data, bool | int | float | complex):  # A literal, which has no `dtype`.
            data = np.array(data, aval.dtype)
        if getattr(aval, "weak_type", False):
            data = compat.with_weak_type(data, True)
        return self._wrap(data, aval)

    def _wrap(self, data: Any, aval: Any) -> Operand:
        if isinstance(data, Operand):
            return data
        if isinstance(data, bool | int | float | complex):
            return self._constant(data, aval)
        return Operand(self.extents, data, self.shape_of(aval))

    def _equation(
        self, eqn: Any, operands: list[Operand], bodies: Mapping[str, Any]
    ) -> list[Operand]:
        """`bodies` are the parameters in which schedules stand for jaxprs."""
        uses = self._survey.uses(eqn)
        site = Site(self, eqn, uses.variables)
        padded = uses.variables & self.extents.capacities.padded
        rule = custom.rule_for(eqn) or RULES.get(site.name)
        # JAX cannot lower a composite with symbolic sizes, so it is always replaced by its body.
        must_enter = bodies or (uses.inner and (not self._same_scope or site.name == "composite"))
        must_enter = must_enter or (self.extents.live is not None and _loops_on_data(eqn))
        if not padded and not must_enter and not (uses.marked and rule):
            results = site.bind(*(x.data for x in operands))
        elif rule is None:
            reason = rules.FALLBACKS.get(site.name, "has no padding rule")
            raise Unpaddable(padded or uses.inner, f"{custom.label(eqn)} {reason}")
        elif site.shapes and all(0 in shape for shape in site.shapes) and not eqn.effects:
            shapes = map(self.extents.shape, site.shapes)
            results = [arrays.zeros(s, a.dtype) for s, a in zip(shapes, site.avals, strict=True)]
        else:
            size = self.extents.capacities.size
            params = {k: map_dims(v, size) for k, v in eqn.params.items()} | dict(bodies)
            taken = (x if rule.merged else x.leading() for x in operands)
            try:
                results = rule.fn(site, *taken, **params)
            except compat.MissingName as error:
                reason = f"{custom.label(eqn)} cannot be padded: {error.reason.rstrip('.')}"
                raise Unpaddable(padded or uses.inner, reason) from error
        results = results if isinstance(results, list | tuple) else [results]
        entries = zip(results, site.avals, site.shapes, strict=True)
        finished = [self._finish(*entry) for entry in entries]
        if _gives_mask(eqn, operands):
            finished[0].is_mask = True
        return finished

    def _finish(self, result: Any, aval: Any, shape: Shape) -> Operand:
        """Fits a rule's result to the capacity of its own shape, and restores its weak type.

        A rule may return another size: joining `n` and `m - n` elements adds two capacities,
        where the result needs only that of `m`.
        """
        if not isinstance(aval, jax.core.ShapedArray):
            return Operand(self.extents, result, shape)
        if isinstance(result, Operand):
            if result.shape == shape:
                result.data = compat.with_weak_type(result.data, aval.weak_type)
                return result
            result = result.leading().data
        data = arrays.fit(result, self.extents.shape(shape))
        return Operand(self.extents, compat.with_weak_type(data, aval.weak_type), shape)
