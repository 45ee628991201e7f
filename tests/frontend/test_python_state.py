"""Functions that keep something between their runs, and sizes that could outlive a trace."""

import collections
import functools
import itertools
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import polyshape as ps
from tests.harness import assert_same, check, floats, strategies

OPTIONS = {"dynamic_axes": ([ps.Dim("n", max=32)],), "buckets": [8, 32]}
pytestmark = pytest.mark.filterwarnings("ignore::polyshape.FallbackWarning")


class LazyLayer:
    width = None

    def __call__(self, x):
        if self.width is None:
            self.width = x.shape[0]
        return x.sum() / self.width


class GrowingTable:
    def __init__(self):
        self.table = np.zeros(0, "float32")

    def __call__(self, x):
        if len(x) > len(self.table):
            self.table = np.arange(2 * len(x), dtype="float32")
        return x + self.table[: len(x)]


class LastTable:
    size = None

    def __call__(self, x):
        if self.size != len(x):
            self.size, self.table = len(x), np.arange(len(x), dtype="float32")
        return x + self.table


def longest(order, size=lambda x: x.shape[0]):
    state = {"longest": 0}

    def fn(x):
        state["longest"] = max((state["longest"], size(x))[::order])
        return x / state["longest"]

    return fn


def numbered(size=lambda x: x.shape[0]):
    ids = {}
    return lambda x: x * ids.setdefault(size(x), len(ids) + 1)


class Sticky:
    is_long = False

    def __call__(self, x):
        if len(x) > 6:
            self.is_long = True
        return x * (2 if self.is_long else 1)


def remembered_draws():
    rng, table = random.Random(0), collections.defaultdict(lambda: rng.random())
    return lambda x: x * table[int(x.shape[0])]


