"""Executables in the artifact and in the disk cache, and methods that share a file."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import polyshape as ps
from polyshape.artifact.reading import Artifact
from polyshape.runtime.executables import storage
from tests.harness import (
    WEIGHTS,
    assert_same,
    check,
    encode,
    export_encoder,
    floats,
    ids,
    run_python,
    sentence,
)

CALLS = [(ids(1, 3),), (ids(3, 7),), (ids(4, 8),)]


@pytest.fixture(scope="module")
def precompiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("precompiled") / "m"
    export_encoder().save(path, precompile=True)
    return path


def test_executables_load_lazily(precompiled):
    model = ps.load(precompiled, promote=False)
    assert model.stats.loads == 0
    check(model, encode, CALLS, compiles=0)
    assert model.stats.loads == 2
    other = jax.tree.map(lambda w: w + 1, WEIGHTS)
    check(
        model.with_params(other), lambda x: sentence(jax.tree.map(jnp.asarray, other), x), CALLS, 0
    )


def test_a_fresh_process_runs_a_cholesky_with_no_compile(tmp_path):
    def fn(a, key):
        return jnp.linalg.cholesky(a), jax.random.fold_in(key, a.shape[0]), 1.0 * a.shape[0]

    key = jax.random.key(0)
    model = ps.export(fn, floats(2, 2), key, dynamic_axes=("n, n", None), buckets=[4, 8])
    model.save(tmp_path / "m", precompile=True)
    script = """
import sys, jax, numpy as np, polyshape as ps
from examples.counting import count_compiles
a, key = 1 + np.eye(5, dtype="f"), jax.random.key(0)
with count_compiles() as seen:
    factor, folded, weak = ps.load(sys.argv[1], on_miss="error")(a, key)
np.testing.assert_allclose(factor, np.linalg.cholesky(a), atol=1e-6)
assert folded == jax.random.fold_in(key, 5) and weak == 5 and weak.weak_type
print(len(seen))
"""
    assert run_python("-c", script, tmp_path / "m") == "0\n"


@pytest.mark.parametrize("fact", ["jaxlib", "platform", "hardware"])
def test_another_machines_executables_are_never_run(precompiled, monkeypatch, fact):
    original = storage.machine
    monkeypatch.setattr(storage, "machine", lambda *args: original(*args) | {fact: "other"})
    monkeypatch.setattr(storage, "deserialize", None)
    with pytest.warns(ps.FallbackWarning, match=f"{fact} .*, not 'other'") as caught:
        check(ps.load(precompiled, promote=False), encode, CALLS, compiles=2)
    assert len(caught) == 1


def test_precompiling_keeps_the_executables_of_other_machines(tmp_path, monkeypatch):
    path, original = tmp_path / "m", storage.machine
    machines = [{}, {"hardware": "other"}, {"jaxlib": "other"}]

    def move_to(facts):
        monkeypatch.setattr(storage, "machine", lambda *args: original(*args) | facts)

    ps.export(jnp.cumsum, floats(2), dynamic_axes=("n",), buckets=[8]).save(path, precompile=True)
    for facts in machines[1:]:
        move_to(facts)
        with pytest.warns(ps.FallbackWarning, match="precompiled for [^;]*$"):
            model = ps.load(path)
        model.save(path, precompile=True)
    ps.load(path).save(path, precompile=True)
    assert len(Artifact(path).manifest.methods["main"].executables) == len(machines)
    for facts in machines:
        move_to(facts)
        check(ps.load(path, on_miss="error"), jnp.cumsum, [(floats(5),)], compiles=0)


def test_a_file_that_is_replaced_is_not_read_by_mistake(precompiled, tmp_path):
    path = tmp_path / "m"
    ps.load(precompiled).save(path, precompile=True)
    model = ps.load(path)
    ps.export(jnp.sum, floats(2), dynamic_axes=("n",)).save(path)
    check(model, encode, CALLS, compiles=0)


def test_a_file_that_is_overwritten_in_place_is_compiled_afresh(precompiled, tmp_path):
    path = tmp_path / "m"
    path.write_bytes(precompiled.read_bytes())
    model = ps.load(path)
    path.write_bytes(b"")
    with pytest.warns(ps.FallbackWarning, match="checksum"):
        check(model, encode, CALLS[:1], compiles=1)


def test_precompile_needs_a_max(tmp_path):
    with pytest.raises(ps.SpecError, match="'batch' has no max"):
        export_encoder(buckets=None).save(tmp_path / "m", precompile=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_the_disk_cache_is_shared_and_survives_damage(encoder_file, tmp_path):
    script = "import sys, polyshape as ps; ps.load(sys.argv[1], cache_dir=sys.argv[2]).warmup()"
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: run_python("-c", script, encoder_file, tmp_path), range(2)))
    assert len(list(tmp_path.iterdir())) == 6
    check(ps.load(encoder_file, cache_dir=tmp_path), encode, CALLS, compiles=0)
    files = sorted(tmp_path.iterdir())
    contents = [file.read_bytes() for file in files]
    for file, data in zip(files, [*contents[1:4], b"", contents[4][:-1], contents[0]], strict=True):
        file.write_bytes(data)
    check(ps.load(encoder_file, cache_dir=tmp_path, promote=False), encode, CALLS, compiles=2)
    check(ps.load(encoder_file, cache_dir=tmp_path, promote=False), encode, CALLS, compiles=0)


def test_methods_share_weights_in_the_file_and_in_memory(tmp_path):
    def lookup(params, ids):
        return params["words"][ids].sum(0)

    path = tmp_path / "m"
    other = ps.export(lookup, ids(2), dynamic_axes=("n",), params=WEIGHTS, buckets=[4])
    ps.save(path, {"encode": export_encoder(buckets=[8]), "lookup": other}, precompile=True)
    stored = [k for k in safetensors.numpy.load_file(path) if k.startswith("weights")]
    assert len(stored) == len(WEIGHTS)
    a, b = (ps.load(path, method=name) for name in ("encode", "lookup"))
    check(a, encode, CALLS, compiles=0)
    assert_same(b(ids(3)), lookup(WEIGHTS, ids(3)))
    shared = zip(a.specialize(batch=1, seq=1).weights, b.specialize(n=1).weights, strict=True)
    assert all(x is y for x, y in shared)
    for method in (None, "decode"):
        with pytest.raises(ps.ArtifactError, match="has 'encode', 'lookup'"):
            ps.load(path, method=method)
    with pytest.raises(ps.SpecError, match="models by name"):
        ps.save(path, {"f": np.sum})


WITH_JAX_CACHE = """
import sys, jax, polyshape as ps
jax.config.update("jax_compilation_cache_dir", sys.argv[2] + "/jax")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
def save(name):
    jax.clear_caches()
    model = ps.load(sys.argv[1], buckets=[8], cache_dir=f"{sys.argv[2]}/{name}.cache")
    model.save(f"{sys.argv[2]}/{name}", precompile=True)
save("first"), save("second")
"""


def test_jaxs_persistent_cache_leaves_no_executable_without_its_kernels(encoder_file, tmp_path):
    run_python("-c", WITH_JAX_CACHE, encoder_file, tmp_path)
    options = {"buckets": [8], "promote": False}
    check(ps.load(tmp_path / "second", **options), encode, CALLS, compiles=0)
    check(ps.load(encoder_file, cache_dir=tmp_path / "second.cache", **options), encode, CALLS, 0)
