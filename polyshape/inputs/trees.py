"""Pytree structures in a form that can be saved, matched by key path, and rebuilt."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from polyshape.inputs import reads
from polyshape.inputs.digest import Digest, digest, find_loaded, members
from polyshape.inputs.fingerprint import fingerprint, is_plain
from polyshape.inputs.metadata import Sized, reachable, replaced
from polyshape.inputs.state import State, is_fixed, state_of
from polyshape.inputs.statics import is_open_object, static_key
from polyshape.inputs.watch import Watch
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, TreeDef

Path: TypeAlias = tuple[Any, ...]
ARRAYS = (np.ndarray, jax.Array, np.generic, jax.ShapeDtypeStruct)
SCALARS = (bool, int, float, complex)
UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda _: "UNKNOWN"})()
CLASSES = ("namedtuple", "object")
BUILTIN = {tuple: "tuple", list: "list", dict: "dict", type(None): "none"}


@dataclasses.dataclass(frozen=True)
class Static:
    """Wraps a static argument, to make it one leaf."""

    value: Any


def unwrapped(leaf: Any) -> Any:
    return leaf.value if type(leaf) is Static else leaf


class Saved(NamedTuple):
    """What a file records of a node's value and class. Format 1 has no digests."""

    fingerprint: str | None
    digest: Digest | None
    class_digest: Digest | None


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One node of a pytree.

    Attributes:
        kind: "array", "static" (any other leaf), "none", "tuple", "list", "dict", "namedtuple"
            or "object" (a registered class).
        keys: The name or index of each child.
        name: The class, as `module:qualname`.
        value: A static leaf, or an object's auxiliary data. UNKNOWN if it could not be saved.
        cls: The class, if this process made the node.
        snapshot: The `static_key` that the value had then.
        state: What the value could read then, if it is an argument that is not declared static.
        is_setting: Whether this array is a Python scalar of a module.
        recorded: What to save, if the value could change without its `snapshot` showing that.
        saved: Set instead if the node comes from a file.
        reads: For an exported argument, hashes of what its value's code read then.
        class_reads: The same for its class.
        first_digest: That of a value with code, before the export ran it.
    """

    kind: str
    keys: tuple[Any, ...] = ()
    children: tuple[Node, ...] = ()
    name: str = ""
    value: Any = UNKNOWN
    cls: Any = None
    snapshot: Hashable = None
    state: State | None = None
    is_setting: bool = False
    recorded: Saved | None = None
    saved: Saved | None = None
    reads: Mapping[str, str] | None = None
    class_reads: Mapping[str, str] | None = None
    first_digest: Digest | None = None

    @property
    def is_leaf(self) -> bool:
        return self.kind in ("array", "static")

    @property
    def class_name(self) -> str:
        return self.name.rpartition(":")[2].rpartition(".")[2]

    @functools.cached_property
    def fingerprint(self) -> str:
        return (self.saved and self.saved.fingerprint) or fingerprint(self.value)

    @property
    def identity(self) -> Hashable:
        """Equal for the nodes of a file that had the same class and value."""
        return self.name, self.keys, self.saved

    def record(self) -> Saved:
        """What to save."""
        if known := self.saved or self.recorded:
            return known
        of_class = digest(self.cls) if self.kind in CLASSES else None
        if self.kind not in ("static", "object"):
            return Saved(None, None, of_class)
        if not self.holds(self.value):
            raise ExportError(
                f"A static value has changed since the export, to {fingerprint(self.value)}.",
                Suggestion("export again, or use a value that cannot change, such as a tuple."),
            )
        return Saved(self.fingerprint, digest(self.value), of_class)

    def as_it_is_now(self) -> Node:
        """The node with a new snapshot of each value."""
        children = tuple(child.as_it_is_now() for child in self.children)
        if self.value is UNKNOWN:
            return dataclasses.replace(self, children=children)
        snapshot, state = static_key(self.value), self.state and state_of(self.value)
        made = dataclasses.replace(self, children=children, snapshot=snapshot, state=state)
        if is_open_object(self.value):
            return dataclasses.replace(made, recorded=made.record())
        return made

    def with_reads(self, classes: bool = True) -> Node:
        """The node, with what the code of each value and class reads now added to its record.

        Without `classes`, only of the leaves that are not a library's own.
        """
        watch = Watch()
        of_class = functools.cache(lambda cls: reads.of_class(cls, watch).own)

        def noted(node: Node) -> Node:
            is_read = classes or (node.is_leaf and not is_fixed(node.value))
            is_read = is_read and node.value is not UNKNOWN
            found = reads.of_value(node.value, watch).own if is_read else {}
            methods = of_class(node.cls) if classes and node.cls else {}
            return dataclasses.replace(
                node,
                children=tuple(map(noted, node.children)),
                reads=reads.either(node.reads, found),
                class_reads=reads.either(node.class_reads, methods),
                first_digest=node.first_digest or (digest(node.value) if found else None),
            )

        return noted(self)

    def map_metadata(self, change: Callable[[Any], Any]) -> Node:
        children = tuple(child.map_metadata(change) for child in self.children)
        value = replaced(self.value, change)
        snapshot = self.snapshot if value is self.value else static_key(value)
        return dataclasses.replace(self, children=children, value=value, snapshot=snapshot)

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, Node]]:
        yield path, self
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.walk((*path, key))

    def leaves(self) -> list[tuple[Path, Node]]:
        return [(path, node) for path, node in self.walk() if node.is_leaf]

    def array_paths(self) -> list[Path]:
        return [path for path, node in self.walk() if node.kind == "array"]

    def holds(self, value: Any) -> bool:
        """Whether `value` is this node's static value or auxiliary data."""
        if self.saved is None:
            is_unchanged = self.state is None or state_of(value) == self.state
            return is_unchanged and static_key(value) == self.snapshot
        if self.saved.digest is None:
            return fingerprint(value) == self.saved.fingerprint
        now = digest(value)
        return any(x.matches(now) for x in (self.saved.digest, self.first_digest) if x)

    def is_of(self, cls: type) -> bool:
        """Whether `cls` is this node's class, or one of that name with no code of its own."""
        if cls is self.cls:
            return True
        if cls.__qualname__.rpartition(".")[2] != self.class_name:
            return False
        known = digest(self.cls) if self.saved is None else self.saved.class_digest
        bases = (base for base in cls.__mro__ if base not in (tuple, object))
        return known is None or not any(map(members, bases)) or known.matches(digest(cls))

    def build(self, arrays: Iterator[Array], originals: Mapping[Any, Node]) -> Any:
        """The tree, with these arrays. `originals` has what could not be read from a file."""
        if self.kind == "array":
            return next(arrays)
        if self.kind == "none":
            return None
        if self.kind == "static":
            value = originals.get(self.identity, self).value
            return None if value is UNKNOWN else value
        children = [child.build(arrays, originals) for child in self.children]
        if self.kind in ("tuple", "list"):
            return tuple(children) if self.kind == "tuple" else children
        if self.kind in CLASSES:
            made = originals.get(self.identity, self).instantiate(children)
            if made is not None:
                return made
        if self.kind == "namedtuple":
            return _stand_in(self.class_name, self.keys)(*children)
        if self.kind == "object" and self.keys and self.keys == tuple(range(len(children))):
            return tuple(children)
        return dict(zip(self.keys, children, strict=True))

    def instantiate(self, children: list[Any]) -> Any:
        """An instance of the node's class, or None if this process does not have that."""
        module, _, qualname = self.name.partition(":")
        cls = self.cls or find_loaded(module, qualname)
        if not isinstance(cls, type):
            return None
        if self.kind == "namedtuple":
            return cls(*children) if getattr(cls, "_fields", None) == self.keys else None
        if self.value is UNKNOWN:
            return None
        if cls is compat.CheckifyError:
            return compat.error_of(self.value, children)
        treedef = compat.registered_node(cls, self.value, len(children))
        if treedef is None:
            return None
        if self.cls is not None:
            return treedef.unflatten(children)
        try:
            made = treedef.unflatten(children)
            return made if _one_level(made)[0] == self.keys else None
        except (TypeError, ValueError, LookupError, AttributeError):
            return None  # A class of that name, but with other fields.


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Tuple", fields, rename=True)


