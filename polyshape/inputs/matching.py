"""Checks a call against the arguments that a model was exported with, by key path."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from polyshape.inputs import reads
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.fingerprint import fingerprint, is_plain
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.statics import static_key
from polyshape.inputs.trees import CLASSES, Node, Path, label, unwrapped
from polyshape.inputs.watch import Watch
from polyshape.lowering import compat
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.types import Array, Aval

_TRACED = (jax.core.Tracer, compat.DimExpr)
_SAME_VALUE = Suggestion("pass the same value, export a model for each value, or use ps.jit.")


class Match:
    """Where the exported arguments are among the flattened leaves of a call that fits them.

    Attributes:
        arrays: The position of each exported array.
        is_all_leaves: Whether those are all the leaves, in order.
        statics: The position of each exported static leaf that the call gives.
        traced: Whether one of the arrays is a tracer, or a symbolic size.
        originals: The caller's nodes, from which a loaded model rebuilds results of their classes.
        watch: Over what the code of its static values and classes reads, if it has any code.

    Raises:
        ShapeError: The call does not fit.
    """

    def __init__(
        self, exported: Node, given: Node, leaves: Sequence[Any], parameters: Parameters
    ) -> None:
        self.arrays: list[int] = []
        self.statics: list[int] = []
        self.originals: dict[Any, Node] = {}
        self.watch: Watch | None = None
        self._class_reads: dict[type, reads.Reads] = {}
        self._leaves = leaves
        self._parameters = parameters
        self._positions = {path: i for i, (path, _) in enumerate(given.leaves())}
        self._missing: list[Path] = []
        self._unexpected: list[Path] = []
        self._children(exported, given, (), stand_in=False)
        if self._missing or self._unexpected:
            self._refuse_paths()
        self.traced = any(isinstance(leaves[i], _TRACED) for i in self.arrays)
        self.is_all_leaves = self.arrays == list(range(len(leaves)))
        del self._leaves  # A match outlives its call, whose arrays it must not keep.

    def _children(self, exported: Node, given: Node, path: Path, stand_in: bool) -> None:
        """`stand_in`: whether this is, or is inside, a plain dict or tuple in place of a class."""
        theirs = dict(zip(given.keys, given.children, strict=True))
        for key, node in zip(exported.keys, exported.children, strict=True):
            other = theirs.pop(key, None)
            if stand_in and _is_unsaveable(node) and (other is None or other.kind == "none"):
                continue
            if other is not None:
                self._node(node, other, (*path, key), stand_in)
            elif path or not (key in self._parameters.optional or self._is_default(key, node)):
                self._missing += _ends(node, (*path, key))
        for key, other in theirs.items():
            if path or not self._is_default(key, other):
                self._unexpected += _ends(other, (*path, key))

    def _is_default(self, name: str, node: Node) -> bool:
        """Whether an argument such as None, which only one side gives, is what the other means."""
        defaults = self._parameters.empty_defaults
        if defaults is None and not node.leaves():
            warnings.warn(
                f"The argument {name!r} is given only at export, or only in this call, and is "
                "taken to be at its default, which this model does not record. To have that "
                "checked, export it again.",
                stacklevel=2,
            )
            return True
        return defaults is not None and not node.children and defaults.get(name) == node.kind

    def _node(self, node: Node, other: Node, path: Path, stand_in: bool) -> None:
        if node.is_leaf and other.is_leaf:
            self._leaf(node, other, path)
        elif node.is_leaf or other.is_leaf:
            self._missing += _ends(node, path)
            self._unexpected += _ends(other, path)
        elif node.kind in CLASSES and other.kind in CLASSES:
            self._class(node, other, path)
            self._children(node, other, path, stand_in)
        elif other.kind in ("dict", "tuple") and node.kind in CLASSES:
            self._children(node, other, path, stand_in=True)
        elif node.kind == other.kind or (stand_in and {node.kind, other.kind} <= {"tuple", "list"}):
            if node.keys == other.keys and static_key(node.keys) != static_key(other.keys):
                _refuse(f"The keys of {label(path)} were {node.keys}", f"{other.keys}")
            self._children(node, other, path, stand_in)
        else:
            _refuse_class(node, other, path)

    def _leaf(self, node: Node, other: Node, path: Path) -> None:
        position = self._positions[path]
        if node.kind == "array":
            self.arrays.append(position)
            return
        value = unwrapped(self._leaves[position])
        if not node.holds(value):
            _refuse_static(f"The static argument {label(path)} was", node, value)
        self._check_reads(f"The static argument {label(path)}", node, value)
        self.statics.append(position)
        if other.kind == "static":
            self.originals[node.identity] = other

    def _class(self, node: Node, other: Node, path: Path) -> None:
        if not node.is_of(other.cls):
            _refuse_class(node, other, path)
        if node.kind == other.kind == "object" and not node.holds(other.value):
            _refuse_static(f"The static fields of {label(path)} were", node, other.value)
        if node.keys != other.keys and set(node.keys) == set(other.keys):
            _refuse(f"The fields of {label(path)} were in the order {node.keys}", f"{other.keys}")
        if node.kind == other.kind == "object":
            self._check_reads(f"A static field of {label(path)}", node, other.value)
        if node.class_reads:
            if other.cls not in self._class_reads:
                self._class_reads[other.cls] = reads.of_class(other.cls, self._watching())
            now = self._class_reads[other.cls]
            _require_unchanged(f"The class of {label(path)}", node.class_reads, now)
        self.originals[node.identity] = other

    def _check_reads(self, subject: str, node: Node, value: Any) -> None:
        if node.reads:
            _require_unchanged(subject, node.reads, reads.of_value(value, self._watching()))

    def _watching(self) -> Watch:
        self.watch = self.watch or Watch()
        return self.watch

    def _refuse_paths(self) -> NoReturn:
        parts = []
        for word, paths in (("missing", self._missing), ("unexpected", self._unexpected)):
            if paths:
                more = ", ..." if len(paths) > 8 else ""
                parts.append(f"{word} {', '.join(map(label, paths[:8]))}{more}")
        raise ShapeError(
            f"The arguments differ from those exported: {'; '.join(parts)}.",
            Suggestion(
                "use the structure of the export, with arrays for arrays, not lists or None."
            ),
            Suggestion("export a model for each structure, or use ps.jit."),
        )


def _is_unsaveable(node: Node) -> bool:
    """Whether the stand-in for a class may lack this part: it holds functions, or nothing."""
    return all(n.kind == "static" and not is_plain(n.value) for _, n in node.leaves())


def _ends(node: Node, path: Path) -> list[Path]:
    """The paths of the leaves, Nones and empty containers in `node`."""
    return [below for below, part in node.walk(path) if not part.children]


def _refuse(exported: str, given: str, *fixes: Suggestion) -> NoReturn:
    raise ShapeError(f"{exported} at export; this call has {given}.", *fixes or [_SAME_VALUE])


def _refuse_class(node: Node, other: Node, path: Path) -> NoReturn:
    was, now = (n.name or {"none": "None"}.get(n.kind, f"a {n.kind}") for n in (node, other))
    fix = "pass the same kind of container."
    if node.kind in CLASSES:
        fix = "pass that class, or a plain dict of its fields to run the exported class's code."
    if node.class_name and node.class_name == other.class_name:
        now = f"a class of that name with other code ({now})"
    _refuse(f"The argument {label(path)} was {was}", now, Suggestion(fix), _SAME_VALUE)


def _refuse_static(subject: str, node: Node, value: Any) -> NoReturn:
    given = fingerprint(value)
    if given == node.fingerprint:
        given = "one that looks the same, but has other code, defaults or state"
        if node.saved and node.saved.digest:
            python = node.saved.digest.basis.partition(" ")[0]
            if python != sys.implementation.cache_tag:
                given += f", or bytecode that cannot be compared with that of {python}"
    _refuse(f"{subject} {node.fingerprint}", given)


def _require_unchanged(subject: str, before: Mapping[str, str], now: reads.Reads) -> None:
    if names := now.changed_since(before):
        raise ShapeError(
            f"{subject} depends on {', '.join(names[:8])}, which is not as it was at export.",
            Suggestion("restore that, or export again."),
            Suggestion("pass a value that changes as an array argument."),
        )


def check_type(path: Path, spec: ArraySpec, aval: Aval, weak_matters: bool) -> None:
    if aval.dtype != spec.dtype:
        raise ShapeError(
            f"The argument {label(path)} must have dtype {spec.dtype}; it has {aval.dtype}.",
            Suggestion(f"convert it with np.asarray(..., dtype='{spec.dtype}')."),
        )
    if aval.weak_type != spec.weak_type and weak_matters:
        was, fix = "a Python scalar", "a Python scalar, or export with an array"
        if not spec.weak_type:
            was = "an array"
            fix = f"np.asarray(..., dtype='{spec.dtype}'), or export with a Python scalar"
        raise ShapeError(
            f"The argument {label(path)} was {was} at export. Its weak type differs in this call, "
            "which would change how the function promotes dtypes.",
            Suggestion(f"pass {fix}."),
        )


def check_not_narrowed(path: Path, spec: ArraySpec, x: Array) -> None:
    """For a 32-bit model called in x64 mode, where `jax.jit` would keep all 64 bits of `x`."""
    if type(x) in (float, complex) and spec.dtype.kind in "fc":
        with np.errstate(all="ignore"):
            rounded = complex(np.complex64(x))
        is_lost = not np.isclose(rounded, x, rtol=1e-6, atol=0, equal_nan=True)
    elif type(x) is int:
        is_lost = not -(2**31) <= x < 2**31
    else:
        is_lost = str(getattr(x, "dtype", "")) in ("int64", "uint64", "float64", "complex128")
    if is_lost:
        raise ShapeError(
            f"The argument {label(path)} needs 64 bits, and JAX is in x64 mode, but the model was "
            f"exported in 32-bit mode, for {spec.dtype}.",
            Suggestion(f"convert it with np.asarray(..., dtype='{spec.dtype}')."),
            Suggestion("export in x64 mode."),
        )
