"""The object that `ps.export`, `ps.load` and `ps.from_exported` return."""

from __future__ import annotations

import dataclasses
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from polyshape import tracebacks
from polyshape.artifact import writing
from polyshape.bucketing.policies import checked_int
from polyshape.inputs import trees
from polyshape.inputs.arguments import Parameters, type_of
from polyshape.inputs.matching import Match, check_not_narrowed, check_type
from polyshape.ir.module import Module
from polyshape.ir.package import Package
from polyshape.ir.variant import Variant
from polyshape.lowering import backend, compat
from polyshape.lowering.errors import (
    ExportError,
    RefinementError,
    ShapeError,
    SpecError,
    Suggestion,
)
from polyshape.lowering.types import Array
from polyshape.runtime import warmup
from polyshape.runtime.arrays.padded import aval_of
from polyshape.runtime.arrays.weights import Weights, plain
from polyshape.runtime.batching import mapping
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.executables.store import Stats, Store
from polyshape.runtime.explain import Explanation, explain
from polyshape.runtime.method import Method
from polyshape.runtime.view import View

_ONLY_PARAMS = Parameters(("params",), empty_defaults={})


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
        try:
            if type(method) is not Method:
                method = method_of(self, (args, kwargs))
            return method.call(args, kwargs)
        except Exception as error:
            tracebacks.shorten(error)
            raise

    @tracebacks.shortening
    def padded(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call whose results stay on the device, those with a dynamic axis as `ps.Padded`.

        An axis that the function appends to keeps its capacity until the bucket is full.
        """
        return method_of(self, (args, kwargs)).call(args, kwargs, keep_padding=True)

    @tracebacks.shortening
    def map(
        self,
        requests: Iterable[Any],
        *,
        max_batch: int = mapping.MAX_BATCH,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """`[model(*request) for request in requests]`, run as ragged batches.

        Args:
            requests: Tuples of arguments, or dicts of them by name.
            max_batch: The most requests in a batch, or rows where those are independent.
            return_exceptions: Put a bad request's `ps.Error` in its place, instead of raising it.
        """
        checked_int(max_batch, "max_batch", 1)
        may_change, rest = type(requests) not in (list, tuple), iter(requests)
        first = list(itertools.islice(rest, 1))
        if not first:
            return []
        method = self._source
        if not isinstance(method, Method):
            method = method_of(self, mapping.arguments_of(first[0]))
        requests = itertools.chain(first, rest)
        return mapping.map_calls(method, requests, may_change, max_batch, return_exceptions)

    @tracebacks.shortening
    def bind(self, /, *args: Any, **kwargs: Any) -> dict[str, int]:
        """The size of each dimension in a call with these arguments.

        An array may be given as a `jax.ShapeDtypeStruct`, or as an int: its number of elements.
        """
        method = method_of(self, (args, kwargs))
        package = method.package
        _, arrays = method.flatten(args, kwargs)
        shapes: list[Any] = []
        specs = package.signature.arrays.items()
        with backend.precision(package.x64):
            for (path, spec), x, matters in zip(specs, arrays, package.weak_matters, strict=True):
                if spec.shape and isinstance(x, int | np.integer):
                    shapes.append(int(x))
                else:
                    check_type(path, spec, aval_of(x, path), matters)
                    shapes.append(aval_of(x, path).shape)
        sizes = package.check_pinned(package.signature.bind(shapes))
        package.variant(sizes)
        return sizes

    def output_shapes(self, /, **sizes: int) -> Any:
        """The results as `jax.ShapeDtypeStruct`s. A data-dependent size is at its upper limit."""
        package = self._package
        chosen = package.read_sizes(sizes, complete=True)
        variant = package.variant(chosen)
        values = variant.values(package.traced_sizes(chosen))
        variant.check_int32(values, chosen)
        largest = variant.largest(values)
        shapes = package.vouched.crop((spec.at(largest) for spec in variant.outputs), chosen)
        dtypes = (spec.dtype for spec in variant.outputs)
        with backend.precision(package.x64):
            tree = variant.result_at(package.traced_sizes(chosen))
            return tree.unflatten([*map(jax.ShapeDtypeStruct, shapes, dtypes)])

    @tracebacks.shortening
    def specialize(self, /, **sizes: int) -> Any:
        """Binds dimensions.

        Returns:
            With all bound, a `Specialized`: the unpadded program for exactly these sizes.
            Otherwise a model in which the other dimensions stay dynamic.
        """
        method, runner = method_of(self), self._runner
        chosen = method.package.read_sizes(sizes, complete=False)
        if len(chosen) == len(method.package.signature.dims):
            return Specialized(method, chosen)
        pinned = Runner(
            dataclasses.replace(method.package, pinned=chosen),
            runner.placement,
            Store(runner.store.options, runner.store.embedded),
        )
        return Model(dataclasses.replace(method, runner=pinned))

    @tracebacks.shortening
    def with_params(self, params: Any) -> Model:
        """A model with other weights, of the same structure, that shares the executables."""
        method, package = method_of(self), self._package
        if package.params is None:
            raise SpecError("The model has no weights to replace: it was exported without params=.")
        exported, leaves = _as_params(package.params.root), jax.tree.leaves(params)
        match = Match(exported, _as_params(trees.describe(params)), leaves, _ONLY_PARAMS)
        arrays = [leaves[i] for i in match.arrays]
        for path, spec, x in zip(exported.array_paths(), package.weights, arrays, strict=True):
            if compat.x64_mode.value and not package.x64:
                check_not_narrowed(path, spec, x)
            with backend.precision(package.x64):
                aval = type_of(x, path)
            check_type(path, spec, aval, True)
            if aval.shape != spec.shape:
                raise ShapeError(f"{trees.label(path)} must be {spec}; it has shape {aval.shape}.")
        placed = self._runner.placement.weights((), arrays)
        weights = Weights(method.weights.constants, placed.params)
        return Model(dataclasses.replace(method, weights=weights))

    def buckets(
        self, *, max_batch: int | None = None, padded: bool = False
    ) -> list[dict[str, int]]:
        """The sizes of each executable that `warmup` would compile. It compiles nothing."""
        return [i.sizes() for i in warmup.instances(self._runner, max_batch, padded)]

    @tracebacks.shortening
    def warmup(
        self, *, max_batch: int | None = None, padded: bool = False, progress: bool | None = None
    ) -> None:
        """Compiles every bucket now. Each dimension needs a `max`.

        Args:
            max_batch: Also compile the batches of `map`, up to this size.
            padded: Also compile what `model.padded` needs for axes that grow.
            progress: Whether to show the count and a bar on stderr. Default: on a terminal.
        """
        listed = warmup.instances(self._runner, max_batch, padded)
        warmup.compile_all(self._runner, listed, progress)

    def memory_plan(self, *, max_batch: int | None = None, padded: bool = False) -> list[Footprint]:
        """Each bucket's peak memory by XLA's analysis, which takes a warm-up."""
        listed = warmup.instances(self._runner, max_batch, padded)
        made = warmup.compile_all(self._runner, listed, None)
        return [Footprint(i.sizes(), e.peak_bytes()) for i, e in made.items()]

    def explain(self) -> Explanation:
        """Each dimension's strategy, and what decided it. It prints well."""
        return explain(self._package, self._runner)

    def lifted(self, platform: str | None = None) -> View:
        """The unpadded module, with each value's symbolic shape. Of several variants, the first."""
        variant = self._package.variants[0]
        module = variant.main.module if variant.lookup else _exact_module(variant)
        return View(module.lifted(platform), variant.variables)

    @property
    def stats(self) -> Stats:
        """Counts of compiles, hits and misses."""
        return self._runner.store.stats if isinstance(self._source, Method) else Stats()

    @property
    def observed(self) -> dict[str, dict[int, int]]:
        """For each dimension, how many calls had each size: what `ps.buckets.plan` takes."""
        if not isinstance(self._source, Method):
            return {}
        return self._runner.usages.observed(self._package.signature.dims)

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
        writing.write(path, {"main": method_of(self)}, precompile, vjp, max_batch, padded)

    def __repr__(self) -> str:
        if not isinstance(self._source, Method):
            return "<polyshape.Model, to be traced at its first call>"
        signature = self._package.signature
        listed = ", ".join(f"{trees.label(p)}: {signature.type_name(p)}" for p in signature.arrays)
        return f"<polyshape.Model {self._package.name}({listed})>"

    def _polyshape_contents(self) -> Any:
        """What decides its results, for `inputs/reads.py`, when a static function calls it."""
        if not isinstance(self._source, Method):
            return None
        weights = (*self._source.weights.constants, *self._source.weights.params)
        modules = (module.digest for module in self._package.modules())
        return *modules, *(plain(x, keep=False) for x in weights)

    @property
    def _runner(self) -> Runner:
        return method_of(self).runner

    @property
    def _package(self) -> Package:
        return method_of(self).package


def method_of(model: Model, example: tuple[Any, Any] | None = None) -> Method:
    """What a model consists of. One that was exported without examples is traced for `example`."""
    if example is not None and not isinstance(model._source, Method):
        with model._lock:
            if not isinstance(model._source, Method):
                model._source = model._source(*example)
    if not isinstance(model._source, Method):
        raise ExportError(
            "The model has not been traced: it does not know its arguments' dtypes and ranks.",
            Suggestion("call it once first, or give ps.export example arguments."),
        )
    return model._source


class Specialized:
    """A model at one exact shape, run without padding.

    Attributes:
        sizes: The size of each dimension.
    """

    def __init__(self, method: Method, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        package = dataclasses.replace(method.package, pinned=dict(sizes))
        runner = Runner(package, method.runner.placement, method.runner.store, unpadded=True)
        self._method = dataclasses.replace(method, runner=runner)
        self._variant = runner.decide(sizes).variant

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._method.call(args, kwargs)

    @property
    def weights(self) -> list[jax.Array]:
        """The arrays that the StableHLO's `main` takes before the arguments."""
        return list(self._method.weights.of(self._variant))

    def stablehlo(self, platform: str | None = None) -> str:
        """The static StableHLO, as text. `platform` picks one of those exported for."""
        if self._method.package.traced_sizes(self.sizes) != self.sizes:
            raise RefinementError("A vouched dimension has a program at its buckets only.")
        if self._variant.lookup is not None:
            return self._filled_in(platform)
        return _exact_module(self._variant).text(self._variant.values(self.sizes), platform)

    def _filled_in(self, platform: str | None) -> str:
        """A template's module, with the sizes and the constants of this shape built in."""
        launch, package = self._method.runner.decide(self.sizes), self._method.package
        assert isinstance(launch, Launch)
        program, capacities = launch.instance.program, launch.instance.capacities
        platform = program.module.choose(platform)

        def main(*inputs: Array) -> Any:
            return program.body(capacities, launch.vector, *inputs, *launch.filled)

        specs = (
            *program.layout.weights,
            *program.layout.arguments[: len(package.signature.arrays)],
        )
        with backend.precision(package.x64):
            traced = jax.jit(main, keep_unused=True).trace(*(s.struct(capacities) for s in specs))
            return str(traced.lower(lowering_platforms=(platform,)).as_text())


def _exact_module(variant: Variant) -> Module:
    if "exact" not in variant.programs:
        raise RefinementError(f"The model has no unpadded module: {variant.why_no_exact}")
    return variant.programs["exact"][0].module


def _as_params(root: trees.Node) -> trees.Node:
    return trees.Node("dict", ("params",), (root,))
