"""A saved StableHLO module, lifted on first use and refined for each binding."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from polyshape.lowering import backend
from polyshape.lowering.dims import Ranges, substitute, var
from polyshape.lowering.errors import ArtifactError, Suggestion
from polyshape.lowering.lifted import Lifted, read_module
from polyshape.runtime.variant import Layout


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
    """

    module: bytes
    platforms: tuple[str, ...]
    layout: Layout
    ranges: Ranges
    baked: Mapping[str, int] = dataclasses.field(default_factory=dict)
    carrier: bool = False
    kept: Sequence[int] | None = None
    devices: int = 1
    _lifted: dict[str, Lifted] = dataclasses.field(default_factory=dict, repr=False)

    def lifted(self, platform: str | None = None) -> Lifted:
        """The module for one platform: by default the current one, or else its first."""
        if platform is None:
            platform = (
                backend.platform() if backend.platform() in self.platforms else self.platforms[0]
            )
        if platform not in self.platforms:
            raise ArtifactError(
                f"The model was exported for {', '.join(self.platforms)}, not for {platform}.",
                Suggestion(
                    f"export it with platforms={[*self.platforms, platform]}.",
                    {"platforms": [*self.platforms, platform]},
                ),
            )
        if platform not in self._lifted:
            specs = self.layout.arguments
            specs = specs if self.kept is None else [specs[i] for i in self.kept]
            shapes = [tuple(substitute(size, self.baked) for size in spec.shape) for spec in specs]
            self._lifted[platform] = Lifted(
                read_module(self.module),
                [(0, *map(var, self.ranges))] * self.carrier + shapes,
                self.ranges,
                platform_index=self.platforms.index(platform) if len(self.platforms) > 1 else None,
                shape_only=[0] * self.carrier,
            )
        return self._lifted[platform]

    def custom_calls(self) -> list[str]:
        """The kernels that a serving process must have."""
        return sorted(self.lifted().custom_calls)

    def compile(self, capacities: Mapping[str, int], donated: Sequence[int]) -> Any:
        """An executable at these capacities. `donated` counts back from the last input."""
        module = self.lifted(backend.platform()).refine(capacities)
        if self.devices > jax.device_count():
            raise ArtifactError(
                f"The model needs {self.devices} devices; this process has {jax.device_count()}."
            )
        arguments, results = (
            [spec.struct(capacities) for spec in specs]
            for specs in (self.layout.arguments, self.layout.outputs)
        )
        return backend.compile_module(
            module,
            arguments,
            results,
            kept=self.kept,
            donated=[len(arguments) + i for i in donated],
            devices=self.devices,
        )
