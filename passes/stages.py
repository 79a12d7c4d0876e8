"""The order of the passes."""

from collections.abc import Sequence
from functools import cached_property

from spmdpart.cost.fitting import Fitter
from spmdpart.cost.memory import Timeline
from spmdpart.cost.objective import TimeCosts
from spmdpart.cost.target import Target
from spmdpart.cost.timing import Timing, step_time
from spmdpart.ir.graph import Graph
from spmdpart.ir.rows import packed_values
from spmdpart.ir.verify import verify
from spmdpart.passes.costs import Costs
from spmdpart.passes.differentiate import differentiate
from spmdpart.passes.exchange import is_exchange, offer_exchanges
from spmdpart.passes.fuse import fuse
from spmdpart.passes.in_place import work_in_place
from spmdpart.passes.lower import lower
from spmdpart.passes.overlap.choose import overlap
from spmdpart.passes.pack import pack
from spmdpart.passes.partition import partition
from spmdpart.passes.pipeline import expand_pipelines
from spmdpart.passes.precision import choose_precisely
from spmdpart.passes.propagate import Plan, propagate
from spmdpart.passes.prune import prune
from spmdpart.passes.remat import Stretch
from spmdpart.passes.stream import stream_weights


class Stages:
    """A graph after each pass. Each stage is computed when it is first needed."""

    verifies = False  # tests turn this on

    def __init__(self, graph: Graph, target: Target | None = None) -> None:
        self.target = target or Target()
        self.hardware = self.target.hardware
        self.costs = TimeCosts(self.target, graph.mesh) if self.hardware else Costs()
        self.chosen_remat: Sequence[Stretch] = ()
        self.elaborated = self._checked(prune(graph))
        packed_values(self.elaborated)  # so that an error names the user's op, and not its gradient

    @classmethod
    def fitted(cls, graph: Graph, target: Target) -> "Stages":
        """The fastest way that we find to keep within the target's memory, or else the one that comes nearest."""
        return Fitter(graph, target, cls.with_best_exchange).best().stages if target.limit else cls(graph, target)

    @classmethod
    def with_best_exchange(cls, graph: Graph, target: Target) -> "Stages":
        """The planner sees neither overlap nor buffers, so a two-level or ragged exchange must also win in the end."""
        stages = cls(graph, target)
        if not stages.hardware or not any(map(is_exchange, stages.plan.strategies.values())):
            return stages
        plain = cls(graph, target)
        plain.plan = propagate(stages.differentiated, stages.costs)
        return min(plain, stages, key=lambda rival: (rival.overflow, rival.timing.total))

    def with_graph(self, graph: Graph) -> "Stages":
        """Another program, compiled in the same way."""
        return Stages.fitted(graph, self.target._replace(rent=0))

    @cached_property
    def pipelined(self) -> Graph:
        return self._checked(expand_pipelines(self.elaborated))

    @cached_property
    def differentiated(self) -> Graph:
        return self._checked(differentiate(choose_precisely(self.pipelined)))

    @cached_property
    def plan(self) -> Plan:
        return propagate(offer_exchanges(self.differentiated, self.hardware), self.costs)

    @cached_property
    def partitioned(self) -> Graph:
        return self._checked(partition(self.plan))

    @cached_property
    def final(self) -> Graph:
        """The graph that runs, and that reports describe."""
        return self._checked(work_in_place(pack(overlap(self.partitioned, self.target))))

    @cached_property
    def memory(self) -> Timeline:
        return Timeline(self.final, self.target.optimizer_state, on_cpu=not self.hardware or self.hardware.cpu)

    @property
    def overflow(self) -> int:
        """The bytes by which the predicted peak exceeds the limit."""
        return max(self.memory.peak.total - self.target.limit, 0) if self.target.limit else 0

    @cached_property
    def timing(self) -> Timing:
        assert self.hardware, "times need hardware"
        return step_time(self.final, self.hardware)

    @cached_property
    def source(self) -> str:
        return lower(stream_weights(fuse(self.final)))

    def _checked(self, graph: Graph) -> Graph:
        if self.verifies:
            verify(graph)
        return graph
