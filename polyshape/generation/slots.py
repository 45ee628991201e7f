"""Steps some sequences of one model together, and decides which of them share stacks."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from polyshape.generation.pool import Cursor, Pool, widest
from polyshape.generation.sampling import Rows
from polyshape.ir.steps import state_positions
from polyshape.ir.variant import Variant
from polyshape.lowering.errors import Error, Suggestion
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.padded import Padded, own_copy
from polyshape.runtime.batching.steps import DRAFT_WIDTH, Steps
from polyshape.runtime.calling.buckets import Sizes
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.usage import Usage
from polyshape.runtime.executables.store import OverBudget
from polyshape.runtime.method import Method

# What may go wrong for some requests alone. Anything else is a bug, and stops the engine.
FAILURES = (Error, jax.errors.JaxRuntimeError, MemoryError)
# Stacks that are this much too big shrink.
_WASTE = 4
Outcomes: TypeAlias = dict[Cursor, Rows | BaseException]


class _Shelf(NamedTuple):
    """The pool that some sequences need."""

    members: Sequence[Cursor]
    capacities: Sizes
    lanes: int
    bytes: int


def run_alone(
    method: Method, step: Method, launch: Launch, arrays: list[Array]
) -> tuple[list[Padded], Rows]:
    """A plain call of `method`: the state in the order that `step` takes it, and the logits."""
    usage = Usage(launch, launch, on_device=True, has_padded=True, keeps_padding=True)
    results = method.runner.run(usage, method.weights, arrays)
    padded = [x if isinstance(x, Padded) else Padded(x, x.shape) for x in results]
    logits, positions = padded[0], state_positions(step.package.signature, launch.variant.result)
    rows = Rows(logits.data.block_until_ready(), 0, logits.capacity[-1], logits.shape[-1])
    return [padded[i] for i in positions], rows


class Slots:
    """The pools of one model."""

    def __init__(self, method: Method, steps: Steps) -> None:
        self._method, self._steps = method, steps
        self._pools: list[Pool] = []
        # For how many steps on end each variant's pools have been too big.
        self._wasted: dict[Variant, int] = {}

    @property
    def bytes(self) -> int:
        return sum(pool.bytes for pool in self._pools)

    def give_back(self) -> None:
        """Frees the stacks that nobody is in."""
        self._pools = [pool for pool in self._pools if pool.members]

    def run(self, feeds: Mapping[Cursor, Sequence[int]], width: int) -> Outcomes:
        """Gives each sequence its tokens, which are at most `width`."""
        found: Outcomes = {}
        groups: dict[Variant | None, list[Cursor]] = {}
        for cursor, tokens in feeds.items():
            if cursor.pool not in self._pools:
                cursor.leave()
            try:
                cursor.plan = plan = self._steps.plan(cursor.shapes, len(tokens), width)
            except Error as error:
                found[cursor] = error
            else:
                variant = None if plan.capacities is None else plan.launch.variant
                groups.setdefault(variant, []).append(cursor)
        for pool in self._pools:  # A step writes to idle lanes too.
            for cursor in pool.members:
                if cursor not in groups.get(pool.variant, ()):
                    cursor.leave()
        for cursor in groups.pop(None, ()):
            found[cursor] = self._run_alone(cursor, feeds[cursor])
        for group in groups.values():
            found |= self._seat(group)
        for pool in [pool for pool in self._pools if pool.members]:
            found |= self._run_pool(pool, feeds)
        for cursor, outcome in found.items():
            cursor.is_spoiled = not isinstance(outcome, Rows)
        return found

    def _run_alone(self, cursor: Cursor, tokens: Sequence[int]) -> Rows | BaseException:
        method = self._method
        token, *_ = method.package.signature.arrays.values()
        may_lose = cursor.is_shared and method.package.donated
        state = [own_copy(x, ()) for x in cursor.state] if may_lose else cursor.state
        try:
            arrays = [np.array([tokens], token.dtype), *state]
            cursor.state, rows = run_alone(method, method, cursor.plan.launch, arrays)
        except FAILURES as error:
            return error
        cursor.advance(len(tokens))
        return rows

    def _run_pool(self, pool: Pool, feeds: Mapping[Cursor, Sequence[int]]) -> Outcomes:
        try:
            results = pool.step(self._method.weights, feeds)
        except FAILURES as error:
            return self._abandon(pool, error)
        found: Outcomes = {}
        for cursor, rows, more in results:
            cursor.advance(len(feeds[cursor]))
            try:
                cursor.plan.launch.check(more)
                found[cursor] = rows
            except Error as error:
                found[cursor] = error
        return found

    def _abandon(self, pool: Pool, error: BaseException) -> Outcomes:
        """Its stacks can no longer be trusted."""
        self._pools.remove(pool)
        found: Outcomes = dict.fromkeys(pool.members, error)
        for cursor in found:
            cursor.leave(with_state=False)
        return found

    def _seat(self, group: list[Cursor]) -> Outcomes:
        """Gives lanes to sequences of one variant. It returns those for which that has failed."""
        failed: Outcomes = {}
        group.sort(key=self._need, reverse=True)
        while group:
            shelves = self._shelves(group)
            if self._fill_free_lanes(group, sum(shelf.bytes for shelf in shelves)):
                break
            try:
                for shelf in shelves:
                    self._prepare(shelf)
            except FAILURES as error:  # The largest that has to move is to blame.
                cursor = next((x for x in group if not self._is_seated(x)), None)
                if cursor is None:
                    break
                group.remove(cursor)
                cursor.leave(with_state=False)
                failed[cursor] = error
                continue
            try:
                self._move(shelves)
            except FAILURES as error:
                for cursor in group:
                    cursor.leave(with_state=False)
                    failed[cursor] = error
            break
        return failed

    def _need(self, cursor: Cursor) -> int:
        return self._steps.slot_bytes(cursor.plan.capacities or {})

    def _is_seated(self, cursor: Cursor) -> bool:
        return cursor.pool is not None and self._steps.fits(cursor.plan, cursor.pool.capacities)

    def _shelf(self, members: Sequence[Cursor]) -> _Shelf:
        capacities = widest(cursor.plan.capacities or {} for cursor in members)
        lanes = self._steps.lanes_for(len(members), capacities)
        return _Shelf(members, capacities, lanes, lanes * self._steps.slot_bytes(capacities))

    def _shelves(self, group: Sequence[Cursor]) -> list[_Shelf]:
        """One for all, unless a few long sequences, which come first, would double its size.

        Each pool is a run of its own, which reads all the weights, so there are two at most.
        """
        best = [whole := self._shelf(group)]
        for cut in self._steps.lane_counts if len(group) > _WASTE else ():
            if 2 * cut <= len(group) and self._need(group[cut]) < self._need(group[0]):
                split = [self._shelf(group[:cut]), self._shelf(group[cut:])]
                if sum(x.bytes for x in split) < min(whole.bytes / 2, sum(x.bytes for x in best)):
                    best = split
        return best

    def _fill_free_lanes(self, group: Sequence[Cursor], needed: int) -> bool:
        """Whether the pools that there are will do. Then only the newcomers are copied."""
        variant = group[0].plan.launch.variant
        pools = [pool for pool in self._pools if pool.variant is variant]
        is_wasteful = sum(pool.bytes for pool in pools) >= _WASTE * max(needed, 1)
        self._wasted[variant] = self._wasted.get(variant, 0) + 1 if is_wasteful else 0
        # At the edge of a bucket, steps with a draft and without would move to and fro.
        if is_wasteful and (self._wasted[variant] > DRAFT_WIDTH or not any(x.pool for x in group)):
            return False
        pools.sort(key=lambda pool: self._steps.slot_bytes(pool.capacities))
        for cursor in itertools.filterfalse(self._is_seated, group):
            free = (pool for pool in pools if None in pool.lanes)
            pool = next((p for p in free if self._steps.fits(cursor.plan, p.capacities)), None)
            if pool is None:
                return False
            pool.join(cursor)
        if len(pools) > 1:
            self.give_back()
        return True

    def _prepare(self, shelf: _Shelf) -> None:
        """Raises, before anyone has moved, if such a pool cannot run."""
        if shelf.lanes < len(shelf.members):
            raise OverBudget(
                "The sequence's state has outgrown the generator's memory_budget.",
                Suggestion("raise the budget, or lower max_batch."),
            )
        store = self._steps.runner.store
        instance = self._steps.instance(shelf.members[0].plan, shelf.capacities, shelf.lanes)
        store.get(instance, store.options.may_compile)

    def _move(self, shelves: Sequence[_Shelf]) -> None:
        """Old stacks are freed before new ones are made."""
        for shelf in shelves:
            for cursor in shelf.members:
                pool = cursor.pool
                if pool and (pool.capacities, len(pool.lanes)) != (shelf.capacities, shelf.lanes):
                    cursor.leave()
        pool = None
        self.give_back()
        for shelf in shelves:
            pool = next((cursor.pool for cursor in shelf.members if cursor.pool), None)
            if pool is None or not {*pool.members} <= {*shelf.members}:
                like = self._steps.instance(shelf.members[0].plan, shelf.capacities, shelf.lanes)
                pool = Pool(self._steps, like, shelf.capacities, shelf.lanes)
                self._pools = [*self._pools, pool]
            for cursor in shelf.members:
                if cursor.pool is not pool:
                    pool.join(cursor)
        self.give_back()
