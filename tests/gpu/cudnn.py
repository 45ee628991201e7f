"""Stands in for cuDNN's fused attention on a CPU, and lists the ways in which models call it."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir

from tests.harness import floats


def _weights(q, k, bias, lengths, scale, mask_type, variadic_args, sliding_window_length, **_):
    """Scores as (batch, heads, queries, keys), and where they count."""
    scores = scale * jnp.einsum("btnh,bsnh->bnts", q, k)
    scores += bias if variadic_args[0] else 0
    batch, _, t, s = (jax.lax.broadcasted_iota(np.int32, scores.shape, i) for i in range(4))
    counts = jnp.ones(scores.shape, bool)
    if "PADDING" in mask_type.name:
        counts &= (t < lengths[0][batch]) & (s < lengths[1][batch])
    if "CAUSAL" in mask_type.name:
        counts &= s <= t
    if sliding_window_length:
        counts &= (s <= t) & (s > t - sliding_window_length)
    return scores, counts


def _wide(q, k, v, *rest):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    return [x.astype(np.float32) for x in (q, k, v, *rest)]


def _forward(q, k, v, bias, *rest, is_training, **params):
    """As in a kernel that reads whole tiles, a weight of 0 does not keep a NaN out."""
    dtype, (q, k, v, bias) = q.dtype, _wide(q, k, v, bias)
    scores, counts = _weights(q, k, bias, rest, **params)
    sums = jax.nn.logsumexp(jnp.where(counts, scores, -np.inf), -1)
    weights = jnp.where(counts, jnp.exp(scores - sums[..., None]), 0)
    out = jnp.einsum("bnts,bsnh->btnh", weights, v).astype(dtype)
    return [out, sums] if is_training else [out]


def _backward(query, key, value, given_bias, *rest, **params):
    q, k, v, bias, sums, out, back = _wide(query, key, value, given_bias, *rest[6:9])
    scores, counts = _weights(q, k, bias, rest, **params)
    weights = jnp.where(counts, jnp.exp(scores - sums[..., None]), 0)
    mean = jnp.einsum("btnh,btnh->bnt", out, back)[..., None]
    slopes = weights * (jnp.einsum("btnh,bsnh->bnts", back, v) - mean)

    def shared(x):
        return x.reshape(*key.shape[:3], q.shape[2] // key.shape[2], x.shape[3]).sum(3)

    found = [
        params["scale"] * jnp.einsum("bnts,bsnh->btnh", slopes, k),
        shared(params["scale"] * jnp.einsum("bnts,btnh->bsnh", slopes, q)),
        shared(jnp.einsum("bnts,btnh->bsnh", weights, back)),
    ]
    if params["variadic_args"][1]:
        found.append(slopes.sum([i for i in (0, 1) if bias.shape[i] == 1], keepdims=True))
    return [x.astype(query.dtype) for x in found]


mlir.register_lowering(fused._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(fused._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")


@contextlib.contextmanager
def installed():
    with mock.patch.object(fused, "check_cudnn_version", lambda: 91200):
        yield


def attend(q, memory, way, implementation="cudnn"):
    """`memory` has half as many heads."""
    q, k, v = (x.astype(np.float16) for x in (q, memory, jnp.cos(memory)))
    if implementation == "xla":  # A CPU has no such product of float16.
        q, k, v = (x.astype(np.float32) for x in (q, k, v))
    ahead = jnp.arange(k.shape[1]) - jnp.arange(q.shape[1])[:, None]
    options = {
        "plain": lambda: {},
        "causal": lambda: {"is_causal": True},
        "window": lambda: {"is_causal": True, "local_window_size": (5, 0)},
        "lengths": lambda: {"key_value_seq_lengths": 1 + jnp.arange(len(q)) % k.shape[1]},
        "bias": lambda: {"bias": (ahead[None, None] * memory.mean()).astype(np.float16)},
        "mask": lambda: {"mask": (ahead % 3 != 1)[None, None]},
    }[way]()
    out = jax.nn.dot_product_attention(q, k, v, implementation=implementation, **options)
    return out.astype(np.float32)


def with_gradient(q, memory, **options):
    out, pull = jax.vjp(functools.partial(attend, **options), q, memory)
    return out, pull(jnp.sin(out))


WAYS = "plain", "causal", "window", "lengths", "bias", "mask"
# JAX differentiates it at even lengths only.
AXES = "batch, 2*t, 4, 8", "batch, 2*s, 2, 8"


def arguments(batch, queries, keys):
    return floats(batch, queries, 4, 8), floats(batch, keys, 2, 8)
