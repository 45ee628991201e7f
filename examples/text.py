"""Reads a `tokenizer.json` with any version of the package tokenizers."""

from __future__ import annotations

import json
import pathlib
from typing import Any

import tokenizers


def read_tokenizer(path: str) -> Any:
    """It pads nothing."""
    settings = json.loads(pathlib.Path(path).read_bytes()) | {"padding": None}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
    return tokenizer if tokenizers.__version__.startswith("0.") else tokenizer.compile()
