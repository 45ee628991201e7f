"""What a function's code reads and writes: as chains such as `config.rates[0]`, and by name."""

from __future__ import annotations

import dataclasses
import dis
import functools
import itertools
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

Ops: TypeAlias = Sequence[dis.Instruction]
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


def _chains_at(ops: Ops, at: int) -> Iterator[Chain]:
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
        updated: Those that it assigns from their own value, as with `+=`.
        fills: Whether it stores anything under a key that it computes.
        imported: The modules that it imports as it runs.
        all: Each variable and attribute, whatever it does with them.
    """

    read: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()
    extended: frozenset[str] = frozenset()
    updated: frozenset[str] = frozenset()
    fills: bool = False
    imported: frozenset[str] = frozenset()
    all: frozenset[str] = frozenset()

    def __or__(self, other: Names) -> Names:
        return Names(
            *(x | y for x, y in zip(vars(self).values(), vars(other).values(), strict=True))
        )


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """Of a code object and those inside it."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    found = Names(fills="setdefault" in code.co_names, all=frozenset(code.co_names))
    idle: set[int] = set()
    for i, op in enumerate(ops):
        if op.opname in _STORES:
            written, loads = _assignment(op, _statement(ops, i))
        elif _kind(op) == "LOAD_ATTR" and op.argval in ADDING:
            written, loads = _addition(ops, i)
        elif op.opname.startswith("CALL") and ops[i + 1].opname == "POP_TOP":
            written, loads = Names(), _message(op, _statement(ops, i))
        else:
            continue
        found |= written
        idle.update(load.offset for load in loads)
    read = (op.argval for op in ops if _is_name(op) and op.offset not in idle)
    # A class pattern reads attributes as `getattr` does.
    patterns = ("getattr" for op in ops if op.opname == "MATCH_CLASS")
    imported = frozenset(op.argval for op in ops if op.opname == "IMPORT_NAME")
    found |= Names(read=frozenset([*read, *patterns]), imported=imported)
    inner = (names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return functools.reduce(Names.__or__, inner, found)


def _assignment(store: dis.Instruction, before: Ops) -> tuple[Names, Ops]:
    """What it writes, and the ops that load the same only to update it."""
    (start, end), is_item = _span(store), store.opname == "STORE_SUBSCR"
    target = [op for op in before if _is_name(op) and _span(op)[1] <= end]
    fills = is_item and not (target and target[0].opname == "LOAD_CONST")
    target = [op for op in target if not fills or _span(op)[0] == start]
    if is_item and not target:
        return Names(fills=fills), []
    name = target[0].argval if is_item else store.argval
    is_simple = not any(_FORKS.search(op.opname) for op in before)
    value = [op for op in before if is_simple and _is_name(op) and _span(op)[0] >= end]
    own = [op for op in (*target, *value) if op.argval == name]
    is_update = len(own) > is_item or any(op.opname == "SWAP" for op in before[:1])
    written = frozenset([name])
    return Names(assigned=written, updated=written if is_update else frozenset(), fills=fills), own


def _addition(ops: Ops, at: int) -> tuple[Names, Ops]:
    """The same for `log.append`. A local variable counts if the code does nothing else with it."""
    receiver = ops[at - 1 - (_kind(ops[at - 1]) == "BINARY_SUBSCR")]
    call = [op for op in ops[max(at - 5, 0) : at] if op.opname != "PRECALL"][-4:]
    if len(call) == 4 and call[0].argval == "setdefault":  # As in `logs.setdefault("n", [])`.
        receiver = call[1]
    local = [i for i, op in enumerate(ops) if "LOAD_FAST" in op.opname]
    same = (i for i in local if receiver.argrepr in ops[i].argrepr.split(", "))
    is_log = at - 1 in local and all(ops[i + 1].argval in ADDING for i in same)
    if not (is_log or _is_name(receiver)):
        return Names(), []
    return Names(extended=frozenset([receiver.argval])), [receiver]


def _message(call: dis.Instruction, before: Ops) -> Ops:
    """The ops of a statement, if it only prints or logs. `jax.debug.print` is part of a trace."""
    called = [op.argval for op in before if _is_name(op) and _span(op)[0] == _span(call)[0]]
    return before if called and called[0] in _MESSAGES and "debug" not in called[1:] else []


def _is_name(op: dis.Instruction) -> bool:
    return _kind(op) in _NAMING and type(op.argval) is str


def _statement(ops: Ops, last: int) -> Ops:
    """The ops before the one at `last` that start no earlier in the source, the latest first."""
    start, _ = _span(ops[last])
    if start == (0, 0):  # Python keeps no positions.
        return []
    earlier = (ops[i] for i in range(last - 1, -1, -1))
    return [*itertools.takewhile(lambda op: _span(op)[0] >= start, earlier)]


def _span(op: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """Where in the source it starts and ends."""
    line, last, column, end = (x or 0 for x in op.positions or (0, 0, 0, 0))
    return (line, column), (last, end)
