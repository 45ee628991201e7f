"""Chooses how a call of a `ps.jit` function runs: padded, transformed, or as a plain `jax.jit`."""

from __future__ import annotations

import functools
from typing import Any

import jax

from polyshape.frontend.meshes import NeedsPlainJit
from polyshape.frontend.symbolic import observer
from polyshape.inputs import integers
from polyshape.inputs.trees import unwrapped
from polyshape.ir.sizes import Report
from polyshape.jitting import derived, nnx, refs, transforms
from polyshape.jitting.cache import Cache
from polyshape.jitting.nested import Nested, op_by_op
from polyshape.jitting.op import NO_WEIGHTS, Context, Op, Route
from polyshape.jitting.placement import is_on_host
from polyshape.jitting.settings import Settings
from polyshape.jitting.structure import Structure
from polyshape.lowering import compat
from polyshape.lowering.errors import Error, ShapeError, SpecError
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.padded import Padded, cropped
from polyshape.runtime.calling.usage import kinds
from polyshape.runtime.executables.store import Store
from polyshape.runtime.explain import Explanation

# Why this version of JAX leaves all calls to `jax.jit`, or those under a transformation.
_LOST = compat.lacking(compat.Feature.PADDED_JIT)
_LOST_IF_TRANSFORMED = compat.lacking(compat.Feature.PADDED_TRANSFORMS)


