"""The oracles of the tests, and `ps.compare`, reject wrong answers."""

import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from tests.bucketing import test_fills
from tests.harness import assert_as_accurate, assert_same, check, floats
from tests.programs import fuzz_python

NAN, INF = np.nan, np.inf
# What was computed, and what is right.
WRONG = {
    "beside a mask": ([-1e9, 0.5, 2], [-1e9, 0.6, 2]),
    "among masks": ([-1e9, -1e9, -1e9, 1], [-1e9, -1e9, -1e9, 2]),
    "a zero among masks": ([-1e9, -1e9, 1], [-1e9, -1e9, 0]),
    "beside an outlier": ([900, 1, 1.002], [900, 1, 1]),
    "in a wide range": ([0.011, 0.1, 1, 1e2, 1e4], [0.01, 0.1, 1, 1e2, 1e4]),
    "all small": ([1e-7, 2e-7], [1e-7, 3e-7]),
    "not zero": ([1e-6], [0]),
    "all NaN": ([NAN, NAN], [NAN, 1]),
    "a number for NaN": ([1, 1], [NAN, 1]),
    "NaN for an infinity": ([NAN, 1], [INF, 1]),
    "the other infinity": ([-INF, 1], [INF, 1]),
}


def compared(actual, expected):
    model = ps.export(lambda a, b: a, actual, expected, dynamic_axes=("n", "n"))
    return ps.compare(model, lambda a, b: b, inputs=[(actual, expected)])


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_element_is_rejected(name):
    actual, expected = map(np.float32, WRONG[name])
    with pytest.raises(AssertionError):
        assert_same(actual, expected)
    assert not compared(actual, expected).ok


def test_rounding_is_accepted():
    expected = np.float32([-1e9, 1e4, 1, 1e-8, 0, NAN, INF])
    actual = expected * np.float32(1 + 1e-6) + np.float32(1e-7)
    assert_same(actual, expected)
    assert compared(actual, expected).ok


def test_the_error_of_jit_is_a_yardstick_that_one_mask_does_not_stretch():
    exact = np.float64([-1e9 + 30, 0, 1, 2])
    expected = np.float32(exact + 1e-4)
    assert_as_accurate(np.float32(exact - 3e-4), expected, exact)
    with pytest.raises(AssertionError):
        assert_as_accurate(np.float32(exact + 0.01), expected, exact)


def test_a_weak_type_is_part_of_the_answer():
    with pytest.raises(AssertionError):
        assert_same(jnp.asarray(1.0), jnp.asarray(np.float32(1)))


@pytest.mark.parametrize("name", ["tridiagonal_solve", "qr_reflections", "cholesky"])
def test_the_fills_reject_nan_in_place_of_a_number(name):
    expected = np.float32([INF, 1, 2])
    with pytest.raises(AssertionError):
        test_fills.assert_alike(name, expected.dtype, expected * NAN, expected)


def test_two_errors_agree_only_if_they_are_the_same():
    wanted = ZeroDivisionError("division by zero")
    fuzz_python.assert_agrees(ZeroDivisionError("division by zero"), wanted)
    fuzz_python.assert_agrees(ps.ShapeError("it fails with ZeroDivisionError: ..."), wanted)
    others = TypeError("division by zero"), ZeroDivisionError("modulo"), ps.ShapeError("Too long.")
    for result in (*others, floats(2)):
        with pytest.raises(AssertionError):
            fuzz_python.assert_agrees(result, wanted)


def test_a_reloaded_model_lets_a_larger_bucket_answer_as_for_users(reloaded):
    model = reloaded(ps.export(jnp.mean, floats(3), dynamic_axes=("n",), buckets=[4, 8]))
    check(model, jnp.mean, [(floats(8),), (floats(3),)], compiles=1)
    assert model.stats.padding_waste == pytest.approx(5 / 16)
