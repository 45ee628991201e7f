"""Ties, extremes and NaN: `jax.jit`'s answer, or proof that it has no one answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from tests.bucketing.op_cases import conv
from tests.harness import assert_same, check, floats

NAN, INF = np.nan, np.inf


def in_one_bucket(fn, axes, calls):
    check(ps.jit(fn, dynamic_axes=axes, buckets=[8], strict=True), fn, calls, compiles=1)


@pytest.mark.parametrize("count", [lambda n: 1, lambda n: (n + 1) // 2], ids=["static", "dynamic"])
def test_the_one_best_of_approx_top_k_is_the_last_of_a_tie(count):
    def fn(x):
        return lax.approx_max_k(x, count(len(x))), lax.approx_min_k(x, count(len(x)))

    rows = [3, 3], [NAN, 1], [1, NAN], [-INF, -INF], [1, 4, 2, 5, 3]
    in_one_bucket(fn, ("n",), [(np.float32(row),) for row in rows])


@pytest.mark.parametrize("scale", [1e37, 1e-33])
def test_an_fft_near_the_ends_of_the_range(scale):
    def fn(x):
        return jnp.fft.fft(x, axis=1)

    x = np.float32([[scale], [1]]) * floats(2, 5)
    ours = ps.jit(fn, dynamic_axes=("2, n",), buckets=[4096])
    for row, expected in zip(ours(x), jax.jit(fn)(x), strict=True):
        assert_same(row, expected)
    assert ours.stats.compiles == 1


@pytest.mark.parametrize("axes", ["n, 2", "5, n"])
def test_an_int64_index_loses_its_upper_half_in_fill_mode(axes, reloaded):
    def fn(x, index):
        numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
        return lax.gather(x, index, numbers, (1, x.shape[1]), mode="fill")

    with jax.enable_x64(True):
        args = floats(5, 2), np.int64([[2**32 + 1], [2 - 2**32], [2**31], [7], [3]])
        in_one_bucket(fn, (axes, None), [args])
        check(reloaded(ps.export(fn, *args, dynamic_axes=(axes, None))), fn, [args], compiles=1)


def test_an_infinity_in_a_square_system_reaches_only_what_it_does_unpadded():
    def fn(a):
        return lax.linalg.lu(a), jnp.linalg.solve(a, jnp.ones(len(a)))

    matrices = [[1, INF], [1, 1]], [[NAN, 2], [-1, NAN]], [[2, 0], [0, INF]], [[1, 2], [2, 4]]
    in_one_bucket(fn, ("n, n",), [(np.float32(a),) for a in matrices])


def test_an_infinity_in_a_tridiagonal_system_stays_one():
    ones, b = np.ones(3, "f"), np.float32([[1], [1], [INF]])
    calls = [(ones, 4 * ones, ones, b)]
    in_one_bucket(lax.linalg.tridiagonal_solve, ("n", "n", "n", "n, 1"), calls)


def test_a_nan_does_not_make_the_padding_a_pivot_of_qr():
    def fn(x):
        return lax.linalg.qr(x, full_matrices=False, pivoting=True)[2]

    ours = ps.jit(fn, dynamic_axes=("3, n",), buckets=[16])
    for n in (1, 2, 5):
        assert sorted(ours(floats(3, n) * NAN).tolist()) == list(range(n))
    assert ours.stats.compiles == 1


def ones_after(first, n, dtype="f"):
    return np.array([first] + [1] * (n - 1), dtype)


# A function, its arguments for a size, and two sizes at which it should give the same.
BY_SHAPE = {
    "an initial value": (
        lambda x: lax.reduce(x, 10.0, lax.add, (0,)),
        lambda n: [np.zeros(n, "f")],
        (32, 33),
    ),
    "a negative zero": (lambda x: 1 / x.sum(), lambda n: [np.full(n, -0.0, "f")], (1, 2)),
    "a mask": (
        lambda x, keep: (x @ keep.astype("f"))[0],
        lambda n: [np.tile(ones_after(NAN, 3), (n, 1)), np.arange(3) > 0],
        (1, 4),
    ),
    "a tap": (
        lambda x, taps: conv(x, taps)[0, 0, 0],
        lambda n: [np.ones((1, n, 1), "f"), ones_after(INF, 3).reshape(3, 1, 1)],
        (2, 3),
    ),
    "an FFT": (lambda x: jnp.fft.fft(x)[1].real, lambda n: [ones_after(INF, n)], (8, 127)),
    "a complex product": (lambda x: x.prod().real, lambda n: [ones_after(INF, n, "F")], (1, 3)),
    "a tie": (lambda x: lax.approx_min_k(x, 3)[1][0], lambda n: [np.ones(n, "f")], (5, 200)),
    "a narrow solve": (
        lambda a: lax.linalg.triangular_solve(a, jnp.ones_like(a))[0, 0],
        lambda n: [np.diag(ones_after(INF, n, "e"))],
        (1, 2),
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", BY_SHAPE)
def test_what_the_docs_leave_open_depends_on_the_shape_under_jit(name):
    """Once this fails, JAX has one answer, and the rule must give it."""
    fn, arguments, sizes = BY_SHAPE[name]
    small, large = (jax.jit(fn)(*arguments(n)) for n in sizes)
    assert not np.allclose(small, large, equal_nan=True)
