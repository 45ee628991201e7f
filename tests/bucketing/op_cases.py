"""One row per behaviour of an op. The padding tests and the refinement tests both run them all.

An argument is written `kind[shape]`. Kinds: a dtype; `wild`, floats with ties, NaN and infinities;
`idx`, indices that are sometimes out of bounds; `key`; `spd`, a well-conditioned matrix.
"""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import jax.scipy.special as special
import numpy as np
from jax import lax, random

from polyshape.lowering import dims

DTYPES = {
    **dict.fromkeys(("f32", "wild", "spd"), np.float32),
    **dict.fromkeys(("i32", "idx"), np.int32),
    **{"f64": np.float64, "bf16": jnp.bfloat16, "f16": np.float16, "f8": jnp.float8_e4m3fn},
    **{"i64": np.int64, "i8": np.int8, "u8": np.uint8, "u32": np.uint32},
    **{"c64": np.complex64, "bool": np.bool_},
}


@dataclasses.dataclass(frozen=True)
class Case:
    """A function, and the arguments to try it with.

    `least` is every dimension's minimum. `stock` is whether plain `jax.export` can trace it.
    `make test` takes every third case, but leaves one that is `long` to `make test-long`.
    `variant` tells apart the sizes for which JAX has other code. Each gets its own compile.
    """

    name: str
    fn: Callable
    arguments: tuple[tuple[str, str], ...]
    least: int = 1
    stock: bool = True
    x64: bool = False
    exact: str = ""
    tolerance: float = 1e-5
    long: bool = False
    variant: Callable = lambda sizes: None

    @property
    def names(self):
        return sorted({n for _, shape in self.arguments for n in re.findall("[a-z]+", shape)})

    @property
    def options(self):
        return {
            "dynamic_axes": tuple(shape or None for _, shape in self.arguments),
            "constraints": [f"{n} >= {self.least}" for n in self.names],
        }

    def points(self, rows):
        """Sizes for the dimensions, from rows of sizes for a first, second and third one."""
        return [
            {n: max(s, self.least) for n, s in zip(self.names, row, strict=False)} for row in rows
        ]

    def draw(self, sizes):
        rng = np.random.default_rng(list(sizes.values()))
        shapes = (filter(None, shape.split(",")) for _, shape in self.arguments)
        return [
            _draw(rng, kind, tuple(dims.evaluate(dims.parse(d), sizes) for d in shape))
            for (kind, _), shape in zip(self.arguments, shapes, strict=True)
        ]


def _draw(rng, kind, shape):
    if kind == "key":
        return random.split(random.key(rng.integers(99)), shape)
    x = rng.normal(0.5, 1, shape)
    if kind == "wild":
        x = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0, 1, 1, -2, 3, 0.5], shape)
    elif kind == "spd":
        x = x @ x.mT / shape[-1] + np.eye(shape[-1])
    elif kind == "c64":
        x = x + 1j * rng.normal(size=shape)
    elif kind == "bool":
        x = x > 0.3
    elif kind[0] in "iu":
        x = rng.integers(0 if kind[0] == "u" else -4, 12, shape)
    return np.asarray(x).astype(DTYPES[kind])


CASES: dict[str, Case] = {}


def case(name, arguments, fn, **options):
    assert name not in CASES
    CASES[name] = Case(name, fn, tuple(re.findall(r"(\w+)\[(.*?)\]", arguments)), **options)


def each(functions, *args, **kwargs):
    return lambda *xs: [f(*xs, *args, **kwargs) for f in functions]


def named(module, names):
    return [getattr(module, name) for name in names.split()]


def grad(fn):
    """The gradient, for all arguments, of a sum in which every output counts differently."""

    def loss(*args):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(*args)))

    return lambda *args: jax.grad(loss, tuple(range(len(args))))(*args)


X, V = "f32[n,m]", "f32[n]"

