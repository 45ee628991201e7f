"""Tiny step functions, written for one sequence with no masks, and a plain loop to check by."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import polyshape as ps
from tests.harness import floats

VOCABULARY, WIDTH, MAX = 40, 8, 32
PARAMS = {
    "words": 2 * floats(VOCABULARY, WIDTH) - 1,
    "places": floats(MAX + 2, WIDTH) - 0.5,
    **{name: (floats(WIDTH, WIDTH, seed=i) - 0.5) / 2 for i, name in enumerate("qkv")},
    "out": floats(WIDTH, VOCABULARY) - 0.5,
}


def prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(1, VOCABULARY, (1, length), np.int32)


def attend(p, x, k, v):
    return x + jax.nn.softmax(x @ p["q"] @ k.mT) @ v


def logits_of(p, x):
    return jnp.sin(x[:, -1]) @ p["out"]


def attention_prefill(p, ids):
    x = p["words"][ids] + p["places"][: ids.shape[1]]
    cache = {"k": x @ p["k"], "v": x @ p["v"]}
    return logits_of(p, attend(p, x[:, -1:], **cache)), cache


def attention_decode(p, token, state):
    x = p["words"][token] + p["places"][state["k"].shape[1]]
    cache = {name: jnp.concatenate([past, x @ p[name]], 1) for name, past in state.items()}
    return logits_of(p, attend(p, x, **cache)), cache


def translation_prefill(p, ids):
    memory = jnp.tanh(p["words"][ids] + p["places"][: ids.shape[1]])
    state = {"memory": memory, "cache": jnp.zeros((1, 0, WIDTH)), "count": jnp.int32(0)}
    return translation_decode(p, jnp.zeros((1, 1), jnp.int32), state)


def translation_decode(p, token, state):
    x = p["words"][token] + p["places"][state["count"]]
    cache = jnp.concatenate([state["cache"], x @ p["k"]], 1)
    x = attend(p, attend(p, x, cache, cache), state["memory"], state["memory"])
    return logits_of(p, x), {**state, "cache": cache, "count": state["count"] + 1}


def recurrent_prefill(p, ids):
    h, _ = jax.lax.scan(lambda h, i: (cell(p, i, h), None), jnp.zeros((1, WIDTH)), ids.T)
    return jnp.sin(3 * h) @ p["out"], h


def cell(p, token, h):
    return jnp.tanh(h @ p["k"] + p["words"][token])


def recurrent_decode(p, token, state):
    h = cell(p, token[0], state)
    return jnp.sin(3 * h) @ p["out"], h


def window_decode(p, token, state):
    """A Python branch on the length, so its sequences change variant on the way."""
    if state["k"].shape[1] >= 6:
        state = {name: past[:, -5:] for name, past in state.items()}
    return attention_decode(p, token, state)


def table_decode(p, token, state):
    """It needs the length as a real int."""
    logits, cache = attention_decode(p, token, state)
    ramp = np.cos(np.arange(cache["k"].shape[1], dtype=np.float32))
    return logits + (ramp @ cache["v"]) @ p["out"], cache


@dataclasses.dataclass(frozen=True, eq=False)
class Decoder:
    prefill: object
    decode: object
    axes: object

    def export(self, **options):
        options = {"params": PARAMS, "buckets": [8, 16, MAX], **options}
        ids = prompt(3)
        _, state = jax.eval_shape(self.prefill, PARAMS, ids)
        return {
            "prefill": ps.export(self.prefill, ids, dynamic_axes=("1, n",), **options),
            "decode": ps.export(self.decode, ids[:, :1], state, dynamic_axes=self.axes, **options),
        }

    @functools.cached_property
    def models(self):
        return self.export()

    @functools.cached_property
    def jitted(self):
        return jax.jit(self.prefill), jax.jit(self.decode)

    def alone(self, ids, count):
        """The greedy tokens by per-shape `jax.jit`."""
        prefill, decode = self.jitted
        logits, state = prefill(PARAMS, ids)
        tokens = [int(np.argmax(np.asarray(logits)))]
        while len(tokens) < count:
            logits, state = decode(PARAMS, np.int32([tokens[-1:]]), state)
            tokens.append(int(np.argmax(np.asarray(logits))))
        return tokens


PAST = {"state": {1: "past"}}
ATTENTION = Decoder(attention_prefill, attention_decode, PAST)
RECURRENT = Decoder(recurrent_prefill, recurrent_decode, {})
DECODERS = {
    "attention": ATTENTION,
    "translation": Decoder(
        translation_prefill,
        translation_decode,
        {"state.memory": {1: "source"}, "state.cache": {1: "past"}},
    ),
    "recurrent": RECURRENT,
    "window": Decoder(attention_prefill, window_decode, PAST),
    "table": Decoder(attention_prefill, table_decode, PAST),
}
