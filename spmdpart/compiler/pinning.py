"""Turning a plan that the search found into annotations, and checking that they bring it back."""

from collections.abc import Iterator
from typing import Any, TypedDict

from spmdpart.base import Error, Span, place_of
from spmdpart.compiler.compile import Compiled
from spmdpart.compiler.decisions import Decisions
from spmdpart.compiler.mesh_search import MeshSearch
from spmdpart.compiler.parallel import STAGE
from spmdpart.compiler.search import LayoutSearch, Search
from spmdpart.ir import Graph, Layout, Pin, format_pin
from spmdpart.ir.ops import Scan
from spmdpart.machine import step_time
from spmdpart.passes.local.pack import pack
from spmdpart.passes.local.peel import peel
from spmdpart.passes.whole.remat import Stretch

# Annotations bring a plan back if its predicted time grows by no more than this share.
TOLERANCE = 0.03


class Pinning(TypedDict):
    """The `options` for `spmdpart.load` and the `edits` to the source, with what they are predicted to give."""

    options: dict[str, Any]
    edits: list[dict[str, Any]]
    seconds: float
    peak: int


def annotations(search: LayoutSearch, wanted: Compiled, file: str, profile: str) -> Pinning:
    """Pin the ports first, and then named tensors too.

    Nothing can annotate a backward pass, so if those do not do, the options also name the hardware.
    """
    hardware = search.target.hardware
    assert hardware is not None
    if not isinstance(search, MeshSearch):
        return _as_options(wanted, profile)

    def unhidden(compiled: Compiled) -> float:
        """Overlap comes from naming the hardware, and so says nothing about the annotations."""
        timing = step_time(pack(peel(compiled.partitioned)), hardware)
        return timing.compute + timing.communication

    goal = unhidden(wanted) * (1 + TOLERANCE)
    attempts: list[tuple[int, float, int, dict[str, str], Compiled]] = []
    for layouts, compiled in _attempts(search, wanted):
        attempts.append((compiled.overflow, unhidden(compiled), len(attempts), layouts, compiled))
        if attempts[-1][:2] <= (wanted.overflow, goal):
            break
    *_, layouts, compiled = min(attempts)
    seconds = step_time(compiled.final, hardware).total + wanted.update.total
    options: dict[str, Any] = {"mesh": compiled.final.mesh.sizes, "layouts": layouts}
    if compiled.hardware:
        options["hardware"] = profile
    if compiled.decisions.memory_price or not all(map(_is_whole_loop, compiled.recomputed)):
        options["memory"] = compiled.target.limit
    edits = list(_edits(search, compiled, file))
    return {"options": options, "edits": edits, "seconds": seconds, "peak": compiled.memory.peak.total}


def _as_options(wanted: Compiled, profile: str) -> Pinning:
    options = {"parallel": str(wanted.decisions.parallel), "devices": wanted.final.mesh.devices, "hardware": profile}
    options |= {"memory": wanted.target.memory} if wanted.target.memory else {}
    return {"options": options, "edits": [], "seconds": wanted.timing.total, "peak": wanted.memory.peak.total}


def _attempts(search: Search, wanted: Compiled) -> Iterator[tuple[dict[str, str], Compiled]]:
    given, ports = wanted.elaborated, {port.name: port for port in (*wanted.final.outputs, *wanted.final.inputs)}
    layouts = {
        port.name: _completed(port.pin, ports[port.name].placement.layout)
        for port in given.inputs + given.outputs
        if port.type.rank and not port.follows and (port.pin is None or None in port.pin)
    }

    def compiled(layouts: dict[str, str], hardware: bool) -> Compiled:
        target = wanted.target._replace(hardware=wanted.hardware if hardware else None, memory=wanted.target.limit)
        given = Decisions(wanted.final.mesh, tuple(layouts.items()), wanted.decisions.pipeline)
        return Search(search.program, target).best(given)

    yield layouts, (first := compiled(layouts, False))
    got, named = _named_layouts(first), _named_layouts(wanted)
    more = layouts | {
        name: str(layout) for name, layout in named.items() if name not in ports and got.get(name) != layout
    }
    for pins, hardware in [(more, False), (layouts, True), (more, True)] if more != layouts else [(layouts, True)]:
        try:
            yield pins, compiled(pins, hardware)
        except Error:  # one name can stand for several tensors in turn, and a layout may not suit them all
            continue


def _completed(pin: Pin | None, layout: Layout) -> str:
    return format_pin(tuple(axes if own is None else own for own, axes in zip(pin or layout.dims, layout.dims)))


def _named_layouts(compiled: Compiled) -> dict[str, Layout]:
    plan = compiled.plan
    layouts = {name: plan.layout(value) for name, value in plan.graph.names.items() if value.rank}
    return {name: Layout(layout.dims) for name, layout in layouts.items() if layout and not layout.pending}


def _edits(search: MeshSearch, compiled: Compiled, file: str) -> Iterator[dict[str, Any]]:
    """What options cannot say: each is a text to add to one statement."""
    if compiled.decisions.pipeline and search.has_mesh:
        yield {"statement": "mesh", "file": file, "line": None, "add": f"{STAGE} = {compiled.final.mesh.size([STAGE])}"}
    additions = [
        (stretch.nodes[0].origin.span, "remat=true") for stretch in filter(_is_whole_loop, compiled.recomputed)
    ]
    if compiled.decisions.pipeline:
        additions += _pipelines(compiled.elaborated)
    for span, text in dict.fromkeys(additions):
        yield {"statement": "repeat", **place_of(span), "add": text}


def _is_whole_loop(stretch: Stretch) -> bool:
    return stretch.kind == "repeat" and not stretch.keeps


def _pipelines(graph: Graph) -> list[tuple[Span | None, str]]:
    return [
        (node.origin.span, f"pipeline={pipeline.axis}, microbatches={pipeline.microbatches}")
        for node in graph.nodes
        if isinstance(node.op, Scan) and (pipeline := node.op.pipeline)
    ]
