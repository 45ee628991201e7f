"""Builds the CPU kernels. If they cannot be built, polyshape is installed without them."""

from __future__ import annotations

import importlib.util
import pathlib
import shutil
import sysconfig

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FOLDER = pathlib.Path("polyshape", "kernels")
# No flag names a processor: the instruction set is chosen at run time.
FLAGS = "-std=c++17 -O3 -g0 -ffp-contract=fast -fno-math-errno -fvisibility=hidden -Wno-psabi"
# The kernels call nothing of Python's, so one build serves every version that has a stable ABI.
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class Build(build_ext):
    def run(self) -> None:
        super().run()
        # Python that is started in the checkout imports the checkout, so that gets a copy.
        for built in map(pathlib.Path, self.get_outputs()):
            if built.exists() and not self.inplace:
                (FOLDER / built.name).unlink(missing_ok=True)  # A process may have it loaded.
                shutil.copy(built, FOLDER)


def xla_headers() -> list[str]:
    jaxlib = importlib.util.find_spec("jaxlib")
    folders = (jaxlib and jaxlib.submodule_search_locations) or []
    return [f"-isystem{pathlib.Path(folder, 'include')}" for folder in folders]


kernels = Extension(
    "polyshape.kernels._native",
    sources=sorted(map(str, FOLDER.glob("native/*.cc"))),
    depends=sorted(map(str, FOLDER.glob("native/*.h"))),
    extra_compile_args=[*FLAGS.split(), *xla_headers()],
    language="c++",
    optional=True,
    py_limited_api=HAS_STABLE_ABI,
)
setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_STABLE_ABI else {},
)
