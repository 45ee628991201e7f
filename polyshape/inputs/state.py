"""What a function among the arguments reads, as a key that holds within this process.

`jax.jit` refuses such a leaf. polyshape builds it into the trace, so it must notice a change. The
walk is that of `reads.py`. Here an id can stand for what a file needs a hash of.
"""

from __future__ import annotations

import dataclasses
import enum
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from polyshape.inputs.digest import ATOMS, attributes, find_loaded
from polyshape.inputs.reads import ReadsHasher, is_importable, is_known, is_library
from polyshape.inputs.watch import Watch


@dataclasses.dataclass(frozen=True)
class State:
    """Equal for as long as nothing has changed. `held` keeps the ids in `key` from being reused."""

    key: tuple[Hashable, ...]
    watch: Watch = dataclasses.field(compare=False, repr=False)
    held: Any = dataclasses.field(compare=False, repr=False)


def is_fixed(value: Any) -> bool:
    """Whether it is a constant, an installed module, or code that reads nothing that matters."""
    if type(value) in ATOMS or isinstance(value, float | complex | enum.Enum | np.dtype):
        return True
    if isinstance(value, types.ModuleType):
        return is_library(value.__name__)
    if not callable(value):
        return False
    if isinstance(value, types.FunctionType) and not (value.__closure__ or value.__defaults__):
        return is_known(value.__globals__.get("__name__"))
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    name = name or getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str) and is_known(module)):
        return False
    return find_loaded(module, name) is value


def state_of(*values: Any) -> State:
    return _Lister(Watch()).state(values)


class _Lister(ReadsHasher):
    """Lists each thing that it meets, and refers to it by its number."""

    def state(self, values: tuple[Any, ...]) -> State:
        self._key: list[Any] = []
        self.note("", values)
        for read, value in self._queue:  # It grows meanwhile.
            read(value)
        return State(tuple(self._key), self._watch, self._seen)

    def note(self, name: str, value: Any, place: Any = None) -> None:
        self._key += name, self.hash(value)

    def hash(self, value: Any) -> str:
        if type(value) in ATOMS:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"#{len(self._seen)}"
            self._queue.append((self._list, value))
        return self._seen[id(value)][1]

    def _list(self, value: Any) -> None:
        is_constant = isinstance(value, jax.Array) or is_fixed(value)
        name, *parts = (id(value),) if is_constant else self._describe(value)
        self._key.append((type(value), name, *map(self.hash, parts)))

    def _object(self, value: Any, shown: bool = True) -> tuple[Any, ...]:
        kind: Any = type(value)
        if kind is jax.tree_util.PyTreeDef:
            return (value,)
        if shown and is_library(kind.__module__):
            if not jax.tree_util.all_leaves([value]):
                structure = self._watch.value(jax.tree.structure, value)
                self.instance_of(kind)
                return structure, *self._watch.parts(jax.tree.leaves, value)
            # A lock or a model holds no settings.
            is_handle = kind.__eq__ is object.__eq__ and not callable(value)
            is_handle &= is_known(kind.__module__) and all(n[0] == "_" for n in attributes(value))
            if is_handle or hasattr(kind, "_polyshape_contents"):
                return (id(value),)
        return super()._object(value, shown)

    def _read_code(self, fn: types.FunctionType) -> None:
        self._key.append(fn.__code__)
        self.note("", (fn.__defaults__, fn.__kwdefaults__))

    def _may_be_users(self, wrapper: types.FunctionType, held: Any) -> bool:
        return not is_importable(wrapper)
