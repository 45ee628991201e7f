"""How a server of completions starts, stops, fills up and fails."""

import contextlib
import json
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import openai
import pytest

import polyshape as ps
from polyshape.cli.main import main
from polyshape.generation.engine import Engine
from polyshape.serving.app import Server
from tests.generation.decoders import ATTENTION, PARAMS, RECURRENT, prompt, recurrent_prefill
from tests.harness import count_compiles, run_python
from tests.serving import texts
from tests.serving.client import eventually, in_thread, message, serve

pytestmark = pytest.mark.long
PROMPT = "a the the cat on"
REQUEST = {"model": "tiny", "prompt": PROMPT, "temperature": 0}


@pytest.fixture
def start(text_files, monkeypatch):
    """Starts a server whose engine, if it is `held`, waits before each step until `go` is set."""

    def start(held=False, path=text_files[0], **options):
        server = Server(path, **{"tokenizer": text_files[1], "max_batch": 1, **options})
        running = stack.enter_context(in_thread(server))
        running.client = stack.enter_context(texts.client(running.address))
        running.create, running.inner = running.client.completions.create, server
        with pytest.raises(openai.InternalServerError, match="warming up"):
            running.create(**REQUEST)
        server.warm_up()
        running.go, step = threading.Event(), Engine._step
        stack.callback(running.go.set)
        if held:
            monkeypatch.setattr(Engine, "_step", lambda self: running.go.wait(60) and step(self))
        return running

    with contextlib.ExitStack() as stack:
        yield start


def probes(server):
    return [server.request(f"/v2/health/{probe}")[0] for probe in ("ready", "live")]


def test_a_disconnect_frees_the_slot_and_a_full_queue_refuses(start):
    server = start(held=True, max_queue=2)
    stream = server.create(**REQUEST, stream=True)
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/v1/completions", json.dumps(REQUEST))
        eventually(lambda: server.metric("polyshape_waiting_sequences") == 1)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.create(**REQUEST, n=2)
        assert server.metric("polyshape_waiting_sequences") == 1
    eventually(lambda: server.metric("polyshape_waiting_sequences") == 0)
    assert server.metric("polyshape_live_lanes") == 1
    stream.close()
    eventually(lambda: server.metric("polyshape_live_lanes") == 0)
    server.go.set()
    assert server.create(**REQUEST).choices[0].text == texts.greedy(PROMPT, 16)
    assert server.inner._text.engine.stats.tokens == 1 + 16
    assert b'code="499",model="tiny"} 2' in server.request("/metrics")[1]


def test_a_deadline_in_mid_stream_and_a_stuck_engine(start):
    server = start(held=True, timeout=0.5)
    with pytest.raises(openai.APIError, match=r"within 0\.5 seconds"):
        list(server.create(**REQUEST, stream=True))
    eventually(lambda: probes(server) == [400, 400])
    assert server.metric("polyshape_live_lanes") == 0
    with pytest.raises(openai.InternalServerError, match="stuck") as caught:
        server.create(**REQUEST)
    assert caught.value.status_code == 503
    server.go.set()
    eventually(lambda: probes(server) == [200, 200])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_engine(start, monkeypatch):
    server = start()
    monkeypatch.setattr(Engine, "_step", lambda _: 1 / 0)
    stream = server.create(**REQUEST, stream=True)
    assert next(stream).choices[0].text == texts.greedy(PROMPT, 1)
    with pytest.raises(openai.APIError, match="ZeroDivisionError") as caught:
        next(stream)
    assert caught.value.type == "server_error" and probes(server) == [400, 400]
    assert "has stopped" in server.inner.why_unhealthy()


def test_limits_and_stop_tokens(start):
    tokens = texts.greedy_tokens([6, 4, 4, 5, 7], 5)
    server = start(max_size=12, max_rows=3, max_result_bytes=80, stop_tokens=tokens[-1:])
    (choice,) = server.create(**REQUEST, max_tokens=7).choices
    assert choice.text == texts.after([7], tokens[: tokens.index(tokens[-1])])
    assert choice.finish_reason == "stop"
    for options, reason in (
        ({"max_tokens": 8}, "max_size, 12"),
        ({"prompt": [4] * 13}, "up to 12 tokens"),
        ({"max_tokens": 1, "n": 4}, "max_rows"),
        ({"max_tokens": 3, "n": 3, "echo": True}, "max_result_bytes"),
    ):
        with pytest.raises(openai.BadRequestError, match=reason):
            server.create(**REQUEST | options)


