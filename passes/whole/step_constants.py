"""The constants of a step of several batches, taken from the program as it is elaborated for one large batch."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from spmdpart.ir import BOOL, I32, Graph, Node, Op, Rewriter, Value, closure, walk
from spmdpart.ir.op import PRODUCT, QUOTIENT
from spmdpart.ir.ops import Cast, Constant, Cumsum, Elementwise, Grad, Indexed, Iota, Scan
from spmdpart.passes.whole.batch_statistics import BatchStatistics, is_product, is_sum, summed_entries


def with_step_constants(graph: Graph, larger: Graph, count: int) -> tuple[Graph, set[Value]]:
    """Keep the shapes of `graph`, and take the constants of `larger`, whose batch is `count` times as large.

    sum(where(valid, e / 4, 0)), seen + 4  ->  sum(where(valid, e / 8, 0)), seen + 8

    A constant stays as it is where it meets a position in one batch or a sum over its pairs of rows, and where it leads
    to an index into the batch or to state that passes from batch to batch.

    Also gives the sums that have `count` times the terms in `larger`. If the graphs differ in more than their sizes and
    constants, nothing changes.
    """
    pairing = _Pairing(graph, larger)
    named = {**larger.names, **{port.name: port.value for port in larger.outputs}}
    if not pairing.match([(port.value, named[port.name]) for port in graph.outputs if port.name in named]):
        return graph, set()
    copier = _Copier(graph, pairing, count)
    copier.visit(graph.nodes)
    outputs = tuple(replace(port, value=copier.copy(port.value, named.get(port.name))) for port in graph.outputs)
    return Graph(graph.mesh, graph.inputs, copier.b.nodes, outputs), copier.grown


class _Pairing:
    """Each node's twins in the larger graph. It has several if equal constants merged them, as `B` and 4 may."""

    def __init__(self, graph: Graph, larger: Graph) -> None:
        self.producers = graph.producers | larger.producers
        self.twins: dict[Node, dict[Node, None]] = {}
        self.extra: dict[tuple[Value, Value], tuple[Node, Value]] = {}  # a node that only the twin has, and its operand

    def match(self, pairs: list[tuple[Value, Value]]) -> bool:
        seen = set()
        while pairs:
            if (pair := pairs.pop()) in seen:
                continue
            seen.add(pair)
            value, other = pair
            node, twin = self.producers.get(value), self.producers.get(other)
            if self._signature(node) != self._signature(twin):
                if twin and (operand := self._operand_of_identity(twin)):
                    self.extra[pair] = twin, operand
                    pairs.append((value, operand))
                    continue
                if not (node and (operand := self._operand_of_identity(node))):
                    return False
                inputs = [other if x is operand else self._one(node, x) for x in node.inputs]
                twin = replace(node, inputs=tuple(inputs), outputs=(other,))
            if node and twin:
                self.twins.setdefault(node, {})[twin] = None
                pairs += zip(node.inputs, twin.inputs)
                if node.op.block and twin.op.block:
                    pairs += zip(node.op.block.outputs, twin.op.block.outputs)
        return True

    def constant(self, value: Value) -> Constant | None:
        node = self.producers.get(value)
        return node.op if node and isinstance(node.op, Constant) else None

    def _signature(self, node: Node | None) -> object:
        if node is None:
            return None
        factors = [self.constant(x) is None for x in node.inputs] if is_product(node.op) else len(node.inputs)
        return node.op.name, factors, len(node.outputs), node.op.block and node.op.trips

    def _operand_of_identity(self, node: Node) -> Value | None:
        """The operand of an op that folds away at some size, as `x * B` does for a batch of one row."""
        varying = [x for x in node.inputs if not self.constant(x)]
        if is_product(node.op) and len(varying) < 2:
            return (varying or node.inputs)[0]
        return node.inputs[0] if node.op.is_copy and len(node.inputs) == 1 else None

    def _one(self, user: Node, like: Value) -> Value:
        one = Value(like.type)
        self.producers[one] = Node(Constant(1, like.dtype, like.shape), (), (one,), user.origin)
        return one


