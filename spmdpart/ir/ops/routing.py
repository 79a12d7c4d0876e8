"""Moving tokens to experts and back.

`slots` is i32[..., S, K]: where each of a token's K choices goes, or -1 for nowhere. With a capacity C it is
`expert * C + position`. Without one it is the expert, and the [E, ..., S, M] buffer is virtual: row s of expert e
stands for token s's choice of e, and the compiler packs the rows that exist (see `Packing`).

`Dispatch`, `Combine` and `RowDots` are each other's gradients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, ClassVar

from spmdpart.ir.graph import Node, Packing, Value
from spmdpart.ir.op import Cotangents, Dims, Factor, Op, Rule, Transfer, Types, Values, only
from spmdpart.ir.ops.exchange import Hop
from spmdpart.ir.types import I32, Shape, TensorType, ceil_div

if TYPE_CHECKING:
    from spmdpart.ir import Builder, Tiles


def virtual_rows(tokens: int) -> int:
    """The size of a virtual buffer's row dimension. A size of 1 would be taken for one that broadcasts."""
    return max(tokens, 2)


class AssignSlots(Op):
    """(experts) -> slots. First choices come first, in token order. An expert outside [0, experts) is no choice."""

    experts: int
    capacity: int
    template = "assign_slots({0}, {op.experts}, {op.capacity})"

    def rule(self, types: Types) -> Rule:
        dims = (*range(types[0].rank - 2), None, None)
        return Rule([dims], [dims])


class Routed(Op):
    """An op between tokens [..., S, M] and rows [E, ..., C, M]. `weights` are [..., S, K], like the slots.

    With `groups`, the choices come in that many equal runs, each from its own contiguous share of the experts, as
    in MoGE. With a `limit` of (k, n), a token's choices are expected within k of n such shares, as in DeepSeek-V3.

    On a device, its choices are spread over `spread` times as many experts as it has. With `hops`, it has only its
    own tokens, whose slots name any device's experts, and its rows stand for a buffer with the sizes of `all_tokens`.
    """

    experts: int
    capacity: int | None
    groups: int = field(default=1, repr=False)
    limit: tuple[int, int] = field(default=(1, 1), repr=False)
    spread: int = field(default=1, repr=False)
    weighted: bool = field(default=False, repr=False)
    hops: tuple[Hop, ...] = field(default=(), repr=False)
    all_tokens: Shape = field(default=(), repr=False)
    required: ClassVar[tuple[str, ...]]  # the operands that it always has
    result: ClassVar[str]  # the operand's name that has the dimensions of its result

    @property
    def operands(self) -> tuple[str, ...]:
        return *self.required, *["weights"] * self.weighted

    @property
    def hoistable(self) -> bool:
        return self.capacity is not None  # packed rows cannot cross into a loop

    @property
    def routing(self) -> tuple[int, int | None, int, tuple[int, int]]:
        """What all the ops on the same routes share."""
        return self.experts, self.capacity, self.groups, self.limit

    def chance(self, choices: int, experts: int) -> float:
        """That a token needs any of so many neighbouring experts, if it chooses evenly among those that it may."""
        (kept, shares), run = self.limit, self.experts // self.groups
        met = min(ceil_div(experts * shares, run), shares)
        among, chosen = run * kept / shares, choices // self.groups

        def missed(open_shares: int) -> float:
            wanted = open_shares * min(experts, run) / met
            return math.prod(max(1 - wanted / max(among - taken, 1), 0) for taken in range(chosen))

        ways = (math.comb(met, n) * math.comb(shares - met, kept - n) * missed(n) for n in range(min(met, kept) + 1))
        return max(1 - sum(ways) / math.comb(shares, kept), 0)

    def transfers(self, types: Types) -> Sequence[Transfer]:
        """Of an exchange: its tokens' rows, with a number for each choice, and the count of the rounds."""
        given = self.named(types)
        data = given.get("tokens") or given["rows"]
        row_bytes = data.shape[-1] * data.dtype.itemsize + given["slots"].shape[-1] * I32.itemsize
        counts = [Transfer("AllReduce", hop.group, 0) for hop in self.hops if hop.capacity]
        return [*(hop.transfer(row_bytes) for hop in self.hops), *counts]

    def signature(self, tokens: Dims, choices: Dims, buffer: Dims) -> Rule:
        dims = {"tokens": tokens, "rows": buffer, "slots": choices, "weights": choices}
        linear = [[number] for number, name in enumerate(self.operands) if name in ("tokens", "rows")]
        return Rule([dims[name] for name in self.operands], [dims[self.result]], linear=linear)

    def packings(self, inputs: Values) -> Sequence[Packing | None]:
        if self.capacity or self.result != "rows":
            return super().packings(inputs) if self.capacity else ()
        slots = self.named(inputs)["slots"]
        return [Packing(slots, tuple(range(slots.rank)), slots.shape[-1] / (self.experts * self.spread))]

    def rules(self, types: Types) -> Sequence[Rule]:
        """A device with whole expert groups needs only its own run of each token's choices: a static number."""
        tokens, buffer = self.factors(types)
        runs = [None, "expert"] if self.groups > 1 else [None]
        return [self.signature(tokens, (*tokens[:-1], run), buffer) for run in runs]

    def factors(self, types: Types) -> tuple[Dims, Dims]:
        """Those of the tokens, and of the rows."""
        groups, slot = range(types[1].rank - 2), "token" if self.capacity is None else "slot"
        return (*groups, "token", "feature"), ("expert", *groups, slot, "feature")

    def accepts(self, types: Types, rule: Rule, shards: dict[Factor, int]) -> bool:
        devices = shards.get("expert", 1)
        return (rule.inputs[1][-1] == "expert") == (devices > 1 and self.groups % devices == 0)

    def is_uniform_along(self, factor: Factor) -> bool:
        return super().is_uniform_along(factor) or (factor == "token" and not (self.capacity or self.hops))

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        op, operands = self.on_device(tiles)
        return b.add(op, *operands)

    def masked(self, tiles: Tiles) -> list[Value]:
        """The tiles, with no choices in the padding of the slots, and zeros in that of the features that are summed."""
        summed = {"feature"} & {*tiles.rule.summed(0)}
        data = [tiles.masked(operand, 0, summed) for operand in range(len(tiles.values))]
        return [data[0], tiles.masked(1, -1, tiles.rule.inputs[1]), *data[2:]]

    def on_device(self, tiles: Tiles) -> tuple[Routed, list[Value]]:
        """Each device keeps the choices that fall in its part of the buffer, and numbers their slots afresh."""
        b, experts, (data, slots, *more) = tiles.b, self._tile(tiles, "expert", self.experts), self.masked(tiles)
        capacity = self.capacity and self._tile(tiles, "slot", self.capacity)

        def local(index: Value, factor: str, tile: int) -> tuple[Value, Value]:
            index = tiles.to_local(index, factor, tile)
            return index, b.apply("and", b.apply("ge", index, 0), b.apply("lt", index, tile))

        if self.capacity and capacity and tiles.group("slot"):
            expert, has_expert = local(b.apply("floordiv", slots, self.capacity), "expert", experts)
            position, has_position = local(b.apply("mod", slots, self.capacity), "slot", capacity)
            is_here = b.apply("and", has_expert, has_position)
            slots = b.where(is_here, b.apply("add", b.mul(expert, capacity), position), -1)
        elif group := tiles.group("expert"):
            slots = b.within(slots, group, experts * (capacity or 1))
        spread = 1 if tiles.rule.inputs[1][-1] else ceil_div(self.experts, experts)
        local_op = replace(self, experts=experts, capacity=capacity, groups=1, limit=(1, 1), spread=spread)
        return local_op, [data, slots, *more]

    @staticmethod
    def _tile(tiles: Tiles, factor: str, size: int) -> int:
        group = tiles.group(factor)
        return ceil_div(size, group.size) if group else size

    def to_rows(self, b: Builder, tokens: Value, slots: Value, weights: Value | None = None) -> Value:
        op = Dispatch(*self.routing, weighted=bool(weights))
        return b.one(op, tokens, slots, *filter(None, [weights]))

    def to_tokens(self, b: Builder, rows: Value, slots: Value, weights: Value | None = None) -> Value:
        op = Combine(*self.routing, weighted=bool(weights))
        return b.one(op, rows, slots, *filter(None, [weights]))

    def weights_gradient(self, b: Builder, node: Node, rows: Value, tokens: Value) -> Value | None:
        dots, weights = RowDots(*self.routing), node.operands.get("weights")
        return weights and b.cast(b.one(dots, rows, node.operands["slots"], tokens), weights.dtype)


