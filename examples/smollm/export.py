"""Saves the step, with the files of its tokenizer beside it: `python -m examples.smollm.export`."""

from __future__ import annotations

import pathlib
import shutil
from collections.abc import Sequence

import jax
import numpy as np
from absl import app, flags, logging

import polyshape as ps
from examples.smollm import model

FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")


def export(folder: pathlib.Path, context: int = 2048) -> pathlib.Path:
    from huggingface_hub import hf_hub_download

    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        shutil.copyfile(hf_hub_download(model.REPOSITORY, name), folder / name)
    step = ps.export(
        model.step,
        np.zeros((1, 3), np.int32),
        model.empty_cache(),
        dynamic_axes={"tokens": {1: "new"}, "cache": {1: ps.Dim("past", min=0, max=context - 1)}},
        params=jax.device_put(model.load_params()),
        strict=True,
    )
    step.save(path := folder / "smollm.polyshape")
    return path


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    folder = pathlib.Path(flags.FLAGS.out)
    path = export(folder, flags.FLAGS.context)
    print(f"Saved. Now run: polyshape serve {path} --tokenizer {folder / FILES[0]}")


if __name__ == "__main__":
    flags.DEFINE_string("out", "smollm", "The folder to write.")
    flags.DEFINE_integer("context", 2048, "The longest conversation.", 2, model.MAX_TOKENS)
    app.run(main)
