"""A file's `prefill` and `decode` with a tokenizer: checks a request, and starts it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from polyshape._generator import Generator, engine_of
from polyshape._model import Model, method_of
from polyshape.artifact.reading import Artifact
from polyshape.generation.stream import Stream
from polyshape.inputs.trees import label
from polyshape.ir.steps import MAX_BATCH
from polyshape.lowering.errors import BusyError, Error, ShapeError, SpecError, Suggestion
from polyshape.runtime.arrays.weights import Packed
from polyshape.runtime.method import Method
from polyshape.serving.limits import MAX_SIZE, ServerOptions
from polyshape.serving.loading import load_methods
from polyshape.serving.openai import ApiError, CompletionRequest
from polyshape.serving.pieces import Pieces
from polyshape.serving.tokenizer import Tokenizer

# Tokenizers drop some characters, so even one with short tokens is allowed this many for each.
_CHARACTERS = 32


def load_pair(path: str | os.PathLike[str], method: str, **options: Any) -> dict[str, Model]:
    """`prefill` and `decode`, and `method` too."""
    artifact = Artifact(path)
    if not {"prefill", "decode"} <= artifact.packages.keys():
        raise SpecError(
            "A tokenizer needs a file with the methods 'prefill' and 'decode'; "
            f"{artifact.file.name} has {', '.join(map(repr, artifact.packages))}.",
            Suggestion('save it with ps.save(path, {"prefill": prefill, "decode": decode}).'),
        )
    names = "prefill", "decode", artifact.choose(method)
    return load_methods(path, {name: artifact.packages[name] for name in names}, **options)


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


@dataclasses.dataclass(eq=False)
class Choice:
    """One of a request's completions. `echo` goes before its text."""

    stream: Stream
    pieces: Pieces
    echo: str


class Choices:
    """Those of a request. Closing them frees their slots, even while a thread still adds some."""

    def __init__(self) -> None:
        self.listed: list[Choice] = []
        self.prompt_tokens = self.completion_tokens = 0
        self.is_closed = False

    def add(self, choice: Choice) -> None:
        self.listed.append(choice)
        if self.is_closed:
            choice.stream.close()

    def close(self) -> None:
        self.is_closed = True
        for choice in self.listed:
            choice.stream.close()


class TextModel:
    """The arguments are the server's.

    Attributes:
        engine: The generator's, which tells of its health and its counts.
    """

    def __init__(
        self,
        prefill: Model,
        decode: Model,
        tokenizer: str | os.PathLike[str],
        stop_tokens: Iterable[int | str] | None,
        options: ServerOptions,
    ) -> None:
        self._prefill, self._options = method_of(prefill), options
        _check_prefill(self._prefill)
        (self._tokens,) = self._prefill.package.signature.arrays.values()
        budget = _state_budget(method_of(decode))
        lanes, waiting = options.max_batch or MAX_BATCH, options.max_queue
        self._generator = Generator(
            prefill, decode, max_batch=lanes, max_waiting=waiting, memory_budget=budget
        )
        self.engine = engine_of(self._generator)
        vocabulary = self._prefill.package.variants[0].outputs[0].shape[-1]
        if not isinstance(vocabulary, int) or vocabulary - 1 > jnp.iinfo(self._tokens.dtype).max:
            raise SpecError(
                f"prefill returns {vocabulary} logits. To serve text, that must be a fixed number "
                f"of tokens, whose ids fit its {self._tokens.dtype}."
            )
        self._tokenizer = Tokenizer(tokenizer, vocabulary, stop_tokens)
        first, step = (method_of(model).package.signature.limits for model in (prefill, decode))
        exported = sum(filter(None, [*first.values(), *step.values()]))
        # The most tokens in a prompt and its `max_tokens` together, and in a prompt alone.
        self._max_total = options.max_size or max(MAX_SIZE, exported)
        longest = first.get(str(self._tokens.shape[-1]))
        self._max_prompt = min(self._max_total, longest or self._max_total)
        # The most completions in a request, and the option that sets that.
        room = lanes + waiting
        self._max_count = min((room, "max_queue"), (options.max_rows or room, "max_rows"))

    def start(self, request: CompletionRequest, choices: Choices) -> None:
        """Adds to the choices, which the caller must close. It is for a thread."""
        given, (most, option) = request.prompts, self._max_count
        if len(given) * request.n > most:
            raise ShapeError(
                f"The request's prompts, times n, make more than {most} completions.",
                Suggestion(f"send smaller requests, or raise the server's {option}."),
            )
        prompts = [self._encode(p, request.max_tokens) for p in given if not choices.is_closed]
        echoes = [self._echo(prompt) if request.echo else "" for prompt in given]
        size = request.n * sum(len(echo.encode()) + 4 * request.max_tokens for echo in echoes)
        self._options.check_result(size, "The completions could")
        choices.prompt_tokens = sum(map(len, prompts))
        for tokens, echo in zip(prompts, echoes, strict=False):
            for i in range(request.n):
                if choices.is_closed:
                    return
                pieces = Pieces(self._tokenizer, tokens[-1], request.stops)
                choices.add(Choice(self._stream(tokens, request.sampling(i)), pieces, echo))

    def _echo(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def _shape(self, length: int) -> tuple[int, ...]:
        return (1, length)[-len(self._tokens.shape) :]

    def _encode(self, prompt: str | list[int], max_tokens: int) -> list[int]:
        most = self._max_prompt
        if isinstance(prompt, str):  # A long text would keep the tokenizer busy for nothing.
            most *= max(self._tokenizer.longest, _CHARACTERS)
        if len(prompt) > most:
            unit = "characters" if isinstance(prompt, str) else "tokens"
            raise self._too_long(f"{len(prompt)} {unit}")
        try:
            tokens = self._tokenizer.encode(prompt)
            if len(tokens) > self._max_prompt:
                raise self._too_long(f"{len(tokens)} tokens")
            self._prefill.package.signature.bind([self._shape(len(tokens))])
        except ShapeError as error:
            raise ApiError(error.reason, "prompt") from None
        if len(tokens) + max_tokens > self._max_total:
            raise ApiError(
                f"The prompt's {len(tokens)} tokens and max_tokens, {max_tokens}, come to "
                f"more than the server's max_size, {self._max_total}.",
                "max_tokens",
                "context_length_exceeded",
            )
        return tokens

    def _too_long(self, size: str) -> ApiError:
        message = f"The prompt has {size}; this server takes up to {self._max_prompt} tokens."
        return ApiError(message, "prompt", "context_length_exceeded")

    def _stream(self, tokens: list[int], sampling: Mapping[str, Any]) -> Stream:
        ids = np.array(tokens, self._tokens.dtype).reshape(self._shape(len(tokens)))
        try:
            return self._generator.stream(ids, stop_tokens=self._tokenizer.stop_tokens, **sampling)
        except BusyError:
            raise ApiError("The queue is full.", code="rate_limit_exceeded", status=429) from None
