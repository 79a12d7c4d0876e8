"""How each value of a program depends on its batch: by rows, through sums over the rows, or not at all.

    losses = f(x, w)                            rows
    total, count = sum(losses), sum(mask)       reductions over the batch, of which only `total` is costly
    loss = total / maximum(count, 1)            a statistic

The factor rules say where the batch dimension goes. An op that mixes rows loses track of it, and its result is then
rows with no known dimension.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import accumulate, combinations
from operator import mul
from typing import Literal, NamedTuple

from spmdpart.ir import BOOL, Graph, Node, Op, Port, Shape, Value, Values, closure, leading_to, walk
from spmdpart.ir.op import PRODUCT, QUOTIENT
from spmdpart.ir.ops import Broadcast, Cast, Constant, Elementwise, Grad, Random, Reduce, Reshape, Scan

Combiner = Literal["sum", "mean", "max", "min"]


class Dependence(NamedTuple):
    """A value with `reductions` is a statistic. `borrowed` are the reductions that rows on its way have read."""

    has_rows: bool = False
    dim: int | None = None
    reductions: frozenset[Value] = frozenset()
    borrowed: frozenset[Value] = frozenset()
    reads_weights: bool = False
    is_costly: bool = False  # it has a gradient, takes a matmul with a weight, or feeds itself in a loop
    degree: float = 0  # it grows as this power of the batch's size: 1 for a sum, and 0 for a mean

    def __or__(self, other: "Dependence") -> "Dependence":
        dims = {side.dim for side in (self, other) if side.has_rows}
        reductions, borrowed = self.reductions | other.reductions, self.borrowed | other.borrowed
        return Dependence(
            bool(dims),
            min(dims) if len(dims) == 1 else None,  # type: ignore[type-var]
            frozenset() if dims else reductions,
            borrowed | reductions if dims else borrowed,
            self.reads_weights or other.reads_weights,
            self.is_costly or other.is_costly,
            max(self.degree, other.degree),
        )


def batched_inputs(ports: Iterable[Port]) -> list[Port]:
    """The batch is the first input's leading dimension. Inputs that start with another size have none."""
    inputs = [port for port in ports if port.kind == "input"]
    size = next((port.type.shape[0] for port in inputs if port.type.rank and port.type.size), None)
    return [port for port in inputs if port.type.shape[:1] == (size,)]


