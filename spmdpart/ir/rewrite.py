"""Copying a graph node by node, which is how most passes build their result."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from spmdpart.ir.builder import Builder
from spmdpart.ir.graph import Graph, Node, Origin, Value
from spmdpart.ir.ops.control import Scan
from spmdpart.ir.scopes import Loop


class Rewriter:
    """Maps old values to new ones; a value that it has not bound stands for itself. Passes override `rewrite`."""

    def __init__(self, b: Builder | None = None, outer: Callable[[Value], Value] = lambda value: value) -> None:
        self.b, self.outer = b or Builder(), outer
        self.bound: dict[Value, Value] = {}
        self.loops: list[Loop] = []  # those that are open, outermost first
        self.kept: dict[Hashable, Value] = {}  # new values for use at the end, which each loop around them stacks

    def __call__(self, value: Value) -> Value:
        return self.bound.get(value) or self.outer(value)

    def bind(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        for source, target in zip(old, new):
            self.bound[source] = target
            self.b.ascribe(target, source)

    def origin(self, node: Node) -> Origin:
        return node.origin

    def visit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            with self.b.at(self.origin(node)):
                self.bind(node.outputs, self.rewrite(node))

    def rewrite(self, node: Node) -> Sequence[Value]:
        if isinstance(node.op, Scan):
            return self.copy_loop(node, node.op)
        return self.b.add(node.op, *map(self, node.inputs))

    def copy_loop(self, node: Node, scan: Scan) -> list[Value]:
        outside = set(self.kept)
        loop = self.copy_body(node, scan)
        inside = {key: value for key, value in self.kept.items() if key not in outside}
        results = self.close_loop(loop, scan, list(inside.values()))
        self.kept.update(zip(inside, results[len(node.outputs) :]))
        return results

    def this_trip(self, stack: Value, like: Value) -> Value:
        """Of a value that the open loops have stacked, the entry that has the shape of `like`."""
        for loop in self.loops[: stack.rank - like.rank]:
            stack = loop.slice(stack)
        return stack

    def copy_body(self, node: Node, scan: Scan) -> Loop:
        loop, operands = Loop(self.b, scan.length), list(map(self, node.inputs))
        count = scan.carries
        self.bind(scan.body.inputs, [*map(loop.carry, operands[:count]), *map(loop.slice, operands[count:])])
        self.loops.append(loop)
        self.visit(scan.body.nodes)
        self.loops.pop()
        return loop

    def close_loop(self, loop: Loop, scan: Scan, also_stacked: Sequence[Value] = ()) -> list[Value]:
        ends = [*map(self, scan.body.outputs), *also_stacked]
        carried, stacked = loop.close(ends[: scan.carries], ends[scan.carries :], **scan.options)
        return [*carried, *stacked]

    def run(self, graph: Graph) -> Graph:
        self.visit(graph.nodes)
        return self.finished(graph)

    def finished(self, graph: Graph) -> Graph:
        outputs = tuple(replace(port, value=self(port.value)) for port in graph.outputs)
        names = {name: self(value) for name, value in graph.names.items()}
        return Graph(graph.mesh, graph.inputs, self.b.nodes, outputs, names)
