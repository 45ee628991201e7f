"""One thread that compiles while calls go on.

A compile takes the cores that calls need. So while calls keep coming, the thread rests between
jobs, and it always takes the job that has been missed the most.

At exit, jobs that have not started are dropped and the one under way is waited for: XLA cannot be
interrupted, and would crash if the interpreter were torn down beneath it.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Hashable

from polyshape.runtime.cache import logger

MAX_WAITING = 256
# While calls keep coming, a job is followed by a rest this many times as long.
_REST = 4
# Calls have stopped coming once there has been none for this long.
_IDLE_SECONDS = 0.05


class Worker:
    """Attributes:
    busy_until: When the last call ended, by `time.perf_counter`; infinity during one.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.busy_until = 0.0
        self._lock = threading.Lock()
        self._jobs: dict[Hashable, tuple[Callable[[], object], float]] = {}
        self._thread: threading.Thread | None = None
        self._rest_until = 0.0
        self._closed = False

    def submit(self, key: Hashable, job: Callable[[], object], worth: float) -> None:
        """Adds a job, or adds to its worth."""
        with self._lock:
            if self._closed or (len(self._jobs) >= MAX_WAITING and key not in self._jobs):
                return
            self._jobs[key] = job, worth + self._jobs.get(key, (job, 0))[1]
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="polyshape", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # The interpreter is shutting down.
                    return
                self._thread = thread

    def _is_resting(self) -> bool:
        return time.perf_counter() < min(self._rest_until, self.busy_until + _IDLE_SECONDS)

    def _work(self) -> None:
        while True:
            while self._jobs and not self._closed and self._is_resting():
                time.sleep(_IDLE_SECONDS / 2)
            with self._lock:
                if self._closed or not self._jobs:
                    self._thread = None
                    return
                key, (job, _) = max(self._jobs.items(), key=lambda item: item[1][1])
            start = time.perf_counter()
            try:
                job()
            except Exception as error:
                logger.warning("A compile in the background failed: %r", error)
            end = time.perf_counter()
            self._rest_until = end + _REST * (end - start)
            with self._lock:
                del self._jobs[key]

    def wait(self) -> None:
        while (thread := self._thread) is not None:
            thread.join()

    def close(self) -> None:
        self._closed = True
        self.wait()


worker = Worker()
atexit.register(worker.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=worker.reset)
