"""Exports MiniLM once: `python -m examples.minilm.export`."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np
from absl import app, flags

import polyshape as ps
from examples.minilm import model


def export(path: str | os.PathLike[str]) -> ps.Model:
    exported = ps.export(
        model.embed,
        np.zeros((2, 9), np.int32),
        dynamic_axes={"ids": {0: "batch", 1: ps.Dim("seq", max=model.MAX_TOKENS)}},
        params=model.load_params(),
    )
    exported.save(path)
    return exported


def main(_: Sequence[str]) -> None:
    print(export(flags.FLAGS.out).explain())
    print(f"Saved {flags.FLAGS.out}")


if __name__ == "__main__":
    flags.DEFINE_string("out", "minilm.polyshape", "Where to save the model.")
    app.run(main)
