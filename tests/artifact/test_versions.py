"""Files under other versions of JAX and on other machines. `make test-versions` uses two JAXes."""

import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.extend import mlir

import polyshape as ps
from polyshape.artifact.reading import Artifact
from polyshape.artifact.writing import _Entries
from polyshape.lowering import compat, cpu_features, portable
from polyshape.lowering.lifted import read_module
from tests import golden
from tests.harness import check, floats


def centre(x):
    return x - x.mean()


def export(fn=centre):
    return ps.export(fn, floats(2), dynamic_axes=("n",), buckets=[8])


def test_modules_are_written_in_the_version_of_the_oldest_jax(tmp_path):
    stock = jax.export.export(jax.jit(centre))(floats(2))
    ps.save(tmp_path / "m", {"own": export(), "stock": ps.from_exported(stock)})
    modules = [m for p in Artifact(tmp_path / "m").packages.values() for m in p.modules()]
    assert {portable.version_of(module.data) for module in modules} == {(1, 15, 0)}


def test_a_newer_type_gets_the_first_version_that_has_it(monkeypatch):
    monkeypatch.setattr(portable, "FLOOR", (1, 0, 0))

    def version(dtype):
        stock = jax.export.export(jax.jit(jnp.negative))(jax.ShapeDtypeStruct((2,), dtype))
        return portable.version_of(portable.oldest(stock.mlir_module_serialized))

    assert version(jnp.float32) == (1, 0, 0)
    assert version(jnp.float8_e3m4) == (1, 7, 0)


def saved_with(change, path, monkeypatch):
    """A file from another jaxlib, whose modules are changed."""
    add = _Entries.add

    def changed(self, kind, data):
        return add(self, kind, change(data) if kind == "modules" else data)

    with monkeypatch.context() as patch:
        patch.setattr(compat, "JAXLIB_VERSION", "9.9.9")
        patch.setattr(_Entries, "add", changed)
        export().save(path)
    return path


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [(b"v1.15.0", b"v1.99.0", "needs StableHLO 1.99.0"), (b"_v1\0", b"_v9\0", "cannot read")],
)
def test_what_cannot_be_read_is_refused_at_load(tmp_path, monkeypatch, old, new, why):
    path = saved_with(lambda data: data.replace(old, new), tmp_path / "m", monkeypatch)
    with pytest.raises(ps.ArtifactError, match=f"(?s){why}.*install jax and jaxlib '9.9.9'"):
        ps.load(path)


def test_what_another_jaxlib_wrote_runs_if_it_can_be_read(tmp_path, monkeypatch):
    def newest(data):
        version = portable.dotted(portable.newest_readable())
        return mlir.serialize_portable_artifact(read_module(data), version, True)

    model = ps.load(saved_with(newest, tmp_path / "m", monkeypatch), promote=False)
    check(model, centre, [(floats(3),), (floats(5),)], compiles=1)


def test_a_custom_call_with_no_promise_warns_once():
    def fn(x):
        return x * jax.ffi.ffi_call("my_kernel", jax.ShapeDtypeStruct((), x.dtype))(x[0])

    with pytest.raises(ValueError, match="compatibility guarantees"):
        jax.export.export(jax.jit(fn))(floats(2))
    with pytest.warns(UserWarning, match="would refuse: 'my_kernel'\\.") as caught:
        export(fn)
    assert [warning.filename for warning in caught] == [__file__]


def test_stable_calls_and_our_own_do_not_warn():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        golden.export_attention()
        ps.export(jnp.linalg.cholesky, floats(2, 2), dynamic_axes=("n, n",))
        ps.export(jnp.fft.fft, floats(2), dynamic_axes=("n",), buckets=ps.buckets.exact())


@pytest.mark.parametrize(
    ("flags", "idle", "used"),
    [("sse2 avx2 fma", "hypervisor ibrs", "avx512f"), ("fp asimd", "evtstrm ssbs", "sve")],
)
def test_executables_are_keyed_by_instructions(tmp_path, monkeypatch, flags, idle, used):
    def on(flags):
        monkeypatch.setattr(cpu_features, "flags", lambda: tuple(sorted(flags.split())))

    on(flags)
    export().save(tmp_path / "m", precompile=True)
    on(f"{flags} {idle}")
    check(ps.load(tmp_path / "m", promote=False), centre, [(floats(3),)], compiles=0)
    on(f"{flags} {used}")
    with pytest.warns(ps.FallbackWarning, match=used):
        check(ps.load(tmp_path / "m", promote=False), centre, [(floats(3),)], compiles=1)
