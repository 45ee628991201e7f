"""The rule for cuDNN's attention, with a stand-in for cuDNN."""

import functools
import re

import jax
import numpy as np
import pytest

import polyshape as ps
from polyshape._model import method_of
from tests.gpu import cudnn
from tests.harness import assert_same, check, floats, strategies

CALLS = [cudnn.arguments(*sizes) for sizes in ((3, 6, 10), (1, 2, 4))]
# float16 has 11 bits.
TOLERANCE = 4e-3


@pytest.fixture(autouse=True)
def has_cudnn():
    with cudnn.installed():
        yield


def tiers(names, first):
    return [pytest.param(name, marks=() if name == first else pytest.mark.long) for name in names]


@pytest.mark.parametrize("way", tiers(cudnn.WAYS, "bias"))
def test_values_and_gradients(way):
    fn = functools.partial(cudnn.with_gradient, way=way)
    ours = ps.jit(fn, dynamic_axes=cudnn.AXES, buckets=[8], strict=True)
    check(ours, fn, CALLS, 1, TOLERANCE)
    by_xla = jax.jit(functools.partial(cudnn.attend, way=way, implementation="xla"))
    assert_same(ours(*CALLS[0])[0], by_xla(*CALLS[0]), TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize("way", ["causal", "bias"])
def test_each_lane_has_its_own_lengths(way):
    fn = functools.partial(cudnn.with_gradient, way=way)
    model = ps.export(fn, *CALLS[0], dynamic_axes=cudnn.AXES, buckets=[8], strict=True)
    expected = [jax.jit(fn)(*call) for call in CALLS]
    assert_same(model.map(CALLS), expected, TOLERANCE)
    assert model.stats.compiles == 1


@pytest.mark.long
def test_a_ragged_batch():
    def loss(scale, x):
        return cudnn.attend(x[None] * scale, x[None, :, :2], "causal").mean()

    def total(scale, batch):
        return ps.vmap(loss, in_axes=(None, 0))(scale, batch).sum()

    examples, scale = [floats(n, 4, 8) for n in (6, 2, 8)], np.float32(0.5)
    each = [jax.jit(jax.value_and_grad(loss))(scale, x) for x in examples]
    actual = jax.jit(jax.value_and_grad(total))(scale, ps.stack(examples, {0: "n"}))
    assert_same(list(actual), list(np.sum(each, 0)), TOLERANCE)


@pytest.mark.filterwarnings("ignore:.*no promise of stability")
def test_the_cuda_module_has_the_lengths_and_the_buckets_shape():
    fn = functools.partial(cudnn.with_gradient, way="causal")
    options = {"dynamic_axes": ("batch, t, 4, 8", "batch, s, 2, 8"), "platforms": ["cuda"]}
    model = ps.export(fn, *CALLS[0], **options, strict=True)
    assert set(strategies(model).values()) == {"padded"}
    instance = method_of(model).runner.decide({"batch": 3, "t": 18, "s": 34}).instance

    def calls(text):
        lines = (line for line in text.splitlines() if "__cudnn$" in line)
        return [re.sub(r"%[\w#:]+| loc\(.*", "", line) for line in lines]

    def by_hand(q, k, lengths):
        def attend(q, k, v):
            given = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
            return jax.nn.dot_product_attention(
                q, k, v, is_causal=True, implementation="cudnn", **given
            )

        return jax.vjp(attend, q, k, k)[1](q)

    q, k = (x.astype(np.float16) for x in cudnn.arguments(4, 32, 64))
    traced = jax.jit(by_hand).trace(q, k, np.ones(4, np.int32))
    expected = calls(traced.lower(lowering_platforms=("cuda",)).as_text())
    assert len(expected) == 2
    assert calls(instance.program.body.text(instance.capacities, "cuda")) == expected


def test_dropout_is_not_padded():
    def fn(x):
        return cudnn.fused.dot_product_attention(x, x, x, dropout_rate=0.5)

    x = floats(2, 6, 4, 8).astype(np.float16)
    with pytest.raises(ps.Error, match="dropout mask that depends on the shape"):
        ps.jit(fn, dynamic_axes=([1],), strict=True)(x)
