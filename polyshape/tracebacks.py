"""Takes polyshape's frames out of a traceback, as JAX does its own."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from polyshape.frontend import frames
from polyshape.frontend.symbolic import observer
from polyshape.lowering import compat
from polyshape.lowering.errors import Error

_P = ParamSpec("_P")
_R = TypeVar("_R")
_HIDDEN = (compat.PACKAGE_ROOT, contextlib.__file__)


def shorten(error: BaseException) -> None:
    """For an error that leaves a public function. One that may be a bug of ours stays whole."""
    is_nested = observer.current.get() is not None  # The outer trace reads the frames.
    if is_nested or jax.config.jax_traceback_filtering == "off":  # type: ignore[attr-defined]
        return
    for each in error, error.__cause__:
        if each is None or each.__traceback__ is None:
            continue
        if not isinstance(each, Error) and frames.raised_in(each).startswith(compat.PACKAGE_ROOT):
            continue
        entries: list[types.TracebackType] = []
        entry: types.TracebackType | None = each.__traceback__
        while entry is not None:
            entries.append(entry)
            entry = entry.tb_next
        kept = None
        for entry in reversed(entries):
            if not entry.tb_frame.f_code.co_filename.startswith(_HIDDEN):
                kept = types.TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        each.__traceback__ = kept


def shortening(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a public function whose calls take long enough not to mind one more frame."""

    @functools.wraps(fn)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            shorten(error)
            raise

    return wrapped
