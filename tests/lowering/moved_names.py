"""Uses polyshape on a JAX that has moved private names, one group of them after another.

python -m tests.lowering.moved_names FOLDER PLACE[,PLACE...]...

JAX's own code keeps a name. Only the lookups of a freshly imported polyshape miss it.
"""

import importlib
import json
import operator
import pathlib
import re
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

X = np.linspace(-1, 2, 5, dtype=np.float32)
FOUND_ELSEWHERE = "mlir:|ArrayImpl|register_cache|_gamma"
KEY = jax.random.key(0)


def plain(x):
    return jnp.tanh(x) - x.mean()


def comparing(x):
    """Each term is silently wrong if its comparison of sizes goes unnoticed."""
    ones = jnp.ones(5)
    same = jax.tree.map(operator.eq, x.shape, (5,))[0]
    return x + jnp.array_equal(x * 0 + 1, ones) + 2 * jnp.array_equiv(x * 0 + 1, ones) + 4 * same


def spd(x):
    return jnp.outer(x, x) + jnp.eye(x.shape[0])


# For words in a name, a function that needs it.
USERS = {
    "array_equ cov corrcoef Tracer str_short _to_constant": comparing,
    "_split": lambda x: jnp.array_split(x, 2),
    "_arange": lambda x: jnp.arange(x.shape[0] / 2),
    "_parse_indices canonicalize_slice _shape_rule": lambda x: x[1:-1] + x[x.shape[0] - 1],
    "diag_indices": lambda x: spd(x)[jnp.diag_indices(x.shape[0])],
    "searchsorted _interp digitize": lambda x: (jnp.interp(x / 2, x, x), jnp.digitize(x, x)),
    "associative_scan _reduce_jvp": lambda x: jax.grad(jnp.prod)(lax.associative_scan(jnp.add, x)),
    "_shuffle": lambda x: jax.random.permutation(KEY, x),
    "_pad_wrap": lambda x: jnp.pad(x, 2, "wrap"),
    "numpy:_conv histogram": lambda x: (jnp.convolve(x, x[:2]), jnp.histogram(x, x)[0]),
    "unique setops nonzero": lambda x: (jnp.unique(x, size=x.shape[0]), jnp.nonzero(x, size=2)),
    "polyfit concrete_or_error": lambda x: jnp.polyfit(x, x * x, 1),
    "ragged_dot": lambda x: lax.ragged_dot(spd(x), spd(x)[:, :, None], jnp.ones_like(x, int)),
    "_window_mask": lambda x: jax.nn.dot_product_attention(
        *[x[:, None, None]] * 3, local_window_size=1
    ),
    "geq": lambda x: jax.scipy.linalg.qr(spd(x), pivoting=True)[1],
    "_impl_local": lambda x: (jax.random.gamma(KEY, x + 2), jax.random.poisson(KEY, x + 2)),
    "lapack custom_call_targets": lambda x: jnp.linalg.cholesky(spd(x)),
    "fft mlir:custom_call eval_dynamic_shape": jnp.fft.fft,
    "image.scale": lambda x: jax.image.resize(x, (5,), "linear"),
    "shape_poly": lambda x: x[1:][::2][:-1] * (x.shape[0] > 3),
    "_lowerings": jax.scipy.special.erfinv,
}


def without(whole, names):
    """A module or a class, but for some dotted names in it."""

    class Partly:
        def __getattribute__(self, name):
            if name in names:
                raise AttributeError(name)
            inner = [n.partition(".")[2] for n in names if n.startswith(f"{name}.")]
            return without(getattr(whole, name), inner) if inner else getattr(whole, name)

    return Partly()


def import_without(places):
    for name in [name for name in sys.modules if name.partition(".")[0] == "polyshape"]:
        del sys.modules[name]
    real = importlib.import_module

    def import_module(name, package=None):
        prefix = f"{name.removeprefix('jax._src.')}:"
        hidden = [place.removeprefix(prefix) for place in places if place.startswith(prefix)]
        return without(real(name, package), hidden) if hidden else real(name, package)

    importlib.import_module = import_module
    try:
        return real("polyshape")
    finally:
        importlib.import_module = real


def agrees(got, fn):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(jax.jit(fn)(X)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)


def use(folder, places):
    """The errors that name the cause, by what was tried. Anything else that goes wrong raises."""
    ps, errors = import_without(places), {}
    found = ps.lowering.compat.names.looked_up
    assert all(not found.get(place) or re.search(FOUND_ELSEWHERE, place) for place in places)
    options = {"dynamic_axes": ({0: ps.Dim("n", min=4, max=6)},), "buckets": [6]}
    users = [f for words, f in USERS.items() if any(w in " ".join(places) for w in words.split())]

    def loss(f):
        return jax.vmap(jax.grad(lambda x: (f(x) ** 2).sum()))

    def exported(fn):
        ps.export(fn, X[:4], **options).save(folder / "new")
        agrees(ps.load(folder / "new", promote=False)(X), fn)

    tries = {
        "load": lambda: agrees(ps.load(folder / "saved", promote=False)(X), plain),
        "jit": lambda: [agrees(ps.jit(fn, **options)(X), fn) for fn in (plain, *users[:2])],
        "transformed": lambda: agrees(loss(ps.jit(plain))(X[None]), lambda x: loss(plain)(x[None])),
        "export": lambda: exported(users[0] if users else plain),
    }
    for name, attempt in tries.items():
        try:
            attempt()
        except ps.Error as error:
            assert "has moved or changed" in str(error), error
            errors[name] = error.reason
    return errors


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    warnings.simplefilter("ignore")
    model = import_without([]).export(plain, X, dynamic_axes=("n",), buckets=[8])
    model.save(folder / "saved", precompile=True)
    for group in sys.argv[2:]:
        print(group, file=sys.stderr)
        print(json.dumps(use(folder, group.split(","))), flush=True)
