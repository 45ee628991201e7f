"""Loads several methods of one file with the same options."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from polyshape._load import load
from polyshape._model import Model
from polyshape.inputs.options import check_names
from polyshape.ir.package import Package


def load_methods(
    path: str | os.PathLike[str], packages: Mapping[str, Package], buckets: Any = None, **rest: Any
) -> dict[str, Model]:
    """The methods that `packages` names, each with the buckets of its own dimensions."""
    dims = {name: package.signature.dims for name, package in packages.items()}
    own = dict.fromkeys(dims, buckets)
    if isinstance(buckets, Mapping):
        check_names("buckets", buckets, {dim: None for each in dims.values() for dim in each})
        own = {name: {d: buckets[d] for d in buckets if d in dims[name]} for name in dims}
    return {name: load(path, method=name, buckets=own[name], **rest) for name in dims}
