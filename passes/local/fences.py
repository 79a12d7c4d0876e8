"""Keeping a CPU's collectives in one order on all devices. It moves nothing, so reports come before it.

XLA's CPU back end lets a collective start once the one before it has started. A loop or a conditional has then only
started too, and may not have reached its own, so two devices can meet in different collectives.
"""

from collections.abc import Sequence
from dataclasses import replace

from spmdpart.ir import Graph, Node, Value, walk
from spmdpart.ir.ops import After


class Fence(After):
    """The first operand, made to depend on the second. Other back ends need no such thing, and skip it."""

    template = "fence({0}, {1})"


def fence_nested_collectives(graph: Graph) -> Graph:
    """a = loop(AllToAll); b = AllReduce(y)  ->  a = loop(AllToAll); b = AllReduce(fence(y, a))"""
    return replace(graph, nodes=_fenced(graph.nodes))


def _fenced(nodes: Sequence[Node]) -> tuple[Node, ...]:
    fenced: list[Node] = []
    senders: list[tuple[Node, bool]] = []  # each with whether its collectives are nested
    follows: dict[Value, int] = {}  # a bit for each sender that a value depends on
    for node in nodes:
        behind = 0
        for value in node.uses:
            behind |= follows.get(value, 0)
        if any(inner.transfers for inner, _ in walk([node])):
            is_nested = bool(node.op.block) or node.op.nests_collectives
            node = node.with_body(_fenced(node.op.block.nodes)) if node.op.block else node
            for number, (earlier, was_nested) in reversed(list(enumerate(senders))):
                if (is_nested or was_nested) and not behind >> number & 1:
                    fence, node = _after(node, _made_by(earlier))
                    fenced.append(fence)
                    behind |= follows[earlier.outputs[0]]
            behind |= 1 << len(senders)
            senders.append((node, is_nested))
        follows |= dict.fromkeys(node.outputs, behind)
        fenced.append(node)
    return tuple(fenced)


def _made_by(node: Node) -> Value:
    """A result that is no mere copy of an operand."""
    body = node.op.block
    ends = zip(node.outputs, body.outputs) if body else ()
    return next((x for x, end in ends if body and end not in body.inputs and x.type.size), node.outputs[0])


def _after(node: Node, awaited: Value) -> tuple[Node, Node]:
    """Its smallest operand waits, since that is copied."""
    place = min(range(len(node.inputs)), key=lambda n: (not node.inputs[n].type.size, node.inputs[n].type.bytes))
    operand = node.inputs[place]
    held = Value(operand.type, operand.name, placement=operand.placement)
    inputs = (*node.inputs[:place], held, *node.inputs[place + 1 :])
    return Node(Fence(), (operand, awaited), (held,), node.origin), replace(node, inputs=inputs)