class Dispatch(Routed):
    """The tokens' rows, with zeros in empty slots."""

    required, result = ("tokens", "slots"), "rows"
    picks = takes_8_bits = True

    def infer(self, types: Types) -> Types:
        *groups, tokens, width = *(self.all_tokens or types[0].shape[:-1]), types[0].shape[-1]
        assert types[1].shape[:-1] == types[0].shape[:-1]
        return [TensorType(types[0].dtype, (self.experts, *groups, self.capacity or virtual_rows(tokens), width))]

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        g = only(cotangents)
        return [self.to_tokens(b, g, *node.inputs[1:]), None, self.weights_gradient(b, node, g, node.inputs[0])]

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"dispatch({', '.join(args)}{', None' * (not self.weighted)}, {self.experts}, {self.capacity})"


class Combine(Routed):
    """For each token, the weighted sum of its rows."""

    required, result = ("rows", "slots"), "tokens"

    def infer(self, types: Types) -> Types:
        return [TensorType(types[0].dtype, (*types[1].shape[:-1], types[0].shape[-1]))]

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        g = only(cotangents)
        return [self.to_rows(b, g, *node.inputs[1:]), None, self.weights_gradient(b, node, node.inputs[0], g)]

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"combine({', '.join(args)}{', None' * (not self.weighted)})"


class RowDots(Routed):
    """Each choice's row times its token."""

    required, result = ("rows", "slots", "tokens"), "weights"
    template = "row_dots({0}, {2}, {1})"

    def infer(self, types: Types) -> Types:
        return [TensorType(types[0].dtype, types[1].shape)]

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        (rows, slots, tokens), g = node.inputs, only(cotangents)
        return [self.to_rows(b, tokens, slots, g), None, self.to_tokens(b, rows, slots, g)]
