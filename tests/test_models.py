"""The examples with real weights. `make test-models` runs these."""

import jax
import numpy as np
import pytest

import polyshape as ps
from benchmarks import peers, serving
from examples.minilm import model as minilm
from examples.resnet import run as resnet
from tests.harness import count_compiles, run_python

pytestmark = pytest.mark.download


def test_minilm_matches_onnx_runtime_and_jit_on_the_whole_stream(tmp_path, monkeypatch):
    path = tmp_path / "minilm.polyshape"
    run_python("-m", "examples.minilm.export", "--out", path)
    assert "closest" in run_python("-m", "examples.minilm.embed", "--model", path)
    model, requests = ps.load(path), serving.stream()
    with count_compiles() as seen:
        results = [model(ids) for ids in requests]
    assert len(seen) == len({tuple(map(ps.buckets.power_of_two(), ids.shape)) for ids in requests})
    onnx, jitted = peers.onnx_runtime(""), peers.per_shape_jit("")
    for ids, result in zip(requests, results, strict=True):
        np.testing.assert_allclose(result, onnx(ids), rtol=0, atol=1e-5)
        np.testing.assert_allclose(result, jitted(ids), rtol=0, atol=1e-5)

    monkeypatch.setattr("jax._src.interpreters.mlir.refine_polymorphic_shapes", None)
    ids = requests[0]
    expected = jax.jit(minilm.embed)(minilm.load_params(), ids)
    np.testing.assert_allclose(
        model.specialize(**model.bind(ids))(ids), expected, rtol=0, atol=1e-5
    )


def test_resnet_matches_jit_at_odd_and_even_sizes():
    assert resnet.main() == 0
