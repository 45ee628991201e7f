"""Finds the template for a call of a `ps.jit` function that is traced at each size.

The first trace of a skeleton says nothing about what depends on the sizes. So the function is
traced at a few sizes nearby too, the *probes*, and the template is made from all that are alike.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from polyshape.bucketing.policies import power_of_two
from polyshape.compiler.masking import LARGE_CONSTANT
from polyshape.frontend.concrete.callbacks import Callbacks
from polyshape.frontend.concrete.sample import Reading, Sample
from polyshape.frontend.concrete.template import Template
from polyshape.inputs.options import MAX_EXECUTABLES
from polyshape.inputs.signature import Signature
from polyshape.ir.corners import Corners
from polyshape.ir.lookup import Filling, Lookup, Point
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Variant
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.weights import moved
from polyshape.tables import Table

# Both parities, other remainders, and the strides at which a skeleton tends to come back.
_OFFSETS = (1, -2, 5, -1, 2, -3, 8, -8, 3, 4, -4, 16, -16, 32, -32, 64)
_ENOUGH_SIZES = 5
_KEPT_SAMPLES = 16
# Traces at given sizes, or returns None if the function refuses them.
Probe: TypeAlias = Callable[[Mapping[str, int]], Trace | None]


class _Runnable(NamedTuple):
    """A template, with the variant that runs it and the two tables of that variant's lookup."""

    template: Template
    variant: Variant
    fillings: Table[Point, Sequence[Filling]]
    ceilings: Table[Point, Mapping[str, int]]


@dataclasses.dataclass
class _Kind:
    """The templates of one skeleton, oldest first, and some samples of each pattern."""

    templates: list[_Runnable] = dataclasses.field(default_factory=list)
    samples: dict[bytes, list[Sample]] = dataclasses.field(default_factory=dict)


class _Call(NamedTuple):
    """One that needs a template. `top` is the point of its buckets."""

    reading: Reading
    sample: Sample
    kind: _Kind
    top: Point
    probe: Probe


