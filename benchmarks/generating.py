"""Tokens a second of distilgpt2, alone and 16 at once: `python -m benchmarks.generating`.

llama.cpp takes part if `llama-server` is on the PATH.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import polyshape as ps
from benchmarks import llama_cpp
from benchmarks.decoding import static_decode
from benchmarks.timing import medians
from examples.gpt2 import export, generate, model

SEQUENCES, LONGEST_PROMPT, NEW_TOKENS, CAPACITY = 16, 32, 96, 128
Peer = Callable[[Sequence[Any], int], list[list[int]]]


def prompts() -> list[Any]:
    rng = np.random.default_rng(0)
    lengths = rng.integers(4, LONGEST_PROMPT + 1, SEQUENCES)
    return [rng.integers(256, 5000, (1, length), np.int32) for length in lengths]


@jax.jit
def static_prefill(params: Any, ids: Any) -> Any:
    """The causal mask hides the padding at the end of each row."""
    room = ((0, 0), (0, 0), (0, CAPACITY - ids.shape[1]), (0, 0))
    return jax.tree.map(lambda x: jnp.pad(x, room)[:, None], model.prefill(params, ids)[1])


@functools.partial(jax.jit, donate_argnames="cache")
def static_step(params: Any, tokens: Any, cache: Any, lengths: Any) -> Any:
    logits, cache = jax.vmap(static_decode, (None, 0, 0, 0))(params, tokens, cache, lengths)
    return logits.argmax(-1, keepdims=True), cache, lengths + 1


def static_batch(params: Any, requests: Sequence[Any], count: int) -> list[list[int]]:
    """By hand: one fixed batch, a fixed cache, and a position for each row."""
    rows = [np.pad(ids[0], (0, LONGEST_PROMPT - ids.size)) for ids in requests]
    cache = static_prefill(params, np.stack(rows))
    tokens = np.stack([ids[:, -1:] for ids in requests])
    lengths, steps = np.int32([ids.size - 1 for ids in requests]), []
    for _ in range(count):
        tokens, cache, lengths = static_step(params, tokens, cache, lengths)
        steps.append(tokens)
    return np.reshape(steps, (count, -1)).T.tolist()


def padded(prefill: Any, decode: Any, requests: Sequence[Any], count: int) -> list[list[int]]:
    loops = (generate.greedy(decode, *prefill.padded(ids)) for ids in requests)
    return [[token for token, _ in itertools.islice(loop, count)] for loop in loops]


def batched(generator: ps.Generator, requests: Sequence[Any], count: int) -> list[list[int]]:
    return generator.generate([(ids,) for ids in requests], max_tokens=count)


def rates(
    peers: dict[str, Peer], requests: Sequence[Any], rounds: int, count: int = NEW_TOKENS
) -> dict[str, float]:
    """Tokens a second, with the time for the prompts."""
    runs = [functools.partial(peer, requests, count) for peer in peers.values()]
    times = medians(*runs, rounds=rounds)
    return {name: len(requests) * count / t for name, t in zip(peers, times, strict=True)}


def report(peers: dict[str, Peer]) -> None:
    requests = prompts()
    answers = {name: peer(requests, NEW_TOKENS) for name, peer in peers.items()}
    typical = sorted(requests, key=np.size)[SEQUENCES // 2]
    alone = rates(peers, [typical], rounds=7)
    together = rates({k: v for k, v in peers.items() if k != "`model.padded`"}, requests, rounds=3)
    print(f"| | alone | {SEQUENCES} at once | ratio | same tokens |\n|---|---|---|---|---|")
    for name, rate in alone.items():
        same = sum(a == b for a, b in zip(answers[name], answers["`model.padded`"], strict=True))
        many = (
            f"{together[name]:.0f} | {together[name] / rate:.1f}" if name in together else "- | -"
        )
        print(f"| {name} | {rate:.1f} | {many} | {same} of {SEQUENCES} |")


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        export.export(path := folder / "gpt2.polyshape")
        prefill, decode = (ps.load(path, method=name) for name in ("prefill", "decode"))
        generator = stack.enter_context(ps.Generator(prefill, decode, max_batch=SEQUENCES))
        params = jax.device_put(model.load_params())
        peers: dict[str, Peer] = {
            "`ps.Generator`": functools.partial(batched, generator),
            "`model.padded`": functools.partial(padded, prefill, decode),
            "a static batch in JAX": functools.partial(static_batch, params),
        }
        if program := shutil.which("llama-server"):
            llama_cpp.write_gpt2(weights := folder / "distilgpt2.gguf")
            server = llama_cpp.serving(program, weights, SEQUENCES, 2 * CAPACITY)
            peers["llama.cpp"] = stack.enter_context(server)
        report(peers)


if __name__ == "__main__":
    main()
