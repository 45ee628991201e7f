"""A backward pass that is told at run time which results are differentiated.

JAX leaves out all that only unused results depend on. Zero cotangents do not: for
`(sqrt(x).sum(), x.sum())` at 0, the first one's zero meets an infinite derivative, and the sum is
NaN. So each value of the linearised function gets a *reach*: the results that depend on it, as the
bits of an int. Where a use of a value reaches fewer results than the value does, a gate comes
between them. Transposed, a gate drops the cotangent unless one of those results is used.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.interpreters import ad

from polyshape.bucketing import survey
from polyshape.bucketing.arrays import is_differentiable
from polyshape.call_op import linear_p
from polyshape.frontend.replay import bind
from polyshape.lowering import compat
from polyshape.lowering.errors import NotSelective

_CALLS = ("jit", "closed_call", "remat2", "shard_map")
# Each result of these comes from one operand.
_PAIRWISE = ("device_put", "optimization_barrier", "psum", "psum_invariant", "pvary")
# If one result of these is used, JAX too gives the others zero cotangents.
_RULES = ("custom_lin", "linear_call", "custom_linear_solve", linear_p.name)


class _Reach(NamedTuple):
    """Of the operands and the results of an equation, or of a jaxpr."""

    inputs: Sequence[int]
    outputs: Sequence[int]


def vjp(fn: Callable[..., list[Any]], primals: Sequence[Any], used: Any) -> tuple[Any, Any]:
    """`jax.vjp`, as if `fn` returned only the results that the bool vector `used` marks.

    At least one must be marked, and the others' cotangents must be zero.
    """
    outputs, linear = jax.linearize(fn, *primals)
    jaxpr = jax.make_jaxpr(linear)(*primals)
    if any(isinstance(v.aval, jax.ref.AbstractRef) for v in _operands(jaxpr)):
        raise NotSelective("Derivatives pass through a jax.Ref.")
    gates = _Gates(used)
    reach = _Reach([gates.everything] * len(primals), _own_bits(outputs))

    def gated(*tangents: Any) -> list[Any]:
        return gates.run(jaxpr, reach, [True] * len(tangents), *tangents)

    return outputs, jax.linear_transpose(gated, *primals)


def _operands(jaxpr: Any) -> Iterable[Any]:
    return (atom for eqn in survey.equations(jaxpr) for atom in eqn.invars)


def _own_bits(items: Sequence[Any]) -> list[int]:
    return [1 << i for i in range(len(items))]


def _union(reaches: Iterable[int]) -> int:
    return functools.reduce(operator.or_, reaches, 0)


def _note(cotangent: Any, _: Any, *, note: Callable[[], None]) -> list[Any]:
    note()
    return [cotangent]


# The identity. It calls `note` if it is transposed, which it is not for a symbolic zero.
_noting_p = core.Primitive("polyshape_noting")
_noting_p.def_abstract_eval(lambda x, note: x)
ad.deflinear2(_noting_p, _note)


def _given_a_cotangent(eqn: Any) -> set[int]:
    """The operands of a `custom_vjp`'s linear part for which its rule does not return None."""
    count = eqn.params["num_res"]
    found: set[int] = set()

    def transpose(operands: Sequence[Any], cotangents: Sequence[Any]) -> None:
        def linear(*tangents: Any) -> list[Any]:
            noted = [
                _noting_p.bind(x, note=functools.partial(found.add, i))
                for i, x in enumerate(tangents, count)
            ]
            results = bind(eqn, [*operands[:count], *noted], eqn.params)
            return [x for x in results if is_differentiable(x.dtype)]

        jax.linear_transpose(linear, *operands[count:])(cotangents)

    results = [v.aval for v in eqn.outvars if is_differentiable(v.aval.dtype)]
    with eqn.ctx.manager:
        jax.make_jaxpr(transpose)([v.aval for v in eqn.invars], results)
    return found