class Dispatcher:
    """The calls of one function. Those with NNX objects go on to a second one, `_for_nnx`."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.store = store
        self._settings = settings
        self._cache = Cache(settings, store)
        self._for_nnx: Dispatcher | None = None
        self._returns_objects = False

    def clear(self) -> None:
        self._cache.cache_clear()
        self._for_nnx, self._returns_objects = None, False

    def explain(self) -> Explanation:
        return self._for_nnx.explain() if self._for_nnx else self._cache.explain()

    def call(self, args: Any, kwargs: Any) -> Any:
        """Tiny calls spend their time here, so the usual kind needs no other method."""
        if self._for_nnx or compat.is_tracing() or compat.is_debugging():
            if self._has_objects(args, kwargs):
                return self._with_objects("call", args, kwargs)
            if compat.is_tracing() or compat.is_debugging():
                return self._indirectly(args, kwargs)
        cache = self._cache
        general, leaves = cache.calls.find(args, kwargs)
        structure = cache.narrowed(general, leaves) if general.scalars else general
        arrays = [leaves[i] for i in structure.arrays] if structure.statics else leaves
        key = (structure, (compat.trace_context(), compat.default_generator.value), *kinds(arrays))
        route = cache.usages.get(key)
        if route is None:
            if self._has_objects(args, kwargs):
                return self._with_objects("call", args, kwargs)
            if _LOST or self._settings.has_layouts or not all(map(_is_plain, arrays)):
                return self._indirectly(args, kwargs)
            route, arrays = cache.choosing(general, leaves, functools.partial(self._route, leaves))
        if cache.captured is not None:
            cache.captured.check()
        runner, usage = route
        results = runner.run(usage, NO_WEIGHTS, arrays)
        return usage.decided(results).result.unflatten(results)

    def warmup(self, args: Any, kwargs: Any) -> Any:
        if self._has_objects(args, kwargs):
            return self._with_objects("warmup", args, kwargs)
        general, leaves = self._cache.calls.find(*self._cropped(args, kwargs))

        def compile_buckets(structure: Structure) -> None:
            op, arrays = self._op(structure, leaves)
            if any(isinstance(x, jax.Ref) for x in arrays):
                op, arrays = refs.as_values(op, arrays)
            op.warm_up(arrays)

        self._cache.choosing(general, leaves, compile_buckets)
        return [], None  # To `nnx.call`, this says that no object has changed.

    def _has_objects(self, args: Any, kwargs: Any) -> bool:
        settings = self._settings
        call = settings.parameters.wrap(args, kwargs)
        return self._returns_objects or (settings.takes_nnx and nnx.has_objects(call))

    def again_with_objects(self, method: str, args: Any, kwargs: Any) -> Any:
        """What to do about `nnx.ReturnsObjects`."""
        self._returns_objects = True
        return self._with_objects(method, args, kwargs)

    def _with_objects(self, method: str, args: Any, kwargs: Any) -> Any:
        self._for_nnx = self._for_nnx or Dispatcher(self._settings.for_nnx(), self.store)
        run = getattr(self._for_nnx, method)

        def on_parts(args: Any, kwargs: Any) -> Any:
            return run(tuple(map(unwrapped, args)), {k: unwrapped(x) for k, x in kwargs.items()})

        return nnx.call(on_parts, *self._settings.parameters.wrap(args, kwargs))

    def _cropped(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        call = self._settings.parameters.wrap(args, kwargs)
        if not any(isinstance(x, Padded) for x in jax.tree.leaves(call)):
            return args, kwargs
        args, kwargs = jax.tree.map(lambda x: cropped(unwrapped(x), self.store.trips), call)
        return args, kwargs

    def _route(self, leaves: list[Any], structure: Structure) -> tuple[Route, list[Array]]:
        """An int's type does not tell its value, so a call with sizes gets a key of its own."""
        cache, context, arrays = self._cache, Context.key(), [leaves[i] for i in structure.arrays]
        key = (structure, context, *kinds(arrays))
        if sizes := cache.integers(structure, arrays):
            arrays = integers.carried(sizes, arrays)
            key = (*key, *kinds(arrays))
        route = cache.usages.get(key)
        if route is None:
            route = cache.op(structure, context, arrays, frozenset(sizes)).decide(arrays)
            cache.usages.put(key, route, route.usage.decision.bytes)
        return route, arrays

    def _op(self, structure: Structure, leaves: list[Any]) -> tuple[Op, list[Array]]:
        """The op of a call, and its arrays."""
        cache = self._cache
        arrays = [leaves[i] for i in structure.arrays]
        sizes = cache.integers(structure, arrays)
        with compat.top_level():
            arrays, context = integers.carried(sizes, arrays), Context.key()
            key = structure, context, *sizes, *kinds(arrays)
            op = cache.found.get(key)
            if op is None:
                cache.found.put(key, op := cache.op(structure, context, arrays, frozenset(sizes)))
        if cache.captured is not None:
            cache.captured.check()
        return op, arrays

    def _indirectly(self, args: Any, kwargs: Any) -> Any:
        """A call under a transformation, or one with arrays that are more than values."""
        if compat.is_tracing() or compat.is_debugging():
            args, kwargs = self._cropped(args, kwargs)
        if compat.is_debugging():
            return op_by_op(self._settings, args, kwargs)
        lost = _LOST or (_LOST_IF_TRANSFORMED if compat.is_tracing() else None)
        if lost is not None and observer.current.get() is None:
            self._fall_back(lost)
            return self._unpadded(args, kwargs)
        if not compat.is_eager():
            # What JAX keeps of a nested `jit` would hide this trace's guards from the next.
            is_observed = observer.current.get() is not None
            return (Nested(self._settings) if is_observed else self._cache.nested)(*args, **kwargs)
        general, leaves = self._cache.calls.find(args, kwargs)
        run = functools.partial(self._eagerly, args, kwargs, leaves)
        return self._cache.choosing(general, leaves, run)

    def _eagerly(self, args: Any, kwargs: Any, leaves: list[Any], structure: Structure) -> Any:
        try:
            op, arrays = self._op(structure, leaves)
        except (ShapeError, SpecError) as cause:
            if not compat.is_tracing():
                raise
            # `dynamic_axes` may be written for the whole batch, of which `vmap` shows one lane.
            self._fall_back(cause)
            return self._unpadded(args, kwargs)
        has_refs = any(isinstance(x, jax.Ref) for x in arrays)
        case = compat.is_tracing(), has_refs, *map(is_on_host, arrays)
        if case in op.unpadded:
            return self._unpadded(args, kwargs)
        try:
            if self._settings.has_layouts:
                raise NeedsPlainJit("its shardings have layouts, which padding would not keep")
            if has_refs:
                return refs.call(op, arrays)
            outcome, outputs = transforms.call(op, arrays)
        except NeedsPlainJit as cause:
            if not isinstance(cause, derived.ClosesOverTracer):
                self._fall_back(cause)
            op.unpadded.add(case)
        else:
            return outcome.unflatten(outputs)
        return self._unpadded(args, kwargs)

    def _fall_back(self, cause: Error) -> None:
        self._cache.on_fallback("(all)", Report("traced", cause.reason.rstrip(".")))

    def _unpadded(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = self._cropped(args, kwargs)
        return self.store.counting(lambda: self._cache.nested(*args, **kwargs))


def _is_plain(x: Array) -> bool:
    """Whether its type says all that a call needs to know of it."""
    if isinstance(x, Padded | jax.Ref) or is_on_host(x):
        return False
    return not isinstance(x, jax.Array) or jax.typeof(x).sharding.mesh.empty
