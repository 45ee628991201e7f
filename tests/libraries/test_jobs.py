"""Each job against per-shape `jax.jit`, under `ps.jit` and from a file: `make test-libraries`."""

import jax
import pytest

import polyshape as ps
from examples.counting import count_compiles
from tests.harness import assert_same, run_python, strategies
from tests.libraries import BUCKETS, SIZES, page

# The two tests of a job share its oracle, so they run in one process.
CASES = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in page.JOBS]


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """A job, its function, the arguments of each call, and what `jax.jit` answers."""
    job = page.JOBS[request.param]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        fn, arguments = job.make()
    calls = [arguments(n) for n in SIZES]
    yield job, fn, calls, [jax.jit(fn)(*args) for args in calls]
    jax.clear_caches()


def check(job, model, calls, expected):
    # At the first trace Equinox compiles a few scalar ops of its own, as it does under `jax.jit`.
    actual = [model(*calls[0])]
    assert model.stats.compiles == 1
    with count_compiles() as seen:
        actual += [model(*args) for args in calls[1:]]
    for a, b in zip(actual, expected, strict=True):
        assert_same(a, b, job.tolerance)
    assert set(strategies(model).values()) == {"retraced" if job.retraced else "padded"}
    assert model.stats.compiles == len(BUCKETS) + job.extra
    assert job.is_eager or 1 + len(seen) == model.stats.compiles


@pytest.mark.libraries
def test_jit(case):
    job, fn, calls, expected = case
    check(job, ps.jit(fn, dynamic_axes=job.axes, buckets=BUCKETS), calls, expected)


@pytest.mark.libraries
def test_file(case, reloaded):
    job, fn, calls, expected = case
    model = ps.export(fn, *calls[0], dynamic_axes=job.axes, buckets=BUCKETS, **job.options)
    check(job, reloaded(model, promote=False), calls, expected)


@pytest.mark.libraries
def test_the_scientific_example():
    from examples import fit_ode

    assert fit_ode.main(3) == 0


def test_the_page_is_current():
    assert page.PAGE.read_text() == page.render()


def test_listing_the_jobs_imports_no_library():
    code = "import sys, tests.libraries.test_jobs, tests.jitting.test_keras; print(*sys.modules)"
    assert set(run_python("-c", code).split()).isdisjoint(page.MODULES)
