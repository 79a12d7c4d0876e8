"""Rings: a gather or a reduction in steps, each of which runs beside one slice of the work that needs it.

    einsum(AllGather(x), w)         ->  for each device: multiply the slice at hand, and meanwhile pass it on
    ReduceScatter(einsum(x, w))     ->  for each device: make its slice, and add the sum that has come round so far
    attention(q, AllGather(k, v))   ->  for each device: attend to the keys at hand, and meanwhile pass them on

A ring moves the same bytes as its collective, and never holds the gathered or the unreduced tensor.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from spmdpart.ir import I32, Builder, Group, Loop, Node, Scope, Value, Values
from spmdpart.ir.ops import AllGather, Attending, Attention, AttentionGrad, DeviceIndex, Einsum, ReduceScatter
from spmdpart.passes.local.overlap import ring_work
from spmdpart.passes.local.overlap.change import Applier, Change
from spmdpart.passes.local.overlap.ring_work import Work, handed_on


def ring_changes(scope: Scope, crowded: Collection[Value]) -> Iterator[tuple[Change, bool]]:
    """Each possible ring, and whether memory needs it: one of `crowded` would then never be made."""
    for node in scope.nodes:
        producer = scope.producers.get(node.inputs[0]) if node.inputs else None
        if isinstance(node.op, ReduceScatter) and producer and isinstance(producer.op, Einsum):
            if scope.only_user(node.inputs[0]) and not producer.packing:
                yield SumRing([producer, node]), node.inputs[0] in crowded
        elif isinstance(node.op, AllGather):
            yield from _gather_rings(scope, node, node.outputs[0] in crowded)


def _gather_rings(scope: Scope, gather: Node, is_crowded: bool) -> Iterator[tuple[Change, bool]]:
    users = scope.users.get(gather.outputs[0], [])
    gathers = _gathers_of(scope, users[0], gather) if users else []
    if not gathers:
        return
    readers = scope.ordered(user for node in gathers for user in scope.readers(node))
    fitting = [user for user in readers if _gathers_of(scope, user, gather) == gathers]
    is_result = any(node.outputs[0] in scope.results for node in gathers)
    if is_crowded and fitting == readers and not is_result:
        for user in readers:  # each has a ring of its own, though that sends the slices again
            yield GatherRing(gathers, [user], _scatters_of(scope, user), assembles=False), True
        return
    # One ring serves the first few matmuls, if no other stands between them and none needs another's result.
    together = [readers[0]]
    for node in scope.nodes[scope.positions[readers[0]] + 1 : scope.positions[readers[-1]] + 1]:
        if node in fitting and isinstance(node.op, Einsum) and scope.ancestors([node]).isdisjoint(together):
            together.append(node)
        elif node in readers or node.op.block or node.flops:
            break
    others = {value for user in together for value in user.inputs} - {node.outputs[0] for node in gathers}
    if scope.ancestors(scope.producers[value] for value in others if value in scope.producers).isdisjoint(gathers):
        assembles = together != readers or is_result
        yield GatherRing(gathers, together, _scatters_of(scope, together[0]), assembles), False


def _gathers_of(scope: Scope, user: Node, gather: Node) -> list[Node]:
    """The gathers that a ring for `user` would replace, if `gather` is the first of them."""
    if user.packing:
        return []
    if isinstance(user.op, Einsum):
        return [gather] if user.inputs.count(gather.outputs[0]) == 1 else []
    if not (isinstance(user.op, Attending) and isinstance(gather.op, AllGather) and gather.op.dim == 1):
        return []
    others = user.operands
    k, v = others.pop("k"), others.pop("v")
    twin = scope.producers.get(v)
    is_pair = k is gather.outputs[0] and twin and twin.op == gather.op and {k, v}.isdisjoint(others.values())
    return list(dict.fromkeys([gather, twin])) if is_pair and twin else []


def _scatters_of(scope: Scope, user: Node) -> list[Node]:
    """For attention's gradient, the ReduceScatters that take the keys' and values' gradients back to their owners."""
    if not isinstance(user.op, AttentionGrad):
        return []
    gather, found = scope.producers[user.operands["k"]].op, [scope.only_user(value) for value in user.outputs[1:]]
    assert isinstance(gather, AllGather)
    scatters = [node for node in found if node and node.op == ReduceScatter(gather.group, 1)]
    return scatters if len(scatters) == 2 else []