class BatchStatistics:
    """`combiners` says how the reductions of several batches give that of one large batch.

    `means` are the statistics that divide by a constant count of the batch's entries, which a large batch has more of.
    The `grown` sums need none, since the constants that they meet are already those of the large batch.
    `sequential` names the state that is made of rows, and the counters that it follows.
    """

    def __init__(
        self, graph: Graph, trained: Collection[str] = (), larger: Graph | None = None, grown: Collection[Value] = ()
    ) -> None:
        self.grown = grown
        self.of: dict[Value, Dependence] = {}
        self.combiners: dict[Value, Combiner] = {}
        self.means: set[Value] = set()
        self.sequential: set[str] = set()
        self._producers = graph.producers
        self._shapes: set[Shape] = set()
        self._counts: set[int] = set()
        self._fixed = None  # the uses of constants that a larger batch leaves as they are
        if larger:
            self._fixed = {use for node, _ in walk(larger.nodes) for use in _constant_uses(larger.producers, node)}
        batched = batched_inputs(graph.inputs)
        self.size = batched[0].type.shape[0] if batched else 1
        while True:
            for port in graph.inputs:
                passes_on = port.name in self.sequential
                weight = Dependence(passes_on, reads_weights=True, is_costly=passes_on or port.name in trained)
                self.of[port.value] = Dependence() if port.kind == "input" else weight
            for port in batched:
                self._define(port.value, Dependence(True, 0))
            self._visit(graph.nodes)
            if (sequential := self._sequential(graph)) <= self.sequential:
                break
            self.sequential |= sequential

    def depth(self, reduction: Value) -> float:
        """How many passes over the batches must come before the one that makes it. Costly work comes last."""
        found = self.of[reduction]
        return math.inf if found.is_costly else max((1 + self.depth(other) for other in found.borrowed), default=0)

    def _sequential(self, graph: Graph) -> set[str]:
        ends = {port.name: port.value for port in graph.outputs if port.kind == "state"}
        rows = {name: end for name, end in ends.items() if self.of[end].has_rows}
        read = {value for node in leading_to(rows.values(), graph.nodes) for value in node.uses}
        followed = [port.name for port in graph.inputs if port.name in ends and port.value in read]
        return {*rows, *(name for name in followed if not self.of[ends[name]].reductions)}

    def _define(self, value: Value, found: Dependence) -> None:
        self.of[value] = found
        if found.dim is not None and value.shape not in self._shapes:
            self._shapes.add(value.shape)
            others = value.shape[: found.dim] + value.shape[found.dim + 1 :]
            subsets = (sizes for count in range(len(others) + 1) for sizes in combinations(others, count))
            self._counts.update(value.shape[found.dim] * math.prod(sizes) for sizes in subsets)

    def _visit(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node.op, Scan):
                self._visit_loop(node, node.op)
                continue
            operands = [self._as_operand(node, value) for value in node.inputs]
            joined = reduce(Dependence.__or__, operands, Dependence())
            is_costly = joined.is_costly or (joined.reads_weights and node.flops > 0)
            joined = joined._replace(is_costly=is_costly, degree=self._degree(node))
            for number, value in enumerate(node.outputs):
                self.combiners.pop(value, None)  # a loop's body is visited again, with more known
                self.means.discard(value)
                self._define(value, self._result(node, number, operands, joined))

    def _visit_loop(self, node: Node, scan: Scan) -> None:
        body, count = scan.body, scan.carries
        for number, (outer, inner) in enumerate(zip(node.inputs, body.inputs)):
            found = self.of[outer]
            if number >= count:
                found = found._replace(dim=found.dim - 1 if found.dim else None)
            self.of[inner] = found | self.of.get(inner, found)
        starts, before = body.inputs[:count], None
        while before != (before := [self.of[start]._replace(degree=0) for start in starts]):
            self._visit(body.nodes)
            self.of |= {start: self.of[start] | self.of[end] for start, end in zip(starts, body.outputs)}
        self.of |= {result: self.of[start] for start, result in zip(starts, node.outputs)}
        for entry, stack in zip(body.outputs[count:], node.outputs[count:]):
            found = self.of[entry]
            self.of[stack] = found._replace(dim=None if found.dim is None else found.dim + 1)

    def _as_operand(self, node: Node, value: Value) -> Dependence:
        """Noise or ones in the shape of the batch depend on no row, but a sum over them is one over the batch."""
        found = self.of[value]
        is_made_up = not (found.has_rows or found.reductions or found.reads_weights) and value.shape in self._shapes
        if isinstance(node.op, Reduce) and is_made_up and value.shape[0] % self.size == 0 and self._is_filled(value):
            return found._replace(has_rows=True, dim=0)
        return found

    def _is_filled(self, value: Value) -> bool:
        node = self._producers.get(value)
        if not node or isinstance(node.op, Random | Broadcast | Constant):
            return node is not None
        return node.op.is_entrywise and any(self._is_filled(x) for x in node.inputs if x.shape == value.shape)

    def _result(self, node: Node, number: int, operands: Sequence[Dependence], joined: Dependence) -> Dependence:
        op, value = node.op, node.outputs[number]

        def reduction(combiner: Combiner, degree: float = 0, is_costly: bool = joined.is_costly) -> Dependence:
            self.combiners[value] = combiner
            is_costly = is_costly or value in joined.borrowed  # it would need a pass for each trip of its loop
            return Dependence(False, None, frozenset([value]), joined.borrowed, joined.reads_weights, is_costly, degree)

        if isinstance(op, Grad) and operands[0].reductions:  # it differentiates its own batch's statistic
            joined = joined._replace(is_costly=True, degree=0)
            return joined if operands[1].has_rows else reduction("mean", is_costly=True)
        if not joined.has_rows:
            if self._is_mean_of_sum(node) or (joined.degree > 0 and self._divides_by_count(node)):
                self.means.add(value)
                return joined._replace(degree=joined.degree - 1)
            return joined
        rule = op.rules(node.types)[0]
        rows = [(found.dim, dims) for found, dims in zip(operands, rule.inputs) if found.has_rows]
        known = {dims[dim] for dim, dims in rows if dim is not None} - {None}
        possible = known or {factor for _, dims in rows for factor in dims} - {None}
        if op.combiner and possible and possible.isdisjoint(rule.outputs[number]):
            if op.combiner != "sum":
                return reduction(op.combiner, joined.degree)
            if value in self.grown:
                return reduction("sum")
            return reduction("mean") if self._sums_shares(node, joined) else reduction("sum", joined.degree + 1)
        if not value.rank and value.dtype.is_float:
            return reduction("mean", is_costly=True)
        if isinstance(op, Reshape):
            return joined._replace(dim=self._reshaped(node, operands[0].dim))
        places = [dim for dim, factor in enumerate(rule.outputs[number]) if factor in known]
        return joined._replace(dim=places[0] if places and len(known) == 1 else None)

    def _reshaped(self, node: Node, dim: int | None) -> int | None:
        """The dimension that starts where the batch's did. The factor rule would lose a batch of one row."""
        if dim is None:
            return None
        (x,), (y,) = node.inputs, node.outputs
        starts = accumulate(y.shape, mul, initial=1)
        same = [d for d, start in zip(range(y.rank), starts) if start == math.prod(x.shape[:dim])]
        return next((d for d in same if self.size == 1 or y.shape[d] > 1), None)

    def _degree(self, node: Node) -> float:
        degrees = [self.of[value].degree for value in node.inputs]
        if not any(degrees):
            return 0
        if node.op.powers:
            return sum(degree * power for degree, power in zip(degrees, node.op.powers))
        if exponent := node.operands.get("exponent"):
            return degrees[0] * (self._number(exponent) or 0)
        varying = [self.of[value] for value in node.inputs if value.dtype is not BOOL]
        degree = max((found.degree for found in varying if found.has_rows or found.reductions), default=0)
        return 0 if isinstance(node.op, Elementwise) and not node.op.traits.is_homogeneous else degree

    def _sums_shares(self, node: Node, joined: Dependence) -> bool:
        """Whether the rows were divided by a count of their own batch before their sum, as in `sum(losses / B)`."""
        if joined.degree < 0:
            return any(self.of[other].is_costly for other in joined.borrowed)

        def terms(value: Value) -> Values:
            producer = self._producers[value]
            op = producer.op
            is_linear = (op.is_entrywise or is_sum(op)) and producer.rule.linear and op.powers != QUOTIENT
            passes = is_linear or op.is_copy
            return list(filter(is_rows, producer.inputs)) if passes else ()

        def is_rows(value: Value) -> bool:
            return value in self._producers and self.of[value].has_rows and value.dtype.is_float

        summed = filter(is_rows, node.inputs if isinstance(node.op, Reduce) else ())
        nodes = [self._producers[value] for value in closure(summed, terms)]
        return any(self._divides_by_count(x) for x in nodes if x is nodes[0] or x.op.powers == QUOTIENT)

    def _divides_by_count(self, node: Node) -> bool:
        if is_product(node.op) and node.outputs[0].dtype.is_float:
            constants = _constant_uses(self._producers, node)
            is_inverse = any(0 < x < 1 and self._is_count(node, x, 1 / x) for *_, x in constants)
            # In sum(x) / (sum(y) * B) * sum(z), it shows only here that B was a count.
            ratios = [x for x in node.inputs if self.of[x].reductions and not self.of[x].degree and x not in self.means]
            return is_inverse or any(self._divides_by_count(self._producers[x]) for x in ratios if x in self._producers)
        if node.op.powers != QUOTIENT:
            return False
        return node.inputs[0] in self.combiners if self._is_mean(node) else self._has_count(node, node.inputs[1])

    def _is_mean(self, node: Node) -> bool:
        summing = self._producers.get(node.inputs[0]) if node.op.powers == QUOTIENT else None
        return bool(summing and is_sum(summing.op) and self._number(node.inputs[1]) == summed_entries(summing))

    def _is_mean_of_sum(self, node: Node) -> bool:
        return self._is_mean(node) and self.combiners.get(node.inputs[0]) == "sum" and node.inputs[0] not in self.grown

    def _has_count(self, user: Node, divisor: Value) -> bool:
        if (number := self._number(divisor)) is not None:
            return self._is_count(user, number, number)
        node = self._producers.get(divisor)
        is_scaled = node and (is_product(node.op) or isinstance(node.op, Cast))
        return bool(node and is_scaled and any(self._has_count(node, x) for x in node.inputs))

    def _is_count(self, user: Node, constant: float, divisor: float) -> bool:
        """Whether a constant follows the batch's size.

        If the program writes that size as a number, nothing can tell. Then a divisor that equals a count of the batch's
        entries is taken for one, and so is twice that, as in a squared error over 2 * B.
        """
        if self._fixed is not None:
            return (user.op.name, str(user.origin.span), constant) not in self._fixed
        counts = (divisor, divisor / 2) if self.size > 1 and constant > 1 else (divisor,)
        return any(x < 1e12 and math.isclose(x, round(x), rel_tol=1e-6) and round(x) in self._counts for x in counts)

    def _number(self, value: Value) -> float | None:
        return _number(self._producers, value)


def _constant_uses(producers: Mapping[Value, Node], node: Node) -> list[tuple[str, str, float]]:
    """A place is given as text, since each elaboration reads an imported file anew."""
    numbers = (_number(producers, value) for value in node.inputs)
    return [(node.op.name, str(node.origin.span), number) for number in numbers if number is not None]


def _number(producers: Mapping[Value, Node], value: Value) -> float | None:
    """The value of a constant, which may have been cast, or kept from zero with `maximum`."""
    node = producers.get(value)
    if node and isinstance(node.op, Constant):
        return node.op.value
    if node and isinstance(node.op, Cast):
        return _number(producers, node.inputs[0])
    if node and isinstance(node.op, Elementwise) and (choose := node.op.traits.choose):
        numbers = [number for x in node.inputs if (number := _number(producers, x)) is not None]
        return choose(numbers) if len(numbers) == len(node.inputs) else None
    return None


def is_product(op: Op) -> bool:
    return op.is_entrywise and op.powers == PRODUCT


def is_sum(op: Op) -> bool:
    return isinstance(op, Reduce) and op.kind == "sum"


def summed_entries(node: Node) -> int:
    return node.inputs[0].type.size // max(node.outputs[0].type.size, 1)
