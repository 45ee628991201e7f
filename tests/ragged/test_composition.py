"""`ps.vmap` under JAX's transformations and polyshape's, with libraries, and on a mesh."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import polyshape as ps
from tests.harness import assert_same, count_compiles, floats
from tests.ragged.examples import once, poisoned
from tests.ragged.models import (
    GRAPH_AXES,
    GRAPH_WEIGHTS,
    graph_loss,
    graph_step,
    graph_step_by_loop,
    graphs,
)

W = GRAPH_WEIGHTS
EXAMPLES = graphs(3, 9, 1, 6, 2, 7, 4, 4)
XS = [floats(n, 3) for n in (4, 1, 7)]


@pytest.fixture(scope="module")
def by_loop():
    return graph_step_by_loop(W, EXAMPLES)


def centred(w, x):
    h = jnp.tanh(x @ (w * jnp.sin(w)))
    return h - jax.nn.softmax(h @ h.T) @ h


def on_batch(w):
    return (ps.vmap(centred, (None, 0))(w, poisoned(XS, {0: "n"})).data ** 2).sum()


def on_each(w):
    return sum((centred(w, x) ** 2).sum() for x in XS)


def test_a_step_under_jit(by_loop):
    assert_same(once(graph_step, W, poisoned(EXAMPLES, GRAPH_AXES)), by_loop)


def test_eager_calls_share_their_compiles(by_loop):
    batch = ps.stack(EXAMPLES, GRAPH_AXES)
    graph_step(W, batch)
    with count_compiles() as seen:
        found = graph_step(W, ps.stack(EXAMPLES[::-1], GRAPH_AXES))
    assert_same(found, by_loop)
    assert not seen


TRANSFORMED = {
    "jvp": lambda f: lambda w: jax.jvp(f, (w,), (jnp.cos(w),)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(
        lambda w: lax.scan(lambda w, _: (w * 0.9, f(w)), w, length=2)[1].sum()
    ),
    "vmap": lambda f: lambda w: jax.vmap(jax.value_and_grad(f))(jnp.stack([w, -w])),
    "hessian": jax.hessian,
    "grad_of_grad": lambda f: jax.grad(lambda w: jnp.sin(jax.grad(f)(w)).sum()),
    "cond": lambda f: jax.grad(lambda w: lax.cond(w.sum() > 0, f, jnp.sum, w)),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.long if i > 2 else ()) for i, n in enumerate(TRANSFORMED)],
)
def test_transformations(name):
    w, transformed = floats(3, 3) / 2, TRANSFORMED[name]
    assert_same(once(transformed(on_batch), w), jax.jit(transformed(on_each))(w), 1e-4)


def test_a_ragged_carry_and_a_stack_of_batches():
    def step(batch, w):
        return ps.vmap(centred, (None, 0))(w, batch), None

    ws = floats(2, 3, 3)
    found = once(lambda batch: lax.scan(step, batch, ws)[0], ps.stack(XS, {0: "n"}))
    assert_same(ps.unstack(found), [centred(ws[1], centred(ws[0], x)) for x in XS])

    lists = XS, XS[::-1]
    batches = jax.tree.map(lambda *xs: np.stack(xs), *(ps.stack(xs, {0: "n"}) for xs in lists))
    found = once(lambda batches: lax.map(ps.vmap(jnp.max), batches), batches)
    assert_same(found, np.array([[x.max() for x in xs] for xs in lists]))


def test_ps_jit_compiles_once_per_bucket(by_loop):
    step, more = ps.jit(graph_step), graphs(20, 30, 5)
    assert_same(step(W, poisoned(EXAMPLES, GRAPH_AXES)), by_loop)
    assert_same(step(W, poisoned(EXAMPLES[::-1], GRAPH_AXES)), by_loop)
    assert_same(step(W, poisoned(more, GRAPH_AXES)), graph_step_by_loop(W, more))
    assert step.stats.compiles == 2


@pytest.mark.long
def test_the_gradient_of_a_ps_jit_function(by_loop):
    loss = ps.jit(lambda w, batch: ps.vmap(graph_loss, (None, 0))(w, batch).mean())
    assert_same(jax.value_and_grad(loss)(W, poisoned(EXAMPLES, GRAPH_AXES)), by_loop)
    assert loss.stats.compiles == 2


@pytest.mark.parametrize("axes", [{}, pytest.param({"batch": {0: "b"}}, marks=pytest.mark.long)])
def test_an_export_takes_any_bucket(axes, by_loop, reloaded):
    first = ps.stack(EXAMPLES, GRAPH_AXES)
    model = reloaded(ps.export(graph_step, W, first, dynamic_axes=axes))
    more = graphs(20, 30, 5, 2, 2, *([] if axes else [40, 1, 1]))
    assert_same(model(W, poisoned(EXAMPLES, GRAPH_AXES)), by_loop)
    assert_same(model(W, poisoned(EXAMPLES[::-1], GRAPH_AXES)), by_loop)
    assert_same(model(W, poisoned(more, GRAPH_AXES)), graph_step_by_loop(W, more))
    assert model.stats.compiles == 2


@pytest.mark.long
def test_ragged_results_come_out_of_a_file(reloaded):
    def fn(x):
        return x[x > 0.5], x @ x.T, x[1:] if len(x) > 3 else x

    model = reloaded(ps.export(ps.vmap(fn), ps.stack(XS, {0: "n"}), dynamic_axes={}))
    for xs in XS, [floats(n, 3) for n in (20, 2, 11)]:
        assert_same(ps.unstack(model(poisoned(xs, {0: "n"}))), [fn(jnp.asarray(x)) for x in xs])
    assert model.stats.compiles == 2


def test_a_step_is_plain_xla_for_a_gpu():
    traced = jax.jit(graph_step).trace(W, ps.stack(EXAMPLES, GRAPH_AXES))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in text
    assert not any(op in text for op in ("custom_call", "stablehlo.case", "stablehlo.while"))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.2, deterministic=False)(nn.Dense(4)(x))
        x = nn.LayerNorm()(x + nn.MultiHeadAttention(2)(x))
        return nn.RNN(nn.GRUCell(3))(nn.Conv(4, 3, 2)(x))[-1].sum()


def linen():
    keys = jax.random.split(jax.random.key(0), 3)
    weights = jax.jit(Linen().init)({"params": keys[0], "dropout": keys[1]}, XS[0])
    return weights, lambda w, x, key: Linen().apply(w, x, rngs={"dropout": key}), jax.grad


def flax_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind the newest JAX.
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs), jnp.sin)
    return model, lambda model, x, key: model(x).mean(), nnx.grad


def equinox():
    def loss(model, x, key):
        return eqx.nn.Dropout(0.3)(jax.vmap(model)(x), key=key).mean()

    return eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)), loss, eqx.filter_grad


@pytest.mark.long
@pytest.mark.parametrize("library", [linen, flax_nnx, equinox])
def test_libraries(library):
    model, loss, grad = library()
    keys = jax.random.split(jax.random.key(1), len(XS))

    arrays, rest = eqx.partition(model, eqx.is_array)

    def update(total, arrays):
        gradient = grad(total)(eqx.combine(arrays, rest))
        return gradient, optax.sgd(0.1).update(gradient, optax.sgd(0.1).init(gradient))[0]

    def together(arrays, batch):
        return update(lambda model: ps.vmap(loss, (None, 0, 0))(model, batch, keys).sum(), arrays)

    def alone(arrays, keys):
        return update(lambda model: sum(map(loss, [model] * 3, XS, keys)), arrays)

    found = once(together, arrays, poisoned(XS, {0: "n"}))
    assert_same(found, jax.jit(alone)(arrays, [*keys]), 1e-4)


def _mesh(kind):
    return jax.make_mesh((4,), ("data",), axis_types=(kind,))


@pytest.mark.long
@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("how", ["automatic", "explicit", "in_context", "shard_map"])
def test_data_parallelism(how, shards, by_loop):
    kinds = jax.sharding.AxisType
    mesh = _mesh(kinds.Auto if how == "automatic" else kinds.Explicit)
    batch = poisoned(EXAMPLES, GRAPH_AXES, shards=shards)
    batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
    w = jax.device_put(W, jax.NamedSharding(mesh, jax.P()))

    def in_shards(w, batch):
        def loss(w):
            return lax.pmean(ps.vmap(lambda x: graph_loss(w, x))(batch).mean(), "data")

        return jax.value_and_grad(loss)(w)

    step = graph_step
    if how == "shard_map":
        step = jax.shard_map(
            in_shards, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P()
        )
    with jax.set_mesh(mesh if how == "in_context" else None):
        compiled = jax.jit(step).lower(w, batch).compile()
    assert_same(compiled(w, batch), by_loop)
    if shards > 1:  # Only sums cross between devices.
        assert "all-reduce" in compiled.as_text()
        assert "all-gather" not in compiled.as_text()


@pytest.mark.long
@pytest.mark.parametrize("shards", [1, 4])
def test_ragged_results_of_shards(shards):
    def fn(x):
        return x[1:] * 2, x[x > 0.5], x @ x.T

    xs, mesh = [floats(n, 3) for n in (4, 1, 7, 9, 2, 2, 3, 8)], _mesh(jax.sharding.AxisType.Auto)
    split = jax.shard_map(ps.vmap(fn), mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    found = once(split, poisoned(xs, {0: "n"}, shards=shards))
    expected = [fn(jnp.asarray(x)) for x in xs]
    assert_same(ps.unstack(found), expected)
    sums = once(ps.vmap(lambda a, b, c: a.sum() + b.sum() + c.sum()), *found)
    assert_same(sums, np.array([sum(x.sum() for x in each) for each in expected]))
