"""One model behind the Open Inference Protocol's HTTP routes, and OpenAI's if it writes text."""

from __future__ import annotations

import os
import pathlib
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route

from polyshape._load import load
from polyshape._model import method_of
from polyshape.bucketing.policies import checked_int
from polyshape.inputs.options import check_positive
from polyshape.ir import steps
from polyshape.logs import logger
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.runtime import warmup
from polyshape.runtime.batching import mapping
from polyshape.serving import bodies
from polyshape.serving.batcher import Batcher, QueueFull
from polyshape.serving.completions import Completions
from polyshape.serving.limits import Limits, TextLimits
from polyshape.serving.metrics import Metrics
from polyshape.serving.protocol import HEADER_LENGTH, Codec, Inference
from polyshape.serving.replies import as_http, as_json, deadline
from polyshape.serving.textmodel import TextModel, load_methods
from polyshape.version import VERSION

MAX_QUEUE = 256
MAX_BODY_BYTES = 64 * 2**20
TIMEOUT = 60.0
STUCK = "The model is stuck: one run has lasted longer than the server's timeout."
# After one run has lasted this many timeouts, the liveness probe asks for a restart.
_TIMEOUTS_TO_LIVE = 5
# Work on fewer bytes than this is quicker done on the event loop than handed to a thread.
_INLINE_BYTES = 2**16

Handler = Callable[[Request], Awaitable[Response]]


def _failure(error: Exception) -> Response:
    refusal = as_http(error)
    return as_json({"error": refusal.detail}, refusal.status_code, refusal.headers)


async def _sized(size: int, fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args) if size < _INLINE_BYTES else await run_in_threadpool(fn, *args)


