"""Leaving a loop's stacks where they are. XLA copies each slice that a loop reads, and each that it writes back."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from spmdpart.ir import I32, Block, Graph, Node, Scope, TensorType, Value, walk
from spmdpart.ir.ops import AddAt, Cast, Iota, Pick, Reshape, Scan, Scatter
from spmdpart.passes.prune import prune


def work_in_place(graph: Graph, picked: Collection[Value] = ()) -> Graph:
    """Read experts and caches straight from their stacks, and write a cache's new entries straight into its stack.

    scan(cache): cache = scatter(cache, new); attention(q, cache)
      ->  scan carrying caches: caches = scatter(caches, new, layer); attention(q, Entry(caches, layer))

    So decoding reads only the chosen experts and the keys that it can see, and writes one token. Loops also read the
    `picked` stacks by position, where a CPU would convert one of 16 bits whole before slicing it.
    """
    if not any(isinstance(node.op, Scan) for node in graph.nodes):
        return graph
    return prune(replace(graph, nodes=_rewritten(graph.nodes, {port.value for port in graph.outputs}, set(picked))))


def _rewritten(nodes: Sequence[Node], results: Collection[Value], picked: set[Value]) -> tuple[Node, ...]:
    scope, rewritten, absorbed = Scope(nodes, results), list[Node](), set[Node]()
    for node in nodes:
        if isinstance(node.op, Scan):
            loop = _InPlace(node, node.op, picked)
            absorbed.update(loop.accumulate(scope))
            rewritten += loop.rewritten()
        elif node not in absorbed:
            rewritten.append(node)
    return tuple(rewritten)


class _InPlace:
    """A loop taken apart. Each of its operands and results is paired with the value that stands for it in the body."""

    def __init__(self, node: Node, scan: Scan, picked: set[Value]) -> None:
        operands, results = list(zip(node.inputs, scan.body.inputs)), list(zip(node.outputs, scan.body.outputs))
        self.starts, self.slices = operands[: scan.carries], operands[scan.carries :]
        self.ends, self.stacks = results[: scan.carries], results[scan.carries :]
        self.origin, self.scan, self.trip = node.origin, scan, Value(TensorType(I32, ()), "layer")
        self.picked = picked | {entry for stack, entry in self.slices if stack in picked}
        self.nodes = list(_rewritten(scan.body.nodes, scan.body.outputs, self.picked))
        # Who reads each value, and as which operand. A loop that hands it out reads it as none.
        self.readers: dict[Value, list[tuple[Node, str | None]]] = {value: [(node, None)] for _, value in results}
        for inner, _ in walk(self.nodes):
            values = inner.inputs + (inner.op.block.outputs if inner.op.block else ())
            for value, name in zip_longest(values, inner.op.operands):
                self.readers.setdefault(value, []).append((inner, name))

    def accumulate(self, scope: Scope) -> Iterator[Node]:
        """A stack that is only added to an earlier total is never made. Gives the nodes that the loop takes over."""
        for stack, entry in list(self.stacks):
            user = scope.only_user(stack)
            cast = user if user and isinstance(user.op, Cast) else None
            term = cast.outputs[0] if cast else stack
            add = scope.only_user(term)
            if not (add and add.op.signs == (1, 1) and add.inputs[1] is term and add.inputs[0].type == term.type):
                continue
            if (total := add.inputs[0]) in scope.producers:
                continue
            before, after = Value(total.type), Value(total.type, total.name)
            wide = Value(TensorType(total.dtype, entry.shape)) if cast else entry
            self.stacks.remove((stack, entry))
            self.starts.append((total, before))
            self.ends.append((add.outputs[0], after))
            self.nodes += [replace(cast, inputs=(entry,), outputs=(wide,))] if cast else []
            self.nodes.append(Node(AddAt(), (before, wide, self.trip), (after,), add.origin))
            yield from filter(None, [cast, add])

    def rewritten(self) -> list[Node]:
        """The trips' numbers, and the loop."""
        for stack, entry in list(self.slices):
            match self.readers.get(entry):
                case [(Node(op=Scatter() as op) as write, "table")] if write.outputs[0] in dict(self.stacks).values():
                    self.carry_stack(stack, entry, write, op)
                case _ if entry in self.picked or (entry.rank and self.is_read_in_windows(entry)):
                    self.slices.remove((stack, entry))
                    self.nodes.insert(0, self.pick(stack, entry))
        for position, node in enumerate(self.nodes):
            if isinstance(node.op, Pick) and node.outputs[0].rank and self.is_read_in_windows(node.outputs[0]):
                self.nodes[position] = node.with_op(deferred=True)
        trips = Value(TensorType(I32, (self.scan.length,)))
        operands, inputs = zip(*self.starts, *self.slices, (trips, self.trip))
        results, outputs = zip(*self.ends, *self.stacks)
        loop = replace(self.scan, body=Block(inputs, tuple(self.nodes), outputs, len(self.starts)))
        return [Node(Iota(trips.shape, 0), (), (trips,), self.origin), Node(loop, operands, results, self.origin)]

    def is_read_in_windows(self, value: Value) -> bool:
        return all(name in node.op.windowed for node, name in self.readers.get(value, ()))

    def pick(self, stack: Value, entry: Value) -> Node:
        is_deferred = bool(entry.rank) and self.is_read_in_windows(entry)
        return Node(Pick(is_deferred), (stack, self.trip), (entry,), self.origin)

    def carry_stack(self, stack: Value, entry: Value, write: Node, op: Scatter) -> None:
        """Where the loop read an entry and stacked it again, it carries the whole stack and writes into that."""
        (_, updates, *indices), (new_entry,) = write.inputs, write.outputs
        result = next(outer for outer, inner in self.stacks if inner is new_entry)
        before, after = Value(stack.type, entry.name), Value(stack.type, entry.name)
        self.slices.remove((stack, entry))
        self.stacks.remove((result, new_entry))
        self.starts.append((stack, before))
        self.ends.append((result, after))
        if not any(inner is new_entry for _, inner in self.ends + self.stacks):
            del self.readers[new_entry][0]  # the loop no longer hands it out
        layer, position = Value(TensorType(I32, (1,) * updates.rank), self.trip.name), self.nodes.index(write)
        self.nodes[position : position + 1] = (
            Node(Reshape(layer.shape), (self.trip,), (layer,), self.origin),
            Node(replace(op, dims=(None, *op.dims)), (before, updates, layer, *indices), (after,), write.origin),
            self.pick(after, new_entry),
        )
