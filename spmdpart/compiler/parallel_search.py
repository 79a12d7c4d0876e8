"""The search over layouts in Megatron's words: guess at all of them, and compile the likeliest."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from statistics import median

from spmdpart.base import Error, uncollected
from spmdpart.compiler.compile import Compiled
from spmdpart.compiler.decisions import Decisions
from spmdpart.compiler.parallel import Parallel
from spmdpart.compiler.program import Program
from spmdpart.compiler.search import LayoutSearch
from spmdpart.compiler.sketch import Guess, Sketch
from spmdpart.ir import ceil_div
from spmdpart.machine import Target
from spmdpart.passes.whole.layer_pipeline import divisors
from spmdpart.passes.whole.pipeline import schedules

# The search ends when it has planned so many sites, each counted by the square of the mesh's axes, as the planner's
# time grows. A count, and not a time, gives every host the same plan.
EFFORT = 26_000
# A layout is tried with other sizes of microbatch and other recomputation so often at most.
ATTEMPTS = 3
LEAST_CONTEXT = 1024  # tokens of a sequence on each device of context parallelism
# Weights' gradients get a pass of their own only against a larger bubble, since what they read must be kept meanwhile.
LEAST_BUBBLE = 0.1
_log = logging.getLogger(__name__)


class ParallelSearch(LayoutSearch):
    """Over the layouts of `devices` that have the `given` sizes."""

    def __init__(self, program: Program, target: Target, devices: int, given: Mapping[str, int | None]) -> None:
        super().__init__(program, target)
        self.devices, self.given, self.sketch = devices, given, Sketch(program, target)
        self.found: dict[Parallel, Compiled] = {}
        self.errors: dict[Parallel, float] = {}
        self.effort = 0

    @property
    def ranked(self) -> list[Compiled]:
        return sorted(self.found.values(), key=lambda compiled: compiled.rank)

    @uncollected()
    def explore(self) -> None:
        left = {layout: guesses for layout in self.layouts() if (guesses := list(self.guesses(layout)))}
        count, refusals, attempts = len(left), [], Counter[Parallel]()
        while left and self.effort < EFFORT * (2 if self.found and self.ranked[0].overflow else 1):
            layout, guess = self.likeliest(left)
            others = left.pop(layout)
            _log.info("%d of %d layouts tried; now %s", len(attempts), count, guess.decisions.parallel)
            attempts[layout] += 1
            try:
                found = self.keep(self.timed(guess.decisions))
            except Error as error:  # the program refuses this layout
                refusals.append(error)
                self.effort += EFFORT // 20
                continue
            self.errors[layout], best = found.memory.peak.total - guess.memory, self.ranked[0]
            if attempts[layout] < ATTEMPTS and (found.overflow or found.timing.total < 1.1 * best.timing.total):
                left[layout] = [other for other in others if self.may_improve(other, guess, found)]
            left = {key: kept for key, all_ in left.items() if (kept := [g for g in all_ if (0, g.bound) < best.rank])}
        if not self.found:
            raise refusals[0] if refusals else Error(f"no layout of {self.devices:,} devices divides this program")
        self.keep(self.refined(self.ranked[0]))

    def layouts(self) -> Iterator[Parallel]:
        sketch, counts = self.sketch, divisors(self.devices)

        def sizes(key: str, usual: list[int]) -> list[int]:
            return [size] if (size := self.given.get(key)) else usual

        heads, experts = ([n for n in counts if whole % n == 0] for whole in (sketch.heads or 1, sketch.experts))
        contexts = [n for n in counts if n == 1 or (sketch.length % n == 0 and sketch.length // n >= LEAST_CONTEXT)]
        stages = [n for n in counts if n <= max(sketch.layers, 1)]
        for tp, cp, pp, ep in product(*map(sizes, ("tp", "cp", "pp", "ep"), (heads, contexts, stages, experts))):
            dp, rest = divmod(self.devices, tp * cp * pp)
            shards = [n for n in divisors(dp) if n in (1, dp) or n * tp * cp in (ep, sketch.hardware.levels[0].devices)]
            for fsdp in sizes("fsdp", shards) if dp and not rest else ():
                if dp % fsdp == 0 and (layout := Parallel(tp, cp, pp, 1, ep, fsdp, None, dp)).nests:
                    yield layout

    def guesses(self, layout: Parallel) -> Iterator[Guess]:
        rows, rest = divmod(self.program.batch, layout.dp)
        most = self.sketch.layers // layout.pp if layout.pp > 1 else 1
        # Of those with equally many layers in a virtual stage, the fewest have the least padding.
        fewest = {ceil_div(self.sketch.layers, layout.pp * n) for n in range(1, most + 1)}
        virtuals = sorted(fewest | {1}) if most > 1 else [1]
        sizes = [n for n in divisors(rows) if not rest and self.given.get("mbs") in (None, n)]
        return self.sketch.guesses(layout, [vp] if (vp := self.given.get("vp")) else virtuals, sizes)

    def likeliest(self, guesses: Mapping[Parallel, list[Guess]]) -> tuple[Parallel, Guess]:
        """Each compiled plan shows how far off the guess at its memory was, and the next choice allows for that."""
        usual = median(self.errors.values()) if self.errors else 0

        def rank(pair: tuple[Parallel, Guess]) -> tuple[float, float]:
            return self.overflow(pair[1].memory + self.errors.get(pair[0], usual)), pair[1].seconds

        return min(((layout, guess) for layout in guesses for guess in guesses[layout]), key=rank)

    def overflow(self, memory: float) -> float:
        return max(memory - (self.target.limit or math.inf), 0)

    def may_improve(self, other: Guess, tried: Guess, found: Compiled) -> bool:
        """Whether another guess for the same layout would fit better, or fit and be faster."""
        overflow = self.overflow(found.memory.peak.total + other.memory - tried.memory)
        return (overflow, other.seconds) < (found.overflow, 0.98 * tried.seconds)

    def timed(self, decisions: Decisions) -> Compiled:
        found = self.compiled(decisions._replace(minimises_time=True, exchanges=True))
        self.effort += len(found.plan.sites.all) * max(sum(size > 1 for size in found.final.mesh.shape), 1) ** 2
        return found

    def keep(self, found: Compiled) -> Compiled:
        assert found.decisions.parallel
        layout = found.decisions.parallel._replace(vp=1, mbs=None)
        self.found[layout] = min(self.found.get(layout, found), found, key=lambda compiled: compiled.rank)
        return found

    def refined(self, best: Compiled) -> Compiled:
        has_bubble = any(schedule.bubble >= LEAST_BUBBLE for schedule in schedules(best.elaborated).values())
        if has_bubble and self.sketch.trains and not (best.needs_gpipe or best.overflow):
            return self.timed(best.decisions._replace(order="zero_bubble"))
        return best
