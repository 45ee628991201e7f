"""Ragged batches, and the proof that rows are independent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from tests.harness import assert_same, check, count_compiles, encode, export_encoder, floats, ids
from tests.ragged.models import GRAPH_AXES, GRAPH_WEIGHTS, graph_loss, graphs


def check_map(model, fn, requests, compiles, **options):
    reference = jax.jit(fn)
    expected = [reference(*request) for request in requests]
    with count_compiles() as seen:
        actual = model.map(requests, **options)
    assert_same(actual, expected)
    assert len(seen) == model.stats.compiles == compiles


def test_rows_of_different_requests_merge_and_none_is_padding(encoder_file):
    model = ps.load(encoder_file)
    # 8 rows in the bucket of 8 tokens; 3, as 2 + 1, in the bucket of 4.
    shapes = [(3, 5), (1, 4), (4, 8), (2, 4), (1, 7)]
    check_map(model, encode, [(ids(*shape),) for shape in shapes], compiles=3)
    assert model.stats.hits + model.stats.misses == 3
    assert model.stats.padding_waste == pytest.approx(1 - 66 / (8 * 8 + 3 * 4))


def test_a_request_is_split_over_batches(encoder_file):
    requests = [(ids(3, 5),), (ids(3, 6),), (ids(2, 7),)]
    check_map(ps.load(encoder_file), encode, requests, compiles=1, max_batch=4)


def centred(x, scale):
    return (x - x.mean(0)) * scale, x.shape[0]


def test_requests_whose_rows_mix_keep_their_own_lanes(reloaded):
    model = reloaded(ps.export(centred, floats(2, 3), 1.0, dynamic_axes=([0], None), buckets=[8]))
    requests = [(floats(n, 3), float(n)) for n in (1, 5, 8, 3, 7)]
    check_map(model, centred, requests, compiles=2)  # Four lanes, and one plain call.
    (result,) = model.map([{"x": jnp.asarray(floats(2, 3)), "scale": 2.0}] * 4)[:1]
    assert isinstance(result[0], jax.Array) and model.map([]) == []
    assert_same(result, jax.jit(centred)(floats(2, 3), 2.0))


def test_guards_and_data_dependent_sizes():
    def fn(x):
        kept = ps.ops.compress(x > 0, x)
        return kept if x.shape[0] > 4 else kept.max()

    model = ps.export(fn, floats(2), dynamic_axes=([0],), buckets=[8])
    requests = [(abs(floats(3)),), (floats(6),), (-abs(floats(2)),), (floats(8),)]
    results = model.map(requests, return_exceptions=True)
    assert isinstance(results.pop(2), ps.ShapeError) and model.stats.compiles == 2
    assert_same(results, [fn(jnp.asarray(requests[i][0])) for i in (0, 1, 3)])


def test_a_loop_in_the_branch_not_taken_never_runs():
    def fn(x):
        def count(v):
            return lax.while_loop(lambda v: v != 0, lambda v: v - 1, v)

        return lax.cond(x.min() > 0, count, lambda v: v, x.min())

    model = ps.export(fn, floats(2), dynamic_axes=([0],), buckets=[8])
    check_map(model, fn, [(np.float32([-0.5, 1]),), (np.float32([3, 4, 5]),)], compiles=1)


def test_a_bad_request_is_named_or_returned(encoder_file):
    model, requests = ps.load(encoder_file), [(ids(1, 3),), (ids(1, 9),), ids(1, 3), (ids(1, 4),)]
    with pytest.raises(ps.ShapeError, match="Request 1: seq must be at most 8"):
        model.map(requests)
    first, long, bare, last = model.map(requests, return_exceptions=True)
    assert "at most 8" in str(long) and "tuple of arguments" in str(bare)
    assert_same([first, last], [encode(ids(1, 3)), encode(ids(1, 4))])
    with pytest.raises(ps.SpecError, match="max_batch"):
        model.map(requests, max_batch=0)


def test_map_under_on_miss_error_uses_what_is_ready(encoder_file):
    model = ps.load(encoder_file, on_miss="error")
    model.warmup()
    with count_compiles() as seen:
        results = model.map([(ids(1, 3),), (ids(3, 4),)])
    assert not seen
    assert_same(results, [encode(ids(1, 3)), encode(ids(3, 4))])


KERNEL = floats(2, 3, 3)
INDEPENDENT = {
    "attention": lambda x: jax.nn.softmax(x @ x.mT) @ x,
    "merged": lambda x: (x.reshape(-1, 3) @ KERNEL[0]).reshape(x.shape).mean(1),
    "slices": lambda x: (x[:, 0], x[:, ::-1], x[:, -1] + x[:, :, 1].sum(1, keepdims=True)),
    "along": lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1),
    "sorted": lambda x: (jnp.sort(x, 1), x.cumsum(1), lax.top_k(x, 2)[0], x.at[:, 0].set(1)),
    "scan": lambda x: lax.scan(lambda c, y: (c * y, c), x[:, 0], x.swapaxes(0, 1)),
    "conv": lambda x: lax.conv_general_dilated(
        x, KERNEL, (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
    ),
}
ENTANGLED = {
    "mean": lambda x: x - x.mean(0),
    "count": lambda x: x / x.shape[0],
    "position": lambda x: x + jnp.arange(x.shape[0])[:, None, None],
    "reversed": lambda x: jnp.flip(x, 0),
    "indexed": lambda x: x[::-1],
    "cumulative": lambda x: x.cumsum(0),
    "sorted": lambda x: jnp.sort(x, 0),
    "first": lambda x: x + x[0],
    "pairs": lambda x: (x[:, 0] @ x[:, 0].T).sum(1),
    "shuffled": lambda x: x.reshape(3, x.shape[0], -1).sum(0),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "shifted": lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)]),
    "table": lambda x: x + jnp.asarray(floats(9, 1, 1))[: x.shape[0]],
    "scan": lambda x: lax.scan(lambda c, y: (c + y, c), x[0] * 0, x)[1],
    "pooled": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1, 1), (1, 1, 1), "SAME"),
    "branch": lambda x: x if x.shape[0] > 2 else -x,
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_split_to_fit_a_budget(name):
    fn, buckets = INDEPENDENT[name], {"b": ps.buckets.budget(8, per="s"), "s": [4]}
    model = ps.export(fn, floats(2, 3, 3), dynamic_axes=("b, s, 3",), buckets=buckets)
    check(model, fn, [(floats(5, 3, 3),), (jnp.asarray(floats(4, 4, 3)),)], compiles=1)


@pytest.mark.parametrize("name", ENTANGLED)
def test_entangled_rows_are_never_split(name):
    fn, buckets = ENTANGLED[name], {"b": ps.buckets.budget(8, per="s"), "s": [4]}
    whole, halves = (
        fn(jnp.asarray(x := floats(4, 3, 3))),
        [fn(jnp.asarray(h)) for h in (x[:2], x[2:])],
    )
    assert not np.allclose(whole, np.concatenate(halves))
    model = ps.export(fn, floats(2, 3, 3), dynamic_axes=("b, s, 3",), buckets=buckets)
    with pytest.raises(ps.ShapeError, match="b=4 is past its budget"):
        model(x)


def test_warming_up_for_map_leaves_nothing_to_compile():
    model = export_encoder(buckets={"batch": [2], "seq": [8]})
    assert len(model.buckets(max_batch=4)) == 4
    model.warmup(max_batch=4)
    with count_compiles() as seen:
        model.map([(ids(1 + n % 2, n),) for n in range(1, 6)], max_batch=4)
    assert not seen and model.stats.compiles == 4


@pytest.mark.parametrize("max_batch", [1, 4])
def test_rows_without_a_max_need_only_the_batches(tmp_path, max_batch):
    def fn(x, shift):
        return (x - x.mean(0) + shift).T, shift + 1, x.sum(0)

    model = ps.export(fn, floats(2, 3), floats(), dynamic_axes=("s, b", None), buckets={"s": [8]})
    model.save(tmp_path / "m", precompile=True, max_batch=max_batch)
    requests = [(floats(s, b), floats()) for s, b in [(3, 2), (8, 4), (5, 11), (1, 1)]]
    check_map(ps.load(tmp_path / "m", on_miss="error"), fn, requests, 0, max_batch=max_batch)


@pytest.mark.parametrize(
    "n", [ps.Dim("n", max=12), pytest.param(ps.Dim("n", min=0), marks=pytest.mark.long)]
)
def test_many_graphs_are_joined(n, reloaded):
    def fn(w, graph):
        h = graph["nodes"] @ w["in"]
        return graph_loss(w, graph), jnp.tanh(h - h.sum(0)).T[:, 1:]

    examples = graphs(*np.arange(70) % 11 + 2)
    axes = (GRAPH_AXES | {"nodes": {0: n}},)
    model = reloaded(ps.export(fn, examples[0], params=GRAPH_WEIGHTS, dynamic_axes=axes))
    found = model.map([(x,) for x in examples])
    assert model.stats.compiles == 1
    assert_same(found, [jax.jit(fn)(GRAPH_WEIGHTS, x) for x in examples])
