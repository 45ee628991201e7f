"""The nodes of a `PyTreeDef`. Its pickled form is the fast way to them, while that is as known."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import jax

from polyshape.lowering.compat.names import has, private
from polyshape.lowering.types import TreeDef

# The kinds of node in a pickled `PyTreeDef`.
_NAMED_TUPLE, _CUSTOM = 3, 6
_trees: Any = jax.tree_util


def _is_as_known(get_state: Any) -> bool:
    pair = collections.namedtuple("pair", "a b")
    match get_state(jax.tree.structure(pair({"key": 0}, _trees.Partial(len)))):
        case _, [_, (_, 1, ["key"], None, _, _), *_, (custom, 2, _, cls, _, _), (named, *_)]:
            return (custom, named) == (_CUSTOM, _NAMED_TUPLE) and cls is _trees.Partial
    return False


_STATE = "jax.tree_util:PyTreeDef.__getstate__"
private(_STATE, check=_is_as_known)
_HAS_STATE = has(_STATE)


def _node(root: Any, children: Any) -> TreeDef:
    return _trees.PyTreeDef.from_node_data_and_children(_trees.default_registry, root, children)


def node_data(treedef: TreeDef) -> list[Any]:
    """For each node of a pytree: a dict's keys, a class's auxiliary data, or None."""
    if not _HAS_STATE:
        root: tuple[Any, Any] = treedef.node_data() or (None, None)
        cls, data = root
        own = tuple(data) if cls is dict else cls if is_named_tuple(treedef) else data
        return [*(x for child in treedef.children() for x in node_data(child)), own]
    nodes = treedef.__getstate__()[1]
    return [
        tuple(data) if cls is None and data.__class__ is list else data
        for _, _, data, cls, _, _ in nodes
    ]


def map_node_data(treedef: TreeDef, change: Callable[[Any], Any]) -> TreeDef:
    """A pytree structure, with `change` applied to the auxiliary data of each registered class."""
    if not _HAS_STATE:
        if treedef.node_data() is None:
            return treedef
        cls, data = treedef.node_data()
        is_built_in = cls in (dict, list, tuple, type(None)) or is_named_tuple(treedef)
        children = [map_node_data(child, change) for child in treedef.children()]
        return _node((cls, data if is_built_in else change(data)), children)
    registry, nodes = treedef.__getstate__()
    nodes = [n if n[3] is None else (*n[:2], change(n[2]), *n[3:]) for n in nodes]
    made = _trees.PyTreeDef.__new__(_trees.PyTreeDef)
    made.__setstate__((registry, nodes))
    return made


def is_named_tuple(treedef: TreeDef) -> bool:
    """Whether JAX flattens the root as a named tuple, and not by a registered function."""
    if not _HAS_STATE:
        cls, data = treedef.node_data() or (object, None)
        return issubclass(cls, tuple) and hasattr(cls, "_fields") and data is None
    return bool(treedef.__getstate__()[1][-1][0] == _NAMED_TUPLE)


def registered_node(cls: type, data: Any, count: int) -> TreeDef:
    """The structure of a registered class with `count` leaves, or None if it is not registered."""
    plain: TreeDef = jax.tree.structure([0] * count)
    try:
        treedef = _node((cls, data), plain.children())
        if is_named_tuple(treedef):  # That function takes any tuple with `_fields` for one.
            if not _HAS_STATE:
                return None
            registry, (*leaves, root) = plain.__getstate__()
            treedef = _trees.PyTreeDef.__new__(_trees.PyTreeDef)
            treedef.__setstate__((registry, [*leaves, (_CUSTOM, count, data, cls, *root[4:])]))
    except (RuntimeError, ValueError):
        return None
    return treedef
