"""Tiny step functions that take any number of tokens, and a plain loop to check them by."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import polyshape as ps
from tests.generation.decoders import PARAMS, WIDTH, cell

LONGEST = 600
EMPTY = np.zeros((1, 0, WIDTH), np.float32)


def attend(p, tokens, cache, start, window=LONGEST + 64):
    positions = start + jnp.arange(tokens.shape[1])
    x = p["words"][tokens] + jnp.sin(positions[:, None] / (1.0 + jnp.arange(WIDTH)))
    cache = {name: jnp.concatenate([past, x @ p[name]], 1) for name, past in cache.items()}
    ages = jnp.arange(-tokens.shape[1], 0)[:, None] - jnp.arange(-cache["k"].shape[1], 0)
    scores = jnp.where((ages >= 0) & (ages < window), x @ p["q"] @ cache["k"].mT, -jnp.inf)
    return jnp.sin(x + 3 * jax.nn.softmax(scores) @ cache["v"]) @ p["out"], cache


def attention(p, tokens, state):
    return attend(p, tokens, state, state["k"].shape[1])


def counted(p, tokens, state):
    logits, cache = attend(p, tokens, state["cache"], state["count"])
    return logits, {"cache": cache, "count": state["count"] + tokens.shape[1]}


def window(p, tokens, state):
    logits, cache = attend(p, tokens, state["cache"], state["count"], window=6)
    cache = {name: x[:, -5:] for name, x in cache.items()}
    return logits, {"cache": cache, "count": state["count"] + tokens.shape[1]}


def recurrent(p, tokens, state):
    last, each = jax.lax.scan(lambda h, token: (cell(p, token, h),) * 2, state, tokens.T)
    return jnp.sin(3 * each.swapaxes(0, 1)) @ p["out"], last


def newest_first(p, tokens, state):
    """Its cache grows, but at the front, so it cannot be cut."""
    logits, cache = attention(p, tokens, {name: x[:, ::-1] for name, x in state.items()})
    return logits, {name: x[:, ::-1] for name, x in cache.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    fn: object
    state: object
    growing: str | None = "state"

    def export(self, longest=LONGEST, params=PARAMS, **options):
        axes = {"tokens": {1: "new"}}
        if self.growing:
            axes[self.growing] = {1: ps.Dim("past", min=0, max=longest)}
        ids = np.zeros((1, 3), np.int32)
        return ps.export(self.fn, ids, self.state, dynamic_axes=axes, params=params, **options)

    @functools.cached_property
    def model(self):
        return self.export()

    @functools.cached_property
    def jitted(self):
        return jax.jit(self.fn)

    def logits(self, tokens):
        """Those of all tokens at once. Later ones change nothing, so one length serves."""
        ids = np.zeros((1, LONGEST + 1), np.int32)
        ids[0, : len(tokens)] = tokens
        return np.asarray(self.jitted(PARAMS, ids, self.state)[0])[0, : len(tokens)]

    def alone(self, ids, count):
        """The greedy tokens by `jax.jit`, with no state."""
        tokens = np.ravel(ids).tolist()
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[-count:]


CACHE = {"k": EMPTY, "v": EMPTY}
WITH_COUNT = {"cache": CACHE, "count": np.int32(0)}
ATTENTION = Step(attention, CACHE)
STEPS = {
    "attention": ATTENTION,
    "counted": Step(counted, WITH_COUNT, "state.cache"),
    "window": Step(window, WITH_COUNT, "state.cache"),
    "recurrent": Step(recurrent, np.zeros((1, WIDTH), np.float32), None),
    "newest_first": Step(newest_first, CACHE),
}
