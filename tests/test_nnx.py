"""Flax NNX, whose modules are mutable."""

import jax
import pytest

import polyshape as ps
from tests.harness import assert_same, check, floats

# NNX uses private names of JAX, and so lags behind its releases: Flax 0.12.12 cannot be imported
# with JAX 0.12.2. With the oldest supported JAX, which CI also runs, it must be there.
if jax.__version_info__ < (0, 11):
    from flax import nnx
else:
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Normalised(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(self.linear(x))


def call(module, x):
    return module(x)


def test_an_nnx_module_that_only_reads_its_state(reloaded):
    module = Normalised()
    module.eval()
    calls, options = [(floats(5, 3),), (floats(7, 3),)], {"dynamic_axes": {"x": [0]}}
    check(
        reloaded(ps.export(call, *calls[0], params=module, **options)),
        module.__call__,
        calls,
        compiles=1,
    )
    with_module = [(module, x) for (x,) in calls]
    check(reloaded(ps.export(call, *with_module[0], **options)), call, with_module, compiles=1)
    check(ps.jit(call, **options), call, with_module, compiles=1)


def test_nnx_updates_are_never_lost_and_the_recipe_works(reloaded):
    module, x, options = Normalised(), floats(5, 3), {"dynamic_axes": {"x": [0]}}
    for attempt in (
        lambda: ps.jit(call, **options)(module, x),
        lambda: ps.export(call, x, params=module, **options),
        lambda: ps.export(module, x, **options),
    ):
        with pytest.raises(ps.ExportError, match=r"nnx\.split"):
            attempt()

    graph, state = nnx.split(module)

    def step(state, x):
        merged = nnx.merge(graph, state)
        return merged(x), nnx.state(merged)

    check(
        reloaded(ps.export(step, state, x, **options)),
        step,
        [(state, x), (state, floats(7, 3))],
        compiles=1,
    )


def test_a_closed_over_nnx_module_is_not_silently_frozen():
    module = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    jitted = ps.jit(lambda x: module(x), dynamic_axes=([0],))
    assert_same(jitted(floats(5, 3)), module(floats(5, 3)))
    module.bias[...] += 1
    with pytest.raises(ps.ExportError, match="has changed"):
        jitted(floats(5, 3))
