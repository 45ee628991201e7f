"""`ps.load`: from a file to a model."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from polyshape._model import Model
from polyshape.artifact.reading import Artifact
from polyshape.bucketing.policies import checked_int
from polyshape.inputs import options
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.runtime.executables.disk import MAX_CACHE_BYTES, DiskCache
from polyshape.runtime.executables.store import MAX_EXECUTABLES, Options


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
        promote: Let a larger ready bucket answer while the right one compiles in the background,
            and compile a shape exactly once padding it has wasted more time than that takes.
        device: A `jax.Device` or a platform's name. For a sharded model, a `Mesh` or its devices.
        cache_dir: A folder in which processes share executables. They run what they find there.
        max_cache_bytes: The most that `cache_dir` holds. The least recently used goes first.
        max_executables: How many to keep in memory. The least recently used goes first.
        memory_budget: Refuse a bucket whose peak, as in `memory_plan`, is past this many bytes.
        kernels: False runs plain XLA, without the CPU kernels that compute only true sizes.
    """
    if on_miss not in ("compile", "error"):
        raise SpecError(f"on_miss must be 'compile' or 'error'; got {on_miss!r}.")
    options.check_flag("kernels", kernels)
    chosen = options.read_buckets(buckets)
    if memory_budget is not None:
        options.check_positive("memory_budget", memory_budget, "bytes")
    options.check_positive("max_cache_bytes", max_cache_bytes, "bytes")
    settings = Options(
        on_miss == "compile",
        None if cache_dir is None else DiskCache(cache_dir, max_cache_bytes),
        checked_int(max_executables, "max_executables", 1),
        memory_budget,
    )
    artifact = Artifact(path)
    name = artifact.choose(method)
    package = artifact.packages[name]
    signature = package.signature
    options.check_dimensions(chosen, (), signature.dims)
    policies, dims = options.assign_policies(chosen, signature.dims, package.policies)
    for dim in sorted(package.built_in):
        if policies[dim] != package.policies[dim]:
            raise SpecError(
                f"The buckets of {dim!r}, {package.policies[dim]}, are built into the file.",
                Suggestion("leave that dimension out of buckets=, or export again."),
            )
    signature = dataclasses.replace(signature, dims=dims)
    kept = package.defaults.keys() - chosen.keys() if isinstance(chosen, dict) else set()
    package = dataclasses.replace(
        package,
        signature=signature,
        policies=policies,
        coarse={dim: policy for dim, policy in package.coarse.items() if dim in kept},
        defaults={dim: policy for dim, policy in package.defaults.items() if dim in kept},
    )
    return Model(artifact.load(name, package, device, settings, bool(promote), kernels))
