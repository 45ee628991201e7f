"""Where executables come from: memory, the artifact, the disk cache, or a compile."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import inspect
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias, TypeVar

from polyshape.lowering import compat
from polyshape.lowering.errors import FallbackWarning, ShapeError, Suggestion
from polyshape.runtime.executables import storage
from polyshape.runtime.executables.disk import DiskCache
from polyshape.runtime.executables.instance import Address, Executable, Instance, ModuleInstance
from polyshape.tables import Table

MAX_EXECUTABLES = 512
# The executables in an artifact, each as a function that reads its bytes.
Embedded: TypeAlias = Mapping[Address, Callable[[], bytes]]
_T = TypeVar("_T")
_OURS = (compat.JAX_ROOT, compat.PACKAGE_ROOT, contextlib.__file__)


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts since a model or a `ps.jit` function was made.

    Attributes:
        compiles: XLA compiles, by calls or by `warmup`, as `jax.monitoring` reports them.
        loads: Executables read from the artifact or the disk cache instead.
        hits: Calls that found their executable.
        misses: Calls that did not.
        evictions: Executables dropped, least recently used first, to stay within the limit.
        padding_waste: The share of padding in the dynamic arguments' elements, from 0 to 1.
    """

    compiles: int = 0
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    padding_waste: float = 0.0
    loads: int = 0


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `ps.load` that concern executables."""

    may_compile: bool = True
    disk: DiskCache | None = None
    max_executables: int = MAX_EXECUTABLES
    memory_budget: int | None = None


@dataclasses.dataclass(slots=True)
class _Entry:
    """An executable in memory. `used` is what the count of hits was at its last use."""

    instance: Instance
    executable: Executable
    used: int


class OverBudget(ShapeError):
    """An executable needs more memory than allowed."""


_charged: contextvars.ContextVar[Store | None] = contextvars.ContextVar("charged", default=None)


def _on_event(event: str, *_: Any, **__: Any) -> None:
    """Counts a compile, unless it is for code of the user's that JAX called, such as a callback."""
    store = _charged.get()
    if event != compat.COMPILE_EVENT or store is None:
        return
    in_users_code = False
    for frame, _line in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if frame.f_code is Store.counting.__code__:
            break
        if in_users_code and file.startswith(compat.JAX_ROOT):
            return
        in_users_code |= not file.startswith(_OURS)
    store.count(compiles=1)


