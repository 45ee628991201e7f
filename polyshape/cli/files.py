"""The arrays that commands read and write: .npy, .npz, .safetensors and JSON."""

from __future__ import annotations

import io
import json
import pathlib
import re
import sys
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from polyshape.inputs.signature import ArraySpec
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.types import Array, DType
from polyshape.runtime.executables.disk import replacing
from polyshape.serving import tensors

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}
_OTHER_TYPES = {"BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def dtype_name(short: str) -> str:
    """`float32` for `f32`, and likewise for safetensors' other names. The rest stay as they are."""
    found = re.fullmatch(r"(B?F|I|U|C)([0-9]+)", short.upper())
    return _KINDS[found[1]] + found[2] if found else _OTHER_TYPES.get(short, short)


def _tensor(dtype: str, shape: Sequence[int], data: bytes) -> Array:
    return np.frombuffer(data, jnp.dtype(dtype_name(dtype))).reshape(shape)


def read_bytes(path: str) -> bytes:
    """`-` is standard input."""
    return sys.stdin.buffer.read() if path == "-" else pathlib.Path(path).read_bytes()


def read(path: str) -> Any:
    """An array, a dict of arrays, or what a JSON file holds."""
    data = read_bytes(path)
    try:
        if data.startswith((b"\x93NUMPY", b"PK")):
            loaded = np.load(io.BytesIO(data), allow_pickle=False)
            return (
                loaded
                if isinstance(loaded, np.ndarray)
                else {k: np.asarray(loaded[k]) for k in loaded}
            )
        if path.endswith(".safetensors"):
            return {name: _tensor(**entry) for name, entry in safetensors.deserialize(data)}
        return json.loads(data)
    except Exception as error:
        raise SpecError(
            f"Cannot read {path!r}: {error}.",
            Suggestion("give a .npy, .npz, .safetensors or JSON file of numbers."),
        ) from None


def read_inputs(specs: Mapping[str, ArraySpec], sources: Sequence[str]) -> dict[str, Array]:
    """Each source is `FILE` or `NAME=FILE`. Files without names fill the other inputs in order.

    An int that is a size may also be given as `NAME=NUMBER`.
    """
    named: list[tuple[str, Array]] = []
    bare: list[Array] = []
    for source in sources:
        name, _, path = source.partition("=")
        is_size = isinstance(specs.get(name), tensors.SizeSpec)
        if is_size and path and not pathlib.Path(path).suffix[1:].isalpha():
            if not re.fullmatch(r"-?[0-9]{1,20}", path):
                raise SpecError(f"The input {name!r} is a size; {path!r} is no int and no file.")
            named.append((name, int(path)))
        elif path and not pathlib.Path(source).exists():
            named.append((name, read(path)))
        elif isinstance(value := read(source), dict):
            # `np.savez` calls the arrays that it is given by position arr_0, arr_1, ...
            bare += [value.pop(f"arr_{i}") for i in range(len(value)) if f"arr_{i}" in value]
            named += value.items()
        else:
            bare.append(value)
    free = [name for name in specs if name not in dict(named)]
    if len(bare) > len(free):
        raise SpecError(f"There are more arrays than the model's inputs, {', '.join(specs)}.")
    named += zip(free, bare, strict=False)
    tensors.check_names([name for name, _ in named], specs, "input", True)
    return {name: _typed(x, tensors.as_numbers(specs[name]).dtype, name) for name, x in named}


def _typed(value: object, dtype: DType, name: str) -> Array:
    """NumPy's files lack bfloat16 and its kin: they hold those as raw bytes, or as wider floats."""
    if not isinstance(value, np.ndarray):
        return tensors.from_json(value, dtype, name)
    if dtype.isbuiltin != 1 and value.dtype == np.dtype((np.void, dtype.itemsize)):
        return value.view(dtype)
    if dtype.isbuiltin != 1 and jnp.issubdtype(dtype, jnp.floating) and value.dtype.kind == "f":
        return tensors.narrowed(value, dtype, name)
    return value


def check_output(path: str | None) -> None:
    if path is not None and not path.lower().endswith((".npy", ".npz", ".json")):
        raise SpecError(f"--out must end in .npy, .npz or .json; got {path!r}.")


def write_outputs(results: Mapping[str, Array], path: str | None) -> None:
    suffix = ".json" if path is None else path[path.rindex(".") :].lower()
    # NumPy's files lack bfloat16 and its kin, and float32 holds them all exactly.
    plain = {k: x.astype(np.float32) if x.dtype.isbuiltin != 1 else x for k, x in results.items()}
    out = io.BytesIO()
    if suffix == ".json":
        lists = {name: x.tolist() for name, x in plain.items()}
        out.write(json.dumps(lists, default=lambda z: [z.real, z.imag]).encode() + b"\n")
    elif suffix == ".npz":
        with zipfile.ZipFile(out, "w") as archive:
            for name, x in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, x)
    elif len(plain) == 1:
        np.save(out, *plain.values())
    else:
        raise SpecError(f"A .npy file holds one array, not {len(plain)}.", Suggestion("use .npz."))
    write(path, out.getvalue())


def write(path: str | None, data: bytes) -> None:
    """To a file, which is replaced whole or not at all, or else to standard output."""
    if path is None:
        sys.stdout.write(data.decode())
        return
    try:
        with replacing(path) as temporary:
            pathlib.Path(temporary).write_bytes(data)
    except OSError as error:
        raise SpecError(f"Cannot write {path!r}: {error.strerror or error}.") from None
