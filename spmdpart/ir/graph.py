"""Programs as flat lists of typed nodes in SSA form.

A loop's body is a `Block`, which may use values from the blocks around it. Before partitioning a
value is a whole tensor; after it, one device's tile.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from spmdpart.base.spans import Span
from spmdpart.ir.layout import Axes, Layout, Mesh, Pin, Placement
from spmdpart.ir.reasons import Reason
from spmdpart.ir.schedule import Schedule
from spmdpart.ir.types import DType, Shape, TensorType

if TYPE_CHECKING:
    from spmdpart.ir.op import Op


class Value:
    """A tensor, equal only to itself. `name` and `placement` are labels for people, and each is set once."""

    __slots__ = ("name", "placement", "type")

    def __init__(self, type: TensorType, name: str | None = None) -> None:
        self.type, self.name = type, name
        self.placement: Placement | None = None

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


class Origin(NamedTuple):
    """Why a node exists. Nodes with the same `remat` number are recomputed together, not kept, for gradients."""

    span: Span | None = None
    phase: Phase = "forward"
    remat: int | None = None
    reason: Reason | None = None
    manual: Axes = ()  # the mesh axes on which devices hold different values, as a pipeline's stages do
    overlap: int | None = None  # nodes of a block with the same number run at once, which hides their collectives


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

    def with_body(self, nodes: Iterable[Node]) -> Node:
        """A loop with other nodes between its body's inputs and outputs."""
        assert self.op.block
        body = replace(self.op.block, nodes=tuple(nodes))
        return replace(self, op=replace(self.op, body=body))  # type: ignore[call-arg]


@dataclass(frozen=True, eq=False)
class Block:
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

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
    span: Span | None = None
    initializer: Initializer | None = None
    layout: Layout | None = None
    follows: str | None = None  # for an output: the input whose layout it must share
    size_names: tuple[str | None, ...] = ()  # for each dimension, the const that its declaration names
    is_frozen: bool = False  # for a gradient: it is zero, since the loss's does not reach that param
    checkpoint: object = None  # where a checkpoint keeps this param
    interleaving: Schedule | None = None  # the pipeline in whose stage order the leading dimension is stored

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
            yield from walk(node.op.block.nodes, times * node.op.trips)
