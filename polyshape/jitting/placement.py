"""Where the arrays of a `ps.jit` call are, and `jax.jit`'s options for the padded function."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from polyshape.frontend.meshes import is_explicit
from polyshape.inputs import shardings
from polyshape.inputs.signature import Signature
from polyshape.inputs.trees import Path
from polyshape.ir import package
from polyshape.ir.variant import Variant, spec_of
from polyshape.lowering import compat
from polyshape.lowering.types import Array, Aval, Mesh, Sharding
from polyshape.runtime.arrays import padded
from polyshape.runtime.arrays.padded import Padded

PASSED_ON = ("keep_unused", "device", "backend", "inline", "compiler_options")
SHARDINGS = ("in_shardings", "out_shardings")


def data_of(x: Array) -> Array:
    """The array behind a `Padded` or a `jax.Ref`."""
    if isinstance(x, Padded):
        return x.data
    is_ref = isinstance(x, jax.Ref) and not isinstance(x, jax.core.Tracer)
    return compat.ref_buffer(x) if is_ref else x


def aval_of(x: Array, path: Path) -> Aval:
    """The type of an argument's value, at its true shape."""
    return padded.aval_of(x if isinstance(x, Padded) else data_of(x), path)


def is_on_host(x: Array) -> bool:
    """Whether it is a JAX array with a memory kind such as `pinned_host`."""
    return isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host


def _pieces(x: Array) -> tuple[int, ...]:
    if not isinstance(x, jax.Array) or x.sharding.num_devices == 1:
        return ()
    pairs = zip(x.shape, x.sharding.shard_shape(x.shape), strict=True)
    return tuple(size // shard if shard else 1 for size, shard in pairs)


@dataclasses.dataclass(frozen=True)
class Where:
    """How the arrays of a call are spread over devices.

    Attributes:
        mesh: The abstract mesh, if it has explicit axes.
        typed: Then the sharding in each array's type.
        pieces: Into how many shards each axis of each array is split. Empty on one device.
    """

    mesh: Mesh
    typed: tuple[Sharding, ...]
    pieces: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(arrays: Sequence[Array]) -> Where:
        data = [*map(data_of, arrays)]
        typed = tuple(jax.typeof(x).sharding for x in data)
        meshes = (jax.sharding.get_abstract_mesh(), *(sharding.mesh for sharding in typed))
        mesh = next(filter(is_explicit, meshes), None)
        return Where(mesh, () if mesh is None else typed, tuple(map(_pieces, data)))

    @property
    def is_sharded(self) -> bool:
        return self.mesh is not None or any(self.pieces)


@dataclasses.dataclass(frozen=True)
class JitOptions:
    """`jax.jit`'s options, for a function of flat arrays.

    Attributes:
        passed_on: Those that do not depend on the arguments.
        donated: Positions among the arrays.
        inputs: A sharding for each array, if they were given.
        outputs: `out_shardings`, a prefix of the result.
    """

    passed_on: Mapping[str, Any]
    donated: Sequence[int] = ()
    inputs: Sequence[Sharding] | None = None
    outputs: Any = None

    def for_program(self, variant: Variant) -> dict[str, Any]:
        layout = variant.main.layout
        leading = layout.position(0)
        inner = {**self.passed_on, "donate_argnums": tuple(leading + i for i in self.donated)}
        if self.inputs is not None:
            rest = (None for _ in layout.arguments[len(self.inputs) :])
            inner["in_shardings"] = (*[None] * leading, *self.inputs, *rest)
        if self.outputs is not None:
            count = len(variant.outputs)
            given = shardings.of_tree("out_shardings", self.outputs, variant.result, count)
            inner["out_shardings"] = [*given, *[None] * (len(layout.outputs) - count)]
        return inner

    def shard_counts(self, signature: Signature, where: Where) -> dict[str, int]:
        """For each dimension that is split, a number that must divide its buckets."""
        counts = package.shard_counts(signature, where.pieces)
        if self.inputs is not None:
            asked = package.shard_counts(signature, map(_pieces_asked, self.inputs))
            counts = {name: math.lcm(count, asked[name]) for name, count in counts.items()}
        return {name: count for name, count in counts.items() if count > 1}


def _pieces_asked(sharding: Sharding) -> list[int]:
    mesh = getattr(sharding, "mesh", None) or jax.sharding.get_abstract_mesh()
    if isinstance(sharding, jax.P):
        sharding = jax.NamedSharding(mesh, sharding)
    return package.pieces(spec_of(sharding), mesh.shape)