class Store:
    """The executables of one model, by content. A compile holds up only the threads that need it.

    Attributes:
        compile_seconds: How long the last compile took; a guess before the first.
        load_seconds: How long the last saved executable took to load.
        refused: By key, why an executable is past the memory budget.
    """

    def __init__(self, options: Options | None = None, embedded: Embedded | None = None) -> None:
        self.options = options or Options()
        self.embedded = dict(embedded or {})
        self.compile_seconds = 1.0
        self.load_seconds = 0.0
        self.refused: Table[Hashable, str] = Table()
        self._lock = threading.Lock()
        self._memory: dict[Hashable, _Entry] = {}
        self._hits = self._real = self._padded = 0
        self._making: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._counts: dict[str, int] = collections.defaultdict(int)

    @property
    def stats(self) -> Stats:
        return self.since(collections.Counter())

    def totals(self) -> collections.Counter[str]:
        with self._lock:
            counts = collections.Counter(self._counts)
        return counts + collections.Counter(hits=self._hits, real=self._real, padded=self._padded)

    def since(self, totals: collections.Counter[str]) -> Stats:
        counts = self.totals() - totals
        real, padded = counts.pop("real", 0), counts.pop("padded", 0)
        return Stats(**counts, padding_waste=1 - real / padded if padded else 0.0)

    def count(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def counting(self, fn: Callable[..., _T], *args: Any) -> _T:
        """Calls `fn`, and counts all that JAX compiles in this thread meanwhile."""
        compat.listen_to_durations(_on_event)
        token = _charged.set(self)
        try:
            return fn(*args)
        finally:
            _charged.reset(token)

    def hit(self, instance: Instance, real: int, padded: int) -> Executable | None:
        """The executable, if it is in memory, for a call with these counts of elements."""
        found = self._memory.get(instance.key)
        if found is None:
            return None
        # No lock, which would show in a tiny call. Python switches threads at calls and loops only.
        found.used = self._hits = self._hits + 1
        self._real += real
        self._padded += padded
        return found.executable

    def for_call(self, instance: Instance, real: int, padded: int) -> Executable:
        found = self.hit(instance, real, padded)
        if found is not None:
            return found
        self.count(misses=1, real=real, padded=padded)
        return self.get(instance, self.options.may_compile)

    def get(self, instance: Instance, may_compile: bool = True) -> Executable:
        """The executable. Of several threads that miss it, one makes it."""
        if isinstance(instance, ModuleInstance):
            instance.placement.warn_if_forked()
        with self._lock:
            turn = self._making.setdefault(instance.key, threading.RLock())
        with turn:
            if found := self._memory.get(instance.key):
                return found.executable
            executable = self.counting(self._make, instance, may_compile)
            with self._lock:
                self._memory[instance.key] = _Entry(instance, executable, self._hits)
                while len(self._memory) > self.options.max_executables:
                    del self._memory[min(self._memory, key=lambda key: self._memory[key].used)]
                    self._counts["evictions"] += 1
            return executable

    def __contains__(self, instance: Instance) -> bool:
        return instance.key in self._memory

    def in_memory(self) -> list[Instance]:
        with self._lock:
            return [entry.instance for entry in self._memory.values()]

    def is_ready(self, instance: Instance) -> bool:
        """Whether getting the executable takes no compile."""
        if instance in self or not isinstance(instance, ModuleInstance):
            return instance in self
        disk = self.options.disk
        on_disk = disk is not None and _file_name(instance) in disk
        return on_disk or instance.address in self.embedded

    def clear(self) -> None:
        with self._lock:
            self._memory.clear()

    def serialized(self, instance: ModuleInstance) -> bytes:
        executable = self.get(instance)
        return self._saved(instance) or self.counting(instance.serialize, executable)

    def _make(self, instance: Instance, may_compile: bool) -> Executable:
        refusal = self.refused.get(instance.key)
        if refusal is None:
            executable = self._load(instance) or self._compile(instance, may_compile)
            budget = self.options.memory_budget
            if budget is None or executable.peak_bytes() <= budget:
                return executable
            refusal = (
                f"The bucket {instance} needs {executable.peak_bytes()} bytes, past the memory "
                f"budget of {budget}."
            )
            self.refused.put(instance.key, refusal)
        raise OverBudget(refusal, Suggestion("send smaller requests, or raise memory_budget."))

    def _saved(self, instance: ModuleInstance) -> bytes | None:
        if read := self.embedded.get(instance.address):
            return read()
        return self.options.disk.read(_file_name(instance)) if self.options.disk else None

    def _load(self, instance: Instance) -> Executable | None:
        start = time.perf_counter()
        if not isinstance(instance, ModuleInstance) or not (data := self._saved(instance)):
            return None
        try:
            executable = instance.deserialize(data)
        except storage.Unusable as error:
            self.embedded.pop(instance.address, None)
            message = f"A saved executable cannot be loaded, and is compiled afresh: {error}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            return None
        self.load_seconds = time.perf_counter() - start
        self.count(loads=1)
        return executable

    def _compile(self, instance: Instance, may_compile: bool) -> Executable:
        if not may_compile:
            raise ShapeError(
                f"No executable is ready for {instance}, and on_miss is 'error'.",
                Suggestion("call model.warmup() before serving, or save with precompile."),
            )
        start = time.perf_counter()
        executable = instance.compile()
        self.compile_seconds = time.perf_counter() - start
        if self.options.disk is not None and isinstance(instance, ModuleInstance):
            self.options.disk.write(_file_name(instance), instance.serialize(executable))
        return executable


def _file_name(instance: ModuleInstance) -> str:
    return storage.file_name(*instance.address, instance.placement.devices)
