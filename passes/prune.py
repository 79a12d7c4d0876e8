"""Dead-code elimination."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from spmdpart.ir import Block, Graph, Node, Value
from spmdpart.ir.ops import Scan


def prune(graph: Graph) -> Graph:
    """Drop every node, carry and stack that no output depends on. The values that remain are the same objects."""
    return replace(graph, nodes=live_nodes(graph.nodes, {port.value for port in graph.outputs}))


def live_nodes(nodes: Sequence[Node], live: set[Value]) -> tuple[Node, ...]:
    """The nodes that the `live` values need. Their operands join that set, which spares inner loops a new search."""
    kept = []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            kept.append(_prune_loop(node, node.op, live) if isinstance(node.op, Scan) else node)
            live.update(kept[-1].uses)
    return tuple(reversed(kept))


def _prune_loop(node: Node, scan: Scan, live: set[Value]) -> Node:
    body, count = scan.body, scan.carries

    def find_wanted() -> list[bool]:
        return [value in live or (n < count and body.inputs[n] in live) for n, value in enumerate(node.outputs)]

    live.update(body.inputs[:1] if scan.guard else ())

    while True:  # a carry that the body reads must also be computed, which may wake another
        wanted = find_wanted()
        live.update(compress(body.outputs, wanted))
        nodes = live_nodes(body.nodes, live)
        if wanted == find_wanted():
            break
    read = [*wanted[:count], *(value in live for value in body.inputs[count:])]
    body = Block(tuple(compress(body.inputs, read)), nodes, tuple(compress(body.outputs, wanted)), sum(wanted[:count]))
    op = replace(scan, body=body)
    return Node(op, tuple(compress(node.inputs, read)), tuple(compress(node.outputs, wanted)), node.origin)
