"""Giving each op the kernel that it has on the target, so that reports price what will run."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace

from spmdpart.ir import Backend, Block, Graph, Node, TensorType, Value, edited, walk
from spmdpart.ir.kernel_sizes import TILE_ROWS, Batch, batch_of
from spmdpart.ir.ops import BlockRows, BlockTiles, Cast, Einsum, RowLoop
from spmdpart.ir.ops.packed import (
    BlockAdd,
    BlockAddProduct,
    BlockDispatch,
    BlockMask,
    BlockMatmul,
    BlockSlice,
    Grouped,
    Usage,
    has_grouped_matmul,
    usage,
)
from spmdpart.passes.prune import live_nodes


def select_kernels(graph: Graph, backend: Backend) -> Graph:
    """Row loops take batches, with grouped matmuls where they can, and attention is fused where it can be."""
    stacked = {value for node, _ in walk(graph.nodes) if node.op.block for value in node.op.block.inputs}

    def selected(node: Node) -> Node:
        op = node.op.on(backend, node.types)
        if backend != "cpu" and isinstance(op, RowLoop) and op.experts and not op.by_group and node.inputs[0].type.size:
            choices = node.inputs[0].type.size
            op = _with_grouped_matmuls(op, choices, backend) or _in_plain_batches(op, choices, stacked)
        return node if op is node.op else replace(node, op=op)

    return replace(graph, nodes=edited(graph.nodes, selected))


def _in_plain_batches(loop: RowLoop, choices: int, stacked: Container[Value]) -> RowLoop:
    """A dense batch reads all experts' weights as they are, but XLA first copies those of one layer from a stack."""
    batch = batch_of(choices, loop.rows, loop.experts, is_grouped=False)
    body = _resized(loop.body, batch)
    views = [
        node
        for node in body.nodes
        if batch.is_dense and isinstance(node.op, BlockSlice) and node.inputs[0] not in stacked
    ]
    nodes = tuple(node.with_op(is_view=True) if node in views else node for node in body.nodes)
    return replace(loop, body=replace(body, nodes=nodes), batch=batch)


def _resized(body: Block, batch: Batch) -> Block:
    sizes: dict[type, int] = {BlockTiles: BlockTiles(batch.tiles), BlockRows: BlockRows(batch.size)}
    new: dict[Value, Value] = {}
    nodes = []
    for node in body.nodes:
        for value in node.outputs:
            shape = tuple(sizes.get(type(size), size) for size in value.shape)
            new[value] = Value(TensorType(value.dtype, shape), value.name)
        inputs, outputs = (tuple(new.get(value, value) for value in values) for values in (node.inputs, node.outputs))
        nodes.append(Node(node.op.with_shape(outputs[0].shape), inputs, outputs, node.origin))
    return replace(body, nodes=tuple(nodes), outputs=tuple(new[value] for value in body.outputs))


def _with_grouped_matmuls(loop: RowLoop, choices: int, backend: Backend) -> RowLoop | None:
    """The loop with grouped matmuls, if the back end has them for its rows.

    einsum(rows, block_slice(w))        ->  block_matmul(rows, w)
    block_add(dw, einsum(rows, grads))  ->  block_add_product(dw, rows, grads)
    """
    batch = batch_of(choices, loop.rows, loop.experts, is_grouped=True)
    body, used, producers = _resized(loop.body, batch), usage(batch, loop.rows, loop.experts), dict[Value, Node]()
    for node in body.nodes:
        node = replace(node, inputs=tuple(_without_needless_mask(value, producers) for value in node.inputs))
        if isinstance(
            node.op, BlockDispatch
        ):  # with zeros in the unused rows, so that a weight's gradient needs no masked copy
            node = node.with_op(options=(True,))
        grouped = _matmul(node, producers, backend, used) or _product(node, producers, backend, used)
        producers |= dict.fromkeys(node.outputs, grouped or node)
    nodes = live_nodes(list(dict.fromkeys(producers.values())), set(body.outputs))
    if any(isinstance(node.op, BlockMatmul) for node in nodes) and all(
        _fits_tiles(node, loop.experts) for node in nodes
    ):
        return replace(loop, body=replace(body, nodes=nodes), batch=batch, grouped=backend)
    return None


def _without_needless_mask(value: Value, producers: Mapping[Value, Node]) -> Value:
    mask = producers.get(value)
    source = producers.get(mask.inputs[0]) if mask and isinstance(mask.op, BlockMask) else None
    return source.outputs[0] if source and isinstance(source.op, BlockDispatch) else value


