"""Predicted memory of one device over a step, from the lifetimes of the final graph's values."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, zip_longest
from typing import Literal, NamedTuple

from spmdpart.base import Span
from spmdpart.ir import F32, Block, DType, Graph, Node, Value, walk
from spmdpart.ir.ops import Collective
from spmdpart.machine.fusion import fused_values

Kind = Literal["weights", "optimizer", "gradients", "activations"]
KINDS: tuple[Kind, ...] = ("weights", "optimizer", "gradients", "activations")


@dataclass(eq=False)
class Buffer:
    """Memory that is held from the moment `first` to the moment `last`, both included."""

    name: str
    value: Value
    bytes: int
    kind: Kind
    span: Span | None
    first: int
    last: int


class Moment(NamedTuple):
    """The bytes that are held while `node` runs. It is None before the first node and after the last."""

    node: Node | None
    bytes: dict[Kind, int]

    @property
    def total(self) -> int:
        return sum(self.bytes.values())


def optimizer_bytes(dtype: DType, optimizer_state: int) -> int:
    """For one trained weight: the optimiser's f32 numbers, and an f32 master copy if the weight is narrower."""
    return (optimizer_state + (dtype.itemsize < F32.itemsize)) * F32.itemsize


def lasting_values(graph: Graph, optimizer_state: int, fused: Collection[Value]) -> dict[Value, float]:
    """Of a graph of whole tensors, the values that the timeline will hold for much of the step, with their copies.

    They are arguments, stacks, and what the backward pass reads of the forward pass outside loops. A trained weight
    also answers for its gradient and its optimiser's state.
    """
    nodes = [node for node, _ in walk(graph.nodes)]
    late = {value for node in nodes if node.origin.phase != "forward" for value in node.inputs} - {*fused}
    saved = [x for node in graph.nodes if node.origin.phase == "forward" for x in node.outputs if x in late]
    stacks = [x for node in nodes if node.op.block for x in node.outputs[node.op.block.carries :]]
    found = {x: 1.0 for x in (*(port.value for port in graph.inputs), *saved, *stacks) if not x.packing}
    return found | {x: 2 + optimizer_bytes(x.dtype, optimizer_state) / x.dtype.itemsize for x in trained_weights(graph)}


def trained_weights(graph: Graph) -> set[Value]:
    names = {port.follows for port in graph.outputs if not port.is_frozen}
    return {port.value for port in graph.inputs if port.kind == "param" and port.name in names}


