"""`ps.save`: several models in one file."""

from __future__ import annotations

import os
from collections.abc import Mapping

from polyshape._model import Model, method_of
from polyshape.artifact import writing
from polyshape.lowering.errors import SpecError, Suggestion


def save(
    path: str | os.PathLike[str],
    methods: Mapping[str, Model] | Model,
    *,
    precompile: bool = False,
    vjp: bool = False,
    max_batch: int | None = None,
    padded: bool = False,
) -> None:
    """Saves named methods, storing the weights that they share once. Options: see `Model.save`."""
    named = {"main": methods} if isinstance(methods, Model) else methods
    if not (
        isinstance(named, Mapping)
        and named
        and all(isinstance(k, str) and isinstance(m, Model) for k, m in named.items())
    ):
        raise SpecError(
            f"ps.save takes models by name; got {methods!r}.",
            Suggestion('write ps.save(path, {"prefill": a, "decode": b}).'),
        )
    sources = {name: method_of(model) for name, model in named.items()}
    writing.write(path, sources, precompile, vjp, max_batch, padded)
