"""Turns a completion's tokens into pieces of text that never have to be taken back."""

from __future__ import annotations

import codecs
from collections.abc import Container, Sequence

from polyshape.serving.tokenizer import Tokenizer


class Pieces:
    """It holds back part of a character, and what may begin a stop string.

    Args:
        last: The prompt's last token. After a special one a new text begins, with no space.
        ends: The tokens that end it, and give no text.

    Attributes:
        has_stopped: Whether a stop string has come. The pieces end before it.
    """

    def __init__(
        self, tokenizer: Tokenizer, last: int, stops: Sequence[str], ends: Container[int]
    ) -> None:
        self._tokenizer, self._stops, self._ends = tokenizer, stops, ends
        self._previous = last if tokenizer.has_text(last) else None
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        if token in self._ends or not self._tokenizer.has_text(token):
            return ""
        data = self._tokenizer.bytes_of(token, self._previous)
        self._previous = token
        text = self._before_stop(self._held + self._utf8.decode(data))
        end = len(text) if self.has_stopped else self._certain(text)
        self._held = text[end:]
        return text[:end]

    def end(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD."""
        if self.has_stopped:
            return ""
        return self._before_stop(self._held + self._utf8.decode(b"", final=True))

    def _before_stop(self, text: str) -> str:
        found = [text.index(stop) for stop in self._stops if stop in text]
        self.has_stopped = bool(found)
        return text[: min(found, default=len(text))]

    def _certain(self, text: str) -> int:
        """How much of the text can be no part of a stop string."""
        for start in range(len(text)):
            rest = text[start:]
            if any(stop.startswith(rest) for stop in self._stops):
                return start
        return len(text)
