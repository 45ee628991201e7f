"""A file's language model with a tokenizer: checks a request, and starts it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from polyshape._generator import Generator, engine_of
from polyshape._load import load
from polyshape._model import Model, method_of
from polyshape.artifact.reading import Artifact
from polyshape.generation.single import is_single
from polyshape.generation.stream import Stream
from polyshape.inputs.trees import label
from polyshape.ir.steps import MAX_BATCH
from polyshape.lowering.errors import BusyError, Error, ShapeError, SpecError, Suggestion
from polyshape.runtime.arrays.weights import Packed
from polyshape.runtime.batching.steps import AtLimit
from polyshape.runtime.method import Method
from polyshape.serving.chat import Template
from polyshape.serving.choices import Choice, Choices
from polyshape.serving.limits import MAX_SIZE, ServerOptions
from polyshape.serving.loading import load_methods
from polyshape.serving.openai import ApiError, ChatRequest, CompletionRequest, TextRequest
from polyshape.serving.pieces import Pieces
from polyshape.serving.tokenizer import Tokenizer

# Tokenizers drop some characters, so even one with short tokens is allowed this many for each.
_CHARACTERS = 32
# About what one log-probability takes in an answer.
_SCORE_BYTES = 80
# The default `max_tokens` of a chat.
_LONGEST_ANSWER = 4096


def load_text(
    path: str | os.PathLike[str], method: str | None, **options: Any
) -> tuple[list[Model], Model | None]:
    """The models of the generator, and the one for `/v2` if there is one."""
    artifact = Artifact(path)
    if {"prefill", "decode"} <= artifact.packages.keys():
        names = "prefill", "decode", artifact.choose(method or "prefill")
        models = load_methods(path, {name: artifact.packages[name] for name in names}, **options)
        return [models["prefill"], models["decode"]], models[names[-1]]
    steps = [name for name, package in artifact.packages.items() if is_single(package)]
    if method in steps or (method is None and len(steps) == 1):
        return [load(path, method=method or steps[0], **options)], None
    raise SpecError(
        "A tokenizer needs a file with one step(tokens, state) that takes any number of tokens, or "
        f"with the methods 'prefill' and 'decode'; {artifact.file.name} has "
        f"{', '.join(map(repr, artifact.packages))}.",
        Suggestion("export such a step. Of several, name one with --method."),
        Suggestion('save it with ps.save(path, {"prefill": prefill, "decode": decode}).'),
    )


def _check_prefill(prefill: Method) -> None:
    signature = prefill.package.signature
    specs = list(signature.arrays.values())
    if len(specs) == 1 and not signature.integers and jnp.issubdtype(specs[0].dtype, jnp.integer):
        *rows, _ = shape = specs[0].shape or (0, 0)
        if len(shape) <= 2 and all(size == 1 or not isinstance(size, int) for size in rows):
            with contextlib.suppress(Error):  # It is inside a pytree, or has static neighbours.
                prefill.flatten([np.zeros([1] * len(shape), specs[0].dtype)], {})
                return
    taken = ", ".join(f"{label(path)}: {signature.type_name(path)}" for path in signature.arrays)
    raise SpecError(
        "To serve text, prefill must take only the prompt's tokens, as a positional integer array "
        f"of shape (1, length) or (length,). Its arrays are {taken or 'none'}.",
        Suggestion("export a function of the tokens alone, with the weights as params=."),
    )


def _state_budget(decode: Method) -> int | None:
    """A step's peak counts the weights, the state, and scratch space that can be as large."""
    budget = decode.runner.store.options.memory_budget
    if budget is None:
        return None
    constants = decode.weights.constants
    held = [*(constants.values() if isinstance(constants, Mapping) else constants)]
    held += decode.weights.params
    weights = sum((x.array if isinstance(x, Packed) else x).nbytes for x in held)
    if budget < weights + 2:
        raise SpecError(
            f"The weights take {weights} bytes, which leaves nothing of memory_budget, {budget}.",
            Suggestion("raise it."),
        )
    return int(budget - weights) // 2


