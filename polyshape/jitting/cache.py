"""Takes a call of a `ps.jit` function to the op of its signature."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from polyshape.frontend.advice import announce
from polyshape.frontend.function import Function, function_name
from polyshape.inputs import leaves, shardings
from polyshape.inputs.axes import Axes
from polyshape.inputs.calls import Calls
from polyshape.inputs.dim import Dim
from polyshape.inputs.ragged import paths_inside
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import Node, Path, label
from polyshape.ir.sizes import Report
from polyshape.jitting import placement
from polyshape.jitting.captured import Captured
from polyshape.jitting.discovery import Discovery
from polyshape.jitting.lists import ListWatch
from polyshape.jitting.nested import Nested
from polyshape.jitting.op import Op, Route
from polyshape.jitting.runner import Shared
from polyshape.jitting.settings import Settings
from polyshape.jitting.structure import Structure
from polyshape.jitting.variants import Findings
from polyshape.lowering import compat
from polyshape.lowering.dims import Shape, var
from polyshape.lowering.types import Array
from polyshape.runtime.executables.store import Store
from polyshape.runtime.explain import Explanation, explain
from polyshape.tables import Table

_T = TypeVar("_T")


class Cache:
    """The traces and executables of one function. `jax.clear_caches()` empties it.

    Attributes:
        calls: From a call to its structure.
        usages: From a structure, JAX's settings and the arrays' types, to how such a call is run.
        found: From the same to its op, for calls that need more than that to be run.
        nested: The function as a plain `jax.jit`.
        captured: The mutable objects that the function closes over, once it has been traced.
    """

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._settings = settings
        self._lock = threading.RLock()
        self._start()
        compat.register_cache(self, "polyshape.jit")

    def cache_clear(self) -> None:
        self._store.clear()
        self._start()

    def _start(self) -> None:
        settings = self._settings
        self._warned: set[str] = set()
        self._lists = ListWatch(function_name(settings.fn))
        self.calls = Calls(settings.parameters, self._structure)
        self.usages: Table[Hashable, Route] = Table()
        self.found: Table[Hashable, Op] = Table()
        self.nested = Nested(settings)
        self.captured: Captured | None = None
        self._shared = Shared(self._store, Findings(self.on_fallback), self._lock)
        self._structures: Table[Hashable, Structure] = Table()
        self._traced: Table[Structure, leaves.Positions] = Table()
        self._narrowed: Table[Hashable, Structure] = Table()
        self._followers: Table[Hashable, tuple[Structure, Structure]] = Table()
        self._ops: Table[Hashable, Op] = Table()
        self._integers: Table[Hashable, dict[Path, int]] = Table()
        self._discoveries: Table[Hashable, Discovery] = Table()

    def cache_info(self) -> None:
        """JAX asks this of each cache that it knows."""

    def explain(self) -> Explanation:
        for runner in self._shared.latest:
            return explain(runner.package, runner)
        return Explanation(function_name(self._settings.fn), {}, [], [])

    def on_fallback(self, dim: str, report: Report) -> None:
        if report.strategy == "retraced":  # It is still one compile per bucket.
            return
        name, strict = function_name(self._settings.fn), self._settings.options.strict
        announce(name, dim, report, strict=strict, warn=dim not in self._warned)
        self._warned.add(dim)

    def narrowed(
        self, general: Structure, values: Sequence[Any], scalars: leaves.Positions | None = None
    ) -> Structure:
        """That of a call with these leaves, in which `scalars` are traced: all or none.

        By default they are those that have worked so far.
        """
        scalars = self._traced.get(general, general.scalars) if scalars is None else scalars
        if scalars == general.scalars:
            return general
        key = general, *[repr(values[i]) for i in general.scalars]
        found = self._narrowed.get(key)
        if found is None:
            found = self._structure(general.treedef.unflatten(values), scalars)
            self._narrowed.put(key, found)
        return found

    def choosing(
        self, general: Structure, values: Sequence[Any], use: Callable[[Structure], _T]
    ) -> _T:
        """`use` of the call's structure, with its scalars traced if the function takes that."""
        if not general.scalars:
            return use(general)

        def attempt(scalars: leaves.Positions) -> _T:
            result = use(self.narrowed(general, values, scalars))
            self._traced.put(general, scalars)
            return result

        return leaves.traced_or_static(self._traced.get(general, general.scalars), attempt)

    def integers(self, structure: Structure, arrays: Sequence[Array]) -> dict[Path, int]:
        """The ints of a call that are sizes, by their positions among its arrays."""
        key = structure, *(getattr(x, "shape", ()) for x in arrays)
        found = self._integers.get(key)
        if found is None:
            self._integers.put(key, found := self._settings.integers(structure.root, arrays))
        return found

    def op(
        self,
        structure: Structure,
        context: Hashable,
        arrays: Sequence[Array],
        sizes: frozenset[Path],
    ) -> Op:
        """That of calls with arrays like these, under the settings `context`.

        The arrays at `sizes` carry an int each.
        """
        leaves.refuse_objects(structure.root)
        avals = [*map(placement.aval_of, arrays, structure.root.array_paths())]
        shapes = dict(zip(structure.root.array_paths(), (a.shape for a in avals), strict=True))
        with self._lock:
            structure = self._following(structure, list(shapes.values()))
            kinds = (structure, context, sizes, *((a.dtype, a.weak_type, a.ndim) for a in avals))
            symbolic, dims = self._axes(structure.root, shapes, sizes, kinds)
            key = (kinds, *symbolic.values())
            op = self._ops.get(key)
            if op is None:
                pairs = zip(symbolic.items(), avals, strict=True)
                specs = {path: ArraySpec(shape, a.dtype, a.weak_type) for (path, shape), a in pairs}
                op = self._new_op(structure, specs, dims, sizes)
            op.signature.bind(list(shapes.values()))  # Its errors name the user's arguments.
            self.captured = self.captured or Captured(
                self._settings.fn, self._shared.findings.constants
            )
            self._ops.put(key, op)
            self._lists.observe(structure.root, shapes, self._store.totals()["compiles"])
        return op

    def _structure(
        self, call: tuple[Any, Any], scalars: leaves.Positions | None = None
    ) -> Structure:
        made = Structure.of(self._settings.parameters, call, scalars)
        identity = made.identity()
        with self._lock:
            found = self._structures.get(identity, made)
            self._structures.put(identity, found)
        return found

    def _following(self, structure: Structure, shapes: Sequence[tuple[int, ...]]) -> Structure:
        """One structure for all sizes, once its static data has been seen to follow an axis."""
        general = structure.following(shapes)
        if general is None:
            return structure
        identity = general.identity()
        first, general = self._followers.get(identity, (structure, general))
        self._followers.put(identity, (first, general))
        return structure if first is structure else general

    def _axes(
        self,
        root: Node,
        shapes: Mapping[Path, tuple[int, ...]],
        sizes: frozenset[Path],
        kinds: Hashable,
    ) -> tuple[dict[Path, Shape], dict[str, Dim]]:
        """The symbolic shapes. As `jax.jit` takes empty arrays, so does a name without a `Dim`."""
        settings = self._settings
        if settings.options.dynamic_axes is None:
            # A batch from `ps.stack` is padded already.
            inside = paths_inside(root)
            watched = {path: shape for path, shape in shapes.items() if path not in inside}
            seen = self._discoveries.get(kinds) or Discovery(watched)
            self._discoveries.put(kinds, seen)
            found = seen.observe(shapes)
            symbolic = {
                path: tuple(
                    var(found[path][i]) if i in found.get(path, ()) else size
                    for i, size in enumerate(shape)
                )
                for path, shape in shapes.items()
            }
            return symbolic, {n: Dim(n, min=0) for axes in found.values() for n in axes.values()}
        axes = Axes(settings.options.dynamic_axes, root, shapes, allow_absent=True, integers=sizes)
        if not axes.partial:
            settings.options.check_dimensions(axes.dims)
        dims = {n: dim if n in axes.declared else Dim(n, min=0) for n, dim in axes.dims.items()}
        return axes.shapes, dims

    def _new_op(
        self,
        structure: Structure,
        specs: Mapping[Path, ArraySpec],
        dims: Mapping[str, Dim],
        sizes: frozenset[Path],
    ) -> Op:
        settings = self._settings
        policies, dims = settings.options.policies(dims)
        constraints = tuple(c for c in settings.options.constraints if c.names <= dims.keys())
        function = inner = Function(
            settings.traced,
            Signature(specs, dims, constraints, sizes),
            structure.root,
            structure.treedef,
            concrete=settings.options.trace == "concrete",
            follows_axes=structure.follows_axes,
        )
        if settings.options.has_shardings:
            inner = dataclasses.replace(function, fn=lambda *a, **k: Nested(settings)(*a, **k))
        return Op(
            name=function_name(settings.fn),
            function=function,
            policies=policies,
            shared=self._shared,
            options=self._options(structure),
            reason=self._novelty(function),
            inner=inner,
            defaults=settings.options.left_to_us(dims),
        )

    def _options(self, structure: Structure) -> placement.JitOptions:
        given, root, inputs = self._settings.options.jit_options, structure.root, None
        if "in_shardings" in given:
            args, _ = structure.treedef.unflatten([0] * structure.treedef.num_leaves)
            inputs = shardings.of_arguments(given["in_shardings"], root, args)
        paths = enumerate(root.array_paths())
        return placement.JitOptions(
            passed_on={name: given[name] for name in placement.PASSED_ON if name in given},
            donated=[i for i, path in paths if path[0] in self._settings.options.donated],
            inputs=inputs,
            outputs=given.get("out_shardings"),
        )

    def _novelty(self, function: Function) -> str:
        """What sets a signature apart from the one before."""
        if not self._ops:
            return "the first call"
        last = next(reversed(self._ops.values())).function
        for path, spec in function.signature.arrays.items():
            old = last.signature.arrays.get(path, spec)
            if old != spec:
                weak = "" if old.weak_type == spec.weak_type else " with another weak type"
                return f"{label(path)} was {old} and is now {spec}{weak}"
        before = dict(last.call.leaves())
        for path, node in function.call.leaves():
            if node.kind == "static" and path in before and before[path].snapshot != node.snapshot:
                return f"the static argument {label(path)} is now {node.fingerprint}"
        same = last.call is function.call
        return "JAX's configuration changed" if same else "the arguments' structure changed"
