"""Decompositions, FFTs and dynamic windows, at sizes that the table of op cases does not reach."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from polyshape.bucketing.rules.fourier import chirp
from tests.harness import assert_as_accurate, assert_same, check, floats, strategies

thin_svd = functools.partial(jnp.linalg.svd, full_matrices=False)


def matrix(rows, columns, dtype):
    x = floats(rows, columns)
    return x + 1j * floats(rows, columns, seed=1) if dtype == "c" else x


@pytest.mark.long
@pytest.mark.parametrize("algorithm", [None, lax.linalg.SvdAlgorithm.QR])
@pytest.mark.parametrize("dtype", ["f", "c"])
@pytest.mark.parametrize("axes", ["n, 9", "9, n"])
def test_an_svd_keeps_its_signs_wherever_lapack_changes_its_path(axes, dtype, algorithm):
    def fn(x):
        return lax.linalg.svd(x, full_matrices=False, algorithm=algorithm)

    shapes = [(n, 9) if axes[0] == "n" else (9, n) for n in (8, 9, 10, 13, 14, 15, 16, 17, 32)]
    model = ps.jit(fn, dynamic_axes=(axes,), buckets=[32], strict=True)
    check(model, fn, [(matrix(*shape, dtype),) for shape in shapes], 1, 1e-4)


def test_an_svd_with_many_columns_is_padded_while_it_is_tall():
    model = ps.jit(thin_svd, dynamic_axes=("n, 17",), buckets=[64])
    check(model, thin_svd, [(floats(n, 17),) for n in (17, 30, 31, 64)], 1, 1e-4)
    assert strategies(model) == {"n": "padded"}
    with pytest.warns(ps.FallbackWarning, match="other signs while its dynamic side is below 17"):
        check(model, thin_svd, [(floats(n, 17),) for n in (5, 16)], 2, 1e-4)


@pytest.mark.long
def test_the_default_rcond_of_lstsq_follows_the_true_rows(reloaded):
    def fn(a):
        return jnp.linalg.lstsq(a, a[:, 0])[2]

    # The small singular value is 20 epsilons, so it counts only with fewer rows than that.
    calls = [(np.eye(n, 2, dtype="f") * np.float32([1, 20 * 2**-23]),) for n in (5, 19, 21)]
    options = {"dynamic_axes": ("n, 2",), "buckets": [32], "strict": True}
    for model in (ps.jit(fn, **options), reloaded(ps.export(fn, *calls[0], **options))):
        check(model, fn, calls, compiles=1)
        assert [model(*args) for args in calls] == [2, 2, 1]


@pytest.mark.long
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.linalg.qr(
            x,
            "complete",
        ),
        jnp.linalg.svd,
        lambda x: jnp.linalg.lstsq(x, x[:, 0]),
        lambda x: lax.linalg.tridiagonal_solve(x[:, 0], 9 + x[:, 1], x[:, 2], x),
        lambda x: jnp.fft.fft(x, axis=0),
        lambda x: lax.pad(x, 1.0, ((1, 1, len(x)), (0, 0, 0))),
    ],
)
def test_no_rows_one_row_and_a_full_bucket(fn, reloaded):
    calls = [(floats(n, 3),) for n in (0, 1, 2, 8)]
    expected = [jax.jit(fn)(*args) for args in calls]
    options = {"dynamic_axes": ([ps.Dim("n", min=0)],), "buckets": [8], "strict": True}
    model = reloaded(ps.export(fn, *calls[3], **options))
    for candidate in (ps.jit(fn, **options), model):
        assert_same([candidate(*args) for args in calls], expected, 1e-4)
    assert_same(model.specialize(n=2)(*calls[2]), expected[2], 1e-4)


@pytest.mark.parametrize("n", [1, 7, 46341, 2**24 + 1, 2**30 - 1])
def test_a_chirp_is_accurate_where_a_square_overflows(n):
    k = np.random.default_rng(n).integers(0, n, 4096)
    k[0] = n - 1
    actual = jax.jit(chirp, static_argnums=2)(k.astype(np.int32), np.int32(n), np.complex64)
    np.testing.assert_allclose(actual, np.exp(-1j * np.pi * (k * k % (2 * n)) / n), atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("shapes", [[(1, 100_003), (1, 120_000)], [(99, 5), (99, 7), (99, 8)]])
def test_an_fft_is_as_accurate_as_that_of_jit(shapes):
    model = ps.jit(jnp.fft.rfft, dynamic_axes=("_, n",), buckets=ps.buckets.power_of_two())
    for x in (floats(*shape) - 0.5 for shape in shapes):
        assert_as_accurate(model(x), jax.jit(jnp.fft.rfft)(x), np.fft.rfft(x.astype("d")))
    assert model.stats.compiles == 1


def test_the_spectrum_of_a_real_signal_is_exactly_symmetric():
    model = ps.jit(jnp.fft.fft, dynamic_axes=("n",))
    for n in (20, 31):
        spectrum = np.asarray(model(-floats(n)))
        np.testing.assert_array_equal(spectrum[1:], spectrum[:0:-1].conj())
        assert np.angle(spectrum[0]) == np.float32(np.pi)


@pytest.mark.parametrize(
    "fn",
    [
        jax.grad(lambda x: abs(jnp.fft.rfft(x)).sum()),
        pytest.param(jax.grad(lambda x: jnp.fft.irfft(x, len(x))[1]), marks=pytest.mark.long),
        pytest.param(lambda x: jnp.fft.rfftfreq(len(x)), marks=pytest.mark.long),
        pytest.param(jax.scipy.fft.idct, marks=pytest.mark.long),
    ],
)
def test_where_jax_asks_whether_a_length_is_even(fn):
    model, calls = ps.jit(fn, dynamic_axes=("n",), strict=True), [floats(n) for n in (5, 6, 7, 8)]
    assert_same([*map(model, calls)], [*map(jax.jit(fn), calls)])
    assert model.stats.compiles <= 2


def test_a_dynamic_stride_under_same_padding_falls_back():
    def fn(x):
        return lax.reduce_window(x, 0.0, lax.add, (len(x) // 2,), (len(x) // 2,), "SAME")

    with pytest.warns(ps.FallbackWarning, match="dynamic stride and dynamic padding"):
        check(ps.jit(fn, dynamic_axes=("n",)), fn, [(floats(n),) for n in (5, 7)], compiles=2)


@pytest.mark.long
def test_a_dynamic_window_of_every_width():
    def fn(x, y):
        return lax.reduce_window(x, 0, lax.add, y.shape, (1,), "VALID")

    model = ps.jit(fn, dynamic_axes=("n", "m"), buckets=[64], strict=True)
    x = np.arange(50, dtype=np.int32) ** 2
    for width in range(1, 51):
        assert_same(model(x, x[:width]), np.convolve(x, np.ones(width, np.int32), "valid"))
    assert model(x[:40], x).shape == (0,) and model.stats.compiles == 1
