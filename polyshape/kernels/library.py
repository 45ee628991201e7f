"""Finds the compiled kernels, and registers them with XLA."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import pathlib
import re

import jax

from polyshape.lowering.rules.offers import KERNEL


class Missing(Exception):
    """The kernels cannot run in this process."""


@functools.cache
def load() -> ctypes.CDLL:
    """Raises `Missing`."""
    spec = importlib.util.find_spec(f"{__package__}._native")
    if spec is None or spec.origin is None:
        raise Missing("they were not built; install polyshape again with a C++17 compiler")
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise Missing(f"their library does not load ({error}); install polyshape again") from None
    # XLA would refuse a handler that is newer than itself, but only at the first call.
    if library.polyshape_ffi_version() > _ffi_version():
        raise Missing("they were built for a newer jaxlib; install polyshape again")
    library.polyshape_isa.restype = ctypes.c_char_p
    jax.ffi.register_ffi_target(KERNEL, jax.ffi.pycapsule(library.polyshape_kernel), "cpu")
    return library


def _ffi_version() -> int:
    header = pathlib.Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text("utf-8")
    major, minor = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)
    return 1000 * int(major) + int(minor)


def why_missing() -> str:
    """Empty if the kernels can run."""
    try:
        load()
    except Missing as error:
        return str(error)
    return ""


def instruction_set() -> str | None:
    """The one in use: "avx512", "avx2", "neon" or "portable". None without kernels."""
    return None if why_missing() else str(load().polyshape_isa().decode())


def trim_workspace() -> None:
    """Frees the memory that the kernels keep between runs."""
    if load.cache_info().currsize:
        load().polyshape_trim()
