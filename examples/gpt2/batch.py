"""Continues several texts at once: `python -m examples.gpt2.batch ["text" ...]`.

The model is written for one sequence. This script does not import its code.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
from absl import app, flags, logging

import polyshape as ps

END = 50256
TEXTS = (
    "The history of the compiler began",
    "Once upon a time,",
    "The best way to learn a language is",
    "When the rain had stopped and the streets of the old town were dry again, we",
)


def main(argv: Sequence[str]) -> None:
    from huggingface_hub import hf_hub_download

    from examples.text import read_tokenizer

    logging.set_verbosity(logging.WARNING)
    path = hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
    tokenizer, texts = read_tokenizer(path), argv[1:] or TEXTS
    prefill, decode = (ps.load(flags.FLAGS.model, method=name) for name in ("prefill", "decode"))
    options = {"max_tokens": flags.FLAGS.tokens, "top_p": 0.9, "seed": 0, "stop_tokens": [END]}
    start = time.perf_counter()
    with ps.Generator(prefill, decode) as generator:
        prompts = [np.int32([tokenizer.encode(text).ids]) for text in texts]
        streams = [generator.stream(ids, **options) for ids in prompts]
        for text, stream in zip(texts, streams, strict=True):
            print(f"{text}{tokenizer.decode(list(stream))}\n[{stream.finish_reason}]\n")
        stats = generator.stats
    print(
        f"{stats.tokens} tokens in {stats.steps} steps and {time.perf_counter() - start:.1f} s, "
        f"with {stats.compiles} compiles"
    )


if __name__ == "__main__":
    flags.DEFINE_string("model", "gpt2.polyshape", "The file that export.py saved.")
    flags.DEFINE_integer("tokens", 64, "The most tokens to add to each text.")
    app.run(main)
