"""Adding nodes to a graph under construction, loops included."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, cast

from spmdpart.ir.graph import Block, Node, Origin, Value
from spmdpart.ir.op import Op
from spmdpart.ir.ops.constants import Iota
from spmdpart.ir.ops.control import Scan
from spmdpart.ir.ops.shape import Reshape
from spmdpart.ir.types import TensorType

if TYPE_CHECKING:
    from spmdpart.ir.builder import Builder


class Scopes:
    """Equal nodes are merged, and each goes into the outermost open block that has its operands.

    So no pass has to look for common subexpressions or loop invariants: rebuilding a graph removes both.
    """

    def __init__(self) -> None:
        self.origin = Origin()
        self.producers: dict[Value, Node] = {}
        self._blocks: list[list[Node]] = [[]]
        self._known: list[dict[tuple[Op, tuple[Value, ...]], tuple[Value, ...]]] = [{}]
        self._depth: dict[Value, int] = {}

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.nodes_at(0)

    def nodes_at(self, depth: int) -> tuple[Node, ...]:
        """The nodes so far of the open block that has that many loops around it."""
        return tuple(self._blocks[depth])

    def depth(self, value: Value) -> int:
        """How many loops stand around the definition of `value`."""
        return self._depth.get(value, 0)

    def ascribe(self, value: Value, like: Value) -> None:
        """Give it the name and the placement of `like`, where it has none. A value of another graph stays as it is."""
        if value in self._depth:
            value.name, value.placement = value.name or like.name, value.placement or like.placement

    def op_of(self, value: Value) -> Op | None:
        node = self.producers.get(value)
        return node.op if node else None

    def add(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        types = op.infer([value.type for value in inputs])
        if folded := op.fold(cast("Builder", self), inputs):
            return (folded,)
        uses = inputs + op.block.captured if op.block else inputs
        depth = max(map(self.depth, uses), default=0) if op.hoistable else len(self._blocks) - 1
        outputs = self._known[depth].get((op, inputs))
        if outputs is None:
            typed = zip_longest(types, op.packings(inputs))
            outputs = self._known[depth][op, inputs] = tuple(Value(type, None, packing) for type, packing in typed)
            node = Node(op, inputs, outputs, self.origin)
            self._blocks[depth].append(node)
            for value in outputs:
                self.producers[value], self._depth[value] = node, depth
        return outputs

    def one(self, op: Op, *inputs: Value) -> Value:
        (output,) = self.add(op, *inputs)
        return output

    @contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        outer, self.origin = self.origin, origin
        try:
            yield
        finally:
            self.origin = outer

    def open_block(self) -> int:
        """Start a body, and return its depth."""
        self._blocks.append([])
        self._known.append({})
        return len(self._blocks) - 1

    def block_input(self, type: TensorType, depth: int, name: str | None = None) -> Value:
        value = Value(type, name)
        self._depth[value] = depth
        return value

    def close_block(self, inputs: Sequence[Value], outputs: Sequence[Value], carries: int) -> Block:
        self._known.pop()
        return Block(tuple(inputs), tuple(self._blocks.pop()), tuple(outputs), carries)


class Loop:
    """A `Scan` under construction. Nodes that are added before `close` form its body.

    loop = Loop(b, layers)
    h = loop.carry(x)
    (y,), _ = loop.close([b.einsum("bm,mn->bn", h, loop.slice(w))])
    """

    def __init__(self, b: Scopes, length: int) -> None:
        self.b, self.length, self.depth = b, length, b.open_block()
        self._carries: list[tuple[Value, Value]] = []
        self.slices: dict[Value, Value] = {}  # each stack, with its entry

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.b.nodes_at(self.depth)

    @property
    def index(self) -> Value:
        return self.slice(self.b.one(Iota((self.length,), 0)))

    def carry(self, initial: Value) -> Value:
        self._carries.append((initial, self.b.block_input(initial.type, self.depth, initial.name)))
        return self._carries[-1][1]

    def slice(self, stack: Value) -> Value:
        """This trip's entry of a value from outside the loop."""
        if self.length == 1:  # XLA would unroll the loop, and then lift what follows from the entry out of outer ones
            return self.b.one(Reshape(stack.shape[1:]), stack)
        if stack not in self.slices:
            self.slices[stack] = self.b.block_input(TensorType(stack.dtype, stack.shape[1:]), self.depth, stack.name)
        return self.slices[stack]

    def close(
        self, carried: Sequence[Value], stacked: Sequence[Value] = (), **options: Any
    ) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
        """Each carry's last value, and each of `stacked` over all trips. `options` are those of `Scan`."""
        pairs = [*self._carries, *self.slices.items()]
        body = self.b.close_block([inner for _, inner in pairs], [*carried, *stacked], len(carried))
        results = self.b.add(Scan(body, self.length, **options), *(outer for outer, _ in pairs))
        return results[: len(carried)], results[len(carried) :]
