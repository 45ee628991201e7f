"""Decides which nodes the kernel computes, so that no number is rounded in two ways.

All duplicates go to the kernel if one does. Where it cannot take them all with the same
instructions, they all stay with XLA.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from polyshape.kernels.grouping.duplicates import Body, find_duplicates
from polyshape.kernels.grouping.graph import Graph, Kind, Node
from polyshape.kernels.grouping.groups import Group, find_groups


class Placement(NamedTuple):
    """A graph's groups, and the positions of its equations that stay with XLA, views aside."""

    groups: list[Group]
    plain: set[int]


def place(body: Body, is_worthwhile: Callable[[Graph, Node], bool]) -> dict[Graph, Placement]:
    """The placement of each graph. It returns only once no set of duplicates is divided.

    Each round moves some set on, from free to the kernel or from there to XLA, so it does end.
    """
    graphs, duplicates = list(_graphs(body)), find_duplicates(body)
    owners = {var: graph for graph in graphs for var in graph.nodes}
    wanted: set[Any] = set()

    def starts_group(graph: Graph, node: Node) -> bool:
        return node.var in wanted or is_worthwhile(graph, node)

    while True:
        placements = {graph: Placement(*find_groups(graph, starts_group)) for graph in graphs}
        kinds, unused = _outcome(placements)
        used = ([var for var in results if var not in unused] for results in duplicates)
        divided = [results for results in used if len(set(map(kinds.get, results))) > 1]
        if not divided:
            return placements
        for results in divided:
            can_move = all(var in owners and owners[var].dims(var) for var in results)
            if can_move and not wanted.issuperset(results):
                wanted.update(results)
                continue
            for var in owners.keys() & results:
                del owners.pop(var).nodes[var]


def _graphs(body: Body) -> Iterator[Graph]:
    yield body.graph
    for bodies in body.inner.values():
        for inner in bodies:
            yield from _graphs(inner)


def _outcome(placements: Mapping[Graph, Placement]) -> tuple[dict[Any, Kind], set[Any]]:
    """How the kernel computes each of its variables, and the nodes that nothing computes."""
    kinds: dict[Any, Kind] = {}
    unused: set[Any] = set()
    for graph, (groups, plain) in placements.items():
        kinds |= {each.node.var: each.node.kind for group in groups for each in group.members}
        left = {var for position in plain for var in graph.flat.eqns[position].outvars}
        unused |= graph.nodes.keys() - kinds.keys() - left
    return kinds, unused
