"""Portable StableHLO, in the oldest version that can hold a module.

JAX writes the version of four weeks before its release, which an older JAX cannot read, though few
modules need anything that new.
"""

from __future__ import annotations

import re
from typing import TypeAlias

from jax.extend import mlir as jax_mlir
from jaxlib.mlir.dialects import stablehlo

from polyshape.lowering.lifted import read_module

Version: TypeAlias = tuple[int, ...]
# What the oldest supported JAX writes. An older version would gain no reader.
FLOOR = (1, 15, 0)


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def newest_readable() -> Version:
    return tuple(map(int, stablehlo.get_current_version().split(".")))


def version_of(serialized: bytes) -> Version:
    """The version that its header names, or `()` if it names none."""
    found = re.search(rb"StableHLO_v(\d+)\.(\d+)\.(\d+)\0", serialized[:64])
    return tuple(map(int, found.groups())) if found else ()


def oldest(serialized: bytes) -> bytes:
    """The same module, for as many readers as possible. Ops change only with the minor version."""
    written = version_of(serialized)
    minors = range(FLOOR[1], written[1]) if written[:1] == FLOOR[:1] else ()
    for minor in minors:
        module = read_module(serialized)  # An attempt that fails leaves it half converted.
        try:
            # The last argument keeps Shardy's ops, which are no part of StableHLO.
            return bytes(
                jax_mlir.serialize_portable_artifact(module, dotted((FLOOR[0], minor, 0)), True)
            )
        except (RuntimeError, ValueError):  # An op, a type or an attribute is newer.
            continue
    return serialized
