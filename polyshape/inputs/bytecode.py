"""What a function's code reads and writes: as chains such as `config.rates[0]`, and by name."""

from __future__ import annotations

import dataclasses
import dis
import functools
import itertools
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
# Calling one of these on a list or a set tells the caller nothing about it.
ADDING = ("append", "extend", "add")
_NAMING = (*_ROOTS, "LOAD_ATTR", "LOAD_CONST")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR")
_MESSAGES = ("print", "debug", "info", "warning", "warn", "error")
# With one of these among its ops, a statement may use a value for more than to assign it.
_FORKS = re.compile(r"STORE|UNPACK|SWAP|COPY|JUMP|POP")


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


class Accesses(NamedTuple):
    """Of a code object and those inside it.

    Attributes:
        assigned: The globals that it assigns.
        strings: Its constants that are text.
    """

    chains: tuple[Chain, ...]
    assigned: frozenset[str]
    strings: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def accesses(code: types.CodeType) -> Accesses:
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    chains = [chain for i in range(len(ops)) for chain in _chains_at(ops, i)]
    assigned = {op.argval for op in ops if op.opname == "STORE_GLOBAL"}
    strings = [x for x in code.co_consts if isinstance(x, str)]
    for inner in (accesses(x) for x in code.co_consts if isinstance(x, types.CodeType)):
        chains += inner.chains
        assigned |= inner.assigned
        strings += inner.strings
    return Accesses(tuple(dict.fromkeys(chains)), frozenset(assigned), tuple(strings))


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


@dataclasses.dataclass(frozen=True)
class Names:
    """The variables, attributes and keys in some code.

    Attributes:
        read: Those that it uses for more than to print them, add to them or update them.
        assigned: Those that it assigns, or assigns an item of.
        extended: Those whose `append`, `extend` or `add` it calls.
        updated: Those that it extends, or assigns from their own value, as with `+=`.
        fills: Whether it stores anything under a key that it computes.
    """

    read: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()
    extended: frozenset[str] = frozenset()
    updated: frozenset[str] = frozenset()
    fills: bool = False
    all: frozenset[str] = frozenset()

    def __or__(self, other: Names) -> Names:
        return Names(
            *(x | y for x, y in zip(vars(self).values(), vars(other).values(), strict=True))
        )


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """Of a code object and those inside it."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    loads = {i: op.argval for i, op in enumerate(ops) if _kind(op) in _NAMING}
    loads = {i: name for i, name in loads.items() if type(name) is str}
    idle: set[int] = set()
    assigned, extended, updated, fills = set(), set(), set(), "setdefault" in code.co_names
    for i, op in enumerate(ops):
        start, end = _span(op)
        # The ops of this statement that come before it, the latest first.
        before = [*itertools.takewhile(lambda k: _span(ops[k])[0] >= start, range(i - 1, -1, -1))]  # noqa: B023
        if op.opname in _STORES:
            target = [k for k in before if k in loads and _span(ops[k])[1] <= end]
            if op.opname == "STORE_SUBSCR":
                is_keyed = bool(target) and ops[target[0]].opname == "LOAD_CONST"
                fills |= not is_keyed
                target = [k for k in target if is_keyed or _span(ops[k])[0] == start]
                if not target:
                    continue
            name = loads[target[0]] if op.opname == "STORE_SUBSCR" else op.argval
            value = [k for k in before if _span(ops[k])[0] >= end]
            is_plain = not any(_FORKS.search(ops[k].opname) for k in before)
            own = [k for k in (*target, *(value if is_plain else ())) if loads.get(k) == name]
            assigned.add(name)
            idle.update(own)
            if len(own) > (op.opname == "STORE_SUBSCR") or "SWAP" in ops[i - 1].opname:
                updated.add(name)
        elif loads.get(i) in ADDING and _kind(op) == "LOAD_ATTR":
            receiver = i - 1 - (_kind(ops[i - 1]) == "BINARY_SUBSCR")
            if receiver in loads:
                extended.add(loads[receiver])
                idle.add(receiver)
        elif op.opname.startswith("CALL") and ops[i + 1].opname == "POP_TOP":
            called = [loads[k] for k in before if k in loads and _span(ops[k])[0] == start]
            if called and called[0] in _MESSAGES and "jax" not in called:
                idle.update(before)
    read = frozenset(name for i, name in loads.items() if i not in idle)
    sets = map(frozenset, (assigned, extended, updated | extended))
    found = Names(read, *sets, fills=fills, all=frozenset(code.co_names))  # type: ignore[misc]
    inner = (names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return functools.reduce(Names.__or__, inner, found)


def _span(op: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """Where in the source it starts and ends."""
    line, last, column, end = (x or 0 for x in op.positions or (0, 0, 0, 0))
    return (line, column), (last, end)
