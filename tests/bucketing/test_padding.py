"""Every op case: padded with garbage, saved and loaded, under `ps.jit`, and refined."""

import contextlib

import jax
import pytest

import polyshape as ps
from tests.bucketing.op_cases import CASES
from tests.harness import assert_same, check, kernels_for_anything, strategies
from tests.lowering.test_refinement import (
    STOCK,
    assert_refines_for_cuda,
    assert_static,
    export_case,
)

BUCKET = 8
ROWS = [(1, 1, 1), (7, 5, 8), (8, 8, 8), (9, 7, 3), (2, 3, 1)]


def every(step, mark, others=()):
    """All cases, with `mark` on one in `step` and `others` on the rest."""
    return [pytest.param(n, marks=others if i % step else mark) for i, n in enumerate(CASES)]


def tier(i, case):
    if case.long or i % 8:
        return pytest.mark.long
    return () if i % 16 else pytest.mark.quick


@pytest.mark.parametrize(
    "name", [pytest.param(case.name, marks=tier(i, case)) for i, case in enumerate(CASES.values())]
)
def test_padded_equals_jit(name, reloaded, tmp_path):
    case = CASES[name]
    points = case.points(ROWS)
    expected = {n: "exact" if n in case.exact else "padded" for n in case.names}
    executables = {
        (case.variant(p), *(s if n in case.exact else -(-s // BUCKET) for n, s in p.items()))
        for p in points
    }
    options = {**case.options, "buckets": ps.buckets.linear(BUCKET)}

    def warns():
        return pytest.warns(ps.FallbackWarning) if case.exact else contextlib.nullcontext()

    with jax.enable_x64(case.x64):
        calls = [case.draw(point) for point in points]
        with warns():
            exported = ps.export(case.fn, *calls[1], **options)
        # By default a larger bucket may answer. The second model compiles those that it stood for.
        model = reloaded(exported, cache_dir=tmp_path / "cache")
        assert strategies(model) == expected
        answers = [jax.jit(case.fn)(*call) for call in calls]
        assert_same([model(*call) for call in calls], answers, case.tolerance)
        left = len(executables) - model.stats.compiles
        if left:
            model = reloaded(exported, cache_dir=tmp_path / "cache", promote=False)
        check(model, case.fn, calls * 2, left, case.tolerance)

        jitted = ps.jit(case.fn, **options)
        with warns():
            is_apart = case.exact or case.variant(points[1]) != case.variant(points[2])
            check(jitted, case.fn, calls[1:3], 2 if is_apart else 1, case.tolerance)
        assert strategies(jitted) == expected


@pytest.mark.filterwarnings("ignore::polyshape.FallbackWarning")
@pytest.mark.parametrize("name", every(4, (), pytest.mark.large))
@pytest.mark.long
def test_with_kernels_for_all_that_they_can_take(name, reloaded):
    case = CASES[name]
    points = case.points([(7, 5, 8), (1, 1, 1), (2, 3, 1)])
    with jax.enable_x64(case.x64), kernels_for_anything():
        calls = [tuple(case.draw(point)) for point in points]
        expected = [jax.jit(case.fn)(*call) for call in calls]
        model = reloaded(ps.export(case.fn, *calls[0], buckets=[BUCKET], **case.options))
        assert_same([model(*call) for call in calls], expected, case.tolerance)
        assert (
            1
            <= model.stats.compiles
            <= (len(calls) if case.exact else len({*map(case.variant, points)}))
        )
        assert_same(model.map(calls), expected, case.tolerance)


@pytest.mark.long
@pytest.mark.parametrize("name", STOCK)
def test_three_ways_agree(name):
    """A stock `jax.export` artifact: refined by us, refined by upstream, and `jax.jit`."""
    case, artifact = CASES[name], export_case(name)
    model, points = ps.from_exported(artifact), case.points(ROWS[:3])
    with jax.enable_x64(case.x64):
        calls = [case.draw(point) for point in points]
        check(model, case.fn, calls, len({tuple(p.values()) for p in points}), case.tolerance)
        upstream = jax.jit(artifact.call)
        for args in calls:
            if all(x.size for x in jax.tree.leaves(model(*args))):  # It rejects some empty results.
                assert_same(model(*args), upstream(*args), case.tolerance)
    on_gpu = model.specialize(**points[1]).stablehlo("cuda")
    assert_static(on_gpu)
    assert "lapack" not in on_gpu


@pytest.mark.filterwarnings("ignore::polyshape.FallbackWarning")
@pytest.mark.parametrize("name", every(8, (), pytest.mark.large))
@pytest.mark.long
def test_ragged_batches_and_cuda_modules(name, reloaded):
    """`make test` takes every eighth case, and `make test-large` the rest."""
    case = CASES[name]
    points = case.points([(7, 5, 8), (2, 3, 1)])
    with jax.enable_x64(case.x64):
        calls = [tuple(case.draw(point)) for point in points]
        options = {"buckets": [BUCKET], "platforms": ["cpu", "cuda"], **case.options}
        model = reloaded(ps.export(case.fn, *calls[0], **options))
        assert_refines_for_cuda(model, points[0])
        assert_same(model.map(calls), [jax.jit(case.fn)(*call) for call in calls], case.tolerance)
    assert 1 <= model.stats.compiles <= 2


@pytest.mark.filterwarnings("ignore::polyshape.FallbackWarning")
@pytest.mark.parametrize("name", every(8, (), pytest.mark.large))
@pytest.mark.long
def test_concrete_traces(name):
    """Templates meet the rules with guessed sizes. JAX's own code may differ from size to size."""
    case = CASES[name]
    points = case.points([(7, 5, 8), (8, 8, 8), (6, 7, 5), (2, 3, 1)])
    jitted = ps.jit(case.fn, buckets=[BUCKET], trace="concrete", **case.options)
    with jax.enable_x64(case.x64):
        calls = [case.draw(point) for point in points]
        expected = [jax.jit(case.fn)(*call) for call in calls]
        assert_same([jitted(*call) for call in calls], expected, case.tolerance)
    # JAX differentiates a running maximum by a recursion that follows the size's bits.
    per_size = case.exact or name == "cumulative_grad_with_ties"
    assert 1 <= jitted.stats.compiles <= (len(calls) if per_size else 2)
