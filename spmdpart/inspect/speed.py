"""A predicted step in the figures by which people compare runs, and where its time goes."""

from collections import Counter

from spmdpart.base import Span, place_of
from spmdpart.compiler.compile import Compiled
from spmdpart.inspect.schema import TimedLine
from spmdpart.ir import I32, DType, Node, walk
from spmdpart.ir.ops import Attending, Grad
from spmdpart.machine import Timing, added

LINES_SHOWN = 10


def tokens_per_second(compiled: Compiled) -> float | None:
    """A step's tokens are the entries of its input `tokens`, or else of `labels`."""
    sizes = {port.name: port.type.size for port in compiled.elaborated.inputs if port.type.dtype is I32}
    tokens = sizes.get("tokens") or sizes.get("labels")
    return tokens / compiled.timing.total if tokens and compiled.timing.total else None


def utilisation(compiled: Compiled) -> float | None:
    """As is usual, a backward pass counts as two forward passes, and causal attention as half of all its scores."""
    nodes, work = list(walk(compiled.elaborated.nodes)), Counter[DType]()
    for node, times in nodes:
        if node.flops:
            work[node.inputs[0].dtype] += round(node.flops * times * _needed_share(node))
    if not (compiled.hardware and work and compiled.timing.total):
        return None
    passes = 3 if any(isinstance(node.op, Grad) for node, _ in nodes) else 1
    peak = compiled.hardware.flops[work.most_common(1)[0][0]] * compiled.final.mesh.devices
    return passes * work.total() / (peak * compiled.timing.total)


def _needed_share(node: Node) -> float:
    if isinstance(node.op, Attending) and node.op.causal:
        return node.op.causal.share(node.op.causal.length)
    return node.packing.density if node.packing else 1


def time_by_line(compiled: Compiled) -> list[TimedLine]:
    lines: dict[object, tuple[Span | None, list[Timing]]] = {None: (None, [compiled.update])}
    for node, timing in compiled.times.items():
        span = node.origin.span
        lines.setdefault(span and (span.source.name, span.line), (span, []))[1].append(timing)
    totals = sorted(((span, added(timings)) for span, timings in lines.values()), key=lambda pair: -pair[1].total)
    shown = (pair for pair in totals[:LINES_SHOWN] if pair[1].total)
    return [TimedLine(**place_of(span), compute=time.compute, exposed=time.exposed) for span, time in shown]
