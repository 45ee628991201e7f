"""The loop that admits requests and steps all live sequences together, on a thread of its own."""

from __future__ import annotations

import collections
import dataclasses
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import jax

from polyshape.generation import compiling
from polyshape.generation.pool import widest
from polyshape.generation.prefixes import Prefixes
from polyshape.generation.prompts import Chunks, Reader
from polyshape.generation.sampling import Sampling
from polyshape.generation.sequence import Decoding
from polyshape.generation.single import Single
from polyshape.generation.slots import FAILURES
from polyshape.generation.stepping import Stepper
from polyshape.lowering import backend
from polyshape.lowering.errors import BusyError, Error, Suggestion
from polyshape.runtime.executables.store import OverBudget

# With two models, stacks have all lanes, and so are slow to make. They are kept for this long.
_IDLE_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class GeneratorStats:
    """What a generator is doing, and has done.

    Attributes:
        live: Sequences that are being decoded.
        waiting: Requests in the queue.
        tokens: All that it has given.
        steps: Those that give tokens, each for all live sequences.
        compiles: Those of its models, as in their own `stats`.
        state_bytes: The memory that its slots hold, and `cache_bytes` that of kept prefixes.
        drafted: Tokens that have been guessed, of which `accepted` were right.
    """

    live: int
    waiting: int
    tokens: int
    steps: int
    compiles: int
    state_bytes: int
    cache_bytes: int
    drafted: int
    accepted: int


