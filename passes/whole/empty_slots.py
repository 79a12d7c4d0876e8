"""Keeping NaN out of the slots that no token fills.

Their rows are zeros that `combine` never reads. But dividing by such a row makes NaN, and a weight's gradient sums over
all rows: a cotangent of zero does not cancel it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from spmdpart.ir import BOOL, Builder, Dims, Graph, Node, Value, leading_to, walk
from spmdpart.ir.ops import Combine, Elementwise, Rearrange, Reshape, Scan


class Occupancy(NamedTuple):
    """`mask` broadcasts to a value, and is false for the entries that lead only to slots which are empty in `slots`."""

    slots: Value
    mask: Value


Found = dict[Value, Occupancy | None]  # None where every entry counts


def guard_empty_slots(graph: Graph) -> Graph:
    """Give ones to a partial function, in the rows that lead only to empty slots.

    combine(h / norm(h), slots)  ->  combine(where(filled, h, 1) / where(filled, norm(h), 1), slots)

    Matmuls and activations keep zeros finite, so most experts need no mask, and none travels to them.
    """
    if not any(isinstance(node.op, Combine) and node.op.capacity for node, _ in walk(graph.nodes)):
        return graph
    return replace(graph, nodes=_guarded(Builder(), graph.nodes, dict.fromkeys(port.value for port in graph.outputs)))


def _guarded(b: Builder, nodes: Sequence[Node], found: Found) -> tuple[Node, ...]:
    """`found` comes with the block's results, and gains all that they need."""
    routings = {node.inputs[1] for node in nodes if isinstance(node.op, Combine)}
    backwards = []
    for node in reversed(nodes):
        with b.at(node.origin):
            uses = node.uses
            if isinstance(node.op, Scan):
                node, operands = _guarded_loop(b, node, node.op, found)
            else:
                operands = _of_operands(b, node, found)
            _note(b, found, uses, operands)
            if isinstance(node.op, Elementwise) and node.op.traits.is_partial and node.outputs[0].dtype.is_float:
                guarded = (b.where(own.mask, x, 1) if own else x for x, own in zip(node.inputs, operands))
                node = replace(node, inputs=tuple(guarded))
        backwards.append(node)
        if not routings.isdisjoint(node.outputs):  # earlier nodes cannot use these slots
            found |= {value: None for value, own in found.items() if own and own.slots in node.outputs}
    ordered: dict[Node, None] = {}
    for node in reversed(backwards):
        guards = [x for x in node.inputs if x in b.producers]
        ordered |= dict.fromkeys([*(leading_to(guards, b.nodes) if guards else ()), node])
    return tuple(ordered)


def _guarded_loop(b: Builder, node: Node, scan: Scan, found: Found) -> tuple[Node, list[Occupancy | None]]:
    """A carry keeps its result's occupancy if a trip needs no other entries of it."""
    body, count = scan.body, scan.carries
    carried, stacked = [found.get(value) for value in node.outputs[:count]], [None] * (len(body.outputs) - count)
    while True:
        inside: Found = {}
        _note(b, inside, body.outputs, [*carried, *stacked])
        nodes = _guarded(b, body.nodes, inside)
        kept = [own if inside.get(start, own) == own else None for own, start in zip(carried, body.inputs)]
        if kept == carried:
            slices = [None] * (len(body.inputs) - count)
            return node.with_body(nodes), [*carried, *slices, *map(inside.get, body.captured)]
        carried = kept


def _of_operands(b: Builder, node: Node, found: Found) -> list[Occupancy | None]:
    """For each value that the node uses, the entries that matter to it."""
    op, everything = node.op, [None] * len(node.uses)
    if isinstance(op, Combine) and op.capacity:
        slots = node.inputs[1]
        return [Occupancy(slots, op.to_rows(b, b.constant(True, BOOL, (*slots.shape[:-1], 1)), slots)), *everything[1:]]
    read = [value for value in node.outputs if value in found]
    if len(read) != 1 or not (occupancy := found[read[0]]):
        return list(everything)
    if isinstance(op, Rearrange) and (occupancy.mask.shape[op.axis] > 1 or (op.axis, op.size) == (0, 1)):
        return [occupancy._replace(mask=mask) for mask in op.gradient(b, node, [occupancy.mask]) if mask]
    rule = op.rules(node.types)[0]
    dims = rule.outputs[node.outputs.index(read[0])]
    factors = {factor for factor, size in zip(dims, occupancy.mask.shape) if size > 1}
    if None in factors or (factors & {*rule.across} and not isinstance(op, Reshape)):
        return list(everything)

    def along(value: Value, dims: Dims) -> tuple[int, ...]:
        return tuple(size if factor in factors else 1 for factor, size in zip(dims, value.shape))

    def of_operand(value: Value, own: Dims) -> Occupancy | None:
        if not factors <= {*own} or math.prod(along(value, own)) != math.prod(along(read[0], dims)):
            return None
        order = sorted(range(len(dims)), key=lambda dim: own.index(dims[dim]) if dims[dim] in factors else len(own))
        mask = b.broadcast(occupancy.mask, along(read[0], dims))
        return occupancy._replace(mask=b.reshape(b.transpose(mask, order), along(value, own)))

    return list(map(of_operand, node.inputs, rule.inputs))


def _note(b: Builder, found: Found, values: Sequence[Value], needs: Sequence[Occupancy | None]) -> None:
    """An entry matters if it does to any of the value's users."""
    for value, new in zip(values, needs):
        if (old := found.setdefault(value, new)) != new:
            found[value] = None
            if old and new and old.slots is new.slots:
                found[value] = Occupancy(old.slots, b.apply("or", old.mask, new.mask))
