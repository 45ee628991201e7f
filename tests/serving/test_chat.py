"""A file of one step behind OpenAI's APIs, through the `openai` client."""

import gzip
import json
import signal
import time

import jax
import numpy as np
import openai
import pytest

from polyshape.generation.engine import Engine
from polyshape.serving.app import Server
from tests.generation.steps import ATTENTION
from tests.serving import texts
from tests.serving.client import in_thread, serve

TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}on"
MESSAGES = [{"role": "system", "content": "a cat"}, {"role": "user", "content": "the cat"}]
CHAT = {"model": "org/tiny", "messages": MESSAGES, "temperature": 0, "max_tokens": 9}
ENDLESS = CHAT | {"stream": True, "logit_bias": {"4": 100}}
KEY = {"Authorization": "Bearer none"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    ATTENTION.export(longest=63).save(folder / "m")
    texts.save(folder / "tokenizer_config.json", {"chat_template": TEMPLATE})
    texts.save(folder / "generation_config.json", {"eos_token_id": 0})
    return folder / "m", texts.save(folder / "tokenizer.json", texts.tiny())


@pytest.fixture(scope="module")
def server(files):
    options = {"name": "org/tiny", "api_key": "none", "max_batch": 1, "timeout": 3}
    made = Server(files[0], tokenizer=files[1], **options)
    with in_thread(made) as running, texts.client(running.address) as running.client:
        assert running.request("/health")[0] == 503
        made.warm_up()
        yield running


def test_a_chat_whole_and_streamed(server):
    create, prompt = server.client.chat.completions.create, "a cat</s>the cat</s>on"
    ids = texts.plain().encode(prompt).ids
    expected = texts.after(ids, ATTENTION.alone(ids, 9))
    whole = create(**CHAT, extra_body={"ignore_eos": True, "tools": None, "anything": None})
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == (expected, len(ids))
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = create(
        **CHAT, stream=True, stream_options=options, logprobs=True, extra_body={"ignore_eos": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert sum(len(chunk.choices[0].logprobs.content) for chunk in chunks[1:]) == 9
    assert 0 < chunks[0].usage.completion_tokens < last.usage.completion_tokens == 9
    assert last.usage.prompt_tokens_details.cached_tokens == len(ids) - 1
    page = server.request("/metrics", headers=KEY)[1].decode()
    assert 'polyshape_cached_tokens_total{model="org/tiny"} 0' not in page
    assert 'polyshape_request_seconds_bucket{le="60.0"' in page


def test_what_ends_a_chat(server):
    def ending(**options):
        answer = server.client.chat.completions.create(**CHAT | options)
        return answer.choices[0].finish_reason, answer.usage.completion_tokens

    assert ending(logit_bias={"0": 100}) == ("stop", 1)
    assert ending(logit_bias={"1": 100}, max_completion_tokens=3) == ("length", 3)
    assert ending(logit_bias={"0": 100}, extra_body={"ignore_eos": True}) == ("length", 9)
    assert ending(logit_bias={"4": 100}, extra_body={"stop_token_ids": [4]}) == ("stop", 1)
    assert ending(logit_bias={"4": 100}, max_tokens=None)[0] == "length"
    with pytest.raises(openai.BadRequestError) as caught:
        ending(messages=[{"role": "user", "content": "the " * 70}])
    assert caught.value.code == "context_length_exceeded"
    for wrong in [], [{"role": "user", "content": [{"type": "image_url"}]}], [{"role": "</s>"}]:
        with pytest.raises(openai.BadRequestError, match="messages must be"):
            ending(messages=wrong)


def test_the_scores_of_a_prompt(server):
    ids = [4, 5, 7, 6, 5]
    request = {"model": "org/tiny", "prompt": ids, "echo": True, "logprobs": 1}
    for count in 0, 1:
        found = server.client.completions.create(**request, max_tokens=count).choices[0].logprobs
        expected = np.asarray(jax.nn.log_softmax(ATTENTION.logits(ids)))[range(4), ids[1:]]
        np.testing.assert_allclose(found.token_logprobs[1:5], expected, atol=1e-4)
        assert found.tokens[:3] == ["the", " cat", " on"] and found.text_offset[:3] == [0, 3, 7]
        assert (found.token_logprobs[0], len(found.top_logprobs)) == (None, 5 + count)


def test_only_the_probes_need_no_key(server):
    assert server.request("/health")[0] == server.request("/v2/health/ready")[0] == 200
    for route in "/v1/models", "/metrics", "/v2":
        assert server.request(route, headers={"Authorization": "Bearer non"})[0] == 401
        assert server.request(route, headers=KEY)[0] == 200
    assert server.request("/v1/chat/completions", CHAT)[1]["error"]["code"] == "invalid_api_key"


def test_a_small_body_of_many_lists_is_refused_unread(server):
    body = gzip.compress(b'{"messages": [' + b"[]," * 2_000_000 + b"[]]}")
    headers = KEY | {"Content-Encoding": "gzip"}
    assert server.request("/v1/chat/completions", body, headers)[0] == 413


@pytest.mark.long
def test_a_stream_may_outlast_the_timeout(server, monkeypatch):
    step = Engine._step
    monkeypatch.setattr(Engine, "_step", lambda self: time.sleep(0.5) or step(self))
    chunks = server.client.chat.completions.create(**ENDLESS)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == " the" * 9


SLOW = """
import time
from polyshape.generation.engine import Engine
step = Engine._step
Engine._step = lambda self: time.sleep(0.3) or step(self)
"""


@pytest.mark.long
def test_sigterm_ends_a_stream_with_an_error_and_the_log_has_no_prompt(files):
    flags = f"--tokenizer={files[1]}", "--max_batch=1", "--name=org/tiny", "--drain_seconds=0.5"
    with serve(files[0], *flags, "--draft=lookup", prelude=SLOW, ready=False) as server:
        assert next(server.process.stderr) == "Ready\n"
        with texts.client(server.address) as client:
            stream = client.chat.completions.create(**ENDLESS | {"max_tokens": 50})
            server.process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        assert server.process.wait(60) == 0
        line, *rest = server.process.stderr
    assert "POST /v1/chat/completions 503" in line and "cat" not in line
    assert "Traceback" not in json.dumps(rest)
