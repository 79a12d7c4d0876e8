"""A pipeline's schedule in the terminal, with its bubble and each stage's memory."""

from collections.abc import Iterator, Mapping
from itertools import product
from string import ascii_lowercase

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.text import Text

from spmdpart.base import format_bytes, plural
from spmdpart.cli.views.console import PHASES, WIDEST, abridged, one_line, table
from spmdpart.compiler.compile import Compiled
from spmdpart.inspect.answers import gpipe_reason
from spmdpart.ir import Node, Schedule, walk
from spmdpart.ir.ops import Grad, Scan
from spmdpart.ir.schedule import Pass
from spmdpart.passes.whole.pipeline import schedules

MOST_STAGES = 8
ORDERS = {"1f1b": "The order is 1F1B.", "zero_bubble": "The order is 1F1B, with the weights' gradients apart."}


def schedule_views(compiled: Compiled) -> Iterator[RenderableType]:
    trains = any(isinstance(node.op, Grad) for node, _ in walk(compiled.elaborated.nodes))
    for node, schedule in schedules(compiled.elaborated).items():
        line = f" on line {node.origin.span.number}" if node.origin.span else ""
        counts = f"{plural(schedule.layers, 'layer')}, {schedule.stages} stages, {schedule.microbatches} microbatches"
        each = f", {schedule.virtual} virtual stages" if schedule.virtual > 1 else ""
        idle = schedule.ticks - schedule.microbatches * schedule.virtual
        assert isinstance(node.op, Scan) and node.op.pipeline
        order = "gpipe" if compiled.needs_gpipe else node.op.pipeline.order
        passes = schedule.passes(order)
        yield Group(
            Text(f"The pipeline{line}: {counts}{each}", "bold"),
            _Grid(schedule, passes if trains else {"forward": passes["forward"]}, order == "gpipe"),
            f"Bubble: each stage is idle in {idle} of {schedule.ticks} ticks, {schedule.bubble:.1%}.",
            *[one_line(gpipe_reason(compiled) or ORDERS[order])] * trains,
            "",
            _memory(compiled, node, schedule),
        )


class _Grid:
    """A row for each pass and stage, and a column for each tick. In GPipe's order, each pass has ticks of its own."""

    def __init__(self, schedule: Schedule, passes: Mapping[Pass, range], is_gpipe: bool) -> None:
        self.schedule, self.passes, self.is_gpipe = schedule, passes, is_gpipe

    def task(self, name: Pass, stage: int, tick: int) -> str:
        ticks = self.passes[name]
        if self.is_gpipe:
            task = self.schedule.at("forward", tick if name == "forward" else len(ticks) - 1 - tick, stage)
        elif tick in ticks:
            task = self.schedule.at(name, tick - ticks.start, stage)
        else:
            return ""
        return f"{task[0]}{ascii_lowercase[task[1] % 26] if self.schedule.virtual > 1 else ''}" if task else "·"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        schedule = self.schedule
        cell = len(str(schedule.microbatches - 1)) + 1 + (schedule.virtual > 1)
        count = schedule.ticks if self.is_gpipe else max(ticks.stop for ticks in self.passes.values())
        ticks = abridged(count, max((min(options.max_width, WIDEST) - 14) // cell, 3))
        for name, stage in product(self.passes, abridged(schedule.stages, MOST_STAGES)):
            row = Text(f"{name if stage == 0 else '':9}{'…' if stage is None else stage:>4} ")
            for tick in ticks:
                task = "…" if tick is None or stage is None else self.task(name, stage, tick)
                row.append(f"{task:>{cell}}", PHASES.get(name, PHASES["backward"]) if task[:1].isdigit() else "dim")
            row.rstrip()
            yield row


def _memory(compiled: Compiled, loop: Node, schedule: Schedule) -> RenderableType:
    """All stages run one program, so they hold equally much. Layers that only pad the count take their share."""
    read = {port.name for port in compiled.elaborated.inputs if port.kind == "param" and port.value in loop.inputs}
    own = [port for port in compiled.final.inputs if port.name in read]
    weights = format_bytes(sum(port.value.type.bytes for port in own))
    sizes = "their weights", "predicted peak"
    rows = table("stage", "layers", *sizes, right=("stage", *sizes))
    for stage in abridged(schedule.stages, MOST_STAGES):
        if stage is None:
            rows.add_row("…")
            continue
        layers = [layer for layer in schedule.layers_of(stage) if layer < schedule.layers]
        size = schedule.stage_layers
        runs = [layers[start : start + size] for start in range(0, len(layers), size)]
        names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        if padding := len(schedule.layers_of(stage)) - len(layers):
            names.append(f"{padding} empty")
        listed = ("…" if number is None else names[number] for number in abridged(len(names), 6))
        rows.add_row(str(stage), ", ".join(listed), weights, format_bytes(compiled.memory.peak.total))
    return rows
