"""What differs on an accelerator, as far as virtual CPU devices can stand in for one."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import polyshape as ps
from polyshape import _compare
from polyshape.bucketing import host
from polyshape.generation import stacks
from polyshape.lowering import backend, compat
from polyshape.runtime.arrays import resizing
from tests.harness import assert_same, count_compiles, floats

ROWS = {"dynamic_axes": ([0],), "buckets": [8]}


def centre(x):
    return x - x.mean(0)


@pytest.fixture
def trips(monkeypatch):
    """Makes every device array count as remote, and lists those that go to the host."""
    fetched, fetch = [], host.fetch
    monkeypatch.setattr(resizing, "is_remote", lambda x: type(x) is compat.ArrayImpl)
    monkeypatch.setattr(resizing, "COMPILE_COST", 3 * resizing.TRIP_COST)
    monkeypatch.setattr(host, "fetch", lambda x: fetched.append(x.shape) or fetch(x))
    return fetched


def on_mesh(x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "data")
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))


@pytest.mark.parametrize("place", [jnp.asarray, on_mesh])
@pytest.mark.parametrize("is_model", [False, True])
def test_a_shape_that_keeps_coming_stays_on_the_device(trips, place, is_model):
    x = place(floats(6, 2))
    f, seen = ps.export(centre, x, **ROWS) if is_model else ps.jit(centre, **ROWS), []
    for _ in range(4):
        trips.clear()
        with count_compiles() as compiles, jax.transfer_guard("disallow"):
            result = f(x)
        seen.append((len(trips), len(compiles) > 0))
        assert_same(result, centre(floats(6, 2)))
        assert result.sharding.is_equivalent_to(x.sharding, 2)
    assert [count for count, _ in seen] == [2, 2, 0, 0] and not seen[1][1] and not seen[3][1]


def test_a_gradient_that_keeps_coming_stays_on_the_device(trips):
    f, x = ps.jit(centre, **ROWS), jnp.asarray(floats(6, 2))
    for _ in range(4):
        trips.clear()
        result, pull = jax.vjp(f, x)
        assert_same((result, *pull(x)), (centre(x), *jax.vjp(centre, x)[1](x)))
    assert not trips


@pytest.fixture
def fetches(trips, monkeypatch):
    """Lists each array, other than a code of checks, that NumPy reads off a device."""
    seen = []

    def watched(convert):
        def fetch(x, *args, **kwargs):
            each = x if isinstance(x, list | tuple) else [x]
            seen.extend(a.shape for a in each if isinstance(a, jax.Array) and a.dtype != np.int32)
            return convert(x, *args, **kwargs)

        return fetch

    for name in ("asarray", "array", "concatenate"):
        monkeypatch.setattr(np, name, watched(getattr(np, name)))
    return seen


def assert_settles_on_the_device(fetches, run, expected):
    """The first calls go through the host. Later ones neither do that nor compile."""
    seen = []
    for _ in range(5):
        fetches.clear()
        with count_compiles() as compiles:
            actual = run()
        seen.append((bool(fetches), bool(compiles)))
        assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(actual))
        assert_same(actual, expected)
    assert seen[0][0] and seen[-1] == (False, False)


def by_row(x, shift):
    return jax.nn.softmax(x + shift), x.mean(1), jnp.ones(()) * 2, 1.5


def across_rows(x, shift):
    return x - x.mean(0) + shift, x.max()


@pytest.mark.parametrize(
    ("fn", "device"), [(by_row, 0), pytest.param(across_rows, 1, marks=pytest.mark.long)]
)
def test_map_keeps_its_batches_on_the_device(fetches, fn, device, reloaded):
    shapes, shift = [(3, 5), (1, 7), (2, 5), (3, 6), (2, 3)], np.float32(0.5)
    exported = ps.export(fn, floats(3, 5), shift, dynamic_axes=("b, n", None), buckets=[8])
    model = reloaded(exported, device=jax.devices()[device])
    requests = [(jnp.asarray(floats(*shape)), shift) for shape in shapes]
    expected = [jax.jit(fn)(*request) for request in requests]
    requests[1] = ps.Padded(jnp.pad(requests[1][0], (0, 1), constant_values=np.nan), (1, 7)), shift
    assert_settles_on_the_device(fetches, lambda: model.map(requests, max_batch=4), expected)
    assert model.stats.hits + model.stats.misses <= 5 * (4 if fn is by_row else 2)


def test_rows_past_the_last_bucket_are_split_on_the_device(fetches):
    x, shift = jnp.asarray(floats(11, 4)), jnp.float32(0.5)
    axes = {0: ps.Dim("b", max=64)}, None
    model = ps.export(by_row, x, shift, dynamic_axes=axes, buckets=[4], donate_argnums=1)
    expected = jax.jit(by_row)(x, shift)
    assert_settles_on_the_device(fetches, lambda: model(x, shift + 0), expected)


@pytest.mark.long
def test_a_padded_under_grad_and_a_selections_cotangent_stay_on_the_device(fetches):
    def selected(x):
        return x[x[:, 0] > 0]

    x, ours = jnp.asarray(floats(8, 2)), ps.jit(selected, **ROWS)
    product, padded = (
        ps.jit(lambda w, x: (w * x).sum(), dynamic_axes=(None, [0])),
        ps.Padded(x, (5, 2)),
    )

    def run():
        rows, pull = jax.vjp(ours, x)
        return pull(rows), jax.grad(product)(x[0], padded)

    assert_settles_on_the_device(fetches, run, (jax.vjp(selected, x)[1](selected(x)), x[:5].sum(0)))


@pytest.mark.parametrize("where", ["under jit", "under another default device"])
def test_arrays_stay_on_the_device_whatever_surrounds_the_call(trips, where):
    x, short, shift = jnp.asarray(floats(7, 4)), jnp.asarray(floats(3, 4)), jnp.float32(0.5)
    axes = {0: ps.Dim("b", max=64)}, None
    model = ps.export(by_row, x, shift, dynamic_axes=axes, buckets=[4])
    expected = [jax.jit(by_row)(each, shift)[:2] for each in (x, short, short, short)]

    def run():
        found = model(x, shift), model(short, shift), *model.map([(short, shift)] * 2)
        return [each[:2] for each in found]

    for _ in range(4):
        with jax.default_device(jax.devices()[where != "under jit"]):
            assert_same(jax.jit(lambda: run())() if where == "under jit" else run(), expected)


def test_a_generators_stacks_are_zeroed_on_the_device(monkeypatch):
    monkeypatch.setattr(stacks, "is_in_reach", lambda *_: False)
    monkeypatch.setattr(host, "blank", None)
    kind = jax.ShapeDtypeStruct((4, 8), np.float32, weak_type=True)
    with jax.transfer_guard("disallow_explicit"):
        made = stacks.blank(kind, jax.devices()[0])
    assert_same(made, jnp.full((4, 8), 0.0))


def test_a_large_array_never_goes_to_the_host_unless_compiles_are_forbidden(trips, reloaded):
    x = jnp.asarray(floats(5, 2**16))
    model = ps.export(centre, x, **ROWS)
    assert_same(model(x), centre(x))
    assert not trips
    strict = reloaded(model, on_miss="error")
    strict.warmup()
    assert_same(strict(x), centre(x))
    assert len(trips) == 2 and strict.stats.compiles == 1


def test_batches_gradients_and_growth_work_under_a_transfer_guard():
    def grow(x, row):
        return jnp.concatenate([x, row])

    def selected(x):
        return x[x[:, 0] > 0]

    x, short, row = (jnp.asarray(floats(n, 2)) for n in (6, 3, 1))
    model, cache = ps.export(centre, x, **ROWS), x
    step = ps.export(grow, x, row, dynamic_axes=([0], None), buckets=[8, 16])
    with jax.transfer_guard("disallow"):
        batch = model.map([(x,), (short,)])
        pulled = jax.vjp(ps.jit(centre, **ROWS), x)[1](x)
        rows, pull = jax.vjp(ps.jit(selected, **ROWS), x)
        scattered = pull(rows)
        for _ in range(4):
            cache = step.padded(cache, row)
    assert_same(batch, [centre(x), centre(short)])
    assert_same(pulled, jax.vjp(centre, x)[1](x))
    assert_same(scattered, jax.vjp(selected, x)[1](selected(x)))
    assert_same(np.asarray(cache), jnp.concatenate([x, *[row] * 4]))


def test_jit_takes_a_padded_as_it_is(trips):
    jitted, data = ps.jit(centre, **ROWS), jnp.asarray(floats(8, 2)).at[6:].set(np.nan)
    total = ps.jit(lambda x: x.sum(0), **ROWS)
    for n in 6, 5:
        assert_same(total(ps.Padded(data, (n, 2))), floats(8, 2)[:n].sum(0))
    assert not trips and total.stats.compiles == 1
    assert_same(jitted(ps.Padded(data, (5, 2))), centre(floats(8, 2)[:5]))


def test_jit_keeps_memory_kinds_and_layouts_and_an_export_refuses_them():
    device, x = jax.sharding.SingleDeviceSharding(jax.devices()[0]), floats(5, 4)
    pinned = device.with_memory_kind("pinned_host")
    assert ps.jit(centre, **ROWS, out_shardings=pinned)(x).sharding == pinned
    with pytest.warns(ps.FallbackWarning, match="host's memory"):
        result = ps.jit(centre, **ROWS)(jax.device_put(x, pinned))
    assert result.sharding == jax.jit(centre)(jax.device_put(x, pinned)).sharding
    columns = Format(Layout((1, 0)), device)
    with pytest.warns(ps.FallbackWarning, match="layouts"):
        jitted = ps.jit(centre, **ROWS, in_shardings=columns, out_shardings=columns)
        result = jitted(jax.device_put(x, columns))
    assert_same(result, centre(x))
    assert result.format.layout.major_to_minor == (1, 0)

    sharded = on_mesh(floats(2)).sharding.with_memory_kind("pinned_host")
    with pytest.raises(ps.SpecError, match="a result is to be in the host's"):
        ps.export(centre, x, **ROWS, out_shardings=sharded)
    with pytest.raises(ps.SpecError, match="a result is to be in the host's"):
        ps.export(lambda x: jax.device_put(x, jax.memory.Space.Host), x, **ROWS)


def test_default_buckets_follow_the_platform_that_loads(reloaded, monkeypatch):
    def heavy(x):
        return jnp.einsum("ni,ij,mj->nm", x, jnp.ones((4096, 4096)), x)

    x = jax.ShapeDtypeStruct((40, 4096), "float32")
    axes = ({0: ps.Dim("n", min=17, max=64)},)
    model = ps.export(heavy, x, dynamic_axes=axes, platforms=["cpu", "cuda"], kernels=False)
    assert [b["n"] for b in reloaded(model).buckets()] == [24, 32, 48, 64]
    with monkeypatch.context() as patch:
        patch.setattr(backend, "platform_of", lambda _: "cuda")
        elsewhere = reloaded(model)
        assert [b["n"] for b in elsewhere.buckets()] == [32, 64]
        assert [b["n"] for b in reloaded(model, buckets=[20, 64]).buckets()] == [20, 64]
    assert [b["n"] for b in reloaded(elsewhere).buckets()] == [24, 32, 48, 64]


def test_a_file_for_the_cpu_alone_warns_on_a_gpu_host(reloaded, monkeypatch):
    model = ps.export(centre, floats(5), **ROWS)
    monkeypatch.setattr(backend, "platform", lambda: "cuda")
    with pytest.warns(ps.FallbackWarning, match="no program for cuda"):
        reloaded(model)
    assert_same(reloaded(model, device="cpu")(floats(5)), centre(floats(5)))


@pytest.mark.skipif(importlib.util.find_spec("jax_plugins") is not None, reason="it is installed")
def test_a_card_needs_jaxs_cuda_plugin(reloaded):
    with pytest.raises(ps.SpecError, match=r"(?s)needs its CUDA plugin.*\[cuda-compile\]"):
        reloaded(ps.export(centre, floats(5), **ROWS, platforms=["cuda"]), device="H100")


def test_compare_allows_for_tf32_and_vouching_does_not(monkeypatch):
    w, x = floats(256, 64) - 0.5, floats(40, 256)

    def rounded(x):
        return jax.lax.reduce_precision(x, 8, 10) @ jax.lax.reduce_precision(w, 8, 10)

    model = ps.export(rounded, x, dynamic_axes=([0],))
    assert not ps.compare(model, lambda x: x @ w, inputs=[(x,)]).ok
    monkeypatch.setattr(_compare, "uses_tf32", lambda _: True)
    assert ps.compare(model, lambda x: x @ w, inputs=[(x,)]).ok
    assert not ps.compare(model, lambda x: x @ w, inputs=[(x,)], tolerance=1e-5).ok
    assert not ps.compare(model, lambda x: 128 / 127 * x @ w, inputs=[(x,)]).ok
    axes = ({0: ps.Dim("n", min=255, max=256)},)
    with pytest.raises(ps.ExportError, match="changes the result"):
        ps.export(
            lambda x: sum(row[0] for row in x) / len(x),
            floats(255, 1),
            dynamic_axes=axes,
            pad_values={"x": 0},
        )


def test_a_bucket_past_int32_is_named():
    model = ps.export(jnp.ravel, floats(5, 4), dynamic_axes=([0],), buckets=[8, 2**30])
    with pytest.warns(ps.FallbackWarning, match="left out.*int32"):
        assert len(model.memory_plan()) == 1


def test_compare_runs_jit_on_the_models_device(reloaded):
    seen, there = [], jax.devices()[1]

    def fn(x):
        seen.append(jax.config.jax_default_device)
        return centre(x)

    model = reloaded(ps.export(centre, floats(5), **ROWS), device=there)
    assert ps.compare(model, fn, inputs=[(floats(5),)]).ok and seen == [there]


def test_a_loaded_mesh_has_the_device_order_of_make_mesh(reloaded, monkeypatch):
    make_mesh, model = jax.make_mesh, ps.export(centre, on_mesh(floats(4)), **ROWS)
    monkeypatch.setattr(
        jax, "make_mesh", lambda *given, devices: make_mesh(*given, devices=devices[::-1])
    )
    result = reloaded(model)(jnp.ones(4))
    assert list(result.sharding.mesh.devices) == jax.devices()[1::-1]
