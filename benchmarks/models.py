"""SmolLM2-135M and DINOv2-small with their real weights, in plain JAX with no padding masks."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Params = dict[str, Any]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATCH = 14


def download(repository: str) -> Params:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    return {name: np.asarray(x, np.float32) for name, x in weights.items()}


def smollm_params() -> Params:
    return download(SMOLLM)


def smollm_weights(params: Params, kind: str) -> Params:
    """Its matrices as "float32", "bfloat16", "int8" with a scale a row, or "int8 blocks"."""

    def narrowed(w: Any) -> Any:
        if w.ndim == 1 or "int8" not in kind:
            return w if w.ndim == 1 else w.astype(jnp.dtype(kind))
        blocks = w.reshape(len(w), -1, 32 if "blocks" in kind else w.shape[1])
        scales = abs(blocks).max(-1, keepdims=True) / 127
        return np.rint(blocks / scales).astype(np.int8), scales

    return {name: narrowed(w) for name, w in params.items()}


def _widened(w: Any) -> jax.Array:
    if not isinstance(w, tuple):
        return jnp.asarray(w).astype(jnp.float32)
    return (w[0].astype(jnp.float32) * w[1]).reshape(len(w[0]), -1)


def smollm_step(p: Params, ids: jax.Array, cache: Any = None) -> tuple[jax.Array, Any]:
    """The logits of the token that follows each prompt, and each layer's keys and values."""

    def norm(name: str, x: jax.Array) -> jax.Array:
        scale = jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * scale * p[f"model.{name}.weight"]

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ _widened(p[f"model.{name}_proj.weight"]).T

    def rotate(x: jax.Array) -> jax.Array:
        first, second = x[..., :32], x[..., 32:]
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    words = _widened(p["model.embed_tokens.weight"])
    positions = jnp.arange(ids.shape[1]) + (cache[0][0].shape[1] if cache else 0)
    angles = positions[:, None, None] * 1e5 ** -(jnp.arange(32) / 32)
    x, cos, sin, kept = words[ids], jnp.cos(angles), jnp.sin(angles), []
    for i, layer in enumerate(f"layers.{i}" for i in range(30)):
        y = norm(f"{layer}.input_layernorm", x)
        q, k, v = (dense(f"{layer}.self_attn.{n}", y).reshape(*ids.shape, -1, 64) for n in "qkv")
        k = rotate(k)
        if cache:
            k, v = (jnp.concatenate(pair, 1) for pair in zip(cache[i], (k, v), strict=True))
        kept.append((k, v))
        mixed = jax.nn.dot_product_attention(rotate(q), k, v, is_causal=not cache)
        x += dense(f"{layer}.self_attn.o", mixed.reshape(x.shape))
        y = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = dense(f"{layer}.mlp.gate", y), dense(f"{layer}.mlp.up", y)
        x += dense(f"{layer}.mlp.down", jax.nn.silu(gate) * up)
    return norm("norm", x[:, -1]) @ words.T, kept


def smollm(p: Params, ids: jax.Array) -> jax.Array:
    return smollm_step(p, ids)[0]


def dino_params() -> Params:
    return download("facebook/dinov2-small")


def dino(p: Params, image: jax.Array) -> jax.Array:
    """The embedding of an image whose sides are multiples of 14, up to 518.

    Each patch takes the nearest of the 37 x 37 position embeddings.
    """

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-6) * p[f"{name}.weight"] + p[f"{name}.bias"]

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]

    rows, columns = image.shape[0] // PATCH, image.shape[1] // PATCH
    patches = image.reshape(rows, PATCH, columns, PATCH, 3)
    projection = "embeddings.patch_embeddings.projection"
    x = jnp.einsum("rycxk,ekyx->rce", patches, p[f"{projection}.weight"]) + p[f"{projection}.bias"]
    positions = jnp.asarray(p["embeddings.position_embeddings"])[0]
    down, across = ((2 * jnp.arange(n) + 1) * 37 // (2 * n) for n in (rows, columns))
    x += positions[1 + 37 * down[:, None] + across]
    x = jnp.concatenate([p["embeddings.cls_token"][0] + positions[0], x.reshape(-1, 384)])
    for layer in (f"encoder.layer.{i}" for i in range(12)):
        y, names = norm(f"{layer}.norm1", x), ("query", "key", "value")
        q, k, v = (dense(f"{layer}.attention.attention.{n}", y).reshape(-1, 6, 64) for n in names)
        mixed = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
        x += dense(f"{layer}.attention.output.dense", mixed) * p[f"{layer}.layer_scale1.lambda1"]
        hidden = jax.nn.gelu(dense(f"{layer}.mlp.fc1", norm(f"{layer}.norm2", x)), False)
        x += dense(f"{layer}.mlp.fc2", hidden) * p[f"{layer}.layer_scale2.lambda1"]
    return norm("layernorm", x[0])
