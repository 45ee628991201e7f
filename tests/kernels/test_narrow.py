"""Weights in bfloat16, float16 and int8, and models that compute in a narrow type."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from polyshape._model import method_of
from polyshape.runtime.arrays.weights import Packed
from tests.harness import assert_same, check, floats, ids, kernels_for_anything
from tests.kernels.narrow import CODINGS, K, N, coded
from tests.kernels.schedules import left_to_xla, schedules, variant_of, whole

BF16, F16 = jnp.bfloat16, jnp.float16


def exported(fn, example, params, **options):
    """The model, and the largest array that XLA computes for it."""
    options = {"dynamic_axes": ([0],), "buckets": [64], **options}
    with kernels_for_anything(), schedules() as made:
        model = ps.export(fn, example, params=params, **options)
    results = (x.aval.shape for eqn in left_to_xla(made[0]) for x in eqn.outvars)
    static = (shape for shape in results if all(isinstance(size, int) for size in shape))
    return model, max(map(np.prod, static), default=0)


@pytest.mark.parametrize("name", CODINGS)
def test_weights_stay_narrow_and_are_packed(name, reloaded):
    fn, params, calls = coded(name)
    model, largest = exported(fn, calls[0][0], params)
    assert largest <= K * N // 32 and list(variant_of(model).packed) == [0]
    model = reloaded(model)
    check(model, functools.partial(fn, params), calls, compiles=1)
    held = method_of(model).weights.params[0]
    assert isinstance(held, Packed) and held.array.nbytes == params[0].nbytes


def test_lanes_and_plain_xla_give_the_same(reloaded):
    fn, params, calls = coded("int8, a zero point for each block")
    model, _ = exported(fn, calls[0][0], params)
    expected = [jax.jit(fn)(params, *call) for call in calls]
    assert_same(model.map(calls), expected)
    check(reloaded(model, kernels=False), functools.partial(fn, params), calls, compiles=1)


WRAPS = {
    "a difference in int8": lambda q: (q - np.int8(100)).astype("f"),
    "a difference in int32": lambda q: (q - np.full(N, -(2**31), np.int32)).astype("f"),
    "a product in int16": lambda q: (q.astype(np.int16) * 1000).astype("f"),
    "from int32 to int8": lambda q: (q.astype(np.int32) - 100).astype(np.int8).astype("f"),
    "from int8 to uint8": lambda q: q.astype(np.uint8).astype("f"),
}


@pytest.mark.parametrize("name", WRAPS)
def test_integers_that_wrap_around_are_not_taken_for_floats(name):
    def fn(q, x):
        return x @ WRAPS[name](q)

    q, x = whole(K, N, dtype=np.int8, most=127), np.eye(3, K, dtype="f")
    check(exported(fn, x, q)[0], functools.partial(fn, q), [(x,)], compiles=1)


TABLES = {
    "float32": (np.float32, lambda t, s: t),
    "bfloat16": (BF16, lambda t, s: t.astype("f")),
    "int8 by row": (np.int8, lambda t, s: t * s[:, :1]),
    "int8 by block": (np.int8, lambda t, s: t * jnp.repeat(s, 32, 1)),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_tied_embedding_is_held_once(name, reloaded):
    dtype, decode = TABLES[name]

    def fn(params, tokens):
        table = decode(*params)
        clamped, filled = table[tokens], jnp.take(table, tokens, 0)
        return clamped, filled, jnp.maximum(clamped, 0) @ table.T

    params = jax.device_put([whole(50, 64, dtype=dtype), 2 ** whole(50, 2)])
    calls = [(ids(1),), (np.int32([0, 15, 16, 47, 48, 49, 50, -1, -50, -51, 2**31 - 1]),)]
    model, largest = exported(fn, ids(3), params)
    assert largest <= 100 and list(variant_of(model).packed) == [0]
    model = reloaded(model)
    check(model, functools.partial(fn, params), calls, compiles=1)
    assert_same(model.map(calls), [model(*call) for call in calls])
    assert "plain" not in vars(method_of(model).weights.params[0])


def test_a_row_that_is_looked_up_equals_that_row_of_the_table():
    def fn(params, tokens):
        table = params[0].astype("f") / 127 * params[1]
        return (table[tokens][:, None] == table).all(-1).sum(1), jnp.tanh(table[tokens] @ table.T)

    params = jax.device_put([whole(50, 64, dtype=np.int8, most=127), floats(50, 1) / 9])
    check(exported(fn, ids(3), params)[0], functools.partial(fn, params), [(ids(9),)], compiles=1)


def test_a_lookup_of_bytes_before_their_scales():
    def fn(params, tokens):
        q, s = params
        return q[tokens], (q[tokens] * s[tokens, None]) @ q.T * s

    params = jax.device_put([whole(50, 64, dtype=np.int8, most=127), 2 ** whole(50, most=1)])
    model, _ = exported(fn, ids(3), params)
    assert list(variant_of(model).packed) == [0]
    check(model, functools.partial(fn, params), [(ids(9),)], compiles=1)


def test_narrow_weights_that_are_stacked_for_a_scan():
    def fn(params, x):
        return lax.scan(lambda x, p: (jnp.clip(x @ (p[0] * p[1]), -2, 2), None), x, params)[0]

    params = whole(3, 48, 48, dtype=np.int8), 2 ** whole(3, 48, most=1)
    model, largest = exported(fn, whole(2, 48), params)
    assert largest < 48 * 48 and list(variant_of(model).packed) == [0]
    check(model, functools.partial(fn, params), [(whole(1, 48),), (whole(9, 48),)], compiles=1)


def block(p, x):
    wide = x.astype("f")
    x = (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)
    q, k, v = (x @ w for w in p)
    mixed = jax.nn.softmax(q @ k.T / 8) @ v
    return x + jax.nn.silu(mixed) * v


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_model_that_is_narrow_throughout_is_as_accurate_as_under_jit(dtype):
    params = [((floats(64, 64, seed=i) - 0.5) / 8).astype(dtype) for i in range(3)]
    x = floats(37, 64).astype(dtype)
    with kernels_for_anything(), schedules() as made:
        model = ps.export(block, x, dynamic_axes=([0],), params=params)
    assert not {"dot_general", "exp", "reduce_sum"} & {
        e.primitive.name for e in left_to_xla(made[0])
    }
    exact = block(*jax.tree.map(np.float32, (params, x)))
    ours, theirs = model(x), jax.jit(block)(params, x)
    assert ours.dtype == dtype
    errors = [abs(np.float32(y) - exact) for y in (ours, theirs)]
    assert errors[0].mean() < 1.1 * errors[1].mean() and errors[0].max() < 2 * errors[1].max()


def test_logits_that_are_widened_are_rounded_as_under_jit():
    def fn(w, x):
        return (x @ w).astype("f")

    w, x = whole(K, N, dtype=BF16, most=100), whole(5, K, dtype=BF16, most=100)
    check(exported(fn, x, w)[0], functools.partial(fn, w), [(x,)], compiles=1)
