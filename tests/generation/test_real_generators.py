"""`ps.Generator` with real weights. `make test-models` runs these."""

import concurrent.futures
import time

import jax
import numpy as np
import pytest

import polyshape as ps
from examples.gpt2 import model as gpt2
from examples.t5 import model as t5
from tests.harness import run_python

pytestmark = pytest.mark.download
NAMES = "prefill", "decode"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("gpt2", "t5"):
        run_python("-m", f"examples.{name}.export", "--out", folder / name)
    return folder


def prompts(count, longest):
    rng = np.random.default_rng(0)
    return [rng.integers(256, 5000, (1, n), np.int32) for n in rng.integers(1, longest, count)]


def assert_greedy(tokens, prefill, decode, ids):
    """Each token is the likeliest, within rounding, for the sequence run by itself."""
    logits, state = prefill(ids)
    for token in tokens:
        logits = np.asarray(logits)[0]
        assert logits[token] >= logits.max() - 1e-5 * np.abs(logits).max()
        logits, state = decode(np.int32([[token]]), state)


def test_the_examples(files):
    assert "12 tokens" in run_python(
        "-m", "examples.gpt2.batch", "--model", files / "gpt2", "--tokens", 3
    )
    assert "Das Haus ist wunderbar." in run_python(
        "-m", "examples.t5.translate", "--model", files / "t5"
    )


@pytest.mark.parametrize(("name", "code", "compiles"), [("gpt2", gpt2, 9), ("t5", t5, 4)])
def test_64_prompts_that_arrive_at_different_times(files, name, code, compiles):
    prefill, decode = (ps.load(files / name, method=method) for method in NAMES)
    requests = prompts(64, longest=100)

    def run(i):
        time.sleep(i % 7 / 20)
        return list(generator.stream(requests[i], max_tokens=4 + i % 20))

    with (
        ps.Generator(prefill, decode) as generator,
        concurrent.futures.ThreadPoolExecutor(24) as threads,
    ):
        answers = list(threads.map(run, range(64)))
        assert generator.stats.compiles <= compiles
        assert generator.stats.steps < generator.stats.tokens / 4
    assert [len(tokens) for tokens in answers] == [4 + i % 20 for i in range(64)]
    for tokens, ids in zip(answers, requests, strict=True):
        assert_greedy(tokens, prefill.padded, decode.padded, ids)
    # A compile for each token is slow, so only the shortest answers go to per-shape `jax.jit`.
    params = jax.device_put(code.load_params())
    jitted = [jax.tree_util.Partial(jax.jit(getattr(code, method)), params) for method in NAMES]
    for i in (0, 20, 40, 60):
        assert_greedy(answers[i], *jitted, requests[i])
