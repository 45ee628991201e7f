"""Threads, background compiles, joint buckets, and memory."""

import concurrent.futures
import gc
import math
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from polyshape.lowering import backend
from polyshape.runtime.calling import accounts, buckets
from tests.harness import (
    assert_same,
    check,
    count_compiles,
    encode,
    export_encoder,
    floats,
    ids,
    run_python,
)


@pytest.fixture
def gate(monkeypatch):
    """While the event is clear, compiles wait."""
    opened, original = threading.Event(), backend.compile_function
    opened.set()

    def held(*args):
        assert opened.wait(60)
        return original(*args)

    monkeypatch.setattr(backend, "compile_function", held)
    yield opened
    opened.set()
    finish_compiles()


def finish_compiles():
    for thread in threading.enumerate():
        if thread.name == "polyshape-compile":
            thread.join()


@pytest.fixture
def compiles_cost(monkeypatch):
    """Makes a compile cost as much as so many elements of padding, and nothing else count."""

    def cost(self, bucket):
        shapes = (spec.at(bucket.capacities) for spec in bucket.program.layout.arguments)
        return self.runs(bucket) * sum(map(math.prod, shapes))

    def set_to(elements):
        monkeypatch.setattr(accounts.Costs, "of", cost)
        monkeypatch.setattr(accounts, "COMPILE_COST", elements)
        monkeypatch.setattr(accounts, "COMPILE_COST_PER_OP", 0)
        monkeypatch.setattr(buckets, "NEGLIGIBLE", 1)

    return set_to


def buckets_used(model, calls):
    """The elements of the bucket that each call runs in."""
    used = []
    for x in calls:
        before = model._runner.store.totals()["padded"]
        assert_same(model(x), encode(x))
        used.append(model._runner.store.totals()["padded"] - before)
    return used


def test_many_callers_of_one_missing_bucket_cause_one_compile(encoder_file):
    model, calls = ps.load(encoder_file), [ids(3, 5 + i % 4, seed=i) for i in range(16)]
    with count_compiles() as seen, concurrent.futures.ThreadPoolExecutor(16) as pool:
        results = list(pool.map(model, calls))
    assert len(seen) == model.stats.compiles == 1
    assert_same(results, [encode(x) for x in calls])


def test_a_compile_holds_up_no_other_bucket(encoder_file, gate):
    model = ps.load(encoder_file, promote=False)
    model(ids(1, 3))
    gate.clear()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        slow = pool.submit(model, ids(4, 8))
        assert_same(model(ids(1, 4)), encode(ids(1, 4)))
        assert not slow.done()
        gate.set()
        assert_same(slow.result(), encode(ids(4, 8)))


def test_a_larger_bucket_answers_for_a_missing_one(encoder_file):
    model = ps.load(encoder_file)
    calls = [ids(*shape) for shape in [(2, 8), (1, 3), (1, 4), (3, 5)]]
    assert buckets_used(model, calls) == [16, 16, 16, 32]  # The last runs two rows at a time.
    assert model.stats.compiles == 1
    model.warmup()
    assert buckets_used(model, calls[1:3]) == [4, 4]


def test_a_bucket_is_compiled_in_the_background_and_used_from_a_counted_call(
    encoder_file, gate, compiles_cost
):
    compiles_cost(30)  # Each call wastes 12. The third starts the compile, and the sixth waits.
    for is_slow in True, False:
        model, x = ps.load(encoder_file), ids(1, 4)
        model(ids(2, 8))
        if is_slow:
            gate.clear()
        assert buckets_used(model, [x] * 3) == [16] * 3
        if not is_slow:
            finish_compiles()
        assert buckets_used(model, [x] * 2) == [16] * 2 and model.stats.compiles == 2 - is_slow
        gate.set()
        assert buckets_used(model, [x] * 3) == [16, 4, 4] and model.stats.compiles == 2


def test_no_bucket_stands_in_that_costs_more_than_a_compile(encoder_file, compiles_cost):
    compiles_cost(11)
    assert buckets_used(ps.load(encoder_file), [ids(2, 8), ids(1, 4)]) == [16, 4]


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_a_shape_is_promoted_once_padding_has_cost_a_compile(encoder_file, compiles_cost, place):
    compiles_cost(20)  # Each call wastes 17.
    model, x, other = ps.load(encoder_file), place(ids(3, 5)), place(ids(3, 6))
    assert buckets_used(model, [x, x, x, x, other]) == [32, 32, 32, 15, 32]
    assert model.stats.compiles == 2
    assert buckets_used(ps.load(encoder_file, promote=False), [x] * 5) == [32] * 5


