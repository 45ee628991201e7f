"""Sorts the traces of an export, one for each size of the retraced dimensions, into templates."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence

from polyshape.frontend.concrete.sample import Reading, Sample
from polyshape.frontend.concrete.template import Template
from polyshape.inputs.dim import Dim
from polyshape.ir.corners import Corners
from polyshape.ir.lookup import Filling, Lookup, Point
from polyshape.ir.trace import Trace


@dataclasses.dataclass
class _Group:
    """The samples of one skeleton and one pattern, and the reading of the first."""

    reading: Reading
    samples: list[Sample]


class Sorter:
    """Takes traces, best the largest first, and keeps only what differs between them.

    Args:
        dims: The retraced dimensions.
    """

    def __init__(self, dims: Sequence[str]) -> None:
        self._dims = tuple(dims)
        self._corners = Corners()
        self._groups: dict[Hashable, dict[bytes, _Group]] = {}
        self._number_bytes = 0

    @property
    def bytes(self) -> int:
        return self._corners.bytes + self._number_bytes

    @property
    def skeletons(self) -> int:
        return len(self._groups)

    def add(self, trace: Trace) -> None:
        reading = Reading(trace, self._dims)
        groups = self._groups.setdefault(reading.skeleton, {})
        like = next((group.samples[-1] for group in groups.values()), None)
        group = groups.setdefault(reading.pattern, _Group(reading, []))
        like = group.samples[-1] if group.samples else like
        group.samples.append(reading.sample(self._corners, like))
        self._number_bytes += reading.numbers.nbytes

    def traces(self, dims: Mapping[str, Dim]) -> list[tuple[Trace, Lookup | None]]:
        """As few as serve all samples. One that serves a single sample needs no lookup."""
        found: list[tuple[Trace, Lookup | None]] = []
        for groups in self._groups.values():
            templates: dict[Template, dict[Point, list[Filling]]] = {}
            for group in sorted(groups.values(), key=lambda group: -len(group.samples)):
                left = [sample for sample in group.samples if not _place(sample, templates)]
                if left and len(group.samples) == 1:
                    found.append((group.reading.trace, None))
                elif left:
                    template = Template(group.reading, group.samples, dims)
                    templates[template] = collections.defaultdict(list)
                    placed = [_place(sample, templates) for sample in left]
                    assert all(placed)
            found += [(t.trace(), Lookup(self._dims, dict(each))) for t, each in templates.items()]
        return found


def _place(sample: Sample, templates: Mapping[Template, dict[Point, list[Filling]]]) -> bool:
    for template, fillings in templates.items():
        if filling := template.fill(sample):
            fillings[sample.point].append(filling)
            return True
    return False
