"""Python ints as dimensions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from tests.harness import assert_same, count_compiles, floats, strategies


def segment_means(x, ids, k):
    return jax.ops.segment_sum(x, ids, k) / k, jnp.arange(k)[::-1]


def segments(n, k):
    return floats(n), np.random.default_rng(n).integers(0, k + 1, n, dtype=np.int32), k


def expected(x, ids, k):
    return jax.jit(segment_means, static_argnums=2)(x, ids, int(k))


def export(**options):
    axes = {"x": "n", "ids": "n", "k": ps.Dim("g", max=8)}
    options = {"dynamic_axes": axes, "buckets": {"n": [8], "g": [4, 8]}, **options}
    return ps.export(segment_means, *segments(5, 3), **options)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("integers") / "segments.ps"
    export().save(path, vjp=True)
    return path


def test_a_file_compiles_once_per_bucket_of_an_int(path):
    model = ps.load(path, promote=False)
    assert repr(model).endswith("k: int(g))>")
    assert strategies(model) == {"n": "padded", "g": "padded"}
    assert model.buckets() == [{"n": 8, "g": 4}, {"n": 8, "g": 8}]
    model.warmup()
    calls = [segments(7, 1), segments(7, np.int64(3)), segments(5, np.array(6))]
    with count_compiles() as seen:
        answers = [model(*call) for call in calls]
    assert not seen and model.stats.compiles == 2
    assert_same(answers, [expected(*call) for call in calls])
    x, ids, _ = calls[1]
    assert model.bind(x, ids, k=3) == {"n": 7, "g": 3}
    assert_same(model.specialize(n=7, g=3)(x, ids, 3), expected(x, ids, 3))
    assert model.padded(x, ids, 3)[0].shape == (3,)
    assert_same(model.map(calls[:2]), answers[:2])
    assert model.stats.compiles == 4


@pytest.mark.parametrize(
    ("k", "message"),
    [
        (-1, "k is a size, from 0 to"),
        (2**31, "k is a size, from 0 to"),
        (True, "it is a bool"),
        (3.0, "it is a float"),
        (np.array([3]), r"it is int64\[1\]"),
        (0, "g is the argument k"),
        (9, "g is the argument k"),
    ],
)
def test_a_bad_int_is_refused(path, k, message):
    with pytest.raises(ps.ShapeError, match=message):
        ps.load(path)(*segments(5, 3)[:2], k)


def test_an_int_must_agree_with_an_axis_of_its_name():
    model = ps.export(lambda x, k: x * k, floats(3), 3, dynamic_axes={"x": "n", "k": "n"})
    assert_same(model(floats(5), 5), floats(5) * 5)
    with pytest.raises(ps.ShapeError, match="the argument k is 4"):
        model(floats(5), 4)


def test_a_static_int_cannot_be_a_dimension():
    with pytest.raises(ps.SpecError, match="which is static"):
        export(static_argnames="k")


def test_a_default_is_a_size_too(tmp_path):
    def ramp(x, k=3):
        return x * jnp.arange(k)

    ps.export(ramp, floats(), dynamic_axes={"k": "g"}, buckets=[8]).save(tmp_path / "ramp")
    model = ps.load(tmp_path / "ramp", promote=False)
    assert_same([model(floats()), model(floats(), 5)], [ramp(floats()), ramp(floats(), 5)])
    assert model.stats.compiles == 1


@pytest.mark.long
def test_an_int_that_python_needs_is_retraced():
    def table(x, k):
        return x * np.linspace(0, 1, k, dtype=np.float32)

    model = ps.export(table, floats(), 3, dynamic_axes={"k": ps.Dim("g", max=8)}, buckets=[8])
    for k in (5, 7):
        assert_same(model(floats(), k), jax.jit(table, static_argnums=1)(floats(), k))
    assert strategies(model) == {"g": "retraced"} and model.stats.compiles == 1
    assert ps.compare(model, table, sizes=[{"g": 6}]).ok


@pytest.mark.long
def test_an_int_under_transformations(path):
    model, (x, ids, k) = ps.load(path), segments(7, 3)

    def gradient(fn):
        return jax.grad(lambda x: (fn(x, ids, k)[0] ** 2).sum())

    assert_same(gradient(model)(x), gradient(segment_means)(x))
    assert_same(jax.jit(model, static_argnums=2)(x, ids, k), expected(x, ids, k))
    with pytest.raises(ps.ShapeError, match="so it cannot be traced"):
        jax.jit(model)(x, ids, k)
    axes = {"x": ps.Dim("n", max=8), "ids": "n", "k": ps.Dim("g", max=7)}
    axes["x"] = {0: axes["x"]}
    outer = ps.export(lambda x, ids, k: model(x, ids, k + 1), x, ids, k, dynamic_axes=axes)
    assert_same(outer(x, ids, k), expected(x, ids, k + 1))
    assert strategies(outer) == {"n": "padded", "g": "padded"}
