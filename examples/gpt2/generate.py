"""Continues a text greedily with the saved model: `python -m examples.gpt2.generate ["text"]`.

This script does not import the model's code.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from absl import app, flags, logging

import polyshape as ps


def greedy(decode: ps.Model, logits: Any, cache: Any) -> Iterator[tuple[int, Any]]:
    """Each next token, and the cache of all before it. The cache stays on the device."""
    while True:
        token = int(np.asarray(logits).argmax())
        yield token, cache
        logits, cache = decode.padded(np.int32([[token]]), cache)


def forget(cache: Any, count: int) -> Any:
    """Drops the last entries, with no copy, as speculative decoding does after a wrong guess."""
    return jax.tree.map(lambda entries: entries[:, :, : entries.shape[2] - count], cache)


def main(argv: Sequence[str]) -> None:
    from huggingface_hub import hf_hub_download

    from examples.text import read_tokenizer

    logging.set_verbosity(logging.WARNING)
    path = hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
    tokenizer = read_tokenizer(path)
    prefill, decode = (ps.load(flags.FLAGS.model, method=name) for name in ("prefill", "decode"))
    prompt = tokenizer.encode(" ".join(argv[1:]) or "The history of the compiler began").ids
    steps = greedy(decode, *prefill.padded(np.int32([prompt])))
    tokens = [token for token, _ in itertools.islice(steps, flags.FLAGS.tokens)]
    print(tokenizer.decode(prompt + tokens).strip())
    print(f"{len(tokens)} tokens, {prefill.stats.compiles + decode.stats.compiles} compiles")


if __name__ == "__main__":
    flags.DEFINE_string("model", "gpt2.polyshape", "The file that export.py saved.")
    flags.DEFINE_integer("tokens", 256, "How many tokens to add.")
    app.run(main)
