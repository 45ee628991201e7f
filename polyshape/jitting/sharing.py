"""Lets the wrappers of one function with equal options share its traces and executables.

Traces refer to their function, so a table that held them would keep every function alive. The
function holds them itself, and the two are collected together. A bound method or a callable object
has no room for that: its traces are shared for as long as one of its wrappers lives.
"""

from __future__ import annotations

import functools
import threading
import types
import weakref
from collections.abc import Hashable
from typing import Any

from polyshape.inputs.reads import KEPT_AS, is_library
from polyshape.inputs.statics import static_key
from polyshape.jitting.dispatch import Dispatcher
from polyshape.jitting.settings import Settings
from polyshape.runtime.executables.store import Store
from polyshape.tables import Table

_MAX_OPTIONS = 32


class Dispatchers:
    """Those of one function, by its options."""

    def __init__(self, fn: Any) -> None:
        self._fn = fn  # So that its id stays its own.
        self._by_options: Table[Hashable, Dispatcher] = Table(_MAX_OPTIONS)

    def find(self, settings: Settings) -> Dispatcher:
        key = static_key([settings.parameters, *vars(settings.options).values()])
        with _lock:
            found = self._by_options.get(key) or Dispatcher(settings, Store(settings.options))
            self._by_options.put(key, found)
        return found

    def __reduce__(self) -> Any:
        """A function that is pickled with its attributes leaves them behind."""
        return tuple, ()


_lock = threading.RLock()
_living: weakref.WeakValueDictionary[Hashable, Dispatchers] = weakref.WeakValueDictionary()


def dispatchers_of(fn: Any) -> Dispatchers:
    key = (id(fn.__self__), id(fn.__func__)) if isinstance(fn, types.MethodType) else id(fn)
    with _lock:
        found = _living.get(key)
        if found is None:
            found = _living[key] = Dispatchers(fn)
        if _has_room(fn):
            vars(fn)[KEPT_AS] = found
    return found


def _has_room(fn: Any) -> bool:
    """The attributes of the user's own objects are their data."""
    if isinstance(fn, types.FunctionType | functools.partial):
        return True
    is_wrapper = not isinstance(fn, types.MethodType | type) and hasattr(fn, "__wrapped__")
    return is_wrapper and hasattr(fn, "__dict__") and is_library(type(fn).__module__)
