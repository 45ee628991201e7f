"""Results that stay on the device, and caches that grow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from polyshape.bucketing import host
from tests.harness import assert_same, count_compiles, floats, garbage
from tests.programs import fuzz


def step(x, cache):
    cache = jax.tree.map(lambda past: jnp.concatenate([past, x], 1), cache)
    weights = jax.nn.softmax(x @ cache["k"].mT / 3)
    return jnp.tanh(weights @ cache["v"]), cache


def export_step(tokens=None, low=1, **options):
    cache = dict.fromkeys("kv", floats(2, 3, 4))
    axes = {"x": {1: tokens}, "cache": {1: ps.Dim("n", min=low, max=32)}}
    options = {"buckets": ps.buckets.power_of_two(), **options}
    return ps.export(step, floats(2, 1, 4), cache, dynamic_axes=axes, **options)


def real(tree):
    return jax.tree.map(np.asarray, tree)


@pytest.mark.parametrize("low", [0, 1])
@pytest.mark.long
def test_a_cache_goes_round_the_loop_on_the_device(reloaded, monkeypatch, low):
    model = reloaded(export_step(low=low, donate_argnames="cache"))
    ours = theirs = floats(2, 1, 4), {"k": floats(2, low, 4), "v": floats(2, low, 4, seed=1)}
    for n in range(low + 1, 34):
        theirs = jax.jit(step)(*theirs)
        before = ours[1]["k"]
        address = before.data.unsafe_buffer_pointer() if n > low + 1 else None
        with count_compiles() as seen, monkeypatch.context() as patch:
            if n > low + 1:
                patch.setattr(host, "fetch", None)
            ours = model.padded(*ours)
        after = ours[1]["k"]
        assert after.shape == (2, n, 4) and isinstance(ours[0], jax.Array)
        assert after.capacity[1] == min(ps.buckets.power_of_two()(n), 33)
        if getattr(before, "capacity", None) == after.capacity:
            assert not seen and before.data.is_deleted()
            assert after.data.unsafe_buffer_pointer() == address
        assert_same(real(ours), theirs)
    assert model.stats.compiles == 7 - low
    with pytest.raises(ps.ShapeError, match="n must be at most 32"):
        model.padded(*ours)


def test_several_tokens_at_once_and_dropping_some():
    model = export_step("t")
    ours = theirs = {"k": floats(2, 5, 4), "v": floats(2, 5, 4, seed=1)}
    for t, dropped in [(3, 2), (4, 0), (1, 1), (3, 9), (2, 1), (5, 0)]:
        y, ours = model.padded(floats(2, t, 4), ours)
        expected, theirs = step(floats(2, t, 4), theirs)
        assert_same(real((y, ours)), (expected, theirs))
        data = ours["k"].data
        ours, theirs = jax.tree.map(lambda c, k=dropped: c[:, : c.shape[1] - k], (ours, theirs))
        assert ours["k"].data is data


def into_padding(x, cache):
    longer = jnp.pad(cache, (0, len(x)))
    return jax.lax.dynamic_update_slice(longer, x, (cache.shape[0],))


WAYS_TO_GROW = {
    "prepending": lambda x, cache: jnp.concatenate([x, cache]),
    "several pieces": lambda x, cache: jnp.concatenate([cache, x, jnp.ones(1)]),
    "both ends": lambda x, cache: jnp.concatenate([jnp.ones(1), cache, x]),
    "twice": lambda x, cache: jnp.append(jnp.append(cache, 2.0), x.sum()),
    "pad and update": into_padding,
    "a sliding window": lambda x, cache: jnp.concatenate([cache, x])[-11:],
}


@pytest.mark.parametrize(
    "buckets",
    [ps.buckets.power_of_two(), pytest.param(ps.buckets.linear(8), marks=pytest.mark.long)],
)
@pytest.mark.parametrize("name", WAYS_TO_GROW)
def test_capacity_follows_the_true_size(name, buckets):
    fn, cache = WAYS_TO_GROW[name], floats(3)
    model = ps.export(fn, floats(1), cache, dynamic_axes=("new", "past"), buckets=buckets)
    expected = cache
    for i in range(12):
        x = floats(1, seed=i)
        cache, expected = model.padded(x, cache), np.asarray(fn(x, expected))
        assert_same(np.asarray(cache), expected)
        assert cache.capacity[0] <= max(2 * len(expected), len(expected) + 16)
    assert model.stats.compiles <= 4


def test_warming_up_for_padded_calls(tmp_path):
    export_step(buckets=[8, 32], donate_argnames="cache").save(
        tmp_path / "m", precompile=True, padded=True
    )
    model = ps.load(tmp_path / "m", on_miss="error")
    ours = theirs = floats(2, 1, 4), dict.fromkeys("kv", floats(2, 6, 4))
    for _ in range(4):
        ours, theirs = model.padded(*ours), step(*theirs)
    assert_same(real(ours), theirs)
    assert model.stats.compiles == 0


@pytest.mark.parametrize("capacity", [5, 7, 8, 64])
def test_data_that_the_user_has_padded(capacity):
    x, data = floats(5, 3), garbage((capacity, 4), np.float32)
    data[:5, :3] = x
    padded = ps.Padded(data, (5, 3))
    model = ps.export(jax.nn.standardize, x, dynamic_axes=([0],))
    other = ps.export(lambda x: x[::-1].cumsum(0), x, dynamic_axes=([0],), buckets=[6])
    expected = jax.nn.standardize(x)
    assert list(model.bind(padded).values()) == [5]
    assert_same(model(padded), expected)
    assert_same(other(model.padded(padded)), expected[::-1].cumsum(0))
    assert_same(model.map([(padded,)] * 2)[1], expected)
    assert_same(ps.jit(jnp.mean)(padded), jnp.mean(x))


def test_a_data_dependent_size_stays_padded():
    select = ps.export(lambda x: ps.ops.compress(x > 0, x), floats(2), dynamic_axes=("n",))
    x = floats(7)
    assert_same(ps.export(jnp.mean, x, dynamic_axes=("n",))(select.padded(x)), x[x > 0].mean())


def test_equality_is_elementwise():
    padded = ps.Padded(jnp.arange(4), (3,))
    assert (padded == np.array([0, 5, 2])).tolist() == [True, False, True]
    assert (padded != 1).tolist() == [True, False, True]


def test_indexing_is_numpys():
    x = floats(4, 5)
    padded = ps.Padded(np.pad(x, [(0, 4), (0, 3)]), x.shape)
    for index in [
        np.s_[:2],
        np.s_[..., :-2],
        np.s_[:, :0],
        np.s_[:9, ...],
        np.s_[1:],
        np.s_[:, -1],
        np.s_[::2],
    ]:
        np.testing.assert_array_equal(padded[index], x[index], strict=True)
    assert repr(padded[:, :-1]) == "Padded(float32[4, 4], capacity=[8, 8])"
    for shape in [(9, 1), (1,), (-1, 1), (1.0, 1), 3]:
        with pytest.raises(ps.ShapeError, match="true shape"):
            ps.Padded(padded.data, shape)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.long
def test_any_program_may_follow_a_growing_axis(seed):
    fuzz.check_growing(seed)
