"""`ps.export`: from a function to a model."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from polyshape import tracebacks
from polyshape._compare import compared, uses_tf32
from polyshape._model import Model
from polyshape.bucketing.policies import Policy, exact
from polyshape.compiler import backward, pipeline, vouch
from polyshape.compiler.defaults import default_policy, suits_coarse_buckets
from polyshape.compiler.explore import Explorer
from polyshape.compiler.masking import large_constants
from polyshape.compiler.modules import warn_of_unstable_calls
from polyshape.compiler.partition import automatic, context_mesh, explicit_mesh, on_mesh, partition
from polyshape.compiler.weak_types import weak_matters
from polyshape.frontend.advice import announce
from polyshape.frontend.function import Function, function_name
from polyshape.frontend.search import typical
from polyshape.inputs import integers, leaves, trees
from polyshape.inputs.arguments import Parameters, type_of
from polyshape.inputs.axes import Axes, by_path, names_a_size
from polyshape.inputs.options import Options
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import Node, Path
from polyshape.ir.package import Package, Vouched
from polyshape.ir.trace import Trace
from polyshape.lowering import backend, compat
from polyshape.lowering.errors import ExportError, ShapeError, SpecError, Suggestion
from polyshape.lowering.types import Array, Aval, Mesh
from polyshape.runtime.arrays.padded import cropped
from polyshape.runtime.arrays.placement import Placement
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.executables.store import Store
from polyshape.runtime.method import Method
from polyshape.runtime.transformed.backward import Backward, Part, Pullback, runner_beside


class _NotGiven:
    def __repr__(self) -> str:
        return "True"


_NOT_GIVEN: Any = _NotGiven()


def export(
    fn: Callable[..., Any],
    /,
    *example_args: Any,
    dynamic_axes: Any,
    params: Any = None,
    buckets: Any = None,
    constraints: Iterable[str] = (),
    platforms: Sequence[str] | None = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    pad_values: Mapping[str, Any] | None = None,
    strict: bool = False,
    strip_debug: bool = False,
    trace: str = "auto",
    kernels: bool = _NOT_GIVEN,
    **example_kwargs: Any,
) -> Model:
    """Traces `fn` with symbolic sizes, and returns a model that serves any valid shape.

    Args:
        fn: Unmodified JAX code.
        *example_args: Arrays or `jax.ShapeDtypeStruct`s. If there are none, the first call to
            the model gives them.
        dynamic_axes: The axes that vary: a dict by argument name or path, or a tuple by position.
            For an int that the function uses as a size, the entry is its dimension: `{"k": "g"}`.
        params: A pytree of weights. `fn` is called as `fn(params, *args)`, the model as
            `model(*args)`, and positions in other options do not count `params`.
        buckets: A policy or a list of sizes, or a dict of these by dimension.
            Default: `power_of_four()` if the CPU kernels do nearly all the work, `two_bit()` for
            other heavy functions on a CPU, and else `power_of_two()`.
        constraints: Comparisons that all sizes meet, such as `"seq >= 2"`.
        platforms: Where the model will run. Default: the current platform.
        static_argnums: As in `jax.jit`. A call must pass the same values.
        static_argnames: As in `jax.jit`.
        donate_argnums: As in `jax.jit`.
        donate_argnames: As in `jax.jit`.
        in_shardings: As in `jax.jit`, with `NamedSharding`s. Weights keep the shardings they have.
        out_shardings: As in `jax.jit`.
        pad_values: By argument, a value with which padding it is harmless. It is used only for
            a dimension that would otherwise need a compile per size.
        strict: Raise `ExportError` where a dimension would fall back from "padded".
        strip_debug: Leave out `jax.debug.print` and `jax.debug.callback`, which cannot be saved.
        trace: "auto" tries symbolic sizes first, and traces a dimension at each of its sizes only
            if the code needs that. "concrete" does so for all of them, and patches nothing in JAX.
        kernels: False runs plain XLA, without the CPU kernels that compute only true sizes.
            If `fn` has a parameter of this name, this is the example for it.
        **example_kwargs: Examples of keyword arguments.
    """
    parameters = Parameters.of(fn, skip=params is not None)
    if kernels is _NOT_GIVEN:
        kernels = True
    elif _is_example(fn, kernels):
        example_kwargs["kernels"], kernels = kernels, True
    for name in example_kwargs:
        parameters.check_name(name, "ps.export has no such option, and a keyword")
    listed = [platforms] if isinstance(platforms, str) else platforms or [backend.platform()]
    static = parameters.select("static_argnums or static_argnames", static_argnums, static_argnames)
    entries = by_path(dynamic_axes, parameters)
    sized = [name for name, entry in entries.items() if names_a_size(entry)]
    shardings = {"in_shardings": in_shardings, "out_shardings": out_shardings}
    options = Options.read(
        dynamic_axes=entries,
        buckets=buckets,
        constraints=constraints,
        strict=strict,
        trace=trace,
        kernels=kernels,
        donated=parameters.select(
            "donate_argnums or donate_argnames", donate_argnums, donate_argnames
        ),
        jit_options={name: given for name, given in shardings.items() if given is not None},
        platforms=tuple(dict.fromkeys(listed)),
        pad_values=by_path(pad_values or {}, parameters, "pad_values"),
        strip_debug=strip_debug,
    )
    parameters = dataclasses.replace(parameters, static=static).with_size_defaults(fn, sized)
    job = _Export(fn, parameters, params, options)
    try:
        return Model(
            job.run(example_args, example_kwargs) if example_args or example_kwargs else job.run
        )
    except Exception as error:
        tracebacks.shorten(error)
        raise


def _is_example(fn: Callable[..., Any], kernels: object) -> bool:
    """Whether `kernels=` is meant for the function, though `export` has a flag of that name."""
    parameters = inspect.signature(fn).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return "kernels" in parameters or (takes_any and not isinstance(kernels, bool))


@dataclasses.dataclass(frozen=True)
class _Forward:
    """What is kept of an export, to make its backward programs from."""

    function: Function
    runner: Runner
    traces: Sequence[Trace]
    checksums: Sequence[int]
    mesh: Mesh
    settings: Mapping[Any, Any]


@dataclasses.dataclass(frozen=True)
class _Export:
    """The arguments of `export`, checked. `run` traces for an example call."""

    fn: Callable[..., Any]
    parameters: Parameters
    params: Any
    options: Options

    def run(self, args: Any, kwargs: Any) -> Method:
        wrapped = jax.tree.map(cropped, self.parameters.wrap(args, kwargs))
        call = self.parameters.describe(wrapped)
        params = trees.describe(self.params, is_argument=True)
        name = "" if self.params is None else "params"
        root = Node("dict", (name, *call.keys), (params, *call.children))
        leaves.refuse_objects(root)

        def attempt(scalars: leaves.Positions) -> Method:
            weights, *rest = leaves.tracing(root, scalars).children
            method = self._under_a_mesh(wrapped, weights, Node("dict", call.keys, tuple(rest)))
            if scalars and method.package.refusals:  # Some sizes may need a scalar's value.
                other = attempt(leaves.NONE)
                return (
                    other if len(other.package.refusals) < len(method.package.refusals) else method
                )
            return method

        method = leaves.traced_or_static(leaves.scalars(root), attempt)
        warn_of_unstable_calls(method.package)
        return method

    def _under_a_mesh(self, wrapped: tuple[Any, Any], weights: Node, call: Node) -> Method:
        explicit = explicit_mesh((wrapped, self.params, [*self.options.jit_options.values()]))
        try:
            with automatic(context_mesh()):
                return self._run(wrapped, weights, call, None)
        except ExportError as error:
            # Automatic axes take more sizes and more ops, but not `reshard` or `out_sharding=`.
            if explicit is None or not isinstance(error.__cause__, ValueError | TypeError):
                raise
        with automatic(explicit):
            return self._run(wrapped, weights, call, explicit)

    def _run(self, wrapped: tuple[Any, Any], held: Node, call: Node, explicit: Mesh) -> Method:
        """With an `explicit` mesh, the function sees shardings in its arguments' types."""
        options, (values, treedef) = self.options, jax.tree.flatten(wrapped)
        pairs = zip(call.leaves(), values, strict=True)
        given = {path: x for (path, node), x in pairs if node.kind == "array"}
        sized = integers.find(self.options.dynamic_axes or {}, call, [*given.values()])
        given = dict(zip(given, integers.carried(sized, [*given.values()]), strict=True))
        avals = {path: type_of(x, path) for path, x in given.items()}
        signature, policies = self._signature(call, avals, frozenset(sized))
        example = self._example(signature, [aval.shape for aval in avals.values()])

        before, held = call.with_reads(), held.with_reads(classes=False)
        params, arrays = (None, []) if self.params is None else trees.split(self.params, held)
        if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in arrays):
            raise SpecError("params must hold the weights themselves, not their shapes or tracers.")
        weights = [
            ArraySpec(a.shape, a.dtype, a.weak_type)
            for a in (type_of(x, ("params",)) for x in arrays)
        ]
        function = Function(
            self.fn, signature, call, treedef, params, weights, options.trace == "concrete"
        )
        examples = [*arrays, *given.values()]
        if explicit is not None:
            function = on_mesh(
                function, explicit, wrapped, examples, options.jit_options.get("in_shardings")
            )
        fills = vouch.read_fills(self.options.pad_values, call, signature)
        vouchable = vouch.vouchable(signature, policies, fills)
        explorer = Explorer(function, policies, self.options, pipeline.EXPORT, example, vouchable)
        package, constants, traces = self._package(explorer)
        package, mesh = partition(function, wrapped, examples, package, traces, options)
        padded = (name for name, policy in policies.items() if policy.kind != "exact")
        defaults = options.left_to_us(padded) - package.built_in
        if defaults:
            policies = policies | dict.fromkeys(defaults, default_policy(traces, example))
        is_coarse = all(map(suits_coarse_buckets, traces, package.variants))
        matters = weak_matters(explorer.checker.runs, traces)
        explorer.checker.runs.end()
        # The function has run for the last time, and may have filled a cache in a static value.
        call = before.as_it_is_now().with_reads()
        parameters = self.parameters.with_size_defaults(self.fn, map(trees.label, sized))
        package = dataclasses.replace(
            package,
            call=call,
            params=params and params.as_it_is_now(),
            policies=policies,
            coarse=defaults if is_coarse else frozenset(),
            defaults=defaults,
            parameters=parameters.exported_with(self.fn, call),
            positional=len(wrapped[0]),
            weak_matters=matters,
            donated=[i for i, path in enumerate(signature.arrays) if path[0] in options.donated],
        )
        runner = Runner(package, Placement(package, mesh, options.kernels), Store(options))
        method = Method.of(runner, runner.placement.weights(constants, arrays))
        vouched = [name for name, report in explorer.fixed.items() if report.strategy == "vouched"]
        if vouched:  # The padded function has other gradients, so the model has none.
            return self._vouch(method, function, vouched, fills, example)
        checksums = [backward.checksum(trace.first.jaxpr) for trace in traces]
        forward = _Forward(
            function, runner, traces, checksums, context_mesh(), compat.trace_settings()
        )
        pullbacks = Backward(functools.partial(self._pullback, forward))
        return dataclasses.replace(method, backward=pullbacks)

    def _package(self, explorer: Explorer) -> tuple[Package, list[Array], list[Trace]]:
        """The programs of a function of flat arrays, its closed-over constants, and its traces."""
        traces, variants, refusals = explorer.run()
        taken = [*map(large_constants, traces)]
        constants = {id(x): x for each in taken for x in each}
        positions = {key: i for i, key in enumerate(constants)}
        function = explorer.function
        package = Package(
            name=function_name(function.fn),
            parameters=Parameters(function.call.keys, empty_defaults={}),
            call=function.call,
            positional=len(function.call.keys),
            signature=function.signature,
            policies=explorer.policies,
            variants=[
                dataclasses.replace(variant, constants=[positions[id(x)] for x in each])
                for variant, each in zip(variants, taken, strict=True)
            ],
            x64=compat.x64_mode.value,
            weak_matters=[False] * len(function.signature.arrays),
            refusals=refusals,
            params=function.params,
            weights=function.weights,
        )
        reports = {name: report for v in variants for name, report in v.reports.items()}
        for dim, report in reports.items():
            is_meant = dim in explorer.fixed and bool(function.signature.dims[dim].sizes)
            announce(package.name, dim, report, strict=self.options.strict, warn=not is_meant)
        return package, list(constants.values()), traces

    def _pullback(self, forward: _Forward, part: Part) -> Pullback:
        """The backward program of one variant, traced under the settings of the export."""
        runner, layout = forward.runner, forward.runner.package.partition
        index, variant = part.variant, runner.package.variants[part.variant]
        with compat.with_settings(forward.settings), automatic(forward.mesh):
            function = backward.pullback(forward.function, variant, part.results, part.selective)
            backward.check_unchanged(
                forward.function, forward.traces[index], forward.checksums[index]
            )
            signature, policies = function.signature, runner.plan.policies
            example = typical(signature.dims, signature.constraints)
            explorer = Explorer(function, policies, self.options, pipeline.PLAIN_EXPORT, example)
            explorer.only = lookup = variant.lookup
            if lookup is not None:
                explorer.fixed |= {name: forward.traces[index].fixed[name] for name in lookup.dims}
            package, constants, _ = self._package(explorer)
            explorer.checker.runs.end()
            if layout is not None:
                extra = [()] * (len(signature.arrays) - len(layout.arguments))
                layout = dataclasses.replace(layout, arguments=[*layout.arguments, *extra])
            made = runner_beside(runner, dataclasses.replace(package, partition=layout))
            return Pullback(made, list(made.placement.weights(constants).constants))

    def _signature(
        self, call: Node, avals: Mapping[Path, Aval], sized: frozenset[Path]
    ) -> tuple[Signature, dict[str, Policy]]:
        shapes = {path: aval.shape for path, aval in avals.items()}
        axes = Axes(self.options.dynamic_axes or {}, call, shapes, integers=sized, any_bucket=True)
        self.options.check_dimensions(axes.dims)
        policies, dims = self.options.policies(axes.dims)
        # A batch from `ps.stack` is padded already.
        policies |= dict.fromkeys(axes.buckets, exact())
        dims |= {name: axes.dims[name] for name in axes.buckets}
        specs = {
            path: ArraySpec(axes.shapes[path], a.dtype, a.weak_type) for path, a in avals.items()
        }
        return Signature(specs, dims, self.options.constraints, sized), policies

    @staticmethod
    def _example(signature: Signature, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        """The sizes of the example, once it is clear that shapes determine sizes."""
        sizes = typical(signature.dims, signature.constraints)
        try:
            signature.bind([spec.at(sizes) for spec in signature.arrays.values()])
        except ShapeError as error:
            raise SpecError(
                f"dynamic_axes cannot be solved. {error.reason}", *error.suggestions
            ) from None
        return signature.bind(shapes)

    def _vouch(
        self,
        method: Method,
        function: Function,
        dims: Sequence[str],
        fills: Sequence[Any],
        example: Mapping[str, int],
    ) -> Method:
        package, placement = method.package, method.runner.placement
        points = list(vouch.samples(package.signature, package.policies, dims, example))
        vouched = Vouched(dims, fills, vouch.infer_crops(function, dims, points))
        package = dataclasses.replace(package, vouched=vouched)

        def fresh() -> Method:
            return Method.of(Runner(package, placement, Store(self.options)), method.weights)

        # An allowance for TF32 would also let a little padding through.
        report = compared(Model(fresh()), self.fn, points)
        if not report.ok:
            fixes = ["mask the padding in the function, or list sizes with ps.Dim(sizes=...)."]
            if uses_tf32(method):
                fixes.append(
                    'to rule out TF32, export under jax.default_matmul_precision("highest").'
                )
            raise ExportError(
                f"Padding with {dict(self.options.pad_values)} changes the result: "
                f"{report.failures[0]}",
                *map(Suggestion, fixes),
                location=package.variants[0].reports[dims[0]].location,
            )
        return fresh()
