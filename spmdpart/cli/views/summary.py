"""A plan's collectives as a table, and its totals, with exact counts apart from predictions."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from spmdpart.base import format_bytes, format_flops, format_seconds, listed, plural
from spmdpart.cli.views.console import COLLECTIVE, PHASES, cropped, one_line, table
from spmdpart.cli.views.plans import prediction_lines
from spmdpart.compiler.compile import Compiled
from spmdpart.inspect.report import collectives, timing_of
from spmdpart.inspect.schema import Report
from spmdpart.inspect.traffic import Traffic, grouped
from spmdpart.ir import Mesh

MOST_ROWS, MOST_LINES = 14, 4


def traffic_line(report: Report) -> str:
    counts: Counter[str] = Counter()
    for collective in report["collectives"]:
        counts[collective["kind"]] += collective["times"]
    if not counts:
        return "No bytes move between devices."
    kinds = ", ".join(plural(count, kind) for kind, count in counts.most_common())
    size = format_bytes(report["bytes_per_device"])
    if any(collective["ragged"] for collective in report["collectives"]):
        return f"Not exact, as the exchange is ragged: at balanced routing a device expects {size}: {kinds}."
    return f"Each device receives at most {size}: {kinds}."


def summary(compiled: Compiled, report: Report) -> RenderableType:
    """Collectives of one kind, line and phase share a row. The rows add up to the total."""
    moved = grouped(collectives(compiled))
    facts = [*_counts(report), *prediction_lines(report), *_slowest(report)]
    return Group(_table(moved, compiled), "", *facts) if moved else Group(*facts)


def _slowest(report: Report) -> Iterator[str]:
    if seconds := report["predicted"]["seconds"]:
        shares = []
        for line in report["predicted"]["lines"][:MOST_LINES]:
            name = f"line {line['number']}" if line["number"] else "the optimiser's update"
            shares.append(f"{name} ({(line['compute'] + line['exposed']) / seconds['step']:.0%})")
        yield from [one_line(f"Most time goes to {listed(shares)}.")] if shares else []


def _table(moved: list[Traffic], compiled: Compiled) -> RenderableType:
    largest = {id(traffic) for traffic in sorted(moved, key=lambda traffic: -traffic.bytes)[:MOST_ROWS]}
    has_phases = any(traffic.origin.phase != "forward" for traffic in moved)
    headers = [
        "line",
        "collective",
        "over",
        *["pass"] * has_phases,
        "runs",
        "bytes",
        *["waiting"] * bool(compiled.hardware),
        "of",
    ]
    rows = table(*headers, right=("line", "runs", "bytes", "waiting"))
    rows.expand, rows.columns[-1].ratio = True, 1
    for traffic in moved:
        if id(traffic) in largest:
            span, phase = traffic.origin.span, traffic.origin.phase
            rows.add_row(
                str(span.number if span else ""),
                Text(traffic.kind, COLLECTIVE),
                ",".join(traffic.axes),
                *[Text(phase, PHASES[phase])] * has_phases,
                f"{traffic.times:,}",
                format_bytes(traffic.bytes),
                *[format_seconds(sum(timing_of(c, compiled).exposed for c in traffic.members))]
                * bool(compiled.hardware),
                cropped(", ".join(traffic.subjects)),
            )
    if rest := [traffic for traffic in moved if id(traffic) not in largest]:
        runs, size = sum(traffic.times for traffic in rest), sum(traffic.bytes for traffic in rest)
        rows.add_row("", "smaller ones", *[""] * (1 + has_phases), f"{runs:,}", format_bytes(size), style="dim")
    return rows


def _counts(report: Report) -> Iterator[str]:
    devices, weights = plural(Mesh.of(report["mesh"]).devices, "device"), plural(report["parameters"], "weight")
    held, work = format_bytes(report["parameter_bytes_per_device"]), format_flops(report["flops_per_device"])
    yield f"Counted exactly, for {devices} and {weights}:"
    yield f"Each device holds {held} of weights, and does {work} of matmuls."
    yield traffic_line(report)
    phases: Counter[str] = Counter()
    for collective in report["collectives"]:
        phases[collective["phase"]] += collective["bytes"] * collective["times"]
    if set(phases) - {"forward"}:
        yield f"By pass: {', '.join(f'{phase} {format_bytes(size)}' for phase, size in phases.items())}."
