"""Executables as bytes: which machine they suit, and a cache of them on disk."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

import jax

from polyshape.ir.variant import spec_of
from polyshape.lowering import compat, cpu_executable, cpu_features
from polyshape.lowering.types import Device
from polyshape.runtime.arrays.placement import Placement, Structs
from polyshape.version import VERSION


class Unusable(Exception):
    """A saved executable cannot be run here."""


def machine(devices: Sequence[Device], kernels: bool) -> dict[str, str]:
    """All that must be equal for an executable to run."""
    first = devices[0]
    return {
        "kernels": "on" if kernels else "off",
        "jaxlib": compat.JAXLIB_VERSION,
        "platform": f"{first.platform} ({first.client.platform_version})",
        "hardware": cpu_features.description() if first.platform == "cpu" else first.device_kind,
        "devices": str([device.id for device in devices]),
    }


def file_name(label: str, capacities: Sequence[tuple[str, int]], devices: Sequence[Device]) -> str:
    """An executable's name in the disk cache. Its `label` says whether it calls the kernels."""
    facts = (label, capacities, machine(devices, False), os.environ.get("XLA_FLAGS", ""), VERSION)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _types(arguments: Structs, results: Structs) -> list[str]:
    return [f"{s.dtype}{list(s.shape)}" for s in (*arguments, *results)]


def serialize(compiled: jax.stages.Compiled, arguments: Structs, results: Structs) -> bytes:
    """A line of JSON, with the types and the shardings that XLA chose, then the executable."""
    head = {
        "types": _types(arguments, results),
        "shardings": [*map(spec_of, compiled.output_shardings)],
    }
    executable: Any = compiled.runtime_executable()
    return f"{json.dumps(head)}\n".encode() + bytes(
        executable.client.serialize_executable(executable)
    )


def is_whole(data: bytes, placement: Placement) -> bool:
    return placement.platform != "cpu" or not cpu_executable.lacks_kernels(data.partition(b"\n")[2])


def deserialize(
    data: bytes, placement: Placement, arguments: Structs, results: Structs
) -> jax.stages.Compiled:
    line, _, executable = data.partition(b"\n")
    default = jax.sharding.make_single_device_sharding(placement.devices[0])
    try:
        head = json.loads(line)
        if head["types"] != _types(arguments, results):
            raise Unusable("it takes or returns other types than the model does")
        results = [
            result.update(sharding=placement.sharding(tuple(map(tuple, spec))) or default)
            for result, spec in zip(results, head["shardings"], strict=True)
        ]
        arguments = [a if a.sharding else a.update(sharding=default) for a in arguments]
        return compat.load_executable(
            executable, placement.devices, arguments, results, placement.explicit
        )
    except (jax.errors.JaxRuntimeError, ValueError, compat.MissingName) as error:
        raise Unusable(str(error)) from error
