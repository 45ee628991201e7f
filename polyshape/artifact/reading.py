"""Turns a file into models. Nothing in it is unpickled or imported."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.artifact import manifest, validation
from polyshape.artifact.container import DAMAGED, Container
from polyshape.bucketing.arrays import is_key
from polyshape.lowering import backend, compat
from polyshape.lowering.errors import ArtifactError, FallbackWarning, Suggestion
from polyshape.runtime import storage
from polyshape.runtime.backward import Backward, Group, float_results
from polyshape.runtime.bundle import Bundle
from polyshape.runtime.dispatch import Dispatcher, Method
from polyshape.runtime.engine import REGISTER, Options, Shelf
from polyshape.runtime.placement import Placement
from polyshape.runtime.weights import moved

# Methods of one file share their weights in memory too.
_loaded: weakref.WeakValueDictionary[Any, jax.Array] = weakref.WeakValueDictionary()


def _backward_key(stored: Any) -> tuple[int, Group]:
    return stored["variant"], tuple(stored["results"])


class Artifact:
    """A file whose manifest has been checked. Opening one runs nothing in it.

    Attributes:
        methods: Each method's part of the manifest.
        bundles: Each method's description.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.file = Container(path)
        with self._well_formed():
            validation.check_types(self.file.contents)
            self.methods: dict[str, Any] = self.file.contents["methods"]
            if not self.methods:
                raise ValueError("it has no method")
            self.bundles = {name: self._bundle(m, m["params"]) for name, m in self.methods.items()}
            self._backward = {
                name: [self._bundle(part, m["params"]) for part in m["backward"]]
                for name, m in self.methods.items()
            }
            for name, method in self.methods.items():
                stored = {*map(_backward_key, method["backward"])}
                needed = enumerate(map(float_results, self.bundles[name].variants))
                if stored and not stored.issuperset(needed):
                    raise ValueError("each variant needs a backward program for all its results")
                for group in method["executables"]:
                    for executable in group["list"]:
                        self.file.read(executable["entry"])

    @contextlib.contextmanager
    def _well_formed(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise ArtifactError(
                f"The manifest of {self.file.name} is malformed: {repr(error)[:500]}", DAMAGED
            ) from None

    def _bundle(self, part: Any, params: Sequence[Any]) -> Bundle:
        bundle = manifest.read(part["model"], self.file.read_bytes)
        validation.check_consistent(bundle, params, part["constants"], self.file.size)
        return bundle

    def choose(self, method: str | None) -> str:
        if method is None and len(self.methods) == 1:
            return next(iter(self.methods))
        if not isinstance(method, str) or method not in self.methods:
            asked = "Choose a method" if method is None else f"There is no method {method!r}"
            raise ArtifactError(
                f"{asked}: {self.file.name} has {', '.join(map(repr, self.methods))}.",
                Suggestion(f"pass method={next(iter(self.methods))!r}."),
            )
        return method

    def load(self, name: str, bundle: Bundle, device: Any, options: Options) -> Method:
        """`bundle` is the method's own, perhaps with other buckets."""
        part, placement = self.methods[name], Placement(bundle, device)
        programs = [p for variant in bundle.variants for p in variant.programs()]
        if device is not None:
            programs[0].require(placement.platform)
        targets = [t for p in programs for t in p.kernels.get(placement.platform, ())]
        if missing := backend.missing_kernels(targets, placement.devices[0]):
            raise ArtifactError(
                f"{self.file.name} calls the custom-call target {missing[0]!r}, which this "
                "process has not registered.",
                REGISTER,
            )

        def arrays(listed: Sequence[Any], shardings: Sequence[Any] | None = None) -> list[Any]:
            with jax.enable_x64(bundle.x64), jax.ensure_compile_time_eval():
                return [
                    *map(self._array, listed, shardings or [placement.replicated] * len(listed))
                ]

        backward = {
            _backward_key(stored): Dispatcher(
                dataclasses.replace(b, policies=b.policies if b.built_in() else bundle.policies),
                arrays(stored["constants"]),
                Placement(b, placement.mesh or placement.devices[0]),
                dataclasses.replace(options, promote=False),
            )
            for b, stored in zip(self._backward[name], part["backward"], strict=True)
        }
        dispatcher = Dispatcher(
            bundle,
            arrays(part["constants"]),
            placement,
            options,
            self._shelf(part["executables"], placement),
            Backward(None, backward) if backward else None,
        )
        return Method(dispatcher, arrays(part["params"], placement.params))

    def _array(self, info: Any, sharding: Any) -> Any:
        key = (self.file.identity, info["entry"], self.file.contents["checksums"][info["entry"]])
        key = (*key, info["dtype"], *info["shape"], sharding)  # type: ignore[assignment]
        array = _loaded.get(key)
        if array is None or array.is_deleted():
            dtype = manifest.read_dtype(info["dtype"])
            words = self.file.read(info["entry"]).view(np.uint32 if is_key(dtype) else dtype)
            array = moved(words.reshape(info["shape"]), sharding).block_until_ready()
            if is_key(dtype):
                array = jax.random.wrap_key_data(array, impl=compat.generator_name(dtype))
            else:
                _loaded[key] = array
        return array

    def _shelf(self, groups: Sequence[Any], placement: Placement) -> Shelf:
        here = storage.machine(placement.devices) if groups else {}
        for group in groups:
            if group["machine"] == here:
                return {
                    (e["program"], tuple(e["capacities"].items())): functools.partial(
                        self.file.read_bytes, e["entry"]
                    )
                    for e in group["list"]
                }
        if groups:
            there = groups[0]["machine"]
            differences = [
                f"{key} {there.get(key)!r}, not {here.get(key)!r}"
                for key in here | there
                if there.get(key) != here.get(key)
            ]
            warnings.warn(
                f"The executables in {self.file.name} are skipped, and will be compiled afresh: "
                f"they were precompiled for {'; '.join(differences)}.",
                FallbackWarning,
                stacklevel=4,
            )
        return {}
