"""distilbert/distilgpt2, the naive way: the cache grows by concatenation, and has no mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

REPOSITORY = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_WIDTH, MAX_TOKENS = 6, 12, 64, 1024
Params = dict[str, Any]
# For each layer, its keys and its values, as (batch, heads, tokens, width).
Cache = list[tuple[jax.Array, jax.Array]]


def load_params() -> Params:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    flat = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return {k.removeprefix("transformer."): w for k, w in flat.items() if w.ndim < 4}


def forward(
    params: Params, ids: jax.Array, start: Any, remember: Callable[..., Any]
) -> tuple[jax.Array, Cache]:
    """The last token's logits. `remember(layer, k, v)` gives all the keys and values so far."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    positions = start + jnp.arange(ids.shape[1])
    x = params["wte.weight"][ids] + params["wpe.weight"][positions]
    cache = []
    for i in range(LAYERS):
        parts = jnp.split(dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x)), 3, -1)
        q, k, v = (p.reshape(*ids.shape, HEADS, HEAD_WIDTH).swapaxes(1, 2) for p in parts)
        k, v = remember(i, k, v)
        cache.append((k, v))
        causal = jnp.arange(k.shape[2]) <= positions[:, None]
        weights = jax.nn.softmax(jnp.where(causal, q @ k.mT / HEAD_WIDTH**0.5, -jnp.inf))
        x += dense(f"h.{i}.attn.c_proj", (weights @ v).swapaxes(1, 2).reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x)))
        x += dense(f"h.{i}.mlp.c_proj", hidden)
    return norm("ln_f", x[:, -1]) @ params["wte.weight"].T, cache


def prefill(params: Params, ids: jax.Array) -> tuple[jax.Array, Cache]:
    return forward(params, ids, 0, lambda _, k, v: (k, v))


def decode(params: Params, token: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    def append(layer: int, *new: jax.Array) -> list[jax.Array]:
        return [jnp.concatenate(pair, 2) for pair in zip(cache[layer], new, strict=True)]

    return forward(params, token, cache[0][0].shape[2], append)
