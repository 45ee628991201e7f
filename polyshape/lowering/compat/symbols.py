"""JAX's symbolic sizes, and the functions of JAX that a symbolic trace patches or knows by name."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from polyshape.lowering.compat.names import Feature, full_name, has, missing, private
from polyshape.lowering.types import Aval, Extent, IrValue, LoweringContext

# JAX's symbolic dimension class.
DimExpr: Any = type(jax.export.symbolic_shape("n")[0])
# The value of a symbolic dimension, if it has no variable.
constant_of: Callable[[Extent], int | None] = private(
    "export.shape_poly:_DimExpr._to_constant",
    otherwise=lambda _: None,
    needed_for=Feature.SYMBOLIC_TRACES,
)

# By name, the modules in which JAX's own code looks a patched function up, and the parameters that
# its twin takes by position. Without a patch JAX refuses a symbolic size, or is slower with it.
_PATCHED = {
    "nonzero": ("numpy.lax_numpy", "a"),
    "unique": ("numpy.setops", "ar"),
    "compress": ("numpy.lax_numpy", "condition a axis"),
    "repeat": ("numpy.lax_numpy", "a repeats axis"),
    "scan": ("lax.control_flow.loops", "f init xs length"),
    "while_loop": ("lax.control_flow.loops", "cond_fun body_fun init_val"),
    "roll": ("numpy.lax_numpy", "a shift axis"),
    "diag_indices": ("numpy.lax_numpy", "n ndim"),
    "_split": ("numpy.lax_numpy", "op ary indices_or_sections axis"),
    "_arange": ("numpy.lax_numpy", "start stop step"),
    "_parse_indices": ("numpy.indexing", "indices shape"),
    "rewriting_take": ("numpy.indexing", "arr idx"),
    "_normalize_index": ("numpy.indexing", "index axis_size"),
    "int_dtype_for_dim": ("lax.utils", "d"),
    "int_dtype_for_shape": ("lax.utils", "shape"),
    "dimension_as_value": ("core", "d"),
    "concrete_or_error": ("core", "force val context"),
    "eval_dynamic_shape": ("interpreters.mlir", "ctx shape"),
    "_resize": ("image.scale", "image shape method antialias precision"),
    "searchsorted": ("numpy.lax_numpy", "a v side sorter"),
    "associative_scan": ("lax.control_flow.loops", "fn elems reverse axis"),
    "_shuffle": ("random.core", "key x axis"),
    "_pad_wrap": ("numpy.lax_numpy", "array pad_width"),
    "operator": ("lax.convolution numpy.fft numpy.setops", ""),
    "ragged_dot_general": ("lax.lax", "lhs rhs group_sizes ragged_dot_dimension_numbers"),
    "_reduce_jvp": ("lax.lax", "reducer init_values primals tangents axes"),
    "_get_window_mask": ("nn.functions", "T S local_window_size"),
}
_ASSERTIONS = "export.shape_poly:ShapeConstraints"
_STRATEGIES = "numpy.indexing:IndexingStrategy"
_strategies = private(_STRATEGIES, check=lambda kinds: hasattr(kinds, "GATHER"))
# The first position, the step and the count of a slice of an axis.
slice_window: Callable[[slice, Extent], Any] = private("core:canonicalize_slice")
cast_index: Callable[[Any, Any], Any] = private(
    "lax.lax:_clamp_and_cast_index", otherwise=jax.lax.convert_element_type
)


def indexing_strategy(name: str) -> Any:
    return _strategies[name]


def _takes(parameters: str) -> Callable[[Any], bool]:
    def check(fn: Any) -> bool:
        if not parameters:
            return fn is operator
        return (
            list(inspect.signature(fn).parameters)[: len(parameters.split())] == parameters.split()
        )

    return check


_RESAMPLING = "image.scale:_scale_and_translate", "image.scale:_kernels"
resample: Callable[..., Any] = private(
    _RESAMPLING[0],
    check=_takes("x output_shape spatial_dims scale translation kernel antialias precision"),
)
# The radius and the function of each `jax.image.ResizeMethod` that interpolates.
RESIZE_KERNELS: dict[Any, Any] = private(
    _RESAMPLING[1], check=lambda kernels: all(type(x) is tuple for x in kernels.values())
)


def _find_homes() -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {name: [] for name in _PATCHED}
    for name, (modules, parameters) in _PATCHED.items():
        for module in modules.split():
            if private(f"{module}:{name}", otherwise=False, check=_takes(parameters)):
                found[name].append(sys.modules[full_name(module)])
    cls = private(_ASSERTIONS, check=lambda cls: hasattr(cls, "shape_assertions"))
    einsum = "numpy.einsum"
    is_intact = private(f"{einsum}:_poly_einsum_handlers", otherwise=False) and private(
        f"{einsum}:opt_einsum", otherwise=False
    )
    found["next_code"] = (
        [sys.modules[full_name("checkify")]]
        if private("checkify:next_code", otherwise=False)
        else []
    )
    found["_poly_einsum_handlers"] = [sys.modules[full_name(einsum)]] if is_intact else []
    if not has(_STRATEGIES, "core:canonicalize_slice"):
        found["rewriting_take"] = []
    normalize = private("numpy.indexing:_normalize_index", otherwise=False)
    if not normalize or "int_dtype_for_dim" not in normalize.__code__.co_names:
        found["_normalize_index"] = []  # It never widens an index.
    if not has(*_RESAMPLING):
        found["_resize"] = []
    return found | {"shape_assertions": [cls] if has(_ASSERTIONS) else []}


_HOMES = _find_homes()


def _named(module: str, names: str, check: Callable[[Any], bool], **options: Any) -> frozenset[str]:
    """Those of these functions whose code still has their name, and passes `check`."""

    def is_intact(name: str, fn: Any) -> bool:
        code = getattr(inspect.unwrap(fn), "__code__", None)
        return code is not None and code.co_name == name and check(code)

    return frozenset(
        name
        for name in names.split()
        if private(
            f"{module}:{name}", otherwise=False, check=functools.partial(is_intact, name), **options
        )
    )


def _decides_by_shape(code: Any) -> bool:
    """Whether it still looks at shapes or catches their errors itself, and not in a helper."""
    return "shape" in code.co_names or bool(code.co_exceptiontable)


# Their results depend on comparing shapes. Unnoticed, such a comparison would be silently false.
COMPARING = _named(
    "jax.numpy",
    "array_equal array_equiv cov corrcoef",
    _decides_by_shape,
    needed_for=Feature.SYMBOLIC_TRACES,
)
# They take `len(x)` of a traced array. In a function that is not known, that raises an error.
MEASURING = (
    _named("numpy.lax_numpy", "_interp digitize _conv histogram", bool)
    | _named("numpy.setops", "_unique _unique_sorted_mask", bool)
    | _named("numpy.polynomial", "polyfit", bool)
)
# The files of JAX that only call what they are given.
PASSING_ON = tuple(
    inspect.unwrap(fn).__code__.co_filename for fn in (jax.tree.map, jax.tree_util.tree_map)
)
# What else the hooks wrap, or know by name.
for _place, _check in {
    "jax.core:ShapedArray.str_short": callable,
    "jax.core:Tracer.shape": lambda x: isinstance(x, property),
    "jax.core:Tracer.size": lambda x: isinstance(x, property),
}.items():
    private(_place, check=_check, needed_for=Feature.SYMBOLIC_TRACES)


def homes(name: str) -> list[Any]:
    """The modules and classes in which JAX's own code looks up `name`."""
    return _HOMES.get(name, [])


def dimension_values(context: LoweringContext) -> dict[str, IrValue]:
    """Each variable's value in the module, from a lowering rule's context. Empty if they moved."""
    try:
        variables = context.module_context.shape_poly_state.dim_vars
        return dict(zip(variables, context.dim_var_values, strict=False))
    except AttributeError:
        return {}


def constraints_of(avals: Sequence[Aval]) -> list[str]:
    """The constraints of the scope that the avals' symbolic dimensions belong to."""
    scopes = {d.scope for aval in avals for d in aval.shape if isinstance(d, DimExpr)}
    try:
        return [c.debug_str for scope in scopes for c in scope._explicit_constraints]
    except AttributeError as error:
        raise missing(f"SymbolicScope's {error.name}") from None
