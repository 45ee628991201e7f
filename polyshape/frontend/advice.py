"""Turns a failed trace into an error that shows the line, the cause and a change to paste."""

from __future__ import annotations

import ast
import dataclasses
import linecache
import traceback
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from polyshape.frontend import frames
from polyshape.frontend.function import SPLIT_AND_MERGE
from polyshape.inputs.signature import Signature
from polyshape.lowering.errors import ExportError, Suggestion

_TWINS = {"searchsorted", "associative_scan", "permutation", "unique", "nonzero"}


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
    boolean_index = isinstance(error, jax.errors.NonConcreteBooleanIndexError)
    match node:
        case ast.Call(ast.Name("len"), [x]):
            return ast.unparse(ast.Subscript(ast.Attribute(x, "shape"), ast.Constant(0)))
        case ast.Call(ast.Name("int"), [x]) if not isinstance(
            error, jax.errors.ConcretizationTypeError
        ):
            return f"({ast.unparse(x)})"
        case ast.Call(ast.Name("float"), [x]):
            return f"(1.0 * ({ast.unparse(x)}))"
        case ast.Subscript(x, mask) if boolean_index:
            return f"ps.ops.compress({ast.unparse(mask)}, {ast.unparse(x)})"
        case ast.Call(ast.Attribute(ast.Subscript(ast.Attribute(x, "at"), mask), how), [y]) if (
            boolean_index
        ):
            target = ast.unparse(x)
            updated = f"{target}.at[...].{how}({ast.unparse(y)})"
            return f"jnp.where({ast.unparse(mask)}, {updated}, {target})"
        case ast.Call(ast.Attribute(ast.Name("np" | "numpy" | "math"), name)) if hasattr(jnp, name):
            return f"jnp.{name}{text[text.index('(') :]}"
        case ast.Call(ast.Attribute(_, name) | ast.Name(name), _, keywords) if (
            name in _TWINS
            and not {"size", "axis" if name == "unique" else "size"} & {k.arg for k in keywords}
        ):
            return f"ps.ops.{name}{text[text.index(name) + len(name) :]}"
        case ast.Call(ast.Attribute(_, "where"), [x], []):
            return f"ps.ops.nonzero({ast.unparse(x)})"
    return None


def edits(error: BaseException) -> list[Suggestion]:
    """Changes to the user's source that get past `error`."""
    if type(error).__name__ == "TraceContextError":
        return [SPLIT_AND_MERGE]
    old = _expression(frames.error_frame(error))
    new = _rewrite(old, error) if old else None
    if new is not None:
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


def needs_sizes(
    signature: Signature,
    names: Collection[str],
    example: Mapping[str, int],
    error: BaseException,
    location: str | None,
) -> ExportError:
    """For a function that needs concrete sizes of dimensions that list none."""
    listed = [dataclasses.replace(signature.dims[name], sizes=[example[name]]) for name in names]
    return ExportError(
        f"The function needs a concrete size for {', '.join(names)}: {frames.summary(error)}",
        *edits(error),
        signature.suggest("list the sizes to serve, as in", *listed),
        Suggestion("use ps.jit, which traces each size as it comes."),
        Suggestion("if padding cannot change the result, vouch for it with pad_values= and a max."),
        location=_with_line(location, error),
    )
