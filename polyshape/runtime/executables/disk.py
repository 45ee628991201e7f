"""Files that are replaced whole, and the cache of executables that processes share."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pathlib
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from typing import IO

from polyshape.inputs.options import MAX_CACHE_BYTES
from polyshape.logs import logger
from polyshape.lowering.errors import SpecError, Suggestion

if sys.platform != "win32":
    import fcntl

_SCRATCH = re.compile(r"\.[0-9a-f]{16}\.polyshape\.tmp")
_SEAL_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}")


class _Taken(OSError):
    """Another save holds a scratch folder, or has just removed it."""


def _claim(scratch: str) -> IO[bytes]:
    """Locks a scratch folder until the returned file is closed, or the process dies.

    Raises:
        OSError: Other than `_Taken`, if the file system has no locks.
    """
    if sys.platform == "win32":
        raise OSError("there is no flock")
    path = os.path.join(scratch, "lock")
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(open(path, "ab", opener=_not_following))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock.fileno()), os.stat(path)):
                raise _Taken
        except (BlockingIOError, FileNotFoundError):
            raise _Taken from None
        stack.pop_all()
        return lock


def _not_following(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


def _remove_abandoned(folder: str) -> None:
    """Removes the scratch folders of saves that were killed: those that nobody has locked."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if _SCRATCH.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(OSError), _claim(entry.path):
                    shutil.rmtree(entry.path)


@contextlib.contextmanager
def _scratch_in(folder: str) -> Iterator[str]:
    """A folder rather than a file, since safetensors puts a temporary file of its own beside it."""
    lock = None
    while True:
        scratch = os.path.join(folder, f".{secrets.token_hex(8)}.polyshape.tmp")
        os.mkdir(scratch)
        try:
            lock = _claim(scratch)
        except _Taken:  # Before it was locked, another save took it for abandoned.
            continue
        except OSError:  # Without locks, no other save can claim it either.
            pass
        break
    try:
        yield scratch
    finally:
        if lock is not None:  # First, since NFS cannot remove a folder that holds an open file.
            lock.close()
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yields a temporary path. A file at `path` stays whole until the new one is."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError("it is not a regular file")
    _remove_abandoned(os.path.dirname(target))
    with _scratch_in(os.path.dirname(target)) as scratch:
        temporary = os.path.join(scratch, "new")
        pathlib.Path(temporary).touch(exist_ok=False)
        mode = os.stat(target if os.path.exists(target) else temporary).st_mode
        yield temporary
        with open(temporary, "rb+") as written:
            os.fsync(written.fileno())
        os.chmod(temporary, mode)
        os.replace(temporary, target)


class DiskCache:
    """A file per executable: a mark, a checksum, then its bytes. Processes may share the folder.

    A file's name is 64 hex digits, and its modification time is its last use. After each write,
    the least recently used are removed until the rest fit in `max_bytes`. Other programs name
    files by a hash too, so only one that starts with the mark of its name counts as the cache's.
    """

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._max_bytes = max_bytes
        try:
            self._folder = pathlib.Path(folder).expanduser().absolute()
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except (OSError, TypeError) as error:
            raise SpecError(
                f"Cannot use {folder!r} as cache_dir: {error}.",
                Suggestion("name a folder that this process may create and write to."),
            ) from None

    def __contains__(self, name: str) -> bool:
        return os.path.isfile(self._folder / name)

    def read(self, name: str) -> bytes | None:
        try:
            data = (self._folder / name).read_bytes()
        except OSError:
            return None
        if data[:_SEAL_BYTES] != _seal(name, data[_SEAL_BYTES:]):
            return None
        with contextlib.suppress(OSError):  # The folder may be read-only.
            os.utime(self._folder / name)
        return data[_SEAL_BYTES:]

    def write(self, name: str, data: bytes) -> None:
        sealed = _seal(name, data) + data
        if len(sealed) > self._max_bytes:
            logger.warning(
                "An executable of %d bytes is not cached: max_cache_bytes is %d.",
                len(sealed),
                self._max_bytes,
            )
            return
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if os.path.islink(self._folder / name):
                raise OSError(f"{name} is a link to a file that may not be the cache's")
            with replacing(self._folder / name) as temporary:
                pathlib.Path(temporary).write_bytes(sealed)
            self._evict()
        except OSError as error:
            logger.warning("Cannot write to the executable cache: %r", error)

    def _evict(self) -> None:
        files = []
        for path in self._folder.iterdir():
            if _ENTRY.fullmatch(path.name):
                with contextlib.suppress(OSError):  # Just evicted, or another user's.
                    status = path.lstat()
                    if stat.S_ISREG(status.st_mode) and _is_marked(path):
                        files.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > self._max_bytes:
                path.unlink(missing_ok=True)


def _mark(name: str) -> bytes:
    return hashlib.sha256(f"polyshape executable {name}".encode()).digest()[: _SEAL_BYTES // 2]


def _seal(name: str, data: bytes) -> bytes:
    return _mark(name) + hashlib.sha256(data).digest()[: _SEAL_BYTES // 2]


def _is_marked(path: pathlib.Path) -> bool:
    with path.open("rb", buffering=0) as file:
        return file.read(_SEAL_BYTES // 2) == _mark(path.name)
