"""A first guess at a layout's time and memory, which decides the order in which the search compiles layouts.

It scales what the cost model says of the program on one device, and adds the collectives that such layouts usually
have. Thousands of guesses take as long as one compilation. No figure from here is ever reported.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from spmdpart.base import Error
from spmdpart.compiler.compile import compile
from spmdpart.compiler.decisions import Decisions
from spmdpart.compiler.parallel import STAGE, Parallel
from spmdpart.compiler.program import Program
from spmdpart.ir import F32, Axes, Graph, Group, Mesh, Schedule, Transfer, walk
from spmdpart.ir.ops import Attending, Attention, Dispatch, Grad, Routed
from spmdpart.ir.ops.exchange import hops
from spmdpart.machine import Target
from spmdpart.machine.memory import optimizer_bytes
from spmdpart.passes.whole.layer_pipeline import layer_loops
from spmdpart.passes.whole.remat import candidates

# How often a layer moves its activations: over tp, over cp, and to or from the experts. A forward pass has two fifths.
TP_MOVES, CP_MOVES, EP_MOVES = 10, 3, 5
EXPOSED = 0.6  # the share of those that overlap does not hide
DOUBT = 0.15  # by this share, a guess at memory may be off
PREFETCHED = 0.7  # the share of FSDP's collectives that have compute beside them


class Guess(NamedTuple):
    """`bound` is the time of the compute alone, with its bubble."""

    seconds: float
    bound: float
    memory: float
    decisions: Decisions


class _Level(NamedTuple):
    """For one row of the batch on one device, under some recomputation."""

    recomputed: int
    seconds: float
    attention_seconds: float
    saved_bytes: float
    passing_bytes: float


class Sketch:
    def __init__(self, program: Program, target: Target) -> None:
        assert target.hardware
        self.target, self.hardware, self.batch, graph = target, target.hardware, program.batch, program.graph
        self.trains = any(isinstance(node.op, Grad) for node, _ in walk(graph.nodes))
        loops = layer_loops(graph)
        if not loops:
            raise Error("a search over these layouts needs a repeat over layers", help="use --mesh, or give every size")
        main = max(loops, key=lambda node: node.op.trips)
        self.layers, self.all_layers = (max(round(sum(n.op.trips for n in nodes)), 1) for nodes in ([main], loops))
        carries = main.inputs[: main.op.block.carries] if main.op.block else ()
        stream = max(carries, key=lambda x: x.type.bytes, default=None)
        dtype = stream.dtype if stream else F32
        self.row_bytes = stream.type.bytes / self.batch if stream else 0
        self.itemsize, self.rate = dtype.itemsize, self.hardware.flops[dtype] * self.hardware.sustained
        nodes = list(walk(graph.nodes))
        attending = [(node, times) for node, times in nodes if isinstance(node.op, Attention)]
        self.heads, self.length = (math.gcd(*(n.inputs[0].shape[dim] for n, _ in attending)) for dim in (2, 1))
        self.key_bytes = sum(x.type.bytes * times for n, times in attending for x in n.inputs[1:3]) / self.batch
        routing = [(node, times) for node, times in nodes if isinstance(node.op, Dispatch)]
        self.dispatch = routing[0][0] if routing else None
        self.routed_layers = sum(times for _, times in routing)
        self.experts = self.dispatch.op.experts if self.dispatch and isinstance(self.dispatch.op, Routed) else 1
        params = [port for port in graph.inputs if port.kind == "param"]
        stacks = {x for node in loops for x in node.inputs}
        routed = [p for p in params if p.value in stacks and p.type.rank > 3 and p.type.shape[1] == self.experts > 1]
        self.expert_weights = sum(port.type.size for port in routed)
        self.dense_weights = sum(port.type.size for port in params) - self.expert_weights
        self.levels = list(self._levels(graph))
        self.slope, self.chance = cache(self._slope), cache(Routed.chance)

    def _levels(self, graph: Graph) -> Iterator[_Level]:
        alone = Program(replace(graph, mesh=Mesh(graph.mesh.axes, (1,) * len(graph.mesh.axes))))
        stretches, least = candidates(graph), math.inf
        # A loop of a few layers changes too little to be worth a level.
        counts = [n for n, s in enumerate(stretches, 1) if s.kind != "repeat" or 2 * s.nodes[0].op.trips >= self.layers]
        for count in dict.fromkeys([0, *counts, len(stretches)]):
            found = compile(alone, self.target, Decisions(recomputed=count))
            loops = [node for node in found.final.nodes if node.op.block and node.origin.phase == "forward"]
            saved = sum(x.type.bytes for n in loops if n.op.block for x in n.outputs[n.op.block.carries :])
            passing = max(found.memory.most("activations") - saved, 0)
            attention = sum(time.total for node, time in found.times.items() if isinstance(node.op, Attending))
            if saved + passing < least:
                least = saved + passing
                yield _Level(count, *(x / self.batch for x in (found.timing.compute, attention, saved, passing)))

    def _slope(self, kind: str, mesh: Mesh, axes: Axes) -> tuple[float, float]:
        """A collective's latency, and its seconds for each byte of the whole."""
        group = Group.over(mesh, axes)
        share = 1 if kind == "CollectivePermute" else 1 - 1 / group.size
        fixed, large = (self.hardware.seconds(Transfer(kind, group, share * size)) for size in (1, 2**30))
        return fixed, (large - fixed) / 2**30

    def guesses(self, layout: Parallel, virtuals: Sequence[int], sizes: Sequence[int]) -> Iterator[Guess]:
        """For each number of virtual stages, size of a microbatch and level of recomputation."""
        (tp, cp, pp, _, ep, _, _, dp), limit = layout, self.target.limit or math.inf
        mesh, stage, width = layout.mesh, layout.tp * layout.cp, self.itemsize

        def moving(axes: Axes, size: float, times: float = 1, kind: str = "AllGather") -> float:
            fixed, slope = self.slope(kind, mesh, axes) if axes else (0, 0)
            return times * fixed + slope * size

        sharding = tuple(axis for axis in layout.sharding if axis != STAGE)
        own_experts = mesh.size({*layout.expert_axes, *layout.axes("model")})
        kinds = [(self.dense_weights / tp, ()), (self.expert_weights / own_experts, layout.expert_axes)]
        used = held = gathering = syncing = 0.0
        for count, taken in kinds:
            shards, replicas = (tuple(a for a in axes if a not in taken) for axes in (sharding, layout.replicas))
            count, summed = count / pp, F32.itemsize if mesh.size(shards) > 32 else width
            used, held = used + count, held + count / mesh.size(shards)
            gathering += moving(shards, count * (width + self.trains * (width + summed)), 8 * self.all_layers / pp)
            syncing += moving(replicas, count / mesh.size(shards) * (width + F32.itemsize), 8) * self.trains
        state = F32.itemsize + self.trains * optimizer_bytes(F32, self.target.optimizer_state)
        stored = (self.dense_weights + self.expert_weights) * state / layout.devices
        gathered = 3 * width * used * pp / self.all_layers * (layout.fsdp > 1)
        # Each microbatch streams the weights through three matmuls, and adds to their gradients.
        streaming = used * 6 * self.hardware.half_rate_size / self.rate + 12 * held / self.hardware.memory_bandwidth

        over_tp, over_cp = layout.axes("model"), layout.axes("context")
        exchange = self._exchange(layout) if ep > 1 else 0
        for mbs in sizes:
            count, rows = self.batch // (dp * mbs), mbs * self.row_bytes / cp
            times = self.all_layers / pp
            talk = moving(over_tp, TP_MOVES * times * rows, TP_MOVES * times)
            talk += moving(over_cp, CP_MOVES * mbs * self.key_bytes / tp / pp, CP_MOVES * times)
            talk += EP_MOVES * self.routed_layers / pp * mbs * exchange
            weights = stored + gathered + held * (width + self.trains * (F32.itemsize if count > 1 else width))
            for vp in virtuals:
                schedule = Schedule(self.layers, pp, count, vp)
                padding = schedule.padded_layers / self.layers if pp > 1 else 1
                turns = schedule.ticks / vp * padding if pp > 1 else count
                handing = 2 * schedule.ticks * moving((STAGE,) * (pp > 1), rows / tp, 1, "CollectivePermute")
                in_flight = schedule.slots * schedule.stage_layers / self.layers if pp > 1 and count > 1 else 1 / pp
                for level in self.levels:
                    memory = weights * padding + mbs * (level.saved_bytes * in_flight + level.passing_bytes) / stage
                    if memory > (1 + DOUBT) * limit and level is not self.levels[-1]:
                        continue
                    # The device with a sequence's end does the most of causal attention.
                    compute = mbs * (level.seconds + level.attention_seconds * (1 - 1 / cp)) / (stage * pp) + streaming
                    waiting = max(gathering * (1 - PREFETCHED), gathering - compute)
                    seconds = turns * (compute + EXPOSED * talk + waiting) + handing + syncing
                    chosen = Decisions(parallel=layout._replace(vp=vp, mbs=mbs), recomputed=level.recomputed)
                    yield Guess(seconds, turns * compute, memory, chosen)
                    if memory < (1 - DOUBT) * limit:
                        break

    def _exchange(self, layout: Parallel) -> float:
        """The seconds in which one sequence's rows reach their experts."""
        assert self.dispatch and isinstance(self.dispatch.op, Routed)
        op, (tokens, slots, *_) = self.dispatch.op, self.dispatch.inputs
        count = math.prod(slots.shape[:-1]) // (self.batch * layout.tp * layout.cp)
        row_bytes = tokens.shape[-1] * self.itemsize
        group = Group.over(layout.mesh, layout.expert_axes)
        if op.capacity:
            return self.hardware.seconds(Transfer("AllToAll", group, count * slots.shape[-1] * row_bytes))
        ways = [group], [run for _, run in self.hardware.runs(group)]
        chance, is_ragged = partial(self.chance, op, slots.shape[-1]), self.hardware.ragged_all_to_all
        found = (hops(way, max(count, 1), self.experts // layout.ep, chance, is_ragged) for way in ways)
        return min(sum(self.hardware.seconds(hop.transfer(row_bytes)) for hop in way) for way in found)
