"""Compares a function on a ragged batch with `jax.jit` of it on each example."""

import jax
import jax.numpy as jnp
import numpy as np

import polyshape as ps
from tests.harness import assert_same, count_compiles, garbage


def is_ragged(x):
    return isinstance(x, ps.Ragged)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def poisoned(examples, axes, **options):
    """The batch of `ps.stack`, with garbage where that has zeros."""
    marks = jax.tree.map(lambda x: np.ones(np.shape(x), bool), examples)

    def poison(x, real):
        if not is_ragged(x) or not isinstance(x.data, np.ndarray):
            return x
        return x.with_data(np.where(real.data, x.data, garbage(x.data.shape, x.dtype)))

    batch, real = (ps.stack(each, axes, **options) for each in (examples, marks))
    return jax.tree.map(poison, batch, real, is_leaf=is_ragged)


def data_of(tree):
    return jax.tree.map(lambda x: x.data if is_ragged(x) else x, tree, is_leaf=is_ragged)


def with_data(tree, data):
    return jax.tree.map(
        lambda x, new: x.with_data(new) if is_ragged(x) else new, tree, data, is_leaf=is_ragged
    )


def once(fn, *args):
    """`jax.jit(fn)(*args)`, which must take one compile."""
    with count_compiles() as seen:
        result = jax.jit(fn)(*args)
    assert len(seen) == 1
    return result


def check_values(fn, examples, axes, tolerance=1e-5, **options):
    """Each example is a tuple of arguments."""
    found = ps.unstack(once(ps.vmap(fn), *poisoned(examples, axes, **options)))
    for actual, example in zip(found, examples, strict=True):
        assert_same(actual, jax.jit(fn)(*example), tolerance)


def weighted(fn):
    """Only the results that are floats, each element with a weight of its own."""

    def weigh(y):
        places = (jax.lax.broadcasted_iota(float, y.shape, i) * (i + 1) for i in range(y.ndim))
        return (y.real + 2 * y.imag).astype(float) * jnp.cos(sum(places, 0.5))

    return lambda *args: [weigh(y) for y in jax.tree.leaves(fn(*args)) if is_float(y)]


def gradient(fn):
    """Of the sum of all data, padding too, for `shared` and each float among the arguments."""

    def of(shared, *args):
        data = data_of(args)

        def loss(shared, floats):
            given = [x if new is None else new for x, new in zip(data, floats, strict=True)]
            return sum((y.sum() for y in data_of(fn(shared, *with_data(args, tuple(given))))), 0.0)

        floats = [x if is_float(x) else None for x in data]
        summed, own = jax.grad(loss, (0, 1))(shared, floats)
        return summed, [with_data(x, g) for x, g in zip(args, own, strict=True) if g is not None]

    return of


def gradients_alone(fn, shared, examples):
    return [jax.jit(gradient(weighted(fn)))(shared, *example) for example in examples]


def gradients_together(fn, shared, examples, axes, **options):
    mapped = ps.vmap(weighted(fn), (None, *[0] * len(examples[0])))
    return once(gradient(mapped), shared, *poisoned(examples, axes, **options))


def assert_same_gradients(together, alone, tolerance=1e-5):
    """That for a shared array is the sum of the examples'. All are of weights of about 1."""
    (summed, own), one = together, np.float32(1)
    total = jax.tree.map(lambda *xs: np.sum(xs, 0, xs[0].dtype), *(each for each, _ in alone))
    assert_same((summed, one), (total, one), tolerance * len(alone))
    for actual, (_, each) in zip(ps.unstack(own) if own else [], alone, strict=bool(own)):
        assert_same((actual, one), (each, one), tolerance)


def check_gradients(fn, shared, examples, axes, tolerance=1e-5, **options):
    """For `fn(shared, *example)`."""
    together = gradients_together(fn, shared, examples, axes, **options)
    assert_same_gradients(together, gradients_alone(fn, shared, examples), tolerance)
