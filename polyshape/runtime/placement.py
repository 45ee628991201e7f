"""Where a model runs: one device, or a mesh."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.inputs.signature import ArraySpec
from polyshape.lowering import backend
from polyshape.lowering.dims import names
from polyshape.lowering.errors import ArtifactError, SpecError, Suggestion
from polyshape.runtime.bundle import Bundle, Partition
from polyshape.runtime.program import Program
from polyshape.runtime.variant import Spec, Variant
from polyshape.runtime.weights import moved

Structs = list[jax.ShapeDtypeStruct]


def spec_of(sharding: Any) -> Spec:
    """A `NamedSharding`'s spec. Any other sharding counts as replicated."""
    entries = getattr(sharding, "spec", ())
    return tuple(e if isinstance(e, tuple) else (e,) if isinstance(e, str) else () for e in entries)


def _devices(device: Any, platforms: Sequence[str]) -> list[Any]:
    """The devices that `device=` offers."""
    if device is None:
        device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None:
        usable = backend.platform() in platforms or "cpu" not in platforms
        device = jax.default_backend() if usable else "cpu"
    if isinstance(device, str):
        try:
            return list(jax.devices(device))
        except RuntimeError as error:
            raise SpecError(
                f"This process has no device {device!r}: {error}",
                Suggestion("choose one of jax.devices(), or install JAX's plugin for it."),
            ) from None
    if isinstance(device, jax.sharding.Mesh):
        return list(device.devices.flat)
    listed = list(device) if isinstance(device, list | tuple) else [device]
    if not listed or not all(isinstance(d, jax.Device) for d in listed):
        raise SpecError(
            f"device must be a platform's name, a jax.Device, a list of them or a Mesh; "
            f"got {device!r}."
        )
    return listed


def _mesh(partition: Partition, device: Any, devices: Sequence[Any]) -> Any:
    axes, count = dict(partition.axes), math.prod(partition.axes.values())
    offered = dict(device.shape) if isinstance(device, jax.sharding.Mesh) else None
    if offered is not None and list(offered.items()) != list(axes.items()):
        raise ArtifactError(
            f"The model was exported for the mesh {axes}, but device= is the mesh {offered}.",
            Suggestion("pass a mesh with the same axes, or export for this one."),
        )
    if len(devices) < count or (len(devices) > count and isinstance(device, list | tuple)):
        raise ArtifactError(
            f"The model needs {count} devices, for the mesh {axes}; it has {len(devices)}.",
            Suggestion("give it that many, or export it for the mesh that you have."),
        )
    return jax.sharding.Mesh(np.reshape(devices[:count], list(axes.values())), tuple(axes))


class Placement:
    """Attributes:
    devices: Those that the model runs on.
    explicit: False on JAX's default device, where arrays are left uncommitted.
    """

    def __init__(self, bundle: Bundle, device: Any = None) -> None:
        self._partition = partition = bundle.partition
        self._counts = len(bundle.weights), len(bundle.signature.arrays)
        offered = _devices(device, bundle.platforms)
        self.mesh = None if partition is None else _mesh(partition, device, offered)
        if self.mesh is not None:
            self.devices = list(self.mesh.devices.flat)
        elif len(offered) > 1 and not isinstance(device, str | None):
            raise SpecError(
                f"The model runs on one device, but device= has {len(offered)}.",
                Suggestion("pass one, or export with in_shardings."),
            )
        else:
            here = [d for d in offered if d.process_index == jax.process_index()]
            self.devices = (here or offered)[:1]
        self.platform = backend.platform_of(self.devices[0])
        self.explicit = self.mesh is not None or self.devices[0] != jax.local_devices()[0]
        self.replicated = self.sharding(())
        self.params, self.arguments = (
            [self.sharding(spec) for spec in specs] for specs in self._specs()
        )

    def _specs(self) -> tuple[Sequence[Spec], Sequence[Spec]]:
        if self._partition is None:
            return [()] * self._counts[0], [()] * self._counts[1]
        return self._partition.params, self._partition.arguments

    def sharding(self, spec: Spec | None) -> Any:
        """None leaves the choice to JAX."""
        if self.mesh is None:
            only = self.devices[0]
            return jax.sharding.make_single_device_sharding(only) if self.explicit else None
        if spec is None:
            return None
        return jax.NamedSharding(self.mesh, jax.P(*(axes or None for axes in spec)))

    def place(self, arrays: Sequence[Any]) -> list[Any]:
        """Moves the arguments to where the executables take them."""
        return [*map(moved, arrays, self.arguments)]

    def ports(
        self, variant: Variant, program: Program, capacities: Mapping[str, int]
    ) -> tuple[Structs, Structs]:
        """What an executable takes and returns."""
        layout = program.layout
        specs = [spec for part in self._specs() for spec in part] if self.mesh else []
        inputs = [*[()] * (len(layout.arguments) - len(specs)), *specs]
        outputs = [*variant.shardings, *[None] * (len(layout.outputs) - len(variant.shardings))]
        return (
            [
                self._struct(*pair, capacities)
                for pair in zip(layout.arguments, inputs, strict=True)
            ],
            [self._struct(*pair, capacities) for pair in zip(layout.outputs, outputs, strict=True)],
        )

    def _struct(self, array: ArraySpec, spec: Spec | None, capacities: Mapping[str, int]) -> Any:
        # JAX takes only even shards. What is added here is cut off again inside the executable.
        shape = list(array.at(capacities))
        for axis, count in enumerate(self._partition.pieces(spec or ()) if self._partition else ()):
            if shape[axis] % count and not names(*array.shape):
                spec = ()
            elif shape[axis] % count:
                shape[axis] += -shape[axis] % count
        return jax.ShapeDtypeStruct(
            shape, array.dtype, weak_type=array.weak_type, sharding=self.sharding(spec)
        )
