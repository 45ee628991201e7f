"""What a function's code reads from outside its arguments, as chains such as `config.rates[0]`."""

from __future__ import annotations

import dis
import functools
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

_ROOTS = {"LOAD_GLOBAL": "global", "LOAD_NAME": "global", "LOAD_DEREF": "cell"}
_SAME = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_SMALL_INT": "LOAD_CONST"}
# The ops that follow a chain which is only assigned to, as in `counts["calls"] += 1`.
_ASSIGNS = re.compile(
    r"STORE_ATTR|COPY LOAD_ATTR|LOAD_CONST (STORE_SUBSCR|COPY COPY BINARY_SUBSCR)"
    r"|LOAD_CONST BINARY_OP STORE_SAME"
)


class Step(NamedTuple):
    """An attribute, or an item with a constant key."""

    key: Any
    is_item: bool = False

    def __str__(self) -> str:
        return f"[{self.key!r}]" if self.is_item else f".{self.key}"


class Chain(NamedTuple):
    """A name, and the steps that the code takes from it at once.

    Attributes:
        scope: Where the name is looked up. For an "import" it is that of a module, as written.
    """

    scope: Literal["global", "cell", "import"]
    name: str
    steps: tuple[Step, ...] = ()


class Uses(NamedTuple):
    """Of a code object and those inside it.

    Attributes:
        assigned: The globals that it assigns.
        strings: Its constants that are text.
    """

    chains: tuple[Chain, ...]
    assigned: frozenset[str]
    strings: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def uses(code: types.CodeType) -> Uses:
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    chains = [chain for i in range(len(ops)) for chain in _chains_at(ops, i)]
    assigned = {op.argval for op in ops if op.opname == "STORE_GLOBAL"}
    strings = [x for x in code.co_consts if isinstance(x, str)]
    for inner in (uses(x) for x in code.co_consts if isinstance(x, types.CodeType)):
        chains += inner.chains
        assigned |= inner.assigned
        strings += inner.strings
    return Uses(tuple(dict.fromkeys(chains)), frozenset(assigned), tuple(strings))


def _kind(op: dis.Instruction) -> str:
    """The op's name, the same in each version of Python."""
    if op.opname == "BINARY_OP" and op.argrepr == "[]":
        return "BINARY_SUBSCR"
    return _SAME.get(op.opname, op.opname)


def _chains_at(ops: Sequence[dis.Instruction], at: int) -> Iterator[Chain]:
    root = ops[at]
    if root.opname == "IMPORT_NAME":
        name = "." * ops[at - 2].argval + root.argval
        imported = ops[at - 1].argval
        yield from (Chain("import", name, (Step(x),)) for x in imported or ())
        if not imported:
            yield Chain("import", name)
    if root.opname not in _ROOTS:
        return
    steps, at = [], at + 1
    while True:
        kinds = [*map(_kind, ops[at : at + 2])]
        if kinds[:1] == ["LOAD_ATTR"]:
            steps.append(Step(ops[at].argval))
            at += 1
        elif kinds == ["LOAD_CONST", "BINARY_SUBSCR"] and type(ops[at].argval) in (str, int):
            steps.append(Step(ops[at].argval, is_item=True))
            at += 2
        else:
            break
    store = root.opname.replace("LOAD", "STORE"), root.argval
    after = (
        "STORE_SAME" if (op.opname, op.argval) == store else _kind(op) for op in ops[at : at + 4]
    )
    if not _ASSIGNS.match(" ".join(after)):
        yield Chain(_ROOTS[root.opname], root.argval, tuple(steps))  # type: ignore[arg-type]
