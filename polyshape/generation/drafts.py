"""Guesses a sequence's next tokens, so that one step can check several.

The step's own choice is made at each place as it would be without a draft, with the same random
numbers. A guess only saves time where it is that choice, so no draft can change an answer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Protocol

from polyshape.generation.pool import Cursor
from polyshape.generation.rewinding import Mark
from polyshape.generation.sampling import Rows, Sampler, Sampling
from polyshape.generation.sequence import Decoding
from polyshape.generation.single import Single
from polyshape.generation.slots import Slots

# So many of the last tokens must have occurred before.
_MATCH = 3
_LONGEST_PAUSE = 64


@dataclasses.dataclass
class Pace:
    """How much to guess for one sequence: more after right guesses, and none after wrong ones."""

    length: int = 3
    _wait: int = 0
    _pause: int = 1

    def allows(self) -> int:
        """How many tokens, in this step."""
        self._wait = max(self._wait - 1, 0)
        return 0 if self._wait else self.length

    def learn(self, guessed: int, right: int) -> None:
        if right == guessed:
            self.length, self._pause = min(2 * self.length + 1, 63), 1
        elif right:
            self.length = right + 1
        else:
            self.length, self._pause = 2, min(2 * self._pause, _LONGEST_PAUSE)
            self._wait = self._pause


class Drafter(Protocol):
    @property
    def bytes(self) -> int: ...
    def guess(self, wanted: Mapping[Decoding, int]) -> dict[Decoding, list[int]]: ...
    def forget(self, sequence: Decoding) -> None: ...


@dataclasses.dataclass
class _Index:
    """For each run of tokens among the first `read`, where its last occurrence ends."""

    ends: dict[tuple[int, ...], int] = dataclasses.field(default_factory=dict)
    read: int = _MATCH


class Lookup:
    """Guesses that the text goes on as it did where its last tokens last occurred."""

    bytes = 0

    def __init__(self) -> None:
        self._indices: dict[Decoding, _Index] = {}

    def guess(self, wanted: Mapping[Decoding, int]) -> dict[Decoding, list[int]]:
        found = {}
        for sequence, count in wanted.items():
            tokens, index = sequence.tokens, self._indices.setdefault(sequence, _Index())
            for end in range(index.read, len(tokens)):
                index.ends[tuple(tokens[end - _MATCH : end])] = end
            index.read = max(index.read, len(tokens))
            if (start := index.ends.get(tuple(tokens[-_MATCH:]))) is not None:
                found[sequence] = (tokens[start : start + count] * count)[:count]
        return found

    def forget(self, sequence: Decoding) -> None:
        self._indices.pop(sequence, None)


@dataclasses.dataclass
class _Shadow:
    """A sequence in the small model. After the first `sure` tokens it has been fed `guesses`."""

    cursor: Cursor
    sure: int = 0
    mark: Mark = dataclasses.field(default_factory=dict)
    guesses: list[int] = dataclasses.field(default_factory=list)
    has_failed: bool = False


class SmallModel:
    """Guesses what a smaller step gives greedily. Where that fails, it guesses nothing."""

    def __init__(self, model: Single, vocabulary: int) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._reading, self._slots = (Slots(model.method, model.steps) for _ in range(2))
        self._shadows: dict[Decoding, _Shadow] = {}
        self._greedy = Sampler(Sampling(0, frozenset(), temperature=0))

    @property
    def bytes(self) -> int:
        return self._reading.bytes + self._slots.bytes

    def guess(self, wanted: Mapping[Decoding, int]) -> dict[Decoding, list[int]]:
        steps = self._model.steps
        shadows = {sequence: self._caught_up(sequence) for sequence in wanted}
        pending = {s: s.tokens[x.cursor.fed :] for s, x in shadows.items() if not x.has_failed}
        behind = [s for s, tokens in pending.items() if len(tokens) > steps.draft_width]
        for sequence in behind[:1]:  # A chunk at a time, like the prompt in the large model.
            shadow, chunk = shadows[sequence], pending[sequence][:-1][: steps.chunk]
            (rows,) = self._reading.run({shadow.cursor: chunk}, steps.chunk).values()
            shadow.has_failed = not isinstance(rows, Rows)
        feeds = {s: tokens for s, tokens in pending.items() if s not in behind}
        found: dict[Decoding, list[int]] = {sequence: [] for sequence in feeds}
        while feeds:
            self._step(feeds, found)
            going = (s for s in feeds if len(found[s]) < wanted[s] and not shadows[s].has_failed)
            feeds = {sequence: found[sequence][-1:] for sequence in going}
            for sequence, tokens in feeds.items():
                shadows[sequence].guesses += tokens
            if len(feeds) < len(found):  # The others would have to leave their lanes to wait.
                break
        for sequence in feeds:
            shadows[sequence].guesses.pop()
        self._reading.give_back()
        return found

    def _step(self, feeds: Mapping[Decoding, list[int]], found: dict[Decoding, list[int]]) -> None:
        shadows = {sequence: self._shadows[sequence] for sequence in feeds}
        width = self._model.steps.draft_width if max(map(len, feeds.values())) > 1 else 1
        outcomes = self._slots.run({shadows[s].cursor: x for s, x in feeds.items()}, width)
        for sequence, shadow in shadows.items():
            rows = outcomes[shadow.cursor]
            token = -1
            if isinstance(rows, Rows):
                shared = rows._replace(size=min(rows.size, self._vocabulary))
                token = self._greedy.best(shared, len(feeds[sequence]) - 1)
            if token < 0:
                shadow.has_failed = True
                continue
            if not found[sequence]:
                shadow.sure = shadow.cursor.fed
                shadow.mark = self._model.rewinder.mark(shadow.cursor)
            found[sequence].append(token)

    def _caught_up(self, sequence: Decoding) -> _Shadow:
        """Its shadow, with no wrong guess in it, and with a token left to take."""
        if sequence not in self._shadows:
            self._shadows[sequence] = _Shadow(self._model.start())
        shadow, rewinder = self._shadows[sequence], self._model.rewinder
        pairs = zip(shadow.guesses, sequence.tokens[shadow.sure : -1], strict=False)
        right = [*(guess == token for guess, token in pairs), False].index(False)
        if right < len(shadow.guesses) and not shadow.has_failed:
            fed = shadow.sure + (0 if rewinder.needs_marks else right)
            rewinder.rewind(shadow.cursor, fed, shadow.mark)
        shadow.guesses = []
        return shadow

    def forget(self, sequence: Decoding) -> None:
        if shadow := self._shadows.pop(sequence, None):
            shadow.cursor.leave(with_state=False)
        self._reading.give_back()
        self._slots.give_back()
