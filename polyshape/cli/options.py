"""The table of commands, and readers for what their flags and arguments hold."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from absl import flags

from polyshape.bucketing import policies
from polyshape.frontend import frames
from polyshape.inputs.options import Options
from polyshape.lowering.errors import SpecError, Suggestion

Flags: TypeAlias = flags.FlagValues
Flag = Callable[[Flags], object]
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


def flag(kind: str, name: str, text: str, default: object = None) -> Flag:
    """The flag for an option of `ps.export` or `ps.load` has its default from `Options`."""
    if default is None:
        default = getattr(Options, name, {"multi_string": [], "list": [], "bool": False}.get(kind))
    define = getattr(flags, f"DEFINE_{kind}")
    return lambda values: define(name, default, text, flag_values=values)


BUCKETS = flag("multi_string", "buckets", f"[NAME=]POLICY, one of {POLICIES}.")
METHOD = flag("string", "method", "Which of the file's methods.")
MAX_BATCH = flag("integer", "max_batch", "Also the batches of map and serve, up to this size.")
PADDED = flag("bool", "padded", "Also what model.padded needs for growing axes.")


def printable(line: str) -> str:
    """So that a name in a file cannot move the cursor, or start a line of its own."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def sizes_of(*texts: str) -> dict[str, int]:
    """`batch=3,seq=17`, in one text or several."""
    text = ",".join(texts)
    items = [
        re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,12})\s*", item) for item in text.split(",") if item
    ]
    found = {item[1]: int(item[2]) for item in items if item}
    if len(found) < len(items):
        raise SpecError(f"Cannot read the sizes {text!r}.", Suggestion("write batch=3,seq=17."))
    return found


def _policy(text: str) -> policies.Policy:
    if re.fullmatch(r"[0-9]{1,12}(\s*,\s*[0-9]{1,12})*", text):
        return policies.as_policy(map(int, text.split(",")))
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
    return policies.restore(known[1] or known[3] or "exact", [int(number)] if number else [], None)


def _policies(entries: Sequence[str]) -> policies.Policy | dict[str, policies.Policy]:
    """One policy for all dimensions, or `NAME=POLICY` for each of some."""
    pairs = [entry.rpartition("=") for entry in entries]
    found = {name.strip(): _policy(text.strip()) for name, _, text in pairs}
    if "" in found and len(entries) > 1:
        raise SpecError("With several --buckets, each must name its dimension, as in seq=two_bit.")
    return found.get("", found)


def given(f: Flags, *own: str) -> dict[str, Any]:
    """The flags that were given, but for the command's `own`, as options of the library."""
    found = {name: f[name].value for name in f if f[name].present and name not in own}
    if "buckets" in found:
        found["buckets"] = _policies(found["buckets"])
    return found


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
