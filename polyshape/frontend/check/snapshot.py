"""What a function can read, as it is at one time, and what has changed there since.

The walk follows a variable or an attribute only if the function's code reads that name. So a log,
which it only writes, is left out, and so is the rest of the object that a method belongs to.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import operator
import random
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from polyshape.inputs import places
from polyshape.inputs.bytecode import Names, accesses, names_in
from polyshape.inputs.digest import ATOMS, BOOKKEEPING, is_installed
from polyshape.inputs.fingerprint import is_plain
from polyshape.inputs.places import Place
from polyshape.inputs.reads import KEPT_AS
from polyshape.inputs.statics import static_key
from polyshape.inputs.watch import MISSING
from polyshape.lowering import compat

_GLOBAL_GENERATORS = (np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]


def _unknown(iterator: Any) -> object:
    """For one that does not show how far it has got, a position that equals no other."""
    return object()


# For each kind of generator, how far it has got.
_POSITIONS: dict[type, Callable[[Any], Any]] = {
    np.random.Generator: lambda x: static_key(x.bit_generator.state),
    np.random.RandomState: lambda x: static_key(x.get_state(legacy=False)),
    np.random.SeedSequence: lambda x: x.n_children_spawned,
    random.Random: random.Random.getstate,
    itertools.count: repr,
    types.GeneratorType: lambda x: (
        _unknown(x) if x.gi_yieldfrom else x.gi_frame and [*map(id, x.gi_frame.f_locals.values())]
    ),
    **dict.fromkeys((type(iter(x)) for x in ([0], (0,), range(1))), operator.length_hint),
    **dict.fromkeys((map, zip, filter, enumerate), _unknown),
    **{
        kind: _unknown
        for kind in vars(itertools).values()
        if hasattr(kind, "__next__") and kind is not itertools.count
    },
}
_CACHE = type(functools.cache(print))
_SEQUENCES = (list, collections.deque)
# Code that uses one of these may read any attribute.
_REFLECTION = frozenset({"getattr", "vars", "__dict__"})
# A NumPy array up to the first size is compared whole, and a larger one in about the second.
_WHOLE, _SAMPLED = 4096, 128


class Cause(enum.Enum):
    STORED = enum.auto()  # A place that the function's code assigns has another value.
    EDITED = enum.auto()  # A NumPy array has other elements, or a list is longer or shorter.
    FOREIGN = enum.auto()  # Another thread may have assigned the place.


class Change(NamedTuple):
    """`place` has the old value, and `label` is the nearest name on the way to it."""

    place: Place
    value: Any
    label: str
    cause: Cause

    @property
    def where(self) -> Hashable:
        return id(self.place.holder), self.place.key

    @property
    def is_entry(self) -> bool:
        """Whether it is filed under a key that is no name, as in a cache."""
        return isinstance(self.place.holder, dict | set) and type(self.place.key) is not str

    @property
    def is_count(self) -> bool:
        """Whether a number has changed, or a list has gained one."""
        if isinstance(self.place.holder, _SEQUENCES) and self.place.value is MISSING:
            return is_plain(self.value)
        is_number = type(self.value) in (int, float) or issubclass(type(self.value), np.number)
        both = self.value, self.place.value
        is_number |= all(type(x) is compat.ArrayImpl and not x.shape for x in both)
        return is_number and not self.is_entry


class _Found(NamedTuple):
    """A place, and the object that has it. `label` is None within a library's own data."""

    place: Place
    owner: Any
    label: str | None


class _Keys(NamedTuple):
    length: int
    newest: Sequence[Any] = ()


