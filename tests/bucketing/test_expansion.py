"""Primitives that have no mask rule, and are masked through the JAX code that they lower to."""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.extend import core
from jax.interpreters import mlir

import polyshape as ps
from tests.harness import check, floats, strategies

SIZES = (5, 8, 1, 3)


def assert_padded(fn, axes, calls, reloaded, compiles=1, tolerance=1e-5):
    options = {"dynamic_axes": axes, "buckets": [8], "strict": True}
    for model in (ps.jit(fn, **options), reloaded(ps.export(fn, *calls[0], **options))):
        check(model, fn, calls, compiles, tolerance)
        assert set(strategies(model).values()) == {"padded"}


def entries(count, rows, columns):
    """The values and places of a sparse matrix, some places twice, and a dense operand."""
    rng = np.random.default_rng(count)
    places = np.stack([rng.integers(0, n, count, np.int32) for n in (rows, columns)], 1)
    return floats(count), places, floats(rows, columns)


def coo(values, places, x):
    return sparse.BCOO((values, places), shape=x.shape)


def csr(values, places, x):
    order = jnp.argsort(places[:, 0])
    starts = (places[:, :1] < jnp.arange(x.shape[0] + 1)).sum(0)
    return sparse.BCSR((values[order], places[order, 1], starts), shape=x.shape)


def products(matrix):
    return lambda v, p, x: (matrix(v, p, x) @ x[0], matrix(v, p, x) @ x.T)


def gradient(fn):
    def loss(*args):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(*args)))

    return jax.grad(loss, (0, 2))


def batched(fn):
    return lambda v, p, x: jax.vmap(fn, (0, None, 0))(jnp.stack([v, -v]), p, jnp.stack([x, x * x]))


SPARSE = {
    "coo_products": products(coo),
    "coo_gradient": gradient(products(coo)),
    "coo_vmap": batched(products(coo)),
    "coo_dense": lambda v, p, x: (coo(v, p, x).todense(), coo(v, p, x).T @ x, x @ coo(v, p, x).T),
    "coo_arithmetic": lambda v, p, x: (
        (coo(v, p, x) * x).todense(),
        (coo(v, p, x) + 2 * coo(v, p, x)).todense(),
        coo(v, p, x).sum(0).todense(),
    ),
    "coo_sorted": lambda v, p, x: coo(v, p, x).sort_indices().indices,
    "coo_duplicates": lambda v, p, x: coo(v, p, x).sum_duplicates(nse=v.shape[0]).data,
    "coo_from_dense": lambda v, p, x: sparse.BCOO.fromdense(jnp.round(x), nse=4).data,
    "coo_sampled": lambda v, p, x: sparse.bcoo_extract(coo(v, p, x), x).data,
    "sparsify": lambda v, p, x: sparse.sparsify(lambda a: jnp.sin(a).T @ x)(coo(v, p, x)),
    "csr_products": products(csr),
    "csr_gradient": gradient(products(csr)),
    "csr_vmap": batched(products(csr)),
    "csr_dense": lambda v, p, x: csr(v, p, x).todense(),
    "csr_from_coo": lambda v, p, x: sparse.BCSR.from_bcoo(coo(v, p, x)) @ x.T,
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "coo_gradient" else pytest.mark.long) for n in SPARSE]
)
def test_a_sparse_matrix_with_any_number_of_entries(name, reloaded):
    calls = [entries(count, 4, 3) for count in SIZES]
    assert_padded(SPARSE[name], ("k", "k, 2", None), calls, reloaded)


@pytest.mark.long
@pytest.mark.parametrize("name", ["coo_products", "coo_dense", "coo_from_dense", "csr_products"])
def test_a_sparse_matrix_of_any_shape(name, reloaded):
    calls = [entries(*sizes) for sizes in [(5, 4, 3), (8, 8, 8), (3, 2, 7)]]
    assert_padded(SPARSE[name], ("k", "k, 2", "n, m"), calls, reloaded)


@pytest.mark.long
def test_a_product_of_sparse_matrices():
    def fn(v, p, x):
        return (coo(v, p, x) @ coo(v, p, x).T).todense()

    # JAX keeps the lesser of 16 and k * k entries, which is a guard. These are on one side of it.
    model = ps.jit(fn, dynamic_axes=("k", "k, 2", None), strict=True)
    check(model, fn, [entries(k, 4, 3) for k in (5, 8, 6)], compiles=1)


def reduced_over_lanes(x):
    count = jnp.round(4 * x).astype(jnp.int32)
    return eqxi.unvmap_any(x > 2), eqxi.unvmap_all(x > -0.5), eqxi.unvmap_max(count)


def halved_until_small(x):
    return eqxi.while_loop(
        lambda y: abs(y) > 0.1, lambda y: jnp.sin(y) / 2, x, max_steps=8, kind="bounded"
    )


@pytest.mark.parametrize(
    "fn",
    [
        jax.vmap(reduced_over_lanes),
        pytest.param(reduced_over_lanes, marks=pytest.mark.long),
        pytest.param(jax.vmap(jax.value_and_grad(halved_until_small)), marks=pytest.mark.long),
    ],
)
def test_equinox_reduces_over_the_real_lanes_only(fn, reloaded):
    assert_padded(fn, ("n",), [(floats(n),) for n in SIZES], reloaded)


def primitive(lowered, platform=None):
    """An op that keeps its operand's type. Its eager form is wrong, and must never be used."""
    op = core.Primitive("mine")
    op.def_abstract_eval(lambda x, **_: x)
    op.def_impl(lambda x, **_: x)
    mlir.register_lowering(op, mlir.lower_fun(lowered, multiple_results=False), platform)
    return op


def test_nested_primitives_inside_control_flow(reloaded):
    centre = primitive(lambda x, *, by: x - by * x.mean())
    outer = primitive(lambda x: centre.bind(x[::-1], by=2))

    def fn(x):
        return lax.fori_loop(0, 2, lambda _, y: lax.cond(y[0] > 0, outer.bind, jnp.cos, y), x)

    assert_padded(fn, ("n",), [(floats(n),) for n in SIZES], reloaded)


def test_a_branch_on_a_size_in_the_lowering_becomes_a_guard(reloaded):
    op = primitive(lambda x: x.cumsum() if x.shape[0] > 4 else -x)
    assert_padded(lambda x: op.bind(x), ("n",), [(floats(n),) for n in SIZES], reloaded, compiles=2)


def test_the_platforms_own_lowering_is_the_one_that_is_masked(reloaded):
    op = primitive(lambda x: x / x.max())
    mlir.register_lowering(op, mlir.lower_fun(jnp.cumsum, multiple_results=False), "cpu")
    assert_padded(lambda x: op.bind(x), ("n",), [(floats(n),) for n in SIZES], reloaded)


def test_a_lowering_that_is_not_jax_code_on_some_platform_falls_back():
    op = primitive(jnp.cumsum)
    mlir.register_lowering(op, lambda ctx, x: [x], "cpu")
    model = ps.jit(lambda x: op.bind(x), dynamic_axes=("n",))
    with pytest.warns(ps.FallbackWarning, match="mine has no padding rule"):
        check(model, lambda x: op.bind(x), [(floats(n),) for n in (5, 6)], compiles=2)
