"""Inlines calls, so that a group can reach into `jnp.where` or a jitted layer.

An op that is written twice is kept once. XLA does that too, but cannot see into the kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from polyshape.bucketing import custom, survey
from polyshape.kernels.grouping import rewrites
from polyshape.lowering import compat

_CALLS = frozenset("jit closed_call custom_jvp_call custom_vjp_call".split())


class Flat(NamedTuple):
    """A jaxpr. `constants` has the value of each variable that stands for one."""

    invars: Sequence[Any]
    constants: dict[Any, Any]
    eqns: list[Any]
    outvars: Sequence[Any]


def flatten(closed: Any, matters: Callable[[Any], bool]) -> Flat:
    """Inlines the calls for which `matters(eqn)`, and drops `x * 1`. All variables are new."""
    invars = [core.Var(v.aval) for v in closed.invars]
    flat = Flat(invars, {}, [], ())
    by_id: dict[int, Any] = {}
    known: dict[Hashable, list[Any]] = {}

    def add(eqn: Any, operands: list[Any], source: Any) -> list[Any]:
        key = _identity(eqn, operands)
        if key not in known:
            known[key] = [core.Var(v.aval) for v in eqn.outvars]
            flat.eqns.append(eqn.replace(invars=operands, outvars=known[key], source_info=source))
        return known[key]

    def inline(closed: Any, arguments: Sequence[Any], caller: Any) -> list[Any]:
        jaxpr, consts = compat.open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, arguments, strict=True))
        for v, const in zip(jaxpr.constvars, consts, strict=True):
            env[v] = by_id.setdefault(id(const), core.Var(v.aval))
            flat.constants[env[v]] = const

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x if isinstance(x, core.Literal) else env[x] for x in atoms]

        for eqn in jaxpr.eqns:
            source, operands = _source(eqn, caller), read(eqn.invars)
            if _is_plain_call(eqn) and matters(eqn):
                results = inline(survey.subjaxprs(eqn)[0], operands, source)
            elif (kept := rewrites.unchanged_operand(eqn, eqn.invars)) is not None:
                results = [operands[kept]]
            else:
                results = add(eqn, operands, source)
            env.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    return flat._replace(outvars=inline(closed, invars, None))


def _identity(eqn: Any, operands: Sequence[Any]) -> Hashable:
    """Equal for ops that give the same results."""
    name = eqn.primitive.name
    if eqn.effects or not _is_repeatable(eqn):
        return object()
    atoms = [*map(_atom_identity, operands)]
    key = (
        eqn.primitive,
        eqn.ctx,
        frozenset(atoms) if name in ("add", "mul") else tuple(atoms),
        tuple(v.aval for v in eqn.outvars),
        tuple(eqn.params.items()),
    )
    try:
        hash(key)
    except TypeError:  # A parameter of another library's op.
        return object()
    return key


def _is_repeatable(eqn: Any) -> bool:
    """JAX lists no effect for these, but each run may give another result."""
    inner = (each for jaxpr in survey.subjaxprs(eqn) for each in survey.equations(jaxpr))
    return all(
        each.primitive.name not in ("rng_uniform", "pure_callback") for each in (eqn, *inner)
    )


def _atom_identity(atom: Any) -> Hashable:
    if not isinstance(atom, core.Literal):
        return id(atom)
    if isinstance(atom.val, survey.Hole) or np.ndim(atom.val):
        return atom.aval, id(atom.val)
    return atom.aval, np.asarray(atom.val).tobytes()


def _is_plain_call(eqn: Any) -> bool:
    name = eqn.primitive.name
    is_call = name in _CALLS or (name == "remat2" and not eqn.params["differentiated"])
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return False
    return is_call and not eqn.effects and custom.rule_for(eqn) is None


def _source(eqn: Any, caller: Any) -> Any:
    """Inside JAX's own functions, an op is attributed to the user's line that called them."""
    source = eqn.source_info
    if caller is None:
        return source
    has_user = next(compat.user_frames(source.traceback), None) is not None
    return source.replace(
        traceback=source.traceback if has_user else caller.traceback,
        name_stack=caller.name_stack + source.name_stack,
    )
