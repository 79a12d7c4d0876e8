"""What a compiled program holds and moves, as plain data. Only what stands under "predicted" is an estimate."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from spmdpart.base import Error, format_bytes, place_of
from spmdpart.compiler.compile import Compiled
from spmdpart.inspect import schema
from spmdpart.inspect.reasons import Why, why
from spmdpart.inspect.speed import time_by_line, tokens_per_second, utilisation
from spmdpart.ir import Graph, Layout, Mesh, Node, Placement, Port, Transfer, walk
from spmdpart.ir.ops.exchange import SendRows
from spmdpart.machine import Timing
from spmdpart.passes.layout.propagate import Plan

LARGEST_SHOWN = 10


@dataclass(frozen=True)
class Collective:
    transfer: Transfer
    times: int
    node: Node
    plan: Plan

    @cached_property
    def why(self) -> Why:
        return why(self.plan, self.node.origin.reason)

    @property
    def bytes(self) -> int:
        return round(self.transfer.bytes)


def collectives(compiled: Compiled) -> list[Collective]:
    nodes, plan = walk(compiled.final.nodes), compiled.plan
    return [Collective(t, times, node, plan) for node, times in nodes for t in node.transfers]


def flops(graph: Graph) -> float:
    return sum(node.flops * times for node, times in walk(graph.nodes))


def weight_bytes(graph: Graph) -> int:
    return sum(port.value.type.bytes for port in graph.inputs if port.kind == "param")


def report(compiled: Compiled) -> schema.Report:
    graph, plan = compiled.final, compiled.plan
    named = {name: Placement(v.type, layout) for name, v in plan.graph.names.items() if (layout := plan.layout(v))}
    named |= {port.name: as_declared(port) for port in (*graph.outputs, *graph.inputs)}
    tensors = {name: _tensor(placement, graph.mesh) for name, placement in named.items()}
    moved = [_describe(collective, compiled) for collective in collectives(compiled)]
    return schema.Report(**counts(compiled), tensors=tensors, collectives=moved)


def counts(compiled: Compiled) -> schema.Counts:
    graph, moved, by_level = compiled.final, collectives(compiled), Counter[str]()
    for collective in moved:
        by_level.update({name: size * collective.times for name, size in _by_level(collective, compiled).items()})
    return {
        "mesh": graph.mesh.sizes,
        "parallel": compiled.decisions.parallel and str(compiled.decisions.parallel),
        "parameters": sum(port.type.size for port in graph.inputs if port.kind == "param"),
        "parameter_bytes_per_device": weight_bytes(graph),
        "bytes_per_device": sum(collective.bytes * collective.times for collective in moved),
        "bytes_by_level": dict(by_level),
        "flops_per_device": flops(graph),
        "predicted": predictions(compiled),
    }


def predictions(compiled: Compiled) -> schema.Predictions:
    """Times are in seconds, and are None unless hardware is named."""
    hardware, timeline, limit = compiled.hardware, compiled.memory, compiled.target.limit
    step, peak = compiled.timing, timeline.peak
    parts = schema.Seconds(step=step.total, compute=step.compute, exposed=step.exposed, hidden=step.hidden)
    return {
        "hardware": hardware.name if hardware else None,
        "seconds": parts if hardware else None,
        "mfu": utilisation(compiled),
        "tokens_per_second": tokens_per_second(compiled),
        "lines": time_by_line(compiled),
        "memory": {
            "peak": peak.total,
            "weights": peak.bytes["weights"],
            "optimizer": peak.bytes["optimizer"],
            "gradients": peak.bytes["gradients"],
            "activations": peak.bytes["activations"],
            "limit": limit,
            "fits": peak.total <= limit if limit else None,
            **place_of(peak.node.origin.span if peak.node else None),
            "largest": [
                {"name": buffer.name, "kind": buffer.kind, "bytes": buffer.bytes, **place_of(buffer.span)}
                for buffer in timeline.alive_at_peak[:LARGEST_SHOWN]
            ],
        },
        "remat": _remat(compiled),
    }


def too_large(compiled: Compiled) -> Error:
    peak, largest = compiled.memory.peak, compiled.memory.alive_at_peak[:3]
    needed, limit = format_bytes(peak.total), format_bytes(compiled.target.limit or 0)
    kinds = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in peak.bytes.items() if size)
    names = ", ".join(f"{buffer.name} ({format_bytes(buffer.bytes)})" for buffer in largest)
    remedy = "use a smaller batch" if 2 * peak.bytes["activations"] > peak.total else "split the weights further"
    return Error(
        f"a device is predicted to need {needed}, but the limit is {limit}",
        largest[0].span,
        notes=[f"at the peak: {kinds}", f"the largest are {names}"],
        help=f"{remedy}, or use more devices",
    )


def _remat(compiled: Compiled) -> schema.RematReport:
    """What the backward pass computes again, line by line, and the stretches that the compiler chose for that."""

    def cost(nodes: list[tuple[Node, int]]) -> schema.Recomputation:
        return {
            "flops": sum(node.flops * runs for node, runs in nodes),
            "bytes": sum(round(sum(t.bytes for t in node.transfers) * runs) for node, runs in nodes),
            "seconds": sum(compiled.times[node].total for node, _ in nodes) if compiled.hardware else None,
        }

    lines: dict[object, list[tuple[Node, int]]] = {}
    for node, runs in walk(compiled.final.nodes):
        if node.origin.phase == "recompute" and not node.op.block:
            lines.setdefault(tuple(place_of(node.origin.span).values()), []).append((node, runs))
    return {
        **cost([pair for nodes in lines.values() for pair in nodes]),
        "chosen": [
            {"kind": s.kind, **place_of(s.span), "last_line": s.last_line, "kept_ops": len(s.keeps)}
            for s in compiled.recomputed
        ],
        "lines": [{**place_of(nodes[0][0].origin.span), **cost(nodes)} for nodes in lines.values()],
    }


def as_declared(port: Port) -> Placement:
    """The planner ignores axes of size 1, but they belong in a layout that the user wrote."""
    dims = port.placement.layout.dims
    return Placement(port.type, Layout(tuple(pinned or found for pinned, found in zip(port.pin or dims, dims))))


def _tensor(placement: Placement, mesh: Mesh) -> schema.TensorReport:
    (dtype, shape), layout = placement
    return {
        "shape": list(shape),
        "dtype": str(dtype),
        "layout": str(Layout(layout.dims)),
        "local_shape": list(placement.tile(mesh).shape),
        "pending_sum": list(layout.pending),
    }


def timing_of(collective: Collective, compiled: Compiled) -> Timing:
    """A node's collectives share its time equally."""
    return Timing(*(part / len(collective.node.transfers) for part in compiled.times.get(collective.node, Timing())))


def _by_level(collective: Collective, compiled: Compiled) -> dict[str, int]:
    crossings = compiled.hardware.crossings(collective.transfer) if compiled.hardware else []
    return {crossing.level.name: round(crossing.bytes) for crossing in crossings}


def _describe(collective: Collective, compiled: Compiled) -> schema.CollectiveReport:
    origin, seconds = collective.node.origin, timing_of(collective, compiled)
    return {
        "kind": collective.transfer.kind,
        "axes": list(collective.transfer.axes),
        "bytes": collective.bytes,
        "ragged": isinstance(collective.node.op, SendRows),
        "times": collective.times,
        "bytes_by_level": _by_level(collective, compiled),
        **place_of(origin.span),
        "phase": origin.phase,
        "reason": str(collective.why),
        "predicted": {"seconds": seconds.communication, "exposed": seconds.exposed} if compiled.hardware else None,
    }