class Timeline:
    """A moment for each node, in the order of `walk`, so that a loop's body appears once."""

    def __init__(self, graph: Graph, optimizer_state: int = 0) -> None:
        self.buffers: list[Buffer] = []
        self._carried: set[Value] = set()
        self._nodes: list[Node | None] = [None]
        self._fused = fused_values(graph)
        # The buffers that a reader of each value touches: its own, or else those that it is computed from.
        self._reads: dict[Value, set[Buffer]] = {}
        trained = trained_weights(graph)
        for port in graph.inputs:
            self._hold(port.value, port.name, port.span, "weights" if port.kind == "param" else "activations")
            bytes = port.value.type.size * optimizer_bytes(port.type.dtype, optimizer_state)
            if bytes and port.value in trained:
                self.buffers.append(Buffer(f"optimizer:{port.name}", port.value, bytes, "optimizer", port.span, 0, 0))
        self._arguments = set(self.buffers)
        self._block(graph.nodes, {})
        self._nodes.append(None)
        for port in graph.outputs:
            for value in _forms(port.value, graph):
                for buffer in self._reads[value] - self._arguments:
                    buffer.name, buffer.kind = port.name, "gradients" if port.follows else "activations"
            self._read([port.value])
        donated = {buffer for port in graph.inputs if port.kind == "state" for buffer in self._reads[port.value]}
        for buffer in self._arguments - donated:
            buffer.last = self._now
        self._work_in_place()

    @cached_property
    def moments(self) -> list[Moment]:
        changes = {kind: [0] * (len(self._nodes) + 1) for kind in KINDS}
        for buffer in self.buffers:
            changes[buffer.kind][buffer.first] += buffer.bytes
            changes[buffer.kind][buffer.last + 1] -= buffer.bytes
        held = zip(*map(accumulate, changes.values()))
        return [Moment(node, dict(zip(KINDS, bytes))) for node, bytes in zip(self._nodes, held)]

    @cached_property
    def peak_index(self) -> int:
        return max(range(len(self.moments)), key=lambda index: self.moments[index].total)

    @property
    def peak(self) -> Moment:
        return self.moments[self.peak_index]

    def most(self, kind: Kind) -> int:
        return max(moment.bytes[kind] for moment in self.moments)

    @property
    def alive_at_peak(self) -> list[Buffer]:
        """The largest first."""
        alive = [buffer for buffer in self.buffers if buffer.first <= self.peak_index <= buffer.last]
        return sorted(alive, key=lambda buffer: -buffer.bytes)

    @property
    def _now(self) -> int:
        return len(self._nodes) - 1

    def _hold(self, value: Value, name: str, span: Span | None, kind: Kind = "activations") -> None:
        self.buffers.append(Buffer(value.name or name, value, value.type.bytes, kind, span, self._now, self._now))
        self._reads[value] = {self.buffers[-1]}

    def _read(self, values: Iterable[Value]) -> set[Buffer]:
        buffers = {buffer for value in values for buffer in self._reads[value]}
        for buffer in buffers:
            buffer.last = self._now
        return buffers

    def _block(self, nodes: Sequence[Node], carried: Mapping[Value, Value]) -> None:
        for node in nodes:
            self._nodes.append(node)
            op, result = node.op, node.outputs[0]
            is_carried = op.aliasing and node.inputs and node.inputs[0] in self._carried
            is_last_use = is_carried and carried.get(node.inputs[0]) is result and not op.block
            if op.aliasing == "view" or (op.aliasing == "update" and is_carried) or is_last_use:
                self._read(node.inputs)
                self._reads[result] = self._reads[node.inputs[0]]
                self._carried.update([result] if is_carried else ())
            elif result in self._fused:
                self._reads[result] = self._read(node.inputs)
            else:
                self._read(node.inputs)
                carries = node.inputs[: op.block.carries] if op.block and op.aliasing else ()
                for value, first in zip_longest(node.outputs, carries):
                    if first in self._carried:  # an inner loop goes on in the outer one's memory
                        self._reads[value] = self._reads[first]
                        self._carried.add(value)
                    else:
                        self._hold(value, op.name, node.origin.span)
                start = self._now
                if op.block:
                    self._loop(node, op.block)
                if bytes := op.scratch(node.types):
                    name, span = f"{op.name}'s scratch", node.origin.span
                    self.buffers.append(Buffer(name, result, bytes, "activations", span, start, self._now))

    def _loop(self, node: Node, body: Block) -> None:
        """A loop's results are held from its start, and its carries live in them."""
        carries = body.carries
        self._carried.update(body.inputs[:carries])
        for inner, outer in zip(body.inputs[:carries], node.outputs):
            self._reads[inner] = self._reads[outer]
        for inner, stack in zip(body.inputs[carries:], node.inputs[carries:]):
            if inner in self._fused:
                self._reads[inner] = self._reads[stack]
            else:
                self._hold(inner, "slice", node.origin.span)
        self._block(body.nodes, body.carried)
        self._read([*node.inputs[carries:], *body.captured, *node.outputs])

    def _work_in_place(self) -> None:
        """An op that keeps each entry where it is can overwrite an operand that nothing needs afterwards."""
        dying: dict[tuple[int, int], list[Buffer]] = {}
        for buffer in self.buffers:
            if buffer.first < buffer.last:
                dying.setdefault((buffer.last, buffer.bytes), []).append(buffer)
        for buffer in self.buffers:
            node = self._nodes[buffer.first]
            is_in_place = node and node.op.aliasing
            if is_in_place and (operands := dying.get((buffer.first, buffer.bytes))):
                operands.pop().last -= 1


def _forms(value: Value, graph: Graph) -> Iterator[Value]:
    """The value, and what it was before the collectives that made it."""
    yield value
    if (node := graph.producers.get(value)) and isinstance(node.op, Collective):
        yield from _forms(node.inputs[0], graph)
