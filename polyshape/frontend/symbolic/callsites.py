"""Reads from a frame's bytecode what it is doing with a size. What is not understood is unknown."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import warnings
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_NAMES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_RETURNS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE", "RESUME")
_ENDS = ("STORE_", "RETURN_", "POP_", "JUMP_", "YIELD_")
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
# How far an instruction is looked for, from one in the same statement.
_REACH = 200


class Named(NamedTuple):
    """What a dotted name such as `self.cache.get` stands for.

    Attributes:
        values: That of each part.
        last: The last part.
        locals: How many of the values are a local variable: the first, or none.
    """

    values: Sequence[Any]
    last: str
    locals: int


@functools.lru_cache(maxsize=256)
def _listing(code: CodeType) -> list[dis.Instruction]:
    return [
        op for op in dis.get_instructions(code) if op.opname not in ("PUSH_NULL", "EXTENDED_ARG")
    ]


def _current(frame: FrameType) -> int:
    return max(
        i for i, op in enumerate(_listing(frame.f_code)) if op.offset <= frame.f_lasti or not i
    )


def _span(op: dis.Instruction) -> tuple[Any, Any]:
    at = op.positions
    if at is None or at.lineno is None or at.col_offset is None:
        return (0, 0), (0, 0)
    return (at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset)


def _dotted(frame: FrameType, end: int) -> Named | None:
    """The name whose last instruction is at `end`."""
    ops, start = _listing(frame.f_code), end
    while ops[start].opname in _ATTRIBUTES:
        start -= 1
    if not ops[start].opname.startswith(_NAMES) or not isinstance(ops[start].argval, str):
        return None
    scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
    values = [scope[ops[start].argval] for scope in scopes if ops[start].argval in scope][:1]
    for op in ops[start + 1 : end + 1]:
        values.append(inspect.getattr_static(values[-1], op.argval, None) if values else None)
    is_local = ops[start].opname.startswith("LOAD_FAST")
    return Named(values, ops[end].argval, int(is_local)) if values else None


def _subject(frame: FrameType, at: int) -> Named | None:
    """What the instruction at `at` calls, indexes or searches."""
    ops = _listing(frame.f_code)
    if ops[at].opname == "CONTAINS_OP":
        return _dotted(frame, at - 1)
    start, end = _span(ops[at])
    for i in range(at - 1, max(at - _REACH, -1), -1):
        if _span(ops[i])[0] == start and _span(ops[i])[1] != end:
            return _dotted(frame, i)
    return None


def _is_call(op: dis.Instruction) -> bool:
    return op.opname in ("PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION_EX")


def callee(frame: FrameType) -> Any:
    """The function that the frame is calling, or None."""
    at = _current(frame)
    named = _subject(frame, at) if _is_call(_listing(frame.f_code)[at]) else None
    return named and named.values[-1]


def calls_a_cache(frame: FrameType) -> bool:
    """Whether the frame is calling something like `functools.lru_cache` or `jax.jit`."""
    fn = callee(frame)
    return hasattr(fn, "cache_info") or hasattr(fn, "clear_cache")


def table(frame: FrameType) -> tuple[Any, bool]:
    """The dict or set in which the frame looks up a key, or None; and whether it is a cache.

    It is one if the frame stores the key in it, and it is more than a local variable.
    """
    at = _current(frame)
    op, named = _listing(frame.f_code)[at], _subject(frame, at)
    values = named.values[: -1 if _is_call(op) else None] if named else ()
    if not named or not values:
        return None, False
    stores = op.opname == "STORE_SUBSCR" or (_is_call(op) and named.last == "setdefault")
    return values[-1], stores and len(values) > named.locals


def _consumer(ops: list[dis.Instruction], at: int) -> int:
    """The instruction that takes the value of the expression at `at`, or one on the way there."""
    start, end = _span(ops[at])
    for i in range(at + 1, len(ops)):
        first, last = _span(ops[i])
        is_inside = start <= first and last <= end
        is_around = first <= start and end <= last
        if not is_inside and (is_around or ops[i].opname.startswith((*_ENDS, "UNPACK_"))):
            return i
    return at


def _uses(frame: FrameType, at: int) -> list[int]:
    """What takes the value of the expression at `at`, straight or from a local variable."""
    ops = _listing(frame.f_code)
    taker = _consumer(ops, at)
    if ops[taker].opname != "STORE_FAST":
        return [taker]
    reads = (i for i in range(taker, len(ops)) if "LOAD_FAST" in ops[i].opname)
    return [_consumer(ops, i) for i in reads if ops[taker].argval in _names(ops[i])]


def set_builder(frame: FrameType) -> FrameType | None:
    """The function that is building a set here, if it only counts and takes out the members."""
    op, fn = _listing(frame.f_code)[_current(frame)], callee(frame)
    if op.opname not in ("SET_ADD", "BUILD_SET") and fn is not set and fn is not frozenset:
        return None
    if frame.f_code.co_name == "<setcomp>" and frame.f_back is not None:
        frame = frame.f_back
    ops, at = _listing(frame.f_code), _current(frame)
    if ops[at].opname == "SET_ADD":
        at = max(i for i in range(at) if ops[i].opname == "BUILD_SET")

    def is_harmless(use: int) -> bool:
        op = ops[use]
        named = _subject(frame, use) if _is_call(op) else None
        return (
            op.opname == "UNPACK_SEQUENCE"
            or (op.opname in _ATTRIBUTES and op.argval in ("pop", "add"))
            or (named is not None and named.last in ("len", "iter", "min", "max"))
            or _is_in_message(frame, use)
        )

    return frame if all(map(is_harmless, _uses(frame, at))) else None


def _takes_a_message(named: Named) -> bool:
    fn = named.values[-1]
    if isinstance(fn, type):
        return issubclass(fn, BaseException)
    return (
        any(fn is f for f in (print, warnings.warn, jax.named_scope, jax.named_call))
        or any(value is sys.stderr or value is sys.stdout for value in named.values)
        or "logging" in (getattr(fn, "__module__", None) or "")
        or (len(named.values) > 1 and named.last in _LOG_LEVELS)
    )


def _is_in_message(frame: FrameType, at: int) -> bool:
    """Whether the instruction at `at` is part of what is printed, logged or raised."""
    ops = _listing(frame.f_code)
    start, end = _span(ops[at])
    for i, op in enumerate(ops[at : at + _REACH], at):
        if _span(op)[0] <= start and end <= _span(op)[1]:
            named = _subject(frame, i) if _is_call(op) else None
            if op.opname == "RAISE_VARARGS" or (named and _takes_a_message(named)):
                return True
    return False


def writes_a_message(frame: FrameType) -> bool:
    """Whether the text that the frame is making is only printed, logged or raised."""
    ops, at = _listing(frame.f_code), _current(frame)
    if _is_in_message(frame, at):
        return True
    last = next((op for op in ops[at:] if op.opname.startswith(_ENDS)), None)
    if last is None or last.opname != "STORE_FAST":
        return False
    reads = (
        i for i, op in enumerate(ops) if "LOAD_FAST" in op.opname and last.argval in _names(op)
    )
    return all(_is_in_message(frame, i) for i in reads)


def _names(op: dis.Instruction) -> tuple[str, ...]:
    return op.argval if isinstance(op.argval, tuple) else (op.argval,)


def has_raised(frame: FrameType) -> bool:
    """Whether a frame that has ended did so with an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] not in _RETURNS
