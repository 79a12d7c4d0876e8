"""Choosing the rewrites that pay."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from spmdpart.ir import Graph, Mesh, Node, Port, Scope, Value, closure
from spmdpart.machine import Target, Timeline, Timing, added, node_times, step_time
from spmdpart.passes.local.in_place import work_in_place
from spmdpart.passes.local.kernel_selection import select_kernels
from spmdpart.passes.local.overlap.change import Applier, Change, scopes
from spmdpart.passes.local.overlap.chunks import chunk_changes, rounds_in_chunks
from spmdpart.passes.local.overlap.merges import merge_changes
from spmdpart.passes.local.overlap.rings import ring_changes
from spmdpart.passes.local.pack import pack
from spmdpart.passes.prune import prune

# A rewrite must save this share of its nodes' time, since the model knows nothing of what smaller matmuls lose.
LEAST_GAIN = 0.03
# A ring for memory's sake can be slow, so it must free this share of what is too much.
LEAST_RELIEF = 1 / 16

# For a block, groups of changes. At most one of each group is taken.
Proposals = Callable[[Scope], Iterable[Sequence[Change]]]


def overlap(graph: Graph, target: Target) -> Graph:
    """With a memory limit, turn gathers that do not fit into rings. With hardware, hide what can be hidden."""
    if graph.mesh.devices == 1:
        return graph
    if target.limit and (crowded := _crowded(graph, target, target.limit)):
        graph = _changed(graph, lambda scope: ([ring] for ring, is_needed in ring_changes(scope, crowded) if is_needed))
    if not (hardware := target.hardware):
        return graph
    times = node_times(_as_run(graph, target), hardware)

    def adopt(changed: Graph, least_gain: float = 0) -> None:
        """A change that pays by itself can still delay what ran beside it."""
        nonlocal graph, times
        after = times if changed is graph else node_times(_as_run(changed, target), hardware)
        if added(after.values()).total < added(times.values()).total * (1 - least_gain):
            graph, times = changed, after

    for chunked in [] if hardware.cpu else list(rounds_in_chunks(graph)):
        adopt(chunked, LEAST_GAIN)
    for propose in (_hiding, merge_changes):
        adopt(_changed(graph, propose, partial(_fastest, graph.mesh, target, times)))
    return graph


def _as_run(graph: Graph, target: Target) -> Graph:
    return select_kernels(pack(graph), target.backend)


def _hiding(scope: Scope) -> Iterator[Sequence[Change]]:
    yield from chunk_changes(scope)
    yield from ([ring] for ring, _ in ring_changes(scope, ()))


def _crowded(graph: Graph, target: Target, limit: int) -> set[Value]:
    """The values that are held at a moment when memory is over the limit, and are large enough to matter."""
    timeline = Timeline(work_in_place(_as_run(graph, target)), target.optimizer_state)
    over = [index for index, moment in enumerate(timeline.moments) if moment.total > limit]
    large = (buffer for buffer in timeline.buffers if buffer.bytes >= LEAST_RELIEF * (timeline.peak.total - limit))
    return {buffer.value for buffer in large if any(buffer.first <= index <= buffer.last for index in over)}


def _changed(
    graph: Graph, propose: Proposals, choose: Callable[[Scope, list[Change]], list[Change]] | None = None
) -> Graph:
    chosen = []
    for scope in scopes(graph.nodes, {port.value for port in graph.outputs}):
        claimed: dict[Node, Sequence[Node]] = {}
        for group in propose(scope):
            free = [c for c in group if claimed.keys().isdisjoint(c.nodes) and scope.can_run_together(c.nodes, claimed)]
            for change in choose(scope, free) if free and choose else free:
                chosen.append(change)
                claimed |= dict.fromkeys(change.nodes, change.nodes)
    return prune(Applier(chosen).run(graph)) if chosen else graph


def _fastest(
    mesh: Mesh, target: Target, times: Mapping[Node, Timing], scope: Scope, changes: list[Change]
) -> list[Change]:
    """The best of `changes`, if it beats leaving their nodes alone. Those are timed as a program of their own."""
    nodes = dict.fromkeys([*changes[0].nodes, *changes[0].replaces])
    now = added([times[node] for node in nodes if node.transfers])
    if now.exposed <= LEAST_GAIN * now.communication:
        return []
    results = [value for value in scope.needed_beyond(nodes) if not value.packing]
    needed = closure(nodes, lambda node: (scope.producers[value] for value in node.inputs if value.packing))
    outputs = tuple(Port(str(number), "output", value, value.type) for number, value in enumerate(results))
    part = Graph(mesh, (), tuple(scope.ordered(needed)), outputs)
    assert target.hardware
    alone = step_time(_as_run(part, target), target.hardware)
    to_beat = alone.compute + alone.communication * now.exposed / now.communication  # other nodes hide the rest
    changed = (prune(Applier([change]).run(part)) for change in changes)
    seconds = [step_time(_as_run(graph, target), target.hardware).total for graph in changed]
    return [changes[seconds.index(min(seconds))]] if min(seconds) < to_beat * (1 - LEAST_GAIN) else []
