"""What the check's own runs change in a function, and what its caller changes between calls."""

import collections
import functools
import itertools
import math
import operator
import random
import threading
import types
import typing
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import polyshape as ps
from tests.harness import assert_same, check, floats, run_python, strategies

OPTIONS = {"dynamic_axes": ([ps.Dim("n", max=12)],), "buckets": [12]}
REFUSAL = "how often and at which sizes it has run"
pytestmark = pytest.mark.filterwarnings("ignore::polyshape.FallbackWarning")


@pytest.fixture(params=["beside a thread", pytest.param("alone", marks=pytest.mark.long)])
def threads(request, monkeypatch):
    """A write or a draw counts as the function's for fewer reasons if another thread is alive."""
    monkeypatch.setattr(threading, "active_count", lambda: 1 if request.param == "alone" else 2)


def long_but(names, *quick):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.long) for n in names]


def per_size(make):
    """Multiplies by `make(n, table)`, which is worked out once for each size."""
    table = {}

    def fn(x):
        if len(x) not in table:
            table[len(x)] = np.float32(make(len(x), table))
        return x * table[len(x)]

    return fn


def key_split():
    state = types.SimpleNamespace(key=jax.random.PRNGKey(0))

    def make(n, _):
        with jax.ensure_compile_time_eval():
            state.key, key = jax.random.split(state.key)
            return np.asarray(key)[0] % 97 * np.ones(n)

    return per_size(make)


def seed_counter():
    state = types.SimpleNamespace(seed=0)

    def make(n, _):
        state.seed += 1
        return np.random.RandomState(state.seed).randn(n)

    return per_size(make)


def counted_seed():
    ids = itertools.count()
    return per_size(lambda n, _: np.random.default_rng(next(ids)).normal(size=n))


def spawned_seed():
    seeds = np.random.SeedSequence(0)
    return per_size(lambda n, _: np.random.default_rng(seeds.spawn(1)[0]).normal(size=n))


def cached(make):
    weights = functools.cache(make)
    return lambda x: x * np.float32(weights(len(x)))


def cached_draw():
    rng = np.random.default_rng(0)
    return cached(lambda n: rng.normal(size=n))


def yielded_seed():
    seeds = (7 * i for i in range(100))
    return cached(lambda n: np.arange(n) * next(seeds))


def coin():
    rng = random.Random(0)
    return lambda x: -x if rng.random() < 0.3 else x


def layer_drop(x):
    return x + jnp.tanh(x) if np.random.rand() > 0.4 else x


def crop():
    rng = np.random.default_rng(0)

    def fn(x):
        start = rng.integers(0, len(x) - 5) if len(x) > 6 else 0
        return x[start : start + 6]

    return fn


def noise_when_long():
    rng = np.random.default_rng(0)
    return lambda x: x * rng.uniform() if len(x) > 6 else x


class LazyInBranch:
    scale = None

    def __call__(self, x):
        if len(x) > 6 and self.scale is None:
            self.scale = 1 / len(x)
        return x * self.scale if len(x) > 6 else x


