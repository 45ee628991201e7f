"""Where a model runs: one device, or a mesh."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.inputs.signature import ArraySpec
from polyshape.ir.layout import Layout
from polyshape.ir.package import Package, Partition, pieces
from polyshape.ir.variant import Spec, Variant
from polyshape.kernels import library
from polyshape.logs import logger
from polyshape.lowering import backend, cards, compat
from polyshape.lowering.dims import names
from polyshape.lowering.errors import ArtifactError, SpecError, Suggestion
from polyshape.lowering.types import Array, Device, Mesh, Sharding
from polyshape.runtime.arrays.weights import Weights, forms_of, held, moved, on_device

Structs = list[jax.ShapeDtypeStruct]


def _devices(device: Any, platforms: Sequence[str], count: int) -> list[Device]:
    """The devices that `device=` offers. A card's name gives `count` of them."""
    if device is None:
        device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None:
        usable = backend.platform() in platforms or "cpu" not in platforms
        device = jax.default_backend() if usable else "cpu"
    if isinstance(device, str):
        if device.lower() in cards.CARDS:
            return cards.devices(device.lower(), count)
        try:
            return list(jax.devices(device))
        except RuntimeError as error:
            raise SpecError(
                f"This process has no device {device!r}: {error}",
                Suggestion("choose one of jax.devices(), or install JAX's plugin for it."),
                Suggestion(f"to compile only, name one of {', '.join(cards.CARDS)}."),
            ) from None
    if isinstance(device, jax.sharding.Mesh):
        return list(device.devices.flat)
    listed = list(device) if isinstance(device, list | tuple) else [device]
    if not listed or not all(isinstance(d, jax.Device) for d in listed):
        raise SpecError(
            f"device must be the name of a platform or a card, a jax.Device, a list of them or "
            f"a Mesh; got {device!r}."
        )
    return listed


def _mesh(partition: Partition, device: Any, devices: Sequence[Device]) -> Mesh:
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
    if isinstance(device, str | None):  # JAX knows which order suits the links between them.
        kinds = (jax.sharding.AxisType.Auto,) * len(axes)
        return jax.make_mesh(tuple(axes.values()), tuple(axes), kinds, devices=devices[:count])
    return jax.sharding.Mesh(np.reshape(devices[:count], list(axes.values())), tuple(axes))


