"""Loops, and the ops that mark a value without changing it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import field, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from spmdpart.ir.graph import Block, Node
from spmdpart.ir.layout import Pin, format_pin
from spmdpart.ir.op import Cotangents, Op, Rule, Types, Values, only
from spmdpart.ir.schedule import Order
from spmdpart.ir.types import TensorType

if TYPE_CHECKING:
    from spmdpart.ir import Builder, Tiles


class Pipeline(NamedTuple):
    """The devices of `axis` each take `virtual` runs of a loop's trips. Microbatches cut `dim` of its carries."""

    axis: str
    microbatches: int
    virtual: int = 1
    dim: int = 0
    order: Order = "1f1b"


class Guard(NamedTuple):
    """In which trips of the loop around it a guarded loop runs, and what share of all trips those are."""

    trips: frozenset[int]
    share: float


class Scan(Op):
    """A loop of `length` trips.

    With `remat`, a gradient keeps the carries and the results of the contractions in `keeps`, and runs the rest again.
    With a `guard` it is a conditional: its one trip runs if its first carry is not negative, and makes that -1.
    """

    body: Block = field(repr=False)
    length: int
    reverse: bool = field(default=False, repr=False)
    remat: bool = field(default=False, repr=False)
    keeps: frozenset[Hashable] = field(default=frozenset(), repr=False)
    pipeline: Pipeline | None = field(default=None, repr=False)
    guard: Guard | None = field(default=None, repr=False)
    aliasing = "overwrite"

    @property
    def carries(self) -> int:
        return self.body.carries

    @property
    def block(self) -> Block:
        return self.body

    @property
    def trips(self) -> float:
        return self.guard.share if self.guard else self.length

    @property
    def options(self) -> dict[str, Any]:
        """What a rebuilt loop must keep, as `Loop.close` takes it."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("body", "length")}

    def infer(self, types: Types) -> Types:
        def outer(values: Values) -> list[TensorType]:
            stacks = [TensorType(value.dtype, (self.length, *value.shape)) for value in values[self.carries :]]
            return [*(value.type for value in values[: self.carries]), *stacks]

        results = outer(self.body.outputs)
        assert outer(self.body.inputs) == list(types), "the body does not fit the operands"
        assert results[: self.carries] == list(types[: self.carries]), "a carry changes its type"
        return results


class Marker(Op):
    """Gives its first operand back, and leaves no code. Any other operand is not read."""

    aliasing = "view"
    moves = is_copy = True
    passes_sums: ClassVar[bool] = True

    def rule(self, types: Types) -> Rule:
        dims, others = tuple(range(types[0].rank)), [(None,) * type.rank for type in types[1:]]
        return Rule([dims, *others], [dims], linear=[[0]] * self.passes_sums, unread=range(1, len(types)))

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        return tiles.values[:1]

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return cotangents


class Shard(Marker):
    """An annotation. It pins its result's layout, but not its operand's or its gradient's."""

    pin: Pin
    passes_sums = False

    @property
    def attributes(self) -> str:
        return format_pin(self.pin)


class Working(Shard):
    """The copy of a weight that a step works with, or that copy's gradient, whose sum may still be pending."""

    passes_sums = True

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return b.add(self, only(cotangents))


class StopGradient(Marker):
    is_differentiable = False

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return []


class Distinct(Marker):
    """Keeps a tensor that has a gradient of its own from being merged with an equal one, or folded into its users."""

    key: int | str = field(repr=False)


class GradientOf(Marker):
    """The first operand is the gradient of the second, whose annotations flow to it."""

    def rule(self, types: Types) -> Rule:
        dims = tuple(range(types[0].rank))
        return Rule([dims, dims], [dims], linear=[[0]], unread=[1])


class After(Marker):
    """The first operand, once the second is ready. It keeps a recomputation from merging with the original."""

    passes_sums = False
    template = "lax.optimization_barrier(({0}, {1}))[0]"

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        return b.add(self, *tiles.values)


class Grad(Op):
    """The gradient of the first operand, a scalar, with respect to the second. Differentiation replaces it.

    Unless it `follows` the second operand's annotations, it does not keep that operand alive.
    """

    follows: bool = field(default=True, repr=False)

    def infer(self, types: Types) -> Types:
        return types[1:]

    def rule(self, types: Types) -> Rule:
        dims = tuple(range(types[1].rank))
        return Rule([(), dims], [dims])
