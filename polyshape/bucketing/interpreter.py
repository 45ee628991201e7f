"""The mask transform: runs a symbolic jaxpr on padded arrays and true sizes.

It works on the jaxpr because only there is a size used as a number (`dim_as_value`, which becomes
the true size) distinct from a size used as a shape (which becomes the capacity). Padding holds
garbage, and a rule puts in a neutral value just before its op reads across a padded axis.
"""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core, source_info_util

from polyshape.bucketing import arrays, custom, rules
from polyshape.bucketing.extents import Extents, from_jax
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules import sharded
from polyshape.bucketing.site import RULES, Rule, Site, Unpaddable, map_dims
from polyshape.bucketing.survey import DEBUG_EFFECTS, Survey, makes_mask, runs_any
from polyshape.lowering import compat
from polyshape.lowering.dims import Shape
from polyshape.lowering.types import Array, Aval, Equation, Jaxpr, Var

# The operand of each variable of the jaxpr that is being run.
Env: TypeAlias = MutableMapping[Var, Operand]
# JAX cannot lower a composite with symbolic sizes, so it is replaced by its body.
_ALWAYS_REPLACED = frozenset({"composite", *sharded.TYPED})


def gives_mask(eqn: Equation, operands: Sequence[Any]) -> bool:
    if eqn.primitive.name in ("reshape", "squeeze", "transpose"):
        return bool(operands[0].is_mask)
    return makes_mask(eqn)


def _surrounds_with_zeros(eqn: Equation) -> bool:
    if eqn.primitive.name != "pad" or not isinstance(fill := eqn.invars[1], core.Literal):
        return False
    sides = ((from_jax(low), from_jax(high)) for low, high, _ in eqn.params["padding_config"])
    return bool(fill.val == 0) and all(low == high for low, high in sides)


class Interpreter:
    """Runs jaxprs on padded arrays, each op by its mask rule.

    A subclass can take another kind of body in `run`, and `step` through the equations in it.

    Args:
        extents: The capacities and true sizes.
        constants: Replacements for the jaxpr's constants, by id.
        strip_debug: Whether to leave out `jax.debug` callbacks.
        same_scope: Whether unpadded variables keep the jaxpr's own symbolic dimensions.
    """

    def __init__(
        self,
        extents: Extents,
        constants: Mapping[int, Array],
        *,
        strip_debug: bool = False,
        same_scope: bool = False,
    ) -> None:
        self.extents = extents
        self.recomputing = False
        self._constants = constants
        self._stripped = frozenset(DEBUG_EFFECTS if strip_debug else ())
        self._same_scope = same_scope
        self._survey = Survey(frozenset(constants), self._stripped | _ALWAYS_REPLACED)

    def shape_of(self, aval: Aval) -> Shape:
        return self.extents.capacities.shape(getattr(aval, "shape", ()))

    def call(self, jaxpr: Jaxpr, *args: Array) -> list[Array]:
        """Runs a jaxpr on arrays at capacity whose real elements come first."""
        operands = [self._wrap(x, v.aval) for x, v in zip(args, jaxpr.invars, strict=True)]
        return [result.leading().data for result in self.run(jaxpr, operands)]

    def call_nested(self, jaxpr: Jaxpr, *args: Array) -> list[Array]:
        """`call`, from inside a loop or a branch."""
        with self.extents.nested():
            return self.call(jaxpr, *args)

    def run(self, body: Jaxpr, operands: Sequence[Operand]) -> list[Operand]:
        jaxpr, consts = compat.open_jaxpr(body)
        env = dict(zip(jaxpr.invars, operands, strict=True))
        env |= {v: self.constant(x, v.aval) for v, x in zip(jaxpr.constvars, consts, strict=True)}
        for eqn in jaxpr.eqns:
            self.step(eqn, env)
        return [self.read(env, atom) for atom in jaxpr.outvars]

    def read(self, env: Env, atom: Var) -> Operand:
        return env[atom] if isinstance(atom, core.Var) else self.constant(atom.val, atom.aval)

    def step(self, eqn: Equation, env: Env, forced: Rule | None = None) -> None:
        """Adds an equation's results to `env`. A `forced` rule is used whatever is padded."""
        if eqn.primitive.name in self._stripped:
            return
        try:
            with self.attributed_to(eqn), eqn.ctx.manager:
                results = self._equation(eqn, [self.read(env, x) for x in eqn.invars], forced)
        except Unpaddable as error:
            error.eqns.append(eqn)
            raise
        env.update(zip(eqn.outvars, results, strict=True))

    def attributed_to(self, eqn: Equation) -> AbstractContextManager[None]:
        """Gives new ops the equation's source. Inside JAX's own functions, the caller's stays."""
        traceback = eqn.source_info.traceback
        stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        has_user = next(compat.user_frames(traceback), None) is not None
        return source_info_util.user_context(traceback if has_user else None, name_stack=stack)

    def constant(self, value: Array, aval: Aval) -> Operand:
        data = self._constants.get(id(value), value)
        if isinstance(data, bool | int | float | complex):  # A literal, which has no `dtype`.
            data = np.array(data, aval.dtype)
        if getattr(aval, "weak_type", False):
            data = compat.with_weak_type(data, True)
        return self._wrap(data, aval)

    def _wrap(self, data: Array | Operand, aval: Aval) -> Operand:
        if isinstance(data, Operand):
            return data
        if isinstance(data, bool | int | float | complex):
            return self.constant(data, aval)
        return Operand(self.extents, data, self.shape_of(aval))

    def _equation(
        self, eqn: Equation, operands: list[Operand], forced: Rule | None
    ) -> list[Operand]:
        uses = self._survey.uses(eqn)
        site = Site(self, eqn, uses.variables)
        padded = uses.variables & self.extents.capacities.padded
        rule = forced or custom.rule_for(eqn) or RULES.get(site.name)
        must_enter = forced or (uses.inner and (not self._same_scope or site.name == "composite"))
        must_enter = must_enter or site.name in sharded.TYPED
        must_enter = must_enter or (self.extents.live is not None and runs_any(eqn, ["while"]))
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
            params = {k: map_dims(v, size) for k, v in eqn.params.items()}
            taken = (x if rule.merged else x.leading() for x in operands)
            try:
                results = rule.fn(site, *taken, **params)
            except compat.MissingName as error:
                reason = f"{custom.label(eqn)} cannot be padded: {error.reason.rstrip('.')}"
                raise Unpaddable(padded or uses.inner, reason) from error
        results = results if isinstance(results, list | tuple) else [results]
        entries = zip(results, site.avals, site.shapes, strict=True)
        finished = [self.finish(*entry) for entry in entries]
        if gives_mask(eqn, operands):
            finished[0].is_mask = True
        if _surrounds_with_zeros(eqn):
            finished[0].core = operands[0]
        return finished

    def finish(self, result: Array | Operand, aval: Aval, shape: Shape) -> Operand:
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
