"""The object that `ps.export`, `ps.load` and `ps.from_exported` return."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from polyshape.artifact import file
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
from polyshape.runtime.cache import Stats
from polyshape.runtime.dispatch import Dispatcher
from polyshape.runtime.explain import Explanation, explain
from polyshape.runtime.plan import check_int32
from polyshape.runtime.program import Program
from polyshape.runtime.view import View
from polyshape.runtime.warmup import warm_up
from polyshape.runtime.weights import Weights


class Model:
    """A function that serves any valid shape with a handful of compiles.

    A call returns NumPy arrays (typed PRNG keys aside) unless an argument is a `jax.Array`.
    Models come from `ps.export`, `ps.load` and `ps.from_exported`.
    """

    def __init__(self, source: Dispatcher | Callable[[Any, Any], Dispatcher]) -> None:
        self._source = source
        self._lock = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._traced_for(args, kwargs).call(args, kwargs, None)

    def bind(self, /, *args: Any, **kwargs: Any) -> dict[str, int]:
        """The size of each dimension in a call with these arguments.

        An array may be given as a `jax.ShapeDtypeStruct`, or as an int: its number of elements.
        """
        bundle = self._traced_for(args, kwargs).bundle
        with self._dispatcher.precision():
            _, arrays = self._dispatcher.flatten(args, kwargs)
            shapes: list[Any] = []
            for i, ((path, spec), x) in enumerate(
                zip(bundle.signature.arrays.items(), arrays, strict=True)
            ):
                if spec.shape and isinstance(x, int | np.integer):
                    shapes.append(int(x))
                else:
                    check_type(path, spec, type_of(x, path), bundle.weak_matters[i])
                    shapes.append(type_of(x, path).shape)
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
        for i, crop in self._dispatcher.crops(chosen).items():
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
            return Specialized(self._dispatcher, chosen)
        bundle = dataclasses.replace(self._dispatcher.bundle, pinned=chosen)
        return Model(Dispatcher(bundle, self._dispatcher.weights, on_miss=self._dispatcher.on_miss))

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
            weights = Weights.of(arrays, self._dispatcher.weights.constants)
        return Model(
            Dispatcher(bundle, weights, self._dispatcher.executables, self._dispatcher.on_miss)
        )

    def warmup(self) -> None:
        """Compiles every bucket now. Each dimension needs a `max`."""
        warm_up(self._dispatcher)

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
        if not isinstance(self._source, Dispatcher):
            return Stats()
        return self._dispatcher.executables.stats

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which `ps.load` serves without the function's source."""
        file.write(path, self._dispatcher.bundle, self._dispatcher.weights)

    def __repr__(self) -> str:
        if not isinstance(self._source, Dispatcher):
            return "<polyshape.Model, to be traced at its first call>"
        arrays = self._dispatcher.bundle.signature.arrays.items()
        listed = ", ".join(f"{trees.label(path)}: {spec}" for path, spec in arrays)
        return f"<polyshape.Model {self._dispatcher.bundle.name}({listed})>"

    @property
    def _dispatcher(self) -> Dispatcher:
        if not isinstance(self._source, Dispatcher):
            raise ExportError(
                "The model has not been traced: it does not know its arguments' dtypes and ranks.",
                Suggestion("call it once first, or give ps.export example arguments."),
            )
        return self._source

    def _traced_for(self, args: Any, kwargs: Any) -> Dispatcher:
        if not isinstance(self._source, Dispatcher):
            with self._lock:
                if not isinstance(self._source, Dispatcher):
                    self._source = self._source(args, kwargs)
        return self._source


class Specialized:
    """A model at one exact shape, run without padding.

    Attributes:
        sizes: The size of each dimension.
    """

    def __init__(self, dispatcher: Dispatcher, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self._dispatcher = dispatcher
        self._variant = dispatcher.plan(sizes, unpadded=True).variant

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.call(args, kwargs, self.sizes)

    @property
    def weights(self) -> list[jax.Array]:
        """The arrays that the StableHLO's `main` takes before the arguments."""
        return self._dispatcher.weights.for_variant(self._variant)

    def stablehlo(self, platform: str | None = None) -> str:
        """The static StableHLO, as text. `platform` picks one of those exported for."""
        if self._dispatcher.bundle.traced_sizes(self.sizes) != self.sizes:
            raise RefinementError("A vouched dimension has a program at its buckets only.")
        lifted = _exact_program(self._variant.exact).lifted(platform)
        with self._dispatcher.executables.building:
            return str(lifted.refine(self._variant.values(self.sizes)))


def _exact_program(program: Program | str) -> Program:
    if isinstance(program, str):
        raise RefinementError(f"The model has no unpadded module: {program}")
    return program


def _as_params(root: trees.Node) -> trees.Node:
    return trees.Node("dict", ("params",), (root,))
