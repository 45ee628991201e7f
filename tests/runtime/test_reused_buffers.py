"""A request is read when it is given, whatever the caller does with its arrays afterwards."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from tests.harness import assert_same, floats

AXES = {"x": {0: "n"}}


def aligned(n):
    """A buffer that XLA reads in place, as it does any that starts at a multiple of 64 bytes."""
    raw = np.zeros(4 * n + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + 4 * n].view(np.float32)


def total(x, more):
    return x.sum() + more["bias"]


def refilled(form):
    buffer, more = aligned(5), {}
    for i in range(4):
        buffer[:], more["bias"] = i, np.float32(10 * i)
        yield form(buffer, more)


FORMS = {
    "same": lambda x, more: (x, more),
    "view": lambda x, more: (x[:], more),
    "named": lambda x, more: {"x": x, "more": more},
    "on_device": lambda x, more: (jax.device_put(x), more),
    "padded": lambda x, more: (ps.Padded(jax.device_put(x), x.shape), more),
}


@pytest.fixture(scope="module")
def model():
    return ps.export(total, floats(5), {"bias": np.float32(0)}, dynamic_axes=AXES)


def expected():
    return [jax.jit(total)(*r).block_until_ready() for r in refilled(FORMS["same"])]


@pytest.mark.parametrize("form", FORMS)
def test_map_over_a_reused_buffer(model, form):
    assert_same(model.map(refilled(FORMS[form])), expected())
    assert model.stats.compiles == 1


def test_map_gives_the_first_example():
    model = ps.export(total, dynamic_axes=AXES)
    assert model.map(iter(())) == []
    assert_same(model.map(refilled(FORMS["same"])), expected())
    assert model.stats.compiles == 1


def test_map_over_arrays_that_are_deleted_once_yielded(model):
    def requests():
        for x, more in refilled(FORMS["same"]):
            x = jnp.array(x)
            yield x, more
            x.delete()
        yield x, more

    *results, last = model.map(requests(), return_exceptions=True)
    assert_same(results, expected())
    assert isinstance(last, ps.ShapeError) and "x has been deleted" in last.reason


def test_compare_sees_each_input(model):
    def wrong_at_one(x, more):
        return total(x, more) + (x[0] == 1)

    report = ps.compare(model, wrong_at_one, inputs=refilled(FORMS["same"]))
    assert report.errors == [0, 1, 0, 0]


def test_an_array_that_all_requests_share_is_copied_once():
    def fn(x, table):
        return x * table[0]

    table = floats(2**17)
    model = ps.export(fn, floats(3), table, dynamic_axes=AXES)
    model(floats(3), table)
    tracemalloc.start()
    try:
        results = model.map(((floats(3, seed=i), table) for i in range(40)), max_batch=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_same(results, [jax.jit(fn)(floats(3, seed=i), table) for i in range(40)])
    assert peak < 8 * table.nbytes and model.stats.compiles == 1


@pytest.mark.parametrize("kind", ["jit", "model", "padded"])
def test_a_buffer_that_fills_its_bucket_is_read_before_the_call_returns(kind):
    def fn(x, w):
        return (x * (w @ w @ w)[0, 0]).mean()  # The product keeps XLA from reading `x` at once.

    w, options = jnp.eye(300), {"dynamic_axes": AXES, "buckets": [16], "kernels": False}
    owner = ps.jit(fn, **options) if kind == "jit" else ps.export(fn, floats(3), w, **options)
    call, results = owner.padded if kind == "padded" else owner, []
    for buffer in aligned(15), aligned(16):
        for i in range(4):
            buffer[:] = i
            results.append(call(buffer, w))
        buffer[:] = -1
    assert [*map(float, results)] == [0, 1, 2, 3] * 2 and owner.stats.compiles == 1
