"""Saving and loading: other processes, other releases, and damaged files."""

import collections
import dataclasses
import json
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import polyshape as ps
from polyshape._model import method_of
from polyshape.artifact.container import FORMAT
from tests import golden
from tests.harness import ROOT, assert_same, check, floats, run_python

Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    item: jax.Array
    label: str = dataclasses.field(metadata={"static": True})


def containers(box, pair):
    chol = jnp.linalg.cholesky(jnp.outer(box.item, box.item) + jnp.eye(box.item.shape[0]))
    return {1: Box(chol, "out"), 2: Pair(pair.right, None), 3: [pair.left, ()]}


@pytest.fixture
def saved(tmp_path):
    args = Box(floats(2), "in"), Pair(floats(2), floats(1))
    path = tmp_path / "model with ünïcode.polyshape"
    ps.export(containers, *args, dynamic_axes={"box": ["n"]}).save(path)
    return path


def test_classes_survive(saved):
    check(
        ps.load(saved),
        containers,
        [(Box(floats(n), "in"), Pair(floats(2), floats(1))) for n in (3, 4)],
        1,
    )


def test_a_process_without_the_classes_gets_stand_ins(saved, tmp_path):
    script = """
import sys, numpy as np, polyshape as ps
one = np.ones(2, "f")
out = ps.load(sys.argv[1])({"item": np.ones(3, "f")}, {"left": one, "right": one[:1]})
assert type(out[1]) is dict and out[2]._fields == ("left", "right") and out[2].right is None
assert out[3][1] == () and not any(name.startswith("tests") for name in sys.modules)
np.testing.assert_allclose(out[1]["item"], np.linalg.cholesky(1 + np.eye(3)), 1e-6)
print("served")
"""
    assert "served" in run_python("-c", script, saved, cwd=tmp_path)


def test_the_file_holds_no_paths(saved):
    data = saved.read_bytes()
    assert str(ROOT).encode() not in data and sys.prefix.encode() not in data


def test_weights_of_every_kind_and_x64(reloaded):
    def fn(params, x):
        noise = jax.random.normal(params["key"], dtype=x.dtype)
        return x.mean() * params["wide"] + noise, params["half"], params["flag"], params["empty"]

    with jax.enable_x64():
        params = {
            "key": jax.random.key(3),
            "wide": np.float64(1 + 1e-12),
            "half": floats(3, 2).T.astype(jnp.bfloat16),
            "flag": np.array([True]),
            "empty": floats(0, 2),
        }
        x = floats(3).astype(np.float64)
        model, expected = (
            ps.export(fn, x, dynamic_axes=([0],), params=params),
            jax.jit(fn)(params, x),
        )
    assert_same(reloaded(model)(x), expected, 1e-14)


def test_large_closed_over_arrays_are_weights(tmp_path):
    table = floats(512, 64)

    def fn(ids):
        return jax.jit(lambda ids: jnp.asarray(table)[ids])(ids).mean(0) * (1 + (ids.shape[0] > 4))

    ps.export(fn, np.arange(3), dynamic_axes=([0],)).save(tmp_path / "m")
    entries = safetensors.numpy.load_file(tmp_path / "m")
    assert [v.nbytes for k, v in entries.items() if k.startswith("weights")] == [table.nbytes]
    assert all(v.nbytes < 20_000 for k, v in entries.items() if k.startswith("modules"))
    check(ps.load(tmp_path / "m"), fn, [(np.arange(n),) for n in (3, 5, 7)], compiles=2)


def test_users_text_stays_text(reloaded):
    nasty = '"}\n) %0 {0} \\ \u202e é'

    def fn(tree):
        with jax.named_scope(nasty):
            return {
                nasty: jax.lax.composite(lambda x, note: x - x.mean(), "my.op")(
                    tree[nasty], note=nasty
                )
            }

    fn.__name__ = nasty
    model = reloaded(ps.export(fn, {nasty: floats(2)}, dynamic_axes=([0],)))
    check(model, fn, [({nasty: floats(3)},)], compiles=1)
    (name,) = model.explain().dims
    assert_same(model.specialize(**{name: 3})({nasty: floats(3)}), fn({nasty: floats(3)}))


