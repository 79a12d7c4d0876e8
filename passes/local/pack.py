"""Gathering the ops on packed rows into loops over blocks, so that their buffer is never built."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from spmdpart.ir import Block, Builder, Graph, Node, Origin, TensorType, Value, ceil_div, depths, in_order, leading_to
from spmdpart.ir.kernel_sizes import CPU_BLOCK_ROWS
from spmdpart.ir.op import Dims, Factor, Op, Types, packed_factors
from spmdpart.ir.ops import (
    BlockRows,
    BlockTiles,
    Cast,
    Dispatch,
    Reshape,
    Routed,
    RowDots,
    RowLoop,
)
from spmdpart.ir.ops.packed import BlockAdd, BlockCombine, BlockDispatch, BlockMask, BlockOp, BlockRowDots, BlockSlice
from spmdpart.passes.local.rounds import Exchange
from spmdpart.passes.prune import prune


def pack(graph: Graph) -> Graph:
    """Turn each stretch from `dispatch` to the ops that sum its rows into one loop.

    combine(relu(einsum(dispatch(x), w)))  ->  for each block: y += block_combine(relu(einsum(rows of x, w[expert])))

    A backward pass gets a loop of its own, which computes the rows that it needs again.
    """
    if not any(value.packing for value in graph.producers):
        return graph
    return prune(replace(graph, nodes=_pack_nodes(graph.nodes, graph)))


def _pack_nodes(nodes: Sequence[Node], graph: Graph) -> tuple[Node, ...]:
    """Sums over the same rows share a loop, unless one needs another's result."""
    loops: dict[object, list[Node]] = {}
    for node, depth in depths(nodes, lambda node: bool(node.packing and not node.outputs[0].packing)).items():
        loops.setdefault((node.packing and node.packing.slots, depth), []).append(node)
    placed: dict[float, Node] = {}
    for position, node in enumerate(nodes):
        if not node.packing:
            placed[position] = node.with_body(_pack_nodes(node.op.block.nodes, graph)) if node.op.block else node
    b = Builder()  # one for all loops, so that a backward pass's exchange shares the forward one's counts
    for sums in loops.values():
        region = leading_to((node.outputs[0] for node in sums), [n for n in nodes if n in sums or n.outputs[0].packing])
        built = _RowLoopBuilder(region, sums, graph).nodes(b)
        placed |= {nodes.index(sums[0]) + number / len(built): node for number, node in enumerate(built)}
    return tuple(in_order((position, [node]) for position, node in placed.items()))