# Elementwise.
case(
    "unary",
    X,
    each(
        named(
            jnp,
            "abs sin cos tan tanh exp expm1 exp2 floor ceil sign negative cbrt square "
            "isfinite rint",
        )
    ),
)
case(
    "positive",
    X,
    lambda x: each(
        named(jnp, "log log1p sqrt arccosh") + named(lax, "rsqrt logistic round lgamma digamma")
    )(abs(x) + 1),
)
case(
    "chlo",
    X,
    lambda x: each(
        named(jnp, "arcsin arccos arctan arcsinh arctanh sinh cosh")
        + named(lax, "erf erfc erf_inv bessel_i0e bessel_i1e")
    )(jnp.sin(x) / 2),
)
case(
    "binary",
    X + X,
    each(
        named(
            jnp,
            "add subtract multiply divide maximum minimum arctan2 fmod nextafter "
            "less equal greater_equal",
        )
    ),
)
case(
    "power",
    X + X,
    lambda x, y: (abs(x) ** y, x**3, lax.reduce_precision(x, 5, 5), lax.clamp(0.0, x, y)),
)
case(
    "integer",
    "i32[n,m] i32[m]",
    each(
        named(
            jnp, "bitwise_and bitwise_or bitwise_xor floor_divide remainder left_shift right_shift"
        )
    ),
)
case("bits", "u32[n]", lambda x: (~x, lax.clz(x), lax.population_count(x), x >> 1))
case(
    "complex",
    "c64[n,m]",
    lambda z: (z.real, z.imag, z.conj(), abs(z), lax.complex(z.imag, z.real), z.sum(0), z.prod(1)),
)
case(
    "special",
    V + V,
    lambda a, x: (
        special.gammainc(abs(a) + 0.1, abs(x)),
        special.betainc(abs(a) + 0.1, 2.0, jnp.sin(x) ** 2),
        special.zeta(2 + abs(a), 1 + abs(x)),
        special.polygamma(1, 1 + abs(x)),
    ),
    tolerance=1e-4,
)
case("where", X + "bool[n,1]", lambda x, c: jnp.where(c, x, -1))
case(
    "broadcast",
    "f32[n,1] f32[m]",
    lambda x, y: jnp.broadcast_to(x + y, (2, x.shape[0], y.shape[0])),
)
case("transpose", "f32[n,1,m]", lambda x: x.transpose(2, 1, 0).squeeze(1))
case(
    "iota",
    X,
    lambda x: (
        jnp.arange(x.shape[0]),
        jnp.eye(*x.shape),
        jnp.tril(x),
        jnp.arange(1, x.size + 2, 2),
    ),
)
case(
    "size_as_value",
    X,
    lambda x: (x / x.size, x + x.shape[0] // 2 - x.shape[1] % 3, jnp.array(x.shape)),
)
case(
    "negative_floor_division",
    X,
    lambda x: (
        jnp.ones((x.shape[0] - x.shape[1]) % 4 + 1),
        jnp.asarray((x.shape[0] - x.shape[1]) // 3),
    ),
)
case(
    "wrapping_value",
    V,
    lambda x: jnp.int32(x.shape[0]) * 1_000_000_007 // 3 + jnp.arange(x.shape[0]),
)
case(
    "weak_size",
    "bf16[n]",
    lambda x: (x * (1 / x.shape[0]), x / x.shape[0], x * (x.shape[0] / 2), x + x.shape[0]),
)
case("tile", X, lambda x: jnp.tile(x, (2, 3)))
case("tile_by_size", "f32[2] f32[n]", lambda x, y: jnp.tile(x, y.shape[0]))
case("repeat", X, lambda x: jnp.repeat(x, 3, axis=0))
case("stack", X + X, lambda x, y: jnp.unstack(jnp.stack([x, y], 1) * 2, axis=1))
case("split", "f32[2*n,m]", lambda x: jnp.split(x, 2))
case(
    "split_uneven",
    V + "f32[m]",
    lambda x, y: lax.split(jnp.concatenate([x, y]), (y.shape[0], x.shape[0])),
)
case("bitcast", X, lambda x: lax.bitcast_convert_type(x, np.int32))
case("barrier", X, lambda x: lax.optimization_barrier((x, x.sum(0))))
case("device_put", X, lambda x: jax.device_put(lax.stop_gradient(x)).sum(0))
case("meshgrid", V + "f32[m]", lambda x, y: jnp.meshgrid(x, y))
case("one_hot", "idx[m] f32[n]", lambda i, x: jax.nn.one_hot(i, x.shape[0]))

# Reductions.
for _op in "sum prod max min mean var argmax argmin".split():
    case(_op, X, lambda x, op=_op: [getattr(x, op)(axis) for axis in (0, 1, None)])
case("extremes_wild", "wild[n,m]", each(named(jnp, "max min argmax argmin nanmax nansum"), 0))
case("extremes_int", "i8[n,m]", each(named(jnp, "max min argmax argmin sum"), 1))
case("extremes_unsigned", "u8[n]", each(named(jnp, "max min argmax argmin")))
case("all_minus_infinity", V, lambda x: (jnp.argmax(x - np.inf), jnp.max(x - np.inf)))
case("logical", "bool[n,m]", each(named(jnp, "all any max min argmax count_nonzero"), 1))
case("bitwise_reduce", "i32[n,m]", each(named(lax, "reduce_and reduce_or reduce_xor"), (0,)))
case("bfloat16", "bf16[n,m]", lambda x: (x.max(0), x.mean(1), x @ x.T, jnp.sort(x, 0)))
case("float16", "f16[n,m]", lambda x: (x.min(0), x.sum(1), lax.top_k(x, 1)))
case("float8", "f8[n]", lambda x: (x.max(), x.min(), x.argmax()))
case(
    "softmax",
    X,
    each([jax.nn.softmax, jax.nn.log_softmax, jax.nn.logsumexp, jax.nn.standardize], axis=0),
    tolerance=1e-4,
)
case("reduce_function", X, lambda x: lax.reduce(x, 0.0, lambda a, b: jnp.sqrt(a * a + b * b), (0,)))
case("reduce_initial", X, lambda x: lax.reduce(x, 3.0, lambda a, b: a + b + 0, (1,)))
case(
    "reduce_variadic",
    X + "i32[n,m]",
    lambda x, i: lax.reduce(
        (x, i), (-np.inf, 1), lambda a, b: (jnp.maximum(a[0], b[0]), a[1] * b[1]), (0, 1)
    ),
)
for _op in "cumsum cumprod cummax cummin cumlogsumexp".split():
    case(_op, X, lambda x, op=_op: [getattr(lax, op)(x, 0), getattr(lax, op)(x, 1, reverse=True)])
case(
    "cumulative_grad_with_ties",
    X,
    grad(lambda x: (lax.cummax(jax.nn.relu(x - 1), 0), lax.cumprod(jnp.sin(x), 1, reverse=True))),
    stock=False,
)
case("median", X, lambda x: jnp.median(x, 0))
case("norm", X, lambda x: (jnp.linalg.norm(x), jnp.linalg.norm(x, np.inf, axis=0)))

# Contractions.
case("matmul", "f32[n,k] f32[k,m]", operator.matmul)
case("matmul_wild", "wild[n,k] f32[k,m]", operator.matmul)
case(
    "batched_matmul",
    "f32[k,n,m] f32[k,n,m]",
    lambda a, b: (jnp.einsum("knm,klm->knl", a, b), jnp.einsum("knm,knm->k", a, b)),
)
case("integer_matmul", "i32[n,m]", lambda a: a.T @ a)
case("attention", "f32[k,n,2,4] f32[k,m,2,4]", lambda q, v: jax.nn.dot_product_attention(q, v, v))
case(
    "causal_attention_grad",
    "f32[m,n,2,4]",
    grad(lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True)),
)
case(
    "ragged_dot",
    "f32[n,k] f32[3,k,m] u8[3]",
    lambda a, b, g: lax.ragged_dot(a, b, g.astype(np.int32) % 4),
)
case(
    "ragged_dot_grad",
    "f32[n,2] f32[2,2,3]",
    grad(lambda a, b: lax.ragged_dot(a, b, jnp.array([1, a.shape[0] - 1]))),
)
case(
    "ragged_dot_groups",
    "f32[n,2] f32[m,2,3] u8[m]",
    lambda a, b, g: lax.ragged_dot(a, b, g.astype(np.int32) % 2),
    stock=False,
)

# Moving data.
case("concatenate", "f32[n,k] f32[m,k] f32[2,k]", lambda a, b, c: jnp.concatenate([c, a, c, b, a]))
case("concatenate_last", "f32[k,n] f32[k,m]", lambda a, b: jnp.concatenate([a, b], 1).cumsum(1))
case("pad", X, lambda x: jnp.pad(x, ((1, 2), (0, 3)), constant_values=7))
case("pad_negative", X, lambda x: lax.pad(x, 2.0, ((-1, 2, 0), (2, -1, 0))))
case("pad_interior", X, lambda x: lax.pad(x, x.sum(), ((1, 1, 2), (0, 0, 1))))


def interior(x, y):
    return lax.pad(x, y[0], ((1 - y.shape[0], y.shape[0], y.shape[0] - 1), (1, -1, 0)))


case("pad_dynamic_interior", "f32[n,2] f32[m]", interior)
case("pad_dynamic_interior_grad", "f32[n,2] f32[m]", grad(interior), stock=False, long=True)
case("pad_by_size", X, lambda x: jnp.pad(x, ((x.shape[1], 1), (0, x.shape[0]))))
case("pad_to_multiple", V, lambda x: jnp.pad(x, (-x.shape[0] % 4, 0)))
case("pad_edge", X, lambda x: jnp.pad(x, 2, "edge"))
case("pad_wrap", X, lambda x: jnp.pad(x, 2, "wrap"), stock=False)
case("pad_reflect", X, lambda x: jnp.pad(x, 2, "reflect"), least=3)
case("reverse", X, lambda x: (x[::-1], x[:, ::-1], jnp.flip(x), x[::-1] * 2))
case("roll", X + "idx[]", lambda x, i: (jnp.roll(x, 3, 0), jnp.roll(x, i, 1)))
case("diff", X, lambda x: x[1:] - x[:-1])
for _i, _index in enumerate(
    np.s_[0, -1, 1:, :-1, :3, -3:, 2:5, ::2, 1::3, ::-2, -2::-1]
    + (np.s_[:, -1], np.s_[::2, ::3], np.s_[::-1, 1::2], np.s_[None, -1, ::2], np.s_[1:, ::-3])
):
    case(f"slice{_i}", X, lambda x, index=_index: x[index])
case(
    "slice_tail_block",
    V,
    lambda x: (x[x.shape[0] // 8 * 8 :], x[: x.shape[0] // 2], x[x.shape[0] // 2 :]),
)
case("slice_by_other", V + "f32[m]", lambda x, y: (x[: y.shape[0]], x[y.shape[0] :].sum()))
case("lax_slice", X, lambda x: lax.slice(x, (x.shape[0] // 2, 0), x.shape, (2, 3)))
case("lax_slice_static", X, lambda x: lax.slice(x, (0, 1), (2, 2)), least=2)
case(
    "dynamic_slice",
    X + "idx[] idx[]",
    lambda x, i, j: lax.dynamic_slice(x, (i, j), (2, 1)),
    least=2,
)
case(
    "dynamic_slice_dynamic_size",
    "f32[n+m,k] f32[m] idx[]",
    lambda x, y, i: lax.dynamic_slice_in_dim(x, i, y.shape[0]),
)
case(
    "dynamic_slice_unsigned",
    V + "u32[]",
    lambda x, i: (lax.dynamic_slice(x, (i,), (1,)), lax.dynamic_slice(x, (~i,), (1,))),
)
case("dynamic_update", X + "idx[]", lambda x, i: lax.dynamic_update_slice(x, x[:1] * 2, (i, i)))
case(
    "dynamic_update_dynamic_size",
    "f32[n+m,2] f32[m,2] idx[]",
    lambda x, y, i: lax.dynamic_update_slice(x, y, (i, 0)),
)
case(
    "dynamic_update_static_cache",
    "f32[n,2] idx[]",
    lambda y, i: lax.dynamic_update_slice(jnp.ones((y.shape[0] % 2 + 12, 2)), y[:12] * 3, (i, 0)),
    stock=False,
)
case(
    "slices_grad",
    X,
    grad(lambda x: (x[1:], x[::2, ::-1], x[-1], jnp.concatenate([x, 2 * x]), jnp.pad(x, 1))),
)
case("diagonal", "f32[n,n]", lambda x: (jnp.diag(x), jnp.trace(x), jnp.diag(x[0])))

# Reshapes.
case("flatten", "f32[n,m,k]", lambda x: x.reshape(-1))
case("merge_leading", "f32[n,4,2]", lambda x: x.reshape(-1, 2))
case("merge_inner", "f32[3,n,2]", lambda x: x.reshape(3, -1).reshape(-1).cumsum())
case("split_axis", "f32[n*m,2] f32[n,m]", lambda x, y: x.reshape(*y.shape, 2))
case(
    "split_static", "f32[4*n]", lambda x: (x.reshape(-1, 4), x.reshape(4, -1), x.reshape(2, -1, 2))
)
case("swap_sizes", X, lambda x: x.reshape(x.shape[::-1]))
case("reshape_fortran", X, lambda x: x.reshape(-1, order="F"))
case(
    "merged_dense",
    "f32[n,m,4] f32[4,3]",
    lambda x, w: jnp.tanh(x.reshape(-1, 4) @ w + w[0]).reshape(*x.shape[:2], 3),
)
case(
    "merged_dense_grad",
    "f32[n,m,4] f32[4,3]",
    grad(lambda x, w: jnp.tanh(x.reshape(-1, 4) @ w + w[0]).reshape(*x.shape[:2], 3)),
)
case(
    "merged_reductions",
    "f32[n,m,2]",
    lambda x: each([jax.nn.softmax, jnp.argmax, jnp.sort, jnp.mean], axis=0)(x.reshape(-1, 2)),
)
case(
    "merged_two_ways",
    X,
    lambda x: (
        x.reshape(-1) * x.T.reshape(-1) + jnp.arange(x.size),
        x.reshape(-1) @ x.T.reshape(-1),
    ),
)
case(
    "merged_gram",
    "f32[n,m,2]",
    lambda x: jax.nn.softmax(x.reshape(-1, 2) @ x.reshape(-1, 2).T).reshape(*x.shape[:2], -1),
)
case(
    "heads",
    "f32[n,m,6]",
    lambda x: x.reshape(*x.shape[:2], 3, 2).transpose(0, 2, 1, 3).reshape(-1, x.shape[1], 2).sum(1),
)
case("kron", V + "f32[m]", jnp.kron)

# Gather and scatter.
for _mode in ("clip", "fill", "promise_in_bounds"):
    case(
        f"gather_{_mode}",
        X + "idx[k]",
        lambda x, i, mode=_mode: (
            x.at[i].get(mode=mode),
            x.at[i, i].get(mode=mode),
            x.at[:, i].get(mode=mode),
        ),
    )
case("take_along_axis", X + "idx[n,k]", lambda x, i: jnp.take_along_axis(x, i, 1))
case(
    "take_narrow_index",
    "i32[n] i8[m] u32[m]",
    lambda x, i, u: (jnp.take(x, i), jnp.take(x, u), jnp.take(x, ~u, mode="clip")),
)
case("embedding", "f32[10,3] idx[n,m]", lambda table, ids: table[ids].mean(1))
case(
    "gather_windows",
    V + "idx[m]",
    lambda x, i: jax.vmap(lambda j: lax.dynamic_slice(x, (j,), (2,)))(i),
    least=2,
)
case(
    "gather_dynamic_windows",
    "f32[n+k] f32[k] idx[m]",
    lambda x, y, i: jax.vmap(lambda j: lax.dynamic_slice(x, (j,), y.shape))(i),
)
for _op in "set add subtract multiply min max".split():
    case(
        f"scatter_{_op}",
        X + "idx[k] f32[k,m]",
        lambda x, i, u, op=_op: [getattr(x.at[i], op)(u, mode=mode) for mode in ("drop", "clip")],
    )
case("scatter_apply", V + "idx[m]", lambda x, i: x.at[i].apply(jnp.sin))
case(
    "scatter_slices",
    X,
    lambda x: (
        x.at[1:].set(x[:-1]),
        x.at[:, :-1].add(1),
        x.at[::2, -1].multiply(3),
        x.at[-1].set(0),
    ),
)
case(
    "scatter_dynamic_windows",
    "f32[n+k] f32[m,k] idx[m]",
    lambda x, u, i: [
        lax.scatter_add(x, i[:, None], u, lax.ScatterDimensionNumbers((1,), (), (0,)), mode=mode)
        for mode in ("drop", "clip")
    ],
)
case(
    "scatter_batched",
    X + "idx[n,k]",
    lambda x, i: jax.vmap(lambda row, j: row.at[j].add(1.0))(x, i),
)
case(
    "segment_sum",
    "f32[n,2] idx[n] f32[m]",
    lambda x, i, y: (jax.ops.segment_sum(x, i, y.shape[0]), jax.ops.segment_max(x, i, 5)),
)
case("bincount", "u8[n]", lambda i: jnp.bincount(i, length=6))
case("gather_grad", X + "idx[k]", lambda x, i: grad(lambda x: x[i] * x[:, i].mean())(x))
case("nonzero_sized", "bool[n]", lambda x: jnp.nonzero(x, size=x.shape[0], fill_value=-1))

# Ordering.
case(
    "sort",
    "wild[n,m]",
    lambda x: (jnp.sort(x, 0), jnp.argsort(x, 1), jnp.argsort(x, 0, descending=True)),
)
case(
    "sort_keys", "i8[n] wild[n] f32[n]", lambda i, x, y: lax.sort((i // 4 + 125, x, y), num_keys=2)
)
case(
    "sort_other_types",
    "bool[n] c64[n] u8[n]",
    lambda b, z, u: (jnp.argsort(b), jnp.sort(z), jnp.argsort(~(u // 6))),
)
case("sort_grad", X, grad(lambda x: jnp.sort(x, 0) * jnp.arange(x.shape[0])[:, None]))
case("top_k", "wild[n,m]", lambda x: lax.top_k(x, 3), least=3)
case("top_k_all", "wild[n,m]", lambda x: lax.top_k(x, x.shape[1]))
case("top_k_half", "i32[n,m]", lambda x: lax.top_k(x, (x.shape[0] + 1) // 2, axis=0))
case("top_k_then_mean", X, lambda x: lax.top_k(x, (x.shape[1] + 1) // 2)[0].mean(1))
case("approx_top_k", "f32[n,6]", lambda x: lax.approx_max_k(x, 2))
case("approx_top_k_dynamic", X, lambda x: lax.approx_max_k(x, x.shape[1]))
case(
    "approx_top_k_grad",
    X,
    lambda x: (lax.approx_min_k(x, 2, 0), grad(lambda x: lax.approx_max_k(x, 2)[0])(x)),
    least=2,
)
case("approx_top_k_ties", X, lambda x: lax.approx_min_k(jnp.where(x > 0, np.inf, x), 2), least=2)


# Convolution and pooling.
def conv(x, w, strides=1, padding="SAME", **options):
    spatial = "HW"[: x.ndim - 2]
    numbers = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    return lax.conv_general_dilated(
        x, w, (strides,) * len(spatial), padding, dimension_numbers=numbers, **options
    )


IMAGE, KERNEL = "f32[k,n,m,2]", "f32[3,2,2,4]"
CONVOLUTIONS = {
    "same": conv,
    "valid": functools.partial(conv, padding="VALID"),
    "strided": functools.partial(conv, strides=2),
    "strided_lower": functools.partial(conv, strides=3, padding="SAME_LOWER"),
    "explicit": functools.partial(conv, strides=2, padding=((2, 1), (-1, 3))),
    "dilated": functools.partial(conv, strides=2, rhs_dilation=(2, 3)),
    "grouped": lambda x, w: conv(x, w[:, :, :1], 2, feature_group_count=2),
    "transposed": lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME"),
}
for _name, _fn in CONVOLUTIONS.items():
    case(f"conv_{_name}", IMAGE + KERNEL, _fn)
    case(f"conv_{_name}_grad", IMAGE + KERNEL, grad(_fn), least=3, stock=False, tolerance=1e-4)
case("conv_features", "f32[1,5,n] f32[3,n,m]", conv)
case("conv_dynamic_kernel", "f32[1,n,2] f32[m,2,1]", lambda x, w: conv(x, w, 2))
case("conv_dynamic_kernel_wild", "wild[2,n,1] f32[m,1,2]", conv)
case(
    "conv_stack",
    "f32[1,n,2] f32[1,2,2] f32[4,2,2]",
    lambda x, a, b: conv(conv(conv(conv(x, a, 2), b, 2), a, 2), b),
)


def pool(op, init, padding="SAME", **options):
    return lambda x: lax.reduce_window(x, init, op, (3, 2), (2, 2), padding, **options)


for _name, _fn in {
    "sum": pool(lax.add, 0.0),
    "max": pool(lax.max, -np.inf),
    "min": pool(lax.min, np.inf, ((1, 1), (0, 1))),
    "valid": pool(lax.max, -np.inf, "VALID"),
}.items():
    case(f"pool_{_name}", X, _fn)
    case(f"pool_{_name}_grad", X, grad(_fn), least=3)
case(
    "pool_dilated",
    X,
    pool(lax.add, 0.0, ((1, 2), (2, 2)), base_dilation=(2, 1), window_dilation=(1, 2)),
)
case("pool_function", X, pool(lambda a, b: a * b * 1, 1.0))
case("pool_jvp", X + X, lambda x, t: jax.jvp(pool(lax.max, -np.inf), (x,), (t,)))
case(
    "pool_global",
    "f32[k,n,m]",
    lambda x: lax.reduce_window(x, 0.0, lax.add, (1, *x.shape[1:]), (1, 1, 1), "VALID"),
)
case(
    "pool_dynamic_window",
    V + "f32[m]",
    lambda x, y: lax.reduce_window(x, 0.0, lax.add, y.shape, (1,), "SAME"),
    stock=False,
)


def adaptive(op, init):
    """Pools to about 2 by 3 bins."""

    def fn(x):
        strides = x.shape[0] // 2, x.shape[1] // 3
        window = x.shape[0] - strides[0], x.shape[1] - 2 * strides[1]
        return lax.reduce_window(x, init, op, window, strides, "VALID")

    return fn


def sliding(op, init, **options):
    """The second argument gives the width of the first axis's windows."""
    return lambda x, y: lax.reduce_window(
        x, init, op, (y.shape[0], 2), (2, 1), ((y.shape[0], y.shape[0]), (0, 1)), **options
    )


_SLOW = {"stock": False, "long": True}
_DERIVED = {"least": 3, **_SLOW}
case("pool_adaptive", X, each([adaptive(lax.add, 0.0), adaptive(lax.min, np.inf)]), **_DERIVED)
case(
    "pool_global_max_grad",
    X,
    grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, x.shape, (1, 1), "VALID")),
    **_DERIVED,
)
case("pool_adaptive_sum_grad", X, grad(adaptive(lax.add, 0.0)), **_DERIVED)
case("pool_adaptive_max_grad", X, grad(adaptive(lax.max, -np.inf)), **_DERIVED)
case(
    "pool_dynamic_selection",
    "wild[n,3] f32[m]",
    lambda x, y: jax.grad(lambda x: sliding(lax.max, -np.inf)(x, y).sum())(x),
    **_SLOW,
)
case(
    "pool_dynamic_jvp",
    "f32[n,3] f32[m]",
    lambda x, y: jax.jvp(lambda x: sliding(lax.min, np.inf)(x, y), (x,), (x * x,)),
    **_SLOW,
)
case(
    "pool_dynamic_function",
    "f32[n,3] f32[m]",
    sliding(lambda a, b: a + b * b, 0.0, base_dilation=(2, 1), window_dilation=(2, 1)),
    **_SLOW,
)
case(
    "resize",
    X,
    lambda x: jax.image.resize(x, (2 * x.shape[0], 5), "bilinear"),
    variant=lambda sizes: sizes["m"] == 5,
)


# Control flow.
def rnn(xs, w, **options):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h.sum()), xs[0], xs, **options)


def halve_until_small(x):
    """Never ends for an infinity or a NaN."""
    return lax.while_loop(lambda c: ~(abs(c[0]) < 0.1), lambda c: (c[0] / 2, c[1] + 1), (x, 0))


@jax.custom_vjp
def centred_gradient(x):
    return x


centred_gradient.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(0),))

case("scan", "f32[n,m] f32[m,m]", rnn)
case(
    "scan_reverse", "f32[n,m] f32[m,m]", functools.partial(rnn, reverse=True, unroll=2), stock=False
)
case("scan_grad", "f32[n,3] f32[3,3]", grad(rnn), tolerance=1e-4)
case("scan_static_length", "f32[3,n] f32[n,n]", rnn)
case(
    "scan_no_inputs",
    V,
    lambda x: lax.scan(lambda c, _: (c + 1, c), 0, length=x.shape[0] - 1),
    stock=False,
)
case(
    "scan_nested",
    X,
    lambda x: lax.map(lambda row: lax.scan(lambda c, v: (c / 2 + v, c), 0.0, row), x),
)
case("fori_loop", V, lambda x: lax.fori_loop(0, x.shape[0], lambda i, s: s / 2 + x[i], 0.0))
case(
    "while",
    V,
    lambda x: lax.while_loop(
        lambda c: abs(c).mean() < 50, lambda c: 2 * c + jnp.ones(c.shape), abs(x)
    ),
)
case("while_batched", X, jax.vmap(jax.vmap(halve_until_small)))
case("while_in_scan", V, lambda x: lax.map(halve_until_small, x))
case(
    "while_nested_batched",
    V,
    jax.vmap(
        lambda x: lax.while_loop(lambda c: c < 9, lambda c: c + halve_until_small(x)[1] + 1, 0)
    ),
)
case("cond", X, lambda x: lax.cond(x.mean() > 0.5, lambda: x.cumsum(0), lambda: x - x.max()))
case("switch", X + "idx[]", lambda x, i: lax.switch(i % 3, [jnp.sum, jnp.max, jnp.mean], x))
case("cond_on_size", V, lambda x: lax.cond(jnp.asarray(x.shape[0]) > 4, jnp.sum, jnp.min, x))
case(
    "cond_batched",
    V,
    jax.vmap(lambda x: lax.cond(x > 0, lambda: halve_until_small(x)[0], lambda: x)),
)
case("platform", V, lambda x: lax.platform_dependent(x, cpu=jnp.mean, default=jnp.max))
case(
    "jit_two_shapes",
    V + "f32[m]",
    lambda x, y: tuple(map(jax.jit(jax.nn.softmax), (x, y, jnp.concatenate([x, y])))),
)
case("remat", X, grad(jax.checkpoint(lambda x: jax.nn.softmax(x, 0))))
case("custom_derivatives", X, grad(lambda x: jax.nn.relu(centred_gradient(x))))
case("custom_vjp_forward", X, lambda x: centred_gradient(x).mean(0))
case("composite", X, lax.composite(lambda x: x - x.mean(), "my.centre"), stock=False)
case("hessian", V, jax.hessian(lambda x: jax.nn.logsumexp(x)), stock=False)
case("unused_argument", V + "f32[m] f32[]", lambda x, y, z: x.sum())
case(
    "conjugate_gradient",
    "spd[n,n] f32[n]",
    lambda a, b: jax.scipy.sparse.linalg.cg(lambda v: a @ v, b, tol=1e-7, maxiter=40)[0],
    tolerance=1e-4,
)

# Random numbers. Integer draws are compared bit for bit.
KEY = "key[]"
case(
    "random_bits",
    KEY + "f32[n,m,k]",
    lambda key, x: [random.bits(key, x.shape, t) for t in (np.uint8, np.uint16, np.uint32)],
)
case(
    "random_leading",
    KEY + "f32[n,3]",
    lambda key, x: (random.normal(key, x.shape), random.randint(key, x.shape, 0, 1000)),
)
case(
    "random_inner",
    KEY + "f32[3,n]",
    lambda key, x: (random.uniform(key, x.shape), random.bernoulli(key, 0.5, x.shape)),
)
case(
    "random_split",
    KEY + X,
    lambda key, x: (random.split(key, x.shape[0]), random.split(key, x.shape)),
)
case(
    "random_key_arrays",
    "key[n] f32[m]",
    lambda keys, x: (
        jax.vmap(lambda k: random.bits(k, (2, *x.shape)))(keys),
        keys[::-1],
        jnp.concatenate([keys, keys]),
    ),
)
case(
    "random_seeds", "i32[n]", jax.vmap(lambda i: random.key_data(random.fold_in(random.key(i), 3)))
)
case(
    "random_categorical",
    KEY + X,
    lambda key, x: (random.categorical(key, x), random.categorical(key, x, 0)),
)
case("random_gamma", KEY + X, lambda key, x: random.gamma(key, abs(x) + 0.5), tolerance=1e-4)
case("random_poisson", KEY + X, lambda key, x: random.poisson(key, 8 * abs(x)))
case(
    "random_scan_keys",
    KEY + V,
    lambda key, x: lax.map(random.normal, random.split(key, x.shape[0])),
)
case(
    "random_permutation",
    KEY + X,
    lambda key, x: (
        random.permutation(key, x.shape[0]),
        random.permutation(key, x, 1, independent=True),
    ),
    stock=False,
)
case(
    "rng_bit_generator",
    "u32[4]" + X,
    lambda state, x: lax.rng_bit_generator(state, x.shape),
    exact="nm",
)

# Linear algebra.
SPD = "spd[m,n,n]"
case("cholesky", SPD, jnp.linalg.cholesky)
case("cholesky_fails", "f32[n,n]", lambda x: jnp.linalg.cholesky(-x @ x.T))
case("lu", "f32[m,n,n]", lax.linalg.lu, tolerance=1e-4)
case("lu_rectangular", X, lax.linalg.lu, tolerance=1e-4)
case(
    "triangular_solve",
    "spd[n,n] f32[n,m]",
    lambda a, b: [
        jsl.solve_triangular(a, b, trans=t, lower=low) for t in (0, 1) for low in (False, True)
    ],
)
case(
    "triangular_solve_right",
    "spd[k,n,n] f32[k,m,n]",
    lambda a, b: lax.linalg.triangular_solve(a, b, unit_diagonal=True),
    tolerance=1e-4,
)
case("solve", "spd[k,n,n] f32[k,n,m]", jnp.linalg.solve)
case("inverse", SPD, jnp.linalg.inv)
case(
    "determinant",
    "f32[m,n,n]",
    lambda x: (jnp.linalg.det(x), jnp.linalg.slogdet(x)),
    tolerance=1e-4,
    variant=lambda sizes: min(sizes["n"], 4),
)
case(
    "linalg_grad",
    "spd[n,n] f32[n]",
    grad(lambda a, b: (jnp.linalg.solve(a, b), jnp.linalg.cholesky(a), jnp.linalg.slogdet(a)[1])),
    long=True,
    tolerance=1e-4,
    variant=lambda sizes: min(sizes["n"], 3),
)
case(
    "batched_decompositions",
    "spd[n,3,3]",
    each(named(jnp.linalg, "qr eigh svd eigvals")),
    tolerance=1e-4,
)
case(
    "batched_tridiagonal_solve",
    "f32[n,4]",
    lambda x: lax.linalg.tridiagonal_solve(
        x.at[:, 0].set(0), 9 + x, x.at[:, -1].set(0), x[..., None]
    ),
)


def tridiagonal(x, b):
    return lax.linalg.tridiagonal_solve(jnp.cos(x), 3 + x * x, jnp.sin(x), b)


def reflections(x):
    vectors, taus = jnp.linalg.qr(x, "raw")
    return vectors, taus, lax.linalg.ormqr(vectors.mT, taus, x * x, transpose=True)


def svd(x, full=False, algorithm=None):
    return lax.linalg.svd(x, full_matrices=full, algorithm=algorithm)


_FACTORS = {"tolerance": 1e-4, **_SLOW}
case("tridiagonal_solve", "c64[k,n] c64[k,n,m]", tridiagonal, stock=False)
case("tridiagonal_solve_grad", V + "f32[n,2]", grad(tridiagonal), least=2, **_SLOW)
case("qr", X, lambda x: (jnp.linalg.qr(x), jnp.linalg.qr(x, "complete")), stock=False)
case("qr_pivoting", "c64[k,n,m]", lambda x: lax.linalg.qr(x, pivoting=True), **_FACTORS)
case("qr_reflections", X, reflections, **_FACTORS)
case("qr_grad", "f32[n,3]", grad(jnp.linalg.qr), least=3, **_FACTORS)
case("svd_values", "f32[k,n,m]", jnp.linalg.svdvals, stock=False)
case("svd_rows", "f32[m,n,4]", lambda x: (svd(x), svd(x, True)), stock=False)
case("svd_columns", "c64[3,n]", lambda x: (svd(x), svd(x, True)), **_FACTORS)
case("svd_grad", "f32[n,3]", grad(svd), least=4, **_FACTORS)
case("svd_both_sides", X, svd, exact="nm", **_FACTORS)
case("lstsq", "f32[n,3] f32[n,m]", jnp.linalg.lstsq, least=4, **_FACTORS)
case("eigh_dynamic_matrix", SPD, lambda x: jnp.linalg.eigvalsh(x).mean(0), exact="n")
case("fft", "f32[n,m,6]", lambda x: (jnp.fft.fft(x), jnp.fft.irfft(jnp.fft.rfft(x) * 2)))
case("fft_dynamic", "c64[m,n]", each(named(jnp.fft, "fft ifft fft2")), stock=False)
case(
    "fft_real",
    "f32[m,n]",
    lambda x: (
        jnp.fft.rfft(x, norm="ortho"),
        jnp.fft.irfft2(jnp.fft.rfft2(x, norm="ortho") ** 2, x.shape, norm="ortho"),
    ),
    **_SLOW,
)
case("fft_mixed", "c64[3,n,4]", each(named(jnp.fft, "ifftn irfftn")), **_SLOW)
case("fft_grad", "f32[n,2]", grad(lambda x: abs(jnp.fft.rfft(x, 2 * len(x), 0))), **_SLOW)

# x64 mode.
case(
    "x64",
    "f64[n,m] i64[k]",
    lambda x, i: (
        x.mean(0),
        x[i],
        x.at[i].add(1),
        x.reshape(-1)[::-2],
        x.argmax(1),
        jnp.asarray(x.size) * 2**40,
    ),
    x64=True,
    tolerance=1e-12,
)
case("x64_fft", "f64[n]", jnp.fft.rfft, **_SLOW, x64=True, tolerance=1e-12)
case(
    "x64_windows",
    "f64[1,n,2] f64[3,2,2] i64[]",
    lambda x, w, i: (conv(x, w, 2), lax.dynamic_slice_in_dim(x, i * 2**33, 1, 1), rnn(x[0], w[0])),
    x64=True,
    tolerance=1e-12,
)
case(
    "x64_random",
    KEY + "f64[n,m]",
    lambda key, x: (random.bits(key, x.shape), jnp.linalg.inv(x @ x.T + jnp.eye(x.shape[0]))),
    x64=True,
    tolerance=1e-12,
)


def global_extremes(x):
    window = (1, *x.shape[1:]), (1, 1, 1), "VALID"
    highest = lax.reduce_window(x, -np.inf, lax.max, *window)
    return (highest + 2 * lax.reduce_window(x, np.inf, lax.min, *window)).sum()


case("pool_global_wild_grad", "wild[k,n,m]", jax.grad(global_extremes), **_DERIVED)


def global_means(x):
    window, x = (1, *x.shape[1:]), x / x[0].size
    return [lax.reduce_window(x, 0.0, lax.add, window, s, "VALID") for s in (window, (1, 1, 1))]


case("pool_global_mean_grad", "f32[k,n,m]", grad(global_means), **_DERIVED)
