"""Python code that branches on sizes, and bounds that code implies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from polyshape.lowering import compat
from tests.harness import assert_same, check, floats, line_of, strategies


def branching(question):
    return lambda x, y: (
        x.mean() + y.sum() if question(x.shape[0], y.shape[0]) else x.max() - y.min()
    )


QUESTIONS = {
    "equal": lambda n, m: n == 1,
    "not_equal": lambda n, m: n != 8,
    "two_names": lambda n, m: n == m,
    "shapes": lambda n, m: (n, 2) == (m, 2),
    "remainder": lambda n, m: n % 8,
    "odd": lambda n, m: n % 2 == 1,
    "greater": lambda n, m: n > 128,
    "ordered": lambda n, m: n <= m,
    "product": lambda n, m: n * m >= 64,
    "float": lambda n, m: n < 7.5,
    "truth": lambda n, m: n - 1,
    "builtin_min": lambda n, m: min(n, 8) == 8,
    "distance": lambda n, m: abs(n - m) > 3,
    "numpy": lambda n, m: np.prod((n, m)) == 9,
    "nested_jit": lambda n, m: (
        jax.jit(lambda v: v[:1] if v.shape[0] == 1 else v[:0])(jnp.ones(n)).size
    ),
}
SIZES = [(1, 1), (1, 9), (3, 3), (7, 2), (8, 8), (8, 16), (16, 3), (128, 5), (129, 129), (136, 4)]


@pytest.mark.parametrize("name", QUESTIONS)
@pytest.mark.long
def test_branches(name, reloaded):
    fn, calls = branching(QUESTIONS[name]), [(floats(n), floats(m, seed=1)) for n, m in SIZES]
    options = {"dynamic_axes": ("n", "m"), "buckets": [256], "strict": True}
    most = {"distance": 3, "builtin_min": 3}.get(name, 2)
    for model in (reloaded(ps.export(fn, *calls[3], **options)), ps.jit(fn, **options)):
        for args in calls:
            assert_same(model(*args), fn(*map(jnp.asarray, args)))
        assert 2 <= model.stats.compiles <= most


def test_comparisons_inside_jax_that_decide_a_result():
    def fn(x, y):
        return jnp.array_equal(x, y), x.shape[0] == jnp.sum(y > -9), jnp.sum(y > -9) < x.shape[0]

    calls = [(floats(3), floats(3)), (floats(4), floats(3)), (floats(2), floats(3))]
    check(ps.export(fn, *calls[0], dynamic_axes=("n", "m"), buckets=[4]), fn, calls, compiles=2)


def patches(image):
    h, w = image.shape
    return image.reshape(h // 4, 4, w // 2, 2).transpose(0, 2, 1, 3).reshape(-1, 8).mean(0)


@pytest.mark.parametrize(
    ("fn", "good", "bad", "line"),
    [
        (lambda x: lax.top_k(x, 3), [(1, 3), (2, 9)], (2, 2), "top_k"),
        (lambda x: x + jnp.ones((9, 1))[: x.shape[0]], [(1, 3), (9, 9)], (10, 2), "ones"),
        (lambda x: x[:4].T @ jnp.ones(4), [(4, 1), (9, 9)], (3, 2), "ones"),
        (lambda x: x.reshape(-1, 8), [(8, 3), (2, 4)], (3, 3), "reshape"),
        (lambda x: x[1:].max(), [(2, 1), (9, 9)], (1, 2), "max"),
        (lambda x: x + x.T, [(1, 1), (9, 9)], (3, 2), "x.T"),
        (patches, [(4, 2), (12, 14)], (6, 2), "h // 4"),
    ],
)
def test_implied_bounds_are_inferred(fn, good, bad, line, reloaded):
    model = reloaded(
        ps.export(fn, floats(*good[1]), dynamic_axes=("n, m",), buckets=[16], strict=True)
    )
    check(model, fn, [(floats(*shape),) for shape in good], compiles=1)
    with pytest.raises(ps.ShapeError, match=f"n={bad[0]}, m={bad[1]}") as caught:
        model(floats(*bad))
    assert caught.value.location == line_of(fn, line)
    with pytest.raises(Exception) as expected:
        jax.jit(fn)(floats(*bad))
    with pytest.raises(expected.type):
        ps.jit(fn, dynamic_axes=("n, m",))(floats(*bad))


def test_an_assertion_becomes_a_bound():
    def fn(x):
        assert x.shape[0] <= 100, "too long"
        return x.sum()

    model = ps.export(fn, floats(2), dynamic_axes=("n",))
    assert "too long" in str(model.explain())
    with pytest.raises(ps.ShapeError, match=r"(?s)n=101.*n >= 101.*too long"):
        model(floats(101))


def test_axes_that_must_agree_are_tied():
    calls = [(floats(n + 1), floats(n)) for n in (3, 5, 6)]

    def fn(x, y):
        return x[1:] * y

    for model in (
        ps.export(fn, *calls[0], dynamic_axes=([0], [0]), buckets=[8]),
        ps.jit(fn, dynamic_axes=([0], [0]), buckets=[8]),
    ):
        check(model, fn, calls, compiles=1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (
            x.sum(0),
            x.mean(),
            x @ x.T,
            jnp.concatenate([x, x + 1]),
            jnp.sort(x, 0),
            x.cumsum(0),
        ),
        lambda x: lax.scan(lambda c, row: (c + row, c), jnp.zeros(2), x),
        lambda x: (x[1:], x[::-1], x.reshape(-1), jnp.pad(x, 1), jax.nn.softmax(x, 0)),
        lambda x: x.max(0) if x.shape[0] else jnp.zeros(2),
    ],
)
def test_empty_inputs(fn, reloaded):
    model = reloaded(
        ps.export(fn, floats(2, 2), dynamic_axes=([ps.Dim("n", min=0)],), buckets=[8], strict=True)
    )
    for n in (0, 1, 5):
        assert_same(model(floats(n, 2)), jax.jit(fn)(floats(n, 2)))
    assert model.stats.compiles <= len(model.explain().variants) <= 3
    assert_same(model.specialize(n=0)(floats(0, 2)), jax.jit(fn)(floats(0, 2)))


def test_a_declared_multiple_can_be_reshaped():
    def fn(x):
        return x.reshape(-1, 8).mean(0)

    for options in (
        {"dynamic_axes": ([ps.Dim("n", multiple_of=8)],)},
        {"dynamic_axes": ("n",), "constraints": ["n % 8 == 0"]},
    ):
        model = ps.export(fn, floats(8), buckets=ps.buckets.linear(30), **options)
        check(model, fn, [(floats(n),) for n in (8, 24, 32, 56)], compiles=2)


@pytest.mark.parametrize("lookup", [lambda n: n in {1, 2}, lambda n: {2: True}.get(n, False)])
def test_hashing_a_size_makes_it_retraced(lookup):
    def fn(x):
        return x.sum() * (10 if lookup(x.shape[0]) else 1)

    calls = [(floats(n, m),) for n in (2, 3) for m in (5, 6)]
    with pytest.raises(ps.ExportError, match=r"concrete size for n: .*hashes"):
        ps.export(fn, *calls[0], dynamic_axes=("n, m",))
    jitted = ps.jit(fn, dynamic_axes=("n, m",))
    check(jitted, fn, calls, compiles=2)
    assert strategies(jitted) == {"n": "retraced", "m": "padded"}


@pytest.mark.long
def test_too_many_outcomes_are_refused():
    def fn(x):
        steps = 0
        while steps < x.shape[0]:
            steps += 1
        return x * steps

    with pytest.raises(ps.ExportError, match="more than 64 ways") as caught:
        ps.export(fn, floats(2), dynamic_axes=("n",))
    assert caught.value.location == line_of(fn, "while")


def test_a_function_that_always_fails_says_so():
    def fn(x):
        return x @ jnp.ones((2, 2), "no such dtype")

    with pytest.raises(ps.ExportError, match="cannot be traced") as caught:
        ps.export(fn, floats(2), dynamic_axes=("n",))
    assert line_of(fn, "ones") in str(caught.value) and isinstance(
        caught.value.__cause__, TypeError
    )


def test_powers_of_a_size():
    def fn(x):
        return x * x.shape[0] ** -0.5, x.astype(jnp.bfloat16) * x.shape[0] ** 0.5, x.shape[0]

    check(
        ps.export(fn, floats(2), dynamic_axes=("n",)), fn, [(floats(5),), (floats(7),)], compiles=1
    )


def test_jax_is_left_as_it_was():
    def state():
        return (
            dict(vars(compat.DimExpr)),
            jnp.searchsorted,
            dict(vars(jax.core.Tracer)),
            dict(vars(jax.core.ShapedArray)),
            [dict(vars(m)) for m in compat.homes("_split")],
            len,
            type,
        )

    before = state()
    with pytest.raises(ps.ExportError):
        ps.export(lambda x: x / int(x.shape[0]), floats(2), dynamic_axes=("n",))
    assert state() == before
