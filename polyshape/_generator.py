"""`ps.Generator`: continuous batching for a step function that was written for one sequence."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import jax
import numpy as np

from polyshape._model import Model, method_of
from polyshape.bucketing.policies import checked_int
from polyshape.generation import pair
from polyshape.generation.drafts import Drafter, Lookup, SmallModel
from polyshape.generation.engine import Engine, GeneratorStats
from polyshape.generation.prefixes import DEFAULT_BYTES, Prefixes
from polyshape.generation.prompts import Chunks, Prefill, Reader
from polyshape.generation.rewinding import Rewinder
from polyshape.generation.sampling import Sampling
from polyshape.generation.single import Single
from polyshape.generation.stepping import Stepper
from polyshape.generation.stream import Stream, Tokens
from polyshape.inputs import options
from polyshape.ir.steps import MAX_BATCH
from polyshape.lowering import backend
from polyshape.lowering.errors import Error, SpecError, Suggestion
from polyshape.runtime.batching import mapping
from polyshape.runtime.batching.steps import Steps
from polyshape.runtime.method import Method


def _method(role: str, model: object) -> Method:
    if not isinstance(model, Model):
        raise SpecError(
            f"{role} must be a ps.Model; got a {type(model).__name__}.",
            Suggestion(f'use ps.export, or ps.load(path, method="{role}").'),
        )
    method = method_of(model)
    method.runner.placement.require_running("generate")
    return method


def _drafter(draft: object, singles: list[Single], max_batch: int) -> Drafter | None:
    """A draft model is added to `singles`."""
    if draft is None or draft == "lookup":
        return None if draft is None else Lookup()
    if not isinstance(draft, Model):
        raise SpecError(f'draft must be "lookup" or a ps.Model; got {draft!r:.80}.')
    if method_of(draft).package.x64 != singles[0].method.package.x64:
        raise SpecError("The step and its draft model differ in JAX's x64 mode.")
    singles.append(Single(_method("draft", draft), None, max_batch, None))
    large, small = (model.token.dtype for model in singles)
    if not np.can_cast(large, small):
        raise SpecError(f"The step takes tokens of {large}, but its draft model only {small}.")
    return SmallModel(singles[1], singles[0].vocabulary)


class Generator:
    """Decodes many sequences at once, each at its own length. They join and leave between steps.

    It is safe to use from many threads. Close it, or use it in a `with` block.

    Args:
        step: From `(tokens, state)` to `(logits, state)`, for one sequence. `tokens` has shape
            (1, new), `logits` has shape (1, new, vocabulary), and `state` is any pytree of arrays.
        decode: With it, the first model is `prefill`, from a request's arguments to
            `(logits, state)`. `decode` takes one token. Their logits are (1, vocabulary).
        initial_state: That of `step` before any token. Default: size 0 on each dynamic axis, and
            zeros elsewhere.
        draft: What guesses tokens for `step` to check: "lookup", or a smaller step model.
        max_batch: The most sequences that are live at once.
        max_waiting: How many more may wait. Past that, `stream` raises `BusyError`.
        memory_budget: The most bytes for the state of all sequences. Requests wait for their share.
        prefix_cache_bytes: The most for the states that are kept of past sequences. It may be 0.
    """

    def __init__(
        self,
        step: Model | None = None,
        decode: Model | None = None,
        *,
        prefill: Model | None = None,
        initial_state: Any = None,
        draft: Literal["lookup"] | Model | None = None,
        max_batch: int = MAX_BATCH,
        max_waiting: int = 1024,
        memory_budget: int | None = None,
        prefix_cache_bytes: int = DEFAULT_BYTES,
    ) -> None:
        is_pair = decode is not None or prefill is not None
        has_both = step is not None and prefill is not None
        if is_pair and (has_both or draft is not None or initial_state is not None):
            raise SpecError("With prefill and decode, there is no step, initial_state or draft.")
        first = _method("prefill" if is_pair else "step", step if prefill is None else prefill)
        last = _method("decode", decode) if is_pair else first
        max_batch = checked_int(max_batch, "max_batch", 1)
        max_waiting = checked_int(max_waiting, "max_waiting", 0)
        if memory_budget is not None:
            options.check_bytes("memory_budget", memory_budget)
        if prefix_cache_bytes != 0:
            options.check_bytes("prefix_cache_bytes", prefix_cache_bytes)
        reader: Reader
        with backend.precision(last.package.x64), jax.transfer_guard("allow"):
            if is_pair:
                pair.check(first, last)
                steps, rewinder = Steps(last.runner, max_batch, memory_budget), Rewinder(())
                singles, prefixes, drafter = [], Prefixes(rewinder, 0), None
                reader = Prefill(first, last, steps)
            else:
                singles = [single := Single(first, initial_state, max_batch, memory_budget)]
                steps, rewinder = single.steps, single.rewinder
                prefixes = Prefixes(rewinder, prefix_cache_bytes)
                reader, drafter = Chunks(single, prefixes), _drafter(draft, singles, max_batch)
        stepper = Stepper(last, steps, rewinder, drafter)
        self._engine = Engine(reader, stepper, singles, prefixes, max_waiting, memory_budget)
        self._close = weakref.finalize(self, self._engine.close)

    def generate(
        self,
        requests: Iterable[Any],
        *,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] = (),
        return_exceptions: bool = False,
    ) -> list[Any]:
        """For each request, the list of its new tokens, which has a `finish_reason` too.

        The options are those of `stream`, and each request gets them all, the seed included.

        Args:
            requests: Each is `(tokens,)`, or a tuple of `prefill`'s arguments, or a dict by name.
            return_exceptions: Put a failed request's `ps.Error` in its place, and do not raise it.
        """
        sampling = Sampling.of(locals())

        def accept(request: Any) -> Any:
            return self._engine.accept(*mapping.arguments_of(request), sampling)

        def unless_failed(i: int, result: Any) -> Any:
            if isinstance(result, Error) and not return_exceptions:
                raise mapping.naming_request(i, result)
            return result

        listed = [unless_failed(i, mapping.caught(accept, r)) for i, r in enumerate(requests)]
        with contextlib.ExitStack() as stack:
            for i, sequence in enumerate(listed):
                if not isinstance(sequence, Error):
                    listed[i] = stack.enter_context(Stream(sequence.outbox, self))
                    self._engine.submit(sequence, may_wait=True)
            return [
                x if isinstance(x, Error) else unless_failed(i, mapping.caught(Tokens, x))
                for i, x in enumerate(listed)
            ]

    def stream(
        self,
        /,
        *args: Any,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] = (),
        **kwargs: Any,
    ) -> Stream:
        """Starts one request, with its tokens or `prefill`'s arguments. The result yields ints.

        Args:
            max_tokens: The most new tokens.
            temperature: 0 is greedy. The default is 1 with `top_k`, `top_p` or `min_p`, and else 0.
            top_k: Draw from so many of the likeliest tokens.
            top_p: Draw from the fewest of those that together have this probability.
            min_p: Leave out those with less than this share of the likeliest one's.
            presence_penalty: Is taken from the logit of each token that it has given.
            frequency_penalty: The same, for each time that it has.
            repetition_penalty: Divides the positive logits of those tokens and the prompt's, and
                multiplies the negative ones.
            logit_bias: By token, a number to add to its logit.
            logprobs: Report each token's log-probability, and those of so many of the likeliest.
            prompt_logprobs: The same for the prompt's tokens.
            seed: Makes the draws repeatable, whatever else is running.
            stop_tokens: The request ends with the first of these that it gives.
        """
        sampling = Sampling.of(locals())
        sequence = self._engine.accept(args, kwargs, sampling)
        stream = Stream(sequence.outbox, self)
        self._engine.submit(sequence, may_wait=False)
        return stream

    def warmup(self, *, progress: bool | None = None) -> None:
        """Compiles all that requests can need. Each dimension needs a `max`."""
        self._engine.warm_up(progress)

    @property
    def stats(self) -> GeneratorStats:
        """The counts `live`, `waiting`, `tokens`, `steps`, `compiles`, `state_bytes`,
        `cache_bytes`, `drafted` and `accepted`.
        """
        return self._engine.stats

    def close(self) -> None:
        """Stops its thread and frees the slots. Requests that are not over get an error."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def engine_of(generator: Generator) -> Engine:
    """For the server, which watches its health."""
    return generator._engine  # noqa: SLF001
