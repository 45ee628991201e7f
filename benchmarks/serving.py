"""Sends one seeded stream of MiniLM requests through polyshape and its peers.

`python -m benchmarks.serving [--peers REGEX]`. Each peer gets a fresh process.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import app, flags

from benchmarks.peers import PEERS, Server

TOLERANCE = 1e-5
WARM_PASSES = 3


def stream(count: int = 200) -> list[Any]:
    rng = np.random.default_rng(0)
    lengths = np.clip(np.round(rng.lognormal(np.log(20), 0.6, count)), 4, 128).astype(int)
    shapes = zip(rng.integers(1, 9, count), lengths, strict=True)
    return [rng.integers(1000, 30000, shape, dtype=np.int32) for shape in shapes]


def _timed_pass(serve: Server, requests: Sequence[Any]) -> tuple[list[Any], list[float]]:
    results, times = [], []
    for ids in requests:
        start = time.perf_counter()
        results.append(np.asarray(serve(ids)))
        times.append(time.perf_counter() - start)
    return results, times


def measure(name: str, artifact: str) -> dict[str, Any]:
    requests = stream()
    start = time.perf_counter()
    serve = PEERS[name](artifact)
    counter: Any = contextlib.nullcontext()
    if "jax" in sys.modules:
        from examples.counting import count_compiles

        counter = count_compiles()
    with counter as compiles:
        results, _ = _timed_pass(serve, requests)
        cold = time.perf_counter() - start
        warm = np.median([_timed_pass(serve, requests)[1] for _ in range(WARM_PASSES)], axis=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "compiles": "-" if compiles is None else len(compiles),
        "cold": cold,
        "warm": warm,
        "memory": peak / 2 ** (20 if sys.platform == "darwin" else 10),
        "results": np.concatenate(results),
    }


def paired_ratio(artifact: str) -> float:
    """polyshape's warm time over that of hand-written masks, taking turns on each request."""
    from benchmarks.timing import medians

    servers = [PEERS[f"{name}, powers of two"](artifact) for name in ("polyshape", "by hand")]
    times = [medians(*(functools.partial(s, ids) for s in servers), rounds=4) for ids in stream()]
    ours, theirs = np.sum(times, axis=0)
    return float(ours / theirs)


def export(artifact: str) -> float:
    from examples.minilm.export import export as export_minilm

    start = time.perf_counter()
    export_minilm(artifact)
    return time.perf_counter() - start


def _in_fresh_process(fn: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(fn, args)


def main(_: Sequence[str]) -> int:
    names = [name for name in PEERS if re.search(flags.FLAGS.peers, name)]
    print(f"200 requests, {len({ids.shape for ids in stream()})} distinct shapes")
    with tempfile.TemporaryDirectory() as folder:
        artifact = os.path.join(folder, "minilm.polyshape")
        print(f"export and save, once: {_in_fresh_process(export, artifact):.1f} s\n")
        print("| | compiles | cold | warm | p50 | p99 | memory |\n|---|---|---|---|---|---|---|")
        rows = {}
        for name in names:
            rows[name] = row = _in_fresh_process(measure, name, artifact)
            p50, p99 = np.percentile(row["warm"], [50, 99]) * 1000
            print(
                f"| {name} | {row['compiles']} | {row['cold']:.1f} s | {row['warm'].sum():.2f} s "
                f"| {p50:.1f} ms | {p99:.1f} ms | {row['memory']:.0f} MiB |",
                flush=True,
            )
        ratio = _in_fresh_process(paired_ratio, artifact)
    print(f"\nwarm time, polyshape / by hand, powers of two, in turns: {ratio:.3f}")
    worst = 0.0
    for name in (name for name in names if name.startswith("polyshape")):
        for peer in (peer for peer in ("jax.jit", "ONNX Runtime") if peer in rows):
            error = abs(rows[name]["results"] - rows[peer]["results"]).max()
            worst = max(worst, np.nan_to_num(error, nan=np.inf))
            print(f"largest difference, {name} against {peer}: {error:.1e}")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    flags.DEFINE_string("peers", "", "Runs only the peers whose names match this regex.")
    app.run(main)
