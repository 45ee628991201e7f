"""A real case of each fallback, through save and load."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import polyshape as ps
from tests.golden import per_row_kernel
from tests.harness import assert_same, check, floats, line_of, strategies


def spectrum(x):
    scaled = x / x.shape[0]
    return jnp.linalg.eigh(scaled @ scaled.mT + 1)[1][..., -1].mean(0)


def test_exact(reloaded):
    with pytest.warns(ps.FallbackWarning, match="'n' falls back to 'exact'") as seen:
        model = reloaded(
            ps.export(spectrum, floats(2, 4, 3), dynamic_axes=(["b", ps.Dim("n", min=3)],))
        )
    assert len(seen) == 1 and strategies(model) == {"b": "padded", "n": "exact"}
    report = model.explain().dims["n"]
    assert "eigh" in report.reason and report.location == line_of(spectrum, "eigh")
    assert report.location in str(model.explain())
    check(model, spectrum, [(floats(b, n, 3),) for b in (5, 7) for n in (5, 7)], compiles=2)


def test_an_op_with_an_inner_program_makes_all_its_dimensions_exact(reloaded):
    def fn(x):
        mesh = jax.sharding.Mesh(jax.devices()[:2], "d")

        def centred(v):
            return jax.lax.all_to_all(v, "d", 0, 0, tiled=True) - jax.lax.pmean(v.mean(), "d")

        return jax.shard_map(centred, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))(x)

    with pytest.warns(ps.FallbackWarning, match="all_to_all"):
        model = reloaded(ps.export(fn, floats(4), dynamic_axes=("4*n",)))
    check(model, fn, [(floats(20),), (floats(28),)], compiles=2)


@pytest.mark.parametrize(("impl", "partitionable"), [("rbg", True), ("threefry2x32", False)])
def test_generators_whose_draws_depend_on_the_shape(impl, partitionable):
    def fn(x):
        return x + jax.random.normal(jax.random.key(0, impl=impl), x.shape)

    with (
        jax.threefry_partitionable(partitionable),
        pytest.warns(ps.FallbackWarning, match="random_bits"),
    ):
        check(ps.jit(fn, dynamic_axes=("n",)), fn, [(floats(5),), (floats(7),)], compiles=2)


def test_baked(reloaded):
    """`vmap` makes the batch a group count, which JAX cannot lower symbolically."""
    axes = ([ps.Dim("b", max=8), ps.Dim("n", min=2)],)
    exported = ps.export(per_row_kernel, floats(2, 3), dynamic_axes=axes)
    model = reloaded(exported)
    assert strategies(model) == {"b": "baked", "n": "padded"}
    check(model, per_row_kernel, [(floats(b, n),) for b in (1, 5, 7) for n in (5, 7)], compiles=2)
    assert_same(model.specialize(b=5, n=7)(floats(5, 7)), per_row_kernel(floats(5, 7)))
    with pytest.raises(ps.RefinementError, match="no unpadded module"):
        model.specialize(b=5, n=7).stablehlo()
    with pytest.raises(ps.SpecError, match="built into the file"):
        reloaded(exported, buckets=[8, 16])


def lower_with_numbers_only(ctx, x):
    if jax.export.is_symbolic_dim(ctx.avals_in[0].shape[-1]):
        raise NotImplementedError("the length must be a number")
    return [x]


fixed_length_p = jax.extend.core.Primitive("fixed_length")
fixed_length_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(fixed_length_p, lower_with_numbers_only)


def test_traced(reloaded):
    def fn(x):
        return x.mean(0) + fixed_length_p.bind(x[0])

    with pytest.raises(ps.ExportError, match="concrete size for n") as caught:
        ps.export(fn, floats(2, 4), dynamic_axes=("b, n",))
    assert caught.value.location.startswith(line_of(lower_with_numbers_only, "raise"))
    model = reloaded(ps.export(fn, floats(2, 4), dynamic_axes=(["b", ps.Dim("n", sizes=[4, 7])],)))
    assert strategies(model) == {"b": "padded", "n": "traced"}
    check(model, fn, [(floats(b, n),) for b in (5, 7) for n in (4, 7)], compiles=2)
    with pytest.raises(ps.ShapeError, match=r"one of \[4, 7\], but is 5"):
        model(floats(2, 5))


def bag_of_words(ids):
    table = np.linspace(-1, 1, 8 * 3, dtype=np.float32).reshape(8, 3)
    real = (ids > 0)[..., None]
    x = jnp.asarray(table)[ids] + np.arange(len(ids.T), dtype=np.float32)[:, None]
    return x[:, ::2], (x * real).sum(1) / jnp.maximum(real.sum(1), 1)


VOUCHED = {"dynamic_axes": {"ids": ["b", ps.Dim("n", max=16)]}, "buckets": {"n": [8, 16]}}


def test_vouched(reloaded):
    model = reloaded(
        ps.export(bag_of_words, np.ones((2, 3), int), pad_values={"ids": 0}, **VOUCHED)
    )
    assert strategies(model) == {"b": "padded", "n": "vouched"}
    calls = [
        (np.random.default_rng(n).integers(0, 8, (b, n)),) for b in (3, 4) for n in (1, 7, 8, 9)
    ]
    check(model, bag_of_words, calls, compiles=2)
    assert model.output_shapes(b=3, n=5)[0].shape == (3, 3, 3)


def test_a_false_vouch_is_refused():
    with pytest.raises(ps.ExportError, match=r"changes the result: at b=2, n=1, result\.1 differs"):
        ps.export(bag_of_words, np.ones((2, 3), int), pad_values={"ids": 1}, **VOUCHED)


def test_pad_values_are_not_used_where_masks_do():
    model = ps.export(jnp.mean, floats(2), dynamic_axes=("n",), buckets=[8], pad_values={"a": 0})
    assert strategies(model) == {"n": "padded"}
    check(model, jnp.mean, [(floats(3),)], compiles=1)


@pytest.mark.parametrize(
    ("fn", "x", "options", "strategy"),
    [
        (spectrum, floats(2, 4, 3), {"dynamic_axes": ({1: ps.Dim("n", min=3)},)}, "exact"),
        (per_row_kernel, floats(2, 3), {"dynamic_axes": ([ps.Dim("b", max=2)],)}, "baked"),
        (
            lambda x: sum(x),
            floats(2),
            {"dynamic_axes": ([ps.Dim("n", sizes=[2, 3])],)},
            "traced",
        ),
        (
            lambda x: x / math.sqrt(len(x)),
            floats(2),
            {"dynamic_axes": ([ps.Dim("n", max=4)],)},
            "retraced",
        ),
        (bag_of_words, np.ones((2, 3), int), {"pad_values": {"ids": 0}, **VOUCHED}, "vouched"),
    ],
)
def test_strict_turns_any_fallback_into_an_error(fn, x, options, strategy):
    with pytest.raises(ps.ExportError, match=f"falls back to '{strategy}'"):
        ps.export(fn, x, strict=True, **options)


def test_too_many_listed_sizes_are_refused_at_once():
    with pytest.raises(ps.ExportError, match="the limit is 1024"):
        ps.export(
            fixed_length_p.bind, floats(2), dynamic_axes=([ps.Dim("n", sizes=range(1, 5000))],)
        )