class GatherRing(Change):
    """With `assembles`, the slices are also put together, for readers that are not part of the ring."""

    def __init__(self, gathers: list[Node], users: list[Node], scatters: list[Node], assembles: bool) -> None:
        self.gathers, self.users, self.scatters, self.assembles = gathers, users, scatters, assembles
        self.nodes, self.replaces = [*(gathers if assembles else []), *users, *scatters], gathers
        assert isinstance(gathers[0].op, AllGather)
        self.group, self.dim = gathers[0].op.group, gathers[0].op.dim

    def work(self, applier: Applier, node: Node) -> Work:
        if isinstance(op := node.op, Einsum):
            letter = (op.lhs, op.rhs)[node.inputs.index(self.gathers[0].outputs[0])][self.dim]
            if letter in op.out:
                return ring_work.Assembly(applier, self.group, node, op.out.index(letter), letter)
            return ring_work.SummedProducts(applier, self.group, node, letter)
        if isinstance(op, Attention):
            return ring_work.Attend(applier, self.group, node)
        return ring_work.AttendBackward(applier, self.group, node, self.scatters)

    def passed_on(self, b: Builder, slices: list[Value]) -> list[Value]:
        """Keys and values travel as one, since XLA runs only one permute beside a kernel."""
        first, last = slices[0], slices[-1]
        if first is last or (first.dtype, first.shape[:-1]) != (last.dtype, last.shape[:-1]):
            return [handed_on(b, self.group, piece, gather) for piece, gather in zip(slices, self.gathers)]
        with b.at(self.gathers[0].origin):
            dim, width = first.rank - 1, first.shape[-1]
            both = handed_on(b, self.group, b.concatenate(slices, dim), self.gathers[0])
            return [b.slice(both, dim, range(width)), b.slice(both, dim, range(width, both.shape[-1]))]

    def build(self, applier: Applier) -> None:
        """The last step stands after the loop, since it passes nothing on."""
        b, group, origin = applier.b, self.group, self.users[0].origin
        works = [self.work(applier, user) for user in self.users]
        works += [ring_work.Assembly(applier, group, gather, self.dim) for gather in self.gathers if self.assembles]

        def step(trip: Value, slices: Values, totals: Sequence[Values]) -> list[Values]:
            at_hand = {gather.outputs[0]: piece for gather, piece in zip(self.gathers, slices)}
            return [work.step(_behind(b, group, trip), at_hand, own) for work, own in zip(works, totals)]

        starts, loop = [work.start() for work in works], Loop(b, group.size - 1)
        slices = [loop.carry(applier(gather.inputs[0])) for gather in self.gathers]
        with b.at(origin):
            totals = step(loop.index, slices, [list(map(loop.carry, own)) for own in starts])
        slices = self.passed_on(b, slices)
        results = iter(loop.close([*slices, *(total for own in totals for total in own)])[0])
        slices, totals = [next(results) for _ in slices], [[next(results) for _ in own] for own in totals]
        with b.at(origin):
            for work, own in zip(works, step(b.constant(group.size - 1, I32), slices, totals)):
                work.finish(own)


@dataclass
class SumRing(Change):
    """An einsum and its ReduceScatter. A device's sum starts at the next device and comes round to it last."""

    nodes: Sequence[Node]

    def build(self, applier: Applier) -> None:
        b, (einsum, scatter) = applier.b, self.nodes
        assert isinstance(einsum.op, Einsum) and isinstance(scatter.op, ReduceScatter)
        group, letter = scatter.op.group, einsum.op.out[scatter.op.dim]

        def part(lag: Value) -> Value:
            operands = Work(applier, group, einsum).operands(letter, _behind(b, group, lag), {})
            return applier.copy(einsum, operands)[0]

        first = part(b.constant(1, I32))
        loop = Loop(b, group.size - 1)
        arrived = handed_on(b, group, loop.carry(first), scatter)
        total = b.apply("add", arrived, part(b.apply("add", loop.index, 2)))
        applier.bind(scatter.outputs, loop.close([total])[0])


def _behind(b: Builder, group: Group, steps: Value) -> Value:
    return b.apply("mod", b.apply("sub", b.one(DeviceIndex(group)), steps), group.size)
