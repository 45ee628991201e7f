"""Ways to write a product with narrow weights. The numbers are such that each sum is exact."""

import jax.numpy as jnp
import numpy as np

from tests.kernels.schedules import whole

BF16, F16, F32, I8, U8 = jnp.bfloat16, np.float16, np.float32, np.int8, np.uint8
# More than one run of terms, and some columns past the last panel.
K, N = 416, 96 + 5
BLOCKS = K // 32


def _blocks(x, q, s, z=None):
    q = q.reshape(N, BLOCKS, 32).astype(F32)
    return x @ ((q if z is None else q - z[..., None]) * s[..., None]).reshape(N, K).T


# The function, the shape and type of its weights, and those of its scales and zero points.
CODINGS = {
    "bfloat16": (lambda x, w: x @ w.astype(F32), [(K, N, BF16)]),
    "bfloat16, transposed and promoted": (lambda x, w: x @ w.T, [(N, K, BF16)]),
    "float16": (lambda x, w: x @ w.T.astype(F32), [(N, K, F16)]),
    "float16 throughout": (lambda x, w: x.astype(F16) @ w, [(K, N, F16)]),
    "float32, narrowed": (lambda x, w: x.astype(BF16) @ (w.astype(BF16)), [(K, N, F32)]),
    "int8, scaled after": (lambda x, q, s: (x @ q) * s, [(K, N, I8), (N, F32)]),
    "int8, one scale": (lambda x, q: x @ (q.astype(F32) / 64), [(K, N, I8)]),
    "int8 by column": (lambda x, q, s: x @ (s * q.astype(F32)), [(K, N, I8), (N, F32)]),
    "int8 by row": (lambda x, q, s: x @ (q * s), [(K, N, I8), (K, 1, F32)]),
    "int8 by block": (_blocks, [(N, K, I8), (N, BLOCKS, F16)]),
    "int8, a zero point for each block": (_blocks, [(N, K, I8), (N, BLOCKS, F32), (N, BLOCKS, I8)]),
    "int8, stored in blocks": (
        lambda x, q, s: x @ (q * s).reshape(K, N),
        [(BLOCKS, 32, N, I8), (BLOCKS, 1, N, F32)],
    ),
    "int8, blocks along the columns": (
        lambda x, q, s: x[:, :N] @ (q * jnp.repeat(s, 32, 1)),
        [(N, K, I8), (N, BLOCKS, F32)],
    ),
    "uint8 with an offset": (lambda x, q, s, b: x @ (q * s + b), [(K, N, U8), (N, F32), (N, F32)]),
    "uint8, shifted as integers": (
        lambda x, q, s, z: x @ ((q.astype(np.int32) - z).astype(F32) * s),
        [(K, N, U8), (N, F32), (N, U8)],
    ),
    "uint8, shifted after": (
        lambda x, q, s: (x @ q.astype(F32) - 128 * x.sum(1, keepdims=True)) * s,
        [(K, N, U8), (N, F32)],
    ),
    "int8 in a bfloat16 model": (
        lambda x, q, s: x.astype(BF16) @ (q.astype(BF16) * (7 * s)),
        [(K, N, I8), (N, BF16)],
    ),
}


def coded(name):
    """A function of parameters and rows, the parameters, and calls with few and with many rows."""
    fn, ((*shape, dtype), *others) = CODINGS[name]
    params = [whole(*shape, dtype=dtype, most=300 if dtype == F32 else 127)]
    for i, (*shape, dtype) in enumerate(others):
        params.append(
            whole(*shape, dtype=dtype, most=9) if i else (2 ** whole(*shape, most=2)).astype(dtype)
        )
    calls = [(whole(rows, K),) for rows in (1, 2, 3, 13, 55)]
    return lambda params, x: fn(x, *params), params, calls
