"""Whatever happens to a file, it gives the right answer or a clean refusal."""

import json
import os
import signal
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import polyshape as ps
from polyshape.artifact import container
from tests.artifact.test_artifact import rewrite
from tests.harness import ROOT, assert_same, encode, export_encoder, floats, ids, run_python


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("integrity") / "m"
    export_encoder(buckets=[4]).save(path, precompile=True)
    return path.read_bytes()


def mutate(data, rng):
    """Flips, overwrites, inserts, deletes or cuts, half the time within the first part."""
    data = bytearray(data)
    at = rng.integers(len(data) if rng.integers(2) else min(len(data), 2 ** rng.integers(3, 14)))
    length = 2 ** rng.integers(0, 7)
    match rng.integers(6):
        case 0:
            data[at] ^= 1 << rng.integers(8)
        case 1:
            data[at : at + length] = rng.bytes(len(data[at : at + length]))
        case 2:
            data[at:at] = rng.bytes(length)
        case 3:
            del data[at : at + length]
        case 4:
            del data[at:]
        case 5:
            data[at] = rng.choice(list(b'0123456789 ,:"[]{}-'))
    return bytes(data)


@pytest.mark.long
def test_two_thousand_mutations_of_the_bytes(original, tmp_path):
    rng, path, x = np.random.default_rng(0), tmp_path / "m", ids(2, 3)
    expected, refused = encode(x), 0
    for _ in range(2000):
        path.write_bytes(mutate(original, rng))
        try:
            assert_same(ps.load(path, on_miss="error")(x), expected)
        except ps.ArtifactError:
            refused += 1
    assert refused > 1900


def places(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from places(node[key], (*path, key))


def garbling(rng):
    """A change for `rewrite` that replaces or deletes one part of a manifest."""
    values = [None, True, -1, 10**30, 1.5, "", "nothing", [], {}, [[]], [None], {"a": 1}]

    def change(entries, metadata, manifest):
        options = list(places(manifest))[1:]
        *parents, key = options[rng.integers(len(options))]
        for step in parents:
            manifest = manifest[step]
        if rng.integers(4):
            manifest[key] = values[rng.integers(len(values))]
        else:
            del manifest[key]

    return change


@pytest.mark.long
def test_a_manifest_of_the_wrong_form_is_refused_though_its_checksum_is_right(original, tmp_path):
    """Such a file may describe another model. It must still never crash or raise a bare error."""
    change, path, refused = garbling(np.random.default_rng(0)), tmp_path / "m", 0
    for _ in range(600):
        path.write_bytes(original)
        rewrite(path, change)
        try:
            with warnings.catch_warnings(action="ignore", category=ps.FallbackWarning):
                ps.load(path, on_miss="error")(ids(2, 3))
        except ps.Error:
            refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("path", "value", "why"),
    [
        (("variants", 0, "work", "ops"), -1, "the work"),
        (("variants", 0, "work", "products"), [[[[], ["unknown"]], 1]], "the work"),
        (("variants", 0, "work", "elements"), [[[[], [2]], 10**400]], "the work"),
        (("variants", 0, "programs", "batched"), [], "the programs"),
        (("variants", 0, "programs", "other"), [], "Invalid enum value 'other'"),
        (("variants", 0, "other"), 1, "unknown field `other`"),
        (("signature", "arrays", 0, 0), ["other"], "the arguments"),
        (("signature", "dims", "seq", "name"), "other", "the dimensions"),
        (("variants", 0, "result", "keys", 0), {}, "the results' keys"),
        (("policies",), {}, "the buckets"),
    ],
)
def test_parts_that_do_not_fit_are_named(original, tmp_path, path, value, why):
    def change(entries, metadata, manifest):
        part = manifest["methods"]["main"]["model"]
        for step in path[:-1]:
            part = part[step]
        part[path[-1]] = value

    (tmp_path / "m").write_bytes(original)
    rewrite(tmp_path / "m", change)
    with pytest.raises(ps.ArtifactError, match=f"malformed.*{why}"):
        ps.load(tmp_path / "m")


