"""`ps.jit`: `jax.jit` without the recompiles."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, overload

import jax

from polyshape import tracebacks
from polyshape.frontend.function import call_unchanged
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.axes import by_path, names_a_size
from polyshape.inputs.options import Options
from polyshape.inputs.reads import KEPT_AS
from polyshape.jitting import nnx, placement, sharing
from polyshape.jitting.nested import by_name, integers_in
from polyshape.jitting.settings import Settings
from polyshape.lowering.errors import SpecError
from polyshape.runtime.executables.store import Stats
from polyshape.runtime.explain import Explanation

_P = ParamSpec("_P")
_R = TypeVar("_R")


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

    Wrapping a function again with equal options finds the same traces and executables.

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

        static, donated = select("static"), select("donate")
        for name in passed_on.keys() - {*placement.PASSED_ON, *placement.SHARDINGS}:
            raise SpecError(f"Neither ps.jit nor jax.jit has the option {name!r}.")
        entries = None if dynamic_axes is None else _own(by_path(dynamic_axes, parameters))
        sizes = [name for name, entry in (entries or {}).items() if names_a_size(entry)]
        options = Options.read(
            dynamic_axes=entries,
            buckets=buckets,
            constraints=constraints,
            strict=strict,
            trace=trace,
            kernels=kernels,
            donated=donated,
            jit_options=_own(passed_on),
        )
        parameters = dataclasses.replace(parameters, static=static).with_size_defaults(fn, sizes)
        return Jitted(Settings(fn, parameters, options), jit_options)

    return make if fn is None else make(fn)


def _own(option: Any) -> Any:
    """A copy. Its traces outlive a wrapper, and the caller may change a dict for the next one."""
    if type(option) is dict:
        return {key: _own(value) for key, value in option.items()}
    return type(option)(map(_own, option)) if type(option) in (list, tuple) else option


class Jitted(Generic[_P, _R]):
    """A function that `ps.jit` has wrapped. It is a `jax.stages.Wrapped`."""

    def __init__(self, settings: Settings, jit_options: Mapping[str, Any]) -> None:
        attributes = (
            vars(settings.fn) if isinstance(settings.fn, types.FunctionType | Jitted) else {}
        )
        theirs = {k: v for k, v in attributes.items() if not hasattr(Jitted, k) and k != KEPT_AS}
        vars(self).update(theirs)
        functools.update_wrapper(self, settings.fn, updated=())
        self._settings, self._jit_options = settings, jit_options
        self._shared = sharing.dispatchers_of(settings.fn)
        self._dispatcher = self._shared.find(settings)
        self._store = self._dispatcher.store
        self._start = self._store.totals()

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            try:
                return self._dispatcher.call(args, kwargs)  # type: ignore[no-any-return]
            except nnx.ReturnsObjects:
                pass
            return self._dispatcher.again_with_objects("call", args, kwargs)  # type: ignore[no-any-return]
        except Exception as error:
            tracebacks.shorten(error)
            raise

    @tracebacks.shortening
    def warmup(self, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Compiles every bucket for calls like this example, which is not run.

        Each dimension needs a `max` or a list of buckets. The buckets are not split afterwards.
        """
        with contextlib.suppress(nnx.ReturnsObjects):
            self._dispatcher.warmup(args, kwargs)
            return
        self._dispatcher.again_with_objects("warmup", args, kwargs)

    def clear_cache(self) -> None:
        """Forgets all traces and executables, for other wrappers with these options too."""
        self._dispatcher.clear()

    @property
    def stats(self) -> Stats:
        """Counts of the function's compiles, hits and misses, since this wrapper was made."""
        return self._store.since(self._start)

    def explain(self) -> Explanation:
        """Each dimension's strategy, for the signature traced last."""
        return self._dispatcher.explain()

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """That of `jax.jit`: it describes one shape, with no padding and no NNX updates."""
        fn = self._settings.fn

        @functools.wraps(fn, updated=())
        def unchanged(*args: Any, **kwargs: Any) -> Any:
            return call_unchanged(fn, args, kwargs)

        chosen = unchanged if nnx.has_objects((args, kwargs)) else fn
        return self._plain(chosen, args, kwargs).trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """That of `jax.jit`."""
        lowered: jax.stages.Lowered = self.trace(*args, **kwargs).lower()
        return lowered

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """That of `jax.jit`."""
        return self._plain(self._settings.fn, args, kwargs).eval_shape(*args, **kwargs)  # type: ignore[attr-defined]

    def _plain(self, fn: Any, args: Any, kwargs: Any) -> jax.stages.Wrapped:
        parameters, options = self._settings.parameters, dict(self._jit_options)
        sizes = {path[0] for path in integers_in(self._settings, parameters.wrap(args, kwargs))}
        if sizes:
            options |= by_name("static", parameters.static | sizes, parameters, len(args), kwargs)
        return jax.jit(fn, **options)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy has the options and the attributes."""
        own = ("_settings", "_jit_options", "_shared", "_store", "_start", "_dispatcher")
        attributes = {k: v for k, v in vars(self).items() if k not in (*own, "__wrapped__")}
        return Jitted, (self._settings, self._jit_options), attributes
