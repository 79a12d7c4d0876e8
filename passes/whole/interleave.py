"""Stacks of layers in the order of a pipeline's stages.

With virtual stages a device holds layers that are not neighbours, and a layout can give it only one stretch of a
dimension. So a param or state that such a pipeline reads is stored stage by stage, and no weight moves in a step.
"""

from collections.abc import Sequence
from dataclasses import replace

from spmdpart.ir import Graph, Node, Port, Rewriter, Schedule, Value
from spmdpart.ir.ops import Cast, Grad, GradientOf, Restack, Scan
from spmdpart.ir.ops.control import Working


def mark_interleaved(graph: Graph, pipelines: dict[Node, Schedule]) -> Graph:
    """Mark the ports whose layers a pipeline reorders or pads, unless they are laid out against it."""
    marked: dict[str, Port] = {}
    for node, schedule in pipelines.items():
        assert isinstance(node.op, Scan) and node.op.pipeline
        stages = (node.op.pipeline.axis,)
        for port in graph.inputs:
            if schedule.is_reordered and port.kind != "input" and port.value in node.inputs[node.op.carries :]:
                first, *rest = port.pin or (None,) * port.type.rank
                if first in (None, stages) and not any(stages[0] in (axes or ()) for axes in rest):
                    marked.setdefault(port.name, replace(port, pin=(stages, *rest), interleaving=schedule))

    def output(port: Port) -> Port:
        twin = marked.get(port.follows or port.name) if port.follows or port.kind == "state" else None
        return replace(port, pin=twin.pin, interleaving=twin.interleaving) if twin else port

    inputs = tuple(marked.get(port.name, port) for port in graph.inputs)
    return replace(graph, inputs=inputs, outputs=tuple(map(output, graph.outputs)))


class Interleaver(Rewriter):
    """Gives marked ports their stored form. A stack that came in stage order is never put back into it."""

    def __init__(self) -> None:
        super().__init__()
        self.stored: dict[Value, tuple[Value, Schedule]] = {}

    def run(self, graph: Graph) -> Graph:
        inputs = list(graph.inputs)
        for position, port in enumerate(graph.inputs):
            if port.interleaving:
                inputs[position] = replace(port, value=Value(port.stored_type, port.name))
                self.bind([port.value], [self.in_layer_order(inputs[position].value, port.interleaving)])
        result = super().run(graph)
        outputs = [
            replace(p, value=self.in_stage_order(p.value, p.interleaving)) if p.interleaving else p
            for p in result.outputs
        ]
        return replace(result, inputs=tuple(inputs), nodes=self.b.nodes, outputs=tuple(outputs))

    def rewrite(self, node: Node) -> Sequence[Value]:
        if isinstance(node.op, Restack):
            restack = self.in_stage_order if node.op.by_stage else self.in_layer_order
            return [restack(self(node.inputs[0]), node.op.schedule)]
        if isinstance(node.op, Grad):
            return [self.gradient(*map(self, node.inputs))]
        return super().rewrite(node) if node.op.block else self.copied(node, list(map(self, node.inputs)))

    def copied(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        """A cast or a marker works on a stack in the order in which it came."""
        if not (operands and operands[0] in self.stored and isinstance(node.op, Cast | Working | GradientOf)):
            return self.b.add(node.op, *operands)
        schedule = self.stored[operands[0]][1]
        stored = self.b.one(node.op, *(self.in_stage_order(x, schedule) for x in operands))
        return [self.in_layer_order(stored, schedule)]

    def gradient(self, loss: Value, target: Value) -> Value:
        if target not in self.stored:
            return self.b.one(Grad(), loss, target)
        stored, schedule = self.stored[target]
        return self.in_layer_order(self.b.one(Grad(), loss, stored), schedule)

    def in_stage_order(self, stack: Value, schedule: Schedule) -> Value:
        if stack in self.stored and self.stored[stack][1]._replace(microbatches=0) == schedule._replace(microbatches=0):
            return self.stored[stack][0]
        return self._swapped(self.b.pad(stack, 0, 0, schedule.padded_layers), schedule.virtual, schedule.stages)

    def in_layer_order(self, stored: Value, schedule: Schedule) -> Value:
        stack = self.b.slice(self._swapped(stored, schedule.stages, schedule.virtual), 0, range(schedule.layers))
        if schedule.is_reordered:
            self.stored[stack] = stored, schedule
        return stack

    def _swapped(self, x: Value, major: int, minor: int) -> Value:
        if 1 in (major, minor):
            return x
        parts = self.b.reshape(x, (major, minor, x.shape[0] // (major * minor), *x.shape[1:]))
        return self.b.reshape(self.b.transpose(parts, [1, 0, *range(2, parts.rank)]), x.shape)