def rewrite(path, change, fix_checksum=True):
    with safetensors.safe_open(path, "np") as source:
        metadata = source.metadata()
    entries, manifest = (
        safetensors.numpy.load_file(path),
        json.loads(metadata["polyshape.manifest"]),
    )
    change(entries, metadata, manifest)
    metadata["polyshape.manifest"] = json.dumps(manifest)
    if fix_checksum:
        metadata["polyshape.checksum"] = (
            f"{zlib.crc32(metadata['polyshape.manifest'].encode()):08x}"
        )
    safetensors.numpy.save_file(entries, path, metadata)


DAMAGE = {
    "no file": lambda path: path.unlink(),
    "not a whole": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "not a whole polyshape": lambda path: path.write_bytes(b""),
    "not a polyshape artifact": lambda path: safetensors.numpy.save_file({"w": floats(2)}, path),
    "entry.*checksum": lambda path: path.write_bytes(path.read_bytes()[:-9] + b"\x55" * 9),
    "manifest.*checksum": lambda path: rewrite(
        path, lambda e, meta, m: m["methods"]["main"]["model"].update(x64=True), False
    ),
    f"format '{FORMAT + 1}'.*reads up to {FORMAT}": lambda path: rewrite(
        path, lambda e, meta, m: meta.update({"polyshape.format": str(FORMAT + 1)})
    ),
    "malformed.*variants": lambda path: rewrite(
        path, lambda e, meta, m: m["methods"]["main"]["model"].pop("variants")
    ),
    "malformed.*import": lambda path: rewrite(
        path,
        lambda e, meta, m: m["methods"]["main"]["model"]["signature"].update(
            constraints=["__import__('os') > 1"]
        ),
    ),
    "modules/0": lambda path: rewrite(path, lambda e, meta, m: e.pop("modules/0")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_files(saved, message):
    DAMAGE[message](saved)
    with pytest.raises(ps.ArtifactError, match=message):
        ps.load(saved)


def test_a_class_name_in_a_file_is_never_imported(saved):
    def rename(entries, metadata, manifest):
        manifest["methods"]["main"]["model"]["variants"][0]["result"]["children"][0]["class"] = (
            "this:s"
        )

    rewrite(saved, rename)
    result = ps.load(saved)(Box(floats(2), "in"), Pair(floats(2), floats(1)))
    assert type(result[1]) is dict and "this" not in sys.modules


def test_a_failed_save_loses_nothing(saved, monkeypatch):
    before, model = saved.read_bytes(), ps.load(saved)
    with pytest.raises(ps.ExportError, match="Cannot save"):
        model.save(saved.parent / "missing" / "m")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(ps.ExportError, match="No space left"):
        model.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize(
    ("name", "version"),
    [(name, v) for name, first in golden.FIRST_FORMAT.items() for v in range(first, FORMAT + 1)],
)
def test_files_of_every_format_open_and_can_be_saved_again(name, version, reloaded):
    fn, _, calls, compiles = golden.MODELS[name]
    path = golden.path_of(name, version)
    for model in (ps.load(path), reloaded(ps.load(path))):
        for args in calls:
            on_device = jax.tree.map(lambda x: jnp.asarray(x) if hasattr(x, "dtype") else x, args)
            assert_same(model(*args), fn(*on_device))
        assert model.stats.compiles == compiles
        (variant, *_) = method_of(model).package.variants
        assert name != "kernels" or (model.explain().kernel_share, len(variant.packed)) == (1, 2)
        if name == "checked":
            with pytest.raises(ps.CheckError, match=r"a pure_callback.*\n  at golden.py:\d+"):
                model(floats(5) - 20, 3)
