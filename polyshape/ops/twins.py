"""JAX functions that refuse a symbolic size, in forms that take one.

Under `ps.export` and `ps.jit`, `jnp.interp` and the rest already behave like this. The twins are
for code that imported the function by name, and for plain `jax.export`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from polyshape.frontend.symbolic import patches


def _twin(module: str, name: str) -> Callable[..., Any]:
    def twin(*args: Any, **kwargs: Any) -> Any:
        with patches.applied():
            return getattr(importlib.import_module(module), name)(*args, **kwargs)

    twin.__name__ = twin.__qualname__ = name
    twin.__doc__ = f"`{module}.{name}`, for static or symbolic sizes."
    return twin


searchsorted = _twin("jax.numpy", "searchsorted")
digitize = _twin("jax.numpy", "digitize")
interp = _twin("jax.numpy", "interp")
linspace = _twin("jax.numpy", "linspace")
convolve = _twin("jax.numpy", "convolve")
associative_scan = _twin("jax.lax", "associative_scan")
permutation = _twin("jax.random", "permutation")