SIZES = (5, 7, 6, 20, 9, 5)
# With the compiles that `SIZES` take.
FOLLOWED = {
    "lazy_layer": (LazyLayer, 2),
    "growing_table": (GrowingTable, 2),
    "last_table": (LastTable, 3),
    "longest_kept": (lambda: longest(1), 3),
    "longest_replaced": (lambda: longest(-1), 3),
    "sticky_flag": (Sticky, 4),
    "numbered": (numbered, 2),
    "remembered_draws": (remembered_draws, 3),
    "longest_int": (lambda: longest(1, lambda x: int(x.shape[0])), 3),
    "numbered_int": (lambda: numbered(lambda x: int(x.shape[0])), 2),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_state_that_follows_the_calls_gives_what_jax_jit_gives(name):
    build, compiles = FOLLOWED[name]
    check(ps.jit(build(), **OPTIONS), build(), [(floats(n),) for n in SIZES], compiles)


class Stretching:
    longest, scale = 6, 1.0

    def __call__(self, x):
        n = int(x.shape[0])
        if n > self.longest:
            self.longest, self.scale = n, n / 6
        return x / (self.scale if n > 6 else 1.0)


class LateLayer:
    width = None

    def __call__(self, x):
        if len(x) > 1 and self.width is None:
            self.width = len(x)
        return x if len(x) == 1 else x / self.width


def test_state_that_only_other_sizes_read_is_not_left_at_a_size_of_the_check():
    check(ps.jit(Stretching(), **OPTIONS), Stretching(), [(floats(n),) for n in (5, 7)], compiles=1)
    with pytest.raises(ps.ExportError, match="how often and at which sizes it has run"):
        ps.export(LateLayer(), floats(1), **OPTIONS)


def test_an_export_builds_a_lazy_layer_from_its_example():
    model = ps.export(LazyLayer(), floats(5), dynamic_axes=("n",))
    check(model, LazyLayer(), [(floats(n),) for n in (5, 6)], compiles=1)


def draws(size):
    rng = np.random.default_rng(0)
    return lambda x: x + rng.normal(size=size(x)).astype("float32")


def counter():
    calls = []
    return lambda x: calls.append(0) or x * len(calls)


def stretched_table():
    state = types.SimpleNamespace(longest=0)

    def fn(x):
        if int(x.shape[0]) > state.longest:
            state.longest, state.table = int(x.shape[0]), np.linspace(0, 1, len(x), dtype="float32")
        return x + state.table[: len(x)]

    return fn


def kept_tracer():
    kept = []

    def fn(x):
        kept[:] = kept or [x.mean()]
        return x - kept[0]

    return fn


def cached_count():
    count = itertools.count(1)
    number = functools.cache(lambda n: next(count))
    return lambda x: x * number(len(x))


def previous_size():
    state = {"last": 1}

    def fn(x):
        ratio = len(x) / state["last"]
        state["last"] = len(x)
        return x * ratio

    return fn


SPOILED = {"previous_size": previous_size, "cached_count": cached_count, "kept_tracer": kept_tracer}
# With the compiles that `SIZES` take. A template is learned from the first two calls.
RUN_ONCE = {
    "draws": (lambda: draws(lambda x: 1), 3),
    "draws_per_row": (lambda: draws(lambda x: int(x.shape[0])), 3),
    "counter": (counter, 3),
    "longest": (stretched_table, 2),
}


@pytest.mark.parametrize("name", RUN_ONCE)
def test_state_that_each_run_changes_follows_the_calls_and_cannot_be_exported(name):
    build, compiles = RUN_ONCE[name]
    check(ps.jit(build(), **OPTIONS), build(), [(floats(n),) for n in SIZES], compiles)
    with pytest.raises(ps.ExportError, match="how often and at which sizes it has run"):
        ps.export(build(), floats(5), **OPTIONS)


@pytest.mark.parametrize("name", SPOILED)
def test_state_that_other_runs_have_changed_gives_the_first_trace_and_then_an_error(name):
    build = SPOILED[name]
    jitted = ps.jit(build(), **OPTIONS)
    check(jitted, build(), [(floats(5),), (floats(5, seed=1),)], compiles=1)
    assert "earlier runs" in jitted.explain().dims["n"].reason
    with pytest.raises(ps.ExportError, match="how often and at which sizes it has run"):
        jitted(floats(6))
    with pytest.raises(ps.ExportError, match="how often and at which sizes it has run"):
        ps.export(build(), floats(5), **OPTIONS)


@pytest.mark.parametrize("name", ["draws", "counter", "longest", "cached_count"])
def test_the_suggested_policy_runs_the_function_as_jax_jit_does(name):
    build = SPOILED.get(name) or RUN_ONCE[name][0]
    jitted = ps.jit(build(), dynamic_axes=("n",), buckets=ps.buckets.exact())
    check(jitted, build(), [(floats(n),) for n in (5, 7, 6)], compiles=3)


class Slotted:
    __slots__ = ("rows",)
    last = None


ROWS = None


@pytest.mark.parametrize("exports", [False, True])
def test_no_symbolic_size_stays_in_the_users_objects(exports):
    log, slotted, rows = (
        types.SimpleNamespace(all=[], total=collections.Counter(), counts={}),
        Slotted(),
        None,
    )

    def fn(x):
        global ROWS
        nonlocal rows
        ROWS = rows = log.rows = slotted.rows = Slotted.last = len(x)
        log.all.append({"shape": x.shape, "half": len(x) / 2, "type": jax.eval_shape(jnp.sin, x)})
        log.counts[x.shape] = 1
        log.window, log.scale = slice(len(x)), functools.partial(jnp.divide, len(x))
        log.total["rows"] += len(x)
        return x.sum()

    model = ps.export(fn, floats(5), **OPTIONS) if exports else ps.jit(fn, **OPTIONS)
    assert_same(model(floats(5)), jnp.sum(floats(5)))
    assert strategies(model) == {"n": "padded"}
    assert [(type(n), n) for n in (ROWS, rows, log.rows, slotted.rows, Slotted.last)] == [
        (int, 5)
    ] * 5
    for entry in log.all:
        (n,) = entry["shape"]
        assert type(n) is int and type(entry["half"]) is float and entry["half"] == n / 2
        assert [*map(type, entry["type"].shape)] == [int]
    assert {type(n) for (n,) in log.counts} == {type(log.total["rows"])} == {int}
    assert (log.window, log.scale.args) == (slice(5), (5,))


def scalar_callback(fn, x):
    return jax.pure_callback(lambda v: np.float32(fn(v)), jax.ShapeDtypeStruct((), "float32"), x)


def holds_a_size(x):
    n = len(x)
    return scalar_callback(lambda v: v.sum() / n if n > 5 else 0, x)


def holds_a_default(x):
    return scalar_callback(lambda v, *, n=x.shape[0]: v.sum() / n, x)


def holds_an_object(x):
    settings = types.SimpleNamespace(scale=1 / len(x))
    return scalar_callback(lambda v: v.sum() * settings.scale, x)


@pytest.mark.parametrize(
    "fn",
    [
        holds_a_size,
        holds_a_default,
        holds_an_object,
        lambda x: scalar_callback(lambda _: x.shape[0], x),
    ],
)
def test_a_callback_sees_real_sizes(fn):
    check(ps.jit(fn, **OPTIONS), fn, [(floats(n),) for n in (5, 6, 7)], compiles=1)


def test_a_returned_closure_holds_real_sizes():
    def fn(x):
        n = len(x)
        return jax.tree_util.Partial(lambda total: total / n, x.sum())

    jitted = ps.jit(fn, **OPTIONS)
    for n in (5, 6, 7):
        assert_same(jitted(floats(n))(), jax.jit(fn)(floats(n))())
    assert jitted.stats.compiles == 1


def test_the_numbers_that_checkify_gives_its_checks_are_no_state():
    def fn(x):
        checkify.check((x < 9).all(), "too large")
        return x.sum()

    jitted = ps.jit(checkify.checkify(fn), **OPTIONS)
    for x in (floats(5), floats(6) + 20, floats(20) + 20, floats(21)):
        (error, total), (expected, true) = jitted(x), jax.jit(checkify.checkify(fn))(x)
        assert error.get() == expected.get()
        assert_same(total, true)
    assert jitted.stats.compiles == 2


def in_a_loop(jit, weights):
    def total(x):
        for act in (jnp.sin, jnp.tanh):
            x = jit(lambda v: act(v) * weights(len(v)))(x)  # noqa: B023
        return (x * x).sum()

    return total


@pytest.mark.parametrize("transform", [jax.grad, jax.hessian, lambda f: jax.vmap(jax.grad(f))])
@pytest.mark.parametrize("weights", [jnp.arange, lambda n: np.arange(n, dtype="float32")])
@pytest.mark.long
def test_a_gradient_with_a_loop_variable(transform, weights):
    x = floats(5) if transform in (jax.grad, jax.hessian) else floats(2, 5)
    ours = in_a_loop(lambda f: ps.jit(f, dynamic_axes=("n",)), weights)
    assert_same(transform(ours)(x), transform(in_a_loop(jax.jit, weights))(x))


@pytest.mark.parametrize("weights", [jnp.arange, lambda n: np.arange(n, dtype="float32")])
def test_no_python_runs_in_a_backward_pass(weights):
    runs = []

    def fn(x):
        runs.append(0)
        return jnp.sin(x) * weights(len(x)), jnp.sqrt(0 * x)

    jitted = ps.jit(fn, **OPTIONS)
    for n in (5, 6, 20):
        x = floats(n)
        _, back, _ = jax.vjp(jitted, x, has_aux=True)
        runs.clear()
        gradient = back(x)
        assert not runs
        assert_same(gradient, jax.vjp(jax.jit(fn), x, has_aux=True)[1](x))
    assert jitted.stats.compiles == 4


def test_a_callback_that_keeps_a_count_is_no_state():
    class Counter:
        calls = 0

        def add(self, total):
            self.calls += 1
            return total

    def fn(x):
        return scalar_callback(Counter().add, x.sum())

    check(ps.jit(fn, **OPTIONS), fn, [(floats(n),) for n in (5, 6, 20)], compiles=2)


def test_objects_that_resist_a_look_are_left_alone():
    class Proxy:
        def __getattribute__(self, name):
            raise RuntimeError("not in a request")

    held = [Proxy()]

    def fn(x):
        return x.sum() * len(held)

    check(ps.jit(fn, **OPTIONS), fn, [(floats(n),) for n in (5, 6)], compiles=1)


def test_draws_that_are_kept_under_a_symbolic_size():
    def build():
        rng, table = np.random.default_rng(0), {}

        def fn(x):
            if x.shape not in table:
                table[x.shape] = rng.normal()
            return x * table[x.shape]

        return fn

    check(ps.jit(build(), **OPTIONS), build(), [(floats(n),) for n in (5, 6, 7)], compiles=2)


def test_draws_from_numpys_global_generator_that_are_cached_by_size():
    def build():
        np.random.seed(0)
        weights = functools.cache(lambda n: np.random.randn(n).astype("float32"))
        return lambda x: x @ weights(len(x))

    calls = [floats(n) for n in (5, 6, 7, 8)]
    expected = [*map(jax.jit(build()), calls)]
    jitted = ps.jit(build(), **OPTIONS)
    assert_same([*map(jitted, calls)], expected)
    assert jitted.stats.compiles == 2


def test_a_returned_pullback_has_real_sizes():
    def fn(x):
        return jax.vjp(lambda v: jnp.sin(v).sum(), x)

    jitted = ps.jit(fn, **OPTIONS)
    for n in (5, 6):
        assert_same(jitted(floats(n))[1](1.0), jax.jit(fn)(floats(n))[1](1.0))
    assert jitted.stats.compiles == 1