class _Analysis:
    """Works out reaches, backwards from those of the results."""

    def __init__(self) -> None:
        self._given: dict[Any, set[int]] = {}

    def of_jaxpr(self, closed: Any, outputs: Sequence[int]) -> tuple[list[int], list[_Reach]]:
        """The reach of each input, and of each equation."""
        jaxpr, _ = compat.open_jaxpr(closed)
        known: dict[Any, int] = {}

        def add(atoms: Sequence[Any], reaches: Sequence[int]) -> None:
            for atom, reach in zip(atoms, reaches, strict=True):
                if not isinstance(atom, core.Literal):
                    known[atom] = known.get(atom, 0) | reach

        add(jaxpr.outvars, outputs)
        found = []
        for eqn in reversed(jaxpr.eqns):
            found.append(self.of_equation(eqn, [known.get(v, 0) for v in eqn.outvars]))
            add(eqn.invars, found[-1].inputs)
        return [known.get(v, 0) for v in jaxpr.invars], found[::-1]

    def of_equation(self, eqn: Any, outputs: Sequence[int]) -> _Reach:
        """A result may get a wider reach than it has in `outputs`, if the op ties it to others."""
        name, whole = eqn.primitive.name, _union(outputs)
        if name in _CALLS:
            return _Reach(self.of_jaxpr(survey.subjaxprs(eqn)[0], outputs)[0], outputs)
        if name == "cond":
            branches = [self.of_jaxpr(branch, outputs)[0] for branch in eqn.params["branches"]]
            return _Reach([whole, *map(_union, zip(*branches, strict=True))], outputs)
        if name == "scan":
            return self._of_scan(eqn, list(outputs))
        if name in _PAIRWISE and len(outputs) == len(eqn.invars):
            return _Reach(outputs, outputs)
        inputs = [whole] * len(eqn.invars)
        if eqn.primitive is linear_p:
            return _Reach([whole * (i >= eqn.params["held"]) for i in range(len(inputs))], outputs)
        if name == "custom_lin":
            if eqn not in self._given:
                self._given[eqn] = _given_a_cotangent(eqn)
            inputs = [whole * (i in self._given[eqn]) for i in range(len(inputs))]
            if eqn.params["symbolic_zeros"]:
                return _Reach(inputs, outputs)
        return _Reach(inputs, [whole] * len(outputs))

    def _of_scan(self, eqn: Any, outputs: list[int]) -> _Reach:
        fixed, carried = compat.scan_counts(eqn.params, eqn.invars)
        while True:
            inputs, _ = self.of_jaxpr(eqn.params["jaxpr"], outputs)
            carry = [inputs[fixed + i] | outputs[i] for i in range(carried)]
            if carry == outputs[:carried]:
                inputs[fixed : fixed + carried] = carry
                return _Reach(inputs, outputs)
            outputs[:carried] = carry

    def linear_results(self, eqn: Any, linear: Sequence[bool]) -> list[bool]:
        """Which results depend on the `linear` operands. Under `jax.checkpoint`, not all do."""
        inputs = self.of_equation(eqn, _own_bits(eqn.outvars)).inputs
        reached = _union(reach for reach, flag in zip(inputs, linear, strict=True) if flag)
        return [bool(reached & bit) for bit in _own_bits(eqn.outvars)]


