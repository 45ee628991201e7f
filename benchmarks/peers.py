"""The ways to serve MiniLM that `benchmarks.serving` compares. Each imports only what it needs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Server = Callable[[Any], Any]


def _policy(name: str) -> Any:
    import polyshape as ps

    return getattr(ps.buckets, name)()


def _params() -> Any:
    import jax

    from examples.minilm import model

    return jax.device_put(model.load_params())


def polyshape(policy: str, artifact: str) -> Server:
    import polyshape as ps

    return ps.load(artifact, buckets=_policy(policy))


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


def by_hand(policy: str, _: str) -> Server:
    import jax
    import jax.numpy as jnp

    from examples.minilm import model

    @jax.jit
    def masked(params: Any, ids: Any, length: Any) -> Any:
        real = jnp.arange(ids.shape[1]) < length
        x = model.encode(params, ids, lambda scores: jax.nn.softmax(jnp.where(real, scores, -1e30)))
        pooled = jnp.where(real[:, None], x, 0).sum(axis=1) / length
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)

    params, bucket = _params(), _policy(policy)

    def serve(ids: Any) -> Any:
        padded = np.zeros([bucket(size) for size in ids.shape], np.int32)
        padded[: ids.shape[0], : ids.shape[1]] = ids
        return np.asarray(masked(params, padded, np.int32(ids.shape[1])))[: ids.shape[0]]

    return serve


def onnx_runtime(_: str) -> Server:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def serve(ids: Any) -> Any:
        ids = ids.astype(np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        pooled = session.run(None, feed)[0].mean(axis=1)
        return pooled / np.linalg.norm(pooled, axis=-1, keepdims=True)

    return serve


PEERS: dict[str, Callable[[str], Server]] = {
    "polyshape, powers of two": functools.partial(polyshape, "power_of_two"),
    "polyshape, two-bit": functools.partial(polyshape, "two_bit"),
    "by hand, powers of two": functools.partial(by_hand, "power_of_two"),
    "by hand, two-bit": functools.partial(by_hand, "two_bit"),
    "jax.jit": per_shape_jit,
    "jax.export": jax_export,
    "ONNX Runtime": onnx_runtime,
}
