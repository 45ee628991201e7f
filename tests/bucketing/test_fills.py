"""What the mask rules put in the padding must be neutral for every dtype and every value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from polyshape.lowering import dims
from tests.bucketing import fill_cases
from tests.bucketing.fill_cases import DTYPES, OPS, SELECTING
from tests.bucketing.op_cases import conv
from tests.harness import assert_same, check

# How JAX and XLA say that an op does not take a dtype.
NOT_TAKEN = TypeError, ValueError, OverflowError, NotImplementedError, jax.errors.JaxRuntimeError


def draw(name, dtype, n, wildness, rng):
    shapes = [[dims.evaluate(dims.parse(d), {"n": n}) for d in s.split(",")] for s in OPS[name][0]]
    shares = [wildness] * len(shapes)
    if (tame := fill_cases.tame_argument(name, dtype)) is not None:
        shares[tame] = 0
    return [
        fill_cases.draw(rng, dtype, shape, share, name in SELECTING)
        for shape, share in zip(shapes, shares, strict=True)
    ]


def assert_alike(name, dtype, actual, expected, message=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        np.testing.assert_array_equal(actual, expected, message)
        return
    a, b = (np.asarray(x).astype(np.complex128) for x in (actual, expected))
    is_complex = "c" in (dtype.kind, expected.dtype.kind) and name not in SELECTING
    if is_complex or fill_cases.is_narrow_solve(name, dtype):
        # Whether a result is NaN or infinite depends on how XLA multiplies.
        a, b = (np.where(np.isfinite(x), x, np.nan) for x in (a, b))
    eps = float(jnp.finfo(expected.dtype).eps)
    limit = 0 if name in SELECTING else np.clip(2 * eps, 1e-4, 0.5)
    # The error of any FFT, in each result, is a few epsilons of the norm of them all.
    floor = 8 * eps * np.linalg.norm(b[np.isfinite(b)]) if name == "fft" else limit
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(a), part(b), limit, floor, err_msg=message)


def sweep(name, dtype, sizes, repeats):
    """Compares an op with `jax.jit`. False if that does not take the dtype."""
    (axes, fn), rng = OPS[name], np.random.default_rng(0)
    shares = (0, 0.1, 0.3, 0.6, 1) * repeats
    calls = [draw(name, dtype, n, share, rng) for n in sizes for share in shares]
    with jax.enable_x64(dtype.itemsize == (16 if dtype.kind == "c" else 8)):
        reference = jax.jit(fn)
        try:
            expected = [jax.tree.leaves(reference(*args)) for args in calls]
        except NOT_TAKEN:
            return False
        ours = ps.jit(fn, dynamic_axes=axes, buckets=[16], constraints=["n >= 1"])
        for args, results in zip(calls, expected, strict=True):
            for pair in zip(jax.tree.leaves(ours(*args)), results, strict=True):
                assert_alike(name, dtype, *pair, f"{dtype}: {args}")
    assert ours.stats.compiles == 1
    return True


@pytest.mark.large
@pytest.mark.parametrize("name", OPS)
def test_every_dtype_with_special_values(name):
    # The first falls back. In the second, a division by zero has no infinity to give.
    apart = ("float8_e8m0fnu", "float4_e2m1fn") if name.startswith("triangular_solve") else ()
    dtypes = [dtype for key, dtype in DTYPES.items() if key not in apart]
    assert sum(sweep(name, dtype, (1, 2, 5), 4) for dtype in dtypes) >= 2
    jax.clear_caches()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("top_k", "float8_e5m2fnuz"),
        ("approx_top_k", "float8_e8m0fnu"),
        ("cumlogsumexp", "complex64"),
        ("pool_max_dynamic_jvp", "float32"),
        ("conv_features", "float8_e8m0fnu"),
        ("conv_taps", "float32"),
        pytest.param("conv_taps", "complex64", marks=pytest.mark.long),
        pytest.param("pool_min_dynamic", "complex64", marks=pytest.mark.long),
    ],
)
def test_some_dtypes_with_special_values(name, dtype):
    assert sweep(name, DTYPES[dtype], (2,), 8)


def max_pool_jvp(x):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (3,), (2,), "SAME")

    return jax.jvp(pool, (x,), (jnp.ones_like(x),))[1]


EDGES = {
    "a NaN that sorts first": (jnp.argsort, [1, 2, np.nan, 1.5], "float8_e4m3fnuz"),
    "no zero": (
        lambda x: lax.dot(x, x, preferred_element_type="float32"),
        [2, 1, 4],
        "float8_e8m0fnu",
    ),
    "a narrow index": (lambda x: lax.argmax(x, 0, "int8"), [False] * 5, "bool"),
    "an index that overflows anyway": (lambda x: lax.argmax(x, 0, "int8"), [False] * 130, "bool"),
    "a complex NaN": (lambda x: jnp.isnan(x.max()), [1, 1, np.nan], "complex64"),
    "a NaN at a window's end": (max_pool_jvp, [1, 2, 3, np.nan], "float32"),
}


@pytest.mark.parametrize("name", EDGES)
def test_where_the_usual_fill_is_not_neutral(name):
    fn, values, dtype = EDGES[name]
    x, options = np.array(values, DTYPES[dtype]), {"dynamic_axes": ("n",), "buckets": [200]}
    for model in (ps.jit(fn, **options), ps.export(fn, x, **options)):
        check(model, fn, [(x,)], compiles=1)


def test_a_nan_does_not_make_the_padding_a_pivot():
    ours = ps.jit(lax.linalg.lu, dynamic_axes=("b, n, n",), buckets=[16])
    x = np.float32([[[1, 2], [3, 4]], np.full((2, 2), np.nan)])
    (factors, pivots, order), expected = ours(x), jax.jit(lax.linalg.lu)(x)
    assert_same((factors, pivots[0], order[0]), (expected[0], expected[1][0], expected[2][0]))
    assert set(pivots[1].tolist()) <= {0, 1} and sorted(order[1].tolist()) == [0, 1]
    assert ours.stats.compiles == 1


@pytest.mark.parametrize("lower", [False, True])
def test_a_singular_triangular_solve(lower):
    def fn(a, b):
        return jax.scipy.linalg.solve_triangular(a, b, lower=lower)

    rng = np.random.default_rng(0)
    calls = [tuple(rng.integers(-1, 2, s).astype("f") for s in ((3, 3), 3)) for _ in range(20)]
    check(ps.jit(fn, dynamic_axes=("n, n", "n"), buckets=[8]), fn, calls, compiles=1)


def test_a_matrix_with_no_zero_is_not_padded():
    calls = [(np.full((1, 1), 2, DTYPES["float8_e8m0fnu"]),) * 2]
    fn = lax.linalg.triangular_solve
    with pytest.warns(ps.FallbackWarning, match="no zero"):
        check(ps.jit(lambda a, b: fn(a, b), dynamic_axes=("n, n",) * 2, buckets=[8]), fn, calls, 1)


def test_an_infinite_tap_meets_the_zeros_of_same_padding():
    """As StableHLO defines it. At some shapes, XLA leaves those products out."""
    x, taps = np.ones((1, 2, 1), "f"), np.float32([np.inf, 1, 1]).reshape(3, 1, 1)
    padded = np.pad(x, ((0, 0), (1, 1), (0, 0)))
    expected = jax.jit(conv, static_argnums=(2, 3))(padded, taps, 1, "VALID")
    assert_same(ps.jit(conv, dynamic_axes=("1, n, 1", None), buckets=[8])(x, taps), expected)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, keep: jnp.einsum("bs,bs->b", x, keep.astype("f")),
        lambda x, keep: jnp.einsum("bs,bs->b", keep.astype("f"), x),
        lambda x, keep: jnp.einsum("bs,sb->b", x, keep.astype("f").T),
        lambda x, keep: jnp.vdot(x, keep.astype("f")),
        lambda x, keep: x[0] @ keep[0].astype("f"),
    ],
)
def test_a_dot_with_a_mask_drops_the_nans_that_jit_drops(fn):
    values = [np.random.default_rng(n).normal(size=(2, n)).astype("f") for n in (3, 5, 8)]
    for x in values:
        x[:, 1] = np.nan
    calls = [(x, ~np.isnan(x)) for x in values]
    check(ps.jit(fn, dynamic_axes=("b, s", "b, s"), buckets=[8]), fn, calls, compiles=1)