def test_the_real_costs_promote_a_heavy_shape_and_never_a_tiny_one(reloaded):
    def attend(x):
        return jax.nn.softmax(x @ x.T).mean(0)

    model = reloaded(
        ps.export(attend, floats(2, 64), dynamic_axes=([0],), buckets=[8, 2048], kernels=False)
    )
    for n, compiles in (3, 1), (600, 3):
        x = floats(n, 64) / 8
        results = [model(x) for _ in range(50)]
        assert_same(results[::49], [jax.jit(attend)(x)] * 2)
        assert model.stats.compiles == compiles


def test_a_much_larger_bucket_stands_in_briefly_though_its_work_cannot_be_counted(reloaded):
    def settle(x):
        return jax.lax.while_loop(lambda y: y.mean() < 9, lambda y: y + 0.5, x)

    model = reloaded(ps.export(settle, floats(3), dynamic_axes=("n",), buckets=[8, 1024]))
    check(model, settle, [(floats(1000),), (floats(5),)], compiles=1)
    assert_same([model(floats(5)) for _ in range(9)][-1], jax.jit(settle)(floats(5)))
    assert model.stats.compiles == 2


def test_a_disk_cache_changes_no_choice_of_bucket(encoder_file, tmp_path):
    calls = [ids(2, 8), ids(1, 3)]
    ps.load(encoder_file, cache_dir=tmp_path, promote=False)(calls[1])
    assert buckets_used(ps.load(encoder_file, cache_dir=tmp_path), calls) == [16, 16]


def test_on_miss_error_never_compiles_but_takes_a_larger_bucket(tmp_path):
    export_encoder(buckets=[8]).save(tmp_path / "m", precompile=True)
    model = ps.load(tmp_path / "m", on_miss="error", buckets=[2, 8])
    check(model, encode, [(ids(1, 2),), (ids(8, 8),)], compiles=0)
    assert (model.stats.compiles, model.stats.loads) == (0, 1)
    strict = ps.load(tmp_path / "m", on_miss="error", buckets=[2, 8], promote=False)
    with pytest.raises(ps.ShapeError, match="No executable is ready for batch=2, seq=2"):
        strict(ids(1, 2))


def test_a_failure_in_the_background_costs_no_answer(
    encoder_file, monkeypatch, caplog, compiles_cost
):
    compiles_cost(30)
    model = ps.load(encoder_file)
    model(ids(4, 8))

    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(backend, "compile_function", exhausted)
    assert buckets_used(model, [ids(1, 3)] * 8) == [32] * 8
    assert caplog.text.count("RESOURCE_EXHAUSTED") == 1


def test_the_exit_waits_for_the_compile_under_way(encoder_file):
    script = """
import atexit, sys
atexit.register(lambda: print("compiles", model.stats.compiles))
import numpy as np, polyshape as ps
from polyshape.runtime.calling import accounts
accounts.Charge.pay = lambda charge: charge.account.savings.update(charge.savings) or 1.5
model = ps.load(sys.argv[1])
model(np.ones((4, 8), np.int32))
model(np.ones((1, 2), np.int32))
"""
    assert run_python("-c", script, encoder_file).split()[-1] == "2"


@pytest.mark.large
def test_tables_stay_bounded_over_ten_thousand_shapes():
    model = ps.export(jnp.mean, floats(2, 2), dynamic_axes=("a, b",), buckets=[200])
    x, held = floats(200, 200), []
    for i in range(12_288):
        a, b = divmod(i, 200)
        model(x[: a + 1, : b + 1])
        if i % 4096 == 4095:
            gc.collect()
            held.append(sys.getallocatedblocks())
    assert held[2] - held[0] < 4096 and model.stats.compiles == 1
    assert sum(model.observed["a"].values()) == 12_288 and model.observed["b"][200] == 61


def test_joint_buckets(reloaded):
    points = [{"batch": 4, "seq": 2}, {"batch": 1, "seq": 8}]

    def fn(x):
        return x - x.mean()

    exported = ps.export(
        fn, floats(1, 1), dynamic_axes=("batch, seq",), buckets=ps.buckets.joint(points)
    )
    model = reloaded(exported)
    assert sorted(model.buckets(), key=str) == sorted(points, key=str)
    check(model, fn, [(floats(*s),) for s in [(3, 1), (1, 5), (4, 2), (1, 1)]], compiles=2)
    with pytest.raises(ps.ShapeError, match="No joint bucket holds batch=2, seq=3"):
        model(floats(2, 3))


