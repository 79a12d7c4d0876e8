"""The search over decisions: the fastest way to compile a program that keeps within the target's memory.

Memory is saved by two means. The backward pass can compute stretches of the forward pass again. And with hardware
named, memory can have a price, which makes the planner split weights and saved activations though that takes time.
"""

from bisect import bisect_left
from functools import cache

from spmdpart.compiler.compile import Compiled, compile, decided
from spmdpart.compiler.decisions import Decisions
from spmdpart.compiler.program import Program
from spmdpart.machine import Target
from spmdpart.passes.layout.exchange import is_exchange
from spmdpart.passes.whole.remat import candidates

# The prices that are tried, as the steps that it is worth to free all of a device's memory.
MEMORY_PRICES = (0, 1 / 16, 1 / 4, 1, 16, 1024)


class Search:
    """Each value of decisions is compiled at most once."""

    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.compiled = cache(lambda decisions: compile(program, target, decisions))

    def best(self, given: Decisions) -> Compiled:
        """With the mesh, the pins and the pipeline that are given."""
        return self.or_fewest_bytes(self.fitted(given._replace(minimises_time=bool(self.target.hardware))))

    def or_fewest_bytes(self, best: Compiled) -> Compiled:
        """The planner can end in a local optimum, and naming the hardware must never make a program slower."""
        if not self.target.hardware or best.final.mesh.devices == 1:
            return best
        plain = best.decisions._replace(minimises_time=False, exchanges=False, memory_price=0)
        return min(best, self.compiled(plain), key=_rank)

    def fitted(self, given: Decisions) -> Compiled:
        """The fastest that fits, or else the one that comes nearest."""
        given = given._replace(recomputed=0, memory_price=0)
        best = self.tried(given)
        if not best.overflow:
            return best
        unit = best.timing.total / (self.target.limit or 1)
        for price in sorted({share * unit for share in MEMORY_PRICES}):
            given = given._replace(memory_price=price)
            if best.rank <= (0, self.tried(given).timing.total):  # a higher price will only be slower
                return best
            best = min(best, self.least_recomputed(given), key=_rank)
            if not (best.overflow or best.decisions.recomputed):
                return best
        return min(best, self.tried(self.all_recomputed(given)), key=_rank) if best.overflow else best

    def least_recomputed(self, given: Decisions) -> Compiled:
        def tried(count: int) -> Compiled:
            return self.tried(given._replace(recomputed=count))

        kept = tried(0)
        if not kept.overflow or kept.overflow > kept.memory.most("activations"):
            return kept
        most = self.all_recomputed(given).recomputed
        if tried(most).overflow:
            return min(kept, tried(most), key=_rank)
        return tried(bisect_left(range(most), True, lo=1, key=lambda count: not tried(count).overflow))

    def all_recomputed(self, given: Decisions) -> Decisions:
        return given._replace(recomputed=len(candidates(decided(self.program, given))))

    def tried(self, given: Decisions) -> Compiled:
        """The planner sees neither overlap nor buffers, so an exchange must also win in the end."""
        compiled = self.compiled(given._replace(exchanges=given.minimises_time))
        if not given.minimises_time or not any(map(is_exchange, compiled.plan.strategies.values())):
            return compiled
        return min(self.compiled(given._replace(exchanges=False)), compiled, key=_rank)


class LayoutSearch(Search):
    """A search over several meshes. If it is interrupted, it gives what it has."""

    is_interrupted = False

    def run(self) -> list[Compiled]:
        """The best plan of each layout that was tried, the best first."""
        try:
            self.explore()
        except KeyboardInterrupt:
            if not self.ranked:
                raise
            self.is_interrupted = True
        return self.ranked

    def explore(self) -> None:
        raise NotImplementedError

    @property
    def ranked(self) -> list[Compiled]:
        raise NotImplementedError


def _rank(compiled: Compiled) -> tuple[int, float]:
    return compiled.rank
