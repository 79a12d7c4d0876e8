"""Pipelines: a loop over layers becomes a loop over ticks, in which stages hand microbatches on to each other.

This is the forward pass, wherever it stands. Its gradient runs the same ticks in reverse, which is GPipe's order.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from spmdpart.base import Error
from spmdpart.ir import BOOL, F16, F32, Builder, Loop, Mesh, Rewriter, Schedule
from spmdpart.ir.graph import Graph, Node, Origin, Value, edited, walk
from spmdpart.ir.ops import AddAt, EnterStage, GateGradient, Grad, Handoff, LeaveStage, Pick, Pipeline, Scan, Shard
from spmdpart.ir.ops.routing import Routed
from spmdpart.ir.reasons import NextStage
from spmdpart.passes.prune import prune
from spmdpart.passes.whole.interleave import Interleaver, mark_interleaved
from spmdpart.passes.whole.microbatch import FromTotals, Microbatches, microbatches


def schedules(graph: Graph) -> dict[Node, Schedule]:
    """The loops that become pipelines. With a single stage, a loop stays as it is."""
    return {
        node: Schedule(node.op.length, stages, pipeline.microbatches, pipeline.virtual)
        for node, _ in walk(graph.nodes)
        if isinstance(node.op, Scan) and (pipeline := node.op.pipeline)
        if (stages := graph.mesh.size([pipeline.axis])) > 1
    }


def without_pipelines(graph: Graph) -> Graph:
    return replace(graph, nodes=edited(graph.nodes, lambda n: n.with_op(pipeline=None) if n.op.block else n))


def expand_pipelines(graph: Graph) -> Graph:
    """Rewrite each pipelined loop with ordinary ops, which are then differentiated and planned like any others.

    for layer: h, loss = f(h, w[layer]), loss + g(sum(h))
      ->  for tick: for layer of this stage: h = f(h, w[layer]); sums[layer] += sum(h); hand h on
          for layer: loss += g(sums[layer])
    """
    found = schedules(graph)
    if not found and not any(port.interleaving for port in graph.inputs + graph.outputs):
        return graph
    return prune(_Expander(graph, found).run(mark_interleaved(graph, found)))


class _Expander(Interleaver):
    def __init__(self, graph: Graph, found: dict[Node, Schedule]) -> None:
        super().__init__()
        self.mesh, self.found = graph.mesh, found

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node not in self.found:
            return super().rewrite(node)
        scan = node.op
        assert isinstance(scan, Scan) and scan.pipeline
        check_body(scan, scan.pipeline, self.mesh)
        batch = microbatches(node, scan, scan.pipeline)
        finals, stacks = _Ticks(self, node, scan, scan.pipeline.axis, self.found[node], batch).build()
        epilogue = FromTotals(self.b, self, {value: stacks[value] for value in batch.sums})
        rest = epilogue.copy_loop(node, replace(scan, pipeline=None))
        carried, stacked = scan.body.outputs[: scan.carries], scan.body.outputs[scan.carries :]
        staged = [*map(finals.get, carried), *map(stacks.get, stacked)]
        return [own or other for own, other in zip(staged, rest)]


def check_body(scan: Scan, pipeline: Pipeline, mesh: Mesh) -> None:
    for node, _ in walk(scan.body.nodes):
        if isinstance(node.op, Scan) and node.op.pipeline and mesh.size([node.op.pipeline.axis]) > 1:
            fix = "use virtual= on the outer one"
            raise Error("a pipeline cannot stand inside another", node.origin.span, help=fix)
        if isinstance(node.op, Grad):
            raise Error("grad cannot stand inside a pipeline", node.origin.span, help="take it after the loop")
        if isinstance(node.op, Shard) and any(pipeline.axis in (axes or ()) for axes in node.op.pin):
            message = f"{pipeline.axis} holds the pipeline's stages, so it cannot also split a tensor in its body"
            raise Error(message, node.origin.span, help="use another axis here")


class OnStage(Rewriter):
    """Copies nodes to where each stage holds its own values.

    An idle stage routes no tokens. Its rows of zeros would all choose the same experts, and take many rounds.
    """

    def __init__(self, b: Builder, axis: str, is_busy: Value, outer: Callable[[Value], Value] = lambda x: x) -> None:
        super().__init__(b, outer)
        self.axis, self.is_busy = axis, is_busy

    def origin(self, node: Node) -> Origin:
        return node.origin._replace(manual=(self.axis,))

    def rewrite(self, node: Node) -> Sequence[Value]:
        if not isinstance(node.op, Routed) or node.op.capacity:
            return super().rewrite(node)
        operands = {name: self(x) for name, x in node.operands.items()}
        return self.b.add(node.op, *(operands | {"slots": self.b.where(self.is_busy, operands["slots"], -1)}).values())


class _Layer(OnStage):
    """The body at the size of a microbatch."""

    def __init__(self, b: Builder, axis: str, is_busy: Value, batch: Microbatches) -> None:
        super().__init__(b, axis, is_busy)
        self.batch = batch

    def rewrite(self, node: Node) -> Sequence[Value]:
        return super().rewrite(self.batch.resized(node))


class _Ticks:
    """Builds one pipeline. Every stage runs every tick, and what an idle one computes is masked out."""

    def __init__(
        self, outer: _Expander, node: Node, scan: Scan, axis: str, schedule: Schedule, batch: Microbatches
    ) -> None:
        self.b, self.outer, self.scan = outer.b, outer, scan
        self.axis, self.schedule, self.batch = axis, schedule, batch
        self.operands = dict(zip(scan.body.inputs, map(outer, node.inputs))) | {v: outer(v) for v in scan.body.captured}
        self.starts, self.ends = scan.body.inputs[: scan.carries], scan.body.outputs[: scan.carries]
        self.outside, self.inside = node.origin, node.origin._replace(manual=(axis,))

    def build(self) -> tuple[dict[Value, Value], dict[Value, Value]]:
        """The last value of each carry that is cut, and the stack of each state that is cut and of each sum."""
        b, schedule, dims = self.b, self.schedule, self.batch.dims
        finals = list(dict.fromkeys(end for end in self.ends if end in dims))
        entries = self.scan.body.outputs[len(self.ends) :]
        stacks = list(dict.fromkeys([*self.batch.sums, *(v for v in entries if v in dims)]))
        with b.at(self.inside):
            totals = self.loop_over_ticks(finals, stacks)
            totals = [b.one(LeaveStage(self.pin(total.rank), schedule.stages), total) for total in totals]
        lasts, results = {}, {}
        for end, total in zip(finals, totals):  # zeros but on the last stage
            lasts[end] = self.batch.join(b, b.reduce("max" if end.dtype is BOOL else "sum", total, [0]), dims[end])
        for value, total in zip(stacks, totals[len(finals) :]):
            if value in dims:  # [stage, microbatch * virtual, layer, ...]
                total = b.reshape(total, (schedule.stages, schedule.microbatches, schedule.virtual, *total.shape[2:]))
                total = self.batch.join(b, b.transpose(total, [1, 0, *range(2, total.rank)]), dims[value] + 3)
            by_stage = b.reshape(total, (schedule.padded_layers, *value.shape))
            results[value] = self.outer.in_layer_order(b.cast(by_stage, value.dtype), schedule)
        return lasts, results

    def loop_over_ticks(self, finals: list[Value], stacks: list[Value]) -> Sequence[Value]:
        b, schedule, batch = self.b, self.schedule, self.batch
        count, virtuals = schedule.microbatches, schedule.virtual
        stage = self.enter(b.positions((schedule.stages,), 0))
        loop = Loop(b, schedule.ticks)
        microbatch, virtual = schedule.task("forward", schedule.step("forward", loop.index, stage, b.apply), b.apply)
        is_busy = b.apply("and", b.apply("ge", microbatch, 0), b.apply("lt", microbatch, count))
        microbatch = b.apply("minimum", b.apply("maximum", microbatch, 0), count - 1)
        both = b.apply("add", b.mul(microbatch, virtuals), virtual)
        place = b.apply("add", b.mul(virtual, schedule.stages), stage)  # of this virtual stage among all

        fresh = {value: self.for_tick(value, microbatch) for value in (*self.starts, *self.scan.body.captured)}
        is_first = b.apply("eq", place, 0)
        carried = [b.where(is_first, fresh[start], loop.carry(b.zeros_like(fresh[start]))) for start in self.starts]
        slices = self.scan.body.inputs[len(self.starts) :]
        fresh |= {
            value: b.one(Pick(), self.by_virtual_stage(value), both if value in batch.dims else virtual)
            for value in slices
        }
        ends, stacked = self.loop_over_layers(fresh, carried, stacks, is_busy, place)

        def collect(entry: Value, entries: int, index: Value) -> Value:
            return b.one(AddAt(), loop.carry(b.constant(0, entry.dtype, (entries, *entry.shape))), entry, index)

        is_last = b.apply("and", is_busy, b.apply("eq", place, schedule.stages * virtuals - 1))
        totals = [collect(b.where(is_last, ends[self.ends.index(end)], 0), count, microbatch) for end in finals]
        for value, stack in zip(stacks, stacked):
            is_cut = value in batch.dims
            totals.append(collect(stack, count * virtuals, both) if is_cut else collect(stack, virtuals, virtual))
        handed = []
        for start, end in zip(self.starts, ends):
            with b.at(self.inside._replace(reason=NextStage(start.name))):
                handed.append(b.one(Handoff(self.axis, 1, wrap=virtuals > 1), end))
        return loop.close([*handed, *totals])[0][len(handed) :]

    def loop_over_layers(
        self, given: dict[Value, Value], carried: list[Value], stacks: list[Value], is_busy: Value, place: Value
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        """One virtual stage. A layer that only pads the count leaves the carries as they are."""
        b, schedule, body = self.b, self.schedule, self.scan.body
        loop = Loop(b, schedule.stage_layers)
        is_real = b.apply("lt", b.apply("add", b.mul(place, schedule.stage_layers), loop.index), schedule.layers)
        is_padded = schedule.padded_layers > schedule.layers
        counts = b.apply("and", is_busy, is_real) if is_padded else is_busy
        starts, layer = list(map(loop.carry, carried)), _Layer(b, self.axis, counts, self.batch)
        operands = [
            *starts,
            *(loop.slice(given[v]) for v in body.inputs[len(starts) :]),
            *(given[v] for v in body.captured),
        ]
        gate = GateGradient()
        gated = [b.one(gate, x, counts) if x.dtype.is_float and b.constant_of(x) is None else x for x in operands]
        values = body.inputs + body.captured
        layer.bind(values, [b.cast(x, value.dtype) for x, value in zip(gated, values)])
        layer.visit(body.nodes)
        ends = [
            b.where(is_real, layer(end), start) if is_padded else layer(end) for start, end in zip(starts, self.ends)
        ]
        entries = [b.unrounded(layer(value)) if value in self.batch.sums else layer(value) for value in stacks]
        return loop.close(
            ends, [b.where(counts, entry, 0) for entry in entries], remat=self.scan.remat, keeps=self.scan.keeps
        )

    def pin(self, rank: int) -> tuple[tuple[str, ...] | None, ...]:
        return (self.axis,), *[None] * rank

    def enter(self, x: Value) -> Value:
        with self.b.at(self.inside):
            return self.b.one(EnterStage(self.pin(x.rank - 1)), x)

    def shared(self, value: Value, x: Value) -> Value:
        """What all microbatches read in f16 comes in f32, so that no one's part of its gradient can overflow."""
        is_shared = value not in self.batch.dims and value not in self.starts
        return self.b.cast(x, F32) if is_shared and x.dtype is F16 else x

    def for_tick(self, value: Value, microbatch: Value) -> Value:
        """A value that every stage has, or this tick's microbatch of it. Its gradient is the sum of the stages'."""
        b, x = self.b, self.operands[value]
        if (number := b.constant_of(x)) is not None:
            return b.constant(number, x.dtype, self.batch.shape(value))
        with b.at(self.outside):
            x = self.batch.cut(b, x, self.batch.dims[value]) if value in self.batch.dims else self.shared(value, x)
            x = self.enter(b.broadcast(x, (self.schedule.stages, *x.shape))) if x.dtype.is_float else x
        return b.one(Pick(), x, microbatch) if value in self.batch.dims else x

    def by_virtual_stage(self, value: Value) -> Value:
        """This stage's layers of a stack as [virtual, layer, ...], or [microbatch * virtual, layer, ...] if cut."""
        b, schedule = self.b, self.schedule
        with b.at(self.outside):
            x = self.shared(value, self.outer.in_stage_order(self.operands[value], schedule))
            x = self.enter(b.reshape(x, (schedule.stages, schedule.virtual, schedule.stage_layers, *value.shape)))
        if value not in self.batch.dims:
            return x
        x = self.batch.cut(b, x, self.batch.dims[value] + 2)
        return b.reshape(x, (schedule.microbatches * schedule.virtual, *x.shape[2:]))
