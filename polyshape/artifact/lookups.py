"""A template's fillings in a file. Constants that are corners of one array are stored once."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NewType

import numpy as np

from polyshape.artifact.dtypes import read_dtype, write_dtype
from polyshape.artifact.trees import StoredNode
from polyshape.inputs.trees import Tree
from polyshape.ir.corners import Corners, corner_of
from polyshape.ir.lookup import Filling, Lookup, Point
from polyshape.ir.sizes import Guard
from polyshape.lowering.types import Array

TableBytes = NewType("TableBytes", bytes)
# The position of an array in a table, and the shape of the corner of it that is meant.
Corner = tuple[int, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class StoredTable:
    """The arrays for one hole, one after another in an entry."""

    entry: TableBytes
    dtype: str
    shapes: Sequence[tuple[int, ...]]

    @staticmethod
    def of(arrays: Sequence[Array]) -> tuple[StoredTable, list[Corner]]:
        corners, holder = Corners(), None
        positions: dict[int, tuple[int, Array]] = {}
        places = {}
        for i in sorted(range(len(arrays)), key=lambda i: arrays[i].shape, reverse=True):
            holder = corners.holder(arrays[i], holder)
            places[i], _ = positions.setdefault(id(holder), (len(positions), holder))
        held = [x for _, x in positions.values()]
        data = TableBytes(b"".join(x.tobytes() for x in held))
        table = StoredTable(data, write_dtype(held[0].dtype), [x.shape for x in held])
        return table, [(places[i], x.shape) for i, x in enumerate(arrays)]

    def read(self) -> list[Array]:
        flat = np.frombuffer(self.entry, read_dtype(self.dtype))
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        return [*map(np.reshape, np.split(flat, ends[:-1]), self.shapes)]


@dataclasses.dataclass(frozen=True)
class StoredFilling:
    """It has a value for each of its lookup's `free` variables, and a corner of each table."""

    point: Point
    guards: Sequence[Guard]
    values: list[int]
    corners: list[Corner]
    result: int


@dataclasses.dataclass(frozen=True)
class StoredLookup:
    dims: tuple[str, ...]
    free: Sequence[str]
    tables: Sequence[StoredTable]
    results: Sequence[StoredNode]
    fillings: Sequence[StoredFilling]

    @staticmethod
    def of(lookup: Lookup) -> StoredLookup:
        listed = lookup.listed()
        columns = zip(*(filling.arrays for _, filling in listed), strict=True)
        tables = [*map(StoredTable.of, columns)]
        free, fillings = list(listed[0][1].values), []
        results: dict[str, tuple[int, StoredNode]] = {}
        for i, (point, filling) in enumerate(listed):
            tree = StoredNode.of(filling.result.root)
            result, _ = results.setdefault(repr(tree), (len(results), tree))
            values, corners = [filling.values[n] for n in free], [c[i] for _, c in tables]
            fillings.append(StoredFilling(point, filling.guards, values, corners, result))
        trees = [tree for _, tree in results.values()]
        return StoredLookup(lookup.dims, free, [table for table, _ in tables], trees, fillings)

    def read(self) -> Lookup:
        tables = [table.read() for table in self.tables]
        results = [Tree(result.read()) for result in self.results]
        fillings = collections.defaultdict(list)
        for f in self.fillings:
            arrays = [
                corner_of(table[i], shape)
                for table, (i, shape) in zip(tables, f.corners, strict=True)
            ]
            values = dict(zip(self.free, f.values, strict=True))
            fillings[f.point].append(Filling(f.guards, values, arrays, results[f.result]))
        return Lookup(self.dims, dict(fillings))
