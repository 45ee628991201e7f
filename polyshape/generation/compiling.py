"""Compiles all that a generator's requests can need."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from polyshape.generation import sampling, stacks
from polyshape.generation.prompts import Reader
from polyshape.generation.single import Single
from polyshape.generation.stepping import Stepper
from polyshape.runtime import warmup
from polyshape.runtime.batching.steps import StepInstance
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.executables.instance import Instance


def warm_up(
    reader: Reader,
    stepper: Stepper,
    singles: Sequence[Single],
    progress: bool | None,
    stop: threading.Event | None,
) -> None:
    first, has_drafts = reader.instances(), stepper.drafter is not None
    models = [(stepper.steps, singles[0].initial if singles else [])]
    models += ((model.steps, model.initial) for model in singles[1:])
    listed = [steps.instances(has_drafts) for steps, _ in models]
    warmup.compile_all(reader.method.runner, first, progress, stop)
    _compile_sampling(reader.method.runner, first)
    for (steps, initial), later in zip(models, listed, strict=True):
        warmup.compile_all(steps.runner, later, progress, stop)
        if stop is not None and stop.is_set():
            return
        steps.runner.store.counting(stacks.compile_copies, steps.runner, [*first, *later], initial)
        _compile_sampling(steps.runner, later)


def _compile_sampling(runner: Runner, listed: Sequence[Instance]) -> None:
    if sampling.is_on_host(runner.placement.devices[0]):
        return
    for instance in listed:
        layout = instance.program.layout
        logits = runner.placement.types(instance.variant, layout, instance.capacities)[1][0]
        kind = instance.logits if isinstance(instance, StepInstance) else logits
        runner.store.counting(sampling.compile_for, kind, logits.shape[-1])
