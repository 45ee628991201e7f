"""Models written with Flax, Equinox and Optax: padded, right, and able to survive saving."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint

import polyshape as ps
from examples import train
from tests.harness import assert_same, check, floats

KEY = jax.random.key(0)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        attention = nn.MultiHeadAttention(2, dropout_rate=0.2, deterministic=False)
        x = nn.LayerNorm()(x + attention(x, mask=nn.make_causal_mask(x[..., 0])))
        return nn.Dropout(0.3, deterministic=False)(nn.Dense(4)(x)).mean(1)


class BiLstm(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Bidirectional(nn.RNN(nn.LSTMCell(3)), nn.RNN(nn.OptimizedLSTMCell(3)))(x)


class ResidualBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.relu(nn.BatchNorm(False)(nn.Conv(3, (3, 3), 2)(x)))
        y = nn.BatchNorm(False)(nn.Conv(3, (3, 3))(y))
        return nn.max_pool(nn.relu(y + nn.Conv(3, (1, 1), 2)(x)), (2, 2), (2, 2), "SAME")


class ViT(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (4, 4), 4, "VALID")(x)
        x = x.reshape(x.shape[0], -1, 4)
        token = self.param("token", nn.initializers.normal(), (1, 1, 4))
        x = jnp.concatenate([jnp.tile(token, (x.shape[0], 1, 1)), x], 1)
        x += self.param("positions", nn.initializers.normal(), (1, 64, 4))[:, : x.shape[1]]
        return nn.Dense(2)((x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x)))[:, 0])


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        skips = []
        for _ in range(2):
            skips.append(x := nn.relu(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(x))))
            x = nn.avg_pool(x, (2, 2), (2, 2))
        x = nn.ConvTranspose(4, (2, 2), (2, 2))(x)
        x = nn.Conv(4, (3, 3))(jnp.concatenate([x, skips.pop()], -1))
        x = jax.image.resize(x, skips[0].shape, "nearest")
        return nn.Conv(1, (1, 1))(jnp.concatenate([x, skips.pop()], -1))


class Experts(nn.Module):
    @nn.compact
    def __call__(self, x):
        tokens = x.reshape(-1, x.shape[-1])
        gates, chosen = jax.lax.top_k(nn.softmax(nn.Dense(4)(tokens)), 2)
        order = jnp.argsort(chosen.reshape(-1))
        counts = jnp.bincount(chosen.reshape(-1), length=4)
        experts = self.param("experts", nn.initializers.normal(1), (4, 4, 4))
        out = jax.lax.ragged_dot(tokens[order // 2], experts, counts)[jnp.argsort(order)]
        return (out.reshape(-1, 2, 4) * gates[..., None]).sum(1).reshape(
            x.shape
        ), counts / tokens.shape[0]


class GraphNetwork(nn.Module):
    @nn.compact
    def __call__(self, nodes, edges):
        senders, receivers = edges.T % nodes.shape[0]
        messages = nn.Dense(4)(jnp.concatenate([nodes[senders], nodes[receivers]], -1))
        total = jax.ops.segment_sum(nn.relu(messages), receivers, nodes.shape[0])
        return nn.LayerNorm()(nodes + total).mean(0)


def linen(module, *example):
    variables = jax.jit(module.init)(KEY, *example)
    return lambda *args: module.apply(variables, *args, rngs={"dropout": KEY})


def batch_norm_gradient(*example):
    variables = jax.jit(ResidualBlock().init)(KEY, *example)

    def loss(params, x):
        y, state = ResidualBlock().apply({**variables, "params": params}, x, mutable="batch_stats")
        return (y**2).mean(), state

    return lambda x: jax.grad(loss, (0, 1), has_aux=True)(variables["params"], x)


def ctc(logits, labels):
    def loss(logits):
        return optax.ctc_loss(
            logits, jnp.zeros(logits.shape[:2]), labels % 3 + 1, jnp.zeros(labels.shape)
        ).mean()

    return jax.value_and_grad(loss)(logits)


def ode(start, times):
    return odeint(
        lambda y, t: jnp.sin(t) - y + y.mean(0),
        start,
        jnp.cumsum(abs(times)) / 4,
        rtol=1e-6,
        atol=1e-6,
    )


def gaussian_process(x, queries):
    def kernel(a, b, scale):
        return jnp.exp(-scale * (a[:, None] - b) ** 2)

    def covariance(scale):
        return kernel(x, x, scale) + 0.5 * jnp.eye(x.shape[0])

    def evidence(scale):
        return jax.scipy.stats.multivariate_normal.logpdf(
            jnp.sin(x), jnp.zeros_like(x), covariance(scale)
        )

    weights = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(covariance(1.0)), jnp.sin(x))
    return kernel(queries, x, 1.0) @ weights, jax.value_and_grad(evidence)(1.0)


def ints(*shape):
    return np.random.default_rng(shape).integers(0, 99, shape, dtype=np.int32)


def inputs(*shapes):
    return [(floats(*shape),) for shape in shapes]


SEQUENCES = inputs((3, 11, 4), (1, 1, 4), (4, 16, 4))
IMAGES = inputs((2, 12, 8, 2), (1, 4, 16, 2), (3, 16, 4, 2))
MODELS = {
    "transformer": (lambda x: linen(Transformer(), x), ("b, n, _",), SEQUENCES),
    "bidirectional_lstm": (lambda x: linen(BiLstm(), x), ("b, n, _",), SEQUENCES),
    "batch_norm_gradient": (
        batch_norm_gradient,
        ("b, h, w, _",),
        inputs((2, 11, 8, 2), (3, 6, 15, 2)),
    ),
    "vit": (lambda x: linen(ViT(), x), ("b, h, w, _",), [*IMAGES, *inputs((2, 9, 14, 2))]),
    "unet": (lambda x: linen(UNet(), x), ("b, h, w, _",), IMAGES),
    "experts": (lambda x: linen(Experts(), x), ("b, n, _",), SEQUENCES),
    "graph": (
        lambda *xs: linen(GraphNetwork(), *xs),
        ("n, _", "e, _"),
        [(floats(n, 4), ints(e, 2)) for n, e in [(5, 9), (1, 1), (16, 3)]],
    ),
    "ctc": (
        lambda *_: ctc,
        ("b, t, _", "b, n"),
        [(floats(b, t, 4), ints(b, n)) for b, t, n in [(2, 9, 3), (3, 16, 5)]],
    ),
    "ode": (
        lambda *_: ode,
        ("n, _", "t"),
        [(floats(n, 2), floats(t)) for n, t in [(3, 5), (16, 2)]],
    ),
    "gaussian_process": (
        lambda *_: gaussian_process,
        ("n", "m"),
        [(floats(n), floats(m)) for n, m in [(5, 3), (2, 1), (15, 16)]],
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long
def test_models_are_padded_and_right(name, reloaded):
    make, axes, calls = MODELS[name]
    fn, options = make(*calls[0]), {"dynamic_axes": axes, "buckets": [16], "strict": True}
    check(reloaded(ps.export(fn, *calls[0], **options)), fn, calls, 1, 1e-4)
    check(ps.jit(fn, **options), fn, calls, 1, 1e-4)


@pytest.mark.long
def test_a_train_state_goes_in_and_out_of_a_loaded_model(reloaded):
    state = train.initial_state(train.LanguageModel(width=8))
    model = reloaded(
        ps.export(train.train_step, state, ints(2, 5) % 32, dynamic_axes={"tokens": {1: "n"}})
    )
    expected, reference = state, jax.jit(train.train_step)
    for n in (6, 8):
        state, loss = model(state, ints(2, n) % 32)
        expected, expected_loss = reference(expected, ints(2, n) % 32)
        assert_same(loss, expected_loss)
    assert jax.tree.structure(state) == jax.tree.structure(expected) and state.step == 2
    assert_same(state.opt_state, expected.opt_state)
    assert model.stats.compiles == 1


@pytest.mark.long
def test_the_training_example():
    assert train.main(steps=4) == 0


def equinox_step(module, x):
    def loss(module):
        y = jax.vmap(module[0])(x)
        return (module[1](y, key=KEY) ** 2).mean()

    value, grads = eqx.filter_value_and_grad(loss)(module)
    return eqx.apply_updates(module, jax.tree.map(lambda g: -0.1 * g, grads)), value


@pytest.mark.long
def test_equinox_modules_with_function_leaves(reloaded):
    module = eqx.nn.MLP(3, 2, 4, 1, jax.nn.gelu, key=KEY), eqx.nn.Dropout(0.3)
    options = {"dynamic_axes": {"x": [0]}}
    exported = ps.export(equinox_step, module, floats(2, 3), **options)
    for model in (exported, reloaded(exported), ps.jit(equinox_step, **options)):
        ours = theirs = module
        for n in (5, 7):
            (ours, _), (theirs, _) = model(ours, floats(n, 3)), equinox_step(theirs, floats(n, 3))
        assert ours[0].activation is jax.nn.gelu and ours[1].p == 0.3
        assert_same(*(eqx.filter(m, eqx.is_array) for m in (ours, theirs)))
        assert model.stats.compiles == 1
    other = eqx.nn.MLP(3, 2, 4, 1, jax.nn.relu, key=KEY), module[1]
    with pytest.raises(ps.ShapeError, match="activation"):
        reloaded(exported)(other, floats(2, 3))

    def apply(mlp, x):
        return jax.vmap(mlp)(x).mean(0)

    model = reloaded(ps.export(apply, floats(2, 3), params=module[0], **options))
    check(model, lambda x: apply(module[0], x), inputs((5, 3), (7, 3)), compiles=1)
    assert ps.compare(exported, equinox_step, [{"x_0": 3}]).ok
