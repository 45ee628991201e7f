"""Traces a function of one example, once for each way in which it branches on sizes."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax

from polyshape.frontend import advice, frames
from polyshape.frontend.check.checker import Checker
from polyshape.frontend.check.runs import foreign_size
from polyshape.frontend.cover import MAX_VARIANTS, TooManyPaths, cover
from polyshape.frontend.function import Function
from polyshape.frontend.search import typical
from polyshape.frontend.symbolic.tracing import Failure
from polyshape.inputs.dim import Dim
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import Node
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Refusal
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.ragged.program import ONE_AT_A_TIME


class Paths(NamedTuple):
    """An example takes the first trace whose guards it meets. At other sizes the function fails."""

    traces: list[Trace]
    refusals: list[Refusal]


def paths(fn: Callable[..., Any], specs: Mapping[str, ArraySpec], dims: Mapping[str, Dim]) -> Paths:
    """`fn` takes an array for each of `specs`, whose keys name them in messages."""
    call = Node("dict", tuple(specs), (Node("array"),) * len(specs))
    signature = Signature({(name,): spec for name, spec in specs.items()}, dims)
    function = Function(
        fn, signature, call, jax.tree.structure(([0] * len(specs), {})), is_inner=True
    )
    example = typical(dims, ())
    checker, traces, failures = Checker(function, example), [], []
    with compat.own_lines():
        with contextlib.suppress(Failure):  # These sizes may be ones that it refuses.
            outer = foreign_size(checker.runs.real(example))
            if outer is not None:  # This raises, so that the outer trace makes it concrete.
                operator.index(outer)
        try:
            for trace, failure in cover(checker, dims, (), example, {}):
                if failure is not None and (trace is not None or failure.suspects):
                    _needs_a_number(failure)
                if trace is not None:
                    traces.append(trace)
                elif failure is not None:
                    failures.append(failure)
        except TooManyPaths as error:
            raise ExportError(
                f"The function branches on sizes in more than {MAX_VARIANTS} ways.",
                ONE_AT_A_TIME,
                location=next((g.location for g in reversed(error.guards) if g.location), None),
            ) from None
        if not traces:
            raise (failures[-1].concrete or failures[-1].error) from None
        checker.runs.end()
    refusals = [
        Refusal(f.guards, frames.summary(f.concrete or f.error), f.location) for f in failures
    ]
    return Paths(traces, refusals)


def _needs_a_number(failure: Failure) -> NoReturn:
    raise ExportError(
        "ps.vmap traces the function once for all sizes, but it needs a concrete one: "
        f"{frames.summary(failure.error)}",
        *advice.edits(failure.error),
        Suggestion("compute with jnp and not with NumPy, and loop with lax.scan."),
        ONE_AT_A_TIME,
        location=failure.location,
    ) from failure.error
