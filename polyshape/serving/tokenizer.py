"""A `tokenizer.json`: from prompts to tokens, and from each new token to its bytes."""

from __future__ import annotations

import json
import os
import pathlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from polyshape.logs import logger
from polyshape.lowering.errors import ShapeError, SpecError, Suggestion
from polyshape.serving.folder import Folder

# Where no file says which token ends a text, special tokens of these names do.
END_NAMES = (
    "<|endoftext|>",
    "</s>",
    "<eos>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<end_of_turn>",
)
_INSTALL = Suggestion("install polyshape with its extra [serve].")
# Byte-level BPE spells a printable byte as itself, and the others from U+0100 on, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class _Codec:
    """The package `tokenizers`, before and since its version 1. transformers needs the former.

    Attributes:
        roles: The tokens that the file gives a role, such as `eos_token`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            import tokenizers
        except ModuleNotFoundError:
            raise SpecError("A tokenizer needs the package tokenizers.", _INSTALL) from None
        self._is_old = tokenizers.__version__.startswith("0.")
        try:
            data = pathlib.Path(path).read_bytes()
            text = data.decode(json.detect_encoding(data))
            self.inner = self._made(tokenizers.Tokenizer, text)
            self._literal = self._made(tokenizers.Tokenizer, text) if self._is_old else self.inner
            self.roles: dict[str, str] = json.loads(data).get("role_to_token") or {}
        except Exception as error:  # Before version 1, the package raises no other type.
            raise SpecError(
                f"Cannot read the tokenizer {os.fspath(path)!r}: {str(error)[:300]}.",
                Suggestion("pass the model's tokenizer.json, as the package tokenizers saves it."),
            ) from None
        if self._is_old:
            self._literal.encode_special_tokens = True

    def _made(self, kind: Any, text: str) -> Any:
        tokenizer = kind.from_str(text)
        if self._is_old:
            tokenizer.no_truncation()
            tokenizer.no_padding()
            return tokenizer
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()

    def encode(self, text: str, adds: bool, is_literal: bool = False) -> list[int]:
        """It `adds` the special tokens that go around a text. A literal text has none in it."""
        inner = self._literal if is_literal else self.inner
        options = {"encode_special_tokens": True} if is_literal and not self._is_old else {}
        try:  # Of the two, only this method lets other threads run.
            (found,) = inner.encode_batch([text], add_special_tokens=adds, **options)
        except Exception as error:
            raise ShapeError(f"The tokenizer cannot encode the prompt: {error}.") from None
        return list(found.ids)


class Tokenizer:
    """It never cuts or pads, whatever the file says. Threads may share it.

    Args:
        vocabulary: How many logits the model has.
        stop_tokens: Ids or names, in place of the file's end-of-text tokens.

    Attributes:
        stop_tokens: Their ids.
        longest: The most characters in a token.
        special: The names of the special tokens. `special_names` finds them, as its only group.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        vocabulary: int,
        stop_tokens: Iterable[int | str] | None = None,
    ) -> None:
        self._codec, self.folder = _Codec(path), Folder(path)
        self._inner, roles = self._codec.inner, self._codec.roles | self.folder.roles
        self._vocabulary = vocabulary
        self._ids: dict[str, int] = self._inner.get_vocab()
        self._names: dict[int, str] = {token: name for name, token in self._ids.items()}
        added = self._inner.get_added_tokens_decoder()
        self._check_size(max(self._names.keys() - added.keys(), default=0) + 1)
        self._special = {token for token, entry in added.items() if entry.special}
        names = sorted((self._names[token] for token in self._special), key=len, reverse=True)
        self.special = names
        self.special_names = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self._strips = {x.content: (x.lstrip, x.rstrip) for x in added.values()}
        self._unknown = self._usable([roles.get("unk_token"), "<unk>", "[UNK]"])
        self.longest = max(map(len, self._ids), default=0)
        # What a model was trained to see before a text.
        self._first = self._usable([roles.get("bos_token"), "<|endoftext|>"])[:1]
        if stop_tokens is None:
            usual = (name for name in END_NAMES if self._ids.get(name) in self._special)
            ends = [*map(self._stop_token, self.folder.end_tokens)] or self._usable(usual)
            self.stop_tokens = frozenset([*ends, *self._usable([roles.get("eos_token")])])
            if not self.stop_tokens:
                logger.warning("The tokenizer has no known end of text; name one in stop_tokens.")
        elif isinstance(stop_tokens, str | int):
            raise SpecError(f"stop_tokens must be a list of ids or names; got {stop_tokens!r}.")
        else:
            self.stop_tokens = frozenset(map(self._stop_token, stop_tokens))

    def _check_size(self, size: int) -> None:
        """Added tokens may lie past the logits, and logits are often padded to a round number."""
        sizes = f"The tokenizer has {size} tokens, but the model has {self._vocabulary} logits."
        if size > self._vocabulary:
            raise SpecError(sizes, Suggestion("pass the tokenizer that it was trained with."))
        if len(self._names) < 0.9 * self._vocabulary:
            logger.warning("%s Is it the model's own?", sizes)

    def _usable(self, names: Iterable[str | None]) -> list[int]:
        found = (self._ids[name] for name in names if name in self._ids)
        return [token for token in found if token < self._vocabulary]

    def _stop_token(self, given: int | str) -> int:
        token = self._ids.get(given) if isinstance(given, str) else given
        if type(token) is not int or not 0 <= token < self._vocabulary:
            raise SpecError(
                f"The stop token {given!r} is not one of the model's {self._vocabulary} tokens.",
                Suggestion("give its id, or its name as tokenizer.json spells it."),
            )
        return token

    def encode(self, prompt: str | list[int]) -> list[int]:
        """The tokens of a prompt, each of which the model has."""
        if isinstance(prompt, str):
            return self._checked(self._codec.encode(prompt, adds=True) or self._first)
        return self._checked(prompt)

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """Every second part names a special token. The others are text, whatever they hold."""
        tokens = self._codec.encode("".join(parts), adds=False)
        named = [self._ids[name] for name in parts[1::2]]
        if [token for token in tokens if token in self._special] != named:
            tokens = []
            for i in range(0, len(parts), 2):
                text = parts[i].lstrip() if i and self._strips[parts[i - 1]][1] else parts[i]
                text = (
                    text.rstrip() if i + 1 < len(parts) and self._strips[parts[i + 1]][0] else text
                )
                tokens += [*self._as_text(text), *named[i // 2 : i // 2 + 1]]
        return self._checked(tokens)

    def _as_text(self, text: str) -> list[int]:
        """A special token can also be a piece of the vocabulary. Then it is cut in two."""
        tokens = self._codec.encode(text, adds=False, is_literal=True)
        if len(text) < 2 or self._special.difference(self._unknown).isdisjoint(tokens):
            return tokens
        found = [*self.special_names.finditer(text)]
        cut = found[len(found) // 2].start() + 1 if found else len(text) // 2
        cut = min(cut, len(text) - 1)
        return self._as_text(text[:cut]) + self._as_text(text[cut:])

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise ShapeError("The prompt is empty, and the model needs a token to start from.")
        for token in tokens:
            if token not in self._names or token >= self._vocabulary:
                raise ShapeError(
                    f"The prompt has the token {token}, which is outside the vocabulary: the "
                    f"tokenizer has {len(self._names)} tokens, and the model {self._vocabulary}."
                )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are spelt out."""
        text: str = self._inner.decode(tokens, skip_special_tokens=False)
        return text

    def has_text(self, token: int) -> bool:
        return token in self._names and token not in self._special

    def spelling(self, token: int, previous: int | None) -> bytes:
        """Any token's bytes, where they are shown one by one."""
        if not self.has_text(token):
            return self._names.get(token, f"token_id:{token}").encode()
        return self.bytes_of(
            token, previous if previous is not None and self.has_text(previous) else None
        )

    def bytes_of(self, token: int, previous: int | None) -> bytes:
        """What a token with text adds, in UTF-8. It may be part of a character.

        The token before it decides on a leading space. The package's `DecodeStream` will not do:
        it has no end, and its time is quadratic in a run of bytes that make no character.
        """
        name, alone = self._names[token], self.decode([token])
        is_partial = "\ufffd" in alone and "\ufffd" not in name
        is_byte = alone != name and re.fullmatch("<0x[0-9A-Fa-f]{2}>", name)
        if is_byte and (is_partial or previous is not None):
            return bytes.fromhex(name[3:5])
        if is_partial and set(name) <= _BYTES.keys():
            return bytes(map(_BYTES.__getitem__, name))
        if previous is None:
            return alone.encode()
        return self.decode([previous, token])[len(self.decode([previous])) :].encode()
