"""The result of tracing a function."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from polyshape.inputs.trees import Tree
from polyshape.ir.sizes import Guard, Report, Symbols, Variable
from polyshape.lowering.dims import Size


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A jaxpr, and the sizes at which it is right.

    Attributes:
        jaxpr: Takes the weights and the arguments.
        result: The structure of what the function returned.
        symbols: The variables in its shapes.
        scope: JAX's scope for them.
        dims: JAX's own object for each variable, the data-dependent ones included.
        point: The sizes at which the code's questions about sizes were answered.
        facts: The answers, and the declared constraints.
        guards: What the dimensions must meet for this trace to be right.
        deferred: Guards on data-dependent sizes, which can only be checked after running.
        computed: The data-dependent variables, with their upper limits.
        aliases: For sizes that guards make equal, the one to use in place of the others.
        fixed: The dimensions that had to be concrete, and why.
    """

    jaxpr: Any
    result: Tree
    symbols: Symbols
    scope: Any
    dims: Mapping[str, Any]
    point: Mapping[str, int]
    facts: tuple[Guard, ...]
    guards: tuple[Guard, ...]
    deferred: tuple[Guard, ...]
    computed: Mapping[str, Size]
    aliases: Mapping[Size, Size]
    fixed: Mapping[str, Report] = dataclasses.field(default_factory=dict)

    @property
    def variables(self) -> Mapping[str, Variable]:
        return self.symbols.variables