def test_a_memory_budget_makes_requests_wait_and_weights_are_held_once(start, tmp_path):
    ps.save(tmp_path / "tiny", ATTENTION.models)
    before = {id(x): x for x in jax.live_arrays()}
    buckets = {"n": [32], "past": [32]}
    server = start(path=tmp_path / "tiny", memory_budget=24_000, max_batch=16, buckets=buckets)
    found = [choice.text for choice in server.create(**REQUEST, n=16).choices]
    assert found == [texts.greedy(PROMPT, 16)] * 16
    assert server.metric("polyshape_state_bytes") == 4 * 2048  # Four lanes, and not 16.
    new = [x.shape for x in jax.live_arrays() if id(x) not in before]
    assert new.count(PARAMS["words"].shape) == 1


def test_flat_prompts_with_no_max_and_another_method_at_v2(start, tmp_path, caplog):
    flat = ps.export(
        lambda p, ids: recurrent_prefill(p, ids[None]),
        np.uint8([1, 2, 3]),
        params=PARAMS,
        dynamic_axes=("n",),
    )
    score = ps.export(jnp.sum, prompt(3), dynamic_axes=("1, n",), buckets=[8])
    ps.save(tmp_path / "tiny", RECURRENT.models | {"prefill": flat, "score": score})
    server = start(path=tmp_path / "tiny", method="score", stop_tokens=[])
    assert "will wait for compiles" in caplog.text
    ids = texts.plain().encode(PROMPT).ids
    expected = texts.after(ids, RECURRENT.alone(np.int32([ids]), 16))
    assert server.create(**REQUEST).choices[0].text == expected
    _, answer = server.request("/v2/models/tiny/infer", message(prompt(5), "a"))
    assert answer["outputs"][0]["data"] == [prompt(5).sum()]


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda ids, mask: (1.0 * ids * mask, 0), (prompt(3), prompt(3))),
        (lambda x: (x, x), (np.ones((1, 3), "f"),)),
        (lambda batch: (batch["ids"] * 1.0, 0), ({"ids": prompt(3)},)),
        (lambda ids: (ids * 1.0, 0), (np.ones((2, 3), "i"),)),
        (lambda token: (token * jnp.ones((1, 4)), 0), (np.int32(1),)),
    ],
)
def test_a_prefill_of_something_else_is_refused(text_files, tmp_path, fn, args):
    ps.save(tmp_path / "m", RECURRENT.models | {"prefill": ps.export(fn, *args, dynamic_axes={})})
    with pytest.raises(ps.SpecError, match="prefill must take only the prompt's tokens"):
        Server(tmp_path / "m", tokenizer=text_files[1])


def test_other_mistakes_at_start_up(text_files, encoder_file):
    path, tokenizer = text_files
    with pytest.raises(ps.SpecError, match="'prefill' and 'decode'"):
        Server(encoder_file, tokenizer=tokenizer)
    with pytest.raises(ps.SpecError, match="pass a tokenizer"):
        Server(encoder_file, stop_tokens=[1])
    with pytest.raises(ps.SpecError, match="'seq', but the dimensions are: n, past"):
        Server(path, tokenizer=tokenizer, buckets={"seq": [8]})
    with pytest.raises(ps.SpecError, match="leaves nothing of memory_budget"):
        Server(path, tokenizer=tokenizer, memory_budget=100)
    run_python(
        "-c", "import sys, polyshape.serving.process; assert 'tokenizers' not in sys.modules"
    )


HELD = """
import sys
from polyshape.generation.engine import Engine
step = Engine._step
Engine._step = lambda self: (sys.stdin.readline(), step(self))
"""


def test_sigterm_lets_a_stream_finish(text_files):
    path, tokenizer = text_files
    flags = f"--tokenizer={tokenizer}", "--max_batch=1", "--stop_tokens=</s>", "--stop_tokens=0"
    with serve(path, *flags, prelude=HELD) as server, texts.client(server.address) as client:
        stream = client.completions.create(**REQUEST, stream=True)
        server.process.send_signal(signal.SIGTERM)

        def is_closed():
            try:
                server.request("/v2")
            except ConnectionError:
                return True
            return False

        eventually(is_closed)
        server.process.stdin.close()
        assert "".join(chunk.choices[0].text for chunk in stream) == texts.greedy(PROMPT, 16)
        assert server.process.wait(60) == 0


def test_a_precompiled_file_serves_completions_with_no_compile(start, text_files, tmp_path):
    assert main(["precompile", str(text_files[0]), "--out", str(tmp_path / "tiny")]) == 0
    with count_compiles() as seen:
        server = start(path=tmp_path / "tiny", max_batch=None, on_miss="error")
        answer = server.create(**REQUEST, max_tokens=12)
    assert not seen and answer.choices[0].text == texts.greedy(PROMPT, 12)