class Server:
    """Serves an artifact under its file's stem. `app` is the ASGI application.

    Args:
        path: The artifact.
        tokenizer: A `tokenizer.json`. With it, `prefill` and `decode` serve `/v1/completions`.
        stop_tokens: The ids or names of those that end a completion. Default: the end of text.
        max_batch: The most requests that are merged (32), and sequences decoded at once (16).
        max_queue: The most that may wait. More get a 503, or a 429 for completions.
        max_body_bytes: The limit on a request's body, before and after decompression.
        max_size: As in `Limits`, and so are `max_rows` and `max_result_bytes`.
        timeout: The seconds after which a request gets a 504, and a run counts as stuck.
        non_finite: "string" puts NaN and the infinities in quotes, as strict JSON parsers need.
        **options: Those of `ps.load`. `promote` is off by default. With a tokenizer, `method`
            is what `/v2` serves, by default `prefill`, one request at a time.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        stop_tokens: Iterable[int | str] | None = None,
        max_batch: int | None = None,
        max_queue: int = MAX_QUEUE,
        max_body_bytes: int = MAX_BODY_BYTES,
        max_size: int | None = None,
        max_rows: int | None = None,
        max_result_bytes: int | None = None,
        timeout: float = TIMEOUT,
        non_finite: str = "literal",
        **options: Any,
    ) -> None:
        self._max_batch, lanes = mapping.MAX_BATCH, steps.MAX_BATCH
        if max_batch is not None:
            self._max_batch = lanes = checked_int(max_batch, "max_batch", 1)
        self._limit = checked_int(max_body_bytes, "max_body_bytes", 1)
        checked_int(max_queue, "max_queue", 1)
        check_positive("timeout", timeout, "seconds")
        self._timeout = timeout
        options = {"promote": False, **options}
        if tokenizer is not None:
            served = options.pop("method", None)
            if served is None:  # Batches of prompts would make most of the warm-up, for little use.
                served, self._max_batch = "prefill", 1
            models = load_methods(path, served, **options)
            models = {served: models[served], **models}
        elif stop_tokens is not None:
            raise SpecError("stop_tokens is for completions.", Suggestion("pass a tokenizer too."))
        else:
            models = {"": load(path, **options)}
        self._method = method = method_of(next(iter(models.values())))
        # A file's name need not be valid Unicode, but a label must be.
        self.name = pathlib.Path(path).stem.encode(errors="replace").decode()
        self._codec = Codec(self.name, method.package, non_finite)
        self._limits = Limits(method.package, max_size, max_rows, max_result_bytes)
        self._metrics = Metrics(
            self.name, lambda: [m.stats for m in models.values()], lambda: len(self._batcher)
        )
        self._batcher: Batcher = Batcher(
            method, self._max_batch, max_queue, self._metrics.batch.observe
        )
        self._ready = False
        self.stopping = threading.Event()
        routes: list[BaseRoute] = [
            Route("/v2", self._about),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._readiness),
            Route("/metrics", self._report),
        ]
        for prefix in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            routes += [
                Route(prefix, self._metadata),
                Route(f"{prefix}/ready", self._readiness),
                Route(f"{prefix}/config", self._config),
                Route(f"{prefix}/infer", self._endpoint(self._infer), methods=["POST"]),
            ]
        self._text: TextModel | None = None
        if tokenizer is not None:
            pair = models["prefill"], models["decode"]
            first, step = (method_of(model).package for model in pair)
            limits = TextLimits(
                first, step, lanes + max_queue, max_size, max_rows, max_result_bytes
            )
            self._text = TextModel(*pair, tokenizer, stop_tokens, limits, lanes, max_queue)
            completions = Completions(
                self.name, self._text, self._metrics, self._check_ready, self._limit, timeout
            )
            routes.append(Mount("/v1", completions.app))
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: self._refuse})

    def warm_up(self) -> None:
        """Compiles all that requests can need. Until it returns, the server is not ready."""
        runner = self._method.runner
        try:
            listed = warmup.instances(runner, self._max_batch, only_map=True)
        except SpecError as error:
            if not runner.store.options.may_compile:
                raise
            logger.warning("There is no warm-up, so requests will wait for compiles: %s", error)
        else:
            warmup.compile_all(runner, listed, True, self.stopping)
        if self._text and not self.stopping.is_set():
            self._text.warm_up(self.stopping)
        self._ready = not self.stopping.is_set()

    def _busy_seconds(self) -> list[float]:
        """How long each run that is under way has lasted."""
        workers: list[Any] = [self._batcher, self._text.engine] if self._text else [self._batcher]
        found = (worker.busy_seconds() for worker in workers)
        return [seconds for seconds in found if seconds is not None]

    @property
    def is_busy(self) -> bool:
        """Whether the model is running."""
        return bool(self._busy_seconds())

    def why_unhealthy(self, timeouts: int = 1) -> str | None:
        """The generator has died, or one run has outlasted so many timeouts."""
        if self._text and self._text.engine.why_closed:
            return self._text.engine.why_closed
        return STUCK if max(self._busy_seconds(), default=0) > timeouts * self._timeout else None

    def _why_not_ready(self) -> str | None:
        return self.why_unhealthy() if self._ready else "The model is warming up."

    def _check_ready(self) -> None:
        if reason := self._why_not_ready():
            raise HTTPException(503, reason, {"Retry-After": "1"})

    def _endpoint(self, handler: Handler) -> Handler:
        """Gives a route that runs the model its deadline, its JSON errors and its metrics."""

        async def endpoint(request: Request) -> Response:
            start = time.perf_counter()
            try:
                async with deadline(self._timeout):
                    response = await handler(request)
            except Exception as error:
                response = _failure(error)
            self._metrics.request(response.status_code, time.perf_counter() - start)
            return response

        return endpoint

    def _check_model(self, request: Request) -> None:
        name, version = (request.path_params.get(key) for key in ("model", "version"))
        if name not in (None, self.name) or version not in (None, "1"):
            asked = f"{name!r}" + (f" of version {version!r}" if version else "")
            raise HTTPException(404, f"There is no model {asked}; there is {self.name!r}.")

    async def _refuse(self, _: Request, error: Exception) -> Response:
        return _failure(error)

    async def _about(self, _: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration"]
        return as_json({"name": "polyshape", "version": VERSION, "extensions": extensions})

    async def _live(self, _: Request) -> Response:
        if reason := self.why_unhealthy(_TIMEOUTS_TO_LIVE):
            return as_json({"live": False, "error": reason}, 400)
        return as_json({"live": True})

    async def _readiness(self, request: Request) -> Response:
        self._check_model(request)
        if reason := self._why_not_ready():  # The protocol has a 4xx status stand for false.
            return as_json({"name": self.name, "ready": False, "error": reason}, 400)
        return as_json({"name": self.name, "ready": True})

    async def _config(self, request: Request) -> Response:
        self._check_model(request)
        return as_json(self._codec.config)

    async def _metadata(self, request: Request) -> Response:
        self._check_model(request)
        return as_json(self._codec.metadata)

    async def _report(self, _: Request) -> Response:
        text, media_type = self._metrics.page()
        return Response(text, media_type=media_type)

    async def _infer(self, request: Request) -> Response:
        body, headers = await bodies.read(request, self._limit), request.headers
        self._check_model(request)
        self._check_ready()
        encoding = headers.get("Content-Encoding", "")
        size = self._limit if encoding else len(body)
        inference = await _sized(size, self._decode, body, encoding, headers.get(HEADER_LENGTH))
        try:
            results = await self._batcher.submit(inference.arrays)
        except QueueFull:
            raise HTTPException(503, "The queue is full.", {"Retry-After": "1"}) from None
        size = sum(x.nbytes for x in results.values())
        response: Response = await _sized(
            size, self._encode, inference, results, headers.get("Accept-Encoding", "")
        )
        return response

    def _decode(self, body: bytes, encoding: str, header_length: str | None) -> Inference:
        body = bodies.decompress(body, encoding, self._limit)
        inference = self._codec.decode(body, header_length, self._limits.check)
        self._limits.check(inference.arrays)
        return inference

    def _encode(self, inference: Inference, results: Mapping[str, Any], accepted: str) -> Response:
        body, length = self._codec.encode(inference, results)
        body, coding = bodies.compress(body, accepted)
        headers = {HEADER_LENGTH: length, "Content-Encoding": coding}
        return Response(
            body,
            headers={key: str(value) for key, value in headers.items() if value is not None},
            media_type="application/json" if length is None else "application/octet-stream",
        )