def inherits(value: Any, package: str, *names: str) -> bool:
    """`isinstance`, for a class of a library that polyshape does not import."""
    return any(
        base.__name__ in names and base.__module__.startswith(package)
        for base in type(value).__mro__
    )


def is_module_class(cls: type) -> bool:
    return any(b.__name__ == "Module" and b.__module__.startswith("equinox") for b in cls.__mro__)


def _one_level(tree: Any) -> tuple[tuple[Any, ...], list[Any], Any]:
    treedef: TreeDef
    pairs, treedef = jax.tree_util.tree_flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    keys = []
    for (entry,), _ in pairs:
        key = next((getattr(entry, a) for a in ("key", "name", "idx") if hasattr(entry, a)), entry)
        key = compat.plain_effect(key)
        keys.append(key if is_plain(key) else fingerprint(key))
    unique = len(set(keys)) == len(keys)
    return tuple(keys if unique else range(len(keys))), [x for _, x in pairs], treedef


def describe(tree: Any, is_argument: bool = False, in_module: bool = False) -> Node:
    """The structure of a pytree. Its leaves come in the order of `jax.tree.leaves`.

    The Python scalars of an Equinox module are static here. `leaves.py` picks those to trace.
    """
    if jax.tree_util.all_leaves([tree]):
        if isinstance(tree, (*ARRAYS, jax.Ref, compat.DimExpr)) or (
            isinstance(tree, SCALARS) and not in_module
        ):
            return Node("array")
        if hasattr(tree, "dtype") and hasattr(tree, "shape") and not isinstance(tree, type):
            return Node("array")
        value, is_watched = unwrapped(tree), is_argument and type(tree) is not Static
        state = state_of(value) if is_watched else None
        return Node("static", value=value, snapshot=static_key(value), state=state)
    keys, children, treedef = _one_level(tree)
    cls, aux = treedef.node_data()
    in_module = in_module or is_module_class(type(tree))
    nodes = tuple(describe(child, is_argument, in_module) for child in children)
    if cls in BUILTIN:
        return Node(BUILTIN[cls], keys, nodes)
    kind = "namedtuple" if compat.is_named_tuple(treedef) else "object"
    return Node(
        kind, keys, nodes, f"{cls.__module__}:{cls.__qualname__}", aux, cls, static_key(aux)
    )


