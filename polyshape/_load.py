"""`ps.load`: from a file to a model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from polyshape._model import Model
from polyshape.artifact import file
from polyshape.inputs import options
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.runtime.dispatch import Dispatcher


def load(path: str | os.PathLike[str], *, buckets: Any = None, on_miss: str = "compile") -> Model:
    """Opens a saved model. It needs none of the exporter's code. Running it runs the file's code.

    Args:
        path: A file that `Model.save` wrote.
        buckets: Policies in place of the saved ones, as in `ps.export`.
        on_miss: "error" forbids compiling during a call; `warmup` still compiles.
    """
    if on_miss not in ("compile", "error"):
        raise SpecError(f"on_miss must be 'compile' or 'error'; got {on_miss!r}.")
    chosen = options.read_buckets(buckets)
    bundle, weights = file.read(path)
    signature = bundle.signature
    options.check_names("buckets", chosen if isinstance(chosen, Mapping) else (), signature.dims)
    policies, dims = options.assign_policies(chosen, signature.dims, bundle.policies)
    for name in sorted(bundle.built_in()):
        if policies[name] != bundle.policies[name]:
            raise SpecError(
                f"The buckets of {name!r}, {bundle.policies[name]}, are built into the file.",
                Suggestion("leave that dimension out of buckets=, or export again."),
            )
    signature = dataclasses.replace(signature, dims=dims)
    bundle = dataclasses.replace(bundle, signature=signature, policies=policies)
    return Model(Dispatcher(bundle, weights, on_miss=on_miss))
