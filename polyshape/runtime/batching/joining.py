"""Runs requests through a variant's joined program: their rows go in one after another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polyshape.bucketing import host
from polyshape.bucketing.policies import two_bit
from polyshape.inputs.signature import ArraySpec
from polyshape.lowering import backend
from polyshape.lowering.compat import is_debugging
from polyshape.lowering.dims import Expr
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.weights import Weights
from polyshape.runtime.calling.accounts import Bucket
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.runner import Runner

_ROWS = two_bit(min=16)


def run_joined(
    runner: Runner, weights: Weights, calls: Sequence[tuple[Launch, list[Array]]], lanes: int
) -> list[list[Array]]:
    """The results of calls of one variant. The first fills the lanes that are left."""
    count, variant = len(calls), calls[0][0].variant
    launches, arrays = zip(*calls, *[calls[0]] * (lanes - count), strict=True)
    (program,) = variant.programs["joined"]
    vectors = np.array([launch.vector for launch in launches])
    capacities = {str(program.layout.lanes): lanes}
    for name, values in zip(program.layout.padded, vectors.T.tolist(), strict=True):
        variable = variant.variables[name]
        total = _ROWS(sum(map(variable.size, values)))
        capacities[name] = max(-((variable.offset - total) // variable.step), 2)
    instance = runner.instance(variant, Bucket.of(program, capacities))
    real = sum(launch.real for launch in launches[:count])
    executable = runner.store.for_call(instance, real)
    specs = program.layout.arguments, instance.targets, zip(*arrays, strict=True)
    axes = map(_axis, variant.main.layout.arguments)
    inputs = vectors, *weights.taken_by(variant, False), *map(_joined, axes, *specs)
    outputs = backend.run(executable.call, *inputs) if is_debugging() else executable.call(*inputs)
    shapes = zip(*(launch.shapes for launch in launches[:count]), strict=True)
    columns = [*map(_split, map(_axis, variant.outputs), outputs, shapes)]
    return [[column[i] for column in columns] for i in range(count)]


def _axis(spec: ArraySpec) -> int | None:
    return next((i for i, size in enumerate(spec.shape) if isinstance(size, Expr)), None)


def _joined(
    axis: int | None, spec: ArraySpec, shape: Sequence[int], each: Sequence[Array]
) -> Array:
    if axis is None:
        return np.array(each).astype(spec.dtype, copy=False)
    return host.pad(np.concatenate(each, axis), tuple(shape), spec.dtype)


def _split(axis: int | None, output: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    data = np.asarray(output)
    if axis is None:
        return [np.array(data[i]) for i in range(len(shapes))]
    ends = np.cumsum([shape[axis] for shape in shapes])
    return [part.copy() for part in np.split(data, ends, axis)[:-1]]
