import jax.numpy as jnp
import pytest

import polyshape as ps
from tests.harness import check, floats, strategies


@pytest.mark.parametrize(
    ("policy", "buckets"),
    [
        (ps.buckets.power_of_four(), [2, 8, 32, 128]),
        (ps.buckets.power_of_four(3), [3, 12, 48, 192]),
        (ps.buckets.power_of_two(), [1, 2, 4, 8, 16, 32, 64]),
        (ps.buckets.power_of_two(min=12), [12, 16, 32, 64]),
        (ps.buckets.two_bit(), [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]),
        (ps.buckets.two_bit(min=16), [16, 24, 32, 48, 64]),
        (ps.buckets.three_bit(7), [7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64]),
        (ps.buckets.linear(16), [16, 32, 48, 64]),
        (ps.buckets.exact(), range(1, 65)),
    ],
)
def test_a_size_gets_the_next_bucket(policy, buckets):
    assert [policy(n) for n in range(1, 65)] == [
        min(b for b in buckets if b >= n) for n in range(1, 65)
    ]


@pytest.mark.parametrize(
    "bad", [[], [0], [2.5], "8", 8, lambda n: n, {"n": [-1]}, {"other": [4]}, [2**31]]
)
def test_bad_policies(bad):
    with pytest.raises(ps.SpecError):
        ps.export(jnp.mean, floats(2), dynamic_axes=("n",), buckets=bad)


@pytest.mark.parametrize("make", [ps.buckets.linear, ps.buckets.two_bit, ps.buckets.power_of_two])
def test_bad_policy_arguments(make):
    with pytest.raises(ps.SpecError, match="must be from 1"):
        make(0)


def test_max_is_the_last_bucket():
    model = ps.export(jnp.mean, floats(2), dynamic_axes=([ps.Dim("n", max=20)],))
    check(model, jnp.mean, [(floats(17),), (floats(20),)], compiles=1)
    assert model.stats.padding_waste == pytest.approx(3 / 40)


def test_a_list_gives_the_default_max():
    model = ps.export(jnp.mean, floats(2), dynamic_axes=("n",), buckets=[10, 4])
    check(model, jnp.mean, [(floats(n),) for n in (1, 4, 5, 10)], compiles=2)
    with pytest.raises(ps.ShapeError, match="n must be at most 10, but is 11"):
        model(floats(11))


def test_a_max_past_the_list_is_one_more_bucket():
    model = ps.export(jnp.mean, floats(2), dynamic_axes=([ps.Dim("n", max=30)],), buckets=[4])
    check(model, jnp.mean, [(floats(n),) for n in (3, 5, 30)], compiles=2)


def test_exact_for_one_dimension_leaves_the_other_padded():
    model = ps.export(
        jnp.mean, floats(2, 2), dynamic_axes=("n, m",), buckets={"n": ps.buckets.exact()}
    )
    assert strategies(model) == {"n": "exact", "m": "padded"}
    check(model, jnp.mean, [(floats(n, m),) for n in (5, 6) for m in (5, 7)], compiles=2)


def test_buckets_can_be_chosen_at_load(reloaded):
    model = ps.export(jnp.mean, floats(2), dynamic_axes=("n",))
    calls = [(floats(n),) for n in (3, 9, 17)]
    check(reloaded(model, buckets=ps.buckets.linear(32)), jnp.mean, calls, compiles=1)
    check(reloaded(model, buckets=ps.buckets.exact()), jnp.mean, calls, compiles=3)


def test_warmup_compiles_every_bucket_and_on_miss_forbids_more(reloaded):
    def fn(x):
        return x.sum(0) if x.shape[0] > 5 else x.mean(0)

    axes = ([ps.Dim("n", max=12), ps.Dim("m", sizes=[3, 4])],)
    model = reloaded(ps.export(fn, floats(2, 3), dynamic_axes=axes), on_miss="error")
    with pytest.raises(ps.ShapeError, match="warmup"):
        model(floats(2, 3))
    model.warmup()
    assert model.stats.compiles == len([1, 2, 4, 5, 8, 12])
    check(model, fn, [(floats(n, 3 + n % 2),) for n in range(1, 13)], compiles=0)


def test_warmup_needs_a_max():
    with pytest.raises(ps.SpecError, match="'n' has no max"):
        ps.export(jnp.mean, floats(2), dynamic_axes=("n",)).warmup()


def test_stats_count_hits_misses_and_evictions(reloaded):
    model = reloaded(ps.export(jnp.mean, floats(2), dynamic_axes=("n",)), max_executables=2)
    check(model, jnp.mean, [(floats(n),) for n in (3, 4, 8, 3, 16, 3, 8)], compiles=4)
    assert (model.stats.hits, model.stats.misses, model.stats.evictions) == (3, 4, 2)


@pytest.mark.parametrize(("width", "policy"), [(64, "power_of_two"), (1024, "two_bit")])
def test_the_default_policy_is_finer_for_heavy_functions(width, policy):
    def fn(x):
        return x @ jnp.ones((width, width))

    options = {"dynamic_axes": (["b", "s"],), "buckets": {"b": [2, 64]}, "kernels": False}
    model = ps.export(fn, floats(1, 1, width), **options)
    assert model.explain().dims["s"].buckets == getattr(ps.buckets, policy)()
    assert model.explain().dims["b"].buckets.values == (2, 64)
