"""Translates sentences into German, all at once: `python -m examples.t5.translate ["text" ...]`.

This script does not import the model's code.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from absl import app, flags, logging

import polyshape as ps

END = 1
SENTENCES = (
    "Good morning.",
    "The house is wonderful.",
    "We compiled the program once, and it ran for many years.",
    "After the long meeting had ended, the engineers walked to the station in the rain.",
)


def main(argv: Sequence[str]) -> None:
    from huggingface_hub import hf_hub_download

    from examples.text import read_tokenizer

    logging.set_verbosity(logging.WARNING)
    path = hf_hub_download("google-t5/t5-small", "tokenizer.json")
    tokenizer = read_tokenizer(path)
    prefill, decode = (ps.load(flags.FLAGS.model, method=name) for name in ("prefill", "decode"))
    texts = [f"translate English to German: {text}" for text in argv[1:] or SENTENCES]
    requests = [(np.int32([tokenizer.encode(text).ids]),) for text in texts]
    with ps.Generator(prefill, decode) as generator:
        for tokens in generator.generate(requests, stop_tokens=[END]):
            print(tokenizer.decode(tokens))
        stats = generator.stats
    print(f"{stats.tokens} tokens in {stats.steps} steps, {stats.compiles} compiles")


if __name__ == "__main__":
    flags.DEFINE_string("model", "t5.polyshape", "The file that export.py saved.")
    app.run(main)