class Placement:
    """The devices of a model, and how its arrays are laid out on them.

    Args:
        kernels: Whether the user wants the CPU kernels.
        is_spread: Whether JAX may run it elsewhere too, as it does a `ps.jit` function.

    Attributes:
        devices: Those that the model runs on.
        can_run: False if they can only be compiled for.
        explicit: False on JAX's default device, where arrays are left uncommitted.
        params: The sharding of each weight, and `arguments` that of each argument.
        forms: By position, how the constants and the params are packed.
        why_no_kernels: Empty if they can run.
    """

    def __init__(
        self, package: Package, device: Any = None, kernels: bool = True, is_spread: bool = False
    ) -> None:
        self._x64 = package.x64
        self._process = os.getpid()
        partition = package.partition
        self._partition = partition or Partition(
            {}, [()] * len(package.weights), [()] * len(package.signature.arrays)
        )
        offered = _devices(device, package.platforms, math.prod(self._partition.axes.values()))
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
        self.can_run = compat.can_run(self.devices[0])
        self.explicit = self.mesh is not None or self.devices[0] != jax.local_devices()[0]
        self.replicated = self.sharding(())
        self.params = [*map(self.sharding, self._partition.params)]
        self.arguments = [*map(self.sharding, self._partition.arguments)]
        self.why_no_kernels = "they run on one CPU device only" if kernels else "kernels=False"
        if kernels and self.platform == "cpu" and self.mesh is None and not is_spread:
            self.why_no_kernels = library.why_missing()
        self.forms = ({}, {}) if self.why_no_kernels else forms_of(package)

    def uses_kernels(self, *variants: Variant) -> bool:
        return not self.why_no_kernels and any(variant.kernel_share for variant in variants)

    def require_running(self, what: str = "run") -> None:
        if not self.can_run:
            raise SpecError(
                f"The model was loaded for {self.devices[0].device_kind!r}, a device that can only "
                f"be compiled for. It has warmup and memory_plan, but it cannot {what}.",
                Suggestion("load it for a device that is here."),
            )

    def as_default(self) -> contextlib.AbstractContextManager[object]:
        """Has JAX put there whatever names no device, whichever the caller has chosen since."""
        if self.mesh is not None or not self.can_run:
            return contextlib.nullcontext()
        return jax.default_device(self.devices[0])  # type: ignore[no-any-return]

    def warn_if_forked(self) -> None:
        """Warns once in each fork. It is no error, since a tiny program may need no thread."""
        if self._process != os.getpid():
            self._process = os.getpid()
            logger.warning(
                "This process was forked after the model was loaded. XLA's threads are gone, so "
                "calls may hang. Call ps.load in each worker, or start workers with 'spawn'."
            )

    def sharding(self, spec: Spec | None) -> Sharding:
        """None leaves the choice to JAX."""
        if self.mesh is None:
            only = self.devices[0]
            return jax.sharding.make_single_device_sharding(only) if self.explicit else None
        if spec is None:
            return None
        return jax.NamedSharding(self.mesh, jax.P(*(axes or None for axes in spec)))

    def weights(
        self, constants: Sequence[Array], params: Sequence[Array] = (), packs: bool = True
    ) -> Weights:
        """The arrays on the devices, out of reach of later changes to them, and packed."""
        traced = any(isinstance(x, jax.core.Tracer) for x in params)
        constant_forms, param_forms = ({}, {}) if traced or not packs else self.forms
        with backend.precision(self._x64), jax.ensure_compile_time_eval():
            if not self.can_run:
                return Weights([*map(on_device, constants)], [*map(on_device, params)])
            return Weights(
                [held(x, self.replicated, constant_forms.get(i)) for i, x in enumerate(constants)],
                [held(x, self.params[i], param_forms.get(i)) for i, x in enumerate(params)],
            )

    def place(self, arrays: Sequence[Array]) -> list[Array]:
        """Moves the arguments to where the executables take them."""
        if self.explicit:
            return [*map(moved, arrays, self.arguments)]
        return [moved(x, None) if isinstance(x, jax.Array) else x for x in arrays]

    def results(self, results: Sequence[Array], variant: Variant) -> list[Array]:
        """Results as the `jax.Array`s that an executable would have returned."""
        placed = [moved(x, self.replicated) for x in results]
        return [
            compat.to_device(np.asarray(x), True, x) if spec.weak_type and not x.weak_type else x
            for x, spec in zip(placed, variant.outputs, strict=True)
        ]

    def for_caller(self, results: list[Array], arrays: Sequence[Array]) -> list[Array]:
        """Results on the caller's mesh, if that is the model's own but for its explicit axes."""
        given = (getattr(getattr(x, "sharding", None), "mesh", None) for x in arrays)
        for mesh in filter(None, (compat.current_meshes()[1], *given)):
            if mesh.explicit_axes and jax.sharding.Mesh(mesh.devices, mesh.axis_names) == self.mesh:
                return [
                    moved(x, x.sharding.update(mesh=mesh)) if type(x) is compat.ArrayImpl else x
                    for x in results
                ]
        return results

    def types(
        self, variant: Variant, layout: Layout, capacities: Mapping[str, int]
    ) -> tuple[Structs, Structs]:
        """What an executable takes and returns."""
        split = [*self._partition.params, *self._partition.arguments] if self.mesh else []
        split += [()] * (len(layout.arguments) - len(self._partition.arguments) if split else 0)
        inputs = zip(layout.inputs, [()] * (len(layout.inputs) - len(split)) + split, strict=True)
        outputs = itertools.zip_longest(layout.outputs, variant.shardings)
        return (
            [self._struct(array, spec, capacities) for array, spec in inputs],
            [self._struct(array, spec, capacities) for array, spec in outputs],
        )

    def _struct(
        self, array: ArraySpec, spec: Spec | None, capacities: Mapping[str, int]
    ) -> jax.ShapeDtypeStruct:
        # JAX takes only even shards. What is added here is cut off again inside the executable.
        shape = list(array.at(capacities))
        for axis, count in enumerate(pieces(spec or (), self._partition.axes)):
            if shape[axis] % count and not names(*array.shape):
                spec = ()
            elif shape[axis] % count:
                shape[axis] += -shape[axis] % count
        return jax.ShapeDtypeStruct(
            shape, array.dtype, weak_type=array.weak_type, sharding=self.sharding(spec)
        )
