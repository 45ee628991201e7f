"""Everyday idioms, unmodified under `ps.jit`, and under `ps.export` with its own advice applied."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from tests.harness import assert_same, check, line_of, strategies
from tests.programs import everyday_cases

CASES = {case.name: case for case in everyday_cases.CASES}
RETRACED = {"numpy_shape_check"}
# Branches, or sizes so small that JAX itself takes another path, are compiled apart.
COMPILES = {"reflect_smooth": 3, "centre_unless_single": 2, "optional_neighbours": 2}
REFUSED = {*RETRACED, "host_check", "optional_neighbours"}


def calls_of(case):
    rng = np.random.default_rng(0)
    return [case.make_args(rng, **sizes) for sizes in case.sizes]


def expected_compiles(case):
    return COMPILES.get(case.name, 1)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.eager])
def test_jit(name):
    case = CASES[name]
    jitted = ps.jit(case.fn, dynamic_axes=case.axes, buckets=[32])
    compiles = expected_compiles(case) - (name == "reflect_smooth")
    check(jitted, case.fn, calls_of(case), compiles, 1e-4)
    assert set(strategies(jitted).values()) == {"retraced" if name in RETRACED else "padded"}


@pytest.mark.parametrize(
    "name", [n for n, case in CASES.items() if not case.eager and n not in REFUSED]
)
@pytest.mark.long
def test_export(name, reloaded):
    case, calls = CASES[name], calls_of(CASES[name])
    model = reloaded(
        ps.export(case.fn, *calls[0], dynamic_axes=case.axes, buckets=[32], strict=True)
    )
    check(model, case.fn, calls, expected_compiles(case) - (name == "reflect_smooth"), 1e-4)


def edited(fn, old, new):
    source = inspect.getsource(fn).partition("\ndef ")[2]
    assert old in source
    scope = {**vars(everyday_cases), "ps": ps}
    exec("def " + new.join(source.rsplit(old, 1)), scope)
    return scope[fn.__name__]


@pytest.mark.parametrize("name", sorted(REFUSED) + [n for n, case in CASES.items() if case.eager])
@pytest.mark.long
def test_the_suggested_fix_works(name, reloaded):
    case, calls = CASES[name], calls_of(CASES[name])
    fn, options, fixes = case.fn, {"dynamic_axes": case.axes}, 0
    while True:
        try:
            model = reloaded(ps.export(fn, *calls[1], **options))
            results = [model(*args) for args in calls]
            break
        except (ps.ExportError, ps.ShapeError) as error:
            fixes += 1
            assert fixes <= len(calls) and error.suggestion.text in str(error)
            options |= error.suggestion.options
            if error.suggestion.replace:
                assert error.location.startswith(line_of(fn, error.suggestion.replace[0]))
                fn = edited(fn, *error.suggestion.replace)
    assert fixes
    reference = case.fn if case.eager else jax.jit(case.fn)
    for args, result in zip(calls, results, strict=True):
        assert_same(result, reference(*map(jnp.asarray, args)))


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("masked_assign", lambda x: jnp.asarray(x).at[ps.ops.nonzero(x > 1)].multiply(0.5)),
        ("select_then_sum", lambda x: jnp.log(ps.ops.compress(x > 0, x)).sum()),
        ("label_counts", lambda labels: ps.ops.unique(labels, return_counts=True)),
    ],
)
@pytest.mark.long
def test_eager_cases_through_ops(name, fn, reloaded):
    case, calls = CASES[name], calls_of(CASES[name])
    options = {"dynamic_axes": ([ps.Dim("n", min=0)],), "buckets": [32]}
    for model in (reloaded(ps.export(fn, *calls[1], **options)), ps.jit(fn, **options)):
        for args in calls:
            assert_same(model(*args), case.fn(*map(jnp.asarray, args)))
        assert model.stats.compiles <= 2  # The empty case may be compiled apart.
