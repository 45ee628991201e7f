"""How long `ps.buckets.plan` takes on a million observations: `python -m benchmarks.planning`."""

from __future__ import annotations

import functools

import numpy as np

import polyshape as ps
from benchmarks.timing import medians


def main() -> None:
    rng = np.random.default_rng(0)
    print("| distinct sizes | 8 buckets | 32 buckets |\n|---|---|---|")
    for scale in (5, 9):
        sizes = (1 + rng.lognormal(scale, 1, 1_000_000).astype(int)).tolist()
        few, many = medians(
            *(functools.partial(ps.buckets.plan, sizes, n) for n in (8, 32)), rounds=3
        )
        print(f"| {len(set(sizes))} | {few:.2f} s | {many:.2f} s |")


if __name__ == "__main__":
    main()
