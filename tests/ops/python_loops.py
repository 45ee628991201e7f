"""JAX's loops and branches as Python's, so that eager JAX can run what has changing sizes."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def scan(body, carry, xs):
    ys = []
    for i in range(len(jax.tree.leaves(xs)[0])):
        carry, y = body(carry, jax.tree.map(lambda x, i=i: x[i], xs))
        ys.append(y)
    return carry, jax.tree.map(lambda *each: jnp.stack(each), *ys)


def fori_loop(low, high, body, carry):
    for i in range(low, high):
        carry = body(i, carry)
    return carry


def while_loop(test, body, carry):
    while test(carry):
        carry = body(carry)
    return carry


def eagerly(fn, *args):
    """The results, as NumPy arrays. A `jax.jit` inside the function does nothing."""
    loops = {f.__name__: f for f in (scan, fori_loop, while_loop)}
    loops["map"] = lambda f, xs: scan(lambda _, x: (None, f(x)), None, xs)[1]
    loops["cond"] = lambda pred, yes, no, *operands: (yes if pred else no)(*operands)
    with mock.patch.multiple(lax, **loops), mock.patch.object(jax, "jit", lambda f: f):
        return jax.tree.map(np.asarray, fn(*map(jnp.asarray, args)))
