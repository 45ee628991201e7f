"""The examples with real weights. `make test-models` runs these."""

import itertools

import jax
import numpy as np
import pytest

import polyshape as ps
from benchmarks import peers, serving
from examples.gpt2 import generate
from examples.gpt2 import model as gpt2
from examples.minilm import model as minilm
from examples.resnet import run as resnet
from tests.harness import count_compiles, run_python

pytestmark = pytest.mark.download


def test_minilm_matches_onnx_runtime_and_jit_on_the_whole_stream(tmp_path, monkeypatch):
    path = tmp_path / "minilm.polyshape"
    run_python("-m", "examples.minilm.export", "--out", path)
    assert "closest" in run_python("-m", "examples.minilm.embed", "--model", path)
    model, requests = (
        ps.load(path, buckets=ps.buckets.power_of_two(), promote=False),
        serving.stream(),
    )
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


def test_greedy_decoding_gives_the_unpadded_functions_tokens(tmp_path):
    path, prompt = tmp_path / "gpt2.polyshape", np.int32([[464, 2106, 286, 262, 17050, 2540]])
    run_python("-m", "examples.gpt2.export", "--out", path)
    assert "3 tokens" in run_python("-m", "examples.gpt2.generate", "--model", path, "--tokens", 3)
    prefill, decode = (ps.load(path, method=name) for name in ("prefill", "decode"))
    steps = generate.greedy(decode, *prefill.padded(prompt))
    tokens = [token for token, _ in itertools.islice(steps, 255)]
    last, cache = next(steps)
    tokens.append(last)
    assert prefill.stats.compiles + decode.stats.compiles <= 8

    params = jax.device_put(gpt2.load_params())
    logits, theirs = jax.jit(gpt2.prefill)(params, prompt)
    for i, token in enumerate(tokens):
        assert np.argmax(np.asarray(logits)) == token
        if i < 255:
            logits, theirs = jax.jit(gpt2.decode)(params, np.int32([[token]]), theirs)
            jax.clear_caches()

    shorter = generate.forget(cache, 3)
    assert shorter[0][0].data is cache[0][0].data
    assert np.argmax(decode.padded(np.int32([[tokens[-4]]]), shorter)[0]) == tokens[-3]
