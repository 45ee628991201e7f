"""What masks cost: a padded program against the unmasked one at the bucket's size.

`python -m benchmarks.masks`. The true size is one less than the bucket on each dynamic axis, so
both programs do the same arithmetic. Padding and cropping on the host are included.
"""

from __future__ import annotations

import functools
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import polyshape as ps
from benchmarks.timing import medians
from examples import train
from examples.resnet import model as resnet


def flattened_mlp(params: Any, x: jax.Array) -> jax.Array:
    rows = x.reshape(-1, x.shape[-1])
    return (jax.nn.relu(rows @ params[0]) @ params[1]).reshape(x.shape).mean(axis=1)


def cases() -> Any:
    rng = np.random.default_rng(0)

    def floats(*shape: int) -> Any:
        return rng.normal(size=shape).astype(np.float32)

    yield "ResNet-18", resnet.classify, resnet.load_params(), floats(4, 256, 256, 3), (0, 1, 2)

    lstm = nn.RNN(nn.OptimizedLSTMCell(256))
    xs = floats(32, 128, 128)
    yield (
        "LSTM",
        lambda p, x: lstm.apply(p, x).mean(axis=1),
        lstm.init(jax.random.key(0), xs),
        xs,
        (0, 1),
    )

    state = train.initial_state(train.LanguageModel(width=256, depth=2))
    tokens = rng.integers(0, train.VOCABULARY, (8, 128), dtype=np.int32)
    yield "transformer training step", train.train_step, state, tokens, (0, 1)

    weights = [floats(256, 256), floats(256, 256)]
    yield (
        "(b, s, h) to (b*s, h), MLP, and back",
        flattened_mlp,
        weights,
        floats(16, 256, 256),
        (0, 1),
    )


def main() -> None:
    print("| | unmasked | padded | ratio |\n|---|---|---|---|")
    for name, fn, params, full, axes in cases():
        params = jax.device_put(params)
        x = full[tuple(slice(-1 if i in axes else None) for i in range(full.ndim))].copy()
        spec = {axis: f"n{axis}" for axis in axes}
        model = ps.export(fn, params, x, dynamic_axes=(None, spec), strict=True, kernels=False)
        unmasked = functools.partial(jax.jit(fn), params, full)
        theirs, ours = medians(unmasked, functools.partial(model, params, x), rounds=40)
        print(
            f"| {name} | {theirs * 1e3:.1f} ms | {ours * 1e3:.1f} ms | {ours / theirs:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
