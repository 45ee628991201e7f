"""`ps.use_in_keras`: has Keras's trainer compile its steps with `ps.jit`."""

from __future__ import annotations

import dataclasses
import importlib
import types
from collections.abc import Callable, Mapping
from typing import Any

from polyshape._jit import jit
from polyshape.inputs import options
from polyshape.lowering.errors import Error, SpecError, Suggestion

# The module whose global `jit` wraps the steps of `fit`, `evaluate` and `predict`.
_TRAINER = "keras.src.backend.jax.trainer"
_CHOOSE_JAX = Suggestion("set KERAS_BACKEND=jax in the environment before Keras is imported.")


@dataclasses.dataclass(frozen=True)
class _Hook:
    """Stands where the trainer's own `jit`, `original`, stood."""

    original: Callable[..., Any]
    options: Mapping[str, Any]

    def __call__(self, fn: Callable[..., Any], **jit_options: Any) -> Any:
        # Keras always passes `out_shardings`, and a function with shardings gets no kernels.
        given = {name: value for name, value in jit_options.items() if value is not None}
        return jit(fn, **self.options, **given)


def use_in_keras(
    enabled: bool = True, /, *, buckets: Any = None, strict: bool = False, kernels: bool = True
) -> None:
    """Makes `fit`, `evaluate` and `predict` of Keras 3 compile once per bucket, in this process.

    A model that has already run keeps the steps that it has, until its next `compile`.

    Args:
        enabled: False gives Keras its own `jit` back.
        buckets: One policy, for every axis that changes between batches.
        strict: As in `ps.jit`.
        kernels: As in `ps.jit`.
    """
    for name, flag in (("enabled", enabled), ("strict", strict), ("kernels", kernels)):
        options.check_flag(name, flag)
    if isinstance(buckets, Mapping):
        raise SpecError(
            "The axes of Keras's batches have no names, so buckets cannot be a dict.",
            Suggestion("give one policy, or one list of sizes."),
        )
    options.Options.read(buckets=buckets)
    trainer: Any = _trainer()
    original = trainer.jit.original if isinstance(trainer.jit, _Hook) else trainer.jit
    chosen = {"buckets": buckets, "strict": strict, "kernels": kernels}
    trainer.jit = _Hook(original, chosen) if enabled else original


def _trainer() -> types.ModuleType:
    try:
        keras = importlib.import_module("keras")
    except ModuleNotFoundError as error:
        if error.name == "keras":
            raise Error("Keras is not installed.", Suggestion("pip install keras")) from error
        raise Error(f"Keras cannot be imported: {error}.", _CHOOSE_JAX) from error
    if (backend := keras.backend.backend()) != "jax":
        raise Error(f"Keras runs on {backend}, and polyshape needs it on JAX.", _CHOOSE_JAX)
    try:
        trainer = importlib.import_module(_TRAINER)
    except ModuleNotFoundError:
        trainer = None
    if trainer is None or not callable(getattr(trainer, "jit", None)):
        raise Error(
            f"Keras {keras.__version__} has no {_TRAINER}.jit for ps.jit to replace.",
            Suggestion("install Keras 3.16, with which this is tested."),
        )
    return trainer
