"""MiniLM written for concrete sizes, with `len()` and NumPy position ids, on the request stream."""

from __future__ import annotations

import functools
import multiprocessing
import pathlib
import tempfile
import time
from typing import Any

import jax
import numpy as np

import polyshape as ps
from benchmarks.serving import stream
from benchmarks.timing import medians
from examples.counting import count_compiles
from examples.minilm import model

AXES = {"ids": [ps.Dim("batch", max=8), ps.Dim("seq", max=128)]}


def embed(params: model.Params, ids: jax.Array) -> jax.Array:
    positions = np.arange(len(ids[0]))
    return model.embed(
        params | {"positions": jax.numpy.asarray(params["positions"])[positions]}, ids
    )


def cold(wrapper: str) -> tuple[float, int, Any]:
    """The first pass, in a process of its own."""
    params = jax.device_put(model.load_params())
    jitted = ps.jit(embed, dynamic_axes=AXES) if wrapper == "ps.jit" else jax.jit(embed)
    start = time.perf_counter()
    with count_compiles() as seen:
        results = [np.asarray(jitted(params, ids)) for ids in stream()]
    return time.perf_counter() - start, len(seen), np.concatenate(results)


def from_file(fn: Any, folder: str) -> ps.Model:
    start, path = time.perf_counter(), pathlib.Path(folder, fn.__module__)
    exported = ps.export(fn, stream()[0], dynamic_axes=AXES, params=model.load_params())
    exported.save(path)
    strategy = exported.explain().dims["seq"].strategy
    print(f"Exporting with seq {strategy} takes {time.perf_counter() - start:.1f} s.")
    return ps.load(path, promote=False)


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours, theirs = (pool.apply(cold, (name,)) for name in ("ps.jit", "jax.jit"))
    print(
        f"Cold: ps.jit {ours[0]:.1f} s ({ours[1]} compiles), jax.jit {theirs[0]:.1f} s "
        f"({theirs[1]}), ratio {theirs[0] / ours[0]:.1f}. "
        f"They differ by {abs(ours[2] - theirs[2]).max():.1e}."
    )
    with tempfile.TemporaryDirectory() as folder:
        models = [from_file(fn, folder) for fn in (embed, model.embed)]
    times = [medians(*(functools.partial(m, ids) for m in models), rounds=3) for ids in stream()]
    retraced, symbolic = np.sum(times, axis=0)
    print(
        f"Warm, from a file: retraced {retraced:.2f} s, symbolic {symbolic:.2f} s, "
        f"ratio {retraced / symbolic:.2f}."
    )


if __name__ == "__main__":
    main()
