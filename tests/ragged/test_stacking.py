"""`ps.stack` and `ps.unstack`."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from benchmarks.training import sentences
from examples import molecules
from tests.harness import assert_same, count_compiles, floats

Pair = collections.namedtuple("Pair", "x y")
SIZES = (3, 1, 20, 2)


def shapes(batch):
    return tuple(x.shape for x in jax.tree.leaves(batch))


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    ("make", "axes"),
    [
        (floats, "n"),
        (lambda n: floats(2, n, 3), {1: "n"}),
        (lambda n: floats(n, 2, n + 3), "n, _, m"),
        (lambda n: (floats(n), floats(n + 1), floats(2)), ("n", "n + 1", None)),
        (lambda n: [floats(2 * n + 1), None], ("2*k + 1", None)),
        (lambda n: Pair(floats(n - 1), np.int32(n)), {"x": [ps.Dim("n", min=0)]}),
        (lambda n: {"a": {"b": floats(n) > 0}, "c": floats(n, 2)}, {0: "n"}),
        (lambda n: (jax.random.split(jax.random.key(n), n), jax.random.key(n)), ("n", None)),
    ],
)
def test_examples_come_back_through_pickle_and_jit(make, axes, shards):
    examples = [*map(make, SIZES)]
    batch = pickle.loads(pickle.dumps(ps.stack(iter(examples), axes, shards=shards)))
    assert_same(ps.unstack(jax.jit(lambda x: x)(batch)), examples)


def test_it_is_numpy_and_only_dynamic_leaves_are_ragged():
    with count_compiles() as seen:
        batch = ps.stack([{"x": floats(n, 2), "y": n / 2} for n in SIZES], {"x": {0: "n"}})
    assert not seen
    assert all(isinstance(x, np.ndarray) for x in jax.tree.leaves(batch))
    assert_same(batch["y"], np.float32(SIZES) / 2)
    assert isinstance(batch["x"], ps.Ragged)
    assert (len(batch["x"]), batch["x"].sizes["n"].tolist()) == (4, list(SIZES))
    assert_same(batch["x"].data[:26], np.concatenate([floats(n, 2) for n in SIZES]))
    assert not batch["x"].data[26:].any()


@pytest.mark.parametrize(
    ("draw", "axes"),
    [
        (sentences, {"ids": "n"}),
        (lambda rng: [molecules.molecule(rng) for _ in range(32)], molecules.AXES),
    ],
)
def test_buckets_are_few(draw, axes):
    rng = np.random.default_rng(0)
    seen = [shapes(ps.stack(draw(rng), axes)) for _ in range(200)]
    assert len(set(seen[:20])) <= 6
    assert len(set(seen)) <= 12


@pytest.mark.parametrize(
    ("buckets", "longest", "rows"),
    [
        (None, 32, 32),
        (ps.buckets.exact(), 20, 26),
        ([8, 24], 24, 48),
        ({"n": [21], "sum(n)": [100]}, 21, 100),
    ],
)
def test_chosen_buckets(buckets, longest, rows):
    batch = ps.stack([(floats(n), floats(n, n)) for n in SIZES], ("n", "n, n"), buckets)
    assert (batch[0].data.shape, batch[1].data.shape) == ((rows,), (4, longest, longest))


@pytest.mark.parametrize(
    ("examples", "axes", "options", "message"),
    [
        ([(floats(2), floats(2)), (floats(3), floats(4))], "n", {}, "example 1: One name is one"),
        ([floats(2, 3), floats(2, 4)], {0: "n"}, {}, "example 1: .* has size 4"),
        ([floats(2), floats(2, 1)], "n", {}, "example 1: .* must have rank 1"),
        ([floats(2), floats(0)], "n", {}, r"(?s)example 1: n must be at least 1.*min=0"),
        ([floats(2), np.arange(3)], "n", {}, "float32 in example 0 and int64 in example 1"),
        ([{"a": floats(2)}, {"b": floats(2)}], "n", {}, "Example 1 has the structure"),
        ([{"a": floats(2), "id": "x"}], {"a": "n"}, {}, "example.id is a str"),
        ([{"a": floats(2), "id": 2**40}], {"a": "n"}, {}, "example.id is too large"),
        ([{"a": floats(2)}], {"b": "n"}, {}, "example.b"),
        ([[1, 2], [3]], "n", {}, "arrays and not lists"),
        ([1, 2], "n", {}, "a scalar"),
        ([], "n", {}, "at least one example"),
        ({"a": floats(2)}, "n", {}, "a list of examples"),
        ([floats(9)], "n", {"buckets": [8]}, "past the last bucket"),
        ([floats(9)], "n", {"buckets": {"m": [16]}}, "names the dimension 'm'"),
        ([floats(2)] * 3, "n", {"shards": 2}, "2 equal shards"),
    ],
)
def test_bad_examples(examples, axes, options, message):
    with pytest.raises(ps.Error, match=message):
        ps.stack(examples, axes, **options)


def test_python_scalars_stay_weak():
    def fn(example):
        return (example["x"] * example["k"]).max()

    examples = [{"x": np.full(n, 100, np.int8), "k": 2} for n in SIZES]
    batch = pickle.loads(pickle.dumps(ps.stack(examples, {"x": "n"})))
    assert_same(ps.unstack(jax.jit(ps.vmap(fn))(batch)), [*map(jax.jit(fn), examples)])


def test_what_cannot_be_unstacked():
    batch = ps.stack([*map(floats, SIZES)], "n")
    with pytest.raises(ps.ShapeError, match="one number of examples"):
        ps.unstack((batch, np.float32(1)))
    with pytest.raises(ps.ShapeError, match="cut to 2"):
        ps.unstack(jax.tree.map(lambda x: x[:2], batch))
    with pytest.raises(ps.ShapeError, match="no longer fit"):
        ps.unstack(jax.tree.map(lambda x: 2 * x, batch))
    with pytest.raises(ps.ShapeError, match="while JAX traces"):
        jax.jit(ps.unstack)(batch)
    with pytest.raises(ps.ShapeError, match="not one array"):
        np.asarray(batch)

    gradient = jax.grad(lambda x: ps.vmap(jnp.max)(x).sum(), allow_int=True)(batch)
    with pytest.raises(ps.ShapeError, match="with_data"):
        ps.unstack(gradient)
    expected = [np.float32(x == x.max()) for x in map(floats, SIZES)]
    assert_same(ps.unstack(batch.with_data(gradient.data)), expected)
