"""ResNet-18 over mixed image sizes, and a training loop: `python -m benchmarks.workloads`.

An argument, such as `ResNet`, picks a workload by the start of its title.
Each side runs the stream once cold, and then they take turns on each request, warm.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import polyshape as ps
from benchmarks.timing import medians
from examples import train
from examples.counting import count_compiles
from examples.resnet import model as resnet

Sides = dict[str, Callable[[Any], Any]]


def workloads() -> Iterator[tuple[str, Sides, list[Any]]]:
    rng = np.random.default_rng(0)
    params = jax.device_put(resnet.load_params())
    images = [rng.normal(size=(1, *s, 3)).astype("f") for s in rng.integers(128, 321, (40, 2))]
    export = functools.partial(
        ps.export, resnet.classify, images[0], dynamic_axes=("1, h, w, 3",), params=params
    )
    sides = {
        "jax.jit": functools.partial(jax.jit(resnet.classify), params),
        "polyshape": export(),
        "polyshape, linear(32)": export(buckets=ps.buckets.linear(32)),
    }
    yield "ResNet-18, 40 images of 128 to 320 pixels a side", sides, images

    state = train.initial_state(train.LanguageModel(width=128, depth=2))
    batches = [rng.integers(0, train.VOCABULARY, (8, n)) for n in rng.integers(16, 129, 30)]
    jit = functools.partial(ps.jit, train.train_step, dynamic_axes={"tokens": {1: "length"}})
    steps = {
        "jax.jit": jax.jit(train.train_step),
        "ps.jit": jit(),
        "ps.jit, two_bit()": jit(buckets=ps.buckets.two_bit()),
    }
    sides = {name: lambda tokens, f=step: f(state, tokens)[1] for name, step in steps.items()}
    yield "Transformer training, 30 batches of 16 to 128 tokens", sides, batches


def main() -> None:
    for title, sides, requests in workloads():
        if not title.startswith(tuple(sys.argv[1:]) or ""):
            continue
        print(f"\n{title}\n\n| | compiles | cold | warm | ratio | error |\n" + "|---" * 6 + "|")
        rows = []
        for serve in sides.values():
            with count_compiles() as compiles:
                start = time.perf_counter()
                results = np.array([serve(x) for x in requests])
            rows.append((len(compiles), time.perf_counter() - start, results))
        turns = [[functools.partial(serve, x) for serve in sides.values()] for x in requests]
        warm = np.sum([medians(*turn, rounds=3) for turn in turns], axis=0)
        for name, (count, cold, results), seconds in zip(sides, rows, warm, strict=True):
            print(
                f"| {name} | {count} | {cold:.1f} s | {seconds:.2f} s | {seconds / warm[0]:.2f} "
                f"| {abs(results - rows[0][2]).max():.0e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
