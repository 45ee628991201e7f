"""Idioms from signal processing, graphs and numerics, each with sizes in one bucket.

The right answer is `jax.jit(fn)(*args)` for `args` in `calls()`. An `eager` case has no `jit`.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import sparse


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    fn: Callable
    axes: tuple
    calls: Callable[[], list[tuple]]
    eager: bool = False


CASES: list[Case] = []
N = {0: "n"}
HW = {0: "h", 1: "w"}
SIZES = (19, 22, 27, 32)
PAIRS = ((19, 30), (22, 17), (27, 27), (32, 21))


def case(axes, make, sizes=SIZES, eager=False):
    def calls():
        rng = np.random.default_rng(0)
        return [tuple(make(rng, *np.atleast_1d(size).tolist())) for size in sizes]

    def register(fn):
        CASES.append(Case(fn.__name__, fn, tuple(axes), calls, eager))
        return fn

    return register


def f32(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def i32(rng, high, *shape):
    return rng.integers(high, size=shape).astype("int32")


def vector(rng, n):
    return (f32(rng, n),)


def rows(rng, n):
    return (f32(rng, n, 4),)


def image(rng, h, w):
    return (f32(rng, h, w, 2),)


def series(rng, n):
    return np.cumsum(rng.uniform(0.05, 0.15, n)).astype("float32"), f32(rng, n)


# A spectrogram of audio of any length.
AUDIO = (70, 85, 101, 128)


@case([N], vector, AUDIO)
def scipy_stft(wave):
    return jnp.abs(jax.scipy.signal.stft(wave, nperseg=16, noverlap=12)[2])


# Pooling to a fixed number of bins.


@case([N], rows)
def pool_floor_ceil_bins(x):
    n = x.shape[0]
    edges = [(math.floor(i * n / 3), math.ceil((i + 1) * n / 3)) for i in range(3)]
    return jnp.stack([x[a:b].max(0) for a, b in edges])


@case([N], rows)
def pool_derived_window(x):
    step = x.shape[0] // 3
    width = x.shape[0] - 2 * step
    return lax.reduce_window(x, 0.0, lax.add, (width, 1), (step, 1), "VALID") / width


@case([N], rows)
def scale_by_root_of_length(x):
    return x.sum(0) / math.sqrt(x.shape[0])


# An output size that is a float multiple of the input's.
@case([HW], image, PAIRS)
def zoom_by_float(picture):
    h, w, c = picture.shape
    return jax.image.resize(picture, (int(h * 1.5), int(w * 1.5), c), "linear")


@case([N], vector)
def keep_top_share(scores):
    return lax.top_k(scores, max(1, round(0.25 * scores.shape[0])))[0].mean()


# Rotary frequencies that depend on the length.


@case([N], rows)
def rope_numpy_table(x):
    angle = np.outer(np.arange(x.shape[0]), 100.0 ** -np.linspace(0, 1, 4))
    return x * np.cos(angle).astype("float32")


# Cutting a free axis into chunks.
@case([N], rows)
def three_uneven_chunks(x):
    return jnp.stack([part.mean(0) for part in jnp.array_split(x, 3)])


# Batches of graphs, with free numbers of nodes, edges and graphs.
def graphs(rng, n, e, g):
    counts = 1 + rng.multinomial(n - g, np.ones(g) / g).astype("int32")
    source = i32(rng, n, e)
    return f32(rng, n, 3), source, (source + 1 + i32(rng, n - 1, e)) % n, counts


GRAPHS = ((19, 40, 5), (22, 64, 7), (27, 33, 6), (32, 51, 8))
GRAPH_AXES = [N, {0: "e"}, {0: "e"}, {0: "g"}]


@case(GRAPH_AXES, graphs, GRAPHS)
def graph_mean_readout(nodes, source, target, counts):
    nodes = nodes.at[target].add(nodes[source])
    owner = jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=len(nodes))
    return jax.ops.segment_sum(nodes, owner, len(counts)) / counts[:, None]


# Each token is repeated for its predicted duration.
def timed(rng, n):
    return f32(rng, n, 4), i32(rng, 4, n)


@case([N, N], timed, eager=True)
def repeat_by_duration(tokens, durations):
    return jnp.repeat(tokens, durations, axis=0)


# Sparse matrices with a free number of entries.
@case([N, N, None], lambda r, n: (f32(r, n), i32(r, 6, n, 2), f32(r, 6)))
def sparse_product(values, places, x):
    return sparse.BCOO((values, places), shape=(6, 6)) @ x


# Interpolation and ODEs over irregular times.


@case([N, N], series)
def spline_curvatures(t, y):
    gap = jnp.diff(t)
    bend = 6 * jnp.diff(jnp.diff(y) / gap)
    below, above = gap[:-1].at[0].set(0), gap[1:].at[-1].set(0)
    return lax.linalg.tridiagonal_solve(below, 2 * (gap[:-1] + gap[1:]), above, bend[:, None])[:, 0]


# Curve fits over unequal numbers of points.
@case([N, N], series)
def fit_parabola(t, y):
    return jnp.polyfit(t, y, 2)


@case([N, N], series)
def fit_by_lstsq(t, y):
    return jnp.linalg.lstsq(jnp.stack([jnp.ones_like(t), jnp.sin(t), jnp.cos(t)], 1), y)[0]
