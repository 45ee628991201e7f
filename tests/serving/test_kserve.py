"""The server, with KServe's own client. `make test-kserve` runs this."""

import asyncio

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from tests.serving.client import serve

pytestmark = pytest.mark.kserve
X = np.array([[1, 0, -1], [2, 3, 4]], np.float32)


def logs(x):
    return {"log": jnp.log(x), "inverse": 1 / x, "positive": x > 0}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("kserve") / "logs.polyshape"
    ps.export(logs, X, dynamic_axes=("b, n",), buckets=[4]).save(path)
    return path


@pytest.fixture(scope="module")
def server(path):
    with serve(path, "--max_batch=1") as running:
        yield running


def ask(server, method, *args):
    import kserve

    async def call():
        async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
            return await getattr(client, method)(f"http://{server.address}", *args)

    return asyncio.run(call())


def check(server, x, binary=False, **parameters):
    import kserve

    tensor = kserve.InferInput("x", list(x.shape), "FP32")
    tensor.set_data_from_numpy(x, binary)
    request = kserve.InferRequest("logs", [tensor], "7", parameters=parameters)
    response = ask(server, "infer", request, "logs")
    assert response.id == "7"
    for name, expected in jax.jit(logs)(x).items():
        found = response.get_output_by_name(name).as_numpy()
        np.testing.assert_allclose(found, np.asarray(expected), rtol=1e-6, strict=True)


def test_health(server):
    assert ask(server, "is_server_live") and ask(server, "is_server_ready")
    assert ask(server, "is_model_ready", "logs") and not ask(server, "is_model_ready", "other")


@pytest.mark.parametrize("binary", [False, True])
def test_results(server, binary):
    check(server, X + 2, binary)
    check(server, X, binary, non_finite="string")
    check(server, X, binary, binary_data_output=True)


def test_the_flag_needs_no_change_to_a_client(path):
    with serve(path, "--max_batch=1", "--non_finite=string") as server:
        check(server, X)


def test_an_error_reaches_the_caller(server):
    import httpx

    with pytest.raises(httpx.HTTPStatusError, match="n must be at most 4"):
        check(server, np.ones((1, 5), np.float32))
