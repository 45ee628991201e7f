"""A warm token of distilgpt2, against static caches: `python -m benchmarks.decoding`."""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import polyshape as ps
from benchmarks.timing import medians
from examples.counting import count_compiles
from examples.gpt2 import export, generate, model

TOKEN = np.int32([[464]])


@functools.partial(jax.jit, donate_argnames="cache")
def static_decode(params: Any, token: Any, cache: Any, length: Any) -> Any:
    def write(layer: int, *new: Any) -> list[Any]:
        pairs = zip(cache[layer], new, strict=True)
        return [jax.lax.dynamic_update_slice_in_dim(*pair, length, 2) for pair in pairs]

    return model.forward(params, token, length, write)


def empty_cache(capacity: int) -> Any:
    shape = (1, model.HEADS, capacity, model.HEAD_WIDTH)
    return [(jax.numpy.zeros(shape), jax.numpy.zeros(shape)) for _ in range(model.LAYERS)]


def stepper(step: Callable[[Any], Any], cache: Any) -> Callable[[], Any]:
    def advance() -> Any:
        nonlocal cache
        logits, cache = step(cache)
        return np.asarray(logits).argmax()

    return advance


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        export.export(path := os.path.join(folder, "gpt2.polyshape"))
        prefill, decode = (ps.load(path, method=name) for name in ("prefill", "decode"))
    with count_compiles() as seen:
        start = time.perf_counter()
        steps = generate.greedy(decode, *prefill.padded(np.int32([[464, 2106, 286, 262]])))
        count = len(list(itertools.islice(steps, 256)))
    compiles = prefill.stats.compiles + decode.stats.compiles
    print(
        f"{count} tokens, cold: {time.perf_counter() - start:.1f} s, {compiles} compiles of the "
        f"model and {len(seen) - compiles} of the pad that moves a cache up a bucket\n"
    )
    # All sides read the same buffers, so that none has a better share of the processor's cache.
    weights = decode.specialize(past=1).weights
    params = dict(zip(sorted(model.load_params()), weights, strict=True))
    print(
        "| capacity | polyshape | static, same capacity | ratio | static, 1024 | ratio |\n"
        + "|---" * 6
        + "|"
    )
    for capacity in (64, 128, 256, 512):
        length = capacity // 2
        shape = (1, model.HEADS, length, model.HEAD_WIDTH)
        padded = jax.tree.map(functools.partial(ps.Padded, shape=shape), empty_cache(capacity))
        static = functools.partial(static_decode, params, TOKEN, length=np.int32(length))
        ours, same, full = medians(
            stepper(functools.partial(decode.padded, TOKEN), padded),
            stepper(static, empty_cache(capacity)),
            stepper(static, empty_cache(model.MAX_TOKENS)),
            rounds=min(length - 1, 100),
        )
        print(
            f"| {capacity} | {ours * 1e3:.1f} ms | {same * 1e3:.1f} ms | {ours / same:.2f} "
            f"| {full * 1e3:.1f} ms | {ours / full:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
