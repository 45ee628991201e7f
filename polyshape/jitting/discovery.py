"""Finds the dynamic axes from the calls seen, when `ps.jit` is given none."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping

from polyshape.inputs.trees import Path, label


def _name(path: Path, axis: int) -> str:
    """An identifier, whatever the keys are. Some word characters, such as ², fit in none."""
    words = re.sub(r"\W", "_", f"{label(path)}_{axis}")
    name = "".join(c if f"_{c}".isidentifier() else "_" for c in words)
    return name if name.isidentifier() else f"_{name}"


class Discovery:
    """An axis is dynamic once it has changed. Axes that have always been equal share a name."""

    def __init__(self, shapes: Mapping[Path, tuple[int, ...]]) -> None:
        self._first = shapes
        self._groups: dict[tuple[Path, int], Hashable] = {
            (path, axis): size for path, shape in shapes.items() for axis, size in enumerate(shape)
        }
        self._varying: set[tuple[Path, int]] = set()

    def observe(self, shapes: Mapping[Path, tuple[int, ...]]) -> dict[Path, dict[int, str]]:
        """Takes one more call into account, and returns the name of each dynamic axis."""
        leaders: dict[Hashable, tuple[Path, int]] = {}
        names: dict[tuple[Path, int], str] = {}
        found: dict[Path, dict[int, str]] = {}
        for (path, axis), group in self._groups.items():
            size = shapes[path][axis]
            self._groups[path, axis] = leader = leaders.setdefault((group, size), (path, axis))
            if size != self._first[path][axis]:
                self._varying.add((path, axis))
            if (path, axis) in self._varying:
                if leader not in names:
                    name = _name(*leader)
                    while name in names.values():
                        name += "_"
                    names[leader] = name
                found.setdefault(path, {})[axis] = names[leader]
        return found
