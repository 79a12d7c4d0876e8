"""Offering the planner exchanges that no reshard can express: in rounds, and with a capacity in two levels.

Each is one more strategy of `dispatch`, `combine` and their gradients, in which the op takes or gives its tokens split
over the experts' own axes, and moves them itself. The planner weighs it against a plain AllToAll or AllGather.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from spmdpart.ir import Builder, Dims, Factor, Graph, Group, Node, Op, Rule, Tiles, Types, Value, Values, ceil_div, walk
from spmdpart.ir.op import Nested, packed_factors
from spmdpart.ir.ops import Combine, Dispatch, Routed
from spmdpart.ir.ops.exchange import Hop, hops
from spmdpart.machine import Hardware
from spmdpart.passes.layout.sites import Signature, Site
from spmdpart.passes.layout.strategies import Assignment, Strategy
from spmdpart.passes.layout.two_level import TwoLevels

# The way is chosen for rows of this size, since a layer's ops send rows of several.
NOMINAL_ROW_BYTES = 4096


class Exchanging(Op):
    """What the planner sees in place of a routing op. The `sharers` send the same tokens, in one exchange."""

    routed: Routed
    hardware: Hardware | None
    sharers: int

    @property
    def name(self) -> str:
        return self.routed.name

    def rules(self, types: Types) -> Sequence[Rule]:
        """In each of the last, the experts' axes also split one of the tokens' dimensions, or all of them as one."""
        (tokens, buffer), rules = self.routed.factors(types), list(self.routed.rules(types))
        runs = [(dim, 1) for dim in range(1 if self.routed.capacity else len(tokens) - 1)]
        for dim, count in [*runs, *[(0, len(runs))] * (len(runs) > 1)]:
            nested = Nested(tokens[dim], "expert")
            own = (*tokens[:dim], *[nested] * count, *tokens[dim + count :])
            rule = self.routed.signature(own, (*own[:-1], None), buffer)
            rules.append(replace(rule, across=["expert"], settled=nested if nested in rule.outputs[0] else ()))
        return rules

    def accepts(self, types: Types, rule: Rule, shards: dict[Factor, int]) -> bool:
        devices, outer = shards.get("expert", 1), shards.get(0, 1)
        tiles_nest = not self.routed.capacity or outer == 1 or ceil_div(types[1].shape[0], outer) % devices == 0
        held = {factor.outer if isinstance(factor, Nested) else factor for factor in rule.inputs[1]}
        can_exchange = devices > 1 and shards.keys() - held <= {"expert", "feature"} and tiles_nest
        return (can_exchange or not rule.across) and self.routed.accepts(types, rule, shards)

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        """Where a reshard would do the same it builds nothing, and the planner then drops the strategy."""
        op, group, (rows, slots, *_) = self.routed, tiles.group("expert"), tiles.values
        if not (tiles.rule.across and group):
            return op.partition(b, tiles)
        runs = self.hardware.runs(group) if self.hardware else []
        levels = [run for _, run in runs] if sorted(runs, key=lambda run: -run[0]) == runs else []
        if not op.capacity:
            return self.in_rounds(b, tiles, [[group], *filter(None, [levels])])
        if len(levels) < 2:
            return []
        if isinstance(op, Combine) and rows.dtype.summed_in(min(slots.shape[-1], group.size)) is not rows.dtype:
            (wide,) = self.partition(b, replace(tiles, values=op.widened(b, tiles.values)[1]))
            return [b.cast(wide, rows.dtype)]
        return [TwoLevels(op, tiles, levels[0], Group.of(group.mesh, (p for g in levels[1:] for p in g.parts))).build()]

    def in_rounds(self, b: Builder, tiles: Tiles, ways: Sequence[Sequence[Group]]) -> Values:
        """Straight to the devices, or level by level. That depends only on the routes, so all their ops agree on it."""
        op, hardware, operands, devices = self.routed, self.hardware, self.routed.masked(tiles), ways[0][0].size
        *tokens, choices = operands[1].shape
        experts, is_ragged = ceil_div(op.experts, devices), bool(hardware and hardware.ragged_all_to_all)

        def seconds(way: Sequence[Hop]) -> float:
            return sum(hardware.seconds(hop.transfer(NOMINAL_ROW_BYTES)) for hop in way) if hardware else 0

        found = (hops(way, math.prod(tokens), experts, partial(op.chance, choices), is_ragged) for way in ways)
        best = min(found, key=seconds)
        if not any(hop.capacity for hop in best):
            return []
        all_tokens = tiles.result_shape[1:-1] if isinstance(op, Dispatch) else ()
        return b.add(replace(op, experts=experts, spread=devices, hops=tuple(best), all_tokens=all_tokens), *operands)


def offered_exchanges(graph: Graph, hardware: Hardware | None) -> dict[Node, Op]:
    """The routing ops that could move their own tokens.

    dispatch(x on [(data, e), _, _])  may then give  rows on [e, data, _, _]
    """
    routing = {node: node.op for node, _ in walk(graph.nodes) if isinstance(node.op, Routed)}
    cargo = {node: (node.operands.get("tokens", node.outputs[0]), node.operands["slots"]) for node in routing}
    sharers, bound = Counter(cargo.values()), set(_bound_to_groups(graph)) if routing else set()
    return {
        node: Exchanging(op, hardware, sharers[cargo[node]])
        for node, op in routing.items()
        # With a capacity, devices can hold parts of one buffer only if each has its own token groups.
        if (hardware and node.operands["slots"].rank > 2 if op.capacity else node.operands["slots"] not in bound)
        if all(value.type.size for value in node.inputs)
    }


def _bound_to_groups(graph: Graph) -> Iterator[Value]:
    """The slots whose rows meet a tensor with an entry for each token group. An exchange does not tell the groups."""
    for node, _ in walk(graph.nodes):
        if node.packing and not isinstance(node.op, Routed):
            packing, factors = packed_factors(node.rule, node.inputs)
            places = (zip(node.inputs + node.outputs, node.rule.follow(factor)) for factor in factors[1:-1])
            if any(dim is not None and not x.packing and x.shape[dim] > 1 for x, dim in chain(*places)):
                yield packing.slots


def joint_moves(signature: Signature, assignments: Iterable[Assignment]) -> Iterator[Assignment]:
    """Several axes move from the token groups to the experts together.

    The planner moves one axis at a time, and no such step leads from a plain AllToAll to two levels over two axes.
    """
    if isinstance(op := signature.op, Exchanging) and op.routed.capacity:
        for assignment in assignments:
            split = dict(zip(signature.sizes, assignment.split))
            for kept in range(0 if split["expert"] else len(split[0]) - 1):
                moved = split | {0: split[0][:kept], "expert": split[0][kept:]}
                yield assignment._replace(split=tuple(moved.values()))


def is_exchange(strategy: Strategy) -> bool:
    return isinstance(strategy.signature.op, Exchanging) and bool(strategy.rule.across)


def exchanged_dims(strategy: Strategy) -> list[Dims | None]:
    """How an op that exchanges has its slots."""
    return [strategy.rule.inputs[1] if is_exchange(strategy) else None]


def in_rounds(sites: Iterable[Site]) -> Iterable[list[Site]]:
    """For each set of packed rows that could be exchanged, the routing ops. One loop runs them, so they must agree."""
    found: dict[Value, list[Site]] = {}
    for site in sites:
        if isinstance(op := site.signature.op, Exchanging) and not op.routed.capacity:
            found.setdefault(op.routed.named(site.uses)["slots"], []).append(site)
    return found.values()
