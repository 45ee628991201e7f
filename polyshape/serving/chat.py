"""From a conversation to a prompt, by the model's own template."""

from __future__ import annotations

import datetime
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.serving.openai import ApiError
from polyshape.serving.tokenizer import Tokenizer

# It marks the answers for training, and adds no text.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Template:
    """It gets the settings and the variables that transformers gives one."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A message may also end with the start of one, for the next to finish.
        starts = {name[:end] for name in tokenizer.special for end in range(1, len(name))}
        ends = "|".join(map(re.escape, starts)) or "(?!)"
        self._typed = re.compile(rf"{tokenizer.special_names.pattern}|(?:{ends})(?=\s*\Z)")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.datetime.now().astimezone().strftime(form),
            **tokenizer.folder.roles,
        }
        source = _GENERATION.sub(lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", source)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SpecError(
                f"The chat template has an error in line {error.lineno}: {error.message}",
                Suggestion("mend it, in chat_template.jinja or tokenizer_config.json."),
            ) from None

    def encode(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Only the template makes special tokens. One in a message is hidden while it runs."""
        special, typed = self._tokenizer.special_names, []
        secret = f"{secrets.randbits(96):030d}"

        def hide(match: re.Match[str]) -> str:
            typed.append(match[0])
            return f"{secret}{len(typed) - 1:09d}"

        def restore(text: str) -> str:
            return re.sub(rf"{secret}(\d{{9}})", lambda match: typed[int(match[1])], text)

        hidden = [{key: self._typed.sub(hide, x) for key, x in each.items()} for each in messages]
        try:
            text = self._template.render(messages=hidden, add_generation_prompt=True, tools=None)
        except jinja2.TemplateError as error:
            reason = f"The chat template refuses the messages: {restore(str(error))[:300]}"
            raise ApiError(reason, "messages") from None
        return self._tokenizer.encode_parts([*map(restore, special.split(text))])
