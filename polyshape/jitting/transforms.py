"""A `ps.jit` function under `grad`, `jvp` and `vmap`, when no `jit` is around them.

The call is an op of JAX at its true shapes. Each of its rules turns it into the call of a derived
function, so what finally runs is the whole transformed function, padded.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching

from polyshape.bucketing import host
from polyshape.inputs.trees import Node
from polyshape.ir.sizes import Report, in_dimensions
from polyshape.jitting import derived
from polyshape.jitting.derived import Flags, Note, chosen, merged
from polyshape.jitting.op import Op, Route
from polyshape.jitting.recording import Playback
from polyshape.lowering import compat
from polyshape.lowering.dims import Bounds, Condition, Shape, Size, evaluate, names, var
from polyshape.runtime.arrays.padded import Padded
from polyshape.runtime.calling.launch import Launch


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
    unflatten: Callable[[Sequence[Any]], Any]
    shapes: Sequence[Shape] = ()
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    guards: Sequence[Condition] = ()
    fixed: Mapping[str, Report] = dataclasses.field(default_factory=dict)
    is_shared: bool = False

    @staticmethod
    def of(route: Route) -> Outcome:
        launch = route.usage.decision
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
    for name, limit in variant.computed.items():
        ends[name] = 1, Bounds(ranges, ends).interval(limit)[1]
        ranges[name] = 1, Bounds(ranges).range(limit)[1]

    def size_of(size: Size) -> Size:
        largest = size if names(size) <= exact else Bounds(ranges, ends).interval(size)[1]
        return in_dimensions(largest, variant.variables)

    return [tuple(map(size_of, spec.shape)) for spec in variant.outputs]


class _Slot:
    """A parameter of the op, in which whatever runs it leaves the outcome."""

    outcome: Outcome


def call(op: Op, arrays: Sequence[Any]) -> tuple[Outcome, list[Any]]:
    """The op's results, under whatever transformations there are."""
    if not compat.is_eager():  # As when a pullback is called under `jit`.
        with op.context.settings():
            tree, outputs = op.inner(arrays)
        return Outcome(tree.root, tree.unflatten), outputs
    slot = _Slot()
    run = _call_p.bind if compat.is_tracing() else _run  # JAX would not take a `Padded`.
    outputs = run(*arrays, op=op, slot=slot)
    return slot.outcome, outputs


def _run(*arrays: Any, op: Op, slot: _Slot) -> list[Any]:
    route, outputs = op.run(arrays)
    slot.outcome = Outcome.of(route)
    return outputs


def _batch(axis: Any, arrays: Sequence[Any], axes: Any, *, op: Op, slot: _Slot) -> Any:
    name, axes = compat.axis_name(axis), tuple(axes)
    has_lanes = any(a is not None for a in axes)
    if name is None and not has_lanes:
        slot.outcome, outputs = call(op, arrays)
        return outputs, [None] * len(outputs)
    # As with any axis that nobody has named, the lanes become dynamic once their number changes.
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
    slot.outcome = dataclasses.replace(outcome.inner(), shapes=inner)
    return outputs, [0 if flag else None for flag in flags]


def _unused(name: str, op: Op) -> str:
    return _unused(f"{name}_", op) if name in op.signature.dims else name


def _push(
    op: Op, primals: Sequence[Any], nonzero: Flags, tangents: Sequence[Any], again: Playback | None
) -> tuple[Outcome, list[Any]]:
    shapes, arrays = [*op.shapes, *chosen(nonzero, op.shapes)], [*primals, *tangents]
    return call(op.derive(derived.with_tangents, (nonzero, again), shapes, arrays), arrays)


def _zeros(arrays: Sequence[Any]) -> list[Any]:
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in arrays]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Op, slot: _Slot) -> Any:
    nonzero = tuple(type(x) is not ad.Zero for x in tangents)
    outcome, outputs = _push(op, primals, nonzero, chosen(nonzero, tangents), None)
    slot.outcome, flags = outcome.inner(), outcome.note.flags
    results = outputs[: len(flags)]
    return results, merged(flags, outputs[len(flags) :], _zeros(results))


@dataclasses.dataclass(frozen=True, eq=False)
class _Linear:
    """The derivative of a call: from its arrays, residuals and tangents, to the results' tangents.

    Attributes:
        forward: The outcome of the forward pass.
        types: Those of the results' tangents.
        kept: The true shape of each residual, which is padded.
    """

    op: Op
    nonzero: Flags
    forward: Outcome
    types: Sequence[Any]
    kept: Sequence[tuple[int, ...]]

    def playback(self) -> Playback:
        """What stands for the function from now on."""
        forward, recordings = self.forward, self.op.recordings
        recording = forward.note.recording
        assert recording is not None
        recordings.keep(recording)
        used = None if forward.is_shared else recording
        return Playback(recordings, tuple(forward.fixed.items()), used)

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        first, second = len(self.nonzero), len(self.nonzero) + len(self.kept)
        return operands[:first], operands[first:second], operands[second:]


