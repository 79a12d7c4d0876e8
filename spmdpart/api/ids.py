"""Checking the ids that a command feeds to a program against the tables that they index."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from spmdpart.api.model import Model
from spmdpart.base.errors import Error
from spmdpart.compiler.program import Program
from spmdpart.ir.graph import Graph, Node, Port, Value, walk
from spmdpart.ir.layout import Mesh
from spmdpart.ir.ops.attention import Attention
from spmdpart.ir.ops.constants import Constant, Iota
from spmdpart.ir.ops.control import Shard
from spmdpart.ir.ops.conv import Windowed
from spmdpart.ir.ops.einsum import Einsum
from spmdpart.ir.ops.elementwise import Random
from spmdpart.ir.ops.indexing import Gather, Indexed, ScatterAdd
from spmdpart.ir.ops.reduce import Cumsum
from spmdpart.ir.order import leading_to
from spmdpart.ir.rewrite import Rewriter
from spmdpart.ir.types import BOOL, I32
from spmdpart.machine.target import Target

Arrays = Mapping[str, NDArray[Any]]
ENTRIES_AT_ONCE = 2**22


def check_ids(graph: Graph, inputs: Arrays, examples: Arrays | None = None, made_up: Collection[str] = ()) -> None:
    """Raise `Error` for an id outside the table that it indexes. `examples` have any number of rows of other inputs.

    An id may be outside if the program asks for a fill, a clip or a wrap, or if a mask hides it or what it reads.
    Where positions mix before that mask, as in attention, it hides only the end of a sequence. A negative index counts
    from the end, but not in `nn.embed`, and in training only along a dimension that some input has, such as a sequence.
    The inputs that are `made_up` are not checked.
    """
    arrays = {**inputs, **(examples or {})}
    ports = {port.name: port for port in graph.inputs if port.kind == "input" and port.name in arrays}
    found = _Data(graph, ports, is_training=examples is not None)
    reads = [read for read in found.reads() if found.sources[read.ids].isdisjoint(made_up)]
    reads = [read for read in reads if found.may_be_outside(read, arrays)]
    values = list(dict.fromkeys(value for read in reads for value in read.values))
    for computed in _evaluate(graph, ports, values, inputs, examples or {}) if reads else ():
        for read in reads:
            if len(outside := read.outside(computed)):
                name, id = min(found.sources[read.ids]), outside[0]
                raise Error(
                    f"{name} has the id {id}, but the table that it indexes has {read.size:,} rows",
                    read.node.origin.span,
                    help="mask it if it is padding; a label to ignore needs nn.cross_entropy or a mask"
                    if id < 0
                    else f"check the data and its tokenizer, or make the table at least {id + 1:,} long with --set",
                )


class _Mask(NamedTuple):
    """It hides the entries at which its `value` is `hides`."""

    value: Value
    hides: bool
    follows_mixing: bool


class _Read(NamedTuple):
    """`ids` must be from `lowest` to below `size`. Where one of `guards` is false, the program itself gives NaN."""

    node: Node
    ids: Value
    lowest: int
    size: int
    guards: Sequence[Value]
    masks: Sequence[_Mask]

    @property
    def values(self) -> list[Value]:
        return [self.ids, *self.guards, *(mask.value for mask in self.masks)]

    def outside(self, computed: Mapping[Value, NDArray[Any]]) -> NDArray[Any]:
        ids = computed[self.ids].ravel()
        is_outside = (ids < self.lowest) | (ids >= self.size)
        for guard in self.guards:
            is_outside |= (ids < 0) & ~computed[guard].ravel()
        for mask in self.masks:
            length = next((size for size in reversed(mask.value.shape) if size > 1), 1)
            shows = computed[mask.value].astype(bool).reshape(-1, length) != mask.hides
            if mask.follows_mixing:
                shows = np.logical_or.accumulate(shows[:, ::-1], axis=1)[:, ::-1]
            is_outside &= shows.ravel()
        outside: NDArray[Any] = ids[is_outside]
        return outside


class _Data:
    """`sources` has each value that follows from the given inputs alone, with those whose numbers it is made of."""

    def __init__(self, graph: Graph, ports: Mapping[str, Port], is_training: bool) -> None:
        self.graph, self.producers, self.is_training = graph, graph.producers, is_training
        self.sizes = {size for port in ports.values() for size in port.type.shape}
        self.sources: dict[Value, frozenset[str]] = {port.value: frozenset([name]) for name, port in ports.items()}
        for node in graph.nodes:
            if all(x in self.sources for x in node.inputs) and not (node.op.block or isinstance(node.op, Random)):
                operands = node.inputs[1:] if node.op.name == "where" else node.inputs
                self.sources |= dict.fromkeys(node.outputs, frozenset().union(*(self.sources[x] for x in operands)))
        self.guards = [node.inputs[0] for node, _ in walk(graph.nodes) if self._guards(node)]

    def reads(self) -> Iterator[_Read]:
        for node, _ in walk(self.graph.nodes):
            if isinstance(node.op, Indexed):
                table = node.outputs[0] if isinstance(node.op, ScatterAdd) else node.inputs[0]
                for dim, index in zip(node.op.addressed, node.inputs[-len(node.op.addressed) :]):
                    yield from self._indexing(node, index, table.shape[dim])
            elif node.op.name == "cast" and (test := self._operands(node.inputs[0], "eq")):  # one_hot
                ids, classes = test[0], self.producers.get(test[1])
                if classes and isinstance(classes.op, Iota) and ids.dtype is I32 and self.sources.get(ids):
                    size = classes.op.shape[classes.op.dim]
                    yield _Read(node, ids, int(I32.limits[0]), size, (), self._masks(node, ids))

    def may_be_outside(self, read: _Read, arrays: Arrays) -> bool:
        """Most data is plainly inside, and then nothing has to be compiled."""
        moves = any(node.op.name in ("add", "sub", "mul") for node in leading_to([read.ids], self.graph.nodes))
        given = [arrays[name] for name in self.sources[read.ids]]
        return moves or any(x.size and not 0 <= x.min() <= x.max() < read.size for x in given)

    def _indexing(self, node: Node, index: Value, size: int) -> Iterator[_Read]:
        """Indexing wraps a negative index, and `x[i]` then clamps it. Only those steps tell what was asked for."""
        index = (self._operands(index, "reshape") or [index])[0]
        clamped = (limited := self._operands(index, "minimum")) and self._operands(limited[0], "maximum")
        wrapped = self._operands(clamped[0] if clamped else index, "where")
        if not (wrapped and self._operands(wrapped[0], "lt") and self.sources.get(ids := wrapped[2]) and ids.type.size):
            return
        guards = [x for x in self.guards if self.sources[x] == self.sources[ids] and x.type.size == ids.type.size]
        if guards or not isinstance(node.op, Gather) or (clamped and _is_subscript(node)):
            lowest = 0 if self.is_training and size not in self.sizes else -size
            yield _Read(node, ids, lowest, size, guards, self._masks(node, ids))

    def _masks(self, read: Node, ids: Value) -> list[_Mask]:
        """Those that select among, or multiply, what follows from the read, with an entry for each id."""
        masks, is_mixed = [], dict.fromkeys(read.outputs, False)

        def visit(nodes: Sequence[Node]) -> None:
            for node in nodes:
                if body := node.op.block:
                    is_mixed.update((y, is_mixed[x]) for x, y in zip(node.inputs, body.inputs) if x in is_mixed)
                    visit(body.nodes)
                    is_mixed.update((y, is_mixed[x]) for x, y in zip(body.outputs, node.outputs) if x in is_mixed)
                elif reached := [x for x in node.inputs if x in is_mixed]:
                    before = any(is_mixed[x] for x in reached)
                    for value, hides in self._selectors(node, reached):
                        if self.sources.get(value) and value.type.size == ids.type.size:
                            masks.append(_Mask(value, hides, before and not isinstance(node.op, Attention)))
                    is_product = isinstance(node.op, Einsum) and len(reached) == 2
                    mixes = is_product or isinstance(node.op, Attention | Windowed | Cumsum)
                    is_mixed.update(dict.fromkeys(node.outputs, before or mixes))

        visit(self.graph.nodes)
        return masks

    def _selectors(self, node: Node, reached: Sequence[Value]) -> list[tuple[Value, bool]]:
        if node.op.name == "where":
            is_either = (node.inputs[1] in reached) != (node.inputs[2] in reached)
            return [(node.inputs[0], node.inputs[2] in reached)] if is_either and not self._guards(node) else []
        if isinstance(node.op, Attention):
            return [(x, False) for x in node.inputs if x.dtype is BOOL]
        return [(x, False) for x in node.inputs if node.op.name in ("mul", "einsum")]

    def _guards(self, node: Node) -> bool:
        """Whether it gives NaN where a test of the data fails, as `take` does for an index outside."""
        return node.op.name == "where" and node.inputs[0] in self.sources and math.isnan(self._number(node.inputs[2]))

    def _number(self, value: Value) -> float:
        """A constant's value, or else 0."""
        node = self.producers.get(value)
        if node and node.op.name == "sub":
            return self._number(node.inputs[0]) - self._number(node.inputs[1])
        return node.op.value if node and isinstance(node.op, Constant) else 0

    def _operands(self, value: Value, op: str) -> Sequence[Value]:
        node = self.producers.get(value)
        return node.inputs if node and node.op.name == op else ()


