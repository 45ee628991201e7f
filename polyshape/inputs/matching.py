"""Checks a call against the arguments that a model was exported with, by key path."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from polyshape.inputs.fingerprint import fingerprint, is_plain
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import Node, Path, Static, label
from polyshape.lowering.errors import ShapeError, Suggestion


class Match:
    """Where the exported arguments are among the flattened leaves of a call.

    Attributes:
        arrays: The position of each exported array.
        donors: The caller's nodes, from which results of the same classes can be rebuilt.
    """

    def __init__(self, exported: Node, given: Node, optional: Collection[str] = ()) -> None:
        positions = {path: i for i, (path, _) in enumerate(given.leaves())}
        expected = dict(exported.leaves())
        # A function leaf cannot be saved, so the stand-in for its class comes back without it.
        missing = [
            path
            for path, node in expected.items()
            if path not in positions
            and not (len(path) == 1 and path[0] in optional)
            and not (len(path) > 1 and node.kind == "static" and not is_plain(node.value))
        ]
        extra = [path for path in positions if path not in expected]
        if missing or extra:
            parts = [
                f"{word} {', '.join(map(label, paths[:8]))}{', ...' * (len(paths) > 8)}"
                for word, paths in (("missing", missing), ("unexpected", extra))
                if paths
            ]
            raise ShapeError(
                f"The arguments differ from those exported: {'; '.join(parts)}.",
                Suggestion("pass arrays, not lists, in the structure used at export."),
            )
        self.arrays = [positions[path] for path, node in expected.items() if node.kind == "array"]
        self._statics = [
            (positions[path], path, node)
            for path, node in expected.items()
            if node.kind == "static" and path in positions
        ]
        theirs = dict(given.walk())
        self.donors: dict[Any, Node] = {}
        for path, node in exported.walk():
            other = theirs.get(path)
            if other is None or other.kind not in ("object", "namedtuple", "static"):
                continue
            if node.kind == other.kind == "object" and not node.holds(other.value):
                _refuse_static(f"The static fields of {label(path)} were", node, other.value)
            if node.saved_fingerprint:
                self.donors[other.identity] = other

    def check_statics(self, leaves: Sequence[Any]) -> None:
        for position, path, node in self._statics:
            leaf = leaves[position]
            value = leaf.value if isinstance(leaf, Static) else leaf
            if not node.holds(value):
                _refuse_static(f"The static argument {label(path)} was", node, value)


def _refuse_static(subject: str, node: Node, value: Any) -> None:
    raise ShapeError(
        f"{subject} {node.fingerprint} at export; this call has {fingerprint(value)}.",
        Suggestion("pass the same value, export a model for each value, or use ps.jit."),
    )


def check_type(path: Path, spec: ArraySpec, aval: Any, weak_matters: bool) -> None:
    if aval.dtype != spec.dtype:
        raise ShapeError(
            f"The argument {label(path)} must have dtype {spec.dtype}; it has {aval.dtype}.",
            Suggestion(f"convert it with np.asarray(..., dtype='{spec.dtype}')."),
        )
    if aval.weak_type != spec.weak_type and weak_matters:
        was, fix = (
            ("a Python scalar", "a Python scalar, or export with an array")
            if spec.weak_type
            else (
                "an array",
                f"np.asarray(..., dtype='{spec.dtype}'), or export with a Python scalar",
            )
        )
        raise ShapeError(
            f"The argument {label(path)} was {was} at export. Its weak type differs in this call, "
            "which would change how the function promotes dtypes.",
            Suggestion(f"pass {fix}."),
        )
