"""The order of the passes, as a pure function of a program, a target and decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from spmdpart.base import Error, uncollected
from spmdpart.compiler.decisions import Decisions
from spmdpart.compiler.parallel import STAGE
from spmdpart.compiler.program import Program
from spmdpart.ir import Graph, Node, Value
from spmdpart.ir.rows import check_rows
from spmdpart.ir.verify import verified
from spmdpart.machine import Hardware, Target, Timeline, Timing, added, node_times, update_time
from spmdpart.passes.emit.lower import lower
from spmdpart.passes.layout.objective import Objective, TimeObjective
from spmdpart.passes.layout.partition import partition
from spmdpart.passes.layout.probe import probed
from spmdpart.passes.layout.propagate import Plan, propagate
from spmdpart.passes.local.fences import fence_nested_collectives
from spmdpart.passes.local.in_place import work_in_place
from spmdpart.passes.local.kernel_selection import select_kernels
from spmdpart.passes.local.levels import mark_cpu_hosts, split_by_level
from spmdpart.passes.local.overlap.choose import overlap
from spmdpart.passes.local.overlap.order import order_collectives
from spmdpart.passes.local.pack import pack
from spmdpart.passes.local.peel import peel
from spmdpart.passes.local.stream import stream_weights
from spmdpart.passes.whole.interleave import mark_interleaved
from spmdpart.passes.whole.layer_pipeline import pipeline_layers, with_pipeline_options
from spmdpart.passes.whole.pipeline import schedules
from spmdpart.passes.whole.remat import Stretch, cheapest, rematerialise
from spmdpart.passes.whole.step import scheduled
from spmdpart.passes.whole.weights import with_working_copies


@dataclass(frozen=True, eq=False)
class Compiled:
    """`elaborated` is the program's graph as the decisions have it, and `final` is the graph that reports describe.

    Predictions are for `target`. Only a saved plan can have been `built_for` another.
    """

    target: Target
    built_for: Target
    decisions: Decisions
    elaborated: Graph
    recomputed: Sequence[Stretch]
    needs_gpipe: Error | None
    plan: Plan
    partitioned: Graph
    final: Graph

    @property
    def hardware(self) -> Hardware | None:
        return self.target.hardware

    @cached_property
    def memory(self) -> Timeline:
        return Timeline(self.final, self.target.optimizer_state)

    @property
    def overflow(self) -> int:
        """The bytes by which the predicted peak exceeds the limit."""
        return max(self.memory.peak.total - self.target.limit, 0) if self.target.limit else 0

    @cached_property
    def times(self) -> Mapping[Node, Timing]:
        return node_times(self.final, self.hardware) if self.hardware else {}

    @cached_property
    def timing(self) -> Timing:
        return added([*self.times.values(), self.update])

    @property
    def update(self) -> Timing:
        return update_time(self.final, self.hardware, self.target.optimizer_state) if self.hardware else Timing()

    @property
    def rank(self) -> tuple[int, float]:
        """Less is better: first the bytes over the limit, and then the time."""
        return self.overflow, self.timing.total

    @cached_property
    def source(self) -> str:
        graph, hardware = self.final, self.built_for.hardware
        graph = verified(mark_cpu_hosts(order_collectives(graph, hardware), hardware)) if hardware else graph
        graph = verified(stream_weights(graph, self.built_for.backend))
        return lower(verified(fence_nested_collectives(graph)))

    def with_plan(self, plan: Plan, probes: Mapping[Value, str] | None = None) -> "Compiled":
        """The same program under another plan, or with some of its values as further outputs."""
        partitioned = verified(probed(plan, probes) if probes else partition(plan))
        return replace(self, plan=plan, partitioned=partitioned, final=_finished(partitioned, self.built_for))


@uncollected()
def compile(program: Program, target: Target, decisions: Decisions) -> Compiled:
    graph = decided(program, decisions)
    recomputed = cheapest(graph, decisions.recomputed) if decisions.recomputed else ()
    elaborated = verified(rematerialise(graph, recomputed)) if recomputed else graph
    graph = mark_interleaved(elaborated, schedules(elaborated))
    if parallel := decisions.parallel:
        graph = verified(with_working_copies(graph))
    graph, needs_gpipe = scheduled(graph, parallel.microbatches(program.batch) if parallel else 1, program.batch)
    graph = verified(check_rows(graph))
    plan = propagate(graph, _objective(graph, target, decisions), decisions.choices)
    partitioned = verified(partition(plan))
    final = _finished(partitioned, target)
    return Compiled(target, target, decisions, elaborated, recomputed, needs_gpipe, plan, partitioned, final)


def decided(program: Program, decisions: Decisions) -> Graph:
    """The program on the mesh of the decisions, with their pins and their pipeline."""
    if parallel := decisions.parallel:
        graph = program.laid_out(parallel._replace(mbs=None))
        graph = with_pipeline_options(graph, microbatches=parallel.microbatches(program.batch))
    else:
        graph = program.on_mesh(decisions.mesh, decisions.pins)
        graph = verified(pipeline_layers(graph, decisions.pipeline)) if decisions.pipeline else graph
    return with_pipeline_options(graph, order=decisions.order) if decisions.order else graph


def _objective(graph: Graph, target: Target, decisions: Decisions) -> Objective:
    objective = Objective()
    if decisions.minimises_time:
        weights = decisions.explores, decisions.memory_price, decisions.exposed
        objective = TimeObjective(target, graph.mesh, decisions.exchanges, *weights)
    # What stands outside a pipeline may use the stages' devices in any way.
    objective.confined = tuple(axis for axis in graph.mesh.axes if decisions.parallel and axis != STAGE)
    return objective


def _finished(partitioned: Graph, target: Target) -> Graph:
    graph = verified(overlap(verified(peel(partitioned)), target))
    graph = verified(split_by_level(graph, target.hardware)) if target.hardware else graph
    graph = verified(pack(graph))
    graph = verified(select_kernels(graph, target.backend))
    return verified(work_in_place(graph))
