"""`ps.jit`: `jax.jit` without the recompiles."""

from __future__ import annotations

import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from polyshape.inputs import options
from polyshape.inputs.arguments import Parameters, type_of
from polyshape.inputs.axes import Axes, by_path
from polyshape.inputs.dim import Dim
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import Node, Path, Static, label
from polyshape.jitting import placement
from polyshape.jitting.captured import Captured
from polyshape.jitting.discovery import Discovery
from polyshape.jitting.family import Family
from polyshape.lowering import compat
from polyshape.lowering.dims import Shape, var
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.runtime import cache
from polyshape.runtime.explain import Explanation, announce, explain
from polyshape.runtime.padded import Padded, cropped
from polyshape.tracing.function import Function, call_unchanged, function_name
from polyshape.tracing.trace import Report


def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    dynamic_axes: Any = None,
    buckets: Any = None,
    constraints: Iterable[str] = (),
    strict: bool = False,
    **jit_options: Any,
) -> Any:
    """Like `jax.jit`, but it compiles once per bucket of sizes. Also a decorator.

    Args:
        fn: Unmodified JAX code.
        dynamic_axes: As in `ps.export`. If left out, an axis becomes dynamic once it has changed.
        buckets: As in `ps.export`.
        constraints: As in `ps.export`.
        strict: Raise `ExportError` where a dimension would need a compile per size.
        **jit_options: Those of `jax.jit`.
    """
    make = functools.partial(
        Jitted,
        dynamic_axes=dynamic_axes,
        buckets=buckets,
        constraints=constraints,
        strict=strict,
        **jit_options,
    )
    return make if fn is None else make(fn)


