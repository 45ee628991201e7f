"""Random convolutions and poolings in the kernels, against `jax.jit`.

The data are small whole numbers, so any difference is a wrong term and never rounding.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import polyshape as ps
from tests.harness import assert_same, kernels_for_anything
from tests.kernels.schedules import left_to_xla, schedules, whole

WINDOWED = ("conv_general_dilated", "reduce_window_sum", "reduce_window_max", "reduce_window_min")
BUCKET = 24


def _padding(rng, rank, may_be_named):
    if may_be_named and rng.random() < 0.5:
        return str(rng.choice(["SAME", "VALID", "SAME_LOWER"]))
    return rng.integers(-1, 4, (rank, 2)).tolist()


def _convolution(rng, rank, layout, channels, dtype):
    """A layer, its weights, and its channels."""
    groups = int(rng.choice([g for g in (1, 1, 1, 2, 4, channels) if channels % g == 0]))
    outputs = groups * int(rng.choice([1, 2, 16, 17] if groups > 1 else [1, 5, 16, 40, 80]))
    taps, strides, dilation = (
        rng.choice(each, rank).tolist() for each in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    spread = rng.choice([1, 2, 3], rank).tolist() if rng.random() < 0.25 else None
    padding, flips = _padding(rng, rank, spread is None), rng.random() < 0.2
    order = "".join(rng.permutation([*"OI", *"XYZ"[:rank]]))
    sizes = dict(zip("OIXYZ", [outputs, channels // groups, *taps], strict=False))
    stored = rng.choice([np.float32, dtype, np.int8])
    w = whole(*(sizes[axis] for axis in order), dtype=stored, most=1, seed=rng.integers(99))
    bias = whole(*(outputs if axis == "C" else 1 for axis in layout), dtype=dtype)

    def layer(x, w):
        w = jnp.asarray(w).astype(dtype) * (2 if stored == np.int8 else 1)
        w = jnp.flip(w, order.index("X")) if flips else w
        y = lax.conv_general_dilated(
            x, w, strides, padding, spread, dilation, (layout, order, layout), groups
        )
        return jnp.clip(y + bias, -4, 6)

    return layer, w, outputs


def _pooling(rng, rank, layout, channels, dtype):
    op, neutral = [(lax.add, 0.0), (lax.max, -np.inf), (lax.min, np.inf)][rng.integers(3)]
    taps, strides, dilation = (
        dict(zip("XYZ", rng.choice([1, 2, 3], rank).tolist(), strict=False)) for _ in range(3)
    )
    pads = dict(zip("XYZ", rng.integers(0, 3, (rank, 2)).tolist(), strict=False))
    padding = "SAME" if rng.random() < 0.4 else [pads.get(axis, (0, 0)) for axis in layout]
    taps["X"] += 1
    taps, strides, dilation = (
        [each.get(axis, 1) for axis in layout] for each in (taps, strides, dilation)
    )

    def layer(x, _):
        y = lax.reduce_window(
            x, np.array(neutral, dtype), op, taps, strides, padding, None, dilation
        )
        return jnp.clip(y, -4, 6)

    return layer, None, channels


def _run(layers, weights, x):
    for layer, w in zip(layers, weights, strict=True):
        x = layer(x, w)
    return x


def check_windows(seed):
    rng = np.random.default_rng(seed)
    rank, dtype = (
        rng.choice([1, 2, 2, 3], p=[0.35, 0.3, 0.3, 0.05]),
        rng.choice([np.float32, np.float32, jnp.bfloat16]),
    )
    spatial = "XYZ"[:rank]
    layout = str(rng.choice([f"N{spatial}C", f"NC{spatial}"]))
    first = channels = int(rng.choice([1, 3, 4, 16, 24, 72]))
    layers, weights = [], []
    for i in range(2 if rank < 3 else 1):
        make = _pooling if i and channels > 1 and rng.random() < 0.4 else _convolution
        layer, w, channels = make(rng, rank, layout, channels, dtype)
        layers.append(layer)
        weights.append(w)
    fn, calls = functools.partial(_run, layers), []
    for most in (BUCKET, BUCKET, 12, 7):
        sizes = {"N": rng.integers(1, 3), "C": first} | dict(
            zip(spatial, rng.integers(most - 4, most + 1, rank), strict=True)
        )
        calls.append(whole(*(sizes[axis] for axis in layout), dtype=dtype))
    axes = ([i for i, axis in enumerate(layout) if axis != "C"],)
    with kernels_for_anything(), schedules() as made:
        if seed % 2:
            model = ps.export(fn, calls[0], dynamic_axes=axes, params=weights, buckets=[2, BUCKET])
        else:
            jitted = ps.jit(fn, dynamic_axes=(None, *axes), buckets=[2, BUCKET])
            model = functools.partial(jitted, jax.device_put(weights))
        for x in calls:
            try:
                expected = jax.jit(fn)(weights, x)
            except ValueError as error:
                assert "negative padding" in str(error)
                continue
            assert_same(model(x), expected)
    return [
        eqn for each in made if each for eqn in left_to_xla(each) if eqn.primitive.name in WINDOWED
    ]
