"""How a selective backward pass tells a model inside it which of that model's results are used."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

# The name of the scope in which a model is called on tracers.
MODEL_SCOPE = "polyshape_model"
# While that call is transposed: a traced bool for each of its results.
used_results: contextvars.ContextVar[Sequence[Any] | None] = contextvars.ContextVar(
    "used_results", default=None
)


@contextlib.contextmanager
def telling(flags: Sequence[Any] | None) -> Iterator[None]:
    token = used_results.set(flags)
    try:
        yield
    finally:
        used_results.reset(token)
