"""Turns a file into models. Nothing in it is unpickled or imported."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
import weakref
from collections.abc import Hashable, Mapping, Sequence

import jax
import msgspec
import numpy as np
from jax.sharding import Sharding

from polyshape.artifact import checks, codec, schema
from polyshape.artifact.container import DAMAGED, Container
from polyshape.artifact.dtypes import read_dtype
from polyshape.artifact.upgrade import upgrade
from polyshape.bucketing.arrays import is_key
from polyshape.inputs.options import Options
from polyshape.ir.module import Module
from polyshape.ir.package import Package
from polyshape.kernels.packing import Form
from polyshape.lowering import backend, compat, portable
from polyshape.lowering.errors import ArtifactError, FallbackWarning, RefinementError, Suggestion
from polyshape.lowering.lifted import read_module
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.placement import Placement
from polyshape.runtime.arrays.weights import Unread, Weights, held, moved
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.executables import storage
from polyshape.runtime.executables.instance import REGISTER
from polyshape.runtime.executables.store import Embedded, Store
from polyshape.runtime.method import Method
from polyshape.runtime.transformed.backward import Backward, Pullback, runner_beside

_MALFORMED = (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError)
# Methods of one file share their weights in memory too.
_loaded: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


class Artifact:
    """A file whose manifest has been checked. Opening one runs nothing in it.

    Attributes:
        packages: Each method's, by name.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.file = Container(path)
        try:
            self.manifest = codec.read(upgrade(self.file), self.file.read_bytes)
            checks.check_manifest(self.manifest, self.file)
        except (msgspec.ValidationError, *_MALFORMED) as error:
            raise ArtifactError(
                f"The manifest of {self.file.name} is malformed: {repr(error)[:500]}", DAMAGED
            ) from None
        self.packages = {name: method.model for name, method in self.manifest.methods.items()}

    def choose(self, method: str | None) -> str:
        if method is None and len(self.packages) == 1:
            return next(iter(self.packages))
        if not isinstance(method, str) or method not in self.packages:
            asked = "Choose a method" if method is None else f"There is no method {method!r}"
            raise ArtifactError(
                f"{asked}: {self.file.name} has {', '.join(map(repr, self.packages))}.",
                Suggestion(f"pass method={next(iter(self.packages))!r}."),
            )
        return method

    def load(self, name: str, package: Package, options: Options) -> Method:
        """`package` is the method's own, perhaps with other buckets."""
        record = self.manifest.methods[name]
        placement = Placement(package, options.device, options.kernels)
        if not placement.can_run:  # What it compiles is not tuned, and it can load nothing.
            options = dataclasses.replace(options, cache_dir=None)
        modules = package.modules()
        if options.device is not None:
            modules[0].require(placement.platform)
        elif backend.platform() not in ("cpu", *package.platforms) and placement.platform == "cpu":
            warnings.warn(
                f"{self.file.name} has no program for {backend.platform()}, so it runs on the CPU. "
                f'Export it with platforms=["cpu", "{backend.platform()}"], or pass device="cpu".',
                FallbackWarning,
                stacklevel=3,
            )
        self._check_readable([*modules, *(m for b in record.backward for m in b.model.modules())])
        targets = [t for module in modules for t in module.custom_calls.get(placement.platform, ())]
        if missing := backend.missing_kernels(targets, placement.devices[0]):
            raise ArtifactError(
                f"{self.file.name} calls the custom-call target {missing[0]!r}, which this "
                "process has not registered.",
                REGISTER,
            )

        def array(info: schema.StoredArray, sharding: Sharding | None, form: Form | None) -> Array:
            with jax.enable_x64(package.x64), jax.ensure_compile_time_eval():
                return self._array(info, sharding, form)

        def arrays(
            listed: Sequence[schema.StoredArray],
            forms: Mapping[int, Form],
            shardings: Sequence[Sharding | None] = (),
        ) -> list[Array]:
            if not placement.can_run:
                return [Unread(functools.partial(array, x, None, None)) for x in listed]
            shardings = shardings or [placement.replicated] * len(listed)
            return [array(x, shardings[i], forms.get(i)) for i, x in enumerate(listed)]

        embedded, elsewhere = self._embedded(record, placement)
        runner = Runner(package, placement, Store(options, embedded))
        pullbacks = {
            b.part: Pullback(runner_beside(runner, b.model), arrays(b.constants, {}))
            for b in record.backward
        }
        weights = Weights(
            arrays(record.constants, placement.forms[0]),
            arrays(record.params, placement.forms[1], placement.params),
        )
        method = Method.of(runner, weights, Backward(None, pullbacks) if pullbacks else None)
        return dataclasses.replace(method, elsewhere=elsewhere)

    def _check_readable(self, modules: Sequence[Module]) -> None:
        """Opens each module that another jaxlib wrote, so that no call is the first to fail."""
        writer, newest = self.manifest.producer.get("jaxlib"), portable.newest_readable()
        for data in {module.data for module in modules}:
            version = portable.version_of(data)
            why = None
            if version[:2] > newest[:2]:
                why = (
                    f"it needs StableHLO {portable.dotted(version)}, and the newest here is "
                    f"{portable.dotted(newest)}"
                )
            elif writer != compat.JAXLIB_VERSION:
                try:
                    read_module(data)
                except RefinementError as error:
                    why = repr(error.reason[:500])
            if why is not None:
                raise ArtifactError(
                    f"{self.file.name} has a program that jaxlib {compat.JAXLIB_VERSION} cannot "
                    f"read: {why}.",
                    Suggestion(
                        f"install jax and jaxlib {writer!r}, which saved it, or export it again "
                        "with this version."
                    ),
                )

    def _array(
        self, info: schema.StoredArray, sharding: Sharding | None, form: Form | None
    ) -> Array:
        checksum = self.manifest.checksums[info.entry]
        key = (self.file.identity, info.entry, checksum, info.dtype, info.shape, sharding, form)
        array = _loaded.get(key)
        if array is None or (form is None and array.is_deleted()):
            dtype = read_dtype(info.dtype)
            words = self.file.read(info.entry).view(np.uint32 if is_key(dtype) else dtype)
            words = words.reshape(info.shape)
            array = (
                held(words, sharding, form) if form else moved(words, sharding).block_until_ready()
            )
            if is_key(dtype):
                array = jax.random.wrap_key_data(array, impl=compat.generator_name(dtype))
            else:
                _loaded[key] = array
        return array

    def _embedded(
        self, record: schema.StoredMethod, placement: Placement
    ) -> tuple[Embedded, list[tuple[Mapping[str, str], Embedded]]]:
        """The executables for this machine, and each other machine with its own."""
        if not (groups := record.executables):
            return {}, []
        here = storage.machine(placement.devices, placement.uses_kernels(*record.model.variants))
        read, others = self.file.read_bytes, []
        fitting: Embedded = {}
        for group in groups:
            embedded = {
                (e.program, tuple(e.capacities.items())): functools.partial(read, e.entry)
                for e in group.listed
            }
            if group.machine == here:
                fitting = {**fitting, **embedded}
            else:
                others.append((group.machine, embedded))
        if len(others) == len(groups) and placement.can_run:
            nearest = min((_differences(machine, here) for machine, _ in others), key=len)
            warnings.warn(
                f"The executables in {self.file.name} are skipped, and will be compiled afresh: "
                f"they were precompiled for {'; '.join(nearest)}.",
                FallbackWarning,
                stacklevel=4,
            )
        return fitting, [*others]


def _differences(there: Mapping[str, str], here: Mapping[str, str]) -> list[str]:
    return [
        f"{key} {there.get(key)!r}" + (f", not {here[key]!r}" if key in here else "")
        for key in {**here, **there}
        if there.get(key) != here.get(key)
    ]
