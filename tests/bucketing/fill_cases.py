"""Ops for any dtype, and data for them that has NaN, infinities and the ends of the type's range.

A row has the shapes of the arguments, all of the dtype under test, and a function.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.bucketing.op_cases import conv, named, reflections

FLOATS = """
    float32 float64 float16 bfloat16 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3
    float8_e3m4 float8_e4m3fnuz float8_e5m2fnuz float8_e4m3b11fnuz float8_e8m0fnu float4_e2m1fn
""".split()
# With integers of 2 bits, plain `jax.jit` crashes in `concatenate`, and `sort` does not sort.
INTEGERS = [f"{sign}int{bits}" for bits in (4, 8, 16, 32, 64) for sign in ("", "u")]
DTYPES = {name: np.dtype(getattr(jnp, name)) for name in (*FLOATS, *INTEGERS, "bool")}


def scalar(dtype, value):
    return np.array(value).astype(dtype)


def draw(rng, dtype, shape, wildness, extremes):
    """Small powers of two, whose sums are exact, and a share `wildness` of special values."""
    if dtype == np.bool_:
        return rng.random(shape) < wildness + 0.1
    if dtype.kind == "c":
        x = np.empty(shape, dtype)
        x.real, x.imag = (draw(rng, x.real.dtype, shape, wildness, extremes) for _ in "ri")
        return x
    if jnp.issubdtype(dtype, jnp.integer):
        plain, special = [0, 1, 1, 2, -1], [jnp.iinfo(dtype).min, jnp.iinfo(dtype).max]
    else:
        plain, special = [1, 1, 2, -1, -2, 0.5], [np.nan, -np.nan, np.inf, -np.inf, 0, -0.0]
        special += [jnp.finfo(dtype).min, jnp.finfo(dtype).max] * extremes
        if float(jnp.finfo(dtype).min) > 0:
            plain = [1, 1, 2, 0.5]
    with np.errstate(all="ignore"):
        plain, special = (np.array([scalar(dtype, v) for v in vs]) for vs in (plain, special))
    special = rng.choice(special, rng.integers(1, 4))
    x = np.where(rng.random(shape) < wildness, rng.choice(special, shape), rng.choice(plain, shape))
    return x.astype(dtype)


OPS = {}
# These only compare and move elements, so that the largest finite values do not overflow.
SELECTING = set()


def op(name, shapes, fn, selects=False):
    assert name not in OPS
    OPS[name] = tuple(shapes.split()), fn
    if selects:
        SELECTING.add(name)


def ints(x):
    """Indices from -2 to 6 that follow from the shape alone."""
    return (lax.iota(np.int32, x.shape[0]) * 5 + 3) % 9 - 2


X = "n,3"

for _name in "sum prod max min and or xor".split():
    _fn = functools.partial(getattr(lax, f"reduce_{_name}"), axes=(0,))
    op(f"reduce_{_name}", X, _fn, _name in ("max", "min"))
for _fn in named(lax, "argmax argmin"):
    op(_fn.__name__, X, lambda x, f=_fn: [f(x, 0, t) for t in ("int32", "uint8", "int4")], True)
for _fn in named(lax, "cumsum cumprod cummax cummin cumlogsumexp"):
    op(_fn.__name__, X, lambda x, f=_fn: (f(x, 0), f(x, 0, reverse=True)))
op("reduce", X, lambda x: lax.reduce(x, scalar(x.dtype, 1), lambda a, b: lax.mul(b, a), (0,)))
op("dot", f"{X} {X}", lambda x, y: lax.dot(x.T, y))
op("dot_wide", f"{X} {X}", lambda x, y: lax.dot(x.T, y, preferred_element_type="float32"))
op("ragged_dot", "3,n 2,n,2", lambda x, w: lax.ragged_dot(x, w, jnp.array([1, 2], "int32")))

op("sort", X, lambda x: (lax.sort(x, 0), jnp.argsort(x, 0)), True)
op("sort_keys", "n n n", lambda *xs: lax.sort(xs, num_keys=2), True)
op("top_k", "3,n", lambda x: (lax.top_k(x, 1), lax.top_k(x, x.shape[1])), True)
op(
    "approx_top_k",
    "3,n",
    lambda x: [f(x, 1) for f in named(lax, "approx_max_k approx_min_k")],
    True,
)


def pool(name, x, padding="SAME", width=3, **options):
    primitive = getattr(jax.extend.core.primitives, f"reduce_window_{name}_p")
    window, strides = (width, 1), (2, 1)
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape, window, strides, padding)
    options = {"base_dilation": (1, 1), "window_dilation": (1, 1), **options}
    return primitive.bind(
        x, window_dimensions=window, window_strides=strides, padding=tuple(padding), **options
    )


def pools(name):
    """With SAME padding, with holes, and with a dynamic window."""
    around = ((1, 2), (0, 0))
    return {
        name: functools.partial(pool, name),
        f"{name}_dilated": lambda x: pool(name, x, around, base_dilation=(2, 1)),
        f"{name}_dynamic": lambda x: pool(name, x, around, (x.shape[0] + 3) // 2),
    }


def pulled_back(fn):
    def pull(x):
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            raise TypeError("It has no derivative.")
        y, back = jax.vjp(fn, x)
        return back(lax.full_like(y, 1))

    return pull


for _name, _fn in (pools("sum") | pools("max") | pools("min")).items():
    op(f"pool_{_name}", X, _fn, "sum" not in _name)
    if "sum" not in _name:
        op(f"pool_{_name}_jvp", f"{X} {X}", lambda x, t, f=_fn: jax.jvp(f, (x,), (t,))[1], True)
    if "sum" not in _name and "dilated" not in _name:
        op(f"pool_{_name}_vjp", X, pulled_back(_fn), True)
op(
    "pool_function",
    X,
    lambda x: lax.reduce_window(
        x, scalar(x.dtype, 1), lambda a, b: lax.mul(b, a), (3, 1), (2, 1), "SAME"
    ),
)

op("conv_valid", "1,n+2,2 3,2,2", functools.partial(conv, padding="VALID"))
op("conv_same", "1,n,2 3,2,2", functools.partial(conv, strides=2))
op("conv_transposed", "1,n,2 3,2,2", lambda x, w: lax.conv_transpose(x, w, (2,), "SAME"))
op("conv_features", "1,3,n 2,n,2", functools.partial(conv, padding="VALID"))
op("conv_taps", "1,n+3,1 n,1,2", functools.partial(conv, padding="VALID"))

op("elementwise", f"{X} {X}", lambda x, y: (lax.max(x, y), x == y, x.astype("float32")), True)
op("igamma", "n n", lambda a, x: lax.igamma(a, x))
op(
    "layout",
    X,
    lambda x: (x.T.reshape(-1), x[None].squeeze(0), jnp.tile(x, (2, 1)), jnp.stack([x, x])),
    True,
)
op(
    "slices",
    X,
    lambda x: (x[::-1], x[1::2], lax.slice_in_dim(x, 1, None), lax.split(x, (1, x.shape[0] - 1))),
    True,
)
op("concatenate", f"{X} {X}", lambda x, y: lax.concatenate([x, y], 0), True)
op("pad", X, lambda x: lax.pad(x, x[0, 0], ((1, 2, 1), (0, 0, 0))), True)
op("dynamic_slice", X, lambda x: lax.dynamic_slice_in_dim(x, ints(x)[0] + 3, 1), True)
op("dynamic_update", f"n+2,3 {X}", lambda x, y: lax.dynamic_update_slice_in_dim(x, y, 1, 0), True)
op("gather", X, lambda x: [x.at[ints(x)].get(mode=m, fill_value=1) for m in ("clip", "fill")], True)
for _name in "set add multiply min max".split():
    op(f"scatter_{_name}", f"{X} {X}", lambda x, y, f=_name: getattr(x.at[ints(x)], f)(y))
op("scan", X, lambda x: lax.scan(lambda c, row: (lax.max(c, row), c), x[0], x, reverse=True), True)
op(
    "while",
    X,
    lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1][::-1]), (0, x)),
    True,
)
op("cond", X, lambda x: lax.cond(x[0, 0] == x[0, 1], lambda: x[::-1], lambda: x), True)
op("fft_batch", "n,4", lambda x: lax.fft(x, "FFT", (4,)))

op("cholesky", "n,n", lambda x: lax.linalg.cholesky(x + 16 * jnp.eye(x.shape[0], dtype=x.dtype)))
op("lu", "n,n", lax.linalg.lu)
op("lu_tall", X, lax.linalg.lu)
for _lower in (False, True):
    for _left in (False, True):
        op(
            f"triangular_solve_{'lower' if _lower else 'upper'}_{'left' if _left else 'right'}",
            "n,n n,2" if _left else "n,n 2,n",
            functools.partial(lax.linalg.triangular_solve, lower=_lower, left_side=_left),
        )
op(
    "tridiagonal_solve",
    "n n n n,2",
    lambda a, b, c, y: lax.linalg.tridiagonal_solve(a, b + 8, c, y),
)
op("qr", X, lambda x: lax.linalg.qr(x, full_matrices=False))
op("svd", X, lambda x: lax.linalg.svd(x, compute_uv=False))
op("eigh_batch", "n,2,2", lambda x: lax.linalg.eigh(x)[1])
op("qr_pivoting", "3,n", lambda x: lax.linalg.qr(x, full_matrices=False, pivoting=True)[2])
op("qr_reflections", X, reflections)
op("fft", "n", lambda x: lax.fft(x, "FFT", x.shape))


def is_narrow_solve(name, dtype):
    """For these types XLA does not call LAPACK, but multiplies by an inverse."""
    wide = np.float32, np.float64, np.complex64, np.complex128
    return name.startswith("triangular_solve") and dtype not in wide


def tame_argument(name, dtype):
    """Which argument gets no special values, since `jax.jit` has no one answer for them."""
    if name in ("conv_same", "conv_transposed", "fft", "lu_tall", "qr_pivoting"):
        return -1
    is_complex_qr = name.startswith("qr") and dtype.kind == "c"
    return 0 if is_complex_qr or is_narrow_solve(name, dtype) else None
