"""One step of all sequences that are past their prompts, with the check of their drafts."""

from __future__ import annotations

from collections.abc import Sequence

from polyshape.generation import pair
from polyshape.generation.drafts import Drafter, Pace
from polyshape.generation.rewinding import Rewinder
from polyshape.generation.sampling import Rows
from polyshape.generation.sequence import Decoding
from polyshape.generation.slots import Slots
from polyshape.lowering.errors import CheckError, Error
from polyshape.runtime.batching.steps import AtLimit, Steps
from polyshape.runtime.method import Method


class Stepper:
    """Gives each sequence one token, and one more for each right guess.

    Attributes:
        drafted: How many tokens have been guessed, and `accepted` how many of those were right.
    """

    def __init__(
        self, method: Method, steps: Steps, rewinder: Rewinder, drafter: Drafter | None
    ) -> None:
        self.method, self.steps, self.drafter = method, steps, drafter
        self.slots = Slots(method, steps)
        self._rewinder = rewinder
        self._paces: dict[Decoding, Pace] = {}
        self.drafted = self.accepted = 0

    def forget(self, sequence: Decoding) -> None:
        self._paces.pop(sequence, None)
        if self.drafter is not None:
            self.drafter.forget(sequence)

    def step(self, sequences: Sequence[Decoding]) -> None:
        sequences = [sequence for sequence in sequences if self._may_go_on(sequence)]
        drafts = self._drafts(sequences)
        marks = {sequence: self._rewinder.mark(sequence.cursor) for sequence in drafts}
        starts = {sequence: sequence.cursor.fed for sequence in sequences}
        feeds = {s.cursor: [*s.pending, *drafts.get(s, ())] for s in sequences}
        is_wide = any(len(tokens) > 1 for tokens in feeds.values())
        outcomes = self.slots.run(feeds, self.steps.draft_width if is_wide else 1)
        for sequence, start in starts.items():
            cursor, draft = sequence.cursor, drafts.get(sequence, [])
            error, right = self._take(sequence, outcomes[cursor], start, draft)
            # A wrong guess may fail a check, or turn all the rows to NaN. Then it goes without.
            may_retry = type(error) in (Error, CheckError) and cursor.pool is not None
            if error is not None and not (draft and may_retry):
                cursor.is_spoiled = True
                sequence.outbox.end(error)
            elif draft:
                self._paces[sequence].learn(len(draft), 0 if error else right)
                self.drafted, self.accepted = self.drafted + len(draft), self.accepted + right
                if cursor.fed >= len(sequence.tokens) or error is not None:
                    is_cut = error is None and not self._rewinder.needs_marks
                    fed = len(sequence.tokens) - 1 if is_cut else start
                    self._rewinder.rewind(cursor, fed, marks[sequence])

    def _take(
        self, sequence: Decoding, rows: Rows | BaseException, start: int, draft: Sequence[int]
    ) -> tuple[BaseException | None, int]:
        """Gives tokens up to the first that the draft has wrong. Returns how many it had right."""
        if not isinstance(rows, Rows):
            return rows, 0
        first, right = len(sequence.tokens) - start - 1, 0
        try:
            for guess in (*draft, None):
                if sequence.give(rows, first + right) != guess or sequence.is_over:
                    break
                right += 1
        except Error as error:
            return error, right
        return None, right

    def _may_go_on(self, sequence: Decoding) -> bool:
        try:
            plan = self.steps.plan(sequence.cursor.shapes)
            pair.check_logits("decode", plan.logits)
        except AtLimit as error:
            sequence.outbox.end(
                ("limit", f"The state has reached a limit of decode. {error.reason}")
            )
        except Error as error:
            sequence.outbox.end(error)
        return not sequence.is_over

    def _drafts(self, sequences: Sequence[Decoding]) -> dict[Decoding, list[int]]:
        if self.drafter is None or not all(map(self._has_room, sequences)):
            return {}
        wanted = {}
        for sequence in sequences:
            room = self.steps.draft_width - len(sequence.pending)
            left = sequence.options.max_tokens - sequence.count - 1
            if (count := min(self._paces.setdefault(sequence, Pace()).allows(), room, left)) > 0:
                wanted[sequence] = count
        return {s: tokens for s, tokens in self.drafter.guess(wanted).items() if tokens}

    def _has_room(self, sequence: Decoding) -> bool:
        """Whether it is far enough from the step's limits for a draft, its own or a neighbour's."""
        width = self.steps.draft_width
        try:
            self.steps.plan(self.steps.plan(sequence.cursor.shapes, width, width).after)
        except AtLimit:
            return False
        return True
