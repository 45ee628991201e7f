"""Capacities that follow the data: a call runs, is checked, and runs again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from examples import neighbours
from tests.harness import assert_same, count_compiles, floats

N = ({0: ps.Dim("n", max=4096)},)
OPTIONS = {"dynamic_axes": N, "buckets": [4096]}


def with_hits(hits, n=4000):
    """A vector with so many positive elements."""
    signs = np.where(np.arange(n) < hits, np.float32(1), np.float32(-1))
    return np.random.default_rng(hits).permutation(signs) * (1 + abs(floats(n)))


def gaps(x):
    kept = x[x > 0]
    return kept, abs(kept[:, None] - kept).max(1, initial=0)


@pytest.mark.parametrize("how", ["jit", "file"])
def test_room_follows_the_counts_and_nothing_is_cut_off(how, reloaded):
    model = (
        ps.jit(gaps, **OPTIONS)
        if how == "jit"
        else reloaded(ps.export(gaps, with_hits(1), **OPTIONS))
    )
    for hits, compiles in (0, 1), (64, 1), (65, 2), (3, 2), (900, 3), (880, 3), (70, 3):
        x = with_hits(hits)
        assert_same(model(x), gaps(x))
        assert (len(gaps(x)[0]), model.stats.compiles) == (hits, compiles)


def test_room_is_given_back():
    model = ps.export(gaps, with_hits(1), **OPTIONS)
    rooms = [model.padded(with_hits(hits))[0].capacity[0] for hits in (900, *[5] * 10)]
    assert 900 <= rooms[0] <= 1200
    assert (rooms[-1], model.stats.compiles) == (64, 2)


def path(x):
    kept = x[x > 0]
    return kept.max() if len(kept) else x.sum()


@pytest.mark.long
def test_a_warm_up_covers_every_count(tmp_path):
    ps.export(path, with_hits(1), **OPTIONS).save(tmp_path / "m", precompile=True)
    loaded, jitted = ps.load(tmp_path / "m", on_miss="error"), ps.jit(path, **OPTIONS)
    jitted.warmup(with_hits(1))
    calls = [with_hits(hits) for hits in (1, 0, 4000, 300, 0, 65)]
    for model in loaded, jitted:
        with count_compiles() as seen:
            found = [model(x) for x in calls]
        assert_same(found, [*map(path, calls)])
        assert not seen


def test_no_effect_happens_twice():
    before, after = [], []

    def early(x):
        jax.debug.callback(before.append, x.sum())
        return x[x > 0].sum()

    def late(x):
        kept = x[x > 0]
        jax.debug.callback(after.append, kept if len(kept) else -x[:1])
        return kept.sum()

    jitted = ps.jit(early, **OPTIONS), ps.jit(late, **OPTIONS)
    for hits in 500, 0:
        x = with_hits(hits)
        assert_same([fn(x) for fn in jitted], [x[x > 0].sum()] * 2)
    jax.effects_barrier()
    assert (len(before), [len(x) for x in after]) == (2, [500, 1])
    assert [fn.stats.compiles for fn in jitted] == [1, 3]


def test_an_effect_that_a_second_run_would_repeat_is_refused():
    def fn(x):
        jax.debug.print("{}", x[0])
        return jnp.arange((x > 0).sum())

    with pytest.raises(ps.ExportError, match="repeat this effect"):
        ps.jit(fn)(floats(3))


def test_a_donated_argument_is_there_for_the_second_run():
    def fn(x):
        return x + x[x > 0].mean()

    x = with_hits(500, 4096)
    assert_same(ps.jit(fn, donate_argnums=0, **OPTIONS)(jnp.asarray(x)), fn(x))


def test_a_loop_on_a_wrong_path_ends():
    def fn(x):
        if len(kept := x[x > 0]) == 0:
            return jnp.float32(-1)
        return lax.while_loop(lambda total: total < 9, lambda total: total + kept.sum(), kept[0])

    jitted = ps.jit(fn, **OPTIONS)
    assert_same(jitted(with_hits(0)), np.float32(-1))
    assert jitted.stats.compiles == 2


def test_a_carry_outgrows_its_room():
    def fn(x):
        return lax.while_loop(
            lambda y: y.sum() < x[0], lambda y: jnp.append(y, 1), jnp.zeros(0, int)
        )

    jitted = ps.jit(fn)
    assert_same(jitted(np.int32([1000])), np.ones(1000, np.int32))
    assert jitted.stats.compiles == 3


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda k: jnp.arange(k * k), "may reach 16777216"),
        (lambda k: jnp.ones((k, k)).sum(), "array would take"),
        pytest.param(
            lambda k: lax.while_loop(lambda y: y[0] > 0, lambda y: jnp.append(y, y), k[None]),
            "may reach 16777216",
            marks=pytest.mark.large,
        ),
        pytest.param(
            lambda k: lax.while_loop(lambda y: y[0] > 0, lambda y: jnp.append(y, 1), k[None]),
            "32768 in a loop",
            marks=pytest.mark.large,
        ),
    ],
)
def test_growth_has_a_limit(fn, message):
    with pytest.raises(ps.ShapeError, match=message):
        ps.jit(fn)(jnp.int32(40_000))


def test_inside_an_outer_program_a_model_has_all_the_room_that_it_can_need():
    def total(x):
        return jnp.sin(x[x > 0]).sum()

    x = with_hits(500)
    model = ps.export(total, x, **OPTIONS)
    assert_same(jax.jit(model)(x), total(x))
    unbounded = ps.export(lambda x: jnp.arange((x > 0).sum()).sum(), x, **OPTIONS)
    with pytest.raises(ps.Error, match="no shape bounds"):
        jax.jit(unbounded)(x)


@pytest.mark.long
def test_the_neighbour_list_of_the_example():
    energy = ps.jit(jax.value_and_grad(neighbours.energy), dynamic_axes=({0: "n"},))
    for n in 100, 125:
        points = neighbours.lattice(n)
        expected = jax.jit(jax.value_and_grad(neighbours.energy_by_hand), static_argnums=1)
        assert_same(energy(points), expected(points, n * n), 1e-4)
    assert energy.stats.compiles <= 3


def test_a_ref_from_outside_is_written_once():
    early, late = jax.new_ref(jnp.zeros(())), jax.new_ref(jnp.zeros(()))

    def before(x):
        early[...] += 1
        return x[x > 0].sum()

    def after(x):
        if len(kept := x[x > 0]):
            late[...] += 1 + kept.sum()

    ps.jit(before)(np.ones(1000, np.float32))
    adding = ps.jit(after)
    adding(np.ones(1000, np.float32))
    adding(-np.ones(1000, np.float32))
    assert (early[...], late[...]) == (1, 1001)


def test_a_count_that_is_only_a_number_needs_no_room():
    fn = ps.jit(lambda x: x[:5] if len(x[x > 0]) > 100 else x[:2], **OPTIONS)
    found = [len(fn((np.arange(4000) < k).astype(np.float32))) for k in (5, 900, 0, 3000)]
    assert (found, fn.stats.compiles) == ([2, 5, 2, 5], 2)


def per_pair(x):
    n = len(x[x > 0])
    return x.sum() / (n * (n - 1))


@pytest.mark.parametrize(
    "run",
    [
        ps.jit(per_pair),
        ps.jit(lambda x: x if len(x[x > 0]) ** 2 > 9 else -x),
        lambda x: ps.vmap(per_pair)(ps.stack([x], "n")),
    ],
)
def test_arithmetic_on_a_count_does_not_wrap(run):
    with pytest.raises(ps.ShapeError, match="past the int32 limit"):
        run(np.ones(50000, np.float32))


@pytest.mark.parametrize("x64", [False, True])
def test_a_range_whose_ends_are_far_apart(x64):
    end, step = (4 * 10**18 * 2, 3 * 10**18) if x64 else (2 * 10**9, 10**9)
    with jax.enable_x64(x64):
        fn = ps.jit(lambda ends: jnp.arange(*ends))
        for ends in (-end, end, step), (end, -end, -step), (end, -end, 1):
            assert fn(np.array(ends)).tolist() == list(range(*ends))


def test_complex_nans_are_one_value():
    x = np.array([1 + 1j, complex(0, np.nan), complex(np.inf, np.nan), 0], np.complex64)
    np.testing.assert_array_equal(ps.jit(lambda x: jnp.unique(x))(x), jnp.unique(x))
