"""The forms that ops take off the CPU: read from the module for CUDA, and run on the CPU."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from polyshape._model import method_of
from polyshape.bucketing.site import Site
from tests.bucketing.op_cases import CASES, halve_until_small, rnn
from tests.harness import assert_same, check, floats


def modules(fn, *args, axes, bucket=8):
    """The padded module's text for the CPU, and for CUDA."""
    model = ps.export(fn, *args, dynamic_axes=axes, buckets=[bucket], platforms=["cpu", "cuda"])
    instance = method_of(model).runner.decide({"n": 5}).instance
    return [instance.program.body.text(instance.capacities, name) for name in ("cpu", "cuda")]


def trip_counts(text):
    """For each loop, the number of steps that XLA finds before it runs, or None."""
    device = jax.devices()[0]
    options = jax.extend.backend.get_compile_options(1, 1)
    hlo = device.client.compile_and_load(text, [device], options).hlo_modules()[0].to_string()
    loops = (line for line in hlo.splitlines() if " while(" in line)
    found = (re.search(r'"known_trip_count":\{"n":"(\d+)"', line) for line in loops)
    return [match and int(match[1]) for match in found]


@pytest.fixture
def off_the_cpu(monkeypatch):
    """Each rule takes its form for other platforms. Lists those that have one."""
    taken = []
    monkeypatch.setattr(
        lax, "platform_dependent", lambda cpu, default: taken.append(default) or default()
    )
    return taken


@pytest.mark.parametrize(("unroll", "trips"), [(1, 8), (3, 3)])
def test_a_scan_for_cuda_has_a_known_count_and_is_unrolled(unroll, trips):
    fn = functools.partial(rnn, unroll=unroll, reverse=unroll > 1)
    cpu, cuda = modules(fn, floats(5, 2), floats(2, 2), axes=("n, 2", None))
    assert (trip_counts(cpu), trip_counts(cuda)) == ([None], [trips])


def test_a_scan_in_a_template_is_padded():
    def fn(x):
        ramp = np.arange(len(x), dtype="float32")
        return lax.scan(lambda c, v: (c / 2 + v, c), 0.0, x * ramp, unroll=2)

    axes = ({0: ps.Dim("n", min=3, max=6)},)
    model = ps.export(fn, floats(5), dynamic_axes=axes, buckets=[8])
    check(model, fn, [(floats(n),) for n in (3, 5, 6)], compiles=1)


def test_both_forms_are_padded_under_the_leak_checker():
    def fn(x):
        return lax.scan(lambda c, v: (c + v / v.sum(), c), x[0], x), lax.top_k(x.T, len(x))

    with jax.checking_leaks():
        ours = ps.jit(fn, dynamic_axes=("n, m",), buckets=[8])
        check(ours, fn, [(floats(5, 2),), (floats(3, 4),)], compiles=1)


def noted(x):
    return lax.scan(lambda c, v: ((c[0] + 1, c[1].at[c[0]].set(v)), v), (0, jnp.zeros(99)), x)


@pytest.mark.parametrize("fn", [lambda x: lax.map(halve_until_small, x), noted])
def test_a_scan_that_must_not_run_on_stops_at_its_length(fn):
    cpu, cuda = modules(fn, floats(5), axes=("n",))
    assert cpu == cuda and set(trip_counts(cuda)) == {None}


def test_a_scan_with_a_callback_calls_it_for_real_steps_only(off_the_cpu):
    seen, x = [], floats(5)
    fn = ps.jit(
        lambda x: lax.map(lambda v: jax.debug.callback(seen.append, v), x),
        dynamic_axes=("n",),
        buckets=[8],
    )
    fn(x)
    jax.effects_barrier()
    assert_same(np.array(seen), x)


@pytest.mark.parametrize(
    "options",
    [
        {"unroll": 3, "reverse": True},
        *(
            pytest.param(options, marks=pytest.mark.long)
            for options in ({}, {"reverse": True}, {"unroll": 3}, {"unroll": 11}, {"unroll": 0})
        ),
    ],
    ids=str,
)
def test_the_values_of_a_scan_that_runs_to_its_capacity(options, off_the_cpu):
    def fn(xs):
        return lax.scan(lambda h, x: (jnp.tanh(h + x), h.sum()), jnp.ones(2), xs, **options)

    calls = [(floats(n, 2),) for n in (1, 5, 8)]
    check(ps.jit(fn, dynamic_axes=("n, 2",), buckets=[8]), fn, calls, compiles=1)
    assert off_the_cpu


@pytest.mark.long
@pytest.mark.parametrize(
    "name", "scan_reverse scan_grad scan_nested random_scan_keys top_k top_k_all".split()
)
def test_exported_forms_alone_and_in_a_ragged_batch(name, off_the_cpu, reloaded):
    case = CASES[name]
    calls = [tuple(case.draw(point)) for point in case.points([(7, 5, 8), (2, 3, 1), (8, 8, 8)])]
    model = reloaded(ps.export(case.fn, *calls[0], buckets=[8], **case.options))
    check(model, case.fn, calls, 1, case.tolerance)
    assert_same(model.map(calls), [jax.jit(case.fn)(*call) for call in calls], case.tolerance)
    assert off_the_cpu


