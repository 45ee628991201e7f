"""Wrapping one function twice finds the same traces and executables, as with `jax.jit`."""

import copy
import functools
import gc
import pickle
import weakref

import jax
import numpy as np
import pytest

import polyshape as ps
from tests.harness import assert_same, check, floats

CALLS = [(floats(5),), (floats(7),)]


def centre(x):
    return x - x.mean()


def options():
    return {"dynamic_axes": {"x": {0: ps.Dim("n", max=64)}}, "constraints": ["n >= 2"]}


class Centre:
    def __call__(self, x):
        return centre(x)

    def method(self, x):
        return centre(x)


@pytest.mark.parametrize("around", [lambda f: f, functools.partial, jax.jit])
def test_wrapped_again(around):
    traces = []

    @around
    def fn(x):
        traces.append(None)
        return centre(x)

    check(ps.jit(fn, **options()), centre, CALLS, compiles=1)
    count = len(traces)
    gc.collect()
    again = ps.jit(fn, **options())
    assert again.stats.hits == again.stats.misses == again.stats.padding_waste == 0
    check(again, centre, CALLS, compiles=0)
    assert (len(traces), again.stats.hits, again.stats.padding_waste) == (count, 2, 0.25)


def test_axes_that_were_found_stay_found():
    fn, made = functools.partial(centre), []
    for n in 9, 10, 11, 12:
        made.append(ps.jit(fn))
        assert_same(made[-1](floats(n)), jax.jit(centre)(floats(n)))
    assert made[0].stats.compiles == 2


@pytest.mark.parametrize(
    "other",
    [
        {"dynamic_axes": {"x": {0: ps.Dim("n", max=32)}}},
        {"buckets": [16]},
        {"constraints": ["n >= 3"]},
        {"trace": "concrete"},
        {"kernels": False},
        {"strict": True},
        {"keep_unused": True},
        {"donate_argnums": 0},
    ],
)
def test_other_options_share_nothing(other):
    fn = functools.partial(centre)
    for chosen in options(), options() | other:
        check(ps.jit(fn, **chosen), centre, CALLS[:1], compiles=1)


def test_options_that_change_later_reach_no_other_wrapper():
    fn, given = functools.partial(centre), options()
    ps.jit(fn, **given)
    given["dynamic_axes"]["x"][0] = None
    check(ps.jit(fn, **options()), centre, CALLS, compiles=1)


def test_clearing_one_wrapper_clears_the_others():
    gain = [2.0]

    def fn(x):
        return x * gain[0]

    first, second, x = ps.jit(fn, **options()), ps.jit(fn, **options()), floats(5)
    first(x)
    gain[0] = 3.0
    second.clear_cache()
    assert_same((first(x), second(x)), (3 * x, 3 * x))
    assert first.stats.compiles == 2


def test_a_function_with_the_attributes_of_another_is_not_that_one():
    def fn(x):
        return x * 2

    check(ps.jit(fn, **options()), fn, CALLS, compiles=1)
    negated = functools.wraps(fn)(lambda x: -fn(x))
    check(ps.jit(negated, **options()), negated, CALLS, compiles=1)
    dropped = weakref.ref(negated)
    del negated
    gc.collect()
    assert dropped() is None


@pytest.mark.parametrize("of", [lambda owner: owner, lambda owner: owner.method])
def test_an_object_shares_while_a_wrapper_lives_and_is_left_as_it_was(of):
    owner = Centre()
    first = ps.jit(of(owner), **options())
    check(first, centre, CALLS, compiles=1)
    check(ps.jit(of(owner), **options()), centre, CALLS, compiles=0)
    check(ps.jit(of(Centre()), **options()), centre, CALLS, compiles=1)
    assert not vars(owner)
    dropped = weakref.ref(owner)
    del owner, first
    gc.collect()
    assert dropped() is None


def test_a_function_is_freed_with_what_it_holds():
    def use():
        table = floats(2000)

        def fn(x):
            return x * np.float32(table.sum())

        jitted = ps.jit(fn, **options())
        jitted(floats(5))
        return weakref.ref(fn), weakref.ref(table), weakref.ref(jitted._store)

    dropped = use()
    gc.collect()
    assert [ref() for ref in dropped] == [None] * 3


def test_a_function_that_was_wrapped_can_be_copied():
    fn = functools.partial(centre)
    check(ps.jit(fn, **options()), centre, CALLS, compiles=1)
    for copied in pickle.loads(pickle.dumps(fn)), copy.deepcopy(fn):
        check(ps.jit(copied, **options()), centre, CALLS, compiles=1)
