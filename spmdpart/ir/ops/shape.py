"""Ops that change only the shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field
from typing import TYPE_CHECKING

from spmdpart.base import Error
from spmdpart.ir.graph import Node, Value
from spmdpart.ir.op import Cotangents, Op, Rule, Shaped, Types, Values, aligned, only
from spmdpart.ir.ops.collectives import Realign
from spmdpart.ir.ops.constants import Iota
from spmdpart.ir.types import Shape, TensorType, broadcast_shapes

if TYPE_CHECKING:
    from spmdpart.ir import Builder, Tiles


def matching_runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of dimensions that hold the same entries in both shapes. Spare 1s are in none.

    (6, 4, 1, 5), (2, 12, 5)  ->  [0:2] with [0:2], and [3:4] with [2:3]
    """
    runs, i, j = [], 0, 0
    while i < len(old) and j < len(new) and 0 not in old:
        if old[i] != new[j] and 1 in (old[i], new[j]):
            i, j = i + (old[i] == 1), j + (new[j] == 1)
            continue
        stop_i, stop_j = i + 1, j + 1
        while (left := math.prod(old[i:stop_i])) != (right := math.prod(new[j:stop_j])):
            stop_i, stop_j = stop_i + (left < right), stop_j + (right < left)
        runs.append((slice(i, stop_i), slice(j, stop_j)))
        i, j = stop_i, stop_j
    return runs


class Reshape(Shaped):
    """On a tile, `runs` are those of the whole tensor. Its sizes would not say which of two 1s is the experts'."""

    shape: Shape = field(repr=False)
    runs: Sequence[tuple[slice, slice]] = field(default=(), repr=False, compare=False)
    aliasing = "view"
    moves = is_copy = True
    template = "{0}.reshape({op.shape})"

    def infer(self, types: Types) -> Types:
        result = TensorType(types[0].dtype, self.shape)
        if result.size != types[0].size:
            raise Error(
                f"cannot reshape {types[0]} to {list(self.shape)}",
                notes=[f"it has {types[0].size:,} entries, and the new shape holds {result.size:,}"],
                help="write -1 for one size to have it worked out",
            )
        return [result]

    def fold(self, b: Builder, inputs: Values) -> Value | None:
        (x,), op = inputs, b.op_of(inputs[0])
        if x.shape == self.shape:
            return x
        if (number := b.constant_of(x)) is not None:
            return b.constant(number, x.dtype, self.shape)
        if isinstance(op, Iota) and x.shape[op.dim] == x.type.size and x.type.size in self.shape:
            return b.one(Iota(self.shape, self.shape.index(x.type.size)))
        if isinstance(op, Reshape) and b.producers[x].inputs[0].shape == self.shape:
            return b.producers[x].inputs[0]
        return None

    def rule(self, types: Types) -> Rule:
        old: list[int | None] = [None] * types[0].rank
        new: list[int | None] = [None] * len(self.shape)
        regrouped = []
        for factor, (source, target) in enumerate(self.runs or matching_runs(types[0].shape, self.shape)):
            old[source], new[target] = [factor] * len(old[source]), [factor] * len(new[target])
            if len(old[source] + new[target]) > 2:
                regrouped.append(factor)
        return Rule([tuple(old)], [tuple(new)], across=regrouped, linear=[[0]])

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        """A tile of a run is one stretch of its entries. If the stretches differ in length, their ends move."""
        (x,), whole, result = tiles.values, tiles.inputs[0].type.shape, tiles.result_shape
        runs = matching_runs(whole, tiles.outputs[0].type.shape)
        lengths = [math.prod(x.shape[source]) for source, _ in runs]
        for factor, (source, target) in enumerate(runs):
            size, wanted, group = math.prod(whole[source]), math.prod(result[target]), tiles.group(factor)
            if group and lengths[factor] != wanted:
                unit = math.gcd(size, wanted, lengths[factor])
                x = b.reshape(x, [*lengths[:factor], lengths[factor] // unit, unit, *lengths[factor + 1 :]])
                x = b.one(Realign.retiling(group, factor, size // unit, x.shape[factor], wanted // unit), x)
                lengths[factor] = wanted
        return b.add(Reshape(result, runs if x is tiles.values[0] else ()), x)

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return [b.reshape(only(cotangents), node.inputs[0].shape)]


class Transpose(Op):
    order: tuple[int, ...]
    is_light = moves = is_copy = True
    template = "{0}.transpose({op.order})"

    def infer(self, types: Types) -> Types:
        return [TensorType(types[0].dtype, tuple(types[0].shape[dim] for dim in self.order))]

    def fold(self, b: Builder, inputs: Values) -> Value | None:
        (x,), op = inputs, b.op_of(inputs[0])
        if self.order == tuple(range(x.rank)):
            return x
        if isinstance(op, Transpose):
            return b.transpose(b.producers[x].inputs[0], [op.order[dim] for dim in self.order])
        return None

    def rule(self, types: Types) -> Rule:
        return Rule([tuple(range(len(self.order)))], [self.order], linear=[[0]])

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return [b.transpose(only(cotangents), map(self.order.index, range(len(self.order))))]


class Broadcast(Shaped):
    shape: Shape = field(repr=False)
    is_light = moves = is_copy = True
    template = "jnp.broadcast_to({0}, {op.shape})"

    def infer(self, types: Types) -> Types:
        if broadcast_shapes(types[0].shape, self.shape) != self.shape:
            raise Error(f"cannot broadcast {types[0]} to {list(self.shape)}", help="only a size of 1 can grow")
        return [TensorType(types[0].dtype, self.shape)]

    def fold(self, b: Builder, inputs: Values) -> Value | None:
        (x,) = inputs
        if (number := b.constant_of(x)) is not None:
            return b.constant(number, x.dtype, self.shape)
        return x if x.shape == self.shape else None

    def rule(self, types: Types) -> Rule:
        return Rule([aligned(types[0].shape, self.shape)], [tuple(range(len(self.shape)))], linear=[[0]])

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        return [b.broadcast(tiles.values[0], tiles.result_shape)]

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return [b.unbroadcast(only(cotangents), node.inputs[0].shape)]
