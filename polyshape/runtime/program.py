"""A saved StableHLO module, lifted on first use and refined for each binding."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from polyshape.bucketing.extents import to_jax
from polyshape.lowering import backend
from polyshape.lowering.dims import Ranges, Shape, Size, substitute, var
from polyshape.lowering.errors import ArtifactError, Suggestion
from polyshape.lowering.lifted import Lifted, read_module
from polyshape.runtime.rolled import Rolled
from polyshape.runtime.variant import Layout

# MLIR keeps every type that it has seen, so the module moves to a fresh context this often.
_REFINEMENTS_PER_CONTEXT = 128


@dataclasses.dataclass(eq=False)
class Program:
    """Attributes:
    module: Portable StableHLO.
    ranges: The variables that the module leaves symbolic.
    baked: The capacities that it has built in.
    carrier: Whether `main` starts with an empty array of shape `(0, *ranges)`. It lets JAX read
        every variable off an argument, even one that no real argument determines.
    kept: The inputs that `main` takes, if not all.
    devices: How many devices it is partitioned over.
    grown: The variables whose axes the function extends, and by how much.
    kernels: For each platform, the custom-call targets that a serving process must have.
    rolled: The same as a sequence of steps, which one CPU device runs instead.
    """

    module: bytes
    platforms: tuple[str, ...]
    layout: Layout
    ranges: Ranges
    baked: Mapping[str, int] = dataclasses.field(default_factory=dict)
    carrier: bool = False
    kept: Sequence[int] | None = None
    devices: int = 1
    grown: Mapping[str, Size] = dataclasses.field(default_factory=dict)
    kernels: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    rolled: Rolled | None = None

    def __post_init__(self) -> None:
        self._lifted: dict[str, Lifted] = {}
        self._refinements = 0
        self._lock = threading.RLock()

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.module).hexdigest()

    def require(self, platform: str) -> None:
        if platform not in self.platforms:
            raise ArtifactError(
                f"The model was exported for {', '.join(self.platforms)}, not for {platform}.",
                Suggestion(
                    f"export it with platforms={[*self.platforms, platform]}.",
                    {"platforms": [*self.platforms, platform]},
                ),
            )

    def lifted(self, platform: str | None = None) -> Lifted:
        """The module for one platform: by default the current one, or else its first."""
        if platform is None:
            platform = (
                backend.platform() if backend.platform() in self.platforms else self.platforms[0]
            )
        self.require(platform)
        with self._lock:
            if platform not in self._lifted:
                self._lifted[platform] = self._lift(platform)
            return self._lifted[platform]

    def _lift(self, platform: str) -> Lifted:
        shapes: list[Shape] = [(0, *map(var, self.ranges))] if self.carrier else []
        for spec in self._taken(self.layout.arguments):
            shapes.append(tuple(substitute(size, self.baked) for size in spec.shape))
        return Lifted(
            read_module(self.module),
            shapes,
            self.ranges,
            platform_index=self.platforms.index(platform) if len(self.platforms) > 1 else None,
            shape_only=[0] * self.carrier,
        )

    def _taken(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs if self.kept is None else [inputs[i] for i in self.kept]

    def prepare(self, capacities: Mapping[str, int] | None = None) -> None:
        """Lifts for each platform, and refines if given capacities, so that a failure shows now."""
        for platform in self.platforms:
            self.kernels[platform] = sorted(self.lifted(platform).custom_calls)
        for platform in self.platforms if capacities is not None else ():
            self.lifted(platform).refine(capacities or {})

    def text(self, capacities: Mapping[str, int], platform: str | None) -> str:
        with self._lock:
            return str(self.lifted(platform).refine(capacities))

    def _static(self, capacities: Mapping[str, int], platform: str) -> bytes:
        with self._lock:
            self._refinements += 1
            if self._refinements % _REFINEMENTS_PER_CONTEXT == 0:
                self._lifted.clear()
            return backend.bytecode(self.lifted(platform).refine(capacities))

    def _dynamic(self, platform: str) -> bytes:
        self.require(platform)
        return backend.bytecode(read_module(self.module))

    def __call__(self, capacities: Mapping[str, Any], *inputs: Any) -> list[Any]:
        """Runs under a JAX trace. With symbolic capacities, refinement is left to the caller's."""
        results = [
            jax.ShapeDtypeStruct(
                [to_jax(size, capacities) for size in s.shape], s.dtype, weak_type=s.weak_type
            )
            for s in self.layout.outputs
        ]
        if all(isinstance(size, int) for size in capacities.values()):
            source = functools.partial(self._static, capacities)
            return backend.call(source, self._taken(inputs), results)
        carrier = [jnp.zeros((0, *map(capacities.get, self.ranges)), jnp.int8)] * self.carrier
        indexed = self.platforms if len(self.platforms) > 1 else ()
        return backend.call(self._dynamic, [*carrier, *self._taken(inputs)], results, indexed)
