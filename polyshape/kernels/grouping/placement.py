"""Decides which nodes the kernel computes, so that no number is rounded in two ways.

All duplicates go to the kernel if one does. Where it cannot take them all with the same
instructions, they all stay with XLA.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from polyshape.kernels.grouping import programs
from polyshape.kernels.grouping.duplicates import find_duplicates
from polyshape.kernels.grouping.graph import Graph
from polyshape.kernels.grouping.groups import Grouping, find_groups
from polyshape.kernels.grouping.nodes import KernelNode, Kind
from polyshape.lowering.types import Var


def place(
    outermost: Graph, is_worthwhile: Callable[[Graph, KernelNode], bool]
) -> dict[Graph, Grouping]:
    """The grouping of each graph. It returns only once no set of duplicates is divided.

    Each round moves some set on, from free to the kernel or from there to XLA, so it does end.
    """
    graphs, duplicates = list(_graphs(outermost)), find_duplicates(outermost)
    for graph in graphs:
        _add_picks(graph, duplicates)
    owners = {var: graph for graph in graphs for var in graph.nodes}
    wanted: set[Var] = set()

    def starts_group(graph: Graph, node: KernelNode) -> bool:
        return node.var in wanted or is_worthwhile(graph, node)

    while True:
        groupings = {graph: find_groups(graph, starts_group) for graph in graphs}
        kinds, unused = _outcome(groupings)
        used = ([var for var in results if var not in unused] for results in duplicates)
        divided = [results for results in used if len(set(map(kinds.get, results))) > 1]
        if not divided:
            return groupings
        for results in divided:
            can_move = all(var in owners and owners[var].dims(var) for var in results)
            if can_move and not wanted.issuperset(results):
                wanted.update(results)
                continue
            for var in owners.keys() & results:
                del owners.pop(var).nodes[var]


def _add_picks(graph: Graph, duplicates: list[list[Var]]) -> None:
    """A lookup in a table with scales is a duplicate of each op that makes the table."""
    for node in (node for node in graph.nodes.values() if node.is_pick):
        atom = node.eqn.invars[0]
        while atom in graph.decoded:
            eqn = graph.makers[atom]
            if programs.is_rounded(eqn.primitive.name) and atom.aval.dtype in programs.FLOATS:
                if not any(atom in results for results in duplicates):
                    duplicates.append([atom])
                next(results for results in duplicates if atom in results).append(node.var)
            atom = next((x for x in eqn.invars if x in graph.decoded), None)


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for bodies in graph.bodies.values():
        for inner in bodies:
            yield from _graphs(inner)


def _outcome(groupings: Mapping[Graph, Grouping]) -> tuple[dict[Var, Kind], set[Var]]:
    """How the kernel computes each of its variables, and the nodes that nothing computes."""
    kinds: dict[Var, Kind] = {}
    unused: set[Var] = set()
    for graph, (groups, plain) in groupings.items():
        nodes = (each.node for group in groups for each in group.members)
        kinds |= {node.var: Kind.ELEMENTWISE if node.is_pick else node.kind for node in nodes}
        left = {var for position in plain for var in graph.flat.eqns[position].outvars}
        unused |= (graph.nodes.keys() | graph.skipped) - kinds.keys() - left
    return kinds, unused
