"""The safetensors file: a checksummed manifest, and checksummed entries of bytes."""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from polyshape.lowering.errors import ArtifactError, ExportError, Suggestion
from polyshape.lowering.types import Array
from polyshape.runtime.executables.disk import replacing

FORMAT = 6
MAX_HEADER_BYTES = 32 * 2**20
MAX_NESTING = 200
DAMAGED = Suggestion("copy the file again, or export the model again.")
_SAVED = Suggestion("pass a file that model.save wrote.")
# XLA's CPU client uses a buffer in place if it is aligned to this.
_ALIGNMENT = 64
# macOS refuses a read of 2 GiB or more.
_MAX_READ = 2**30


def checksum(data: bytes | Array) -> str:
    return f"{zlib.crc32(data):08x}"


def _nesting(text: bytes) -> int:
    """The depth of JSON text, found without recursion."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    chars = np.frombuffer(re.sub(rb'[^][{}"]+', b"", unescaped), np.uint8)
    outside = ~np.logical_xor.accumulate(chars == ord('"'))
    steps = np.isin(chars, list(b"[{")).astype(np.int8) - np.isin(chars, list(b"]}"))
    return int(np.cumsum(steps * outside, dtype=np.int32).max(initial=0))


@contextlib.contextmanager
def saving(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yields the temporary path to `write` to. A bad `path` is refused before the work is done."""
    try:
        with replacing(path) as temporary:
            yield temporary
    except (OSError, safetensors.SafetensorError) as error:
        raise ExportError(
            f"Cannot save to {os.fspath(path)!r}: {getattr(error, 'strerror', None) or error}.",
            Suggestion("choose a file in a folder that exists and has room."),
        ) from None


def write(path: str, contents: object, entries: Mapping[str, Array]) -> None:
    """`entries` are flat uint8 arrays, whose checksums `contents` lists."""
    text = json.dumps(contents, separators=(",", ":"))
    size = len(json.dumps(text)) + sum(len(name) + 96 for name in entries) + 256
    if size > MAX_HEADER_BYTES or _nesting(text.encode()) > MAX_NESTING:
        raise ExportError(
            f"The manifest would have {size} bytes and {_nesting(text.encode())} levels; the "
            f"limits are {MAX_HEADER_BYTES} and {MAX_NESTING}.",
            Suggestion("use fewer traced sizes, or flatter pytrees."),
        )
    metadata = {
        "polyshape.format": str(FORMAT),
        "polyshape.manifest": text,
        "polyshape.checksum": checksum(text.encode()),
    }
    safetensors.numpy.save_file(dict(entries), path, metadata)


class Container:
    """An open file. It stays open, so a file that replaces it later is not read by mistake.

    Entries are read, not mapped: a mapping would count as a second copy of the weights, and would
    crash the process if the file were cut short.

    Attributes:
        contents: The manifest.
        format: Its version.
        identity: Tells this version of this file from all others.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArtifactError(f"Expected a path; got a {type(path).__name__}.", _SAVED)
        self.name = repr(os.fspath(path))
        if not os.path.isfile(path):
            raise ArtifactError(f"There is no file {self.name}.", _SAVED)
        self._lock = threading.Lock()
        try:
            self._file = open(path, "rb")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            status = os.fstat(self._file.fileno())
            self.identity = (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size)
            size = int.from_bytes(self._file.read(8), "little")
            if MAX_HEADER_BYTES < size <= status.st_size:
                raise ArtifactError(
                    f"{self.name} has a header of {size} bytes; the limit is {MAX_HEADER_BYTES}."
                )
            with safetensors.safe_open(os.fspath(path), framework="np"):  # Validates the layout.
                self._entries = self._parse(self._file.read(min(size, MAX_HEADER_BYTES)))
        except (OSError, safetensors.SafetensorError) as error:
            raise ArtifactError(
                f"{self.name} is not a whole polyshape artifact: {error}", DAMAGED
            ) from None
        self._start = 8 + size
        self.contents = self._manifest(self._entries.pop("__metadata__", None) or {})
        listed = self.contents.get("checksums") if isinstance(self.contents, dict) else None
        odd = self._entries.keys() ^ (listed if isinstance(listed, dict) else {"checksums"})
        if odd:
            raise ArtifactError(
                f"{self.name} and its manifest disagree on the entry {min(odd)!r}.", DAMAGED
            )

    def _parse(self, text: bytes) -> Any:
        if (depth := _nesting(text)) > MAX_NESTING:
            raise ArtifactError(
                f"The manifest of {self.name} has {depth} levels; the limit is {MAX_NESTING}."
            )
        try:
            return json.loads(text)
        except ValueError as error:
            raise ArtifactError(
                f"The manifest of {self.name} is malformed: {error}", DAMAGED
            ) from None

    def _manifest(self, metadata: Mapping[str, str]) -> Any:
        version = metadata.get("polyshape.format")
        if version is None:
            raise ArtifactError(
                f"{self.name} is a safetensors file, but not a polyshape artifact.", _SAVED
            )
        if version not in map(str, range(1, FORMAT + 1)):
            raise ArtifactError(
                f"{self.name} has format {version[:20]!r}; this release reads up to {FORMAT}.",
                Suggestion("upgrade polyshape."),
            )
        self.format = int(version)
        text = metadata.get("polyshape.manifest", "").encode(errors="replace")
        if checksum(text) != metadata.get("polyshape.checksum"):
            raise ArtifactError(
                f"The manifest of {self.name} does not match its checksum.", DAMAGED
            )
        return self._parse(text)

    def size(self, entry: str) -> int:
        start, stop = self._entries[entry]["data_offsets"]
        return int(stop - start)

    def read(self, entry: str) -> Array:
        """An entry's bytes, checked, as an aligned uint8 array."""
        size = self.size(entry)
        room = np.empty(size + _ALIGNMENT, np.uint8)
        data = room[-room.ctypes.data % _ALIGNMENT :][:size]
        try:
            whole = self._fill(data.data, self._start + self._entries[entry]["data_offsets"][0])
        except OSError as error:
            raise ArtifactError(f"Cannot read {self.name}: {error}.", DAMAGED) from None
        if not whole or checksum(data) != self.contents["checksums"][entry]:
            raise ArtifactError(
                f"The entry {entry!r} of {self.name} does not match its checksum.", DAMAGED
            )
        return data

    def _fill(self, buffer: memoryview, offset: int) -> bool:
        """False if the file ends first. It avoids the file's position, which forks share."""
        if not hasattr(os, "preadv"):  # Windows, which does not fork.
            with self._lock:
                self._file.seek(offset)
                return self._file.readinto(buffer) == len(buffer)
        while len(buffer):
            count = os.preadv(self._file.fileno(), [buffer[:_MAX_READ]], offset)
            if not count:
                return False
            buffer, offset = buffer[count:], offset + count
        return True

    def read_bytes(self, entry: str) -> bytes:
        return bytes(self.read(entry))
