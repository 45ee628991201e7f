"""`ps.Generator`, beside a plain loop over per-shape `jax.jit`."""

import asyncio
import concurrent.futures
import dataclasses
import gc
import re
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from polyshape.artifact.container import FORMAT
from polyshape.generation import pool, sequence, stacks
from tests import golden
from tests.generation import decoders
from tests.generation.decoders import ATTENTION, DECODERS, MAX, PARAMS, RECURRENT, prompt
from tests.harness import count_compiles, kernels_for_anything

LONG = pytest.mark.long
ENDLESS = 10**9


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def arriving_in_turn(generator, requests):
    """Each request starts once the one before has given a token, so they overlap unevenly."""
    started = []
    for ids, count in requests:
        stream = generator.stream(ids, max_tokens=count)
        started.append((next(stream), stream))
    return [[first, *rest] for first, rest in started]


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("attention", False),
        ("attention", True),
        ("recurrent", True),
        *(pytest.param(name, True, marks=LONG) for name in ("translation", "window", "table")),
    ],
)
def test_each_request_gives_the_tokens_that_it_gives_alone(name, kernels, tmp_path):
    decoder = DECODERS[name]
    with kernels_for_anything():
        ps.save(tmp_path / "m", decoder.export(kernels=True) if kernels else decoder.models)
    models = [ps.load(tmp_path / "m", method=method) for method in ("prefill", "decode")]
    requests = [(prompt((2, 5, 9)[i % 3], seed=i), 2 + i * 5 % 9) for i in range(64)]
    expected = [decoder.alone(*request) for request in requests]
    assert len({tuple(tokens) for tokens in expected}) > 40
    with ps.Generator(*models, max_batch=4) as generator:
        assert arriving_in_turn(generator, requests) == expected
        before = generator.stats
        assert generator.generate([(ids,) for ids, _ in requests], max_tokens=2) == [
            tokens[:2] for tokens in expected
        ]
        assert generator.stats.steps - before.steps < 32
        assert generator.stats.compiles <= {"recurrent": 3, "attention": 6}.get(name, 12)


def test_a_step_updates_the_slots_in_place_and_admission_keeps_them(monkeypatch):
    addresses, step = [], pool.Pool.step

    def watched(self, *args):
        results = step(self, *args)
        addresses.append([stack.unsafe_buffer_pointer() for stack in self._stacks])
        return results

    monkeypatch.setattr(pool.Pool, "step", watched)
    with kernels_for_anything():
        models = ATTENTION.export(buckets=[MAX])
    with ps.Generator(**models, max_batch=2) as generator:
        generator.generate([(prompt(n),) for n in (3, 7, 4)], max_tokens=5)
    assert len(addresses) >= 8 and all(each == addresses[0] for each in addresses)
    store = models["decode"]._runner.store
    (instance,) = store.in_memory()
    text = store.get(instance).compiled.as_text()
    whole = set(re.findall(r"= f32\[2,1,32,8\]\S* ([\w-]+)\(", text))
    assert "parameter" in whole and whole.isdisjoint(["copy", "transpose", "pad", "select"])


def test_stop_tokens_the_models_limit_and_no_tokens():
    ids = prompt(5)
    expected = ATTENTION.alone(ids, 6)
    with ps.Generator(**ATTENTION.models, max_batch=4) as generator:
        (stopped,) = generator.generate([(ids,)], stop_tokens=[np.int32(expected[3])])
        assert stopped == expected[: expected.index(expected[3]) + 1]
        short, full, none = (
            generator.generate([{"ids": prompt(n)}], max_tokens=count)[0]
            for n, count in ((5, 6), (MAX - 1, 9), (5, 0))
        )
    assert (short, full, none) == (expected, ATTENTION.alone(prompt(MAX - 1), 3), [])
    reasons = [tokens.finish_reason for tokens in (stopped, short, full, none)]
    assert reasons == ["stop", "length", "limit", "length"]
    assert f"past must be at most {MAX}" in full.detail


def test_a_seeded_request_does_not_depend_on_its_neighbours():
    options = {"max_tokens": 12, "temperature": 3.0, "top_k": 20, "top_p": 0.95}
    with ps.Generator(**RECURRENT.models, max_batch=4) as generator:
        alone = list(generator.stream(prompt(4), seed=7, **options))
        others = [generator.stream(prompt(n), max_tokens=ENDLESS, top_k=9) for n in (2, 5)]
        assert generator.generate([(prompt(3),), (prompt(4),)], seed=7, **options)[1] == alone
        assert list(generator.stream(prompt(4), seed=8, **options)) != alone
        assert list(generator.stream(prompt(4), max_tokens=12, top_k=1)) == RECURRENT.alone(
            prompt(4), 12
        )
        assert generator.stats.live == len(others)


