"""The best way to compile a program as the caller has laid it out."""

from spmdpart.compiler.compile import Compiled
from spmdpart.compiler.decisions import Decisions
from spmdpart.compiler.parallel_search import ParallelSearch
from spmdpart.compiler.program import Program
from spmdpart.compiler.search import Search
from spmdpart.ir import Graph
from spmdpart.machine import Target
from spmdpart.passes.whole.layer_pipeline import layer_loops


def best(program: Program | Graph, target: Target) -> Compiled:
    program = program if isinstance(program, Program) else Program(program)
    parallel = program.parallel
    if not (parallel and target.hardware and program.batch % parallel.dp == 0 and layer_loops(program.graph)):
        return Search(program, target).best(Decisions(parallel=parallel))
    search = ParallelSearch(program, target, parallel.devices, parallel._asdict())
    search.explore()
    return search.or_fewest_bytes(search.ranked[0])
