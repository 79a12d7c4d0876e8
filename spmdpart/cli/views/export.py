"""The outline of a partitioned graph as DOT or Mermaid. A user's text enters only inside escaped labels."""

import re
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Literal, NamedTuple

from spmdpart.base import format_bytes
from spmdpart.cli.views.console import one_line
from spmdpart.cli.views.graph import is_main
from spmdpart.ir import Block, Graph, Node, Value
from spmdpart.ir.ops import RowLoop
from spmdpart.ir.printer import Line, Printer

Role = Literal["port", "op", "collective"]
FILLS: dict[Role, str] = {"port": "#dbeafe", "op": "#f3f4f6", "collective": "#fbcfe8"}


class Box(NamedTuple):
    """`opens` marks a loop, whose boxes follow until a None."""

    label: list[str]
    role: Role = "op"
    opens: bool = False


class Diagram:
    """A box for each line of the outline. An edge stands for any path between two boxes through local ops."""

    def __init__(self, graph: Graph) -> None:
        self.boxes: list[Box | None] = []
        self.edges: dict[tuple[int, int], None] = {}
        self._feeds: dict[Value, dict[int, None]] = {}
        for line in Printer(graph, is_brief=True).lines():
            node = line.node
            if node is None:
                assert line.value is not None
                is_output = line.call.startswith("output")
                self._add(line, "port", [line.value] * is_output, [line.value] * (not is_output))
            elif node.op.block:
                self._loop(line, node, node.op.block)
            elif is_main(node):
                self._add(line, "collective" if node.transfers else "op", node.inputs, node.outputs)
            else:
                self._feeds |= dict.fromkeys(node.outputs, self._sources(node.inputs))

    def _sources(self, values: Iterable[Value]) -> dict[int, None]:
        return {box: None for value in values for box in self._feeds.get(value, ())}

    def _add(self, line: Line, role: Role, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        assert line.value is not None
        node, value, number = line.node, line.value, len(self.boxes)
        call = node.op.name if node else line.call.split(" = ")[0]
        label = [f"{value.name} = {call}" if node and value.name else call]
        if node and (transfers := node.transfers):
            label.append(f"over {', '.join(transfers[0].axes)}, {format_bytes(sum(t.bytes for t in transfers))}")
        label.append(f"{value.type} {value.placement.layout}" if value.placement and value.rank else str(value.type))
        if line.span:
            phase = node.origin.phase if node else "forward"
            label.append(f"line {line.span.number}" + f", {phase}" * (phase != "forward"))
        self.boxes.append(Box(label, role))
        self.edges |= {(source, number): None for source in self._sources(inputs)}
        self._feeds |= {value: {number: None} for value in outputs}

    def _loop(self, line: Line, node: Node, body: Block) -> None:
        if line.call.endswith("{"):
            self.boxes.append(Box([line.call.removesuffix(" {")], opens=True))
            operands = [[value] for value in node.inputs] if not isinstance(node.op, RowLoop) else repeat(node.inputs)
            self._feeds |= {inner: self._sources(outer) for inner, outer in zip(body.inputs, operands)}
        else:
            self.boxes.append(None)
            self._feeds |= {outer: self._sources([inner]) for inner, outer in zip(body.outputs, node.outputs)}


def dot(graph: Graph) -> Iterator[str]:
    def quote(label: list[str]) -> str:
        escaped = (re.sub(r'["\\]', r"\\\g<0>", one_line(text)).replace("&", "&amp;") for text in label)
        return '"' + r"\n".join(escaped) + '"'

    diagram = Diagram(graph)
    yield "digraph plan {"
    yield '  node [shape=box, style="filled,rounded", fontname=monospace]'
    for number, box in enumerate(diagram.boxes):
        if box is None:
            yield "  }"
        elif box.opens:
            yield f"  subgraph cluster{number} {{ label={quote(box.label)}"
        else:
            yield f'  n{number} [label={quote(box.label)}, fillcolor="{FILLS[box.role]}"]'
    yield from (f"  n{source} -> n{target}" for source, target in diagram.edges)
    yield "}"


def mermaid(graph: Graph) -> Iterator[str]:
    def quote(label: list[str]) -> str:
        # Labels are read as Markdown, in which an underscore can start emphasis.
        escaped = (re.sub(r"[^][()a-zA-Z0-9 .,=+]", lambda m: f"#{ord(m[0])};", one_line(text)) for text in label)
        return f'["{"<br>".join(escaped)}"]'

    diagram = Diagram(graph)
    yield "flowchart TD"
    for number, box in enumerate(diagram.boxes):
        if box is None:
            yield "  end"
        elif box.opens:
            yield f"  subgraph n{number}{quote(box.label)}"
        else:
            yield f"  n{number}{quote(box.label)}:::{box.role}"
    yield from (f"  n{source} --> n{target}" for source, target in diagram.edges)
    yield from (f"  classDef {role} fill:{fill},color:#000" for role, fill in FILLS.items())
