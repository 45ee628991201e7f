"""`examples.minilm.model` in PyTorch, for the `torch.compile` peer."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

HEADS = 12


def load() -> dict[str, Any]:
    return load_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))


def embed(w: dict[str, Any], ids: torch.Tensor) -> torch.Tensor:
    def dense(name: str, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        parts = (w[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return F.layer_norm(x, x.shape[-1:], *parts, 1e-12)

    words, places, kinds = (
        w[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = norm("embeddings", F.embedding(ids, words) + places[: ids.shape[1]] + kinds[0])
    for layer in (f"encoder.layer.{i}" for i in range(6)):
        q, k, v = (
            dense(f"{layer}.attention.self.{name}", x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", mixed))
        hidden = F.gelu(dense(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    return F.normalize(x.mean(1), dim=-1)
