"""Programs as flat lists of typed nodes in SSA form.

A loop's body is a `Block`, which may use values from the blocks around it. Before partitioning a
value is a whole tensor; after it, one device's tile.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from spmdpart.base import Span
from spmdpart.ir.layout import Axes, Layout, Mesh, Pin, Placement
from spmdpart.ir.reasons import Reason
from spmdpart.ir.schedule import Schedule
from spmdpart.ir.types import DType, Shape, TensorType

if TYPE_CHECKING:
    from spmdpart.ir.op import Op, Rule, Transfer


class Packing(NamedTuple):
    """Says that a value is packed rows: a virtual buffer, of which only the rows that `slots` choose exist.

    `dims` are the value's dimensions for the expert, for each token-group dimension, and for the row.
    """

    slots: Value
    dims: tuple[int, ...]
    density: float  # the share of the rows that exist


class Value:
    """A tensor, equal only to itself. Its type has three parts, which the verifier checks after every pass.

    The builder infers `type` and `packing` from the operands. A tile also has a `placement`: the whole tensor that it
    is a part of, the layout, and the axes over which it is one term of a pending sum. No tile's operands can tell
    that, so the pass that builds the tile ascribes it. Once its graph is built, a value never changes.
    """

    __slots__ = ("name", "packing", "placement", "type")

    def __init__(
        self,
        type: TensorType,
        name: str | None = None,
        packing: Packing | None = None,
        placement: Placement | None = None,
    ) -> None:
        self.type, self.name, self.packing, self.placement = type, name, packing, placement

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)


Phase = Literal["forward", "backward", "recompute"]


class Label(NamedTuple):
    """How the program's author wrote a node: the function that they called, the expression, and the names it gets."""

    call: str | None = None
    text: str | None = None
    assigned: tuple[str, ...] = ()


class Origin(NamedTuple):
    """Where a node stands in the user's program, and why it exists."""

    span: Span | None = None
    label: Label = Label()
    phase: Phase = "forward"
    remat: int | None = None  # the call of `remat(f)` around it, whose nodes a gradient computes again together
    manual: Axes = ()  # the axes of the pipeline around it, on which each stage holds its own values
    reason: Reason | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin

    @property
    def uses(self) -> tuple[Value, ...]:
        """Its inputs, and what its body takes from outside."""
        body = self.op.block
        return self.inputs + body.captured if body else self.inputs

    @property
    def types(self) -> tuple[TensorType, ...]:
        return tuple(value.type for value in self.inputs)

    @property
    def rule(self) -> Rule:
        """The op's first rule, which relates the dimensions of its operands and results."""
        return self.op.rules(self.types)[0]

    @property
    def operands(self) -> dict[str, Value]:
        return self.op.named(self.inputs)

    @property
    def flops(self) -> int:
        return self.op.flops(self.types)

    @property
    def transfers(self) -> Sequence[Transfer]:
        return self.op.transfers(self.types)

    @property
    def packing(self) -> Packing | None:
        """That of the first packed rows that it reads or makes."""
        return next((value.packing for value in self.inputs + self.outputs if value.packing), None)

    @property
    def call_site(self) -> Hashable:
        """What it shares with its copies at other sizes, and with like ops of the same call."""
        return self.origin.span, self.op.name, self.op.attributes

    def with_op(self, **changes: Any) -> Node:
        return replace(self, op=replace(self.op, **changes))

    def with_body(self, nodes: Iterable[Node]) -> Node:
        """A loop with other nodes between its body's inputs and outputs."""
        assert self.op.block
        return self.with_op(body=replace(self.op.block, nodes=tuple(nodes)))


@dataclass(frozen=True, eq=False)
class Block:
    """A loop's body. Its first `carries` inputs and outputs pass from trip to trip, and the rest are entries."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    carries: int

    @property
    def carried(self) -> dict[Value, Value]:
        """Each carry at the start of a trip, and at its end."""
        return dict(zip(self.inputs[: self.carries], self.outputs))

    @cached_property
    def captured(self) -> tuple[Value, ...]:
        defined = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        used = [*(value for node in self.nodes for value in node.uses), *self.outputs]
        return tuple(dict.fromkeys(value for value in used if value not in defined))


class Initializer(NamedTuple):
    kind: Literal["normal", "zeros", "ones"]
    scale: float = 1.0


@dataclass(frozen=True)
class Port:
    """A named input or output. `type` is the whole tensor's, and partitioning fills in `layout`.

    A state is an input and an output of the same name.
    """

    name: str
    kind: Literal["input", "param", "state", "output"]
    value: Value
    type: TensorType
    pin: Pin | None = None
    origin: Origin = Origin()
    initializer: Initializer | None = None
    layout: Layout | None = None
    follows: str | None = None  # for an output: the input whose layout it must share
    size_names: tuple[str | None, ...] = ()  # for each dimension, the const that its declaration names
    is_frozen: bool = False  # for a gradient: it is zero, since the loss's does not reach that param
    checkpoint: object = None  # where a checkpoint keeps this param
    interleaving: Schedule | None = None  # the pipeline in whose stage order the leading dimension is stored
    replicas: Axes = ()  # the axes that split this param only between steps

    @property
    def span(self) -> Span | None:
        return self.origin.span

    @property
    def stored_type(self) -> TensorType:
        layers = self.interleaving and self.interleaving.padded_layers
        return TensorType(self.type.dtype, (layers, *self.type.shape[1:])) if layers else self.type

    @property
    def placement(self) -> Placement:
        assert self.layout is not None, "the graph is not partitioned yet"
        return Placement(self.stored_type, self.layout)


class Lookup(NamedTuple):
    """The program means the `ids` with which it reads or writes `result` to be from `lowest` to below `size`.

    `operand` is what became of the ids, in the shape that broadcasts against what is read or written.
    """

    result: Value
    ids: Value
    operand: Value
    lowest: int
    size: int


@dataclass(frozen=True, eq=False)
class Graph:
    """`names` holds the tensors that the program named, by dotted name. Only the front end gives `lookups`."""

    mesh: Mesh
    inputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Port, ...]
    names: Mapping[str, Value] = field(default_factory=dict)
    lookups: tuple[Lookup, ...] = ()

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node, _ in walk(self.nodes) for value in node.outputs}


def walk(nodes: Iterable[Node], times: int = 1) -> Iterator[tuple[Node, int]]:
    """Every node, a loop before its body, with the number of times that it runs."""
    for node in nodes:
        yield node, times
        if node.op.block:
            yield from walk(node.op.block.nodes, round(times * node.op.trips))


def edited(nodes: Iterable[Node], edit: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Each node as `edit` gives it, a loop after its body. It is for changes that keep every value as it is."""
    return tuple(edit(node.with_body(edited(node.op.block.nodes, edit)) if node.op.block else node) for node in nodes)
