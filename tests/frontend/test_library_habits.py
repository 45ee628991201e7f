"""What libraries do in their own code, written out so that it is tested without them."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from tests.harness import assert_same, check, floats, strategies

CALLS = [(floats(n),) for n in (5, 7, 8)]
AXES = ([ps.Dim("n", max=8)],)


def eigenvalues(x):
    return jnp.linalg.eigh(jnp.outer(x, x) + jnp.diag(x))[0]


@jax.jit
def validated(x):
    return jnp.tanh(x - x.mean()), eigenvalues(x).min() > 0


def in_a_call(x):
    return validated(x)[0]


def in_a_loop(x):
    return lax.scan(lambda c, _: (validated(c)[0] + x, None), x, length=2)[0]


def retraced(x):
    unused = np.sqrt(np.arange(len(x)))
    eigenvalues(x + unused)
    jax.jit(lambda x: eigenvalues(x * unused + 1 / len(x)))(x + len(x) ** 0.5)
    return validated(x * np.cos(np.arange(len(x))))[0]


@pytest.mark.parametrize("fn", [in_a_call, in_a_loop, retraced])
def test_an_op_whose_result_is_unused_needs_no_padded_form(fn, reloaded):
    check(ps.jit(fn, dynamic_axes=AXES), fn, CALLS, 1)
    check(reloaded(ps.export(fn, *CALLS[0], dynamic_axes=AXES)), fn, CALLS, 1)


def test_gradients_past_an_unused_op():
    (x,) = CALLS[1]
    expected = jax.grad(lambda x: in_a_call(x)[1])(x)
    for model in (ps.jit(in_a_call, dynamic_axes=AXES), ps.export(in_a_call, x, dynamic_axes=AXES)):
        assert_same(jax.grad(lambda x, model=model: model(x)[1])(x), expected)


def test_an_op_that_is_also_used_still_falls_back():
    def fn(x):
        return eigenvalues(validated(x)[0])

    with pytest.warns(ps.FallbackWarning, match="eigh"):
        check(ps.jit(fn, dynamic_axes=AXES), fn, CALLS[:2], 2)


@jax.tree_util.register_pytree_node_class
class Expanded:
    """As NumPyro's `ExpandedDistribution`."""

    def __init__(self, mean, sizes):
        self.mean, self.sizes = mean, sizes

    def tree_flatten(self):
        return (self.mean,), self.sizes

    @classmethod
    def tree_unflatten(cls, sizes, children):
        return cls(*children, sizes)


def test_a_size_in_an_ordered_dict_of_a_result(reloaded):
    def fn(x):
        return Expanded(x.mean(), collections.OrderedDict([(-1, len(x)), (-2, 3)]))

    model = reloaded(ps.export(fn, *CALLS[0], dynamic_axes=("n",)))
    check(model, fn, CALLS, 1)
    assert strategies(model) == {"n": "padded"}
    assert type(model(*CALLS[1]).sizes) is collections.OrderedDict
