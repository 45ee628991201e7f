"""Data-dependent sizes: a variable whose true size is computed by the program, not passed in."""

from __future__ import annotations

from typing import NoReturn

from jax.extend import core
from jax.interpreters import batching

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import Site, rule
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array


class _DefinesSize(core.Effect):
    """Keeps the definition alive, though only shapes depend on it."""


DEFINES_SIZE = _DefinesSize()
compat.allow_everywhere(_DefinesSize)

# `define_size_p.bind(value, variable=dim)` makes `value` the true size of the variable `dim`.
define_size_p = core.Primitive("define_size")
define_size_p.multiple_results = True
define_size_p.def_effectful_abstract_eval(lambda *_, **__: ((), {DEFINES_SIZE}))


def _under_vmap(*_: object, **__: object) -> NoReturn:
    raise ExportError(
        "A data-dependent size cannot differ between the lanes of a vmap.",
        Suggestion("keep the mask and use jnp.where, or a reduction's where= argument."),
    )


batching.fancy_primitive_batchers[define_size_p] = lambda axis, args, dims, **params: (
    (define_size_p.bind(*args, **params), []) if dims[0] is None else _under_vmap()
)


def define(variables: dict[str, Array], name: str, value: Array, may_repeat: bool) -> None:
    if name in variables and not may_repeat:
        raise ExportError(
            "A function with a data-dependent size is called twice from one cached jax.jit trace, "
            "so the two sizes cannot be told apart.",
            Suggestion(
                "remove jax.jit from the function that calls ps.ops.compress, nonzero or unique."
            ),
        )
    variables.setdefault(name, arrays.as_index(value))


@rule("define_size")
def define_size(site: Site, value: Operand, **_: object) -> list[Array]:
    name = str(site.eqn.params["variable"])
    define(site.extents.variables, name, value.data, site.interpreter.recomputing)
    return []
