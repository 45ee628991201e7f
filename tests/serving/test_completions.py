"""`/v1/completions` through the stock client, against a loop over per-shape `jax.jit`."""

import concurrent.futures
import gzip
import json

import numpy as np
import openai
import pytest
from openai.types import Completion, Model

from tests.generation.decoders import ATTENTION, MAX, PARAMS
from tests.harness import assert_same
from tests.serving import texts
from tests.serving.client import message, serve

ROUTE = "/v1/completions"
PROMPT = "a the the cat on"
IDS = [6, 4, 4, 5, 7]


@pytest.fixture(scope="module")
def server(text_files):
    path, tokenizer = text_files
    flags = "--max_batch=2", "--max_queue=6", "--max_body_bytes=9999", "--on_miss=error"
    with serve(path, f"--tokenizer={tokenizer}", *flags) as running:
        compiles = running.metric("polyshape_compiles_total")
        yield running
        assert running.metric("polyshape_compiles_total") == compiles == 3


@pytest.fixture(scope="module")
def client(server):
    with texts.client(server.address) as client:
        yield client


def complete(client, prompt=PROMPT, **options):
    """The texts, the reasons and the usage, once a stream has been seen to give the same."""
    request = {"model": "tiny", "prompt": prompt, "temperature": 0, **options}
    whole = client.completions.create(**request)
    Completion.model_validate(whole.to_dict(), strict=True)
    *chunks, last = client.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert last.choices == [] and last.usage == whole.usage
    assert all(c.id == last.id and c.to_dict()["usage"] is None for c in chunks)
    for i, choice in enumerate(whole.choices):
        own = [c.choices[0] for c in chunks if c.choices[0].index == i == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [p.finish_reason for p in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    return [c.text for c in whole.choices], [c.finish_reason for c in whole.choices], whole.usage


@pytest.mark.long
def test_a_prompt_is_neither_cut_nor_padded(client):
    found, reasons, usage = complete(client)
    assert found == [texts.greedy(PROMPT, 16)] and reasons == ["length"]
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 16, 21)


def test_forms_of_prompts_with_n_and_echo(client):
    first, second = (texts.greedy(text, 3) for text in (PROMPT, "a the on cat a"))
    assert complete(client, IDS, max_tokens=3)[0] == [first]
    for prompts in [PROMPT, "a the on cat a"], [IDS, [6, 4, 7, 5, 6]]:
        found, _, usage = complete(client, prompts, max_tokens=3, n=2, echo=True)
        assert found == [PROMPT + first] * 2 + ["a the on cat a" + second] * 2
        assert (usage.prompt_tokens, usage.completion_tokens) == (10, 12)
    assert complete(client, max_tokens=0, echo=True)[:2] == ([PROMPT], ["length"])


def test_stop_strings(client):
    text = texts.greedy(PROMPT, 16)
    for start in range(0, len(text) - 6, 5):
        stop = text[start : start + 6]
        assert complete(client, stop=["zz", stop])[:2] == ([text.partition(stop)[0]], ["stop"])
    assert complete(client, stop=text[-2:] + "z")[:2] == ([text], ["length"])
    assert complete(client, stop="cat on", echo=True)[0] == [PROMPT + text]


def test_the_end_of_text_and_of_the_model(client):
    prompts = ([*IDS[:4], last] for last in range(2, 40))
    prompt = next(p for p in prompts if 1 in texts.greedy_tokens(p, 16))
    tokens = texts.greedy_tokens(prompt, 16)
    found, reasons, usage = complete(client, prompt)
    assert (found, reasons) == ([texts.after(prompt, tokens)], ["stop"])
    assert usage.completion_tokens == len(tokens)
    _, reasons, usage = complete(client, [4] * MAX, max_tokens=99)
    assert reasons == ["length"] and usage.completion_tokens == 2


def test_sampling(client):
    drawn = complete(client, temperature=openai.omit, seed=3, n=3)[0]
    assert len(set(drawn)) == 3 and complete(client, temperature=1, seed=4)[0] == drawn[1:2]
    assert complete(client, temperature=1, seed=4, extra_body={"top_k": 2**40})[0] == drawn[1:2]
    for option in {"top_p": 0}, {"top_p": 1e-6}, {"extra_body": {"top_k": 1}}:
        assert complete(client, temperature=2, **option)[0] == [texts.greedy(PROMPT, 16)]


def test_requests_at_once(client):
    prompts = [[*IDS[:4], last] for last in range(2, 14)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda prompt: complete(client, prompt)[0][0], prompts))
    assert found == [texts.after(p, texts.greedy_tokens(p, 16)) for p in prompts]


