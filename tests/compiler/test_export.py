"""`ps.export`: the spellings of `dynamic_axes`, calls, and the errors for bad ones."""

import concurrent.futures
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from tests.harness import assert_same, check, floats


def centre(x):
    return x - x.mean(axis=(0, 1))


@pytest.mark.parametrize(
    "entry",
    [
        {0: "batch", 1: "seq"},
        {0: "batch", -2: ps.Dim("seq", min=1, max=512)},
        {0: "batch", 1: "2*n + 1"},
        ["batch", ""],
        ["", "seq", None],
        ("batch", "seq"),
        [0, 1],
        "batch, seq, _",
        "(batch, seq, 2)",
        "in, größe, ...",
    ],
)
@pytest.mark.parametrize("by_name", [False, True])
def test_spellings(entry, by_name):
    model = ps.export(centre, floats(2, 3, 2), dynamic_axes={"x": entry} if by_name else (entry,))
    check(
        model, centre, [(floats(3, 5, 2),), (floats(4, 7, 2),)], compiles=1 + ("2*n" in str(entry))
    )


def test_no_dynamic_axes_at_all():
    check(
        ps.export(centre, floats(2, 3), dynamic_axes=(None,)), centre, [(floats(2, 3),)], compiles=1
    )


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"y": [0]}, "'y'.*arguments are: x"),
        (([0], [0]), "2 entries.*1 positional"),
        ({0: "n"}, "dict by argument name"),
        ("n, m", "dict by argument name"),
        (({2: "n"},), r"axis 2 of x, which has shape \(2, 3\)"),
        (({0: "n", -2: "m"},), "axis 0 of x twice"),
        (({0: 5},), "axis 0 of x must be a name"),
        (({0: "n +"},), "axis 0 of x: Cannot read"),
        (({0: "a*b"},), "cannot be solved"),
        (("n",), "must list every axis of x"),
        (("n, 4",), "axis 1 of x the size 4, but it has size 3"),
        ((3,), "not a dynamic_axes entry"),
        (([ps.Dim("n", max=4), ps.Dim("n", max=5)],), "declared twice"),
    ],
)
def test_bad_specs(axes, message):
    with pytest.raises(ps.SpecError, match=message):
        ps.export(centre, floats(2, 3), dynamic_axes=axes)


@pytest.mark.parametrize(
    "options",
    [
        {"constraints": ["m >= 2"]},
        {"constraints": ["n"]},
        {"constraints": ["n > 4", "n < 3"]},
        {"platforms": ["gpu0"]},
        {"bucket": [4]},
        {"static_argnames": "mode"},
        {"pad_values": {"x": "zero"}},
    ],
)
def test_bad_options(options):
    with pytest.raises(ps.SpecError):
        ps.export(centre, floats(2, 3), dynamic_axes=(["n"],), **options)


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "a b"},
        {"name": "max"},
        {"min": -1},
        {"min": 5, "max": 4},
        {"max": 2**31},
        {"max": 1.5},
        {"multiple_of": 0},
        {"sizes": []},
        {"sizes": 3},
        {"sizes": [3], "multiple_of": 2},
    ],
)
def test_bad_dims(fields):
    with pytest.raises(ps.SpecError):
        ps.Dim(**{"name": "n", **fields})


def pair_sum(x, y):
    return x.sum(1) + y


@pytest.fixture(scope="module")
def limited():
    axes = {"x": [ps.Dim("n", min=2, max=16, multiple_of=2), "m"], "y": ["n"]}
    return ps.export(
        pair_sum, floats(2, 3, 2), floats(2, 2), dynamic_axes=axes, constraints=["m >= n"]
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((floats(2, 3), floats(2, 2)), r"x must have rank 3.*rank 2 and shape \(2, 3\)"),
        ((floats(2, 3, 2).astype(int), floats(2, 2)), "x must have dtype float32; it has int32"),
        ((floats(2, 3, 5), floats(2, 2)), r"float32\[n, m, 2\].*axis 2 of x has size 5"),
        ((floats(2, 5, 2), floats(4, 2)), "axis 0 of y has size 4 where n is 2: axis 0 of x"),
        ((floats(18, 20, 2), floats(18, 2)), r"at most 16, but is 18 \(n is axis 0 of x\)"),
        ((floats(0, 3, 2), floats(0, 2)), "at least 2, but is 0"),
        ((floats(3, 3, 2), floats(3, 2)), "a multiple of 2, but is 3"),
        ((floats(4, 3, 2), floats(4, 2)), "m >= n does not hold at n=4, m=3"),
        ((floats(2, 3, 2),), "missing y"),
        ((floats(2, 3, 2), floats(2, 2), 1), "unexpected arg2"),
        ((floats(2, 3, 2), [[1.0, 2.0]] * 2), "missing y; unexpected y.0.0"),
        ((floats(2, 3, 2), "text"), "y is not an array"),
    ],
)
def test_bad_calls(limited, args, message):
    with pytest.raises(ps.ShapeError, match=message):
        limited(*args)


