"""The object that `ps.export`, `ps.load` and `ps.from_exported` return."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from polyshape.artifact import writing
from polyshape.bucketing.policies import checked_int
from polyshape.inputs import trees
from polyshape.inputs.arguments import type_of
from polyshape.inputs.matching import Match, check_type
from polyshape.lowering.dims import evaluate
from polyshape.lowering.errors import (
    ExportError,
    RefinementError,
    ShapeError,
    SpecError,
    Suggestion,
)
from polyshape.runtime import ragged, warmup
from polyshape.runtime.cache import Stats
from polyshape.runtime.dispatch import Dispatcher, Method, aval_of
from polyshape.runtime.explain import Explanation, explain
from polyshape.runtime.plan import check_int32
from polyshape.runtime.program import Program
from polyshape.runtime.shortcut import DECLINED
from polyshape.runtime.view import View


class Footprint(NamedTuple):
    """A bucket, and the most memory that a call at it holds on one device, weights included."""

    sizes: dict[str, int]
    bytes: int


class Model:
    """A function that serves any valid shape with a handful of compiles.

    A call returns NumPy arrays (typed PRNG keys aside) unless an argument is a `jax.Array`.
    Models come from `ps.export`, `ps.load` and `ps.from_exported`.
    """

    def __init__(self, source: Method | Callable[[Any, Any], Method]) -> None:
        self._source = source
        self._lock = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self._source
        if not isinstance(method, Method):
            method = self._traced_for(args, kwargs)
        dispatcher, params, traced = method
        shapes: tuple[Any, ...] = ()
        for x in args:
            shapes += (x.shape if type(x) is np.ndarray else None,)
        found = None if kwargs or traced else dispatcher.shortcuts.get(shapes)
        if found is not None and (result := found(params, args)) is not DECLINED:
            return result
        return dispatcher.call(method, args, kwargs)

    def padded(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call whose results stay on the device, those with a dynamic axis as `ps.Padded`.

        An axis that the function appends to keeps its capacity until the bucket is full.
        """
        method = self._traced_for(args, kwargs)
        return method.dispatcher.call(method, args, kwargs, keep_padding=True)

    def map(
        self,
        requests: Iterable[Any],
        *,
        max_batch: int = ragged.MAX_BATCH,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """`[model(*request) for request in requests]`, run as ragged batches.

        Args:
            requests: Tuples of arguments, or dicts of them by name.
            max_batch: The most requests in a batch, or rows where those are independent.
            return_exceptions: Put a bad request's `ps.Error` in its place, instead of raising it.
        """
        checked_int(max_batch, "max_batch", 1)
        listed = list(requests)
        if not listed:
            return []
        method = self._source
        if not isinstance(method, Method):
            method = self._traced_for(*ragged.arguments_of(listed[0]))
        return ragged.map_calls(method, listed, max_batch, return_exceptions)

    def bind(self, /, *args: Any, **kwargs: Any) -> dict[str, int]:
        """The size of each dimension in a call with these arguments.

        An array may be given as a `jax.ShapeDtypeStruct`, or as an int: its number of elements.
        """
        bundle = self._traced_for(args, kwargs).dispatcher.bundle
        with self._dispatcher.precision():
            _, arrays = self._dispatcher.flatten(args, kwargs)
            shapes: list[Any] = []
            for i, ((path, spec), x) in enumerate(
                zip(bundle.signature.arrays.items(), arrays, strict=True)
            ):
                if spec.shape and isinstance(x, int | np.integer):
                    shapes.append(int(x))
                else:
                    check_type(path, spec, aval_of(x, path), bundle.weak_matters[i])
                    shapes.append(aval_of(x, path).shape)
        sizes = self._dispatcher.check_pinned(bundle.signature.bind(shapes))
        bundle.variant(bundle.traced_sizes(sizes))
        return sizes

    def output_shapes(self, /, **sizes: int) -> Any:
        """The results as `jax.ShapeDtypeStruct`s. A data-dependent size is at its upper limit."""
        bundle = self._dispatcher.bundle
        chosen = self._dispatcher.read_sizes(sizes, complete=True)
        traced = bundle.traced_sizes(chosen)
        variant = bundle.variant(traced)
        values = variant.values(traced)
        check_int32(variant, values, chosen)
        for name, limit in variant.computed.items():
            values[name] = evaluate(limit, values)
        shapes = [list(spec.at(values)) for spec in variant.outputs]
        for i, crop in self._dispatcher.router.crops(chosen).items():
            shapes[i] = [d if cut is None else cut for d, cut in zip(shapes[i], crop, strict=True)]
        pairs = zip(shapes, variant.outputs, strict=True)
        with self._dispatcher.precision():
            return variant.result.unflatten(
                [jax.ShapeDtypeStruct(s, spec.dtype) for s, spec in pairs]
            )

    def specialize(self, /, **sizes: int) -> Any:
        """Binds dimensions.

        Returns:
            With all bound, a `Specialized`: the unpadded program for exactly these sizes.
            Otherwise a model in which the other dimensions stay dynamic.
        """
        chosen = self._dispatcher.read_sizes(sizes, complete=False)
        if len(chosen) == len(self._dispatcher.bundle.signature.dims):
            return Specialized(self._method, chosen)
        bundle = dataclasses.replace(self._dispatcher.bundle, pinned=chosen)
        return Model(self._method._replace(dispatcher=self._dispatcher.with_bundle(bundle)))

    def with_params(self, params: Any) -> Model:
        """A model with other weights, of the same structure, that shares the executables."""
        bundle = self._dispatcher.bundle
        if bundle.params is None:
            raise SpecError("The model has no weights to replace: it was exported without params=.")
        match = Match(_as_params(bundle.params.root), _as_params(trees.describe(params)))
        leaves = jax.tree.leaves(params)
        match.check_statics(leaves)
        arrays = [leaves[i] for i in match.arrays]
        paths = [
            path for path, node in _as_params(bundle.params.root).leaves() if node.kind == "array"
        ]
        with self._dispatcher.precision():
            for path, spec, x in zip(paths, bundle.weights, arrays, strict=True):
                aval = type_of(x, path)
                check_type(path, spec, aval, True)
                if aval.shape != spec.shape:
                    raise ShapeError(
                        f"{trees.label(path)} must be {spec}; it has shape {aval.shape}."
                    )
        traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
        return Model(Method(self._dispatcher, self._dispatcher.placed(arrays), traced))

    def buckets(
        self, *, max_batch: int | None = None, padded: bool = False
    ) -> list[dict[str, int]]:
        """The sizes of each executable that `warmup` would compile. It compiles nothing."""
        return [r.sizes() for r in warmup.recipes(self._dispatcher, max_batch, padded)]

    def warmup(
        self, *, max_batch: int | None = None, padded: bool = False, progress: bool | None = None
    ) -> None:
        """Compiles every bucket now. Each dimension needs a `max`.

        Args:
            max_batch: Also compile the batches of `map`, up to this size.
            padded: Also compile what `model.padded` needs for axes that grow.
            progress: Whether to show the count and a bar on stderr. Default: on a terminal.
        """
        listed = warmup.recipes(self._dispatcher, max_batch, padded)
        warmup.compile_all(self._dispatcher.engine, listed, progress)

    def memory_plan(self, *, max_batch: int | None = None, padded: bool = False) -> list[Footprint]:
        """Each bucket's peak memory by XLA's analysis, which takes a warm-up."""
        listed = warmup.recipes(self._dispatcher, max_batch, padded)
        made = warmup.compile_all(self._dispatcher.engine, listed, None)
        return [Footprint(r.sizes(), e.peak_bytes()) for r, e in made.items()]

    def explain(self) -> Explanation:
        """Each dimension's strategy, and what decided it. It prints well."""
        b = self._dispatcher.bundle
        return explain(b.name, b.signature.dims, b.policies, b.variants, b.refusals)

    def lifted(self, platform: str | None = None) -> View:
        """The unpadded module, with each value's symbolic shape. Of several variants, the first."""
        variant = self._dispatcher.bundle.variants[0]
        return View(_exact_program(variant.exact).lifted(platform), variant.variables)

    @property
    def stats(self) -> Stats:
        if not isinstance(self._source, Method):
            return Stats()
        return self._dispatcher.engine.executables.stats

    @property
    def observed(self) -> dict[str, dict[int, int]]:
        """For each dimension, how many calls had each size: what `ps.buckets.plan` takes."""
        return self._dispatcher.observed() if isinstance(self._source, Method) else {}

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        precompile: bool = False,
        vjp: bool = False,
        max_batch: int | None = None,
        padded: bool = False,
    ) -> None:
        """Writes one file, which `ps.load` serves without the function's source.

        Args:
            path: A file there stays whole until the new one is.
            precompile: Embed the executables of `warmup`, for machines like this one.
            vjp: Store the backward program, so that the loaded model has gradients.
            max_batch: With `precompile`, as in `warmup`.
            padded: With `precompile`, as in `warmup`.
        """
        writing.write(path, {"main": self._method}, precompile, vjp, max_batch, padded)

    def __repr__(self) -> str:
        if not isinstance(self._source, Method):
            return "<polyshape.Model, to be traced at its first call>"
        arrays = self._dispatcher.bundle.signature.arrays.items()
        listed = ", ".join(f"{trees.label(path)}: {spec}" for path, spec in arrays)
        return f"<polyshape.Model {self._dispatcher.bundle.name}({listed})>"

    @property
    def _dispatcher(self) -> Dispatcher:
        return self._method.dispatcher

    @property
    def _method(self) -> Method:
        if not isinstance(self._source, Method):
            raise ExportError(
                "The model has not been traced: it does not know its arguments' dtypes and ranks.",
                Suggestion("call it once first, or give ps.export example arguments."),
            )
        return self._source

    def _traced_for(self, args: Any, kwargs: Any) -> Method:
        if not isinstance(self._source, Method):
            with self._lock:
                if not isinstance(self._source, Method):
                    self._source = self._source(args, kwargs)
        return self._source


class Specialized:
    """A model at one exact shape, run without padding.

    Attributes:
        sizes: The size of each dimension.
    """

    def __init__(self, method: Method, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self._method = method
        self._variant = method.dispatcher.router.route(sizes, unpadded=True).variant

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._method.dispatcher.call(self._method, args, kwargs, self.sizes)

    @property
    def weights(self) -> list[jax.Array]:
        """The arrays that the StableHLO's `main` takes before the arguments."""
        return list(self._method.dispatcher.weights(self._variant, self._method.params))

    def stablehlo(self, platform: str | None = None) -> str:
        """The static StableHLO, as text. `platform` picks one of those exported for."""
        if self._method.dispatcher.bundle.traced_sizes(self.sizes) != self.sizes:
            raise RefinementError("A vouched dimension has a program at its buckets only.")
        return _exact_program(self._variant.exact).text(self._variant.values(self.sizes), platform)


def _exact_program(program: Program | str) -> Program:
    if isinstance(program, str):
        raise RefinementError(f"The model has no unpadded module: {program}")
    return program


def _as_params(root: trees.Node) -> trees.Node:
    return trees.Node("dict", ("params",), (root,))
