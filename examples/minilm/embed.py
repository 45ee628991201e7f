"""Embeds sentences with the saved model: `python -m examples.minilm.embed ["sentence" ...]`.

This script does not import the model's code.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from absl import app, flags, logging
from huggingface_hub import hf_hub_download

import polyshape as ps
from examples.text import read_tokenizer

MODEL = flags.DEFINE_string("model", "minilm.polyshape", "The file that export.py saved.")
SENTENCES = [
    "A cat is asleep on the sofa.",
    "The kitten naps on the couch all afternoon.",
    "The compiler specialises the program for every new shape it sees.",
    "Each different input size triggers another slow compilation.",
    "Bake the loaf for forty minutes.",
    "Leave the bread in the oven until the crust is brown.",
]


def main(argv: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    sentences = list(argv[1:]) or SENTENCES
    tokenizer = read_tokenizer(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
    )
    model = ps.load(MODEL.value)
    tokens = [tokenizer.encode(sentence).ids for sentence in sentences]
    vectors = np.concatenate([model(np.array([ids])) for ids in tokens])
    similarity = vectors @ vectors.T - 2 * np.eye(len(sentences))
    for sentence, vector, row in zip(sentences, vectors, similarity, strict=True):
        print(f"{sentence}\n  embedding: {np.round(vector[:4], 4)} ...")
        if len(sentences) > 1:
            print(f"  closest ({row.max():.2f}): {sentences[row.argmax()]}")
    print(model.stats)


if __name__ == "__main__":
    app.run(main)
