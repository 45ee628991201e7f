"""Compiles models for a GPU that need not be here, padded and under `jax.jit` at the bucket's size.

JAX_PLATFORMS=cpu python -m benchmarks.gpu_programs [CARD]

It prints what XLA's optimised programs hold. Nothing runs.
"""

from __future__ import annotations

import collections
import pathlib
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import polyshape as ps
from polyshape._model import method_of
from polyshape.lowering import backend, cards

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%\S+ = (.*?) ([\w-]+)\((.*)$", re.MULTILINE)
_TRANSFERS = {"send", "recv", "infeed", "outfeed", "copy-start"}
WIDTH, HEADS, WORDS = 256, 4, 1024


class Contents(NamedTuple):
    """What an optimised program holds.

    Attributes:
        products: How many there are of each type and precision, and likewise `convolutions`.
        waiting_loops: Those whose count XLA does not know, so that the host waits for each step.
        kernels: The fusions and the calls of libraries.
    """

    products: collections.Counter[tuple[str, str]]
    convolutions: collections.Counter[tuple[str, str]]
    conditionals: int
    loops: int
    waiting_loops: int
    transfers: int
    kernels: int
    scratch: int


def _precision(rest: str) -> str:
    algorithm = re.search(r'algorithm(?:=|":"ALG_)(dot_\w+)', rest, re.IGNORECASE)
    level = re.search(r'operand_precision(?:=\{|":\[")(\w+)', rest)
    return (algorithm or level or [None, "default"])[1].lower()


def contents(compiled: jax.stages.Compiled) -> Contents:
    products: Any = collections.Counter()
    convolutions: Any = collections.Counter()
    ops: Any = collections.Counter()
    for result, op, rest in _INSTRUCTION.findall(compiled.as_text()):
        target = re.search(r'custom_call_target="(.*?)"|$', rest)[1] or ""
        kind = re.search(r"\w+|$", result)[0], _precision(rest)
        if op == "dot" or target.startswith("__cublas"):
            products[kind] += 1
        elif op == "convolution" or target.startswith("__cudnn$conv"):
            convolutions[kind] += 1
        ops[op] += 1
        ops["waiting"] += op == "while" and "known_trip_count" not in rest
        ops["transfer"] += op in _TRANSFERS or "callback" in target or "S(5)" in result
    counts = (ops[name] for name in ("conditional", "while", "waiting", "transfer"))
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return Contents(products, convolutions, *counts, ops["fusion"] + ops["custom-call"], scratch)


def jitted(fn: Callable[..., Any], args: Any, card: str = "h100") -> Any:
    """`jax.jit(fn)`, compiled for arguments of these types."""
    there = jax.sharding.make_single_device_sharding(cards.devices(card)[0])
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), args)
    return backend.compile_lowered(jax.jit(fn, out_shardings=there).lower(*types))


