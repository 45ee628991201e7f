"""The two ways for a request to get to its first token: by `prefill`, or by the step in chunks."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import jax

from polyshape.generation import pair
from polyshape.generation.pool import Cursor
from polyshape.generation.prefixes import Prefixes
from polyshape.generation.sampling import Rows, Sampler, Sampling
from polyshape.generation.sequence import Decoding
from polyshape.generation.single import Single
from polyshape.generation.slots import Slots, run_alone
from polyshape.lowering.errors import Error, ShapeError, SpecError, Suggestion
from polyshape.runtime import warmup
from polyshape.runtime.arrays.padded import aval_of, own_copy
from polyshape.runtime.batching.steps import AtLimit, Steps
from polyshape.runtime.calling.buckets import Sizes
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.executables.instance import Instance
from polyshape.runtime.method import Method


class Reader(Protocol):
    """`accept` checks a request in the caller's thread. The rest is for the engine's."""

    method: Method

    def accept(self, args: Any, kwargs: Any, options: Sampling) -> Decoding: ...

    def read(self, waiting: Sequence[Decoding]) -> Sequence[Decoding]:
        """Those of the sequences to `advance` before the others get their next step."""

    def advance(self, sequence: Decoding) -> None: ...

    def instances(self) -> list[Instance]:
        """The executables that it needs beside the step's."""


class Prefill:
    """A model of its own takes a request's arguments, all at once."""

    def __init__(self, prefill: Method, decode: Method, steps: Steps) -> None:
        pair.check_first_steps(prefill.package, steps)
        self.method, self._decode, self._steps = prefill, decode, steps

    def accept(self, args: Any, kwargs: Any, options: Sampling) -> Decoding:
        prefill, package = self.method, self.method.package
        match, arrays = prefill.flatten(args, kwargs)
        if match.traced or any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays):
            raise Error("A generator runs on arrays, not on tracers or shapes.")
        if options.prompt_logprobs is not None:
            raise SpecError(
                "prefill returns no logits for the tokens of a prompt.",
                Suggestion("make the generator from one step function."),
            )
        sizes = prefill.runner.bind([*map(aval_of, arrays, package.signature.arrays)])
        logits, shapes = pair.prefilled(package, self._decode.package, sizes)
        pair.check_logits("prefill", logits)
        peak: Sizes | None = None
        if options.max_tokens > 1:
            with contextlib.suppress(AtLimit):
                peak = self._steps.peak_capacities(self._steps.plan(shapes), options.max_tokens - 1)
        arrays = [*map(own_copy, arrays, package.signature.arrays)]
        is_text = len(arrays) == 1 and options.repetition_penalty != 1
        seen = arrays[0].reshape(-1).tolist() if is_text and arrays[0].dtype.kind in "iu" else ()
        return Decoding(arrays, [], options, peak, Sampler(options, seen))

    def read(self, waiting: Sequence[Decoding]) -> Sequence[Decoding]:
        return waiting

    def advance(self, sequence: Decoding) -> None:
        runner, arrays = self.method.runner, sequence.arrays
        avals = map(aval_of, arrays, runner.package.signature.arrays)
        launch = runner.decide(runner.bind([*avals]))
        if not isinstance(launch, Launch):
            raise ShapeError("The request is past the last bucket of prefill.")
        sequence.arrays = []
        state, rows = run_alone(self.method, self._decode, launch, arrays)
        sequence.cursor = Cursor(state, tuple(x.shape for x in state))
        sequence.give(rows, 0)

    def instances(self) -> list[Instance]:
        return [*warmup.instances(self.method.runner)]


class Chunks:
    """The step reads one prompt at a time, so the next finds what they share in `prefixes`."""

    def __init__(self, model: Single, prefixes: Prefixes) -> None:
        self.method, self._model, self._prefixes = model.method, model, prefixes
        self.slots = Slots(model.method, model.steps)

    def accept(self, args: Any, kwargs: Any, options: Sampling) -> Decoding:
        tokens, size = self._model.prompt(args, kwargs), self._model.vocabulary
        if options.prompt_logprobs is not None and not all(0 <= t < size for t in tokens[1:]):
            raise ShapeError(f"The prompt has a token outside the model's {size} logits.")
        peak = self._model.peak(len(tokens), options.max_tokens)
        return Decoding([], tokens, options, peak, Sampler(options, tokens))

    def read(self, waiting: Sequence[Decoding]) -> Sequence[Decoding]:
        return waiting[:1]

    def advance(self, sequence: Decoding) -> None:
        model, tokens, outbox = self._model, sequence.tokens, sequence.outbox
        is_scored = sequence.options.prompt_logprobs is not None
        if sequence.cursor is None:
            found = None if is_scored else self._prefixes.resume(tokens[:-1])
            sequence.cursor, sequence.marks = found or (model.start(), {})
            outbox.cached_tokens = sequence.cursor.fed
        cursor, start = sequence.cursor, sequence.cursor.fed
        chunk = tokens[start : start + model.chunk(start, len(tokens))]
        (rows,) = self.slots.run({cursor: chunk}, model.steps.chunk).values()
        if not isinstance(rows, Rows):
            raise rows
        for i, token in enumerate(tokens[start + 1 : cursor.fed + 1] if is_scored else ()):
            outbox.prompt_logprobs.append(sequence.sampler.score(rows, i, token))
        if cursor.fed < len(tokens):
            if model.rewinder.needs_marks:
                sequence.marks[cursor.fed] = model.rewinder.mark(cursor)
            return
        if sequence.options.max_tokens:
            sequence.give(rows, len(chunk) - 1)
        else:
            outbox.end(("length", "max_tokens is 0."))
        cursor.leave()
        self._prefixes.keep(tokens, cursor, sequence.marks)

    def instances(self) -> list[Instance]:
        return []
