"""A graph as lines of text."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from spmdpart.base import Span
from spmdpart.ir.graph import Block, Graph, Node, Value
from spmdpart.ir.ops.constants import Constant
from spmdpart.ir.ops.control import Scan
from spmdpart.ir.ops.exchange import Rounds


class Line(NamedTuple):
    """`results = call`, or just `call`. `value` is the one whose type belongs beside it."""

    depth: int
    results: str
    call: str
    value: Value | None = None
    node: Node | None = None
    span: Span | None = None


class Printer:
    """Values keep their names, with a number from the second use of one. Others are %1, %2 and so on.

    A brief form leaves out attributes and loops' operands, and gives a slice the name of its stack.
    """

    def __init__(self, graph: Graph, is_brief: bool = False) -> None:
        self.graph, self.is_brief = graph, is_brief
        self.names: dict[Value, str] = {}
        self._used: Counter[str] = Counter()

    def define(self, values: Iterable[Value]) -> str:
        for value in values:
            self._used[value.name or ""] += 1
            count = self._used[value.name or ""]
            self.names[value] = f"%{count}" if not value.name else value.name if count == 1 else f"{value.name}'{count}"
        return self.use(values)

    def use(self, values: Iterable[Value]) -> str:
        return ", ".join(self.names[value] for value in values)

    def lines(self) -> Iterator[Line]:
        for port in self.graph.inputs:
            self._used[port.name] += 1
            self.names[port.value] = port.name
            yield Line(0, "", f"{port.kind} {port.name}", port.value, None, port.span)
        yield from self._nodes(self.graph.nodes, 0)
        for port in self.graph.outputs:
            value = self.names[port.value]
            call = f"output {port.name}" + (f" = {value}" if value != port.name else "")
            yield Line(0, "", call, port.value, None, port.span)

    def _nodes(self, nodes: Iterable[Node], depth: int) -> Iterator[Line]:
        for node in nodes:
            if isinstance(node.op, Constant) and not node.op.shape:
                self.names[node.outputs[0]] = f"{node.op.value:g}"
                continue
            attributes, span = "" if self.is_brief else node.op.attributes, node.origin.span
            call = f"{node.op.name}({', '.join(filter(None, [self.use(node.inputs), attributes]))})"
            if body := node.op.block:
                opening = self._enter(node, body) if self.is_brief else f"{call} with {self.define(body.inputs)}"
                yield Line(depth, "", f"{opening} {{", None, node, span)
                yield from self._nodes(body.nodes, depth + 1)
                if self.is_brief:
                    self.names |= {outer: self.names[inner] for inner, outer in zip(body.outputs, node.outputs)}
                closing = "}" if self.is_brief else f"}} gives {self.use(body.outputs)} as {self.define(node.outputs)}"
                yield Line(depth, "", closing, None, node)
            else:
                yield Line(depth, self.define(node.outputs), call, node.outputs[0], node, span)

    def _enter(self, node: Node, body: Block) -> str:
        if not isinstance(node.op, Scan):
            self.define(body.inputs)
            return "for each round" if isinstance(node.op, Rounds) else "for each block of an expert's rows"
        self.names |= {inner: self.names[outer] for inner, outer in zip(body.inputs, node.inputs)}
        self.define(body.inputs[: node.op.carries])
        return "if a microbatch is due" if node.op.guard else f"repeat {node.op.length}"
