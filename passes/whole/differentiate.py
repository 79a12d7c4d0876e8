"""Reverse-mode differentiation, on whole tensors, so that the backward pass is planned like any other code."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from spmdpart.ir import F16, F32, I32, Builder, DType, Graph, Loop, Node, Origin, Rewriter, Value, leading_to, walk
from spmdpart.ir.op import Cotangents, only
from spmdpart.ir.ops import AddAt, Cast, Pick
from spmdpart.ir.ops.control import After, Grad, GradientOf, Scan
from spmdpart.passes.prune import prune
from spmdpart.passes.whole.empty_slots import guard_empty_slots
from spmdpart.passes.whole.weigh_early import weigh_early

# From a value of the forward pass to the same value where the backward pass can use it.
Primal = Callable[[Value], Value]


def differentiate(graph: Graph) -> Graph:
    """Replace each `grad` by the nodes that compute it. Those of one loss share one backward pass.

    y = x @ w; grad(sum(y), w)  ->  einsum("bm,bn->mn", x, ones_like(y))
    """
    if not any(isinstance(node.op, Grad) for node, _ in walk(graph.nodes)):
        return graph
    graph = prune(guard_empty_slots(weigh_early(graph)))
    return prune(_Differentiator(graph).run(graph))


class _Stacking(Rewriter):
    """Copies loops so that they stack every value of their bodies. Pruning drops the stacks that no gradient reads."""

    def __init__(self, b: Builder, outer: Primal, stacks: dict[Node, dict[Value, Value]]) -> None:
        super().__init__(b, outer)
        self.stacks = stacks

    def rewrite(self, node: Node) -> Sequence[Value]:
        if not isinstance(node.op, Scan):
            return super().rewrite(node)
        loop = self.copy_body(node, node.op)
        made = [value for inner in loop.nodes for value in inner.outputs if not value.packing]
        stacked = [*map(self, node.op.body.inputs[: node.op.carries]), *made]
        results = self.close_loop(loop, node.op, stacked)
        self.stacks[self.b.producers[results[0]]] = dict(zip(stacked, results[len(node.outputs) :]))
        return results


class _Recomputing(Rewriter):
    """Copies nodes of the forward pass into the backward pass."""

    def origin(self, node: Node) -> Origin:
        return node.origin._replace(phase="recompute", remat=None)


class _Differentiator(_Stacking):
    def __init__(self, graph: Graph) -> None:
        super().__init__(Builder(), lambda value: value, {})
        self.targets: dict[Value, list[Value]] = {}
        for node, _ in walk(graph.nodes):
            if isinstance(node.op, Grad):
                self.targets.setdefault(node.inputs[0], []).append(node.inputs[1])
        self.params = {port.value for port in graph.inputs if port.kind == "param"}
        self.gradients: dict[Value, dict[Value, Value]] = {}
        self.readers: Counter[Value] = Counter()  # each gives a term of the value's cotangent

    def rewrite(self, node: Node) -> Sequence[Value]:
        if not isinstance(node.op, Grad):
            return super().rewrite(node)
        b, (loss, target) = self.b, map(self, node.inputs)
        with b.at(b.origin._replace(phase="backward")):
            gradients = self.gradients.get(node.inputs[0])
            if gradients is None:
                gradients = self.gradients[node.inputs[0]] = {loss: b.constant(1, loss.dtype, loss.shape)}
                active = set(map(self, self.targets[node.inputs[0]]))
                self.backward(leading_to([loss], self.nodes_in_reach()), gradients, active, lambda value: value)
            total = self.total(gradients, target)
            return b.add(GradientOf(), total, target) if node.op.follows else [total]

    def nodes_in_reach(self) -> list[Node]:
        """Those of the open blocks. In a loop, a gradient reaches the stacks that it slices, but no earlier trip."""
        nodes = list(self.b.nodes)
        for loop in self.loops:
            index = loop.index
            nodes += [Node(Pick(), (stack, index), (entry,), self.b.origin) for stack, entry in loop.slices.items()]
            nodes += loop.nodes
        return nodes

    def backward(
        self, nodes: Sequence[Node], cotangents: dict[Value, Value], active: set[Value], primal: Primal
    ) -> None:
        """Extend `cotangents` back through `nodes`, to every value that depends on one of `active`."""
        self.readers |= Counter([*cotangents, *(value for node in nodes for value in node.uses)])
        for node in nodes:
            if not active.isdisjoint(node.uses):
                active.update(value for value in node.outputs if value.dtype.is_float)
        regions: dict[int | None, Primal] = {None: primal}
        for node in reversed(nodes):
            if cotangents.keys().isdisjoint(node.outputs) or active.isdisjoint(node.uses):
                continue
            origin = node.origin._replace(phase="backward", remat=None)
            with self.b.at(origin):
                given = [self.total(cotangents, value) if value in cotangents else None for value in node.outputs]
            if (region := node.origin.remat) not in regions:
                members = [other for other in nodes if other.origin.remat == region]
                # Packed rows exist only block by block, so nothing can wait for their cotangent.
                signal = self.b.constant(0, F32) if node.outputs[0].packing else next(filter(None, given))
                regions[region] = self.recompute_region(members, primal, signal)
            with self.b.at(origin):
                self.accumulate(cotangents, active, self.pull_back(node, given, active, regions[region]))

    def accumulate(
        self, sums: dict[Value, Value], active: set[Value], terms: Iterable[tuple[Value, Value | None]]
    ) -> None:
        for value, term in terms:
            if term and value in active:
                if total := sums.get(value):
                    dtype = value.dtype.summed_in(max(self.readers[value], 2))
                    term = self.plus(self.as_term(total, dtype), term)
                sums[value] = term
                sums[value].name = sums[value].name or (value.name and f"d{value.name}")

    def total(self, sums: dict[Value, Value], value: Value) -> Value:
        """The finished cotangent, in the value's own type."""
        return self.b.cast(sums[value], value.dtype) if value in sums else self.b.zeros_like(value)

    def plus(self, total: Value, term: Value) -> Value:
        """A term that is zero but for one entry is added in place."""
        node = self.b.producers.get(term)
        if node and isinstance(node.op, AddAt) and self.b.constant_of(node.inputs[0]) == 0:
            return self.b.one(node.op, total, self.as_term(node.inputs[1], total.dtype), node.inputs[2])
        return self.b.apply("add", total, self.as_term(term, total.dtype))

    def as_term(self, x: Value, dtype: DType) -> Value:
        """A part of a sum need not fit in f16."""
        return self.b.unrounded(x) if (x.dtype, dtype) == (F16, F32) else self.b.cast(x, dtype)

    def pull_back(
        self, node: Node, given: Cotangents, active: set[Value], primal: Primal
    ) -> Iterable[tuple[Value, Value | None]]:
        if isinstance(node.op, Scan):
            return self.pull_back_loop(node, node.op, given, active, primal)
        if node.op == Cast(F16) and node.inputs[0].dtype is F32:  # the gradient need not fit in f16
            return [(node.inputs[0], self.b.unrounded(only(given)))]
        seen = Node(node.op, tuple(map(primal, node.inputs)), tuple(map(primal, node.outputs)), node.origin)
        return zip(node.inputs, node.op.gradient(self.b, seen, given))

    def pull_back_loop(
        self, node: Node, scan: Scan, given: Cotangents, active: set[Value], primal: Primal
    ) -> Iterable[tuple[Value, Value | None]]:
        """A reversed loop. It carries the carries' cotangents, and an f32 sum for each value from outside."""
        b, body, count = self.b, scan.body, scan.carries
        if node not in self.stacks:  # an earlier gradient made this loop, so it has stacked nothing
            copy = b.producers[_Stacking(b, primal, self.stacks).rewrite(node)[0]]
            found = dict(self.pull_back(copy, given, set(map(primal, active)), lambda value: value))
            return [(value, found.pop(primal(value), None)) for value in node.uses]

        loop = Loop(b, scan.length)
        carries = [i for i in range(count) if body.inputs[i].dtype.is_float]
        slices = [i for i in range(count, len(body.inputs)) if node.inputs[i] in active]
        captured = [value for value in body.captured if value in active]
        inside = {*(body.inputs[i] for i in carries + slices), *captured}
        seeds = [(body.outputs[i], loop.carry(given[i] or b.zeros_like(node.inputs[i]))) for i in carries]
        seeds += [(value, loop.slice(g)) for value, g in zip(body.outputs[count:], given[count:]) if g]
        sums = [loop.carry(b.constant(0, F32, value.shape)) for value in captured]

        cotangents: dict[Value, Value] = {}
        self.accumulate(cotangents, set(body.outputs), seeds)
        self.backward(body.nodes, cotangents, inside, self.replay_body(node, scan, loop, primal))
        sums = [self.plus(total, cotangents[v]) if v in cotangents else total for total, v in zip(sums, captured)]
        results = [self.total(cotangents, body.inputs[i]) for i in carries + slices]
        ends = [*results[: len(carries)], *sums]
        carried, stacked = loop.close(ends, results[len(carries) :], reverse=not scan.reverse, pipeline=scan.pipeline)
        terms: dict[Value, Value] = {}
        operands = [*(node.inputs[i] for i in carries), *captured, *(node.inputs[i] for i in slices)]
        self.accumulate(terms, active, zip(operands, [*carried, *stacked]))
        return terms.items()

    def replay_body(self, node: Node, scan: Scan, loop: Loop, primal: Primal) -> Primal:
        """The body's values in the reversed loop: each is read from its stack, or made again.

        Made again are packed rows, which cannot be stacked, and whatever is cheap. That includes all that follows
        from a slice of a weight, so a gathered weight is never stacked. With `remat` it is everything but what the
        loop `keeps`, and integers: keeping those means that rounding can never change a routing choice.
        """
        replay, stacks, body = _Recomputing(self.b, primal), self.stacks[node], scan.body
        outer = [*(stacks[value] for value in body.inputs[: scan.carries]), *node.inputs[scan.carries :]]
        replay.bind(body.inputs, [loop.slice(primal(stack)) for stack in outer])
        costly = set(body.inputs[: scan.carries])
        for inner in body.nodes:
            if not costly.isdisjoint(inner.uses) or inner.op.block or inner.flops:
                costly.update(inner.outputs)
            is_cheap = costly.isdisjoint(inner.outputs) or _is_cheaper_than_its_stack(inner)
            is_kept = not scan.remat or inner.call_site in scan.keeps
            kept = [v for v in inner.outputs if v in stacks and not is_cheap and (v.dtype is I32 or is_kept)]
            if len(kept) < len(inner.outputs):
                replay.visit([inner])
            replay.bind(kept, [loop.slice(primal(stacks[value])) for value in kept])
        return replay

    def recompute_region(self, nodes: Sequence[Node], primal: Primal, signal: Value) -> Primal:
        """The values of one `remat(f)(x)`, made again from its operands once `signal` is there."""
        b, replay = self.b, _Recomputing(self.b, primal)
        for node in nodes:
            if node.op.made_on_demand:
                continue
            operands = [v for v in node.uses if v not in replay.bound and v not in self.params and not v.packing]
            for value in operands:
                if value.dtype.is_float and b.constant_of(value) is None:
                    with b.at(replay.origin(node)):
                        replay.bind([value], b.add(After(), primal(value), signal))
            replay.visit([node])
            integers = [value for value in node.outputs if value.dtype is I32]
            replay.bind(integers, map(primal, integers))
        return replay


def _is_cheaper_than_its_stack(node: Node) -> bool:
    """Whether the node is a light function of at most one tensor as large as its result."""
    is_light = node.op.is_entrywise or node.op.is_copy
    large = {value for value in node.inputs if 2 * value.type.size > node.outputs[0].type.size}
    return is_light and sum(value.type.bytes for value in large) <= node.outputs[0].type.bytes
