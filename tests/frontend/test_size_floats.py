"""Float arithmetic on a size is Python's under `jax.jit`, so it must be as precise here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from tests.harness import assert_same, check, floats, strategies


def formulas(x):
    n = x.shape[1]
    values = [
        jnp.ceil(0.6 * n),
        1 / (1 - 0.99999**n),
        jnp.floor(n * 48000 / 16000),
        n / 49 // 1,
        jnp.sign(0.1 * n - 3),
        -(n**-0.5) * 2,
        (n - 1) ** 0.5 % 2,
        np.float64(0.1) * n * 10 // 1,
    ]
    return jnp.arange(n) < 0.3 * n + 0 * x, [x[:, 0] * 0 + value for value in values]


CALLS = [(floats(2, n),) for n in (1, 25, 30, 49, 50)]
OPTIONS = {"dynamic_axes": ("b, n",), "buckets": {"b": [2, 16], "n": [64]}}


def test_saved_mapped_and_specialized(reloaded):
    model = reloaded(ps.export(formulas, *CALLS[0], **OPTIONS))
    assert strategies(model) == {"b": "padded", "n": "padded"}
    check(model, formulas, CALLS, compiles=1)
    assert_same(model.map(CALLS), [jax.jit(formulas)(*call) for call in CALLS])
    assert_same(model.specialize(b=2, n=49)(*CALLS[3]), jax.jit(formulas)(*CALLS[3]))


def test_a_float_of_one_size_is_batched():
    def fn(x):
        return x.sum(0) * x.shape[0] ** -0.5

    calls = [(floats(n, 2),) for n in (5, 6, 7)]
    model = ps.export(fn, *calls[0], dynamic_axes=("n, 2",), buckets=[8])
    assert "batched" in model._runner.package.variants[0].programs
    assert_same(model.map(calls), [jax.jit(fn)(*call) for call in calls])


def test_under_ps_jit():
    check(ps.jit(formulas, **OPTIONS), formulas, CALLS, compiles=1)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.uint8])
def test_the_result_is_promoted_as_a_python_float_is(dtype):
    def fn(x):
        return x * (1 / x.shape[0]), x * (np.float64(2) / x.shape[0])

    calls = [(np.arange(n).astype(dtype),) for n in (5, 7)]
    check(ps.export(fn, *calls[0], dynamic_axes=("n",), buckets=[8]), fn, calls, compiles=1)
