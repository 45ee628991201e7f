"""Files of older formats, and what keeps today's from changing by accident."""

import hashlib
import json
import platform
import shutil
import warnings

import numpy as np
import pytest
import safetensors.numpy

import polyshape as ps
from polyshape._model import method_of
from polyshape.artifact import container
from polyshape.artifact.reading import Artifact
from polyshape.lowering import cpu_features
from polyshape.runtime.calling import accounts, buckets
from polyshape.runtime.executables import storage
from tests import golden
from tests.artifact.test_artifact import rewrite
from tests.artifact.test_integrity import garbling
from tests.harness import assert_same, check, floats, run_python

CALLS = [(floats(5, 3),), (floats(7, 3),)]


def test_a_change_of_the_ir_does_not_change_the_format():
    """One that is meant needs a new format, a step in `upgrade`, and `python -m tests.golden`."""
    assert golden.fields() == golden.path_of("fields", container.FORMAT).read_text()


@pytest.mark.parametrize("name", ["guarded", "kernels", "structured", "checked", "generator"])
def test_a_file_is_written_as_it_was_read(name, tmp_path):
    path = golden.path_of(name, container.FORMAT)
    ps.save(tmp_path / "m", {m: ps.load(path, method=m) for m in Artifact(path).packages})
    before, after = (container.Container(p).contents["methods"] for p in (path, tmp_path / "m"))
    assert json.dumps(after) == json.dumps(before)


def precompiled(name, version, path, change=None, donor=None):
    """The golden file, with executables that are listed as its format listed them."""
    shutil.copy(golden.path_of(name, version), path)
    if donor is None:
        donor = path.with_name("donor")
        ps.load(path, buckets=[8]).save(donor, precompile=True)
    (group,) = container.Container(donor).contents["methods"]["main"]["executables"]
    data = safetensors.numpy.load_file(donor)

    def add(entries, metadata, manifest):
        for name in (executable["entry"] for executable in group["listed"]):
            entries[name], manifest["checksums"][name] = data[name], container.checksum(data[name])
        if change:
            change(group["machine"])
        method = manifest["methods"]["main"]
        method["executables"] = [{"machine": group["machine"], "list": group["listed"]}]

    rewrite(path, add)
    return path


def test_executables_keep_their_labels(tmp_path):
    """This one is from a file that the release of format 4 precompiled."""
    path = precompiled("kernels", 4, tmp_path / "m")
    (group,) = Artifact(path).manifest.methods["main"].executables
    if group.machine["kernels"] == "on":
        assert [e.program for e in group.listed] == ["dc028558e5cbc02d14cbfdbc8d077cf6"]
    check(ps.load(path, buckets=[8], on_miss="error"), golden.MODELS["kernels"][0], CALLS, 0)


def test_executables_that_were_keyed_by_every_flag_are_still_used(tmp_path):
    def as_in_format_2(machine):
        digest = hashlib.sha256(" ".join(cpu_features.flags()).encode()).hexdigest()[:16]
        machine["hardware"] = f"{platform.system()} {platform.machine()}, CPU features {digest}"
        del machine["kernels"]

    path = precompiled("guarded", 2, tmp_path / "m", as_in_format_2)
    check(ps.load(path, buckets=[8], on_miss="error"), golden.MODELS["guarded"][0], CALLS, 0)


@pytest.mark.parametrize("version", [1, 4])
def test_the_executables_of_steps_are_skipped_with_one_warning(tmp_path, monkeypatch, version):
    path, fn = precompiled("rolled", version, tmp_path / "m"), golden.MODELS["rolled"][0]
    with monkeypatch.context() as patch, pytest.warns(ps.FallbackWarning, match="steps") as caught:
        patch.setattr(storage, "deserialize", None)
        model = ps.load(path, buckets=[8], promote=False)
        check(model, fn, CALLS, compiles=1)
    assert len(caught) == 1
    model.save(path, precompile=True)
    assert len(Artifact(path).manifest.methods["main"].executables) == 1
    check(ps.load(path, on_miss="error"), fn, CALLS, compiles=0)


WITHOUT_MACHINE_CODE = """
import sys, jax, polyshape as ps
from polyshape.runtime.executables import storage
jax.config.update("jax_compilation_cache_dir", sys.argv[2] + ".jax")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
storage.is_whole = lambda *_: True  # As the release did that wrote format 1.
for _ in range(2):
    jax.clear_caches()
    ps.load(sys.argv[1], buckets=[8]).save(sys.argv[2], precompile=True)
"""


@pytest.mark.long
def test_executables_without_their_machine_code_are_skipped(tmp_path):
    run_python("-c", WITHOUT_MACHINE_CODE, golden.path_of("guarded", 1), tmp_path / "donor")
    path = precompiled("guarded", 1, tmp_path / "m", donor=tmp_path / "donor")
    with warnings.catch_warnings(record=True, action="always") as seen:
        model = ps.load(path, buckets=[8], promote=False)
        results = [model(*call) for call in CALLS]
    assert_same(results, [golden.MODELS["guarded"][0](*call) for call in CALLS])
    # Newer versions of XLA keep the code.
    assert model.stats.compiles == len(seen) == 1 - model.stats.loads
    assert all("without their machine code" in str(warning.message) for warning in seen)


@pytest.mark.parametrize(("name", "kind"), [("rolled", "products"), ("kernels", "in_kernels")])
def test_the_work_is_estimated_from_the_weights(name, kind):
    model = ps.load(golden.path_of(name, 4))
    work = method_of(model).package.variants[0].work
    weights = golden.LAYERS if name == "rolled" else golden.MATRICES.values()
    assert getattr(work, kind).at({"x_0": 10}) == 10 * sum(w.size for w in weights)
    assert work.share({"x_0": 10}) == (kind == "in_kernels")


def test_an_old_file_is_promoted_by_its_estimate(monkeypatch):
    """The arguments' padding alone, at 8 for each element, would not pay for the compile."""
    monkeypatch.setattr(buckets, "NEGLIGIBLE", 0)
    monkeypatch.setattr(accounts, "COMPILE_COST", 10_000)
    monkeypatch.setattr(accounts, "COMPILE_COST_PER_OP", 0)
    model, x = ps.load(golden.path_of("rolled", 4)), floats(5, 3)
    for _ in range(20):
        assert_same(model(x), golden.MODELS["rolled"][0](x))
    assert model.stats.compiles == 2


@pytest.mark.parametrize(("name", "version"), [("rolled", 1), ("checked", 4), ("heads", 4)])
def test_an_old_manifest_of_the_wrong_form_is_refused(name, version, tmp_path):
    change, path, refused = garbling(np.random.default_rng(0)), tmp_path / "m", 0
    for _ in range(100):
        shutil.copy(golden.path_of(name, version), path)
        rewrite(path, change)
        try:
            ps.load(path)
        except ps.ArtifactError:
            refused += 1
    assert refused > 50
