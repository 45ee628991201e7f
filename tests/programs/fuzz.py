"""Random programs that chain ops and gradients, compared with per-shape `jax.jit`.

A long run: `python -m tests.programs.fuzz --programs 2000`. One seed: `--first SEED --programs 1`.
"""

import functools
import multiprocessing
import os
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import lax

import polyshape as ps
from polyshape.bucketing import host
from tests import harness
from tests.programs.fuzz_counts import check_counts
from tests.programs.fuzz_kernels import check_groups, check_ties
from tests.ragged import examples as ragged

OPS = {}


def op(fn):
    """Registers `fn(x, r)`: from one rank-3 array with no empty axis to another.

    `r` holds three random integers. Axes are shuffled before each op.
    """
    OPS[fn.__name__] = fn
    return fn


def pick(r, *options):
    return options[r % len(options)]


def indices(x, r, count):
    """Integers in and out of the bounds of axis 0."""
    return (jnp.arange(count) * (r % 5 + 1) + r % 3) % (x.shape[0] + 4) - 2


@op
def pointwise(x, r):
    return pick(r[0], jnp.sin, jax.nn.softplus, lambda x: x * x / 4, lambda x: x / x.shape[0])(x)


@op
def reduce(x, r):
    fn = pick(r[0], jnp.mean, jnp.sum, jnp.var, jax.nn.logsumexp, jnp.max, jnp.min)
    y = fn(x, axis=pick(r[1], 0, (0, 1), (0, 2)), keepdims=True)
    return pick(r[2], y, x - y / 2)


@op
def softmax(x, r):
    return pick(r[0], jax.nn.softmax, jax.nn.log_softmax)(x, axis=0)


@op
def cumulative(x, r):
    return pick(r[0], lax.cumsum, lax.cummax, lax.cumlogsumexp)(x, 0, reverse=r[1] % 2 == 0) / 2


@op
def contract(x, r):
    return jnp.einsum(pick(r[0], "abc,abd->acd", "abc,dbc->adc"), x, jnp.cos(x)) / x.shape[1]


@op
def concatenate(x, r):
    return jnp.concatenate(pick(r[0], [x, -x], [x[:1], x], [x[1:], x, x[-1:]]))


@op
def pad(x, r):
    low, high = pick(r[0], (1, 2), (-1, 2), (2, -1), (x.shape[1], 0), (-x.shape[0] % 4, 0))
    return lax.pad(x, 0.25, ((low, high, r[1] % 2), (0, 0, 0), (0, 0, 0)))


