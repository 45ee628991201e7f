"""Compiles every executable that a model can need."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math

from polyshape.lowering.errors import ShapeError, SpecError, Suggestion
from polyshape.runtime.bundle import Bundle
from polyshape.runtime.cache import MAX_EXECUTABLES
from polyshape.runtime.dispatch import Dispatcher

_MAX_POINTS = 100_000


def _sizes(bundle: Bundle, name: str) -> list[int]:
    """Sizes of a dimension that between them reach each of its executables."""
    dim = bundle.signature.dims[name]
    if name in bundle.pinned:
        return [bundle.pinned[name]]
    if not dim.bounded:
        limited = dataclasses.replace(dim, max=max(dim.low, 512 * dim.multiple_of))
        raise SpecError(
            f"warmup needs a last bucket, but {name!r} has no max.",
            bundle.signature.suggest("export with", limited),
        )
    every = dim.sizes or range(dim.low, dim.high + 1, dim.multiple_of)
    guards = [g for v in bundle.variants for g in v.guards] + [
        g for r in bundle.refusals for g in r.guards
    ]
    conditions = [*(guard.condition for guard in guards), *bundle.signature.constraints]
    irregular = any(name in c.names for c in conditions) or any(
        v.reports[name].strategy in ("exact", "traced")
        for v in bundle.variants
        if name in v.reports
    )
    if dim.sizes or irregular:
        return list(every[: _MAX_POINTS + 1])
    buckets = itertools.islice(bundle.policies[name].between(dim.low, dim.high), _MAX_POINTS + 1)
    return [bucket - bucket % dim.multiple_of for bucket in buckets]


def warm_up(dispatcher: Dispatcher) -> None:
    signature = dispatcher.bundle.signature
    options = [_sizes(dispatcher.bundle, name) for name in signature.dims]
    fix = Suggestion("lower a max, use fewer buckets, or call the model at the shapes that matter.")
    if math.prod(map(len, options)) > _MAX_POINTS:
        raise SpecError(f"warmup would go through more than {_MAX_POINTS} shapes.", fix)
    keys = {}
    for point in itertools.product(*options):
        with contextlib.suppress(ShapeError):  # Sizes that the function does not take.
            sizes = signature.check(dict(zip(signature.dims, point, strict=True)))
            keys[dispatcher.plan(sizes, unpadded=False).key] = None
        if len(keys) > MAX_EXECUTABLES:
            raise SpecError(
                f"warmup would compile over the limit of {MAX_EXECUTABLES} executables.", fix
            )
    with dispatcher.precision():
        for key in keys:
            build = functools.partial(dispatcher.compile, key[0], dict(key[1]))
            dispatcher.executables.ensure(key, build)
