"""The forms of calls, branches and loops. A body reads the values around it as they are."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from polyshape.frontend import replay
from polyshape.frontend.check.forms import Values, form
from polyshape.frontend.check.numbering import Numbering
from polyshape.frontend.check.values import Known, Strided, Value
from polyshape.lowering import compat
from polyshape.lowering.types import Array, Equation, Jaxpr, Var


@form(*replay.CALLS)
def call(at: Numbering, eqn: Equation, operands: Values) -> Values:
    """A trace is never differentiated or mapped, so the rules for that do not count."""
    return at.run(*replay.called(eqn, operands))


@form("platform_index")
def platform_index(at: Numbering, eqn: Equation, _: Values) -> Values:
    return [at.made("platform_index", eqn.params["platforms"], (), eqn.outvars[0])]


@form("cond")
def cond(at: Numbering, eqn: Equation, operands: Values) -> Values:
    index, *given = operands
    branches, key = eqn.params["branches"], at.key(index)
    if isinstance(index, Known):
        return at.run(branches[min(max(int(index.array), 0), len(branches) - 1)], given)

    def within(branch: int, x: Value) -> Value:
        """A backward pass gets its residuals from an earlier `cond` with the same index."""
        if not isinstance(x, Strided) or x != Strided.whole(x.base, x.shape):
            return x
        earlier, values = at.outcomes.get(x.base, (None, ()))
        is_residual = earlier == key and len(values) == len(branches)
        return values[branch] if is_residual and values[branch].shape == x.shape else x

    taken = [at.body(jaxpr, [within(i, x) for x in given]) for i, jaxpr in enumerate(branches)]
    *columns, effects = zip(*taken, strict=True)
    before = at.effect("cond", (), [index, *effects]) if eqn.effects else [index]
    results = []
    for values, out in zip(columns, eqn.outvars, strict=True):
        results.append(made := at.made("cond", (), [*before, *values], out))
        at.outcomes[made.base] = key, values
    return results


@form("shard_map")
def shard_map(at: Numbering, eqn: Equation, operands: Values) -> Values:
    """A backward pass splits the residuals that an earlier one has put together."""
    params, jaxpr = eqn.params, compat.open_jaxpr(eqn.params["jaxpr"])[0]
    mesh = at.key_of((params["mesh"], params["newly_manual_axes"]))

    def shard(x: Value, spec: Any, v: Var) -> Value:
        if not any(spec):
            return x
        is_whole = isinstance(x, Strided) and x == Strided.whole(x.base, x.shape)
        earlier, parts = at.outcomes.get(at.view(x).base, (None, ())) if is_whole else (None, ())
        return parts[0] if earlier == (mesh, spec) else at.made("shard", (mesh, spec), [x], v)

    given = [*map(shard, operands, params["in_specs"], jaxpr.invars)]
    *parts, effects = at.body(params["jaxpr"], given)
    if eqn.effects:
        at.effect("shard_map", (), [effects])
    results = []
    for part, spec, out in zip(parts, params["out_specs"], eqn.outvars, strict=True):
        if any(spec):
            whole = at.made("shards", (mesh, spec, part.shape), [part], out)
            at.outcomes[whole.base], part = ((mesh, spec), [part]), whole
        results.append(part)
    return results


@form("while")
def while_(at: Numbering, eqn: Equation, operands: Values) -> Values:
    test, body, jaxpr = (eqn.params[k] for k in ("cond_nconsts", "body_nconsts", "body_jaxpr"))
    starts = operands[test + body :]
    at.depth += 1
    carry, moving = _carry(at, jaxpr, body, starts)
    goes_on = at.body(eqn.params["cond_jaxpr"], [*operands[:test], *carry])
    *results, effects = at.body(jaxpr, [*operands[test : test + body], *carry])
    at.depth -= 1
    parts = [*(x[i] for x in (starts, results) for i in moving), effects]
    length = _turns(at, carry[0], starts[0], goes_on[0], results[0]) if 0 in moving else None
    if length is None or eqn.params["cond_jaxpr"].effects:
        loop = _loop(at, eqn, (), [*parts, *goes_on])
    else:  # `fori_loop` makes this of a symbolic bound, and a `scan` of an int.
        loop = _loop(at, eqn, (length, False), parts)
    return _ends(at, eqn, loop, starts, moving)


def _carry(
    at: Numbering, body: Jaxpr, consts: int, starts: Values
) -> tuple[list[Value], list[int]]:
    """What a loop's body gets as its carry, and the positions of the parts that it changes."""
    jaxpr, carry = compat.open_jaxpr(body)[0], list(starts)
    moving = [i for i in range(len(starts)) if jaxpr.outvars[i] is not jaxpr.invars[consts + i]]
    for position, i in enumerate(moving):
        carry[i] = at.bound("carry", position, jaxpr.invars[consts + i])
    return carry, moving


def _ends(
    at: Numbering, eqn: Equation, loop: Value, starts: Values, moving: list[int]
) -> list[Value]:
    ends = list(starts)
    for position, i in enumerate(moving):
        ends[i] = at.made("loop", position, [loop], eqn.outvars[i])
    return ends


def _turns(at: Numbering, counter: Value, start: Value, goes_on: Value, step: Value) -> int | None:
    """How often a loop runs, if it counts up in ones between two known ints."""

    def second_operand(x: Value, op: str) -> Array:
        name, operands, _ = at.origins[at.view(x).base]
        is_on_counter = name == op and not x.shape and at.key(operands[0]) == at.key(counter)
        return operands[1].array if is_on_counter and isinstance(operands[1], Known) else None

    end = second_operand(goes_on, "lt")
    if end is None or end.dtype.kind != "i" or not isinstance(start, Known):
        return None
    return max(int(end) - int(start.array), 0) if second_operand(step, "add") == 1 else None


@form("scan")
def scan(at: Numbering, eqn: Equation, operands: Values) -> Values:
    consts, count = compat.scan_counts(eqn.params, operands)
    jaxpr = eqn.params["jaxpr"]
    rows = zip(operands, compat.open_jaxpr(jaxpr)[0].invars, strict=True)
    at.depth += 1
    starts = operands[consts : consts + count]
    carry, moving = _carry(at, jaxpr, consts, starts)
    inputs = [*operands[:consts], *carry, *(_row(at, *x) for x in list(rows)[consts + count :])]
    *results, effects = at.body(jaxpr, inputs)
    at.depth -= 1
    details = at.size(eqn.params["length"]), eqn.params["reverse"]
    loop = _loop(at, eqn, details, [*(x[i] for x in (starts, results) for i in moving), effects])
    made = _ends(at, eqn, loop, starts, moving)
    for y, out in zip(results[count:], eqn.outvars[count:], strict=True):
        if isinstance(y, Known):
            made.append(at.broadcast(y, at.shape(out), range(1, len(y.shape) + 1)))
        else:
            made.append(at.made("loop", (), [loop, y], out))
    return made


def _row(at: Numbering, xs: Value, v: Var) -> Value:
    if 0 not in xs.shape and not at.view(xs).broadcast(xs.shape, range(len(xs.shape))).strides[0]:
        return at.reshaped(xs.sliced([range(1), *map(range, xs.shape[1:])]), xs.shape[1:])
    return at.made("row", at.depth, [xs], v)


def _loop(at: Numbering, eqn: Equation, details: Hashable, operands: Values) -> Value:
    """Stands for the whole run of a loop."""
    if eqn.effects:
        operands = at.effect("loop", details, operands)
    return Strided.whole(at.number("loop", (at.depth, details), operands), ())