class _Gates:
    """Runs linear jaxprs under a JAX trace, and adds the gates."""

    def __init__(self, used: Any) -> None:
        self.everything = (1 << len(used)) - 1
        self._used = used
        self._analysis = _Analysis()

    def run(self, closed: Any, reach: _Reach, linear: Sequence[bool], *args: Any) -> list[Any]:
        """`linear`: which of the arguments are tangents. The others are residuals."""
        jaxpr, consts = compat.open_jaxpr(closed)
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))
        tangents: dict[Any, int] = {}

        def note(variables: Sequence[Any], reaches: Sequence[int], flags: Sequence[bool]) -> None:
            for v, reach, flag in zip(variables, reaches, flags, strict=True):
                if flag and is_differentiable(v.aval.dtype):
                    tangents[v] = reach

        def read(atom: Any, reach: int) -> Any:
            if isinstance(atom, core.Literal):
                return atom.val
            is_narrower = tangents.get(atom, reach) != reach
            return self._gate(env[atom], reach) if is_narrower else env[atom]

        note(jaxpr.invars, reach.inputs, linear)
        _, reaches = self._analysis.of_jaxpr(closed, reach.outputs)
        for eqn, own in zip(jaxpr.eqns, reaches, strict=True):
            flags = [not isinstance(x, core.Literal) and x in tangents for x in eqn.invars]
            stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
            source = source_info_util.user_context(eqn.source_info.traceback, name_stack=stack)
            with source, eqn.ctx.manager:
                operands = [*map(read, eqn.invars, own.inputs)]
                if any(flags):
                    reached = self._analysis.linear_results(eqn, flags)
                    results = self._step(eqn, own, flags, reached, operands)
                    note(eqn.outvars, own.outputs, reached)
                else:
                    results = bind(eqn, operands, eqn.params)
            env |= zip(eqn.outvars, results, strict=True)
        return [*map(read, jaxpr.outvars, reach.outputs)]

    def _gate(self, x: Any, reach: int) -> Any:
        if reach == self.everything or not is_differentiable(x.dtype):
            return x
        return lax.select(*compat.varying_alike([self._is_used(reach), x, lax.full_like(x, 0)]))

    def _is_used(self, reach: int) -> Any:
        members = np.array([bool(reach & bit) for bit in _own_bits(range(len(self._used)))])
        return jnp.any(self._used & members)

    def _step(
        self,
        eqn: Any,
        reach: _Reach,
        linear: Sequence[bool],
        reached: Sequence[bool],
        operands: Sequence[Any],
    ) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        distinct = {r for r, flag in zip(reach.outputs, reached, strict=True) if r and flag}
        if name in _PAIRWISE or len(distinct) < 2:
            results = bind(eqn, operands, params)
            if name not in _RULES and not survey.subjaxprs(eqn):
                return results
            # A rule may check its cotangents, or loop on them, so it gets no NaN while unused.
            triples = zip(results, reach.outputs, reached, strict=True)
            return [self._gate(x, r) if flag and r else x for x, r, flag in triples]
        if eqn.primitive is linear_p:  # Another model is told which of its results are used.
            told = {"derivative": params["derivative"].selecting(), "held": params["held"] + 1}
            flags = jnp.stack([*map(self._is_used, reach.outputs)])
            results = linear_p.bind(flags, *operands, **params | told)
            return [
                self._gate(x, r) if r else x for x, r in zip(results, reach.outputs, strict=True)
            ]
        if name == "cond":
            return self._cond(params, reach, linear, operands)
        if name == "scan":
            return self._scan(params, reach, linear, reached, operands)
        if name not in _CALLS or name == "shard_map":
            raise NotSelective(f"The results of a {name} are used apart from each other.")
        body: Callable[..., list[Any]] = functools.partial(
            self.run, survey.subjaxprs(eqn)[0], reach, linear
        )
        if name == "remat2":
            body = jax.checkpoint(body, prevent_cse=bool(params["prevent_cse"]))
        return body(*operands)

    def _cond(
        self, params: Any, reach: _Reach, linear: Sequence[bool], operands: Sequence[Any]
    ) -> list[Any]:
        inner = _Reach(reach.inputs[1:], reach.outputs)
        branches = [functools.partial(self.run, b, inner, linear[1:]) for b in params["branches"]]
        platforms = params.get("branches_platforms")
        if platforms is None:
            return [*lax.switch(operands[0], branches, *operands[1:])]
        pairs = zip(platforms, branches, strict=True)
        by_platform = {name: fn for names, fn in pairs for name in names or ["default"]}
        return [*lax.platform_dependent(*operands[1:], **by_platform)]

    def _scan(
        self,
        params: Any,
        reach: _Reach,
        linear: Sequence[bool],
        reached: Sequence[bool],
        operands: Sequence[Any],
    ) -> list[Any]:
        fixed, carried = compat.scan_counts(params, operands)
        inner = [*linear[:fixed], *reached[:carried], *linear[fixed + carried :]]

        def step(carry: list[Any], row: list[Any]) -> Any:
            results = self.run(params["jaxpr"], reach, inner, *operands[:fixed], *carry, *row)
            return results[:carried], results[carried:]

        initial, xs = list(operands[fixed : fixed + carried]), list(operands[fixed + carried :])
        options = (params[key] for key in ("length", "reverse", "unroll"))
        carry, ys = lax.scan(step, initial, xs, *options)
        return [*carry, *ys]
