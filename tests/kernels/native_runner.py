"""Stands in for the kernel's call, and runs a build of kernel_runner.cc instead.

`make test-sanitized` and `make test-arm` put its command in POLYSHAPE_KERNEL_RUNNER.
"""

import atexit
import functools
import os
import shlex
import subprocess
import threading

import jax
import numpy as np

from polyshape.kernels.plan import TYPES
from tests.harness import garbage

COMMAND = shlex.split(os.environ.get("POLYSHAPE_KERNEL_RUNNER", ""))
INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")
_NO_SUCH_SET = 3
_one_at_a_time = threading.Lock()


def _numbers(*values):
    return np.array(values, np.int64).tobytes()


def _sized(data):
    return _numbers(len(data)) + data


def has(isa):
    done = subprocess.run([*COMMAND, isa], input=b"", capture_output=True)
    return done.returncode != _NO_SUCH_SET


@functools.cache
def _process(isa):
    process = subprocess.Popen([*COMMAND, isa], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate)
    return process


def _read(process):
    count = process.stdout.read(8)
    assert count, f"The runner has ended with status {process.wait()}."
    return process.stdout.read(int(np.frombuffer(count, np.int64)[0]))


def call(isa, plans, sizes, inputs, results, must_run=False):
    def run(sizes, *inputs):
        sizes = np.atleast_2d(sizes)
        outputs = [garbage(result.shape, result.dtype) for result in results]
        request = _numbers(must_run) + _sized(plans.encode()) + _sized(sizes.tobytes())
        request += _numbers(*sizes.shape, len(inputs), len(inputs) + len(outputs))
        for x in map(np.asarray, (*inputs, *outputs)):
            request += _numbers(x.ndim, *x.shape, TYPES.index(x.dtype)) + _sized(x.tobytes())
        with _one_at_a_time:
            process = _process(isa)
            process.stdin.write(request)
            process.stdin.flush()
            message = _read(process)
            assert not message, f"A polyshape kernel cannot run: {message.decode()}"
            return [np.frombuffer(_read(process), x.dtype).reshape(x.shape) for x in outputs]

    structs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    return jax.pure_callback(run, structs, sizes, *inputs)