def kernel_gradient(forward):
    def gradient(x, w):
        out, pull = jax.vjp(lambda w: forward(x, w), w)
        return pull(jnp.cos(lax.broadcasted_iota(out.dtype, out.shape, 1)) + 0.1)[0]

    return gradient


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "grouped" else pytest.mark.long)
        for name in "same valid strided strided_lower explicit dilated grouped transposed".split()
    ],
)
def test_a_kernels_gradient_with_no_branch_is_finite_where_that_of_jit_is(name, off_the_cpu):
    case = CASES[f"conv_{name}_grad"]
    fn = kernel_gradient(CASES[f"conv_{name}"].fn)
    ours, theirs = ps.jit(fn, buckets=[12], **case.options), jax.jit(fn)
    for point in case.points([(2, 9, 10), (3, 10, 12)]):
        x, w = case.draw(point)
        assert_same(ours(x, w), theirs(x, w), case.tolerance)
        # An infinity keeps its sign, unless it is in the last rows or columns.
        for i, j in itertools.product(range(x.shape[1]), range(x.shape[2])):
            wild = x.copy()
            wild[-1, i, j, (i + j) % 2] = np.inf if i % 3 else np.nan
            actual, expected = np.array(ours(wild, w)), np.array(theirs(wild, w))
            if max(i, j) >= 3:
                actual[np.isinf(actual)] = expected[np.isinf(expected)] = np.nan
            assert_same(actual, expected, case.tolerance)
    assert off_the_cpu and ours.stats.compiles == 1


def top_k_by_insertion(x, k):
    """As each thread of XLA's kernel: an element sinks in a sorted list while it is not `>`."""
    best = []
    for index, value in enumerate(x):
        place = len(best)
        while place and not best[place - 1][0] >= value:
            place -= 1
        best = [*best[:place], (value, index), *best[place:]][:k]
    return np.float32([value for value, _ in best]), np.int32([index for _, index in best])


def test_top_k_with_a_kernel_that_cannot_order_nan(off_the_cpu, monkeypatch):
    def fn(x):
        return lax.top_k(x, 3)

    def bind(site, *operands, plain=Site.bind, **params):
        if site.name != "top_k":
            return plain(site, *operands, **params)
        kernel = lambda x: top_k_by_insertion(np.asarray(x), 3)  # noqa: E731
        return list(jax.pure_callback(kernel, jax.eval_shape(fn, *operands), *operands))

    monkeypatch.setattr(Site, "bind", bind)
    ours = ps.jit(fn, dynamic_axes=("n",), buckets=[1024], constraints=["n >= 3"])
    check(ours, fn, [(floats(1000),), (np.float32([-np.inf, 1, -np.inf]),)], compiles=1)
    assert max(ours(np.float32([1, np.nan, -np.nan, 2, np.nan]))[1]) < 5


def test_top_k_off_the_cpu_still_ranks_a_real_negative_nan_above_the_padding(off_the_cpu):
    def fn(x):
        return lax.top_k(x, 3)

    x = np.float32([[-np.nan, 1, -np.nan, -np.inf], [-np.nan, 1, 2, -np.inf]])
    check(ps.jit(fn, dynamic_axes=("2, n",), buckets=[8], constraints=["n >= 3"]), fn, [(x,)], 1)


def promises(text, op):
    (line,) = re.findall(rf'"stablehlo\.{op}".*', text)
    return {name for name in ("indices_are_sorted", "unique_indices") if f"{name} = true" in line}


BOTH = {"indices_are_sorted": True, "unique_indices": True}
ROWS = np.int32([-9, 0, 2, 4, 6, 9, 11])


def every_other(x):
    """The first index is before the array, and the last ones are after it."""
    return x.at[2 * jnp.arange(len(x)) - 1].add(x, **BOTH, wrap_negative_indices=False)


@pytest.mark.parametrize(
    ("op", "fn", "kept"),
    [
        ("scatter", every_other, set(BOTH)),
        (
            "scatter",
            lambda x: jnp.ones(99).at[jnp.arange(x.size).reshape(2, -1)].add(x.T, **BOTH),
            {"unique_indices"},
        ),
        ("gather", lambda x: x.at[ROWS].get(mode="clip", **BOTH), {"indices_are_sorted"}),
        ("gather", lambda x: x.at[jnp.arange(len(x)) ** 2].get(mode="clip", **BOTH), set()),
    ],
)
def test_promises_about_indices_are_kept_where_they_hold(op, fn, kept):
    assert promises(modules(fn, floats(5, 2), axes=("n, 2",))[1], op) == kept
    calls = [(floats(n, 2),) for n in (5, 8)]
    check(ps.jit(fn, dynamic_axes=("n, 2",), buckets=[8]), fn, calls, compiles=1)
