"""One device's memory over the step, and what is alive at the peak."""

from collections.abc import Iterator
from itertools import groupby, pairwise

from rich.console import Group, RenderableType
from rich.text import Text

from spmdpart.base import format_bytes, plural
from spmdpart.cli.views.console import EIGHTHS, PHASES, cropped, table
from spmdpart.machine import Timeline
from spmdpart.machine.memory import Moment

COLUMNS, HEIGHT, MOST_LISTED = 66, 7, 8


def memory_view(timeline: Timeline) -> RenderableType:
    # The optimiser's state mirrors the weights, so the total says enough about it.
    peak, alive = timeline.peak, [buffer for buffer in timeline.alive_at_peak if buffer.kind != "optimizer"]
    span = peak.node and peak.node.origin.span
    where = f", on line {span.number} ({_phase(peak)})" if span else ""
    kinds = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in peak.bytes.items() if size)
    rows = table("bytes", "line", "kind", "tile", "alive at the peak", right=("bytes", "line"))
    for buffer in alive[:MOST_LISTED]:
        line = str(buffer.span.number if buffer.span else "")
        rows.add_row(format_bytes(buffer.bytes), line, buffer.kind, str(buffer.value.type), cropped(buffer.name))
    if rest := alive[MOST_LISTED:]:
        rows.add_row(format_bytes(sum(b.bytes for b in rest)), "", "", "", plural(len(rest), "other"), style="dim")
    for column in rows.columns[:-1]:
        column.no_wrap = True
    title = Text("Predicted memory of a device, op by op (░ weights and optimiser state)", "bold")
    caption = f"The peak is {format_bytes(peak.total)}{where}: {kinds or 'nothing'}."
    return Group(title, *_chart(timeline), caption, "", rows)


def _chart(timeline: Timeline) -> Iterator[Text]:
    """Each column shows the fullest of the moments that fall in it."""
    moments, top = timeline.moments, timeline.peak.total
    resident = moments[0].bytes["weights"] + moments[0].bytes["optimizer"]
    starts = [column * len(moments) // COLUMNS for column in range(COLUMNS + 1)]
    shown = [max(moments[a : max(b, a + 1)], key=lambda moment: moment.total) for a, b in pairwise(starts)]
    for level in reversed(range(HEIGHT)):
        label = format_bytes(top) if level == HEIGHT - 1 else ""
        row = Text.assemble((f"{label:>9} {'┤' if label else '│'}", "dim"))
        for moment in shown:
            eighths = round(8 * HEIGHT * moment.total / max(top, 1)) - 8 * level
            is_resident = eighths >= 8 and level + 1 <= HEIGHT * resident / top
            row.append("░" if is_resident else EIGHTHS[min(max(eighths, 0), 8)], PHASES[_phase(moment)])
        yield row
    ruler = Text.assemble((f"{'0':>9} └", "dim"))
    for is_forward, run in groupby(shown, lambda moment: _phase(moment) == "forward"):
        length, phase = len(list(run)), "forward" if is_forward else "backward"
        ruler.append((f" {phase} " if length > 11 else "").center(length, "─" if is_forward else "═"), PHASES[phase])
    yield ruler
    yield Text(f"{'':{11 + shown.index(timeline.peak)}}▲", "bold")


def _phase(moment: Moment) -> str:
    return moment.node.origin.phase if moment.node else "forward"
