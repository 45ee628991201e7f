"""Trains a graph network twice: written for one graph, and with the graphs joined by hand.

python -m examples.molecules
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import polyshape as ps
from examples.counting import count_compiles

ELEMENTS, WIDTH, LAYERS = 8, 64, 3
AXES = {"atoms": {0: "n"}, "senders": "e", "receivers": "e"}
Graph = dict[str, Any]


def molecule(rng: np.random.Generator) -> Graph:
    """A random tree with a few rings. The target is the share of bonds between like atoms."""
    n = int(np.clip(rng.lognormal(3, 0.4), 3, 100))
    elements = rng.integers(rng.integers(1, ELEMENTS + 1), size=n)
    rings = rng.integers(n, size=(2, n // 6))
    bonds = np.hstack([[np.arange(1, n), rng.integers(np.arange(1, n))], rings]).astype(np.int32)
    return {
        "atoms": np.eye(ELEMENTS, dtype=np.float32)[elements],
        "senders": bonds.ravel(),
        "receivers": bonds[::-1].ravel(),
        "target": np.float32(np.mean(elements[bonds[0]] == elements[bonds[1]])),
    }


def initial_weights(rng: np.random.Generator) -> Any:
    def matrix(*shape: int) -> jax.Array:
        return jnp.asarray(rng.normal(0, 0.5 * shape[0] ** -0.5, shape), np.float32)

    layers = [(matrix(2 * WIDTH, WIDTH), matrix(WIDTH, WIDTH)) for _ in range(LAYERS)]
    return {"in": matrix(ELEMENTS, WIDTH), "layers": layers, "out": matrix(WIDTH)}


def atom_features(w: Any, graph: Graph) -> jax.Array:
    h: jax.Array = graph["atoms"] @ w["in"]
    for message, update in w["layers"]:
        ends = jnp.concatenate([h[graph["senders"]], h[graph["receivers"]]], axis=1)
        received = jax.ops.segment_sum(jax.nn.relu(ends @ message), graph["receivers"], len(h))
        h += jnp.tanh(received @ update)
    return h


def loss(w: Any, graph: Graph) -> Any:
    """For one graph: no masks, no segment ids."""
    return (atom_features(w, graph).mean(0) @ w["out"] - graph["target"]) ** 2


def mapped_loss(w: Any, batch: Graph) -> Any:
    return ps.vmap(loss, in_axes=(None, 0))(w, batch).mean()


def join(graphs: Sequence[Graph]) -> Graph:
    """By hand: one large graph, whose spare edges all meet at a spare atom."""
    counts = np.array([len(graph["atoms"]) for graph in graphs], np.int32)
    starts, bucket = np.cumsum(counts, dtype=np.int32) - counts, ps.buckets.two_bit()
    n = bucket(counts.sum() + 1)

    def padded(parts: Sequence[Any], size: int | None, fill: int) -> Any:
        rows = np.concatenate(parts)
        whole = np.full((size or bucket(len(rows)), *rows.shape[1:]), fill, rows.dtype)
        whole[: len(rows)] = rows
        return whole

    edges = {
        key: padded([g[key] + start for g, start in zip(graphs, starts, strict=True)], None, n - 1)
        for key in ("senders", "receivers")
    }
    return edges | {
        "atoms": padded([graph["atoms"] for graph in graphs], n, 0),
        "owner": padded([np.repeat(np.arange(len(graphs)), counts)], n, len(graphs)),
        "counts": counts,
        "target": np.array([graph["target"] for graph in graphs]),
    }


def joined_loss(w: Any, batch: Graph) -> Any:
    sums = jax.ops.segment_sum(atom_features(w, batch), batch["owner"], len(batch["counts"]))
    return (((sums / batch["counts"][:, None]) @ w["out"] - batch["target"]) ** 2).mean()


def train(loss: Callable[..., Any], batched: Callable[..., Any], steps: int) -> list[float]:
    rng, optimizer = np.random.default_rng(0), optax.sgd(0.02, momentum=0.9)
    w = initial_weights(rng)
    state, losses = optimizer.init(w), []

    @jax.jit
    def step(w: Any, state: Any, batch: Graph) -> Any:
        value, gradient = jax.value_and_grad(loss)(w, batch)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(w, updates), state, value

    with count_compiles() as compiles:
        for _ in range(steps):
            w, state, value = step(w, state, batched([molecule(rng) for _ in range(32)]))
            losses.append(float(value))
    print(f"{loss.__name__}: {losses[0]:.5f} to {losses[-1]:.5f}, {len(compiles)} compiles")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    ours = train(mapped_loss, lambda graphs: ps.stack(graphs, AXES), steps)
    np.testing.assert_allclose(ours, train(joined_loss, join, steps), rtol=1e-3)
    print("The losses agree at every step.")


if __name__ == "__main__":
    main()
