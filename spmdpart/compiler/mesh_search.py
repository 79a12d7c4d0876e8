"""The search over meshes and pipelines, which `plan` adds to the one over a single mesh's decisions."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations

from spmdpart.base import Error
from spmdpart.compiler.compile import Compiled, decided
from spmdpart.compiler.decisions import Decisions
from spmdpart.compiler.parallel import STAGE
from spmdpart.compiler.program import Program
from spmdpart.compiler.search import LayoutSearch
from spmdpart.ir import Graph, Mesh, Pin, walk
from spmdpart.ir.groups import prime_parts
from spmdpart.ir.ops import Scan, Shard
from spmdpart.machine import Target
from spmdpart.passes.whole.layer_pipeline import divisors, layer_loops
from spmdpart.passes.whole.pipeline import schedules

# The axes for a program that names none.
AXES = "data", "model"
# With more meshes than this, the search climbs from the simplest ones and does not try them all.
MOST_MESHES = 24

_log = logging.getLogger(__name__)


def mesh_rank(compiled: Compiled) -> tuple[int, float, int]:
    """Of two plans that are equally fast, the one with fewer axes comes first."""
    return compiled.overflow, float(f"{compiled.timing.total:.6g}"), sum(n > 1 for n in compiled.final.mesh.shape)


class MeshSearch(LayoutSearch):
    """The `kept` axes keep their sizes, and every annotation stays. A program without a mesh is given axes."""

    def __init__(self, program: Program, target: Target, devices: int, kept: Iterable[str], has_mesh: bool) -> None:
        super().__init__(program, target)
        graph, self.has_mesh = program.graph, has_mesh
        self.fixed = {axis: size for axis, size in graph.mesh.sizes.items() if axis in kept}
        self.spare, rest = divmod(devices, math.prod(self.fixed.values()))
        is_open = not has_mesh and (self.spare > 1 or not self.fixed)
        self.axes = (*(axis for axis in AXES if is_open and axis not in self.fixed), *graph.mesh.axes)
        self.free = [axis for axis in self.axes if axis not in self.fixed]
        if rest or (self.spare > 1 and not self.free):
            help = "leave some axes out of --mesh, and give the others sizes that divide the devices"
            raise Error(f"no mesh of {devices:,} devices has {Mesh.of(self.fixed)}", help=help)
        self.annotated = {axis for pin in _pins(graph) for axes in pin or () for axis in axes or ()}
        has_pipeline = any(isinstance(node.op, Scan) and node.op.pipeline for node, _ in walk(graph.nodes))
        self.may_pipeline = bool(layer_loops(graph)) and not has_pipeline and STAGE not in self.axes
        self.found: dict[object, Compiled | Error] = {}

    def explore(self) -> None:
        self.try_all(self.first_meshes())
        if not self.ranked:
            raise next(error for error in self.found.values() if isinstance(error, Error))
        settled = None
        while (mesh := (best := self.ranked[0]).final.mesh) != settled:
            self.found[self.key(mesh)] = min(best, self.fitted(best.decisions), self.overlapped(best), key=mesh_rank)
            self.try_all(self.neighbours(mesh))
            settled = mesh

    def overlapped(self, found: Compiled) -> Compiled:
        """The planner sees no overlap, so it plans again with collectives as cheap as they have turned out to be."""
        exposed = round(found.timing.exposed / (found.timing.communication or 1), 1)
        return self.tried(found.decisions._replace(exposed=max(exposed, 0.1))) if found.timing.hidden else found

    def first_meshes(self) -> list[Mesh]:
        """All of them if they are few, and else those with the spare devices on one axis. There can be millions."""
        meshes: dict[object, Mesh] = {}
        for sizes in _factorings(self.spare, len(self.free)):
            meshes.setdefault(self.key(mesh := self.mesh(sizes)), mesh)
            if len(meshes) > MOST_MESHES:
                return [self.mesh([self.spare if axis == only else 1 for axis in self.free]) for only in self.free]
        return sorted(meshes.values(), key=lambda mesh: sum(size > 1 for size in mesh.shape))

    @property
    def ranked(self) -> list[Compiled]:
        return sorted((found for found in self.found.values() if isinstance(found, Compiled)), key=mesh_rank)

    def mesh(self, free_sizes: Sequence[int], stages: int = 1) -> Mesh:
        sizes = self.fixed | dict(zip(self.free, free_sizes))
        return Mesh.of(({STAGE: stages} if stages > 1 else {}) | {axis: sizes[axis] for axis in self.axes})

    def key(self, mesh: Mesh) -> object:
        """Equal for meshes that differ only in the names of axes that nothing refers to."""
        named = self.annotated | ({STAGE} if self.may_pipeline else set())
        return tuple((axis in named and axis, size) for axis, size in mesh.sizes.items() if size > 1)

    def neighbours(self, mesh: Mesh) -> Iterator[Mesh]:
        """The meshes in which one prime factor has moved to another axis."""
        sizes = [*(mesh.sizes[axis] for axis in self.free), mesh.sizes.get(STAGE, 1) if self.may_pipeline else 1]
        for giver, taker in permutations(range(len(self.free) + self.may_pipeline), 2):
            for prime in sorted({part.size for part in prime_parts("", sizes[giver])}):
                moved = list(sizes)
                moved[giver], moved[taker] = sizes[giver] // prime, sizes[taker] * prime
                yield self.mesh(moved[:-1], moved[-1])

    def try_all(self, meshes: Iterable[Mesh]) -> None:
        for mesh in meshes:
            if self.key(mesh) not in self.found:
                _log.info("mesh %d (%s)", len(self.found) + 1, mesh)
                try:
                    self.found[self.key(mesh)] = self.fit(mesh)
                except Error as error:  # the program refuses this mesh, or its loop cannot be a pipeline
                    self.found[self.key(mesh)] = error

    def fit(self, mesh: Mesh) -> Compiled:
        """What made the best plan so far fit is tried first, and is searched afresh only if that could pay."""
        pipeline = None if mesh.axes == self.axes else STAGE
        given = Decisions(mesh, pipeline=pipeline, minimises_time=True, explores=True)
        if not self.ranked:
            return self.fitted(given)
        best = self.ranked[0]
        if pipeline and not _may_pay(decided(self.program, given), best):
            raise Error("a pipeline's bubble would cost more than it saves")
        given = given._replace(memory_price=best.decisions.memory_price)
        if best.overflow:
            most = self.all_recomputed(given).recomputed
            trial = self.tried(given._replace(recomputed=min(best.decisions.recomputed, most)))
            return trial if trial.overflow else self.fitted(given)
        trial = self.least_recomputed(given) if best.decisions.recomputed else self.tried(given)
        is_promising = trial.overflow and trial.timing.total < best.timing.total
        return self.fitted(given) if is_promising else trial


def _may_pay(pipelined: Graph, best: Compiled) -> bool:
    """A guess that spares compiling it: n stages save memory, and all but an n-th of the traffic, for their bubble."""
    if best.overflow or best.recomputed or schedules(best.elaborated):
        return True
    return any(
        best.timing.compute / (1 - schedule.bubble) + best.timing.exposed / schedule.stages < best.timing.total
        for schedule in schedules(pipelined).values()
    )


def _factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    """Each way to write `number` as `count` factors, the first of them largest first."""
    if count <= 1:
        yield (number,) * count
        return
    for rest in divisors(number):
        yield from ((number // rest, *others) for others in _factorings(rest, count - 1))


def _pins(graph: Graph) -> list[Pin | None]:
    shards = [node.op.pin for node, _ in walk(graph.nodes) if isinstance(node.op, Shard)]
    stages = [((op.pipeline.axis,),) for n, _ in walk(graph.nodes) if isinstance(op := n.op, Scan) and op.pipeline]
    return [*(port.pin for port in graph.inputs + graph.outputs), *shards, *stages]
