"""How a decoder's step runs for each shape of its state: in which slots, by which executable.

Sequences of one variant share a stack for each array of the state, with a lane each. A stack's
capacity along each dimension is the bucket that holds its sequences before and after a step.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

from polyshape.bucketing import arrays
from polyshape.inputs.dim import Dim
from polyshape.inputs.signature import Signature
from polyshape.ir.sizes import in_dimensions
from polyshape.ir.steps import state_positions
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import evaluate, names
from polyshape.lowering.errors import ShapeError
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.placement import Structs
from polyshape.runtime.calling import coverage
from polyshape.runtime.calling.buckets import Sizes
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.executables.instance import Instance, ModuleInstance
from polyshape.tables import Table

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

# A state that grows unevenly is followed for so many steps. The rest are taken to be like the last.
_MAX_FORESIGHT = 8192


class AtLimit(ShapeError):
    """The state has the right form, but sizes that the step does not take."""


class OtherForm(ShapeError):
    """The step returns a state of another form than it takes."""


@dataclasses.dataclass(frozen=True, eq=False)
class StepPlan:
    """One step of a sequence whose state has certain shapes.

    Attributes:
        launch: That of a plain call.
        positions: For each array of the state, its position among the results.
        logits: Their true shape.
        after: The state's shapes after the step.
        capacities: What it needs of a stack. None if it has to run by itself.
        growth: By how much the dimensions grow that the program has room for.
    """

    launch: Launch
    positions: Sequence[int]
    logits: tuple[int, ...]
    after: Shapes
    capacities: Sizes | None
    growth: Mapping[str, int]


class StepInstance(ModuleInstance):
    """It takes the stacks as donations, and returns them first, so each is updated in place."""

    @functools.cached_property
    def positions(self) -> list[int]:
        return state_positions(self._package.signature, self.variant.result)

    @property
    def stacks(self) -> Structs:
        """Their types."""
        return self._types[1][: len(self.positions)]

    def _run(self, inputs: Sequence[Array], shapes: Sequence[Sequence[int]]) -> list[Array]:
        own = [spec.at(self.capacities) for spec in self.program.layout.outputs]
        outputs, count = super()._run(inputs, own), len(self.positions)
        # With an axis of size 1 in them, XLA would copy the logits of all lanes to reorder it.
        logits = outputs[0].reshape(len(outputs[0]), -1)
        arranged = *(outputs[i] for i in self.positions), logits, *outputs[1 + count :]
        return [*map(arrays.fit, arranged, shapes)]

    @functools.cached_property
    def _types(self) -> tuple[Structs, Structs]:
        layout, count = self.program.layout, len(self.positions)
        inputs, outputs = self.placement.types(self.variant, layout, self.capacities)
        stacks = inputs[layout.position(1) :][:count]
        logits = outputs[0].update(shape=(len(outputs[0]), math.prod(outputs[0].shape[1:])))
        return inputs, [*stacks, logits, *outputs[1 + count :]]

    def _donated(self) -> Sequence[int]:
        return range(1, 1 + len(self.positions))


class Steps:
    """The plans of one model.

    Args:
        max_batch: The most lanes in a stack.
        budget: The most bytes in all stacks together.
    """

    def __init__(self, runner: Runner, max_batch: int, budget: float | None = None) -> None:
        self.runner = runner
        self._package = package = runner.package
        self._max_batch = max_batch
        token, *self._state = package.signature.arrays.values()
        self._of_token = names(*token.shape)
        self._any_sizes = Signature(
            package.signature.arrays, {name: Dim(name, min=0) for name in package.signature.dims}
        )
        self._with_slots = [v for v in package.variants if not _is_for_empty_state(v)]
        self._budget = budget and budget / max(len(self._with_slots), 1)
        self._plans: Table[Shapes, StepPlan] = Table()
        self._instances: Table[Hashable, StepInstance] = Table()

    def plan(self, shapes: Shapes) -> StepPlan:
        """It raises `AtLimit`, or another `ShapeError` if the state has the wrong form."""
        found = self._plans.get(shapes)
        if found is None:
            sizes = self._any_sizes.bind([(1, 1), *shapes])
            try:
                found = self._plan(sizes)
            except OtherForm:
                raise
            except ShapeError as error:
                raise AtLimit(error.reason, *error.suggestions, location=error.location) from None
            self._plans.put(shapes, found, found.launch.bytes)
        return found

    def _plan(self, sizes: dict[str, int]) -> StepPlan:
        package = self._package
        launch = self.runner.decide(package.check_pinned(package.signature.check(sizes)))
        if not isinstance(launch, Launch):
            raise ShapeError("The state is past the model's last bucket.")
        variant = launch.variant
        values = variant.largest(variant.values(sizes))
        positions = state_positions(package.signature, variant.result)
        after = tuple(variant.outputs[i].at(values) for i in positions)
        plan = StepPlan(launch, positions, variant.outputs[0].at(values), after, None, {})
        if not has_slots(variant) or _is_for_empty_state(variant):
            return plan
        growth = {
            variant.variables[name].dim: evaluate(amount, values)
            for name, amount in variant.programs["stepping"][0].grown.items()
            if {variant.variables[other].dim for other in names(amount)} <= self._of_token
        }
        plan = dataclasses.replace(plan, growth=growth)
        try:
            following = self._any_sizes.bind([(1, 1), *after])
        except ShapeError as error:
            raise OtherForm(error.reason, *error.suggestions) from None
        capacities = self.capacities(
            plan, {name: max(sizes[name], following[name]) for name in sizes}
        )
        stacks = self.instance(plan, capacities).stacks
        fits = all(
            all(map(operator.le, a, s.shape[1:])) for a, s in zip(after, stacks, strict=True)
        )
        is_last = not package.signature.admits(following)
        return dataclasses.replace(plan, capacities=capacities) if fits or is_last else plan

    def capacities(self, plan: StepPlan, sizes: Mapping[str, int]) -> Sizes:
        """For a state of these sizes, or else of the largest that the model has."""
        capacities = {}
        for name, dim in self._package.signature.dims.items():
            extra = plan.growth.get(name, 0)
            size = min(sizes[name], dim.high + extra)
            capacities[name] = (
                1 if name in self._of_token else self.runner.plan.alone(name, size, extra)
            )
        return capacities

    def peak_capacities(self, plan: StepPlan, count: int) -> Sizes:
        """The most that a sequence will need in `count` steps, of which this is the first."""
        before, now = plan.launch.sizes, self._any_sizes.bind([(1, 1), *plan.after])
        largest, left = {name: max(before[name], now[name]) for name in now}, count - 1
        if self._budget and not self._grows_evenly(plan):
            seen = {tuple(before.values())}
            while left and len(seen) < _MAX_FORESIGHT:
                following = None if tuple(now.values()) in seen else self._following(now)
                if following is None:
                    return self.capacities(plan, largest)
                seen.add(tuple(now.values()))
                before, now, left = now, following, left - 1
                largest = {name: max(largest[name], now[name]) for name in now}
        last = {name: now[name] + left * (now[name] - before[name]) for name in now}
        return self.capacities(plan, {name: max(largest[name], last[name]) for name in now})

    def _grows_evenly(self, plan: StepPlan) -> bool:
        """Whether every step adds the same to each dimension. A sliding window's do not."""
        variant = plan.launch.variant
        if variant.lookup or self._with_slots != [variant]:
            return False
        return all(
            names(in_dimensions(after, variant.variables) - before) <= self._of_token
            for spec, i in zip(self._state, plan.positions, strict=True)
            for before, after in zip(spec.shape, variant.outputs[i].shape, strict=True)
        )

    def _following(self, sizes: dict[str, int]) -> dict[str, int] | None:
        """The sizes after a step from these, unless a sequence ends here."""
        package = self._package
        try:
            variant = package.variant(package.signature.check(sizes))
            values = variant.values(sizes)
            positions = state_positions(package.signature, variant.result)
            after = (variant.outputs[i].at(values) for i in positions)
            return self._any_sizes.bind([(1, 1), *after])
        except ShapeError:
            return None

    def slot_bytes(self, capacities: Sizes) -> int:
        return sum(math.prod(spec.at(capacities)) * spec.dtype.itemsize for spec in self._state)

    def lanes(self, capacities: Sizes) -> int:
        """How many sequences the budget holds in such stacks. It may be none."""
        most = (
            int(self._budget // max(self.slot_bytes(capacities), 1)) if self._budget else math.inf
        )
        return self._max_batch if most >= self._max_batch else (1 << int(most).bit_length()) // 2

    def instance(self, plan: StepPlan, capacities: Sizes) -> StepInstance:
        variant = plan.launch.variant
        key = variant, *capacities.values()
        found = self._instances.get(key)
        if found is None:
            (program,) = variant.programs["stepping"]
            assert program.layout.lanes is not None
            buckets = {name: n - plan.growth.get(name, 0) for name, n in capacities.items()}
            chosen = variant.capacities(plan.launch.sizes, program.layout.padded, buckets)
            chosen = variant.with_most_room(chosen)
            chosen[program.layout.lanes] = max(self.lanes(capacities), 1)
            found = StepInstance(self._package, self.runner.placement, variant, program, chosen)
            self._instances.put(key, found)
        return found

    def instances(self) -> list[Instance]:
        """All executables that sequences can need."""
        dims = self._package.signature.dims
        options = [[1] if name in self._of_token else self._sizes(dims[name]) for name in dims]
        found: dict[Hashable, Instance] = {}
        pooled: dict[Variant, list[StepPlan]] = {}
        for sizes in coverage.points(dims, options):
            with contextlib.suppress(ShapeError):  # Sizes that the function does not take.
                plan = self._plan(sizes)
                if plan.capacities is None:
                    found[plan.launch.instance.key] = plan.launch.instance
                else:
                    pooled.setdefault(plan.launch.variant, []).append(plan)
        for plans in pooled.values():
            # Sequences share stacks, so any capacity along one axis can meet any along another.
            for capacities in coverage.points(
                dims, [self._capacities_along(name, plans) for name in dims]
            ):
                if self.lanes(capacities):
                    instance = self.instance(plans[-1], capacities)
                    found[instance.key] = instance
        return list(found.values())

    def _capacities_along(self, name: str, plans: Sequence[StepPlan]) -> list[int]:
        """Those of the plans. A step of several elements can also end in any bucket between."""
        capacities = {plan.capacities[name] for plan in plans if plan.capacities is not None}
        if plans[0].growth.get(name, 0) > self._package.signature.dims[name].multiple_of:
            capacities.update(
                self.runner.plan.policy_alone(name).between(min(capacities), max(capacities))
            )
        return sorted(capacities)

    def _sizes(self, dim: Dim) -> list[int]:
        """Both ends of each bucket, as a step may leave it."""
        sizes = {dim.low, *coverage.sizes_to_try(self.runner, dim.name)}
        policy = self._package.policies[dim.name]
        high = min(dim.high, policy.values[0]) if policy.kind == "budget" else max(sizes)
        tops = self.runner.plan.policy_alone(dim.name).between(dim.low, high)
        sizes.update(top - top % dim.multiple_of for top in tops)
        return sorted(sizes | {size + dim.multiple_of for size in sizes})


def has_slots(variant: Variant) -> bool:
    """Whether sequences of any of its sizes can share a stack."""
    program = variant.program("stepping")
    sizes = (size for spec in variant.outputs for size in spec.shape)
    if program is None or names(*sizes) & variant.computed.keys():
        return False
    padded = program.layout.padded
    return all(name in padded or v.low == v.high for name, v in variant.variables.items())


def _is_for_empty_state(variant: Variant) -> bool:
    """No sequence stays in such a variant, so it gets no stacks."""
    arguments = (variant.program("exact") or variant.main).layout.arguments
    return any(0 in spec.shape for spec in arguments) and not any(
        0 in spec.shape for spec in variant.outputs
    )
