"""Between the IR and JSON. A dataclass is stored as its fields, so its annotations are the format.

msgspec checks a file against a type that `declared` derives from them. Its own hooks cannot do
this, as they reach neither a dataclass nor a member of a union, such as `Size`.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from polyshape.artifact import lookups
from polyshape.artifact.dtypes import read_dtype, write_dtype
from polyshape.artifact.schema import Manifest
from polyshape.artifact.trees import StoredNode, tuples
from polyshape.bucketing import policies
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import Node, Path, Tree
from polyshape.ir.lookup import Lookup
from polyshape.ir.module import Module
from polyshape.ir.program import Program
from polyshape.ir.sizes import Guard, Variable
from polyshape.ir.variant import Refusal
from polyshape.kernels.grouping.work import Tally
from polyshape.kernels.packing import Form
from polyshape.lowering.dims import Condition, Expr, Shape, Size, parse, parse_condition


class StoredAs(NamedTuple):
    """Another type that stands for one in a file, and the way there and back."""

    hint: Any
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


_items = operator.methodcaller("items")
_STORED_AS: dict[Any, StoredAs] = {
    Expr: StoredAs(str, str, parse),
    Condition: StoredAs(str, str, parse_condition),
    Path: StoredAs(list[Any], list, tuples),
    Node: StoredAs(StoredNode, StoredNode.of, StoredNode.read),
    Tree: StoredAs(Node, lambda tree: tree.root, Tree),
    Lookup: StoredAs(lookups.StoredLookup, lookups.StoredLookup.of, lookups.StoredLookup.read),
    ArraySpec: StoredAs(
        tuple[str, Shape, bool],
        lambda spec: (write_dtype(spec.dtype), spec.shape, spec.weak_type),
        lambda parts: ArraySpec(parts[1], read_dtype(parts[0]), parts[2]),
    ),
    policies.Policy: StoredAs(
        tuple[str, list[int], str | None],
        dataclasses.astuple,
        lambda parts: policies.restore(*parts),
    ),
    Program: StoredAs(
        tuple[Module, Mapping[str, Size]],
        lambda program: (program.module, program.grown),
        lambda parts: Program(parts[0], parts[0].layout, parts[0].baked, parts[1]),
    ),
    # JSON has no sets, and its keys are strings.
    frozenset[str]: StoredAs(Sequence[str], sorted, frozenset),
    frozenset[Path]: StoredAs(Sequence[Path], functools.partial(sorted, key=repr), frozenset),
    Mapping[Path, ArraySpec]: StoredAs(Sequence[tuple[Path, ArraySpec]], _items, dict),
    Mapping[int, Form]: StoredAs(Sequence[tuple[int, Form]], _items, dict),
    Tally: StoredAs(Sequence[tuple[tuple[Shape, Shape], int]], _items, lambda x: Tally(dict(x))),
}
# These go into an entry of that kind, and the manifest has the entry's name.
_ENTRIES = {bytes: "modules", lookups.TableBytes: "tables"}
# These are small and many, so they are stored as lists, without their fields' names.
_AS_LISTS = (Guard, Variable, Refusal, lookups.StoredFilling)
_UNIONS = (types.UnionType, typing.Union)


@functools.cache
def _fields(cls: Any) -> dict[str, Any] | None:
    """For a dataclass, the type of each field that is stored: all but the private ones."""
    if not dataclasses.is_dataclass(cls):
        return None
    hints = typing.get_type_hints(cls, include_extras=True)
    return {f.name: hints[f.name] for f in dataclasses.fields(cls) if not f.name.startswith("_")}


@functools.cache
def declared(hint: Any) -> Any:
    """The type that a file has for one of the IR. No field may be missing, and none unknown."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint in _STORED_AS:
        return declared(_STORED_AS[hint].hint)
    if hint in _ENTRIES:
        return str
    if fields := _fields(hint):
        return msgspec.defstruct(
            hint.__name__,
            [(name, declared(field)) for name, field in fields.items()],
            array_like=hint in _AS_LISTS,
            forbid_unknown_fields=True,
        )
    if origin in _UNIONS:
        return functools.reduce(operator.or_, map(declared, args))
    if origin in (Mapping, Sequence, tuple):
        return origin[tuple(map(declared, args))]
    return hint


def _converted(hint: Any, value: Any, convert: Callable[[Any, Any], Any], cls: Any) -> Any:
    """`value`, with `convert` applied to each of its parts. A dataclass's go into a `cls`."""
    if value is None or isinstance(value, int | float):
        return value
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if fields := _fields(hint):
        return cls(**{name: convert(t, getattr(value, name)) for name, t in fields.items()})
    if origin is Mapping:
        return {key: convert(args[1], item) for key, item in value.items()}
    if origin is Sequence or (origin is tuple and args[-1] is ...):
        return tuple(convert(args[0], item) for item in value)
    if origin is tuple:
        return tuple(map(convert, args, value))
    if origin in _UNIONS:  # Besides numbers and None, a union has one member.
        return convert(next(member for member in args if member is not int), value)
    return value


def write(manifest: Manifest, put: Callable[[str, Any], str]) -> Any:
    """JSON's values. `put` stores bytes of a kind, and returns the entry's name."""

    def convert(hint: Any, value: Any) -> Any:
        if other := _STORED_AS.get(hint):
            return convert(other.hint, other.write(value))
        if hint in _ENTRIES:
            return put(_ENTRIES[hint], value)
        return _converted(hint, value, convert, declared(hint))

    return msgspec.to_builtins(convert(Manifest, manifest))


def read(contents: object, get: Callable[[str], bytes]) -> Manifest:
    """The reverse of `write`. It raises `msgspec.ValidationError` if a type is wrong."""

    def convert(hint: Any, value: Any) -> Any:
        if other := _STORED_AS.get(hint):
            return other.read(convert(other.hint, value))
        return get(value) if hint in _ENTRIES else _converted(hint, value, convert, hint)

    return typing.cast(Manifest, convert(Manifest, msgspec.convert(contents, declared(Manifest))))
