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

import jax

from polyshape.bucketing import arrays
from polyshape.inputs.dim import Dim
from polyshape.inputs.signature import Signature
from polyshape.ir.package import Package
from polyshape.ir.sizes import in_dimensions
from polyshape.ir.steps import new_tokens, state_positions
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
# The most tokens of a sequence in one step: with a draft, and of a prompt on a CPU and elsewhere.
DRAFT_WIDTH, CPU_CHUNK, CHUNK = 8, 64, 256
# Where steps have several widths, stacks have this capacity, or four times as much, and so on.
_LEAST_CAPACITY = 32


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
        growth: By how much the dimensions may grow that the program has room for.
        width: The capacity for its tokens.
    """

    launch: Launch
    positions: Sequence[int]
    logits: tuple[int, ...]
    after: Shapes
    capacities: Sizes | None
    growth: Mapping[str, int]
    width: int


class StepInstance(ModuleInstance):
    """It takes the stacks as donations, and returns them first, so each is updated in place."""

    @functools.cached_property
    def positions(self) -> list[int]:
        return state_positions(self._package.signature, self.variant.result)

    @property
    def stacks(self) -> Structs:
        """Their types."""
        return self._types[1][: len(self.positions)]

    @property
    def logits(self) -> jax.ShapeDtypeStruct:
        return self._types[1][len(self.positions)]  # type: ignore[no-any-return]

    @functools.cached_property
    def logits_room(self) -> int:
        """The capacity for one token's logits."""
        return self.program.layout.outputs[0].at(self.capacities)[-1]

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
        reads_prompts: Whether the step also gets prompts, in chunks.

    Attributes:
        chunk: The most tokens of a prompt that it gets at once, and `draft_width` of a draft.
        lane_counts: Those that a stack may have.
    """

    def __init__(
        self,
        runner: Runner,
        max_batch: int,
        budget: float | None = None,
        reads_prompts: bool = False,
    ) -> None:
        self.runner = runner
        self._package = package = runner.package
        self._max_batch = max_batch
        token, *self._state = package.signature.arrays.values()
        self._of_token = names(*token.shape)
        self._new = new_tokens(package.signature) if reads_prompts else None
        most = package.signature.dims[self._new].high if self._new else 1
        is_cpu = runner.placement.devices[0].platform == "cpu"
        self.chunk = min(most, CPU_CHUNK if is_cpu else CHUNK)
        self.draft_width = min(most, DRAFT_WIDTH)
        fewer = [4**k for k in range(16) if 2 * 4**k <= max_batch] if reads_prompts else []
        self.lane_counts = [*fewer, max_batch]
        self._any_sizes = Signature(
            package.signature.arrays, {name: Dim(name, min=0) for name in package.signature.dims}
        )
        self._with_slots = [v for v in package.variants if not _is_for_empty_state(v)]
        self._budget = budget and budget / max(len(self._with_slots), 1)
        self._plans: Table[Hashable, StepPlan] = Table()
        self._bytes: Table[Hashable, int] = Table()
        self._instances: Table[Hashable, StepInstance] = Table()

    def plan(self, shapes: Shapes, count: int = 1, width: int = 1) -> StepPlan:
        """For `count` tokens. It raises `AtLimit`, or another `ShapeError` for a wrong form."""
        found = self._plans.get(key := (shapes, count, width))
        if found is None:
            sizes = self._any_sizes.bind([(1, count), *shapes])
            try:
                found = self._plan(sizes, width)
            except OtherForm:
                raise
            except ShapeError as error:
                raise AtLimit(error.reason, *error.suggestions, location=error.location) from None
            self._plans.put(key, found, found.launch.bytes)
        return found

    def _plan(self, sizes: dict[str, int], width: int) -> StepPlan:
        package = self._package
        launch = self.runner.decide(package.check_pinned(package.signature.check(sizes)))
        if not isinstance(launch, Launch):
            raise ShapeError("The state is past the model's last bucket.")
        variant = launch.variant
        values = variant.largest(variant.values(sizes))
        positions = state_positions(package.signature, variant.result)
        after = tuple(variant.outputs[i].at(values) for i in positions)
        plan = StepPlan(launch, positions, variant.outputs[0].at(values), after, None, {}, width)
        if not has_slots(variant) or _is_for_empty_state(variant):
            return plan
        widest = dict(values)
        if self._new:  # A variant may be for only some counts of tokens.
            own = [(name, v) for name, v in variant.variables.items() if v.dim == self._new]
            width = min([width, *(v.size(v.high) for _, v in own)]) if own else sizes[self._new]
            widest |= {name: v.at(width) for name, v in own}
        growth = {
            variant.variables[name].dim: evaluate(amount, widest)
            for name, amount in variant.programs["stepping"][0].grown.items()
            if {variant.variables[other].dim for other in names(amount)} <= self._of_token
        }
        plan = dataclasses.replace(plan, growth=growth, width=width)
        try:
            following = self._any_sizes.bind([(1, 1), *after])
        except ShapeError as error:
            raise OtherForm(error.reason, *error.suggestions) from None
        capacities = self.capacities(
            plan, {name: max(sizes[name] + growth.get(name, 0), following[name]) for name in sizes}
        )
        stacks = self.instance(plan, capacities, self.lanes_for(1, capacities) or 1).stacks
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
            # Steps of all widths share stacks, except in the last few positions.
            if sizes[name] <= dim.high + extra // plan.width:
                extra //= plan.width
            size = _LEAST_CAPACITY if self._new else sizes[name]
            while size < sizes[name]:
                size *= 4
            size = min(size, dim.high + extra)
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
        if (found := self._bytes.get(key := tuple(capacities.items()))) is None:
            found = sum(math.prod(x.at(capacities)) * x.dtype.itemsize for x in self._state)
            self._bytes.put(key, found)
        return found

    def lanes(self, capacities: Sizes) -> int:
        """How many sequences the budget holds in such stacks. It may be none."""
        if not self._budget:
            return self._max_batch
        most = int(self._budget // max(self.slot_bytes(capacities), 1))
        if self._new and most > 1:  # One more is for the prompt that is being read.
            most -= 1
        return self._max_batch if most >= self._max_batch else (1 << most.bit_length()) // 2

    def lanes_for(self, count: int, capacities: Sizes) -> int:
        """Those of the stacks for so many sequences. They are too few if the budget is."""
        return min(next(n for n in self.lane_counts if n >= count), self.lanes(capacities))

    def fits(self, plan: StepPlan, capacities: Sizes) -> bool:
        """Whether the step can run in such stacks."""
        dims = self._package.signature.dims
        return plan.capacities is not None and all(
            least <= capacities[name] <= max(least, dims[name].high + plan.growth.get(name, 0))
            for name, least in plan.capacities.items()
        )

    def instance(self, plan: StepPlan, capacities: Sizes, lanes: int) -> StepInstance:
        variant = plan.launch.variant
        key = variant, lanes, plan.width, *capacities.values()
        found = self._instances.get(key)
        if found is None:
            (program,) = variant.programs["stepping"]
            assert program.layout.lanes is not None
            buckets = {name: n - plan.growth.get(name, 0) for name, n in capacities.items()}
            buckets |= {self._new: plan.width} if self._new else {}
            chosen = variant.capacities(plan.launch.sizes, program.layout.padded, buckets)
            chosen = variant.with_most_room(chosen)
            chosen[program.layout.lanes] = lanes
            found = StepInstance(self._package, self.runner.placement, variant, program, chosen)
            self._instances.put(key, found)
        return found

    def instances(self, checks_drafts: bool = False) -> list[Instance]:
        """All executables that sequences can need."""
        listed = self._instances_at(1, self.lane_counts)
        if self._new:
            listed += self._instances_at(self.chunk, [1])
        if self._new and checks_drafts:
            listed += self._instances_at(self.draft_width, self.lane_counts)
        return list({instance.key: instance for instance in listed}.values())

    def _instances_at(self, width: int, lane_counts: Sequence[int]) -> list[Instance]:
        dims = self._package.signature.dims
        options = [self._sizes(dim, width) for dim in dims.values()]
        found: dict[Hashable, Instance] = {}
        pooled: dict[Variant, list[StepPlan]] = {}
        for sizes in coverage.points(dims, options):
            with contextlib.suppress(ShapeError):  # Sizes that the function does not take.
                plan = self._plan(sizes, width)
                if plan.capacities is None:
                    found[plan.launch.instance.key] = plan.launch.instance
                else:
                    pooled.setdefault(plan.launch.variant, []).append(plan)
        for plans in pooled.values():
            # Sequences share stacks, so any capacity along one axis can meet any along another.
            for capacities in coverage.points(
                dims, [self._capacities_along(name, plans) for name in dims]
            ):
                for lanes in sorted({self.lanes_for(n, capacities) for n in lane_counts} - {0}):
                    instance = self.instance(plans[-1], capacities, lanes)
                    found[instance.key] = instance
        return list(found.values())

    def _capacities_along(self, name: str, plans: Sequence[StepPlan]) -> list[int]:
        """Those of the plans. A step of several elements can also end in any bucket between."""
        capacities = {plan.capacities[name] for plan in plans if plan.capacities is not None}
        step = self._package.signature.dims[name].multiple_of
        if plans[0].growth.get(name, 0) > step and not self._new:
            capacities.update(
                self.runner.plan.policy_alone(name).between(min(capacities), max(capacities))
            )
        return sorted(capacities)

    def _sizes(self, dim: Dim, width: int) -> list[int]:
        """Both ends of each bucket, as a step may leave it."""
        if dim.name == self._new:
            tops = self.runner.plan.policy_alone(dim.name).between(1, width)
            return sorted({min(size, width) for size in (1, 2, *tops, width)})
        if dim.name in self._of_token:
            return [1]
        sizes = {dim.low, *coverage.sizes_to_try(self.runner, dim.name)}
        policy = self._package.policies[dim.name]
        high = min(dim.high, policy.values[0]) if policy.kind == "budget" else max(sizes)
        tops = self.runner.plan.policy_alone(dim.name).between(dim.low, high)
        sizes.update(top - top % dim.multiple_of for top in tops)
        sizes |= {max(size + 1 - width, dim.low) for size in sizes}
        return sorted(sizes | {size + dim.multiple_of for size in sizes})


def reads_prompts(package: Package) -> bool:
    """Whether a step takes any number of tokens, and returns a row of logits for each."""
    new = new_tokens(package.signature)
    if new is None or (dim := package.signature.dims[new]).low > 1 or dim.multiple_of > 1:
        return False
    return not dim.sizes and all(len(v.outputs[0].shape) == 3 for v in package.variants)


def has_only_steps(package: Package) -> bool:
    """Whether a generator's executables can be listed, but not those of plain calls."""
    if not any(map(has_slots, package.variants)) or not reads_prompts(package):
        return False
    return package.signature.limits[str(new_tokens(package.signature))] is None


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
