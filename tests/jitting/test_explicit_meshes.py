"""The meshes of `jax.make_mesh`, whose axes put shardings into JAX's types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import polyshape as ps
from tests.harness import assert_same, count_compiles, floats, strategies

W = floats(4, 4)


def layer(w, x):
    h = jnp.tanh(jnp.dot(x, w, out_sharding=P("data", "model")))
    return h - h.mean(0), jax.sharding.reshard(h, P()).cumsum(0), h.max()


def loss(w, x):
    return jnp.sin(layer(w, x)[0]).sum()


@pytest.fixture
def mesh():
    made = jax.make_mesh((2, 2), ("data", "model"))
    with jax.set_mesh(made):
        yield made


def placed(n, spec=("data", "model")):
    return jax.device_put(W, P("model")), jax.device_put(floats(n, 4), P(*spec))


def assert_same_types(actual, expected):
    assert_same(actual, expected)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)


def compiles_once(ours, theirs, calls):
    for i, call in enumerate(calls):
        with count_compiles() as seen:
            actual = ours(*call)
        assert bool(seen) == (i == 0)
        assert_same_types(actual, theirs(*call))


def test_jit_pads_a_sharded_axis(mesh):
    jitted = ps.jit(layer, dynamic_axes={"x": [0]})
    compiles_once(jitted, jax.jit(layer), [placed(n) for n in (10, 12, 16)])
    assert jitted.stats.compiles == 1 and set(strategies(jitted).values()) == {"padded"}
    for f in jitted, jax.jit(layer):  # The function itself shards the rows.
        with pytest.raises(Exception, match="evenly divide"):
            f(*placed(11, (None, "model")))


def test_jit_pads_when_only_a_static_axis_is_sharded_and_no_mesh_is_set():
    mesh = jax.make_mesh((4,), ("model",))
    w = jax.device_put(W, NamedSharding(mesh, P(None, "model")))

    def fn(w, x):
        return jax.nn.softmax(x @ w, axis=0)

    calls = [(w, floats(n, 4)) for n in (9, 11, 14)]
    compiles_once(ps.jit(fn, dynamic_axes={"x": [0]}), jax.jit(fn), calls)
    closed = ps.jit(lambda x: fn(w, x), dynamic_axes=([0],))
    with jax.set_mesh(mesh):
        compiles_once(lambda _, x: closed(x), jax.jit(fn), calls)


def test_gradients(mesh):
    ours, theirs = (
        jax.grad(f, (0, 1)) for f in (ps.jit(loss, dynamic_axes={"x": [0]}), jax.jit(loss))
    )
    compiles_once(ours, theirs, [placed(n) for n in (10, 12)])


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_argument_stays_sharded(kind):
    rows = NamedSharding(jax.make_mesh((3,), ("data",), (kind,)), P("data"))
    jitted = ps.jit(lambda x: x - x.mean(0), dynamic_axes=([0],))
    for n in 9, 12, 15:
        x = floats(n, 2)
        result = jitted(jax.device_put(x, rows))
        assert_same(result, x - x.mean(0))
        assert result.sharding.is_equivalent_to(rows, 2)
    assert jitted.stats.compiles == 1


def test_a_mesh_with_both_kinds_of_axis():
    kinds = jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto
    sharding = NamedSharding(jax.make_mesh((2, 2), ("a", "b"), kinds), P("a", "b"))
    x = jax.device_put(floats(10, 4), sharding)
    result = ps.jit(jnp.sin, dynamic_axes=([0],))(x)
    assert_same_types(result, jax.jit(jnp.sin)(x))
    assert result.sharding.spec == P("a", "b")


def test_a_nested_call_keeps_its_shardings():
    rows = NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), P("data"))
    jitted, x = ps.jit(jnp.sin, dynamic_axes=([0],), out_shardings=rows), floats(8, 2)
    for result in jax.jit(jitted)(x), jax.jvp(jitted, (x,), (x,))[0]:
        assert_same(result, np.sin(x))
        assert result.sharding.is_equivalent_to(rows, 2)


def test_export(mesh, reloaded):
    w, x = placed(4)
    model = ps.export(layer, x, params=w, dynamic_axes={"x": [0]}, buckets=[16])
    calls = [placed(n)[1:] for n in (10, 12)]
    for each in model, reloaded(model):
        compiles_once(each, lambda x: jax.jit(layer)(w, x), calls)
    assert_same(jax.jit(model)(x), jax.jit(layer)(w, x))
    assert_same(jax.grad(lambda x: jnp.sin(model(x)[0]).sum())(x), jax.grad(loss, 1)(w, x))
    with pytest.raises(ps.ShapeError, match="multiple of 2"):
        model(floats(5, 4))
