"""Compiles every bucket of a `ps.jit` function, without running it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from polyshape.jitting.op import Op
from polyshape.jitting.runner import TracingRunner
from polyshape.runtime import warmup
from polyshape.runtime.executables.instance import Instance


def compile_buckets(op: Op, examples: Sequence[Any]) -> None:
    """For arrays of the examples' types, in their places."""
    runner = op.decide(examples).runner
    with op.shared.lock:
        runner.stop_splitting()
        listed = op.shared.store.counting(_instances, runner)
    for instance in listed:
        lowered = runner.store.get(instance).call.lower(*_inputs(instance, examples))  # type: ignore[attr-defined]
        runner.store.counting(lowered.compile)


def _instances(runner: TracingRunner) -> list[Instance]:
    """A new size may take a new trace, whose guards bring up more sizes to try."""
    while True:
        known = list(runner.package.variants)
        listed = warmup.instances(runner, empty=False)
        if runner.package.variants == known:
            return listed


def _inputs(instance: Instance, examples: Sequence[Any]) -> list[Any]:
    layout = instance.program.layout
    inputs: list[Any] = [spec.struct(instance.capacities) for spec in layout.inputs]
    first = layout.position(0)
    inputs[first - len(instance.constants) : first] = instance.constants
    for i, x in enumerate(examples, first):
        if isinstance(x, jax.ShapeDtypeStruct) or getattr(x, "committed", False):
            inputs[i] = inputs[i].update(sharding=x.sharding)
    return inputs
