"""The HTTP server, as a process on loopback, with Triton's own client."""

import concurrent.futures
import contextlib
import functools
import gzip
import json
import signal
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import polyshape as ps
from tests import golden
from tests.artifact.test_integrity import mutate, places
from tests.harness import assert_same, encode, floats, ids
from tests.serving.client import eventually, message, serve

INFER = "/v2/models/encoder/infer"
LENGTH = "Inference-Header-Content-Length"
reference = jax.jit(encode)


@pytest.fixture(scope="module")
def server(encoder_file):
    with serve(encoder_file, "--max_body_bytes=100000", "--max-batch=16") as running:
        yield running


def arrays(answer):
    kinds = {"FP32": np.float32, "INT32": np.int32, "UINT32": np.uint32, "BOOL": bool}
    return {
        o["name"]: np.array(o["data"], kinds[o["datatype"]]).reshape(o["shape"])
        for o in answer["outputs"]
    }


def triton_input(x, binary=True):
    return triton.InferInput("ids", x.shape, "INT32").set_data_from_numpy(x, binary)


def test_health_and_metadata(server):
    client = triton.InferenceServerClient(server.address)
    assert (
        client.is_server_live()
        and client.is_server_ready()
        and client.is_model_ready("encoder", "1")
    )
    assert not client.is_model_ready("other") and not client.is_model_ready("encoder", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("encoder")
    assert metadata["inputs"] == [{"name": "ids", "datatype": "INT32", "shape": [-1, -1]}]
    assert [(o["name"], o["shape"]) for o in metadata["outputs"]] == [
        ("mean", [-1, 4]),
        ("tokens", [-1, -1, 2]),
    ]
    with pytest.raises(InferenceServerException, match="no model 'other'"):
        client.get_model_metadata("other")
    assert server.request("/v3") == (404, {"error": "Not Found"})


def test_the_model_configuration(server):
    client = triton.InferenceServerClient(server.address)
    config = client.get_model_config("encoder")
    assert config == client.get_model_config("encoder", "1")
    assert (config["name"], config["max_batch_size"]) == ("encoder", 0)
    assert config["input"] == [{"name": "ids", "data_type": "TYPE_INT32", "dims": [-1, -1]}]
    assert config["output"][0] == {"name": "mean", "data_type": "TYPE_FP32", "dims": [-1, 4]}
    with pytest.raises(InferenceServerException, match="no model 'other'"):
        client.get_model_config("other")


def test_a_raw_binary_request_is_a_batch_of_one(server):
    x = ids(1, 5)
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", INFER, x.tobytes(), {LENGTH: 0})
        response = connection.getresponse()
        result = triton.InferenceServerClient.parse_response_body(
            response.read(), header_length=int(response.getheader(LENGTH))
        )
    assert_same({name: result.as_numpy(name) for name in ("mean", "tokens")}, reference(x))


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
def test_tritons_client(server, binary, coding):
    client, x = triton.InferenceServerClient(server.address), ids(3, 5)
    options = {"request_compression_algorithm": coding, "response_compression_algorithm": coding}
    result = client.infer("encoder", [triton_input(x, binary)], request_id="é\n", **options)
    assert_same({name: result.as_numpy(name) for name in ("mean", "tokens")}, reference(x))
    assert result.get_response()["id"] == "é\n"
    wanted = [triton.InferRequestedOutput("tokens", binary)]
    result = client.infer("encoder", [triton_input(x, binary)], outputs=wanted, **options)
    assert_same(result.as_numpy("tokens"), reference(x)["tokens"])
    assert result.as_numpy("mean") is None


X = ids(2, 3)
HEAD = json.dumps(message(X, data=None, parameters={"binary_data_size": 24})).encode()
BAD = [
    (message(ids(1, 9)), {}, 400, "seq must be at most 8"),
    (message(X[0]), {}, 400, "rank 2"),
    (message(X, name="x"), {}, 400, "unknown input 'x'; missing input 'ids'"),
    (message(X, datatype="FP32"), {}, 400, "must have dtype int32"),
    (message(X, datatype="BYTES"), {}, 400, "datatype 'BYTES'"),
    (message(X, shape=[2, 4]), {}, 400, "its data has [6]"),
    (message(X, shape=[2**40, 0]), {}, 400, "at most"),
    (message(X, shape=[-2, -3]), {}, 400, "0 or more"),
    (message(X, data=[1.5] * 6), {}, 400, "holds 1.5"),
    (message(X, data=["1"] * 6), {}, 400, "holds '1'"),
    (message(X, data=[[1], [2, 3]]), {}, 400, "not rectangular"),
    (message(X, data=[2**31] * 6), {}, 400, "does not fit"),
    (message(X, data=[2**32] * 6, datatype="INT64"), {}, 400, "does not fit in int32"),
    ({"inputs": message(X)["inputs"] * 2}, {}, 400, "more than one"),
    (message(X) | {"outputs": [{"name": "y"}]}, {}, 400, "unknown output 'y'"),
    (b"[" * 50_000, {}, 400, "not valid JSON"),
    (b"[]", {}, 400, "JSON object"),
    (HEAD + bytes(23), {LENGTH: len(HEAD)}, 400, "23 bytes are left"),
    (HEAD + bytes(25), {LENGTH: len(HEAD)}, 400, "1 bytes that belong to no input"),
    (HEAD, {LENGTH: "-1"}, 400, LENGTH),
    (bytes(7), {LENGTH: 0}, 400, "needs a multiple of 4 bytes; the body has 7"),
    (message(X) | {"parameters": {"non_finite": "null"}}, {}, 400, "'literal' or 'string'"),
    (message(X, datatype="FP32", data=[None] * 6), {}, 400, 'write "NaN"'),
    (message(X, data=["NaN"] * 6), {}, 400, "holds 'NaN'"),
    (message(X, data=[1, 2, True] * 2), {}, 400, "holds True"),
    (message(X, data=[np.inf] * 6), {}, 400, "holds inf"),
    (message(X, datatype="FP32", data=["\ud800"] * 6), {}, 400, "holds '\\ud800'"),
    (message(X, data=None), {}, 400, "either data or a binary_data_size"),
    (message(X, shape=None), {}, 400, "input 'ids', shape must be a list"),
    (message(X, shape=[2**16, 2**16]), {}, 400, "at most 2147483647 elements"),
    (message(X, parameters={"classification": 2}), {}, 400, "which this server lacks"),
    (message(X) | {"id": 7}, {}, 400, "id must be a string; got 7"),
    ({"inputs": [[]]}, {}, 400, "inputs must be a list of objects"),
    (bytes(100_001), {}, 413, "limit of 100000"),
    (gzip.compress(bytes(50_000_000)), {"Content-Encoding": "gzip"}, 413, "once decompressed"),
    (gzip.compress(HEAD)[:-1], {"Content-Encoding": "gzip"}, 400, "whole gzip"),
    (HEAD, {"Content-Encoding": "br"}, 415, "'br'"),
]


@pytest.mark.parametrize("row", range(len(BAD)))
def test_a_bad_request_names_its_cause(server, row):
    body, headers, code, cause = BAD[row]
    status, answer = server.request(INFER, body, headers)
    assert status == code and cause in answer["error"]


def meaning(body, length):
    """What a request that was accepted asks for, read without the server's code."""
    (tensor,) = json.loads(body[:length])["inputs"]
    values = np.frombuffer(body[length:], np.int32) if body[length:] else tensor["data"]
    return np.array(values, np.int32).reshape(tensor["shape"])


@pytest.mark.long
def test_two_thousand_mutations_of_a_request(server):
    rng, answered = np.random.default_rng(0), 0
    values = [None, True, -1, 0, 3, 2**31, 10**30, 1.5, "", "INT64", [], {}, [[]], [None], [3, 2]]
    for i in range(2000):
        tree = json.loads(json.dumps(message(X)) if i % 2 else HEAD)
        if i % 3 == 0:
            *parents, key = list(places(tree))[rng.integers(1, len(list(places(tree))))]
            functools.reduce(lambda node, k: node[k], parents, tree)[key] = values[
                rng.integers(len(values))
            ]
        head = json.dumps(tree).encode()
        body = head + (b"" if i % 2 else X.tobytes())
        if i % 3 == 1:
            body = mutate(body, rng)
        sent = mutate(gzip.compress(body, mtime=0), rng) if i % 3 == 2 else body
        headers = {} if i % 2 else {LENGTH: len(head)}
        status, answer = server.request(
            INFER, sent, headers | ({"Content-Encoding": "gzip"} if i % 3 == 2 else {})
        )
        if status == 200:
            answered += 1
            assert_same(arrays(answer), reference(meaning(body, headers.get(LENGTH, len(body)))))
        else:
            assert 400 <= status < 500 and answer["error"]
    assert 50 < answered < 1000


@pytest.mark.long
def test_load_loses_nothing_and_compiles_nothing(server):
    shapes = [(b, s) for b in range(1, 5) for s in range(1, 9)]
    expected = {(shape, k): reference(ids(*shape, seed=k)) for shape in shapes for k in range(4)}
    cases = list(expected)
    before = {
        name: server.metric(f"polyshape_{name}")
        for name in ("compiles_total", "requests_total", "batch_requests_count")
    }

    def client(first):
        with contextlib.closing(server.connect()) as connection:
            for i in range(first, 5000, 16):
                shape, k = case = cases[i * 7 % len(cases)]
                x = ids(1, 9) if i % 11 == 0 else ids(*shape, seed=k)
                connection.request(
                    "POST", INFER, "{" if i % 37 == 0 else json.dumps(message(x) | {"id": str(i)})
                )
                response = connection.getresponse()
                answer = json.loads(response.read())
                if i % 11 == 0 or i % 37 == 0:
                    assert response.status == 400 and answer["error"]
                else:
                    assert answer["id"] == str(i)
                    assert_same(arrays(answer), expected[case])

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(16)))
    compiles, requests, batches = (server.metric(f"polyshape_{n}") - v for n, v in before.items())
    assert (compiles, requests) == (0, 5000) and batches < 4800


