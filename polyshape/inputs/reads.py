"""All that a static value's code can read, so that a model notices when any of it has changed.

A function that is passed as a static argument is run only by the export. `lambda x: x * GAIN` stays
the same object, with the same code, when `GAIN` changes, and the model would go on with the old
one. So the export records a hash of each thing that such code reads, here `{"GAIN": "5f0c..."}`.

The user's code is followed everywhere. Of an installed package, only functions are followed, and
only plain data counts: its objects tend to be caches. JAX, NumPy, Python and polyshape are known to
read nothing that matters.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import importlib.util
import inspect
import logging
import os
import re
import sys
import tokenize
import types
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from polyshape.inputs import digest
from polyshape.inputs.bytecode import ADDING, Accesses, Chain, accesses
from polyshape.inputs.fingerprint import is_plain
from polyshape.inputs.metadata import reachable
from polyshape.inputs.places import Place
from polyshape.inputs.watch import MISSING, Watch

# The attribute by which a function keeps what `ps.jit` has made of it.
KEPT_AS = "__polyshape_jit__"
_KNOWN = frozenset({"jax", "jaxlib", "numpy", "ml_dtypes", *sys.stdlib_module_names})
_ATOMS = (*digest.ATOMS, np.dtype, np.generic)
_CODE = (types.FunctionType, type, types.ModuleType)
_MAKERS = ("__init__", "__new__")
_IMPORT, _SOURCE = "import ", "the source of "


class _Author(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    KNOWN = enum.auto()


def _author(module: str | None) -> _Author:
    package = str(module).partition(".")[0]
    if package == "polyshape":
        return _Author.KNOWN
    if not digest.is_installed(module):
        return _Author.USER
    return _Author.KNOWN if package in _KNOWN else _Author.LIBRARY


def is_library(module: str | None) -> bool:
    return _author(module) is not _Author.USER


def is_known(module: str | None) -> bool:
    """Whether its code is known to read nothing that matters."""
    return _author(module) is _Author.KNOWN


class Reads(NamedTuple):
    """Hashes, by a name for messages.

    Attributes:
        own: Those that an export records.
        installed: Those of installed code, which count only if it was not installed at export.
    """

    own: dict[str, str]
    installed: dict[str, str]

    def changed_since(self, before: Mapping[str, str]) -> list[str]:
        """A name that only one side has does not count, such as the bytecode of another Python.

        It does if the other has more or less of it: `config.gain` may have been the class's.
        """
        now = self.installed | self.own
        new = now.keys() - before.keys()

        def differs(name: str) -> bool:
            if name.startswith(_SOURCE) and _code_name(name.removeprefix(_SOURCE)) in before:
                return False  # Bytecode is the better witness: it has no comments.
            if name in now:
                return now[name] not in before[name].split()
            return name.startswith(_IMPORT) or any(_overlap(name, other) for other in new)

        return [*filter(differs, before)]


def _overlap(*names: str) -> bool:
    short, long = sorted(names, key=len)
    return long.startswith((f"{short}.", f"{short}["))


def either(before: Mapping[str, str] | None, after: dict[str, str]) -> dict[str, str] | None:
    """Hashes that fit both, for code that fills a cache as it is exported."""
    before = before or {}
    both = {name: f"{x} {after[name]}" for name, x in before.items() if after.get(name, x) != x}
    return {**before, **after, **both} or None


def of_value(value: Any, watch: Watch) -> Reads:
    """What `value` holds, and what its code reads."""
    if is_plain(value):
        return Reads({}, {})
    reader = ReadsHasher(watch)
    if isinstance(value, types.FunctionType):  # Its code counts, and its name does not.
        reader.hash(value)
    else:
        reader.note("its own contents", value)
    return reader.finish()


def of_class(cls: type, watch: Watch) -> Reads:
    """The same for the methods of an instance."""
    reader = ReadsHasher(watch)
    reader.instance_of(cls)
    return reader.finish()


def _items(mapping: Mapping[Any, Any]) -> Sequence[Any]:
    return (*mapping, *mapping.values())


def _attributes(value: Any) -> Sequence[Any]:
    return _items(digest.attributes(value))


def _definition(fn: types.FunctionType) -> Sequence[Any]:
    return fn.__code__, fn.__defaults__, fn.__kwdefaults__, *vars(fn).values()


def _wrapped(wrapper: Any) -> Sequence[Any]:
    functions = (x for x in digest.held(wrapper) if isinstance(x, types.FunctionType))
    mine = (f for f in functions if not is_library(f.__globals__.get("__name__")))
    return getattr(wrapper, "__wrapped__", None), *mine


def _checksum(x: np.ndarray[Any, Any]) -> Any:
    return x.shape, x.dtype, zlib.crc32(x.tobytes())


def _text(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _is_data(value: Any, depth: int = 4) -> bool:
    if type(value) in (tuple, list, dict, set, frozenset):
        parts = _items(value) if type(value) is dict else value
        return depth > 0 and all(_is_data(x, depth - 1) for x in parts)
    return isinstance(value, (*_ATOMS, np.ndarray, jax.Array))


def is_importable(fn: types.FunctionType) -> bool:
    return digest.find_loaded(str(fn.__globals__.get("__name__")), fn.__code__.co_qualname) is fn


def _is_installed_code(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return is_library(value.__name__)
    module = getattr(value, "__module__", type(value).__module__)
    return callable(value) and is_library(module)


def _code_name(qualname: str) -> str:
    return f"the code of {qualname} ({sys.implementation.cache_tag})"


@functools.lru_cache(maxsize=4096)
def _code_hashes(code: types.CodeType, _file: str) -> dict[str, str]:
    """Of the bytecode and, for another version of Python to compare, of the text."""
    found = {_code_name(code.co_qualname): digest.digest(code).by_code}
    with contextlib.suppress(OSError, SyntaxError, tokenize.TokenError):
        if code.co_name != "<lambda>":
            found[_SOURCE + code.co_qualname] = "".join(inspect.getsource(code).split())
    return found


class ReadsHasher(digest.Hasher):
    """Hashes data. Code in it counts by name there, and is then read for what it reads in turn."""

    def __init__(self, watch: Watch) -> None:
        super().__init__(reads_importable=True)
        self._watch = watch
        self._found: dict[str, list[str]] = collections.defaultdict(list)
        self._installed: dict[str, list[str]] = collections.defaultdict(list)
        self._noted: set[tuple[str, int]] = set()
        self._queue: list[tuple[Callable[[Any], None], Any]] = []
        self._classes: set[int] = set()

    def finish(self) -> Reads:
        for read, code in self._queue:  # It grows meanwhile.
            read(code)
        own, installed = (
            {name: self.hash(tuple(hashes))[:16] for name, hashes in found.items()}
            for found in (self._found, self._installed)
        )
        return Reads(own, installed)

    def note(self, name: str, value: Any, place: Any = None) -> None:
        """Counts `value`, unless it has been read under that name from the same `place`."""
        if place is None or (name, id(place)) not in self._noted:
            self._noted.add((name, id(place)))
            self._found[name].append(self.hash(value))

    def instance_of(self, cls: type) -> str:
        for base in cls.__mro__:
            is_users = not is_library(base.__module__)
            if (base is cls or is_users) and id(base) not in self._classes:
                self._classes.add(id(base))
                self._queue.append((self._read_class, base))
        return cls.__name__

    def _describe(self, value: Any) -> tuple[Any, ...]:
        kind, watch = type(value), self._watch
        if kind is tuple or isinstance(value, _ATOMS):
            return super()._describe(value)
        match value:
            case types.FunctionType():
                self._queue.append((self._read_function, value))
                module = value.__globals__.get("__name__")
                return "function", value.__code__.co_name, module if is_known(module) else None
            case type():
                self._queue.append((self._read_makers, value))
                return "class", self.instance_of(value)
            case types.ModuleType():
                if _author(value.__name__) is _Author.USER:
                    self._queue.append((self._read_module, vars(value)))
                    return ("module",)
                return "module", value.__name__
            case enum.Enum():
                return "enum", self.instance_of(kind), value.name, value.value
            case jax.core.Tracer() | logging.Logger():
                return (kind.__name__,)
            case jax.Array() if value.is_deleted() or not value.is_fully_addressable:
                return "array", str(value.dtype), value.shape
            case jax.Array() | np.ndarray():
                if isinstance(value, np.ndarray):
                    watch.value(_checksum, value)
                with jax.ensure_compile_time_eval():
                    return super()._object(value)
            case types.MethodType() | types.BuiltinFunctionType() | functools.partial():
                return super()._describe(value)
            case staticmethod() | classmethod():
                return "method", value.__func__
            case property():
                return "property", value.fget
            case types.GetSetDescriptorType() | types.MemberDescriptorType():
                return ("field",)
            case contextvars.ContextVar():
                return "variable", *watch.parts(lambda variable: [variable.get(None)], value)
            case set() | frozenset():
                return "set", *sorted(map(self.hash, watch.parts(tuple, value)))
            case tuple() | list() | collections.deque():
                return *self._object(value, shown=False), *watch.parts(tuple, value)
            case Mapping():
                factory = (
                    value.default_factory if isinstance(value, collections.defaultdict) else None
                )
                held = self._object(value, shown=False) if isinstance(value, dict) else ("mapping",)
                return *held, factory, *watch.parts(_items, value)
        return self._object(value)

    def _object(self, value: Any, shown: bool = True) -> tuple[Any, ...]:
        """`shown`: whether its `repr` may be all that tells what it holds."""
        kind = type(value)
        name = self.instance_of(kind)
        if kind in (list, dict, collections.deque):
            return (name,)
        if contents := getattr(kind, "_polyshape_contents", None):
            return name, contents(value)
        held, is_users = digest.attributes(value), not is_library(kind.__module__)
        if not is_users and callable(value) and {"__name__", "__wrapped__"} & {*dir(value)}:
            # Such as the result of `jax.jit` or `jax.custom_vjp`.
            return name, str(getattr(value, "__name__", "")), *self._watch.parts(_wrapped, value)
        if held.keys() - getattr(value, "__dict__", {}).keys():
            self._watch.parts(_attributes, value)
        elif hasattr(value, "__dict__"):  # With no slots, this is faster.
            self._watch.parts(lambda x: _items(vars(x)), value)
        if is_users and not dataclasses.is_dataclass(value):
            return name, *sorted(held.items())
        fields = getattr(kind, "__dataclass_fields__", ())
        public = sorted(item for item in held.items() if item[0] in fields or item[0][0] != "_")
        if _author(kind.__module__) is _Author.LIBRARY:
            for key, x in sorted(held.items()):
                if key[0] == "_" and key not in fields and _is_data(x):  # As behind a property.
                    self.note(f"{name}.{key}", x)
        if fields or not shown:
            return name, *public
        # A library's private objects tend to be caches, but its weights are there too.
        private = [x for key, x in held.items() if key[0] == "_"]
        kept = (x for x in reachable(private) if isinstance(x, np.ndarray | jax.Array))
        functions = (x for x in private if isinstance(x, types.FunctionType))
        is_opaque = kind.__repr__ is object.__repr__  # type: ignore[comparison-overlap]
        text = "" if is_opaque else self._watch.value(_text, value)
        return name, text, *public, *kept, *functions

    def _read_class(self, cls: type) -> None:
        author = _author(cls.__module__)
        if author is _Author.KNOWN:
            return
        self._watch.parts(_items, vars(cls))
        fields = getattr(cls, "__dataclass_fields__", ())
        for name, member in vars(cls).items():
            is_method = callable(member) or hasattr(type(member), "__get__")
            if is_method and digest.BOOKKEEPING.fullmatch(name):
                continue
            if not is_method and digest.INTERNAL.fullmatch(name):
                continue
            if author is _Author.LIBRARY and is_method:
                self.hash(member)
            elif author is _Author.USER or (
                name[0] != "_" and name not in fields and _is_data(member)
            ):
                self.note(f"{cls.__name__}.{name}", member, cls)

    def _read_makers(self, cls: type) -> None:
        """Code that holds a class, and not just an instance, may call it."""
        for base in cls.__mro__:
            if not is_library(base.__module__):
                for name in (name for name in _MAKERS if name in vars(base)):
                    self.note(f"{base.__name__}.{name}", vars(base)[name], base)

    def _read_module(self, space: dict[str, Any]) -> None:
        """For code that hands a module on, or computes a name: it may read any global there."""
        self._watch.parts(_items, space)
        held = sorted(item for item in space.items() if not item[0].startswith("__"))
        self.note("a global of a module that it uses as a whole", tuple(held), space)

    def _read_function(self, fn: types.FunctionType) -> None:
        code, *_ = self._watch.parts(_definition, fn)
        author = _author(fn.__globals__.get("__name__"))
        if author is _Author.KNOWN and is_importable(fn):
            return
        self._read_code(fn)
        if author is _Author.USER:
            own = {key: x for key, x in vars(fn).items() if key != KEPT_AS}
            self.note(f"the attributes of {code.co_name}", own)
        used = accesses(code)
        for chain in used.chains:
            is_setting = author is _Author.LIBRARY and chain.name not in used.assigned
            if author is _Author.USER or chain.scope == "cell" or is_setting:
                self._read_chain(fn, chain, used, author)

    def _read_code(self, fn: types.FunctionType) -> None:
        code, author = fn.__code__, _author(fn.__globals__.get("__name__"))
        if author is not _Author.KNOWN:
            found = self._found if author is _Author.USER else self._installed
            for key, hashed in _code_hashes(code, code.co_filename).items():
                found[key].append(hashed)
        if author is _Author.USER:
            self.note(f"the defaults of {code.co_name}", (fn.__defaults__, fn.__kwdefaults__))

    def _may_be_users(self, wrapper: types.FunctionType, held: Any) -> bool:
        """Whether the user may have given an installed wrapper this, as `jax.vmap` gets a layer."""
        is_given = isinstance(held, types.MethodType | functools.partial | tuple | list | dict)
        is_given |= not (is_library(type(held).__module__) and jax.tree_util.all_leaves([held]))
        return is_given and not is_importable(wrapper)

    def _root(self, fn: types.FunctionType, chain: Chain) -> tuple[Any, Any]:
        """Where a chain starts, and what is there."""
        if chain.scope == "global":
            return fn.__globals__, self._watch.name(fn.__globals__, chain.name)
        if chain.scope == "import":
            package = fn.__globals__.get("__package__")
            if chain.name.startswith(".") and not package:
                return None, MISSING
            name = importlib.util.resolve_name(chain.name, package)
            return sys.modules, self._watch.name(sys.modules, name)
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        if chain.name not in cells or chain.name == "__class__":
            return None, MISSING
        place = Place(cells[chain.name], "cell_contents", MISSING)
        return place.holder, self._watch.parts(lambda at: [at.now()], place)[0]

    def _read_chain(
        self, fn: types.FunctionType, chain: Chain, used: Accesses, author: _Author
    ) -> None:
        place, value = self._root(fn, chain)
        if value is MISSING:
            if author is _Author.USER and chain.name in ("globals", "eval", "exec"):
                self._read_module(fn.__globals__)
            return
        name = chain.name
        if chain.scope == "import" and _author(getattr(value, "__name__", None)) is _Author.USER:
            name = _IMPORT + name
        if author is not _Author.USER and chain.scope == "cell":
            name = f"{name} in {fn.__code__.co_name}"
        is_installed = False
        for step in chain.steps:
            if isinstance(value, types.ModuleType):
                is_installed = is_library(value.__name__)
            if type(value) in (list, set, collections.deque) and step.key in ADDING:
                return
            found = self._step(value, step.key, step.is_item)
            if found is MISSING:
                if is_installed and isinstance(value, types.ModuleType):
                    return  # Such as `np.fft`, which is imported when it is first used.
                break
            name, value = f"{name}{step}", found
        if value is os.environ or value is os.getenv:
            if author is _Author.USER:
                self._read_environment(fn, used)
        elif author is _Author.USER and is_installed and _is_installed_code(value):
            self.hash(value)
            self.note(name, "installed", place)  # A new version may make it in another way.
        elif author is _Author.USER or (chain.scope == "cell" and self._may_be_users(fn, value)):
            self.note(name, value, place)
        elif isinstance(value, types.FunctionType) or (chain.scope == "cell" and callable(value)):
            self.hash(value)
        elif is_plain(value) or (_is_data(value) and name.rpartition(".")[2][:1] != "_"):
            self.note(name, value, place)

    def _step(self, value: Any, key: Any, is_item: bool) -> Any:
        """An attribute or an item that is stored as it is. One that takes code to get is not."""
        if is_item:
            return self._watch.name(value, key) if type(value) is dict else MISSING
        space = getattr(value, "__dict__", {})
        if key not in space or (isinstance(value, type) and hasattr(space[key], "__get__")):
            return MISSING
        if not isinstance(value, _CODE):
            if hasattr(getattr(type(value), key, None), "__get__"):
                return MISSING
            self._watch.parts(lambda x: [vars(x).get(key, MISSING)], value)
            return space[key]
        return self._watch.name(space, key)

    def _read_environment(self, fn: types.FunctionType, used: Accesses) -> None:
        """The variables whose names the code has at hand. The rest differ in each process."""
        roots: Iterable[Any] = (self._root(fn, chain)[1] for chain in used.chains)
        for name in (*used.strings, *roots, *(fn.__defaults__ or ())):
            if isinstance(name, str) and name.isidentifier():
                self.note(f"${name}", self._watch.value(os.getenv, name), os.environ)
