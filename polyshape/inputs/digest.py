"""Tells whether a static value or a class is the one that another process exported with.

The user's own functions and classes count by their code. Installed ones count by name, so that
upgrading a library refuses no call.
"""

from __future__ import annotations

import collections
import dataclasses
import dis
import enum
import functools
import hashlib
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from polyshape.inputs.fingerprint import closure, is_plain

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MAX_DEPTH = 40
_SCRIPTS = ("__main__", "__mp_main__")
# A traced function's result does not depend on these, and many are written by `dataclasses`.
BOOKKEEPING = re.compile(
    r"__(new|init|init_subclass|repr|str|eq|ne|hash|[lg][te]|(set|del)attr"
    r"|[gs]etstate|getnewargs|replace|annotate\w*)__|_(make|replace|asdict)"
)
INTERNAL = re.compile(r"__.*__|_.*_|_fields")


class Digest(NamedTuple):
    """Two hashes of one value.

    Attributes:
        by_code: With the bytecode of all that is not installed.
        by_name: With only the name of all that can be imported.
        basis: What must be the same for bytecode to be compared: the Python version, and whether
            importable code was read, which it is not once it has been installed.
    """

    by_code: str
    by_name: str
    basis: str

    def matches(self, other: Digest) -> bool:
        if self.basis == other.basis:
            return self.by_code == other.by_code
        return self.by_code == other.by_code or self.by_name == other.by_name


def digest(value: Any) -> Digest:
    by_code, by_name = Hasher(reads_importable=True), Hasher(reads_importable=False)
    hashes = by_code.hash(value), by_name.hash(value)
    source = "source" if by_code.has_read_importable else "installed"
    return Digest(*hashes, f"{sys.implementation.cache_tag} {source}")


def find_loaded(module: str, qualname: str) -> Any:
    """What a module that is already loaded calls by that name. Nothing is imported."""
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def members(cls: type) -> dict[str, Any]:
    """The methods and constants that a class itself defines, apart from its fields."""
    fields = getattr(cls, "__dataclass_fields__", ())
    found = {}
    for name, member in vars(cls).items():
        for attribute in ("__func__", "fget", "func"):  # Static methods and properties.
            if not isinstance(member, functools.partial):
                member = getattr(member, attribute, member)
        is_data = isinstance(member, enum.Enum | np.generic | list) or _is_array(member)
        constant = not INTERNAL.fullmatch(name) and (is_plain(member) or is_data)
        if (callable(member) or constant) and not (name in fields or BOOKKEEPING.fullmatch(name)):
            found[name] = member
    return found


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)


def is_installed(module: str | None) -> bool:
    if module is None or module in _SCRIPTS:
        return False
    return _is_installed_at(module, getattr(sys.modules.get(module), "__file__", None) or "")


@functools.lru_cache(maxsize=4096)
def _is_installed_at(module: str, path: str) -> bool:
    if re.search(r"[/\\](site|dist)-packages[/\\]", path):
        return True
    standard = not path or path.startswith(sysconfig.get_path("stdlib"))
    return standard and module.partition(".")[0] in sys.stdlib_module_names


def attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    slots = (n for base in kind.__mro__ for n, m in vars(base).items() if _is_slot(n, m))
    found = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    cached = functools.cached_property
    return {n: x for n, x in found.items() if not isinstance(getattr(kind, n, None), cached)}


def _is_slot(name: str, member: Any) -> bool:
    return isinstance(member, types.MemberDescriptorType) and not name.startswith("__")


