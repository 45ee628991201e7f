"""`ps.ops`, against the JAX functions that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from polyshape import ops
from tests.harness import assert_same, check, count_compiles, floats

KEY = jax.random.key(0)


def affine(a, b):
    return a[0] * b[0], b[0] * a[1] + b[1]


def with_nan(x):
    return jnp.sort(jnp.round(x).at[0].set(np.nan))


# Each takes the function under test, and two vectors.
TWINS = {
    "searchsorted": (
        jnp,
        lambda f, x, y: [f(with_nan(x), with_nan(y), side) for side in ("left", "right")],
    ),
    "digitize": (jnp, lambda f, x, y: (f(y, jnp.sort(x)), f(y, -jnp.sort(x), right=True))),
    "interp": (
        jnp,
        lambda f, x, y: (f(y, jnp.sort(x), x), jax.grad(lambda y: f(y, jnp.sort(x), x).sum())(y)),
    ),
    "linspace": (
        jnp,
        lambda f, x, y: (f(0, y[0], x.shape[0]), f(x[0], y, x.shape[0], endpoint=False)),
    ),
    "convolve": (jnp, lambda f, x, y: [f(x, y, mode) for mode in ("full", "same", "valid")]),
    "associative_scan": (
        lax,
        lambda f, x, y: (
            f(affine, (jnp.sin(x), x)),
            f(jnp.add, jnp.outer(x, y), True, 1),
            jax.grad(lambda x: f(jnp.multiply, jnp.sin(x)).sum())(x),
        ),
    ),
    "permutation": (
        jax.random,
        lambda f, x, y: (f(KEY, x), f(KEY, y.shape[0]), f(KEY, jnp.outer(x, y), 1)),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.long if i % 2 else ()) for i, n in enumerate(TWINS)]
)
@pytest.mark.long
def test_twins(name, reloaded):
    module, use = TWINS[name]
    calls = [(floats(n), floats(m, seed=1)) for n, m in [(1, 1), (2, 7), (8, 3), (5, 5)]]
    expected = [jax.jit(lambda x, y: use(getattr(module, name), x, y))(*args) for args in calls]
    options = {"dynamic_axes": ("n", "m"), "buckets": [8], "strict": True}

    def twin(x, y):
        return use(getattr(ops, name), x, y)

    assert_same(jax.jit(twin)(*calls[1]), expected[1])
    original = ps.jit(lambda x, y: use(getattr(module, name), x, y), **options)
    for model in (reloaded(ps.export(twin, *calls[1], **options)), original):
        for args, result in zip(calls, expected, strict=True):
            assert_same(model(*args), result)
        assert model.stats.compiles <= 1 + (name in ("convolve", "linspace"))


def halving_loop(x):
    return lax.fori_loop(1, x.shape[0], lambda i, total: total / 2 + jnp.sin(x[i]) * i, x[0]).sum()


def local_attention(x):
    heads = x[None, :, None]
    return jax.nn.dot_product_attention(heads, heads, heads, local_window_size=(2, 1))


@pytest.mark.parametrize(
    "fn",
    [
        jax.value_and_grad(halving_loop),
        jax.grad(lambda x: x.prod() + x.at[0, 0].set(0).prod(0).sum()),
        local_attention,
    ],
)
@pytest.mark.long
def test_what_jax_itself_does_only_for_a_concrete_size(fn, reloaded):
    model = ps.export(fn, floats(3, 2), dynamic_axes=("n, 2",), buckets=[8], strict=True)
    check(reloaded(model), fn, [(floats(n, 2),) for n in (1, 2, 5, 8)], compiles=1)


def test_a_long_permutation_takes_more_rounds():
    def fn(x):
        return jax.random.permutation(KEY, x)

    check(ps.jit(fn, dynamic_axes=("n",)), fn, [(np.arange(n),) for n in (1625, 1626)], compiles=1)


def eager_compress(mask, x, axis=0):
    return jax.tree.map(lambda leaf: leaf[(slice(None),) * (axis % leaf.ndim) + (mask,)], x)


class Eager:
    compress, nonzero, unique = map(staticmethod, (eager_compress, jnp.nonzero, jnp.unique))


def follow(o, x):
    kept = o.compress(x[:, 0] > 1, x)
    return (
        kept,
        kept.mean(0),
        jnp.sort(kept, 0),
        jnp.concatenate([kept, x, kept]),
        kept.T @ kept,
        kept[::-1] * kept.shape[0],
    )


def shared_mask(o, x):
    mask = x[:, 0] > 0
    return o.compress(mask, x[:, 0]) * o.compress(mask, x[:, 1])


SELECTIONS = {
    "follow": follow,
    "shared_mask": shared_mask,
    "equal_masks": lambda o, x: o.compress(x[:, 0] > 0, x) + o.compress(x[:, 0] > 0, 2 * x),
    "whole_array": lambda o, x: o.compress(x > 1, {"a": x, "b": -x}),
    "last_axis": lambda o, x: o.compress(x.sum(0) > x.shape[0] / 2, x, -1),
    "twice": lambda o, x: o.compress((y := o.compress(x > 0, x)) < 1, y).cumsum(),
    "gradient": lambda o, x: jax.grad(lambda x: jnp.sin(o.compress(x > 0, x).cumsum()).sum())(x),
    "remat": lambda o, x: jax.grad(lambda x: jax.checkpoint(jnp.sin)(o.compress(x > 0, x)).sum())(
        x
    ),
    "scan": lambda o, x: lax.scan(lambda c, v: (c / 2 + v, c), 0.0, o.compress(x > 1, x)),
    "random": lambda o, x: jax.random.normal(KEY, (2, *o.compress(x > 1, x).shape)),
    "fft": lambda o, x: jnp.fft.fft(o.compress(x > -20, x)),
    "nonzero": lambda o, x: o.nonzero(jnp.round(x)),
    "unique": lambda o, x: o.unique(jnp.round(x), True, True, True),
    "unique_nan": lambda o, x: o.unique(jnp.round(jnp.log(x)), return_counts=True),
}


@pytest.mark.parametrize("name", SELECTIONS)
@pytest.mark.long
def test_data_dependent_sizes(name, reloaded):
    def fn(x):
        return SELECTIONS[name](ops, x)

    inputs = [floats(7, 2), floats(8, 2) + 9, floats(1, 2), floats(5, 2) - 9]
    expected = [SELECTIONS[name](Eager, jnp.asarray(x)) for x in inputs]
    assert_same(fn(jnp.asarray(inputs[0])), expected[0])
    options = {"dynamic_axes": (["n"],), "buckets": [8], "strict": True}
    model = reloaded(ps.export(fn, inputs[0], **options))
    for candidate in (model, ps.jit(fn, **options)):
        with count_compiles() as seen:
            results = [candidate(x) for x in inputs]
        assert_same(results, expected)
        assert len(seen) == 1
    assert_same(model.specialize(n=7)(inputs[0]), expected[0])
    assert_same(ps.jit(fn)(inputs[0]), expected[0])


def test_a_selection_inside_a_loop():
    def fn(x):
        return lax.map(lambda row: ops.compress(row > 0, row).mean(), x)

    x = floats(3, 5)
    assert_same(ps.export(fn, x, dynamic_axes=([0, 1],))(x), np.array([r[r > 0].mean() for r in x]))


def test_an_op_that_cannot_take_an_empty_selection_is_refused_when_it_meets_one():
    model = ps.export(lambda x: ops.compress(x > 0, x).max(), floats(2), dynamic_axes=("n",))
    assert model.output_shapes(n=5).shape == ()
    assert_same(model(floats(5)), floats(5).max())
    with pytest.raises(ps.ShapeError, match="selection of 0 elements"):
        model(floats(5) - 9)


def positives(x):
    return ops.compress(x > 0, x)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: jax.vmap(lambda row: positives(row).sum())(x), "lanes of a jax.vmap"),
        (lambda x: jnp.linalg.eigh(jnp.diag(positives(x))), "depends on data"),
        (lambda x: lax.map(positives, x), "leaves the loop"),
    ],
)
def test_what_a_data_dependent_size_cannot_do(fn, message):
    with pytest.raises(ps.ExportError, match=message):
        ps.export(fn, floats(2, 3), dynamic_axes=([0],))


def test_plain_jit_is_refused_and_eager_grad_works():
    with pytest.raises(ps.ExportError, match=r"use ps\.jit"):
        jax.jit(positives)(floats(3))
    assert_same(
        jax.grad(lambda x: positives(x).sum())(floats(9)), (floats(9) > 0).astype(np.float32)
    )


def test_shape_helpers():
    seen = []

    def fn(x, k):
        seen.append((ops.is_dynamic(x), ops.is_dynamic(x, 1), ops.is_dynamic(x.shape[0])))
        return ops.dimension_size(x, 0), ops.dynamic_shape(x), ops.top_k_mask(jnp.round(x), k, 0)

    model = ps.export(fn, floats(2, 3), 1, dynamic_axes=([0],))
    for n, k in [(5, 2), (7, 0), (6, 9)]:
        x = floats(n, 3)
        ranks = np.argsort(np.argsort(-np.round(x), 0, kind="stable"), 0)
        assert_same(model(x, k), (np.int32(n), np.int32([n, 3]), ranks < k))
    fn(floats(2, 3), 1)
    assert set(seen) == {(True, False, True), (False, False, False)} and model.stats.compiles == 1
