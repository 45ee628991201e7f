"""Each kind of kernel by itself, beside XLA and the machine's peak: `python -m benchmarks.kernels`.

An argument, such as `avx2`, picks the instruction set.
"""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

import polyshape as ps
from benchmarks.timing import medians
from polyshape.kernels import library
from polyshape.kernels.grouping import work

# Each case is repeated inside one call, so that the call's own cost does not count.
REPEATS = 8


def peak() -> float:
    """GFLOP/s of all cores on multiply-adds that touch no memory."""
    spin, cores = library.load().polyshape_spin, os.cpu_count() or 1
    spin.restype, spin.argtypes = ctypes.c_int64, [ctypes.c_int64]
    with concurrent.futures.ThreadPoolExecutor(cores) as pool:
        rates = []
        for _ in range(5):
            start = time.perf_counter()
            rates.append(
                2 * sum(pool.map(spin, [3 * 10**7] * cores)) / (time.perf_counter() - start)
            )
    return max(rates) / 1e9


def products(weights: Any, x: Any) -> Any:
    for w in weights:
        x = x @ w
    return x


def attention(_: Any, x: Any) -> Any:
    for _ in range(REPEATS):
        x = jax.nn.dot_product_attention(x, x, x)
    return x


def norms(_: Any, x: Any) -> Any:
    for _ in range(REPEATS * 8):
        x = jax.lax.optimization_barrier(jax.nn.standardize(x))
    return x


def cases() -> Iterator[tuple[str, Callable[..., Any], Any, Any, int]]:
    """A name, a function, its weights, its argument, and its floating-point operations."""
    rng = np.random.default_rng(0)

    def floats(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)

    for rows, inner, outer in (
        (1, 768, 3072),
        (16, 384, 1536),
        (128, 384, 1536),
        (1024, 768, 3072),
    ):
        weights = [floats(*shape) for shape in [(inner, outer), (outer, inner)] * REPEATS]
        count = 4 * REPEATS * rows * inner * outer
        yield f"product, {rows} x {inner} x {outer}", products, weights, floats(rows, inner), count
    for batch, length, heads, width in ((8, 32, 12, 32), (1, 512, 12, 64)):
        x, count = floats(batch, length, heads, width), 4 * batch * heads * length**2 * width
        name = f"attention, {batch * heads} heads of {length} x {width}"
        yield name, attention, [], x, REPEATS * count
    yield "norm, 512 x 384", norms, [], floats(512, 384), REPEATS * 8 * 512 * 384 * 5


def main() -> None:
    if sys.argv[1:] and not library.load().polyshape_select_isa(sys.argv[1].encode()):
        sys.exit(f"This processor has no instruction set {sys.argv[1]!r}.")
    most = peak()
    print(f"{library.instruction_set()}: the peak is {most:.0f} GFLOP/s\n")
    print("| | kernel, GFLOP/s | of the peak | XLA, GFLOP/s |\n" + "|---" * 4 + "|")
    for name, fn, weights, x, count in cases():
        axis = x.ndim // 4
        buckets = [x.shape[axis]]
        axes = ({axis: ps.Dim("n", max=4096)},)
        with mock.patch.multiple(work, LEAST_IN_ALL=0, LEAST_SHARE=0):  # Norms alone, too.
            model = ps.export(fn, x, dynamic_axes=axes, params=weights, buckets=buckets)
        assert model.explain().kernel_share
        plain = functools.partial(jax.jit(fn), jax.device_put(weights))
        x = jax.device_put(x)
        ours, theirs = (
            count / seconds / 1e9
            for seconds in medians(*(functools.partial(f, x) for f in (model, plain)), rounds=15)
        )
        print(f"| {name} | {ours:.0f} | {ours / most:.0%} | {theirs:.0f} |", flush=True)


if __name__ == "__main__":
    main()
