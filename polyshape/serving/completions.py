"""The routes of OpenAI's completions and chat APIs."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from polyshape.serving import answers, openai
from polyshape.serving.answers import AsChat, AsCompletion, Piece, Scored, Spelling
from polyshape.serving.choices import Choice, Choices
from polyshape.serving.metrics import SECONDS, Metrics, TokenCount
from polyshape.serving.openai import ChatRequest, CompletionRequest, TextRequest
from polyshape.serving.replies import Reply, as_json, event, sized
from polyshape.serving.textmodel import TextModel


class Completions:
    """Answers for one model under `/v1`."""

    def __init__(self, name: str, model: TextModel, metrics: Metrics) -> None:
        self._name, self._model = name, model
        now = int(time.time())
        self._entry = {"id": name, "object": "model", "created": now, "owned_by": "polyshape"}
        self._tokens = TokenCount(metrics)
        self._first_token = metrics.histogram(
            "first_token_seconds", "From a request's arrival to its first token.", SECONDS
        )
        self._gap = metrics.histogram("between_tokens_seconds", "Within one choice.", SECONDS)
        self._prompt_tokens = metrics.counter("prompt_tokens", "Tokens of prompts.")
        self._cached_tokens = metrics.counter("cached_tokens", "Those that were not computed.")
        engine = model.engine
        metrics.watch("live_lanes", "Sequences that are being decoded.", lambda: engine.stats.live)
        metrics.watch("waiting_sequences", "Those with no lane yet.", lambda: engine.stats.waiting)
        metrics.watch("state_bytes", "The lanes' memory.", lambda: engine.stats.state_bytes)
        metrics.watch("cache_bytes", "That of kept prefixes.", lambda: engine.stats.cache_bytes)

    def _check_model(self, name: str | None) -> None:
        if name is not None and name != self._name:
            message = f"There is no model {name[:200]!r}; there is {self._name!r}."
            raise openai.ApiError(message, "model", "model_not_found", 404)

    async def models(self, _: Request) -> Response:
        return as_json({"object": "list", "data": [self._entry]})

    async def describe(self, request: Request) -> Response:
        self._check_model(request.path_params["model"])
        return as_json(self._entry)

    async def complete(self, body: bytes, reply: Reply) -> None:
        request = await sized(len(body), lambda: CompletionRequest.read(body))
        await self._serve(request, AsCompletion(), reply)

    async def chat(self, body: bytes, reply: Reply) -> None:
        request = await sized(len(body), lambda: ChatRequest.read(body))
        await self._serve(request, AsChat(request.stream), reply)

    async def _serve(self, request: TextRequest, spelling: Spelling, reply: Reply) -> None:
        self._check_model(request.model)
        with contextlib.closing(Choices(request.n)) as choices:
            try:
                await reply.unless_left(self._answer(request, spelling, choices, reply))
            finally:
                prompt, completion, cached = choices.usage
                self._prompt_tokens(prompt)
                self._cached_tokens(cached)
                reply.note = f" prompt={prompt} cached={cached} completion={completion}"

    async def _answer(
        self, request: TextRequest, spelling: Spelling, choices: Choices, reply: Reply
    ) -> None:
        await run_in_threadpool(self._model.start, request, choices)
        head = spelling.head(self._name) | ({"usage": None} if request.include_usage else {})

        async def follow(index: int, choice: Choice) -> Piece | None:
            pieces, is_first = [], True
            async for piece in self._pieces(choice, choices, reply.arrival):
                if not request.stream:
                    pieces.append(piece)
                    continue
                listed = [*spelling.opening(index) * is_first, spelling.choice(index, piece)]
                usage = (
                    {"usage": answers.usage(*choices.usage)} if request.has_running_usage else {}
                )
                is_first = False
                await reply.events(b"".join(event(head | usage | {"choices": [x]}) for x in listed))
            return answers.joined(pieces) if pieces else None

        def whole() -> Response:
            listed = [spelling.choice(i, piece) for i, piece in enumerate(found) if piece]
            return as_json(head | {"choices": listed})

        tasks = [asyncio.create_task(follow(*pair)) for pair in enumerate(choices.listed)]
        try:
            found = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        head["usage"] = answers.usage(*choices.usage)
        if request.stream:
            last = event(head | {"choices": []}) if request.include_usage else b""
            await reply.events(last + openai.DONE, more=False)
        else:
            await reply.whole(await run_in_threadpool(whole))

    async def _pieces(self, choice: Choice, choices: Choices, last: float) -> AsyncIterator[Piece]:
        """A choice's text as it comes. The last piece has the `finish_reason`."""
        text, pieces, stream, offset = choice.echo, choice.pieces, choice.stream, 0
        scores: list[Scored] | None = None

        async for token in stream:
            now = time.perf_counter()
            if choice.count:
                self._gap(now - last)
            else:
                scores = await run_in_threadpool(choice.echo_scores) if choice.is_scored else None
            if not choice.count and not choices.completion_tokens:
                self._first_token(now - last)
            last = now
            self._tokens.add()
            if scores is not None:
                scores.append(choice.score(token))
            choice.add(token)
            text += pieces.add(token)
            if pieces.has_stopped:
                stream.close()
            elif text:
                yield Piece(text, scores, offset, None)
                offset += sum(answers.characters(score.data) for score in scores or ())
                text, scores = "", None if scores is None else []
        if choice.is_scored and not choice.count:
            scores = await run_in_threadpool(choice.echo_scores)
        text += pieces.end()
        has_stopped = pieces.has_stopped or stream.finish_reason == "stop"
        yield Piece(text, scores, offset, "stop" if has_stopped else "length")
