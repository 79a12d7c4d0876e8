"""Making a pipeline of a program that was written without one."""

import math
from dataclasses import replace
from typing import Any

from spmdpart.base import Error
from spmdpart.ir import Graph, Node, Port, Value, edited
from spmdpart.ir.ops import Pipeline, Scan

# Beyond this many microbatches for each stage, the bubble is too small to matter.
MOST_MICROBATCHES_PER_STAGE = 8


def pipeline_layers(graph: Graph, axis: str, virtual: int = 1) -> Graph:
    """Each long loop over layers gets as many microbatches as leave every device a row of each.

    repeat layer in L { ... }  ->  repeat layer in L (pipeline=axis, microbatches=n) { ... }
    """
    stages, loops = graph.mesh.size([axis]), layer_loops(graph)
    longest, stacks = max((node.op.trips for node in loops), default=0), set[Value]()

    def staged(node: Node) -> Node:
        if node not in loops or not isinstance(scan := node.op, Scan) or 2 * scan.length < longest:
            return node
        carried = max(node.inputs[: scan.carries], key=lambda value: value.type.size, default=None)
        if not (carried and carried.rank and scan.length >= stages):
            raise Error(f"this loop cannot have {stages} stages", node.origin.span)
        rows = carried.shape[0]
        most = min(max(rows * stages // graph.mesh.devices, stages), MOST_MICROBATCHES_PER_STAGE * stages)
        count = max((n for n in divisors(rows) if n <= most), default=1)
        stacks.update(node.inputs[scan.carries :])
        return replace(node, op=replace(scan, pipeline=Pipeline(axis, count, virtual)))

    def placed(port: Port) -> Port:
        """As the language does for what is declared in a pipeline's body, whose names have a dot."""
        if port.value not in stacks or "." not in port.name:
            return port
        return replace(port, pin=((axis,), *(port.pin or (None,) * port.type.rank)[1:]))

    nodes = tuple(map(staged, graph.nodes))
    return replace(graph, nodes=nodes, inputs=tuple(map(placed, graph.inputs)))


def with_pipeline_options(graph: Graph, **options: Any) -> Graph:
    def changed(node: Node) -> Node:
        pipeline = node.op.pipeline if isinstance(node.op, Scan) else None
        return node.with_op(pipeline=pipeline._replace(**options)) if pipeline else node

    return replace(graph, nodes=edited(graph.nodes, changed))


def layer_loops(graph: Graph) -> list[Node]:
    """The outermost loops over stacks of weights."""
    params = {port.value for port in graph.inputs if port.kind == "param"}
    loops = [(node, node.op) for node in graph.nodes if isinstance(node.op, Scan)]
    return [node for node, scan in loops if not params.isdisjoint(node.inputs[scan.carries :])]


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