def test_an_element_budget_makes_one_executable_per_length(reloaded, capsys):
    model = reloaded(export_encoder(buckets={"batch": ps.buckets.budget(16, "seq"), "seq": [4, 8]}))
    assert model.buckets() == [{"batch": 4, "seq": 4}, {"batch": 2, "seq": 8}]
    assert model.stats.compiles == 0
    model.warmup(progress=True)
    bar = capsys.readouterr().err.splitlines()[-1]
    assert "2 executables" in bar and "2/2" in bar
    check(model, encode, [(ids(*s),) for s in [(1, 1), (4, 4), (2, 5), (9, 7)]], compiles=0)


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        (lambda: {"batch": ps.buckets.budget(8, "len")}, "'len'"),
        (lambda: {"batch": ps.buckets.budget(8, "batch")}, "no budget"),
        (lambda: ps.buckets.joint([{"batch": 1}, {"seq": 1}]), "same dimensions"),
        (lambda: ps.buckets.joint([{"batch": 0}]), "from 1"),
    ],
)
def test_bad_joint_buckets(buckets, message):
    with pytest.raises(ps.SpecError, match=message):
        export_encoder(buckets=buckets())


def test_the_memory_plan_and_budget(tmp_path):
    def fn(x):
        return jnp.sort(x[:, None] * x, 1).mean(1)

    ps.export(fn, floats(2), dynamic_axes=("n",), buckets=[8, 256]).save(
        tmp_path / "m", precompile=True
    )
    small, large = ps.load(tmp_path / "m").memory_plan()
    analysis = jax.jit(fn).lower(floats(256)).compile().memory_analysis()
    assert large.sizes == {"n": 256} and small.bytes < 4096
    assert 256 * 256 * 4 <= large.bytes <= 2 * analysis.temp_size_in_bytes + 4096
    model = ps.load(tmp_path / "m", memory_budget=large.bytes - 1, promote=False)
    with pytest.warns(ps.FallbackWarning, match="1 of 2 buckets are left out"):
        model.warmup()
    check(model, fn, [(floats(5),)], compiles=0)
    with pytest.raises(ps.ShapeError, match=f"n=256 needs {large.bytes} bytes"):
        model(floats(9))


def test_a_model_records_its_sizes_for_planning(encoder_file):
    model = ps.load(encoder_file, promote=False)
    for seq in (3, 3, 4, 4, 7):
        model(ids(1, seq))
    model.map([(ids(1, 7),)] * 2)
    assert model.observed == {"batch": {1: 7}, "seq": {3: 2, 4: 2, 7: 3}}
    assert ps.buckets.plan(model.observed["seq"], 2).values == (4, 7)


def test_another_device(encoder_file):
    device = jax.devices()[1]
    model = ps.load(encoder_file, device=device, promote=False)
    elsewhere = jax.device_put(ids(2, 4), jax.devices()[2])
    check(model, encode, [(ids(2, 3),), (elsewhere,)], compiles=1)
    assert model(elsewhere)["mean"].devices() == {device}
    check(ps.load(encoder_file), encode, [(elsewhere,)], compiles=1)
    assert_same(model.map([(ids(1, 3),)] * 2)[1], encode(ids(1, 3)))


@pytest.mark.parametrize(
    "options",
    [
        {"device": "abacus"},
        {"device": 0},
        {"max_executables": 0},
        {"memory_budget": "1G"},
        {"cache_dir": __file__},
    ],
)
def test_bad_options(encoder_file, options):
    with pytest.raises(ps.SpecError, match=next(iter(options))):
        ps.load(encoder_file, **options)


def test_results_do_not_alias_each_other(encoder_file):
    model = ps.load(encoder_file)
    first = model(ids(1, 4))["mean"]
    kept = first.copy()
    model(ids(1, 4, seed=1))["mean"][:] = 0
    np.testing.assert_array_equal(first, kept)


def test_debugging_modes_never_see_padding():
    def fn(x):
        return x / x

    model, jitted = ps.export(fn, floats(2), dynamic_axes=("n",)), ps.jit(fn, dynamic_axes=("n",))
    for mode in (jax.debug_nans, jax.disable_jit):
        with mode(True):
            results = [model(floats(3)), jitted(floats(3)), *model.map([(floats(3),)])]
        assert_same(results, [fn(floats(3))] * 3)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jitted(np.zeros(3, np.float32))
