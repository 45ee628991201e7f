"""Data-dependent sizes: a variable whose true size is computed by the program, not passed in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NoReturn

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching

from polyshape.bucketing import arrays, survey
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import Site, rule
from polyshape.lowering import compat
from polyshape.lowering.dims import var
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, Extent, Jaxpr

# The limit of a size that no shape bounds, such as that of `jnp.arange(count)`.
UNBOUNDED = 2**24


class _DefinesSize(core.Effect):
    """Keeps an op alive, though only shapes or errors depend on it."""


DEFINES_SIZE = _DefinesSize()
compat.allow_everywhere(_DefinesSize)


def _primitive(name: str, *results: jax.core.ShapedArray) -> core.Primitive:
    made = core.Primitive(name)
    made.multiple_results = True
    made.def_effectful_abstract_eval(lambda *_, **__: (results, {DEFINES_SIZE}))
    return made


# `bind(value, variable=dim)` makes `value` the true size of the variable `dim`, or its capacity if
# that is less, and returns which. With `is_room=True` the capacity is what is wanted.
define_size_p = _primitive("define_size", jax.core.ShapedArray((), np.int32))
# `bind(value, variable=dim)` says that the capacity of `dim` must be `value` at least.
need_room_p = _primitive("need_room")
# `bind(holds, reason=text)` makes the call fail unless it holds.
require_p = _primitive("require")


def _under_vmap() -> NoReturn:
    raise ExportError(
        "A data-dependent size cannot differ between the lanes of a jax.vmap.",
        Suggestion("use ps.vmap, or keep the mask and use jnp.where."),
    )


batching.fancy_primitive_batchers[define_size_p] = lambda axis, args, dims, **params: (
    (define_size_p.bind(*args, **params), [None]) if dims[0] is None else _under_vmap()
)
batching.fancy_primitive_batchers[need_room_p] = lambda axis, args, dims, **params: (
    need_room_p.bind(args[0].max(), **params),
    [],
)
batching.fancy_primitive_batchers[require_p] = lambda axis, args, dims, **params: (
    require_p.bind(args[0].all(), **params),
    [],
)


def define(
    variables: dict[str, Array], name: str, value: Array, capacity: Extent, may_repeat: bool
) -> Array:
    if name in variables and not may_repeat:
        raise ExportError(
            "One trace of a function with a data-dependent size is run twice, so the two sizes "
            "cannot be told apart.",
            Suggestion("call the function twice, and not its jaxpr."),
        )
    most = lax.full_like(value, arrays.as_index(jax.numpy.asarray(capacity)), np.int32)
    return variables.setdefault(name, lax.min(lax.max(arrays.as_index(value), np.int32(1)), most))


@rule("define_size")
def define_size(site: Site, value: Operand, **_: object) -> list[Array]:
    name, extents = str(site.eqn.params["variable"]), site.extents
    may_repeat = site.interpreter.recomputing
    return [define(extents.variables, name, value.data, extents.capacity(var(name)), may_repeat)]


@rule("scoped", merged=True)
def scoped(site: Site, *operands: Operand, jaxpr: Jaxpr) -> list[Array]:
    return site.interpreter.call_nested(jaxpr, *(x.leading().data for x in operands))


def defined(jaxpr: Jaxpr, *, outside_bodies: bool = False) -> Iterator[str]:
    """The variables that a jaxpr defines; or those that it does outside any loop or branch."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "define_size":
            yield str(eqn.params["variable"])
        elif not (outside_bodies and eqn.primitive.name in ("cond", "scan", "while", "scoped")):
            for inner in survey.subjaxprs(eqn):
                yield from defined(inner, outside_bodies=outside_bodies)
