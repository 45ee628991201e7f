"""Takes a call to an exported model from its arguments to an executable."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.inputs.arguments import type_of
from polyshape.inputs.matching import Match, check_type
from polyshape.lowering.dims import evaluate
from polyshape.lowering.errors import Error, ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.runtime import cache
from polyshape.runtime.bundle import Bundle
from polyshape.runtime.plan import Plan, capacities_at
from polyshape.runtime.program import Program
from polyshape.runtime.weights import Weights


def _refuse_abstract(x: Any) -> None:
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise Error(
            f"A model runs on concrete arrays; got a {type(x).__name__}.",
            Suggestion("under jit, grad or vmap, use ps.jit; for shapes, model.output_shapes."),
        )


class Dispatcher:
    def __init__(
        self,
        bundle: Bundle,
        weights: Weights,
        executables: cache.Executables | None = None,
        on_miss: str = "compile",
    ) -> None:
        self.bundle = bundle
        self.weights = weights
        self.executables = executables or cache.Executables()
        self.on_miss = on_miss
        self._matches: dict[Any, Match] = {}
        self._plans: dict[Any, Plan] = {}

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The x64 mode of the export."""
        x64 = self.bundle.x64
        same = x64 == jax.config.jax_enable_x64  # type: ignore[attr-defined]
        return contextlib.nullcontext() if same else jax.enable_x64(x64)

    def flatten(self, args: Any, kwargs: Any) -> tuple[Match, list[Any]]:
        bundle = self.bundle
        call = bundle.parameters.wrap(args, kwargs)
        leaves, treedef = jax.tree_util.tree_flatten(call)
        match = self._matches.get(treedef)
        if match is None:
            match = Match(bundle.call, bundle.parameters.describe(call), bundle.optional)
            cache.remember(self._matches, treedef, match)
        match.check_statics(leaves)
        return match, [leaves[i] for i in match.arrays]

    def call(self, args: Any, kwargs: Any, only: Mapping[str, int] | None) -> Any:
        with self.precision():
            match, arrays = self.flatten(args, kwargs)
            on_device = False
            for x in arrays:
                if type(x) is not np.ndarray and isinstance(x, jax.Array | jax.ShapeDtypeStruct):
                    _refuse_abstract(x)
                    on_device = True
            avals = tuple(map(type_of, arrays, self.bundle.signature.arrays))
            key = (avals, only and tuple(only.values()))
            plan = self._plans.get(key) or cache.remember(
                self._plans, key, self._check(avals, only)
            )
            weights = self.weights.for_variant(plan.variant)
            outputs = plan.run(self.executables, weights, arrays, on_device)
            return plan.variant.result.unflatten(outputs, match.donors)

    def _check(self, avals: Sequence[Any], only: Mapping[str, int] | None) -> Plan:
        bundle = self.bundle
        specs = bundle.signature.arrays.items()
        for (path, spec), aval, matters in zip(specs, avals, bundle.weak_matters, strict=True):
            check_type(path, spec, aval, matters)
        sizes = self.check_pinned(bundle.signature.bind([aval.shape for aval in avals]), only)
        return self.plan(sizes, only is not None)

    def check_pinned(
        self, sizes: dict[str, int], pinned: Mapping[str, int] | None = None
    ) -> dict[str, int]:
        for name, size in (pinned or self.bundle.pinned).items():
            if sizes.get(name, size) != size:
                raise ShapeError(
                    f"The model is specialised to {name}={size}, but {name} is {sizes[name]}"
                    f"{self.bundle.signature.origin(name)}."
                )
        return sizes

    def read_sizes(self, sizes: Mapping[str, Any], *, complete: bool) -> dict[str, int]:
        signature = self.bundle.signature
        chosen = {**self.bundle.pinned, **self.check_pinned(dict(sizes))}
        wrong = (
            chosen.keys() ^ signature.dims.keys()
            if complete
            else chosen.keys() - signature.dims.keys()
        )
        if wrong:
            raise ShapeError(
                f"Expected sizes for {', '.join(signature.dims) or 'no dimension'}; "
                f"got {format_sizes(sizes) or 'none'}."
            )
        for name, size in chosen.items():
            if isinstance(size, bool) or not isinstance(size, int | np.integer):
                raise ShapeError(f"The size of {name} must be an integer; got {size!r}.")
            chosen[name] = int(size)
            signature.check_size(name, chosen[name])
        return signature.check(chosen) if len(chosen) == len(signature.dims) else chosen

    def crops(self, sizes: Mapping[str, int]) -> dict[int, list[int | None]]:
        return {
            i: [None if size is None else evaluate(size, sizes) for size in crop]
            for i, crop in enumerate(self.bundle.vouched.crops)
        }

    def plan(self, sizes: Mapping[str, int], unpadded: bool) -> Plan:
        bundle = self.bundle
        traced = bundle.traced_sizes(sizes)
        variant = bundle.variant(traced)
        buckets = bundle.buckets(traced)
        unpadded = unpadded or all(
            bundle.policies[v.dim].kind == "exact" for v in variant.variables.values()
        )
        if isinstance(variant.exact, Program) and (unpadded or not variant.padded):
            program = variant.exact
            capacities = variant.values(traced)
        else:
            capacities = capacities_at(variant, variant.padded[0].layout, traced, buckets)
            program = next(p for p in variant.padded if p.baked.items() <= capacities.items())

        def build() -> Any:
            if self.on_miss == "error":
                raise ShapeError(
                    f"No executable is ready for {format_sizes(sizes)}, and on_miss is 'error'.",
                    Suggestion("call model.warmup() before serving."),
                )
            return self.compile(program, capacities)

        return Plan(
            variant,
            program.layout,
            traced,
            capacities,
            [spec.at(sizes) for spec in bundle.signature.arrays.values()],
            (program, tuple(capacities.items())),
            build,
            bundle.vouched.fills,
            self.crops(sizes),
        )

    def compile(self, program: Program, capacities: Mapping[str, int]) -> Any:
        bundle = self.bundle
        cache.log_compile(
            bundle.name, f"first use of {format_sizes(capacities) or 'its only shape'}"
        )
        return program.compile(
            capacities, [i - len(bundle.signature.arrays) for i in bundle.donated]
        )
