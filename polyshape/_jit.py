"""`ps.jit`: `jax.jit` without the recompiles."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar, overload

import jax

from polyshape.frontend.function import call_unchanged
from polyshape.inputs import options
from polyshape.inputs.arguments import Parameters, type_of
from polyshape.inputs.axes import by_path
from polyshape.inputs.trees import Static, unwrapped
from polyshape.ir.sizes import Report
from polyshape.jitting import placement
from polyshape.jitting.cache import Cache, Settings
from polyshape.lowering import compat
from polyshape.lowering.errors import SpecError
from polyshape.runtime.explain import Explanation
from polyshape.runtime.padded import Padded, cropped
from polyshape.runtime.store import Stats
from polyshape.runtime.usage import kinds
from polyshape.runtime.weights import Weights

_P = ParamSpec("_P")
_R = TypeVar("_R")
_NO_WEIGHTS = Weights()
_EXPLICIT = Report("traced", "explicit sharding puts each shard's size into the types")


@overload
def jit(
    fn: Callable[_P, _R],
    /,
    *,
    dynamic_axes: Any = None,
    buckets: Any = None,
    constraints: Iterable[str] = (),
    strict: bool = False,
    trace: str = "auto",
    kernels: bool = True,
    **jit_options: Any,
) -> Jitted[_P, _R]: ...


@overload
def jit(
    fn: None = None,
    /,
    *,
    dynamic_axes: Any = None,
    buckets: Any = None,
    constraints: Iterable[str] = (),
    strict: bool = False,
    trace: str = "auto",
    kernels: bool = True,
    **jit_options: Any,
) -> Callable[[Callable[_P, _R]], Jitted[_P, _R]]: ...


def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    dynamic_axes: Any = None,
    buckets: Any = None,
    constraints: Iterable[str] = (),
    strict: bool = False,
    trace: str = "auto",
    kernels: bool = True,
    **jit_options: Any,
) -> Any:
    """Like `jax.jit`, but it compiles once per bucket of sizes. Also a decorator.

    Args:
        fn: Unmodified JAX code.
        dynamic_axes: As in `ps.export`. If left out, an axis becomes dynamic once it has changed.
        buckets: As in `ps.export`. A default bucket is split once its padding has cost a compile.
        constraints: As in `ps.export`.
        strict: Raise `ExportError` where a dimension would need a compile per size.
        trace: As in `ps.export`.
        kernels: As in `ps.export`.
        **jit_options: Those of `jax.jit`.
    """

    def make(fn: Callable[..., Any]) -> Jitted[..., Any]:
        parameters, passed_on = Parameters.of(fn), dict(jit_options)

        def select(kind: str) -> frozenset[str]:
            pair = f"{kind}_argnums", f"{kind}_argnames"
            return parameters.select(" or ".join(pair), *(passed_on.pop(key, None) for key in pair))

        options.check_flag("kernels", kernels)
        static, donated = select("static"), select("donate")
        for name in passed_on.keys() - {*placement.PASSED_ON, *placement.SHARDINGS}:
            raise SpecError(f"Neither ps.jit nor jax.jit has the option {name!r}.")
        settings = Settings(
            fn=fn,
            parameters=dataclasses.replace(parameters, static=static),
            entries=None if dynamic_axes is None else by_path(dynamic_axes, parameters),
            buckets=options.read_buckets(buckets),
            constraints=options.read_constraints(constraints),
            strict=strict,
            concrete=options.is_concrete(trace),
            kernels=kernels,
            donated=donated,
            jit_options=passed_on,
        )
        return Jitted(settings, functools.partial(jax.jit, fn, **jit_options))

    return make if fn is None else make(fn)


class Jitted(Generic[_P, _R]):
    """A function that `ps.jit` has wrapped.

    Its `lower`, `trace` and `eval_shape` are those of `jax.jit`: they describe one shape.
    """

    def __init__(self, settings: Settings, plain: Callable[[], Any]) -> None:
        functools.update_wrapper(self, settings.fn, updated=())
        self._settings = settings
        self._plain = plain
        self._cache = Cache(settings)

    def clear_cache(self) -> None:
        """Forgets all traces and executables, as `jax.clear_caches()` does."""
        self._cache.cache_clear()

    @property
    def stats(self) -> Stats:
        """Counts of compiles, hits and misses."""
        return self._cache.store.stats

    def explain(self) -> Explanation:
        """Each dimension's strategy, for the signature traced last."""
        return self._cache.explain()

    def __getattr__(self, name: str) -> Any:
        if name in ("lower", "trace", "eval_shape"):
            return getattr(self._plain(), name)
        raise AttributeError(f"ps.jit functions have no attribute {name!r}")

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R = self._call(args, kwargs)
        return result

    def _call(self, args: Any, kwargs: Any) -> Any:
        if compat.is_tracing():
            return self._inline(args, kwargs)
        if compat.is_debugging():  # Op by op, as JAX would, so that it can point at the line.
            with jax.disable_jit():
                return self._inline(args, kwargs)
        cache = self._cache
        structure, leaves = cache.calls.find(args, kwargs)
        arrays = [leaves[i] for i in structure.arrays] if structure.statics else leaves
        context = compat.trace_context(), compat.default_generator.value
        key = (structure, context, *kinds(arrays))
        found = cache.usages.get(key)
        if found is None:
            if any(isinstance(x, Padded) for x in arrays):
                call = self._settings.parameters.wrap(args, kwargs)
                return self._call(*jax.tree.map(lambda x: cropped(unwrapped(x)), call))
            if any(isinstance(x, jax.Ref) for x in arrays):
                return cache.store.counting(lambda: self._plain()(*args, **kwargs))
            avals = [*map(type_of, arrays, structure.root.array_paths())]
            if any(any(aval.sharding.spec) for aval in avals):
                cache.on_fallback("(all)", _EXPLICIT)
                return cache.store.counting(lambda: self._plain()(*args, **kwargs))
            found = cache.decide(structure, context, avals)
            cache.usages.put(key, found, found.usage.decision.bytes)
        if cache.captured is not None:
            cache.captured.check()
        runner, usage, charge = found
        if charge is not None:
            cache.pay(charge)
        return usage.decision.result.unflatten(runner.run(usage, _NO_WEIGHTS, arrays))

    def _inline(self, args: Any, kwargs: Any) -> Any:
        """Under a transformation, shapes are the outer trace's business."""
        parameters = self._settings.parameters
        call = parameters.wrap(args, kwargs)
        leaves, treedef = jax.tree.flatten(call)
        for i, (_, node) in enumerate(parameters.describe(call).leaves()):
            if isinstance(leaves[i], Static):
                leaves[i] = leaves[i].value
            elif node.kind == "array" and not isinstance(leaves[i], jax.Array | jax.Ref):
                leaves[i] = jax.numpy.asarray(leaves[i])
        return call_unchanged(self._settings.fn, *jax.tree.unflatten(treedef, leaves))