class Hasher:
    def __init__(self, reads_importable: bool) -> None:
        self.has_read_importable = False
        self._reads_importable = reads_importable
        self._depth = 0
        self._seen: dict[int, tuple[Any, str]] = {}

    def hash(self, value: Any) -> str:
        if id(value) not in self._seen and self._depth < _MAX_DEPTH:
            self._seen[id(value)] = value, "cycle"
            self._depth += 1
            name, *parts = self._describe(value)
            text = f"{name}({','.join(map(self.hash, parts))})"
            self._depth -= 1
            hashed = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]
            self._seen[id(value)] = value, hashed
        return self._seen.get(id(value), (value, "deep"))[1]

    def _describe(self, value: Any) -> tuple[Any, ...]:
        """Text, followed by the values that are part of `value`."""
        kind = type(value)
        if kind in ATOMS:
            return (repr(value),)
        if kind in (tuple, list):
            return kind.__name__, *value
        match value:
            case np.dtype() | np.generic():
                return kind.__name__, str(value)
            case enum.Enum():
                return "enum", kind, value.name, value.value
            case types.ModuleType():
                return "module", value.__name__
            case type():
                return self._class(value)
            case types.FunctionType():
                return self._function(value)
            case types.CodeType():
                shape = value.co_argcount, value.co_kwonlyargcount
                code = value.co_code, value.co_exceptiontable, value.co_consts, value.co_names
                return sys.implementation.cache_tag, shape, *code
            case types.MethodType():
                return "method", value.__self__, value.__func__
            case types.BuiltinFunctionType():
                return "builtin", value.__self__, value.__name__
            case functools.partial():
                return "partial", value.func, value.args, value.keywords
            case tuple() | list():
                return "sequence", kind, *value
            case set() | frozenset():
                return "set", *sorted(map(self.hash, value))
            case Mapping():
                more = vars(value) if kind.__dictoffset__ and isinstance(value, dict) else {}
                factory = (
                    value.default_factory if isinstance(value, collections.defaultdict) else None
                )
                return "mapping", kind, factory, *more.items(), *value.items()
        return self._object(value)

    def _object(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if _is_array(value):
            is_key = jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
            words = np.asarray(jax.random.key_data(value) if is_key else value)
            data = (
                words.tolist()
                if words.dtype == object
                else hashlib.sha256(words.tobytes()).digest()
            )
            return "array", str(value.dtype), value.shape, data
        if dataclasses.is_dataclass(value):
            fields = {
                field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
            }
            own = {} if is_installed(kind.__module__) else attributes(value)
            return (
                "dataclass",
                kind,
                *(fields | {n: x for n, x in own.items() if n[0] != "_"}).values(),
            )
        is_librarys = callable(value) and is_installed(kind.__module__)
        if is_librarys and hasattr(value, "__wrapped__"):  # Such as the result of `jax.jit`.
            return "wrapper", kind.__name__, value.__wrapped__
        if is_librarys and hasattr(value, "__name__"):
            functions = (x for x in held(value) if isinstance(x, types.FunctionType))
            theirs = (fn for fn in functions if not is_installed(fn.__globals__.get("__name__")))
            return "callable", kind.__name__, str(value.__name__), *theirs
        items = sorted(attributes(value).items())
        if kind.__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
            return "object", kind, *items
        # A `repr` may leave things out. A library's private attributes tend to be caches.
        if is_installed(kind.__module__):
            items = [item for item in items if not item[0].startswith("_")]
        return "object", kind, re.sub(r" at 0x[0-9a-f]+", "", repr(value)), *items

    def _goes_by_name(self, module: str, qualname: str) -> bool:
        if "<lambda>" in qualname:
            return False
        if is_installed(module):
            return True
        importable = module not in _SCRIPTS and find_loaded(module, qualname) is not None
        self.has_read_importable |= importable
        return importable and not self._reads_importable

    def _class(self, cls: type) -> tuple[Any, ...]:
        if self._goes_by_name(cls.__module__, cls.__qualname__):
            return "class", cls.__module__.partition(".")[0], cls.__qualname__
        return "class", cls.__name__, cls.__bases__, *sorted(members(cls).items())

    def _function(self, fn: types.FunctionType) -> tuple[Any, ...]:
        # `functools.wraps` gives a function another's name and module, but not its code's.
        module, qualname = fn.__globals__.get("__name__", ""), fn.__code__.co_qualname
        if not self._goes_by_name(module, qualname):
            used = ((name, fn.__globals__.get(name)) for name in _global_names(fn.__code__))
            fixed = [item for item in used if _is_code(item[1])]
            return "function", fn.__code__, closure(fn), fn.__defaults__, fn.__kwdefaults__, fixed
        if find_loaded(module, qualname) is not None:
            return "function", module, qualname
        return "function", module, qualname, closure(fn), fn.__defaults__, fn.__kwdefaults__


def held(value: Any) -> Iterator[Any]:
    for part in attributes(value).values():
        yield from part.values() if isinstance(part, dict) else [part]


def _is_code(value: Any) -> bool:
    """A global that is data does not make a function another one. `reads.py` follows those."""
    return isinstance(value, type | types.ModuleType) or (
        callable(value) and hasattr(value, "__name__")
    )
