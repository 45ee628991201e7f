"""SmolLM2-135M served for chat: `python -m benchmarks.chat [FOLDER]`.

`FOLDER` is what `examples.smollm.export` has written. llama.cpp takes part if `llama-server` is on
the PATH.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import pathlib
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import polyshape as ps
from benchmarks import llama_cpp
from examples.smollm import export
from examples.text import read_tokenizer

LONG, USERS, TURNS = 1000, 4, 3
PASSAGE = """\
The harbour master keeps a log of every vessel that enters after dark. On Monday a trawler came in
with a torn net and two sick hands. On Tuesday the ferry was late, because fog had closed the outer
channel. On Wednesday nothing came at all, and he painted the door of his hut green. On Thursday a
yacht from the south asked for water, bread and a chart of the northern islands."""
# Each has a question, the start of its answer, and how many more tokens are asked for.
TASKS = {
    "copying": (f"Write this text twice:\n\n{PASSAGE}", f"{PASSAGE}\n\n{PASSAGE[:30]}", 75),
    "free text": ("Tell me a story about a lighthouse.", "", 160),
}
Generate = Callable[[list[int], int], list[int]]


def random_tokens(count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(100, 40000, count).tolist()


def timed(generator: ps.Generator, tokens: Sequence[int], count: int) -> float:
    start = time.perf_counter()
    generator.generate([(tokens,)], max_tokens=count)
    return time.perf_counter() - start


def shared_prefix(generator: ps.Generator) -> None:
    prefix = random_tokens(LONG, 0)
    first, second = (timed(generator, prefix + random_tokens(12, seed), 1) for seed in (1, 2))
    print(f"First token: {first:.2f} s, then {second:.3f} s: {second / first:.3f}")


def longest_gap(generator: ps.Generator) -> None:
    times: list[float] = []
    with generator.stream(random_tokens(8, 3), max_tokens=400) as stream:
        next(stream)
        reader = threading.Thread(target=lambda: times.extend(time.perf_counter() for _ in stream))
        reader.start()
        seconds = timed(generator, random_tokens(LONG, 4), 1)
    reader.join()
    gap = max(b - a for a, b in itertools.pairwise(times))
    print(f"Longest gap: {gap:.3f} s in a prompt of {seconds:.2f} s: {gap / seconds:.3f}")


def memory(generator: ps.Generator) -> None:
    """The long prompts are alike, which saves time, and no memory in the slots."""

    def peak(lengths: Sequence[int]) -> int:
        streams = [generator.stream(random_tokens(n, 0), max_tokens=40) for n in lengths]
        held = [generator.stats.state_bytes for _ in streams[-1]]
        return max(held)

    mixed, long = peak([LONG] + [30] * 15), peak([LONG] * 16)
    print(f"Slots: {mixed >> 20} MiB against {long >> 20} MiB: {mixed / long:.3f}")


def drafts(plain: ps.Generator, guessing: ps.Generator, tokenizer: Any) -> None:
    for name, (question, start, count) in TASKS.items():
        text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{start}"
        request, before = [(tokenizer.encode(text).ids,)], guessing.stats
        assert plain.generate(request, max_tokens=count) == guessing.generate(
            request, max_tokens=count
        )
        after = guessing.stats
        rounds = [[timed(g, *request[0], count) for g in (plain, guessing)] for _ in range(3)]
        ratio = statistics.median(slow / fast for slow, fast in rounds)
        right = f"{after.accepted - before.accepted} of {after.drafted - before.drafted}"
        print(f"Lookup on {name}: {ratio:.2f} times as fast; {right} guesses were right")


def conversations(name: str, generate: Generate) -> None:
    """Each turn sends the whole conversation, which begins with one system prompt."""
    system = random_tokens(400, 5)

    def talk(user: int) -> None:
        tokens = list(system)
        for turn in range(TURNS):
            tokens += random_tokens(30, 100 * user + turn + 10)
            tokens += generate(tokens, 48)

    start = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(USERS) as pool:
        list(pool.map(talk, range(USERS)))
    print(f"{USERS} chats of {TURNS} turns, {name}: {time.perf_counter() - start:.1f} s")


def main(folder: pathlib.Path, scratch: pathlib.Path) -> None:
    path = folder / "smollm.polyshape"
    step = ps.load(path if path.exists() else export.export(folder))
    with ps.Generator(step) as generator, ps.Generator(step, draft="lookup") as guessing:
        start = time.perf_counter()
        generator.warmup()
        print(f"{generator.stats.compiles} compiles: {time.perf_counter() - start:.0f} s")
        shared_prefix(generator)
        longest_gap(generator)
        memory(generator)
        drafts(generator, guessing, read_tokenizer(str(folder / "tokenizer.json")))
        conversations("polyshape", lambda x, n: generator.generate([(x,)], max_tokens=n)[0])
    if program := shutil.which("llama-server"):
        llama_cpp.write_smollm(scratch / "gguf", "BF16")
        with llama_cpp.serving(program, scratch / "gguf", USERS, 1024, caches=True) as peer:
            conversations("llama.cpp", lambda x, n: peer([np.array([x])], n)[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        main(pathlib.Path(sys.argv[1] if sys.argv[1:] else made), pathlib.Path(made))
