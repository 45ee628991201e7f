"""What a warm call costs when there is next to nothing to compute, over `jax.jit`'s."""

from __future__ import annotations

import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import polyshape as ps
from benchmarks.timing import medians

LEAVES = 300
Pair = tuple[str, Callable[[], Any], Callable[[], Any]]


def double(x: Any) -> Any:
    return 2 * x


def weighted(state: Any, x: Any) -> Any:
    return x.mean(0) * sum(state.values())


def configured(settings: Any, x: Any) -> Any:
    return x.mean(0) * len(settings)


def _tiny() -> Iterator[Pair]:
    x, jitted = np.ones((3, 4), np.float32), jax.jit(double)
    model = ps.export(double, x, dynamic_axes=([0],))
    with tempfile.TemporaryDirectory() as folder:
        model.save(pathlib.Path(folder, "m"))
        loaded = ps.load(pathlib.Path(folder, "m"))
    ours = ps.jit(double, dynamic_axes=([0],))

    def by_hand() -> Any:
        padded = np.zeros((4, 4), np.float32)
        padded[:3] = x
        return np.asarray(jitted(padded))[:3].copy()

    yield "Padding and cropping by hand, with no checks", lambda: np.asarray(jitted(x)), by_hand
    yield "A model, NumPy in and out", lambda: np.asarray(jitted(x)), lambda: model(x)
    yield "The same, loaded", lambda: np.asarray(jitted(x)), lambda: loaded(x)
    yield "`ps.jit`, with a result to crop", lambda: jitted(x), lambda: ours(x)
    placed = jnp.asarray(x)
    yield "The same, from a device array", lambda: jitted(placed), lambda: ours(placed)


def _many_leaves() -> Iterator[Pair]:
    x, state = np.ones((3, 4), np.float32), {f"w{i}": jnp.ones(4) for i in range(LEAVES)}
    theirs, ours = jax.jit(weighted), ps.jit(weighted, dynamic_axes={"x": [0]})
    name = f"`ps.jit`, {LEAVES} more arrays of static shape"
    yield name, lambda: theirs(state, x), lambda: ours(state, x)
    values = tuple(f"option {i}" for i in range(LEAVES))
    plain = jax.jit(configured, static_argnums=0)
    padded = ps.jit(configured, static_argnums=0, dynamic_axes={"x": [0]})
    name = f"`ps.jit`, a static tuple of {LEAVES} strings"
    yield name, lambda: plain(values, x), lambda: padded(values, x)


def main() -> None:
    print("| | `jax.jit` | polyshape | ratio |\n|---|---|---|---|")
    for name, *sides in (*_tiny(), *_many_leaves()):
        theirs, ours = medians(*sides, rounds=10_000)
        print(f"| {name} | {theirs * 1e6:.1f} us | {ours * 1e6:.1f} us | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
