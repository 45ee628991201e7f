"""Computes a cheap array again for a late user, where that saves storing it meanwhile.

A gradient keeps many arrays from the forward pass, such as `x - mean` beside `x`. XLA's fusion
recomputes those, and without this each would cost the kernels a buffer. `placement` sees to it
that a copy has the same bits as its original.
"""

from __future__ import annotations

import itertools

from jax.extend import core

from polyshape.bucketing import survey
from polyshape.kernels.grouping.flatten import Flat
from polyshape.kernels.grouping.graph import Graph
from polyshape.kernels.grouping.nodes import Kind
from polyshape.lowering.types import Equation, Var

# A chain of this many elementwise ops takes less time than a trip through memory.
_MAX_DEPTH = 8


def with_recomputation(graph: Graph) -> Flat | None:
    """The jaxpr with such copies of ops, or None if it needs none."""
    eqns = graph.flat.eqns
    # Products end groups, so they mark the time: an op's epoch is how many come before it.
    epochs = [0, *itertools.accumulate(eqn.primitive.name in survey.PRODUCTS for eqn in eqns)]
    made: dict[Var, int] = {}
    needed: dict[Var, int] = {}
    for eqn, epoch in zip(eqns, epochs, strict=False):
        made |= dict.fromkeys(eqn.outvars, epoch)
        if not graph.view_eqns.keys() & set(eqn.outvars):
            needed |= {graph.base(atom): epoch for atom in eqn.invars}

    def is_free(base: Var, epoch: int, depth: int) -> bool:
        """Whether it follows cheaply from small arrays, and from those that are kept anyway."""
        node = graph.nodes.get(base)
        if node is None or node.kind is not Kind.ELEMENTWISE or depth == 0:
            return False
        large = (v.base for v in node.operands if len(v.starts) >= len(graph.dims(base)))
        return all(needed[x] >= epoch or is_free(x, epoch, depth - 1) for x in large)

    rewritten: list[Equation] = []
    copies: dict[tuple[Var, int], Var] = {}

    def at(atom: Var, epoch: int, depth: int = _MAX_DEPTH) -> Var:
        """What an op of this epoch should read in place of `atom`."""
        base = graph.base(atom)
        if made.get(base, epoch) + 1 >= epoch:
            return atom
        if (atom, epoch) not in copies:
            if not is_free(base, epoch, depth):
                return atom
            eqn = graph.view_eqns.get(atom) or graph.nodes[atom].eqn
            invars = [
                at(x, epoch, depth - (atom is base))
                if len(graph.dims(graph.base(x))) >= len(graph.dims(base))
                else x
                for x in eqn.invars
            ]
            outvars = [core.Var(v.aval) for v in eqn.outvars]
            rewritten.append(eqn.replace(invars=invars, outvars=outvars))
            copies.update({(v, epoch): new for v, new in zip(eqn.outvars, outvars, strict=True)})
        return copies[atom, epoch]

    for eqn, epoch in zip(eqns, epochs, strict=False):
        node = graph.nodes.get(eqn.outvars[0]) if eqn.outvars else None
        if node is not None and node.kind is Kind.ELEMENTWISE:
            size = len(graph.dims(node.var))
            pairs = zip(eqn.invars, node.operands, strict=True)
            eqn = eqn.replace(
                invars=[at(x, epoch) if len(v.starts) == size else x for x, v in pairs]
            )
        rewritten.append(eqn)
    return graph.flat._replace(eqns=rewritten) if copies else None
