"""Convolutional models over free sizes, beside ONNX Runtime: `python -m benchmarks.convolutions`.

Arguments, such as `resnet18`, pick models. Each is exported with the defaults, with its channels
last and first. The error is relative to the largest result.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import polyshape as ps
from benchmarks.layers import InJax, InOnnx, Params
from benchmarks.models import download
from benchmarks.timing import medians

# For each stage of MobileNetV2: the expansion, the channels, the blocks and the first one's stride.
_MOBILE = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
_MOBILE += [(6, 160, 3, 2), (6, 320, 1, 1)]


def conv_norm(n: Any, conv: str, norm: str, x: Any, stride: int = 1, groups: int = 1) -> Any:
    half = n.params[f"{conv}.weight"].shape[-1] // 2
    return n.batch_norm(norm, n.conv(conv, x, stride, (half, half), groups))


def resnet(n: Any, x: Any) -> Any:
    x = n.max_pool(n.relu(conv_norm(n, "conv1", "bn1", x, 2)))
    for block in sorted({key[:8] for key in n.params if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        y, count = x, 3 if f"{block}.conv3.weight" in n.params else 2
        for i in range(1, count + 1):
            y = conv_norm(
                n, f"{block}.conv{i}", f"{block}.bn{i}", y, stride if i == count - 1 else 1
            )
            y = n.relu(y) if i < count else y
        if f"{block}.downsample.0.weight" in n.params:
            x = conv_norm(n, f"{block}.downsample.0", f"{block}.downsample.1", x, stride)
        x = n.relu(n.add(x, y))
    return n.dense("fc", n.average(x))


def _mobile_blocks() -> Iterator[list[tuple[int, int, int, int, int]]]:
    """For each convolution of each block: its inputs, outputs, taps, stride and groups."""
    yield [(3, inputs := 32, 3, 2, 1)]
    for expansion, outputs, count, stride in _MOBILE:
        for i in range(count):
            wide = inputs * expansion
            expanding = [(inputs, wide, 1, 1, 1)] if expansion > 1 else []
            yield [*expanding, (wide, wide, 3, 1 if i else stride, wide), (wide, outputs, 1, 1, 1)]
            inputs = outputs
    yield [(inputs, 1280, 1, 1, 1)]


def mobile_params() -> Params:
    rng = np.random.default_rng(0)
    params = {"fc.weight": rng.normal(0, 0.03, (1000, 1280)), "fc.bias": rng.normal(size=1000)}
    for i, block in enumerate(_mobile_blocks()):
        for j, (inputs, outputs, taps, _, groups) in enumerate(block):
            weight = rng.normal(size=(outputs, inputs // groups, taps, taps))
            params[f"conv{i}.{j}.weight"] = weight / weight[0].size ** 0.5
            for key, mean in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
                params[f"bn{i}.{j}.{key}"] = rng.normal(mean, 0.1, outputs)
    return jax.tree.map(np.float32, params)


def mobilenet(n: Any, x: Any) -> Any:
    for i, block in enumerate(_mobile_blocks()):
        y = x
        for j, (*_, stride, groups) in enumerate(block):
            y = conv_norm(n, f"conv{i}.{j}", f"bn{i}.{j}", y, stride, groups)
            y = n.relu6(y) if j == 0 or j < len(block) - 1 else y
        x = n.add(x, y) if block[0][0] == block[-1][1] else y
    return n.dense("fc", n.average(x))


def wav2vec2_params() -> Params:
    found = download("facebook/wav2vec2-base-960h")
    params = {name.removeprefix("wav2vec2."): x for name, x in found.items()}
    length, direction = (params.pop(f"encoder.pos_conv_embed.conv.weight_{key}") for key in "gv")
    weight = direction * length / np.linalg.norm(direction, axis=(0, 1))
    return params | {"encoder.pos_conv_embed.conv.weight": weight}


def wav2vec2(n: Any, x: Any) -> Any:
    for i, stride in enumerate((5, 2, 2, 2, 2, 2, 2)):
        name = f"feature_extractor.conv_layers.{i}"
        x = n.conv(f"{name}.conv", x, stride, (0, 0))
        x = n.gelu(x if i else n.norm_over_time(f"{name}.layer_norm", x))
    x = n.layer_norm("feature_projection.layer_norm", n.swapped(x))
    x = n.dense("feature_projection.projection", x)
    positions = n.gelu(n.conv("encoder.pos_conv_embed.conv", n.swapped(x), 1, (64, 63), 16))
    x = n.layer_norm("encoder.layer_norm", n.add(x, n.swapped(positions)))
    for name in (f"encoder.layers.{i}" for i in range(12)):
        mixed = n.attention(*(n.dense(f"{name}.attention.{key}_proj", x) for key in "qkv"), 12)
        x = n.layer_norm(
            f"{name}.layer_norm", n.add(x, n.dense(f"{name}.attention.out_proj", mixed))
        )
        hidden = n.gelu(n.dense(f"{name}.feed_forward.intermediate_dense", x))
        x = n.add(x, n.dense(f"{name}.feed_forward.output_dense", hidden))
        x = n.layer_norm(f"{name}.final_layer_norm", x)
    return n.dense("lm_head", x)


# The model, its weights, its inputs' channels, and for `Generator.integers`, the other sizes.
MODELS: dict[str, tuple[Callable[..., Any], Callable[[], Params], int, Any]] = {
    "resnet18": (resnet, lambda: download("timm/resnet18.a1_in1k"), 3, (128, 321, (16, 2))),
    "resnet50": (resnet, lambda: download("timm/resnet50.a1_in1k"), 3, (128, 321, (16, 2))),
    "mobilenet": (mobilenet, mobile_params, 3, (128, 321, (16, 2))),
    "wav2vec2": (wav2vec2, wav2vec2_params, 1, (16_000, 128_000, (6, 1))),
}


def exported(model: Callable[..., Any], params: Params, x: Any, is_first: bool) -> ps.Model:
    axes = [axis for axis in range(1, x.ndim) if axis != (1 if is_first else x.ndim - 1)]
    return ps.export(
        lambda p, x: model(InJax(p, is_first), x), x, dynamic_axes=(axes,), params=params
    )


def main() -> None:
    print("| | ONNX Runtime | channels last | first | compiles | error |\n" + "|---" * 6 + "|")
    for name in sys.argv[1:] or MODELS:
        model, load, channels, sizes = MODELS[name]
        rng, params = np.random.default_rng(0), load()
        firsts = [rng.normal(size=(1, channels, *s)).astype("f") for s in rng.integers(*sizes)]
        lasts = [np.moveaxis(x, 1, -1).copy() for x in firsts]
        peer = InOnnx(params).session(model, [1, channels, *"hw"[: firsts[0].ndim - 2]])
        ours = [exported(model, params, xs[0], xs is firsts) for xs in (lasts, firsts)]
        times, error = np.zeros(3), 0.0
        for first, last in zip(firsts, lasts, strict=True):
            sides = [*map(functools.partial, (peer, *ours), (first, last, first))]
            expected, *results = (side() for side in sides)
            error = max(error, abs(results - expected).max() / abs(expected).max())
            times += medians(*sides, rounds=5)
        print(
            f"| {name} | {1e3 * times[0] / len(firsts):.1f} ms | {times[1] / times[0]:.2f} "
            f"| {times[2] / times[0]:.2f} | {max(m.stats.compiles for m in ours)} | {error:.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
