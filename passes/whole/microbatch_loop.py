"""A whole step as a loop over microbatches, with exactly the values and gradients of the whole batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

from spmdpart.base import Error
from spmdpart.ir import F32, Builder, Graph, Loop, Node, Rewriter, Scope, Value, closure, leading_to, walk
from spmdpart.ir.ops import Cast, Constant, Distinct, Grad, StopGradient
from spmdpart.ir.ops.control import Working
from spmdpart.passes.prune import live_nodes, prune
from spmdpart.passes.whole.microbatch import FromTotals, cut_along


def loop_over_microbatches(graph: Graph, start: Value, dim: int, count: int) -> Graph:
    """Cut a dimension of `start`, and all that shares it. Each microbatch runs forward and at once backward.

    loss = f(sum(rows(x, w))); g = grad(loss, w)
      ->  repeat i { s += sum(rows(x[i], w)) };  seed = grad(f(s), s)
          repeat i { term = sum(rows(x[i], w)); total += term; g += grad(seed * term, w) };  loss = f(total)

    If f is linear, the seed does not depend on the sums, and differentiation prunes the first loop. Sums that need no
    weights, such as counts of labels, are taken over the whole batch beforehand.
    """
    return _Step(graph, start, dim, count).build()


class _Step:
    def __init__(self, graph: Graph, start: Value, dim: int, count: int) -> None:
        self.b, self.graph, self.scope = Builder(), graph, Scope(graph.nodes)
        self.grads = [node for node, _ in walk(graph.nodes) if isinstance(node.op, Grad)]
        self.late = self.scope.descendants(self.grads)
        self.forward = [node for node in graph.nodes if node not in self.late]
        weights = [user for p in graph.inputs if p.kind != "input" for user in self.scope.users.get(p.value, ())]
        learned = self.scope.descendants(weights)
        self.known = {x for node in self.forward if node not in learned and not node.op.block for x in node.outputs}
        self.batch = cut_along(self.forward, start, dim, count, None, known=self.known)
        self.sums = [value for value in self.batch.sums if value not in self.known]
        self.whole = Rewriter(self.b)
        self.whole.visit(self.forward)
        self.check()

    def check(self) -> None:
        for port in self.graph.inputs:
            if port.kind == "param" and port.value in self.batch.dims:
                raise Error(f"{port.name} has an entry for each row of the batch", port.span)
        for node in self.grads:
            loss, target = node.inputs
            is_plain = node in self.scope.positions and self.graph.producers.get(loss) not in self.late
            if not is_plain or loss is not self.grads[0].inputs[0]:
                raise Error("microbatches need one loss, whose gradient is taken outside any loop", node.origin.span)
            if target in self.batch.dims or self.needs_batch(target):
                raise Error("microbatches give only the gradients of weights", node.origin.span)

    def needs_batch(self, value: Value) -> bool:
        return any(x in self.batch.dims for node in leading_to([value], self.forward) for x in node.uses)

    def build(self) -> Graph:
        b, graph, seeds = self.b, self.graph, self.seeds() if self.grads else {}
        wanted = [*(port.value for port in graph.outputs), *(x for node in self.late for x in node.uses)]
        rows = [x for x in dict.fromkeys(wanted) if x in self.batch.dims and x in graph.producers]
        copies = {node: self.working_copy(node.inputs[1]) for node in self.grads}
        targets = [self.whole(chain[-1]) for chain in copies.values()]
        totals, gradients, stacks, microbatch = self.loop(seeds, targets, rows)
        end = FromTotals(b, lambda x: x, {x: self.as_given(x, total) for x, total in totals.items()})
        end.visit(self.forward)
        end.bind(rows, [self.batch.join(b, stack, self.batch.dims[x]) for x, stack in zip(rows, stacks)])
        for (node, chain), gradient in zip(copies.items(), gradients):
            with b.at(node.origin._replace(phase="backward")):
                if isinstance(op := b.op_of(self.whole(chain[-1])), Working):
                    gradient = b.one(op, gradient)
                if node.inputs[1] in self.read_after_sums:
                    gradient = b.apply("add", gradient, b.cast(b.one(Grad(), *map(end, node.inputs)), F32))
                end.bind(node.outputs, [b.cast(gradient, node.outputs[0].dtype)])
        end.visit(node for node in graph.nodes if node in self.late and node not in copies)
        outputs = tuple(replace(port, value=end(port.value)) for port in graph.outputs)
        names = {name: (microbatch if x in self.batch.dims else end)(x) for name, x in graph.names.items()}
        return prune(Graph(graph.mesh, graph.inputs, b.nodes, outputs, names))

    def as_given(self, like: Value, total: Value) -> Value:
        with self.b.at(self.graph.producers[like].origin):
            return self.b.cast(self.b.one(StopGradient(), total), like.dtype)

    def seeds(self) -> dict[Value, Value]:
        """The cotangent of each sum, at its total. It also finds what else the loss reads."""
        b, totals = self.b, self.loop({}, [], [])[0]
        given = {x: b.one(Distinct("total"), self.as_given(x, total)) for x, total in totals.items()}
        end = FromTotals(b, lambda x: x, given)
        end.visit(self.forward)
        loss, markers = end(self.grads[0].inputs[0]), {b.producers[x] for x in given.values()}
        live_nodes([node for node in b.nodes if node not in markers], read := {loss})
        self.read_after_sums = {node.inputs[1] for node in self.grads if self.whole(node.inputs[1]) in read}
        with b.at(self.grads[0].origin):
            seeds = {
                x: b.one(Grad(follows=False), loss, total)
                for x, total in given.items()
                if x.dtype.is_float and total in read
            }
            return {x: b.one(StopGradient(), seed) for x, seed in seeds.items()}

    def working_copy(self, weight: Value) -> list[Value]:
        """From a weight to the copy that the step works with, if that is all which reads it."""

        def copied(value: Value) -> Sequence[Value]:
            users = [user for user in self.scope.users.get(value, ()) if user not in self.late]
            is_copy = len(users) == 1 and isinstance(users[0].op, Cast | Working)
            return users[0].outputs if is_copy and users[0].outputs[0].dtype.is_float else ()

        return list(closure([weight], copied))

    def loop(
        self, seeds: Mapping[Value, Value], targets: Sequence[Value], rows: Sequence[Value]
    ) -> tuple[dict[Value, Value], Sequence[Value], Sequence[Value], Rewriter]:
        """The sums' totals, the targets' gradients in f32, the stacks of `rows`, and the copy that made them."""
        b, loop = self.b, Loop(self.b, self.batch.count)
        microbatch = _Microbatch(self, loop)
        terms = [(microbatch.kept[x], self.graph.producers[x].origin, x.name) for x in self.sums]
        if targets:
            with b.at(self.grads[0].origin):
                products = [b.mul(microbatch.kept[x], b.cast(seed, F32)) for x, seed in seeds.items()]
                loss = reduce(partial(b.apply, "add"), (b.sum(x, range(x.rank)) for x in products), b.constant(0, F32))
            for node, target in zip(self.grads, targets):
                with b.at(node.origin):
                    terms.append(
                        (b.one(Grad(), loss, target), node.origin._replace(phase="backward"), f"d{target.name}")
                    )
        ends = []
        for term, origin, name in terms:
            with b.at(origin):
                total = loop.carry(b.constant(0, term.dtype.wide, term.shape))
                ends.append(b.apply("add", total, b.cast(term, total.dtype)))
            total.name = ends[-1].name = name
        with b.at(self.grads[0].origin if self.grads else b.origin):
            totals, stacks = loop.close(ends, list(map(microbatch, rows)))
        return dict(zip(self.sums, totals)), totals[len(self.sums) :], stacks, microbatch


class _Microbatch(Rewriter):
    """The forward pass on one microbatch. It keeps the terms of the sums, in at least 32 bits."""

    def __init__(self, step: _Step, loop: Loop) -> None:
        super().__init__(step.b)
        self.step, self.batch, self.loop, self.sums = step, step.batch, loop, set(step.batch.sums)
        for port in step.graph.inputs:
            with self.b.at(port.origin):
                self.bind([port.value], [self.part(port.value) if port.value in self.batch.dims else port.value])
        self.visit(step.forward)

    def part(self, value: Value) -> Value:
        return self.loop.slice(self.batch.cut(self.b, self.step.whole(value), self.batch.dims[value]))

    def rewrite(self, node: Node) -> Sequence[Value]:
        result = node.outputs[0]
        if node.op.block:
            return super().rewrite(node)
        if result in self.sums and result in self.step.known:
            return list(map(self.step.whole, node.outputs))
        if node.op.made_on_demand and result in self.batch.dims and not isinstance(node.op, Constant):
            return [self.part(result)]
        results = super().rewrite(self.batch.resized(node))
        self.kept |= {x: self.b.unrounded(term) for x, term in zip(node.outputs, results) if x in self.sums}
        return results
