"""One model behind the Open Inference Protocol's HTTP routes, and OpenAI's if it writes text."""

from __future__ import annotations

import functools
import os
import pathlib
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route

from polyshape._load import load
from polyshape._model import Model, method_of
from polyshape.inputs import fields
from polyshape.logs import logger
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.types import Array
from polyshape.runtime import warmup
from polyshape.runtime.batching import mapping
from polyshape.serving import bodies, openai
from polyshape.serving.batcher import Batcher
from polyshape.serving.completions import Completions
from polyshape.serving.keys import NeedsKey, checked_key
from polyshape.serving.limits import Limits, ServerOptions
from polyshape.serving.metrics import Metrics
from polyshape.serving.protocol import HEADER_LENGTH, Codec, Inference
from polyshape.serving.replies import Endpoint, Reply, application, as_json, sized
from polyshape.serving.textmodel import TextModel, load_text
from polyshape.version import VERSION

STUCK = "The model is stuck: one run has lasted longer than the server's timeout."
# After one run has lasted this many timeouts, the liveness probe asks for a restart.
_TIMEOUTS_TO_LIVE = 5
_COUNTERS = {
    "compiles": "Executables compiled.",
    "loads": "Executables read from the artifact or the disk cache.",
    "hits": "Runs that found their executable in memory.",
    "misses": "Runs that did not.",
    "evictions": "Executables dropped from memory.",
}
_Result = TypeVar("_Result")


def _failure(error: HTTPException) -> dict[str, str]:
    return {"error": error.detail}


def _total(models: Iterable[Model], counter: str) -> int:
    return sum(getattr(model.stats, counter) for model in models)


