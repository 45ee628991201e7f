"""A pytree's structure in a file. It holds the names of classes, and no code."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Literal

import jax
from msgspec import UNSET, Struct, field

from polyshape.inputs.digest import Digest
from polyshape.inputs.fingerprint import is_plain
from polyshape.inputs.metadata import Sized
from polyshape.inputs.trees import UNKNOWN, Node, Saved
from polyshape.lowering import compat
from polyshape.lowering.dims import parse


def tuples(value: Any) -> Any:
    return tuple(map(tuples, value)) if isinstance(value, list) else value


def _write_value(value: Any) -> Any:
    """Static data as JSON, in which a list is a tuple; or UNSET if it cannot be written."""
    if is_plain(value):
        return value
    if isinstance(value, Sized):
        return {"size": str(value.size)}
    if isinstance(value, jax.tree_util.PyTreeDef) and (plain := compat.plain_exception(value)):
        return UNSET if (written := _write_value(plain)) is UNSET else {"checkify": written}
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
        case {"checkify": list(parts)}:
            return compat.exception_structure(*_read_value(parts))
        case {"list": list(parts)}:
            return [*map(_read_value, parts)]
        case {"dict": list(pairs)}:
            return dict(map(_read_value, pairs))
        case {"OrderedDict": list(pairs)}:
            return OrderedDict(map(_read_value, pairs))
        case dict():
            raise ValueError("a static value is of no known kind")
    return value


class StoredNode(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """What a file can hold of a `Node`. Most nodes need few of the fields."""

    kind: Literal["array", "static", "none", "tuple", "list", "dict", "namedtuple", "object"]
    keys: list[Any] = []
    children: list[StoredNode] = []
    name: str = field(default="", name="class")
    fingerprint: str | None = None
    value: Any = UNSET
    digest: Digest | None = None
    class_digest: Digest | None = None
    reads: Mapping[str, str] | None = None
    class_reads: Mapping[str, str] | None = None
    first_digest: Digest | None = None

    @staticmethod
    def of(node: Node) -> StoredNode:
        saved = node.record()
        return StoredNode(
            kind=node.kind,  # type: ignore[arg-type]
            keys=list(node.keys),
            children=[*map(StoredNode.of, node.children)],
            name=node.name,
            value=_write_value(node.value),
            reads=node.reads,
            class_reads=node.class_reads,
            first_digest=None if node.first_digest == saved.digest else node.first_digest,
            **saved._asdict(),
        )

    def read(self) -> Node:
        return Node(
            kind=self.kind,
            keys=tuples(self.keys),
            children=tuple(child.read() for child in self.children),
            name=self.name,
            value=UNKNOWN if self.value is UNSET else _read_value(self.value),
            saved=Saved(self.fingerprint, self.digest, self.class_digest),
            reads=self.reads,
            class_reads=self.class_reads,
            first_digest=self.first_digest,
        )
