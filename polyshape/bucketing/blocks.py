"""Lets a kernel that takes only multiples of its block take any size along its independent axes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from polyshape.bucketing import arrays
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.types import Array, Extent

_BLOCKS = [2**k for k in range(11)]
# Sizes are tried at a block times one of these, so that each axis can be told in the results.
_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)


class _Probe(NamedTuple):
    """The results of a kernel whose named axes have these sizes."""

    sizes: dict[str, int]
    shapes: list[tuple[Extent, ...]]


def in_whole_blocks(
    fn: Callable[..., Any],
    labels: Sequence[Sequence[str]],
    args: Sequence[Array],
    block: int | None,
) -> Callable[..., Any]:
    """`fn` itself if it takes any size, and else one that pads its arguments and cuts its results.

    Args:
        labels: For each argument, a name for each independent axis, and `_` for the others.
        block: If it is not given, it is the least power of two whose multiples `fn` takes.
    """
    names = sorted({name for each in labels for name in each} - {"_"})
    if not names or 2 * len(names) > len(_PRIMES):
        return fn

    def probe(step: int, primes: Sequence[int]) -> _Probe:
        sizes = {name: step * prime for name, prime in zip(names, primes, strict=False)}
        shapes = (
            [*map(sizes.get, each, jax.typeof(x).shape)]
            for each, x in zip(labels, args, strict=True)
        )
        specs = (
            jax.ShapeDtypeStruct(s, jax.typeof(x).dtype) for s, x in zip(shapes, args, strict=True)
        )
        return _Probe(sizes, [x.shape for x in jax.tree.leaves(jax.eval_shape(fn, *specs))])

    for step in [block] if block else _BLOCKS:
        with contextlib.suppress(*(() if block else (AssertionError, TypeError, ValueError))):
            first = probe(step, _PRIMES)
            break
    else:
        return fn
    if step == 1:
        return fn
    returned = _result_labels(first, probe(step, _PRIMES[len(names) :]))

    def padded(*given: Array) -> Any:
        pairs = [[*zip(each, x.shape, strict=True)] for each, x in zip(labels, given, strict=True)]
        true = dict(pair for each in pairs for pair in each)
        whole = ([n if name == "_" else n + -n % step for name, n in each] for each in pairs)
        results, tree = jax.tree.flatten(fn(*map(arrays.fit, given, whole)))
        shapes = (
            [n if name == "_" else true[name] for name, n in zip(each, x.shape, strict=True)]
            for each, x in zip(returned, results, strict=True)
        )
        return jax.tree.unflatten(tree, map(arrays.fit, results, shapes))

    return padded


def _result_labels(first: _Probe, second: _Probe) -> list[list[str]]:
    known = {(size, second.sizes[name]): name for name, size in first.sizes.items()}

    def label(a: Extent, b: Extent) -> str:
        if a == b:
            return "_"
        if (a, b) not in known:
            raise SpecError(
                "The kernel takes only whole blocks, and a result has an axis that is none of its "
                "arguments', so that cannot be cut to size.",
                Suggestion("return a value for each row, and reduce outside the kernel."),
            )
        return known[a, b]

    return [[*map(label, *pair)] for pair in zip(first.shapes, second.shapes, strict=True)]
