"""A function of flat arrays with a signature: a user's own, or one that is derived from it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.backend

from polyshape.bucketing import host
from polyshape.bucketing.policies import Policy, power_of_two
from polyshape.frontend.function import Function
from polyshape.frontend.meshes import NeedsPlainJit, OnMesh
from polyshape.inputs import trees
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.dim import Dim
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.ir.package import Package
from polyshape.jitting.placement import JitOptions, Where, data_of, is_on_host
from polyshape.jitting.recording import Playback, Recordings
from polyshape.jitting.runner import Shared, TracingRunner
from polyshape.lowering import compat
from polyshape.lowering.dims import Condition, Shape, names
from polyshape.lowering.types import Array, DType, Sharding
from polyshape.runtime import warmup
from polyshape.runtime.arrays.padded import Padded, aval_of
from polyshape.runtime.arrays.placement import Placement
from polyshape.runtime.arrays.resizing import Resizer
from polyshape.runtime.arrays.weights import Weights
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.rows import Split
from polyshape.runtime.calling.usage import Usage, kinds
from polyshape.tables import Table

NO_WEIGHTS = Weights()


class Route(NamedTuple):
    """How calls of one kind are run."""

    runner: TracingRunner
    usage: Usage


class Context:
    """JAX's settings and mesh, as they are now. A backward pass may come when they have changed."""

    def __init__(self) -> None:
        self._key = self.key()
        self._settings = compat.trace_settings()
        self._meshes = compat.current_meshes()

    @staticmethod
    def key() -> Hashable:
        return compat.trace_context(), compat.default_generator.value

    def settings(self) -> contextlib.AbstractContextManager[object]:
        """Restores the settings alone, for code that joins an outer trace."""
        is_same = compat.trace_settings() == self._settings
        return contextlib.nullcontext() if is_same else compat.with_settings(self._settings)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with compat.top_level(), contextlib.ExitStack() as stack:
            if self.key() != self._key:
                stack.enter_context(compat.with_settings(self._settings))
                stack.enter_context(compat.with_meshes(*self._meshes))
            yield


def types_of(arrays: Sequence[Array]) -> tuple[tuple[DType, bool], ...]:
    return tuple((a.dtype, a.weak_type) for a in map(jax.typeof, map(data_of, arrays)))


def shardings_of(arrays: Sequence[Array]) -> tuple[Sharding, ...]:
    return tuple(getattr(data_of(x), "sharding", None) for x in arrays)


