"""The runner of a `ps.jit` function for one signature. It traces when no variant fits a call.

Nothing here is saved, so programs stay jaxprs: the mask transform runs at each bucket's static
size, under an ordinary `jax.jit`. That is what lets callbacks and shardings through.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import jax

from polyshape.bucketing import survey
from polyshape.compiler import pipeline
from polyshape.compiler.defaults import suits_coarse_buckets
from polyshape.compiler.grouping import work_of
from polyshape.compiler.job import Job, NeedsEachSize
from polyshape.compiler.masking import Masked
from polyshape.frontend import meshes
from polyshape.frontend.check.runs import HasState, Runs
from polyshape.frontend.function import Function
from polyshape.frontend.symbolic.tracing import Failure
from polyshape.inputs.statics import static_key
from polyshape.ir.package import Package, round_to_shards
from polyshape.ir.program import Program
from polyshape.ir.sizes import BY_POLICY, BY_REQUEST, Report, retraced
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Variant, wrapping
from polyshape.jitting.constants import with_own_constants
from polyshape.jitting.derived import ClosesOverTracer
from polyshape.jitting.recording import Changed
from polyshape.jitting.retracing import Retracer
from polyshape.jitting.splitting import Charge, Splitter
from polyshape.logs import log_compile
from polyshape.lowering import compat
from polyshape.lowering.errors import ShapeError
from polyshape.lowering.lifted import format_sizes
from polyshape.runtime.instance import Executable, Instance
from polyshape.runtime.kernels import with_coarse_buckets
from polyshape.runtime.launch import Launch
from polyshape.runtime.placement import Placement
from polyshape.runtime.rows import Split
from polyshape.runtime.runner import Runner
from polyshape.runtime.store import MAX_EXECUTABLES, Store
from polyshape.tables import Table

_TRACES_KEPT_BY_JAX = 512


@dataclasses.dataclass(frozen=True)
class Shared:
    """What the runners of one function have in common.

    Attributes:
        on_fallback: Told of each dimension that falls back.
        kernels: Whether they may use the CPU kernels.
        has_shardings: Whether `in_shardings` or `out_shardings` was given.
        lock: Held while any of them decides how to run a call.
        contents: For what a program computes, a token that is quicker to compare.
        constants: By id, the arrays that traces have closed over.
        latest: The one that decided last, if any has.
        state: Set if the function must run only where `jax.jit` would run it.
        spoiled: Set if it has run more often, and no longer gives what `jax.jit` would get.
    """

    store: Store
    on_fallback: Callable[[str, Report], None]
    kernels: bool
    has_shardings: bool
    lock: threading.RLock
    contents: Table[Hashable, object] = dataclasses.field(
        default_factory=lambda: Table(MAX_EXECUTABLES)
    )
    constants: weakref.WeakValueDictionary[int, Any] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )
    latest: list[TracingRunner] = dataclasses.field(default_factory=list)
    state: list[Report] = dataclasses.field(default_factory=list)
    spoiled: list[HasState] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Code:
    """What the instances of one program have in common. `mesh` is set if it has explicit axes."""

    name: str
    token: object
    options: Mapping[str, Any]
    splitter: Splitter
    mesh: Any


class JaxprInstance(Instance):
    """An instance of a program that is a jaxpr. JAX compiles it for each device it is run on."""

    def __init__(
        self,
        variant: Variant,
        program: Program,
        capacities: Mapping[str, int],
        code: _Code,
        reason: str,
    ) -> None:
        super().__init__(variant, program, capacities)
        self.key = code.token, *capacities.items()
        self.constants = program.body.constants
        self.is_placed = bool(code.options.keys() & {"in_shardings", "device", "backend"})
        self._code, self._reason = code, reason

    def compile(self) -> Executable:
        log_compile(self._code.name, self._reason)
        body, mesh = self.program.body, self._code.mesh
        fn = body.static(self.capacities)
        if mesh is not None:
            fn = meshes.typed(fn, mesh, meshes.result_specs(body.trace.jaxpr))
        return Executable(jax.jit(fn, **self._code.options))


class TracingRunner(Runner):
    """A runner whose package gains a variant with each trace. Use it from one thread at a time.

    Args:
        package: The signature and its policies, with no variants yet.
        shards: For some dimensions, a number that must divide their buckets.
        jit_options: Makes the options of the inner `jax.jit`, for a variant.
        reason: Why this signature is new.
        defaults: The dimensions whose buckets the user left to us.
    """

    def __init__(
        self,
        function: Function,
        package: Package,
        shared: Shared,
        shards: Mapping[str, int],
        jit_options: Callable[[Variant], Mapping[str, Any]],
        reason: str,
        defaults: Collection[str],
    ) -> None:
        super().__init__(package, Placement(package), shared.store)
        self.function = function
        self._mesh = function.mesh if isinstance(function, meshes.OnMesh) else None
        self._shared = shared
        self._shards = shards
        self._defaults = set(defaults)
        self._jit_options = jit_options
        self._reason: str | None = reason
        self._codes: dict[Variant, _Code] = {}
        self._retracer: Retracer | None = None
        self._retraces = 0
        self._splits = True
        self._fixed = dict.fromkeys(package.policies, BY_REQUEST) if function.concrete else {}
        self._fixed |= {
            name: BY_POLICY for name, p in package.policies.items() if p.kind == "exact"
        }
        if function.earlier is not None:
            self._fixed |= {
                n: r for n, r in function.earlier.fixed.items() if n in package.policies
            }
        self._traces: weakref.WeakKeyDictionary[Variant, Trace] = weakref.WeakKeyDictionary()
        self._checked: Table[Hashable, bool] = Table()

    def buckets(self, sizes: Mapping[str, int]) -> dict[str, int]:
        buckets = super().buckets(sizes)
        for name, count in self._shards.items():
            high = self.package.signature.dims[name].high
            even = round_to_shards(buckets[name], count, high - high % count)
            buckets[name] = max(even, sizes[name])  # Unlike a model, JAX takes only even shards.
        return buckets

    def launch(self, sizes: Mapping[str, int]) -> tuple[Launch | Split, Charge | None]:
        """How to run calls of these sizes until a bucket is split, and what each adds to that."""
        launch = self.decide(sizes)
        if isinstance(launch, Split) or not self._splits:
            return launch, None
        variant, instance = launch.variant, launch.instance
        values = variant.largest(variant.values(sizes))
        capacities, charge = self._codes[variant].splitter.place(
            values, variant.largest(instance.capacities)
        )
        capacities = {name: capacities[name] for name in instance.capacities}
        if capacities != instance.capacities:
            instance = self.instance(variant, instance.program, capacities)
            launch = Launch(self.package, instance, sizes, may_compile=True)
        return launch, charge

    def decide(self, sizes: Mapping[str, int], **options: Any) -> Launch | Split:
        """Before each compile, a symbolic trace is compared with the truth at these sizes."""
        runs = Runs(self.function, sizes, lazily=True)
        if self._fitting(sizes) is None:
            self._add_variant(runs, sizes)
        launch = super().decide(sizes, **options)
        if isinstance(launch, Launch) and not self._is_right(launch, runs):
            self._add_variant(runs, sizes)
            launch = super().decide(sizes, **options)
        if isinstance(launch, Launch):
            self._checked.put((launch.variant, *launch.instance.capacities.items()), True)
        return launch

    def stop_splitting(self) -> None:
        self._splits = False

    def variant(self, sizes: Mapping[str, int]) -> Variant:
        found = self._fitting(sizes)
        assert found is not None
        return found

    def _fitting(self, sizes: Mapping[str, int]) -> Variant | None:
        """The newest variant that applies."""
        known = self.package.variants
        if self._has_state():
            known = [v for v in known if v.lookup or not _is_symbolic(v)]
        return next(
            (v for v in reversed(known) if v.applies(sizes) and not self._wraps(v, sizes)), None
        )

    def _has_state(self) -> bool:
        return bool(self._shared.state) and self.function.earlier is None

    def _is_right(self, launch: Launch, runs: Runs) -> bool:
        variant, earlier = launch.variant, self.function.earlier
        is_known = (variant, *launch.instance.capacities.items()) in self._checked
        if is_known or runs.has_run or not _is_symbolic(variant):
            return True
        if earlier is not None and not earlier.run_at(launch.sizes, launch.sizes):
            return True  # Its forward pass has not been traced here either.
        if variant.lookup is not None:  # It keeps no trace of its own for these sizes.
            return False
        with self._tracing():
            runs.real(launch.sizes)
            return runs.agrees(self._traces[variant])

    def new_instance(
        self, variant: Variant, program: Program, capacities: Mapping[str, int]
    ) -> Instance:
        reason, self._reason = self._reason, None
        reason = reason or f"a new bucket, {format_sizes(capacities)}"
        return JaxprInstance(variant, program, capacities, self._codes[variant], reason)

    def _wraps(self, variant: Variant, sizes: Mapping[str, int]) -> bool:
        """Whether arithmetic on these sizes would leave int32, where Python's would not."""
        return bool(variant.intermediates) and bool(
            wrapping(variant.intermediates, variant.largest(variant.values(sizes)))
        )

    def _add_variant(self, runs: Runs, sizes: Mapping[str, int]) -> None:
        package = self.package
        reason = self._why_no_variant_fits(sizes) if package.variants else self._reason
        with self._tracing():
            variant = self._new_variant(runs, sizes)
        if variant not in self._codes:
            self._reason = f"{reason} (at {format_sizes(sizes) or 'static shapes'})"
            variants = [*package.variants, variant][-MAX_EXECUTABLES:]
            self._codes = {v: self._codes.get(v) or self._code(v) for v in variants}
            if not package.variants and self._suits_coarse_buckets(variant, sizes):
                coarse = {name: package.policies[name] for name in self._defaults}
                package = with_coarse_buckets(dataclasses.replace(package, coarse=coarse))
            self.package = dataclasses.replace(package, variants=variants)
        elif variant is not package.variants[-1]:
            variants = [*(v for v in package.variants if v is not variant), variant]
            self.package = dataclasses.replace(package, variants=variants)

    def _new_variant(self, runs: Runs, sizes: Mapping[str, int]) -> Variant:
        if self._has_state():
            for error in self._shared.spoiled:
                raise HasState(error.how, error.location)
            self._fall_back(dict.fromkeys(sizes, self._shared.state[0]))
        if self.function.earlier is None:
            first = runs.first or runs.real(sizes)
            if len(first.jaxpr.in_avals) > len(self.function.specs):
                raise ClosesOverTracer("it closes over a value that JAX is tracing")
        try:
            while True:
                try:
                    variant = self._trace(runs, sizes)
                except NeedsEachSize as failure:
                    self._fall_back(failure.reports)
                else:
                    runs.end()
                    return variant
        except HasState as error:
            return self._first_variant(runs, error)

    def _first_variant(self, runs: Runs, error: HasState) -> Variant:
        """That of the run which `jax.jit` would have made, for a function that has state."""
        if runs.first is None or self.function.earlier is not None or not runs.is_first_intact():
            raise error
        report = Report("traced", f"it depends on its earlier runs: {error.how}", error.location)
        self._shared.state.append(report)
        first = dataclasses.replace(runs.first, jaxpr=with_own_constants(runs.first.jaxpr))
        reports = dict.fromkeys(self.package.policies, report)
        if not runs.is_unharmed():  # The next size gets an error, so no warning is needed.
            self._shared.spoiled.append(error)
            self._fixed |= reports
        self._fall_back(reports)
        return self._compile(dataclasses.replace(first, fixed=dict(self._fixed)))

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Raises what `jax.jit` would, if the function fails."""
        with contextlib.ExitStack() as stack:
            if self._mesh is not None:
                stack.enter_context(jax.sharding.use_abstract_mesh(meshes.automatic(self._mesh)))
            try:
                yield
            except Failure as failure:
                raise (failure.concrete or failure.error) from None

    def _suits_coarse_buckets(self, variant: Variant, sizes: Mapping[str, int]) -> bool:
        has_room = not variant.filling(sizes).values  # Free sizes have it for one bucket only.
        return has_room and suits_coarse_buckets(variant.padded[0].body.trace, variant)

    def _fall_back(self, reports: Mapping[str, Report]) -> None:
        for name, report in reports.items():
            if self._fixed.get(name) != report:
                self._shared.on_fallback(name, report)
                self._fixed[name] = report

    def _trace(self, runs: Runs, sizes: Mapping[str, int]) -> Variant:
        trace, _ = runs.trace_at(sizes, self._fixed)
        if len(trace.jaxpr.in_avals) > len(self.function.specs):
            raise ClosesOverTracer("it closes over a value that JAX is tracing")
        held = (x for inner in survey.walk(trace.jaxpr) for x, _ in survey.constants(inner))
        self._shared.constants.update({id(x): x for x in held if isinstance(x, jax.Array)})
        self._fall_back({**trace.fixed, **self._remembered(trace)})
        if self._fixed.keys() != trace.fixed.keys():
            trace, _ = runs.trace_at(sizes, self._fixed)
        dims = tuple(retraced(self._fixed))
        if not dims:
            variant = self._compile(
                dataclasses.replace(trace, jaxpr=with_own_constants(trace.jaxpr))
            )
            self._traces[variant] = runs.kept(trace)
            return variant
        if self._retracer is None or self._retracer.dims != dims:
            self._retracer = Retracer(self.package.signature, dims, self._compile)
        self._retraces += 1
        if self._retraces % _TRACES_KEPT_BY_JAX == 0:
            compat.forget_library_traces()
        variant = self._retracer.variant(
            trace, self.buckets(sizes), functools.partial(self._probe, runs)
        )
        if hopeless := self._retracer.hopeless:
            raise NeedsEachSize({n: self._fixed[n]._replace(strategy="traced") for n in hopeless})
        return variant

    def _remembered(self, trace: Trace) -> dict[str, Report]:
        """The dimensions that the function compares with the size of its last run.

        Its guards then hold at that one size. Two traces of other code part at a common question.
        """
        found, answers = {}, {fact.condition.negated() for fact in trace.facts}
        for earlier in self._traces.values():
            if answers.isdisjoint(fact.condition for fact in earlier.facts):
                for name, size in _pinned(trace).items():
                    if _pinned(earlier).get(name, size) != size:
                        why = "the code compares it with a size that it has kept"
                        found[name] = Report("retraced", why, trace.facts[-1].location)
        return found

    def _probe(self, runs: Runs, sizes: Mapping[str, int]) -> Trace | None:
        earlier = self.function.earlier
        is_recorded = earlier is not None and self._fixed.keys() <= earlier.fixed.keys()
        if earlier is not None and is_recorded and not earlier.run_at(sizes, self._fixed):
            return None
        try:
            return runs.guess(sizes, self._fixed)
        except (Failure, ShapeError, Changed):  # The function may refuse sizes that no call has.
            return None

    def _compile(self, trace: Trace) -> Variant:
        package = self.package
        buckets = self.buckets({name: trace.point[name] for name in package.signature.dims})
        job = Job(package.name, trace, package.signature, package.policies, buckets)
        job = dataclasses.replace(job, kernels=not package.why_no_kernels)
        return pipeline.run(job, pipeline.JIT)

    def _code(self, variant: Variant) -> _Code:
        body: Masked = variant.padded[0].body
        options = self._jit_options(variant)
        content, contents = (body.content(), static_key(options), self._mesh), self._shared.contents
        token = contents.get(content) or object()
        contents.put(content, token)
        free = self._defaults - self._shards.keys()
        variables = [name for name in body.layout.padded if variant.variables[name].dim in free]
        splitter = Splitter(work_of(body.trace, variant), variables)
        return _Code(self.package.name, token, options, splitter, self._mesh)

    def _why_no_variant_fits(self, sizes: Mapping[str, int]) -> str:
        broken = [g for g in self.package.variants[-1].guards if not g.condition.holds(sizes)]
        for name, report in self._fixed.items():
            if not broken or name in broken[0].condition.names:
                return f"{name} is {report.strategy}: {report.reason}"
        return f"the guard {broken[0]} does not hold" if broken else "a size is past int32"


def _pinned(trace: Trace) -> dict[str, int]:
    """The dimensions that guards leave one size, other than those that JAX broadcasts."""
    sizes = (item for item in trace.symbols.sizes.items() if item[0] not in trace.fixed)
    return {name: size for name, size in sizes if isinstance(size, int) and size > 1}


def _is_symbolic(variant: Variant) -> bool:
    """Whether its trace saw any dimension as a symbolic size."""
    return any(
        v.dim not in variant.reports
        for v in variant.variables.values()
        if variant.lookup is None or v.dim not in variant.lookup.dims
    )
