"""Choosing what a gradient computes again, so that a step fits in memory. Differentiation then does it.

repeat layer in L { ... }; grad(loss, w)  ->  repeat layer in L (remat=true) { ... }; grad(loss, w)
"""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import Literal, NamedTuple

from spmdpart.base import Span
from spmdpart.ir import Graph, Node, Scope, edited, leading_to, walk
from spmdpart.ir.ops import Grad, Scan
from spmdpart.passes.whole.logits import in_slices, sliceable


class Stretch(NamedTuple):
    """One step of recomputation.

    Of `lines`, the backward pass keeps only the operands. The `logits` are made and differentiated in slices. Of a
    `repeat`, it keeps the carries and the results of the contractions in `keeps`, which each further step thins out.
    """

    kind: Literal["repeat", "lines", "logits"]
    nodes: Sequence[Node]
    keeps: frozenset[Hashable] = frozenset()

    @property
    def span(self) -> Span | None:
        return min(self._spans, key=lambda span: span.line, default=None)

    @property
    def last_line(self) -> int | None:
        return max((span.end_line for span in self._spans), default=None)

    @property
    def _spans(self) -> list[Span]:
        return [node.origin.span for node in self.nodes if node.origin.span]


def candidates(graph: Graph) -> list[Stretch]:
    """What could be recomputed but is not yet, starting with what frees the most bytes for its work."""
    blocks = [graph.nodes, *(node.op.block.nodes for node, _ in walk(graph.nodes) if node.op.block)]
    found = [pair for nodes in blocks for pair in _stretches(_differentiated(nodes))]
    if logits := sliceable(_differentiated(graph.nodes)):
        found.append((_flops_per_byte(logits), Stretch("logits", logits)))
    return [stretch for _, stretch in sorted(found, key=itemgetter(0))]


def cheapest(graph: Graph, count: int) -> list[Stretch]:
    """The first candidates. A loop's last step stands for those before it."""
    return list({(s.kind, s.nodes[0]): s for s in candidates(graph)[:count]}.values())


def rematerialise(graph: Graph, stretches: Sequence[Stretch]) -> Graph:
    first = max((node.origin.remat or 0 for node, _ in walk(graph.nodes)), default=0) + 1
    chosen = {node.outputs: (number, s) for number, s in enumerate(stretches, first) for node in s.nodes}
    logits = {node.outputs for stretch in stretches if stretch.kind == "logits" for node in stretch.nodes}

    def marked(node: Node) -> Node:
        if node.outputs not in chosen or node.outputs in logits:
            return node
        number, stretch = chosen[node.outputs]
        if stretch.kind == "repeat":
            return node.with_op(remat=True, keeps=stretch.keeps)
        return replace(node, origin=node.origin._replace(remat=number))

    graph = replace(graph, nodes=edited(graph.nodes, marked))
    return in_slices(graph, [node for node in graph.nodes if node.outputs in logits]) if logits else graph


def _flops_per_byte(nodes: Sequence[Node]) -> float:
    flops = sum(node.flops * (node.packing.density if node.packing else 1) for node in nodes)
    return flops / max(sum(map(_bytes_made, nodes)), 1)


def _differentiated(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that lead to a loss whose gradient this block takes."""
    losses = [node.inputs[0] for node in nodes if isinstance(node.op, Grad)]
    return leading_to(losses, [node for node in nodes if not isinstance(node.op, Grad)])


def _stretches(nodes: Sequence[Node]) -> Iterator[tuple[float, Stretch]]:
    for is_plain, run in groupby(nodes, lambda node: node.origin.remat is None and not node.op.block):
        if is_plain:
            yield from ((_flops_per_byte(stretch.nodes), stretch) for stretch in _cut(list(run)))
            continue
        for node in run:
            if isinstance(node.op, Scan) and not node.op.remat:
                yield from _by_op(node, node.op)


def _by_op(loop: Node, scan: Scan) -> Iterator[tuple[float, Stretch]]:
    """First all that is no contraction, and then the contractions, each call's together.

    One whose result is only added to a carry costs nothing to drop, since no gradient reads it.
    """
    scope, calls = Scope(scan.body.nodes), dict[Hashable, list[Node]]()
    for node in scan.body.nodes:
        is_read = not all(user.op.signs or user.op.is_copy for user in scope.descendants([node]) - {node})
        if (node.flops or node.op.block) and not node.packing and is_read:
            calls.setdefault(node.call_site, []).append(node)
    costs = {key: _flops_per_byte([inner for inner, _ in walk(nodes)]) for key, nodes in calls.items()}
    order = sorted(calls, key=lambda key: (round(costs[key]), -sum(map(_bytes_made, calls[key]))))
    for count in range(len(order) + 1):
        yield round(costs[order[count - 1]]) if count else 0, Stretch("repeat", [loop], frozenset(order[count:]))


def _cut(nodes: Sequence[Node]) -> Iterator[Stretch]:
    """About √n stretches for n contractions, each ending where few bytes pass on to the next.

    The last is left out, since the backward pass would need it again at once.
    """
    count = math.ceil(math.sqrt(sum(1 for node in nodes if node.flops)))
    last_use = {value: position for position, node in enumerate(nodes) for value in node.uses}
    changes = [0] * (len(nodes) + 1)
    for position, node in enumerate(nodes):
        for value in node.outputs:
            if value in last_use and not node.op.made_on_demand:  # a virtual buffer is so large that no cut falls in it
                changes[position + 1] += value.type.bytes
                changes[last_use[value] + 1] -= value.type.bytes
    passing = list(accumulate(changes))
    made = list(accumulate(_bytes_made(node) for node in nodes))
    cuts = [0]
    for number in range(1, count):
        low, aim, high = (bisect_left(made, made[-1] * (number + by) / count) for by in (-0.4, 0, 0.4))
        near = range(max(low, cuts[-1] + 1), high + 1)
        if near:
            cuts.append(min(near, key=lambda position: (passing[position], abs(position - aim))))
    yield from (Stretch("lines", nodes[start:stop]) for start, stop in pairwise(cuts))


def _bytes_made(node: Node) -> int:
    return 0 if node.op.made_on_demand else sum(value.type.bytes for value in node.outputs if not value.packing)
