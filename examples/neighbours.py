"""Relaxes particles over a neighbour list, written as with NumPy: no capacity, no overflow flag.

python -m examples.neighbours
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import polyshape as ps

CUTOFF, BASIS, WIDTH = 1.6, 16, 64
_rng = np.random.default_rng(0)
_HIDDEN = _rng.normal(0, BASIS**-0.5, (BASIS, WIDTH)).astype(np.float32)
_OUT = _rng.normal(0, 0.1 / WIDTH, WIDTH).astype(np.float32)


def pair_energy(distance: jax.Array) -> jax.Array:
    """A soft repulsion, and a small network as in a learnt potential."""
    basis = jnp.exp(-8 * (distance[:, None] - jnp.linspace(0, CUTOFF, BASIS)) ** 2)
    return (CUTOFF - distance) ** 2 * (1 + jnp.tanh(basis @ _HIDDEN) @ _OUT)


def are_near(points: jax.Array) -> jax.Array:
    return jnp.triu(((points[:, None] - points) ** 2).sum(-1) < CUTOFF**2, 1)


def energy(points: jax.Array) -> jax.Array:
    i, j = jnp.nonzero(are_near(points))
    return pair_energy(jnp.linalg.norm(points[i] - points[j], axis=1)).sum()


def energy_by_hand(points: jax.Array, capacity: int) -> jax.Array:
    """The same under `jax.jit`. It is silently wrong if there are more pairs than `capacity`."""
    i, j = jnp.nonzero(are_near(points), size=capacity, fill_value=0)
    offsets = jnp.where((i < j)[:, None], points[i] - points[j], 1)
    return jnp.where(i < j, pair_energy(jnp.linalg.norm(offsets, axis=1)), 0).sum()


def lattice(n: int, seed: int = 0) -> Any:
    side = int(np.ceil(n ** (1 / 3)))
    sites = np.stack(np.unravel_index(np.arange(n), (side,) * 3), axis=1)
    return (sites + np.random.default_rng(seed).normal(0, 0.1, (n, 3))).astype(np.float32)


def main() -> None:
    step = ps.jit(jax.value_and_grad(energy), dynamic_axes=({0: "n"},))
    for n in 400, 440, 480:
        points = lattice(n)
        for _ in range(50):
            value, gradient = step(points)
            points = points - 0.01 * np.asarray(gradient)
        print(f"{n} particles: energy {float(value):.1f}, {step.stats.compiles} compiles so far")


if __name__ == "__main__":
    main()