# Holds up the warm-up and each batch until a line arrives on standard input.
GATED = """
import sys
from polyshape.runtime import warmup
from polyshape.runtime.batching import mapping
def gate(owner, name):
    original = getattr(owner, name)
    def gated(*args):
        print("waiting", file=sys.stderr, flush=True)
        sys.stdin.readline()
        return original(*args)
    setattr(owner, name, gated)
gate(warmup, "compile_all")
gate(mapping.Mapper, "run")
"""


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.long
def test_readiness_a_full_queue_and_draining(encoder_file):
    flags = "--max_queue=2", "--max_batch=2", "--buckets=8"
    with (
        concurrent.futures.ThreadPoolExecutor(3) as pool,
        serve(encoder_file, *flags, prelude=GATED, ready=False) as server,
    ):
        server.until("waiting")
        assert server.request("/v2/health/live")[0] == 200
        assert server.request("/v2/health/ready")[0] == 400
        assert server.request(INFER, message(X))[0] == 503
        print(file=server.process.stdin, flush=True)
        server.until("Ready")
        assert server.request("/v2/health/ready")[0] == 200

        calls = [ids(1, n) for n in (3, 4, 5)]
        answers = [pool.submit(server.request, INFER, message(calls[0]))]
        server.until("waiting")
        answers += [pool.submit(server.request, INFER, message(x)) for x in calls[1:]]
        eventually(lambda: server.metric("polyshape_queued_requests") == 2)
        assert server.request(INFER, message(X)) == (503, {"error": "The queue is full."})

        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: refuses_connections(server.port))
        server.process.stdin.close()
        assert_same([arrays(a.result()[1]) for a in answers], [reference(x) for x in calls])
        assert server.process.wait(60) == 0


