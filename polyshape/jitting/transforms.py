"""A `ps.jit` function under `grad`, `jvp` and `vmap`, when no `jit` is around them.

The call is the op of `polyshape/call_op.py`. Each transformation turns it into the call of a
derived function, so what finally runs is the whole transformed function, padded.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from polyshape.call_op import (
    Callee,
    Derivative,
    Extents,
    Flags,
    Forward,
    call_p,
    chosen,
    merged,
    zero_tangents,
)
from polyshape.inputs.trees import Node
from polyshape.ir.sizes import Report, in_dimensions
from polyshape.jitting import derived
from polyshape.jitting.derived import Note
from polyshape.jitting.op import Op
from polyshape.jitting.placement import data_of
from polyshape.jitting.recording import Playback
from polyshape.lowering import compat
from polyshape.lowering.dims import Bounds, Condition, Shape, Size, evaluate, names, var
from polyshape.lowering.types import Array, AxisData
from polyshape.runtime.arrays.padded import Padded
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.rows import Split


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a call has shown of its result, besides the arrays.

    Attributes:
        root: The result's structure, and `unflatten` what puts it together.
        shapes: Those of the arrays, in terms of the dimensions. They may be upper limits.
        sizes: The size of each dimension.
        guards: The sizes at which `shapes` holds.
        fixed: The dimensions that its trace saw as ints.
        is_shared: Whether the traces of other sizes run the same program.
    """

    root: Node
    unflatten: Callable[[Sequence[Array]], Any]
    shapes: Sequence[Shape] = ()
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    guards: Sequence[Condition] = ()
    fixed: Mapping[str, Report] = dataclasses.field(default_factory=dict)
    is_shared: bool = False

    @staticmethod
    def of(launch: Launch | Split) -> Outcome:
        assert isinstance(launch, Launch)
        guards = () if launch.variant.lookup else [g.condition for g in launch.variant.guards]
        tree = launch.result
        outcome = Outcome(tree.root, tree.unflatten, _result_shapes(launch), launch.sizes, guards)
        is_shared = launch.variant.lookup is not None
        return dataclasses.replace(outcome, fixed=launch.variant.reports, is_shared=is_shared)

    @property
    def note(self) -> Note:
        """That of a derived function."""
        note: Note = self.root.children[2].value
        return note

    @property
    def more(self) -> int:
        """How many arrays of its own a derived function has returned."""
        return len(self.root.children[1].children)

    def inner(self) -> Outcome:
        """Of a derived function, the outcome of the one that it was made from."""
        rest = [None] * self.more
        return dataclasses.replace(
            self,
            root=self.root.children[0],
            unflatten=lambda arrays: self.unflatten([*arrays, *rest])[0],
            shapes=self.shapes[: len(self.shapes) - self.more],
        )


def _result_shapes(launch: Launch) -> list[Shape]:
    """In the user's dimensions. A size that does not follow from those is at its upper limit."""
    variant, capacities = launch.variant, launch.instance.capacities
    ranges = {name: (v.low, v.high) for name, v in variant.variables.items()}
    ends: dict[str, tuple[Size, Size]] = {
        name: (var(name), var(name)) if v.dim in launch.sizes else (1, capacities[name])
        for name, v in variant.variables.items()
    }
    exact = {name for name, v in variant.variables.items() if v.dim in launch.sizes}
    most = variant.with_most_room(capacities)
    for name, limit in variant.computed.items():
        is_roomy = name not in variant.sized or most[name] == capacities[name]
        ends[name] = 1, Bounds(ranges, ends).interval(limit)[1] if is_roomy else capacities[name]
        ranges[name] = 1, Bounds(ranges).range(limit)[1]

    def size_of(size: Size) -> Size:
        largest = size if names(size) <= exact else Bounds(ranges, ends).interval(size)[1]
        return in_dimensions(largest, variant.variables)

    return [tuple(map(size_of, spec.shape)) for spec in variant.outputs]


def call(op: Op, arrays: Sequence[Array]) -> tuple[Outcome, list[Array]]:
    """The op's results, under whatever transformations there are."""
    if not compat.is_eager():  # As when a pullback is called under `jit`.
        with op.context.settings():
            tree, outputs = op.inner(arrays)
        return Outcome(tree.root, tree.unflatten), outputs
    callee = _JitCall(op)
    if compat.is_tracing():
        outputs = call_p.bind(*arrays, callee=callee, sizes=())
    else:  # JAX would not take a `Padded`.
        outputs = callee.run(arrays, ())
    return callee.outcome, outputs


