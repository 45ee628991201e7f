"""How the CPU time of an export grows with a model: `python -m benchmarks.exporting`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

import polyshape as ps

SPEECH = [(10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2]


def seconds(fn: Callable[..., Any], arrays: list[Any], axes: list[Any]) -> float:
    start = time.process_time()
    ps.export(fn, *arrays, dynamic_axes=tuple(axes))
    return time.process_time() - start


def convolutions(layers: list[tuple[int, int]], dim: ps.Dim | str = "n") -> float:
    def stack(x: Any) -> Any:
        for width, stride in layers:
            x = jnp.tanh(lax.conv(x, np.ones((2, 2, width), np.float32), [stride], "VALID"))
        return x

    return seconds(stack, [np.ones((1, 2, 4000), np.float32)], [{2: dim}])


def dimensions(count: int) -> float:
    def total(*arrays: Any) -> Any:
        return sum(jnp.tanh(x).sum() for x in arrays)

    return seconds(total, [np.ones(5, np.float32)] * count, [{0: f"n{i}"} for i in range(count)])


def main() -> None:
    dimensions(1)  # The first export pays for imports.
    print(f"7 strided convolutions: {convolutions(SPEECH):.2f} s")
    print(f"The same with a max: {convolutions(SPEECH, ps.Dim('n', max=480_000)):.2f} s")
    for what, few, many in (
        ("convolutions", convolutions([(3, 1)] * 10), convolutions([(3, 1)] * 100)),
        ("dimensions", dimensions(10), dimensions(100)),
    ):
        print(f"10 {what}: {few:.2f} s; 100: {many:.2f} s, which is {many / few:.1f} times as long")


if __name__ == "__main__":
    main()
