"""Changes to JAX that last while polyshape traces, and are undone after.

Each behaves as the original unless it meets a symbolic size, so other threads notice nothing.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from polyshape.lowering import compat
from polyshape.tracing import observer, symbolic

_ABSENT = object()
_lock = threading.Lock()
_users = 0
_saved: list[tuple[Any, str, Any]] = []


def _len(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer) and value.ndim:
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
    for name, method in observer.hooks().items():
        yield compat.DimExpr, name, method
    # `interp`, `digitize`, `convolve`, `histogram` and others fail only on a `len(x)`.
    yield compat.home("len"), "len", _len
    # The gradient of a strided convolution fails only on one `operator.index`.
    yield (
        compat.home("operator"),
        "operator",
        types.SimpleNamespace(**vars(operator) | {"index": _index}),
    )
    for module, name, twin in (
        (jnp, "searchsorted", symbolic.searchsorted),
        (compat.home("searchsorted"), "searchsorted", symbolic.searchsorted),
        (jax.lax, "associative_scan", symbolic.associative_scan),
        (jax.random, "permutation", symbolic.permutation),
        (compat.home("_shuffle"), "_shuffle", symbolic.shuffle),
    ):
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
