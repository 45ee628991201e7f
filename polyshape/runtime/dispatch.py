"""Takes a call to an exported model from its arguments to its results."""

from __future__ import annotations

import collections
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from polyshape.bucketing.planning import Recorder
from polyshape.inputs.arguments import type_of
from polyshape.inputs.matching import Match, check_type
from polyshape.lowering.errors import Error, ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.runtime import cache, inline
from polyshape.runtime.backward import Backward
from polyshape.runtime.bundle import Bundle
from polyshape.runtime.engine import Engine, Options, Shelf
from polyshape.runtime.padded import Padded, at_capacity, cropped
from polyshape.runtime.placement import Placement
from polyshape.runtime.routing import Route, Router
from polyshape.runtime.scheduling import Scheduler
from polyshape.runtime.shortcut import Shortcut, shortcut
from polyshape.runtime.variant import Variant
from polyshape.runtime.weights import moved, on_device


class Dispatcher:
    """All of a model but its weights, which each call brings."""

    def __init__(
        self,
        bundle: Bundle,
        constants: Sequence[Any],
        placement: Placement | None = None,
        options: Options | None = None,
        shelf: Shelf | None = None,
        backward: Backward | None = None,
    ) -> None:
        self.bundle = bundle
        self.placement = placement or Placement(bundle)
        self.engine = Engine(bundle, self.placement, options or Options(), shelf)
        self.precision = self.engine.precision
        self.router = Router(bundle, self.placement)
        self.scheduler = Scheduler(self.engine, self.router)
        self.backward = backward
        with self.precision(), jax.ensure_compile_time_eval():
            self.constants = [on_device(x, self.placement.replicated) for x in constants]
        self._matches: dict[Any, Match] = {}
        self._routes: dict[Any, Route] = {}
        self.shortcuts: dict[Any, Shortcut | None] = {}
        self._recorders: dict[str, Recorder] = collections.defaultdict(Recorder)
        self._recording = threading.Lock()

    def with_bundle(self, bundle: Bundle) -> Dispatcher:
        options, shelf = self.engine.options, self.engine.shelf
        return Dispatcher(bundle, self.constants, self.placement, options, shelf, self.backward)

    def placed(self, params: Sequence[Any]) -> list[jax.Array]:
        with self.precision(), jax.ensure_compile_time_eval():
            return [*map(on_device, params, self.placement.params)]

    def weights(self, variant: Variant, params: Sequence[Any]) -> Sequence[Any]:
        """What an executable takes before the arguments."""
        if not variant.constants:
            return params
        return [*(self.constants[i] for i in variant.constants), *params]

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

    def call(
        self,
        method: Method,
        args: Any,
        kwargs: Any,
        only: Mapping[str, int] | None = None,
        keep_padding: bool = False,
    ) -> Any:
        """`only` pins the sizes and runs without padding. `keep_padding` returns `Padded`s."""
        with self.precision():
            match, arrays = self.flatten(args, kwargs)
            if method.traced or any(isinstance(x, jax.core.Tracer) for x in arrays):
                arrays = [*map(cropped, arrays)]
                variant, outputs = inline.call(self, method.params, arrays, only)
            else:
                route, outputs = self.run(method.params, arrays, only, keep_padding)
                variant = route.variant
                plain = not (kwargs or only or keep_padding) and {*map(type, args)} == {np.ndarray}
                if plain and self.scheduler.is_settled(route):
                    found = shortcut(self.engine, route, match, self.weights(variant, ()), args)
                    cache.remember(self.shortcuts, tuple(x.shape for x in args), found)
            return variant.result.unflatten(outputs, match.donors)

    def run(
        self,
        params: Sequence[Any],
        arrays: list[Any],
        only: Mapping[str, int] | None = None,
        keep_padding: bool = False,
    ) -> tuple[Route, list[Any]]:
        route = self.route(arrays, only, keep_padding)
        route.calls += 1
        weights, plan = self.weights(route.variant, params), route.plan
        any_padded = any(isinstance(x, Padded) for x in arrays)
        on_device = any_padded or any(isinstance(x, jax.Array) for x in arrays)
        if any_padded and (plan is None or self.bundle.vouched.dims):
            arrays, any_padded = [*map(cropped, arrays)], False
        if any_padded:
            assert plan is not None
            arrays = [*map(at_capacity, arrays, plan.targets)]
        if on_device and not self.placement.explicit:
            arrays = [moved(x, None) if isinstance(x, jax.Array) else x for x in arrays]
        if plan is None or not (any_padded or keep_padding):
            return route, self.scheduler.run(route, weights, arrays, on_device or keep_padding)
        executable = self.engine.for_call(plan.key, plan.real, plan.padded).call
        if not keep_padding:
            return route, plan.run(executable, weights, arrays, True)
        outputs, shapes = plan.execute(executable, weights, arrays)
        for i in plan.dynamic:
            outputs[i] = Padded(outputs[i], shapes[i])
        return route, outputs

    def route(
        self, arrays: Sequence[Any], only: Mapping[str, int] | None = None, growing: bool = False
    ) -> Route:
        signature = self.bundle.signature
        avals, held = [], {}
        for x, (path, spec) in zip(arrays, signature.arrays.items(), strict=True):
            if isinstance(x, jax.ShapeDtypeStruct):
                raise Error(
                    "A model runs on arrays; got a ShapeDtypeStruct.",
                    Suggestion("for shapes, use model.bind or model.output_shapes."),
                )
            avals.append(aval_of(x, path))
            if isinstance(x, Padded):
                held[spec.shape] = x.capacity
        key = (*avals, only and tuple(only.values()), growing, *held.values())
        route = self._routes.get(key)
        if route is None:
            self.check_types(avals)
            sizes = self.check_pinned(signature.bind([aval.shape for aval in avals]), only)
            extents = {
                str(size): extent
                for shape, capacity in held.items()
                for size, extent in zip(shape, capacity, strict=True)
                if str(size) in signature.dims
            }
            route = self.router.route(
                sizes, unpadded=only is not None, growing=growing, held=extents
            )
            if len(self._routes) >= cache.MAX_PLANS:
                self._record()
                self.shortcuts.clear()
            cache.remember(self._routes, key, route)
        return route

    def routes(self) -> list[Route]:
        return list(self._routes.values())

    def _record(self) -> None:
        with self._recording:
            for route in self.routes():
                calls, route.calls = route.calls, 0
                for name, size in route.sizes.items() if calls else ():
                    self._recorders[name].add(size, calls)

    def observed(self) -> dict[str, dict[int, int]]:
        self._record()
        return {name: self._recorders[name].counts() for name in self.bundle.signature.dims}

    def check_types(self, avals: Sequence[Any]) -> None:
        specs = self.bundle.signature.arrays.items()
        for (path, spec), aval, matters in zip(specs, avals, self.bundle.weak_matters, strict=True):
            check_type(path, spec, aval, matters)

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
        names = signature.dims.keys()
        if chosen.keys() ^ names if complete else chosen.keys() - names:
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


class Method(NamedTuple):
    """A dispatcher with weights. `traced` says that some of them are tracers."""

    dispatcher: Dispatcher
    params: Sequence[Any]
    traced: bool = False


def aval_of(x: Any, path: Any) -> Any:
    """`type_of`, with a `Padded` at its true shape."""
    if not isinstance(x, Padded):
        return type_of(x, path)
    aval = type_of(x.data, path)
    return jax.core.ShapedArray(x.shape, aval.dtype, aval.weak_type)
