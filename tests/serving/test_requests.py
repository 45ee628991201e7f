"""The server's parts, with no socket: messages, limits, and giving up on a request."""

import asyncio
import json
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import tritonclient.http as triton

import polyshape as ps
from polyshape._model import method_of
from polyshape.inputs import integers
from polyshape.runtime.batching.mapping import Mapper
from polyshape.serving import tensors
from polyshape.serving.app import Server
from polyshape.serving.batcher import Batcher
from polyshape.serving.limits import Limits, ServerOptions
from polyshape.serving.protocol import Codec
from tests.harness import assert_same, encode, floats, ids
from tests.serving.client import message


def package(fn, *args, axes):
    return method_of(ps.export(fn, *args, dynamic_axes=axes)).package


@pytest.fixture(scope="module")
def pairs():
    return package(lambda x: x - x.mean(0), floats(3, 2), axes=([0],))


@pytest.mark.parametrize(
    ("default", "asked", "quoted"),
    [("literal", None, 0), ("literal", "string", 1), ("string", None, 1), ("string", "literal", 0)],
)
def test_nan_and_infinities(pairs, default, asked, quoted):
    codec = Codec("NaN", pairs, default)
    data = ["NaN", "-Infinity", np.inf, 0.1]
    body = message(floats(2, 2), "x", "FP32", data=data) | {"parameters": {"non_finite": asked}}
    request = codec.decode(json.dumps(body | {"id": "Infinity"}).encode(), None)
    x = np.array([[np.nan, -np.inf], [np.inf, 0.1]], np.float32)
    np.testing.assert_array_equal(request.arrays[0], x, strict=True)

    x = np.tile(x, (5000, 1))
    text, _ = codec.encode(request, {"output": x})
    bare = []
    answer = json.loads(text, parse_constant=bare.append)
    assert len(bare) == (0 if quoted else 15_000)
    assert (answer["id"], answer["model_name"]) == ("Infinity", "NaN")
    result = triton.InferenceServerClient.parse_response_body(text)
    np.testing.assert_array_equal(result.as_numpy("output"), x, strict=True)


def test_raw_requests(pairs):
    x = floats(3, 2)
    assert_same(Codec("m", pairs, "literal").decode(x.tobytes(), "0").arrays, [x])
    for other, cause in [
        (package(lambda x: x.sum(), x, axes=("h, w",)), "cannot tell the sizes"),
        (package(jnp.add, x, x, axes=("n, _", "n, _")), "one input, not 2"),
    ]:
        with pytest.raises(ps.ShapeError, match=cause):
            Codec("m", other, "literal").decode(x.tobytes(), "0")


def test_limits_on_rows_and_sizes():
    def check(limits, *shape):
        limits.check([np.broadcast_to(np.float32(0), shape)])

    free = package(lambda x: x.sum(1), floats(2, 3), axes=({0: "b", 1: ps.Dim("s", min=0)},))
    limits = Limits(free, ServerOptions())
    check(limits, 65536, 65536)
    with pytest.raises(ps.ShapeError, match=r"(?s)b is 20000000 \(b is axis 0 of x\).*max_rows"):
        check(limits, 20_000_000, 0)
    with pytest.raises(ps.ShapeError, match=r"(?s)s is 65537.*max_size"):
        check(limits, 1, 65537)
    check(Limits(free, ServerOptions(max_size=10**6, max_rows=10**5)), 10**5, 10**6)

    bounded = package(jnp.sum, floats(3), axes=({0: ps.Dim("n", max=10**6)},))
    check(Limits(bounded, ServerOptions()), 10**6)
    with pytest.raises(ps.ShapeError, match=r"up to 10\b"):
        check(Limits(bounded, ServerOptions(max_size=10)), 11)


