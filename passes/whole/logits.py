"""A loss that never holds all its logits."""

import math
from collections.abc import Sequence
from contextlib import suppress

from spmdpart.base import Error
from spmdpart.ir import Graph, Loop, Node, Rewriter, Scope, Value, in_order
from spmdpart.ir.ops import Einsum
from spmdpart.passes.prune import prune
from spmdpart.passes.whole.microbatch import Microbatches, cut_along

MOST_SLICES = 8
# A slice stays a multiple of this many rows, so that a mesh which divides all rows is likely to divide it too.
ROW_STEP = 64


def sliceable(nodes: Sequence[Node]) -> list[Node]:
    """Of the nodes that lead to a loss, the last matmul and all that reads tensors as large, if it widens its rows."""
    head = next((node for node in reversed(nodes) if node.flops or node.op.block), None)
    if not (head and isinstance(head.op, Einsum)) or head.packing:
        return []
    scope, size = Scope(nodes), head.outputs[0].type.size
    following = scope.descendants([head])
    wide = [node for node in following if any(x.type.size >= size for x in node.inputs + node.outputs)]
    region = scope.ordered(following & scope.ancestors(wide))
    with suppress(Error):  # they mix their rows
        if size > 2 * head.inputs[0].type.size and (slices := _slices(region)).count > 1 and not slices.sums:
            return region
    return []


def _slices(region: Sequence[Node]) -> Microbatches:
    """Along the longest dimension of the matmul's rows."""
    head = region[0]
    (rows, _), result = head.rule.inputs, head.outputs[0]
    dim = max(range(result.rank), key=lambda dim: (head.rule.outputs[0][dim] in rows, result.shape[dim]))
    return cut_along(
        region, result, dim, math.gcd(result.shape[dim] // math.gcd(result.shape[dim], ROW_STEP), MOST_SLICES), None
    )


def in_slices(graph: Graph, region: Sequence[Node]) -> Graph:
    """losses = f(h @ table)  ->  repeat i (remat=true) { losses[i] = f(h[i] @ table) }"""
    slices, copy, scope = _slices(region), Rewriter(), Scope(graph.nodes, {port.value for port in graph.outputs})
    b, results = copy.b, scope.needed_beyond(region)
    others = [(place, [node]) for place, node in enumerate(graph.nodes) if node not in region]

    def part(x: Value) -> Value:
        return loop.slice(slices.cut(b, copy(x), slices.dims[x])) if x in slices.dims else copy(x)

    for node in in_order([*others, (scope.positions[region[-1]], region)]):
        if node is region[0]:
            with b.at(node.origin):
                loop, body = Loop(b, slices.count), Rewriter(b, part)
                body.visit(map(slices.resized, region))
                stacks = loop.close([], list(map(body, results)), remat=True)[1]
                copy.bind(results, [slices.join(b, stack, slices.dims[x]) for x, stack in zip(results, stacks)])
        elif node not in region:
            copy.visit([node])
    return prune(copy.finished(graph))
