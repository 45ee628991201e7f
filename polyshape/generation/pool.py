"""The slots of the sequences that one variant of the step serves."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from polyshape.generation import stacks
from polyshape.generation.sampling import Sampler, Sampling
from polyshape.generation.stream import Outbox
from polyshape.lowering.errors import Suggestion
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.padded import Padded
from polyshape.runtime.arrays.weights import Weights
from polyshape.runtime.batching.steps import Shapes, StepInstance, StepPlan, Steps
from polyshape.runtime.calling import lanes
from polyshape.runtime.calling.buckets import Sizes
from polyshape.runtime.executables.store import OverBudget

# Without the kernels a step pays for all the room, so stacks this much too big shrink.
_SHRINK = 4


@dataclasses.dataclass(eq=False)
class Decoding:
    """A sequence on its way. Its state is in `state`, or else in the lane `lane` of `pool`.

    Attributes:
        prompt: The arrays for `prefill`.
        peak: The capacities that it is expected to need by its end. None if it will take no lane.
        token: The last that it gave, and `count` how many it has given.
        shapes: The true shapes of its state, and `plan` the next step from there.
    """

    prompt: list[Array]
    options: Sampling
    peak: Sizes | None
    sampler: Sampler
    outbox: Outbox = dataclasses.field(default_factory=Outbox)
    token: int = 0
    count: int = 0
    shapes: Shapes = ()
    plan: StepPlan = None  # type: ignore[assignment]
    state: list[Padded] = dataclasses.field(default_factory=list)
    pool: Pool | None = None
    lane: int = 0


def widest(needs: Iterable[Sizes]) -> Sizes:
    capacities: dict[str, int] = {}
    for each in needs:
        capacities |= {name: max(room, capacities.get(name, 0)) for name, room in each.items()}
    return capacities


class Pool:
    """A stack for each array of the state, and who is in each lane."""

    def __init__(self, steps: Steps, weights: Weights) -> None:
        self._steps, self._weights = steps, weights
        self._capacities: Sizes = {}
        self._instance: StepInstance | None = None
        self._stacks: list[Array] = []
        self._lanes: list[Decoding | None] = []

    @property
    def members(self) -> list[Decoding]:
        return [sequence for sequence in self._lanes if sequence is not None]

    @property
    def bytes(self) -> int:
        return len(self._lanes) * self._steps.slot_bytes(self._capacities) if self._lanes else 0

    def assign_lane(self, sequence: Decoding) -> None:
        """Sees to it that the sequence has a lane with room for its next step."""
        needs, is_member = sequence.plan.capacities, sequence.pool is self
        assert needs is not None
        if is_member and all(needs[name] <= room for name, room in self._capacities.items()):
            return
        steps, everyone = self._steps, {*self.members, sequence}
        least = widest(other.plan.capacities or {} for other in everyone)
        capacities = widest([self._capacities, least])
        is_wasteful = steps.slot_bytes(capacities) >= _SHRINK * steps.slot_bytes(least)
        pays_for_room = self._instance is not None and not self._instance.uses_kernels
        if steps.lanes(capacities) < len(everyone) or (is_wasteful and pays_for_room):
            capacities = least
        if steps.lanes(capacities) < len(everyone):
            raise OverBudget(
                "The sequence's state has outgrown the generator's memory_budget.",
                Suggestion("raise the budget, or lower max_batch."),
            )
        instance = steps.instance(sequence.plan, capacities)
        if self._instance is None or instance.key != self._instance.key:
            self._move_to(instance, capacities)
        if not is_member:
            sequence.pool, sequence.lane = self, self._lanes.index(None)
            self._lanes[sequence.lane] = sequence
            for i, x in enumerate(sequence.state):
                self._stacks[i] = stacks.put(self._stacks[i], sequence.lane, x)
            sequence.state = []

    def _move_to(self, instance: StepInstance, capacities: Sizes) -> None:
        """Makes new stacks, one at a time. Nothing changes if their executable cannot be had."""
        store, members = self._steps.runner.store, self.members
        store.get(instance, store.options.may_compile)
        self._stacks = self._stacks if members else [None] * len(instance.stacks)
        for i, kind in enumerate(instance.stacks):
            stack = stacks.blank(kind)
            for lane, member in enumerate(members):
                x = stacks.take(self._stacks[i], member.lane, member.shapes[i])
                stack = stacks.put(stack, lane, x)
            self._stacks[i] = stack
        for lane, member in enumerate(members):
            member.lane = lane
        self._lanes = [*members, *[None] * (self._steps.lanes(capacities) - len(members))]
        self._instance, self._capacities = instance, capacities

    def leave(self, sequence: Decoding, with_state: bool = False) -> None:
        if with_state:
            pairs = zip(self._stacks, sequence.shapes, strict=True)
            sequence.state = [stacks.take(stack, sequence.lane, shape) for stack, shape in pairs]
        self._lanes[sequence.lane] = sequence.pool = None

    def step(self) -> Iterator[tuple[Decoding, Array, list[Array]]]:
        """Runs all members. Yields each with its logits, and the outputs after its results."""
        members, count, store = self.members, len(self._stacks), self._steps.runner.store
        assert self._instance is not None
        filled = [
            (member.plan.launch, [member.token, *self._stacks], range(member.lane, member.lane + 1))
            for member in members
        ]
        kept = dict(enumerate(self._stacks, 1))
        outputs = lanes.run(self._instance, store, self._weights, filled, kept=kept)
        self._stacks = outputs[:count]
        logits, *more = map(np.asarray, outputs[count:])
        for member in members:
            # Their number may be dynamic, as a pointer network's is. The rest is padding.
            real = logits[member.lane, : member.plan.logits[-1]]
            yield member, real, [x[member.lane] for x in more]