class Retracer:
    """The templates of one signature.

    Args:
        dims: The retraced dimensions.
        compile: Makes a template's variant.
    """

    def __init__(
        self, signature: Signature, dims: Sequence[str], compile: Callable[[Trace], Variant]
    ) -> None:
        self.dims = tuple(dims)
        self._signature = signature
        self._compile = compile
        self._corners = Corners()
        self._callbacks = Callbacks()
        self._kinds: Table[Hashable, _Kind] = Table(MAX_EXECUTABLES)
        self._first_points: Table[int, Point] = Table()
        self._shared: set[str] = set()

    @property
    def unshared(self) -> list[str]:
        """The dimensions along which no two traces have been alike, probes included."""
        return [name for name in self.dims if name not in self._shared]

    def variant(self, trace: Trace, buckets: Mapping[str, int], probe: Probe) -> Variant:
        """One that applies at the trace's point, and has room in these buckets."""
        reading = Reading(self._callbacks.switched(trace, will_run=True), self.dims)
        kind = self._kinds.get(reading.skeleton) or _Kind()
        like = next((samples[-1] for samples in kind.samples.values() if samples), None)
        sample, top = reading.sample(self._corners, like), tuple(buckets[n] for n in self.dims)
        call = _Call(reading, sample, kind, top, probe)
        self._note(reading)
        # First those that this bucket has compiled already, and then the best informed.
        for found in sorted(reversed(kind.templates), key=lambda t: top not in t.ceilings):
            if filling := found.template.fill(sample):
                break
        else:
            found = self._learn(call)
            filling = found.template.fill(sample)
            assert filling is not None
        others = [f for f in found.fillings.get(sample.point, ()) if f.guards != filling.guards]
        found.fillings.put(sample.point, [filling, *others], filling.bytes)
        self._make_room(call, found, filling)
        return found.variant

    def _note(self, reading: Reading) -> None:
        """Learns along which dimensions a skeleton comes back."""
        key = hash(reading.skeleton)
        earlier = self._first_points.get(key, reading.point)
        self._first_points.put(key, earlier)
        pairs = zip(self.dims, earlier, reading.point, strict=True)
        self._shared.update(name for name, before, now in pairs if before != now)

    def _alike(self, call: _Call, sizes: Mapping[str, int]) -> Reading | None:
        """The trace at other sizes, if it has the same skeleton."""
        trace = call.probe(sizes)
        if trace is None:
            return None
        other = Reading(self._callbacks.switched(trace, will_run=False), self.dims)
        self._note(other)
        return other if other.skeleton == call.reading.skeleton else None

    def _explore(self, call: _Call) -> list[tuple[Reading, list[Sample]]]:
        """Samples of this skeleton, grouped by pattern. The largest group comes first."""
        groups = {call.reading.pattern: (call.reading, [call.sample])}
        tried = {call.sample.point}
        for axis, name in enumerate(self.dims):
            for sizes in self._probes(call.reading.trace, name, call.top[axis]):
                counts = (len({s.point[axis] for s in each}) for _, each in groups.values())
                if max(counts) >= _ENOUGH_SIZES:
                    break
                point = tuple(sizes[dim] for dim in self.dims)
                if point not in tried and (other := self._alike(call, sizes)):
                    _, samples = groups.setdefault(other.pattern, (other, []))
                    samples.append(other.sample(self._corners, call.sample))
                tried.add(point)
        return sorted(groups.values(), key=lambda group: -len(group[1]))

    def _learn(self, call: _Call) -> _Runnable:
        """The most general template that the sample fills. That of its own pattern always does."""
        self._kinds.put(call.reading.skeleton, kind := call.kind)
        for first, found in self._explore(call):
            kept = kind.samples.setdefault(first.pattern, [])
            kept[:] = [*kept, *found][-max(_KEPT_SAMPLES * len(self.dims), len(found)) :]
            template = Template(first, kept, self._signature.dims)
            if template.fill(call.sample):
                break
        self._shared.update(template.varying)
        fillings: Table[Point, Sequence[Filling]] = Table()
        lookup = Lookup(self.dims, fillings)
        variant = dataclasses.replace(self._compile(template.trace(_placed)), lookup=lookup)
        made = _Runnable(template, variant, fillings, lookup.ceilings)
        kind.templates = [*kind.templates, made][-MAX_EXECUTABLES:]
        return made

    def _probes(self, trace: Trace, name: str, top: int) -> Iterator[dict[str, int]]:
        """Sizes at which `name` has moved: alone, and with others that may have to follow it."""
        dims = self._signature.dims
        here = {dim: trace.point[dim] for dim in dims}
        symbolic = {v.dim for v in trace.variables.values()} | trace.fixed.keys() - set(self.dims)
        tied = [dim for dim in dims if dim not in symbolic and dim not in self.dims]
        step = dims[name].multiple_of
        ends = (top - top % step - here[name], (top // 2 // step + 1) * step - here[name])
        offsets = [*ends, *(offset * step for offset in _OFFSETS)]
        if dims[name].sizes:
            offsets = sorted((size - here[name] for size in dims[name].sizes or ()), key=abs)[:16]
        equal = [dim for dim in tied if here[dim] == here[name]]
        for moved_too in dict.fromkeys([tuple(equal), (), (*tied, *self.dims)]):
            for offset in offsets:
                sizes = here | {dim: here[dim] + offset for dim in (name, *moved_too)}
                if self._signature.admits(sizes):
                    yield sizes

    def _make_room(self, call: _Call, found: _Runnable, filling: Filling) -> None:
        """Gives each free variable a capacity for this bucket, which should last for all of it."""
        room = found.ceilings.get(call.top)
        if room is None:
            room = self._largest(call, found.template) if filling.values else {}
        capacities = {
            name: room[name] if room.get(name, 0) >= value else power_of_two()(value)
            for name, value in filling.values.items()
        }
        found.ceilings.put(call.top, capacities)

    def _largest(self, call: _Call, template: Template) -> dict[str, int]:
        """The largest values up to a bucket, rounded up unless they are surely at its top."""
        samples, top = [s for each in call.kind.samples.values() for s in each], call.top
        sizes = {dim: call.reading.trace.point[dim] for dim in self._signature.dims}
        sizes |= zip(self.dims, top, strict=True)
        is_new = top not in (s.point for s in samples) and self._signature.admits(sizes)
        if is_new and (other := self._alike(call, sizes)):
            samples.append(other.sample(self._corners, samples[-1]))
        seen: dict[str, dict[Point, int]] = collections.defaultdict(dict)
        for sample in samples:
            filling = template.fill(sample)
            if filling and np.less_equal(sample.point, top).all():
                for name, value in filling.values.items():
                    seen[name][sample.point] = value
        return {
            name: values[top]
            if top in values and _rises(values)
            else power_of_two()(max(values.values()))
            for name, values in seen.items()
        }


def _rises(values: Mapping[Point, int]) -> bool:
    pairs = ((p, q) for p in values for q in values if np.less_equal(p, q).all())
    return all(values[p] <= values[q] for p, q in pairs)


def _placed(x: Array) -> Array:
    return moved(x, None) if isinstance(x, np.ndarray) and x.size >= LARGE_CONSTANT else x