def test_arguments_by_position_or_name(limited):
    x, y = floats(4, 5, 2), floats(4, 2)
    for result in (limited(x, y), limited(x, y=y), limited(y=y, x=x.astype(np.float64))):
        assert isinstance(result, np.ndarray) and result.flags.writeable
        assert_same(result, pair_sum(x, y))
    assert isinstance(limited(jnp.asarray(x), y), jax.Array)
    assert limited.stats.compiles == 1


def test_bind_and_output_shapes(limited):
    assert limited.bind(floats(4, 5, 2), jax.ShapeDtypeStruct((4, 2), np.float32)) == {
        "n": 4,
        "m": 5,
    }
    assert limited.output_shapes(n=4, m=5) == jax.ShapeDtypeStruct((4, 2), np.float32)
    for sizes in ({"n": 4}, {"n": 4, "m": 5, "k": 1}, {"n": 3, "m": 5}, {"n": 4.0, "m": 5}):
        with pytest.raises(ps.ShapeError):
            limited.output_shapes(**sizes)


def test_bind_from_element_counts(limited):
    assert limited.bind(40, 8) == limited.bind(x=40, y=floats(4, 2)) == {"n": 4, "m": 5}
    with pytest.raises(ps.ShapeError, match="No sizes fit: x has 42 elements"):
        limited.bind(42, 8)
    model = ps.export(centre, floats(2, 3), dynamic_axes=("n, m",))
    assert model.bind(1) == {"n": 1, "m": 1}
    with pytest.raises(ps.ShapeError, match=r"not determined.*\(n=1, m=7\) and \(n=7, m=1\)"):
        model.bind(7)


def test_derived_sizes_are_solved():
    def fn(x, y):
        return x.mean() + y.mean()

    model = ps.export(fn, floats(5), floats(1), dynamic_axes=("a + b", "a - b"))
    assert model.bind(floats(9), floats(3)) == {"a": 6, "b": 3}
    check(model, fn, [(floats(9), floats(3)), (floats(11), floats(5))], compiles=1)
    with pytest.raises(ps.ShapeError, match="No sizes fit"):
        model(floats(9), floats(2))


def test_specialize_fully_and_in_part(reloaded):
    model = ps.export(centre, floats(2, 3), dynamic_axes=("n, m",))
    fixed = model.specialize(n=3, m=5)
    assert_same(fixed(floats(3, 5)), centre(floats(3, 5)))
    assert "@main(%arg0: tensor<3x5xf32>)" in fixed.stablehlo()
    with pytest.raises(ps.ShapeError, match="specialised to m=5, but m is 6"):
        fixed(floats(3, 6))
    part = reloaded(model.specialize(n=3))
    check(part, centre, [(floats(3, m),) for m in (5, 6, 8)], compiles=1)
    assert part.stats.padding_waste == pytest.approx(5 / 24)
    assert "tensor<3x9xf32>" in part.specialize(m=9).stablehlo()
    with pytest.raises(ps.ShapeError, match="specialised to n=3"):
        part(floats(4, 5))


def test_the_first_call_can_give_the_example():
    traces = []

    def fn(x, *, scale):
        traces.append(x.shape)
        return centre(x) * scale

    model = ps.export(fn, dynamic_axes={"x": [0]})
    with pytest.raises(ps.ExportError, match="call it once first"):
        model.explain()
    model(floats(3, 2), scale=2.0)
    exported = len(traces)
    for n in (3, 4, 9):
        assert_same(model(floats(n, 2), scale=2.0), centre(floats(n, 2)) * 2)
    assert len(traces) == exported and model.stats.compiles == 2


def test_params_and_with_params():
    def fn(params, x):
        return (x @ params["w"] + params["b"]).mean(0)

    params = {"w": floats(3, 2), "b": 1.0}
    model = ps.export(
        fn, jax.ShapeDtypeStruct((2, 3), np.float32), dynamic_axes=([0],), params=params
    )
    original = dict(params, w=params["w"].copy())
    params["w"][:] = 0
    check(model, lambda x: fn(original, x), [(floats(5, 3),)], compiles=1)
    other = {"w": floats(3, 2, seed=1), "b": 2.0}
    check(model.with_params(other), lambda x: fn(other, x), [(floats(6, 3),)], compiles=0)
    with pytest.raises(ps.ShapeError, match=r"params.w must be float32\[3, 2\]"):
        model.with_params({"w": floats(3, 3), "b": 1.0})


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Cache:
    layers: list
    step: jax.Array
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})


def cache_of(n, scale=1.0):
    return Cache(
        [{"k": floats(n, 2, seed=i), "v": floats(n, 2)} for i in (1, 2)], np.int32(n), scale
    )


def read_cache(cache):
    return (
        sum((layer["k"] * layer["v"]).mean() for layer in cache.layers) * cache.step * cache.scale
    )


