"""One value, one rounding: code that compares a value with itself gets `jax.jit`'s answer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from polyshape.kernels.grouping.schedule import Call
from tests.harness import check, floats
from tests.kernels.schedules import has_all_products
from tests.kernels.test_kernels import schedules, steps_of, weight
from tests.programs import fuzz_kernels

AXES = ({0: ps.Dim("n", max=64)},)
W = weight(1024, 128) / 3


def test_a_mixture_keeps_its_two_best_experts():
    router, up, down = weight(256, 8), weight(8, 256, 256), weight(8, 256, 256, seed=1)

    def fn(x):
        logits = x @ router
        gates = jax.nn.softmax(logits)
        second = lax.top_k(gates, 2)[0][:, 1:]
        y = jnp.einsum("neh,ehd->ned", jnp.tanh(jnp.einsum("nd,edh->neh", x, up)), down)
        return (jnp.where(gates >= second, gates, 0)[..., None] * y).sum(1), (logits**2).mean()

    calls = [(floats(57, 256),)]
    for model in (ps.jit(fn, dynamic_axes=AXES), ps.export(fn, *calls[0], dynamic_axes=AXES)):
        check(model, fn, calls, compiles=1)
        assert has_all_products(model)


def largest(y):
    return y.max(-1, keepdims=True)


def in_a_loop(y):
    """The loop has no product, so the kernels do not enter it."""
    return y / 0.7 == lax.map(lambda row: largest(row / 0.7), y)


def in_a_carry(y):
    first = lax.fori_loop(0, 3, lambda i, m: jnp.maximum(m, y[:, i]), jnp.full(len(y), -jnp.inf))
    return jnp.exp(y) == jnp.exp(first)[:, None]


def in_a_backward_rule(y):
    f = jax.custom_vjp(lambda y: largest(jnp.exp(y)))
    f.defvjp(
        lambda y: (top := jnp.exp(lax.top_k(y, 1)[0]), (y, top)),
        lambda kept, g: (g * (jnp.exp(kept[0]) == kept[1]),),
    )
    return jax.grad(lambda y: f(y).sum())(y) > 0


# Each marks the elements of `y` that it finds again.
SEARCHES = {
    "after top_k": lambda y: jax.nn.sigmoid(y) >= jax.nn.sigmoid(lax.top_k(y, 2)[0][:, 1:]),
    "after a sort": lambda y: y / 0.7 >= jnp.sort(y)[:, -3:-2] / 0.7,
    "after argmax": lambda y: (
        jnp.tanh(y) == jnp.tanh(jnp.take_along_axis(y, y.argmax(1, keepdims=True), 1))
    ),
    "in a static call": lambda y: jax.nn.softplus(y) == jax.jit(jax.nn.softplus)(y[-1]),
    "as a scalar": lambda y: jnp.exp(y) == jnp.exp(y[0, 0]),
    "in a loop": in_a_loop,
    "in a carry": in_a_carry,
    "in a backward rule": in_a_backward_rule,
}


@pytest.mark.parametrize("name", SEARCHES)
def test_a_value_equals_itself(name):
    def fn(x):
        return SEARCHES[name](x @ W)

    jitted = ps.jit(fn, dynamic_axes=AXES)
    calls = [(floats(57, 1024, seed=seed),) for seed in range(12)]  # A scalar may agree by luck.
    check(jitted, fn, calls, compiles=1)
    assert has_all_products(jitted) and jitted(*calls[0]).any()


def test_what_is_written_twice_is_computed_once():
    def fn(w, x):
        return jnp.exp(x @ w), jax.jit(lambda x: jnp.exp(x @ w) * -0.0)(x), jnp.exp(x @ w) * 0.0

    x = floats(5, 1024)
    with schedules() as made:
        model = ps.export(fn, x, dynamic_axes=AXES, params=W)
    calls = (step for step in steps_of(made[0]) if isinstance(step, Call))
    assert sorted(eqn.primitive.name for call in calls for eqn in call.eqns) == [
        "dot_general",
        "exp",
        "mul",
        "mul",
    ]
    check(model, functools.partial(fn, W), [(x,)], compiles=1)
    assert [np.signbit(y).all() for y in model(x)] == [False, True, False]


def test_an_effect_that_is_written_twice_happens_twice():
    seen = []

    @jax.jit
    def log(y):
        jax.debug.callback(seen.append, y)

    def fn(x):
        total = (x @ W).sum()
        log(total)
        log(total)
        return total

    jitted = ps.jit(fn, dynamic_axes=AXES)
    jitted(floats(5, 1024))
    jax.effects_barrier()
    assert len(seen) == 2 and has_all_products(jitted)


@pytest.mark.parametrize(
    "seed", [6, 11, *(pytest.param(n, marks=pytest.mark.long) for n in (16, 24, 33))]
)
def test_random_ties(seed):
    assert fuzz_kernels.check_ties(seed) > 0
