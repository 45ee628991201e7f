"""Notices when a mutable NNX object that a function closes over has changed since it was traced."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from typing import Any

from polyshape.frontend.function import SPLIT_AND_MERGE, has_changed, is_mutable, snapshot
from polyshape.inputs.digest import global_names
from polyshape.inputs.fingerprint import closure
from polyshape.lowering.errors import ExportError, Suggestion

_MAX_DEPTH = 3


def _reachable(value: Any, depth: int) -> Iterator[Any]:
    if is_mutable(value):
        yield value
        return
    if not depth:
        return
    inner: list[Any] = []
    match value:
        case types.MethodType():
            inner = [
                value.__self__,
                value.__func__,
                *getattr(value.__self__, "__dict__", {}).values(),
            ]
        case functools.partial():
            inner = [value.func, *value.args, *value.keywords.values()]
        case types.FunctionType():
            inner = [value.__globals__.get(name) for name in set(global_names(value.__code__))]
            inner += [*closure(value), *(value.__defaults__ or ())]
        case list() | tuple() | dict() if len(value) <= 64:
            inner = list(value.values() if isinstance(value, dict) else value)
    for item in inner:
        yield from _reachable(item, depth - 1)


class Captured:
    """The NNX objects that a function can reach, as they were when this was made."""

    def __init__(self, fn: Any) -> None:
        self._objects = list({id(x): x for x in _reachable(fn, _MAX_DEPTH)}.values())
        self._before = snapshot(self._objects)

    def check(self) -> None:
        if self._objects and has_changed(self._objects, self._before):
            raise ExportError(
                "The function closes over an NNX object that has changed since it was traced, "
                "and the compiled code still holds the old state.",
                Suggestion("pass the object as an argument."),
                SPLIT_AND_MERGE,
            )
