"""The routes of OpenAI's completions API."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from polyshape.serving import openai
from polyshape.serving.metrics import SECONDS, Metrics, TokenCount
from polyshape.serving.openai import CompletionRequest
from polyshape.serving.replies import Reply, as_json, event, sized
from polyshape.serving.textmodel import Choice, Choices, TextModel


class Completions:
    """Answers for one model under `/v1`."""

    def __init__(self, name: str, model: TextModel, metrics: Metrics) -> None:
        self._name, self._model = name, model
        now = int(time.time())
        self._entry = {"id": name, "object": "model", "created": now, "owned_by": "polyshape"}
        self._tokens = TokenCount(metrics)
        self._first_token = metrics.histogram(
            "first_token_seconds",
            "From a request's arrival to its first token.",
            [*SECONDS, 30, 60],
        )
        engine = model.engine
        metrics.watch("live_lanes", "Sequences that are being decoded.", lambda: engine.stats.live)
        metrics.watch("waiting_sequences", "Those with no lane yet.", lambda: engine.stats.waiting)
        metrics.watch("state_bytes", "The lanes' memory.", lambda: engine.stats.state_bytes)

    def _check_model(self, name: str) -> None:
        if name != self._name:
            message = f"There is no model {name[:200]!r}; there is {self._name!r}."
            raise openai.ApiError(message, "model", "model_not_found", 404)

    async def models(self, _: Request) -> Response:
        return as_json({"object": "list", "data": [self._entry]})

    async def describe(self, request: Request) -> Response:
        self._check_model(request.path_params["model"])
        return as_json(self._entry)

    async def complete(self, body: bytes, reply: Reply) -> None:
        request = await sized(len(body), lambda: openai.read(body))
        self._check_model(request.model)
        with contextlib.closing(Choices()) as choices:
            await reply.unless_left(self._answer(request, choices, reply))

    async def _answer(self, request: CompletionRequest, choices: Choices, reply: Reply) -> None:
        await run_in_threadpool(self._model.start, request, choices)
        head = openai.head(self._name) | ({"usage": None} if request.include_usage else {})

        async def follow(index: int, choice: Choice) -> dict[str, object]:
            texts = []
            async for text, reason in self._pieces(choice, choices, reply.arrival):
                if request.stream:
                    piece = openai.choice(index, text, reason)
                    await reply.events(event(head | {"choices": [piece]}))
                else:
                    texts.append(text)
            return openai.choice(index, "".join(texts), reason)

        tasks = [asyncio.create_task(follow(*pair)) for pair in enumerate(choices.listed)]
        try:
            whole = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        head["usage"] = openai.usage(choices.prompt_tokens, choices.completion_tokens)
        if request.stream:
            last = event(head | {"choices": []}) if request.include_usage else b""
            await reply.events(last + openai.DONE, more=False)
        else:
            await reply.whole(await run_in_threadpool(as_json, head | {"choices": whole}))

    async def _pieces(
        self, choice: Choice, choices: Choices, arrival: float
    ) -> AsyncIterator[tuple[str, str | None]]:
        """A choice's text as it comes. The last piece has the `finish_reason`."""
        text, pieces = choice.echo, choice.pieces
        async for token in choice.stream:
            if not choices.completion_tokens:
                self._first_token(time.perf_counter() - arrival)
            choices.completion_tokens += 1
            self._tokens.add()
            text += pieces.add(token)
            if pieces.has_stopped:
                choice.stream.close()
            elif text:
                yield text, None
                text = ""
        text += pieces.end()
        has_stopped = pieces.has_stopped or choice.stream.finish_reason == "stop"
        yield text, "stop" if has_stopped else "length"
