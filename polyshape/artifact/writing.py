"""Turns models into a manifest and entries. Equal bytes are stored once."""

from __future__ import annotations

import collections
import os
from collections.abc import Hashable, Iterable, Mapping

import jax
import numpy as np

from polyshape.artifact import codec, container, schema
from polyshape.artifact.dtypes import write_dtype
from polyshape.bucketing import host
from polyshape.bucketing.arrays import is_key
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array
from polyshape.runtime import warmup
from polyshape.runtime.arrays.weights import plain
from polyshape.runtime.executables import storage
from polyshape.runtime.executables.instance import Address, ModuleInstance
from polyshape.runtime.method import Method
from polyshape.version import VERSION


class _Entries:
    def __init__(self) -> None:
        self.data: dict[str, Array] = {}
        self.checksums: dict[str, str] = {}
        self._by_checksum: dict[Hashable, list[str]] = collections.defaultdict(list)

    def add(self, kind: str, data: bytes | Array) -> str:
        flat = np.frombuffer(data, np.uint8)
        checksum = container.checksum(flat)
        candidates = self._by_checksum[kind, len(flat), checksum]
        name = next((n for n in candidates if _equal(self.data[n], flat)), None)
        if name is None:
            name = f"{kind}/{len(self.data)}"
            self.data[name], self.checksums[name] = flat, checksum
            candidates.append(name)
        return name

    def arrays(self, arrays: Iterable[Array]) -> list[schema.StoredArray]:
        records = []
        for each in arrays:
            x = plain(each, keep=False)
            words = host.fetch(jax.random.key_data(x) if is_key(x.dtype) else x)
            entry = self.add("weights", np.ascontiguousarray(words).reshape(-1).view(np.uint8))
            records.append(schema.StoredArray(entry, write_dtype(x.dtype), words.shape))
        return records


def _equal(a: Array, b: Array, step: int = 2**24) -> bool:
    return all(np.array_equal(a[i : i + step], b[i : i + step]) for i in range(0, len(a), step))


def _executables(
    method: Method, entries: _Entries, max_batch: int | None, padded: bool
) -> list[schema.Precompiled]:
    """Those for this machine, and those that a loaded model's file had for others."""

    def stored(address: Address, data: bytes) -> schema.StoredExecutable:
        return schema.StoredExecutable(
            address[0], dict(address[1]), entries.add("executables", data)
        )

    runner = method.runner
    runner.placement.require_running("save executables, which need the device to be tuned")
    listed, wanted = [], warmup.with_steps(runner, max_batch, padded)
    for instance in warmup.compile_all(runner, wanted, None):
        assert isinstance(instance, ModuleInstance)
        listed.append(stored(instance.address, runner.store.serialized(instance)))
    placement = runner.placement
    here = storage.machine(placement.devices, placement.uses_kernels(*runner.package.variants))
    others = (
        schema.Precompiled(machine, [stored(address, read()) for address, read in embedded.items()])
        for machine, embedded in method.elsewhere
        if embedded
    )
    return [schema.Precompiled(here, listed), *others]


def _backward(method: Method, entries: _Entries, vjp: bool) -> list[schema.StoredBackward]:
    """Those that were asked for, or that a loaded model came with."""
    backward = method.backward
    if vjp and backward is None:
        raise ExportError(
            f"The backward program of {method.package.name!r} cannot be made: the model was "
            "loaded without one, comes from jax.export, or has a vouched dimension.",
            Suggestion("save with vjp=True the model that ps.export returns."),
        )
    if backward is None or not (vjp or backward.is_stored):
        return []
    return [
        schema.StoredBackward(part, runner.package, entries.arrays(constants))
        for part, (runner, constants) in backward.to_store(method.package.variants).items()
    ]


def write(
    path: str | os.PathLike[str],
    methods: Mapping[str, Method],
    precompile: bool,
    vjp: bool,
    max_batch: int | None,
    padded: bool,
) -> None:
    with container.saving(path) as temporary:
        entries, described = _Entries(), {}
        for name, method in methods.items():
            if method.weights.traced:
                raise ExportError("A model whose weights are tracers cannot be saved.")
            described[name] = schema.StoredMethod(
                model=method.package,
                constants=entries.arrays(method.weights.constants),
                params=entries.arrays(method.weights.params),
                backward=_backward(method, entries, vjp),
                executables=_executables(method, entries, max_batch, padded) if precompile else [],
            )
        producer = {"polyshape": VERSION, "jax": jax.__version__, "jaxlib": compat.JAXLIB_VERSION}
        contents = codec.write(schema.Manifest(producer, described, {}), entries.add)
        container.write(temporary, contents | {"checksums": entries.checksums}, entries.data)
