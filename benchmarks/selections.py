"""An energy over a neighbour list: `ps.jit` and a saved file, against a capacity chosen by hand."""

from __future__ import annotations

import functools
import time

import jax
import numpy as np

import polyshape as ps
from examples import neighbours

POINTS, ROUNDS = 480, 200


def main() -> None:
    points = neighbours.lattice(POINTS)
    pairs = int(neighbours.are_near(points).sum())
    by_hand = functools.partial(neighbours.energy_by_hand, capacity=pairs * 5 // 4)
    ways = {
        "by hand": jax.jit(by_hand),
        "ps.jit": ps.jit(neighbours.energy, dynamic_axes=({0: "n"},)),
        "ps.export": ps.export(neighbours.energy, points, dynamic_axes=({0: "n"},)),
        "worst case": jax.jit(functools.partial(neighbours.energy_by_hand, capacity=POINTS**2)),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, fn in ways.items():
            start = time.perf_counter()
            value = float(fn(points))
            times[name].append(time.perf_counter() - start)
            np.testing.assert_allclose(value, ways["by hand"](points), rtol=1e-4)
    print(f"{POINTS} points, {pairs} pairs")
    for name, each in times.items():
        ratio = np.median(each) / np.median(times["by hand"])
        print(f"  {name:12}{np.median(each) * 1e3:8.2f} ms {ratio:6.2f}x")


if __name__ == "__main__":
    main()
