"""Files that several processes use: an open artifact, a save under way, and the disk cache."""

import concurrent.futures
import errno
import fcntl
import os
import pathlib
import subprocess
import sys

import pytest

import polyshape as ps
from polyshape.artifact import container
from polyshape.runtime.executables import disk
from tests.harness import ROOT, check, encode, ids, run_python

FORKING = """
import os, sys
from polyshape.artifact.container import Container
file, children = Container(sys.argv[1]), []
for _ in range(4):
    if not (pid := os.fork()):
        for entry in [*file.contents["checksums"]] * 300:
            file.read(entry)
        os._exit(0)
    children.append(pid)
print([os.waitpid(pid, 0)[1] for pid in children])
"""


@pytest.mark.long
def test_forked_workers_read_one_open_file(encoder_file):
    assert run_python("-c", FORKING, encoder_file) == "[0, 0, 0, 0]\n"


def test_a_fork_is_told_once_why_it_may_hang(encoder_file, monkeypatch, caplog):
    model = ps.load(encoder_file, promote=False)
    check(model, encode, [(ids(1, 3),)], compiles=1)
    assert not caplog.text
    monkeypatch.setattr(os, "getpid", lambda parent=os.getpid(): parent + 1)  # noqa: B008
    check(model, encode, [(ids(1, 5),), (ids(2, 3),)], compiles=2)
    assert caplog.text.count("forked after the model was loaded") == 1


def test_reading_leaves_the_shared_position_alone(encoder_file, monkeypatch):
    monkeypatch.setattr(container, "_MAX_READ", 7)
    file = container.Container(encoder_file)
    os.lseek(file._file.fileno(), 3, os.SEEK_SET)
    for entry in file.contents["checksums"]:
        assert file.read_bytes(entry) in encoder_file.read_bytes()
        assert os.lseek(file._file.fileno(), 0, os.SEEK_CUR) == 3


# Like safetensors, it writes to a file of its own beside the path that it is given.
SAVING = """
import os, pathlib, sys, safetensors.numpy, polyshape as ps
def save_file(entries, path, metadata):
    pathlib.Path(path).with_name(".tmpAbC123").write_bytes(b"half")
    print(flush=True)
    sys.stdin.readline()
safetensors.numpy.save_file = save_file
ps.load(sys.argv[1]).save(sys.argv[2])
"""


def test_a_save_removes_what_a_killed_one_left_but_not_a_live_one(encoder_file, tmp_path):
    model, command = ps.load(encoder_file), [sys.executable, "-c", SAVING, encoder_file]
    (tmp_path / ".mine.polyshape.tmp").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, tmp_path / "a"], cwd=ROOT, **pipes) as other:
        assert other.stdout.readline()
        model.save(tmp_path / "b")
        assert [p.read_bytes() for p in tmp_path.rglob(".tmpAbC123")] == [b"half"]
        other.kill()
    model.save(tmp_path / "b")
    assert sorted(os.listdir(tmp_path)) == [".mine.polyshape.tmp", "b"]


def write(path):
    with disk.replacing(path) as temporary:
        pathlib.Path(temporary).write_text(path.name)


def test_saves_side_by_side_all_arrive(tmp_path):
    paths = [tmp_path / str(i) for i in range(200)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(write, paths))
    assert [p.read_text() for p in paths] == [p.name for p in paths]
    write(paths[0])
    assert sorted(tmp_path.iterdir()) == sorted(paths)


def test_without_locks_saves_work_and_remove_nothing(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with disk.replacing(tmp_path / "a") as temporary:
        write(tmp_path / "b")
        pathlib.Path(temporary).write_text("a")
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_the_cache_drops_the_least_recently_used(tmp_path):
    cache, (a, b, c, d, e) = disk.DiskCache(tmp_path, 3 * 132), (x * 64 for x in "abcde")
    (tmp_path / "notes").write_bytes(bytes(1000))
    for age, name in enumerate((a, b, c)):
        cache.write(name, bytes(100))
        os.utime(tmp_path / name, (age, age))
    assert cache.read(a) == bytes(100)
    cache.write(d, bytes(100))
    cache.write(e, bytes(1000))
    assert sorted(os.listdir(tmp_path)) == [a, c, d, "notes"]


def test_the_cache_touches_nothing_that_it_did_not_write(tmp_path):
    cache, (a, b, c, d, e, f) = disk.DiskCache(tmp_path, 132), (x * 64 for x in "abcdef")
    cache.write(a, bytes(100))
    (tmp_path / b).write_bytes(bytes(1000))  # Named by its hash, as in a download cache.
    (tmp_path / c).write_bytes((tmp_path / a).read_bytes())
    (tmp_path / d).mkdir()
    (tmp_path / e).symlink_to(tmp_path / b)
    for name in (a, b, c):
        os.utime(tmp_path / name, (0, 0))
    assert cache.read(b) is None and cache.read(c) is None
    cache.write(e, bytes(100))
    cache.write(f, bytes(100))
    assert sorted(os.listdir(tmp_path)) == [b, c, d, e, f] and cache.read(f) == bytes(100)
    assert (tmp_path / b).read_bytes() == bytes(1000) and not (tmp_path / b).stat().st_mtime


def test_load_bounds_the_cache(encoder_file, tmp_path):
    check(
        ps.load(encoder_file, cache_dir=tmp_path, promote=False), encode, [(ids(1, 3),)], compiles=1
    )
    (first,) = tmp_path.iterdir()
    os.utime(first, (0, 0))
    limit = first.stat().st_size * 7 // 4
    model = ps.load(encoder_file, cache_dir=tmp_path, max_cache_bytes=limit, promote=False)
    check(model, encode, [(ids(1, 7),)], compiles=1)
    (second,) = tmp_path.iterdir()
    assert second != first
    with pytest.raises(ps.SpecError, match="max_cache_bytes"):
        ps.load(encoder_file, max_cache_bytes=0)
