"""Changes to JAX that last while polyshape traces, and are undone after.

Each behaves as the original unless it meets a symbolic size, so other threads notice nothing.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from polyshape.frontend import frames
from polyshape.frontend.symbolic import floats, observer, twins
from polyshape.lowering import compat

_ABSENT = object()
_lock = threading.Lock()
_users = 0
_saved: list[tuple[Any, str, Any]] = []


def _len(value: Any) -> Any:
    if (
        isinstance(value, jax.core.Tracer)
        and value.ndim
        and sys._getframe(1).f_code.co_name in frames.MEASURING
    ):
        return value.shape[0]
    return len(value)


def _index(value: Any) -> Any:
    return value if isinstance(value, compat.DimExpr) else operator.index(value)


def _diverted(original: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return twin(original, *args, **kwargs)

    return dispatch


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    for cls, replaced in ((compat.DimExpr, observer.hooks()), (jax.core.Tracer, {})):
        for name, method in floats.hooks(cls, replaced).items():
            yield cls, name, method
    # `interp`, `digitize`, `convolve`, `histogram` and others fail only on a `len(x)`.
    for module in compat.homes("len"):
        yield module, "len", _len
    # `unique(size=)` and the gradient of a strided convolution, only on an `operator.index`.
    for module in compat.homes("operator"):
        yield module, "operator", types.SimpleNamespace(**vars(operator) | {"index": _index})
    for public, name, twin in (
        ([jnp], "searchsorted", twins.searchsorted),
        ([jax.lax], "associative_scan", twins.associative_scan),
        ([jax.lax], "ragged_dot_general", twins.ragged_dot_general),
        ([jax.random], "permutation", twins.permutation),
        ([jax.lax], "scan", twins.scan),
        ([jax.lax], "fori_loop", twins.fori_loop),
        ([], "_reduce_jvp", twins.reduce_jvp),
        ([], "_get_window_mask", twins.window_mask),
        ([], "_shuffle", twins.shuffle),
        ([], "_pad_wrap", twins.pad_wrap),
    ):
        for module in (*public, *compat.homes(name)):
            yield module, name, _diverted(getattr(module, name), twin)


@contextlib.contextmanager
def applied() -> Iterator[None]:
    global _users
    with _lock:
        if _users == 0:
            for target, name, value in list(_replacements()):
                _saved.append((target, name, vars(target).get(name, _ABSENT)))
                setattr(target, name, value)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            while _users == 0 and _saved:
                target, name, value = _saved.pop()
                if value is _ABSENT:
                    delattr(target, name)
                else:
                    setattr(target, name, value)
