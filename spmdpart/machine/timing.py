"""Predicted time: a walk over the final graph, in which each loop counts once for each trip.

A device computes one node at a time and runs one collective at a time, and each starts once its operands are ready.
So a collective is hidden for as long as the device has work that does not depend on it, but for its latency,
in which the devices start it and wait for each other.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from spmdpart.ir import F32, DType, Graph, Node, Op, Scope, Value
from spmdpart.machine.fusion import bytes_touched, fused_values
from spmdpart.machine.hardware import Hardware
from spmdpart.machine.memory import optimizer_bytes, trained_weights


class Timing(NamedTuple):
    """In seconds. `hidden` is the part of `communication` that takes no time of its own."""

    compute: float = 0
    communication: float = 0
    hidden: float = 0

    @property
    def exposed(self) -> float:
        return self.communication - self.hidden

    @property
    def total(self) -> float:
        return self.compute + self.exposed


class Work(NamedTuple):
    """An op on one device, with the bytes of each operand and result. The planner and the report both price this."""

    op: Op
    flops: float
    dtype: DType
    sizes: Sequence[float]
    runs: int = 1

    def seconds(self, hardware: Hardware, is_fused: Sequence[bool]) -> float:
        entries = sum(self.op.touched(self.sizes)) / self.dtype.itemsize if self.flops else 0
        flops = self.op.occupancy(self.flops, entries, hardware.half_rate_size) if self.flops else 0
        own = hardware.roofline(flops, self.dtype, bytes_touched(self.op, self.sizes, is_fused))
        return self.runs * (own + 2 * self.op.staged / hardware.memory_bandwidth)


def step_time(graph: Graph, hardware: Hardware) -> Timing:
    return added(node_times(graph, hardware).values())


def update_time(graph: Graph, hardware: Hardware, optimizer_state: int) -> Timing:
    """The optimiser reads each gradient twice, once for its norm, and rewrites the weight and its state."""
    weights = trained_weights(graph)
    moved = sum(4 * x.type.bytes + 2 * x.type.size * optimizer_bytes(x.dtype, optimizer_state) for x in weights)
    return Timing(hardware.roofline(0, F32, moved))


def added(timings: Collection[Timing]) -> Timing:
    return Timing(*map(sum, zip(*timings)))


def node_times(graph: Graph, hardware: Hardware) -> dict[Node, Timing]:
    """Each node's time over all its runs. A loop's time lies with the nodes of its body.

    Where a block can hide collectives, its nodes come in the order in which they end.
    """
    fused, found = fused_values(graph), dict[Node, Timing]()

    def block(nodes: Sequence[Node], times: int) -> Timing:
        own = {}
        for node in nodes:
            if node.op.block:
                own[node] = block(node.op.block.nodes, round(times * node.op.trips))
            else:
                compute, communication, _ = node_time(node, hardware, fused)
                own[node] = found[node] = Timing(times * compute, times * communication)
        if not hardware.cpu and any(timing.communication for timing in own.values()):  # a CPU's cores do the sending
            for node, hidden in _hidden(own).items():
                latency = sum(hardware.seconds(t._replace(bytes=0)) for t in node.transfers)
                most = max(own[node].communication - times * latency, 0)
                own[node] = own[node]._replace(hidden=min(hidden, most))
                found[node] = found.pop(node, Timing())._replace(hidden=own[node].hidden)
        return added(own.values())

    block(graph.nodes, 1)
    return found


def _hidden(times: Mapping[Node, Timing]) -> dict[Node, float]:
    """Schedule a block, and see for how long each collective has compute beside it.

    Of the collectives that are ready, the first in the program goes first. Of the other nodes, it is the one with the
    most communication after it. A loop lends them only the time for which its own collectives leave the network idle.
    """
    scope, urgency = Scope(list(times)), dict[Node, float]()
    readers = {node: scope.readers(node) for node in times}
    sending = {node: 0 if node.op.block else timing.communication for node, timing in times.items()}
    for node in reversed(scope.nodes):
        urgency[node] = sending[node] + max(map(urgency.__getitem__, readers[node]), default=0)
    ready: dict[str, list[tuple[float, int]]] = {"free": [], "compute": [], "network": []}
    running: dict[str, tuple[float, Node]] = {}  # for each lane, its node and when that ends
    now, hidden, waiting = 0.0, defaultdict[Node, float](float), Counter(chain(*readers.values()))
    released = [node for node in times if not waiting[node]]
    while True:
        for node in released:
            lane = "network" if sending[node] else "compute" if times[node].total else "free"
            heapq.heappush(ready[lane], (0 if sending[node] else -urgency[node], scope.positions[node]))
        for lane in ["free"] if ready["free"] else ready:
            if ready[lane] and lane not in running:
                node = scope.nodes[heapq.heappop(ready[lane])[1]]
                running[lane] = now + times[node].total, node
        if not running:
            return hidden
        end, node = running[lane := min(running, key=lambda lane: running[lane][0])]
        if "compute" in running and "network" in running:
            beside = times[running["compute"][1]]
            hidden[running["network"][1]] += (end - now) * (1 - beside.communication / beside.total)
        now, _ = running.pop(lane)
        hidden[node] = hidden.pop(node, 0)
        waiting.subtract(readers[node])
        released = [reader for reader in dict.fromkeys(readers[node]) if not waiting[reader]]


def node_time(node: Node, hardware: Hardware, fused: Collection[Value] = ()) -> Timing:
    """One run of a node of a partitioned graph."""
    op, types = node.op, node.types
    if transfers := op.transfers(types):
        return Timing(0, sum(hardware.seconds(transfer) for transfer in transfers))
    values = node.inputs + node.outputs
    work = Work(op, op.flops(types), types[0].dtype if types else F32, [value.type.bytes for value in values])
    return Timing(work.seconds(hardware, [value in fused for value in values]))
