"""Two local replicas under Ray Serve. `make test-ray` runs this."""

import concurrent.futures
import socket

import pytest
import tritonclient.http as triton

from tests.harness import assert_same, encode, ids

pytestmark = pytest.mark.ray


def test_two_replicas(encoder_file, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    import ray
    from ray import serve

    from polyshape.serving.ray import application

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def call(i):
        client, x = triton.InferenceServerClient(f"127.0.0.1:{port}"), ids(1 + i % 4, 1 + i % 7)
        tensor = triton.InferInput("ids", x.shape, "INT32").set_data_from_numpy(x)
        result = client.infer("encoder", [tensor], request_compression_algorithm="gzip")
        assert_same(result.as_numpy("mean"), encode(x)["mean"])
        page = client._get("metrics", None, None).read().decode()
        return next(line for line in page.splitlines() if "request_seconds_created{" in line)

    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(application(encoder_file, num_replicas=2, max_batch=4))
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert len(set(pool.map(call, range(60)))) == 2  # Each replica has its own start time.
        assert not triton.InferenceServerClient(f"127.0.0.1:{port}").is_model_ready("other")
    finally:
        serve.shutdown()
        ray.shutdown()
