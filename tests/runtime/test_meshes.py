"""Sharded models, on virtual CPU devices and over two processes."""

import concurrent.futures
import functools
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import polyshape as ps
from tests.harness import assert_same, check, encode, export_encoder, floats, ids, run_python

W = floats(6, 4)


def layer(w, x):
    y = jnp.tanh(x @ w)
    return y - y.mean(0), jnp.concatenate([x, x[:1]]), y.max()


def plain(x):
    return layer(W, x)


def mesh_of(*shape):
    return jax.sharding.Mesh(
        np.reshape(jax.devices()[: np.prod(shape)], shape), ("data", "model")[: len(shape)]
    )


def export(mesh, fn=layer, w=W, **options):
    rows = None if mesh is None else (NamedSharding(mesh, P("data")),)
    options = {"in_shardings": rows, "buckets": [2, 6, 14], **options}
    return ps.export(fn, floats(4, 6), dynamic_axes=("batch, 6",), params=w, **options)


CALLS = [(floats(n, 6),) for n in (1, 3, 7, 13, 14)]


@pytest.mark.parametrize("make", [lambda: mesh_of(4), lambda: jax.make_mesh((4,), ("data",))])
def test_sizes_that_the_mesh_does_not_divide(reloaded, make):
    mesh = make()
    rows = NamedSharding(mesh, P("data"))
    with pytest.raises(ValueError, match=r"dimension size is 13|divisible"):
        jax.jit(plain, in_shardings=rows)(floats(13, 6))
    model = reloaded(export(mesh, out_shardings=(rows, rows, None)))
    assert model.buckets() == [{"batch": 4}, {"batch": 8}, {"batch": 14}]
    check(model, plain, CALLS, compiles=3)
    y, longer, _ = model.padded(floats(13, 6))
    assert [s.data.shape for s in y.data.addressable_shards] == [(4, 4)] * 4
    assert_same(model(longer), plain(np.asarray(longer)))
    result = model(jax.device_put(floats(8, 6), rows))
    assert_same(result, plain(floats(8, 6)))
    assert result[0].sharding.spec == P("data")
    assert_same(model.specialize(batch=13)(floats(13, 6)), plain(floats(13, 6)))
    assert_same(model.map(CALLS[:2]), [plain(*call) for call in CALLS[:2]])


def test_sharded_weights_and_constraints_survive(tmp_path):
    mesh = mesh_of(2, 2)

    def fn(w, x):
        y, *rest = layer(w, x)
        return jax.lax.with_sharding_constraint(y, NamedSharding(mesh, P("model", "data"))), *rest

    w = jax.device_put(W, NamedSharding(mesh, P(None, "model")))
    export(mesh, fn, w).save(tmp_path / "m", precompile=True, vjp=True)
    model = ps.load(tmp_path / "m")
    check(model, plain, CALLS, compiles=0)
    for variant in (model, model.with_params(W)):
        assert variant.specialize(batch=1).weights[0].sharding.spec == P(None, "model")
    assert model.padded(floats(5, 6))[0].data.sharding.spec == P("model", "data")
    assert_same(jax.jit(model)(floats(5, 6)), plain(floats(5, 6)))
    assert_same(
        *(jax.grad(lambda x, f=f: jnp.sin(f(x)[0]).sum())(floats(5, 6)) for f in (model, plain))
    )


@pytest.mark.parametrize("explicit", [False, True])
def test_specs_under_a_context_mesh(reloaded, explicit):
    def fn(w, x):
        return layer(w, jax.lax.with_sharding_constraint(x, P("data")))[::2]

    with jax.set_mesh(jax.make_mesh((4,), ("data",)) if explicit else mesh_of(4)):
        model = export(mesh_of(4), fn, in_shardings=(P("data"),), buckets=[8, 16])
        assert_same(model(floats(5, 6)), plain(floats(5, 6))[::2])
    check(reloaded(model), lambda x: plain(x)[::2], CALLS, compiles=2)


def test_a_constraint_alone_makes_a_sharded_model(reloaded):
    rows = NamedSharding(mesh_of(4), P("data"))
    model = export(
        mesh_of(4),
        lambda w, x: layer(w, jax.lax.with_sharding_constraint(x, rows)),
        in_shardings=None,
    )
    check(reloaded(model), plain, CALLS, compiles=3)


def test_a_mesh_that_does_not_fit(reloaded):
    model = export(mesh_of(4))
    with pytest.raises(
        ps.ArtifactError, match=r"needs 4 devices, for the mesh \{'data': 4\}; it has 2"
    ):
        reloaded(model, device=jax.devices()[:2])
    with pytest.raises(ps.ArtifactError, match=r"device= is the mesh \{'data': 2, 'model': 2\}"):
        reloaded(model, device=mesh_of(2, 2))
    check(reloaded(model, device=jax.devices()[::-1]), plain, CALLS[:1], compiles=1)
    for options, message in [
        ({"in_shardings": (NamedSharding(mesh_of(4), P(None, "data")),)}, "Axis 1 of x.*size 6"),
        ({"in_shardings": (P("data"),)}, "NamedSharding"),
        ({"in_shardings": (None,) * 3}, "does not match"),
        ({"out_shardings": (NamedSharding(mesh_of(2), P()), None, None)}, "one mesh"),
    ]:
        with pytest.raises(ps.SpecError, match=message):
            export(mesh_of(4), **options)