def _width(einsum: Einsum, node: Node, letters: set[str]) -> int:
    return math.prod(size for letter, size in einsum.sizes(node.types).items() if letter in letters)


def _is_one_tile(einsum: Einsum, node: Node, letters: set[str]) -> bool:
    """Whether these letters hold just the rows of a block."""
    sizes = [size for letter, size in einsum.sizes(node.types).items() if letter in letters]
    return [isinstance(size, BlockRows) for size in sizes if size != 1 or isinstance(size, BlockRows)] == [True]


def _letters(einsum: Einsum, node: Node) -> tuple[set[str], set[str], set[str]] | None:
    """Those only on the left, the summed ones and those only on the right, if the expert is the one batch dimension."""
    lhs, rhs, out = map(set, (einsum.lhs, einsum.rhs, einsum.out))
    leading = {letters[:1] for letters in (einsum.lhs, einsum.rhs, einsum.out)}
    is_by_expert = leading == lhs & rhs & out and isinstance(node.outputs[0].shape[0], BlockTiles)
    if is_by_expert and all(type.size for type in node.types) and not einsum.precise:
        return lhs - rhs, lhs - out, rhs - lhs
    return None


def _swapped(einsum: Einsum, node: Node) -> tuple[Einsum, Node]:
    einsum = replace(einsum, lhs=einsum.rhs, rhs=einsum.lhs)
    return einsum, replace(node, op=einsum, inputs=node.inputs[::-1])


def _grouped(
    kind: type[Grouped], einsum: Node, operands: Mapping[str, Value], result: Node, used: Usage, *shares: float
) -> Node:
    assert isinstance(einsum.op, Einsum)
    options, work = (einsum.op.spec, einsum.op.dtype.numpy_name), round(einsum.flops * used.tiles)
    op = kind(result.outputs[0].type, tuple(operands), options, work=work, shares=shares)
    return replace(result, op=op, inputs=tuple(operands.values()))


def _matmul(node: Node, producers: Mapping[Value, Node], backend: Backend, used: Usage) -> Node | None:
    if not isinstance(node.op, Einsum):
        return None
    for einsum, way in ((node.op, node), _swapped(node.op, node)):
        (rows, weights), letters = way.inputs, _letters(einsum, way)
        producer = producers.get(weights)
        if producer and isinstance(producer.op, Cast):  # the kernel converts weights to the dtype of the rows
            producer = producers.get(producer.inputs[0])
        if not (producer and isinstance(producer.op, BlockSlice) and letters and _is_one_tile(einsum, way, letters[0])):
            continue
        if has_grouped_matmul(backend, rows.dtype, (_width(einsum, way, kind) for kind in letters[1:])):
            whole = producer.inputs[0]
            converted = 0 if whole.dtype is rows.dtype else whole.type.size * rows.dtype.itemsize
            shares = used.tiles, 1 if converted else used.experts, used.tiles
            grouped = _grouped(BlockMatmul, way, {"rows": rows, "whole": whole}, node, used, *shares)
            return grouped.with_op(staged=converted)
    return None


def _product(node: Node, producers: Mapping[Value, Node], backend: Backend, used: Usage) -> Node | None:
    producer = producers.get(node.inputs[1]) if isinstance(node.op, BlockAdd) else None
    if not (producer and isinstance(producer.op, Einsum)):
        return None
    # With the result's rows from the left operand, nothing needs transposing.
    is_reversed = producer.op.out[-1:] in producer.op.lhs
    einsum, producer = _swapped(producer.op, producer) if is_reversed else (producer.op, producer)
    if (letters := _letters(einsum, producer)) and _is_one_tile(einsum, producer, letters[1]):
        (left, right), widths = producer.inputs, [_width(einsum, producer, kind) for kind in letters[::2]]
        if has_grouped_matmul(backend, left.dtype, widths) and (backend != "hopper" or widths[0] >= TILE_ROWS):
            operands = {"total": node.inputs[0], "left": left, "right": right}
            return _grouped(BlockAddProduct, producer, operands, node, used, 0, used.tiles, used.tiles, 1)
    return None


def _fits_tiles(node: Node, experts: int) -> bool:
    """What is left of an expert's tensors is copied for each tile, and so must be no larger than a tile of rows."""
    if not isinstance(node.op, BlockSlice | BlockAdd):
        return True
    part = node.outputs[0] if isinstance(node.op, BlockSlice) else node.inputs[1]
    sizes = [size for size in part.shape if not isinstance(size, BlockTiles)]
    is_small = math.prod(sizes) <= TILE_ROWS * max(sizes, default=1)
    return len(sizes) == part.rank or (is_small and experts > 1)  # a lone expert's dimension is taken to broadcast
