"""A lifted module: refines to static StableHLO at any binding."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jax.extend import mlir as jax_mlir

from polyshape.lowering import compat, rules  # noqa: F401 (It registers the rules.)
from polyshape.lowering.dims import (
    INT32_MAX,
    Ranges,
    Shape,
    Size,
    evaluate,
)
from polyshape.lowering.errors import RefinementError, ShapeError, Suggestion
from polyshape.lowering.lift import Lifter
from polyshape.lowering.program import Instruction, Routine, Value, describe, source_line
from polyshape.lowering.site import RULES, NeedsSizes, lift_op
from polyshape.lowering.template import ModuleTemplate
from polyshape.lowering.types import IrModule


def read_module(serialized: bytes) -> IrModule:
    """Opens a portable StableHLO artifact in a context of its own."""
    with compat.ir_context() as context:
        try:
            return jax_mlir.deserialize_portable_artifact(serialized, context)
        except (RuntimeError, ValueError) as error:
            raise RefinementError(
                f"This jaxlib cannot read the StableHLO module: {error}",
                Suggestion("upgrade jax and jaxlib to the versions that wrote it."),
            ) from None


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


class PastInt32(ShapeError):
    """The function takes these sizes, but XLA does not."""


def past_int32(what: str, value: int, sizes: Mapping[str, int], at: str | None) -> ShapeError:
    where = f" at {format_sizes(sizes)}" if sizes else ""
    return PastInt32(
        f"{what} is {value}{where}, past the int32 limit of {INT32_MAX}.",
        Suggestion("split the input, or use smaller buckets."),
        location=at,
    )


class Lifted:
    """A dynamic StableHLO module in which every value has a symbolic shape."""

    def __init__(
        self,
        module: IrModule,
        shapes: Sequence[Shape],
        ranges: Ranges,
        *,
        platform_index: int | None = None,
        shape_only: Collection[int] = (),
        kernels: bool = False,
    ) -> None:
        """Lifts `module`.

        Args:
            module: An `ir.Module`; it is read and never changed.
            shapes: The shape of each of `main`'s tensor arguments. Axes left off the end must be
                static, as the physical axes of PRNG keys are.
            ranges: The least and greatest size of each dimension.
            platform_index: The value of the leading argument of a multi-platform module.
            shape_only: Positions in `shapes` of arguments that only carry dimensions.
            kernels: Whether to take the kernels that it offers, in place of their plain form.
        """
        self._module = module
        self._shapes = shapes
        self._ranges = ranges
        self._platform_index = platform_index
        self._shape_only = shape_only
        self._lifter = Lifter(module, ranges, lift_op, kernels)
        try:
            self._main: Routine | None = self._lift()
        except NeedsSizes:
            self._main = None
        else:
            self._template = ModuleTemplate(module, self._main)

    @property
    def custom_calls(self) -> frozenset[str]:
        """The targets of the module's custom calls, apart from StableHLO's own."""
        sources = (node.source for node in self._instructions("custom_call"))
        found = {source.attributes["call_target_name"].value for source in sources}
        return frozenset(name for name in found if f"@{name}" not in RULES)

    def allows_tf32(self) -> bool:
        """Whether it has a product of float32 that does not ask for all of their bits."""
        for node in self._instructions("dot_general", "convolution", "dynamic_conv"):
            attributes = node.source.attributes
            asked = [
                str(attributes[k]) for k in ("precision_config", "algorithm") if k in attributes
            ]
            is_exact = any(
                "HIGHEST" in text or "lhs_precision_type = f32" in text for text in asked
            )
            if not is_exact and any("f32" in x.element for x in node.operands[:2]):
                return True
        return False

    def _instructions(self, *ops: str) -> list[Instruction]:
        if self._main is None:  # Other platforms' branches cannot be told apart yet.
            return []
        nodes = (node for function in self._main.reachable() for node in function.body.walk())
        return [node for node in nodes if node.name.removeprefix("stablehlo.") in ops]

    def refine(self, sizes: Mapping[str, int]) -> IrModule:
        """The verified static `ir.Module` at these sizes."""
        return self._refine(sizes, self._ranges)

    def symbolic(self) -> tuple[Routine, Collection[Size]]:
        """The lifted `main`, and every axis size in the module."""
        if self._main is None:
            raise RefinementError(
                "The module has no symbolic view: a registered shape function needs numbers."
            )
        return self._main, self._template.extents

    def _lift(self) -> Routine:
        lifter = self._lifter
        source = lifter.symbols["main"]
        arguments, dropped = [], set()
        shapes = iter(enumerate(self._shapes))
        for i, argument in enumerate(source.regions[0].blocks[0].arguments):
            declared = lifter.declared(argument.type)
            value = Value(declared.shape, declared.element)
            if i == 0 and self._platform_index is not None:
                value.known = np.array(self._platform_index, object)
                dropped.add(i)
            elif declared.shape is not None:
                position, shape = next(shapes)
                value.shape = (*shape, *declared.shape[len(shape) :])
                lifter.check_bounds(value.shape, declared.bounds, source)
                if position in self._shape_only:
                    dropped.add(i)
            arguments.append(value)
        return lifter.entry(arguments, dropped)

    def _refine(self, sizes: Mapping[str, int], shown: Collection[str]) -> IrModule:
        named = {name: sizes[name] for name in shown}
        if self._main is not None:
            self._check(sizes, named)
            try:
                needed = (*self._template.sizes, *self._template.extents)
                values = {size: evaluate(size, sizes) for size in needed}
                usual = all(evaluate(size, sizes) >= 0 for size in self._lifter.assumptions)
            except ZeroDivisionError:
                raise ShapeError(f"A size divides by zero at {format_sizes(named)}.") from None
            for size, op in self._template.extents.items():
                if values[size] > INT32_MAX:
                    what = f"The size {size} of {describe(op)}"
                    raise past_int32(what, values[size], named, source_line(op))
                if values[size] < 0:
                    raise ShapeError(
                        f"The size {size} of {describe(op)} is {values[size]} at "
                        f"{format_sizes(named)}.",
                        location=source_line(op),
                    )
                usual = usual and (isinstance(size, int) or values[size] > 0)
            if usual:
                return self._template.instantiate(values)
        # Empty arrays, or an assumption that fails: lift again, with numbers.
        shapes = [tuple(evaluate(size, sizes) for size in shape) for shape in self._shapes]
        concrete = Lifted(
            self._module,
            shapes,
            {},
            platform_index=self._platform_index,
            shape_only=self._shape_only,
            kernels=self._lifter.kernels,
        )
        return concrete._refine(sizes, shown)

    def _check(self, sizes: Mapping[str, int], named: Mapping[str, int]) -> None:
        for check in self._lifter.checks:
            if not check.condition.holds(sizes):
                inputs = {f"{{{i}}}": str(evaluate(s, sizes)) for i, s in enumerate(check.inputs)}
                pieces = re.split(r"(\{\d+\})", check.message)
                message = "".join(inputs.get(piece, piece) for piece in pieces)
                raise ShapeError(
                    f"At {format_sizes(named)}: {message}", location=source_line(check.op)
                )
