"""A request on its way through the engine."""

from __future__ import annotations

import dataclasses

from polyshape.generation.pool import Cursor
from polyshape.generation.rewinding import Mark
from polyshape.generation.sampling import Rows, Sampler, Sampling
from polyshape.generation.stream import Outbox
from polyshape.lowering.types import Array
from polyshape.runtime.calling.buckets import Sizes


@dataclasses.dataclass(eq=False)
class Decoding:
    """One sequence.

    Attributes:
        arrays: The arguments of `prefill`, if there is one.
        tokens: Those for the step: the prompt's, unless `prefill` takes that, and then its own.
        peak: The capacities that it is expected to need by its end. None if it will take no lane.
        count: How many tokens it has given.
        cursor: Its state, once it has begun.
        marks: By position, what is needed to resume it there.
    """

    arrays: list[Array]
    tokens: list[int]
    options: Sampling
    peak: Sizes | None
    sampler: Sampler
    outbox: Outbox = dataclasses.field(default_factory=Outbox)
    count: int = 0
    cursor: Cursor = None  # type: ignore[assignment]
    marks: dict[int, Mark] = dataclasses.field(default_factory=dict)

    @property
    def is_over(self) -> bool:
        return self.outbox.ending is not None

    @property
    def pending(self) -> list[int]:
        """The tokens that the step has yet to take."""
        return self.tokens[self.cursor.fed :]

    def give(self, rows: Rows, i: int) -> int:
        """Chooses the next token by a row of logits, and ends the request if that is its last."""
        options, outbox = self.options, self.outbox
        token, logprob = self.sampler(rows, i)
        self.tokens.append(token)
        self.count += 1
        if logprob is not None:
            outbox.logprobs.append(logprob)
        outbox.put(token)
        if token in options.stop_tokens:
            outbox.end(("stop", f"The token {token} is a stop token."))
        elif self.count == options.max_tokens:
            outbox.end(("length", f"It has reached max_tokens, {options.max_tokens}."))
        return token
