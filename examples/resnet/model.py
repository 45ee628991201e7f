"""timm/resnet18.a1_in1k in plain JAX, for images of any size, as (batch, height, width, 3)."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax import lax

Params = dict[str, Any]


def load_params() -> Params:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    flat = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return {
        name: np.ascontiguousarray(value.transpose(2, 3, 1, 0)) if value.ndim == 4 else value
        for name, value in flat.items()
        if value.dtype == np.float32
    }


def conv_norm(params: Params, conv: str, norm: str, x: jax.Array, stride: int) -> jax.Array:
    kernel = params[f"{conv}.weight"]
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    x = lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    scale = params[f"{norm}.weight"] * lax.rsqrt(params[f"{norm}.running_var"] + 1e-5)
    return (x - params[f"{norm}.running_mean"]) * scale + params[f"{norm}.bias"]


def classify(params: Params, images: jax.Array) -> jax.Array:
    """ImageNet logits."""
    x = jax.nn.relu(conv_norm(params, "conv1", "bn1", images, 2))
    edges = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)
    for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        stride = 2 if f"{name}.downsample.0.weight" in params else 1
        y = jax.nn.relu(conv_norm(params, f"{name}.conv1", f"{name}.bn1", x, stride))
        y = conv_norm(params, f"{name}.conv2", f"{name}.bn2", y, 1)
        if stride == 2:
            x = conv_norm(params, f"{name}.downsample.0", f"{name}.downsample.1", x, 2)
        x = jax.nn.relu(x + y)
    return x.mean(axis=(1, 2)) @ params["fc.weight"].T + params["fc.bias"]
