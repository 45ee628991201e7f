"""A file's `prefill` and `decode` with a tokenizer: checks an order, and starts its sequences."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from polyshape._generator import Generator, engine_of
from polyshape._load import load
from polyshape._model import Model, method_of
from polyshape.artifact.reading import Artifact
from polyshape.generation.stream import Stream
from polyshape.inputs.options import check_names
from polyshape.inputs.trees import label
from polyshape.logs import logger
from polyshape.lowering.errors import BusyError, Error, ShapeError, SpecError, Suggestion
from polyshape.runtime.arrays.weights import Packed
from polyshape.runtime.method import Method
from polyshape.serving.limits import TextLimits
from polyshape.serving.openai import Order, Refusal
from polyshape.serving.pieces import Pieces
from polyshape.serving.tokenizer import Tokenizer

# Tokenizers drop some characters, so even one with short tokens is allowed this many for each.
_CHARACTERS = 32


def load_methods(
    path: str | os.PathLike[str], method: str, buckets: Any = None, **options: Any
) -> dict[str, Model]:
    """`prefill`, `decode` and `method`, each with the buckets of its own dimensions."""
    artifact = Artifact(path)
    if not {"prefill", "decode"} <= artifact.packages.keys():
        raise SpecError(
            "A tokenizer needs a file with the methods 'prefill' and 'decode'; "
            f"{artifact.file.name} has {', '.join(map(repr, artifact.packages))}.",
            Suggestion('save it with ps.save(path, {"prefill": prefill, "decode": decode}).'),
        )
    names = "prefill", "decode", artifact.choose(method)
    dims = {name: artifact.packages[name].signature.dims for name in names}
    own = dict.fromkeys(dims, buckets)
    if isinstance(buckets, Mapping):
        check_names("buckets", buckets, {dim: None for each in dims.values() for dim in each})
        own = {name: {d: buckets[d] for d in buckets if d in dims[name]} for name in dims}
    return {name: load(path, method=name, buckets=own[name], **options) for name in dims}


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
    """One of an order's completions. `echo` goes before its text."""

    stream: Stream
    pieces: Pieces
    echo: str


class Job:
    """An order's sequences. Closing it frees their slots, even while a thread still adds some."""

    def __init__(self) -> None:
        self.choices: list[Choice] = []
        self.prompt_tokens = self.completion_tokens = 0
        self.is_closed = False

    def add(self, choice: Choice) -> None:
        self.choices.append(choice)
        if self.is_closed:
            choice.stream.close()

    def close(self) -> None:
        self.is_closed = True
        for choice in self.choices:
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
        limits: TextLimits,
        max_batch: int,
        max_queue: int,
    ) -> None:
        self._prefill, self._limits = method_of(prefill), limits
        _check_prefill(self._prefill)
        (self._tokens,) = self._prefill.package.signature.arrays.values()
        budget = _state_budget(method_of(decode))
        self._generator = Generator(
            prefill, decode, max_batch=max_batch, max_waiting=max_queue, memory_budget=budget
        )
        self.engine = engine_of(self._generator)
        vocabulary = self._prefill.package.variants[0].outputs[0].shape[-1]
        if not isinstance(vocabulary, int) or vocabulary - 1 > jnp.iinfo(self._tokens.dtype).max:
            raise SpecError(
                f"prefill returns {vocabulary} logits. To serve text, that must be a fixed number "
                f"of tokens, whose ids fit its {self._tokens.dtype}."
            )
        self._tokenizer = Tokenizer(tokenizer, vocabulary, stop_tokens)

    def warm_up(self, stop: threading.Event) -> None:
        try:
            self.engine.warm_up(True, stop)
        except SpecError as error:
            if not self._prefill.runner.store.options.may_compile:
                raise
            logger.warning("Completions will wait for compiles: %s", error)

    def start(self, order: Order, job: Job) -> None:
        """Adds the order's choices to the job, which the caller must close. It is for a thread."""
        self._limits.check_count(len(order.prompts) * order.n)
        prompts = [self._encode(prompt, order) for prompt in order.prompts if not job.is_closed]
        echoes = [self._echo(prompt) if order.echo else "" for prompt in order.prompts]
        self._limits.check_result(
            order.n * sum(len(echo.encode()) + 4 * order.max_tokens for echo in echoes)
        )
        job.prompt_tokens = sum(map(len, prompts))
        for tokens, echo in zip(prompts, echoes, strict=False):
            for i in range(order.n):
                if job.is_closed:
                    return
                pieces = Pieces(self._tokenizer, tokens[-1], order.stops)
                job.add(Choice(self._stream(tokens, order, i), pieces, echo))

    def _echo(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def _shape(self, length: int) -> tuple[int, ...]:
        return (1, length)[-len(self._tokens.shape) :]

    def _encode(self, prompt: str | list[int], order: Order) -> list[int]:
        most = self._limits.prompt
        if isinstance(prompt, str):  # A long text would keep the tokenizer busy for nothing.
            most *= max(self._tokenizer.longest, _CHARACTERS)
        if len(prompt) > most:
            unit = "characters" if isinstance(prompt, str) else "tokens"
            raise self._too_long(f"{len(prompt)} {unit}")
        try:
            tokens = self._tokenizer.encode(prompt)
            if len(tokens) > self._limits.prompt:
                raise self._too_long(f"{len(tokens)} tokens")
            self._prefill.package.signature.bind([self._shape(len(tokens))])
        except ShapeError as error:
            raise Refusal(error.reason, "prompt") from None
        if len(tokens) + order.max_tokens > self._limits.total:
            raise Refusal(
                f"The prompt's {len(tokens)} tokens and max_tokens, {order.max_tokens}, come to "
                f"more than the server's max_size, {self._limits.total}.",
                "max_tokens",
                "context_length_exceeded",
            )
        return tokens

    def _too_long(self, size: str) -> Refusal:
        message = f"The prompt has {size}; this server takes up to {self._limits.prompt} tokens."
        return Refusal(message, "prompt", "context_length_exceeded")

    def _stream(self, tokens: list[int], order: Order, i: int) -> Stream:
        try:
            return self._generator.stream(
                np.array(tokens, self._tokens.dtype).reshape(self._shape(len(tokens))),
                max_tokens=order.max_tokens,
                temperature=order.temperature,
                top_k=order.top_k,
                top_p=order.top_p,
                seed=None if order.seed is None else order.seed + i,
                stop_tokens=self._tokenizer.stop_tokens,
            )
        except BusyError:
            raise Refusal("The queue is full.", code="rate_limit_exceeded", status=429) from None
