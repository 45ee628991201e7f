"""The `polyshape` command."""

import json
import pathlib
import shlex
import shutil
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import polyshape as ps
from polyshape.cli.main import main
from polyshape.ir import module
from polyshape.lowering import compat
from tests.harness import WEIGHTS, assert_same, check, encode, floats, ids, run_python

SOURCE = """
def centre(x, y):
    return x - x.mean(0) + y
def wrong(params, ids):
    return {"mean": params["words"][ids].sum(1), "tokens": params["words"][ids][..., :2]}
def scaled(params, x):
    return x * params["scale"]
def measured(x):
    return x / int(x.shape[0])
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, encoder_file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(encoder_file, "m")
    pathlib.Path("mine.py").write_text(SOURCE)
    np.save("ids.npy", ids(3, 5).astype(np.int64))

    def run(line, code=0):
        assert main(shlex.split(line)) == code
        out, err = capsys.readouterr()
        return out + err if code else out

    yield run
    sys.modules.pop("mine", None)


def test_memory_lists_the_plan(cli):
    plan = ps.load("m", buckets={"batch": [4]}).memory_plan()
    lines = [f"main at batch=4, seq={x.sizes['seq']}: {x.bytes / 2**20:.1f} MiB" for x in plan]
    assert cli("memory m --buckets batch=4").splitlines() == lines and len(lines) == 2
    assert "name one of t4" in cli("memory m --device h1000", 1)


@pytest.mark.parametrize("params", ["tests.harness:WEIGHTS", "w.safetensors"])
def test_export(cli, params):
    safetensors.numpy.save_file(WEIGHTS, "w.safetensors")
    flags = "--input 'ids=i32[b, s]' --max s=8 --buckets b=4 --buckets s=two_bit:6 --precompile"
    assert "s: padded" in cli(f"export tests.harness:sentence --params {params} {flags}")
    model = ps.load("sentence.polyshape")
    assert model.buckets() == [{"b": 4, "s": 6}, {"b": 4, "s": 8}]
    check(model, encode, [(ids(3, 5),)], compiles=0)


def test_export_takes_a_function_that_makes_the_model(cli):
    pathlib.Path("make.py").write_text(
        "from tests.harness import export_encoder\nbuild = lambda: export_encoder()"
    )
    cli("export make.py:build --out made")
    check(ps.load("made"), encode, [(ids(3, 5),)], compiles=1)


def test_inspect_runs_nothing(cli, monkeypatch):
    cli("precompile m --buckets seq=8 --max-batch 2")
    monkeypatch.setattr(module, "read_module", None)
    monkeypatch.setattr(compat, "load_executable", None)
    method = json.loads(cli("inspect m --json"))["methods"]["main"]
    assert method["inputs"] == [{"name": "ids", "dtype": "int32", "shape": ["batch", "seq"]}]
    assert method["dims"]["seq"]["max"] == 8 and method["executables"][0]["count"] == 5
    assert method["weight_bytes"] == sum(w.nbytes for w in WEIGHTS.values())
    assert "tokens: float32[batch, seq, 2]" in cli("inspect m")


def test_inspect_escapes_names(cli):
    ps.export(lambda x: {"\x1b[2J\nfake": x}, floats(2), dynamic_axes=("n",)).save("odd")
    assert "\\x1b[2J\\nfake" in cli("inspect odd")


def test_refine(cli):
    text = cli("refine m --sizes batch=3,seq=5")
    assert text == ps.load("m").specialize(batch=3, seq=5).stablehlo() and "3x5x2xf32" in text
    cli("refine m batch=3 seq=5 --out static.mlir")
    assert pathlib.Path("static.mlir").read_text() == text


def test_run_reads_and_writes_each_format(cli):
    x = ids(3, 5)
    np.savez("named.npz", ids=x)
    np.savez("bare.npz", x)
    pathlib.Path("named.json").write_text(json.dumps({"ids": x.tolist()}), "utf-16")
    pathlib.Path("bare.json").write_text(json.dumps(x.tolist()), "utf-8-sig")
    for source in (
        "ids.npy",
        "ids=ids.npy",
        "--input named.npz",
        "bare.npz",
        "named.json",
        "bare.json",
    ):
        printed = json.loads(cli(f"run m {source}"))
        assert_same({k: np.float32(v) for k, v in printed.items()}, encode(x))
    cli("run m ids.npy --out out.npz")
    assert_same(dict(np.load("out.npz")), encode(x))


def test_run_with_two_inputs(cli):
    cli("export mine:centre --input 'x=float32[2*n, 3]' --input 'y=f32[]' --out c")
    np.save("x.npy", floats(6, 3))
    pathlib.Path("y.json").write_text("2")
    cli("run c y=y.json x.npy --out y.npy")
    assert_same(np.load("y.npy"), floats(6, 3) - floats(6, 3).mean(0) + 2)
    np.savez("mixed.npz", floats(6, 3), y=np.float32(2))
    cli("run c mixed.npz --out mixed.npy")
    assert_same(np.load("mixed.npy"), np.load("y.npy"))


def test_repeated_limits_add_up(cli):
    cli("export mine:centre --input x=f32[n,m] --input y=f32[] --max n=2 --max m=2 --out c")
    assert ps.load("c").buckets() == [{"n": n, "m": m} for n in (1, 2) for m in (1, 2)]


def test_bfloat16_files(cli):
    x, scale = floats(3).astype(jnp.bfloat16), np.array([2], jnp.bfloat16)
    safetensors.numpy.save_file({"scale": scale}, "w.safetensors")
    cli("export mine:scaled --params w.safetensors --input x=bf16[n] --out c")
    for stored in (x, x.astype(np.float32)):
        np.save("x.npy", stored)
        assert json.loads(cli("run c x.npy")) == {"output": (x * scale).tolist()}


def test_compare(cli):
    assert cli("compare m tests.harness:sentence").startswith("ok")
    assert "mean differs" in cli("compare m mine:wrong --sizes batch=2,seq=3", 1)


def test_plan(cli):
    pathlib.Path("log.csv").write_text(
        "id,$len^\n" + "".join(f"{i},{n}\n" for i, n in enumerate([3, 3, 4, 9, 10]))
    )
    out = cli("plan log.csv --count 2 --column '$len^' --plot plot.png")
    assert "buckets: [4, 10]\npadding: 9.4%" in out
    assert pathlib.Path("plot.png").read_bytes().startswith(b"\x89PNG")


MISTAKES = {
    "": "usage",
    "train": "no command 'train'",
    "inspect": "missing a required argument",
    "inspect m --jason": "jason",
    "inspect ids.npy": "not a whole polyshape artifact",
    "export mine": "module:function",
    "export absent:f": "No module named 'absent'",
    "export mine:centre": "--input",
    "export mine:centre --input x=float[n]": "not a dtype",
    "export mine:centre --input x=f32[n] --input z=f32[]": "'z'",
    "export mine:centre --input x=f32[n]": "missing 1 required",
    "export mine:centre --input x=f32[n] --max m=3": "'m'",
    "export mine:measured --input x=f32[n]": "x.shape[0]",
    "export mine:measured --input x=f32[-1]": "needs a name",
    "export mine:measured --input x=f64[n]": "JAX_ENABLE_X64",
    "export mine:measured --input x=f32[n] --input x=f32[m]": "more than one",
    "export tests.harness:export_encoder --platforms cuda": "no effect without --input",
    "compare m tests.harness:sentence --tolerance nan": "tolerance must be",
    "refine m batch=3": "Expected sizes for batch, seq",
    "refine m batch=three": "batch=3,seq=17",
    "refine m batch=1 seq=1 --platform cuda": "not for cuda",
    "run m": "missing input 'ids'",
    "run m absent.npy": "No such file",
    "run m mine.py": "Cannot read",
    "run m ids.npy ids.npy": "more arrays",
    "run m ids.npy --out y.npy": "one array",
    "run m ids.npy --out absent/y.npz": "Cannot write",
    "compare m mine:centre": "failed",
    "precompile m --buckets fine": "not a bucket policy",
    "serve m --port 99999": "Cannot listen",
    "serve m --port http": "port",
    "serve m --method other": "no method",
    "plan mine.py": "column",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_a_short_message(cli, capsys, line):
    assert main(shlex.split(line)) in (1, 2)
    message = capsys.readouterr().err
    assert MISTAKES[line] in message and len(message.splitlines()) < 12


def test_as_a_process():
    assert "--max_queue" in run_python("-m", "polyshape", "serve", "--help")


def test_an_int_as_a_dimension_and_a_check(cli):
    cli("export tests.golden:roots --input 'x=f32[n]' --input 'k=int(g)' --max g=8 --out roots")
    assert "k: int(g)" in cli("inspect roots")
    np.save("x.npy", np.full(2, 7, np.float32))
    np.save("low.npy", np.full(2, -10, np.float32))
    assert json.loads(cli("run roots x.npy k=3")) == {"output": [0, 8, 16]}
    pathlib.Path("both.json").write_text('{"x": [7], "k": 2}')
    assert json.loads(cli("run roots both.json")) == {"output": [0, 4]}
    assert "k is a size, from 0 to" in cli("run roots x.npy k=-1", 1)
    assert "g must be at most 8" in cli("run roots x.npy k=9", 1)
    for value, cause in [("2.5", "holds 2.5"), ("true", "holds True"), ("[2]", "must be an int")]:
        pathlib.Path("both.json").write_text(f'{{"x": [7], "k": {value}}}')
        assert cause in cli("run roots both.json", 1)
    assert "'2.5' is no int" in cli("run roots x.npy k=2.5", 1)
    np.save("k.npy", 2)
    assert json.loads(cli("run roots x.npy k=k.npy")) == {"output": [0, 8]}
    assert "at golden.py:" in cli("run roots low.npy k=3", 1)
    assert "tensor<3xf32>, tensor<i32>" in cli("refine roots n=2 g=3")
    cli("compare roots tests.golden:roots --sizes n=3,g=5")
