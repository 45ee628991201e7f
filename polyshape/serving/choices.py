"""The completions that one request has started."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from polyshape.generation.sampling import Logprob
from polyshape.generation.stream import Stream
from polyshape.serving.answers import Scored
from polyshape.serving.pieces import Pieces
from polyshape.serving.tokenizer import Tokenizer


@dataclasses.dataclass(eq=False)
class Choice:
    """One of them.

    Attributes:
        echo: What goes before its text.
        is_scored: Whether it reports log-probabilities, and `scores_prompt` those of the prompt.
        count: How many of its tokens have been read.
    """

    stream: Stream
    pieces: Pieces
    tokenizer: Tokenizer
    prompt: Sequence[int]
    echo: str
    is_scored: bool
    scores_prompt: bool
    count: int = 0

    def __post_init__(self) -> None:
        self._last = self.prompt[-1]

    def add(self, token: int) -> None:
        self._last, self.count = token, self.count + 1

    def score(self, token: int) -> Scored:
        """Of the token that has just been read."""
        return self._scored(token, self._last, self.stream.logprobs[-1])

    def echo_scores(self) -> list[Scored]:
        """Nothing has predicted the first token."""
        if not self.scores_prompt:
            return []
        first = Scored(self.tokenizer.spelling(self.prompt[0], None), None)
        return [
            first,
            *map(self._scored, self.prompt[1:], self.prompt, self.stream.prompt_logprobs),
        ]

    def _scored(self, token: int, previous: int, logprob: Logprob) -> Scored:
        spell = self.tokenizer.spelling
        top = [(spell(other, previous), value) for other, value in logprob.top.items()]
        return Scored(spell(token, previous), logprob.value, top)


class Choices:
    """`n` for each prompt. Closing them frees their slots, even while a thread still adds some."""

    def __init__(self, n: int) -> None:
        self.listed: list[Choice] = []
        self.is_closed = False
        self._n = n

    @property
    def completion_tokens(self) -> int:
        return sum(choice.count for choice in self.listed)

    @property
    def usage(self) -> tuple[int, int, int]:
        """The tokens of the prompts, of the completions, and the prompts' cached ones."""
        firsts = self.listed[:: self._n]
        cached = sum(choice.stream.cached_tokens for choice in firsts)
        return sum(len(choice.prompt) for choice in firsts), self.completion_tokens, cached

    def add(self, choice: Choice) -> None:
        self.listed.append(choice)
        if self.is_closed:
            choice.stream.close()

    def close(self) -> None:
        self.is_closed = True
        for choice in self.listed:
            choice.stream.close()