class Engine:
    """Other threads touch only the queue, under `_changed`.

    Args:
        singles: The model, if it is one step function, and then its draft model, if it has one.
    """

    def __init__(
        self,
        reader: Reader,
        stepper: Stepper,
        singles: Sequence[Single],
        prefixes: Prefixes,
        max_waiting: int,
        budget: int | None,
    ) -> None:
        self._reader, self._stepper, self._singles = reader, stepper, singles
        self._prefixes, self._steps, self._budget = prefixes, stepper.steps, budget or math.inf
        self._max_batch, self._max_waiting = stepper.steps.lane_counts[-1], max_waiting
        self._slots = [stepper.slots, *([reader.slots] if isinstance(reader, Chunks) else [])]
        self._x64 = stepper.method.package.x64
        self._changed = threading.Condition()
        self._waiting: collections.deque[Decoding] = collections.deque()
        self._live: list[Decoding] = []
        self._thread: threading.Thread | None = None
        self._closed: Error | None = None
        self._tokens = self._step_count = 0
        self._started: float | None = None

    def warm_up(self, progress: bool | None, stop: threading.Event | None = None) -> None:
        with backend.precision(self._x64):
            compiling.warm_up(self._reader, self._stepper, self._singles, progress, stop)

    def busy_seconds(self) -> float | None:
        """How long the prefill, the chunk or the step under way has run, if there is one."""
        started = self._started
        return None if started is None else time.monotonic() - started

    @property
    def why_closed(self) -> str | None:
        """Why it takes no more requests, if it does not."""
        return None if self._closed is None else self._closed.reason

    @property
    def stats(self) -> GeneratorStats:
        stepper = self._stepper
        methods = self._reader.method, stepper.method, *(model.method for model in self._singles)
        with self._changed:
            live, waiting = (
                sum(not sequence.is_over for sequence in list(listed))
                for listed in (self._live, self._waiting)
            )
            tokens = self._tokens + sum(sequence.count for sequence in self._live)
        compiles = sum(store.stats.compiles for store in {m.runner.store for m in methods})
        held = sum(x.bytes for x in (*self._slots, stepper.drafter) if x is not None)
        drafts = stepper.drafted, stepper.accepted
        return GeneratorStats(
            live, waiting, tokens, self._step_count, compiles, held, self._prefixes.bytes, *drafts
        )

    def accept(self, args: Any, kwargs: Any, options: Sampling) -> Decoding:
        """Checks a request, in the caller's thread."""
        with backend.precision(self._x64):
            sequence = self._reader.accept(args, kwargs, options)
        if (peak := sequence.peak) is not None and not self._steps.lanes(peak):
            raise OverBudget(
                f"The request's state would grow to {self._steps.slot_bytes(peak)} bytes, past "
                "what the generator's memory_budget has for it.",
                Suggestion("shorten the prompt, lower max_tokens, or raise the budget."),
            )
        return sequence

    def submit(self, sequence: Decoding, may_wait: bool) -> None:
        with self._changed:
            while self._closed is None and self._is_full():
                if not may_wait:
                    raise BusyError(
                        f"The generator has {self._max_waiting} requests waiting, its max_waiting.",
                        Suggestion("try again when some have finished."),
                    )
                self._changed.wait()
            if self._closed is not None:
                raise Error(self._closed.reason) from self._closed.__cause__
            if not sequence.options.max_tokens and sequence.options.prompt_logprobs is None:
                sequence.outbox.end(("length", "max_tokens is 0."))
                return
            self._waiting.append(sequence)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="polyshape", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def _is_full(self) -> bool:
        """Requests for which a slot is free already do not count as waiting."""
        room = self._max_waiting + self._max_batch
        if len(self._waiting) + len(self._live) < room:
            return False
        self._waiting = collections.deque(s for s in self._waiting if s.outbox.ending is None)
        return len(self._waiting) + sum(s.outbox.ending is None for s in list(self._live)) >= room

    def close(self) -> None:
        with self._changed:
            self._closed = self._closed or Error("The generator has been closed.")
            self._changed.notify_all()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        try:
            with backend.precision(self._x64), jax.transfer_guard("allow"):
                while self._has_work():
                    self._admit()
                    self._read_prompts()
                    self._started = time.monotonic()
                    self._stepper.method.runner.store.counting(self._step)
        except BaseException as bug:
            self._closed = Error(f"The generator has stopped, because of {bug!r}.")
            self._closed.__cause__ = bug
            raise
        finally:
            self._started = None
            with self._changed:
                assert self._closed is not None
                for sequence in (*self._live, *self._waiting):
                    sequence.outbox.end(self._closed)
                self._waiting.clear()
            self._prefixes.limit(0)
            self._drop_ended()
            self._give_back()

    def _has_work(self) -> bool:
        """Waits for some, unless the generator is closed."""

        def is_needed() -> object:
            return self._closed or self._live or self._waiting

        self._drop_ended()
        self._started = None
        with self._changed:
            if not self._changed.wait_for(is_needed, 0 if self._singles else _IDLE_SECONDS):
                self._give_back()
                self._changed.wait_for(is_needed)
            return self._closed is None

    def _give_back(self) -> None:
        for slots in self._slots:
            slots.give_back()

    def _drop_ended(self) -> None:
        ended = [sequence for sequence in self._live if sequence.is_over]
        for sequence in ended:
            if (cursor := sequence.cursor) is not None:
                # Until it has given a token, nothing has shown that its state has no NaN.
                if sequence.count and not cursor.is_spoiled:
                    self._prefixes.keep(sequence.tokens, cursor, sequence.marks)
                cursor.leave(with_state=False)
                cursor.state, sequence.marks = [], {}
            self._stepper.forget(sequence)
        with self._changed:
            self._live = [sequence for sequence in self._live if sequence not in ended]
            self._tokens += sum(sequence.count for sequence in ended)
            if ended:
                self._changed.notify_all()
        if ended:
            self._share_budget()

    def _admit(self) -> None:
        """In the order of arrival."""
        with self._changed:
            while self._waiting and not self._closed:
                if not self._waiting[0].is_over:
                    peaks = [s.peak for s in (*self._live, self._waiting[0]) if s.peak is not None]
                    if len(self._live) >= (
                        self._steps.lanes(widest(peaks)) if peaks else self._max_batch
                    ):
                        break
                    self._live.append(self._waiting[0])
                    self._share_budget()
                self._waiting.popleft()
                self._changed.notify_all()

    def _share_budget(self) -> None:
        """Kept prefixes get what the live sequences can never need."""
        if self._budget < math.inf and self._closed is None:
            peak = widest(sequence.peak or {} for sequence in self._live)
            lanes = self._steps.lanes_for(len(self._live), peak) + 1 if peak else 0
            needed = lanes and lanes * self._steps.slot_bytes(peak)
            self._prefixes.limit(self._budget - max(needed, sum(x.bytes for x in self._slots)))

    def _read_prompts(self) -> None:
        for sequence in self._reader.read([s for s in self._live if not s.count]):
            self._started = time.monotonic()
            try:
                if not sequence.is_over and self._closed is None:
                    self._reader.method.runner.store.counting(self._reader.advance, sequence)
            except FAILURES as error:
                sequence.outbox.end(error)

    def _step(self) -> None:
        self._drop_ended()
        if self._singles and all(sequence.count for sequence in self._live):
            self._slots[-1].give_back()
        if sequences := [sequence for sequence in self._live if sequence.count]:
            self._step_count += 1
            self._stepper.step(sequences)
        elif self._singles:
            self._stepper.slots.give_back()
