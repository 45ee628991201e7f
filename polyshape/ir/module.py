"""A dynamic StableHLO module, lifted on first use and refined for each set of capacities."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import threading
from collections.abc import Mapping, Sequence
from typing import TypeVar

import jax.numpy as jnp

from polyshape.ir.layout import Layout
from polyshape.kernels.calls import decline_offers
from polyshape.lowering import backend
from polyshape.lowering.dims import Ranges, Shape, substitute, var
from polyshape.lowering.errors import ArtifactError, Suggestion
from polyshape.lowering.lifted import Lifted, read_module
from polyshape.lowering.types import Array, Extent

# MLIR keeps every type that it has seen, so the module moves to a fresh context this often.
_REFINEMENTS_PER_CONTEXT = 128
_T = TypeVar("_T")


class _Cache:
    """All of a module that changes. It can be made again from the rest, and is not saved."""

    def __init__(self) -> None:
        self.lifted: dict[tuple[str, bool], Lifted] = {}
        self.refinements = 0
        self.lock = threading.RLock()


@dataclasses.dataclass(frozen=True, eq=False)
class Module:
    """The body of a program that can be saved.

    Attributes:
        data: Portable StableHLO.
        ranges: The variables that it leaves symbolic.
        baked: The capacities of the others.
        dims_argument: Whether `main` starts with an empty array of shape `(0, *ranges)`. It lets
            JAX read every variable off an argument, even one that no real argument determines.
        kept: The inputs that `main` takes, if not all.
        devices: How many devices it is partitioned over.
        custom_calls: For each platform, the targets that a serving process must have.
        unstable: The targets that JAX makes no promise about.
    """

    data: bytes
    platforms: tuple[str, ...]
    layout: Layout
    ranges: Ranges
    baked: Mapping[str, int] = dataclasses.field(default_factory=dict)
    dims_argument: bool = False
    kept: Sequence[int] | None = None
    devices: int = 1
    custom_calls: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    unstable: frozenset[str] = frozenset()
    _cache: _Cache = dataclasses.field(default_factory=_Cache, repr=False)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def require(self, platform: str) -> None:
        if platform not in self.platforms:
            raise ArtifactError(
                f"The model was exported for {', '.join(self.platforms)}, not for {platform}.",
                Suggestion(
                    f"export it with platforms={[*self.platforms, platform]}.",
                    {"platforms": [*self.platforms, platform]},
                ),
            )

    def choose(self, platform: str | None) -> str:
        """One of its platforms: by default the current one, or else its first."""
        if platform is None:
            current = backend.platform()
            return current if current in self.platforms else self.platforms[0]
        self.require(platform)
        return platform

    def lifted(self, platform: str | None = None, kernels: bool = False) -> Lifted:
        key = self.choose(platform), kernels
        with self._cache.lock:
            if key not in self._cache.lifted:
                self._cache.lifted[key] = self._lift(*key)
            return self._cache.lifted[key]

    def _lift(self, platform: str, kernels: bool) -> Lifted:
        shapes: list[Shape] = [(0, *map(var, self.ranges))] if self.dims_argument else []
        for spec in self._taken(self.layout.inputs):
            shapes.append(tuple(substitute(size, self.baked) for size in spec.shape))
        return Lifted(
            read_module(self.data),
            shapes,
            self.ranges,
            platform_index=self.platforms.index(platform) if len(self.platforms) > 1 else None,
            shape_only=[0] if self.dims_argument else [],
            kernels=kernels,
        )

    def _taken(self, inputs: Sequence[_T]) -> Sequence[_T]:
        return inputs if self.kept is None else [inputs[i] for i in self.kept]

    def with_custom_calls(self) -> Module:
        """The module with its `custom_calls` listed, which takes lifting it for each platform."""
        found = {name: sorted(self.lifted(name).custom_calls) for name in self.platforms}
        return dataclasses.replace(self, custom_calls=found)

    def text(self, capacities: Mapping[str, int], platform: str | None) -> str:
        with self._cache.lock:
            return str(self.lifted(platform).refine(capacities))

    def _static(self, capacities: Mapping[str, int], kernels: bool, platform: str) -> bytes:
        with self._cache.lock:
            self._cache.refinements += 1
            if self._cache.refinements % _REFINEMENTS_PER_CONTEXT == 0:
                self._cache.lifted.pop((platform, kernels), None)
            return backend.bytecode(self.lifted(platform, kernels).refine(capacities))

    def _dynamic(self, platform: str) -> bytes:
        self.require(platform)
        module = read_module(self.data)
        decline_offers(module)
        return backend.bytecode(module)

    def __call__(
        self, capacities: Mapping[str, Extent], *inputs: Array, kernels: bool = False
    ) -> list[Array]:
        """Runs under a JAX trace. With symbolic capacities, refinement is left to the caller's.

        With `kernels`, the weights must be packed as the variant says.
        """
        results = [spec.struct(capacities) for spec in self.layout.outputs]
        taken = list(self._taken(inputs))
        if all(isinstance(size, int) for size in capacities.values()):
            source = functools.partial(self._static, capacities, kernels)
            return backend.call(source, taken, results)
        if self.dims_argument:
            taken.insert(0, jnp.zeros((0, *map(capacities.get, self.ranges)), jnp.int8))
        indexed = self.platforms if len(self.platforms) > 1 else ()
        return backend.call(self._dynamic, taken, results, indexed)