def with_header(path, metadata):
    text = json.dumps({"__metadata__": metadata}).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return path


def test_limits_on_the_manifest(tmp_path):
    deep = "[" * 100_000 + "]" * 100_000
    metadata = {"polyshape.format": "1", "polyshape.manifest": deep}
    metadata["polyshape.checksum"] = container.checksum(deep.encode())
    with pytest.raises(ps.ArtifactError, match="100000 levels; the limit is 200"):
        ps.load(with_header(tmp_path / "deep", metadata))
    with pytest.raises(ps.ArtifactError, match=f"limit is {container.MAX_HEADER_BYTES}"):
        ps.load(with_header(tmp_path / "large", {"a": " " * container.MAX_HEADER_BYTES}))
    tree = floats(2)
    for _ in range(110):
        tree = [tree]
    with pytest.raises(ps.ExportError, match="levels; the limits are"):
        ps.export(lambda x: x, tree, dynamic_axes=({0: "n"},)).save(tmp_path / "m")


def test_brackets_in_names_are_not_nesting(reloaded):
    key = '\\"[{' * 300
    assert reloaded(ps.export(lambda x: {key: x}, floats(2), dynamic_axes=("n",)))(
        floats(1)
    ).keys() == {key}


@pytest.mark.parametrize("name", ["absent_kernel", "Absent.Kernel"])
def test_a_missing_custom_call_target(reloaded, name):
    def fn(x):
        return x * jax.ffi.ffi_call(name, jax.ShapeDtypeStruct((), x.dtype))(x[0])

    with pytest.raises(ps.ArtifactError, match=name):
        reloaded(ps.export(fn, floats(2), dynamic_axes=("n",)))(floats(2))


def test_weights_of_every_dtype(reloaded):
    names = [
        n for n in dir(ml_dtypes) if n.startswith(("float8", "float4", "bfloat", "int4", "uint4"))
    ]
    names += "bool int8 uint16 int32 uint64 float16 float64 complex64 complex128".split()
    params = {n: np.array([1, 2, 4]).astype(getattr(jnp, n)) for n in names if hasattr(jnp, n)}
    with jax.enable_x64():
        model = ps.export(lambda p, x: (p, x), floats(2), dynamic_axes=("n",), params=params)
    for name, weight in reloaded(model)(floats(3))[0].items():
        assert weight.dtype == params[name].dtype and weight.tolist() == params[name].tolist()


@pytest.mark.parametrize("fate", ["killed", "full"])
@pytest.mark.long
def test_a_save_that_is_cut_short_leaves_the_old_file(encoder_file, tmp_path, fate):
    script = """
import resource, signal, sys, polyshape as ps
model = ps.load(sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if sys.argv[3] == "killed" else signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
model.save(sys.argv[2])
"""
    path = tmp_path / "m"
    path.write_bytes(b"old")
    command = [sys.executable, "-B", "-c", script, encoder_file, path, fate]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if fate == "killed":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "ExportError: Cannot save" in done.stderr and os.listdir(tmp_path) == ["m"]
    assert path.read_bytes() == b"old"


def test_saving_keeps_a_files_permissions(encoder_file, tmp_path):
    model, path, plain = ps.load(encoder_file), tmp_path / "m", tmp_path / "plain"
    plain.touch()
    model.save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    model.save(path)
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.large
def test_weights_over_two_gibibytes_are_held_once(tmp_path):
    table = np.arange(2**20 + 2**16, dtype=np.float32)[:, None] + np.zeros(512, np.float32)
    model = ps.export(lambda t, i: t[i].mean(1), ids(2), dynamic_axes=("n",), params=table)
    model.save(tmp_path / "m")
    script = """
import re, sys, jax, numpy as np, polyshape as ps
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
jax.devices()
before = peak()
assert ps.load(sys.argv[1])(np.int32([3, 2**20 + 8, 5])).tolist() == [3, 2**20 + 8, 5]
print(peak() - before)
"""
    assert 2**31 < table.nbytes < int(run_python("-c", script, tmp_path / "m")) < 1.2 * table.nbytes
