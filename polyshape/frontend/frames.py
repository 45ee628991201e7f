"""Tells the user's code from JAX's, and finds the user's line."""

from __future__ import annotations

import enum
import functools
import os
import sysconfig
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from polyshape.lowering import compat
from polyshape.lowering.errors import Error

# Their hashes of shapes are cache keys, and change no result.
_CACHING_LIBRARIES = {"flax", "equinox", "optax", "einops", "jaxtyping", "chex", "haiku"}
# JAX functions whose result depends on comparing shapes, and which so count as user code.
# `meets` is polyshape's own: it checks the limits of a model that is called during a trace.
_COMPARING_FUNCTIONS = {"array_equal", "array_equiv", "cov", "corrcoef", "meets"}
# JAX functions that get a symbolic size from `len(x)` during a trace. They were not written for
# one, so their comparisons count as user code too.
MEASURING = {"_interp", "digitize", "_conv", "histogram", "_unique", "_unique_sorted_mask"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Owner(enum.Enum):
    JAX = enum.auto()
    HELPER = enum.auto()  # NumPy and the standard library act for whoever called them.
    LIBRARY = enum.auto()
    USER = enum.auto()


def _package(filename: str) -> str | None:
    parts = filename.split(os.sep)
    installed = [
        i for i, part in enumerate(parts[:-1]) if part in ("site-packages", "dist-packages")
    ]
    return parts[installed[-1] + 1] if installed else None


@functools.cache
def _file_owner(filename: str) -> Owner:
    package = _package(filename)
    if filename.startswith((compat.JAX_ROOT, compat.PACKAGE_ROOT)) or package == "jaxlib":
        return Owner.JAX
    standard = package is None and filename.startswith((_STANDARD_LIBRARY, "<frozen"))
    if standard or package in ("numpy", "opt_einsum"):
        return Owner.HELPER
    return Owner.LIBRARY if package in _CACHING_LIBRARIES else Owner.USER


def owner(code: CodeType) -> Owner:
    if code.co_name in ("__eq__", "__hash__") and code.co_filename.startswith("<"):
        return Owner.HELPER  # Written by `dataclasses`.
    return _file_owner(code.co_filename)


def asker(frame: FrameType) -> Owner:
    """On whose behalf `frame` looks at a size."""
    while owner(frame.f_code) is Owner.HELPER and frame.f_back is not None:
        frame = frame.f_back
    found = owner(frame.f_code)
    if found is Owner.JAX and (
        frame.f_code.co_name in _COMPARING_FUNCTIONS or frame.f_code.co_name in MEASURING
    ):
        return Owner.LIBRARY
    return found


def outside_jax(frame: FrameType) -> FrameType:
    """The innermost frame that called into JAX."""
    while owner(frame.f_code) in (Owner.JAX, Owner.HELPER) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _best(places: Iterable[tuple[str, Any]]) -> Any:
    """Of places listed innermost first, the first in the user's code, or else in a library's."""
    fallback = None
    for filename, place in places:
        found = _file_owner(filename)
        if found is Owner.USER:
            return place
        if found is Owner.LIBRARY and fallback is None:
            fallback = place
    return fallback


def _location(places: Iterable[tuple[str, int | None]]) -> str | None:
    # No directory: locations are saved in artifacts.
    text: str | None = _best((name, f"{os.path.basename(name)}:{line}") for name, line in places)
    return text


def frame_location(frame: FrameType) -> str | None:
    return _location((f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame))


def equation_location(*eqns: Any) -> str | None:
    """The line of an equation, given with those that it is nested in."""
    return _location(f for eqn in eqns for f in compat.user_frames(eqn.source_info.traceback))


def error_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The user's frame, with its columns, in an exception's traceback."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    found: traceback.FrameSummary | None = _best((f.filename, f) for f in frames)
    return found


def error_location(error: BaseException) -> str | None:
    frame = error_frame(error)
    return None if frame is None else _location([(frame.filename, frame.lineno)])


def raised_in(error: BaseException) -> str:
    """The file of the innermost frame."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return innermost.f_code.co_filename


def is_our_bug(error: BaseException) -> bool:
    """Whether an error that came out of the user's function is a slip in polyshape's own code.

    That code raises its own errors, and those of Python's operators for an operand that is wrong.
    """
    deliberate = isinstance(error, Error | TypeError | ValueError | ArithmeticError)
    return raised_in(error).startswith(compat.PACKAGE_ROOT) and not deliberate


def summary(error: BaseException) -> str:
    """An exception in one line."""
    first = next((line for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first[:300]}"


def lines(error: BaseException) -> set[tuple[str, int | None]]:
    """The files and lines that an exception passed through."""
    return {(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)}
