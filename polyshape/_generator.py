"""`ps.Generator`: continuous batching for a step function that was written for one sequence."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any, Self

from polyshape._model import Model, method_of
from polyshape.bucketing.policies import checked_int
from polyshape.generation import pair
from polyshape.generation.engine import Engine, GeneratorStats
from polyshape.generation.sampling import Sampling
from polyshape.generation.stream import Stream, Tokens
from polyshape.inputs import options
from polyshape.ir.steps import MAX_BATCH
from polyshape.lowering import backend
from polyshape.lowering.errors import Error, SpecError, Suggestion
from polyshape.runtime.batching import mapping
from polyshape.runtime.batching.steps import Steps


class Generator:
    """Decodes many sequences at once, each at its own length. They join and leave between steps.

    It is safe to use from many threads. Close it, or use it in a `with` block.

    Args:
        prefill: From a request's arguments to `(logits, state)`, for one sequence.
        decode: From `(token, state)` to `(logits, state)`. `token` has shape (1, 1), `logits` has
            shape (1, vocabulary), and `state` is any pytree of arrays.
        max_batch: The most sequences that are live at once.
        max_waiting: How many more may wait. Past that, `stream` raises `BusyError`.
        memory_budget: The most bytes for the state of all sequences. Requests wait for their share.
    """

    def __init__(
        self,
        prefill: Model,
        decode: Model,
        *,
        max_batch: int = MAX_BATCH,
        max_waiting: int = 1024,
        memory_budget: int | None = None,
    ) -> None:
        for role, model in ("prefill", prefill), ("decode", decode):
            if not isinstance(model, Model):
                raise SpecError(
                    f"{role} must be a ps.Model; got a {type(model).__name__}.",
                    Suggestion(f'use ps.export, or ps.load(path, method="{role}").'),
                )
        max_batch = checked_int(max_batch, "max_batch", 1)
        max_waiting = checked_int(max_waiting, "max_waiting", 0)
        if memory_budget is not None:
            options.check_bytes("memory_budget", memory_budget)
        self._prefill, step = method_of(prefill), method_of(decode)
        pair.check(self._prefill, step)
        self._steps = Steps(step.runner, max_batch, memory_budget)
        with backend.precision(step.package.x64):
            pair.check_first_steps(self._prefill.package, self._steps)
        self._engine = Engine(self._prefill, step, self._steps, max_batch, max_waiting)
        self._close = weakref.finalize(self, self._engine.close)

    def generate(
        self,
        requests: Iterable[Any],
        *,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] = (),
        return_exceptions: bool = False,
    ) -> list[Any]:
        """For each request, the list of its new tokens, which has a `finish_reason` too.

        The options are those of `stream`, and each request gets them all, the seed included.

        Args:
            requests: Tuples of `prefill`'s arguments, or dicts of them by name.
            return_exceptions: Put a failed request's `ps.Error` in its place, and do not raise it.
        """
        sampling = Sampling.of(max_tokens, temperature, top_k, top_p, seed, stop_tokens)

        def accept(request: Any) -> Any:
            return self._engine.accept(*mapping.arguments_of(request), sampling)

        def read(stream: Stream) -> Tokens:
            return Tokens(list(stream), stream.finish_reason or "", stream.detail)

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
                x if isinstance(x, Error) else unless_failed(i, mapping.caught(read, x))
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
        seed: int | None = None,
        stop_tokens: Iterable[int] = (),
        **kwargs: Any,
    ) -> Stream:
        """Starts one request, with `prefill`'s arguments. The result yields each token as an int.

        Args:
            max_tokens: The most new tokens.
            temperature: 0 is greedy. The default is 1 with `top_k` or `top_p`, and else 0.
            top_k: Draw from so many of the likeliest tokens.
            top_p: Draw from the fewest of those that together have this probability.
            seed: Makes the draws repeatable, whatever else is running.
            stop_tokens: The request ends with the first of these that it gives.
        """
        sampling = Sampling.of(max_tokens, temperature, top_k, top_p, seed, stop_tokens)
        sequence = self._engine.accept(args, kwargs, sampling)
        stream = Stream(sequence.outbox, self)
        self._engine.submit(sequence, may_wait=False)
        return stream

    def warmup(self, *, progress: bool | None = None) -> None:
        """Compiles all that requests can need. Each dimension needs a `max`."""
        self._engine.warm_up(progress)

    @property
    def stats(self) -> GeneratorStats:
        """The counts `live`, `waiting`, `tokens`, `steps`, `compiles` and `state_bytes`."""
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
