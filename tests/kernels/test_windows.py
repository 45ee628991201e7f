"""Convolutions and poolings in the kernels."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from tests.harness import assert_same, check, floats, kernels_for_anything
from tests.kernels.schedules import left_to_xla, schedules, variant_of, whole
from tests.programs import fuzz_windows

LAST = ("NHWC", "HWIO", "NHWC")


def conv(x, w, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=LAST, **options)


def residual(p, x):
    y = jax.nn.relu((conv(x, p[0], (2, 2)) - p[2]) * p[2] + p[2])
    return nn.max_pool(jax.nn.relu6(conv(y, p[1]) + y), (3, 3), (2, 2), "SAME")


def channels_first(p, x):
    y = lax.conv(jnp.moveaxis(x, 3, 1), p[0].transpose(3, 2, 0, 1), (1, 1), "SAME")
    y = jax.nn.relu(y - y.sum((2, 3), keepdims=True) / 1024)
    return lax.conv(jnp.minimum(y, 1), p[1].transpose(3, 2, 1, 0), (2, 1), "SAME").max(1)


def padded_by_hand(p, x):
    return conv(jnp.pad(x, ((0, 0), (2, 0), (1, 3), (0, 0))), p[0], (2, 1), "VALID")


def padded_with_ones(p, x):
    return conv(jnp.pad(x, ((0, 0), (2, 0), (1, 3), (0, 0)), constant_values=1), p[0])


def transposed(p, x):
    return lax.conv_transpose(conv(x, p[0]), p[1], (2, 2), "SAME", transpose_kernel=True)


def depthwise(p, x):
    return conv(conv(x, p[0]), p[1][:, :, :1], (2, 2), feature_group_count=24)


def upsampled(p, x):
    y = jnp.repeat(jnp.repeat(conv(x, p[0]), 2, 1), 3, 2)
    return conv(y, p[1], (3, 2))


def input_gradient(p, x):
    return jax.grad(lambda x: jnp.abs(conv(conv(x, p[0], (2, 2)), p[1])).sum())(x)


# The function, the ops that stay with XLA among those that matter, and how many weights are packed.
MODELS = {
    "a residual block": (residual, set(), 2),
    "channels first": (channels_first, set(), 2),
    "padded by hand": (padded_by_hand, set(), 1),
    "padded with ones": (padded_with_ones, {"pad"}, 1),
    "transposed": (transposed, set(), 2),
    "depthwise": (depthwise, set(), 1),
    "upsampled": (upsampled, set(), 2),
    "the input's gradient": (input_gradient, set(), 0),
}
PARAMS = [whole(3, 3, 3, 24, most=1), whole(3, 2, 24, 24, most=1), whole(24)]
CALLS = [(whole(1, 1, 1, 3),), (whole(2, 9, 16, 3),), (whole(1, 16, 7, 3),)]
AXES = {"dynamic_axes": ("b, h, w, 3",), "buckets": {"b": [2], "h": [16], "w": [16]}}


@pytest.mark.parametrize("name", MODELS)
def test_what_the_kernels_take(name, reloaded):
    fn, expected, packed = MODELS[name]
    with kernels_for_anything(), schedules() as made:
        model = ps.export(fn, *CALLS[1], params=PARAMS, **AXES)
    left = {eqn.primitive.name for eqn in left_to_xla(made[0])}
    assert left & {*fuzz_windows.WINDOWED, "pad", "rev", "reduce_sum"} == expected
    assert len(variant_of(model).packed) == packed
    model = reloaded(model)
    check(model, functools.partial(fn, PARAMS), CALLS, compiles=1)
    if fn is residual:
        assert_same(model.map(CALLS), [model(*call) for call in CALLS])


def test_nan_and_infinities_reach_only_their_own_windows():
    x = whole(2, 16, 15, 3)
    x[0, 0, 0, 0], x[0, 9, 14, 1], x[1, 15, 7, 2] = np.nan, np.inf, -np.inf

    def fn(x):
        return [layer(PARAMS, x) for layer in (residual, transposed, depthwise)]

    with kernels_for_anything():
        check(ps.jit(fn, **AXES), fn, [(x,)], compiles=1)


def test_a_training_step():
    step = jax.grad(lambda p, x: residual(p, x).sum() + depthwise(p, x).sum())
    jitted = ps.jit(step, dynamic_axes=(None, *AXES["dynamic_axes"]), buckets=AXES["buckets"])
    with kernels_for_anything():
        check(jitted, step, [(PARAMS, *call) for call in CALLS[1:]], compiles=1)


def test_sound_of_any_length_gets_the_kernels_and_few_buckets_by_default():
    def fn(p, x):
        for w, stride in zip(p, (16, 8), strict=True):
            x = jnp.tanh(lax.conv(x, w, (stride,), "VALID"))
        return x.mean(-1)

    params = [floats(256, 1, 32) / 32, floats(256, 256, 8) / 2048]
    model = ps.export(fn, floats(1, 1, 999), dynamic_axes=([2],), params=params)
    calls = [(floats(1, 1, n),) for n in (9000, 17000, 31000)]
    check(model, functools.partial(fn, params), calls, compiles=1)
    assert model.explain().kernel_share > 0.99


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.long) for n in (3, 5, 7))])
def test_random_windows_from_an_export(seed):
    assert not fuzz_windows.check_windows(seed)