def _is_subscript(node: Node) -> bool:
    """`take_along_axis` with mode="clip" has the same nodes as `x[i]`."""
    span = node.origin.span
    return span is not None and span.source.lines[span.end_line - 1][span.end_column - 2] == "]"


def _evaluate(
    graph: Graph, ports: Mapping[str, Port], values: Sequence[Value], inputs: Arrays, examples: Arrays
) -> Iterator[dict[Value, NDArray[Any]]]:
    """The values for many batches at a time, computed on one device."""

    class Unsharding(Rewriter):
        def rewrite(self, node: Node) -> Sequence[Value]:
            return [self(node.inputs[0])] if isinstance(node.op, Shard) else super().rewrite(node)

    nodes = tuple(leading_to(values, graph.nodes))
    used = {*values, *(value for node in nodes for value in node.inputs)}
    needed = tuple(replace(port, pin=None) for port in ports.values() if port.value in used)
    outputs = tuple(Port(f"value:{number}", "output", value, value.type) for number, value in enumerate(values))
    one_device = jax.sharding.Mesh(np.array(jax.local_devices()[0]), ())
    model = Model(Program(Unsharding().run(Graph(Mesh(), needed, nodes, outputs))), Target(), one_device)
    fixed = {port.name: inputs[port.name] for port in needed if port.name not in examples}
    batched = [port for port in needed if port.name in examples]
    count, size = (len(examples[batched[0].name]), batched[0].type.shape[0]) if batched else (1, 1)
    batches = min(-(-count // size), max(ENTRIES_AT_ONCE // max(value.type.size for value in used), 1))
    run = jax.jit(lambda rows: jax.lax.scan(lambda _, batch: (None, model(**fixed, **batch)), None, rows, batches)[1])
    for start in range(0, count, batches * size):
        chosen = np.arange(start, start + batches * size).reshape(batches, size) % count
        results = jax.device_get(run({port.name: examples[port.name][chosen] for port in batched}))
        yield {port.value: results[port.name] for port in outputs}
