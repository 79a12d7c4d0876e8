"""Holding XLA to the order of collectives that the cost model priced. It moves nothing, so reports come before it."""

from collections.abc import Sequence
from dataclasses import replace

from spmdpart.ir import Graph, Node, Value, in_order, walk
from spmdpart.ir.ops import After, RowLoop
from spmdpart.machine import Hardware, added, node_times
from spmdpart.passes.local.overlap.choose import LEAST_GAIN


def order_collectives(graph: Graph, hardware: Hardware) -> Graph:
    """Where overlap matters, make each collective wait for the one before it.

    ReduceScatter(a), ReduceScatter(b)  ->  x = ReduceScatter(a), ReduceScatter(after(b, x))

    XLA merges independent collectives into one, which must wait for the last operand. And it schedules from the end
    backwards, so it starts a collective too late if another stands between it and the work that could hide it.
    Row loops keep their order too, and each awaits the collectives that it should hide.
    """
    times = node_times(graph, hardware)
    turns = {node: turn for turn, node in enumerate(times)}

    def chained(nodes: Sequence[Node]) -> Sequence[Node]:
        timed = sorted(turns.keys() & nodes, key=turns.__getitem__)
        timing = added([times[inner] for inner, _ in walk(nodes) if inner in times])
        units = {node: [node.with_body(chained(node.op.block.nodes)) if node.op.block else node] for node in nodes}
        if sum(times[node].hidden for node in timed) > LEAST_GAIN * timing.total:
            sent = summed = None
            for node in timed:
                if times[node].communication:
                    units[node], sent = _after(node, sent), node.outputs[0]
                elif isinstance(node.op, RowLoop):
                    awaiting = replace(node, inputs=(*node.inputs, sent)) if sent else node
                    units[node], summed = _after(awaiting, summed), node.outputs[0]
        return in_order(enumerate(units.values()))

    return replace(graph, nodes=tuple(chained(graph.nodes)))


def _after(node: Node, awaited: Value | None) -> list[Node]:
    if awaited is None:
        return [node]
    operand, *others = node.inputs
    held = Value(operand.type, operand.name, placement=operand.placement)
    return [Node(After(), (operand, awaited), (held,), node.origin), replace(node, inputs=(held, *others))]
