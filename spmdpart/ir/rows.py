"""Finding the values that are packed rows: those between a `dispatch` without a capacity and its `combine`.

Their buffer is never built, so each op on them must treat every row alone. The factor rules say whether it does.
"""

from collections.abc import Iterable
from typing import NamedTuple

from spmdpart.base.errors import Error
from spmdpart.base.spans import Span
from spmdpart.ir.graph import Graph, Node, Value, walk
from spmdpart.ir.op import Dims, Factor
from spmdpart.ir.ops.constants import Constant
from spmdpart.ir.ops.routing import Dispatch, Routed


class Packing(NamedTuple):
    """`dims` are the value's dimensions for the expert, for each token-group dimension, and for the row."""

    dispatch: Node
    dims: tuple[int, ...]

    @property
    def slots(self) -> Value:
        return self.dispatch.inputs[1]

    @property
    def density(self) -> float:
        """The share of the virtual buffer's rows that exist."""
        assert isinstance(self.dispatch.op, Routed)
        return self.slots.shape[-1] / (self.dispatch.op.experts * self.dispatch.op.spread)


def packed_values(graph: Graph) -> dict[Value, Packing]:
    """Raises `Error` at the first op that needs the whole buffer."""
    packed = packed_among(graph.nodes, graph.producers)
    for port in graph.outputs:
        if port.value in packed:
            raise _needs_capacity(f"{port.name} is made of packed rows, and so cannot leave the program", port.span)
    return packed


def packed_among(nodes: Iterable[Node], producers: dict[Value, Node]) -> dict[Value, Packing]:
    packed: dict[Value, Packing] = {}
    loops = []
    for node, _ in walk(nodes):
        if node.op.block:
            loops.append((node, node.op.block.outputs))
        elif isinstance(node.op, Routed) and node.op.capacity is None:
            _check_routed(node, packed)
            if isinstance(node.op, Dispatch):
                packed[node.outputs[0]] = Packing(node, tuple(range(node.outputs[0].rank - 1)))
        elif packed and any(value in packed for value in node.inputs):
            packed |= _follow(node, packed, producers)
    for node, results in loops:
        if any(value in packed for value in (*node.uses, *results)):
            raise _needs_capacity("packed rows cannot enter or leave a repeat", node.origin.span)
    return packed


def row_factors(node: Node, packed: dict[Value, Packing]) -> tuple[Packing, list[Factor | None]]:
    """The packing of a node's first packed operand, and the factors on its packed dimensions."""
    operand = next(number for number, value in enumerate(node.inputs) if value in packed)
    packing, dims = packed[node.inputs[operand]], node.op.rules(node.types)[0].inputs[operand]
    return packing, [dims[dim] for dim in packing.dims]


def _check_routed(node: Node, packed: dict[Value, Packing]) -> None:
    rows = None if isinstance(node.op, Dispatch) else node.inputs[0]
    if any(value in packed for value in node.inputs[1 if rows else 0 :]):
        raise _needs_capacity("packed rows cannot be routed again", node.origin.span)
    packing = rows and packed.get(rows)
    if rows and not (packing and packing.slots is node.inputs[1] and packing.dims == tuple(range(rows.rank - 1))):
        raise _needs_capacity("these are not rows that dispatch made from the same routes", node.origin.span)


def _follow(node: Node, packed: dict[Value, Packing], producers: dict[Value, Node]) -> dict[Value, Packing]:
    rule, (packing, factors) = node.op.rules(node.types)[0], row_factors(node, packed)
    mixes = _needs_capacity(f"{node.op.name} mixes the rows of different tokens or experts", node.origin.span)
    if any(factor is None or factor in rule.across for factor in factors):
        raise mixes

    def dims_in(dims: Dims) -> tuple[int, ...]:
        return tuple(dims.index(factor) for factor in factors if factor in dims)

    for operand, (value, dims) in enumerate(zip(node.inputs, rule.inputs)):
        if operand in rule.unread:
            continue
        if value in packed and (packed[value].slots is not packing.slots or packed[value].dims != dims_in(dims)):
            raise mixes
        is_uniform = value in producers and isinstance(producers[value].op, Constant)
        if value not in packed and factors[-1] in dims and not is_uniform:
            message = f"{node.op.name} gives each slot its own {value.name or 'value'}, but packed rows have no slots"
            raise _needs_capacity(message, node.origin.span)
    if all(len(dims_in(d)) == len(factors) for d in rule.outputs):
        return {value: packing._replace(dims=dims_in(dims)) for value, dims in zip(node.outputs, rule.outputs)}
    if node.origin.phase == "forward":  # only a weight's gradient sums over rows
        raise mixes
    return {}


def _needs_capacity(message: str, span: Span | None) -> Error:
    note = "without a capacity the rows are packed, so only ops that treat each row alone may come before combine"
    return Error(message, span, notes=[note], help="give the router a capacity, such as capacity=2 * S // E")
