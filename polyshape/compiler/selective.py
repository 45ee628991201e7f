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
from jax.extend import core
from jax.interpreters import ad

from polyshape.bucketing import survey
from polyshape.bucketing.arrays import is_differentiable
from polyshape.bucketing.rules.control import switch
from polyshape.call_op import linear_p
from polyshape.frontend import replay
from polyshape.lowering import compat
from polyshape.lowering.errors import NotSelective
from polyshape.lowering.types import Array, Equation, Jaxpr, Var

_CALLS = ("jit", "closed_call", "remat2", "shard_map")
# Each result of these comes from one operand.
_PAIRWISE = ("device_put", "optimization_barrier", "psum", "psum_invariant", "pvary")
# If one result of these is used, JAX too gives the others zero cotangents.
_RULES = ("custom_lin", "linear_call", "custom_linear_solve", linear_p.name)


class _Reach(NamedTuple):
    """Of the operands and the results of an equation, or of a jaxpr."""

    inputs: Sequence[int]
    outputs: Sequence[int]


def vjp(fn: Callable[..., list[Array]], primals: Sequence[Array], used: Array) -> tuple[Any, Any]:
    """`jax.vjp`, as if `fn` returned only the results that the bool vector `used` marks.

    At least one must be marked, and the others' cotangents must be zero.
    """
    outputs, linear = jax.linearize(fn, *primals)
    jaxpr = jax.make_jaxpr(linear)(*primals)
    operands = (atom for eqn in survey.equations(jaxpr) for atom in eqn.invars)
    if any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in operands):
        raise NotSelective("Derivatives pass through a jax.Ref.")
    gates = _Gates(used)
    reach = _Reach([gates.everything] * len(primals), _own_bits(outputs))

    def gated(*tangents: Array) -> list[Array]:
        return gates.run(jaxpr, reach, [True] * len(tangents), *tangents)

    return outputs, jax.linear_transpose(gated, *primals)


def _own_bits(items: Sequence[object]) -> list[int]:
    return [1 << i for i in range(len(items))]


def _union(reaches: Iterable[int]) -> int:
    return functools.reduce(operator.or_, reaches, 0)


def _note(cotangent: Array, _: object, *, note: Callable[[], None]) -> list[Array]:
    note()
    return [cotangent]


# The identity. It calls `note` if it is transposed, which it is not for a symbolic zero.
_noting_p = core.Primitive("polyshape_noting")
_noting_p.def_abstract_eval(lambda x, note: x)
ad.deflinear2(_noting_p, _note)


def _given_a_cotangent(eqn: Equation) -> set[int]:
    """The operands of a `custom_vjp`'s linear part for which its rule does not return None."""
    count = eqn.params["num_res"]
    found: set[int] = set()

    def transpose(operands: Sequence[Array], cotangents: Sequence[Array]) -> None:
        def linear(*tangents: Array) -> list[Array]:
            noted = [
                _noting_p.bind(x, note=functools.partial(found.add, i))
                for i, x in enumerate(tangents, count)
            ]
            results = replay.bind(eqn, [*operands[:count], *noted], eqn.params)
            return [x for x in results if is_differentiable(x.dtype)]

        jax.linear_transpose(linear, *operands[count:])(cotangents)

    results = [v.aval for v in eqn.outvars if is_differentiable(v.aval.dtype)]
    with eqn.ctx.manager:
        jax.make_jaxpr(transpose)([v.aval for v in eqn.invars], results)
    return found


class _Analysis:
    """Works out reaches, backwards from those of the results."""

    def __init__(self) -> None:
        self._given: dict[Equation, set[int]] = {}

    def of_jaxpr(self, closed: Jaxpr, outputs: Sequence[int]) -> tuple[list[int], list[_Reach]]:
        """The reach of each input, and of each equation."""
        jaxpr, _ = compat.open_jaxpr(closed)
        known: dict[Var, int] = {}

        def add(atoms: Sequence[Var], reaches: Sequence[int]) -> None:
            for atom, reach in zip(atoms, reaches, strict=True):
                if not isinstance(atom, core.Literal):
                    known[atom] = known.get(atom, 0) | reach

        add(jaxpr.outvars, outputs)
        found = []
        for eqn in reversed(jaxpr.eqns):
            found.append(self.of_equation(eqn, [known.get(v, 0) for v in eqn.outvars]))
            add(eqn.invars, found[-1].inputs)
        return [known.get(v, 0) for v in jaxpr.invars], found[::-1]

    def of_equation(self, eqn: Equation, outputs: Sequence[int]) -> _Reach:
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

    def _of_scan(self, eqn: Equation, outputs: list[int]) -> _Reach:
        fixed, carried = compat.scan_counts(eqn.params, eqn.invars)
        while True:
            inputs, _ = self.of_jaxpr(eqn.params["jaxpr"], outputs)
            carry = [inputs[fixed + i] | outputs[i] for i in range(carried)]
            if carry == outputs[:carried]:
                inputs[fixed : fixed + carried] = carry
                return _Reach(inputs, outputs)
            outputs[:carried] = carry

    def linear_results(self, eqn: Equation, linear: Sequence[bool]) -> list[bool]:
        """Which results depend on the `linear` operands. Under `jax.checkpoint`, not all do."""
        inputs = self.of_equation(eqn, _own_bits(eqn.outvars)).inputs
        reached = _union(reach for reach, flag in zip(inputs, linear, strict=True) if flag)
        return [bool(reached & bit) for bit in _own_bits(eqn.outvars)]


