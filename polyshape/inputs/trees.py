"""Pytree structures in a form that can be saved, matched by key path, and rebuilt."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from polyshape.inputs.fingerprint import fingerprint, is_plain
from polyshape.lowering import compat

Path: TypeAlias = tuple[Any, ...]
ARRAYS = (np.ndarray, jax.Array, np.generic, jax.ShapeDtypeStruct)
SCALARS = (bool, int, float, complex)
UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda _: "UNKNOWN"})()
_BUILTIN = {tuple: "tuple", list: "list", dict: "dict", type(None): "none"}


@dataclasses.dataclass(frozen=True)
class Static:
    """Wraps a static argument, to make it one leaf."""

    value: Any


@dataclasses.dataclass(eq=False)
class Node:
    """One node of a pytree.

    Attributes:
        kind: "array", "static" (any other leaf), "none", "tuple", "list", "dict", "namedtuple"
            or "object" (a registered class).
        keys: The name or index of each child.
        name: The class, as `module:qualname`.
        value: A static leaf, or an object's auxiliary data. UNKNOWN if it could not be saved.
        cls: The class, if this process made the node.
    """

    kind: str
    keys: tuple[Any, ...] = ()
    children: tuple[Node, ...] = ()
    name: str = ""
    value: Any = UNKNOWN
    cls: type | None = None
    saved_fingerprint: str | None = None

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.saved_fingerprint or fingerprint(self.value)

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.name.partition(":")[2], self.keys, self.fingerprint

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, Node]]:
        yield path, self
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.walk((*path, key))

    def leaves(self) -> list[tuple[Path, Node]]:
        return [(path, n) for path, n in self.walk() if n.kind in ("array", "static")]

    def holds(self, value: Any) -> bool:
        """Whether `value` equals this node's static value or auxiliary data."""
        if self.saved_fingerprint is not None:
            return fingerprint(value) == self.saved_fingerprint
        try:
            return value is self.value or bool(
                type(value) is type(self.value) and value == self.value
            )
        except (TypeError, ValueError):
            return False

    def build(self, arrays: Iterator[Any], donors: Mapping[Any, Node] | None = None) -> Any:
        """The tree, with these arrays. `donors` lends what this process could not read back."""
        if self.kind == "array":
            return next(arrays)
        source = donors.get(self.identity, self) if donors and self.saved_fingerprint else self
        if self.kind == "static":
            return None if source.value is UNKNOWN else source.value
        children = [child.build(arrays, donors) for child in self.children]
        if self.kind in ("none", "tuple", "list"):
            return {"none": None, "tuple": tuple(children), "list": children}[self.kind]
        if self.kind != "dict" and (made := source._instantiate(children)) is not None:
            return made
        if self.kind == "namedtuple":
            return _stand_in(self.name.split(":")[-1].split(".")[-1], self.keys)(*children)
        if self.kind == "object" and self.keys and self.keys == tuple(range(len(children))):
            return tuple(children)
        return dict(zip(self.keys, children, strict=True))

    def _instantiate(self, children: list[Any]) -> Any:
        cls: Any = self.cls or _find_class(self.name)
        if cls is None:
            return None
        if self.kind == "namedtuple":
            return cls(*children) if getattr(cls, "_fields", None) == self.keys else None
        if self.value is UNKNOWN:
            return None
        try:
            leaves = [jax.tree.structure(0)] * len(children)
            made = jax.tree_util.PyTreeDef.from_node_data_and_children(
                jax.tree_util.default_registry, (cls, self.value), leaves
            ).unflatten(children)
            return made if self.cls or _one_level(made)[0] == self.keys else None
        except Exception:
            if self.cls:
                raise
            return None  # A class of that name, but not the same one.


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Tuple", fields, rename=True)


def _find_class(name: str) -> type | None:
    """A class that this process has already loaded. A name from a file is never imported."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def inherits(value: Any, package: str, *names: str) -> bool:
    """`isinstance`, for a class of a library that polyshape does not import."""
    return any(
        base.__name__ in names and base.__module__.startswith(package)
        for base in type(value).__mro__
    )


def _one_level(tree: Any) -> tuple[tuple[Any, ...], list[Any], Any]:
    treedef: Any
    pairs, treedef = jax.tree_util.tree_flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    keys = []
    for (entry,), _ in pairs:
        key = next((getattr(entry, a) for a in ("key", "name", "idx") if hasattr(entry, a)), entry)
        keys.append(key if is_plain(key) else fingerprint(key))
    unique = len(set(keys)) == len(keys)
    return tuple(keys if unique else range(len(keys))), [x for _, x in pairs], treedef.node_data()


def describe(tree: Any, scalars_are_static: bool = False) -> Node:
    """The structure of a pytree. Its leaves come in the order of `jax.tree.leaves`."""
    if jax.tree_util.all_leaves([tree]):
        if isinstance(tree, (*ARRAYS, jax.Ref, compat.DimExpr)) or (
            isinstance(tree, SCALARS) and not scalars_are_static
        ):
            return Node("array")
        if hasattr(tree, "dtype") and hasattr(tree, "shape") and not isinstance(tree, type):
            return Node("array")
        return Node("static", value=tree.value if isinstance(tree, Static) else tree)
    keys, children, (cls, aux) = _one_level(tree)
    # As under `equinox.filter_jit`: a module's Python numbers are settings, such as a dropout rate.
    static = scalars_are_static or inherits(tree, "equinox", "Module")
    nodes = tuple(describe(child, static) for child in children)
    if cls in _BUILTIN:
        return Node(_BUILTIN[cls], keys, nodes)
    kind = (
        "namedtuple" if issubclass(cls, tuple) and getattr(cls, "_fields", 0) == keys else "object"
    )
    return Node(kind, keys, nodes, f"{cls.__module__}:{cls.__qualname__}", aux, cls)


def label(path: Path) -> str:
    """A leaf's name in messages and in `dynamic_axes`: `cache.layers.0.keys`."""
    return ".".join(map(str, path))


class Tree:
    """A structure that puts arrays back together, by JAX's fast path if the original is known."""

    def __init__(self, root: Node, original: Any = UNKNOWN) -> None:
        self.root = root
        self._treedef = None if original is UNKNOWN else jax.tree.structure(original)
        leaves = enumerate(root.leaves())
        self._statics = [(i, node.value) for i, (_, node) in leaves if node.kind == "static"]

    def unflatten(self, arrays: Sequence[Any], donors: Mapping[Any, Node] | None = None) -> Any:
        if self._treedef is None:
            return self.root.build(iter(arrays), donors)
        leaves = list(arrays)
        for i, value in self._statics:
            leaves.insert(i, value)
        return self._treedef.unflatten(leaves)


def split(tree: Any) -> tuple[Tree, list[Any]]:
    """A pytree's structure, and its arrays."""
    root = describe(tree)
    pairs = zip(root.leaves(), jax.tree.leaves(tree), strict=True)
    return Tree(root, tree), [leaf for (_, node), leaf in pairs if node.kind == "array"]
