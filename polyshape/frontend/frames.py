"""Tells the user's code from JAX's, and finds the user's line."""

from __future__ import annotations

import enum
import functools
import os
import sysconfig
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType

import jax

from polyshape.lowering import compat
from polyshape.lowering.errors import Error
from polyshape.lowering.types import Equation

# JAX functions whose result depends on comparing shapes, and which so count as user code.
# The last two are polyshape's own. `meets` checks the limits of a model that a trace calls.
_COMPARING_FUNCTIONS = compat.COMPARING | {"meets", "count_distinct"}
# These ask whether a length is even.
_COMPARING_FUNCTIONS |= {"rfftfreq", "_rfft_transpose", "_irfft_transpose", "_dct_deinterleave"}
# JAX functions that get a symbolic size from `len(x)` during a trace. They were not written for
# one, so their comparisons count as user code too.
MEASURING = compat.MEASURING
# The functions of ours that call the traced one, the code that its primitives lower to, or their
# derivative rules.
_ROOTS = ("call_unchanged", "expanded", "linearizing", "transposing")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Differs(Exception):
    """A symbolic trace is not the one that real ints give."""


class Owner(enum.Enum):
    JAX = enum.auto()
    HELPER = enum.auto()  # NumPy and the standard library act for whoever called them.
    LIBRARY = enum.auto()  # Any other installed package.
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
    if filename in compat.PASSING_ON:
        return Owner.HELPER
    if filename.startswith((compat.JAX_ROOT, compat.PACKAGE_ROOT)) or package == "jaxlib":
        return Owner.JAX
    standard = package is None and filename.startswith((_STANDARD_LIBRARY, "<frozen"))
    if standard or package in ("numpy", "opt_einsum"):
        return Owner.HELPER
    return Owner.USER if package is None else Owner.LIBRARY


def owner(code: CodeType) -> Owner:
    if code.co_name in ("__eq__", "__hash__", "same_type"):  # They act for whoever compares.
        return Owner.HELPER
    if (code.co_name, code.co_filename) == ("__repr__", "<string>"):  # `dataclasses` wrote it.
        return Owner.HELPER
    return _file_owner(code.co_filename)


def acting(frame: FrameType) -> FrameType:
    """The frame for which `frame` acts: itself, unless it is a helper's."""
    while owner(frame.f_code) is Owner.HELPER and frame.f_back is not None:
        frame = frame.f_back
    return frame


def asker(frame: FrameType) -> Owner:
    """On whose behalf `frame` looks at a size."""
    code = acting(frame).f_code
    found = owner(code)
    if found is Owner.JAX and (code.co_name in _COMPARING_FUNCTIONS or code.co_name in MEASURING):
        return Owner.LIBRARY
    return found


def outside_jax(frame: FrameType) -> tuple[FrameType, FrameType | None]:
    """The innermost frame that called into JAX, and the first of JAX's frames in that call."""
    call = None
    while frame.f_back is not None and frame.f_code.co_name not in _ROOTS:
        found = owner(frame.f_code)
        if found not in (Owner.JAX, Owner.HELPER):
            break
        call, frame = frame if found is Owner.JAX else call, frame.f_back
    return frame, call


def _location(places: Iterable[tuple[str, int | None]]) -> str | None:
    """Of places listed innermost first, the user's own, and that in a library which it called.

    There is no directory outside a package: locations are saved in artifacts.
    """
    library = None
    for filename, line in places:
        found = _file_owner(filename)
        if found is Owner.USER:
            own = f"{os.path.basename(filename)}:{line}"
            return own if library is None else f"{own}, in {library}"
        if found is Owner.LIBRARY and library is None:
            within = filename[filename.rindex("-packages" + os.sep) :].split(os.sep)[1:]
            library = f"{'/'.join(within)}:{line}"
    return library


def frame_location(frame: FrameType, line: int | None = None) -> str | None:
    """`line`: where the frame was, if it has moved on."""
    places = [(f.f_code.co_filename, at) for f, at in traceback.walk_stack(frame)]
    return _location([(places[0][0], line or places[0][1]), *places[1:]])


def equation_location(*eqns: Equation, skipping: str = "") -> str | None:
    """The line of an equation, given with those that it is nested in. `skipping` is a package."""
    places = (f for eqn in eqns for f in compat.user_frames(eqn.source_info.traceback))
    return _location(place for place in places if _package(place[0]) != skipping)


def error_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The user's frame, with its columns, unless the error arose in a library that it called."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if _file_owner(frame.filename) in (Owner.USER, Owner.LIBRARY):
            return frame if _file_owner(frame.filename) is Owner.USER else None
    return None


def error_location(error: BaseException) -> str | None:
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    return _location(reversed(places))


def raised_in(error: BaseException) -> str:
    """The file of the innermost frame."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return innermost.f_code.co_filename


def is_our_bug(error: BaseException) -> bool:
    """Whether an error that came out of the user's function is a slip in polyshape's own code.

    That code raises its own errors, and those of Python's operators for an operand that is wrong.
    """
    deliberate = isinstance(error, Error | TypeError | ValueError | ArithmeticError)
    deliberate |= isinstance(error, jax.errors.InconclusiveDimensionOperation)
    deliberate |= isinstance(error, AttributeError) and type(error.obj) is compat.DimExpr
    return raised_in(error).startswith(compat.PACKAGE_ROOT) and not deliberate


def summary(error: BaseException) -> str:
    """An exception in one line."""
    if isinstance(error, Differs):
        return str(error)
    first = next((line for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first[:300]}"


def lines(error: BaseException) -> set[tuple[str, int | None]]:
    """The files and lines that an exception passed through."""
    return {(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)}
