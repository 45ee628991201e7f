"""Exports a small encoder, serves it from a second process, and compares with `jax.jit`."""

from __future__ import annotations

import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import polyshape as ps
from examples.counting import count_compiles


def encoder(params: dict[str, Any], ids: jax.Array) -> jax.Array:
    """No masks: the softmax and the mean would both be wrong on padded input."""
    x = params["words"][ids] + params["positions"][: ids.shape[1]]
    for wq, wk, wv, wo in params["layers"]:
        scores = (x @ wq) @ (x @ wk).mT / x.shape[-1] ** 0.5
        x = jax.nn.standardize(x + jax.nn.softmax(scores) @ (x @ wv))
        x = x + jnp.tanh(x @ wo)
    return x.mean(axis=1)


def serve(name: str, fn: Callable[[Any], Any]) -> Any:
    rng = np.random.default_rng(1)
    shapes = zip(rng.integers(1, 5, 60), rng.integers(9, 65, 60), strict=True)
    requests = [rng.integers(0, 100, shape, dtype=np.int32) for shape in shapes]
    with count_compiles() as compiles:
        start = time.perf_counter()
        results = [np.asarray(fn(ids)) for ids in requests]
    print(f"{name:10} {len(compiles):3} compiles {time.perf_counter() - start:6.2f} s", flush=True)
    return np.concatenate(results)


def main() -> int:
    if len(sys.argv) > 1:  # The serving process: all that it has is the file.
        np.save(sys.argv[2], serve("polyshape", ps.load(sys.argv[1])))
        return 0

    rng = np.random.default_rng(0)
    params = {
        "words": rng.normal(size=(100, 32)).astype(np.float32),
        "positions": rng.normal(size=(64, 32)).astype(np.float32),
        "layers": [list(0.2 * rng.normal(size=(4, 32, 32)).astype(np.float32)) for _ in range(2)],
    }
    model = ps.export(
        encoder, np.zeros((2, 9), np.int32), dynamic_axes={"ids": ["batch", "seq"]}, params=params
    )
    print(model.explain(), "\n\n60 requests of batch 1-4 and length 9-64:", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        file, results = pathlib.Path(folder, "encoder.polyshape"), pathlib.Path(folder, "out.npy")
        model.save(file)
        subprocess.run([sys.executable, "-m", "examples.demo", file, results], check=True)
        jitted = jax.jit(encoder)
        error = abs(np.load(results) - serve("jax.jit", lambda ids: jitted(params, ids))).max()
    print(f"largest difference: {error:.1e}")
    return 0 if error < 1e-5 else 1


if __name__ == "__main__":
    sys.exit(main())