WORKER = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
address, rank = sys.argv[2], int(sys.argv[3])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address,
    cluster_detection_method="deactivate", initialization_timeout=120,
)
import polyshape as ps
from tests.harness import count_compiles
from tests.runtime.test_meshes import CALLS, assert_same, plain
model = ps.load(sys.argv[1])
with count_compiles() as seen:
    results = [model(x) for (x,) in CALLS]
assert_same(results, [plain(x := call[0]) for call in CALLS])
print("compiles", model.stats.compiles, len(seen))
assert not model.padded(x)[0].data.is_fully_addressable
"""


@pytest.mark.long
def test_two_processes(tmp_path):
    mesh = mesh_of(2, 2)
    export(mesh, w=jax.device_put(W, NamedSharding(mesh, P("data", "model")))).save(tmp_path / "m")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        outputs = pool.map(lambda i: run_python("-c", WORKER, tmp_path / "m", address, i), range(2))
        # Three buckets, and for each the op that gathers a result from both processes.
        assert [output.splitlines()[-1] for output in outputs] == ["compiles 6 6"] * 2


@pytest.mark.parametrize("explicit", [False, True])
def test_under_a_context_mesh_with_nothing_sharded(encoder_file, explicit):
    expected = encode(ids(3, 5))
    with jax.set_mesh(jax.make_mesh((4,), ("data",)) if explicit else mesh_of(4)):
        for model in (
            ps.load(encoder_file),
            export_encoder(),
            ps.jit(encode, dynamic_axes=("b, s",)),
        ):
            assert_same(model(ids(3, 5)), expected)


def test_a_constraint_alone_over_two_mesh_axes(reloaded):
    both = NamedSharding(mesh_of(2, 2), P("data", "model"))
    model = export(None, lambda w, x: layer(w, jax.lax.with_sharding_constraint(x, both)))
    check(reloaded(model), plain, CALLS[:2], compiles=2)


@pytest.mark.parametrize("inside", [False, True])
def test_gradients_under_shard_map(inside):
    def fn(w, x):
        return jnp.tanh(x @ w).sum()

    def gradient(f):
        def total(w, x):
            return jax.lax.psum(f(w, x), "data")

        shard = functools.partial(
            jax.shard_map, mesh=mesh_of(4), in_specs=(P(), P("data")), out_specs=P()
        )
        return jax.jit(shard(jax.grad(total)) if inside else jax.grad(shard(total)))

    model = ps.export(fn, W, floats(2, 6), dynamic_axes=(None, "n, 6"))
    assert_same(gradient(model)(W, floats(12, 6)), jax.grad(fn)(W, floats(12, 6)))


def test_jit_rounds_buckets_to_the_mesh():
    rows = NamedSharding(mesh_of(4), P("data"))
    axes = ({0: ps.Dim("n", max=30)},)
    jitted = ps.jit(lambda x: x - x.mean(0), dynamic_axes=axes, buckets=[10, 50], in_shardings=rows)
    check(jitted, lambda x: x - x.mean(0), [(floats(n, 2),) for n in (4, 8, 16, 28)], compiles=2)


def _in_shards(body, taken, made):
    return jax.shard_map(body, mesh=mesh_of(4), in_specs=taken, out_specs=made)


def _pooled(x):
    return jax.lax.pmean(jax.nn.logsumexp(x, axis=-1).mean(), "data")


def _exchanged(x):
    whole = jax.lax.all_gather(x - x.mean(1, keepdims=True), "data", axis=1, tiled=True)
    turned = jax.lax.ppermute(x, "data", [(i, (i + 1) % 4) for i in range(4)])
    return jax.lax.psum_scatter(whole.cumsum(1), "data", scatter_dimension=1, tiled=True) + turned


SHARDED = {
    "free_length": lambda x: _in_shards(_pooled, P("data"), P())(x),
    "gradient": lambda x: jax.grad(_in_shards(_pooled, P("data"), P()))(x),
    "split_length": lambda x: _in_shards(_exchanged, P(None, "data"), P(None, "data"))(x),
    "pmap": lambda x: jax.pmap(_pooled, "data")(x.reshape(4, 2, -1)),
}


@pytest.mark.parametrize("how", ["jit", pytest.param("file", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", SHARDED)
def test_shard_map_is_padded(name, how, reloaded):
    fn, calls = SHARDED[name], [(floats(8, n),) for n in (20, 24, 32)]
    options = {"dynamic_axes": ({1: "n"},), "buckets": [32], "strict": True}
    model = ps.jit(fn, **options) if how == "jit" else reloaded(ps.export(fn, *calls[0], **options))
    assert_same([model(*call) for call in calls], [jax.jit(fn)(*call) for call in calls])
    assert model.stats.compiles == 1