def coarse_key():
    table = {}
    return lambda x: x * table.setdefault((len(x) + 3) // 4, 1 / math.sqrt(len(x)))


class Growing:
    def __init__(self, grown):
        self.grown, self.table = grown, np.arange(8, dtype="float32")

    def __call__(self, x):
        if len(x) > len(self.table):
            self.table = np.float32(self.grown(self.table, len(x)))
        return x + self.table[: len(x)]


def redrawn():
    rng = np.random.default_rng(0)
    return Growing(lambda old, n: np.append(old, rng.normal(size=n - len(old)) + old.mean()))


def rows_seen():
    state = {"seen": 0}

    def fn(x):
        state["seen"] += len(x)
        return x * (0.1 if state["seen"] < 30 else 1.0)

    return fn


class WarmUp:
    step, steps = 0, 3

    def __call__(self, x):
        self.step = self.step + 1
        return x * (0.1 if self.step <= self.steps else 1.0)


class StickyMode:
    mode = "exact"

    def __call__(self, x):
        if len(x) > 10:
            self.mode = "rough"
        return x * 2 if self.mode == "rough" else x


class Offset:
    position = 0

    def __call__(self, x):
        positions = self.position + jnp.arange(len(x))
        self.position += len(x)
        return x + positions


def taking(values):
    return lambda x: x * next(values)


def delegating():
    yield from [0.5] * 5
    yield from itertools.repeat(2.0)


def imported_draw(x):
    import random

    return -x if random.random() < 0.3 else x


def keeping_a_log():
    logs = {}
    return lambda x: logs.setdefault("sizes", []).append(len(x)) or x


SIZES = (5, 7, 10, 12, 9, 6, 5)
# With the compiles that `SIZES` take.
STATEFUL = {
    "key_split": (key_split, 1),
    "seed_counter": (seed_counter, 2),
    "length_as_seed": (lambda: per_size(lambda n, t: np.random.RandomState(len(t)).randn(n)), 1),
    "counted_seed": (counted_seed, 2),
    "spawned_seed": (spawned_seed, 2),
    "yielded_seed": (yielded_seed, 2),
    "cached_draw": (cached_draw, 2),
    "cached_global_draw": (lambda: cached(lambda n: np.random.permutation(n)), 2),
    "scipy_draw": (lambda: per_size(lambda n, _: stats.norm.rvs(size=n)), 2),
    "coin": (coin, 3),
    "layer_drop": (lambda: lambda x: layer_drop(x), 2),
    "random_shift": (lambda: lambda x: jnp.roll(x, random.randint(0, 1)), 4),
    "crop": (crop, 4),
    "noise_when_long": (noise_when_long, 4),
    "lazy_in_branch": (LazyInBranch, 2),
    "coarse_key": (coarse_key, 1),
    "grown_from_its_end": (
        lambda: Growing(lambda old, n: np.append(old, np.linspace(old[-1], 0, n - len(old)))),
        1,
    ),
    "stretched": (lambda: Growing(lambda _, n: np.linspace(0, 1, n)), 1),
    "redrawn": (redrawn, 2),
    "rows_seen": (rows_seen, 3),
    "warm_up": (WarmUp, 3),
    "sticky_mode": (StickyMode, 3),
    "offset": (Offset, 2),
    "cycle": (lambda: taking(itertools.cycle([1.0, 1.0, 1.0, 1.0, 1.0, 2.0])), 3),
    "delegated": (lambda: taking(delegating()), 3),
    "imported_draw": (lambda: imported_draw, 3),
}
QUICK = "length_as_seed", "cached_global_draw", "coin", "grown_from_its_end", "sticky_mode"


def answers(fn, sizes):
    np.random.seed(0), random.seed(0)
    return [fn(floats(n)) for n in sizes]


@pytest.mark.parametrize("name", long_but(STATEFUL, *QUICK))
def test_ps_jit_follows_the_calls_and_an_export_is_refused(name, threads):
    build, compiles = STATEFUL[name]
    jitted = ps.jit(build(), **OPTIONS)
    assert_same(answers(jitted, SIZES), answers(jax.jit(build()), SIZES))
    assert jitted.stats.compiles == compiles
    with pytest.raises(ps.ExportError, match=REFUSAL):
        ps.export(build(), floats(5), **OPTIONS)


def test_a_count_that_no_trace_has_shown_yet_is_refused():
    layer = WarmUp()
    layer.steps = 1000
    with pytest.raises(ps.ExportError, match="its runs change `step`, which it also reads"):
        ps.export(layer, floats(5), **OPTIONS)


class Logging:
    def __init__(self):
        self.traces, self.shapes, self.mean, self.counts = 0, [], 0.0, {"calls": 0}

    def __call__(self, x):
        self.traces += 1
        self.counts["calls"] += 1
        self.shapes.append(x.shape)
        self.last = len(x)
        self.mean = 0.9 * self.mean + 0.1 * len(x)
        print("trace", self.traces)
        return x * 2

    def report(self):
        return self.traces, self.shapes, self.last, self.mean


class Scratch:
    def __call__(self, x):
        self.rows, self.hidden, self.parts = len(x), jnp.tanh(x), {"gain": [2.0]}
        return self.hidden * self.parts["gain"][0] / self.rows


class DrawnOnce:
    weight = None

    def __call__(self, x):
        if self.weight is None:
            self.weight = np.float32(np.random.normal())
        return x * self.weight


class Doubling:
    size, table = 1, np.ones(1, "float32")

    def __call__(self, x):
        while len(x) > self.size:
            self.size *= 2
            self.table = np.cos(np.arange(self.size, dtype="float32"))
        return x * self.table[: len(x)]


def warns_once():
    seen = set()

    def fn(x):
        if int(x.shape[0]) not in seen:
            seen.add(int(x.shape[0]))
        return x * 2

    return fn


HARMLESS = {
    "logging": (Logging, "padded"),
    "scratch": (Scratch, "padded"),
    "setdefault": (keeping_a_log, "padded"),
    "drawn_once": (DrawnOnce, "padded"),
    "cache": (lambda: per_size(lambda n, _: np.hanning(n)), "retraced"),
    "hidden_cache": (lambda: cached(np.hanning), "retraced"),
    "doubling": (Doubling, "retraced"),
    "appended": (lambda: Growing(lambda old, n: np.append(old, range(len(old), n))), "retraced"),
    "warns_once": (warns_once, "retraced"),
}


@pytest.mark.parametrize("name", long_but(HARMLESS, "logging", "scratch", "doubling"))
def test_logs_and_what_is_only_built_cost_no_compile(name, threads):
    build, strategy = HARMLESS[name]
    expected = answers(jax.jit(build()), SIZES)
    np.random.seed(0)
    for model in ps.export(build(), floats(5), **OPTIONS), ps.jit(build(), **OPTIONS):
        assert_same(answers(model, SIZES), expected)
        assert (strategies(model), model.stats.compiles) == ({"n": strategy}, 1)


def in_another_thread(work):
    """Its `run` has a thread do the work. polyshape does not look into an installed module."""

    def run():
        thread = threading.Thread(target=work)
        thread.start(), thread.join()

    module = types.ModuleType("threading")
    module.run = run
    return module


def test_another_threads_draws_and_writes_are_left_alone(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    layer, batches = Doubling(), []

    def load():
        batches.append(np.random.rand())
        layer.loaded = len(batches)

    loader = in_another_thread(load)

    def fn(x):
        loader.run()
        return layer(x)

    for model in ps.jit(fn, **OPTIONS), ps.export(fn, floats(5), **OPTIONS):
        check(model, Doubling(), [(floats(n),) for n in SIZES], compiles=1)
        assert layer.loaded == len(batches)


def test_another_threads_entry_in_a_cache_is_kept(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    table, turns = {}, itertools.count()
    other = in_another_thread(lambda: next(turns) == 3 and table.setdefault(100, "theirs"))

    def fn(x):
        other.run()
        return x * table.setdefault(int(x.shape[0]), 2.0)

    check(ps.export(fn, floats(5), **OPTIONS), lambda x: x * 2, [(floats(7),)], compiles=1)
    assert table[100] == "theirs"


GAIN = 1.0


class Net:
    training, limit = True, 8

    def __init__(self):
        self.small, self.large = np.ones(3, "float32"), np.ones(5000, "float32")
        self.settings, self.losses = {"shift": 0.0}, []

    def __call__(self, x):
        x = x * (2 if self.training else 1) * GAIN + self.settings.get("shift", 1)
        return x * self.small.sum() * self.large.mean() + (len(x) > self.limit)


CHANGES = {
    "flag": lambda net: setattr(net, "training", False),
    "global": lambda _: globals().update(GAIN=3.0),
    "item": lambda net: net.settings.clear(),
    "array": lambda net: net.small.put(1, 5),
    "large array": lambda net: net.large.fill(2),
    "threshold": lambda net: setattr(net, "limit", 6),
}


@pytest.mark.parametrize("how", long_but(["closure", "static", "gradient"], "closure"))
@pytest.mark.parametrize("name", CHANGES)
def test_a_new_shape_sees_a_change_and_an_old_one_does_not(name, how, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    net = Net()

    def wrapped(jit):
        if how == "static":
            return functools.partial(jit(lambda x, net: net(x), static_argnames="net"), net=net)
        jitted = jit(lambda x: net(x))
        return jitted if how == "closure" else jax.value_and_grad(lambda x: jitted(x).sum())

    ours, theirs = wrapped(functools.partial(ps.jit, **OPTIONS)), wrapped(jax.jit)
    before = theirs(jnp.asarray(floats(5)))
    assert_same(ours(jnp.asarray(floats(5))), before)
    CHANGES[name](net)
    for n in 6, 7:
        assert_same(ours(floats(n)), theirs(floats(n)))
    assert_same(ours(floats(5)), before)


def test_a_change_that_the_function_cannot_read_runs_no_python():
    net, runs = Net(), []
    jitted = ps.jit(lambda x: runs.append(0) or net(x), **OPTIONS)
    jitted(floats(5))
    runs.clear(), net.losses.append(1.0), setattr(net, "step", 1), np.random.rand()
    check(jitted, net, [(floats(6),)], compiles=0)
    assert not runs


def test_a_warm_up_is_no_call():
    net = Net()
    jitted = ps.jit(net, **OPTIONS)
    jitted.warmup(floats(5))
    net.training = False
    check(jitted, net, [(floats(12),)], compiles=1)


class Layer(typing.NamedTuple):
    def apply(self, x):
        return x * GAIN


class Stack(list):
    gain = 1.0


def by_pattern(settings):
    match settings:
        case Settings(gain=1.0):
            return 1
    return 3


class Settings:
    gain = 1.0


def in_a_module():
    module = types.ModuleType("config")
    module.__file__, module.gain = __file__, 1.0
    return module


# What holds `gain`, and how the function reads it there.
HOLDERS = {
    "module": (in_a_module, lambda held: lambda: held.gain),
    "list subclass": (Stack, lambda held: lambda: held.gain),
    "weak reference": (Settings, lambda held: functools.partial(dereferenced, weakref.ref(held))),
    "attrgetter": (Settings, lambda held: functools.partial(operator.attrgetter("gain"), held)),
    "pattern": (Settings, lambda held: functools.partial(by_pattern, held)),
    "object array": (Settings, lambda held: functools.partial(first_gain, np.array([held]))),
}


def dereferenced(reference):
    return reference().gain


def first_gain(items):
    return items[0].gain


@pytest.mark.parametrize("name", long_but(HOLDERS, "module"))
def test_a_change_is_seen_however_it_is_reached(name):
    make, reader = HOLDERS[name]
    read = reader(held := make())
    jitted = ps.jit(lambda x: x * read(), **OPTIONS)
    assert_same(jitted(floats(5)), floats(5))
    held.gain = 3.0
    assert_same(jitted(floats(6)), 3 * floats(6))
    assert jitted.stats.compiles == 2


@pytest.mark.long
def test_a_change_is_seen_in_a_cached_object_and_by_an_arguments_method(monkeypatch):
    settings = functools.cache(lambda: Settings())
    jitted = ps.jit(lambda x, layer: layer.apply(x) * settings().gain, dynamic_axes={"x": "n"})
    assert_same(jitted(floats(5), Layer()), floats(5))
    settings().gain = 2.0
    assert_same(jitted(floats(6), Layer()), 2 * floats(6))
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_same(jitted(floats(7), Layer()), 6 * floats(7))


@pytest.mark.long
def test_probes_leave_no_old_value_in_a_nested_jit():
    settings = Settings()
    inner = jax.jit(lambda x: x * settings.gain)
    jitted = ps.jit(lambda x: inner(x) + np.zeros(len(x), "float32"), **OPTIONS)
    assert_same(jitted(floats(9)), floats(9))
    settings.gain = 3.0
    for n in 10, 7, 12:
        assert_same(jitted(floats(n)), 3 * floats(n))


@pytest.mark.long
def test_an_export_leaves_no_thread_running():
    code = (
        "import threading, numpy as np, polyshape as ps; "
        "ps.export(np.mean, np.ones(3), dynamic_axes=('n',), buckets=[4]).warmup(); "
        "print(threading.active_count())"
    )
    assert run_python("-c", code).split() == ["1"]


@pytest.mark.parametrize("kind", [jax.typeof, lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype)])
def test_a_table_with_array_types_as_keys(kind):
    def make():
        gains = {kind(floats(6)): 3.0}
        return lambda x: x * gains.setdefault(kind(x), 1.0)

    jitted = ps.jit(make(), **OPTIONS)
    assert_same(answers(jitted, SIZES), answers(jax.jit(make()), SIZES))
    assert jitted.stats.compiles <= 2


@pytest.mark.long
def test_no_key_of_the_users_keeps_a_symbolic_size():
    class Key:
        def __init__(self, shape):
            self.shape = shape

        def __hash__(self):
            return hash(self.shape)

        def __eq__(self, other):
            return self.shape == other.shape

    table = {}
    jitted = ps.jit(lambda x: x * table.setdefault(Key(x.shape), 1 / len(x)), **OPTIONS)
    assert_same(answers(jitted, SIZES), [floats(n) / n for n in SIZES])
    assert {type(key.shape[0]) for key in table} == {int}


@pytest.mark.long
@pytest.mark.parametrize("key", [lambda n: n // 4, lambda n: 0])
def test_a_cache_that_reads_a_kept_size_is_refused(key):
    state = types.SimpleNamespace(n=0)
    scale = functools.cache(lambda _: 1 / state.n)

    def fn(x):
        state.n = len(x)
        return x * scale(key(state.n)) if len(x) > 5 else x

    with pytest.raises(ps.ExportError, match=REFUSAL):
        ps.export(fn, floats(5), **OPTIONS)


class Negating(Settings):
    gain = -1.0


@pytest.mark.long
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_a_new_shape_sees_another_order_and_another_class(kind):
    layers, settings = kind(a=jnp.sin, b=jnp.exp), Settings()

    def fn(x):
        return functools.reduce(lambda y, layer: layer(y), layers.values(), x) * settings.gain

    jitted = ps.jit(fn, **OPTIONS)
    check(jitted, fn, [(floats(5),)], compiles=1)
    layers["a"] = layers.pop("a")
    check(jitted, fn, [(floats(6),)], compiles=1)
    settings.__class__ = Negating
    check(jitted, fn, [(floats(7),)], compiles=1)
