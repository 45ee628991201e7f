"""Changes to JAX, and to the built-in `len`, that are undone when a trace ends.

Each behaves as the original unless it meets a symbolic size, so other threads notice nothing.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import operator
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from polyshape.frontend import frames
from polyshape.frontend.symbolic import (
    bodies,
    floats,
    hooks,
    indexing,
    observer,
    pretence,
    resizing,
    sized,
    twins,
)
from polyshape.lowering import arithmetic, compat

# An object, the name of one of its attributes, and the value for that.
Change: TypeAlias = tuple[Any, str, Any]
_ABSENT = object()
_is_symbolic_dim = jax.export.is_symbolic_dim


class Patches:
    """Changes that are in force for as long as any thread needs them."""

    def __init__(self, changes: Callable[[], Iterable[Change]]) -> None:
        self._changes = changes
        self._lock = threading.RLock()
        self._users = 0
        self._saved: list[Change] = []

    def add(self, target: Any, name: str, value: Any) -> None:
        with self._lock:
            if self._users:
                self._saved.append((target, name, vars(target).get(name, _ABSENT)))
                setattr(target, name, value)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if self._users == 1 and not compat.lacking(compat.Feature.SYMBOLIC_TRACES):
                    for change in list(self._changes()):
                        self.add(*change)
            yield
        finally:
            with self._lock:
                self._users -= 1
                while self._users == 0 and self._saved:
                    target, name, value = self._saved.pop()
                    if value is _ABSENT:
                        delattr(target, name)
                    else:
                        setattr(target, name, value)


def _index(value: Any) -> Any:
    return value if isinstance(value, compat.DimExpr) else operator.index(value)


def _skip_assertions(original: Callable[..., Any], *args: Any) -> None:
    """A model checks shapes itself. Writing JAX's checks takes time quadratic in their number."""
    watching = observer.current.get()
    if watching is None or watching.is_running:
        original(*args)


def _diverted(public: list[Any], name: str, twin: Callable[..., Any]) -> Iterator[Change]:
    for module in (*public, *compat.homes(name)):
        original = getattr(module, name)

        @functools.wraps(original)
        def dispatch(*args: Any, _original: Any = original, **kwargs: Any) -> Any:
            return twin(_original, *args, **kwargs)

        yield module, name, dispatch


def _for_jax() -> Iterator[Change]:
    for name, method in hooks.comparisons().items():
        yield compat.DimExpr, name, method
    yield builtins, "len", pretence.length
    yield from _diverted([], "shape_assertions", _skip_assertions)
    # `unique(size=)` and the gradient of a strided convolution fail only on an `operator.index`.
    for module in compat.homes("operator"):
        yield module, "operator", types.SimpleNamespace(**vars(operator) | {"index": _index})
    for module in compat.homes("_poly_einsum_handlers"):
        path = functools.partial(twins.contract_path, module.opt_einsum.contract_path)
        yield module, "_poly_einsum_handlers", {compat.DimExpr: path}
        yield (
            module,
            "opt_einsum",
            types.SimpleNamespace(**vars(module.opt_einsum) | {"contract_path": path}),
        )
    for public, name, twin in (
        ([jnp], "searchsorted", twins.searchsorted),
        ([jnp], "roll", twins.roll),
        ([jnp], "diag_indices", twins.diag_indices),
        ([jax.lax], "associative_scan", twins.associative_scan),
        ([jax.lax], "ragged_dot_general", twins.ragged_dot_general),
        ([jax.random], "permutation", twins.permutation),
        ([jax.lax], "scan", bodies.scan),
        ([jax.lax], "fori_loop", twins.fori_loop),
        ([], "_reduce_jvp", twins.reduce_jvp),
        ([], "_get_window_mask", twins.window_mask),
        ([], "_shuffle", twins.shuffle),
        ([], "_pad_wrap", twins.pad_wrap),
        ([], "_resize", resizing.resize),
        ([], "_split", twins.split),
        ([], "_arange", twins.arange),
        ([], "concrete_or_error", twins.concrete_or_error),
        ([], "dimension_as_value", twins.dimension_as_value),
        ([], "int_dtype_for_shape", twins.int_dtype_for_shape),
        ([], "int_dtype_for_dim", twins.int_dtype_for_dim),
        ([], "_normalize_index", twins.normalize_index),
        ([], "next_code", twins.next_code),
        ([], "eval_dynamic_shape", arithmetic.shape_values),
        ([], "rewriting_take", indexing.take),
        ([], "_parse_indices", indexing.parse_indices),
    ):
        yield from _diverted(public, name, twin)


