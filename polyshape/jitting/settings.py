"""The arguments of `ps.jit`, checked."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.layout import Format

from polyshape.inputs import integers
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.options import Options
from polyshape.inputs.trees import Node, Path
from polyshape.jitting import nnx
from polyshape.lowering.types import Array


@dataclasses.dataclass(frozen=True)
class Settings:
    """What holds for every call of one function.

    Attributes:
        takes_parts: Whether calls bring NNX objects that have been taken apart.
    """

    fn: Callable[..., Any]
    parameters: Parameters
    options: Options
    takes_parts: bool = False

    @functools.cached_property
    def takes_nnx(self) -> bool:
        """Shardings that have the form of an NNX object only fit it as the pytree that it is."""
        return not self.takes_parts and not nnx.has_objects(dict(self.options.jit_options))

    @functools.cached_property
    def has_layouts(self) -> bool:
        given = jax.tree.leaves(dict(self.options.jit_options))
        return any(isinstance(x, Format) and x.layout is not None for x in given)

    @property
    def traced(self) -> Callable[..., Any]:
        if self.takes_parts:
            return nnx.pure(self.fn, bool(self.options.donated))
        return nnx.returning_none(self.fn) if self.takes_nnx else self.fn

    def integers(self, call: Node, arrays: Sequence[Array]) -> dict[Path, int]:
        """The ints that are sizes, by their positions among the arrays."""
        if not self.options.dynamic_axes or all(getattr(x, "shape", ()) for x in arrays):
            return {}
        return integers.find(self.options.dynamic_axes, call, arrays, allow_absent=True)

    def for_nnx(self) -> Settings:
        given = dict(self.options.jit_options)
        if "out_shardings" in given:
            given["out_shardings"] = None, given["out_shardings"]
        options = dataclasses.replace(self.options, jit_options=given)
        return dataclasses.replace(self, options=options, takes_parts=True)
