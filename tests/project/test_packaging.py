"""From a wheel, an sdist or git, with a compiler or none, the package works from any folder."""

import os
import shutil
import subprocess
import sys
import tarfile

import pytest

import polyshape as ps
from tests.harness import ROOT, run_python

USER_SCRIPT = """
import pathlib, sys, numpy as np, bucketing, polyshape as ps
assert bucketing.MINE and pathlib.Path(ps.__file__).parent.parent == pathlib.Path(sys.argv[1])
assert pathlib.Path(ps.__file__).with_name("py.typed").exists()
x = np.arange(5, dtype="f")
if sys.argv[2] == "export":
    ps.export(lambda x: x.mean() if x.shape[0] > 4 else x.max(), x, dynamic_axes=("n",)).save("m")
else:
    model = ps.load("m")
    print(model(x), model(x[:4]), model.explain().variants[0])
    w = np.full((300, 300), 0.5, "f")
    product = ps.jit(lambda x: x @ w, dynamic_axes=([0],))
    print(product(w[:3]).max(), product.explain().kernel_share, product.explain().kernels[:19])
"""


AS_FREE_THREADED = """
import runpy, sysconfig
sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
runpy.run_path("setup.py", run_name="__main__")
"""


@pytest.fixture
def copy(tmp_path):
    copy = tmp_path / "copy"
    ignored = shutil.ignore_patterns(
        ".*", "__pycache__", "build", "*.egg-info", "*.polyshape", "*.so"
    )
    shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
    assert not [path for path in copy.rglob("*") if path.is_symlink()]  # Git may make them files.
    return copy


@pytest.mark.long
def test_a_free_threaded_python_builds_a_wheel_of_its_own(copy):
    env = {**os.environ, "CC": "no-cc", "CXX": "no-c++"}
    run_python("-c", AS_FREE_THREADED, "bdist_wheel", cwd=copy, env=env)
    (wheel,) = copy.glob("dist/*.whl")
    assert "abi3" not in wheel.name


@pytest.mark.parametrize(
    "source", ["sdist", "git, with no compiler", pytest.param("wheel", marks=pytest.mark.large)]
)
@pytest.mark.long
def test_install(source, copy, tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    pip, offline = ["-m", "pip"], ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    env, kernels = dict(os.environ), f"1.0 {ps.capabilities()['cpu']['kernels']}"
    if source == "sdist":
        run_python("-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, cwd=copy)
        (package,) = tmp_path.glob("*.tar.gz")
        with tarfile.open(package) as archive:
            assert not [name for name in archive.getnames() if "/tests" in name]
    elif source == "wheel":
        run_python(*pip, "wheel", *offline, "--wheel-dir", tmp_path, copy, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
            subprocess.run(["git", *command], cwd=copy, check=True)
        package, kernels = f"git+{copy.as_uri()}", "0.0 they were not built"
        env |= {"CC": str(tmp_path / "no-cc"), "CXX": str(tmp_path / "no-c++")}
    run_python(*pip, "install", *offline, "--target", site, package, cwd=tmp_path, env=env)
    assert {p.name.partition("-")[0] for p in site.iterdir()} == {"polyshape", "bin"}

    home.mkdir()
    (home / "bucketing.py").write_text("MINE = True\n")
    (home / "main.py").write_text(USER_SCRIPT)
    options = {
        "cwd": home,
        "python": sys.executable,
        "env": {**os.environ, "PYTHONPATH": str(site)},
    }
    run_python("main.py", site, "export", **options)
    served = run_python("main.py", site, "serve", **options)
    assert served == f"2.0 3.0 ['n >= 5 (main.py:7)']\n75.0 {kernels}\n"
    assert "n >= 5" in run_python(site / "bin" / "polyshape", "inspect", "m", **options)
