"""Moving tokens to experts and back.

`slots` is i32[..., S, K]: where each of a token's K choices goes, or -1 for nowhere. With a capacity C it is
`expert * C + position`. Without one it is the expert, and the [E, ..., S, M] buffer is virtual: row s of expert e
stands for token s's choice of e, and the compiler packs the rows that exist (see `spmdpart.ir.rows`).

`Dispatch`, `Combine` and `RowDots` are each other's gradients.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from spmdpart.ir.graph import Node, Value
from spmdpart.ir.layout import Axes
from spmdpart.ir.op import Cotangents, Dims, Factor, Op, Rule, Types, Values, only
from spmdpart.ir.types import TensorType, ceil_div

if TYPE_CHECKING:
    from spmdpart.ir.builder import Builder
    from spmdpart.ir.tiles import Tiles


def virtual_rows(tokens: int) -> int:
    """The size of a virtual buffer's row dimension. A size of 1 would be taken for one that broadcasts."""
    return max(tokens, 2)


@dataclass(frozen=True)
class AssignSlots(Op):
    """(experts) -> slots. First choices come first, in token order. An expert outside [0, experts) is no choice."""

    experts: int
    capacity: int

    def infer(self, types: Types) -> Types:
        return types

    def rule(self, types: Types) -> Rule:
        dims = (*range(types[0].rank - 2), None, None)
        return Rule([dims], [dims])

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"assign_slots({args[0]}, {self.experts}, {self.capacity})"


@dataclass(frozen=True)
class Nested:
    """In a rule, a dimension that is split by the axes of `outer`, and each part again by those of `inner`."""

    outer: Factor
    inner: Factor

    def axes(self, split: Mapping[Factor, Axes]) -> Axes:
        return split.get(self.outer, ()) + split.get(self.inner, ())


class Exchange(Protocol):
    """A way for a routing op to move its own tokens. See `spmdpart.passes.layout.exchange`."""

    def partition(self, op: Routed, tiles: Tiles) -> Value: ...


@dataclass(frozen=True)
class Routed(Op):
    """An op whose second operand is `slots`.

    With `groups`, the choices come in that many equal runs, each from its own contiguous share of the experts, as
    in MoGE. On a device, its choices are spread over `spread` times as many experts as it has. After a
    ragged exchange it is `placed`: one more operand, the last, says in which row each token stands.
    """

    experts: int
    capacity: int | None
    groups: int = field(default=1, repr=False)
    spread: int = field(default=1, repr=False)
    placed: bool = field(default=False, repr=False)
    exchange: Exchange | None = field(default=None, repr=False)

    @property
    def hoistable(self) -> bool:
        return self.capacity is not None  # packed rows cannot cross into a loop

    def signature(self, tokens: Dims, choices: Dims, buffer: Dims, operands: int) -> Rule:
        raise NotImplementedError

    def rules(self, types: Types) -> Sequence[Rule]:
        """A device with whole expert groups needs only its own run of each token's choices: a static number."""
        if self.placed:  # a token's row may stand anywhere, so nothing can be cut any more
            return [Rule([(None,) * type.rank for type in types], [(None,) * self.infer(types)[0].rank])]
        groups, slot = range(types[1].rank - 2), "token" if self.capacity is None else "slot"
        tokens, buffer = (*groups, "token", "feature"), ("expert", *groups, slot, "feature")
        runs = [None, "expert"] if self.groups > 1 else [None]
        rules = [self.signature(tokens, (*groups, "token", run), buffer, len(types)) for run in runs]
        return [*rules, self._exchange_rule(tokens, buffer, len(types))] if self.exchange else rules

    def _exchange_rule(self, tokens: Dims, buffer: Dims, operands: int) -> Rule:
        """The experts' axes also split the tokens' first dimension.

        Without a capacity the choices stay as in the first rule, so that all the ops on the same packed rows agree
        on them, whichever rule each has.
        """
        first = Nested(tokens[0], "expert")
        choices = (first if self.capacity else tokens[0], *tokens[1:-1], None)
        rule = self.signature((first, *tokens[1:]), choices, buffer, operands)
        return replace(rule, across=["expert"], settled=[first.outer, first.inner] if first in rule.outputs[0] else [])

    def accepts(self, types: Types, rule: Rule, shards: dict[Factor, int]) -> bool:
        devices = shards.get("expert", 1)
        if rule.across:
            outer = shards.get(0 if types[1].rank > 2 else "token", 1)
            tiles_nest = outer == 1 or ceil_div(types[1].shape[0], outer) % devices == 0
            if devices == 1 or "slot" in shards or not tiles_nest:
                return False
        return (rule.inputs[1][-1] == "expert") == (devices > 1 and self.groups % devices == 0)

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        if self.exchange and tiles.rule.across:
            return [self.exchange.partition(self, tiles)]
        op, operands = self.on_device(tiles)
        return b.add(op, *operands)

    def operands(self, tiles: Tiles) -> list[Value]:
        """The tiles, with no choices in the padding of the slots, and zeros in that of the features that are summed."""
        summed = {"feature"} & {*tiles.rule.summed(0)}
        data = [tiles.masked(operand, 0, summed) for operand in range(len(tiles.values))]
        return [data[0], tiles.masked(1, -1, tiles.rule.inputs[1]), *data[2:]]

    def on_device(self, tiles: Tiles) -> tuple[Routed, list[Value]]:
        """Each device keeps the choices that fall in its part of the buffer, and numbers their slots afresh."""
        b, experts, (data, slots, *more) = tiles.b, self._tile(tiles, "expert", self.experts), self.operands(tiles)
        capacity = self.capacity and self._tile(tiles, "slot", self.capacity)

        def local(index: Value, factor: str, tile: int) -> tuple[Value, Value]:
            index = tiles.to_local(index, factor, tile)
            return index, b.apply("and", b.apply("ge", index, 0), b.apply("lt", index, tile))

        if self.capacity and capacity and tiles.group("slot"):
            expert, has_expert = local(b.apply("floordiv", slots, self.capacity), "expert", experts)
            position, has_position = local(b.apply("mod", slots, self.capacity), "slot", capacity)
            slots = b.where(
                b.apply("and", has_expert, has_position), b.apply("add", b.mul(expert, capacity), position), -1
            )
        elif tiles.group("expert"):
            slots, is_here = local(slots, "expert", experts * (capacity or 1))
            slots = b.where(is_here, slots, -1)
        spread = 1 if tiles.rule.inputs[1][-1] else ceil_div(self.experts, experts)
        return type(self)(experts, capacity, spread=spread), [data, slots, *more]

    @staticmethod
    def _tile(tiles: Tiles, factor: str, size: int) -> int:
        group = tiles.group(factor)
        return ceil_div(size, group.size) if group else size

    def to_rows(self, b: Builder, *operands: Value) -> Value:
        return b.one(Dispatch(self.experts, self.capacity, self.groups), *operands)

    def to_tokens(self, b: Builder, *operands: Value) -> Value:
        return b.one(Combine(self.experts, self.capacity, self.groups), *operands)

    def weights_gradient(self, b: Builder, node: Node, rows: Value, tokens: Value) -> Cotangents:
        dots = RowDots(self.experts, self.capacity, self.groups)
        return [b.cast(b.one(dots, rows, node.inputs[1], tokens), weights.dtype) for weights in node.inputs[2:]]