class Jitted:
    """What `ps.jit` returns."""

    def __init__(
        self,
        fn: Callable[..., Any],
        /,
        *,
        dynamic_axes: Any,
        buckets: Any,
        constraints: Iterable[str],
        strict: bool,
        static_argnums: Any = None,
        static_argnames: Any = None,
        donate_argnums: Any = None,
        donate_argnames: Any = None,
        **jit_options: Any,
    ) -> None:
        parameters = Parameters.of(fn)
        for name in jit_options.keys() - {*placement.PASSED_ON, *placement.SHARDINGS}:
            raise SpecError(f"Neither ps.jit nor jax.jit has the option {name!r}.")
        functools.update_wrapper(self, fn, updated=())
        static = parameters.select(
            "static_argnums or static_argnames", static_argnums, static_argnames
        )
        self._fn = fn
        self._parameters = dataclasses.replace(parameters, static=static)
        self._donated = parameters.select(
            "donate_argnums or donate_argnames", donate_argnums, donate_argnames
        )
        self._entries = None if dynamic_axes is None else by_path(dynamic_axes, parameters)
        self._buckets = options.read_buckets(buckets)
        self._constraints = options.read_constraints(constraints)
        self._strict = strict
        self._options = jit_options
        self._plain = functools.partial(
            jax.jit,
            fn,
            static_argnums=static_argnums,
            static_argnames=static_argnames,
            donate_argnums=donate_argnums,
            donate_argnames=donate_argnames,
            **jit_options,
        )
        self._executables = cache.Executables()
        self._tracing = threading.RLock()
        self._warned: set[str] = set()
        self.clear_cache()

    def clear_cache(self) -> None:
        """Forgets all traces and executables."""
        self._executables.clear()
        self._structures: dict[Any, tuple[Node, list[int], list[int]]] = {}
        self._plans: dict[Any, Any] = {}
        self._families: dict[Any, Family] = {}
        self._discoveries: dict[Any, Discovery] = {}
        self._captured: Captured | None = None

    @property
    def stats(self) -> cache.Stats:
        return self._executables.stats

    def explain(self) -> Explanation:
        """Each dimension's strategy, for the signature traced last."""
        name = function_name(self._fn)
        for family in reversed(self._families.values()):
            variants = [entry.variant for entry in family.entries]
            return explain(name, family.function.signature.dims, family.policies, variants)
        return explain(name, {}, {}, [])

    def __getattr__(self, name: str) -> Any:
        if name in (
            "lower",
            "trace",
            "eval_shape",
        ):  # They describe one shape, as `jax.jit` has it.
            return getattr(self._plain(), name)
        raise AttributeError(f"ps.jit functions have no attribute {name!r}")

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if compat.is_tracing():
            return self._inline(args, kwargs)
        if compat.is_debugging():  # Op by op, as JAX would, so that it can point at the line.
            with jax.disable_jit():
                return self._inline(args, kwargs)
        call = self._parameters.wrap(args, kwargs)
        leaves, treedef = jax.tree_util.tree_flatten(call)
        structure = (treedef, tuple(map(type, leaves)))
        root, array_at, static_at = self._structures.get(structure) or self._describe(
            structure, call
        )
        arrays = [leaves[i] for i in array_at]
        statics = tuple(_static_key(leaves[i]) for i in static_at)
        try:
            avals = tuple(map(jax.typeof, arrays))
            key = (treedef, statics, compat.trace_context(), avals)
            found = self._plans.get(key)
        except TypeError:
            if any(isinstance(x, Padded) for x in arrays):
                args, kwargs = jax.tree.map(cropped, (args, kwargs))
                return self(*args, **kwargs)
            self._check_leaves(root, leaves)
            raise
        if found is None:
            if any(isinstance(x, jax.Ref) for x in arrays):
                return self._plain()(*args, **kwargs)
            if any(any(aval.sharding.spec) for aval in avals):
                report = Report("traced", "explicit sharding puts each shard's size into the types")
                self._on_fallback("(all)", report)
                return self._plain()(*args, **kwargs)
            with self._tracing:
                found = self._plan(key[:3], call, treedef, avals)
            cache.remember(self._plans, key, found)
        if self._captured is not None:
            self._captured.check()
        plan, constants, build = found
        executable = self._executables.for_call(plan.key, build, plan.real, plan.padded)
        return plan.variant.result.unflatten(plan.run(executable, constants, arrays, True))

    def _inline(self, args: Any, kwargs: Any) -> Any:
        """Under a transformation, shapes are the outer trace's business."""
        call = self._parameters.wrap(args, kwargs)
        leaves, treedef = jax.tree.flatten(call)
        kinds = (node.kind for _, node in self._parameters.describe(call).leaves())
        for i, (x, kind) in enumerate(zip(leaves, kinds, strict=True)):
            if isinstance(x, Static):
                leaves[i] = x.value
            elif kind == "array" and not isinstance(x, jax.Array | jax.Ref):
                leaves[i] = jax.numpy.asarray(x)
        inner_args, inner_kwargs = jax.tree.unflatten(treedef, leaves)
        return call_unchanged(self._fn, inner_args, inner_kwargs)

    def _describe(self, structure: Any, call: Any) -> Any:
        root = self._parameters.describe(call)
        kinds = [node.kind for _, node in root.leaves()]
        positions = ([i for i, kind in enumerate(kinds) if kind == k] for k in ("array", "static"))
        return cache.remember(self._structures, structure, (root, *positions))

    @staticmethod
    def _check_leaves(root: Node, leaves: Sequence[Any]) -> None:
        for (path, node), leaf in zip(root.leaves(), leaves, strict=True):
            if node.kind == "array":
                type_of(leaf, path)
                continue
            try:
                hash(leaf)
            except TypeError as error:
                raise SpecError(
                    f"The static argument {label(path)} must be hashable: {error}.",
                    Suggestion("pass a tuple or a frozen dataclass."),
                ) from None

    def _plan(self, context: Any, call: Any, treedef: Any, avals: Sequence[Any]) -> Any:
        root = self._parameters.describe(call)
        paths = [path for path, node in root.leaves() if node.kind == "array"]
        shapes = {path: aval.shape for path, aval in zip(paths, avals, strict=True)}
        kinds = (context, *((aval.dtype, aval.weak_type, aval.ndim) for aval in avals))
        symbolic, dims = self._axes(root, shapes, kinds)
        key = (kinds, *symbolic.values())
        family = self._families.get(key)
        if family is None:
            specs = {
                p: ArraySpec(symbolic[p], a.dtype, a.weak_type)
                for p, a in zip(paths, avals, strict=True)
            }
            policies, dims = options.assign_policies(self._buckets, dims)
            constraints = tuple(c for c in self._constraints if c.names <= dims.keys())
            function = Function(self._fn, Signature(specs, dims, constraints), root, treedef)
            skeleton = (
                treedef.unflatten([0] * treedef.num_leaves)[0]
                if "in_shardings" in self._options
                else ()
            )
            inner = functools.partial(
                placement.inner_options, self._options, root, skeleton, self._donated
            )
            shards = placement.shard_counts(self._options, root, skeleton, function.signature)
            reason = self._novelty(function)
            family = Family(function, policies, shards, inner, self._on_fallback, reason)
        self._captured = self._captured or Captured(self._fn)
        plan, constants, build = family.plan(list(shapes.values()))
        cache.remember(self._families, key, family)
        return plan, constants, functools.partial(self._compile, build)

    def _compile(self, build: Callable[[], Any]) -> Any:
        with self._tracing:
            executable = build()
        self._executables.count(compiles=1)
        return executable

    def _axes(
        self, root: Node, shapes: Mapping[Path, tuple[int, ...]], kinds: Any
    ) -> tuple[dict[Path, Shape], dict[str, Dim]]:
        """The symbolic shapes. As `jax.jit` takes empty arrays, so does a name without a `Dim`."""
        if self._entries is None:
            seen = self._discoveries.get(kinds) or cache.remember(
                self._discoveries, kinds, Discovery(shapes)
            )
            found = seen.observe(shapes)
            symbolic = {
                path: tuple(
                    var(found[path][i]) if i in found.get(path, ()) else d
                    for i, d in enumerate(shape)
                )
                for path, shape in shapes.items()
            }
            return symbolic, {
                name: Dim(name, min=0) for axes in found.values() for name in axes.values()
            }
        axes = Axes(self._entries, root, shapes, allow_absent=True)
        if not axes.partial:
            options.check_names(
                "buckets", self._buckets if isinstance(self._buckets, Mapping) else (), axes.dims
            )
            options.check_names(
                "A constraint", (n for c in self._constraints for n in c.names), axes.dims
            )
        return axes.shapes, {
            n: d if n in axes.declared else Dim(n, min=0) for n, d in axes.dims.items()
        }

    def _novelty(self, function: Function) -> str:
        """What sets a signature apart from the one before."""
        if not self._families:
            return "the first call"
        last = next(reversed(self._families.values())).function
        for path, spec in function.signature.arrays.items():
            old = last.signature.arrays.get(path, spec)
            if old != spec:
                weak = " with another weak type" * (old.weak_type != spec.weak_type)
                return f"{label(path)} was {old} and is now {spec}{weak}"
        before = dict(last.call.leaves())
        for path, node in function.call.leaves():
            if node.kind == "static" and path in before and not before[path].holds(node.value):
                return f"the static argument {label(path)} is now {node.fingerprint}"
        same = last.treedef == function.treedef
        return "JAX's configuration changed" if same else "the arguments' structure changed"

    def _on_fallback(self, name: str, report: Report) -> None:
        announce(
            function_name(self._fn),
            name,
            report,
            strict=self._strict,
            warn=name not in self._warned,
        )
        self._warned.add(name)


def _static_key(leaf: Any) -> tuple[type, Any]:
    """1, 1.0 and True are equal, but trace differently."""
    value = leaf.value if isinstance(leaf, Static) else leaf
    return type(value), value
