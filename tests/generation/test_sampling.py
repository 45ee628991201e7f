"""A request's choice of tokens, beside the distribution that its options define."""

import jax
import numpy as np
import pytest

import polyshape as ps
from polyshape.generation import sampling
from polyshape.generation.sampling import Rows, Sampler, Sampling

CHANCES = np.array([0.1, 0.4, 0.0, 0.05, 0.25, 0.2])


@pytest.fixture(autouse=True, params=["numpy", "compiled"])
def _where(request, monkeypatch):
    monkeypatch.setattr(sampling, "is_on_host", lambda _: request.param == "numpy")


def sampler(prompt=(), **options):
    given = {"max_tokens": 1, "seed": 0, "stop_tokens": (), **options}
    made = Sampler(Sampling.of(given), prompt)
    return lambda logits: made(Rows(jax.device_put(logits), 0, len(logits), len(logits)))[0]


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"presence_penalty": 2}, [0, 1, 0, 0]),
        ({"frequency_penalty": 2}, [0, 1, 0, 1]),
        ({"repetition_penalty": 4, "prompt": [0]}, [1, 0, 0, 0]),
        ({"logit_bias": {np.int32(2): 9, 7: 99}}, [2, 2, 2, 2]),
        ({"logit_bias": {0: -np.inf}}, [1, 1, 1, 1]),
    ],
)
def test_penalties(options, tokens):
    draw = sampler(**options)
    assert [draw(np.float32([4, 3, -1])) for _ in tokens] == tokens


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 3}, [0, 0.4, 0, 0, 0.25, 0.2]),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.6}, [0, 0.4, 0, 0, 0.25, 0]),
        ({"top_p": 0.7, "top_k": 3}, [0, 0.4, 0, 0, 0.25, 0]),
        ({"min_p": 0.4}, [0, 0.4, 0, 0, 0.25, 0.2]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0, 0]),
    ],
)
def test_the_distribution(options, weights):
    with np.errstate(divide="ignore"):
        draw, logits = sampler(**options), np.log(CHANCES, dtype=np.float32) + 100
    shares = np.bincount([draw(logits) for _ in range(2000)], minlength=6) / 2000
    expected = np.divide(weights, np.sum(weights))
    assert ((shares > 0) == (expected > 0)).all()
    np.testing.assert_allclose(shares, expected, atol=0.04)


def test_options_may_be_numpy_scalars_and_any_seed():
    plain = sampler(temperature=2, top_k=3, seed=2**64 - 1)
    other = sampler(temperature=np.float32(2), top_k=np.int64(3), seed=-1, stop_tokens=np.arange(2))
    assert [plain(CHANCES) for _ in range(20)] == [other(CHANCES) for _ in range(20)]


def test_top_p_in_a_large_flat_vocabulary():
    draw, logits = sampler(top_p=0.5), -np.arange(3000, dtype=np.float32) * 1e-6
    assert 1400 < max(draw(logits) for _ in range(100)) < 1500


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": 10**400},
        {"top_k": 0},
        {"top_p": 0},
        {"top_p": 1.5},
        {"min_p": 2},
        {"logprobs": 21},
        {"logit_bias": {1: float("nan")}},
        {"repetition_penalty": 0},
        {"seed": 1.5},
        {"max_tokens": -1},
        {"stop_tokens": 2},
        {"stop_tokens": np.array(2)},
        {"stop_tokens": ["."]},
    ],
)
def test_bad_options(options):
    with pytest.raises(
        ps.SpecError, match=next(iter(options)).replace("stop_tokens", "stop.token")
    ):
        sampler(**options)
