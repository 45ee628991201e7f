"""Small models, each written for one example."""

import jax
import jax.numpy as jnp
import numpy as np

import polyshape as ps
from tests.harness import floats

GRAPH_AXES = {"nodes": {0: "n"}, "senders": "e", "receivers": "e"}
GRAPH_WEIGHTS = {"in": floats(3, 4) / 2, "message": floats(8, 4) / 3, "out": floats(4)}


def graphs(*sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "nodes": floats(n, 3, seed=seed + i),
            "senders": rng.integers(n, size=2 * n - 1),
            "receivers": rng.integers(n, size=2 * n - 1),
            "target": np.float32(i % 3),
        }
        for i, n in enumerate(sizes)
    ]


def graph_loss(w, graph):
    h = jnp.tanh(graph["nodes"] @ w["in"])
    ends = jnp.concatenate([h[graph["senders"]], h[graph["receivers"]]], 1)
    h += jax.ops.segment_sum(jax.nn.relu(ends @ w["message"]), graph["receivers"], len(h))
    return (jnp.tanh(h).mean(0) @ w["out"] - graph["target"]) ** 2


def graph_step(w, batch):
    return jax.value_and_grad(lambda w: ps.vmap(graph_loss, (None, 0))(w, batch).mean())(w)


def graph_step_by_loop(w, examples):
    return jax.jit(
        jax.value_and_grad(lambda w: jnp.stack([graph_loss(w, x) for x in examples]).mean())
    )(w)
