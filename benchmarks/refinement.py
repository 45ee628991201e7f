"""Times lifting and refinement against upstream's pass, and refined programs against `jax.jit`.

`python -m benchmarks.refinement`
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import refine_polymorphic_shapes
from jax.interpreters.mlir import module_to_bytecode

import polyshape as ps
from benchmarks.timing import medians
from examples.minilm import model
from polyshape._model import method_of
from polyshape.lowering.dims import var
from polyshape.lowering.lifted import Lifted, read_module


def _bytecode(jitted: Any, *specs: Any) -> bytes:
    """What JAX hands to upstream's pass: the dynamic module, called from a static `main`."""
    return module_to_bytecode(jitted.lower(*specs).compiler_ir())


def _compiled(fn: Any, *args: Any) -> Any:
    return functools.partial(jax.jit(fn).lower(*args).compile(), *args)


def pass_times(params: Any) -> list[float]:
    shape = jax.export.symbolic_shape("batch, seq", constraints=["seq <= 512"])
    specs = jax.eval_shape(lambda: params)
    exported = jax.export.export(jax.jit(model.embed))(specs, jax.ShapeDtypeStruct(shape, np.int32))
    shapes = [*(aval.shape for aval in exported.in_avals[:-1]), (var("batch"), var("seq"))]
    bytecode = _bytecode(jax.jit(exported.call), specs, jax.ShapeDtypeStruct((3, 17), np.int32))

    def lift() -> Lifted:
        module = read_module(exported.mlir_module_serialized)
        return Lifted(module, shapes, {"batch": (1, 1024), "seq": (1, 512)})

    lifted, lengths = lift(), itertools.count(5)  # A new shape each time.
    return medians(
        lambda: refine_polymorphic_shapes(bytecode),
        lambda: lift() and None,
        lambda: lifted.refine({"batch": 3, "seq": next(lengths)}) and None,
        rounds=7,
    )


PROGRAMS = {
    "x[::-1] * 2": (lambda x: x[::-1] * 2, (200_000, 1)),
    "x[1:] - x[:-1]": (lambda x: x[1:] - x[:-1], (200_000, 4)),
    "x[::2, ::-1] + 1": (lambda x: x[::2, ::-1] + 1, (2_000, 300)),
    "x[:, 0] * x[:, -1]": (lambda x: x[:, 0] * x[:, -1], (200_000, 4)),
    "top_k(x, n // 2)": (lambda x: jax.lax.top_k(x, x.shape[1] // 2), (100, 400)),
    "cumsum(x)": (lambda x: x.cumsum(0), (50_000, 8)),
}


def main() -> None:
    params = jax.device_put(model.load_params())
    print("| MiniLM | upstream | lift, once | refine one more shape |\n|---|---|---|---|")
    for copies in (1, 10):
        upstream, lift, refine = pass_times(params | {"layers": params["layers"] * copies})
        print(
            f"| {6 * copies} layers | {upstream * 1e3:.0f} ms | {lift * 1e3:.0f} ms "
            f"({lift / upstream:.2f}x) | {refine * 1e3:.1f} ms ({refine / upstream:.2f}x) |"
        )

    print("\n| program | jax.jit | refined | ratio |\n|---|---|---|---|")
    rng = np.random.default_rng(0)
    ids = jax.device_put(rng.integers(1000, 30000, (4, 37), dtype=np.int32))
    minilm = ps.export(model.embed, ids, dynamic_axes=("batch, seq",), params=params)
    pairs = {
        "MiniLM": (_compiled(model.embed, params, ids), minilm, ids),
    }
    for name, (fn, shape) in PROGRAMS.items():
        x = jax.device_put(rng.normal(size=shape).astype(np.float32))
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, n"), np.float32)
        refined = ps.from_exported(jax.export.export(jax.jit(fn))(spec))
        pairs[name] = (_compiled(fn, x), refined, x)
    for name, (jitted, refined, x) in pairs.items():
        runner = method_of(refined).runner
        # Executable against executable: a model's call adds a fixed cost, reported below.
        instance = runner.decide(refined.bind(x), unpadded=True).instance
        weights = refined.specialize(**refined.bind(x)).weights
        executable = functools.partial(runner.store.get(instance).compiled, *weights, x)
        theirs, ours = medians(jitted, executable, rounds=100 if name == "MiniLM" else 1000)
        print(f"| `{name}` | {theirs * 1e6:.0f} us | {ours * 1e6:.0f} us | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