class Server:
    """Serves an artifact, by default under its file's stem. `app` is the ASGI application.

    Args:
        path: The artifact.
        tokenizer: A `tokenizer.json`. With it, a language model serves `/v1`.
        stop_tokens: The ids or names of those that end a completion. Default: the end of text.
        draft: "lookup", or the file of a smaller step.
        api_key: If given, every route but the probes needs it as a bearer token.
        **given: The fields of `ServerOptions`, and the options of `ps.load`. `promote` is off by
            default. With `prefill` and `decode`, `method` is what `/v2` serves, by default
            `prefill`, one request at a time.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        stop_tokens: Iterable[int | str] | None = None,
        draft: str | os.PathLike[str] | None = None,
        api_key: str | None = None,
        **given: Any,
    ) -> None:
        self.options = options = fields.read(ServerOptions, given)
        rest = {name: x for name, x in given.items() if name not in options.__struct_fields__}
        rest.setdefault("promote", False)
        self._max_batch = options.max_batch or mapping.MAX_BATCH
        self._text: TextModel | None = None
        self._offers_tensors = True
        if tokenizer is not None:
            if (served := rest.pop("method", None)) is None:
                self._max_batch = 1  # Batches of prompts would make most of the warm-up.
            models, found = load_text(path, served, **rest)
            model, self._offers_tensors = found or models[0], found is not None
            rest.pop("buckets", None)
            guesser = draft if draft is None or draft == "lookup" else load(draft, **rest)
            self._text = TextModel(models, tokenizer, stop_tokens, guesser, options)
        elif stop_tokens is not None or draft is not None:
            unused = "stop_tokens" if draft is None else "draft"
            raise SpecError(f"{unused} is for completions.", Suggestion("pass a tokenizer too."))
        else:
            models = [model := load(path, **rest)]
        self._method = method = method_of(model)
        method.runner.placement.require_running("be served")
        # A file's name need not be valid Unicode, but a label must be.
        self.name = (options.name or pathlib.Path(path).stem).encode(errors="replace").decode()
        self._codec = Codec(self.name, method.package, options.non_finite)
        self._limits = Limits(method.package, options)
        self._metrics = metrics = Metrics(self.name)
        counts = [2**i for i in range(9)]
        on_batch = metrics.histogram("batch_requests", "Requests merged into one map.", counts)
        self._batcher = Batcher(method, self._max_batch, options.max_queue, on_batch)
        for name, text in _COUNTERS.items():
            metrics.watch(f"{name}_total", text, functools.partial(_total, {*models, model}, name))
        metrics.watch("padding_waste", "The share of padding.", lambda: model.stats.padding_waste)
        metrics.watch("queued_requests", "Requests waiting.", lambda: len(self._batcher))
        self._ready = False
        self.stopping = threading.Event()
        self._under_way: set[Reply] = set()
        self.app: Any = application(self._routes(), _failure)
        if api_key is not None:
            self.app.add_middleware(NeedsKey, key=checked_key(api_key))

    def _routes(self) -> list[BaseRoute]:
        endpoint = functools.partial(
            Endpoint, self.options, self._metrics, self._why_not_ready, self._under_way
        )
        routes: list[BaseRoute] = [
            Route("/health", self._health),
            Route("/v2", self._about),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._readiness),
            Route("/metrics", self._report),
        ]
        prefixes = "/v2/models/{model}", "/v2/models/{model}/versions/{version}"
        for prefix in prefixes if self._offers_tensors else ():
            routes += [
                Route(prefix, self._metadata),
                Route(f"{prefix}/ready", self._readiness),
                Route(f"{prefix}/config", self._config),
                Route(f"{prefix}/infer", endpoint(self._infer, _failure), methods=["POST"]),
            ]
        if self._text:
            text = Completions(self.name, self._text, self._metrics)
            under_v1 = [
                Route("/completions", endpoint(text.complete, openai.failure), methods=["POST"]),
                Route("/chat/completions", endpoint(text.chat, openai.failure), methods=["POST"]),
                Route("/models", text.models),
                Route("/models/{model:path}", text.describe),
            ]
            routes.append(Mount("/v1", application(under_v1, openai.failure)))
        return routes

    def warm_up(self) -> None:
        """Compiles all that requests can need. Until it returns, the server is not ready."""
        runner = self._method.runner
        listed = None
        if self._offers_tensors:
            listed = self._unless_endless(
                "Requests", lambda: warmup.instances(runner, self._max_batch, only_map=True)
            )
        if listed:
            warmup.compile_all(runner, listed, None, self.stopping)
        if (text := self._text) and not self.stopping.is_set():
            self._unless_endless("Completions", lambda: text.engine.warm_up(None, self.stopping))
        self._ready = not self.stopping.is_set()

    def cut_short(self) -> None:
        """Ends the requests under way with an error. It is for the event loop."""
        for reply in self._under_way:
            reply.cut_short()

    def _unless_endless(self, what: str, work: Callable[[], _Result]) -> _Result | None:
        """A model with too many executables to list is served cold, if it may compile later."""
        try:
            return work()
        except SpecError as error:
            if not self._method.runner.store.options.may_compile:
                raise
            logger.warning("%s will wait for compiles, as there is no warm-up: %s", what, error)
            return None

    def _busy_seconds(self) -> list[float]:
        """How long each run that is under way has lasted."""
        stepping = self._text.engine.busy_seconds() if self._text else None
        found = self._batcher.busy_seconds(), stepping
        return [seconds for seconds in found if seconds is not None]

    @property
    def is_busy(self) -> bool:
        """Whether the model is running."""
        return bool(self._busy_seconds())

    def why_unhealthy(self, timeouts: int = 1) -> str | None:
        """The generator has died, or one run has outlasted so many timeouts."""
        if self._text and self._text.engine.why_closed:
            return self._text.engine.why_closed
        longest = max(self._busy_seconds(), default=0)
        return STUCK if longest > timeouts * self.options.timeout else None

    def _why_not_ready(self) -> str | None:
        return self.why_unhealthy() if self._ready else "The model is warming up."

    def _check_model(self, request: Request) -> None:
        name, version = (request.path_params.get(key) for key in ("model", "version"))
        if name not in (None, self.name) or version not in (None, "1"):
            asked = f"{name!r}" + (f" of version {version!r}" if version else "")
            raise HTTPException(404, f"There is no model {asked}; there is {self.name!r}.")

    async def _about(self, _: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration"]
        return as_json({"name": "polyshape", "version": VERSION, "extensions": extensions})

    async def _health(self, _: Request) -> Response:
        reason = self._why_not_ready()
        return as_json({"error": reason}, 503) if reason else as_json({"status": "ok"})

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
        return Response(self._metrics.page(), media_type="text/plain; version=0.0.4")

    async def _infer(self, body: bytes, reply: Reply) -> None:
        self._check_model(reply.request)
        headers = reply.request.headers
        length, accepted = headers.get(HEADER_LENGTH), headers.get("Accept-Encoding", "")
        inference = await sized(len(body), lambda: self._decode(body, length))
        results = await self._batcher.submit(inference.arrays)
        size = sum(x.nbytes for x in results.values())
        await reply.whole(await sized(size, lambda: self._encode(inference, results, accepted)))

    def _decode(self, body: bytes, header_length: str | None) -> Inference:
        inference = self._codec.decode(body, header_length, self._limits.check)
        self._limits.check(inference.arrays)
        return inference

    def _encode(
        self, inference: Inference, results: Mapping[str, Array], accepted: str
    ) -> Response:
        body, length = self._codec.encode(inference, results)
        body, coding = bodies.compress(body, accepted)
        headers = {HEADER_LENGTH: length, "Content-Encoding": coding}
        return Response(
            body,
            headers={key: str(value) for key, value in headers.items() if value is not None},
            media_type="application/json" if length is None else "application/octet-stream",
        )
