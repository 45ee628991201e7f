"""From the arguments of a call to a model to its results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.inputs import integers
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.calls import Calls
from polyshape.inputs.matching import Match, check_not_narrowed
from polyshape.inputs.trees import Node
from polyshape.ir.package import Package
from polyshape.lowering import backend
from polyshape.lowering.compat import x64_mode
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.padded import cropped
from polyshape.runtime.arrays.weights import Weights
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.executables.store import Embedded
from polyshape.runtime.transformed.backward import Backward
from polyshape.runtime.transformed.call import call_on_tracers


def _match(exported: Node, parameters: Parameters, call: Any) -> Match:
    return Match(exported, parameters.describe(call), jax.tree.leaves(call), parameters)


@dataclasses.dataclass(frozen=True, slots=True)
class Method:
    """A runner with weights: all that a model consists of.

    Attributes:
        backward: Its backward programs, if it can have any.
        calls: The structures of the calls that have been checked against the export's.
        elsewhere: The executables that its file holds for other machines, to save them again.
    """

    runner: Runner
    weights: Weights
    backward: Backward | None
    calls: Calls[Match]
    elsewhere: Sequence[tuple[Mapping[str, str], Embedded]] = ()

    @staticmethod
    def of(runner: Runner, weights: Weights, backward: Backward | None = None) -> Method:
        parameters = runner.package.parameters
        call = runner.package.call
        calls = Calls(
            parameters, functools.partial(_match, call, parameters), call.saved is not None
        )
        return Method(runner, weights, backward, calls)

    @property
    def package(self) -> Package:
        return self.runner.package

    def flatten(self, args: Sequence[Any], kwargs: Any) -> tuple[Match, list[Array]]:
        """Checks a call's structure and static values, and returns its arrays in order."""
        match, leaves = self.calls.find(args, kwargs)
        if match.watch is not None and match.watch.is_stale():
            parameters = self.package.parameters
            match.watch = _match(self.package.call, parameters, parameters.wrap(args, kwargs)).watch
        arrays = leaves if match.is_all_leaves else [leaves[i] for i in match.arrays]
        if positions := self.runner.package.signature.integer_positions:
            arrays = integers.carried(positions, arrays)
        if x64_mode.value and not self.package.x64:
            for (path, spec), x in zip(self.package.signature.arrays.items(), arrays, strict=True):
                check_not_narrowed(path, spec, x)
        return match, arrays

    def call(self, args: Sequence[Any], kwargs: Any, keep_padding: bool = False) -> Any:
        runner = self.runner
        # Of NumPy arrays given by position, shapes and dtypes say all, with no need to flatten.
        key: tuple[Hashable, ...] | None = None
        if not (kwargs or keep_padding or self.weights.traced):
            key = (None, x64_mode.value)
            for x in args:
                if type(x) is not np.ndarray:
                    key = None
                    break
                key += (x.shape, x.dtype)
        if usage := runner.usages.get(key):
            results = runner.run(usage, self.weights, [*args])
            tree = usage.decided(results).result
            return results[0] if tree.is_array else tree.unflatten(results)

        match, arrays = self.flatten(args, kwargs)
        if x64_mode.value != runner.package.x64:
            with backend.precision(runner.package.x64):
                return self.call(args, kwargs, keep_padding)
        if match.traced or self.weights.traced:
            arrays = [cropped(x, runner.store.trips) for x in arrays]
            tree, results = call_on_tracers(runner, self.weights, self.backward, arrays)
        else:
            is_as_given = match.is_all_leaves and not runner.package.signature.integers
            usage = runner.find(arrays, keep_padding, key if is_as_given else None)
            results = runner.run(usage, self.weights, [*arrays])
            tree = usage.decided(results).result
            if runner.placement.mesh is not None:
                results = runner.placement.for_caller(results, arrays)
        return tree.unflatten(results, match.originals)
