"""Models whose sizes have long formulas: strides upon strides, crops, pads and joins."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from tests.harness import floats

SPEECH = [(10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2]
WAVES = [(400,), (731,), (1024,), (1300,)]
PICTURES = [(19, 30), (22, 17), (27, 27), (32, 32)]


@dataclasses.dataclass(frozen=True)
class Case:
    """`fn` takes one array, with two features after the dynamic axes, which have these sizes."""

    fn: Callable
    sizes: list[tuple[int, ...]]

    def calls(self):
        return [(floats(*sizes, 2),) for sizes in self.sizes]


CASES = {}


def case(sizes):
    def register(fn):
        CASES[fn.__name__] = Case(fn, sizes)
        return fn

    return register


def _taps(x, width):
    return 0.3 * floats(*[width] * (x.ndim - 1), x.shape[-1], 2) - 0.15


def conv(x, width, stride=1, padding="VALID"):
    axes = "HW"[: x.ndim - 1]
    numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    strides = [stride] * len(axes)
    out = lax.conv_general_dilated(x[None], _taps(x, width), strides, padding, None, None, numbers)
    return jnp.tanh(out[0])


def up(x, width=2, padding="VALID"):
    return lax.conv_transpose(x[None], _taps(x, width), [2] * (x.ndim - 1), padding)[0]


def pool(x, width=2, padding="VALID"):
    window, strides = ((*[n] * (x.ndim - 1), 1) for n in (width, 2))
    return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding)


def gradient(fn):
    return jax.grad(lambda x: jnp.sin(fn(x)).sum())


@case(WAVES)
def seven_convolutions(x):
    for width, stride in SPEECH:
        x = conv(x, width, stride)
    return x


@case(WAVES)
def speech_encoder(x):
    x = jax.nn.standardize(conv(x, *SPEECH[0]), axis=0)
    for width, stride in SPEECH[1:]:
        x = conv(x, width, stride)
    x = x + conv(x, 8, padding=[(4, 4)])[:-1]
    return x + jax.nn.softmax(x @ x.T) @ x


@case(PICTURES)
def pyramid_joined(x):
    levels = [x := conv(x, 3, 2, "SAME") for _ in range(3)]
    tokens = jnp.concatenate([level.reshape(-1, 2) for level in levels])
    return tokens - tokens.mean(0)


@case([(17, 30), (25, 21), (25, 32), (32, 32)])
def unet_that_resizes(x):
    skips = []
    for _ in range(3):
        skips.append(x)
        x = conv(x, 3, 2, "SAME")
    for skip in reversed(skips):
        x = jnp.repeat(jnp.repeat(x, 2, 0), 2, 1)
        x = skip + (x if x.shape == skip.shape else jax.image.resize(x, skip.shape, "linear"))
    return x


@case([(46, 61), (50, 47), (64, 64)])
def valid_stack(x):
    for _ in range(3):
        x = pool(conv(conv(x, 3), 3))
    return x


@case(PICTURES)
def mixed_stack(x):
    x = pool(conv(x, 5, 2), 3, "SAME")
    return pool(conv(conv(x, 3, 2, "SAME"), 2, 4, "SAME"), 3, "SAME")


@case([(33, 61), (50, 47), (64, 64)])
def resnet(x):
    x = pool(conv(x, 7, 2, [(3, 3)] * 2), 3, "SAME")
    for _ in range(3):
        x = conv(x, 1, 2, "SAME") + conv(conv(x, 3, 2, "SAME"), 3, 1, "SAME")
    return x.mean((0, 1))


def _unet(x, padding, join):
    skips = []
    for _ in range(3):
        skips.append(x := conv(x, 3, 1, padding))
        x = pool(x)
    for skip in reversed(skips):
        x = up(x)
        gaps = [a - b for a, b in zip(skip.shape[:2], x.shape[:2], strict=True)]
        x = conv(jnp.concatenate(join(x, skip, gaps), -1), 3, 1, padding)
    return x


@case([(46, 61), (50, 47), (64, 64)])
def unet_that_crops(x):
    def join(x, skip, gaps):
        return x, skip[
            tuple(slice(g // 2, g // 2 + n) for g, n in zip(gaps, x.shape, strict=False))
        ]

    return _unet(x, "VALID", join)


@case(PICTURES)
def unet_that_pads(x):
    def join(x, skip, gaps):
        return jnp.pad(x, [*((gap // 2, gap - gap // 2) for gap in gaps), (0, 0)]), skip

    return _unet(x, "SAME", join)


@case(WAVES)
def transposed(x):
    for _ in range(4):
        x = conv(x, 4, 2)
    for padding in ("VALID", "SAME", "VALID", "SAME"):
        x = up(x, 3, padding)
    return x


@case([(1,), (7,), *WAVES])
def strided_slices(x):
    for _ in range(3):
        x = x[::2][1:-1:3]
    return x


@case([(1,), (7,), *WAVES])
def trimmed(x):
    for i in range(6):
        x = x[1:][-900 + 9 * i :][: 800 - 9 * i][::-1][:-2]
    return x


@case([(1,), (7,), *WAVES])
def rounded_up(x):
    for size in (2, 3, 2, 4, 2):
        count = -(-len(x) // size)
        x = jnp.pad(x, [(0, count * size - len(x)), (0, 0)]).reshape(count, size, 2).mean(1)
    return x


@case([(1,), (7,), *WAVES])
def padded_to_multiples(x):
    for size in (2, 3, 2, 4, 2):
        x = jnp.pad(x, [(0, -len(x) % size), (0, 0)]).reshape(-1, size, 2).mean(1)
    return x


@case([(1,), (7,), *WAVES])
def thirds_dropped(x):
    for _ in range(8):
        x = x[len(x) // 3 :]
    return x


@case([(1, 2), *PICTURES])
def resized_pyramid(x):
    skips = []
    for _ in range(3):
        skips.append(x)
        x = conv(x, 3, 2, "SAME")
    for skip in reversed(skips):
        x = skip + jax.image.resize(x, skip.shape, "linear")
    return x


for _name in list(CASES):
    CASES[f"gradient_of_{_name}"] = Case(gradient(CASES[_name].fn), CASES[_name].sizes)
