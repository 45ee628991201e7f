"""Every op case under `jax.jit(ps.vmap(...))`: its values, and its gradients."""

import jax
import pytest

import polyshape as ps
from tests.bucketing.op_cases import CASES
from tests.ragged.examples import (
    assert_same_gradients,
    check_values,
    gradients_alone,
    gradients_together,
)

ROWS = [(7, 5, 8), (1, 1, 1), (9, 7, 3), (2, 3, 1)]
# They need singular vectors with both sides dynamic, and groups of a dynamic size.
NO_PADDED_DERIVATIVE = ("svd_values", "conv_grouped_grad")


def tiers(step):
    """`make test` takes one case in `step`, and `make test-large` the rest."""
    return [
        pytest.param(name, marks=pytest.mark.large if i % step != 3 or case.long else ())
        for i, (name, case) in enumerate(CASES.items())
    ]


def examples_of(case):
    """The examples, and their axes with each dimension's least size."""
    examples = [tuple(case.draw(point)) for point in case.points(ROWS)]
    dims = {name: ps.Dim(name, min=case.least) for name in case.names}
    shapes = ([size.strip() for size in shape.split(",") if size] for _, shape in case.arguments)
    return examples, tuple([dims.get(size, size) for size in shape] or None for shape in shapes)


@pytest.mark.parametrize("name", tiers(24))
def test_values(name):
    case = CASES[name]
    with jax.enable_x64(case.x64):
        if case.exact:
            with pytest.raises(ps.ExportError, match=r"(?s)cannot run .* at op_cases.py"):
                check_values(case.fn, *examples_of(case))
        else:
            check_values(case.fn, *examples_of(case), case.tolerance)


@pytest.mark.parametrize("name", tiers(48))
def test_gradients(name):
    """Where JAX has none for one example, there must be none for the batch."""
    case = CASES[name]

    def fn(_, *args):
        return case.fn(*args)

    with jax.enable_x64(case.x64):
        examples, axes = examples_of(case)
        try:
            alone = gradients_alone(fn, (), examples)
        except (NotImplementedError, ValueError) as error:
            with pytest.raises(type(error)):
                gradients_together(fn, (), examples, axes)
            return
        if case.exact or name in NO_PADDED_DERIVATIVE:
            with pytest.raises(ps.ExportError, match=r"(?s)cannot run .* at \w+.py"):
                gradients_together(fn, (), examples, axes)
        else:
            assert_same_gradients(gradients_together(fn, (), examples, axes), alone, case.tolerance)
