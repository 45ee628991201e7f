"""Turns a failed trace into an error that shows the line, the cause and a change to paste."""

from __future__ import annotations

import ast
import dataclasses
import linecache
import math
import re
import traceback
import warnings
from collections.abc import Collection, Mapping

import jax

from polyshape.bucketing.policies import power_of_two
from polyshape.frontend import frames
from polyshape.frontend.function import SPLIT_AND_MERGE
from polyshape.inputs.dim import Dim
from polyshape.inputs.signature import Signature
from polyshape.ir.sizes import BY_POLICY, BY_REQUEST, Report
from polyshape.lowering.errors import ExportError, FallbackWarning, Suggestion

_TWINS = {"searchsorted", "associative_scan", "permutation", "unique", "nonzero"}
# These take a size, and their `jnp` forms give the same array.
_MAKERS = {"arange", "ones", "zeros", "full", "eye"}
_SUGGESTED_TRACES = 4096
_PLAIN_PYTHON = re.compile(r"\b(np|numpy|math)\.|\b(int|float|round|range|list|tuple)\(")


def _expression(frame: traceback.FrameSummary | None) -> str:
    """The source text of the expression that was being evaluated."""
    if frame is None or frame.lineno is None or frame.end_lineno is None or frame.colno is None:
        return ""
    lines = [
        linecache.getline(frame.filename, n).encode()
        for n in range(frame.lineno, frame.end_lineno + 1)
    ]
    lines[-1] = lines[-1][: frame.end_colno]
    return b"".join(lines)[frame.colno :].decode(errors="replace")


def _rewrite(text: str, error: BaseException) -> str | None:
    try:
        node = ast.parse(f"({text})", mode="eval").body
    except SyntaxError:
        return None
    is_mask = isinstance(error, jax.errors.NonConcreteBooleanIndexError)
    match node:
        case ast.Call(ast.Name("int"), [x]) if isinstance(
            error, jax.errors.InconclusiveDimensionOperation
        ):
            return f"({ast.unparse(x)})"
        case ast.Call(ast.Name("float"), [x]):
            return f"(1.0 * ({ast.unparse(x)}))"
        case ast.Call(ast.Attribute(ast.Name("math"), "sqrt"), [x]):
            return f"(({ast.unparse(x)}) ** 0.5)"
        case ast.Call(ast.Attribute(ast.Name("np" | "numpy"), name)) if name in _MAKERS:
            return f"jnp.{name}{text[text.index('(') :]}"
        case ast.Call(ast.Attribute(_, name) | ast.Name(name), _, keywords) if (
            name in _TWINS
            and not {"size", "axis" if name == "unique" else "size"} & {k.arg for k in keywords}
        ):
            return f"ps.ops.{name}{text[text.index(name) + len(name) :]}"
        case ast.Subscript(x, mask) if is_mask and not isinstance(mask, ast.Tuple):
            return f"ps.ops.compress({ast.unparse(mask)}, {ast.unparse(x)})"
        case ast.Call(ast.Attribute(_, "where"), [x], []):
            return f"ps.ops.nonzero({ast.unparse(x)})"
    return None


def edits(error: BaseException) -> list[Suggestion]:
    """Changes to the user's source that get past `error`."""
    if type(error).__name__ == "TraceContextError":
        return [SPLIT_AND_MERGE]
    frame = frames.error_frame(error)
    old = _expression(frame)
    new = _rewrite(old, error) if old else None
    # An edit holds only if the value goes straight to JAX, and on to no code that needs a number.
    line = (frame and frame.line) or ""
    is_last = line.startswith("return") or "lambda" in line
    if new is not None and (
        new.startswith("ps.") or (is_last and len(_PLAIN_PYTHON.findall(line)) <= 1)
    ):
        return [Suggestion(f"write `{new}` for `{old}`.", replace=(old, new))]
    if old.startswith("range("):
        return [Suggestion("loop with lax.scan or lax.fori_loop, which take a symbolic length.")]
    return []


def _with_line(location: str | None, error: BaseException) -> str | None:
    frame = frames.error_frame(error)
    return f"{location}: {frame.line}" if location and frame and frame.line else location


def cannot_trace(error: BaseException, location: str | None) -> ExportError:
    """For a function that fails at every size."""
    return ExportError(
        f"The function cannot be traced: {frames.summary(error)}",
        *edits(error),
        location=_with_line(location, error),
    )


def _bounded(dims: Collection[Dim], example: Mapping[str, int]) -> list[Dim]:
    """With bounds that hold the example, and leave few enough sizes to trace them all."""
    least = 128 if len(dims) == 1 else 16
    lasts = [power_of_two()(max(example[d.name], least * d.multiple_of, d.low)) for d in dims]
    counts = ((last - d.low) // d.multiple_of + 1 for d, last in zip(dims, lasts, strict=True))
    if math.prod(counts) <= _SUGGESTED_TRACES:
        return [dataclasses.replace(d, max=last) for d, last in zip(dims, lasts, strict=True)]
    reach = int(_SUGGESTED_TRACES ** (1 / len(dims)) - 1) // 2
    return [
        dataclasses.replace(
            dim,
            min=max(dim.low, example[dim.name] - reach * dim.multiple_of),
            max=max(dim.low, example[dim.name]) + reach * dim.multiple_of,
        )
        for dim in dims
    ]


def needs_max(
    signature: Signature,
    names: Collection[str],
    example: Mapping[str, int],
    error: BaseException | None,
    location: str | None,
) -> ExportError:
    """For dimensions that have to be traced at each of their sizes, and have no last one."""
    bounded = _bounded([dim for name, dim in signature.dims.items() if name in names], example)
    why = 'trace="concrete" was asked for' if error is None else frames.summary(error)
    return ExportError(
        f"The function needs a concrete size for {', '.join(names)}: {why}",
        *([] if error is None else edits(error)),
        signature.suggest(
            "give the largest size to serve, so that each can be traced, as in", *bounded
        ),
        Suggestion("use ps.jit, which traces each size as it comes."),
        location=location if error is None else _with_line(location, error),
    )


def needs_sizes(
    signature: Signature,
    names: Collection[str],
    example: Mapping[str, int],
    error: BaseException,
    location: str | None,
) -> ExportError:
    """For dimensions that have to be compiled at each of their sizes, and list none."""
    listed = [dataclasses.replace(signature.dims[name], sizes=[example[name]]) for name in names]
    return ExportError(
        f"The function needs a concrete size for {', '.join(names)}: {frames.summary(error)}",
        *edits(error),
        signature.suggest("list the sizes to serve, as in", *listed),
        Suggestion("use ps.jit, which traces each size as it comes."),
        Suggestion("if padding cannot change the result, vouch for it with pad_values= and a max."),
        location=_with_line(location, error),
    )


def announce(name: str, dim: str, report: Report, *, strict: bool, warn: bool = True) -> None:
    """Raises, under `strict`, or warns, that a dimension has fallen back."""
    if report in (BY_POLICY, BY_REQUEST):
        return
    text = f"In {name!r}, the dimension {dim!r} falls back to {report.strategy!r}: {report.reason}"
    if strict:
        raise ExportError(
            f"{text}.",
            Suggestion("accept the fallback with strict=False.", {"strict": False}),
            location=report.location,
        )
    if warn and report.strategy in ("exact", "traced"):
        place = f" ({report.location})" if report.location else ""
        warnings.warn(f"{text}{place}. Each new size is compiled.", FallbackWarning, stacklevel=4)