def _may_tell_apart(frame: types.FrameType) -> bool:
    """Whether code that reads a shape has a way to tell a symbolic size from an int."""
    owner, used = frames.owner(frame.f_code), frame.f_code.co_names
    if owner not in (frames.Owner.USER, frames.Owner.LIBRARY):
        return False
    tests_type = owner is frames.Owner.LIBRARY and "type" in used and "int" in used
    is_imported = any(frame.f_globals.get(name) is _is_symbolic_dim for name in used)
    return tests_type or is_imported or "is_symbolic_dim" in used


def _asked_if_symbolic(original: Callable[[Any], bool], size: Any) -> bool:
    watching = observer.observer_of(size)
    if watching and frames.asker(sys._getframe(2)) is not frames.Owner.JAX:
        watching.tell_apart(size)
    return original(size)


def _lend_type(frame: types.FrameType) -> None:
    """Gives a module of the user's a `type` that knows sizes. Its code may hold the old one."""
    watching = observer.current.get()
    if watching is None or not watching.dims or "type" in frame.f_globals:
        return
    if frames.owner(frame.f_code) is not frames.Owner.USER:
        return
    module = types.new_class("Globals")()
    module.__dict__ = frame.f_globals
    for_users.add(module, "type", pretence.Type)
    within = (f for f, _ in traceback.walk_stack(frame) if f.f_globals is frame.f_globals)
    if any("type" in f.f_code.co_names for f in within):
        watching.is_stale = True


def _lending_type(original: Any) -> property:
    def read(self: Any) -> Any:
        frame = sys._getframe(1)
        frame = sys._getframe(2) if frame.f_code is pretence.length.__code__ else frame
        _lend_type(frame)
        if (watching := observer.current.get()) and watching.dims and _may_tell_apart(frame):
            watching.tell_apart(*filter(twins.is_symbolic, getattr(self.aval, "shape", ())))
        return original.fget(self)

    return property(read)


def _for_users() -> Iterator[Change]:
    for name, method in hooks.conversions().items():
        yield compat.DimExpr, name, method
    yield jax.core.ShapedArray, "__eq__", hooks.same_type
    meta: Any = type(jax.Array)
    yield meta, "__instancecheck__", pretence.array_test(meta.__instancecheck__)
    for name in ("shape", "size"):
        yield jax.core.Tracer, name, _lending_type(vars(jax.core.Tracer)[name])
    yield from _diverted([jax.export], "is_symbolic_dim", _asked_if_symbolic)
    for name in sized.IN_NUMPY:
        yield from _diverted([jnp], name, getattr(sized, name))
    for name in ("sum", "prod", "max", "min"):
        yield from _diverted([jax.ops], f"segment_{name}", sized.segments)
    for module, functions in sized.TAKE_SIZES.items():
        for name, parameters in functions.items():
            yield from _diverted([module], name, functools.partial(sized.taking_sizes, parameters))
    for name in ("while_loop", "cond", "switch"):
        yield from _diverted([jax.lax], name, getattr(bodies, name))
    for name in ("array", "asarray"):  # They may return their argument, which must be an array.
        yield from _diverted(
            [jnp], name, lambda fn, *args, **kwargs: fn(*map(floats.plain, args), **kwargs)
        )


# Whenever JAX works with a trace's sizes; and, on top of those, while the user's function runs.
applied = Patches(_for_jax)
for_users = Patches(_for_users)
