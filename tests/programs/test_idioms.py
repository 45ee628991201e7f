"""Idioms of scientific code, unmodified under `ps.jit` and from a file."""

import jax.numpy as jnp
import pytest

import polyshape as ps
from tests.harness import assert_same, check, count_compiles, strategies
from tests.programs import idiom_cases

CASES = {case.name: case for case in idiom_cases.CASES}
# These need a real `int`, so an export must know which sizes to trace.
RETRACED = {"scale_by_root_of_length", "zoom_by_float", "keep_top_share", "rope_numpy_table"}
# The results of a zoom lie in two buckets.
COMPILES = {"zoom_by_float": 2}
IN_MAKE_TEST = {"pool_derived_window", "spline_curvatures", "fit_by_lstsq"}
NAMES = [
    pytest.param(name, marks=() if name in IN_MAKE_TEST else pytest.mark.long)
    for name, case in CASES.items()
    if not case.eager
]


@pytest.mark.parametrize("name", NAMES)
def test_jit(name):
    case = CASES[name]
    jitted = ps.jit(case.fn, dynamic_axes=case.axes)
    check(jitted, case.fn, case.calls(), COMPILES.get(name, 1), 1e-4)
    assert set(strategies(jitted).values()) == {"retraced" if name in RETRACED else "padded"}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:nperseg=16 is greater")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.eager])
def test_from_a_file(name, reloaded):
    case, calls = CASES[name], CASES[name].calls()
    axes = case.axes
    if name in RETRACED:
        axes = ({i: ps.Dim(n, min=17, max=32) for i, n in axes[0].items()},)
    model = reloaded(ps.export(case.fn, *calls[0], dynamic_axes=axes))
    check(model, case.fn, calls, COMPILES.get(name, 1), 1e-4)
    assert set(strategies(model).values()) == {"retraced" if name in RETRACED else "padded"}


@pytest.mark.long
def test_repeat_by_duration(reloaded):
    def fn(tokens, durations):
        return ps.ops.repeat(tokens, durations, 3 * len(tokens))

    case = CASES["repeat_by_duration"]
    calls = case.calls()
    expected = [case.fn(*map(jnp.asarray, args)) for args in calls]
    exported = ps.export(fn, *calls[0], dynamic_axes=case.axes, strict=True)
    for model in (ps.jit(fn, dynamic_axes=case.axes, strict=True), reloaded(exported)):
        with count_compiles() as seen:
            results = [model(*args) for args in calls]
        assert_same(results, expected)
        assert len(seen) == 1
