"""Picks the command, parses its flags, and turns a user's mistake into a short message."""

from __future__ import annotations

import inspect
import os
import re
import sys
import warnings
from collections.abc import Sequence

from absl import flags

from polyshape.cli import exporting, fitting, inspection, planning, running  # noqa: F401 (register)
from polyshape.cli.options import COMMANDS, Command
from polyshape.lowering.errors import Error
from polyshape.version import VERSION


def _overview() -> str:
    rows = [f"  {name:12}{(c.run.__doc__ or '').splitlines()[0]}" for name, c in COMMANDS.items()]
    return "\n".join(["usage: polyshape COMMAND [ARGUMENTS] [--help]", *rows])


def _run(name: str, command: Command, words: Sequence[str]) -> int:
    values = flags.FlagValues()
    for flag in command.flags:
        flag(values)
    usage = f"usage: polyshape {name} {command.usage} [FLAGS]"
    if {"--help", "-h"} & set(words):
        listed = values.get_help(include_special_flags=False).strip().partition("\n")[2]
        print(f"{usage}\n\n{inspect.getdoc(command.run)}\n\n{listed}")
        return 0
    # `--max-batch` is `--max_batch`.
    words = [re.sub(r"^--([\w-]+)", lambda m: f"--{m[1].replace('-', '_')}", w) for w in words]
    try:
        arguments = values([name, *words])[1:]
        inspect.signature(command.run).bind(values, *arguments)
    except (flags.Error, TypeError) as error:
        print(f"polyshape {name}: {error}\n{usage}", file=sys.stderr)
        return 2
    return command.run(values, *arguments) or 0


def main(argv: Sequence[str] | None = None) -> int:
    name, *words = list(sys.argv[1:] if argv is None else argv) or [""]
    if name in ("--help", "-h", "help", "--version"):
        print(VERSION if name == "--version" else _overview())
        return 0
    if name not in COMMANDS:
        print(
            f"polyshape: there is no command {name!r}.\n" * bool(name) + _overview(),
            file=sys.stderr,
        )
        return 2
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {message}", file=sys.stderr
            )
            return _run(name, COMMANDS[name], words)
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        print(f"polyshape {name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
