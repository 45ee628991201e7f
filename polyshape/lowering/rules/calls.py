"""Calls and control flow. A function is lifted once for each set of argument shapes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polyshape.lowering.dims import apply, var
from polyshape.lowering.lift import Lifter
from polyshape.lowering.program import Value
from polyshape.lowering.rules import integers
from polyshape.lowering.site import OpSite, lift_op, rule


@rule("func.call")
def call(site: OpSite, *operands: Value) -> list[Value]:
    name = site.attribute("callee").value
    quotient = _floor_division(site, name, operands)
    arguments = operands if quotient is None else [x.fresh() for x in operands]
    callee = site.lifter.function(name, arguments, prune=True)
    results = site.emit(
        results=[Value(x.shape, x.element, x.known) for x in callee.body.returned],
        operands=[operands[i] for i in callee.kept],
        callees=[callee],
        attributes={"callee": (f"@{callee.name}",)},
    )
    if quotient is not None:
        results[0].known = quotient.known
    return results


def _floor_division(site: OpSite, name: str, operands: Sequence[Value]) -> Value | None:
    """Folds a call to `jnp.floor_divide` or `jnp.remainder` into one `floordiv` or `mod`.

    Following their truncating division and sign fix-ups op by op is right too, but unreadable and
    hard to bound. The name only selects candidates: the body must compute the expected expression.
    """
    if not name.startswith(("floor_divide", "remainder")) or len(operands) < 2:
        return None
    if any(x.shape != () or x.known is None for x in operands[-2:]):
        return None
    lifter, element = site.lifter, operands[-1].element
    if name not in lifter.summaries:
        probe = Lifter(lifter.module, dict.fromkeys("ab", integers.LIMITS[element]), lift_op)
        arguments = [x.fresh() for x in operands]
        for argument, symbol in zip(arguments[-2:], "ab", strict=True):
            argument.known = np.array(var(symbol), object)
        returned = probe.function(name, arguments).body.returned
        expected = integers.jax_division(probe.bounds, var("a"), var("b"))
        found = returned[0].known if len(returned) == 1 and returned[0].shape == () else None
        lifter.summaries[name] = None if found is None else expected.get(found.item())
    op = lifter.summaries[name]
    a, b = (site.sizes(x, "operand")[0] for x in operands[-2:])
    if op is None or not integers.fits(site, element, a, b):
        return None
    if not lifter.assume(lifter.bounds.max(b, -b) - 1):
        return None
    return Value((), element, np.array(apply(op, a, b), object))


@rule("composite")
def composite(site: OpSite, *operands: Value) -> list[Value]:
    callee = site.lifter.function(site.attribute("decomposition").value, operands)
    return site.emit(
        results=[x.fresh() for x in callee.body.returned],
        callees=[callee],
        attributes={"decomposition": (f"@{callee.name}",)},
    )


@rule("while")
def while_(site: OpSite, *initial: Value) -> list[Value]:
    source = site.op.regions[1].blocks[0]
    returned = source.operations[len(source.operations) - 1].operands
    # What the body hands back untouched keeps its value: dimensions reach the loop this way.
    constant = [
        Value(x.shape, x.element, x.known if argument == out else None)
        for x, argument, out in zip(initial, source.arguments, returned, strict=True)
    ]

    def carried() -> list[Value]:
        return [Value(x.shape, x.element, x.known) for x in constant]

    return site.emit(results=carried(), regions=[site.region(i, carried()) for i in (0, 1)])


@rule("case", "if")
def case(site: OpSite, selector: Value) -> list[Value]:
    count = len(site.op.regions)
    chosen = None if selector.known is None else selector.known.item()
    if isinstance(chosen, int) and integers.fits(site, selector.element, chosen):
        # The platform index is such a constant. Other platforms' kernels may not exist here.
        if site.name == "stablehlo.if":
            chosen = 1 - chosen
        branch = site.region(chosen if 0 <= chosen < count else count - 1)
        site.block.nodes += branch.nodes[:-1]
        return branch.returned
    branches = [site.region(i) for i in range(count)]
    return site.emit(results=[x.fresh() for x in branches[0].returned], regions=branches)
