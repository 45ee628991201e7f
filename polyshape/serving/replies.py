"""What the routes of both protocols share: admission, the deadline, errors and responses."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import math
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import Receive, Scope, Send

from polyshape.inputs.fields import FieldError
from polyshape.logs import logger
from polyshape.lowering.errors import CheckError, Error, ShapeError
from polyshape.serving import bodies
from polyshape.serving.limits import ServerOptions
from polyshape.serving.metrics import Metrics

# The status in the metrics of a request whose client has left, as in nginx.
_LEFT = 499
# A client that has stopped reading has so many seconds to take the error that ends its stream.
LAST_WORD = 5
# Work on fewer bytes than this is quicker done on the event loop than handed to a thread.
_INLINE_BYTES = 2**16
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

requests_logger = logger.getChild("requests")
# A protocol's JSON for an error.
ErrorForm = Callable[[HTTPException], object]
_Result = TypeVar("_Result")


def as_json(content: object, code: int = 200) -> Response:
    return Response(json.dumps(content), code, media_type="application/json")


def event(content: object) -> bytes:
    """It is all ASCII, so no client can take a character for the end of a line."""
    return f"data: {json.dumps(content)}\n\n".encode()


async def sized(size: int, work: Callable[[], _Result]) -> _Result:
    """Does work on so many bytes, in a thread if they are many."""
    return work() if size < _INLINE_BYTES else await run_in_threadpool(work)


def log_request(scope: Scope, status: int, note: str = "") -> None:
    """One line, with nothing of the body, the headers or the query."""
    path = urllib.parse.quote(scope["path"][:200], errors="replace")
    requests_logger.info("%s %s %d%s", scope["method"], path, status, note)


def _as_http(error: Exception) -> HTTPException:
    """A request's error with its status. One that is the server's fault is logged."""
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, ShapeError | CheckError | FieldError):
        return HTTPException(400, str(error))
    logger.error("A request failed: %r", error)
    reason = error.reason if isinstance(error, Error) else type(error).__name__
    return HTTPException(500, f"The server failed: {reason}")


def _failure(error: HTTPException, form: ErrorForm) -> Response:
    response = as_json(form(error), error.status_code)
    response.headers.update(error.headers or {})
    if error.status_code in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


def application(routes: Sequence[BaseRoute], form: ErrorForm) -> Starlette:
    async def refuse(_: Request, error: Exception) -> Response:
        return _failure(_as_http(error), form)

    return Starlette(routes=routes, exception_handlers={HTTPException: refuse})


class Reply:
    """One response. A stream's status waits for its first event, so early errors get their own.

    Attributes:
        deadline: For the answer, or for a stream's next event.
        note: What the log says of it beside its status.
        is_cut_short: Whether the server has stopped waiting for it.
    """

    def __init__(self, request: Request, send: Send, timeout: float) -> None:
        self.request, self._send = request, send
        self._timeout = None if timeout == math.inf else timeout
        self.deadline = asyncio.timeout(self._timeout)
        self.note, self.is_cut_short = "", False
        self.arrival = time.perf_counter()
        self._is_streaming = self._is_over = False
        self._sending = asyncio.Lock()

    async def whole(self, response: Response) -> None:
        self._is_over = True
        await response(self.request.scope, self.request.receive, self._send)

    async def events(self, data: bytes, more: bool = True) -> None:
        async with self._sending:
            if not self._is_streaming:
                self._is_streaming = True
                start = {"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS}
                await self._send(start)
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
            self._is_over = not more
            if more and self._timeout and not (self.is_cut_short or self.deadline.expired()):
                self.deadline.reschedule(asyncio.get_running_loop().time() + self._timeout)

    def cut_short(self) -> None:
        if not self.deadline.expired():
            self.is_cut_short = True
            self.deadline.reschedule(0)

    async def fail(self, error: HTTPException, form: ErrorForm) -> None:
        if self._is_over:
            return
        if not self._is_streaming:
            await self.whole(_failure(error, form))
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_WORD):
                await self.events(event(form(error)), more=False)

    async def unless_left(self, work: Awaitable[None]) -> None:
        """Does the work, until the client leaves."""

        async def leaves() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass

        working, leaving = tasks = asyncio.ensure_future(work), asyncio.create_task(leaves())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                leaving.result()
                self._is_over = True
                raise HTTPException(_LEFT, "The client has left.")
            working.result()
        finally:
            for task in tasks:
                task.cancel()


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """A route that runs the model. It admits a request, gives it a deadline, and counts it.

    Attributes:
        under_way: The replies of all endpoints that are within their deadlines.
        answer: Gets the decompressed body, and sends the reply.
    """

    options: ServerOptions
    metrics: Metrics
    why_not_ready: Callable[[], str | None]
    under_way: set[Reply]
    answer: Callable[[bytes, Reply], Awaitable[None]]
    form: ErrorForm

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, status = Reply(Request(scope, receive), send, self.options.timeout), _LEFT
        try:
            await self._in_time(reply)
            status = 200
        except Exception as error:  # The client gets it, and the log does if it is our fault.
            failure = _as_http(error)
            status = failure.status_code
            await reply.fail(failure, self.form)
        finally:
            self.metrics.request(status, seconds := time.perf_counter() - reply.arrival)
            log_request(scope, status, f" {seconds:.3f}s{reply.note}")

    async def _in_time(self, reply: Reply) -> None:
        seconds = self.options.timeout
        try:
            async with reply.deadline:
                self.under_way.add(reply)
                try:
                    await self.answer(await self._admit(reply.request), reply)
                finally:
                    self.under_way.discard(reply)
        except TimeoutError:
            if reply.is_cut_short:
                raise HTTPException(503, "The server is shutting down.") from None
            raise HTTPException(
                504,
                f"The request was not answered within {seconds:g} seconds. Send a smaller "
                "one, or raise the server's timeout.",
            ) from None

    async def _admit(self, request: Request) -> bytes:
        limit = self.options.max_body_bytes
        body = await bodies.read(request, limit)
        if reason := self.why_not_ready():
            raise HTTPException(503, reason)
        if encoding := request.headers.get("Content-Encoding"):
            return await run_in_threadpool(bodies.decompress, body, encoding, limit)
        return body
