"""The search over layouts in Megatron's words: guess at all of them, and compile the likeliest."""

import logging
from collections.abc import Iterator, Mapping
from itertools import product

from spmdpart.base import Error, uncollected
from spmdpart.compiler.compile import Compiled
from spmdpart.compiler.decisions import Decisions
from spmdpart.compiler.parallel import Parallel
from spmdpart.compiler.program import Program
from spmdpart.compiler.search import LayoutSearch
from spmdpart.compiler.sketch import Guess, Sketch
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
        self.effort = 0

    @property
    def ranked(self) -> list[Compiled]:
        return sorted(self.found.values(), key=lambda compiled: compiled.rank)

    @uncollected()
    def explore(self) -> None:
        guessed = (sorted(self.guesses(layout), key=lambda guess: guess[:2]) for layout in self.layouts())
        layouts, refusals = sorted(filter(None, guessed), key=lambda guesses: guesses[0][:2]), []
        for guesses in layouts:
            best = self.ranked[0] if self.found else None
            if self.effort >= EFFORT * (2 if best and best.overflow else 1):
                break
            if not best or best.rank > (0, guesses[0].bound):
                _log.info("layout %d of %d (%s)", len(self.found) + 1, len(layouts), guesses[0].decisions.parallel)
                try:
                    self.fit(guesses)
                except Error as error:  # the program refuses this layout
                    refusals.append(error)
                    self.effort += EFFORT // 20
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
        virtuals = (
            sorted({-(-self.sketch.layers // (layout.pp * n)) for n in range(1, most + 1)} | {1}) if most > 1 else [1]
        )
        sizes = [n for n in divisors(rows) if not rest and self.given.get("mbs") in (None, n)]
        return self.sketch.guesses(layout, [vp] if (vp := self.given.get("vp")) else virtuals, sizes)

    def fit(self, guesses: list[Guess]) -> None:
        """Each attempt shows how far off the guess at memory was, and the next allows for that."""
        limit, error, best, tried = self.target.limit, 0.0, None, set[Decisions]()
        for _ in range(ATTEMPTS):
            guess = min(guesses, key=lambda g: (max(g.memory + error - limit, 0) if limit else 0, g.seconds))
            if guess.decisions in tried or (best and not best[1].overflow and guess.seconds > 0.98 * best[0].seconds):
                return
            tried.add(guess.decisions)
            found = self.keep(self.timed(guess.decisions))
            best = min(filter(None, [best, (guess, found)]), key=lambda pair: pair[1].rank)
            error = found.memory.peak.total - guess.memory
            if not found.overflow and found.timing.total > 1.1 * self.ranked[0].timing.total:
                return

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
