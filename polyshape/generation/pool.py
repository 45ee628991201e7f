"""Stacks that hold the states of some sequences, which one variant of the step serves."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from polyshape.generation import stacks
from polyshape.generation.sampling import Rows
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.padded import Padded
from polyshape.runtime.arrays.weights import Weights
from polyshape.runtime.batching.steps import Shapes, StepInstance, StepPlan, Steps
from polyshape.runtime.calling import lanes
from polyshape.runtime.calling.buckets import Sizes


@dataclasses.dataclass(eq=False)
class Cursor:
    """One sequence's state in one model. It is in `state`, or else in the lane `lane` of `pool`.

    Attributes:
        shapes: The state's true shapes, and `plan` the step under way from there.
        fed: How many of the sequence's tokens it has taken.
        is_shared: Whether others hold the arrays of `state`, so that no step may use them up.
        is_spoiled: Whether its last step has failed, so that nobody may go on from it.
    """

    state: list[Padded]
    shapes: Shapes
    fed: int = 0
    is_shared: bool = False
    is_spoiled: bool = False
    plan: StepPlan = None  # type: ignore[assignment]
    pool: Pool | None = None
    lane: int = 0

    def advance(self, count: int) -> None:
        """Notes that the step under way has run."""
        self.shapes, self.fed = self.plan.after, self.fed + count

    def leave(self, with_state: bool = True) -> None:
        """Gives up its lane, if it has one."""
        if self.pool is not None:
            self.pool.leave(self, with_state)


def widest(needs: Iterable[Sizes]) -> Sizes:
    capacities: dict[str, int] = {}
    for each in needs:
        capacities |= {name: max(room, capacities.get(name, 0)) for name, room in each.items()}
    return capacities


class Pool:
    """A stack for each array of the state, and who is in each lane."""

    def __init__(self, steps: Steps, like: StepInstance, capacities: Sizes, count: int) -> None:
        self._steps, self.variant, self.capacities = steps, like.variant, capacities
        device = steps.runner.placement.devices[0]
        self._stacks: list[Array] = [stacks.blank(kind, device) for kind in like.stacks]
        self.lanes: list[Cursor | None] = [None] * count
        self.bytes = count * steps.slot_bytes(capacities)

    @property
    def members(self) -> list[Cursor]:
        return [cursor for cursor in self.lanes if cursor is not None]

    def join(self, cursor: Cursor) -> None:
        cursor.leave()
        cursor.pool, cursor.lane = self, self.lanes.index(None)
        self.lanes[cursor.lane] = cursor
        for i, x in enumerate(cursor.state):
            self.write(cursor, i, x)
        cursor.state, cursor.is_shared = [], False

    def leave(self, cursor: Cursor, with_state: bool) -> None:
        if with_state:
            cursor.state = [self.read(cursor, i) for i in range(len(self._stacks))]
        self.lanes[cursor.lane] = cursor.pool = None

    def read(self, cursor: Cursor, i: int) -> Padded:
        """A copy of one array of a member's state."""
        return stacks.take(self._stacks[i], cursor.lane, cursor.shapes[i])

    def write(self, cursor: Cursor, i: int, x: Padded) -> None:
        self._stacks[i] = stacks.put(self._stacks[i], cursor.lane, x)

    def step(
        self, weights: Weights, feeds: Mapping[Cursor, Sequence[int]]
    ) -> list[tuple[Cursor, Rows, list[Array]]]:
        """Runs all members. Returns each with its logits, and the outputs after its results."""
        members, count, store = self.members, len(self._stacks), self._steps.runner.store
        instance = self._steps.instance(members[0].plan, self.capacities, len(self.lanes))
        filled = [
            (x.plan.launch, [feeds[x], *self._stacks], range(x.lane, x.lane + 1)) for x in members
        ]
        outputs = lanes.run(instance, store, weights, filled, kept=dict(enumerate(self._stacks, 1)))
        self._stacks, logits = outputs[:count], outputs[count].block_until_ready()
        more, room = [*map(np.asarray, outputs[count + 1 :])], instance.logits_room
        return [
            (
                x,
                # Their number may be dynamic, as a pointer network's is. The rest is padding.
                Rows(logits, x.lane * logits.shape[1], room, x.plan.logits[-1]),
                [each[x.lane] for each in more],
            )
            for x in members
        ]