def label(path: Path) -> str:
    """A leaf's name in messages and in `dynamic_axes`: `cache.layers.0.keys`."""
    return ".".join(map(str, path))


class Tree:
    """A structure that puts arrays back together, by JAX's fast path if the original is known."""

    def __init__(self, root: Node, original: Any = UNKNOWN) -> None:
        self.root = root
        self.is_array = root.kind == "array"
        self._treedef = None if original is UNKNOWN else jax.tree.structure(original)
        leaves = enumerate(root.leaves())
        self._statics = [(i, node.value) for i, (_, node) in leaves if node.kind == "static"]

    def as_it_is_now(self) -> Tree:
        made = copy.copy(self)
        made.root = self.root.as_it_is_now().with_reads(classes=False)
        return made

    @functools.cached_property
    def is_sized(self) -> bool:
        """Whether its static data holds a size that each call has to fill in."""
        parts = (part for _, node in self.root.walk() for part in reachable(node.value))
        return any(isinstance(part, Sized) for part in parts)

    def map_metadata(self, change: Callable[[Any], Any]) -> Tree:
        """The structure, with `change` applied to each part of its static data."""
        made = Tree(self.root.map_metadata(change))
        if self._treedef is not None:
            made._treedef = compat.map_node_data(self._treedef, lambda x: replaced(x, change))
        return made

    def unflatten(
        self, arrays: Sequence[Array], originals: Mapping[Any, Node] | None = None
    ) -> Any:
        if self.is_array:
            return arrays[0]
        if self._treedef is None:
            return self.root.build(iter(arrays), originals or {})
        if not self._statics:
            return self._treedef.unflatten(arrays)
        leaves = list(arrays)
        for i, value in self._statics:
            leaves.insert(i, value)
        return self._treedef.unflatten(leaves)


def split(tree: Any, root: Node | None = None) -> tuple[Tree, list[Array]]:
    """A pytree's structure, which the caller may have described, and its arrays."""
    root = root or describe(tree)
    pairs = zip(root.leaves(), jax.tree.leaves(tree), strict=True)
    return Tree(root, tree), [leaf for (_, node), leaf in pairs if node.kind == "array"]
