"""Stands in for the kernel's call, and runs a build of kernel_runner.cc instead.

`make test-sanitized` and `make test-arm` put its command in POLYSHAPE_KERNEL_RUNNER.
"""

import os
import shlex
import subprocess

import jax
import numpy as np

from tests.harness import garbage

COMMAND = shlex.split(os.environ.get("POLYSHAPE_KERNEL_RUNNER", ""))
INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")
_NO_SUCH_SET = 3


def _numbers(*values):
    return np.array(values, np.int64).tobytes()


def _sized(data):
    return _numbers(len(data)) + data


def has(isa):
    done = subprocess.run([*COMMAND, isa], input=b"", capture_output=True)
    return done.returncode != _NO_SUCH_SET


def call(isa, plans, sizes, inputs, results):
    def run(sizes, *inputs):
        sizes = np.atleast_2d(sizes)
        outputs = [garbage(result.shape, result.dtype) for result in results]
        request = _sized(plans.encode()) + _sized(sizes.tobytes())
        request += _numbers(*sizes.shape, len(inputs), len(inputs) + len(outputs))
        for x in map(np.asarray, (*inputs, *outputs)):
            request += _numbers(x.ndim, *x.shape, x.dtype == bool) + _sized(x.tobytes())
        done = subprocess.run([*COMMAND, isa], input=request, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        starts = np.cumsum([0, *(x.nbytes for x in outputs)])
        return [
            np.frombuffer(done.stdout, x.dtype, x.size, start).reshape(x.shape)
            for x, start in zip(outputs, starts, strict=False)
        ]

    return jax.pure_callback(run, list(results), sizes, *inputs)
