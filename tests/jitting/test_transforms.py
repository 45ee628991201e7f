"""`ps.jit` under JAX's transformations, beside `jax.jit` under the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import polyshape as ps
from tests.harness import assert_same, check, count_compiles, floats

W = floats(3, 3)
ROWS = {"x": {0: "n"}}


def layer(w, x):
    h = jnp.tanh(x @ w)
    return {"mean": h.mean(), "rows": jax.nn.softmax(h, axis=0), "best": jnp.argmax(h, axis=0)}


def loss(w, x):
    return jnp.log(jnp.sum(jnp.sin(x @ w) ** 2)) / x.shape[0]


def pull(f, w, x):
    out, back = jax.vjp(lambda w, x: f(w, x)["rows"], w, x)
    return out, back(x), back(2 * x)


def lanes(x, count=3):
    return np.stack([x * i for i in range(1, count + 1)])


def same_without_compiles(use, fn, compiles, sizes=(9, 10, 13), **options):
    """`use(f, w, x)` gives what it gives with `jax.jit`, and only the first size compiles."""
    jitted = ps.jit(fn, **{"dynamic_axes": ROWS, **options})
    for i, n in enumerate(sizes):
        with count_compiles() as seen:
            actual = use(jitted, W, floats(n, 3))
        assert i == 0 or not seen
        assert_same(actual, use(jax.jit(fn), W, floats(n, 3)))
    assert jitted.stats.compiles == compiles


USES = {
    "grad": (loss, 2, lambda f, w, x: jax.grad(f, (0, 1))(w, x)),
    "value_and_grad": (loss, 2, lambda f, w, x: jax.value_and_grad(f)(w, x)),
    "vjp": (layer, 2, pull),
    "jvp": (layer, 1, lambda f, w, x: jax.jvp(lambda x: f(w, x)["rows"], (x,), (x * x,))),
    "vmap": (layer, 1, lambda f, w, x: jax.vmap(f, (None, 0))(w, lanes(x))),
    "vmap of weights": (layer, 1, lambda f, w, x: jax.vmap(f, (0, None))(lanes(w), x)),
    "vmap of grad": (loss, 2, lambda f, w, x: jax.vmap(jax.grad(f), (None, 0))(w, lanes(x))),
}
LONG_USES = {
    "grad of vmap": (
        loss,
        2,
        lambda f, w, x: jax.grad(lambda w: jax.vmap(f, (None, 0))(w, lanes(x)).sum())(w),
    ),
    "hessian": (loss, 2, lambda f, w, x: jax.hessian(f)(w, x)),
    "jacrev": (loss, 2, lambda f, w, x: jax.jacrev(f)(w, x)),
    "jacfwd": (loss, 1, lambda f, w, x: jax.jacfwd(f)(w, x)),
    "linearize": (loss, 2, lambda f, w, x: jax.linearize(f, w, x)[1](w, x)),
    "grad of grad": (
        loss,
        3,
        lambda f, w, x: jax.grad(lambda w: jnp.sum(jax.grad(f)(w, x) ** 2))(w),
    ),
}


@pytest.mark.parametrize(
    "name", [*USES, *(pytest.param(name, marks=pytest.mark.long) for name in LONG_USES)]
)
def test_further_sizes_in_a_bucket_compile_nothing(name):
    fn, compiles, use = (USES | LONG_USES)[name]
    same_without_compiles(use, fn, compiles)


def test_the_backward_pass_does_not_repeat_the_forward_pass():
    runs = []

    @jax.custom_jvp
    def costly(x):
        return jax.pure_callback(lambda x: runs.append(x.shape) or np.exp(x), jax.typeof(x), x)

    costly.defjvp(lambda xs, ts: (y := costly(*xs), y * ts[0]))
    jitted = ps.jit(lambda x: costly(x).sum(), dynamic_axes=("n",))
    assert_same(jax.grad(jitted)(floats(5)), np.exp(floats(5)))
    assert runs == [(5,)]


def test_a_result_that_is_not_used_does_not_bring_its_infinite_derivative():
    def fn(w, x):
        return (x @ w).sum(), jnp.sqrt(0 * x @ w)

    same_without_compiles(lambda f, w, x: jax.grad(lambda w: f(w, x)[0])(w), fn, 2, (9, 10))


@jax.custom_vjp
def decayed(w):
    return w


decayed.defvjp(lambda w: (w, w), lambda w, g: (g + 0.1 * w,))


def test_the_backward_pass_of_an_unused_result_is_not_run():
    def fn(w, x):
        h, states = jax.lax.scan(lambda h, row: (jnp.tanh(h @ w + row), h), x[0], x)
        count = jax.lax.while_loop(lambda c: c < 3, lambda c: c + 1 + w[0, 0] ** 2, 0.0)
        return h.sum(), (states, count, decayed(w))

    same_without_compiles(lambda f, w, x: jax.grad(f, has_aux=True)(w, x), fn, 2, (9, 10))


def test_a_numpy_argument_may_be_reused_before_the_backward_pass():
    x = floats(5, 3)
    expected = jax.jvp(lambda w: loss(w, x), (W,), (W,))[1]
    _, linear = jax.linearize(lambda w: ps.jit(loss, dynamic_axes=ROWS)(w, x), W)
    x[:] = 0
    assert_same(linear(W), expected)


def test_a_result_whose_size_depends_on_data():
    def fn(w, x):
        return (x @ w)[x[:, 0] > 0.5]

    def gradient(f):
        return jax.grad(lambda w: jnp.sin(f(w, floats(6, 3))).sum())(W)

    assert_same(gradient(ps.jit(fn, dynamic_axes=ROWS)), gradient(fn))


@pytest.mark.parametrize("per_row", [False, True])
def test_python_draws_that_differ_between_the_passes(per_row):
    def build():
        rng = np.random.default_rng(0)

        def fn(w, x):
            rows = x[rng.permutation(len(x))] if per_row else x[:, rng.integers(0, 3, 50)]
            return rows[0].sum() * w

        return fn

    ours = jax.value_and_grad(ps.jit(build(), dynamic_axes=ROWS))
    theirs = jax.value_and_grad(jax.jit(build()))
    for n in 9, 10:
        assert_same(ours(1.0, floats(n, 3)), theirs(1.0, floats(n, 3)))


def test_a_backward_pass_that_writes_to_a_ref():
    stash = jax.custom_vjp(lambda ref, w: w)
    stash.defvjp(lambda ref, w: (w, ref), lambda ref, g: (ref.set(g), g))
    ref, x = jax.new_ref(jnp.zeros((3, 3))), floats(5, 3)
    with pytest.warns(ps.FallbackWarning, match="Ref"):
        gradient = jax.grad(ps.jit(lambda w, x: loss(stash(ref, w), x), dynamic_axes=ROWS))(W, x)
    assert_same([gradient, ref[...]], [jax.grad(loss)(W, x)] * 2)


def test_a_named_axis_and_results_without_lanes():
    def fn(w, x):
        return jax.lax.pmean(x.mean(0), "lane"), x * jax.lax.axis_index("lane"), 2 * w

    def use(f, w, x):
        return jax.vmap(f, (None, 0), (None, 0, None), axis_name="lane")(w, lanes(x))

    same_without_compiles(use, fn, 1, (9, 10))


def test_lanes_become_dynamic_once_their_number_changes():
    jitted = ps.jit(loss, dynamic_axes=ROWS)
    for count, n in (2, 9), (5, 10), (6, 11), (7, 9):
        x = lanes(floats(n, 3), count)
        assert_same(jax.vmap(jitted, (None, 0))(W, x), jax.vmap(jax.jit(loss), (None, 0))(W, x))
    assert jitted.stats.compiles == 2


@pytest.mark.long
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: ((x @ w) * np.linspace(0, 1, len(x))[:, None]).sum(),
        lambda w, x: jnp.sum((x @ w)[x[:, 0] > 0] ** 2),
        lambda w, x: jax.lax.scan(lambda h, row: (jnp.tanh(h @ w + row), h), x[0], x)[1].sum(),
    ],
    ids=["a concrete size", "a selection", "a scan"],
)
def test_gradients_of_other_strategies(fn):
    jitted = ps.jit(fn, dynamic_axes=ROWS)
    for n in 9, 10, 13:
        x = jnp.asarray(floats(n, 3))
        assert_same(jax.grad(jitted, (0, 1))(W, x), jax.grad(fn, (0, 1))(W, x))
    assert jitted.stats.compiles == 2


def test_side_effects_happen_once(capsys):
    def printing(w, x):
        jax.debug.print("rows {}", x.shape[0])
        return loss(w, x)

    x, jitted = floats(5, 3), ps.jit(printing, dynamic_axes=ROWS)
    jax.vmap(jax.grad(jitted), (0, None))(lanes(W), x)
    jax.effects_barrier()
    assert capsys.readouterr().out == "rows 5\n"

    seen = []

    def logging(w, x):
        io_callback(seen.append, None, x)
        return loss(w, x)

    with pytest.warns(ps.FallbackWarning, match="side effects"):
        actual = jax.grad(ps.jit(logging, dynamic_axes=ROWS))(W, x)
    assert_same(actual, jax.grad(jax.jit(loss))(W, x))
    assert len(seen) == 1


def test_a_function_that_closes_over_what_is_differentiated():
    def outer(jit, w):
        return jit(lambda x: loss(w, x))(floats(5, 3))

    def padding(fn):
        return ps.jit(fn, dynamic_axes=ROWS)

    assert_same(jax.grad(outer, 1)(padding, W), jax.grad(outer, 1)(jax.jit, W))


def test_axes_that_are_written_for_the_whole_batch():
    jitted, x = ps.jit(jnp.cumsum, dynamic_axes=("batch, n",)), floats(2, 5)
    with pytest.warns(ps.FallbackWarning):
        assert_same(jax.vmap(jitted)(x), jax.vmap(jnp.cumsum)(x))


def test_a_pullback_under_jit_and_after_the_settings_have_changed():
    def noisy(w, x):
        return jnp.sum(x @ w * jax.random.normal(jax.random.key(0), (3,)))

    x, found = floats(5, 3), []
    for f in ps.jit(noisy, dynamic_axes=ROWS), jax.jit(noisy):
        with jax.default_prng_impl("rbg"):
            _, back = jax.vjp(f, W, x)
        found.append(back(1.0))
        found.append(jax.jit(lambda back: back(1.0))(back))
    assert_same(found[:2], found[2:])


def test_a_closure_that_changes_before_the_backward_pass():
    scale = [2.0]
    _, back = jax.vjp(ps.jit(lambda x: jnp.sin(scale[0] * x), dynamic_axes=("n",)), floats(5))
    scale[0] = 3.0
    assert_same(back(floats(5)), (2 * np.cos(2 * floats(5)) * floats(5),))


def test_a_closure_that_changes_before_a_backward_pass_that_needs_an_int():
    @jax.custom_vjp
    def ramped(x):
        return x

    ramped.defvjp(lambda x: (x, None), lambda _, g: (g * np.arange(len(g), dtype="float32"),))
    scale = [2.0]
    jitted = ps.jit(lambda x: ramped(scale[0] * x), dynamic_axes=("n",))
    for n in (5, 6):
        assert_same(
            jax.vjp(jitted, floats(n))[1](floats(n)), (2 * np.arange(n, dtype="f") * floats(n),)
        )
    _, back = jax.vjp(jitted, floats(7))
    scale[0] = 3.0
    with pytest.raises(ps.ExportError, match="closes over has changed"):
        back(floats(7))


def test_under_an_outer_trace_it_is_a_nested_jit():
    def scaled(x, factor, act):
        return act(x - x.mean()) * (2 if factor == "twice" else 1)

    inner = ps.jit(scaled, dynamic_axes={"x": [0]}, static_argnums=1)

    def outer(x):
        return inner(x, "twice", act=jnp.tanh)

    def expected(x):
        return scaled(x, "twice", jnp.tanh)

    (eqn,) = jax.make_jaxpr(outer)(floats(5)).eqns
    assert (eqn.primitive.name, eqn.params["name"]) == ("jit", "scaled")
    assert_same(jax.jit(outer)(floats(5)), expected(floats(5)))
    check(ps.jit(outer, dynamic_axes=([0],)), expected, [(floats(5),), (floats(6),)], compiles=1)
    assert inner.stats.compiles == 0


@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        lambda f: lambda x: jax.vmap(f)(x[None]),
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    ],
)
def test_no_symbolic_size_stays_in_the_users_objects(transform):
    seen = []

    def fn(x):
        seen.append(x.shape[0])
        return x.var()

    x = jnp.asarray(floats(5))
    assert_same(transform(ps.jit(fn, dynamic_axes=("n",)))(x), transform(jnp.var)(x))
    assert {type(n) for n in seen} == {int}
