"""Takes a call of a `ps.jit` function to the runner of its signature."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.extend.backend

from polyshape.bucketing.policies import Policy
from polyshape.frontend.function import Function, function_name
from polyshape.inputs import options
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.axes import Axes
from polyshape.inputs.calls import Calls
from polyshape.inputs.dim import Dim
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import Node, Path, label
from polyshape.ir.package import Package
from polyshape.ir.sizes import Report
from polyshape.jitting import placement
from polyshape.jitting.captured import Captured
from polyshape.jitting.discovery import Discovery
from polyshape.jitting.runner import Shared, TracingRunner
from polyshape.jitting.splitting import Charge
from polyshape.jitting.structure import Structure
from polyshape.lowering import compat
from polyshape.lowering.dims import Condition, Shape, var
from polyshape.runtime.explain import Explanation, announce, explain
from polyshape.runtime.kernels import why_no_kernels
from polyshape.runtime.store import MAX_EXECUTABLES, Store
from polyshape.runtime.usage import Usage
from polyshape.tables import Table


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `ps.jit`, checked. `entries` is `dynamic_axes` by path, or None."""

    fn: Callable[..., Any]
    parameters: Parameters
    entries: Mapping[str, Any] | None
    buckets: Policy | Mapping[str, Policy]
    constraints: tuple[Condition, ...]
    strict: bool
    concrete: bool
    kernels: bool
    donated: frozenset[str]
    jit_options: Mapping[str, Any]


class Route(NamedTuple):
    """How calls of one kind are run. `charge` is set if their padding is worth counting."""

    runner: TracingRunner
    usage: Usage
    charge: Charge | None


class Cache:
    """The traces and executables of one function. `jax.clear_caches()` empties it.

    Attributes:
        calls: From a call to its structure.
        usages: From a structure, JAX's settings and the arrays' types, to how such a call is run.
        captured: The mutable objects that the function closes over, once it has been traced.
    """

    def __init__(self, settings: Settings) -> None:
        self.store = Store()
        self._settings = settings
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self.cache_clear()
        compat.register_cache(self, "polyshape.jit")

    def cache_clear(self) -> None:
        self.store.clear()
        self.calls = Calls(self._settings.parameters, self._structure)
        self.usages: Table[Hashable, Route] = Table()
        self.captured: Captured | None = None
        self._shared = Shared(self.store, self.on_fallback, Table(MAX_EXECUTABLES))
        self._structures: Table[Hashable, Structure] = Table()
        self._followers: Table[Hashable, tuple[Structure, Structure]] = Table()
        self._runners: Table[Hashable, TracingRunner] = Table()
        self._discoveries: Table[Hashable, Discovery] = Table()

    def cache_info(self) -> None:
        """JAX asks this of each cache that it knows."""

    def explain(self) -> Explanation:
        for runner in reversed(self._runners.values()):
            return explain(runner.package)
        return Explanation(function_name(self._settings.fn), {}, [], [])

    def on_fallback(self, dim: str, report: Report) -> None:
        if report.strategy == "retraced":  # It is still one compile per bucket.
            return
        name, strict = function_name(self._settings.fn), self._settings.strict
        announce(name, dim, report, strict=strict, warn=dim not in self._warned)
        self._warned.add(dim)

    def decide(self, structure: Structure, context: Hashable, avals: Sequence[Any]) -> Route:
        """How to run calls with arrays of these types, under the settings `context`."""
        shapes = dict(zip(structure.root.array_paths(), (a.shape for a in avals), strict=True))
        with self._lock:
            structure = self._following(structure, list(shapes.values()))
            kinds = (structure, context, *((a.dtype, a.weak_type, a.ndim) for a in avals))
            symbolic, dims = self._axes(structure.root, shapes, kinds)
            is_sharded = any(not aval.sharding.mesh.empty for aval in avals)
            key = (kinds, is_sharded, *symbolic.values())
            runner = self._runners.get(key)
            if runner is None:
                pairs = zip(symbolic.items(), avals, strict=True)
                specs = {path: ArraySpec(shape, a.dtype, a.weak_type) for (path, shape), a in pairs}
                runner = self._new_runner(structure, specs, dims, is_sharded)
            self.captured = self.captured or Captured(self._settings.fn)
            launch, charge = self.store.counting(runner.launch, runner.bind(avals))
            self._runners.put(key, runner)
        return Route(runner, Usage(launch, on_device=True, is_settled=True), charge)

    def pay(self, charge: Charge) -> None:
        """Counts a call's padding. After a split, each shape is decided anew."""
        with self._lock:
            if charge.pay():
                self.usages = Table()

    def _structure(self, call: tuple[Any, Any]) -> Structure:
        made = Structure.of(self._settings.parameters, call)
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
        self, root: Node, shapes: Mapping[Path, tuple[int, ...]], kinds: Hashable
    ) -> tuple[dict[Path, Shape], dict[str, Dim]]:
        """The symbolic shapes. As `jax.jit` takes empty arrays, so does a name without a `Dim`."""
        settings = self._settings
        if settings.entries is None:
            seen = self._discoveries.get(kinds) or Discovery(shapes)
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
        axes = Axes(settings.entries, root, shapes, allow_absent=True)
        if not axes.partial:
            options.check_dimensions(settings.buckets, settings.constraints, axes.dims)
        dims = {n: dim if n in axes.declared else Dim(n, min=0) for n, dim in axes.dims.items()}
        return axes.shapes, dims

    def _new_runner(
        self,
        structure: Structure,
        specs: Mapping[Path, ArraySpec],
        dims: Mapping[str, Dim],
        is_sharded: bool,
    ) -> TracingRunner:
        settings, root, treedef = self._settings, structure.root, structure.treedef
        policies, dims = options.assign_policies(settings.buckets, dims)
        constraints = tuple(c for c in settings.constraints if c.names <= dims.keys())
        signature = Signature(specs, dims, constraints)
        function = Function(
            settings.fn,
            signature,
            root,
            treedef,
            concrete=settings.concrete,
            follows_axes=structure.follows_axes,
        )
        # JAX compiles for wherever a call's arguments are, so any other back end rules them out.
        platform = ", ".join(jax.extend.backend.backends())
        is_placed = not settings.jit_options.keys().isdisjoint(placement.SHARDINGS)
        package = Package(
            name=function_name(settings.fn),
            parameters=settings.parameters,
            call=root,
            positional=len(root.keys),
            signature=signature,
            policies=policies,
            variants=[],
            x64=compat.x64_mode.value,
            weak_matters=[True] * len(specs),
            why_no_kernels=why_no_kernels(settings.kernels, platform, is_sharded or is_placed),
        )
        given, args = settings.jit_options, ()
        if "in_shardings" in given:
            args, _ = treedef.unflatten([0] * treedef.num_leaves)
        inner = functools.partial(placement.inner_options, given, root, args, settings.donated)
        shards = placement.shard_counts(given, root, args, signature)
        # A split bucket might not divide among the shards.
        is_open = isinstance(settings.buckets, Mapping) and not is_sharded
        chosen: Any = settings.buckets if is_open else dims
        defaults, reason = [name for name in dims if name not in chosen], self._novelty(function)
        return TracingRunner(function, package, self._shared, shards, inner, reason, defaults)

    def _novelty(self, function: Function) -> str:
        """What sets a signature apart from the one before."""
        if not self._runners:
            return "the first call"
        last = next(reversed(self._runners.values())).function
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
