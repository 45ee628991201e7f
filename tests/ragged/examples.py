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


def _total(results):
    """A sum in which every element counts differently, and padding not at all."""
    floats = [x for x in jax.tree.leaves(results) if is_float(x)]
    return sum((jnp.sin(x.real + 2 * x.imag).astype(float).sum() for x in floats), 0.0)


def gradient(fn):
    """Of the total of `fn(shared, *args)`, for `shared` and for each float among the arguments."""

    def of(shared, *args):
        data = data_of(args)

        def loss(shared, floats):
            given = [x if new is None else new for x, new in zip(data, floats, strict=True)]
            return _total(data_of(fn(shared, *with_data(args, tuple(given)))))

        floats = [x if is_float(x) else None for x in data]
        summed, own = jax.grad(loss, (0, 1))(shared, floats)
        return summed, [with_data(x, g) for x, g in zip(args, own, strict=True) if g is not None]

    return of


def check_gradients(fn, shared, examples, axes, tolerance=1e-5, expected=None, **options):
    """`fn(shared, *example)`: the gradient for `shared` is the sum of the examples'."""
    expected = expected or [jax.jit(gradient(fn))(shared, *example) for example in examples]
    mapped = ps.vmap(fn, (None, *[0] * len(examples[0])))
    summed, own = once(gradient(mapped), shared, *poisoned(examples, axes, **options))
    terms = [each for each, _ in expected]
    # A sum is as accurate as its largest term.
    largest = jax.tree.map(lambda *xs: np.abs(np.nan_to_num(xs)).max(initial=0), *terms)
    total = jax.tree.map(lambda *xs: np.sum(xs, 0, dtype=xs[0].dtype), *terms)
    assert_same((summed, largest), (total, largest), tolerance * len(examples))
    for actual, (_, each) in zip(ps.unstack(own) if own else [], expected, strict=bool(own)):
        assert_same(actual, each, tolerance)
