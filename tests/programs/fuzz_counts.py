"""Random programs whose sizes come from data or change in a loop, compared with eager JAX.

Each op takes rows of width 2 to others, and any number of them, 0 included.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import polyshape as ps
from polyshape.ir import sizes
from polyshape.runtime.calling import counting
from tests.harness import assert_same
from tests.ops.python_loops import eagerly

OPS = []


def op(fn):
    OPS.append(fn)
    return fn


def count(x, r):
    return (x[:, r % 2] > (-1, 0, 1, 9)[r % 4]).sum()


@op
def select(x, r):
    return x[x[:, r % 2] > (-1, 0, 1, 9)[r // 2 % 4]]


@op
def reorder(x, r):
    return (
        x[jnp.argsort(x[:, 0])][:: (-1, 2, 1)[r % 3]]
        + jnp.cumsum(x, 0)[: len(x) : (-1, 2, 1)[r % 3]].sum()
    )


@op
def cut(x, r):
    k = count(x, r // 5)
    return x[(slice(k), slice(k, None), slice(-k, -1), slice(k, k + 2), slice(k, None, -2))[r % 5]]


@op
def overwrite(x, r):
    return x.at[: count(x, r)].multiply(0.5)


@op
def repeat(x, r):
    return jnp.repeat(x, (x[:, 0] > 0) * (r % 4), 0)


@op
def distinct(x, r):
    return jnp.unique(lax.stop_gradient(jnp.sign(x)), axis=0) + x.sum(0) / 8


@op
def histogram(x, r):
    bins = jnp.bincount((x[:, 0] > 0) * (r % 7), x[:, 1])
    return jnp.stack([bins, jnp.arange(len(bins)) / 4], 1)


@op
def branch(x, r):
    if len(x) > r % 3:
        return x[1:] - x[0]
    return jnp.concatenate([x, jnp.ones((1, 2))])


@op
def guarded(x, r):
    return lax.cond(count(x, r) > 0, lambda: x - x.max(0) / 2, lambda: x[: r % 3])


@op
def groups(x, r):
    inner = OPS[r % 5]

    def step(h, k):
        own = inner(x[x[:, 1] > k - 1] + h, r // 5)
        return h / 2 + own.sum(0) / 16, jnp.sin(own).sum(0)

    return jnp.concatenate([x, lax.scan(step, jnp.zeros(2), jnp.arange(3))[1]])


@op
def carried(x, r):
    inner = OPS[r % 5]
    return lax.fori_loop(0, 2, lambda i, y: jnp.concatenate([inner(y, r // 5), x[:i] / 2]), x)


def until(x, r):
    def step(y):
        return jnp.concatenate([y[y[:, 0] > -1], jnp.ones((1 + r % 3, 2))])

    return lax.while_loop(lambda y: len(y) < 7 + r % 9, step, x)


def program(seed):
    rng = np.random.default_rng([seed, 4])
    differentiates = seed % 3 == 2
    ops = OPS if differentiates else [*OPS, until]
    steps = [
        (ops[rng.integers(len(ops))], int(rng.integers(840))) for _ in range(rng.integers(2, 4))
    ]

    def forward(x):
        for fn, r in steps:
            x = fn(x, r)
        return x

    return jax.value_and_grad(lambda x: jnp.sin(forward(x)).sum()) if differentiates else forward


def check_counts(seed):
    """Odd seeds run under `ps.jit`, even ones under `ps.export`. Rooms start at 2, and overflow."""
    fn, rng = program(seed), np.random.default_rng([seed, 5])
    # Eighths, so that no comparison turns on rounding.
    calls = [
        (rng.integers(-16, 17, (n, 2)) / 8 + 1 / 64 + shift).astype(np.float32)
        for n, shift in ((5, 0), (7, -9), (1, 0), (8, 3))
    ]
    options = {"dynamic_axes": ({0: "n"},), "buckets": [8], "strict": True}
    with (
        mock.patch.multiple(sizes, SMALL_ROOM=2, LEAST_ROOM=2),
        mock.patch.multiple(counting, LEAST_ROOM=2, _ROOMS=ps.buckets.power_of_two()),
    ):
        model = ps.jit(fn, **options) if seed % 2 else ps.export(fn, calls[0], **options)
        for x in calls:
            found = jax.tree.map(np.asarray, model(x))
            assert_same((found, np.float32(1)), (eagerly(fn, x), np.float32(1)), 1e-4)