def test_neutral_values_and_the_wire(server):
    request = {"model": "tiny", "prompt": PROMPT, "temperature": 0, "stream": True, "user": "u"}
    request |= {"logprobs": None, "presence_penalty": 0, "frequency_penalty": 0.0, "best_of": 1}
    request |= {"logit_bias": {}, "suffix": "", "stop": None, "max_tokens": None, "top_k": -1}
    body = gzip.compress(json.dumps(request).encode())
    status, data = server.request(ROUTE, body, {"Content-Encoding": "gzip"})
    *events, done, rest = data.decode("ascii").split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert "".join(c["choices"][0]["text"] for c in chunks) == texts.greedy(PROMPT, 16)
    assert len(chunks) > 10 and not any("usage" in chunk for chunk in chunks)


BAD = {
    "logprobs": [-1, 21, True],
    "presence_penalty": [2.5],
    "frequency_penalty": [-3],
    "repetition_penalty": [0],
    "logit_bias": [{"1": -101}, {"a": 1}, {"40": 1}],
    "stop_token_ids": [[40], [-1], 1],
    "suffix": ["end"],
    "best_of": [2],
    "min_p": [1.1],
    "beams": [2],
    "model": [1],
    "max_tokens": [-1, 1.5, "3", True, 10**6, 10**400],
    "n": [0, "2"],
    "temperature": [-1, float("nan"), float("inf"), 10**400, "0", "\ud800"],
    "top_p": [1.5, float("nan")],
    "top_k": [-2],
    "seed": [0.5],
    "echo": ["yes"],
    "stream_options": [{"include_usage": True}, {"\ud800": 1}],
    "stop": ["", [1], ["a"] * 17, "a" * 257, "\udc00", {}],
    "prompt": [
        *("", [], [[]], [""], "a\ud800", 5, [1.0], [True], ["a", [1]], [[[1]]], {}),
        *([40], [-1], [2**70], [4] * (MAX + 1), "the " * (MAX + 1), " " * 2000),
    ],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_field_is_named(server, name):
    for value in BAD[name]:
        status, answer = server.request(ROUTE, {"model": "tiny", "prompt": "a", name: value})
        error = answer["error"]
        assert (status, error["param"], error["type"]) == (400, name, "invalid_request_error")
        assert name in error["message"]


def test_other_errors(server, client):
    with pytest.raises(openai.BadRequestError, match="33 tokens") as caught:
        client.completions.create(model="tiny", prompt=[IDS, [4] * 33], stream=True)
    assert caught.value.code == "context_length_exceeded"
    for options in {"prompt": "a", "n": 10**12}, {"prompt": ["a"] * 9}:
        with pytest.raises(openai.BadRequestError, match="more than 8 completions"):
            client.completions.create(model="tiny", **options)
    with pytest.raises(openai.NotFoundError, match="/v1/completions"):
        client.embeddings.create(model="tiny", input="a")
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "a"}])
    with pytest.raises(openai.BadRequestError, match="one step"):
        client.completions.create(model="tiny", prompt="a", echo=True, logprobs=0)
    for body, code in ("{", 400), ("[]", 400), ("[" * 9000, 400), (" " * 10000, 413), (None, 405):
        status, answer = server.request(ROUTE, body)
        assert status == code and answer["error"]["message"]


def test_models(client):
    (model,) = client.models.list()
    assert Model.model_validate(model.to_dict()).id == "tiny"
    assert client.models.retrieve("tiny") == model
    for call in client.models.retrieve, lambda m: client.completions.create(model=m, prompt="a"):
        with pytest.raises(openai.NotFoundError, match="there is 'tiny'") as caught:
            call("org/other")
        assert caught.value.code == "model_not_found"


def test_metrics(server, client):
    names = "polyshape_completion_tokens_total", "polyshape_first_token_seconds_count"
    before = np.array([*map(server.metric, names)])
    client.completions.create(model="tiny", prompt=PROMPT, temperature=0, n=2)
    assert ([*map(server.metric, names)] - before).tolist() == [32, 1]
    assert server.metric("polyshape_tokens_per_second") > 0
    assert server.metric("polyshape_live_lanes") == 0 < server.metric("polyshape_state_bytes")


def test_v2_serves_prefill(server):
    status, answer = server.request("/v2/models/tiny/infer", message(np.int32([IDS])))
    assert status == 200
    expected, _ = ATTENTION.jitted[0](PARAMS, np.int32([IDS]))
    assert_same(np.float32([answer["outputs"][0]["data"]]), expected)
