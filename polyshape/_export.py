"""`ps.export`: from a function to a model."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from polyshape._compare import compare
from polyshape._model import Model
from polyshape.bucketing.policies import Policy
from polyshape.exporting import vouch
from polyshape.exporting.backward import Witness, pullback
from polyshape.exporting.defaults import default_policy
from polyshape.exporting.explore import Explorer
from polyshape.exporting.lower import Lowering, Settings
from polyshape.exporting.partition import automatic, context_mesh, partition
from polyshape.exporting.weak_types import weak_matters
from polyshape.inputs import options, trees
from polyshape.inputs.arguments import Parameters, type_of
from polyshape.inputs.axes import Axes, by_path
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import Node
from polyshape.lowering import backend
from polyshape.lowering.dims import Condition
from polyshape.lowering.errors import ExportError, ShapeError, SpecError, Suggestion
from polyshape.runtime.backward import Backward, Group
from polyshape.runtime.bundle import Bundle, Vouched
from polyshape.runtime.dispatch import Dispatcher, Method
from polyshape.runtime.explain import announce
from polyshape.runtime.padded import cropped
from polyshape.runtime.placement import Placement
from polyshape.tracing.function import Function, function_name
from polyshape.tracing.search import uncovered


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
    **example_kwargs: Any,
) -> Model:
    """Traces `fn` with symbolic sizes, and returns a model that serves any valid shape.

    Args:
        fn: Unmodified JAX code.
        *example_args: Arrays or `jax.ShapeDtypeStruct`s. If there are none, the first call to
            the model gives them.
        dynamic_axes: The axes that vary: a dict by argument name or path, or a tuple by position.
        params: A pytree of weights. `fn` is called as `fn(params, *args)`, the model as
            `model(*args)`, and positions in other options do not count `params`.
        buckets: A policy or a list of sizes, or a dict of these by dimension.
            Default: `power_of_two()`, or a finer one for a function heavy in arithmetic.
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
        **example_kwargs: Examples of keyword arguments.
    """
    parameters = Parameters.of(fn, skip=params is not None)
    for name in example_kwargs:
        parameters.check_name(name, "ps.export has no such option, and a keyword")
    listed = (
        (platforms,) if isinstance(platforms, str) else tuple(platforms or [backend.platform()])
    )
    if not set(listed) <= set(backend.PLATFORMS):
        raise SpecError(
            f"platforms must be among {', '.join(backend.PLATFORMS)}; got {list(listed)}."
        )
    static = parameters.select("static_argnums or static_argnames", static_argnums, static_argnames)
    job = _Export(
        fn=fn,
        parameters=dataclasses.replace(parameters, static=static),
        entries=by_path(dynamic_axes, parameters),
        params=params,
        buckets=options.read_buckets(buckets),
        constraints=options.read_constraints(constraints),
        platforms=tuple(dict.fromkeys(listed)),
        donated=parameters.select(
            "donate_argnums or donate_argnames", donate_argnums, donate_argnames
        ),
        pad_values=by_path(pad_values or {}, parameters, "pad_values"),
        shardings=(in_shardings, out_shardings),
        strict=strict,
        strip_debug=strip_debug,
    )
    return Model(
        job.run(example_args, example_kwargs) if example_args or example_kwargs else job.run
    )


@dataclasses.dataclass(frozen=True)
class _Export:
    fn: Callable[..., Any]
    parameters: Parameters
    entries: Mapping[str, Any]
    params: Any
    buckets: Policy | Mapping[str, Policy]
    constraints: tuple[Condition, ...]
    platforms: tuple[str, ...]
    donated: frozenset[str]
    pad_values: Mapping[str, Any]
    shardings: tuple[Any, Any]
    strict: bool
    strip_debug: bool

    def run(self, args: Any, kwargs: Any) -> Method:
        with automatic(context_mesh()):
            return self._run(*jax.tree.map(cropped, (args, kwargs)))

    def _run(self, args: Any, kwargs: Any) -> Method:
        wrapped = self.parameters.wrap(args, kwargs)
        call = self.parameters.describe(wrapped)
        leaves, treedef = jax.tree.flatten(wrapped)
        pairs = zip(call.leaves(), leaves, strict=True)
        given = {path: x for (path, node), x in pairs if node.kind == "array"}
        avals = {path: type_of(x, path) for path, x in given.items()}
        signature, policies = self._signature(call, avals)
        example = self._example(signature, [aval.shape for aval in avals.values()])

        params, arrays = (None, []) if self.params is None else trees.split(self.params)
        if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in arrays):
            raise SpecError("params must hold the weights themselves, not their shapes or tracers.")
        weights = [
            ArraySpec(a.shape, a.dtype, a.weak_type)
            for a in (type_of(x, ("params",)) for x in arrays)
        ]
        function = Function(self.fn, signature, call, treedef, params, weights)
        fills = vouch.read_fills(self.pad_values, call, signature)
        settings = Settings(signature, policies, self.platforms, self.strip_debug)
        explorer = Explorer(
            function, settings, example, vouch.vouchable(signature, policies, fills)
        )
        bundle, constants, lowerings = self._bundle(function, policies, explorer)
        traces = [lowering.trace for lowering in lowerings]
        layout, mesh = partition(
            function, wrapped, [*arrays, *given.values()], bundle.variants, traces, *self.shardings
        )
        if isinstance(self.buckets, Mapping):
            chosen = self.buckets.keys() | bundle.built_in()
            default = default_policy(bundle, chosen, traces, example)
            policies = {name: p if name in chosen else default for name, p in policies.items()}
        bundle = dataclasses.replace(
            bundle,
            policies=policies,
            parameters=self.parameters,
            positional=len(args),
            weak_matters=weak_matters(
                function, [t.jaxpr for t in traces], [t.observer.point for t in traces]
            ),
            optional=self._at_defaults(call),
            donated=[i for i, path in enumerate(signature.arrays) if path[0] in self.donated],
            partition=layout,
        )
        for lowering in lowerings:
            lowering.add_fast_paths(batched=layout is None)
        placement = Placement(bundle, mesh)
        known = function, bundle, placement, context_mesh(), [*map(Witness, traces)]
        backward = Backward(functools.partial(self._backward, *known))
        dispatcher = Dispatcher(bundle, constants, placement, backward=backward)
        method = Method(dispatcher, dispatcher.placed(arrays))
        vouched = [name for name, report in explorer.fixed.items() if report.strategy == "vouched"]
        return self._vouch(method, function, vouched, fills, example) if vouched else method

    def _bundle(
        self, function: Function, policies: Mapping[str, Policy], explorer: Explorer
    ) -> tuple[Bundle, list[Any], list[Lowering]]:
        """The programs of a function of flat arrays, and its closed-over constants."""
        lowered, refusals = explorer.run()
        constants: dict[int, Any] = {}
        for lowering, variant in lowered:
            constants.update((id(const), const) for const in lowering.constants)
            variant.constants = [list(constants).index(id(const)) for const in lowering.constants]
        bundle = Bundle(
            name=function_name(function.fn),
            parameters=Parameters(function.call.keys),
            call=function.call,
            positional=len(function.call.keys),
            signature=function.signature,
            policies=policies,
            variants=[variant for _, variant in lowered],
            x64=bool(jax.config.jax_enable_x64),  # type: ignore[attr-defined]
            weak_matters=[False] * len(function.signature.arrays),
            refusals=refusals,
            params=function.params,
            weights=function.weights,
        )
        reports = {name: report for v in bundle.variants for name, report in v.reports.items()}
        for name, report in reports.items():
            announce(bundle.name, name, report, strict=self.strict, warn=name not in explorer.fixed)
        return bundle, list(constants.values()), [lowering for lowering, _ in lowered]

    def _backward(
        self,
        forward: Function,
        bundle: Bundle,
        placement: Placement,
        context: Any,
        witnesses: Sequence[Witness],
        index: int,
        group: Group,
    ) -> Dispatcher:
        with jax.enable_x64(bundle.x64), automatic(context):
            function = pullback(forward, bundle.variants[index], group)
            witnesses[index].check(forward)
            signature = function.signature
            settings = Settings(signature, bundle.policies, self.platforms, self.strip_debug)
            example = uncovered(signature.dims, [[c.negated()] for c in signature.constraints])
            explorer = Explorer(function, settings, example or {}, {})
            backward, constants, _ = self._bundle(function, bundle.policies, explorer)
            layout = bundle.partition
            if layout is not None:
                extra = [()] * (len(signature.arrays) - len(layout.arguments))
                layout = dataclasses.replace(layout, arguments=[*layout.arguments, *extra])
            backward = dataclasses.replace(backward, partition=layout)
            device = placement.mesh or placement.devices[0]
            return Dispatcher(backward, constants, Placement(backward, device))

    def _signature(
        self, call: Node, avals: Mapping[Any, Any]
    ) -> tuple[Signature, dict[str, Policy]]:
        axes = Axes(self.entries, call, {path: aval.shape for path, aval in avals.items()})
        options.check_names(
            "buckets", self.buckets if isinstance(self.buckets, Mapping) else (), axes.dims
        )
        options.check_names(
            "A constraint", (n for c in self.constraints for n in sorted(c.names)), axes.dims
        )
        policies, dims = options.assign_policies(self.buckets, axes.dims)
        specs = {
            path: ArraySpec(axes.shapes[path], a.dtype, a.weak_type) for path, a in avals.items()
        }
        return Signature(specs, dims, self.constraints), policies

    @staticmethod
    def _example(signature: Signature, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        """The sizes of the example, once it is clear that shapes determine sizes."""
        typical = uncovered(signature.dims, [[c.negated()] for c in signature.constraints])
        if typical is None:
            raise SpecError(
                f"No sizes meet the constraints {list(map(str, signature.constraints))}."
            )
        try:
            signature.bind([spec.at(typical) for spec in signature.arrays.values()])
        except ShapeError as error:
            raise SpecError(
                f"dynamic_axes cannot be solved. {error.reason}", *error.suggestions
            ) from None
        return signature.bind(shapes)

    def _at_defaults(self, call: Node) -> list[str]:
        try:
            declared = inspect.signature(self.fn).parameters
        except (TypeError, ValueError):
            return []
        return [
            name
            for name, node in zip(call.keys, call.children, strict=True)
            if node.kind == "static" and name in declared and node.holds(declared[name].default)
        ]

    def _vouch(
        self,
        method: Method,
        function: Function,
        dims: Sequence[str],
        fills: Sequence[Any],
        example: Mapping[str, int],
    ) -> Method:
        dispatcher = method.dispatcher
        bundle = dispatcher.bundle
        points = list(vouch.samples(bundle.signature, bundle.policies, dims, example))
        vouched = Vouched(dims, fills, vouch.infer_crops(function, dims, points))
        bundle = dataclasses.replace(bundle, vouched=vouched)
        report = compare(
            Model(Method(dispatcher.with_bundle(bundle), method.params)), self.fn, sizes=points
        )
        if not report.ok:
            raise ExportError(
                f"Padding with {dict(self.pad_values)} changes the result: {report.failures[0]}",
                Suggestion(
                    "mask the padding in the function, or list sizes with ps.Dim(sizes=...)."
                ),
                location=bundle.variants[0].reports[dims[0]].location,
            )
        dispatcher.backward = None  # The padded function has other gradients.
        return Method(dispatcher.with_bundle(bundle), method.params)
