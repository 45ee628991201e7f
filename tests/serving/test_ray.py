"""Local replicas under Ray Serve. `make test-ray` runs this."""

import concurrent.futures
import contextlib
import json
import socket
import time

import openai
import pytest
import tritonclient.http as triton

import polyshape as ps
from tests.generation.decoders import RECURRENT
from tests.harness import assert_same, encode, ids
from tests.serving import texts
from tests.serving.client import Running, eventually

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def address():
    """That of a cluster of one node, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, loopback only.
        import ray
        from ray import serve

        # This process asks the clouds' metadata addresses where it is, even with statistics off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        ray.init("local", num_cpus=2, include_dashboard=False)
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            yield f"127.0.0.1:{port}"
        finally:
            serve.shutdown()
            ray.shutdown()


def replicas_that_answer(address, clients):
    def call(i):
        client, x = triton.InferenceServerClient(address), ids(1 + i % 4, 1 + i % 7)
        tensor = triton.InferInput("ids", x.shape, "INT32").set_data_from_numpy(x)
        result = client.infer("encoder", [tensor], request_compression_algorithm="gzip")
        assert_same(result.as_numpy("mean"), encode(x)["mean"])
        page = client._get("metrics", None, None).read().decode()
        return next(line for line in page.splitlines() if "request_seconds_created{" in line)

    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        return len(set(pool.map(call, range(60))))  # Each replica has its own start time.


def run(path, **options):
    from ray import serve

    from polyshape.serving.ray import application

    serve.delete("default")
    serve.run(application(path, max_batch=4, **options))


def test_two_replicas(encoder_file, address):
    run(encoder_file, num_replicas=2)
    assert replicas_that_answer(address, 4) == 2
    assert not triton.InferenceServerClient(address).is_model_ready("other")


def test_load_adds_a_replica(encoder_file, address):
    scaling = {
        "min_replicas": 1,
        "max_replicas": 2,
        "target_ongoing_requests": 0.01,
        "upscale_delay_s": 0,
        "look_back_period_s": 2,
        "metrics_interval_s": 0.5,
    }
    run(encoder_file, deployment={"autoscaling_config": scaling})
    deadline = time.monotonic() + 180
    while replicas_that_answer(address, 8) < 2:
        assert time.monotonic() < deadline


def test_completions(text_files, address):
    path, tokenizer = text_files
    run(path, tokenizer=tokenizer)
    client = texts.client(address)
    request = {
        "model": client.models.list().data[0].id,
        "prompt": "a the the cat on",
        "temperature": 0,
    }
    expected = texts.greedy("a the the cat on", 16)
    assert client.completions.create(**request).choices[0].text == expected
    chunks = [c.choices[0].text for c in client.completions.create(**request, stream=True)]
    assert len(chunks) > 2 and "".join(chunks) == expected
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        client.completions.create(**request, logprobs=1)


def test_a_disconnect_reaches_the_replica(text_files, address, tmp_path):
    ps.save(tmp_path / "tiny", RECURRENT.export(buckets=[8]))
    run(tmp_path / "tiny", tokenizer=text_files[1], stop_tokens=[], max_size=10**7, timeout=600)
    server = Running(None, int(address.partition(":")[2]))
    for stream in True, False:
        request = {"model": "tiny", "prompt": "the", "max_tokens": 9 * 10**6, "stream": stream}
        with contextlib.closing(server.connect()) as connection:
            connection.request("POST", "/v1/completions", json.dumps(request))
            eventually(lambda: server.metric("polyshape_live_lanes") == 1)
        eventually(lambda: server.metric("polyshape_live_lanes") == 0)
