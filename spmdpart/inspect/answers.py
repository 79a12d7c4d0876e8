"""The answer to `spmdpart explain`: about a whole program, one tensor or one line."""

import re
from pathlib import PurePath
from typing import cast

from spmdpart.base import Error, uncollected
from spmdpart.compiler.compile import Compiled
from spmdpart.inspect.alternatives import Replanner
from spmdpart.inspect.annotations import removal, suspects
from spmdpart.inspect.labels import at_line
from spmdpart.inspect.report import Collective, collectives
from spmdpart.inspect.schema import Answer, TrafficAnswer
from spmdpart.inspect.tensors import Tensor, describe, find_tensors, tensors_by_line
from spmdpart.inspect.traffic import Traffic, difference, grouped, subject, totals
from spmdpart.ir import Graph, walk

# An annotation is pointed out if it costs at least this share of the traffic in question.
NOTEWORTHY = 0.01


@uncollected()
def explain(compiled: Compiled, about: str | int | None = None, top: int = 4) -> Answer:
    """Solving again takes time, so only the `top` largest collectives, and as many annotations, are weighed."""
    tensors, chosen = ([], collectives(compiled)) if about is None else _select(compiled, about)
    moved = sorted(grouped(chosen, _likeness), key=lambda traffic: -traffic.bytes)
    entries = [_entry(traffic) for traffic in moved]
    replanner = Replanner(compiled)
    for traffic, entry in zip(moved[:top], entries):
        other = replanner.without(traffic) if traffic.reasons else None
        entry["next_best"] = difference(compiled, other) if other else None

    now, spans = totals(compiled), suspects(compiled, moved)
    most = now["bytes"] - NOTEWORTHY * sum(traffic.bytes for traffic in moved)
    costly = [found for span in spans[:top] if (found := removal(compiled, span))["without"]["bytes"] < most]
    return {
        "schedule": gpipe_reason(compiled) if about is None else None,
        "totals": now,
        "tensors": [describe(compiled.plan, tensor) for tensor in tensors],
        "collectives": entries,
        "annotations_tried": len(spans[:top]),
        "annotations_untried": len(spans[top:]),
        "costly_annotations": sorted(costly, key=lambda found: found["without"]["bytes"]),
    }


def gpipe_reason(compiled: Compiled) -> str | None:
    if not (obstacle := compiled.needs_gpipe):
        return None
    advice = f" To mend that, {obstacle.help}." if obstacle.help else ""
    because = f"{obstacle.message}{at_line(obstacle.span)}"
    return f"The pipeline runs in GPipe's order, and so keeps every microbatch's activations: {because}.{advice}"


def _likeness(collective: Collective) -> object:
    """A line's collectives get one explanation if they are as large, and serve the same kind of op."""
    site = collective.why.site
    return collective.bytes, type(site.signature.op) if site else str(collective.why)


def _select(compiled: Compiled, about: str | int) -> tuple[list[Tensor], list[Collective]]:
    """The tensors in question, and the collectives that move them, stand on their line or follow from their layouts."""
    plan, moved = compiled.plan, collectives(compiled)
    if line := re.fullmatch(r"(?:(\w+)(?:\.spmd)?:)?(\d{1,18})", str(about)):
        place = _file_with(compiled.elaborated, line[1], int(line[2])), int(line[2])
        tensors = tensors_by_line(plan).get(place, [])
        here = [c for c in moved if (at := c.node.origin.span) and (at.source.name, at.line) == place]
    else:
        tensors, here = find_tensors(plan, str(about)), []
    values, sites = {tensor.value for tensor in tensors}, {tensor.site for tensor in tensors}
    related = [c for c in moved if c.why.value in values or not sites.isdisjoint(c.why.annotations)]
    return tensors, here or related


def _file_with(graph: Graph, stem: str | None, line: int) -> str:
    """The name of the main file, or of the one that it includes as `stem`."""
    spans = [*(port.span for port in graph.outputs), *(node.origin.span for node, _ in walk(graph.nodes))]
    sources = dict.fromkeys(span.source for span in spans if span)
    source = next((s for s in sources if (PurePath(s.name).stem == stem if stem else s.is_main)), None)
    if source is None or not 1 <= line <= len(source.text.rstrip("\n").split("\n")):
        raise Error(f"{stem or 'the program'} has no line {line}", help="`spmdpart show --source` numbers its lines")
    return source.name


def _entry(traffic: Traffic) -> TrafficAnswer:
    sentences = list(traffic.members[0].why.sentences)
    alike = [name for name in traffic.subjects if name != subject(traffic.members[0])]
    size = traffic.members[0].bytes
    return cast(TrafficAnswer, {**traffic.summary(), "bytes": size, "why": sentences, "alike": alike})
