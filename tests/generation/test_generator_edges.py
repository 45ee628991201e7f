"""`ps.Generator` with step functions and requests of less usual kinds."""

import asyncio

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from tests.generation.decoders import PARAMS, RECURRENT, WIDTH, Decoder, prompt
from tests.harness import count_compiles

LONG = pytest.mark.long


def prefill(p, ids):
    cache = p["words"][ids[0]]
    return jnp.sin(cache.sum(0, keepdims=True)) @ p["out"], cache


def appending(count=1, window=None):
    def decode(p, token, state):
        cache = jnp.concatenate([state, *[p["words"][token[0]]] * count])
        cache = cache if window is None else cache[-window:]
        return jnp.sin(cache.sum(0, keepdims=True)) @ p["out"], cache

    return decode


def along(dim):
    return {"state": {0: dim}}


def assert_as_alone(decoder, generator, prompts, count):
    actual = generator.generate([(ids,) for ids in prompts], max_tokens=count)
    assert actual == [decoder.alone(ids, count) for ids in prompts]


def test_the_padding_of_logits_is_never_drawn_and_a_float_of_the_length_is_batched():
    def point(p, token, state):
        scores = state[token[0]] @ p["q"] @ state.T / state.shape[0] ** 0.5
        return jnp.sin(9 * scores) - 2 + 9 * (state.sum(1) == 0), state

    def start(p, ids):
        return point(p, jnp.zeros((1, 1), jnp.int32), p["words"][ids[0]])

    decoder = Decoder(start, point, along("source"))
    with ps.Generator(**decoder.export(buckets=[8]), max_batch=2) as generator:
        assert_as_alone(decoder, generator, [prompt(3), prompt(5)], 5)
        assert generator.stats.compiles == 2


def test_a_deleted_or_donated_array_stops_nobody_else():
    def start(p, ids):
        logits, h = RECURRENT.prefill(p, ids)
        return logits, (h, ids + 1)

    def decode(p, token, state):
        logits, h = RECURRENT.decode(p, token, state[0])
        return logits, (h, state[1])

    decoder, ids = Decoder(start, decode, {}), jnp.asarray(prompt(3))
    first = ps.export(start, ids, params=PARAMS, dynamic_axes={}, donate_argnames="ids")
    step = ps.export(
        decode, ids[:, :1], jax.eval_shape(start, PARAMS, ids)[1], params=PARAMS, dynamic_axes={}
    )
    expected = decoder.alone(ids, 3)
    with ps.Generator(first, step, max_batch=1) as generator:
        assert generator.generate([(ids,)] * 2, max_tokens=3) == [expected] * 2
        with generator.stream(ids, max_tokens=10**9):
            waiting = generator.stream(ids, max_tokens=3)
            ids.delete()
            with pytest.raises(ps.ShapeError, match="ids has been deleted"):
                generator.stream(ids)
        assert list(waiting) == expected


def test_a_state_of_fixed_shape_waits_for_the_memory_budget():
    slot = 4 * WIDTH
    with ps.Generator(**RECURRENT.models, memory_budget=2 * slot) as generator:
        assert_as_alone(RECURRENT, generator, [prompt(3, seed=i) for i in range(8)], 20)
        assert generator.stats.state_bytes == 2 * slot
    with pytest.raises(ps.ShapeError, match=f"grow to {slot} bytes"):
        ps.Generator(**RECURRENT.models, memory_budget=slot - 1).stream(prompt(3))


@LONG
def test_a_sliding_window_needs_no_budget_past_its_width():
    decoder = Decoder(prefill, appending(window=6), along("past"))
    with ps.Generator(**decoder.models, memory_budget=2 * 8 * 4 * WIDTH) as generator:
        assert_as_alone(decoder, generator, [prompt(3), prompt(4), prompt(5)], 50)


def test_two_coroutines_can_wait_for_one_stream():
    async def read(stream):
        return [token async for token in stream]

    async def both(blocker, stream):
        readers = asyncio.gather(read(stream), read(stream))
        await asyncio.sleep(0)
        blocker.close()
        return await asyncio.wait_for(readers, 60)

    with ps.Generator(**RECURRENT.models, max_batch=1) as generator:
        streams = [generator.stream(prompt(3), max_tokens=count) for count in (10**9, 6)]
        first, second = asyncio.run(both(*streams))
    assert sorted(first + second) == sorted(RECURRENT.alone(prompt(3), 6))


@LONG
def test_a_step_must_take_the_sizes_that_it_returns():
    decoder = Decoder(prefill, appending(), along(ps.Dim("past", multiple_of=3, max=30)))
    with pytest.raises(ps.SpecError, match=r"that decode returns\. past must be a multiple of 3"):
        ps.Generator(**decoder.export(buckets=None))


@LONG
def test_an_error_names_the_step_when_its_state_or_its_token_is_at_fault():
    def transposing(p, token, state):
        logits, cache = appending()(p, token, state)
        return logits, cache.T

    with pytest.raises(ps.SpecError, match="the state that decode returns"):
        ps.Generator(**Decoder(prefill, transposing, along("past")).export())

    def wide(token, state):
        return jnp.tile(state + token, 300), state

    state = np.ones((1, 1), "float32")
    first = ps.export(lambda x: wide(0, x), state, dynamic_axes={})
    with pytest.raises(ps.SpecError, match="uint8, too small for 300 logits"):
        ps.Generator(first, ps.export(wide, np.uint8([[1]]), state, dynamic_axes={}))


def with_memory(p, ids):
    logits, memory = prefill(p, ids)
    return logits, (memory, memory[:1])


def attending(p, token, state):
    logits, cache = appending()(p, token, state[1])
    return logits + jnp.sin(state[0].sum(0)) @ p["out"], (state[0], cache)


TWO = {"state.0": {0: ps.Dim("source", max=4)}, "state.1": {0: ps.Dim("past", max=4)}}


@LONG
@pytest.mark.parametrize(
    ("decoder", "buckets"),
    [
        (Decoder(prefill, appending(5), along("past")), [10, 12, 14, 32]),
        (Decoder(with_memory, attending, TWO), {"past": ps.buckets.budget(16, per="source")}),
    ],
    ids=["several at a time", "budget"],
)
def test_warmup_reaches_every_stack(decoder, buckets):
    ids = prompt(3)
    state = jax.eval_shape(decoder.prefill, PARAMS, ids)[1]
    first = ps.export(decoder.prefill, ids, params=PARAMS, dynamic_axes=("1, n",), buckets=[4])
    step = ps.export(
        decoder.decode, ids[:, :1], state, params=PARAMS, dynamic_axes=decoder.axes, buckets=buckets
    )
    prompts = [prompt(2), prompt(3)]
    expected = [decoder.alone(ids, 5) for ids in prompts]
    with ps.Generator(first, step, max_batch=2) as generator:
        generator.warmup()
        with count_compiles() as seen:
            assert [list(generator.stream(ids, max_tokens=5)) for ids in prompts] == expected
        assert not seen
