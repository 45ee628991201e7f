"""Keeps the states of past sequences, so that a prompt which begins as one of them starts there."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from polyshape.generation.pool import Cursor
from polyshape.generation.rewinding import Mark, Rewinder
from polyshape.lowering.types import Array

DEFAULT_BYTES = 256 * 2**20
# A search compares the prompt with each.
_MAX_ENTRIES = 512


@dataclasses.dataclass(eq=False)
class _Entry:
    """The state after some tokens, and by position the marks on the way there."""

    tokens: Array
    cursor: Cursor
    marks: Mapping[int, Mark]

    def __post_init__(self) -> None:
        arrays = [*self.cursor.state, *(x for mark in self.marks.values() for x in mark.values())]
        self.bytes: int = self.tokens.nbytes + sum({id(x): x.data.nbytes for x in arrays}.values())

    def shared(self, tokens: Array) -> int:
        """How many of the first tokens are its own."""
        count = min(len(tokens), len(self.tokens))
        return int(np.append(tokens[:count] != self.tokens[:count], True).argmax())


class Prefixes:
    """The entry that was used longest ago goes first."""

    def __init__(self, rewinder: Rewinder, most_bytes: int) -> None:
        self._rewinder, self._most = rewinder, most_bytes
        self._room = most_bytes
        self._entries: list[_Entry] = []

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self._entries)

    def resume(self, tokens: Sequence[int]) -> tuple[Cursor, dict[int, Mark]] | None:
        """The state after as many of the tokens as is known, and the marks up to there."""
        asked = np.array(tokens)

        def reach(entry: _Entry) -> int:
            shared = entry.shared(asked)
            if self._rewinder.needs_marks:
                return max((at for at in entry.marks if at <= shared), default=0)
            return shared

        best = max(self._entries, key=reach, default=None)
        if best is None or not (fed := reach(best)):
            return None
        self._entries = [*(entry for entry in self._entries if entry is not best), best]
        cursor = dataclasses.replace(best.cursor)
        self._rewinder.rewind(cursor, fed, best.marks.get(fed, {}))
        return cursor, {at: mark for at, mark in best.marks.items() if at <= fed}

    def keep(self, tokens: Sequence[int], cursor: Cursor, marks: Mapping[int, Mark]) -> None:
        """Takes the cursor out of its lane, unless there is no room to keep its state."""
        if not self._room or not cursor.fed:
            return
        cursor.leave()
        cursor.is_shared = True
        own, copy = np.array(tokens[: cursor.fed]), Cursor(cursor.state, cursor.shapes, cursor.fed)
        last = {i: cursor.state[i] for i, axis in enumerate(self._rewinder.axes) if axis is None}
        covered = [entry for entry in self._entries if entry.shared(own) == len(entry.tokens)]
        earlier = {at: mark for entry in covered for at, mark in entry.marks.items()}
        entry = _Entry(own, copy, {**earlier, **marks, cursor.fed: last})
        is_known = not last and any(other.shared(own) == len(own) for other in self._entries)
        if entry.bytes <= self._room and not is_known:
            self._entries = [*(other for other in self._entries if other not in covered), entry]
            self.limit(self._room)

    def limit(self, room: float) -> None:
        """From now on it holds no more than this, nor than it was allowed at first."""
        self._room = int(max(min(room, self._most), 0))
        while self.bytes > self._room or len(self._entries) > _MAX_ENTRIES:
            self._entries = self._entries[1:]
