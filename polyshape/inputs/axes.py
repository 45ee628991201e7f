"""Reads `dynamic_axes`, in each of its spellings, against a call's arguments."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from polyshape.inputs.arguments import Parameters
from polyshape.inputs.dim import Dim
from polyshape.inputs.ragged import UNNAMED, Ragged, is_packed, paths_inside
from polyshape.inputs.trees import Node, Path, label
from polyshape.lowering.dims import Shape, Size, names, parse, var
from polyshape.lowering.errors import SpecError, Suggestion

_SPELLINGS = Suggestion(
    'use None, {0: "batch"}, ["batch", None], [0, 1] or "batch, _", or a matching pytree of these.'
)


def _is_index(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _is_axis(value: Any) -> bool:
    if isinstance(value, str):
        return len(split_commas(value)) <= 1
    return value is None or isinstance(value, Dim)


def names_a_size(entry: Any) -> bool:
    """Whether an entry, given for a scalar, makes that a size."""
    if isinstance(entry, str):
        return _is_axis(entry) and entry.strip() not in ("", "_", "...")
    return isinstance(entry, Dim)


def split_commas(text: str) -> list[str]:
    pieces, depth = [""], 0
    for char in text:
        depth += (char == "(") - (char == ")")
        if char == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += char
    return [piece.strip() for piece in pieces]


def _steps(key: Any) -> list[str]:
    """The steps of a path such as `cache.layers.*.k` or `cache['k'][0]`."""
    return [step for step in re.split(r"[./\[\]'\"]+", str(key)) if step]


def by_path(
    dynamic_axes: Any, parameters: Parameters, option: str = "dynamic_axes"
) -> dict[str, Any]:
    """The entries by argument name or path. Checks what can be checked without arguments."""
    if isinstance(dynamic_axes, tuple | list):
        if parameters.accepted is not None and len(dynamic_axes) > len(parameters.positional):
            raise SpecError(
                f"{option} has {len(dynamic_axes)} entries, but the function takes "
                f"{len(parameters.positional)} positional arguments (params= is not counted)."
            )
        return {parameters.name(i): entry for i, entry in enumerate(dynamic_axes)}
    if not isinstance(dynamic_axes, Mapping) or not all(isinstance(k, str) for k in dynamic_axes):
        raise SpecError(
            f"{option} must be a dict by argument name or a tuple by position; "
            f"got {dynamic_axes!r}.",
            Suggestion('write {"x": {0: "batch"}} or ({0: "batch"},).'),
        )
    for key in dynamic_axes:
        parameters.check_name([*_steps(key), key][0], option)
    return dict(dynamic_axes)


def select(node: Node, path: Path, key: Any) -> list[tuple[Path, Node]]:
    """The nodes below `node` that a key or a path names. `*` stands for any one step."""
    if key in node.keys:
        return [((*path, key), node.children[node.keys.index(key)])]
    found = [(path, node)]
    for step in _steps(key) or [""]:
        found = [
            ((*above, name), child)
            for above, parent in found
            for name, child in zip(parent.keys, parent.children, strict=True)
            if step in ("*", str(name))
        ]
    return found


class Axes:
    """`dynamic_axes`, applied to one call.

    Args:
        integers: The ints for which `shapes` already has a carrier's shape. See `integers.py`.
        any_bucket: Whether the buckets of each `Ragged` become dimensions.

    Attributes:
        integers: The ints that are sizes. Each has a carrier's shape in `shapes`.
        shapes: Each array's shape, with expressions at its dynamic axes.
        dims: The dimensions, in order of appearance.
        declared: The names that were given as a `Dim`.
        buckets: Those of `dims` that are the buckets of a `Ragged`.
        partial: Whether an entry's argument is absent or None in this call.
    """

    def __init__(
        self,
        entries: Mapping[str, Any],
        root: Node,
        shapes: Mapping[Path, tuple[int, ...]],
        *,
        allow_absent: bool = False,
        integers: Collection[Path] = (),
        any_bucket: bool = False,
    ) -> None:
        self._concrete = {path: () if path in integers else s for path, s in shapes.items()}
        self.integers: frozenset[Path] = frozenset()
        self._axes: dict[Path, dict[int, Size | None]] = {}  # None: anonymous.
        self._dims: dict[str, Dim] = {}
        self._in_ragged = paths_inside(root)
        self._bucket_names: dict[Hashable, str] = {}
        self.partial = False
        for key, entry in entries.items():
            if allow_absent and [*_steps(key), key][0] not in root.keys:
                self.partial = True
            elif entry is not None:
                self._descend(root, (), key, entry)

        taken = set(
            names(*(s for axes in self._axes.values() for s in axes.values() if s is not None))
        )
        self.buckets: set[str] = set()
        for path, node in root.walk() if any_bucket else ():
            if node.cls is Ragged:
                self._free_buckets(node, path, taken)
        self.shapes: dict[Path, Shape] = {}
        self.dims: dict[str, Dim] = {}
        for path, concrete in shapes.items():
            shape: list[Size] = [0, 0] if path in self.integers else list(concrete)
            for axis, size in sorted(self._axes.get(path, {}).items()):
                if size is None:
                    name = re.sub(r"\W", "_", f"{label(path)}_{axis}")
                    while name in taken:
                        name += "_"
                    taken.add(name)
                    size = var(name)
                if isinstance(size, int) and size != concrete[axis]:
                    raise SpecError(
                        f"dynamic_axes gives axis {axis} of {label(path)} the size {size}, "
                        f"but it has size {concrete[axis]}."
                    )
                shape[axis] = size
                self.dims.update({n: self._dims.get(n) or Dim(n) for n in sorted(names(size))})
            self.shapes[path] = tuple(shape)
        self.declared = frozenset(self._dims)

    def _descend(self, node: Node, path: Path, key: Any, entry: Any) -> None:
        found = select(node, path, key)
        if not found:
            known = ", ".join(label(p) for p, _ in node.walk(path) if p != path)
            raise SpecError(
                f"dynamic_axes names {label((*path, key))!r}, which is not among the arguments "
                f"given: {known[:400] or 'none'}."
            )
        for below, child in found:
            self._apply(child, below, entry)

    def _apply(self, node: Node, path: Path, entry: Any) -> None:
        if entry is None or node.kind == "none":
            self.partial |= entry is not None
            return
        if node.kind == "static" and isinstance(node.value, int | np.integer):
            raise SpecError(
                f"dynamic_axes has an entry for {label(path)}, which is static.",
                Suggestion(
                    "pass the int as a plain argument, not listed in static_argnums or "
                    "static_argnames: the function can still use it as a size."
                ),
            )
        if node.kind == "static":
            raise SpecError(f"dynamic_axes has an entry for {label(path)}, which is not an array.")
        if self._concrete.get(path) == () and names_a_size(entry):
            self._assign_integer(path, entry)
        elif node.kind == "array" or self._is_for_leaves(node, path, entry):
            for below, leaf in node.walk(path):
                if leaf.cls is Ragged:
                    self._assign_examples(leaf, below, entry)
                elif (
                    leaf.kind == "array"
                    and below not in self._in_ragged
                    and (leaf is node or not leaf.is_setting)
                ):
                    self._assign(below, entry, broadcast=leaf is not node)
        elif isinstance(entry, Mapping):
            for key, inner in entry.items():
                self._descend(node, path, key, inner)
        else:
            children = entry if isinstance(entry, tuple | list) else None
            if children is None and type(entry) is node.cls:
                children = [getattr(entry, str(key), None) for key in node.keys]
            if children is None or len(children) != len(node.children):
                raise SpecError(
                    f"The dynamic_axes entry {entry!r} does not match {label(path)}, which has "
                    f"the parts {list(node.keys)}.",
                    _SPELLINGS,
                )
            for key, child, inner in zip(node.keys, node.children, children, strict=True):
                self._apply(child, (*path, key), inner)

    def _is_for_leaves(self, node: Node, path: Path, entry: Any) -> bool:
        """Whether `entry` describes axes, and not the parts of a pytree."""
        are_scalars = node.keys and all(self._concrete.get((*path, k)) == () for k in node.keys)
        if are_scalars and isinstance(entry, list) and any(map(names_a_size, entry)):
            return False
        if isinstance(entry, Mapping):
            return all(map(_is_index, entry)) and all(map(_is_axis, entry.values()))
        if isinstance(entry, list) or (type(entry) is tuple and node.kind == "dict"):
            return all(map(_is_axis, entry)) or all(map(_is_index, entry))
        return isinstance(entry, str)

    def _assign_examples(self, node: Node, path: Path, entry: Any) -> None:
        """To `dynamic_axes`, a `Ragged` is a vector of examples."""
        first, *others = ((*path, "sizes", name) for name in node.children[1].keys)
        self._assign(first, entry, broadcast=False)
        if 0 not in self._axes[first]:
            return
        size = self._axes[first][0]
        if size is None:
            raise SpecError(f"dynamic_axes must give the examples of {label(path)} a name.")
        self._axes |= {other: {0: size} for other in others}
        for name in node.children[2].keys:
            examples, _, block, *_ = self._concrete[*path, "carriers", name]
            self._axes[*path, "carriers", name] = {0: size, 2: size // (examples // block)}
        if not is_packed(node):
            self._axes[*path, "data"] = {0: size}

    def _free_buckets(self, node: Node, path: Path, taken: set[str]) -> None:
        """Buckets that are equal in the example, and of one dimension, stay equal."""

        def free(leaf: Path, axis: int, what: str, formula: str, times: int = 1) -> None:
            owner = path if UNNAMED in formula else ()
            key = what, formula, owner, self._concrete[leaf][axis] // times
            if key not in self._bucket_names:
                name = re.sub(r"\W+", "_", f"{what}_{formula}").strip("_")
                while name in taken:
                    name += "_"
                taken.add(name)
                self._bucket_names[key] = name
                self.buckets.add(name)
            self._axes.setdefault(leaf, {})[axis] = times * var(self._bucket_names[key])

        for name in node.children[2].keys:
            examples, _, block, *_ = self._concrete[*path, "carriers", name]
            free((*path, "carriers", name), 3, "longest", name)
            free((*path, "carriers", name), 4, "sum", name)
        for axis, formula in enumerate(node.value[0]):
            if formula is not None and is_packed(node):
                free((*path, "data"), 0, "sum", formula, examples // block)
            elif formula is not None:
                free((*path, "data"), axis + 1, "longest", formula)

    def _assign_integer(self, path: Path, entry: Any) -> None:
        if path in self.integers:
            raise SpecError(f"dynamic_axes names {label(path)} twice.")
        size = self._size(entry, label(path))
        if isinstance(size, int):
            raise SpecError(
                f"dynamic_axes gives {label(path)} the constant size {size}.",
                Suggestion("give it a name, or list it in static_argnames instead."),
            )
        self.integers |= {path}
        self._axes[path] = {0: size}

    def _assign(self, path: Path, entry: Any, *, broadcast: bool) -> None:
        shape = self._concrete[path]
        where = f"{label(path)}, which has shape {shape}"
        advice = Suggestion(f'select leaves by path: {{"{label(path[:-1])}.<key>": ...}}.')
        fixes = [advice] if broadcast else []
        if isinstance(entry, str):
            pairs = list(enumerate(self._notation(entry, len(shape), where, fixes)))
        elif isinstance(entry, Mapping) and all(map(_is_index, entry)):
            pairs = list(entry.items())
        elif isinstance(entry, Sequence) and all(map(_is_index, entry)):
            pairs = [(axis, "") for axis in entry]
        elif isinstance(entry, Sequence):
            pairs = list(enumerate(entry))
        else:
            raise SpecError(f"{entry!r} is not a dynamic_axes entry for {where}.", _SPELLINGS)

        axes = self._axes.setdefault(path, {})
        for axis, spec in pairs:
            if not -len(shape) <= axis < len(shape):
                raise SpecError(f"dynamic_axes names axis {axis} of {where}.", *fixes)
            if spec is None or spec == "_":
                continue
            if axis % len(shape) in axes:
                raise SpecError(
                    f"dynamic_axes names axis {axis % len(shape)} of {label(path)} twice."
                )
            axes[int(axis) % len(shape)] = self._size(spec, f"axis {axis} of {label(path)}")

    @staticmethod
    def _notation(text: str, rank: int, where: str, fixes: list[Suggestion]) -> list[str]:
        """`jax.export`'s notation, as one item per axis."""
        items = split_commas(text)
        if len(items) == 1 and re.fullmatch(r"\(.*\)", items[0], re.DOTALL) and "," in text:
            items = split_commas(items[0][1:-1])
        if not items[-1]:
            items.pop()
        if items[-1:] == ["..."]:
            items[-1:] = ["_"] * (rank - len(items) + 1)
        if len(items) != rank or "" in items:
            raise SpecError(
                f"The dynamic_axes entry {text!r} must list every axis of {where}.",
                *fixes,
                Suggestion("write _ for a static axis, or end with ... for all the rest."),
            )
        return items

    def _size(self, spec: Any, where: str) -> Size | None:
        if isinstance(spec, Dim):
            if self._dims.setdefault(spec.name, spec) != spec:
                raise SpecError(
                    f"The dimension {spec.name!r} is declared twice, as {self._dims[spec.name]!r} "
                    f"and, for {where}, as {spec!r}.",
                    Suggestion("declare it once, and use its bare name elsewhere."),
                )
            return var(spec.name)
        if not isinstance(spec, str):
            raise SpecError(f"The spec of {where} must be a name, a ps.Dim or None; got {spec!r}.")
        try:
            return parse(spec) if spec else None
        except SpecError as error:
            raise SpecError(f"In the spec of {where}: {error.reason}") from None