@dataclasses.dataclass(eq=False)
class Op:
    """It has a runner for each way in which its arrays are spread over devices.

    Attributes:
        reason: Why it is new.
        defaults: The dimensions whose buckets may be split.
        inner: What transformations start from: `function`, with its shardings inside it.
        lanes: For each way of mapping it, the number of lanes, or None once that has changed.
        unpadded: The kinds of call that have turned out to need a plain `jax.jit`.
    """

    name: str
    function: Function
    policies: Mapping[str, Policy]
    shared: Shared
    options: JitOptions
    reason: str
    inner: Function
    defaults: Collection[str] = ()
    context: Context = dataclasses.field(default_factory=Context)
    lanes: dict[Hashable, int | None] = dataclasses.field(default_factory=dict)
    unpadded: set[Hashable] = dataclasses.field(default_factory=set)
    _runners: Table[Where, TracingRunner] = dataclasses.field(default_factory=Table)
    _routes: Table[Hashable, Route] = dataclasses.field(default_factory=Table)
    _derived: Table[Hashable, Op] = dataclasses.field(default_factory=Table)

    @property
    def signature(self) -> Signature:
        return self.function.signature

    @functools.cached_property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(spec.shape for spec in self.function.specs)

    @functools.cached_property
    def recordings(self) -> Recordings:
        """Those of its forward passes."""
        return Recordings(self.inner)

    @functools.cached_property
    def _resizer(self) -> Resizer:
        return Resizer(self.shared.store.trips)

    def derive(
        self,
        make: Callable[..., Callable[..., Any]],
        settings: tuple[Hashable, ...],
        shapes: Sequence[Shape],
        arrays: Sequence[Array],
        guards: Sequence[Condition] = (),
        donated: Sequence[int] = (),
        stand_in: tuple[Hashable, ...] | None = None,
    ) -> Op:
        """The op of `make(function, *settings)`, for arrays like these. `shapes` may add a name.

        `stand_in` are other settings, with which its symbolic traces are those at real ints.
        """
        types = types_of(arrays)
        key = make, settings, tuple(shapes), types, tuple(guards)
        found = self._derived.get(key)
        if found is not None:
            return found
        specs = [ArraySpec(shape, *kind) for shape, kind in zip(shapes, types, strict=True)]
        function = self._function(make(self.inner, *settings), specs, guards, make.__name__)
        earlier = next((x for x in settings if isinstance(x, Playback)), self.function.earlier)
        function = dataclasses.replace(function, earlier=earlier)
        if stand_in is not None:
            other = dataclasses.replace(function, fn=make(self.inner, *stand_in))
            function = dataclasses.replace(function, stand_in=other)
        added = [name for name in function.signature.dims if name not in self.policies]
        policies = {**self.policies, **dict.fromkeys(added, power_of_two())}
        options = JitOptions(self.options.passed_on, donated)
        reason = f"a transformation ({make.__name__})"
        made = Op(
            self.name, function, policies, self.shared, options, reason, function, (), self.context
        )
        self._derived.put(key, made)
        return made

    def _function(
        self,
        fn: Callable[..., Any],
        specs: Sequence[ArraySpec],
        guards: Sequence[Condition],
        kind: str,
    ) -> Function:
        added = sorted(names(*(n for spec in specs for n in spec.shape)) - self.policies.keys())
        dims = {**self.signature.dims, **{name: Dim(name, min=0) for name in added}}
        own = [*map(trees.label, self.signature.arrays)]
        keys = (*own, *(f"({kind} {i})" for i in range(len(own), len(specs))))
        call = trees.Node("dict", keys, (trees.Node("array"),) * len(specs))
        arrays = dict(zip(call.array_paths(), specs, strict=True))
        signature = Signature(arrays, dims, (*self.signature.constraints, *guards))
        treedef = jax.tree.structure(((0,) * len(specs), {}))
        return Function(
            fn, signature, call, treedef, concrete=self.function.concrete, origin=self.function
        )

    def runner(self, where: Where) -> TracingRunner:
        found = self._runners.get(where)
        if found is None:
            self._runners.put(where, found := self._new_runner(where))
        return found

    def _new_runner(self, where: Where) -> TracingRunner:
        function, options = self.function, self.options
        if where.mesh is not None:
            function = OnMesh.of(
                function, where.mesh, where.typed, jax.sharding.get_abstract_mesh()
            )
        package = Package(
            name=self.name,
            parameters=Parameters(()),
            call=function.call,
            positional=len(function.call.keys),
            signature=function.signature,
            policies=self.policies,
            variants=[],
            x64=compat.x64_mode.value,
            weak_matters=[True] * len(self.shapes),
            # A split bucket might not divide among the shards.
            defaults=frozenset(() if where.is_sharded else self.defaults),
        )
        # JAX compiles for wherever a call's arguments are, so any other back end rules out kernels.
        is_spread = where.is_sharded or list(jax.extend.backend.backends()) != ["cpu"]
        chosen = self.shared.store.options
        placement = Placement(package, None, chosen.kernels, is_spread or chosen.has_shardings)
        shards = options.shard_counts(self.signature, where)
        reason = "its arguments are sharded in another way" if self._runners else self.reason
        return TracingRunner(
            function, package, placement, self.shared, shards, options.for_program, reason
        )

    def decide(self, arrays: Sequence[Array], keep_padding: bool = False) -> Route:
        """How to run calls with arrays like these."""
        avals = [*map(aval_of, arrays, self.signature.arrays)]
        if any(
            is_on_host(x) and names(*shape) for x, shape in zip(arrays, self.shapes, strict=True)
        ):
            raise NeedsPlainJit("an array with a dynamic axis is in the host's memory")
        with self.shared.lock:
            runner = self.runner(Where.of(arrays))
            launch = self.shared.store.counting(runner.decide, runner.bind(avals))
            self.shared.latest[:] = [runner]
        return Route(runner, runner.usage(launch, arrays, True, keep_padding))

    def warm_up(self, examples: Sequence[Array]) -> None:
        """Compiles every bucket, for arrays of the examples' types in their places."""
        runner = self.decide(examples).runner
        with self.shared.lock:
            runner.stop_splitting()
            listed = self.shared.store.counting(lambda: warmup.instances(runner, empty=False))
        warmup.compile_all(runner, listed, False, examples=examples)

    def cropped(self, x: Array) -> Array:
        """A `Padded` result's real elements, cut where that is cheaper; anything else as it is."""
        if not isinstance(x, Padded):
            return x
        with compat.top_level(), host.own_transfers():
            return self.shared.store.counting(self._resizer.crop, x.data, x.shape)

    def run(
        self, arrays: Sequence[Array], keep_padding: bool = False
    ) -> tuple[Launch | Split, list[Array]]:
        """Runs on arrays that are no tracers, from within any transformation."""
        with self.context.restored():
            key = keep_padding, *kinds(arrays), shardings_of(arrays)
            route = self._routes.get(key)
            if route is None:
                route = self.decide(arrays, keep_padding)
                self._routes.put(key, route, route.usage.decision.bytes)
            results = route.runner.run(route.usage, NO_WEIGHTS, [*arrays])
            return route.usage.decided(results), [*results]
