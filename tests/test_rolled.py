"""Stacks of identical layers, which run as calls of an executable that holds one."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import polyshape as ps
from polyshape._model import method_of
from polyshape.compiler import defaults
from tests import fuzz
from tests.harness import assert_same, check, floats, ids, steps


def encoder(params, tokens):
    x = jnp.asarray(params["words"])[tokens]
    for mix, up, down in params["layers"]:
        x = jax.nn.standardize(x + jax.nn.softmax(x @ mix @ x.mT) @ x)
        x = x + jax.nn.gelu(x @ up) @ down
    return x.mean(1)


def encoder_params(width, seed=0):
    shapes = (width, width), (width, 4 * width), (4 * width, width)
    layers = [[(floats(*s, seed=seed + i) - 0.5) / width for s in shapes] for i in range(4)]
    return {"words": floats(50, width), "layers": layers}


def export_encoder(params, **options):
    buckets = {"b": [4], "s": [8]}
    return ps.export(
        encoder, ids(2, 3), dynamic_axes=("b, s",), params=params, buckets=buckets, **options
    )


def test_an_encoder_is_saved_precompiled_mapped_and_given_other_weights(tmp_path):
    params, calls = encoder_params(416), [(ids(1, 1),), (ids(3, 7),), (ids(4, 8),)]
    fn = functools.partial(encoder, params)
    live = export_encoder(params, platforms=["cuda", "cpu"])
    assert steps(live) == [4]
    check(live, fn, calls, compiles=1)
    live.save(tmp_path / "m", precompile=True, max_batch=2)
    model = ps.load(tmp_path / "m", on_miss="error")
    check(model, fn, calls, compiles=0)
    assert_same(model.map(calls), [fn(*call) for call in calls])
    assert_same(model(jnp.asarray(ids(3, 7))), fn(ids(3, 7)))
    other = encoder_params(416, seed=9)
    check(model.with_params(other), functools.partial(encoder, other), calls[1:2], compiles=0)
    check(ps.load(tmp_path / "m", device=jax.devices()[0]), fn, calls[1:2], compiles=0)
    with pytest.warns(ps.FallbackWarning):
        check(ps.load(tmp_path / "m", device=jax.devices()[1]), fn, calls[1:2], compiles=1)
    ((_, peak),) = model.memory_plan()
    assert 1 < peak / sum(x.nbytes for x in jax.tree.leaves(params)) < 1.2
    runner = method_of(model).runner
    text = runner.store.get(runner.decide(model.bind(*calls[0])).instance).compiled.as_text()
    assert text.count(" dot(") == 5


@pytest.mark.parametrize(("most", "policy"), [(16, "three_bit"), (4096, "two_bit")])
def test_the_default_buckets_are_finer_if_that_makes_few(most, policy, monkeypatch, reloaded):
    monkeypatch.setattr(defaults, "HEAVY", 1)
    axes = ([ps.Dim("b", max=most), ps.Dim("s", max=512)],)
    with fuzz.rolling_anything():
        model = ps.export(encoder, ids(2, 3), dynamic_axes=axes, params=encoder_params(2))
    assert reloaded(model).explain().dims["s"].buckets == getattr(ps.buckets, policy)()


def test_layers_too_small_to_pay_for_a_dispatch_stay_together():
    assert steps(export_encoder(encoder_params(64))) == [1]


W = [floats(4, 4, seed=i) / 3 for i in range(6)]
BIASES = [floats(4, seed=i) for i in range(6)]


def layer(x, w):
    return jnp.tanh((x - x.mean(0)) @ w) + x / 2


def stack(change):
    """Six layers. `change(i, x, earlier)` follows each, and sees all values so far."""

    def fn(weights, x):
        earlier = [jnp.sin(x)]
        for i, w in enumerate(weights):
            earlier.append(change(i, layer(earlier[-1], w), earlier))
        return earlier[-1], earlier[0].max(), x, 1.5

    return fn


def two_carried(weights, x):
    y, total = x, x.min()
    for w in weights:
        x, y, total = layer(y, w), jnp.cos(x), total + x.max()
    return x, y, total


def every_result(weights, x):
    return [x := layer(x, w) for w in weights]


def pooled_first(weights, x):
    kept = ps.ops.compress(x[:, 0] > 0, x)
    return functools.reduce(layer, weights, kept)


def scanned(scale):
    return lambda x: lax.scan(lambda c, row: (c * scale + row, c), x[0], x)[1]


# A function, and in how many steps it runs.
STACKS = {
    "plain": (stack(lambda i, x, _: x), 6),
    "closed-over biases": (stack(lambda i, x, _: x + BIASES[i]), 6),
    "a value from before the loop": (stack(lambda i, x, earlier: x * earlier[0]), 6),
    "a value from the first layer": (stack(lambda i, x, e: x * e[min(i, 1)]), 5),
    "positions": (stack(lambda i, x, _: x + jnp.arange(x.shape[0])[:, None] / x.shape[0]), 6),
    "alternating": (stack(lambda i, x, _: jnp.cos(x) if i % 2 else x), 3),
    "a loop in each": (stack(lambda i, x, _: scanned(0.5)(x)), 6),
    "tied weights": (lambda weights, x: functools.reduce(layer, [weights[0]] * 4, x), 4),
    "two carried": (two_carried, 6),
    "a selection": (pooled_first, 6),
    "another number": (stack(lambda i, x, _: x * (2.0 + (i == 3))), 1),
    "another zero": (stack(lambda i, x, _: jnp.copysign(x, -0.0 if i == 3 else 0.0)), 1),
    "another loop": (stack(lambda i, x, _: scanned(0.5 + (i == 3))(x)), 1),
    "another mask": (stack(lambda i, x, _: jnp.tril(x, int(i == 3))), 1),
    "swapped operands": (stack(lambda i, x, e: e[-1] - x if i == 3 else x - e[-1]), 1),
    "two layers back": (stack(lambda i, x, e: x - e[max(i - 1, 0)]), 3),
    "every result": (every_result, 1),
    "bfloat16": (lambda ws, x: functools.reduce(layer, *jax.tree.map(jnp.bfloat16, (ws, x))), 1),
}


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.long
def test_only_layers_that_are_the_same_are_rolled(name, reloaded):
    fn, count = STACKS[name]
    with fuzz.rolling_anything():
        model = ps.export(fn, floats(2, 4), dynamic_axes=("n, 4",), params=W, buckets=[8])
    model = reloaded(model)
    assert steps(model) == [count]
    for n in (3, 8):
        assert_same(
            model(floats(n, 4)), jax.tree.map(jnp.asarray, _reference(name)(W, floats(n, 4)))
        )
    assert model.stats.compiles == 1


def _reference(name):
    fn, _ = STACKS[name]
    return fn if name == "a selection" else jax.jit(fn)


def test_a_donated_argument_is_still_consumed():
    fn = STACKS["plain"][0]
    with fuzz.rolling_anything():
        model = ps.export(fn, floats(2, 4), dynamic_axes=("n, 4",), params=W, donate_argnums=0)
    x = jnp.asarray(floats(4, 4))
    assert_same(model(x), jax.jit(fn)(W, floats(4, 4)))
    assert x.is_deleted()


def test_random_layers():
    assert min(fuzz.check_stacked(2)) >= 3
