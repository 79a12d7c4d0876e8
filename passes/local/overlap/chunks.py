"""The expert exchange in chunks, so that the experts work on one while the next arrives and the last one leaves.

AllToAll -> experts -> AllToAll              chunks of each expert's slots
AllGather -> packed rows -> ReduceScatter    chunks of each device's tokens
an exchange in rounds                        chunks of each round
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product

from spmdpart.ir import Builder, Graph, Node, Scope, Value, Values, edited, resized, walk
from spmdpart.ir.ops import AllGather, AllToAll, Collective, Dispatch, ReduceScatter, Routed
from spmdpart.ir.ops.exchange import in_chunks
from spmdpart.passes.local.overlap.change import Applier, Change

CHUNK_COUNTS = (2, 4, 8)


@dataclass
class Chunked(Change):
    """The nodes from one collective to another, in `count` chunks.

    `dims` gives the dimension that is cut in each value. Between the collectives it holds `runs` devices' rows.
    """

    scope: Scope
    nodes: Sequence[Node]
    ends: tuple[Value, Value]  # what is sent, and what returns
    dims: dict[Value, int]
    runs: int
    count: int = 1

    def build(self, applier: Applier) -> None:
        chunks: list[dict[Value, Value]] = [{} for _ in range(self.count)]
        for number, node in product(range(self.count), self.nodes):
            self.run(applier, node, self.dims, number, chunks[number])
        for node in self.nodes:
            if node.outputs[0].packing:  # the backward pass makes packed rows again, so it gets the recipe
                applier.bind(node.outputs, applier.copy(node, map(applier, node.inputs)))
                continue
            with applier.b.at(node.origin):
                applier.bind(node.outputs, [self.joined(applier.b, x, [c[x] for c in chunks]) for x in node.outputs])

    def run(
        self, applier: Applier, node: Node, known: Mapping[Value, int], number: int, made: dict[Value, Value]
    ) -> None:
        """Add the node's part of one chunk to those that are `made`."""

        def operand(value: Value, dim: int | None) -> Value:
            if dim is not None and value not in made and value.packing:
                self.run(applier, self.scope.producers[value], {value: dim}, number, made)
            if value in made or dim is None:
                return made.get(value) or applier(value)
            runs = 1 if value in self.ends else self.runs
            rows = value.shape[dim] // (runs * self.count)
            x = b.reshape(applier(value), resized(value.shape, dim, runs, rows * self.count))
            x = b.slice(x, dim + 1, range(number * rows, (number + 1) * rows))
            return b.reshape(x, resized(value.shape, dim, runs * rows))

        b, shape = applier.b, node.outputs[0].shape
        inputs, (dim, *_) = _cut_dims(node, known) or ([known[node.inputs[0]]], [known[node.outputs[0]]])
        operands = list(map(operand, node.inputs, inputs))
        op = node.op if dim is None else node.op.with_shape(resized(shape, dim, shape[dim] // self.count))
        for value, part in zip(node.outputs, applier.copy(replace(node, op=op), operands)):
            made[value], part.name = part, part.name or value.name

    def joined(self, b: Builder, value: Value, parts: Values) -> Value:
        if (dim := self.dims.get(value)) is None:
            terms = parts if value.dtype.summed_in(len(parts)) is value.dtype else map(b.unrounded, parts)
            return b.cast(reduce(partial(b.apply, "add"), terms), value.dtype)
        runs = 1 if value in self.ends else self.runs
        parts = [b.reshape(part, resized(part.shape, dim, runs, part.shape[dim] // runs)) for part in parts]
        return b.reshape(b.concatenate(parts, dim + 1), value.shape)


def rounds_in_chunks(graph: Graph) -> Iterator[Graph]:
    """The graph with each round of its exchanges in 2 chunks, and in 4."""

    def cut(count: int, node: Node) -> Node:
        way = node.op.hops if isinstance(node.op, Routed) else ()
        return node.with_op(hops=in_chunks(way, count)) if way else node

    if any(isinstance(node.op, Routed) and node.op.hops for node, _ in walk(graph.nodes)):
        yield from (replace(graph, nodes=edited(graph.nodes, partial(cut, count))) for count in CHUNK_COUNTS[:2])


def chunk_changes(scope: Scope) -> Iterator[list[Change]]:
    """For each exchange, the numbers of chunks that it can have."""
    for node in scope.nodes:
        if exchange := _exchange_from(scope, node):
            rows = node.inputs[0].shape[exchange.dims[node.inputs[0]]]
            yield [replace(exchange, count=n) for n in CHUNK_COUNTS if rows % n == 0 and rows >= 2 * n]


def _exchange_from(scope: Scope, start: Node) -> Chunked | None:
    if not isinstance(start.op, AllToAll | AllGather):
        return None
    (sent,), (arrived,), dim = start.inputs, start.outputs, start.outputs[0].rank - 2
    if isinstance(start.op, AllToAll):
        is_routed = sent in scope.producers and isinstance(scope.producers[sent].op, Dispatch)
        if not is_routed or dim in (start.op.split, start.op.concat):
            return None
    elif not any(user.outputs[0].packing and user.inputs[0] is arrived for user in scope.users.get(arrived, ())):
        return None
    runs = start.op.group.size if isinstance(start.op, AllGather) and start.op.dim == dim else 1
    dims, inside = {sent: dim, arrived: dim}, [start]
    for node in scope.nodes[scope.positions[start] + 1 :]:
        if not any(value in dims and value is not sent for value in node.inputs):
            continue
        if isinstance(node.op, AllToAll | ReduceScatter) and _returns(node.op, dims[node.inputs[0]], runs):
            return _closed(scope, [*inside, node], dims | {node.outputs[0]: dims[node.inputs[0]]}, runs)
        if _passes(node, dims):
            inside.append(node)
    return None


def _returns(op: AllToAll | ReduceScatter, dim: int, runs: int) -> bool:
    if isinstance(op, AllToAll):
        return runs == 1 and dim not in (op.split, op.concat)
    return runs == (op.group.size if op.dim == dim else 1)


def _cut_dims(node: Node, known: Mapping[Value, int]) -> tuple[list[int | None], list[int | None]] | None:
    """Where the node's operands and results have the dimension that is cut, if it can work chunk by chunk."""
    if node.op.block or isinstance(node.op, Collective):
        return None
    rule = node.rule
    tensors = [*rule.inputs, *rule.outputs]
    factors = {dims[known[value]] for value, dims in zip(node.inputs + node.outputs, tensors) if value in known}
    if len(factors) != 1 or (factor := factors.pop()) is None or factor in rule.across:
        return None
    if not node.op.is_uniform_along(factor) or any(dims.count(factor) > 1 for dims in tensors):
        return None
    cut = rule.follow(factor)
    return cut[: len(node.inputs)], cut[len(node.inputs) :]


def _passes(node: Node, dims: dict[Value, int]) -> bool:
    cut = _cut_dims(node, dims)
    dims.update((value, dim) for value, dim in zip(node.outputs, cut[1] if cut else ()) if dim is not None)
    return cut is not None


def _closed(scope: Scope, found: list[Node], dims: dict[Value, int], runs: int) -> Chunked | None:
    """The nodes between the exchange's ends, if each of them can be cut, with the sums over their packed rows."""
    start, end = found[0], found[-1]
    following, preceding = scope.descendants([start]), scope.ancestors([end])
    nodes = [node for node in found if node in preceding]
    if len(nodes) < len(following & preceding) or any(v not in dims for node in nodes for v in node.outputs):
        return None
    returned = scope.descendants([end])
    for node in scope.ordered(following - preceding - returned):
        others = [scope.producers[v] for v in node.inputs if v in scope.producers and scope.producers[v] not in nodes]
        if any(v.packing and v in dims for v in node.inputs) and following.isdisjoint(others) and _passes(node, dims):
            nodes.append(node)
    return Chunked(scope, scope.ordered(nodes), (start.inputs[0], end.outputs[0]), dims, runs)
