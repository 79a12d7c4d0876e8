"""Which values take no memory and cause no traffic, because XLA computes them inside the ops that use them."""

from collections.abc import Sequence

from spmdpart.ir.graph import Graph, Node, Value
from spmdpart.ir.op import Op
from spmdpart.ir.ops.collectives import OwnTile
from spmdpart.ir.ops.constants import Constant, Iota
from spmdpart.ir.ops.control import Marker, Scan
from spmdpart.ir.ops.elementwise import Cast, Elementwise, Random
from spmdpart.ir.ops.indexing import Gather, Scatter
from spmdpart.ir.ops.packed import BlockOp
from spmdpart.ir.ops.pipelining import AddAt, Pick
from spmdpart.ir.ops.rearrange import Rearrange
from spmdpart.ir.ops.reduce import Reduce
from spmdpart.ir.ops.routing import Dispatch
from spmdpart.ir.ops.shape import Broadcast, Reshape, Transpose

# Ops that read only as much of an operand as they give.
PICKING = (Gather, OwnTile, Rearrange, Dispatch, Pick)
# Ops that find each entry of their result from a few of their operands'.
LIGHT = (Elementwise, Cast, Random, Broadcast, Transpose, Constant, Iota, OwnTile, Rearrange, Gather, Pick)
# Functions that XLA would rather store than compute twice.
COSTLY = {"div", "exp", "log", "log1p", "expm1", "tanh", "erf", "sqrt", "rsqrt", "pow", "sigmoid", "sin", "cos"}


def is_view(op: Op) -> bool:
    """Whether the result is the first operand's memory, or a part of it."""
    return isinstance(op, Reshape | Marker) or (isinstance(op, Pick) and op.deferred)


def updates_in_place(op: Op) -> bool:
    """Whether the op adds its second operand to a part of its first, which is a loop's running total."""
    return isinstance(op, AddAt) or (isinstance(op, BlockOp) and op.kind in ("add", "combine", "row_dots"))


def fused_values(graph: Graph) -> set[Value]:
    """The results of light ops that only light ops and reductions read, and such slices of a loop's stacks."""
    fused: set[Value] = set()
    _fuse(graph.nodes, [port.value for port in graph.outputs], (), fused)
    return fused


def _fuse(nodes: Sequence[Node], results: Sequence[Value], slices: Sequence[Value], fused: set[Value]) -> None:
    # For each value, the stored ops that its readers end up in. None stands for a reader that needs it stored.
    readers: dict[Value, set[Node | None]] = {value: {None} for value in results}
    for node in reversed(nodes):
        op, into = node.op, readers.get(node.outputs[0], set())
        is_costly = isinstance(op, Random) or (isinstance(op, Elementwise) and op.name in COSTLY)
        if is_view(op):
            if None not in into:
                fused.update(node.outputs)
        elif isinstance(op, LIGHT) and None not in into and (len(into) == 1 or not is_costly):
            fused.update(node.outputs)
        else:
            into = {node if isinstance(op, (*LIGHT, Reduce)) else None}
        for value in node.inputs[:1] if is_view(op) else node.uses:
            known = readers.setdefault(value, set())
            known.update(into if len(known) < 2 else into & {None})
        if op.block:
            _fuse(
                op.block.nodes, op.block.outputs, op.block.inputs[op.carries :] if isinstance(op, Scan) else (), fused
            )
    fused.update(value for value in slices if None not in readers.get(value, ()))


def bytes_touched(op: Op, sizes: Sequence[float], is_fused: Sequence[bool]) -> float:
    """What one run of the op reads and writes, from the bytes of each operand and result."""
    if is_view(op) or op.block:
        return 0
    if updates_in_place(op) or isinstance(op, Scatter):
        sizes = [min(size, sizes[1]) for size in sizes]
    elif isinstance(op, (*PICKING, BlockOp)):
        sizes = [min(size, sizes[-1]) for size in sizes]
    return sum(size for size, skipped in zip(sizes, is_fused) if not skipped)