class _JitCall(Callee):
    """One call. Whichever method runs it leaves the outcome."""

    outcome: Outcome

    def __init__(self, op: Op) -> None:
        self._op = op

    def run(self, arrays: Sequence[Array], _: Extents) -> list[Array]:
        launch, outputs = self._op.run(arrays)
        self.outcome = Outcome.of(launch)
        return outputs

    def batched(
        self, arrays: Sequence[Array], _: Extents, axis: AxisData, axes: Sequence[int | None]
    ) -> tuple[list[Array], list[int | None]]:
        op, name = self._op, compat.axis_name(axis)
        has_lanes = any(a is not None for a in axes)
        if name is None and not has_lanes:
            self.outcome, outputs = call(op, arrays)
            return outputs, [None] * len(outputs)
        # Like any axis that nobody has named, the lanes become dynamic once their number changes.
        if op.lanes.setdefault((axes, name), axis.size) != axis.size:
            op.lanes[axes, name] = None
        lanes = op.lanes[axes, name]
        size = var(_unused("lanes", op)) if lanes is None else lanes
        pairs = zip(op.shapes, axes, strict=True)
        shapes = [shape if a is None else (*shape[:a], size, *shape[a:]) for shape, a in pairs]
        settings = axes, 0 if has_lanes else axis.size, name, axis.spmd_name
        outcome, outputs = call(op.derive(derived.with_lanes, settings, shapes, arrays), arrays)
        flags = outcome.note.flags
        inner = [shape[flag:] for shape, flag in zip(outcome.shapes, flags, strict=False)]
        self.outcome = dataclasses.replace(outcome.inner(), shapes=inner)
        return outputs, [0 if flag else None for flag in flags]

    def jvp(
        self, arrays: Sequence[Array], _: Extents, nonzero: Flags, tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Results and tangents come from one program."""
        outcome, outputs = _push(self._op, arrays, nonzero, chosen(nonzero, tangents), None)
        self.outcome, flags = outcome.inner(), outcome.note.flags
        results = outputs[: len(flags)]
        return results, merged(flags, outputs[len(flags) :], zero_tangents(results))

    def forward(self, arrays: Sequence[Array], _: Extents, nonzero: Flags, is_vjp: bool) -> Forward:
        # Padded residuals have no meaning that an outer transformation could follow.
        op, keeps = self._op, is_vjp and not compat.is_tracing()
        settings = nonzero, op.recordings
        plain = (*settings, False) if keeps else None
        first = op.derive(derived.forward, (*settings, keeps), op.shapes, arrays, stand_in=plain)
        if keeps:
            launch, outputs = first.run(arrays, keep_padding=True)
            outcome = Outcome.of(launch)
        else:
            outcome, outputs = call(first, arrays)
        self.outcome, moving = outcome.inner(), outcome.note.flags
        results, residuals = [*map(op.cropped, outputs[: len(moving)])], outputs[len(moving) :]
        derivative = _Derivative(op, nonzero, outcome, [x.shape for x in residuals])
        return Forward(results, moving, [*arrays, *map(data_of, residuals)], derivative)


def _unused(name: str, op: Op) -> str:
    return _unused(f"{name}_", op) if name in op.signature.dims else name


def _push(
    op: Op,
    primals: Sequence[Array],
    nonzero: Flags,
    tangents: Sequence[Array],
    again: Playback | None,
) -> tuple[Outcome, list[Array]]:
    shapes, arrays = [*op.shapes, *chosen(nonzero, op.shapes)], [*primals, *tangents]
    return call(op.derive(derived.with_tangents, (nonzero, again), shapes, arrays), arrays)


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative(Derivative):
    """It holds the call's arrays, and then the residuals, which are padded.

    Attributes:
        forward: The outcome of the forward pass.
        kept: The true shape of each residual.
    """

    op: Op
    nonzero: Flags
    forward: Outcome
    kept: Sequence[tuple[int, ...]]

    def _playback(self) -> Playback:
        """What stands for the function from now on."""
        forward, recordings = self.forward, self.op.recordings
        recording = forward.note.recording
        assert recording is not None
        recordings.keep(recording)
        used = None if forward.is_shared else recording
        return Playback(recordings, tuple(forward.fixed.items()), used)

    def push(self, held: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        primals = held[: len(self.nonzero)]
        return _push(self.op, primals, self.nonzero, tangents, self._playback())[1]

    def pull(
        self, held: Sequence[Array], given: Flags, cotangents: Sequence[Array]
    ) -> list[Array | None]:
        flags = self.forward.note.flags
        used = tuple(merged(flags, given, [False] * len(flags)))
        if compat.is_eager():
            note, outputs = self._pull_now(held, used, cotangents)
        else:
            second = derived.backward(self.op.inner, self.nonzero, self._playback(), used, Note())
            with self.op.context.settings():
                _, outputs, note = second(*held[: len(self.nonzero)], *cotangents)
        return merged(note.flags, outputs, [None] * len(note.flags))

    def _pull_now(
        self, held: Sequence[Array], used: Flags, cotangents: Sequence[Array]
    ) -> tuple[Note, list[Array]]:
        op, forward, note = self.op, self.forward, self.forward.note
        primals, data = held[: len(self.nonzero)], held[len(self.nonzero) :]
        shapes = chosen(used, forward.shapes[: len(used)])
        limits = (tuple(evaluate(size, forward.sizes) for size in shape) for shape in shapes)
        cotangents = [*map(op.shared.store.trips.widened, cotangents, limits)]
        guards = [guard for guard in forward.guards if guard.names <= op.signature.dims.keys()]
        settings = self.nonzero, self._playback(), used
        plain = (*settings, Note())
        if note.forward is None or compat.is_tracing():
            arrays = [*primals, *cotangents]
            second = op.derive(derived.backward, plain, [*op.shapes, *shapes], arrays, guards)
            outcome, outputs = call(second, arrays)
            return outcome.note, outputs
        arrays = [*primals, *map(Padded, data, self.kept), *cotangents]
        shapes = [*op.shapes, *forward.shapes[len(used) :], *shapes]
        second = op.derive(
            derived.backward, (*settings, note), shapes, arrays, guards, stand_in=plain
        )
        launch, outputs = second.run(arrays)
        return Outcome.of(launch).note, outputs
