"""A saved gradient is `jax.grad`'s, whichever results are differentiated."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from tests import golden
from tests.harness import assert_same, count_compiles, floats, strategies

AXES = ({0: ps.Dim("n", max=8)},)


def ramp(n):
    """It starts at 1, where the derivative of `steep` is infinite."""
    return np.arange(n, dtype=np.float32) / 2 + 1


def steep(x):
    return jnp.sqrt(x - 1)


def with_rule(fn, rule):
    made = jax.custom_vjp(fn)
    made.defvjp(lambda *xs: (fn(*xs), None), lambda _, g: rule(g))
    return made


clipped = with_rule(lambda x: x, lambda g: (jnp.clip(g, -1, 1),))
pushed = with_rule(lambda x: x, lambda g: (g + 5,))
straight_through = with_rule(lambda hard, soft: hard, lambda g: (None, g))
coupled = with_rule(lambda a, b: (a, b), lambda g: (g[0] + 1, g[1] * jnp.exp(g[0])))
wary = with_rule(lambda x: x, lambda g: (eqx.error_if(g, jnp.isnan(g).any(), "NaN"),))


def five(x):
    return steep(x).sum(), x.min(), x.max(), x.mean(), (x * x).sum()


def with_rules(x):
    y, root = clipped(x), steep(x)
    a, b = coupled(x, 2 * x)
    shared = y * 0.75, y * 0.5 + straight_through(root, x) + lax.stop_gradient(root) * x
    return *shared, pushed(x).sum() + root.sum() + a.sum(), b


def scanned(x):
    def step(carry, v):
        a, b, c = carry
        return (a + steep(v), jnp.tanh(b + v), b * v), (steep(v), c * v)

    (a, _, c), (roots, ys) = lax.scan(step, (0.0, x.mean(), 0.0), x)
    return a, c, roots, ys


def nested(x):
    def inner(v):
        return lax.cond(v[0] > 0, lambda: (steep(v), clipped(v) * v), lambda: (v, v))

    a, b = jax.jit(lambda v: inner(jnp.sin(v - 1) ** 2 + 1))(x)
    c, d = jax.device_put((steep(x), x * x))
    return a, b, c, d + b


def checkpointed(x):
    def block(v):
        (a, b), _ = lax.scan(lambda c, u: ((c[0] + steep(u), c[1] * u), None), (0.0, 1.0), v)
        return a, b, jnp.log(eqx.error_if(v, (v <= 0).any(), "not positive"))

    return *jax.checkpoint(block)(x), steep(wary(x))


def retraced(x):
    return steep(x).sum(), x[: int(len(x) ** 0.5)] ** 2, x * np.hanning(len(x))


def saved(fn, path):
    ps.export(fn, ramp(5), dynamic_axes=AXES, buckets=[8]).save(path, vjp=True)
    return ps.load(path, promote=False)


def gradient(fn, subset):
    return jax.grad(
        lambda x: sum((1 + i / 8) * y.sum() for i, y in enumerate(fn(x)) if i in subset)
    )


def subsets(count):
    return [s for k in range(count) for s in itertools.combinations(range(count), k + 1)]


def assert_right(model, fn, subset, x, transform=lambda f: f):
    expected = jax.jit(gradient(fn, subset))(x)
    actual = transform(gradient(model, subset))(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, err_msg=str(subset))
    return expected


LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("fn", "chosen"),
    [
        (five, [(4,), (0,), (1, 3, 4)]),
        (with_rules, [(1,), (3,), (0, 1), (2, 3)]),
        (scanned, [(1,), (0,), (1, 3)]),
        pytest.param(nested, subsets(4), marks=LONG),
        pytest.param(checkpointed, [(0,), (1,), (1, 2)], marks=LONG),
    ],
)
@pytest.mark.long
def test_any_subset_of_the_results(fn, chosen, tmp_path):
    model = saved(fn, tmp_path / "m")
    assert strategies(model) == {"n": "padded"}
    found = [assert_right(model, fn, subset, ramp(6)) for subset in chosen]
    assert any(np.isfinite(x).all() for x in found)
    assert model.stats.compiles == 2


@LONG
def test_a_subset_of_a_retraced_model(tmp_path):
    model = saved(retraced, tmp_path / "m")
    assert strategies(model) == {"n": "retraced"}
    for n, subset in itertools.product((3, 6), [(1,), (1, 2)]):
        assert np.isfinite(assert_right(model, retraced, subset, ramp(n))).all()


def test_a_subset_under_jit_and_vmap_and_with_no_compile_for_a_new_size(reloaded):
    fn = golden.heads
    model = reloaded(ps.load(golden.path_of("heads", 5)))
    assert_right(model, fn, (1, 2), ramp(5), jax.jit)
    assert_right(model, fn, (1, 2), ramp(5), lambda f: lambda x: jax.vmap(f)(x[None])[0])
    for n in (5, 6):
        x = jax.device_put(ramp(n))
        with count_compiles() as seen:
            jax.vjp(lambda x: model(x)[1], x)[1](np.float32(1))
    assert not seen and model.stats.compiles == 2


@LONG
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_subset_of_a_model_inside_a_model(is_loaded, tmp_path):
    def outer(inner):
        return lambda x: [y.sum() for y in jax.vmap(jax.jit(inner))(jnp.stack([x, x * x]))]

    inner = ps.export(five, ramp(5), dynamic_axes=AXES)
    model = saved(outer(saved(five, tmp_path / "inner") if is_loaded else inner), tmp_path / "m")
    assert np.isfinite(assert_right(model, outer(five), (2, 4), ramp(6))).all()
    assert model.stats.compiles == 2


@LONG
def test_a_rule_that_asks_for_symbolic_zeros_is_right_or_says_so(tmp_path):
    @eqx.filter_custom_vjp
    def pair(x):
        return steep(x), x * x

    @pair.def_bwd
    def _(residuals, cotangents, perturbed, x):
        slopes = zip(cotangents, (0.5 / steep(x), 2 * x), strict=True)
        return sum(g * slope for g, slope in slopes if g is not None)

    pair.def_fwd(lambda perturbed, x: ((steep(x), x * x), None))

    def fn(x):
        return *pair(x), x.max()

    model = saved(fn, tmp_path / "m")
    assert np.isfinite(assert_right(model, fn, (1,), ramp(6))).all()
    assert_right(model, fn, (1, 2), ramp(6) + 1)
    with pytest.raises(ps.CheckError, match="returns only these results"):
        gradient(model, (1, 2))(ramp(6))


@LONG
def test_fifty_results_cost_one_program(tmp_path):
    def fn(x):
        y = jnp.tanh(x)
        return [steep(x).sum() if i % 7 == 0 else (y * i).max() for i in range(50)]

    model = saved(fn, tmp_path / "many")
    for subset in [(48,), (3, 20, 44)]:
        assert np.isfinite(assert_right(model, fn, subset, ramp(6))).all()
    assert model.stats.compiles == 2
    saved(lambda x: sum(fn(x)), tmp_path / "one")
    assert (tmp_path / "many").stat().st_size < 4 * (tmp_path / "one").stat().st_size


@pytest.mark.parametrize("transform", [lambda f: f, pytest.param(jax.jit, marks=LONG)])
def test_a_file_without_a_selective_program_is_right_or_says_so(transform, reloaded):
    model = reloaded(ps.load(golden.path_of("heads", 4)))
    assert_right(model, golden.heads, (1,), ramp(5), transform)
    assert_right(model, golden.heads, (1, 2), ramp(5) + 1, transform)
    with pytest.raises((ps.CheckError, jax.errors.JaxRuntimeError), match="Export the model again"):
        transform(gradient(model, (1, 2)))(ramp(5)).block_until_ready()


def test_a_jax_export_artifact_keeps_its_gradient(tmp_path):
    def fn(w, x, ids):
        return jax.nn.logsumexp(jnp.tanh(x @ w)[ids]), ids + 1

    (n,) = jax.export.symbolic_shape("n")
    types = ((4,), np.float32), ((n, 4), np.float32), ((n,), np.int32)
    exported = jax.export.export(jax.jit(fn))(*(jax.ShapeDtypeStruct(*t) for t in types))
    model = ps.from_exported(exported.serialize(vjp_order=1))
    args = floats(4), floats(5, 4), np.arange(5, dtype=np.int32) // 2
    expected = jax.grad(fn, (0, 1), has_aux=True)(*args)
    model.save(tmp_path / "model", vjp=True)
    for each in model, ps.load(tmp_path / "model"):
        assert_same(jax.grad(each, (0, 1), has_aux=True)(*args), expected)
    with pytest.raises(ps.Error, match="no backward program"):
        jax.grad(ps.from_exported(exported.serialize()), has_aux=True)(*args)
