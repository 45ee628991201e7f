"""A thread that compiles for one model while its calls go on.

A compile takes the cores that calls need. So while calls keep coming, the thread rests between
jobs, and it always takes the job that has been missed the most.

At exit, jobs that have not started are dropped and the one under way is waited for: XLA cannot be
interrupted, and would crash if the interpreter were torn down beneath it.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator

MAX_WAITING = 256
# While calls keep coming, a job is followed by a rest this many times as long.
_REST = 4
# Calls have stopped coming once there has been none for this long.
_IDLE_SECONDS = 0.05


class Worker:
    """A queue of jobs, with a thread for as long as it is not empty."""

    def __init__(self) -> None:
        self.reset()
        _workers.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._jobs: dict[Hashable, tuple[Callable[[], object], float]] = {}
        self._thread: threading.Thread | None = None
        self._busy_until = 0.0
        self._rest_until = 0.0

    @contextlib.contextmanager
    def call_under_way(self) -> Iterator[None]:
        self._busy_until = math.inf
        try:
            yield
        finally:
            self._busy_until = time.perf_counter()

    def submit(self, key: Hashable, job: Callable[[], object], worth: float) -> None:
        """Adds a job, or adds to its worth."""
        with self._lock:
            if len(self._jobs) < MAX_WAITING or key in self._jobs:
                self._jobs[key] = job, worth + self._jobs.get(key, (job, 0))[1]
                self._start()

    def _start(self) -> None:
        if self._thread is None and self._jobs and not _exiting.is_set():
            thread = threading.Thread(target=self._do_one, name="polyshape", daemon=True)
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                thread.start()
                self._thread = thread

    def _do_one(self) -> None:
        """Each job has its own thread. If one raises, Python reports it and the rest go on."""
        while time.perf_counter() < min(self._rest_until, self._busy_until + _IDLE_SECONDS):
            if _exiting.wait(_IDLE_SECONDS / 2):
                break
        with self._lock:
            key, (job, _) = max(self._jobs.items(), key=lambda item: item[1][1])
        start = time.perf_counter()
        try:
            if not _exiting.is_set():
                job()
        finally:
            end = time.perf_counter()
            with self._lock:
                del self._jobs[key]
                self._rest_until, self._thread = end + _REST * (end - start), None
                self._start()

    def wait(self) -> None:
        while True:
            with self._lock:
                thread = self._thread
            if thread is None:
                return
            thread.join()


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()
_exiting = threading.Event()


def wait() -> None:
    """Returns once no model has anything left to compile."""
    for worker in list(_workers):
        worker.wait()


@atexit.register
def _exit() -> None:
    _exiting.set()
    wait()


def _after_fork() -> None:
    for worker in _workers:
        worker.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
