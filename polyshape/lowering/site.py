"""What a refinement rule sees: one op, its lifted operands, and ways to emit its static twin."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.errors import RefinementError, Suggestion
from polyshape.lowering.lift import Lifter
from polyshape.lowering.program import (
    Block,
    Instruction,
    Routine,
    Text,
    Value,
    dense_attribute,
    describe,
    source_line,
)
from polyshape.lowering.types import IrBlock, IrOp, IrValue

# A rule returns the values that stand for the op's results.
Rule: TypeAlias = Callable[..., Sequence[Value]]
RULES: dict[str, Rule] = {}


class NeedsSizes(Exception):
    """The op can be refined only once the sizes are numbers."""


def rule(*ops: str) -> Callable[[Rule], Rule]:
    """Registers `fn(site, *operands)`. Names default to the StableHLO dialect; `@x` is a target."""

    def register(fn: Rule) -> Rule:
        for op in ops:
            RULES[op if "." in op or op[0] == "@" else f"stablehlo.{op}"] = fn
        return fn

    return register


class OpSite:
    """One op of the source module, being lifted into `block`."""

    __slots__ = ("block", "env", "lifter", "name", "op", "operands", "outputs")

    def __init__(self, lifter: Lifter, op: IrOp, env: dict[IrValue, Value], block: Block) -> None:
        self.lifter = lifter
        self.op = op
        self.name: str = op.name
        self.env = env
        self.block = block
        # By index: iterating over MLIR's lists ends in an exception, which doubles the cost.
        operands, results = op.operands, op.results
        self.operands = [env[operands[i]] for i in range(len(operands))]
        self.outputs = [results[i] for i in range(len(results))]

    def error(self, reason: str, *fixes: Suggestion) -> RefinementError:
        message = f"Cannot refine {describe(self.op)}: {reason}."
        return RefinementError(message, *fixes, location=source_line(self.op))

    def attribute(self, name: str) -> Any:
        attributes = self.op.attributes
        return attributes[name] if name in attributes else None  # noqa: SIM401

    def scalar(self, name: str) -> Any:
        return self.op.attributes[name].value

    def ints(self, name: str, default: Sequence[int] = ()) -> list[int]:
        attribute = self.attribute(name)
        return list(default) if attribute is None else [attribute[i] for i in range(len(attribute))]

    def sizes(self, value: Value, role: str) -> Shape:
        """The elements of a shape operand, flattened."""
        if value.known is None:
            raise self.error(
                f"its {role} depends on run-time data or overflows, so it does not follow "
                "from the dimensions"
            )
        return tuple(value.known.flat)

    def results(self, shapes: Sequence[Sequence[Size]] | None = None) -> list[Value]:
        """New values of the op's result types; `shapes` supplies the sizes that are dynamic."""
        values = []
        for i, result in enumerate(self.outputs):
            declared = self.lifter.declared(result.type)
            shape: Shape | None = declared.shape
            if declared.dynamic:
                assert shape is not None
                if shapes is None or len(shapes[i]) != len(shape):
                    raise self.error(f"no shape is known for its result {result.type}")
                shape = tuple(
                    s if d < 0 else d for d, s in zip(declared.shape or (), shapes[i], strict=True)
                )
                self.lifter.check_bounds(shape, declared.bounds, self.op)
            values.append(Value(shape, declared.element))
        return values

    def emit(
        self,
        shapes: Sequence[Sequence[Size]] | None = None,
        *,
        name: str | None = None,
        operands: Sequence[Value] | None = None,
        regions: Sequence[Block] | None = None,
        callees: Sequence[Routine] = (),
        effectful: bool = False,
        results: list[Value] | None = None,
        attributes: Mapping[str, Text | None] | None = None,
        inherits: bool = True,
        is_named: bool = False,
    ) -> list[Value]:
        """Emits this op, or its twin `name`, with results of the given shapes.

        It has `attributes`, and if it `inherits`, the others of this op.
        """
        results = self.results(shapes) if results is None else results
        if regions is None:
            regions = [self.region(i) for i in range(len(self.op.regions))]
        effectful = effectful or any(f.effectful for f in callees)
        effectful = effectful or any(n.effectful for r in regions for n in r.nodes)
        if results and not effectful and all(0 in r.dims for r in results):
            # Many ops reject empty operands or windows, and there is nothing to compute.
            for result in results:
                self.zeros(result)
            return results
        operands = self.operands if operands is None else operands
        self.block.nodes.append(
            Instruction(
                name or self.name,
                list(operands),
                results,
                self.op,
                attributes or {},
                inherits=inherits,
                regions=regions,
                callees=callees,
                effectful=effectful,
                is_named=is_named,
            )
        )
        return results

    def build(self, name: str, operands: Sequence[Value], result: Value, **attrs: Text) -> Value:
        """Emits a helper op that takes no attributes from this one."""
        node = Instruction(f"stablehlo.{name}", list(operands), [result], self.op, attrs, False)
        self.block.nodes.append(node)
        return result

    def constant(self, result: Value, *literal: str | Size) -> Value:
        """Emits a constant whose elements all equal `literal`."""
        return self.build("constant", [], result, value=dense_attribute(result, literal))

    def zeros(self, result: Value) -> Value:
        element = result.element
        zero = "(0.0, 0.0)" if "complex" in element else "0.0" if "f" in element else "0"
        return self.constant(result, "false" if element == "i1" else zero)

    def region(self, index: int, arguments: Sequence[Value] | None = None) -> Block:
        """Lifts a region. Its arguments default to their declared, static types."""
        source = self.op.regions[index].blocks[0]
        arguments = self.static_arguments(source) if arguments is None else arguments
        return self.lifter.block(source, list(arguments), self.env)

    def static_arguments(self, block: IrBlock) -> list[Value]:
        """New values for the arguments of a block of the source, which must not be dynamic."""
        values = []
        for argument in block.arguments:
            declared = self.lifter.declared(argument.type)
            if declared.dynamic:
                raise self.error(f"no shape is known for its argument of type {argument.type}")
            values.append(Value(declared.shape, declared.element))
        return values


def lift_op(lifter: Lifter, op: IrOp, env: dict[IrValue, Value], block: Block) -> None:
    """Applies an op's rule. One without a rule is kept if its results are static."""
    site = OpSite(lifter, op, env, block)
    found = RULES.get(site.name)
    try:
        # An unknown op may have effects.
        results = found(site, *site.operands) if found else site.emit(effectful=True)
    except ZeroDivisionError:
        raise site.error("one of its sizes divides by zero") from None
    env.update(zip(site.outputs, results, strict=True))
