"""`ps.jit` splits a default bucket once its padding has cost more than a compile."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import polyshape as ps
from polyshape.runtime.calling import accounts
from tests.harness import assert_same, floats

FILTERS = floats(64, 64, 9) / 99
# The multiply-adds of one position.
EACH = FILTERS.size


def convolve(x):
    return lax.conv(x, FILTERS, (1,), "SAME").sum(2)


@pytest.fixture(autouse=True)
def cheap_compiles(monkeypatch):
    """A compile costs as much as 400 positions of padding."""
    monkeypatch.setattr(accounts, "COMPILE_COST", 400 * EACH)
    monkeypatch.setattr(accounts, "COMPILE_COST_PER_OP", 0)


def compiles_after_each(jitted, fn, lengths):
    reference, counts = jax.jit(fn), []
    for n in lengths:
        assert_same(jitted(floats(1, 64, n)), reference(floats(1, 64, n)))
        counts.append(jitted.stats.compiles)
    return counts


def test_a_bucket_is_split_where_that_would_have_saved_the_most():
    # In the bucket of 256, these waste 126 and 100 positions. The fourth call passes 400.
    lengths = [130, 156, 130, 156, 130, 156, 256, 200, 130]
    for _ in range(2):  # It does not depend on the clock.
        jitted = ps.jit(lambda x: convolve(x), dynamic_axes=([2],))
        assert compiles_after_each(jitted, convolve, lengths) == [1, 1, 1, 1, 2, 2, 2, 2, 2]
    padded = 4 * 256 + 2 * 160 + 2 * 256 + 160
    assert jitted.stats.padding_waste == pytest.approx(1 - sum(lengths) / padded)


def test_buckets_that_the_user_chose_are_never_split():
    jitted = ps.jit(convolve, dynamic_axes=([2],), buckets=ps.buckets.power_of_two())
    assert compiles_after_each(jitted, convolve, [130] * 8)[-1] == 1


def test_a_loop_that_stops_at_the_true_length_wastes_nothing():
    def recurrent(x):
        def step(h, row):
            return jnp.tanh(lax.conv(h, FILTERS, (1,), "SAME") + row[..., None]), None

        return lax.scan(step, jnp.zeros((1, 64, 1)), jnp.moveaxis(x, 2, 0))[0]

    assert (
        compiles_after_each(ps.jit(recurrent, dynamic_axes=([2],)), recurrent, [130] * 8)[-1] == 1
    )
