"""A graph in the terminal, with local shapes, layouts and highlighted collectives."""

from collections.abc import Callable, Iterator
from itertools import groupby

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from spmdpart.base import format_bytes, plural
from spmdpart.cli.views.console import COLLECTIVE, LAYOUT, PHASES, WIDEST, cropped, printable
from spmdpart.compiler.compile import Compiled
from spmdpart.ir import Graph, Layout, Node, Value
from spmdpart.ir.ops import Routed
from spmdpart.ir.ops.packed import BlockCombine, BlockDispatch
from spmdpart.ir.printer import Line, Printer

TITLES = {
    "graph": "The program, on whole tensors",
    "gradient": "With its gradients",
    "layouts": "After propagation: whole shapes and layouts",
    "partitioned": "After partitioning: tiles and layouts",
    "final": "What each device runs",
}
MARK = "▶"


def stage_view(compiled: Compiled, stage: str) -> RenderableType:
    if stage == "code":
        from rich.syntax import Syntax

        return Syntax(compiled.source, "python", theme="ansi_dark", word_wrap=True)
    if stage == "layouts":
        return GraphView(TITLES[stage], compiled.plan.graph, compiled.plan.layout)
    whole = {"graph": compiled.elaborated, "gradient": compiled.plan.graph}
    return GraphView(TITLES[stage], (whole | {"partitioned": compiled.partitioned, "final": compiled.final})[stage])


def outline(compiled: Compiled) -> "GraphView":
    """The final graph's ports, loops, matmuls, routing and collectives. The ops between them are counted."""
    return GraphView(TITLES["final"], compiled.final, is_brief=True)


def is_main(node: Node) -> bool:
    if node.op.block or node.flops or node.transfers:
        return True
    return isinstance(node.op, Routed | BlockDispatch | BlockCombine)


def _own_layout(value: Value) -> Layout | None:
    return value.placement and value.placement.layout


class GraphView:
    def __init__(
        self, title: str, graph: Graph, layout: Callable[[Value], Layout | None] = _own_layout, is_brief: bool = False
    ) -> None:
        self.title, self.graph, self.layout, self.is_brief = title, graph, layout, is_brief
        self.lines = list(Printer(graph, is_brief).lines())
        self.shown = list(filter(self.is_shown, self.lines))

    def is_shown(self, line: Line) -> bool:
        return not self.is_brief or line.node is None or is_main(line.node)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield Text(f"{self.title} ({self.graph.mesh})", "bold")
        # Layouts get a column of their own, which an unusually long one overruns.
        lengths = sorted(len(self.layout_text(line)) for line in self.shown)
        column = max((length for length in lengths if length <= options.max_width // 4), default=0)
        widths = (self.statement(line).cell_len + self.note(line, column).cell_len for line in self.shown)
        needed = max((widths), default=0)
        width = min(options.max_width, WIDEST, needed + 2)
        for is_shown, run in groupby(self.lines, self.is_shown):
            lines = list(run)
            yield from (row for line in lines for row in self.rows(line, column, width)) if is_shown else [_fold(lines)]

    def rows(self, line: Line, column: int, width: int) -> Iterator[Text]:
        statement, note = self.statement(line), self.note(line, column)
        gap = width - statement.cell_len - note.cell_len
        if not note or gap >= 1:
            yield Text.assemble(statement, " " * gap if note else "", note)
        else:
            yield from (statement, Text.assemble(" " * (width - note.cell_len), note))

    def statement(self, line: Line) -> Text:
        node, mesh = line.node, self.graph.mesh
        transfers = node.transfers if node else ()
        row = Text.assemble((f"{line.span.number if line.span else '':>3} ", "dim"))
        row.append(f"{MARK if transfers else ' '} {'  ' * line.depth}", COLLECTIVE)
        row.append(printable(f"{line.results} = " if line.results else ""))
        row.append(printable(line.call), COLLECTIVE if transfers else "")
        if transfers:
            if self.is_brief and sum(size > 1 for size in mesh.shape) > 1:
                row.append(f" over {', '.join(transfers[0].axes)},", COLLECTIVE)
            row.append(f" {format_bytes(sum(transfer.bytes for transfer in transfers))}", COLLECTIVE)
        if node and node.origin.phase != "forward" and (transfers or line.call.endswith("{")):
            row.append(f" {node.origin.phase}", PHASES[node.origin.phase])
        return row

    def note(self, line: Line, column: int) -> Text:
        if not line.value:
            return Text()
        layout = self.layout_text(line).ljust(column)
        return Text.assemble((str(line.value.type), "dim"), (f" {layout}" if layout else "", LAYOUT))

    def layout_text(self, line: Line) -> str:
        layout = line.value and self.layout(line.value)
        return str(layout) if layout and (layout.dims or layout.pending) else ""


def _fold(lines: list[Line]) -> Text:
    names = [line.results for line in lines if line.value and line.value.name] or [lines[-1].results]
    return cropped(f"{'':6}{'  ' * lines[0].depth}┊ {plural(len(lines), 'local op')}: {', '.join(names)}", "dim")
