"""The runner of a `ps.jit` function for one signature. It traces when no variant fits a call.

Nothing here is saved, so programs stay jaxprs: the mask transform runs at each bucket's static
size, under an ordinary `jax.jit`. That is what lets callbacks and shardings through.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import jax

from polyshape.compiler import pipeline
from polyshape.compiler.defaults import suits_coarse_buckets
from polyshape.compiler.job import Job
from polyshape.compiler.masking import body_of
from polyshape.frontend import meshes
from polyshape.frontend.check.checker import Checker
from polyshape.frontend.cover import MAX_VARIANTS
from polyshape.frontend.function import Function
from polyshape.frontend.symbolic.tracing import Failure, other_counts
from polyshape.inputs.options import MAX_EXECUTABLES
from polyshape.inputs.statics import static_key
from polyshape.ir.package import Package
from polyshape.ir.sizes import BY_POLICY, BY_REQUEST
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Variant, wrapping
from polyshape.ir.wording import reworded
from polyshape.jitting.steady import WithSteadyWeights
from polyshape.jitting.variants import Findings, VariantMaker
from polyshape.logs import log_compile
from polyshape.lowering.dims import Condition, substitute
from polyshape.lowering.lifted import format_sizes
from polyshape.lowering.types import Array, Mesh
from polyshape.runtime.arrays.placement import Placement
from polyshape.runtime.calling.accounts import Account, Bucket, Charge
from polyshape.runtime.calling.buckets import BucketPlan
from polyshape.runtime.calling.launch import Launch, Miscounted
from polyshape.runtime.calling.rows import Split
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.calling.usage import Usage
from polyshape.runtime.executables.instance import Executable, Instance
from polyshape.runtime.executables.store import Store
from polyshape.tables import Table


@dataclasses.dataclass(frozen=True)
class Shared:
    """What the runners of one function have in common.

    Attributes:
        lock: Held while any of them decides how to run a call.
        contents: For what a program computes, a token that is quicker to compare.
        latest: The one that decided last, if any has.
    """

    store: Store
    findings: Findings
    lock: threading.RLock
    contents: Table[Hashable, object] = dataclasses.field(
        default_factory=lambda: Table(MAX_EXECUTABLES)
    )
    latest: list[TracingRunner] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Code:
    """What the instances of one program have in common. `mesh` is set if it has explicit axes."""

    function: Function
    token: object
    options: Mapping[str, Any]
    mesh: Mesh


class JaxprInstance(Instance):
    """An instance of a program that is a jaxpr. JAX compiles it for each device it is run on."""

    def __init__(
        self, package: Package, variant: Variant, bucket: Bucket, code: _Code, reason: str
    ) -> None:
        super().__init__(package, variant, bucket.program, bucket.capacities)
        self.key = code.token, *bucket.items
        self.constants = body_of(bucket.program).constants
        self.is_placed = bool(code.options.keys() & {"in_shardings", "device", "backend"})
        self.uses_kernels = bool(variant.kernel_share)
        self._code, self._reason = code, reason

    def compile(self) -> Executable:
        log_compile(self._package.name, self._reason)
        body, mesh = body_of(self.program), self._code.mesh
        fn = body.static(self.capacities)
        if mesh is not None:
            fn = meshes.typed(
                fn, mesh, meshes.result_specs((body.trace.original or body.trace).jaxpr)
            )
        layout, function = self.program.layout, self._code.function
        function.named(fn, layout.position(0), len(layout.arguments) - len(function.specs))
        options = {**self._code.options, **({} if self.is_final else {"donate_argnums": ()})}
        jitted = jax.jit(fn, **options)
        if not self.variant.packed:
            return Executable(jitted)
        flags, donated = len(layout.vector), options.get("donate_argnums", ())
        forms = {flags + 1 + i: form for i, form in self.variant.packed.items()}
        return Executable(WithSteadyWeights(jitted, forms, flags, donated))

    def warm(self, executable: Executable, examples: Sequence[Array]) -> None:
        layout = self.program.layout
        inputs: list[Array] = [spec.struct(self.capacities) for spec in layout.inputs]
        first = layout.position(0)
        inputs[first - len(self.constants) : first] = self.constants
        for i, x in enumerate(examples, first):
            if isinstance(x, jax.ShapeDtypeStruct) or getattr(x, "committed", False):
                inputs[i] = inputs[i].update(sharding=x.sharding)
        executable.call.lower(*inputs).compile()  # type: ignore[attr-defined]


class TracingRunner(Runner):
    """A runner whose package gains a variant with each trace. Use it from one thread at a time.

    Args:
        package: The signature and its policies, with no variants yet.
        shards: For some dimensions, a number that must divide their buckets.
        jit_options: Makes the options of the inner `jax.jit`, for a variant.
        reason: Why this signature is new.
    """

    def __init__(
        self,
        function: Function,
        package: Package,
        placement: Placement,
        shared: Shared,
        shards: Mapping[str, int],
        jit_options: Callable[[Variant], Mapping[str, Any]],
        reason: str,
    ) -> None:
        super().__init__(package, placement, shared.store)
        self.plan = BucketPlan(package, placement, shards)
        self._adapts = bool(package.defaults)
        self.function = function
        self._mesh = function.mesh if isinstance(function, meshes.OnMesh) else None
        self._shared = shared
        self._shards = shards
        self._jit_options = jit_options
        self._reason: str | None = reason
        self._codes: MutableMapping[Variant, _Code] = weakref.WeakKeyDictionary()
        self._checked: Table[Hashable, bool] = Table()
        self._served: Table[Hashable, Variant] = Table()
        fixed = dict.fromkeys(package.policies, BY_REQUEST) if function.concrete else {}
        fixed |= {name: BY_POLICY for name, p in package.policies.items() if p.kind == "exact"}
        self._maker = VariantMaker(function, shared.findings, fixed)

    def decide(self, sizes: Mapping[str, int], **options: Any) -> Launch | Split:
        """Before each compile, a symbolic trace is compared with the truth at these sizes."""
        if self._served_by(sizes) is not None:
            return super().decide(sizes, **options)
        self._maker.notice_changes()
        known = self._fitting(sizes)
        checker = self._checker(sizes, {} if known is None else self._maker.counts_of(known))
        with self._as_jit_fails():
            if known is None:
                self._add_variant(checker, sizes)
            launch = super().decide(sizes, **options)
            if (
                isinstance(launch, Launch)
                and known is not None
                and not self._is_right(launch, checker)
            ):
                self._add_variant(checker, sizes, launch.variant)
                launch = super().decide(sizes, **options)
        if checker.runs.first is not None and self._maker.notice_writes(launch.variant):
            self._checked = Table()
        if isinstance(launch, Launch):
            self._checked.put(launch.bucket, True)
        return launch

    def usage(self, decision: Launch | Split, *how: Any) -> Usage:
        """As under `jax.jit`, sizes that a call has had keep their answer."""
        self._served.put((*decision.sizes.items(),), decision.variant)
        return super().usage(decision, *how)

    def elsewhere(self, failed: Launch, why: Miscounted, tried: list[Variant]) -> Launch:
        """It traces if no variant fits. Where it can, it does so for counts that are not 0."""
        sizes, known = failed.sizes, {**failed.sizes, **why.counts}
        with self._shared.lock:
            for counts in {n: 3 if x == 1 else x for n, x in why.counts.items()}, why.counts, None:
                fitting = (v for v in self._paths(sizes) if v not in tried and v.admits(known))
                if (variant := next(fitting, None)) is not None:
                    return self._checked_path(variant, sizes)
                if counts == why.counts:
                    self._add_path(sizes, counts)
                elif counts and not any(v.admits({**sizes, **counts}) for v in self._paths(sizes)):
                    with contextlib.suppress(Failure):
                        self._add_variant(self._checker(sizes, counts), sizes)
        raise why

    def all_paths(self, sizes: Mapping[str, int]) -> list[Variant]:
        """It traces those that no call has taken."""
        failures: list[list[Condition]] = []
        for _ in range(MAX_VARIANTS):
            known = [[g.condition for g in v.deferred] for v in self._paths(sizes)]
            covered = [
                [Condition(substitute(c.size, sizes), c.op) for c in each]
                for each in (*known, *failures)
            ]
            if (counts := other_counts({}, covered)) is None:
                break
            try:
                self._add_variant(self._checker(sizes, counts), sizes)
            except Failure as failure:
                failures.append([guard.condition for guard in failure.guards])
        return self._paths(sizes)

    def _paths(self, sizes: Mapping[str, int]) -> list[Variant]:
        known = filter(self._maker.may_serve, reversed(self.package.variants))
        served = self._served_by(sizes)
        found = [v for v in known if v.applies(sizes) and not self._wraps(v, sizes)]
        return [served, *found] if served is not None and served not in found else found

    def _checker(self, sizes: Mapping[str, int], counts: Mapping[str, int]) -> Checker:
        return Checker(self.function, sizes, self.plan.buckets(sizes)).at_counts(counts)

    def _add_path(self, sizes: Mapping[str, int], counts: Mapping[str, int]) -> None:
        with self._as_jit_fails():
            self._add_variant(self._checker(sizes, counts), sizes)

    def _checked_path(self, variant: Variant, sizes: Mapping[str, int]) -> Launch:
        launch = self.in_variant(variant, sizes)
        checker = self._checker(sizes, self._maker.counts_of(variant))
        with self._as_jit_fails():
            if not self._is_right(launch, checker):
                launch = self.in_variant(self._add_variant(checker, sizes, variant), sizes)
        self._checked.put(launch.bucket, True)
        return launch

    def _is_right(self, launch: Launch, checker: Checker) -> bool:
        if launch.bucket in self._checked:
            return True
        with self._on_its_mesh():
            return self._maker.is_right(launch.variant, checker, launch.sizes)

    def stop_splitting(self) -> None:
        """From now on, every call runs in its own bucket."""
        self._adapts = False
        self._opened += 1

    def adapted(self, own: Launch) -> tuple[Bucket, Charge | None]:
        if not self._adapts:
            return own.bucket, None
        return self.plan.split(own.variant, own.sizes, own.bucket)

    def open(self, variant: Variant, account: Account, compiles: float) -> bool:
        account.open_best()
        return True

    def variant(self, sizes: Mapping[str, int]) -> Variant:
        return self._served_by(sizes) or self._fitting(sizes) or self.package.variants[-1]

    def _served_by(self, sizes: Mapping[str, int]) -> Variant | None:
        served = self._served.get((*sizes.items(),))
        return served if served is not None and served.applies(sizes) else None

    def _fitting(self, sizes: Mapping[str, int]) -> Variant | None:
        """The newest variant that applies."""
        known = filter(self._maker.may_serve, reversed(self.package.variants))
        return next((v for v in known if v.applies(sizes) and not self._wraps(v, sizes)), None)

    def new_instance(self, variant: Variant, bucket: Bucket) -> Instance:
        reason, self._reason = self._reason, None
        capacities = reworded(format_sizes(bucket.capacities), variant.variables)
        reason = reason or f"a new bucket, {capacities}"
        return JaxprInstance(self.package, variant, bucket, self._codes[variant], reason)

    def _wraps(self, variant: Variant, sizes: Mapping[str, int]) -> bool:
        """Whether arithmetic on these sizes would leave int32, where Python's would not."""
        return bool(variant.intermediates) and bool(
            wrapping(
                variant.intermediates,
                variant.largest(dict.fromkeys(variant.sized, 2) | variant.values(sizes)),
            )
        )

    def _add_variant(
        self, checker: Checker, sizes: Mapping[str, int], refuted: Variant | None = None
    ) -> Variant:
        """`refuted` applies at these sizes, but is not what the function gives there."""
        package, fixed = self.package, len(self._maker.fixed)
        reason = self._why_no_variant_fits(sizes) if package.variants else self._reason
        with self._on_its_mesh():
            variant = self._maker.make(checker, sizes, self.plan.buckets(sizes), self._compile)
        if variant not in self._codes:
            self._reason = f"{reason} (at {format_sizes(sizes) or 'static shapes'})"
            self._codes[variant] = self._code(variant)
        if not package.variants and self._suits_coarse_buckets(variant, sizes):
            package = dataclasses.replace(package, coarse=package.defaults)
            first = dataclasses.replace(package, variants=[variant])
            self.plan = BucketPlan(first, self.placement, self._shards)
        # One whose code tells symbolic sizes from ints may be wrong at other sizes too.
        dropped = variant, refuted if len(self._maker.fixed) > fixed else None
        variants = [*(v for v in package.variants if v not in dropped), variant][-MAX_EXECUTABLES:]
        self.package = dataclasses.replace(package, variants=variants)
        return variant

    def _on_its_mesh(self) -> contextlib.AbstractContextManager[object]:
        if self._mesh is None:
            return contextlib.nullcontext()
        return jax.sharding.use_abstract_mesh(meshes.automatic(self._mesh))

    @contextlib.contextmanager
    def _as_jit_fails(self) -> Iterator[None]:
        """Raises what `jax.jit` would, if the function fails."""
        try:
            yield
        except Failure as failure:
            raise (failure.concrete or failure.error) from None

    def _suits_coarse_buckets(self, variant: Variant, sizes: Mapping[str, int]) -> bool:
        has_room = not variant.filling(sizes).values  # Free sizes have it for one bucket only.
        return has_room and suits_coarse_buckets(body_of(variant.main).trace, variant)

    def _compile(self, trace: Trace) -> Variant:
        package = self.package
        buckets = self.plan.buckets({name: trace.point[name] for name in package.signature.dims})
        options = dataclasses.replace(self.store.options, kernels=not self.placement.why_no_kernels)
        job = Job(package.name, trace, package.signature, self.plan.policies, buckets, options)
        return pipeline.run(job, pipeline.JIT)

    def _code(self, variant: Variant) -> _Code:
        body = body_of(variant.main)
        options = self._jit_options(variant)
        content, contents = (body.content(), static_key(options), self._mesh), self._shared.contents
        token = contents.get(content) or object()
        contents.put(content, token)
        return _Code(self.function, token, options, self._mesh)

    def _why_no_variant_fits(self, sizes: Mapping[str, int]) -> str:
        broken = [g for g in self.package.variants[-1].guards if not g.condition.holds(sizes)]
        for name, report in self._maker.fixed.items():
            if not broken or name in broken[0].condition.names:
                return f"{name} is {report.strategy}: {report.reason}"
        if broken:
            return f"the guard {broken[0]} does not hold"
        if self.package.variants[-1].deferred:
            return "a data-dependent size takes another path"
        is_past = self._wraps(self.package.variants[-1], sizes)
        return "a size is past int32" if is_past else "the function now gives another trace"
