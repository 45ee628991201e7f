"""Flax NNX objects as arguments. As under `nnx.jit`, updates reach the caller's objects.

NNX's own graph functions take each object apart before the call and put it together after it, so
shared variables stay shared. polyshape does not import Flax: the caller has done that.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from polyshape.frontend.function import is_mutable, mutable_parts
from polyshape.inputs.statics import static_key
from polyshape.lowering.errors import ExportError
from polyshape.tables import Table

_OUTSIDE, _INSIDE = "polyshape.jit, outside", "polyshape.jit, inside"


class _Graph:
    """A graph's definition, as one object for all that are alike. That is quick to recognise."""

    _all: Table[Hashable, _Graph] = Table(256)

    def __init__(self, graphdef: Any) -> None:
        self.graphdef = graphdef

    @classmethod
    def of(cls, graphdef: Any) -> _Graph:
        settings = [getattr(attribute, "value", None) for _, attribute in graphdef.attributes]
        key = graphdef, static_key(settings)
        found = cls._all.get(key)
        if found is None:
            cls._all.put(key, found := _Graph(graphdef))
        return found


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class _Parts:
    """An object taken apart. Its arrays have the paths that they have in the object."""

    graph: Any
    state: Any

    @property
    def graphdef(self) -> Any:
        return self.graph.graphdef if isinstance(self.graph, _Graph) else self.graph

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        pairs, top = jax.tree.flatten_with_path(self.state, lambda x: x is not self.state)
        return [(key, child) for (key,), child in pairs], (self.graph, top)

    @staticmethod
    def tree_unflatten(data: Any, children: Sequence[Any]) -> _Parts:
        return _Parts(data[0], data[1].unflatten(children))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Same:
    """In a result, stands for a leaf of the arguments that the function has left as it was."""

    position: str


def _instances(kind: type, tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree, lambda x: type(x) is kind) if type(x) is kind]


def _mapped(change: Callable[[Any], Any], kind: type, tree: Any) -> Any:
    def is_kind(x: Any) -> bool:
        return type(x) is kind

    return jax.tree.map(lambda x: change(x) if is_kind(x) else x, tree, is_leaf=is_kind)


def has_objects(tree: Any) -> bool:
    return "flax.nnx" in sys.modules and any(map(is_mutable, mutable_parts(tree)[0]))


def _split(tree: Any, tag: str) -> Any:
    def parts(x: Any) -> _Parts:
        graphdef, state = context.split(x)
        return _Parts(_Graph.of(graphdef) if tag == _OUTSIDE else graphdef, state)

    leaves, structure = mutable_parts(tree)
    with sys.modules["flax.nnx"].split_context(tag) as context:
        return structure.unflatten(parts(x) if is_mutable(x) else x for x in leaves)


def _merged(tree: Any, tag: str) -> Any:
    with sys.modules["flax.nnx"].merge_context(tag, tag == _INSIDE) as context:
        return _mapped(lambda parts: context.merge(parts.graphdef, parts.state), _Parts, tree)


def _are_same(before: _Parts, after: _Parts) -> bool:
    old: Any
    old, new = jax.tree.flatten(before.state), jax.tree.flatten(after.state)
    return (
        before.graphdef.with_same_outer_index() == after.graphdef
        and old[1] == new[1]
        and all(a is b for a, b in zip(old[0], new[0], strict=True))
    )


class ReturnsObjects(ExportError):
    """The function must be called through `call`, though its arguments hold no NNX object."""


def returning_none(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, but it raises `ReturnsObjects`. As pytrees they would lose their shared variables."""

    @functools.wraps(fn, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        if has_objects(result):
            raise ReturnsObjects("The function returns an NNX object.")
        return result

    return checked


def pure(fn: Callable[..., Any], returns_all: bool) -> Callable[..., Any]:
    """`fn`, for objects taken apart. It returns them as they are afterwards, and then its result.

    It leaves out what has not changed, unless it `returns_all`: a donated array is gone.
    """

    @functools.wraps(fn, updated=())
    def on_parts(*args: Any, **kwargs: Any) -> Any:
        given = _instances(_Parts, (args, kwargs))
        with sys.modules["flax.nnx"].update_context(_INSIDE):
            objects, (args, kwargs) = _merged_with_list(given, (args, kwargs))
            after, result = _split((objects, fn(*args, **kwargs)), _INSIDE)
        if returns_all:
            return after, result
        if all(map(_are_same, given, after)) and not _instances(_Parts, result):
            return [], result
        same = {id(x): _Same(str(i)) for i, x in enumerate(jax.tree.leaves(given))}
        return jax.tree.map(lambda x: same.get(id(x), x), after), result

    return on_parts


def _merged_with_list(given: Sequence[_Parts], call: Any) -> tuple[list[Any], Any]:
    objects = _merged(given, _INSIDE)
    rest = iter(objects)
    return objects, _mapped(lambda _: next(rest), _Parts, call)


def call(run: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """Has `run` call a `pure` function, and updates the objects among the arguments."""
    with sys.modules["flax.nnx"].update_context(_OUTSIDE):
        parts = _split((args, kwargs), _OUTSIDE)
        after, result = run(*parts)
        if not after and not _instances(_Parts, result):
            return result
        leaves = jax.tree.leaves(_instances(_Parts, parts))
        after = _mapped(lambda same: leaves[int(same.position)], _Same, after)
        return _merged((after, result), _OUTSIDE)[1]
