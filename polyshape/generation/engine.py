"""The loop that admits requests and steps all live sequences together, on a thread of its own."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from polyshape.generation import pair, stacks
from polyshape.generation.pool import Decoding, Pool, widest
from polyshape.generation.sampling import Sampler, Sampling
from polyshape.ir.steps import state_positions
from polyshape.ir.variant import Variant
from polyshape.lowering import backend
from polyshape.lowering.errors import BusyError, Error, ShapeError, Suggestion
from polyshape.lowering.types import Array
from polyshape.runtime import warmup
from polyshape.runtime.arrays.padded import Padded, aval_of, own_copy
from polyshape.runtime.batching.steps import AtLimit, Steps
from polyshape.runtime.calling.buckets import Sizes
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.usage import Usage
from polyshape.runtime.executables.store import OverBudget
from polyshape.runtime.method import Method

# What may go wrong for some requests alone. Anything else is a bug, and stops the engine.
_FAILURES = (Error, jax.errors.JaxRuntimeError, MemoryError)


@dataclasses.dataclass(frozen=True)
class GeneratorStats:
    """What a generator is doing, and has done.

    Attributes:
        live: Sequences that are being decoded.
        waiting: Requests in the queue.
        tokens: All that it has given.
        steps: Runs of `decode`, each for all live sequences.
        compiles: Those of both models, as in their own `stats`.
        state_bytes: The memory that its slots hold.
    """

    live: int
    waiting: int
    tokens: int
    steps: int
    compiles: int
    state_bytes: int


class Engine:
    """Other threads touch only the queue, under `_changed`."""

    def __init__(
        self, prefill: Method, decode: Method, steps: Steps, max_batch: int, max_waiting: int
    ) -> None:
        self._prefill, self._decode, self._steps = prefill, decode, steps
        self._max_batch, self._max_waiting = max_batch, max_waiting
        self._changed = threading.Condition()
        self._waiting: collections.deque[Decoding] = collections.deque()
        self._live: list[Decoding] = []
        self._pools: dict[Variant, Pool] = {}
        self._thread: threading.Thread | None = None
        self._closed: Error | None = None
        self._tokens = self._step_count = 0
        self._started: float | None = None

    def warm_up(self, progress: bool | None, stop: threading.Event | None = None) -> None:
        prefill, decode = self._prefill.runner, self._decode.runner
        with backend.precision(prefill.package.x64):
            first, later = warmup.instances(prefill), self._steps.instances()
            for runner, listed in (prefill, first), (decode, later):
                warmup.compile_all(runner, listed, progress, stop)
                if stop is not None and stop.is_set():
                    return
            decode.store.counting(stacks.compile_copies, decode, [*first, *later])

    def busy_seconds(self) -> float | None:
        """How long the prefill or the step under way has run, if there is one."""
        started = self._started
        return None if started is None else time.monotonic() - started

    @property
    def why_closed(self) -> str | None:
        """Why it takes no more requests, if it does not."""
        return None if self._closed is None else self._closed.reason

    @property
    def stats(self) -> GeneratorStats:
        stores = {self._prefill.runner.store, self._decode.runner.store}
        with self._changed:
            live, waiting = (
                sum(sequence.outbox.ending is None for sequence in list(listed))
                for listed in (self._live, self._waiting)
            )
        compiles = sum(store.stats.compiles for store in stores)
        held = sum(pool.bytes for pool in list(self._pools.values()))
        return GeneratorStats(live, waiting, self._tokens, self._step_count, compiles, held)

    def accept(self, args: Any, kwargs: Any, options: Sampling) -> Decoding:
        """Checks a request, in the caller's thread."""
        prefill, package = self._prefill, self._prefill.package
        match, arrays = prefill.flatten(args, kwargs)
        if match.traced or any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays):
            raise Error("A generator runs on arrays, not on tracers or shapes.")
        with backend.precision(package.x64):
            sizes = prefill.runner.bind([*map(aval_of, arrays, package.signature.arrays)])
            logits, shapes = pair.prefilled(package, self._decode.package, sizes)
            pair.check_logits("prefill", logits)
            peak: Sizes | None = None
            if options.max_tokens > 1:
                with contextlib.suppress(AtLimit):
                    peak = self._steps.peak_capacities(
                        self._steps.plan(shapes), options.max_tokens - 1
                    )
        if peak is not None and not self._steps.lanes(peak):
            raise OverBudget(
                f"The request's state would grow to {self._steps.slot_bytes(peak)} bytes, past "
                "what the generator's memory_budget has for it.",
                Suggestion("shorten the prompt, lower max_tokens, or raise the budget."),
            )
        with backend.precision(package.x64):
            prompt = [*map(own_copy, arrays, package.signature.arrays)]
        return Decoding(prompt, options, peak, Sampler(options))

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
            if not sequence.options.max_tokens:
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
            with backend.precision(self._decode.package.x64), jax.transfer_guard("allow"):
                while self._has_work():
                    self._admit()
                    self._started = time.monotonic()
                    self._decode.runner.store.counting(self._step)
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
                self._live, self._pools, self._waiting = [], {}, collections.deque()
                self._changed.notify_all()

    def _has_work(self) -> bool:
        """Waits for some, unless the generator is closed."""
        self._drop_ended()
        self._started = None
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._live or self._waiting)
            return self._closed is None

    def _drop_ended(self) -> None:
        ended = [sequence for sequence in self._live if sequence.outbox.ending is not None]
        for sequence in ended:
            if sequence.pool is not None:
                sequence.pool.leave(sequence)
            sequence.state = []
        if ended:
            with self._changed:
                self._live = [sequence for sequence in self._live if sequence not in ended]
                self._changed.notify_all()

    @contextlib.contextmanager
    def _failing(self, *sequences: Decoding) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            for sequence in sequences:
                sequence.outbox.end(error)

    def _admit(self) -> None:
        """In the order of arrival. It takes at most a batch, so that steps are not starved."""
        for _ in range(self._max_batch):
            sequence = self._next_in_line()
            if sequence is None:
                return
            self._started = time.monotonic()
            with self._failing(sequence):
                self._start(sequence)
                if sequence.outbox.ending is None:
                    self._decode.runner.store.counting(self._assign_lane, sequence)
            self._drop_ended()

    def _next_in_line(self) -> Decoding | None:
        with self._changed:
            while self._waiting and self._waiting[0].outbox.ending is not None:
                self._waiting.popleft()
                self._changed.notify_all()
            if not self._waiting or self._closed:
                return None
            peaks = [s.peak for s in (*self._live, self._waiting[0]) if s.peak is not None]
            if len(self._live) >= (self._steps.lanes(widest(peaks)) if peaks else self._max_batch):
                return None
            self._live.append(self._waiting.popleft())
            return self._live[-1]

    def _start(self, sequence: Decoding) -> None:
        runner, arrays = self._prefill.runner, sequence.prompt
        launch = runner.decide(
            runner.bind([*map(aval_of, arrays, runner.package.signature.arrays)])
        )
        if not isinstance(launch, Launch):
            raise ShapeError("The request is past the last bucket of prefill.")
        sequence.prompt = []
        self._run_alone(sequence, self._prefill, launch, arrays)

    def _run_alone(
        self, sequence: Decoding, method: Method, launch: Launch, arrays: list[Array]
    ) -> None:
        usage = Usage(launch, launch, on_device=True, has_padded=True, keeps_padding=True)
        results = method.runner.run(usage, method.weights, arrays)
        positions = state_positions(self._decode.package.signature, launch.variant.result)
        state = (results[i] for i in positions)
        sequence.state = [x if isinstance(x, Padded) else Padded(x, x.shape) for x in state]
        sequence.shapes = tuple(x.shape for x in sequence.state)
        self._advance(sequence, np.asarray(results[0]))

    def _advance(self, sequence: Decoding, logits: Array) -> None:
        """Gives the next token, and plans the step that takes it, unless it is the last."""
        options, outbox = sequence.options, sequence.outbox
        sequence.token = token = sequence.sampler(logits)
        sequence.count += 1
        self._tokens += 1
        outbox.put(token)
        if token in options.stop_tokens:
            outbox.end(("stop", f"The token {token} is a stop token."))
        elif sequence.count == options.max_tokens:
            outbox.end(("length", f"It has reached max_tokens, {options.max_tokens}."))
        else:
            try:
                sequence.plan = self._steps.plan(sequence.shapes)
                pair.check_logits("decode", sequence.plan.logits)
            except AtLimit as error:
                outbox.end(("limit", f"The state has reached a limit of decode. {error.reason}"))

    def _pool_for(self, sequence: Decoding) -> Pool | None:
        variant = sequence.plan.launch.variant
        if sequence.plan.capacities is not None and variant not in self._pools:
            self._pools[variant] = Pool(self._steps, self._decode.weights)
        return None if sequence.plan.capacities is None else self._pools[variant]

    def _assign_lane(self, sequence: Decoding) -> None:
        pool = self._pool_for(sequence)
        if pool is None:
            return
        try:
            pool.assign_lane(sequence)
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            self._abandon(pool, error)
            raise

    def _abandon(self, pool: Pool, error: BaseException) -> None:
        """Its stacks can no longer be trusted."""
        for member in pool.members:
            member.outbox.end(error)
            pool.leave(member)
        self._pools = {
            variant: other for variant, other in self._pools.items() if other is not pool
        }

    def _step(self) -> None:
        self._drop_ended()
        self._step_count += bool(self._live)
        alone = [sequence for sequence in self._live if sequence.pool is None]
        for pool in [pool for pool in self._pools.values() if pool.members]:
            try:
                results = list(pool.step())
            except _FAILURES as error:
                self._abandon(pool, error)
                continue
            for sequence, logits, more in results:
                with self._failing(sequence):
                    sequence.plan.launch.check(more)
                    sequence.shapes = sequence.plan.after
                    self._advance(sequence, logits)
        token = next(iter(self._decode.package.signature.arrays.values()))
        for sequence in alone:
            with self._failing(sequence):
                arrays = [np.full((1, 1), sequence.token, token.dtype), *sequence.state]
                self._run_alone(sequence, self._decode, sequence.plan.launch, arrays)
        self._reassign_lanes()

    def _reassign_lanes(self) -> None:
        """All who must leave a pool do so before it is resized for those who stay."""
        self._drop_ended()
        for sequence in self._live:
            if sequence.pool is not None and sequence.pool is not self._pool_for(sequence):
                sequence.pool.leave(sequence, with_state=True)
        for sequence in self._live:
            if sequence.outbox.ending is None:
                with self._failing(sequence):
                    self._assign_lane(sequence)