def padded(model: ps.Model, sizes: Mapping[str, int], card: str = "h100", **options: Any) -> Any:
    """What a call of these sizes would run, from a saved file."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := pathlib.Path(folder, "model.polyshape"))
        runner = method_of(ps.load(path, device=card)).runner
    return runner.store.get(runner.decide(sizes, **options).instance).compiled


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def tokens(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def _layer(w: Any, x: Any, remember: Callable[..., Any] = lambda *pair: pair) -> Any:
    y = jax.nn.standardize(x)
    q, k, v = ((y @ w[name]).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2) for name in "qkv")
    k, v = remember(k, v)
    x += (jax.nn.softmax(q @ k.mT / 8) @ v).swapaxes(1, 2).reshape(x.shape) @ w["mix"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"], (k, v)


def transformer(w: Any, ids: Any) -> Any:
    x = w["words"][ids]
    for layer in w["layers"]:
        x, _ = _layer(layer, x)
    return x.mean(1) @ w["words"].T


def decode(w: Any, token: Any, cache: Any) -> Any:
    x, kept = w["words"][token], []
    for layer, past in zip(w["layers"], cache, strict=True):

        def append(*new: Any, past: Any = past) -> Any:
            return [jnp.concatenate(pair, 2) for pair in zip(past, new, strict=True)]

        x, pair = _layer(layer, x, append)
        kept.append(pair)
    return x[:, 0] @ w["words"].T, kept


def convolutional(w: Any, x: Any) -> Any:
    def conv(x: Any, name: str, stride: int = 1, padding: Any = "SAME", groups: int = 1) -> Any:
        numbers = "NHWC", "HWIO", "NHWC"
        strides = stride, stride
        return lax.conv_general_dilated(x, w[name], strides, padding, None, None, numbers, groups)

    x = jax.nn.relu(conv(x, "stem", 2, [(3, 3)] * 2))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x += conv(jax.nn.relu(conv(x, "first")), "depthwise", groups=x.shape[-1])
    return jax.nn.relu(conv(x, "down", 2)).mean((1, 2)) @ w["out"]


def lstm(w: Any, xs: Any) -> Any:
    def cell(state: Any, x: Any) -> Any:
        i, f, g, o = jnp.split(x @ w["input"] + state[0] @ w["hidden"], 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((len(xs), WIDTH))
    return lax.scan(cell, (zeros, zeros), xs.swapaxes(0, 1))[1].mean(0) @ w["out"]


def training(fn: Callable[..., Any]) -> Callable[..., Any]:
    def step(w: Any, x: Any) -> Any:
        loss, gradient = jax.value_and_grad(lambda w: jax.nn.logsumexp(fn(w, x), -1).mean())(w)
        return loss, jax.tree.map(lambda a, b: a - 0.1 * b, w, gradient)

    return step


class Workload(NamedTuple):
    """A function, its arguments at the size of a bucket, and the sizes of a call in that bucket."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    axes: tuple[Any, ...]
    sizes: dict[str, int]
    donated: tuple[int, ...] = ()

    def export(self) -> ps.Model:
        return ps.export(
            self.fn,
            *self.args,
            dynamic_axes=self.axes,
            constraints=[f"{name} >= 16" for name in self.sizes if name != "batch"],
            donate_argnums=self.donated,
            platforms=["cpu", "cuda"],
            strict=True,
        )

    def compiled(self, card: str = "h100") -> tuple[Any, Any]:
        """The padded program, and that of `jax.jit`."""
        ours = padded(self.export(), self.sizes, card, grows=bool(self.donated))
        return ours, jitted(self.fn, self.args, card)


_LAYER = {name: floats(WIDTH, WIDTH) for name in ("q", "k", "v", "mix")}
_LAYER |= {"up": floats(WIDTH, 4 * WIDTH), "down": floats(4 * WIDTH, WIDTH)}
_TRANSFORMER = {"words": floats(WORDS, WIDTH), "layers": [_LAYER] * 2}
_KERNELS = {
    "stem": floats(7, 7, 3, 64),
    "first": floats(3, 3, 64, 64),
    "depthwise": floats(3, 3, 1, 64),
    "down": floats(3, 3, 64, 128),
    "out": floats(128, 64),
}
_GATES = {name: floats(WIDTH, 4 * WIDTH) for name in ("input", "hidden", "out")}
_SEQUENCES = (None, {0: "batch", 1: "seq"}), {"batch": 13, "seq": 100}
_IMAGES = (None, "batch, height, width, 3"), {"batch": 13, "height": 100, "width": 110}

WORKLOADS = {
    "transformer": Workload(transformer, (_TRANSFORMER, tokens(16, 128)), *_SEQUENCES),
    "convolutions": Workload(convolutional, (_KERNELS, floats(16, 128, 128, 3)), *_IMAGES),
    "LSTM": Workload(lstm, (_GATES, floats(16, 128, WIDTH)), *_SEQUENCES),
}
WORKLOADS |= {f"{name}, training": w._replace(fn=training(w.fn)) for name, w in WORKLOADS.items()}
WORKLOADS["decode step"] = Workload(
    decode,
    (_TRANSFORMER, tokens(16, 1), [(floats(16, HEADS, 1023, WIDTH // HEADS),) * 2] * 2),
    (None, None, {2: "past"}),
    {"past": 900},
    donated=(2,),
)


def _cells(found: Contents) -> list[object]:
    counts = found.products.total(), found.convolutions.total(), found.loops, found.conditionals
    return [*counts, found.kernels, f"{found.scratch / 2**20:.1f}"]


def main(card: str = "h100") -> None:
    print("| | Products | Convolutions | Loops | Conditionals | Kernels | Scratch, MiB |")
    print("|---" * 7 + "|")
    for name, workload in WORKLOADS.items():
        pairs = zip(*(_cells(contents(each)) for each in workload.compiled(card)), strict=True)
        print("|", " | ".join([name, *(f"{a} / {b}" for a, b in pairs)]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
