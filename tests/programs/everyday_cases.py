"""Small functions of the kinds that people report trouble with under variable shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    fn: Callable
    axes: tuple[dict[int, str] | None, ...]
    make_args: Callable
    sizes: list[dict[str, int]]
    eager: bool = False


CASES: list[Case] = []


def case(axes, make_args, sizes, eager=False):
    def add(fn):
        CASES.append(Case(fn.__name__, fn, tuple(axes), make_args, sizes, eager))
        return fn

    return add


def f32(rng, *shape):
    # Off-centre, so that padding with zeros shifts means, maxima and norms.
    return rng.normal(0.5, 1.0, shape).astype(np.float32)


def i32(rng, high, *shape):
    return rng.integers(0, high, shape).astype(np.int32)


def key_words(rng):
    return rng.integers(0, 2**32, 2, dtype=np.uint32)


def ns(*values):
    return [{"n": v} for v in values]


def dims(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def vector(rng, n):
    return (f32(rng, n),)


def rows(rng, n):
    return (f32(rng, n, 3),)


N = {0: "n"}


def conv1d(x, w, stride=1, padding="SAME"):
    return lax.conv_general_dilated(
        x[None], w, (stride,), padding, dimension_numbers=("NWC", "WIO", "NWC")
    )[0]


@case([N, None], lambda r, n: (np.sort(f32(r, n)), f32(r, 5)), ns(1, 2, 17))
def searchsorted_table(knots, queries):
    return jnp.searchsorted(knots, queries, side="right")


@case([None, N, N], lambda r, n: (f32(r, 5), np.sort(f32(r, n)), f32(r, n)), ns(2, 3, 17))
def interp_curve(t, knots, heights):
    return jnp.interp(t, knots, heights)


@case([N, None], lambda r, n: (f32(r, n, 2), f32(r, 5, 2, 3)), ns(1, 8, 9, 17))
def strided_same_conv(audio, w):
    return conv1d(audio, w, stride=2)


@case([N], vector, ns(2, 3, 17))
def reflect_smooth(x):
    y = jnp.pad(x, 2, mode="reflect")
    return (y[:-4] + y[2:-2] + y[4:]) / 3


@case([N, N], lambda r, n: (f32(r, n, 3), f32(r, n, 1)), ns(1, 3, 17))
def numpy_shape_check(x, scale):
    # A library-style check that hands the shapes to NumPy.
    assert np.broadcast_shapes(x.shape, scale.shape) == x.shape
    return x * scale


@case(
    [{0: "m"}, {0: "g"}, {0: "g"}],
    lambda r, m, g: (f32(r, m, 4), f32(r, g, 4, 3), r.multinomial(m, [1 / g] * g).astype(np.int32)),
    dims("m g", (1, 1), (7, 3), (3, 5)),
)
def expert_matmul(tokens, experts, counts):
    return lax.ragged_dot(tokens, experts, counts)


@case([N], rows, ns(1, 2, 17))
def centre_unless_single(x):
    if x.shape[0] == 1:
        return x
    return x - x.mean(axis=0)


@case(
    [N, {0: "g"}], lambda r, n, g: (f32(r, n, 3), f32(r, g, 3)), dims("n g", (1, 1), (5, 9), (3, 0))
)
def optional_neighbours(own, extra):
    everyone = jnp.concatenate([own, extra])
    return jnp.exp(-jnp.sum((own[:, None] - everyone[None]) ** 2, -1)).sum(1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Summary:
    total: jax.Array
    scaled: jax.Array


@case([N], rows, ns(1, 3, 17))
def dataclass_out(x):
    return Summary(x.sum(0), 2 * x)


@case([N], rows, ns(1, 3, 17))
def int_keyed_out(x):
    return {power: (x**power).mean(0) for power in (1, 2)}


def _ignore(_):
    pass


@case([N], vector, ns(1, 3, 17))
def host_check(x):
    jax.debug.callback(_ignore, jnp.isfinite(x).all())
    return x * 0.5


_TABLE = np.random.default_rng(0).normal(size=(4096, 64)).astype(np.float32)  # 1 MiB


@case([N], lambda r, n: (i32(r, 4096, n),), ns(1, 3, 17))
def captured_weights(ids):
    return jnp.asarray(_TABLE)[ids].mean(0)


@case([N], rows, ns(1, 3, 17))
def pooled_score(x):
    return jnp.tanh(x).mean()


@case(
    [N, N, N, None],
    lambda r, n: (f32(r, n, 4), f32(r, n, 4), f32(r, n, 4), np.asarray(0.1, np.float32)),
    ns(1, 3, 17),
)
def momentum_step(weights, grads, velocity, rate):
    velocity = 0.9 * velocity + grads
    return weights - rate * velocity, velocity


@case([N], rows, ns(1, 16, 17))
def row_energy(points):
    return jnp.sum(points * points, axis=1)


@case([N, N], lambda r, n: (f32(r, n), f32(r, n)), ns(1, 3, 17))
def gp_loglik(t, y):
    cov = jnp.exp(-jnp.abs(t[:, None] - t[None])) + 0.5 * jnp.eye(t.shape[0])
    chol = jnp.linalg.cholesky(cov)
    z = jax.scipy.linalg.solve_triangular(chol, y, lower=True)
    return -0.5 * z @ z - jnp.log(jnp.diag(chol)).sum() - 0.5 * t.shape[0] * np.log(2 * np.pi)


@case([N, None], lambda r, n: (f32(r, n, 2), f32(r, 3, 2, 2)), ns(1, 3, 17))
def stacked_same_convs(x, w):
    for _ in range(2):
        x = jnp.tanh(conv1d(x, w) + 0.3)
    return x


@case([N, None], lambda r, n: (f32(r, n, 3), 0.3 * f32(r, 3, 3)), ns(1, 3, 17))
def two_way_rnn(xs, w):
    def step(h, x):
        h = jnp.tanh(h @ w + x + 0.2)
        return h, h

    last, forward = lax.scan(step, jnp.zeros(3), xs)
    _, backward = lax.scan(step, jnp.zeros(3), xs, reverse=True)
    return last, forward + backward


@case([None, N], lambda r, n: (f32(r, 3, 3), f32(r, n, 3)), ns(1, 3, 17))
def grad_through_row_norm(w, x):
    # A row of zeros has a NaN derivative, and the sum over rows carries it into d/dw.
    return jax.grad(lambda w: jnp.linalg.norm(x @ w, axis=1).max())(w)


@case([None, {1: "n"}], lambda r, n: (key_words(r), f32(r, 3, n)), ns(1, 3, 17))
def dropout_inner_axis(words, x):
    keep = jax.random.bernoulli(jax.random.wrap_key_data(words), 0.5, x.shape)
    return jnp.where(keep, 2 * x, 0)


@case([N], vector, ns(0, 1, 3, 17), eager=True)
def masked_assign(x):
    return x.at[x > 1].multiply(0.5)


@case([N], vector, ns(0, 1, 3, 17), eager=True)
def select_then_sum(x):
    return jnp.log(x[x > 0]).sum()


@case([N], lambda r, n: (i32(r, 5, n),), ns(0, 1, 3, 17), eager=True)
def label_counts(labels):
    return jnp.unique(labels, return_counts=True)


@case([N], lambda r, n: (i32(r, 5, n),), ns(1, 3, 17))
def unique_sized(labels):
    return jnp.unique(labels, size=labels.shape[0], fill_value=-1)


@case([N], vector, ns(1, 8, 9, 17))
def pad_to_block(x):
    return jnp.pad(x, (0, -x.shape[0] % 8)).reshape(-1, 8).sum(1)


@case([N], vector, ns(1, 3, 17))
def divide_by_len(x):
    return x.sum() / len(x)


@case([N, None], lambda r, n: (f32(r, n, 3), f32(r, 32, 3)), ns(1, 17, 32))
def learned_positions(x, table):
    return x + table[: x.shape[0]]


@case([N], vector, ns(3, 4, 17))
def top_three(x):
    return lax.top_k(x, 3)


@case([N], vector, ns(1, 3, 17))
def parallel_scan(x):
    return lax.associative_scan(jnp.maximum, x)


@case([N], vector, ns(2, 7, 17))
def spectrum(x):
    return jnp.abs(jnp.fft.rfft(x))