@dataclass(frozen=True)
class Dispatch(Routed):
    """(x [..., S, M], slots[, weights]) -> [E, ..., C, M], with zeros in empty slots"""

    picks = True

    def infer(self, types: Types) -> Types:
        *groups, tokens, width = types[0].shape
        assert types[1].shape[:-1] == types[0].shape[:-1]
        return [TensorType(types[0].dtype, (self.experts, *groups, self.capacity or virtual_rows(tokens), width))]

    def signature(self, tokens: Dims, choices: Dims, buffer: Dims, operands: int) -> Rule:
        return Rule([tokens, choices, choices][:operands], [buffer], linear=[[0]])

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        g = only(cotangents)
        return [self.to_tokens(b, g, *node.inputs[1:]), None, *self.weights_gradient(b, node, g, node.inputs[0])]

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"dispatch({', '.join([*args, 'None'][:3])}, {self.experts}, {self.capacity})"


@dataclass(frozen=True)
class Combine(Routed):
    """(y [E, ..., C, N], slots[, weights]) -> [..., S, N]: the weighted sum over each token's choices"""

    def infer(self, types: Types) -> Types:
        return [TensorType(types[0].dtype, (*types[1].shape[:-1], types[0].shape[-1]))]

    def signature(self, tokens: Dims, choices: Dims, buffer: Dims, operands: int) -> Rule:
        return Rule([buffer, choices, choices][:operands], [tokens], linear=[[0]])

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        g = only(cotangents)
        return [self.to_rows(b, g, *node.inputs[1:]), None, *self.weights_gradient(b, node, node.inputs[0], g)]

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"combine({', '.join([*args, 'None'][:3])})"


@dataclass(frozen=True)
class RowDots(Routed):
    """(y [E, ..., C, N], slots, x [..., S, N]) -> [..., S, K]: each choice's row times its token"""

    def infer(self, types: Types) -> Types:
        return [TensorType(types[0].dtype, types[1].shape)]

    def signature(self, tokens: Dims, choices: Dims, buffer: Dims, operands: int) -> Rule:
        return Rule([buffer, choices, tokens], [choices], linear=[[0], [2]])

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        (rows, slots, tokens), g = node.inputs, only(cotangents)
        return [self.to_rows(b, tokens, slots, g), None, self.to_tokens(b, rows, slots, g)]

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"row_dots({args[0]}, {args[2]}, {args[1]})"
