"""Each expert's and each device's load in a run, as bars."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spmdpart.base import listed, plural
from spmdpart.ir import ceil_div

if TYPE_CHECKING:
    from spmdpart.api.loads import Load

MOST_BARS, BAR_WIDTH, MOST_PICTURES = 16, 18, 2


def loads_view(loads: Sequence[Load]) -> RenderableType:
    """The most uneven lines get a picture, and the others only their ratios."""
    worst = sorted(range(len(loads)), key=lambda number: -_unevenness(loads[number].devices))[:MOST_PICTURES]
    return Group(*(part for number, load in enumerate(loads) for part in _load(load, number in worst)))


def _load(load: Load, has_picture: bool) -> Iterator[RenderableType]:
    where, runs = f" on line {load.span.number}" if load.span else "", len(load.experts)
    yield ""
    title = Text.assemble((f"Rows routed{where}", "bold"), f", summed over {plural(runs, 'run')}" if runs > 1 else "")
    yield title.append(f", with devices numbered along {listed(load.axes)}" if load.axes else "")
    if has_picture:
        grid = Table.grid(padding=(0, 1))
        for justify in ("right", "right", "left") * 2:
            grid.add_column(justify=justify, no_wrap=True, min_width=BAR_WIDTH if justify == "left" else None)
        devices = _bars("device", load.devices.sum(0)) if load.axes else []
        for left, right in zip_longest(_bars("expert", load.experts.sum(0)), devices, fillvalue=("", "", "")):
            grid.add_row(*left, *right)
        yield grid
    ratios = f"the busiest expert has {_unevenness(load.experts):.2f} times the mean"
    ratios += f", and the busiest device {_unevenness(load.devices):.2f}" if load.axes else ""
    yield f"At worst, {ratios}." if runs > 1 else f"T{ratios[1:]}."


def _bars(noun: str, counts: NDArray[np.intp]) -> Iterator[tuple[str | Text, ...]]:
    """Where there are too many, a bar stands for the busiest of a run of them."""
    step = ceil_div(len(counts), MOST_BARS)
    yield Text(f"{noun}{'s' * (step > 1)}", "dim"), Text("rows" if step == 1 else "most", "dim"), ""
    for start in range(0, len(counts), step):
        count, last = int(counts[start : start + step].max()), min(start + step, len(counts)) - 1
        whole, eighths = divmod(round(8 * BAR_WIDTH * count / max(counts.max(), 1)), 8)
        bar = Text("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip(), "cyan")
        yield f"{start}-{last}" if last > start else str(start), f"{count:,}", bar


def _unevenness(counts: NDArray[np.intp]) -> float:
    """The most over the mean, in the run where that is largest."""
    return max((run.max() / run.mean() for run in counts if run.any()), default=1.0)
