"""Letting the matmuls of few rows read their weights in place. It moves nothing, so reports come before it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from spmdpart.ir import BF16, F16, I8, Backend, Graph, Node, Op, TensorType, Types, edited, walk
from spmdpart.ir.kernel_sizes import PANEL, TILE_ROWS, WITH_COPY
from spmdpart.ir.ops import BlockRows, Cast, Einsum, RowLoop
from spmdpart.ir.ops.packed import BlockSlice, has_grouped_matmul
from spmdpart.passes.local.in_place import work_in_place
from spmdpart.passes.prune import live_nodes, prune

# Smaller weights stay in the cache, where a copy costs little.
LEAST_WEIGHTS = 2**14
# Each of an H100's 132 multiprocessors reads a panel of columns. With fewer at work, a copy could be the faster way.
LEAST_COLUMNS = PANEL * 132 // WITH_COPY


class StoredEinsum(Op):
    """With `by_expert` it stands in a row loop, and takes the part of the weights that belongs to the block."""

    spec: str
    type: TensorType
    by_expert: bool
    is_tiled: bool = False  # on a Hopper GPU, its rows are one tile of a grouped matmul
    operands = "row", "weights"
    windowed = ("weights",)

    def infer(self, types: Types) -> Types:
        return [self.type]

    def code(self, node: Node, args: Sequence[str]) -> str:
        weights = f"Entry({args[1]}, block.expert)" if self.by_expert else args[1]
        call = f"stored_einsum({self.spec!r}, {args[0]}, {weights}, {self.type.dtype.code})"
        return f"hopper_{call} if on_hopper() else {call}" if self.is_tiled else call


def stream_weights(graph: Graph, backend: Backend) -> Graph:
    """einsum(row, cast(w[layer]))  ->  stored_einsum(row, Entry(w, layer))"""
    bodies = [node.op.block for node, _ in walk(graph.nodes) if node.op.block]
    stacked = {value for body in bodies for value in body.inputs[body.carries :]}

    def streamed(node: Node, tokens: int = 0) -> Node:
        """`tokens` is the most rows that a block of the row loop around the node has."""
        if isinstance(op := node.op, RowLoop) and not op.batch:
            nodes = [streamed(inner, math.prod(node.inputs[0].shape[:-1])) for inner in op.body.nodes]
            return node.with_body(live_nodes(nodes, set(op.body.outputs)))
        if not (isinstance(op, Einsum) and node.inputs[1].type.size >= LEAST_WEIGHTS):
            return node
        if not (node.inputs[0].dtype.is_float or node.inputs[0].dtype is I8):
            return node
        (row, weights), sizes = node.inputs, op.sizes(node.types)
        if backend == "hopper" and weights in stacked and _suits_one_tile(op, node):
            return replace(node, op=StoredEinsum(op.spec, node.outputs[0].type, by_expert=False, is_tiled=True))
        rows = [sizes[letter] for letter in op.lhs if letter in op.out]
        if any((tokens if isinstance(size, BlockRows) else size) != 1 for size in rows):
            return node
        if row.dtype.is_float and (cast := graph.producers.get(weights)) and isinstance(cast.op, Cast):
            (weights,) = cast.inputs
        cut = graph.producers.get(weights)
        is_by_expert = cut and isinstance(cut.op, BlockSlice) and cut.op.options[:1] == (0,)
        whole = cut.operands.get("whole") if cut and is_by_expert else None
        experts = whole if whole and whole.shape[1:] == weights.shape[1:] else None
        stored = StoredEinsum(op.spec, node.outputs[0].type, by_expert=bool(experts))
        return replace(node, op=stored, inputs=(row, experts or weights))

    narrow = {port.value for port in graph.inputs if port.kind == "param" and port.type.dtype in (BF16, F16, I8)}
    return work_in_place(prune(replace(graph, nodes=edited(graph.nodes, streamed))), narrow)


def _suits_one_tile(einsum: Einsum, node: Node) -> bool:
    """Whether it is a few rows times a wide matrix, which is stored as one or as its transpose."""
    sizes = einsum.sizes(node.types)
    made, summed = ("".join(c for c in einsum.rhs if c in others) for others in (einsum.out, einsum.lhs))
    columns, depth = (math.prod(sizes[c] for c in letters) for letters in (made, summed))
    is_few = node.inputs[0].type.size <= TILE_ROWS * depth and node.inputs[0].type.size > 0
    is_matrix = einsum.rhs in (made + summed, summed + made) and columns >= LEAST_COLUMNS
    return is_few and is_matrix and has_grouped_matmul("hopper", node.inputs[0].dtype, (columns, depth))
