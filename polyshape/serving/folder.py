"""What the Hugging Face files beside a `tokenizer.json` say about its model."""

from __future__ import annotations

import json
import os
import pathlib
from typing import Any

import msgspec

from polyshape.lowering.errors import SpecError, Suggestion


class _Token(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    unk_token: str | _Token | None = None


class _GenerationConfig(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


def _unreadable(path: pathlib.Path, error: Exception) -> SpecError:
    return SpecError(
        f"Cannot read {os.fspath(path)!r}: {str(error)[:300]}.",
        Suggestion("mend the file, or download it again."),
    )


def _read(path: pathlib.Path, kind: Any) -> Any:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind) if path.exists() else kind()
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise _unreadable(path, error) from None


class Folder:
    """Any of the files may be missing.

    Attributes:
        roles: The names of tokens such as `eos_token`.
        end_tokens: The ids in `generation_config.json`.
        template: The source of the chat template.
    """

    def __init__(self, tokenizer: str | os.PathLike[str]) -> None:
        folder = pathlib.Path(tokenizer).parent
        config = msgspec.structs.asdict(_read(folder / "tokenizer_config.json", _TokenizerConfig))
        listed = config.pop("chat_template")
        self.roles = {role: getattr(x, "content", x) for role, x in config.items() if x}
        ends = _read(folder / "generation_config.json", _GenerationConfig).eos_token_id
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else ends or []
        if isinstance(listed, list):
            listed = next((each.template for each in listed if each.name == "default"), None)
        self.template: str | None = listed
        if (path := folder / "chat_template.jinja").exists():
            try:
                self.template = path.read_text("utf-8-sig")
            except (OSError, ValueError) as error:
                raise _unreadable(path, error) from None
