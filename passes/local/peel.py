"""Cutting a pipeline's loop where a pass starts or ends, so that no tick pays for a pass in which all stages idle."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from spmdpart.ir import Graph, Node, Rewriter, Value, walk
from spmdpart.ir.ops import Scan
from spmdpart.ir.ops.pipelining import During
from spmdpart.passes.prune import prune


def peel(graph: Graph) -> Graph:
    """It follows partitioning, so that the planner sees each pass once.

    for tick: forward during 0..9; backward during 4..13  ->  4 x forward; 6 x (forward; backward); 4 x backward
    """
    return prune(_Peeling().run(graph)) if _edges(graph.nodes) else graph


def _edges(nodes: Sequence[Node]) -> list[int]:
    passes = [node.op.ticks for node, _ in walk(nodes) if isinstance(node.op, During)]
    return sorted({edge for ticks in passes for edge in (ticks.start, ticks.stop)})


class _Peeling(Rewriter):
    ticks: range

    def rewrite(self, node: Node) -> Sequence[Value]:
        op = node.op
        if isinstance(op, During):
            return [self(node.operands["new" if self.ticks.start in op.ticks else "old"])]
        if isinstance(op, Scan) and op.guard:
            share = len(op.guard.trips.intersection(self.ticks)) / len(self.ticks)
            guarded = replace(op, guard=op.guard._replace(share=share))
            return self.copy_loop(node, guarded) if share else list(map(self, node.inputs))
        if not (isinstance(op, Scan) and not self.loops and (edges := _edges([node]))):
            return super().rewrite(node)
        carries = list(node.inputs[: op.carries])
        for start, stop in pairwise(edges):
            self.ticks = range(start, stop)
            stacks = [self.b.slice(self(stack), 0, self.ticks) for stack in node.inputs[op.carries :]]
            carries = self.copy_loop(replace(node, inputs=(*carries, *stacks)), replace(op, length=stop - start))
            self.bind(node.outputs, carries)
        return carries
