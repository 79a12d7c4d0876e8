"""Gradient accumulation: a training step that runs on one microbatch after another."""

from dataclasses import replace

from spmdpart.ir.builder import Builder
from spmdpart.ir.graph import Graph, Origin, Port, Value
from spmdpart.ir.ops.pipelining import Restack
from spmdpart.ir.rewrite import Rewriter
from spmdpart.ir.scopes import Loop
from spmdpart.ir.types import BOOL, F32, TensorType
from spmdpart.passes.interleave import mark_interleaved
from spmdpart.passes.pipeline import schedules

# An input that says how much each microbatch counts. No name in a program has a colon.
SHARES = "microbatch:shares"


def accumulate(graph: Graph, count: int) -> Graph:
    """Give each input a leading dimension of `count`, and loop over it.

        g = grad(loss(x), w)  ->  repeat i in count { g = g + shares[i] * grad(loss(x[i]), w) }

    Float outputs are weighted by the shares, integers are added up, and state passes from trip to trip. The totals are
    carries, so the planner leaves their sums over devices pending until the loop ends.
    """
    graph = mark_interleaved(graph, schedules(graph))
    shares = Port(SHARES, "input", Value(TensorType(F32, (count,)), "shares"), TensorType(F32, (count,)), ((),))
    inputs = [_stacked(port, count) if port.kind == "input" else port for port in graph.inputs]
    copy = Rewriter()
    b, loop = copy.b, Loop(copy.b, count)
    for old, new in zip(graph.inputs, inputs):
        if old.kind == "input":
            copy.bind([old.value], [loop.slice(new.value)])
    states = {port.name: port.value for port in graph.inputs if port.kind == "state"}
    carries = []
    for port in graph.outputs:
        with b.at(Origin(port.span)):
            if port.kind == "state":
                carries.append(loop.carry(states[port.name]))
                copy.bind([states[port.name]], carries[-1:])
            else:
                dtype, shape = port.stored_type
                carries.append(loop.carry(b.constant(0, F32 if dtype.is_float else dtype, shape)))
                carries[-1].name = port.name
    copy.visit(graph.nodes)
    totals = []
    for port, total in zip(graph.outputs, carries):
        with b.at(_origin(port)):
            term = copy(port.value)
            if port.kind != "state":
                term = _add(b, total, _restacked(b, port, term, True), loop.slice(shares.value))
            totals.append(term)
    results, _ = loop.close(totals)
    outputs = []
    for port, result in zip(graph.outputs, results):
        with b.at(_origin(port)):
            result = _restacked(b, port, result if port.follows else b.cast(result, port.type.dtype), False)
            outputs.append(replace(port, value=result, type=result.type))
    return Graph(graph.mesh, (*inputs, shares), b.nodes, tuple(outputs))


def _stacked(port: Port, count: int) -> Port:
    type = TensorType(port.type.dtype, (count, *port.type.shape))
    return replace(port, value=Value(type, port.name), type=type, pin=((), *(port.pin or [None] * port.type.rank)))


def _restacked(b: Builder, port: Port, x: Value, by_stage: bool) -> Value:
    """An interleaved pipeline's gradients are summed in the order in which its stages make them."""
    return b.one(Restack(port.interleaving, by_stage), x) if port.interleaving and port.follows else x


def _origin(port: Port) -> Origin:
    return Origin(port.span, "backward" if port.follows else "forward")


def _add(b: Builder, total: Value, term: Value, share: Value) -> Value:
    if term.dtype.is_float:
        term = b.mul(b.cast(term, F32), share)
    return b.apply("or" if term.dtype is BOOL else "add", total, term)