def poisoned_decode(p, token, state):
    """A state whose first entry is over 5 gives NaN, and one under -5 fails a check."""
    first = state[0, 0]
    state = jax.lax.cond(
        first < -5, lambda: jax.pure_callback(np.copy, jax.typeof(state), state), lambda: state
    )
    return decoders.recurrent_decode(p, token, jnp.where(first > 5, jnp.nan, state))


def test_one_lanes_nan_or_error_reaches_no_other():
    def prefill(p, ids):
        logits, h = decoders.recurrent_prefill(p, ids)
        return logits, h + 9.0 * (ids.sum() == 0) - 9.0 * (ids.sum() < 0)

    models = decoders.Decoder(prefill, poisoned_decode, {}).export()
    good, bad = [(prompt(n),) for n in (2, 3, 4)], [(0 * prompt(2),), (-prompt(2),), (prompt(99),)]
    with ps.Generator(**models, max_batch=3) as generator:
        mixed = [request for pair in zip(bad, good, strict=True) for request in pair]
        results = generator.generate(mixed, max_tokens=6, return_exceptions=True)
        assert results[1::2] == [RECURRENT.alone(ids, 6) for (ids,) in good]
        assert [type(error) for error in results[::2]] == [ps.Error, ps.CheckError, ps.ShapeError]
        with pytest.raises(ps.Error, match=r"Request 1: .*NaN"):
            generator.generate([good[0], bad[0]], max_tokens=6)


def test_closing_or_dropping_a_stream_frees_its_slot_and_a_full_queue_refuses():
    with ps.Generator(**RECURRENT.models, max_batch=1, max_waiting=1) as generator:
        first, second = (generator.stream(prompt(3), max_tokens=ENDLESS) for _ in range(2))
        next(first)
        with pytest.raises(ps.BusyError, match="max_waiting"):
            generator.stream(prompt(3))
        first.close()
        assert next(second) == RECURRENT.alone(prompt(3), 1)[0]
        assert list(first) == [] and first.finish_reason == "cancelled"
        del second
        gc.collect()
        requests = [(prompt(n),) for n in (1, 2, 3, 4, 5)]
        assert generator.generate(requests, max_tokens=3) == [
            RECURRENT.alone(ids, 3) for (ids,) in requests
        ]
        unfinished = generator.stream(prompt(3), max_tokens=ENDLESS)
    with pytest.raises(ps.Error, match="has been closed"):
        list(unfinished)
    with pytest.raises(ps.Error, match="has been closed"):
        generator.stream(prompt(3))
    assert "polyshape" not in [thread.name for thread in threading.enumerate()]


def test_threads_and_coroutines():
    async def read(stream):
        return [token async for token in stream]

    def run(n):
        stream = generator.stream(prompt(n % 3 + 2, seed=n), max_tokens=5)
        return asyncio.run(read(stream)) if n % 2 else list(stream)

    with (
        ps.Generator(**ATTENTION.models, max_batch=4) as generator,
        concurrent.futures.ThreadPoolExecutor(8) as threads,
    ):
        actual = list(threads.map(run, range(32)))
    assert actual == [ATTENTION.alone(prompt(n % 3 + 2, seed=n), 5) for n in range(32)]


