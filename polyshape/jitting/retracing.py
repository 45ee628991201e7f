"""Finds the template for a call of a `ps.jit` function that is traced at each size.

The first trace of a skeleton says nothing about what depends on the sizes. So the function is
traced at a few sizes nearby too, the *probes*, and the template is made from all that are alike.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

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
from polyshape.runtime.arrays.weights import moved
from polyshape.tables import Table

# Both parities, other remainders, and the strides at which a skeleton tends to come back.
_OFFSETS = (1, -2, 5, -1, 2, -3, 8, -8, 3, 4, -4, 16, -16, 32, -32, 64)
_ENOUGH_SIZES = 5
_KEPT_SAMPLES = 16
# Traces at given sizes, or returns None if the function refuses them.
Probe: TypeAlias = Callable[[Mapping[str, int]], Trace | None]


@dataclasses.dataclass(frozen=True)
class _Known:
    """A template, with the variant that runs it. `fillings` is that of the variant's lookup."""

    template: Template
    variant: Variant
    fillings: Table[Point, Sequence[Filling]]


@dataclasses.dataclass
class _Kind:
    """The templates of one skeleton, oldest first, and some samples of each pattern."""

    known: list[_Known] = dataclasses.field(default_factory=list)
    samples: dict[bytes, list[Sample]] = dataclasses.field(default_factory=dict)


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
    def hopeless(self) -> list[str]:
        """The dimensions along which no two traces have been alike, probes included."""
        return [name for name in self.dims if name not in self._shared]

    def variant(self, trace: Trace, buckets: Mapping[str, int], probe: Probe) -> Variant:
        """One that applies at the trace's point, and has room in these buckets."""
        reading = Reading(self._callbacks.switched(trace, will_run=True), self.dims)
        kind, sample = self._read(reading)
        self._note(reading)
        top = tuple(buckets[name] for name in self.dims)
        # First those that this bucket has compiled already, and then the best informed.
        order = sorted(reversed(kind.known), key=lambda k: top not in _lookup(k).ceilings)
        for known in order:
            if filling := known.template.fill(sample):
                break
        else:
            known = self._learn(reading, kind, sample, buckets, probe)
            filling = known.template.fill(sample)
            assert filling is not None
        others = [f for f in known.fillings.get(sample.point, ()) if f.guards != filling.guards]
        known.fillings.put(sample.point, [filling, *others], filling.bytes)
        self._make_room(known, reading, kind, filling, top, probe)
        return known.variant

    def _read(self, reading: Reading) -> tuple[_Kind, Sample]:
        kind = self._kinds.get(reading.skeleton) or _Kind()
        like = next((samples[-1] for samples in kind.samples.values() if samples), None)
        return kind, reading.sample(self._corners, like)

    def _note(self, reading: Reading) -> None:
        """Learns along which dimensions a skeleton comes back."""
        key = hash(reading.skeleton)
        earlier = self._first_points.get(key, reading.point)
        self._first_points.put(key, earlier)
        pairs = zip(self.dims, earlier, reading.point, strict=True)
        self._shared.update(name for name, before, now in pairs if before != now)

    def _alike(
        self, reading: Reading, sample: Sample, sizes: Mapping[str, int], probe: Probe
    ) -> tuple[Reading, Sample] | None:
        """The trace at other sizes, if it has the same skeleton."""
        trace = probe(sizes)
        if trace is None:
            return None
        other = Reading(self._callbacks.switched(trace, will_run=False), self.dims)
        self._note(other)
        if other.skeleton != reading.skeleton:
            return None
        return other, other.sample(self._corners, sample)

    def _explore(
        self, reading: Reading, sample: Sample, buckets: Mapping[str, int], probe: Probe
    ) -> list[tuple[Reading, list[Sample]]]:
        """Samples of this skeleton, grouped by pattern. The largest group comes first."""
        groups = {reading.pattern: (reading, [sample])}
        tried = {sample.point}
        for axis, name in enumerate(self.dims):
            for sizes in self._probes(reading.trace, name, buckets):
                counts = (len({s.point[axis] for s in each}) for _, each in groups.values())
                if max(counts) >= _ENOUGH_SIZES:
                    break
                point = tuple(sizes[dim] for dim in self.dims)
                if point not in tried and (found := self._alike(reading, sample, sizes, probe)):
                    groups.setdefault(found[0].pattern, (found[0], []))[1].append(found[1])
                tried.add(point)
        return sorted(groups.values(), key=lambda group: -len(group[1]))

    def _learn(
        self,
        reading: Reading,
        kind: _Kind,
        sample: Sample,
        buckets: Mapping[str, int],
        probe: Probe,
    ) -> _Known:
        """The most general template that the sample fills. That of its own pattern always does."""
        self._kinds.put(reading.skeleton, kind)
        for first, found in self._explore(reading, sample, buckets, probe):
            kept = kind.samples.setdefault(first.pattern, [])
            kept[:] = [*kept, *found][-max(_KEPT_SAMPLES * len(self.dims), len(found)) :]
            template = Template(first, kept, self._signature.dims)
            if template.fill(sample):
                break
        self._shared.update(template.varying)
        fillings: Table[Point, Sequence[Filling]] = Table()
        variant = self._compile(template.trace(_placed))
        variant = dataclasses.replace(variant, lookup=Lookup(self.dims, fillings))
        kind.known[:] = [*kind.known, _Known(template, variant, fillings)][-MAX_EXECUTABLES:]
        return kind.known[-1]

    def _probes(
        self, trace: Trace, name: str, buckets: Mapping[str, int]
    ) -> Iterator[dict[str, int]]:
        """Sizes at which `name` has moved: alone, and with others that may have to follow it."""
        dims = self._signature.dims
        here = {dim: trace.point[dim] for dim in dims}
        symbolic = {v.dim for v in trace.variables.values()} | trace.fixed.keys() - set(self.dims)
        tied = [dim for dim in dims if dim not in symbolic and dim not in self.dims]
        step, top = dims[name].multiple_of, buckets[name]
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

    def _make_room(
        self,
        known: _Known,
        reading: Reading,
        kind: _Kind,
        filling: Filling,
        top: Point,
        probe: Probe,
    ) -> None:
        """Gives each free variable a capacity for this bucket, which should last for all of it."""
        ceilings = _lookup(known).ceilings
        room = ceilings.get(top)
        if room is None:
            room = self._largest(known, reading, kind, top, probe) if filling.values else {}
        ceilings.put(
            top,
            {
                name: room[name] if room.get(name, 0) >= value else power_of_two()(value)
                for name, value in filling.values.items()
            },
        )

    def _largest(
        self, known: _Known, reading: Reading, kind: _Kind, top: Point, probe: Probe
    ) -> dict[str, int]:
        """The largest values up to a bucket, rounded up unless they are surely at its top."""
        samples = [s for each in kind.samples.values() for s in each]
        sizes = {dim: reading.trace.point[dim] for dim in self._signature.dims}
        sizes |= zip(self.dims, top, strict=True)
        if top not in (s.point for s in samples) and self._signature.admits(sizes):
            found = self._alike(reading, samples[-1], sizes, probe)
            samples += found[1:] if found else []
        seen: dict[str, dict[Point, int]] = collections.defaultdict(dict)
        for sample in samples:
            filling = known.template.fill(sample)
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


def _lookup(known: _Known) -> Lookup:
    assert known.variant.lookup is not None
    return known.variant.lookup


def _placed(x: Any) -> Any:
    return moved(x, None) if isinstance(x, np.ndarray) and x.size >= LARGE_CONSTANT else x
