"""Custom calls: StableHLO's dynamic extensions, assertions, and kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from jaxlib.mlir.dialects import stablehlo

from polyshape.lowering.dims import Condition, Expr, Shape
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.program import Block, Instruction, Routine, Text, Value
from polyshape.lowering.rules.dynamic import static_slice
from polyshape.lowering.site import RULES, NeedsSizes, OpSite, rule

ShapeFunction: TypeAlias = Callable[..., Sequence[Sequence[int]]]
SHAPE_FUNCTIONS: dict[str, ShapeFunction] = {}


def register_shape_function(target: str, fn: ShapeFunction) -> None:
    """Tells refinement the result shapes of a custom-call target.

    Args:
        target: The name that the kernel is registered under.
        fn: Takes one shape per operand and returns a list with one shape per result. Shapes
            are tuples of ints.
    """
    if not isinstance(target, str) or not callable(fn):
        raise SpecError(f"Expected a target name and a function; got {target!r} and {fn!r}.")
    SHAPE_FUNCTIONS[target] = fn


@rule("custom_call")
def custom_call(site: OpSite, *operands: Value) -> Sequence[Value]:
    special = RULES.get("@" + site.scalar("call_target_name"))
    return special(site, *operands) if special else _kernel(site, operands, {})


def _kernel(
    site: OpSite, operands: Sequence[Value], attributes: dict[str, Text | None]
) -> list[Value]:
    shapes: Sequence[Shape] | None = None
    positions = site.ints("indices_of_shape_operands")
    kept = [i for i in range(len(operands)) if i not in positions]
    if positions:
        shapes = [site.sizes(site.operands[i], "result shape") for i in positions]
        attributes["indices_of_shape_operands"] = None
        if (layouts := site.attribute("operand_layouts")) is not None:
            attributes["operand_layouts"] = (f"[{', '.join(str(layouts[i]) for i in kept)}]",)
    elif any(site.lifter.declared(r.type).dynamic for r in site.op.results):
        shapes = _declared_shapes(site, operands)

    callees = []
    for reference in site.attribute("called_computations") or ():
        source = site.lifter.symbols[reference.value].regions[0].blocks[0]
        callees.append(site.lifter.function(reference.value, site.static_arguments(source)))
    if callees:
        attributes["called_computations"] = (f"[{', '.join(f'@{f.name}' for f in callees)}]",)
    effect = site.attribute("has_side_effect")
    return site.emit(
        shapes,
        operands=[operands[i] for i in kept],
        callees=callees,
        effectful=effect is not None and effect.value,
        attributes=attributes,
    )


def _declared_shapes(site: OpSite, operands: Sequence[Value]) -> Sequence[Shape]:
    """Result shapes from a registered function, or from aliased operands. Never a guess."""
    target = site.scalar("call_target_name")
    declared = [site.lifter.declared(result.type) for result in site.op.results]
    if target in SHAPE_FUNCTIONS:
        return _call_shape_function(site, target, operands, [d.shape or () for d in declared])
    aliased = {}
    for alias in map(stablehlo.OutputOperandAlias, site.attribute("output_operand_aliases") or ()):
        aliased[(*alias.output_tuple_indices, 0)[0]] = operands[alias.operand_index].dims
    if all(i in aliased or not d.dynamic for i, d in enumerate(declared)):
        return [aliased.get(i, ()) for i in range(len(declared))]
    raise site.error(
        "nothing says what its result shapes are",
        Suggestion(f"call ps.register_shape_function({target!r}, lambda *shapes: [...]) first."),
    )


def _call_shape_function(
    site: OpSite, target: str, operands: Sequence[Value], declared: Sequence[tuple[int, ...]]
) -> Sequence[Shape]:
    inputs = [x.dims for x in operands]
    if any(isinstance(size, Expr) for shape in inputs for size in shape):
        raise NeedsSizes  # User code may branch on a size, so it is only ever shown numbers.
    try:
        shapes = [tuple(map(operator.index, shape)) for shape in SHAPE_FUNCTIONS[target](*inputs)]
    except Exception as error:
        raise site.error(f"its shape function failed on {inputs} with {error!r}") from error
    agree = len(shapes) == len(declared) and all(
        len(a) == len(b) and all(y in (-1, x) for x, y in zip(a, b, strict=True))
        for a, b in zip(shapes, declared, strict=True)
    )
    if not agree:
        types = ", ".join(str(result.type) for result in site.op.results)
        raise site.error(f"its shape function returned {shapes} for results of types {types}")
    return shapes


@rule("@shape_assertion")
def shape_assertion(site: OpSite, holds: Value, *inputs: Value) -> list[Value]:
    (truth,) = site.sizes(holds, "condition")
    if truth != 1:
        values = [site.sizes(x, "message")[0] for x in inputs]
        site.lifter.require(Condition(truth, "!="), site.scalar("error_message"), values, site.op)
    return []


@rule("@mhlo.topk")
def legacy_top_k(site: OpSite, x: Value) -> list[Value]:
    return site.emit([(*x.dims[:-1], site.attribute("mhlo.attributes")["k"].value)] * 2)


@rule("@stablehlo.dynamic_top_k")
def dynamic_top_k(site: OpSite, x: Value, count: Value) -> list[Value]:
    """Becomes the composite that a static `top_k` serialises to, which XLA recognises."""
    (k,) = site.sizes(count, "k")
    shape = site.results([(*x.dims[:-1], k)] * 2)[0].dims
    callee = _top_k_by_sorting(site, x.fresh(), shape)
    return site.emit(
        [shape, shape],
        name="stablehlo.composite",
        operands=[x],
        callees=[callee],
        attributes={
            "version": ("1 : i32",),
            "name": ('"chlo.top_k"',),
            "composite_attributes": ("{k = ", k, " : i64}"),
            "decomposition": (f"@{callee.name}",),
        },
        inherits=False,
    )


def _top_k_by_sorting(site: OpSite, x: Value, shape: Shape) -> Routine:
    def node(name: str, operands: list[Value], results: list[Value], **attrs: Text) -> Instruction:
        return Instruction(name, operands, results, site.op, attrs, inherits=False)

    order = {"comparison_direction": ("#stablehlo<comparison_direction GT>",)}
    if "f" in x.element:
        order["compare_type"] = ("#stablehlo<comparison_type TOTALORDER>",)
    scalars = [Value((), e) for e in (x.element, x.element, "i32", "i32")]
    compare = node("stablehlo.compare", scalars[:2], [Value((), "i1")], **order)

    inner = OpSite(site.lifter, site.op, site.env, Block([x], []))
    axis = (f"{len(shape) - 1} : i64",)
    columns = [x, inner.build("iota", [], Value(x.shape, "i32"), iota_dimension=axis)]
    ordered = [column.fresh() for column in columns]
    sort = node("stablehlo.sort", columns, ordered, dimension=axis, is_stable=("true",))
    sort.regions = [Block(scalars, [compare, node("stablehlo.return", compare.results, [])])]
    inner.block.nodes.append(sort)
    window = [0] * len(shape), shape, [1] * len(shape)
    heads = [
        static_slice(inner, column, Value(shape, column.element), *window) for column in ordered
    ]
    inner.block.nodes.append(node("func.return", heads, []))
    return Routine(site.lifter.symbol("chlo.top_k.impl"), inner.block, [0])


@rule("@stablehlo.dynamic_approx_top_k")
def dynamic_approx_top_k(site: OpSite, *operands: Value) -> list[Value]:
    positions = site.ints("indices_of_shape_operands")
    *data, count = operands[: len(operands) - len(positions)]
    (k,) = site.sizes(count, "k")
    config = str(site.attribute("mhlo.backend_config")).removesuffix("}")
    attributes: dict[str, Text | None] = {
        "call_target_name": ('"ApproxTopK"',),
        "mhlo.backend_config": (config, ", top_k = ", k, " : i64}"),
    }
    return _kernel(site, data, attributes)


@rule("@stablehlo.dynamic_rng_bit_generator")
def dynamic_rng_bit_generator(site: OpSite, state: Value, shape: Value) -> list[Value]:
    return site.emit(
        [state.dims, site.sizes(shape, "output shape")],
        name="stablehlo.rng_bit_generator",
        operands=[state],
        attributes={"rng_algorithm": (str(site.attribute("rng_algorithm")),)},
        inherits=False,
    )
