"""`polyshape memory`: whether a model compiles for a device, and whether its buckets fit."""

from __future__ import annotations

import jax

from polyshape._model import method_of
from polyshape.artifact.reading import Artifact
from polyshape.cli import options
from polyshape.cli.options import BUCKETS, MAX_BATCH, METHOD, PADDED, Flags, command, flag
from polyshape.lowering.cards import CARDS
from polyshape.runtime import warmup
from polyshape.serving.loading import load_methods

# Of a GPU's memory, what JAX takes unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
_SHARE = 0.75


def _verdict(peak: int, memory: int) -> str:
    if peak > memory:
        return "does not fit"
    return "fits" if peak <= _SHARE * memory else "fits if XLA_PYTHON_CLIENT_MEM_FRACTION is raised"


@command(
    "memory",
    "FILE",
    flag("string", "device", f"A platform, or a GPU that need not be here: {', '.join(CARDS)}."),
    MAX_BATCH,
    PADDED,
    BUCKETS,
    METHOD,
)
def memory_command(f: Flags, file: str) -> int:
    """Compiles every bucket, and prints its peak memory. It exits with 1 if one does not fit."""
    card = CARDS.get(str(f.device).lower())
    if card is not None:  # Or else the CUDA plugin gives up, for want of a GPU's libraries.
        jax.config.update("jax_platforms", "cpu")
    artifact = Artifact(file)
    names = artifact.packages if f.method is None else [artifact.choose(f.method)]
    passed = options.given(f, "method", "max_batch", "padded")
    models = load_methods(file, {name: artifact.packages[name] for name in names}, **passed)
    most = 0
    for name, model in models.items():
        runner = method_of(model).runner
        listed = warmup.with_steps(runner, f.max_batch, f.padded)
        for instance, executable in warmup.compile_all(runner, listed, None).items():
            peak = executable.peak_bytes()
            most = max(most, peak)
            verdict = f", {_verdict(peak, card.bytes)}" if card else ""
            print(options.printable(f"{name} at {instance}: {peak / 2**20:,.1f} MiB{verdict}"))
    return int(card is not None and most > card.bytes)
