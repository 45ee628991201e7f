"""How each of OpenAI's two APIs spells an answer, whole or in pieces."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

# JSON has no infinity. OpenAI sends this for a token that is ruled out.
_LEAST_LOGPROB = -9999.0


class Scored(NamedTuple):
    """A token's bytes and log-probability, and the same for the likeliest ones in its place."""

    data: bytes
    value: float | None
    top: Sequence[tuple[bytes, float]] = ()


class Piece(NamedTuple):
    """Some of a choice.

    Attributes:
        scores: Of its tokens, if they are wanted.
        offset: How many characters the tokens before them have.
        reason: The `finish_reason`, if it is the last.
    """

    text: str
    scores: list[Scored] | None
    offset: int
    reason: str | None


def spelt(data: bytes) -> str:
    """A part of a character is written out, so that tokens which differ look different."""
    return data.decode(errors="backslashreplace")


def joined(pieces: Sequence[Piece]) -> Piece:
    listed = [score for piece in pieces for score in piece.scores or ()]
    scores = None if pieces[0].scores is None else listed
    return Piece("".join(piece.text for piece in pieces), scores, 0, pieces[-1].reason)


class Spelling(Protocol):
    def head(self, model: str) -> dict[str, Any]:
        """The fields that are the same in each of an answer's chunks."""

    def choice(self, index: int, piece: Piece) -> dict[str, Any]: ...

    def opening(self, index: int) -> list[dict[str, Any]]:
        """What a stream sends before a choice's first piece."""


def _head(prefix: str, kind: str, model: str) -> dict[str, Any]:
    name = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


class AsCompletion:
    def head(self, model: str) -> dict[str, Any]:
        return _head("cmpl", "text_completion", model)

    def choice(self, index: int, piece: Piece) -> dict[str, Any]:
        logprobs = None if piece.scores is None else self._logprobs(piece.scores, piece.offset)
        return {
            "index": index,
            "text": piece.text,
            "logprobs": logprobs,
            "finish_reason": piece.reason,
        }

    def opening(self, index: int) -> list[dict[str, Any]]:
        return []

    def _logprobs(self, scores: Sequence[Scored], offset: int) -> dict[str, Any]:
        def top(score: Scored) -> dict[str, float] | None:
            """The token itself is always among them."""
            if score.value is None:
                return None
            found: dict[str, float] = {}
            for data, value in (*score.top, (score.data, score.value)):
                found.setdefault(spelt(data), max(value, _LEAST_LOGPROB))
            return found

        lengths = (characters(score.data) for score in scores)
        return {
            "tokens": [spelt(score.data) for score in scores],
            "token_logprobs": [x.value and max(x.value, _LEAST_LOGPROB) for x in scores],
            "top_logprobs": [*map(top, scores)],
            "text_offset": [*itertools.accumulate(lengths, initial=offset)][:-1],
        }


def characters(data: bytes) -> int:
    """How many begin in these bytes of UTF-8."""
    return sum(byte >> 6 != 0b10 for byte in data)


class AsChat(NamedTuple):
    is_streamed: bool

    def head(self, model: str) -> dict[str, Any]:
        return _head("chatcmpl", "chat.completion" + ".chunk" * self.is_streamed, model)

    def choice(self, index: int, piece: Piece) -> dict[str, Any]:
        def entry(data: bytes, value: float | None) -> dict[str, Any]:
            return {
                "token": spelt(data),
                "logprob": max(value or 0.0, _LEAST_LOGPROB),
                "bytes": [*data],
            }

        scores = [
            entry(x.data, x.value) | {"top_logprobs": [entry(*each) for each in x.top]}
            for x in piece.scores or ()
        ]
        message = ({} if self.is_streamed else {"role": "assistant"}) | {"content": piece.text}
        return {
            "index": index,
            "delta" if self.is_streamed else "message": message,
            "logprobs": None if piece.scores is None else {"content": scores, "refusal": None},
            "finish_reason": piece.reason,
        }

    def opening(self, index: int) -> list[dict[str, Any]]:
        """It is empty, since OpenAI's client counts the first log-probabilities twice."""
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]


def usage(prompt: int, completion: int, cached: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
