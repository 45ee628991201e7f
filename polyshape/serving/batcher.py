"""Merges the requests that arrive while the model is busy, and runs them through `map`."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import dataclasses
import time
from collections.abc import Callable

from starlette.exceptions import HTTPException

from polyshape.logs import logger
from polyshape.lowering.errors import Error
from polyshape.lowering.types import Array
from polyshape.runtime.batching.mapping import Mapper
from polyshape.runtime.method import Method
from polyshape.serving import tensors

_Answer = dict[str, Array] | Exception


class _Cancelled(Exception):
    """A request of the batch under way is no longer waited for."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Queued:
    arrays: list[Array]
    future: asyncio.Future[_Answer]


class Batcher:
    """Used from one event loop. It never waits for a batch to fill, so a lone request is not late.

    Args:
        method: The model.
        max_batch: The most requests in one `map`.
        max_queue: The most that may wait for one.
        on_batch: Told the size of each.
    """

    def __init__(
        self, method: Method, max_batch: int, max_queue: int, on_batch: Callable[[int], None]
    ) -> None:
        self._method = method
        self._max_batch = max_batch
        self._max_queue = max_queue
        self._on_batch = on_batch
        self._waiting: collections.deque[_Queued] = collections.deque()
        self._started: float | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "polyshape-server")
        self._task: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    def busy_seconds(self) -> float | None:
        """How long the batch under way has run, if there is one."""
        started = self._started
        return None if started is None else time.monotonic() - started

    async def submit(self, arrays: list[Array]) -> dict[str, Array]:
        """The request's results by name. Cancelling this drops what is left of its work."""
        if len(self._waiting) >= self._max_queue:
            raise HTTPException(503, "The queue is full.")
        call = _Queued(arrays, asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        try:
            answer = await call.future
        except asyncio.CancelledError:
            if call in self._waiting:
                self._waiting.remove(call)
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _drain(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft() for _ in range(min(len(self), self._max_batch))]
            self._on_batch(len(batch))
            answers = await asyncio.wrap_future(self._thread.submit(self._timed, batch))
            for call, answer in answers.items():
                if not call.future.done():
                    call.future.set_result(answer)

    def _timed(self, calls: list[_Queued]) -> dict[_Queued, _Answer]:
        self._started = time.monotonic()
        try:
            return self._run(calls)
        finally:
            self._started = None

    def _run(self, calls: list[_Queued]) -> dict[_Queued, _Answer]:
        """The answers of those calls that are still waited for."""
        while calls := [call for call in calls if not call.future.cancelled()]:
            try:
                return self._map(calls)
            except _Cancelled:  # The others start again, without it.
                continue
            except Exception as error:  # It is logged, and becomes the request's 500.
                if len(calls) > 1:  # Only the request that is to blame should fail.
                    return {c: answer for call in calls for c, answer in self._run([call]).items()}
                logger.exception("A request failed")
                return {calls[0]: error}
        return {}

    def _map(self, calls: list[_Queued]) -> dict[_Queued, _Answer]:
        def check() -> None:
            if any(call.future.cancelled() for call in calls):
                raise _Cancelled

        answers = Mapper(self._method, self._max_batch, True, check).run([c.arrays for c in calls])
        # Fetching results waits for the device, which the event loop must never do.
        return {
            call: a if isinstance(a, Error) else tensors.results(a[0].variant, a[1])
            for call, a in zip(calls, answers, strict=True)
        }
