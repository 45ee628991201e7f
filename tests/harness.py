"""Compares with per-shape `jax.jit`, and counts compiles through `jax.monitoring`."""

import inspect
import itertools
import os
import pathlib
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import polyshape as ps
from examples.counting import count_compiles
from polyshape.kernels.grouping import work

ROOT = pathlib.Path(__file__).parent.parent
_turn = itertools.count()


def garbage(shape, dtype):
    """Stands in for the buffer that arguments are padded into. Each call starts elsewhere."""
    if dtype == jax.dtypes.float0:
        return np.zeros(shape, dtype)
    if dtype == np.bool_:
        values = [True, False, True]
    elif jnp.issubdtype(dtype, jnp.integer):
        values = [jnp.iinfo(dtype).max, jnp.iinfo(dtype).min, 1, jnp.iinfo(dtype).max - 1]
    else:
        values = [np.nan, np.inf, -np.inf, 3e4, -3e4]
    return np.resize(np.roll(np.array(values, dtype), next(_turn)), shape)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0.5, 1, shape).astype(np.float32)


def _numbers(x):
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def assert_same(actual, expected, tolerance=1e-5):
    """The same tree, shapes and types; integers equal; each float equal up to rounding.

    The tolerance is relative to the element. Below 1 it is absolute, but shrinks if all the results
    are small. So a large element hides nothing.
    """
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    inexact = (x for x in jax.tree.leaves(expected) if jnp.issubdtype(x.dtype, jnp.inexact))
    floor = min(max((_sizes(_wide(x)).max(initial=0) for x in inexact), default=0), 1)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if isinstance(a, jax.Array) and isinstance(b, jax.Array):
            assert jax.typeof(a).weak_type == jax.typeof(b).weak_type
        a, b = _numbers(a), _numbers(b)
        if not jnp.issubdtype(b.dtype, jnp.inexact):
            np.testing.assert_array_equal(a, b)
            continue
        limit = max(tolerance, 2 * float(jnp.finfo(b.dtype).eps))
        a, b = _wide(a), _wide(b)
        _assert_within(a, b, limit * np.maximum(_sizes(b), floor))


def assert_as_accurate(actual, expected, exact):
    """For long sums that cancel, where `jax.jit`'s own error is past the tolerance.

    `exact` is the answer in 64 bits. An element may miss it by its own last bits, and by 32 times
    the median error of `expected`: about four times the largest among thousands.
    """
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b, c in zip(*map(jax.tree.leaves, (actual, expected, exact)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        last_bits = 4 * float(jnp.finfo(b.dtype).eps)
        a, b, c = map(_wide, (a, b, c))
        _assert_within(a, c, last_bits * _sizes(c) + 32 * np.median(abs(b - c)))


def _wide(x):
    return np.asarray(x).astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _sizes(x):
    return np.where(np.isfinite(x), abs(x), 0)


def _assert_within(a, b, allowed):
    wrong = ~np.isclose(a, b, rtol=0, atol=allowed, equal_nan=True)
    assert not wrong.any(), f"{a[wrong]}, not {b[wrong]}, at {np.argwhere(wrong).tolist()[:9]}"


def check(model, fn, calls, compiles, tolerance=1e-5):
    """Runs `calls` through `model` and `jax.jit(fn)`, and asserts the model's compile count."""
    reference = jax.jit(fn)
    expected = [reference(*args) for args in calls]
    before = model.stats.compiles
    with count_compiles() as seen:
        actual = [model(*args) for args in calls]
    for a, b in zip(actual, expected, strict=True):
        assert_same(a, b, tolerance)
    assert len(seen) == model.stats.compiles - before == compiles


def sentence(params, ids):
    """A tiny encoder with no masks, whose rows are independent."""
    x = params["words"][ids]
    x = x + jax.nn.softmax(x @ x.mT) @ x
    return {"mean": x.mean(1), "tokens": jnp.tanh(x @ params["out"])}


WEIGHTS = {"words": floats(50, 4), "out": floats(4, 2)}


def encode(ids):
    return sentence(jax.tree.map(jnp.asarray, WEIGHTS), ids)


def ids(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 50, shape, dtype=np.int32)


def export_encoder(**options):
    options = {"buckets": {"batch": [1, 2, 4], "seq": [4, 8]}, **options}
    return ps.export(sentence, ids(2, 3), dynamic_axes=("batch, seq",), params=WEIGHTS, **options)


def strategies(model):
    return {name: report.strategy for name, report in model.explain().dims.items()}


def kernels_for_anything():
    """The kernels take every op that they can, as they otherwise do only in a heavy model."""
    return mock.patch.multiple(work, **{name: 0 for name in vars(work) if name.startswith("LEAST")})


def line_of(fn, text):
    """`file:line` of the line of `fn` that holds `text`."""
    lines, first = inspect.getsourcelines(fn)
    offset = max(i for i, line in enumerate(lines) if text in line)
    return f"{os.path.basename(inspect.getsourcefile(fn))}:{first + offset}"


def run_python(*args, cwd=ROOT, python=sys.executable, env=None):
    env = {**os.environ, "PYTHONPATH": str(ROOT)} if env is None else env
    done = subprocess.run(
        [python, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
