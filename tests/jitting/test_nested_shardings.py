"""The shardings of a `jax.jit` inside a padded function."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import polyshape as ps
from tests.harness import check, floats, kernels_for_anything


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("side", ["in_shardings", "out_shardings"])
@pytest.mark.parametrize("kernels", [contextlib.nullcontext, kernels_for_anything])
def test_they_become_constraints(kind, side, kernels):
    columns = jax.NamedSharding(jax.make_mesh((4,), ("d",), (kind,)), jax.P(None, "d"))
    inner = jax.jit(lambda x: jnp.sin(x) - x.mean(0), **{side: columns})

    def fn(x):
        return inner(x)

    model = ps.jit(fn, dynamic_axes=("n, 8",))
    with kernels():
        check(model, fn, [(floats(n, 8),) for n in (5, 7, 8)], compiles=1)
    assert model(floats(5, 8)).sharding.spec == columns.spec