class Snapshot:
    """The objects that a function can read from `roots`.

    Attributes:
        has_generator: Whether a generator of numbers is among them.
    """

    def __init__(self, roots: list[Any]) -> None:
        self._names = Names()
        self._called: set[int] = set()
        self._places: list[_Found] = []
        self._keys: list[tuple[_Found, Any, _Keys]] = []
        self._classes: list[tuple[_Found, type]] = []
        self._arrays: list[tuple[_Found, Hashable]] = []
        self._caches: list[tuple[Any, int]] = []
        self._generators: dict[Any, Any] = {}
        self._walk(tuple(roots))
        if "next" not in self._names.read:
            self._generators = {
                x: at for x, at in self._generators.items() if type(at) is not object
            }
        self.has_generator = bool(self._generators)
        # A library may draw from the global generators, as SciPy's `rvs` does. So may any thread.
        if threading.active_count() == 1 or "rvs" in self._names.read:
            self._generators |= {x: _POSITIONS[type(x)](x) for x in _GLOBAL_GENERATORS}

    def is_stale(self) -> bool:
        """Whether anything has changed, in a library's own data too. Draws do not count."""
        return next(self._differences(), None) is not None

    def changes(self) -> list[Change]:
        """Those that the user's code can read."""
        changes = (
            Change(found.place, value, found.label, self._cause(found, value))
            for found, value in self._differences()
            if found.label is not None
        )
        # Another thread may keep its own data under a key that this code never names.
        return [c for c in changes if c.cause is not Cause.FOREIGN or c.label in self._names.read]

    def has_drawn(self) -> bool:
        return any(_POSITIONS[type(x)](x) != was for x, was in self._generators.items())

    def has_cached(self) -> bool:
        """Whether an `lru_cache` has gained entries, which cannot be taken back."""
        return any(cache.cache_info().currsize != size for cache, size in self._caches)

    def feeds_a_cache(self, change: Change) -> bool:
        """Whether the code behind an `lru_cache` reads what has changed, besides its key."""
        wrapped = (getattr(cache.__wrapped__, "__code__", None) for cache, _ in self._caches)
        is_read = any(change.label in names_in(code).read for code in wrapped if code is not None)
        return is_read and not change.is_entry

    def has_only_counted(self) -> str | None:
        """What the function has counted up or drawn, if it has not built anything by that."""
        changes = [change for change in self.changes() if not change.is_entry]
        counts = (change for change in changes if change.is_count)
        counted = [c for c in counts if c.label in self._names.updated or c.cause is Cause.EDITED]
        if self.has_cached() or len(counted) < len(changes):
            return None
        if counted:
            return f"it changes `{counted[0].label}`, which it also reads"
        return "it draws numbers in Python" if self.has_drawn() else None

    def _walk(self, roots: tuple[Any, ...]) -> None:
        seen: dict[int, Any] = {}
        waiting = [_Found(Place(None, 0, roots), None, "its state")]
        while len(seen) < places.MAX_OBJECTS:  # New code may read a name that was passed over.
            is_read = [*map(self._is_read, waiting)]
            if not any(is_read):
                break
            ready = list(itertools.compress(waiting, is_read))
            waiting = [found for found, read in zip(waiting, is_read, strict=True) if not read]
            for found in map(self._labelled, ready):
                x = found.place.value
                if found.place.holder is not None:
                    self._places.append(found)
                if issubclass(type(x), type) and found.place.key is not places.CLASS:
                    self._called.add(id(x))
                if type(x) not in ATOMS and id(x) not in seen and len(seen) < places.MAX_OBJECTS:
                    seen[id(x)] = x
                    waiting += self._enter(found)

    def _labelled(self, found: _Found) -> _Found:
        name = found.place.name
        if name is not None:
            return found._replace(label=name if name in self._names.read else None)
        is_named = found.label is not None and type(found.place.key) is str
        is_named &= found.place.holder is not None
        return found._replace(label=found.place.key) if is_named else found

    def _is_read(self, found: _Found) -> bool:
        (holder, key, value, name), names = found.place, self._names
        word = name or (key if type(key) is str else None)
        if word is None or word in names.read:
            return True
        if word in names.extended:
            return not issubclass(type(value), (*_SEQUENCES, set))
        if word in names.assigned and holder is not None:
            return False
        if name is None:
            return word != KEPT_AS
        if holder is found.owner and issubclass(type(holder), type):
            if BOOKKEEPING.fullmatch(name):
                return id(holder) in self._called
            if name.startswith("__") or name == "tree_flatten":
                return callable(value)
        if type(found.owner) is types.ModuleType:
            return not _REFLECTION.isdisjoint(names.read)
        cls = found.owner if issubclass(type(found.owner), type) else type(found.owner)
        return _is_open(cls) or not _REFLECTION.isdisjoint(names.read)

    def _enter(self, found: _Found) -> list[_Found]:
        x, label = found.place.value, found.label
        kind: Any = type(x)
        if kind in _POSITIONS:
            if label is not None or x not in _GLOBAL_GENERATORS:
                self._generators[x] = _POSITIONS[kind](x)
            return []
        if kind is types.BuiltinMethodType and type(x.__self__) in (*_SEQUENCES, set):
            return []  # As in `log = lines.append`.
        if kind is types.ModuleType:
            return [_Found(place, x, label) for place in places.in_module(x)]
        cached = places.in_cache(x) if kind is _CACHE else []
        if issubclass(kind, np.ndarray):
            self._arrays.append((found, _sample(x)))
        elif kind is _CACHE:
            self._caches.append((x, x.cache_info().currsize))
        elif kind in (operator.attrgetter, operator.methodcaller):
            self._names |= Names(read=_REFLECTION)
        elif kind is functools.cached_property:
            self._names |= Names(assigned=frozenset([x.attrname]))
        elif kind is types.FunctionType:
            label = x.__name__ if places.is_users(x.__globals__) else None
            if label is not None:
                self._names |= names_in(x.__code__)
                self._generators |= {g: _POSITIONS[type(g)](g) for g in _drawn_from(x)}
        inside = places.inside(x)
        if issubclass(kind, (dict, set, *_SEQUENCES)):
            self._keys.append((found, x, _keys(x)))
        if inside and inside[-1].key is places.CLASS:  # It may gain an attribute.
            holder = x if issubclass(kind, type) else places.own_dict(x)
            self._keys.append((found, holder, _keys(holder)))
            self._classes.append((found, kind))
        return [_Found(place, x, label) for place in (*inside, *cached)]

    def _differences(self) -> Iterator[tuple[_Found, Any]]:
        for found in self._places:
            now, was = found.place.now(), found.place.value
            if now is not was and not _is_alike(now, was):
                yield found, now
        for found, holder, keys in self._keys:
            if not _are_same(now := _keys(holder), keys):
                yield from self._added(found, holder, keys)
                if holder is found.place.value and _is_reordered(now, keys):
                    yield found, holder
        for found, kind in self._classes:
            if type(found.place.value) is not kind:
                yield found, found.place.value
        for found, sample in self._arrays:
            if _sample(found.place.value) != sample:
                yield found, found.place.value

    def _added(self, owner: _Found, holder: Any, keys: _Keys) -> Iterator[tuple[_Found, Any]]:
        known = range(keys.length) if issubclass(type(holder), _SEQUENCES) else {*keys.newest}
        for new in places.inside(owner.place.value):
            found = _Found(new, owner.place.value, owner.label)
            if new.holder is holder and new.key not in known and self._is_read(found):
                yield self._labelled(found._replace(place=new._replace(value=MISSING))), new.value

    def _cause(self, found: _Found, value: Any) -> Cause:
        holder, _, was, _ = found.place
        is_resized = isinstance(holder, _SEQUENCES) and (was is MISSING or value is MISSING)
        if value is was or is_resized:
            return Cause.EDITED
        is_assigned = found.label in self._names.assigned | self._names.extended
        fills = isinstance(holder, dict) and found.place.name is None and was is MISSING
        is_filled = fills and (self._names.fills or isinstance(holder, collections.defaultdict))
        is_own = is_assigned or is_filled or threading.active_count() == 1
        return Cause.STORED if is_own else Cause.FOREIGN


