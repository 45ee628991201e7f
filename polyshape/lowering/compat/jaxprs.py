"""Jaxprs in each version's form, the lines that they come from, and JAX's caches of them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from polyshape.lowering.compat.names import Feature, has, private
from polyshape.lowering.types import Array, Equation, Jaxpr, Var

JAX_ROOT = os.path.dirname(jax.__file__) + os.sep
PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
source_info_util.register_exclusion(PACKAGE_ROOT)

# Has `jax.clear_caches()` call an object's `cache_clear()`, for as long as the object lives.
register_cache: Callable[[Any, str], None] = private(
    "util:register_cache",
    "jax.extend.backend:register_backend_cache",
    otherwise=lambda *_: None,
    needed_for=Feature.PADDED_JIT,
)
_user_frames = private("source_info_util:user_frames", otherwise=lambda _: ())
_LINES = "source_info_util:_source_info_context"
_lines = private(_LINES, check=lambda state: hasattr(state, "context"))
_TRACES = "interpreters.partial_eval:trace_to_jaxpr"
_traces = private(_TRACES, check=lambda c: hasattr(c, "cache_keys") and hasattr(c, "evict_weakref"))


def user_frames(traceback: Any) -> Iterator[tuple[str, int]]:
    """The files and lines outside JAX, innermost first, in an equation's traceback."""
    for frame in _user_frames(traceback):
        yield frame.file_name, frame.start_line


@contextlib.contextmanager
def own_lines() -> Iterator[None]:
    """Gives equations the lines that make them. In a backward pass, JAX 0.10 gives all one line."""
    with contextlib.ExitStack() as stack:
        if has(_LINES):
            stack.callback(setattr, _lines, "context", _lines.context)
            _lines.context = source_info_util.new_source_info()
        yield


def plain_jaxpr(traced: Any) -> Jaxpr:
    """The closed jaxpr of `jit(f).trace(...)`, with high-level primitives expanded."""
    return traced.lojax.jaxpr if traced.jaxpr.is_high else traced.jaxpr


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Array]]:
    """A jaxpr's equations and its constants; 0.10 has separate open and closed classes."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def rebuild_jaxpr(
    like: Jaxpr,
    consts: Sequence[Array],
    eqns: Sequence[Equation],
    outvars: Sequence[Var],
    **more: Any,
) -> Jaxpr:
    """A jaxpr, open or closed as `like` is, with other constants, equations and results."""
    changed = open_jaxpr(like)[0].replace(eqns=eqns, outvars=outvars, **more)
    return like.replace(jaxpr=changed, consts=consts) if hasattr(like, "consts") else changed


def scan_counts(params: Mapping[str, Any], operands: Sequence[object]) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].update(list(range(len(operands)))).unpack()
    return len(list(consts)), len(list(carry))


def forget_library_traces() -> None:
    """JAX keeps a jaxpr of each `jnp` function for every shape that it has met, without limit."""
    if not has(_TRACES):
        return
    for fn in {key[0]() for key in _traces.cache_keys()}:
        if (getattr(fn, "__module__", None) or "").startswith("jax."):
            _traces.evict_weakref(fn)