def test_a_long_request_is_refused_before_its_numbers_are_read(monkeypatch):
    cut = package(lambda x, k: x[:k], floats(3, 2), 2, axes={"x": "n, 2", "k": "k"})
    codec, check = Codec("m", cut, "literal"), Limits(cut, ServerOptions(max_size=20_000)).check

    def decode(x, data):
        inputs = message(x, "x", "FP32", data=data)["inputs"] + message(np.int32(2), "k")["inputs"]
        return codec.decode(json.dumps({"inputs": inputs}).encode(), None, check).arrays[0]

    x = floats(20_000, 2)
    for data in (x.tolist(), x.ravel().tolist()):
        np.testing.assert_array_equal(decode(x, data), x, strict=True)
    with pytest.raises(ps.ShapeError, match="not rectangular"):
        decode(x, [[0, 0]] * 2**14 + [0] * 99)
    read, from_json = [], tensors.from_json
    monkeypatch.setattr(tensors, "from_json", lambda *a: read.append(a[-1]) or from_json(*a))
    with pytest.raises(ps.ShapeError, match="n is 20001"):
        decode(floats(20_001, 2), [0] * 40_002)
    assert read == ["k"]


def test_limits_on_ints_and_results():
    def check(limits, *sizes):
        limits.check([integers.carrier(size, "k") for size in sizes])

    grid = package(lambda h, w: jnp.ones((h, w)), 2, 3, axes={"h": "h", "w": "w"})
    limits = Limits(grid, ServerOptions())
    check(limits, 8192, 8192)
    with pytest.raises(ps.ShapeError, match="w is the argument w"):
        check(limits, 1, 2**31 - 1)
    with pytest.raises(ps.ShapeError, match=r"(?s)6400000000 bytes.*max_result_bytes"):
        check(limits, 40_000, 40_000)
    check(Limits(grid, ServerOptions(max_result_bytes=2**33)), 40_000, 40_000)


@pytest.mark.parametrize(
    "option", ["max_size", "max_rows", "max_result_bytes", "timeout", "non_finite"]
)
def test_a_bad_option_is_named(encoder_file, option):
    with pytest.raises(ps.SpecError, match=option):
        Server(encoder_file, **{option: 0})


def test_a_cancelled_request_stops_and_spares_its_neighbours(encoder_file, monkeypatch):
    method = method_of(ps.load(encoder_file, buckets=[8], promote=False))
    running, proceed, seen = threading.Event(), threading.Event(), []
    run_batch = Mapper._run_batch

    def held(self, instance, runs):
        seen.extend(run.request.arrays[0].shape for run in runs)
        running.set()
        assert proceed.wait(60)
        run_batch(self, instance, runs)

    async def main():
        batcher = Batcher(method, 2, 8, lambda _: None)
        large, small, queued = (
            asyncio.create_task(batcher.submit([x])) for x in (ids(4, 3), ids(1, 4), ids(1, 5))
        )
        assert await asyncio.to_thread(running.wait, 60)
        large.cancel()
        queued.cancel()
        await asyncio.wait([large, queued])
        assert len(batcher) == 0
        proceed.set()
        return await small

    monkeypatch.setattr(Mapper, "_run_batch", held)
    assert_same(asyncio.run(main()), encode(ids(1, 4)))
    assert seen == [(4, 3), (1, 4)]


def test_a_request_with_more_rows_than_any_bucket_can_be_given_up():
    axes = ({0: ps.Dim("b", max=99), 1: "s"},)
    buckets = ps.buckets.joint([{"b": 2, "s": 8}])
    model = ps.export(lambda x: x.sum(1), floats(2, 3), dynamic_axes=axes, buckets=buckets)
    chances, x = [], floats(20, 3)
    ((_, (total,)),) = Mapper(method_of(model), 2, True, lambda: chances.append(1)).run([[x]])
    assert_same(total, x.sum(1))
    assert (len(chances), model.stats.compiles) == (10, 1)


def test_data_that_is_longer_than_its_shape_is_not_converted(pairs, monkeypatch):
    monkeypatch.setattr(tensors, "from_json", None)
    tensor = {"name": "x", "shape": [3, 2], "datatype": "FP32", "data": [0] * 7}
    with pytest.raises(ps.ShapeError, match=r"has the shape \[3, 2\], but its data has \[7\]"):
        Codec("m", pairs, "literal").decode(json.dumps({"inputs": [tensor]}).encode(), None)