class _RowLoopBuilder:
    """Builds the loop for `sums`, from the `region` of packed nodes that leads to them."""

    def __init__(self, region: Sequence[Node], sums: list[Node], graph: Graph) -> None:
        self.region, self.sums, self.producers = region, sums, graph.producers
        assert isinstance(region[0].op, Dispatch)
        self.routing, self.slots = region[0].op, region[0].operands["slots"]
        shares = math.prod(hop.chunks for hop in self.routing.hops) if self.routing.hops else self.routing.spread
        self.rows = max(ceil_div(self.slots.type.size, shares), 1)
        self.size = BlockRows(ceil_div(self.rows, ceil_div(self.rows, CPU_BLOCK_ROWS)))

    def origin_of(self, node: Node) -> Origin:
        is_made_again = node.origin.phase == "forward" != self.sums[0].origin.phase and node not in self.sums
        return node.origin._replace(phase="recompute") if is_made_again else node.origin

    def nodes(self, b: Builder) -> Sequence[Node]:
        outputs = tuple(node.outputs[0] for node in self.sums)
        if not self.routing.hops:
            return [Node(self.loop({}, [value.type for value in outputs]), (self.slots,), outputs, self.sums[0].origin)]
        origins, known = {node: self.origin_of(node) for node in self.region}, len(b.nodes)
        with b.at(origins[self.region[0]]):
            totals = Exchange(b, origins, self.sums, self.producers, self.loop).totals(self.routing.hops, self.slots)
            narrow = [b.cast(total, value.dtype) for total, value in zip(totals, outputs)]
        return [
            *b.nodes[known:],
            *(Node(Reshape(y.shape), (x,), (y,), s.origin) for x, y, s in zip(narrow, outputs, self.sums)),
        ]

    def loop(self, arrived: Mapping[Value, Value], types: Types) -> RowLoop:
        """With totals of these types. Routing ops read what has `arrived` in place of the device's own tokens."""
        self.body: dict[tuple[Op, tuple[Value, ...]], Node] = {}
        self.blocks: dict[Value, Value] = {}
        self.totals = {node: Value(type, node.outputs[0].name) for node, type in zip(self.sums, types)}
        self.by_group = False
        for node in self.region:
            self.origin, op = self.origin_of(node), node.op
            results = (
                self.routed(node, op, arrived) if isinstance(op, Routed) and not op.capacity else self.row_wise(node)
            )
            for value, result in zip(node.outputs, results):
                self.blocks[value], result.name = result, value.name
        ends = tuple(self.blocks[node.outputs[0]] for node in self.sums)
        body = Block(tuple(self.totals.values()), tuple(self.body.values()), ends, len(ends))
        return RowLoop(body, self.routing.experts, self.rows, self.by_group)

    def add(self, op: Op, inputs: Sequence[Value], types: Sequence[TensorType]) -> tuple[Value, ...]:
        node = Node(op, tuple(inputs), tuple(map(Value, types)), self.origin)
        return self.body.setdefault((op, node.inputs), node).outputs

    def call(
        self, kind: type[BlockOp], type: TensorType, tensors: Mapping[str, Value | None], *options: object
    ) -> Value:
        op = kind(type, tuple(name if value else None for name, value in tensors.items()), options)
        inputs = list(filter(None, tensors.values()))
        (result,) = self.add(op, inputs, [type])
        result.name = result.name or inputs[0].name
        return result

    def routed(self, node: Node, op: Routed, arrived: Mapping[Value, Value]) -> list[Value]:
        given = {name: arrived.get(value, value) for name, value in node.operands.items()}
        type = self.totals.get(node, node.outputs[0]).type
        others = {"tokens": given["tokens"]} if isinstance(op, RowDots) else {"weights": given.get("weights")}
        if isinstance(op, Dispatch):
            shape = (BlockTiles(1), *[1] * (type.rank - 3), self.size, type.shape[-1])
            return [self.call(BlockDispatch, TensorType(type.dtype, shape), {"tokens": given["tokens"], **others})]
        kind = BlockRowDots if isinstance(op, RowDots) else BlockCombine
        return [self.call(kind, type, {"total": self.totals[node], "rows": self.blocks[given["rows"]], **others})]

    def is_unpacked(self, value: Value) -> bool:
        """Whether it is made from 8-bit tensors entry by entry, in a way that keeps its first dimension."""
        node = self.producers.get(value)
        if not (node and (node.op.is_entrywise or isinstance(node.op, Reshape))):
            return False
        kept = (x for x, dims in zip(node.inputs, node.rule.inputs) if dims[:1] == node.rule.outputs[0][:1] != (None,))
        return any(x.dtype.is_quantised or self.is_unpacked(x) for x in kept)

    def row_wise(self, node: Node) -> Sequence[Value]:
        rule = node.rule
        _, factors = packed_factors(rule, node.inputs)
        sizes: dict[Factor | None, int] = {
            **dict.fromkeys(factors, 1),
            factors[0]: BlockTiles(1),
            factors[-1]: self.size,
        }

        def in_block(value: Value, dims: Dims) -> TensorType:
            return TensorType(value.dtype, tuple(sizes.get(factor, size) for factor, size in zip(dims, value.shape)))

        def window(value: Value, dims: Dims) -> tuple[int | None, tuple[int | None, ...]]:
            """Where a tensor that is not packed has the experts, and the token groups."""
            expert, *groups = (
                dims.index(f) if f in dims and value.shape[dims.index(f)] > 1 else None for f in factors[:-1]
            )
            is_by_group = any(dim is not None for dim in groups)
            self.by_group |= is_by_group
            return expert, tuple(groups) if is_by_group else ()

        def operand(value: Value, dims: Dims) -> Value:
            type = in_block(value, dims)
            if value.packing:
                rows = self.blocks[value]
                row_dims = dims.index(factors[-1]), dims.index(factors[0])
                return self.call(BlockMask, type, {"rows": rows}, *row_dims) if node in self.totals else rows
            if factors[-1] in dims:
                return self.add(self.producers[value].op.with_shape(type.shape), [], [type])[0]
            if type == value.type and factors[0] not in dims:
                return value
            producer = self.producers.get(value)
            # Only the experts that have rows are converted, or unpacked.
            if producer and isinstance(producer.op, Cast):
                return self.add(producer.op, [operand(producer.inputs[0], dims)], [type])[0]
            if producer and window(value, dims) == (0, ()) and (self.is_unpacked(value) or _only_adds_ones(producer)):
                parts = (
                    tuple(dims[0] if f == producer.rule.outputs[0][0] else None for f in own)
                    for own in producer.rule.inputs
                )
                operands = list(map(operand, producer.inputs, parts))
                return self.add(producer.op.with_shape(type.shape), operands, [type])[0]
            return self.call(BlockSlice, type, {"whole": value}, *window(value, dims))

        types = list(map(in_block, node.outputs, rule.outputs))
        results = self.add(node.op.with_shape(types[0].shape), list(map(operand, node.inputs, rule.inputs)), types)
        if node not in self.totals:
            return results
        total = self.totals[node]
        return [self.call(BlockAdd, total.type, {"total": total, "part": results[0]}, *window(total, rule.outputs[0]))]


def _only_adds_ones(node: Node) -> bool:
    """Whether it is a reshape that gives an expert's tensor dimensions to broadcast along."""
    old, new = node.inputs[0].shape if node.inputs else (), node.outputs[0].shape
    return (
        isinstance(node.op, Reshape) and old[:1] == new[:1] and [n for n in old if n > 1] == [n for n in new if n > 1]
    )
