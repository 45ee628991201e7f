"""Inlines calls, so that a group can reach into `jnp.where` or a jitted layer.

An op that is written twice is kept once. XLA does that too, but cannot see into the kernel.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.source_info_util import SourceInfo

from polyshape.bucketing import custom, survey
from polyshape.kernels.grouping import rewrites
from polyshape.lowering import compat
from polyshape.lowering.types import Array, Aval, Equation, Jaxpr, Var

_CALLS = frozenset("jit closed_call custom_jvp_call custom_vjp_call".split())
# JAX lists no effect for these, but each run may give another result.
_UNREPEATABLE = ("rng_uniform", "pure_callback")


@dataclasses.dataclass(frozen=True, eq=False)
class FlatLiteral:
    """A literal of a flat jaxpr. Unlike JAX's own it can be a key, as a variable can."""

    val: Array
    aval: Aval


class Flat(NamedTuple):
    """A jaxpr. `constants` has the value of each variable that stands for one."""

    invars: Sequence[Var]
    constants: dict[Var, Array]
    eqns: list[Equation]
    outvars: Sequence[Var]


def flatten(closed: Jaxpr, matters: Callable[[Equation], bool]) -> Flat:
    """Inlines the calls for which `matters(eqn)`, and drops `x * 1`. All variables are new."""
    invars = [core.Var(v.aval) for v in closed.invars]
    flat = Flat(invars, {}, [], ())
    by_id: dict[int, Var] = {}
    known: dict[Hashable, list[Var]] = {}
    narrow_products: dict[Var, Equation] = {}

    def add(eqn: Equation, operands: list[Var], source: SourceInfo) -> list[Var]:
        key = _identity(eqn, operands)
        if key not in known:
            known[key] = [core.Var(v.aval) for v in eqn.outvars]
            flat.eqns.append(eqn.replace(invars=operands, outvars=known[key], source_info=source))
            if eqn.primitive.name in survey.PRODUCTS and known[key][0].aval.dtype == jnp.bfloat16:
                narrow_products[known[key][0]] = flat.eqns[-1]
        return known[key]

    def inline(closed: Jaxpr, arguments: Sequence[Var], caller: SourceInfo | None) -> list[Var]:
        jaxpr, consts = compat.open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, arguments, strict=True))
        for v, const in zip(jaxpr.constvars, consts, strict=True):
            env[v] = by_id.setdefault(id(const), core.Var(v.aval))
            flat.constants[env[v]] = const

        def read(atom: Var) -> Var:
            if isinstance(atom, core.Literal):
                return by_id.setdefault(id(atom), FlatLiteral(atom.val, atom.aval))
            return env[atom]

        for eqn in jaxpr.eqns:
            source, operands = _source(eqn, caller), [*map(read, eqn.invars)]
            if _is_plain_call(eqn) and matters(eqn):
                results = inline(survey.subjaxprs(eqn)[0], operands, source)
            elif (kept := rewrites.unchanged_operand(eqn, eqn.invars)) is not None:
                results = [operands[kept]]
            elif _widens(eqn) and (product := narrow_products.get(operands[0])):
                params = product.params | {"preferred_element_type": np.dtype(np.float32)}
                wide = product.replace(params=params, outvars=eqn.outvars)
                results = add(wide, product.invars, product.source_info)
            else:
                results = add(eqn, operands, source)
            env.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    return flat._replace(outvars=inline(closed, invars, None))


def _widens(eqn: Equation) -> bool:
    """Under JAX 0.10, XLA does not round a product to bfloat16 only to widen it, as for logits."""
    is_conversion = eqn.primitive.name == "convert_element_type" and jax.__version_info__ < (0, 11)
    return bool(is_conversion and eqn.params["new_dtype"] == np.float32)


def _identity(eqn: Equation, operands: Sequence[Var]) -> Hashable:
    """Equal for ops that give the same results."""
    name = eqn.primitive.name
    if eqn.effects or survey.runs_any(eqn, _UNREPEATABLE):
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


def _atom_identity(atom: Var) -> Hashable:
    if isinstance(atom, core.Var):
        return id(atom)
    if isinstance(atom.val, survey.Hole) or np.ndim(atom.val):
        return atom.aval, id(atom.val)
    return atom.aval, np.asarray(atom.val).tobytes()


def _is_plain_call(eqn: Equation) -> bool:
    name = eqn.primitive.name
    is_call = name in _CALLS or (name == "remat2" and not eqn.params["differentiated"])
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return False
    return is_call and not eqn.effects and custom.rule_for(eqn) is None


def _source(eqn: Equation, caller: SourceInfo | None) -> SourceInfo:
    """Inside JAX's own functions, an op is attributed to the user's line that called them."""
    source: SourceInfo = eqn.source_info
    if caller is None:
        return source
    has_user = next(compat.user_frames(source.traceback), None) is not None
    return source.replace(
        traceback=source.traceback if has_user else caller.traceback,
        name_stack=caller.name_stack + source.name_stack,
    )
