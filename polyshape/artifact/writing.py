"""Turns models into a manifest and entries. Equal bytes are stored once."""

from __future__ import annotations

import collections
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from polyshape.artifact import container, manifest
from polyshape.bucketing import host
from polyshape.bucketing.arrays import is_key
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.runtime import storage, warmup
from polyshape.runtime.dispatch import Dispatcher, Method
from polyshape.version import VERSION


class _Entries:
    def __init__(self) -> None:
        self.data: dict[str, Any] = {}
        self._by_checksum: dict[Any, list[str]] = collections.defaultdict(list)

    def add(self, kind: str, data: Any) -> str:
        flat = np.frombuffer(data, np.uint8)
        candidates = self._by_checksum[kind, len(flat), container.checksum(flat)]
        name = next((n for n in candidates if _equal(self.data[n], flat)), None)
        if name is None:
            name = f"{kind}/{len(self.data)}"
            self.data[name] = flat
            candidates.append(name)
        return name

    def array(self, x: jax.Array) -> dict[str, Any]:
        words = host.fetch(jax.random.key_data(x) if is_key(x.dtype) else x)
        entry = self.add("weights", np.ascontiguousarray(words).reshape(-1).view(np.uint8))
        return {"entry": entry, "dtype": manifest.write_dtype(x.dtype), "shape": words.shape}

    def program(self, dispatcher: Dispatcher) -> dict[str, Any]:
        return {
            "model": manifest.write(dispatcher.bundle, lambda module: self.add("modules", module)),
            "constants": [*map(self.array, dispatcher.constants)],
        }


def _equal(a: Any, b: Any, step: int = 2**24) -> bool:
    return all(np.array_equal(a[i : i + step], b[i : i + step]) for i in range(0, len(a), step))


def _executables(
    dispatcher: Dispatcher, entries: _Entries, max_batch: int | None, padded: bool
) -> dict[str, Any]:
    engine = dispatcher.engine
    made = warmup.compile_all(engine, warmup.recipes(dispatcher, max_batch, padded), None)
    listed = [
        {
            "program": engine.label(recipe.variant, recipe.program),
            "capacities": dict(recipe.capacities),
            "entry": entries.add("executables", engine.serialized(recipe)),
        }
        for recipe in made
    ]
    return {"machine": storage.machine(dispatcher.placement.devices), "list": listed}


def write(
    path: str | os.PathLike[str],
    methods: Mapping[str, Method],
    precompile: bool,
    vjp: bool,
    max_batch: int | None,
    padded: bool,
) -> None:
    entries, described = _Entries(), {}
    for name, (dispatcher, params, traced) in methods.items():
        backward = dispatcher.backward
        if traced:
            raise ExportError("A model whose weights are tracers cannot be saved.")
        if vjp and backward is None:
            raise ExportError(
                f"The backward program of {dispatcher.bundle.name!r} cannot be made: the model was "
                "loaded without one, comes from jax.export, or has a vouched dimension.",
                Suggestion("save with vjp=True the model that ps.export returns."),
            )
        wanted = backward is not None and (vjp or backward.is_stored)
        programs = backward.to_store(dispatcher.bundle.variants) if backward and wanted else {}
        described[name] = entries.program(dispatcher) | {
            "params": [*map(entries.array, params)],
            "backward": [
                {"variant": index, "results": group, **entries.program(program)}
                for (index, group), program in programs.items()
            ],
            "executables": [_executables(dispatcher, entries, max_batch, padded)]
            if precompile
            else [],
        }
    producer = {"polyshape": VERSION, "jax": jax.__version__, "jaxlib": compat.JAXLIB_VERSION}
    container.write(path, {"producer": producer, "methods": described}, entries.data)
