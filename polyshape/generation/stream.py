"""How a request's tokens get from the engine's thread to the caller."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Self

from polyshape.generation.sampling import Logprob


class Outbox:
    """The engine's end.

    Attributes:
        ending: Once the request is over, why: a `finish_reason` and its detail, or an error.
        logprobs: Each is added before its token.
    """

    def __init__(self) -> None:
        self.tokens: collections.deque[int] = collections.deque()
        self.ending: tuple[str, str] | BaseException | None = None
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens = 0
        self.changed = threading.Condition()
        self.wakers: set[Callable[[], None]] = set()

    def put(self, token: int) -> None:
        with self.changed:
            if self.ending is None:
                self.tokens.append(token)
            self._announce()

    def end(self, ending: tuple[str, str] | BaseException) -> None:
        """The first ending counts."""
        with self.changed:
            if self.ending is None:
                self.ending = ending
            self._announce()

    def is_ready(self) -> bool:
        return bool(self.tokens) or self.ending is not None

    def _announce(self) -> None:
        self.changed.notify_all()
        for wake in list(self.wakers):
            wake()


class Tokens(list[int]):
    """A request's new tokens.

    Attributes:
        finish_reason: "stop" after a stop token, which is the last in the list; "length" at
            `max_tokens`; "limit" if the state has reached the model's `max`.
        detail: The same in a sentence.
        logprobs: As of a `Stream`, and so are `prompt_logprobs` and `cached_tokens`.
    """

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.finish_reason, self.detail = stream.finish_reason, stream.detail
        self.logprobs, self.prompt_logprobs = stream.logprobs, stream.prompt_logprobs
        self.cached_tokens = stream.cached_tokens


class Stream:
    """A request's tokens as they come, for `for` or `async for`. Closing it frees its slot.

    So does leaving its `with` block, or dropping it.

    Attributes:
        finish_reason: None until it is over. Then as in `Tokens`, or "cancelled", or "error".
        detail: The same in a sentence.
        logprobs: If asked for, a `(value, top)` for each token that has been read.
        prompt_logprobs: The same for each token of the prompt but the first. It is whole once a
            token has come, or the stream is over.
    """

    def __init__(self, outbox: Outbox, generator: object) -> None:
        self._outbox = outbox
        self._generator = generator  # One that is dropped closes.
        self._cancel = weakref.finalize(self, outbox.end, ("cancelled", "The stream was closed."))
        self.finish_reason: str | None = None
        self.detail = ""
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs = outbox.prompt_logprobs

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens were not computed again."""
        return self._outbox.cached_tokens

    def close(self) -> None:
        """Ends the request. Tokens that have not been read are dropped."""
        self._cancel()
        self._outbox.tokens.clear()
        if self.finish_reason is None:
            self.finish_reason, self.detail = "cancelled", "The stream was closed."

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        with self._outbox.changed:
            self._outbox.changed.wait_for(self._outbox.is_ready)
            return self._take(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(changed.set)

        self._outbox.wakers.add(wake)
        try:
            while True:
                with self._outbox.changed:
                    if self._outbox.is_ready():
                        return self._take(StopAsyncIteration)
                await changed.wait()
                changed.clear()
        finally:
            self._outbox.wakers.discard(wake)

    def _take(self, end: type[Exception]) -> int:
        ending = self._outbox.ending
        if self.finish_reason is not None:
            raise end
        if self._outbox.tokens:
            self.logprobs += self._outbox.logprobs[len(self.logprobs) :][:1]
            return self._outbox.tokens.popleft()
        if isinstance(ending, BaseException):
            self.finish_reason, self.detail = "error", str(ending)
            raise ending
        assert ending is not None
        self.finish_reason, self.detail = ending
        raise end
