"""Notices a list of examples that keeps a `ps.jit` function compiling.

Each example's axes get buckets of their own, so nearly every list is a new combination.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping

from polyshape.inputs.trees import Node, Path, label
from polyshape.lowering.errors import FallbackWarning

_LEAST_EXAMPLES = 3
_MOST_LEVELS = 5
_COMPILES = 3


class ListWatch:
    def __init__(self, name: str) -> None:
        self._name = name
        self._has_warned = False
        # By a list's path, its last shapes, the count of compiles then, and its strikes.
        self._seen: dict[Path, tuple[list[object], int, int]] = {}

    def observe(self, root: Node, shapes: Mapping[Path, tuple[int, ...]], compiles: int) -> None:
        """To call for each new shape of a call. A list gets a strike for each compile in a row."""
        for path, listed in () if self._has_warned else _uneven_lists(root, shapes):
            last, before, strikes = self._seen.get(path, (listed, compiles, 0))
            is_to_blame = compiles > before and _is_reshuffled(last, listed)
            strikes = strikes + 1 if is_to_blame else 0
            self._seen[path] = listed, compiles, strikes
            if strikes >= _COMPILES:
                self._has_warned = True
                warnings.warn(
                    f"{self._name!r} keeps compiling, as {label(path)} is a list of examples that "
                    "each have their own size. Make one batch of it with ps.stack, and compute on "
                    "that with ps.vmap.",
                    FallbackWarning,
                    stacklevel=2,
                )
                return


def _uneven_lists(
    root: Node, shapes: Mapping[Path, tuple[int, ...]]
) -> Iterator[tuple[Path, list[object]]]:
    """The lists whose items have one structure but not one shape, with the shapes of each."""
    for path, node in root.walk():
        if node.kind in ("list", "tuple") and len(node.children) >= _LEAST_EXAMPLES:
            parts = [child.array_paths() for child in node.children]
            ranks = [
                [len(shapes[*path, key, *below]) for below in each]
                for key, each in zip(node.keys, parts, strict=True)
            ]
            if all(each == parts[0] for each in parts) and all(each == ranks[0] for each in ranks):
                listed: list[object] = [
                    tuple(shapes[*path, key, *below] for below in parts[0]) for key in node.keys
                ]
                if len(set(listed)) > 1:
                    yield path, listed


def _is_reshuffled(last: list[object], now: list[object]) -> bool:
    """The levels of a pyramid change too, but they are few, and the larger ones stay the larger."""

    def order(listed: list[object]) -> list[int]:
        return sorted(range(len(listed)), key=listed.__getitem__)  # type: ignore[arg-type]

    return len(now) > _MOST_LEVELS or order(last) != order(now)
