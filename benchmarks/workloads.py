"""More models over mixed sizes, and a training loop: `python -m benchmarks.workloads`.

Arguments, such as `resnet`, pick workloads. Each side runs the stream once cold, and then they take
turns on each request, warm. "Plain" is `kernels=False`.
The error is relative to the largest result.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import polyshape as ps
from benchmarks import models
from benchmarks.timing import medians
from examples import train
from examples.counting import count_compiles
from examples.resnet import model as resnet

Sides = dict[str, Callable[[Any], Any]]
Workload = tuple[str, Sides, list[Any]]


def _sides(fn: Callable[..., Any], params: Any, example: Any, axes: Any, **others: Any) -> Sides:
    """`others` are further sides, by name, with their options."""
    params = jax.device_put(params)
    export = functools.partial(ps.export, fn, example, dynamic_axes=(axes,), params=params)
    return {
        "jax.jit": functools.partial(jax.jit(fn), params),
        "polyshape": export(),
        **{f"polyshape, {name}": export(**options) for name, options in others.items()},
    }


def smollm(rng: Any) -> Workload:
    lengths = np.clip(rng.lognormal(np.log(40), 0.6, 12), 4, 256).astype(int)
    prompts = [rng.integers(0, 49152, (1, n), np.int32) for n in lengths]
    sides = _sides(models.smollm, models.smollm_params(), prompts[0], "1, seq")
    return f"SmolLM2-135M, 12 prompts of {min(lengths)} to {max(lengths)} tokens", sides, prompts


def dino(rng: Any) -> Workload:
    images = [rng.normal(size=(*s, 3)).astype("f") for s in 14 * rng.integers(8, 25, (12, 2))]
    axes = [ps.Dim(name, multiple_of=14, max=518) for name in "hw"]
    sides = _sides(models.dino, models.dino_params(), images[0], axes)
    return "DINOv2-small, 12 images of 112 to 336 pixels a side", sides, images


def resnet18(rng: Any) -> Workload:
    images = [rng.normal(size=(1, *s, 3)).astype("f") for s in rng.integers(128, 321, (40, 2))]
    sides = _sides(resnet.classify, resnet.load_params(), images[0], "1, h, w, 3")
    return "ResNet-18, 40 images of 128 to 320 pixels a side", sides, images


def _last_output(layer: Any, params: Any, x: Any) -> Any:
    return layer.apply(params, x)[:, -1]


def lstm(rng: Any) -> Workload:
    layer = nn.RNN(nn.OptimizedLSTMCell(256))
    batches = [rng.normal(size=(8, n, 256)).astype("f") for n in rng.integers(16, 129, 20)]
    params = jax.jit(layer.init)(jax.random.key(0), batches[0])
    last = functools.partial(_last_output, layer)
    sides = _sides(last, params, batches[0], "8, length, 256", plain={"kernels": False})
    return "LSTM, 20 batches of 16 to 128 steps", sides, batches


def training(rng: Any) -> Workload:
    state = train.initial_state(train.LanguageModel(width=128, depth=2))
    batches = [rng.integers(0, train.VOCABULARY, (8, n)) for n in rng.integers(16, 129, 30)]
    jit = functools.partial(ps.jit, train.train_step, dynamic_axes={"tokens": {1: "length"}})
    steps = {
        "jax.jit": jax.jit(train.train_step),
        "ps.jit": jit(),
        "ps.jit, plain": jit(kernels=False),
    }
    sides = {name: lambda tokens, f=step: f(state, tokens)[1] for name, step in steps.items()}
    return "Transformer training, 30 batches of 16 to 128 tokens", sides, batches


def main() -> None:
    for workload in (smollm, dino, resnet18, lstm, training):
        if not workload.__name__.startswith(tuple(sys.argv[1:]) or ""):
            continue
        title, sides, requests = workload(np.random.default_rng(0))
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
                f"| {abs(results - rows[0][2]).max() / abs(results).max():.0e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
