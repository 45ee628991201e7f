"""Compiles all that a generator can need."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from polyshape.generation import stacks
from polyshape.ir.steps import state_positions
from polyshape.lowering import backend
from polyshape.runtime import warmup
from polyshape.runtime.batching.steps import StepInstance, Steps
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.executables.instance import Instance


def compile_all(
    prefill: Runner, steps: Steps, progress: bool | None, stop: threading.Event | None
) -> None:
    with backend.precision(prefill.package.x64):
        first, later = warmup.instances(prefill), steps.instances()
        for runner, listed in (prefill, first), (steps.runner, later):
            warmup.compile_all(runner, listed, progress, stop)
            if stop is not None and stop.is_set():
                return
        steps.runner.store.counting(_compile_copies, steps.runner, [*first, *later])


def _compile_copies(decode: Runner, listed: Sequence[Instance]) -> None:
    signature, placement = decode.package.signature, decode.placement

    def state(instance: Instance) -> list[Any]:
        _, outputs = placement.types(instance.variant, instance.program.layout, instance.capacities)
        return [outputs[i] for i in state_positions(signature, instance.variant.result)]

    pooled = [instance.stacks for instance in listed if isinstance(instance, StepInstance)]
    loose = [state(instance) for instance in listed if not isinstance(instance, StepInstance)]
    for i, spec in enumerate(list(signature.arrays.values())[1:]):
        if not stacks.is_in_reach(placement.devices[0], spec.dtype):
            stacks.compile_copies([each[i] for each in pooled], [each[i] for each in loose])
