"""Reads and writes the safetensors container. Nothing in a file is unpickled or imported."""

from __future__ import annotations

import importlib.metadata
import json
import os
import secrets
import zlib
from typing import Any

import jax
import jaxlib
import numpy as np
import safetensors
import safetensors.numpy

from polyshape.artifact import manifest
from polyshape.bucketing.arrays import is_key
from polyshape.lowering import compat
from polyshape.lowering.errors import ArtifactError, ExportError, SpecError, Suggestion
from polyshape.runtime.bundle import Bundle
from polyshape.runtime.weights import Weights

FORMAT = 1
_DAMAGED = Suggestion("copy the file again, or export the model again.")


def version() -> str:
    try:
        return importlib.metadata.version("polyshape")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def _checksum(data: Any) -> str:
    return f"{zlib.crc32(data):08x}"


def write(path: str | os.PathLike[str], bundle: Bundle, weights: Weights) -> None:
    entries: dict[str, Any] = {}

    def store(kind: str, data: Any) -> str:
        name = f"{kind}/{len(entries)}"
        entries[name] = np.frombuffer(data, np.uint8)
        return name

    def store_array(x: jax.Array) -> dict[str, Any]:
        words = np.asarray(jax.random.key_data(x) if is_key(x.dtype) else x)
        entry = store("weights", np.ascontiguousarray(words).reshape(-1).view(np.uint8))
        return {"entry": entry, "dtype": manifest.write_dtype(x.dtype), "shape": words.shape}

    contents = {
        "producer": {"polyshape": version(), "jax": jax.__version__, "jaxlib": jaxlib.__version__},
        "model": manifest.write(bundle, lambda module: store("modules", module)),
        "params": [*map(store_array, weights.params)],
        "constants": [*map(store_array, weights.constants)],
        "checksums": {name: _checksum(data) for name, data in entries.items()},
    }
    text = json.dumps(contents, separators=(",", ":"))
    metadata = {
        "polyshape.format": str(FORMAT),
        "polyshape.manifest": text,
        "polyshape.checksum": _checksum(text.encode()),
    }
    # A file that is already there stays whole until the new one is.
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".{secrets.token_hex(8)}.polyshape.tmp")
    try:
        with open(temporary, "xb") as out:
            out.write(safetensors.numpy.save(entries, metadata))
            out.flush()
            os.fsync(out.fileno())
        os.replace(temporary, target)
    except (OSError, safetensors.SafetensorError) as error:
        raise ExportError(
            f"Cannot save to {os.fspath(path)!r}: {getattr(error, 'strerror', None) or error}.",
            Suggestion("choose a file in a folder that exists and has room."),
        ) from None
    finally:
        if os.path.exists(temporary):
            os.remove(temporary)


def read(path: str | os.PathLike[str]) -> tuple[Bundle, Weights]:
    name = repr(os.fspath(path))
    if not os.path.isfile(path):
        raise ArtifactError(
            f"There is no file {name}.", Suggestion("pass a file that model.save wrote.")
        )
    try:
        with safetensors.safe_open(os.fspath(path), framework="np") as source:
            return _read(source, name)
    except (OSError, safetensors.SafetensorError) as error:
        raise ArtifactError(
            f"{name} is not a whole polyshape artifact: {error}", _DAMAGED
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, SpecError) as error:
        raise ArtifactError(f"The manifest of {name} is malformed: {error!r}", _DAMAGED) from None


def _read(source: Any, name: str) -> tuple[Bundle, Weights]:
    metadata = source.metadata() or {}
    if "polyshape.format" not in metadata:
        raise ArtifactError(
            f"{name} is a safetensors file, but not a polyshape artifact.",
            Suggestion("pass a file that model.save wrote."),
        )
    if metadata["polyshape.format"] != str(FORMAT):
        raise ArtifactError(
            f"{name} has format {metadata['polyshape.format']!r}; this reads format {FORMAT}.",
            Suggestion("upgrade polyshape."),
        )
    text = metadata["polyshape.manifest"]
    if _checksum(text.encode()) != metadata["polyshape.checksum"]:
        raise ArtifactError(f"The manifest of {name} does not match its checksum.", _DAMAGED)
    contents = json.loads(text)

    def fetch(entry: str) -> Any:
        data = source.get_tensor(entry)
        if _checksum(data) != contents["checksums"][entry]:
            raise ArtifactError(
                f"The entry {entry!r} of {name} does not match its checksum.", _DAMAGED
            )
        return data

    def fetch_array(info: Any) -> Any:
        dtype = manifest.read_dtype(info["dtype"])
        words = (
            fetch(info["entry"]).view(np.uint32 if is_key(dtype) else dtype).reshape(info["shape"])
        )
        array = jax.device_put(words)
        return (
            jax.random.wrap_key_data(array, impl=compat.generator_name(dtype))
            if is_key(dtype)
            else array
        )

    bundle = manifest.read(contents["model"], lambda entry: bytes(fetch(entry)))
    with jax.enable_x64(bundle.x64):
        weights = Weights(
            [*map(fetch_array, contents["params"])], [*map(fetch_array, contents["constants"])]
        )
    return bundle, weights