class TextModel:
    """The arguments are the server's.

    Attributes:
        engine: The generator's, which tells of its health and its counts.
    """

    def __init__(
        self,
        models: Sequence[Model],
        tokenizer: str | os.PathLike[str],
        stop_tokens: Iterable[int | str] | None,
        draft: Any,
        options: ServerOptions,
    ) -> None:
        self._prefill, self._options = method_of(models[0]), options
        self._is_single = len(models) == 1
        if not self._is_single:
            _check_prefill(self._prefill)
        self._tokens, *_ = self._prefill.package.signature.arrays.values()
        lanes, waiting = options.max_batch or MAX_BATCH, options.max_queue
        self._generator = Generator(
            *models,
            draft=draft,
            max_batch=lanes,
            max_waiting=waiting,
            memory_budget=_state_budget(method_of(models[-1])),
            prefix_cache_bytes=options.prefix_cache_bytes,
        )
        self.engine = engine_of(self._generator)
        vocabulary = self._prefill.package.variants[0].outputs[0].shape[-1]
        if not isinstance(vocabulary, int) or vocabulary - 1 > jnp.iinfo(self._tokens.dtype).max:
            raise SpecError(
                f"prefill returns {vocabulary} logits. To serve text, that must be a fixed number "
                f"of tokens, whose ids fit its {self._tokens.dtype}."
            )
        self._tokenizer = Tokenizer(tokenizer, vocabulary, stop_tokens)
        self._vocabulary, source = vocabulary, self._tokenizer.folder.template
        self._template = None if source is None else Template(source, self._tokenizer)
        limits = [method_of(model).package.signature.limits for model in models]
        exported = sum(size or 0 for each in limits for size in each.values())
        # The most tokens in a prompt and its `max_tokens` together, and in a prompt alone.
        self._max_total = options.max_size or max(MAX_SIZE, exported)
        longest = None if self._is_single else limits[0].get(str(self._tokens.shape[-1]))
        self._max_prompt = min(self._max_total, longest or self._max_total)
        # The most completions in a request, and the option that sets that.
        room = lanes + waiting
        self._max_count = min((room, "max_queue"), (options.max_rows or room, "max_rows"))

    def start(self, request: TextRequest, choices: Choices) -> None:
        """Adds to the choices, which the caller must close. It is for a thread."""
        self._check_tokens(request)
        if isinstance(request, ChatRequest):
            self._check_count(request.n)
            prompts, echoes, is_echoed = [self._encode_chat(request)], [""], False
            asked = request.max_completion_tokens, request.max_tokens
            rest = max(min(self._max_total - len(prompts[0]), _LONGEST_ANSWER), 1)
            max_tokens = next((count for count in asked if count is not None), rest)
        else:
            assert isinstance(request, CompletionRequest)
            self._check_count(len(request.prompts) * request.n)
            prompts = [self._encode(p) for p in request.prompts if not choices.is_closed]
            echoes = [self._echo(prompt) if request.echo else "" for prompt in request.prompts]
            max_tokens, is_echoed = request.max_tokens, request.echo
        scores_prompt = is_echoed and request.top is not None
        if scores_prompt and not self._is_single:
            reason = "'logprobs' with 'echo' needs a file of one step; prefill scores no prompt."
            raise ApiError(reason, "logprobs", "unsupported_parameter")
        scored = 0 if request.top is None else _SCORE_BYTES * (request.top + 1)
        size = sum(len(echo.encode()) + (4 + scored) * max_tokens for echo in echoes)
        size += scores_prompt * scored * sum(map(len, prompts))
        for tokens in prompts:
            self._check_total(len(tokens), max_tokens)
        self._options.check_result(request.n * size, "The completions could")
        ends = {
            *request.stop_token_ids,
            *(() if request.ignore_eos else self._tokenizer.stop_tokens),
        }
        options = {"max_tokens": max_tokens, "stop_tokens": ends}
        options |= {"prompt_logprobs": request.top} if scores_prompt else {}
        for tokens, echo in zip(prompts, echoes, strict=False):
            for i in range(request.n):
                if choices.is_closed:
                    return
                stream = self._stream(tokens, request.sampling(i) | options)
                pieces = Pieces(self._tokenizer, tokens[-1], request.stops, ends)
                is_scored = request.top is not None
                choices.add(
                    Choice(stream, pieces, self._tokenizer, tokens, echo, is_scored, scores_prompt)
                )

    def _check_tokens(self, request: TextRequest) -> None:
        for name in "logit_bias", "stop_token_ids":
            if (most := max(map(int, getattr(request, name)), default=0)) >= self._vocabulary:
                reason = f"{name!r} has the token {most}; the model has {self._vocabulary}."
                raise ApiError(reason, name)

    def _check_count(self, count: int) -> None:
        most, option = self._max_count
        if count > most:
            raise ShapeError(
                f"The request's prompts, times n, make more than {most} completions.",
                Suggestion(f"send smaller requests, or raise the server's {option}."),
            )

    def _check_total(self, length: int, max_tokens: int) -> None:
        if length + max_tokens > self._max_total:
            raise ApiError(
                f"The prompt's {length} tokens and max_tokens, {max_tokens}, come to "
                f"more than the server's max_size, {self._max_total}.",
                "max_tokens",
                "context_length_exceeded",
            )

    def _echo(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def _shape(self, length: int) -> tuple[int, ...]:
        return (1, length)[-len(self._tokens.shape) :]

    def _encode_chat(self, request: ChatRequest) -> list[int]:
        if (template := self._template) is None:
            raise ApiError(
                "The model has no chat template. Put its tokenizer_config.json or "
                "chat_template.jinja beside the tokenizer, or use /v1/completions."
            )
        messages = request.conversation
        self._check_characters(sum(len(x) for each in messages for x in each.values()), "messages")
        return self._tokenized(lambda: template.encode(messages), "messages")

    def _encode(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            self._check_characters(len(prompt), "prompt")
        elif len(prompt) > self._max_prompt:
            raise self._too_long(f"{len(prompt)} tokens", "prompt")
        return self._tokenized(lambda: self._tokenizer.encode(prompt), "prompt")

    def _check_characters(self, count: int, field: str) -> None:
        """A long text would keep the tokenizer busy for nothing."""
        if count > self._max_prompt * max(self._tokenizer.longest, _CHARACTERS):
            raise self._too_long(f"{count} characters", field)

    def _tokenized(self, encode: Callable[[], list[int]], field: str) -> list[int]:
        try:
            if len(tokens := encode()) > self._max_prompt:
                raise self._too_long(f"{len(tokens)} tokens", field)
            if not self._is_single:
                self._prefill.package.signature.bind([self._shape(len(tokens))])
        except ShapeError as error:
            raise ApiError(error.reason, field) from None
        return tokens

    def _too_long(self, size: str, field: str) -> ApiError:
        message = f"The prompt has {size}; this server takes up to {self._max_prompt} tokens."
        return ApiError(message, field, "context_length_exceeded")

    def _stream(self, tokens: list[int], options: Mapping[str, Any]) -> Stream:
        ids = np.array(tokens, self._tokens.dtype).reshape(self._shape(len(tokens)))
        try:
            return self._generator.stream(ids, **options)
        except BusyError:
            raise ApiError("The queue is full.", code="rate_limit_exceeded", status=429) from None
        except AtLimit as error:
            raise ApiError(error.reason, code="context_length_exceeded") from None