@op
def index(x, r):
    n = x.shape[0]
    return x[
        pick(r[0], *np.s_[::-1, ::2, ::-3, :3, -2:, n // 2 :, : (n + 1) // 2, (n - 1) // 4 * 4 :])
    ]


@op
def dynamic_slice(x, r):
    window = lax.dynamic_slice_in_dim(jnp.concatenate([x, 2 * x]), r[0] % 12, x.shape[0])
    return lax.dynamic_update_slice_in_dim(
        jnp.pad(x, ((1, 2), (0, 0), (0, 0))), window, r[1] % 5, 0
    )


@op
def roll(x, r):
    return jnp.roll(x, r[0] % 7 - 3, 0)


@op
def reshape(x, r):
    a, b, c = x.shape
    return x.reshape(pick(r[0], (a * b, 1, c), (b, a, c), (a, c, b), (1, a, b * c), (c, b, a)))


@op
def merged(x, r):
    rows = x.reshape(-1, x.shape[2])
    inner = pick(r[0], lambda y: y @ (y.T @ y) / y.size, lambda y: y - y.mean(0), lambda y: y[::-1])
    return jnp.sin(inner(rows)).reshape(x.shape)


@op
def tile(x, r):
    return pick(r[0], lambda: jnp.tile(x, (2, 1, 1)), lambda: jnp.repeat(x, 2, 0))()


@op
def gather(x, r):
    mode = pick(r[1], "clip", "fill")
    return x.at[indices(x, r[0], pick(r[2], 3, x.shape[1]))].get(mode=mode, fill_value=0.5)


@op
def scatter(x, r):
    target = x.at[indices(x, r[0], x.shape[0])]
    return pick(r[1], target.add, target.max, target.min)(
        jnp.cos(x), mode=pick(r[2], "clip", "drop")
    )


@op
def assign(x, r):
    where = pick(r[0], *np.s_[1:, :-1, ::2, -1], np.s_[1:, :-1])
    return x.at[where].set(jnp.sin(x[where]))


@op
def sort(x, r):
    if r[0] % 2:
        return jnp.sort(x, 0, descending=r[1] % 2 == 0)
    return lax.top_k(x, pick(r[1], 1, x.shape[2]))[0]


@op
def convolve(x, r):
    kernel = np.linspace(-0.5, 0.7, 6, dtype=np.float32).reshape(1, 1, *pick(r[0], (2, 3), (6, 1)))
    if r[2] % 3 == 0:
        return lax.conv_transpose(x[..., None], kernel.T, (2, 1), "SAME")[..., 0]
    strides, dilation = pick(r[1], (1, 1), (2, 1), (3, 2)), pick(r[2], (1, 1), (1, 2))
    return lax.conv_general_dilated(x[:, None], kernel, strides, "SAME", rhs_dilation=dilation)[
        :, 0
    ]


@op
def pool(x, r):
    init, fn = pick(r[0], (0.0, lax.add), (-np.inf, lax.max))
    return lax.reduce_window(x, init, fn, (2 + r[1] % 2, 2, 1), (1 + r[2] % 3, 1, 1), "SAME") / 2


@op
def scan(x, r):
    def step(h, row):
        return (h := jnp.sin(h / 2 + row - row.mean())), h

    last, rows = lax.scan(step, x[-1], x, reverse=r[0] % 2 == 0)
    return rows + last


@op
def branch(x, r):
    return lax.cond(jnp.asarray(x.shape[0]) % 2 == r[0] % 2, lambda: x - x.mean(), lambda: x[::-1])


@op
def loop(x, r):
    def shrink(v):
        return lax.while_loop(lambda c: ~(c[0] < 0.5), lambda c: (c[0] / 2, c[1] + 1), (v, 0.0))[1]

    return (
        x
        + jax.vmap(shrink)(jnp.arange(x.shape[0]) + 0 * lax.stop_gradient(x[:, 0, 0])).reshape(
            -1, 1, 1
        )
        / 4
    )


@op
def noise(x, r):
    return x + pick(r[1], jax.random.normal, jax.random.uniform)(jax.random.key(r[0]), x.shape)


@op
def solve(x, r):
    a = jnp.sin(x) @ jnp.sin(x).mT / x.shape[2] + jnp.eye(x.shape[1])
    return jnp.linalg.solve(a, x) if r[0] % 2 else jnp.linalg.cholesky(a)


@op
def remat(x, r):
    return jax.checkpoint(lambda x: jnp.sin(x - x.mean(0)))(x)


def draw_steps(rng):
    return [
        (str(rng.choice(list(OPS))), rng.permutation(3).tolist(), rng.integers(0, 840, 3).tolist())
        for _ in range(rng.integers(2, 5))
    ]


def program(seed):
    """A function, its description, and its `dynamic_axes`."""
    rng = np.random.default_rng(seed)
    steps = draw_steps(rng)
    differentiate = rng.random() < 0.4

    def forward(x):
        for name, order, r in steps:
            x = OPS[name](x.transpose(order), r)
        return x

    def fn(x):
        return (
            jax.value_and_grad(lambda x: jnp.sin(forward(x)).mean())(x)
            if differentiate
            else forward(x)
        )

    axes = pick(rng.integers(99), "a, b, c", "a, b, 3", "a, 2, c", "2, 3, c", "a, a, c")
    return fn, f"{'grad of ' * differentiate}{steps} on [{axes}]", axes


def check_program(seed):
    """Odd seeds run under `ps.jit`, even ones under `ps.export`. Nothing may fall back."""
    fn, _, axes = program(seed)
    rng = np.random.default_rng([seed, 1])
    bucket = int(rng.integers(4, 8))
    calls = []
    for low in (1, bucket - 2):
        sizes = dict(zip("abc", rng.integers(low, bucket + 1, 3), strict=True))
        shape = [int(sizes.get(axis, axis)) for axis in axes.split(", ")]
        calls.append((rng.normal(0.5, 1, shape).astype(np.float32),))
    options = {"dynamic_axes": (axes,), "buckets": [bucket], "strict": True}
    model = ps.jit(fn, **options) if seed % 2 else ps.export(fn, *calls[0], **options)
    for args in calls:
        harness.assert_same(model(*args), jax.jit(fn)(*args), 1e-4)
    assert 1 <= model.stats.compiles <= min(len(model.explain().variants), len(calls))
    if not seed % 2:
        harness.assert_same(model.map(calls), [model(*args) for args in calls], 1e-4)


def check_growing(seed):
    """The same program after a concatenation, where the axis keeps its argument's capacity."""
    inner, _, _ = program(seed)

    def fn(past, new):
        whole = jnp.concatenate([past, new])
        return whole, inner(whole), past.sum()

    rng = np.random.default_rng([seed, 2])
    sizes = rng.integers(1, (7, 3, 5))
    args = harness.floats(sizes[0], sizes[2], 3), harness.floats(sizes[1], sizes[2], 3)
    axes = ("a, b, 3", "t, b, 3" if seed % 2 else "_, b, 3")
    buckets = {"a": [8], "b": [4]} | ({"t": [2]} if seed % 2 else {})
    results = ps.export(fn, *args, dynamic_axes=axes, buckets=buckets).padded(*args)
    assert results[0].capacity == (8, 4, 3)
    harness.assert_same(jax.tree.map(np.asarray, results), jax.jit(fn)(*args), 1e-4)


def check_with_kernels(seed):
    with harness.kernels_for_anything():
        check_program(seed)


def with_weight(w, x, r):
    """One of the ways in which a model uses a weight of shape (5, 5), all along axis 0."""
    ids = indices(x, r[1], len(x))
    rows = jnp.stack([x.mean((1, 2)) * k for k in (1, -1, 0.5, 2, 0)], 1)

    def recurrent():
        return lax.scan(lambda h, row: (jnp.tanh(h @ w + row),) * 2, w[0], rows)[1]

    return x + pick(
        r[0],
        lambda: jnp.tanh(rows @ w.T + w[1]),
        lambda: w.at[ids].get(mode=pick(r[2], "clip", "fill"), fill_value=0),
        lambda: rows * jnp.tanh(rows.mean(0) @ w),
        lambda: lax.conv_general_dilated(rows.T[None], w[..., None] * w[0, :3], (1,), "SAME")[0].T,
        lambda: lax.scan(lambda h, v: (jnp.sin(h * v + h.mean(0)), None), rows, w[:2])[0],
        lambda: lax.cond(x.sum() > 2, lambda: jnp.sin(rows @ w), lambda: rows * w[2]),
        lambda: jnp.sin(rows @ w) if len(x) > 3 else rows[::-1] + w[: len(x)],
        recurrent,
    )().mean(1).reshape(-1, 1, 1)


def check_ragged(seed):
    """The ops on a ragged batch, with a shared weight. Most programs have one ragged axis."""
    rng = np.random.default_rng([seed, 3])
    steps, uses = draw_steps(rng), rng.integers(0, 840, 3).tolist()
    at = rng.integers(len(steps))

    def fn(w, x):
        for i, (name, order, r) in enumerate(steps):
            x = OPS[name]((with_weight(w, x, uses) if i == at else x).transpose(order), r)
        return x, w[0, 0]  # It sets the scale of the tolerance, where all of `x` cancels.

    axes = pick(rng.integers(99), "a, 2, 3", "a, 2, 3", "a, 1, 2", "3, b, 2", "a, b, 2", "a, a, 2")
    examples = []
    for sizes in ({"a": a, "b": b} for a, b in rng.integers(1, (10, 5), (3, 2))):
        shape = [int(sizes.get(axis, axis)) for axis in axes.split(", ")]
        examples.append((rng.normal(0.5, 1, shape).astype(np.float32),))
    w = harness.floats(5, 5) / 3
    if seed % 2:
        ragged.check_gradients(fn, w, examples, (axes,), 1e-4)
    else:
        ragged.check_values(functools.partial(fn, jnp.asarray(w)), examples, (axes,), 1e-4)


CHECKS = {
    "counts": check_counts,
    "ragged": check_ragged,
    "plain": check_program,
    "growing": check_growing,
    "kernels": check_with_kernels,
    "groups": check_groups,
    "ties": check_ties,
}


def _attempt(kind, seed):
    host.blank = harness.garbage
    warnings.simplefilter("error", ps.FallbackWarning)
    try:
        CHECKS[kind](seed)
    except Exception:
        described = "" if kind in ("groups", "ties", "ragged", "counts") else program(seed)[1]
        return f"seed {seed}: {described}\n{traceback.format_exc(limit=-2)[-900:]}"
    return None


def main(_):
    seeds = range(flags.FLAGS.first, flags.FLAGS.first + flags.FLAGS.programs)
    failures = 0
    with multiprocessing.get_context("spawn").Pool(
        flags.FLAGS.workers, maxtasksperchild=100
    ) as workers:
        for done, failure in enumerate(
            workers.imap_unordered(functools.partial(_attempt, flags.FLAGS.kind), seeds), 1
        ):
            failures += failure is not None
            if failure or done % 100 == 0:
                print(failure or f"{done} programs", flush=True)
    print(f"{len(seeds) - failures} passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    flags.DEFINE_integer("programs", 2000, "How many programs to run.")
    flags.DEFINE_integer("first", 0, "The first seed.")
    flags.DEFINE_integer("workers", os.cpu_count(), "How many processes to use.")
    flags.DEFINE_enum("kind", "plain", list(CHECKS), "Which generator, and how it is run.")
    app.run(main)
