"""SmolLM2-135M-Instruct as one step function. Its cache grows by concatenation."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, KEY_HEADS, HEAD_WIDTH, MAX_TOKENS = 30, 3, 64, 8192
Params = dict[str, Any]
# For each layer, its keys and its values, as (1, tokens, heads, width).
Cache = list[tuple[jax.Array, jax.Array]]


def load_params() -> Params:
    """The matrices stay in bfloat16, as they are in the file."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(REPOSITORY, "model.safetensors"))


def empty_cache() -> Cache:
    entry = np.zeros((1, 0, KEY_HEADS, HEAD_WIDTH), np.float32)
    return [(entry, entry)] * LAYERS


def step(params: Params, tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    """The logits after each of the new tokens, and the cache with them."""

    def weight(name: str) -> jax.Array:
        return params[f"model.{name}.weight"].astype(jnp.float32)

    def norm(name: str, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight(name)

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weight(f"{name}_proj").T

    def rotate(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    past, new = cache[0][0].shape[1], tokens.shape[1]
    positions = past + jnp.arange(new)
    is_seen = jnp.arange(past + new) <= positions[:, None]
    angles = positions[:, None, None] * 1e5 ** -(jnp.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    words = weight("embed_tokens")
    x, cos, sin, kept = words[tokens], jnp.cos(angles), jnp.sin(angles), []
    for i, (keys, values) in enumerate(cache):
        layer = f"layers.{i}"
        y = norm(f"{layer}.input_layernorm", x)
        q, k, v = (
            dense(f"{layer}.self_attn.{name}", y).reshape(1, new, -1, HEAD_WIDTH) for name in "qkv"
        )
        kept.append((jnp.concatenate([keys, rotate(k)], 1), jnp.concatenate([values, v], 1)))
        mixed = jax.nn.dot_product_attention(rotate(q), *kept[-1], mask=is_seen[None, None])
        x += dense(f"{layer}.self_attn.o", mixed.reshape(x.shape))
        y = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = dense(f"{layer}.mlp.gate", y), dense(f"{layer}.mlp.up", y)
        x += dense(f"{layer}.mlp.down", jax.nn.silu(gate) * up)
    return norm("norm", x) @ words.T, kept
