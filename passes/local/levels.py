"""Collectives over several levels of the network, one level at a time.

A flat one is a ring, which takes nearly all of its data across the slowest level. The cost model counts on less.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from spmdpart.ir import Builder, Graph, Group, Node, Rewriter, Value, ceil_div, edited, resized, walk
from spmdpart.ir.ops import AllGather, AllReduce, ReduceScatter
from spmdpart.ir.ops.collectives import Tiled
from spmdpart.machine import Hardware

# A smaller collective's time is its latency, which one step pays once.
LEAST_BYTES = 2**14


def split_by_level(graph: Graph, hardware: Hardware) -> Graph:
    """Each crosses a slow level while its data is smallest.

    AllGather(x)  ->  AllGather(AllGather(x, across nodes), within each)
    AllReduce(x)  ->  AllGather(AllReduce(ReduceScatter(x, within nodes), across them), within each)
    """

    def levels(node: Node) -> list[tuple[int, Group]]:
        op = node.op
        if not (isinstance(op, AllGather | ReduceScatter) or (isinstance(op, AllReduce) and op.kind == "sum")):
            return []
        runs = hardware.runs(op.group)
        return runs if len(runs) > 1 and node.transfers[0].bytes >= LEAST_BYTES else []

    class Splitting(Rewriter):
        def rewrite(self, node: Node) -> Sequence[Value]:
            if not (runs := levels(node)):
                return super().rewrite(node)
            op, x = node.op, self(node.inputs[0])
            y = (
                _in_steps(self.b, op, x, runs)
                if isinstance(op, AllGather | ReduceScatter)
                else _summed(self.b, x, runs, hardware.cpu)
            )
            return [self.b.reshape(y, node.outputs[0].shape)]

    return Splitting().run(graph) if any(levels(node) for node, _ in walk(graph.nodes)) else graph


def mark_cpu_hosts(graph: Graph, hardware: Hardware) -> Graph:
    """Tell the collectives that cross a network of CPUs."""

    def marked(node: Node) -> Node:
        is_large = isinstance(node.op, Tiled) and node.transfers[0].bytes >= LEAST_BYTES
        crosses = is_large and any(level for level, _ in hardware.runs(node.transfers[0].group))
        return node.with_op(joins_cpu_hosts=True) if crosses else node

    return replace(graph, nodes=edited(graph.nodes, marked)) if hardware.cpu else graph


def _in_steps(b: Builder, op: AllGather | ReduceScatter, x: Value, runs: list[tuple[int, Group]]) -> Value:
    """Each run of the group's digits gets a dimension of its own, so the tiles stay in their order."""
    gathers, name = isinstance(op, AllGather), x.name
    sizes = [1 if gathers else group.size for _, group in runs]
    x = b.reshape(x, resized(x.shape, op.dim, *sizes, x.shape[op.dim] // math.prod(sizes)))
    for dim, (_, group) in sorted(enumerate(runs, op.dim), key=lambda run: run[1][0], reverse=gathers):
        x = b.one(replace(op, group=group, dim=dim), x)
        x.name = name
    return x


def _summed(b: Builder, x: Value, runs: list[tuple[int, Group]], in_halves: bool) -> Value:
    """Between CPU hosts the sum goes `in_halves` too, since those can travel in pieces."""
    slowest = max(level for level, _ in runs)
    inner, outer = ([p for level, g in runs if (level == slowest) == side for p in g.parts] for side in (False, True))
    within, across, size = Group.of(runs[0][1].mesh, inner), Group.of(runs[0][1].mesh, outer), x.type.size
    tiles = within.size * (across.size if in_halves else 1)
    flat = b.pad(b.reshape(x, [size]), 0, 0, tiles * ceil_div(size, tiles))
    summing = [ReduceScatter(across, 0), AllGather(across, 0)] if in_halves else [AllReduce(across)]
    for op in ReduceScatter(within, 0), *summing, AllGather(within, 0):
        flat = b.one(op, flat)
        flat.name = x.name
    return b.slice(flat, 0, range(size))
