"""A template's fillings in a file. Constants that are corners of one array are stored once."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from polyshape.artifact.dtypes import read_dtype, write_dtype
from polyshape.artifact.records import (
    Get,
    Guards,
    Put,
    Record,
    TreeRecord,
    read_guards,
    write_guards,
)
from polyshape.inputs.trees import Tree
from polyshape.ir.corners import Corners, corner_of
from polyshape.ir.lookup import Filling, Lookup, Point

# The position of an array in a table, and the shape of the corner of it that is meant.
Corner = tuple[int, tuple[int, ...]]


class TableRecord(Record):
    """The arrays for one hole, one after another in an entry."""

    entry: str
    dtype: str
    shapes: list[tuple[int, ...]]

    @staticmethod
    def of(arrays: Sequence[Any], put: Put) -> tuple[TableRecord, list[Corner]]:
        corners, holder = Corners(), None
        positions: dict[int, tuple[int, Any]] = {}
        places = {}
        for i in sorted(range(len(arrays)), key=lambda i: arrays[i].shape, reverse=True):
            holder = corners.holder(arrays[i], holder)
            places[i] = (
                positions.setdefault(id(holder), (len(positions), holder))[0],
                arrays[i].shape,
            )
        held = [x for _, x in positions.values()]
        data = np.concatenate([x.reshape(-1).view(np.uint8) for x in held])
        record = TableRecord(
            put("tables", data), write_dtype(held[0].dtype), [x.shape for x in held]
        )
        return record, [places[i] for i in range(len(arrays))]

    def read(self, get: Get) -> list[Any]:
        flat = np.frombuffer(get(self.entry), read_dtype(self.dtype))
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        return [*map(np.reshape, np.split(flat, ends[:-1]), self.shapes)]


class FillingRecord(Record, array_like=True):
    point: Point
    guards: Guards
    values: list[int]
    corners: list[Corner]
    result: int


class LookupRecord(Record):
    dims: tuple[str, ...]
    free: list[str]
    tables: list[TableRecord]
    results: list[TreeRecord]
    fillings: list[FillingRecord]

    @staticmethod
    def of(lookup: Lookup, put: Put) -> LookupRecord:
        listed = [(point, f) for point, fillings in lookup.fillings.items() for f in fillings]
        columns = zip(*(filling.arrays for _, filling in listed), strict=True)
        tables = [TableRecord.of(column, put) for column in columns]
        free, records = list(listed[0][1].values), []
        results: dict[str, tuple[int, TreeRecord]] = {}
        for i, (point, filling) in enumerate(listed):
            tree = TreeRecord.of(filling.result.root)
            result, _ = results.setdefault(repr(msgspec.to_builtins(tree)), (len(results), tree))
            values, corners = [filling.values[n] for n in free], [c[i] for _, c in tables]
            records.append(
                FillingRecord(point, write_guards(filling.guards), values, corners, result)
            )
        trees = [tree for _, tree in results.values()]
        return LookupRecord(lookup.dims, free, [table for table, _ in tables], trees, records)

    def read(self, get: Get) -> Lookup:
        tables = [table.read(get) for table in self.tables]
        results = [Tree(result.read()) for result in self.results]
        fillings = collections.defaultdict(list)
        for f in self.fillings:
            arrays = [
                corner_of(table[i], shape)
                for table, (i, shape) in zip(tables, f.corners, strict=True)
            ]
            values = dict(zip(self.free, f.values, strict=True))
            fillings[f.point].append(
                Filling(read_guards(f.guards), values, arrays, results[f.result])
            )
        return Lookup(self.dims, dict(fillings))
