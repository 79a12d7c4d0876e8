"""Which nodes need which, and orders in which each follows those that it needs."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from spmdpart.ir.graph import Node, Value

T = TypeVar("T")


def in_order(units: Iterable[tuple[int, Sequence[Node]]]) -> list[Node]:
    """Each unit's nodes together, and as near to the given position as their operands allow."""
    import networkx as nx

    positions = {tuple(nodes): position for position, nodes in units}
    producers = {value: unit for unit in positions for node in unit for value in node.outputs}
    feeds: nx.DiGraph[tuple[Node, ...]] = nx.DiGraph()
    feeds.add_nodes_from(positions)
    for unit in positions:
        feeds.add_edges_from(
            (producers[v], unit) for node in unit for v in node.uses if producers.get(v, unit) is not unit
        )
    return [node for unit in nx.lexicographical_topological_sort(feeds, key=positions.__getitem__) for node in unit]


def leading_to(values: Iterable[Value], nodes: Sequence[Node]) -> list[Node]:
    """Those of `nodes` on which any of the values depends, in their order."""
    needed, found = set(values), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            found.append(node)
            needed.update(node.uses)
    return found[::-1]


def closure(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """`starts` and all that can be reached from them."""
    found, queue = set(), list(starts)
    while queue:
        if (item := queue.pop()) not in found:
            found.add(item)
            queue += neighbours(item)
    return found


def users_of(nodes: Iterable[Node]) -> dict[Value, list[Node]]:
    users: dict[Value, list[Node]] = {}
    for node in nodes:
        for value in dict.fromkeys(node.uses):
            users.setdefault(value, []).append(node)
    return users
