"""The manifest: each method's `Package`, and the entries that hold its arrays and executables."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec

from polyshape.ir.package import Package
from polyshape.runtime.transformed.backward import Part


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """For PRNG keys, `shape` is that of their words."""

    entry: str
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]


@dataclasses.dataclass(frozen=True)
class StoredBackward:
    part: Part
    model: Package
    constants: Sequence[StoredArray]


@dataclasses.dataclass(frozen=True)
class StoredExecutable:
    """`program` is its `label`."""

    program: str
    capacities: Mapping[str, Annotated[int, msgspec.Meta(gt=0)]]
    entry: str


@dataclasses.dataclass(frozen=True)
class Precompiled:
    machine: Mapping[str, str]
    listed: Sequence[StoredExecutable]


@dataclasses.dataclass(frozen=True)
class StoredMethod:
    model: Package
    constants: Sequence[StoredArray]
    params: Sequence[StoredArray]
    backward: Sequence[StoredBackward]
    executables: Sequence[Precompiled]


@dataclasses.dataclass(frozen=True)
class Manifest:
    producer: Mapping[str, str]
    methods: Mapping[str, StoredMethod]
    checksums: Mapping[str, str]