def _linearize(is_vjp: bool, flags: Sequence[bool], *primals: Any, op: Op, slot: _Slot) -> Any:
    # Padded residuals have no meaning that an outer transformation could follow.
    nonzero, keeps = tuple(flags), is_vjp and not compat.is_tracing()
    # The backward pass reads the arguments again, when the caller may have reused a NumPy array.
    primals = tuple(x if isinstance(x, jax.Array) else copy.deepcopy(x) for x in primals)
    settings = nonzero, op.recordings
    plain = (*settings, False) if keeps else None
    first = op.derive(derived.forward, (*settings, keeps), op.shapes, primals, stand_in=plain)
    if keeps:
        route, outputs = first.run(primals, keep_padding=True)
        outcome = Outcome.of(route)
    else:
        outcome, outputs = call(first, primals)
    slot.outcome, moving = outcome.inner(), outcome.note.flags
    results, residuals = [*map(op.cropped, outputs[: len(moving)])], outputs[len(moving) :]
    zeros = _zeros(results)
    types = [zero.aval for zero in chosen(moving, zeros)]
    linear = _Linear(op, nonzero, outcome, types, [x.shape for x in residuals])
    data = [x.data if isinstance(x, Padded) else x for x in residuals]

    def tangents_of(tangents: Sequence[Any]) -> list[Any]:
        found = _linear_p.bind(*primals, *data, *chosen(nonzero, tangents), linear=linear)
        return merged(moving, found, zeros)

    return results, moving, tangents_of


def _tangents(*operands: Any, linear: _Linear) -> list[Any]:
    primals, _, tangents = linear.split(operands)
    return _push(linear.op, primals, linear.nonzero, tangents, linear.playback())[1]


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: _Linear) -> list[Any]:
    op, forward = linear.op, linear.forward
    primals, data, tangents = linear.split(operands)
    given = tuple(type(x) is not ad.Zero for x in cotangents)
    if not any(given):
        return [None] * len(operands)
    note = forward.note
    used = tuple(merged(note.flags, given, [False] * len(note.flags)))
    arrays = [*primals, *chosen(given, cotangents)]
    if not compat.is_eager():
        second = derived.backward(op.inner, linear.nonzero, linear.playback(), used, Note())
        with op.context.settings():
            _, outputs, found = second(*arrays)
    else:
        found, outputs = _pull(linear, used, primals, data, arrays[len(primals) :])
    results = merged(found.flags, outputs, [None] * len(tangents))
    pairs = zip(results, tangents, strict=True)
    results = [x if ad.is_undefined_primal(tangent) else None for x, tangent in pairs]
    return [*[None] * (len(primals) + len(data)), *results]


def _pull(
    linear: _Linear,
    used: Flags,
    primals: Sequence[Any],
    data: Sequence[Any],
    cotangents: Sequence[Any],
) -> tuple[Note, list[Any]]:
    op, forward, note = linear.op, linear.forward, linear.forward.note
    shapes = chosen(used, forward.shapes[: len(used)])
    limits = (tuple(evaluate(size, forward.sizes) for size in shape) for shape in shapes)
    cotangents = [*map(host.widened, cotangents, limits)]
    guards = [guard for guard in forward.guards if guard.names <= op.signature.dims.keys()]
    settings = linear.nonzero, linear.playback(), used
    plain = (*settings, Note())
    if note.forward is None or compat.is_tracing():
        arrays = [*primals, *cotangents]
        second = op.derive(derived.backward, plain, [*op.shapes, *shapes], arrays, guards)
        outcome, outputs = call(second, arrays)
        return outcome.note, outputs
    arrays = [*primals, *map(Padded, data, linear.kept), *cotangents]
    shapes = [*op.shapes, *forward.shapes[len(used) :], *shapes]
    second = op.derive(derived.backward, (*settings, note), shapes, arrays, guards, stand_in=plain)
    route, outputs = second.run(arrays)
    return Outcome.of(route).note, outputs


def _batch_linear(axis: Any, operands: Sequence[Any], axes: Any, *, linear: _Linear) -> Any:
    tangents = functools.partial(_tangents, linear=linear)
    if all(a is None for a in axes):
        return tangents(*operands), [None] * len(linear.types)
    return jax.vmap(tangents, tuple(axes))(*operands), [0] * len(linear.types)


def _jvp_linear(operands: Sequence[Any], tangents: Sequence[Any], *, linear: _Linear) -> Any:
    nonzero = tuple(type(x) is not ad.Zero for x in tangents)

    def varying(*varied: Any) -> list[Any]:
        return _tangents(*merged(nonzero, varied, operands), linear=linear)

    return jax.jvp(varying, chosen(nonzero, operands), chosen(nonzero, tangents))


_call_p = core.Primitive("polyshape_jit")
_call_p.multiple_results = True
_call_p.def_impl(_run)
batching.fancy_primitive_batchers[_call_p] = _batch
ad.primitive_jvps[_call_p] = _jvp
compat.register_linearization(_call_p, _linearize)

_linear_p = core.Primitive("polyshape_jit_linear")
_linear_p.multiple_results = True
_linear_p.def_impl(_tangents)
_linear_p.def_abstract_eval(lambda *_, linear: linear.types)
compat.register_lowering(_linear_p, compat.lower_fun(_tangents, multiple_results=True))
batching.fancy_primitive_batchers[_linear_p] = _batch_linear
ad.primitive_jvps[_linear_p] = _jvp_linear
ad.primitive_transposes[_linear_p] = _transpose
