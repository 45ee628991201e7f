"""sentence-transformers/all-MiniLM-L6-v2 in plain JAX, with no attention mask anywhere."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
HEADS = 12
MAX_TOKENS = 512

Params = dict[str, Any]


def load_params() -> Params:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    flat = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))

    def pair(name: str) -> Params:
        return {"weight": flat[f"{name}.weight"].T.copy(), "bias": flat[f"{name}.bias"]}

    parts = {
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "mix": "attention.output.dense",
        "norm1": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "norm2": "output.LayerNorm",
    }
    return {
        "words": flat["embeddings.word_embeddings.weight"],
        "positions": flat["embeddings.position_embeddings.weight"],
        "segment": flat["embeddings.token_type_embeddings.weight"][0],
        "norm": pair("embeddings.LayerNorm"),
        "layers": [
            {part: pair(f"encoder.layer.{i}.{name}") for part, name in parts.items()}
            for i in range(6)
        ],
    }


def dense(p: Params, x: jax.Array) -> jax.Array:
    return x @ p["weight"] + p["bias"]


def layer_norm(p: Params, x: jax.Array) -> jax.Array:
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-12) * p["weight"] + p["bias"]


def encode(params: Params, ids: jax.Array, softmax: Any = jax.nn.softmax) -> jax.Array:
    """One vector per token."""
    batch, seq = ids.shape
    x = jnp.asarray(params["words"])[ids] + params["positions"][:seq] + params["segment"]
    x = layer_norm(params["norm"], x)
    for p in params["layers"]:
        q, k, v = (dense(p[n], x).reshape(batch, seq, HEADS, -1) for n in ("query", "key", "value"))
        weights = softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
        x = layer_norm(p["norm1"], x + dense(p["mix"], mixed))
        hidden = jax.nn.gelu(dense(p["up"], x), approximate=False)
        x = layer_norm(p["norm2"], x + dense(p["down"], hidden))
    return x


def embed(params: Params, ids: jax.Array) -> jax.Array:
    """One unit vector per sentence."""
    pooled = encode(params, ids).mean(axis=1)
    return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)
