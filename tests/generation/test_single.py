"""A generator of one step function: chunks, shared prefixes, drafts and memory."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from polyshape.generation import pool, sampling, slots, stacks
from tests.generation import steps
from tests.generation.decoders import PARAMS, WIDTH, prompt
from tests.generation.steps import ATTENTION, CACHE, STEPS, Step
from tests.harness import count_compiles, kernels_for_anything

EACH = [pytest.param(n, marks=[pytest.mark.long] * (n != "attention")) for n in STEPS]
SMALL = {**PARAMS, "q": PARAMS["q"] * 0.7}


def at_rest(generator):
    deadline = time.monotonic() + 30
    while generator.stats.state_bytes and time.monotonic() < deadline:
        time.sleep(0.01)
    return generator.stats


@pytest.mark.parametrize("name", EACH)
def test_a_conversation_pays_for_each_token_once(name):
    step, system = STEPS[name], prompt(70)[0].tolist()
    before = step.model.stats.compiles
    with ps.Generator(step.model, max_batch=4) as generator:
        prompts = [[*system, 3, 4], [*system, 3, 4], [*system, 5], [7]]
        found = generator.generate([(ids,) for ids in prompts], max_tokens=6)
        assert found == [step.alone(ids, 6) for ids in prompts]
        can_be_cut = name == "attention"
        assert [x.cached_tokens for x in found] == [0, 71, 70 if can_be_cut else 64, 0]
        turn = [*prompts[0], *found[0], 9, 8]
        (answer,) = generator.generate([(np.int32([turn]),)], max_tokens=6)
        assert (answer, answer.cached_tokens) == (step.alone(turn, 6), 77)
        stats = at_rest(generator)
    assert stats.state_bytes == 0 < stats.cache_bytes
    assert stats.compiles - before <= (20 if name == "window" else 7)


@pytest.mark.parametrize("draft", ["lookup", pytest.param("model", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", EACH)
def test_a_draft_changes_no_token(name, draft):
    step = STEPS[name]
    requests = [(np.tile(prompt(n), 3),) for n in (11, 12, 13)]
    # With so few tokens to draw from, runs of them recur, and go on in either way.
    drawn = {"temperature": 2, "seed": 1, "logit_bias": {3: 9, 4: 8}, "max_tokens": 60}
    with ps.Generator(step.model, max_batch=4) as plain:
        expected = plain.generate(requests, **drawn)
    small = draft if draft == "lookup" else step.export(params=SMALL)
    with ps.Generator(step.model, draft=small, max_batch=4) as generator:
        assert generator.generate(requests, **drawn) == expected
        found = generator.generate(requests, max_tokens=40)
        assert found == [step.alone(ids, 40) for (ids,) in requests]
        again = [*requests[0][0][0], *found[0], 2]
        assert generator.generate([(again,)], max_tokens=3) == [step.alone(again, 3)]
        stats = at_rest(generator)
    assert 0 < stats.accepted < stats.drafted and stats.state_bytes == 0


def test_right_drafts_save_steps_and_wrong_ones_stop():
    with ps.Generator(ATTENTION.model, draft="lookup", max_batch=4) as generator:
        (same,) = generator.generate([(prompt(40),)], max_tokens=80, logit_bias={5: 99})
        assert same == [5] * 80 and generator.stats.steps <= 16
    wrong = ATTENTION.export(params={**PARAMS, "out": -PARAMS["out"]})
    with ps.Generator(ATTENTION.model, draft=wrong, max_batch=4) as generator:
        generator.generate([(prompt(40),)], max_tokens=80)
        assert generator.stats.accepted == 0 < generator.stats.drafted <= 16


def test_others_go_on_between_the_chunks_of_a_prompt(monkeypatch):
    widths, run = [], slots.Slots.run
    with ps.Generator(ATTENTION.model, max_batch=4) as generator:
        monkeypatch.setattr(slots.Slots, "run", lambda *x: widths.append(x[2]) or run(*x))
        found = generator.generate([(prompt(40),), (prompt(300),)], max_tokens=8)
    assert found[1] == ATTENTION.alone(prompt(300), 8)
    assert widths[:12] == [64, 1] * 6


@pytest.mark.long
def test_memory_follows_the_tokens(monkeypatch):
    def peak(lengths):
        held, run = [], slots.Slots.run
        with ps.Generator(ATTENTION.model) as generator, monkeypatch.context() as patch:
            patch.setattr(slots.Slots, "run", lambda *x: (run(*x), held.append(generator.stats))[0])
            requests = [(prompt(n, seed),) for seed, n in enumerate(lengths)]
            found = generator.generate(requests, max_tokens=110)
        assert found[-1] == ATTENTION.alone(requests[-1][0], 110)
        assert max(stats.live for stats in held) == 16
        return max(stats.state_bytes for stats in held)

    assert peak([5] * 15 + [440]) <= 0.3 * peak([440] * 16)


@pytest.mark.long
def test_the_budget_holds_slots_and_prefixes(monkeypatch):
    budget, held, run = 5 * 128 * 2 * WIDTH * 4, [], slots.Slots.run
    with ps.Generator(ATTENTION.model, memory_budget=budget) as generator:
        monkeypatch.setattr(
            slots.Slots, "run", lambda *x: (run(*x), held.append(generator.stats))[0]
        )
        requests = [(prompt(40 + n),) for n in range(12)]
        found = generator.generate(requests, max_tokens=9)
        assert found == [ATTENTION.alone(ids, 9) for (ids,) in requests]
        with pytest.raises(ps.Error, match="memory_budget"):
            generator.stream(prompt(560), max_tokens=1)
    assert budget // 2 < max(x.state_bytes + x.cache_bytes for x in held) <= budget + 40 * 2 * 32


@pytest.mark.long
@pytest.mark.parametrize("how", ["warmup", "precompile", "accelerator", "kernels"])
def test_nothing_compiles_later_up_to_the_last_position(how, tmp_path, monkeypatch):
    if how == "accelerator":
        monkeypatch.setattr(stacks, "is_in_reach", lambda *_: False)
        monkeypatch.setattr(sampling, "is_on_host", lambda _: False)
    if how == "kernels":
        with kernels_for_anything():
            model = ATTENTION.export(longest=70)
    else:
        model = ATTENTION.export(longest=70, donate_argnames="state")
    if how == "precompile":
        model.save(tmp_path / "m", precompile=True, max_batch=2)
        model = ps.load(tmp_path / "m", on_miss="error")
    prompts = [np.tile(prompt(n), 2) for n in (1, 20, 33)] + [prompt(71)]
    expected = [ATTENTION.alone(ids, 72 - ids.size) for ids in prompts]
    with ps.Generator(model, draft="lookup", max_batch=2) as generator:
        if how != "precompile":
            generator.warmup()
        with count_compiles() as compiles:
            found = generator.generate([(ids,) for ids in prompts], max_tokens=99)
        with pytest.raises(ps.ShapeError, match="a prompt of 72 tokens"):
            generator.stream(prompt(72))
    assert found == expected and {x.finish_reason for x in found} == {"limit"}
    assert not compiles


def test_logprobs():
    ids = prompt(70)[0].tolist()
    with ps.Generator(ATTENTION.model, max_batch=4) as generator:
        generator.generate([(ids,)], max_tokens=1)
        (found,) = generator.generate([(ids,)], max_tokens=3, logprobs=2, prompt_logprobs=0)
        (none,) = generator.generate([(ids,)], max_tokens=0, prompt_logprobs=0)
    tokens = [*ids, *found]
    expected = np.asarray(jax.nn.log_softmax(ATTENTION.logits(tokens)))[:-1]
    values = [x.value for x in (*found.prompt_logprobs, *found.logprobs)]
    np.testing.assert_allclose(values, expected[np.arange(72), tokens[1:]], atol=1e-4)
    assert [*found.logprobs[-1].top] == np.argsort(-expected[-1])[:2].tolist()
    assert (none, none.prompt_logprobs) == ([], found.prompt_logprobs)


@pytest.mark.long
def test_an_initial_state():
    _, state = ATTENTION.jitted(PARAMS, prompt(5), CACHE)
    with ps.Generator(ATTENTION.model, initial_state=state) as generator:
        for _ in range(2):
            (found,) = generator.generate([{"tokens": [1, 2]}], max_tokens=4)
            assert found == ATTENTION.alone([*prompt(5)[0], 1, 2], 4)


def rescales_on_a_rare_token(p, tokens, state):
    """Its values are kept times a factor, which only the token 50 changes. No answer shows that."""
    factor = jnp.where((tokens == 50).any(), 2.0, 1.0)
    plain = {"k": state["k"], "v": state["v"] / state["factor"].max(initial=1)}
    logits, cache = steps.attention(p, tokens, plain)
    factor = state["factor"].max(initial=1) * factor
    factors = jnp.concatenate([state["factor"], jnp.full(tokens.shape, factor)], 1)
    return logits, {"k": cache["k"], "v": cache["v"] * factor, "factor": factors}


def stacked(p, tokens, state):
    def layer(total, cache):
        logits, cache = steps.attention(p, tokens, {"k": cache[:1], "v": cache[1:]})
        return total + logits, jnp.concatenate([cache["k"], cache["v"]])

    start = jnp.zeros((*tokens.shape, PARAMS["out"].shape[1]))
    logits, state = jax.lax.scan(layer, start, jnp.moveaxis(state, 1, 3)[0])
    return logits, jnp.moveaxis(state[None], 3, 1)


@pytest.mark.long
def test_only_rows_that_are_merely_moved_are_cut():
    rescaling = Step(rescales_on_a_rare_token, CACHE | {"factor": np.zeros((1, 0), np.float32)})
    layers = Step(stacked, np.zeros((1, 0, 2, 2, WIDTH), np.float32))
    shared = prompt(66)[0].tolist()
    for step, cached in (rescaling, 64), (layers, 66):
        with ps.Generator(step.model, max_batch=1) as generator:
            _, found = generator.generate([([*shared, 50, 1],), ([*shared, 2],)], max_tokens=6)
        assert (found, found.cached_tokens) == (step.alone([*shared, 2], 6), cached)


def test_a_state_is_not_kept_if_its_step_fails_while_it_is_cancelled(monkeypatch):
    step, streams = pool.Pool.step, []

    def failing(self, *args):
        if streams and self.members[0].fed >= 42:
            streams.pop().close()
            raise MemoryError
        return step(self, *args)

    with ps.Generator(ATTENTION.model, max_batch=4) as generator:
        monkeypatch.setattr(pool.Pool, "step", failing)
        streams.append(stream := generator.stream(prompt(40), max_tokens=500))
        list(stream)
        longer = [*prompt(40)[0], *ATTENTION.alone(prompt(40), 9)]
        assert generator.generate([(longer,)], max_tokens=2) == [ATTENTION.alone(longer, 2)]


def forgets_its_position(p, tokens, state):
    return steps.attend(p, tokens, state, 0)


def sees_the_future(p, tokens, state):
    logits, state = steps.attention(p, tokens, state)
    return logits + 1e-3 * logits.mean(1, keepdims=True), state


def returns_the_last_row(p, tokens, state):
    logits, state = steps.attention(p, tokens, state)
    return logits[:, -1:], state


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (forgets_its_position, "differ if those come in pieces"),
        pytest.param(sees_the_future, "come after it", marks=pytest.mark.long),
        pytest.param(returns_the_last_row, "those of every token", marks=pytest.mark.long),
    ],
)
def test_a_step_that_cannot_be_fed_in_pieces_is_refused(fn, message):
    with pytest.raises(ps.SpecError, match=message):
        ps.Generator(Step(fn, CACHE).export())


def test_bad_arguments():
    with pytest.raises(ps.SpecError, match="lookup"):
        ps.Generator(ATTENTION.model, draft="ngram")
    with pytest.raises(ps.SpecError, match="needs step"):
        ps.Generator(ps.export(jnp.sin, np.ones(2, np.float32), dynamic_axes=("n",)))
    with ps.Generator(ATTENTION.model, max_batch=4) as generator:
        for wrong in [], [1.5], [[1], [2]], [2**40]:
            with pytest.raises(ps.ShapeError):
                generator.stream(wrong)