def _is_open(cls: type) -> bool:
    """Whether a library's code may read the attributes of an instance."""
    has_library = any(is_installed(str(base.__module__)) for base in cls.__mro__[:-1])
    return has_library or "__dataclass_fields__" in vars(cls)


def _drawn_from(fn: types.FunctionType) -> Iterator[Any]:
    """The global generators of which it names a method, as in `np.random.normal`."""
    names = names_in(fn.__code__)
    if "random" in names.all and names.imported & {"random", "numpy", "numpy.random"}:
        yield from _GLOBAL_GENERATORS
    for chain in accesses(fn.__code__).chains:
        value: Any = fn.__globals__.get(chain.name)
        for step in chain.steps:
            value = vars(value).get(step.key) if type(value) is types.ModuleType else None
        if type(value) in (types.MethodType, types.BuiltinMethodType):
            yield from (g for g in _GLOBAL_GENERATORS if g is value.__self__)


def _keys(holder: Any) -> _Keys:
    if issubclass(type(holder), _SEQUENCES):
        return _Keys(len(holder))
    holder = dict(vars(holder)) if issubclass(type(holder), type) else holder
    base = collections.OrderedDict if issubclass(type(holder), collections.OrderedDict) else dict
    keys = reversed(base.keys(holder)) if issubclass(type(holder), dict) else holder  # type: ignore[arg-type]
    return _Keys(len(holder), [*itertools.islice(keys, places.NEWEST)])


def _are_same(a: _Keys, b: _Keys) -> bool:
    return a.length == b.length and all(map(operator.is_, a.newest, b.newest))


def _is_reordered(a: _Keys, b: _Keys) -> bool:
    return a.length == b.length and {*map(id, a.newest)} == {*map(id, b.newest)}


def _sample(x: np.ndarray[Any, Any]) -> Hashable:
    x = np.ndarray.view(x, np.ndarray)
    if x.size <= _WHOLE:
        return x.shape, x.tobytes()
    step = x.size // _SAMPLED | 1  # An odd step meets each column of the usual widths.
    return x.shape, (x.reshape(-1) if x.flags.c_contiguous else x.flat)[::step].tobytes()


def _is_alike(a: Any, b: Any, depth: int = 4) -> bool:
    """Whether a value has only been made anew. A tracer is of no use to a later run."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if kind in ATOMS or issubclass(kind, np.generic):
        return repr(a) == repr(b)
    if issubclass(kind, jax.core.Tracer):
        return True
    if kind is np.ndarray:
        return bool((a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()))
    if kind is types.FunctionType and a.__code__ is not b.__code__:
        return False
    ours, theirs = places.inside(a), places.inside(b)
    if all(place.key is places.CLASS for place in ours + theirs):
        return issubclass(kind, tuple | list | dict | set)  # Anything else is opaque.
    return (
        depth > 0
        and len(ours) == len(theirs)
        and all(
            _is_alike(x.key, y.key, depth - 1) and _is_alike(x.value, y.value, depth - 1)
            for x, y in zip(ours, theirs, strict=True)
        )
    )
