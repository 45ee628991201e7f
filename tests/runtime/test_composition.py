"""Loaded models under `jit`, `vmap`, `grad` and another `ps.export`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from tests import golden
from tests.harness import assert_same, check, count_compiles, floats, strategies

PARAMS = {"w": floats(3, 2), "table": floats(400, 3), "shift": np.int32(1)}
OFFSETS = floats(600, 2)


def net(params, x, picks):
    y = jnp.tanh((x + params["table"][: x.shape[0]]) @ params["w"]) + jnp.asarray(OFFSETS)[
        picks
    ].sum(0)
    y = jax.nn.softmax(y, 0) if x.shape[0] > 2 else jnp.tile(y, (2, 1))
    return {"y": y * x.mean(), "best": y.argmax() + params["shift"]}


def reference(x, picks):
    return net(jax.tree.map(jnp.asarray, PARAMS), x, picks)


def export(**options):
    axes = ({0: ps.Dim("n", max=16)}, "k")
    return ps.export(net, *args(3), dynamic_axes=axes, params=PARAMS, buckets=[8, 16], **options)


def args(n):
    return floats(n, 3), np.arange(n + 1, dtype=np.int32)[:16]


def loss(fn):
    return lambda *inputs: jnp.sin(fn(*inputs)["y"] * 3).sum()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("composition") / "m"
    export(platforms=["cuda", "cpu"]).save(path, vjp=True)
    return path


@pytest.mark.long
def test_under_jit_vmap_and_scan(path):
    model = ps.load(path)
    for n in (2, 5):
        assert_same(jax.jit(model)(*args(n)), reference(*args(n)))
    xs, picks = floats(5, 4, 3), args(2)[1]
    assert_same(jax.vmap(model, (1, None))(xs, picks), jax.vmap(reference, (1, None))(xs, picks))
    assert_same(*(jax.lax.map(lambda x, f=f: f(x, picks), xs) for f in (model, reference)))
    assert_same(jax.jit(lambda y: model(*args(3))["y"] + y)(1.0), reference(*args(3))["y"] + 1)
    with pytest.raises(ps.ShapeError, match="n must be at most 16"):
        jax.jit(model)(*args(17))


def test_gradients_equal_jaxs_and_share_buckets(path):
    model = ps.load(path, promote=False)
    for n in (1, 2, 3, 7, 12):
        assert_same(jax.grad(loss(model))(*args(n)), jax.grad(loss(reference))(*args(n)))
    x, picks = map(jnp.asarray, args(5))
    y, pullback = jax.vjp(lambda x: reference(x, picks)["y"], x)
    with count_compiles() as seen:
        ours = jax.vjp(lambda x: model(x, picks)["y"], x)[1](y)
    assert_same(ours, pullback(y))
    assert len(seen) <= 1  # JAX's own zero cotangent, at most.
    batch = floats(2, 5, 3)
    assert_same(
        *(jax.jit(jax.vmap(jax.grad(loss(f)), (0, None)))(batch, picks) for f in (model, reference))
    )


@pytest.mark.parametrize("options", [{}, {"donate_argnames": "x"}])
@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
@pytest.mark.long
def test_an_eager_gradient_compiles_per_bucket(reloaded, tmp_path, place, options):
    def fn(w, x):
        return jnp.tanh(x @ w).var(), x.argmax()

    w, calls = floats(3, 2), [place(floats(n, 3)) for n in range(9, 17)]
    ps.export(fn, calls[0], params=w, dynamic_axes=([0],), **options).save(tmp_path / "m", vjp=True)
    model = ps.load(tmp_path / "m")

    def gradients(f, x):
        return jax.grad(lambda w, x: f(w, x)[0], (0, 1))(w, x), jax.grad(lambda w: f(w, x)[0])(w)

    def ours(w, x):
        return model.with_params(w)(x)

    results = [gradients(ours, calls[0])]
    with count_compiles() as seen:
        results += [gradients(ours, x) for x in calls[1:]]
    assert (len(seen), model.stats.compiles) == (0, 2)
    assert_same(results, [jax.jit(gradients, static_argnums=0)(fn, x) for x in calls])


def test_gradients_through_jaxs_own_control_flow(path):
    model, (x, picks) = ps.load(path), args(3)

    def total(f):
        def step(carry, scale):
            y = jax.lax.cond(scale > 0, jax.checkpoint(loss(f)), lambda *_: 0.0, carry, picks)
            return carry * scale + y / 9, y

        return lambda x: jax.lax.scan(step, x, jnp.array([0.5, -1.0, 2.0]))[1].sum()

    assert_same(jax.grad(total(model))(x), jax.grad(total(reference))(x), 1e-4)
    with pytest.raises(ps.Error, match="reverse mode only"):
        jax.jvp(lambda x: model(x, picks)["y"], (x,), (x,))


def test_gradients_for_the_weights_of_a_live_or_saved_again_model(path, reloaded):
    expected = jax.grad(lambda w: loss(net)(PARAMS | {"w": w}, *args(5)))(PARAMS["w"])
    for model in (export(), reloaded(ps.load(path))):
        ours = jax.grad(lambda w, m=model: loss(m.with_params(PARAMS | {"w": w}))(*args(5)))
        assert_same(ours(PARAMS["w"]), expected)


def test_without_a_backward_program_grad_says_how_to_get_one(reloaded, path):
    model = reloaded(export())
    with pytest.raises(ps.Error, match="vjp=True"):
        jax.grad(loss(model))(*args(3))
    with pytest.raises(ps.ExportError, match="loaded without one"):
        model.save(path.with_name("other"), vjp=True)
    with pytest.raises(ps.Error, match="first derivatives"):
        jax.grad(lambda x: jax.grad(loss(ps.load(path)))(x, args(3)[1]).sum())(floats(3, 3))


@pytest.mark.parametrize("differentiate", [False, True])
@pytest.mark.long
def test_inside_another_export(path, reloaded, differentiate):
    def outer(inner):
        def fn(x, picks):
            return inner(jnp.concatenate([x[:1], 2 * x]), picks)["y"].mean(0) @ x[0, :2]

        return jax.grad(fn) if differentiate else fn

    fn, options = outer(ps.load(path)), {"dynamic_axes": ("m, 3", "j"), "buckets": [8, 32]}
    model = reloaded(ps.export(fn, *args(3), platforms=["cpu", "cuda"], **options))
    assert strategies(model) == {"m": "padded", "j": "padded"}
    calls = [args(n) for n in (1, 2, 5, 7, 15)]
    check(model, outer(reference), calls, compiles=3)
    assert_same(model.specialize(m=5, j=6)(*args(5)), outer(reference)(*args(5)))
    assert_same(model.map(calls[1:3]), [outer(reference)(*call) for call in calls[1:3]])
    with pytest.raises(ps.ShapeError, match="m=16"):
        model(*args(16))
    check(ps.jit(fn, **options), outer(reference), calls[1:4], compiles=1)


def test_an_exact_inner_dimension_makes_the_outer_one_exact():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    inner = ps.from_exported(jax.export.export(jax.jit(jax.nn.softmax))(spec))
    with pytest.warns(ps.FallbackWarning, match="polyshape_model"):
        model = ps.export(lambda x: inner(x) * 2, floats(2), dynamic_axes=("m",))
    check(model, lambda x: jax.nn.softmax(x) * 2, [(floats(3),), (floats(4),)], compiles=2)


@pytest.mark.parametrize("name", ["baked", "vouched"])
def test_fallbacks_under_jit(name):
    fn, make, calls, _ = golden.MODELS[name]
    assert_same(jax.jit(make())(*calls[-1]), jax.jit(fn)(*calls[-1]))


def test_a_data_dependent_result_is_refused(tmp_path):
    model = golden.MODELS["selected"][1]()
    with pytest.raises(ps.Error, match="data-dependent"):
        jax.jit(model)(floats(3))
    with pytest.raises(ps.ExportError, match="data-dependent"):
        model.save(tmp_path / "m", vjp=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[1::3] * x[: x.shape[0] // 4 * 4].sum(),
        lambda x: jax.lax.conv(x[None, None], x[None, None, :1] * jnp.ones(3), (2,), "SAME"),
        lambda x: x.reshape(-1, 2).max(1) if x.shape[0] % 2 == 0 else jnp.outer(x, x),
    ],
)
@pytest.mark.long
def test_backward_programs_for_derived_sizes(fn, reloaded, tmp_path):
    ps.export(fn, floats(4), dynamic_axes=("n",)).save(tmp_path / "v", vjp=True)
    model = ps.load(tmp_path / "v", promote=False)
    for n in (5, 8):
        assert_same(*(jax.grad(lambda x, f=f: jnp.sin(f(x)).sum())(floats(n)) for f in (model, fn)))


def test_a_first_call_under_jit_traces_the_model():
    model = ps.export(jax.nn.softmax, dynamic_axes=("n",))
    assert_same(jax.jit(model)(floats(5)), jax.nn.softmax(floats(5)))


def test_a_result_that_is_not_differentiated_stays_out_of_the_gradient(tmp_path):
    def fn(x):
        return jnp.sin(x).sum(), jnp.sqrt(jnp.abs(x - x).sum()), x * x  # sqrt'(0) is infinite.

    live = ps.export(fn, floats(2), dynamic_axes=("n",), buckets=[8])
    live.save(tmp_path / "m", vjp=True)
    x = floats(5)
    for pick in (lambda y: y[0], lambda y: y[0] + y[2].sum()):
        expected = jax.grad(lambda x, pick=pick: pick(fn(x)))(x)
        assert np.isfinite(expected).all()
        for model in (live, ps.load(tmp_path / "m")):
            assert_same(jax.grad(lambda x, m=model, pick=pick: pick(m(x)))(x), expected)


@pytest.mark.parametrize("values", [(2.0, 3.0), (floats(2000), floats(2000, seed=1))])
def test_a_changed_closure_is_refused_a_gradient(values, tmp_path):
    state = [values[0]]
    model = ps.export(lambda x: x.sum() * jnp.max(state[0]), floats(2), dynamic_axes=("n",))
    state[0] = values[1]
    with pytest.raises(ps.ExportError, match="closes over has changed"):
        jax.grad(model)(floats(3))
    with pytest.raises(ps.ExportError, match="closes over has changed"):
        model.save(tmp_path / "m", vjp=True)
    state[0] = values[0]
    assert_same(jax.grad(model)(floats(3)), jnp.full(3, jnp.max(values[0]), np.float32))
