"""Trains a Flax transformer with Optax on variable-length batches: `python -m examples.train`.

The same step runs under `jax.jit` and `ps.jit`. The model has no padding masks.
"""

from __future__ import annotations

import sys
import time
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import polyshape as ps
from examples.counting import count_compiles

VOCABULARY = 32


class LanguageModel(nn.Module):
    width: int = 32
    depth: int = 1

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        positions = self.param("positions", nn.initializers.normal(0.02), (256, self.width))
        x = nn.Embed(VOCABULARY, self.width)(ids) + positions[: ids.shape[1]]
        for _ in range(self.depth):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
            hidden = nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dropout(0.1, deterministic=False)(nn.Dense(self.width)(hidden))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def initial_state(model: LanguageModel) -> TrainState:
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 2), np.int32))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(3e-3))
    return state.replace(step=np.int32(0))


def train_step(state: TrainState, tokens: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss_of(params: Any) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(1), state.step)
        logits = state.apply_fn(params, tokens[:, :-1], rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(name: str, step: Any, state: TrainState, steps: int) -> tuple[list[float], int]:
    """Learns to count modulo the vocabulary. Returns the losses and the number of compiles."""
    rng = np.random.default_rng(0)
    losses = []
    with count_compiles() as compiles:
        start = time.perf_counter()
        for length in rng.integers(10, 65, steps):
            tokens = (rng.integers(0, VOCABULARY, (8, 1)) + np.arange(length)) % VOCABULARY
            state, loss = step(state, tokens)
            losses.append(float(loss))
    print(
        f"{name:8} {len(compiles):3} compiles {time.perf_counter() - start:5.1f} s, "
        f"loss {losses[0]:.4f} to {losses[-1]:.4f}"
    )
    return losses, len(compiles)


def main(steps: int = 30) -> int:
    state = initial_state(LanguageModel())
    step = ps.jit(train_step, dynamic_axes={"tokens": {1: "length"}})
    ours, compiles = train("ps.jit", step, state, steps)
    theirs, _ = train("jax.jit", jax.jit(train_step), state, steps)
    error = np.abs(np.subtract(ours, theirs)).max()
    print(f"largest difference in loss: {error:.1e}")
    return 0 if error < 1e-4 and compiles <= 3 else 1


if __name__ == "__main__":
    sys.exit(main())