class _Gates:
    """Runs linear jaxprs under a JAX trace, and adds the gates."""

    def __init__(self, used: Array) -> None:
        self.everything = (1 << len(used)) - 1
        self._used = used
        self._analysis = _Analysis()

    def run(
        self, closed: Jaxpr, reach: _Reach, linear: Sequence[bool], *args: Array
    ) -> list[Array]:
        """`linear`: which of the arguments are tangents. The others are residuals."""
        jaxpr, _ = compat.open_jaxpr(closed)
        reaches = iter(self._analysis.of_jaxpr(closed, reach.outputs)[1])
        tangents: dict[Var, int] = {}

        def note(variables: Sequence[Var], reaches: Sequence[int], flags: Sequence[bool]) -> None:
            for v, reach, flag in zip(variables, reaches, flags, strict=True):
                if flag and is_differentiable(v.aval.dtype):
                    tangents[v] = reach

        def is_tangent(atom: Var) -> bool:
            return not isinstance(atom, core.Literal) and atom in tangents

        def use(atom: Var, x: Array, reach: int) -> Array:
            return self._gate(x, reach) if is_tangent(atom) and tangents[atom] != reach else x

        def step(eqn: Equation, operands: Sequence[Array]) -> Sequence[Array]:
            own, flags = next(reaches), [*map(is_tangent, eqn.invars)]
            if not any(flags):
                return replay.bind(eqn, operands, eqn.params)
            reached = self._analysis.linear_results(eqn, flags)
            note(eqn.outvars, own.outputs, reached)
            gated = [*map(use, eqn.invars, operands, own.inputs)]
            return self._step(eqn, own, flags, reached, gated)

        note(jaxpr.invars, reach.inputs, linear)
        return [*map(use, jaxpr.outvars, replay.evaluate(closed, args, step), reach.outputs)]

    def _gate(self, x: Array, reach: int) -> Array:
        if reach == self.everything or not is_differentiable(x.dtype):
            return x
        return lax.select(*compat.varying_alike([self._is_used(reach), x, lax.full_like(x, 0)]))

    def _is_used(self, reach: int) -> Array:
        members = np.array([bool(reach & bit) for bit in _own_bits(range(len(self._used)))])
        return jnp.any(self._used & members)

    def _step(
        self,
        eqn: Equation,
        reach: _Reach,
        linear: Sequence[bool],
        reached: Sequence[bool],
        operands: Sequence[Array],
    ) -> Sequence[Array]:
        name, params = eqn.primitive.name, eqn.params
        distinct = {r for r, flag in zip(reach.outputs, reached, strict=True) if r and flag}
        if name in _PAIRWISE or len(distinct) < 2:
            results = replay.bind(eqn, operands, params)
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
            inner = _Reach(reach.inputs[1:], reach.outputs)
            each = [functools.partial(self.run, b, inner, linear[1:]) for b in params["branches"]]
            return [*switch(params, operands[0], each, *operands[1:])]
        if name == "scan":
            fixed, carried = compat.scan_counts(params, operands)
            inputs = [*linear[:fixed], *reached[:carried], *linear[fixed + carried :]]
            turn = functools.partial(self.run, params["jaxpr"], reach, inputs)
            return replay.scan(params, operands, lambda _, args: (None, turn(*args)), None)[1]
        if name not in _CALLS or name == "shard_map":
            raise NotSelective(f"The results of a {name} are used apart from each other.")
        body: Callable[..., list[Array]] = functools.partial(
            self.run, survey.subjaxprs(eqn)[0], reach, linear
        )
        if name == "remat2":
            body = jax.checkpoint(body, prevent_cse=bool(params["prevent_cse"]))
        return body(*operands)
