"""Merges the requests that arrive while the model is busy, and runs them through `map`."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
from collections.abc import Callable
from typing import Any

from polyshape.logs import logger
from polyshape.runtime.method import Method
from polyshape.runtime.ragged import Mapper


class QueueFull(Exception):
    pass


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
        self._waiting: collections.deque[tuple[list[Any], asyncio.Future[Any]]] = (
            collections.deque()
        )
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "polyshape-server")
        self._task: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    async def submit(self, arrays: list[Any]) -> Any:
        """The request's decision and outputs."""
        if len(self._waiting) >= self._max_queue:
            raise QueueFull
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((arrays, future))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        answer = await future
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _drain(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft() for _ in range(min(len(self), self._max_batch))]
            self._on_batch(len(batch))
            job = self._thread.submit(self._run, [arrays for arrays, _ in batch])
            for (_, future), answer in zip(batch, await asyncio.wrap_future(job), strict=True):
                if not future.done():
                    future.set_result(answer)

    def _run(self, requests: list[list[Any]]) -> list[Any]:
        try:
            return Mapper(self._method, self._max_batch, warm=True).run(requests)
        except Exception as error:  # It is logged, and becomes the request's 500.
            if len(requests) > 1:  # Only the request that is to blame should fail.
                return [answer for request in requests for answer in self._run([request])]
            logger.exception("A request failed")
            return [error]
