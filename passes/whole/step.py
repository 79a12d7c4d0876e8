"""From a program with pipelines and gradients to plain loops: the order of the passes on whole tensors."""

from typing import NamedTuple

from spmdpart.base import Error
from spmdpart.ir import Graph, Node, Schedule, walk
from spmdpart.ir.ops import Grad, Scan
from spmdpart.ir.verify import verified
from spmdpart.passes.whole.batch_statistics import batched_inputs
from spmdpart.passes.whole.differentiate import differentiate
from spmdpart.passes.whole.microbatch import main_carry, microbatches
from spmdpart.passes.whole.microbatch_loop import loop_over_microbatches
from spmdpart.passes.whole.pipeline import check_body, expand_pipelines, schedules
from spmdpart.passes.whole.precision import choose_precisely
from spmdpart.passes.whole.timetable import run_by_timetable


class Step(NamedTuple):
    """`needs_gpipe` says why a pipeline's backward pass waits for all of its forward pass, if it must."""

    graph: Graph
    needs_gpipe: Error | None = None


def scheduled(graph: Graph, count: int, rows: int) -> Step:
    """Without a pipeline, a batch of `rows` runs in `count` microbatches."""
    graph, obstacle = choose_precisely(graph), None
    pipelines = schedules(graph)
    if pipelines and any(isinstance(node.op, Grad) for node, _ in walk(graph.nodes)):
        try:
            return Step(_with_early_backward(graph, pipelines))
        except Error as error:
            obstacle = error
    if count > 1 and not pipelines:
        first = batched_inputs(graph.inputs)[0].value
        try:
            graph = verified(loop_over_microbatches(graph, first, 0, count)) if first.shape[0] == rows else graph
        except Error as error:
            raise Error(error.message, error.span, notes=error.notes, help="leave mbs out") from None
    return Step(differentiate(verified(expand_pipelines(graph))), obstacle)


def _with_early_backward(graph: Graph, pipelines: dict[Node, Schedule]) -> Graph:
    (loop, schedule), *others = pipelines.items()
    assert isinstance(loop.op, Scan) and loop.op.pipeline
    scan, pipeline = loop.op, loop.op.pipeline
    if pipeline.order == "gpipe" or pipeline.microbatches == 1:
        raise Error("the loop asks for it" if pipeline.microbatches > 1 else "there is only one microbatch")
    if others or loop not in graph.nodes:
        raise Error("the program has several pipelines" if others else "the pipeline stands in a loop")
    check_body(scan, pipeline, graph.mesh)
    cut = microbatches(loop, scan, pipeline).dims
    start = main_carry(scan.body, (carry for carry in scan.body.carried if carry in cut))
    graph = verified(loop_over_microbatches(graph, start, cut[start], pipeline.microbatches))
    return run_by_timetable(verified(differentiate(graph)), schedule)
