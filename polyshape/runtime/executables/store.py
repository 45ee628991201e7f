"""Where executables come from: memory, the artifact, the disk cache, or a compile."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import inspect
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any, TypeAlias, TypeVar

import jax

from polyshape.inputs.options import Options
from polyshape.kernels import library
from polyshape.lowering import compat
from polyshape.lowering.errors import ArtifactError, Error, FallbackWarning, ShapeError, Suggestion
from polyshape.runtime.arrays.resizing import Trips
from polyshape.runtime.executables import storage
from polyshape.runtime.executables.disk import DiskCache
from polyshape.runtime.executables.instance import Address, Executable, Instance, ModuleInstance
from polyshape.tables import Table

# The executables in an artifact, each as a function that reads its bytes.
Embedded: TypeAlias = Mapping[Address, Callable[[], bytes]]
_MAX_AHEAD = 16
_CACHE_HIT_EVENT = "/jax/compilation_cache/cache_retrieval_time_sec"
_T = TypeVar("_T")
_OURS = (compat.JAX_ROOT, compat.PACKAGE_ROOT, contextlib.__file__)


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts since a model or a `ps.jit` function was made.

    Attributes:
        compiles: XLA compiles, by calls or by `warmup`.
        loads: Executables read instead: from the artifact, `cache_dir` or JAX's persistent cache.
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


@dataclasses.dataclass(slots=True)
class _Entry:
    """An executable in memory. `used` is what the count of hits was at its last use."""

    instance: Instance
    executable: Executable
    used: int


class OverBudget(ShapeError):
    """An executable needs more memory than allowed."""


_charged: contextvars.ContextVar[Store | None] = contextvars.ContextVar("charged", default=None)
_was_cached = contextvars.ContextVar("was_cached", default=False)


def _on_event(event: str, *_: object, **__: object) -> None:
    """Counts a compile, unless it is for code of the user's that JAX called, such as a callback."""
    store = _charged.get()
    if event == _CACHE_HIT_EVENT:  # JAX goes on to report it as a compile.
        _was_cached.set(True)
    if event != compat.COMPILE_EVENT:
        return
    kind = "loads" if _was_cached.get() else "compiles"
    _was_cached.set(False)
    if store is None:
        return
    in_users_code = False
    for frame, _line in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if frame.f_code is Store.counting.__code__:
            break
        if in_users_code and file.startswith(compat.JAX_ROOT):
            return
        in_users_code |= not file.startswith(_OURS)
    store.count(**{kind: 1})


class Store:
    """The executables of one model, by content. A compile holds up only the threads that need it.

    Attributes:
        changes: How many executables it has taken into memory.
        trips: They decide when padding and cropping on an accelerator get executables too.
        refused: By key, why an executable is past the memory budget.
    """

    def __init__(self, options: Options, embedded: Embedded | None = None) -> None:
        self.options = options
        self.embedded = dict(embedded or {})
        self.changes = 0
        self.trips = Trips(options.may_compile)
        folder = options.cache_dir
        self._disk = None if folder is None else DiskCache(folder, options.max_cache_bytes)
        self._ahead: Table[Hashable, Executable | None] = Table(_MAX_AHEAD)
        self._worker = threading.Lock()
        self.refused: Table[Hashable, str] = Table()
        self._lock = threading.Lock()
        self._memory: dict[Hashable, _Entry] = {}
        self._hits = self._real = self._padded = 0
        self._making: MutableMapping[Hashable, threading.RLock] = weakref.WeakValueDictionary()
        self._counts: dict[str, int] = collections.defaultdict(int)
        weakref.finalize(self, library.trim_workspace).atexit = False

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

    def for_call(self, instance: Instance, real: int) -> Executable:
        """The executable, for a call whose dynamic arguments have this many real elements."""
        # No lock, which would show in a tiny call. Python switches threads at calls and loops only.
        self._real += real
        self._padded += instance.elements
        found = self._memory.get(instance.key)
        if found is None:
            self.count(misses=1)
            return self.get(instance, self.options.may_compile)
        found.used = self._hits = self._hits + 1
        return found.executable

    def get(self, instance: Instance, may_compile: bool = True) -> Executable:
        """The executable. Of several threads that miss it, one makes it."""
        if isinstance(instance, ModuleInstance):
            instance.placement.warn_if_forked()
        with self._turn(instance):
            if found := self._memory.get(instance.key):
                return found.executable
            executable = self._ahead.get(instance.key)
            executable = executable or self.counting(self._make, instance, may_compile)
            self._ahead.discard(instance.key)
            with self._lock:
                self._memory[instance.key] = _Entry(instance, executable, self._hits)
                self.changes += 1
                while len(self._memory) > self.options.max_executables:
                    del self._memory[min(self._memory, key=lambda key: self._memory[key].used)]
                    self._counts["evictions"] += 1
            return executable

    def _turn(self, instance: Instance) -> threading.RLock:
        with self._lock:
            return self._making.setdefault(instance.key, threading.RLock())

    def start(self, instance: Instance) -> None:
        """Has a thread make the executable for a later `get`, unless it is busy with another.

        Nothing else shows when it is done. The exit waits for it, as XLA cannot be interrupted.
        """

        def make() -> None:
            with contextlib.ExitStack() as stack, self._turn(instance):
                stack.callback(self._worker.release)
                with contextlib.suppress(Error, jax.errors.JaxRuntimeError):  # `get` reports them.
                    if instance.key not in self._memory:
                        self._ahead.put(instance.key, self.counting(self._make, instance, True))

        is_new = instance.key not in self._ahead and threading.main_thread().is_alive()
        if is_new and self._worker.acquire(blocking=False):
            self._ahead.put(instance.key, None)
            threading.Thread(target=make, name="polyshape-compile", daemon=False).start()

    def in_memory(self) -> list[Instance]:
        with self._lock:
            return [entry.instance for entry in self._memory.values()]

    def holds(self, instance: Instance) -> bool:
        """Whether the executable is in memory or in the artifact."""
        is_saved = isinstance(instance, ModuleInstance) and instance.address in self.embedded
        return is_saved or instance.key in self._memory

    def is_ready(self, instance: Instance) -> bool:
        """Whether getting the executable takes no compile."""
        if self._disk is None or not isinstance(instance, ModuleInstance):
            return self.holds(instance)
        return self.holds(instance) or _file_name(instance) in self._disk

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
        return self._disk.read(_file_name(instance)) if self._disk else None

    def _load(self, instance: Instance) -> Executable | None:
        if not isinstance(instance, ModuleInstance):
            return None
        try:
            if not (data := self._saved(instance)):
                return None
            executable = instance.deserialize(data)
        except (storage.Unusable, ArtifactError) as error:  # The file may have been overwritten.
            self.embedded.pop(instance.address, None)
            why = error.reason if isinstance(error, ArtifactError) else error
            message = f"A saved executable cannot be loaded, and is compiled afresh: {why}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            return None
        self.count(loads=1)
        return executable

    def _compile(self, instance: Instance, may_compile: bool) -> Executable:
        if not may_compile:
            raise ShapeError(
                f"No executable is ready for {instance}, and on_miss is 'error'.",
                Suggestion("call model.warmup() before serving, or save with precompile."),
            )
        executable = instance.compile()
        if self._disk is not None and isinstance(instance, ModuleInstance):
            self._disk.write(_file_name(instance), instance.serialize(executable))
        return executable


def _file_name(instance: ModuleInstance) -> str:
    return storage.file_name(*instance.address, instance.placement.devices)
