"""Tells whether a serialised CPU executable holds the machine code that it calls.

An executable that JAX read from its persistent cache has no object files left to write. XLA
serialises and loads it all the same, and it fails when it is run.

The bytes are a header with a length in front, and then an `ExecutableAndOptionsProto`, whose
first field is XLA's `CompilationResultProto`.
"""

from __future__ import annotations

from collections.abc import Iterator

_RESULT, _THUNKS, _OBJECT_FILES = 1, 6, 8
# A thunk starts with its kind. These two call compiled functions.
_CALLING_THUNKS = (b"\x0a\x06kernel", b"\x0a\x04sort")
_VARINT, _LENGTH_DELIMITED = 0, 2


def lacks_kernels(executable: bytes) -> bool:
    """Bytes that cannot be read as described are left for XLA to judge."""
    data = memoryview(executable)
    length, start = _varint(data, 0)
    result = dict(_fields(data[start + length :])).get(_RESULT, data[:0])
    fields = dict(_fields(result))
    if _OBJECT_FILES in fields:
        return False
    thunks = bytes(fields.get(_THUNKS, b""))
    return any(kind in thunks for kind in _CALLING_THUNKS)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for i, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, at + i + 1
    return 0, len(data)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each length-delimited field."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        value, at = _varint(message, at)
        if tag & 7 == _LENGTH_DELIMITED:
            yield tag >> 3, message[at : at + value]
            at += value
        elif tag & 7 != _VARINT:
            return