@pytest.mark.long
def test_a_deadline_and_a_stuck_model(encoder_file):
    def status(probe):
        return server.request(f"/v2/health/{probe}")[0]

    flags = "--timeout=0.5", "--max_batch=1", "--buckets=8"
    prelude = GATED.replace('gate(warmup, "compile_all")', "")
    with serve(encoder_file, *flags, prelude=prelude) as server:
        code, answer = server.request(INFER, message(X))
        assert code == 504 and "within 0.5 seconds" in answer["error"]
        eventually(lambda: status("ready") == 400)
        code, answer = server.request(INFER, message(X))
        assert code == 503 and "stuck" in answer["error"]
        eventually(lambda: status("live") == 400)

        print(file=server.process.stdin, flush=True)
        eventually(lambda: status("ready") == 200)
        assert status("live") == 200
        assert server.metric("polyshape_hits_total") == 0  # What nobody waited for did not run.

        assert server.request(INFER, message(X))[0] == 504
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


@pytest.mark.long
def test_small_requests_for_much_work_are_refused_by_default(tmp_path):
    def quadratic(x):
        return jax.lax.scan(lambda c, v: (c, jnp.sin(x * v).sum()), 0, x)[1]

    axes = ({0: "b", 1: ps.Dim("s", min=0, max=8)},)
    ps.export(lambda x: x.sum(1), floats(2, 5), dynamic_axes=axes).save(tmp_path / "rows")
    ps.export(quadratic, floats(5), dynamic_axes=("n",)).save(tmp_path / "scan")
    for name, fn, shape, small, option in [
        ("rows", lambda x: x.sum(1), (20_000_000, 0), floats(70, 3), "max_rows"),
        ("scan", quadratic, (1_000_000,), floats(7), "max_size"),
    ]:
        with serve(tmp_path / name, "--max_batch=2") as server:
            route = f"/v2/models/{name}/infer"
            body = gzip.compress(json.dumps(message(np.zeros(shape, int), "x", "FP32")).encode())
            status, answer = server.request(route, body, {"Content-Encoding": "gzip"})
            assert len(body) < 4000 and status == 400 and option in answer["error"]
            answer = server.request(route, message(small, "x", "FP32"))[1]
            assert_same(arrays(answer)["output"], jax.jit(fn)(small))


