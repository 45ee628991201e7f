"""The parts that the manifest's records are made of: sizes, types, guards and pytrees."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias, TypeVar

from msgspec import UNSET, Struct, field

from polyshape.artifact.dtypes import read_dtype, write_dtype
from polyshape.inputs.digest import Digest
from polyshape.inputs.fingerprint import is_plain
from polyshape.inputs.metadata import Sized
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import UNKNOWN, Node, Saved
from polyshape.ir.sizes import Guard
from polyshape.lowering.dims import Size, parse, parse_condition

# Puts bytes of some kind into the file and returns its entry's name; and the reverse.
Put: TypeAlias = Callable[[str, Any], str]
Get: TypeAlias = Callable[[str], bytes]
SizeText: TypeAlias = int | str
Specs: TypeAlias = list[tuple[str, list[SizeText], bool]]
Guards: TypeAlias = list[tuple[str, str | None]]
_T = TypeVar("_T")


def converted(source: Any, cls: type[_T], /, **changed: Any) -> _T:
    """A `cls` with the `changed` fields, and with those of the others that `source` has."""
    kind: Any = cls
    names = getattr(cls, "__struct_fields__", None) or [f.name for f in dataclasses.fields(kind)]
    same = {name: getattr(source, name) for name in names if hasattr(source, name)}
    return cls(**same | changed)


def write_size(size: Size) -> SizeText:
    return size if isinstance(size, int) else str(size)


def read_size(text: SizeText) -> Size:
    return text if isinstance(text, int) else parse(text)


def write_specs(specs: Iterable[ArraySpec]) -> Specs:
    return [(write_dtype(s.dtype), [*map(write_size, s.shape)], s.weak_type) for s in specs]


def read_specs(specs: Specs) -> tuple[ArraySpec, ...]:
    return tuple(
        ArraySpec((*map(read_size, shape),), read_dtype(d), weak) for d, shape, weak in specs
    )


def write_guards(guards: Iterable[Guard]) -> Guards:
    return [(str(guard.condition), guard.location) for guard in guards]


def read_guards(guards: Guards) -> list[Guard]:
    return [Guard(parse_condition(text), location) for text, location in guards]


def tuples(value: Any) -> Any:
    return tuple(map(tuples, value)) if isinstance(value, list) else value


def _write_value(value: Any) -> Any:
    """Static data as JSON, in which a list is a tuple; or UNSET if it cannot be written."""
    if is_plain(value):
        return value
    if isinstance(value, Sized):
        return {"size": str(value.size)}
    if type(value) not in (tuple, list, dict, OrderedDict):
        return UNSET
    parts = [*map(_write_value, value.items() if isinstance(value, dict) else value)]
    if any(part is UNSET for part in parts):
        return UNSET
    return parts if type(value) is tuple else {type(value).__name__: parts}


def _read_value(value: Any) -> Any:
    match value:
        case list():
            return tuple(map(_read_value, value))
        case {"size": str(text)}:
            return Sized(parse(text))
        case {"list": list(parts)}:
            return [*map(_read_value, parts)]
        case {"dict": list(pairs)}:
            return dict(map(_read_value, pairs))
        case {"OrderedDict": list(pairs)}:
            return OrderedDict(map(_read_value, pairs))
        case dict():
            raise ValueError("a static value is of no known kind")
    return value


class Record(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class TreeRecord(Record):
    kind: Literal["array", "static", "none", "tuple", "list", "dict", "namedtuple", "object"]
    keys: list[Any] = []
    children: list[TreeRecord] = []
    name: str = field(default="", name="class")
    fingerprint: str | None = None
    value: Any = UNSET
    digest: Digest | None = None
    class_digest: Digest | None = None
    reads: dict[str, str] | None = None
    class_reads: dict[str, str] | None = None
    first_digest: Digest | None = None

    @staticmethod
    def of(node: Node) -> TreeRecord:
        saved = node.record()
        return converted(
            node,
            TreeRecord,
            keys=list(node.keys),
            children=[*map(TreeRecord.of, node.children)],
            value=_write_value(node.value),
            first_digest=None if node.first_digest == saved.digest else node.first_digest,
            **saved._asdict(),
        )

    def read(self) -> Node:
        return converted(
            self,
            Node,
            keys=tuples(self.keys),
            children=tuple(child.read() for child in self.children),
            value=UNKNOWN if self.value is UNSET else _read_value(self.value),
            saved=Saved(self.fingerprint, self.digest, self.class_digest),
        )
