"""SmolLM2-135M with narrow weights: `python -m benchmarks.narrow`.

llama.cpp takes part if `llama-server` is on the PATH.
"""

from __future__ import annotations

import contextlib
import functools
import pathlib
import shutil
import subprocess
import sys
import tempfile
from typing import Any

import jax
import numpy as np

import polyshape as ps
from benchmarks import generating, llama_cpp, models
from benchmarks.decoding import TOKEN, stepper
from benchmarks.generating import CAPACITY, SEQUENCES
from benchmarks.timing import medians

KINDS = ("float32", "bfloat16", "int8", "int8 blocks")
PROMPTS, NEW_TOKENS = (40, 256), 24
# The peak of a process that loads the file and generates. Linux resets this figure at `exec`.
_PEAK = """
import re, sys, numpy as np, polyshape as ps
with ps.Generator(*(ps.load(sys.argv[1], method=name) for name in ("prefill", "decode"))) as made:
    made.generate([(np.ones((1, 20), np.int32),)], max_tokens=8)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""


def export(kind: str, path: pathlib.Path) -> None:
    params = jax.device_put(models.smollm_weights(models.smollm_params(), kind))
    ids, entry = np.zeros((1, 3), np.int32), jax.ShapeDtypeStruct((1, 3, 3, 64), np.float32)
    options = {"dynamic_axes": {"cache": {1: "past"}}, "donate_argnames": "cache"}
    methods = {
        "prefill": ps.export(models.smollm_step, ids, dynamic_axes=("1, prompt",), params=params),
        "decode": ps.export(
            models.smollm_step, TOKEN, [(entry, entry)] * 30, params=params, **options
        ),
    }
    ps.save(path, methods)


def compare_types(paths: dict[str, pathlib.Path], pairs: dict[str, Any]) -> None:
    columns = []
    steps = [
        stepper(functools.partial(decode.padded, TOKEN), prefill.padded(TOKEN.repeat(70, 1))[1])
        for prefill, decode in pairs.values()
    ]
    columns.append(medians(*steps, rounds=50))
    for length in PROMPTS:
        calls = [
            functools.partial(prefill, TOKEN.repeat(length, 1)) for prefill, _ in pairs.values()
        ]
        columns.append(medians(*calls, rounds=9))
    print(f"| | a token | prompts of {' | '.join(map(str, PROMPTS))} | peak |\n" + "|---" * 5 + "|")
    for i, (kind, path) in enumerate(paths.items()):
        peak = int(subprocess.check_output([sys.executable, "-c", _PEAK, path]))
        cells = (f"{1e3 * times[i]:.1f} ms, {times[i] / times[0]:.2f}" for times in columns)
        print(f"| {kind} | {' | '.join(cells)} | {peak} MiB |", flush=True)


def compare_rates(peers: dict[str, generating.Peer]) -> None:
    requests = generating.prompts()
    alone = generating.rates(peers, [sorted(requests, key=np.size)[SEQUENCES // 2]], 2, NEW_TOKENS)
    together = generating.rates(peers, requests, 1, NEW_TOKENS)
    print(f"\n| tokens a second | alone | {SEQUENCES} at once |\n|---|---|---|")
    for name in peers:
        print(f"| {name} | {alone[name]:.1f} | {together[name]:.0f} |")


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        paths, pairs = {kind: folder / kind for kind in KINDS}, {}
        peers: dict[str, generating.Peer] = {}
        for kind, path in paths.items():
            export(kind, path)
            pairs[kind] = [ps.load(path, method=name) for name in ("prefill", "decode")]
            generator = stack.enter_context(ps.Generator(*pairs[kind], max_batch=SEQUENCES))
            peers[kind] = functools.partial(generating.batched, generator)
        compare_types(paths, pairs)
        for kind in ("BF16", "Q8_0") if (program := shutil.which("llama-server")) else ():
            llama_cpp.write_smollm(folder / kind, kind)
            server = llama_cpp.serving(program, folder / kind, SEQUENCES, 2 * CAPACITY)
            peers[f"llama.cpp, {kind}"] = stack.enter_context(server)
        compare_rates(peers)


if __name__ == "__main__":
    main()
