"""The table of commands, and readers for what their flags and arguments hold."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from absl import flags

from polyshape.bucketing import policies
from polyshape.frontend import frames
from polyshape.lowering.errors import SpecError, Suggestion

Flag = Callable[[Any], Any]
POLICIES = (
    "power_of_four[:MIN], power_of_two[:MIN], two_bit[:MIN], three_bit[:MIN], linear:STEP, exact, "
    "or 1,2,4"
)


class Command(NamedTuple):
    run: Callable[..., int | None]
    usage: str
    flags: Sequence[Flag]


COMMANDS: dict[str, Command] = {}


def command(name: str, usage: str, *listed: Flag) -> Callable[[Callable[..., Any]], Any]:
    def register(run: Callable[..., Any]) -> Any:
        COMMANDS[name] = Command(run, usage, listed)
        return run

    return register


def flag(kind: str, name: str, default: Any, text: str) -> Flag:
    define = getattr(flags, f"DEFINE_{kind}")
    return lambda values: define(name, default, text, flag_values=values)


def sizes(text: str) -> dict[str, int]:
    """`batch=3,seq=17`."""
    items = [
        re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,12})\s*", item) for item in text.split(",") if item
    ]
    found = {item[1]: int(item[2]) for item in items if item}
    if len(found) < len(items):
        raise SpecError(f"Cannot read the sizes {text!r}.", Suggestion("write batch=3,seq=17."))
    return found


def _policy(text: str) -> Any:
    if re.fullmatch(r"[0-9]{1,12}(\s*,\s*[0-9]{1,12})*", text):
        return [*map(int, text.split(","))]
    known = re.fullmatch(
        r"(power_of_four|power_of_two|two_bit|three_bit)(?::([0-9]{1,12}))?"
        r"|(linear):([0-9]{1,12})|exact",
        text,
    )
    if known is None:
        raise SpecError(
            f"{text!r} is not a bucket policy.",
            Suggestion(f"write {POLICIES}."),
        )
    number = known[2] or known[4]
    return getattr(policies, known[1] or known[3] or "exact")(*[int(number)] if number else [])


def buckets(entries: Sequence[str]) -> Any:
    """One policy for all dimensions, or `NAME=POLICY` for each of some."""
    pairs = [entry.rpartition("=") for entry in entries]
    found = {name.strip(): _policy(text.strip()) for name, _, text in pairs}
    if "" in found and len(entries) > 1:
        raise SpecError("With several --buckets, each must name its dimension, as in seq=two_bit.")
    return found.get("", found or None)


def target(text: str) -> Any:
    """What `package.module:name` or `file.py:name` names. It runs that module."""
    module, _, attribute = text.rpartition(":")
    if not module or not attribute:
        raise SpecError(f"{text!r} names no function.", Suggestion("write module:function."))
    folder = os.getcwd()
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module.removesuffix(".py")))
    sys.path[:0] = dict.fromkeys([folder, os.getcwd()])
    return users_code(
        f"Cannot import {text!r}",
        lambda: functools.reduce(getattr, attribute.split("."), importlib.import_module(module)),
    )


def users_code(failure: str, fn: Callable[[], Any]) -> Any:
    try:
        return fn()
    except Exception as error:
        if hasattr(error, "suggestions"):
            raise
        location = frames.error_location(error)
        raise SpecError(f"{failure}: {frames.summary(error)}", location=location) from None


def needing(extra: str, module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SpecError(
            f"This needs {error.name}.", Suggestion(f"install polyshape with its extra [{extra}].")
        ) from None
