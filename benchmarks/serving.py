"""Sends one seeded stream of MiniLM requests through polyshape and its peers.

`python -m benchmarks.serving [--peers REGEX] [--chart FILE]`. Each peer gets a fresh process, and
runs the stream cold with the machine to itself. Then all take turns on warm passes.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import importlib.util
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import app, flags

from benchmarks.peers import OPTIONAL, PEERS, Whole

WARM_PASSES = 5
TURN = 20
# Which rows to divide: what is compared, the dividend and the divisor.
RATIOS = [
    ("cold", "jax.jit", "polyshape, precompiled"),
    ("cold", "jax.export", "polyshape, precompiled"),
    ("cold", "jax.jit", "polyshape"),
    ("cold", "polyshape, precompiled", "ONNX Runtime"),
    ("cold", "polyshape", "ONNX Runtime"),
    ("warm", "polyshape", "ONNX Runtime"),
    ("warm", "polyshape", "jax.jit"),
    ("warm", "polyshape", "torch.compile"),
    ("warm", "polyshape", "by hand, powers of two"),
    ("warm", "polyshape, kernels=False", "jax.jit"),
    ("warm", "polyshape, map", "ONNX Runtime"),
    ("warm", "polyshape, map", "ONNX Runtime, sorted batches"),
    ("memory", "polyshape", "jax.jit"),
]
_peer: dict[str, Any] = {}


def stream(count: int = 200) -> list[Any]:
    rng = np.random.default_rng(0)
    lengths = np.clip(np.round(rng.lognormal(np.log(20), 0.6, count)), 4, 128).astype(int)
    shapes = zip(rng.integers(1, 9, count), lengths, strict=True)
    return [rng.integers(1000, 30000, shape, dtype=np.int32) for shape in shapes]


def _timed(start: int, stop: int) -> tuple[list[Any], list[float]]:
    serve, results, times = _peer["serve"], [], []
    if isinstance(serve, Whole):
        began = time.perf_counter()
        return serve.serve(_peer["requests"]), [time.perf_counter() - began]
    for ids in _peer["requests"][start:stop]:
        began = time.perf_counter()
        results.append(np.asarray(serve(ids)))
        times.append(time.perf_counter() - began)
    return results, times


def cold(name: str, folder: str) -> dict[str, Any]:
    """Loading and the whole stream, without the time that importing the library takes."""
    library = {"ONNX": "onnxruntime", "torch.compile": "torch"}.get(name.split()[0], "polyshape")
    importlib.import_module(library)
    _peer["stack"], compiles = contextlib.ExitStack(), None
    if library == "polyshape":
        from examples.counting import count_compiles

        compiles = _peer["compiles"] = _peer["stack"].enter_context(count_compiles())
    _peer["requests"], start = stream(), time.perf_counter()
    _peer["serve"] = PEERS[name](folder)
    results, times = _timed(0, len(_peer["requests"]))
    row = {"cold": time.perf_counter() - start, "first": times, "results": np.concatenate(results)}
    row["during"] = None if compiles is None else len(compiles)
    _timed(0, len(_peer["requests"]))
    for thread in threading.enumerate():
        if thread.name == "polyshape-compile":
            thread.join()
    return row


def warm(start: int) -> list[float]:
    return _timed(start, start + TURN)[1]


def totals() -> dict[str, Any]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    memory = peak / 2 ** (20 if sys.platform == "darwin" else 10)
    return {"compiles": len(_peer.get("compiles", ())), "memory": memory}


def export(folder: str, name: str) -> float:
    from examples.minilm.export import export as export_minilm

    start = time.perf_counter()
    export_minilm(os.path.join(folder, name), precompile=name == "precompiled")
    return time.perf_counter() - start


def _process() -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(names: Sequence[str], folder: str) -> dict[str, dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_process()) for name in names}

        def ask(name: str, fn: Callable[..., Any], *args: Any) -> Any:
            return processes[name].submit(fn, *args).result()

        rows = {name: ask(name, cold, name, folder) for name in names}
        passes: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(WARM_PASSES):
            for turn, start in enumerate(range(0, len(stream()), TURN)):
                for name in names[:: 1 if turn % 2 else -1]:
                    if len(rows[name]["first"]) > 1 or turn == 5:
                        time.sleep(0.03)  # The last peer's threads spin for a moment.
                        passes[name] += ask(name, warm, start)
        for name, row in rows.items():
            row["each"] = np.median(np.reshape(passes[name], (WARM_PASSES, -1)), axis=0)
            row |= {"warm": row["each"].sum(), **ask(name, totals)}
    return rows


def report(rows: dict[str, dict[str, Any]]) -> float:
    """Prints the tables, and returns the largest difference between any two peers' answers."""
    print("| | compiles, cold / in all | cold | warm | p50 | p99 | memory |\n" + "|---" * 7 + "|")
    for name, row in rows.items():
        compiles = "-" if row["during"] is None else f"{row['during']} / {row['compiles']}"
        p50, p99 = (
            f"{1000 * t:.1f} ms" if len(row["each"]) > 1 else "-"
            for t in np.percentile(row["each"], [50, 99])
        )
        print(
            f"| {name} | {compiles} | {row['cold']:.1f} s | {row['warm']:.2f} s "
            f"| {p50} | {p99} | {row['memory']:.0f} MiB |"
        )
    print()
    for what, a, b in RATIOS:
        if a in rows and b in rows:
            print(f"{what}: {a} / {b} = {rows[a][what] / rows[b][what]:.2f}")
    worst = float(np.ptp([row["results"] for row in rows.values()], axis=0).max())
    print(f"largest difference between any two: {worst:.1e}")
    return worst


def chart(rows: dict[str, dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    shown = ("jax.jit", "torch.compile", "ONNX Runtime", "polyshape", "polyshape, precompiled")
    shown = tuple(name for name in shown if name in rows)
    figure = Figure((10, 3), layout="constrained")
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for panel, name in zip(panels, shown, strict=True):
        panel.plot(
            1000 * np.array(rows[name]["first"]), ".", ms=4, color="C3" if "poly" in name else "C0"
        )
        panel.set_title(f"{name}\n{rows[name]['cold']:.1f} s in all", fontsize=10)
        panel.set(yscale="log", xlabel="request")
        panel.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel("latency in a fresh process, ms")
    figure.savefig(path, dpi=110)


def main(_: Sequence[str]) -> int:
    names = [name for name in PEERS if re.search(flags.FLAGS.peers, name)]
    for name in [n for n in names if not importlib.util.find_spec(OPTIONAL.get(n, "jax"))]:
        print(f"{name} is left out: {OPTIONAL[name]} is not installed")
        names.remove(name)
    print(f"200 requests, {len({ids.shape for ids in stream()})} distinct shapes")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("plain", "precompiled")[: 1 + ("polyshape, precompiled" in names)]:
            with _process() as process:
                seconds = process.submit(export, folder, name).result()
            size = os.path.getsize(os.path.join(folder, name)) / 2**20
            print(f"export and save, {name}: {seconds:.1f} s, {size:.0f} MiB", flush=True)
        rows = measure(names, folder)
    if flags.FLAGS.chart:
        chart(rows, flags.FLAGS.chart)
    return 0 if report(rows) <= flags.FLAGS.tolerance else 1


if __name__ == "__main__":
    flags.DEFINE_float("tolerance", 1e-5, "How far the answers of two peers may differ.")
    flags.DEFINE_string("peers", "", "Runs only the peers whose names match this regex.")
    flags.DEFINE_string("chart", None, "Draws each request's cold latency into this image.")
    app.run(main)
