"""The ways to serve MiniLM that `benchmarks.serving` compares. Each imports only what it needs."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

Server = Callable[[Any], Any]


@dataclasses.dataclass
class Whole:
    """A peer that is given all requests at once."""

    serve: Server


def _params() -> Any:
    import jax

    from examples.minilm import model

    return jax.device_put(model.load_params())


def polyshape(folder: str, name: str = "plain", **options: Any) -> Server:
    import polyshape as ps

    return ps.load(os.path.join(folder, name), **options)


def polyshape_map(folder: str) -> Whole:
    model: Any = polyshape(folder)
    return Whole(lambda requests: model.map([(ids,) for ids in requests]))


def per_shape_jit(_: str) -> Server:
    import jax

    from examples.minilm import model

    return functools.partial(jax.jit(model.embed), _params())


def jax_export(_: str) -> Server:
    import jax

    from examples.minilm import model

    params = _params()
    shape = jax.export.symbolic_shape("batch, seq", constraints=[f"seq <= {model.MAX_TOKENS}"])
    exported = jax.export.export(jax.jit(model.embed))(
        params, jax.ShapeDtypeStruct(shape, np.int32)
    )
    return functools.partial(jax.jit(exported.call), params)


def by_hand(_: str) -> Server:
    import jax
    import jax.numpy as jnp

    import polyshape as ps
    from examples.minilm import model

    @jax.jit
    def masked(params: Any, ids: Any, length: Any) -> Any:
        real = jnp.arange(ids.shape[1]) < length
        x = model.encode(params, ids, lambda scores: jax.nn.softmax(jnp.where(real, scores, -1e30)))
        pooled = jnp.where(real[:, None], x, 0).sum(axis=1) / length
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)

    params, bucket = _params(), ps.buckets.power_of_two()

    def serve(ids: Any) -> Any:
        padded = np.zeros([bucket(size) for size in ids.shape], np.int32)
        padded[: ids.shape[0], : ids.shape[1]] = ids
        return np.asarray(masked(params, padded, np.int32(ids.shape[1])))[: ids.shape[0]]

    return serve


def _onnx_session() -> Callable[[Any, Any], Any]:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def embed(ids: Any, mask: Any) -> Any:
        ids = ids.astype(np.int64)
        feed = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": 0 * ids,
        }
        pooled = (mask[:, None].astype(np.float32) @ session.run(None, feed)[0])[:, 0]
        return pooled / np.linalg.norm(pooled, axis=-1, keepdims=True)

    return embed


def onnx_runtime(_: str) -> Server:
    embed = _onnx_session()
    return lambda ids: embed(ids, np.ones_like(ids))


def onnx_sorted(_: str) -> Whole:
    """Sorts all sentences by length, and pads each batch of 32 to its longest."""
    embed = _onnx_session()

    def serve(requests: Any) -> Any:
        rows = [row for ids in requests for row in ids]
        order, results = np.argsort([len(row) for row in rows]), {}
        for batch in np.split(order, range(32, len(rows), 32)):
            mask = np.arange(len(rows[batch[-1]])) < np.array([[len(rows[i])] for i in batch])
            ids = np.zeros(mask.shape, np.int32)
            ids[mask] = np.concatenate([rows[i] for i in batch])
            results.update(zip(batch, embed(ids, mask), strict=True))
        return [np.stack([results[i] for i in range(len(rows))])]

    return Whole(serve)


def torch_compile(folder: str) -> Server:
    import torch

    from benchmarks import torch_minilm

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(
        folder, "inductor"
    )  # So that cold is cold.
    weights, embed = torch_minilm.load(), torch.compile(torch_minilm.embed, dynamic=True)
    return torch.no_grad()(lambda ids: embed(weights, torch.from_numpy(ids)).numpy())


PEERS: dict[str, Callable[[str], Any]] = {
    "polyshape, precompiled": functools.partial(polyshape, name="precompiled"),
    "polyshape": polyshape,
    "polyshape, promote=False": functools.partial(polyshape, promote=False),
    "polyshape, map": polyshape_map,
    "polyshape, kernels=False": functools.partial(polyshape, kernels=False),
    "by hand, powers of two": by_hand,
    "jax.jit": per_shape_jit,
    "jax.export": jax_export,
    "ONNX Runtime": onnx_runtime,
    "ONNX Runtime, sorted batches": onnx_sorted,
    "torch.compile": torch_compile,
}
# The peers that are left out unless this package is installed.
OPTIONAL = {
    "ONNX Runtime": "onnxruntime",
    "ONNX Runtime, sorted batches": "onnxruntime",
    "torch.compile": "torch",
}