@pytest.mark.parametrize(
    "axes",
    [
        {"cache.layers": ["n"]},
        {"cache.layers.*.k": "n, _", "cache.layers[0]['v']": ["n"], "cache/layers/1/v": {0: "n"}},
        {"cache": {"layers": {0: "n"}}},
        ({"layers": [{"k": ["n"], "v": ["n"]}] * 2, "step": None},),
        (Cache({0: "n"}, None),),
    ],
)
def test_pytree_entries_and_paths(axes):
    model = ps.export(read_cache, cache_of(2), dynamic_axes=axes)
    check(model, read_cache, [(cache_of(5),), (cache_of(7),)], compiles=1)


def test_an_entry_that_meets_a_scalar_suggests_a_path():
    with pytest.raises(ps.SpecError, match=r"(?s)axis 0 of cache.step.*by path"):
        ps.export(read_cache, cache_of(2), dynamic_axes=({0: "n"},))


def test_static_fields_and_arguments_must_match(reloaded):
    model = ps.export(read_cache, cache_of(2), dynamic_axes={"cache.layers": ["n"]})
    for candidate in (model, reloaded(model)):
        with pytest.raises(ps.ShapeError, match=r"static fields of cache were \(1.0,\).*\(2.0,\)"):
            candidate(cache_of(2, scale=2.0))

    def fn(x, axis=0, keep=False):
        return x.mean(axis, keepdims=keep)

    model = ps.export(
        fn, floats(2, 3), 1, keep=False, dynamic_axes=([0, 1],), static_argnames=("axis", "keep")
    )
    for candidate in (model, reloaded(model)):
        assert_same(candidate(floats(3, 5), axis=1), fn(floats(3, 5), 1))
        with pytest.raises(ps.ShapeError, match="axis was 1 at export; this call has 0"):
            candidate(floats(3, 5), 0)
        with pytest.raises(ps.ShapeError, match="missing axis"):
            candidate(floats(3, 5))


def test_weak_types_are_refused_only_where_they_matter():
    def fn(x, rate, seed):
        return x * rate + jax.random.uniform(jax.random.key(seed)).astype(x.dtype)

    model = ps.export(fn, floats(2), np.float32(1), np.int32(0), dynamic_axes=([0],))
    check(model, fn, [(floats(3), 0.5, 7), (floats(4), np.float32(2), np.int64(1))], compiles=1)
    half = floats(2).astype(jnp.bfloat16)
    model = ps.export(fn, half, np.float32(1), 0, dynamic_axes=([0],))
    with pytest.raises(ps.ShapeError, match=r"rate was an array at export.*weak type"):
        model(half, 0.5, 0)


def test_donation():
    def fn(state, x):
        return state + x.mean()

    model = ps.export(fn, floats(4), floats(2), dynamic_axes={"x": [0]}, donate_argnums=0)
    state = jnp.asarray(floats(4)) * 1
    assert_same(model(state, floats(3)), fn(floats(4), floats(3)))
    assert state.is_deleted()


def test_threads_share_one_compile():
    model = ps.export(centre, floats(2, 3), dynamic_axes=([0],))
    inputs = [floats(9 + i % 8, 3) for i in range(32)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for x, result in zip(inputs, pool.map(model, inputs), strict=True):
            assert_same(result, centre(x))
    assert (model.stats.compiles, model.stats.hits + model.stats.misses) == (1, 32)


def test_another_platform_exports_and_says_so_when_called(reloaded):
    model = reloaded(ps.export(centre, floats(2, 3), dynamic_axes=("n, 3",), platforms=["tpu"]))
    assert "tensor<5x3xf32>" in model.specialize(n=5).stablehlo()
    with pytest.raises(ps.ArtifactError, match="exported for tpu"):
        model(floats(2, 3))


def test_two_platforms(reloaded):
    def fn(x):
        return jnp.linalg.cholesky(x @ x.T + jnp.eye(x.shape[0]))

    model = reloaded(ps.export(fn, floats(2, 3), dynamic_axes=([0],), platforms=["cuda", "cpu"]))
    check(model, fn, [(floats(3, 3),), (floats(4, 3),)], compiles=1)


def test_compare_reports_agreement_and_difference():
    model = ps.export(centre, floats(2, 3), dynamic_axes=("n, m",))
    report = ps.compare(model, centre, sizes=[{"n": 3, "m": 5}, {"n": 4, "m": 7}])
    assert report.ok and report.compiles == 1 and max(report.errors) < 1e-6
    assert set(report.times) == {"polyshape", "jax.jit"}
    for wrong in (
        lambda x: centre(x) + 1e-3,
        lambda x: centre(x)[1:],
        lambda x: centre(x) * np.nan,
        lambda x: [centre(x)],
    ):
        report = ps.compare(model, wrong, inputs=[(floats(3, 5),)])
        assert not report.ok and "n=3, m=5" in report.failures[0] and "DIFFERENT" in str(report)


def test_a_mask_value_hides_no_difference_from_compare():
    model = ps.export(lambda x: jnp.where(x > 1, -1e9, x), floats(2), dynamic_axes=([0],))
    assert ps.compare(model, lambda x: jnp.where(x > 1, -1e9 + 64, x), [{"x_0": 30}]).ok
    assert not ps.compare(model, lambda x: jnp.where(x > 1, -1e9, -x), [{"x_0": 30}]).ok
