"""Recognises a call whose structure and static values have been seen before."""

from __future__ import annotations

import dataclasses
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from jax.tree_util import default_registry

from polyshape.inputs.arguments import Parameters
from polyshape.inputs.digest import digest
from polyshape.inputs.state import State, is_fixed, state_of
from polyshape.inputs.statics import hash_of, is_open_object, static_key
from polyshape.inputs.trees import Static, unwrapped
from polyshape.lowering import compat
from polyshape.tables import Table

_MAX_STATES = 32


class _Described(Protocol):
    @property
    def statics(self) -> Sequence[int]:
        """The positions of the leaves whose values matter."""


_T = TypeVar("_T", bound=_Described)


class _Seen(NamedTuple, Generic[_T]):
    """A call, and what was made of it.

    Attributes:
        values: Those at an outline's `statics` and `nodes`, and `hashed` their hash.
        state: What they read, if any of them is not declared static and can change.
    """

    made: _T
    values: Sequence[Any] = ()
    hashed: int | None = None
    state: State | None = None


@dataclasses.dataclass(eq=False, slots=True)
class _Outline(Generic[_T]):
    """Calls that JAX takes to have one structure, and whose leaves have the same Python types.

    Attributes:
        statics: The positions of the static leaves.
        nodes: The positions of the nodes whose data JAX's `==` may confuse, as in 1 and 1.0.
        last: A recent call.
    """

    statics: Sequence[int]
    nodes: Sequence[int]
    last: _Seen[_T]


def _is_only_names(data: Any) -> bool:
    if type(data) is tuple:
        return all(map(_is_only_names, data))
    return data is None or isinstance(data, str | type)


class Calls(Generic[_T]):
    """A table from calls to what `make` returns for them.

    Args:
        parameters: Those of the function.
        make: Takes `(args, kwargs)`, with static arguments wrapped.
        by_state: Whether an object that equals only itself counts by its attributes, as it does
            for a loaded model.
    """

    def __init__(
        self, parameters: Parameters, make: Callable[[tuple[Any, Any]], _T], by_state: bool = False
    ) -> None:
        self._by_state = by_state
        self._parameters = parameters
        self._make = make
        self._outlines: Table[Hashable, _Outline[_T]] = Table()
        self._made: Table[Hashable, _T] = Table()
        self._states: Table[Hashable, State] = Table(_MAX_STATES)

    def find(self, args: Any, kwargs: Any) -> tuple[_T, list[Any]]:
        """What was made for this call, and its leaves."""
        call = self._parameters.wrap(args, kwargs)
        leaves, treedef = default_registry.flatten(call)
        key = (treedef, *map(type, leaves))
        outline, made = self._outlines.get(key), None
        if outline is None:
            made = self._make(call)
            nodes = [i for i, x in enumerate(compat.node_data(treedef)) if not _is_only_names(x)]
            outline = _Outline(made.statics, nodes, _Seen(made))
            self._outlines.put(key, outline)
        if not outline.statics and not outline.nodes:
            return outline.last.made, leaves

        values = [unwrapped(leaves[i]) for i in outline.statics]
        if self._by_state:
            values += [digest(value) for value in values if is_open_object(value)]
        if outline.nodes:
            data = compat.node_data(treedef)
            values += [data[i] for i in outline.nodes]
        hashed, (last, seen, seen_hash, state) = hash_of(tuple(values)), outline.last
        is_same = hashed is not None and hashed == seen_hash
        is_same = is_same and all(map(operator.is_, values, seen))
        if is_same and not (state and state.watch.is_stale()):
            return last, leaves
        given = (leaves[i] for i in outline.statics)
        watched = [x for x in given if type(x) is not Static and not is_fixed(x)]
        state = self._state(watched) if watched else None
        strict = (outline, state, *map(static_key, values))
        found = self._made.get(strict)
        if found is None:
            found = self._make(call) if made is None else made
            self._made.put(strict, found)
        outline.last = _Seen(found, values, hashed, state)
        return found, leaves

    def _state(self, values: Sequence[Any]) -> State:
        """Each `owner.method` is a new object, so a method goes by its parts."""
        key = tuple(
            (id(x.__self__), id(x.__func__)) if type(x) is types.MethodType else id(x)
            for x in values
        )
        state = self._states.get(key)
        if state is None or state.watch.is_stale():
            self._states.put(key, state := state_of(*values))
        return state