class _Copier(Rewriter):
    """Copies a node once for each twin. Called with a value that is made of constants, it gives the batch's own."""

    def __init__(self, graph: Graph, pairing: _Pairing, count: int) -> None:
        super().__init__()
        self.pairing, self.count, self.statistics = pairing, count, BatchStatistics(graph)
        self.copies: dict[tuple[Value, Value], Value] = {}
        self.grown: set[Value] = set()
        self.constants: set[Value] = set()
        self.local: set[Value] = set()  # positions and counts within one batch, and what is in proportion to them
        self.indices = self._indices(graph)

    def copy(self, value: Value, other: Value | None) -> Value:
        if other is None:
            return self(value)
        if (value, other) not in self.pairing.extra:
            return self.copies.get((value, other)) or self(value)
        twin, operand = self.pairing.extra[value, other]
        copy = self.copy(value, operand)
        factor = next((self.pairing.constant(x) for x in twin.inputs if x is not operand), None)
        if factor is None or value in self.local or value in self.indices:
            return copy
        with self.b.at(twin.origin):
            return self.b.mul(copy, factor.value)

    def rewrite(self, node: Node) -> Sequence[Value]:
        twins = list(self.pairing.twins.get(node, ()))
        if not twins:
            return super().rewrite(node)
        if isinstance(node.op, Scan):
            return self._copy_loop(node, node.op, twins[0])
        for twin in twins:
            with self.b.at(twin.origin):
                results = self._copy_node(node, twin)
            self.bind(node.outputs, results)
            self.copies.update(zip(zip(node.outputs, twin.outputs), results))
        result = node.outputs[0]
        if self.constants.issuperset(node.inputs) and not (result in self.local or self._is_statistic(result)):
            self.constants.update(node.outputs)
            return super().rewrite(node)
        return results

    def _copy_loop(self, node: Node, scan: Scan, twin: Node) -> Sequence[Value]:
        assert twin.op.block
        self.local.update(inner for outer, inner in zip(node.inputs, scan.body.inputs) if outer in self.local)
        loop = self.copy_body(replace(node, inputs=tuple(map(self.copy, node.inputs, twin.inputs))), scan)
        self.local.update(result for end, result in zip(scan.body.outputs, node.outputs) if end in self.local)
        ends = list(map(self.copy, scan.body.outputs, twin.op.block.outputs))
        carried, stacked = loop.close(ends[: scan.carries], ends[scan.carries :], **scan.options)
        return [*carried, *stacked]

    def _copy_node(self, node: Node, twin: Node) -> Sequence[Value]:
        if isinstance(node.op, Constant) and isinstance(twin.op, Constant):
            return [self.b.constant(twin.op.value, node.op.dtype, node.op.shape)]
        result, operands = node.outputs[0], list(map(self.copy, node.inputs, twin.inputs))
        own = [self(x) if x in self.constants else copy for x, copy in zip(node.inputs, operands)]
        is_per_batch = result in self.indices or not self.local.isdisjoint(node.inputs)
        results = self.b.add(node.op, *(own if is_per_batch else operands))
        if self._is_grown_sum(node, twin):
            self.grown.add(results[0])
        elif is_sum(node.op) and node.inputs[0] in self.constants and not self._is_statistic(result):
            own_terms, terms = summed_entries(node), summed_entries(twin)  # all rows are alike, as in sum(ones([B]))
            return [self.b.mul(results[0], terms / own_terms)] if own_terms else results
        elif self._counts_one_batch(node, twin) or self._stays_local(node, own != operands):
            self.local.update(x for x in node.outputs if x.dtype is I32 or len(node.outputs) == 1)
        return results

    def _is_statistic(self, value: Value) -> bool:
        return bool(self.statistics.of[value].reductions)

    def _is_grown_sum(self, node: Node, twin: Node) -> bool:
        combiner, found = self.statistics.combiners.get(node.outputs[0]), self.statistics.of[node.outputs[0]]
        are_shares_of_one_batch = combiner == "mean" and not self.local.isdisjoint(found.borrowed)
        if not (combiner and _sums(node)) or are_shares_of_one_batch:
            return False
        return max(other.type.size - self.count * x.type.size for x, other in zip(node.inputs, twin.inputs)) == 0

    def _counts_one_batch(self, node: Node, twin: Node) -> bool:
        """Whether it numbers one batch's rows, as `arange(B)` or a sort does, or sums over rows that were mixed."""
        if isinstance(node.op, Iota) and isinstance(twin.op, Iota):
            return node.op.shape[node.op.dim] != twin.op.shape[twin.op.dim]
        if combiner := self.statistics.combiners.get(node.outputs[0]):
            return combiner in ("sum", "mean") and not isinstance(node.op, Grad)
        if not (_sums(node) or node.outputs[-1].dtype is I32) or _is_arithmetic(node.op):
            return False
        rule = node.rule
        kept = set(rule.outputs[-1]) - {None, *rule.across}
        operands = zip(rule.inputs, node.inputs, twin.inputs)
        sizes = (size for dims, x, other in operands for size in zip(dims, x.shape, other.shape))
        return any(factor not in kept and small != large for factor, small, large in sizes)

    def _stays_local(self, node: Node, meets_size: bool) -> bool:
        """Dividing by the batch's size or by another such count ends it, and so does a function such as `log`."""
        op, result = node.op, node.outputs[0]
        local = [x for x in node.inputs if x in self.local and (x.dtype is result.dtype or isinstance(op, Cast))]
        if not local or result.dtype is BOOL or (isinstance(op, Indexed) and node.inputs[0] not in local):
            return False
        if result.dtype is I32 or not isinstance(op, Elementwise):
            return True
        if op.powers in (PRODUCT, QUOTIENT):
            return not (meets_size or (op.powers == QUOTIENT and node.inputs[1] in local))
        return op.traits.is_homogeneous

    def _indices(self, graph: Graph) -> Collection[Value]:
        """The arithmetic that ends in an index into the batch, or in state that passes from batch to batch."""
        ends = [port.value for port in graph.outputs if port.name in self.statistics.sequential]
        for node, _ in walk(graph.nodes):
            for twin in self.pairing.twins.get(node, ()):
                tables = {n.operands.get("table", n.outputs[0]).shape for n in (node, twin)}
                if isinstance(node.op, Indexed) and len(tables) > 1:
                    ends += [x for x in node.inputs[1:] if x.dtype is I32]

        def is_arithmetic(value: Value) -> bool:
            producer = graph.producers.get(value)
            return bool(producer and _is_arithmetic(producer.op) and not self._is_statistic(value))

        return closure(filter(is_arithmetic, ends), lambda x: filter(is_arithmetic, graph.producers[x].inputs))


def _sums(node: Node) -> bool:
    return node.op.combiner == "sum" or isinstance(node.op, Cumsum)


def _is_arithmetic(op: Op) -> bool:
    return op.is_entrywise or op.is_copy or isinstance(op, Indexed)