def test_a_memory_budget_makes_requests_wait_or_refuses_them():
    budget, held = 2 * 16 * (2 * decoders.WIDTH * 4), []  # Two sequences of 16.
    with ps.Generator(**ATTENTION.models, max_batch=4, memory_budget=budget) as generator:
        requests = [(prompt(n, seed=i), 6) for i, n in enumerate((2, 2, 2, 9, 2, 5, 9, 2))]
        streams = [generator.stream(ids, max_tokens=count) for ids, count in requests]
        actual = [[held.append(generator.stats.state_bytes) or t for t in s] for s in streams]
        assert actual == [ATTENTION.alone(*request) for request in requests]
        assert 0 < max(held) <= budget
    with pytest.raises(ps.ShapeError, match=r"grow to 2048 bytes.*memory_budget"):
        ps.Generator(**ATTENTION.models, memory_budget=budget // 2).stream(prompt(9), max_tokens=20)


@pytest.mark.parametrize("how", ["precompile", pytest.param("warmup off the CPU", marks=LONG)])
def test_after_warmup_or_precompile_nothing_compiles(how, tmp_path, monkeypatch):
    models = ATTENTION.export(buckets=[8, MAX])
    if how == "precompile":
        ps.save(tmp_path / "m", models, precompile=True)
        models = {name: ps.load(tmp_path / "m", method=name, on_miss="error") for name in models}
    else:
        monkeypatch.setattr(stacks, "is_in_reach", lambda *_: False)
    requests = [(prompt(2), 10), (prompt(9), 4), (prompt(MAX - 1), 3)]
    expected = [ATTENTION.alone(*request) for request in requests]
    with ps.Generator(**models) as generator:
        if how != "precompile":
            generator.warmup()
        with count_compiles() as seen:
            assert [list(generator.stream(ids, max_tokens=n)) for ids, n in requests] == expected
        assert not seen


@pytest.mark.parametrize("version", range(4, FORMAT + 1))
def test_files_of_every_format_generate(version):
    path, prompts = golden.path_of("generator", version), [prompt(2), prompt(5)]
    with ps.Generator(*(ps.load(path, method=m) for m in ("prefill", "decode"))) as generator:
        actual = generator.generate([(ids,) for ids in prompts], max_tokens=3)
        assert generator.stats.compiles == 2
    assert actual == [ATTENTION.alone(ids, 3) for ids in prompts]


def test_a_missing_executable_fails_only_those_who_need_it(tmp_path):
    ps.save(tmp_path / "m", ATTENTION.models)
    prefill = ps.load(tmp_path / "m", method="prefill")
    decode = ps.load(tmp_path / "m", method="decode", on_miss="error")
    with ps.Generator(prefill, decode) as generator, pytest.raises(ps.ShapeError, match="on_miss"):
        generator.generate([(prompt(3),)], max_tokens=3)


def changing(fn, change):
    return lambda *args: change(*fn(*args))


def with_state(change):
    def prefill(p, ids):
        logits, state = decoders.attention_prefill(p, ids)
        return logits, change(state)

    return prefill


@pytest.mark.parametrize(
    ("prefill", "message"),
    [
        (lambda p, ids: decoders.attention_prefill(p, ids)[0], "must return a pair"),
        (with_state(lambda s: {"k": s["k"]}), "lacks the array state.v"),
        (with_state(lambda s: {**s, "k": s["k"].astype("bfloat16")}), "dtype float32"),
        (with_state(lambda s: {**s, "k": s["k"][..., :4]}), "does not take the state"),
        (changing(decoders.attention_prefill, lambda y, s: (y[:, :9], s)), "returns 9 logits"),
        (changing(decoders.attention_prefill, lambda y, s: (s["k"], s)), "one token's logits"),
    ],
)
def test_models_that_do_not_fit_each_other(prefill, message):
    model = ps.export(prefill, prompt(3), params=PARAMS, dynamic_axes=("1, n",))
    with pytest.raises(ps.SpecError, match=message):
        ps.Generator(model, ATTENTION.models["decode"])


@LONG
def test_a_model_that_cannot_be_batched():
    prefill = ATTENTION.models["prefill"]
    with pytest.raises(ps.SpecError, match="name each axis that varies"):
        ps.Generator(**dataclasses.replace(ATTENTION, axes={}).export())
    with pytest.raises(ps.SpecError, match="'past' is exact"):
        ps.Generator(prefill, ATTENTION.export(buckets=ps.buckets.exact())["decode"])
    with pytest.raises(ps.SpecError, match=r"must be a ps\.Model"):
        ps.Generator(prefill, decoders.attention_decode)
    keyed = decoders.Decoder(
        lambda p, ids: (p["out"][:1], jax.random.key(0)), lambda p, _, key: (p["out"][:1], key), {}
    )
    with pytest.raises(ps.SpecError, match="PRNG key in its state"):
        ps.Generator(**keyed.export())


@LONG
def test_an_idle_lane_never_keeps_a_loop_going():
    def decode(p, token, state):
        rest = jax.lax.while_loop(lambda x: ~(x < 1), lambda x: x / 2, jnp.abs(state).sum())
        return decoders.recurrent_decode(p, token, state * rest)

    decoder = decoders.Decoder(decoders.recurrent_prefill, decode, {})
    with ps.Generator(**decoder.models) as generator:
        assert generator.generate([(prompt(3),)], max_tokens=5) == [decoder.alone(prompt(3), 5)]


@LONG
def test_2000_requests_with_cancellations_and_bad_input():
    rng, kinds = np.random.default_rng(0), [(prompt(n, seed=n), 9) for n in (2, 5, 9)]
    expected = [ATTENTION.alone(*kind) for kind in kinds]

    def run(draw):
        kind, fate, count = draw
        ids = kinds[kind][0]
        if fate == 0:
            with pytest.raises(ps.ShapeError):
                generator.stream(ids.astype(float) if count % 2 else prompt(MAX + 1))
            return True
        with generator.stream(ids, max_tokens=9) as stream:
            tokens = [next(stream) for _ in range(count)] if fate < 3 else list(stream)
        return tokens == expected[kind][: count if fate < 3 else 9]

    counts = []
    with (
        ps.Generator(**ATTENTION.models, max_batch=4) as generator,
        concurrent.futures.ThreadPoolExecutor(8) as threads,
    ):
        for _ in range(4):
            assert all(threads.map(run, rng.integers(0, (3, 10, 9), (500, 3))))
            wait_until(lambda: not generator._engine._live and not generator._engine._waiting)
            gc.collect()
            counts.append(sum(isinstance(x, sequence.Decoding) for x in gc.get_objects()))
    assert max(counts) <= 4