def test_trees_keys_scalars_and_an_awkward_name(tmp_path):
    def fn(batch, key, scale, mode="sum"):
        noise = jax.random.normal(key, batch["x"].shape)
        return jnp.where(batch["on"], batch["x"] * scale, noise), {"total": [batch["x"].sum()]}

    args = {"x": floats(3), "on": np.array([True, False, True])}, jax.random.key(5), 2.0, "sum"
    name = 'a"b\\c\nd é'
    ps.export(fn, *args, dynamic_axes={"batch": "n"}).save(tmp_path / f"{name}.polyshape")
    with serve(tmp_path / f"{name}.polyshape") as server:
        tensors = [
            (args[0]["x"].astype(np.float64), "batch.x", "FP64"),
            (args[0]["on"], "batch.on", "BOOL"),
            (np.asarray(jax.random.key_data(args[1])), "key", "UINT32"),
            (np.float32(2), "scale", "FP32"),
        ]
        body = {"inputs": [message(*tensor)["inputs"][0] for tensor in tensors]}
        status, answer = server.request("/v2/models/a%22b%5Cc%0Ad%20%C3%A9/infer", body)
        expected = fn(*args)
        assert status == 200 and answer["model_name"] == name
        assert_same(arrays(answer), {"0": expected[0], "1.total.0": expected[1]["total"][0]})
        families = text_string_to_metric_families(server.request("/metrics")[1].decode())
        assert {s.labels["model"] for family in families for s in family.samples} == {name}


def test_an_int_as_a_dimension_and_a_check_that_fails_in_a_batch(tmp_path):
    axes, buckets = {"x": "n", "k": "g"}, {"n": [8]}
    ps.export(golden.roots, floats(2), 2, dynamic_axes=axes, buckets=buckets).save(tmp_path / "m")

    def infer(x, k, datatype="INT32"):
        tensors = message(x, "x", "FP32"), message(np.array(k), "k", datatype)
        return server.request("/v2/models/m/infer", {"inputs": [t["inputs"][0] for t in tensors]})

    with (
        concurrent.futures.ThreadPoolExecutor(5) as pool,
        serve(tmp_path / "m", "--max_size=9000", prelude=GATED) as server,
    ):
        inputs = server.request("/v2/models/m")[1]["inputs"]
        assert inputs[1] == {"name": "k", "datatype": "INT32", "shape": []}
        calls = [
            (floats(3), 4),
            (floats(4), 3),
            (floats(4) - 20, 4),
            (floats(3), 4),
            (floats(4), 4),
        ]
        answers = [pool.submit(infer, *calls[0])]
        server.until("waiting")
        answers += [pool.submit(infer, *call) for call in calls[1:]]
        eventually(lambda: server.metric("polyshape_queued_requests") == 4)
        server.process.stdin.close()
        status, answer = answers.pop(2).result()
        assert status == 400 and "at golden.py:" in answer["error"]
        del calls[2]
        expected = [{"output": golden.roots(*call)} for call in calls]
        assert_same([arrays(a.result()[1]) for a in answers], expected)
        assert server.metric("polyshape_batch_requests_count") == 2
        assert server.metric("polyshape_compiles_total") == 2

        assert infer(floats(3), 3, "INT64")[0] == 200
        for k, datatype, cause in [
            (-1, "INT32", "from 0 to"),
            (0, "INT32", "at least 1"),
            (9001, "INT32", "sizes up to 9000"),
            ([3], "INT32", "must be an int"),
            (3.0, "FP32", "must have dtype int32"),
            (True, "BOOL", "must have dtype int32"),
        ]:
            status, answer = infer(floats(3), k, datatype)
            assert status == 400 and cause in answer["error"]
