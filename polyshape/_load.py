"""`ps.load`: from a file to a model."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from polyshape._model import Model
from polyshape.artifact.reading import Artifact
from polyshape.inputs.options import MAX_CACHE_BYTES, MAX_EXECUTABLES, Options
from polyshape.lowering.errors import SpecError, Suggestion


def load(
    path: str | os.PathLike[str],
    *,
    method: str | None = None,
    buckets: Any = None,
    on_miss: str = "compile",
    promote: bool = True,
    device: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
    max_cache_bytes: int = MAX_CACHE_BYTES,
    max_executables: int = MAX_EXECUTABLES,
    memory_budget: int | None = None,
    kernels: bool = True,
) -> Model:
    """Opens a saved model. It needs none of the exporter's code. Running it runs the file's code.

    Args:
        path: A file that `Model.save` or `ps.save` wrote.
        method: Which of its methods, if it has several.
        buckets: Policies in place of the saved ones, as in `ps.export`.
        on_miss: "error" forbids every compile but those of `warmup`.
        promote: Let a larger ready bucket answer for a missing one, and compile a tighter bucket or
            an exact shape once padding has cost as much as that. False keeps to the policies.
        device: A `jax.Device` or a platform's name. For a sharded model, a `Mesh` or its devices.
            With a card's name, such as "h100", or another device that can only be compiled for,
            `warmup` and `memory_plan` work, and calls do not.
        cache_dir: A folder in which processes share executables. They run what they find there.
        max_cache_bytes: The most that `cache_dir` holds. The least recently used goes first.
        max_executables: How many to keep in memory. The least recently used goes first.
        memory_budget: Refuse a bucket whose peak, as in `memory_plan`, is past this many bytes.
        kernels: False runs plain XLA, without the CPU kernels that compute only true sizes.
    """
    options = Options.read(
        buckets=buckets,
        on_miss=on_miss,
        promote=bool(promote),
        device=device,
        cache_dir=cache_dir,
        max_cache_bytes=max_cache_bytes,
        max_executables=max_executables,
        memory_budget=memory_budget,
        kernels=kernels,
    )
    artifact = Artifact(path)
    name = artifact.choose(method)
    package = artifact.packages[name]
    signature = package.signature
    options.check_dimensions(signature.dims)
    policies, dims = options.policies(signature.dims, package.policies)
    for dim in sorted(package.built_in):
        if policies[dim] != package.policies[dim]:
            raise SpecError(
                f"The buckets of {dim!r}, {package.policies[dim]}, are built into the file.",
                Suggestion("leave that dimension out of buckets=, or export again."),
            )
    signature = dataclasses.replace(signature, dims=dims)
    kept = options.left_to_us(package.defaults)
    package = dataclasses.replace(
        package, signature=signature, policies=policies, defaults=kept, coarse=package.coarse & kept
    )
    return Model(artifact.load(name, package, options))
