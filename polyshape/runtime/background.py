"""One thread that compiles while calls go on.

At exit, jobs that have not started are dropped and the one under way is waited for: XLA cannot be
interrupted, and would crash if the interpreter were torn down beneath it.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Hashable

from polyshape.runtime.cache import logger

MAX_WAITING = 256


class _Worker:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._jobs: dict[Hashable, Callable[[], object]] = {}
        self._thread: threading.Thread | None = None
        self._closed = False

    def submit(self, key: Hashable, job: Callable[[], object]) -> None:
        with self._lock:
            if self._closed or len(self._jobs) >= MAX_WAITING:
                return
            self._jobs.setdefault(key, job)
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="polyshape", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # The interpreter is shutting down.
                    return
                self._thread = thread

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._closed or not self._jobs:
                    self._thread = None
                    return
                key, job = next(iter(self._jobs.items()))
            try:
                job()
            except Exception as error:
                logger.warning("A compile in the background failed: %r", error)
            with self._lock:
                del self._jobs[key]

    def wait(self) -> None:
        while (thread := self._thread) is not None:
            thread.join()

    def close(self) -> None:
        self._closed = True
        self.wait()


_worker = _Worker()
atexit.register(_worker.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.reset)

submit = _worker.submit
wait = _worker.wait
