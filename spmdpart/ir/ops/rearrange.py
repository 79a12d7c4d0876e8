"""The one op behind slice, pad, concatenate, roll and flip."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

from spmdpart.ir.graph import Node, Value
from spmdpart.ir.op import Cotangents, Dims, Op, Rule, Types, Values, only
from spmdpart.ir.ops.collectives import Realign
from spmdpart.ir.shifts import Piece, Shift
from spmdpart.ir.types import TensorType, resized

if TYPE_CHECKING:
    from spmdpart.ir import Builder, Tiles

# Up to this many operands, each can be whole or split by itself. Beyond it, the smallest are whole together.
FEW_OPERANDS = 3


class Rearrange(Op):
    """Zeros of `size` along `axis`, overlaid with pieces of the operands.

    The pieces are in order and do not interleave. Their steps in the result are positive.
    """

    axis: int
    size: int
    pieces: tuple[Piece, ...]
    is_light = picks = moves = is_copy = True

    @property
    def attributes(self) -> str:
        return f"axis={self.axis}"

    def infer(self, types: Types) -> Types:
        (result,) = {TensorType(t.dtype, resized(t.shape, self.axis, self.size)) for t in types}
        return [result]

    def fold(self, b: Builder, inputs: Values) -> Value | None:
        x, filled = inputs[0], sum(piece.length for piece in self.pieces)
        if self.pieces == (Piece(0, 0, 1, 0, 1, self.size),) and x.shape[self.axis] == self.size:
            return x
        shape = resized(x.shape, self.axis, self.size)
        if len(inputs) == 1 and filled == self.size and (number := b.constant_of(x)) is not None:
            return b.constant(number, x.dtype, shape)
        return None if filled else b.constant(0, x.dtype, shape)

    def rules(self, types: Types) -> Sequence[Rule]:
        """Each operand is split or whole along the axis. Or all are split, and each device adds what it holds."""
        split: Dims = tuple(range(types[0].rank))
        whole = tuple(None if dim == self.axis else dim for dim in split)
        sizes, linear = [t.shape[self.axis] for t in types], [range(len(types))]
        if len(types) <= FEW_OPERANDS:
            choices = list(product([split, whole], repeat=len(types)))
        else:
            choices = [tuple(whole if size <= limit else split for size in sizes) for limit in sorted({-1, *sizes})]
        shifted = [Rule(inputs, [split], across=[self.axis], linear=linear) for inputs in choices]
        return [*shifted, Rule([split] * len(types), [whole], linear=linear)]

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        group = tiles.group(self.axis)
        if not group:
            return b.add(self, *tiles.values)
        whole = tuple(not operand.layout.dims[self.axis] for operand in tiles.inputs)
        held, width = tuple(x.shape[self.axis] for x in tiles.values), tiles.result_shape[self.axis]
        local = not tiles.outputs[0].layout.dims[self.axis]
        shift = Shift(group.size, held, whole, self.pieces, 0 if local else width, width, local)
        return b.add(Realign(group, self.axis, shift), *tiles.values)

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        results = []
        for operand, x in enumerate(node.inputs):
            pieces = sorted((_transposed(p) for p in self.pieces if p.operand == operand), key=lambda p: p.start)
            results.append(b.one(Rearrange(self.axis, x.shape[self.axis], tuple(pieces)), only(cotangents)))
        return results

    def code(self, node: Node, args: Sequence[str]) -> str:
        pieces = [piece for piece in self.pieces if piece.length]
        ends = [*(piece.start for piece in pieces[1:]), self.size]
        parts, filled = [], 0
        for piece, end in zip(pieces, ends):
            part = args[piece.operand]
            if (piece.source, piece.source_step, piece.length) != (0, 1, node.inputs[piece.operand].shape[self.axis]):
                stop = piece.source + (piece.length - 1) * piece.source_step + (1 if piece.source_step > 0 else -1)
                step = f":{piece.source_step}" if piece.source_step != 1 else ""
                part += f"[{':, ' * self.axis}{piece.source}:{stop if stop >= 0 else ''}{step}]"
            zeros = piece.start - filled, end - piece.start - (piece.length - 1) * piece.step - 1, piece.step - 1
            parts.append(f"pad_along({part}, {self.axis}, {zeros})" if any(zeros) else part)
            filled = end
        return f"jnp.concatenate([{', '.join(parts)}], {self.axis})" if len(parts) > 1 else parts[0]


def _transposed(piece: Piece) -> Piece:
    _, source, source_step, start, step, length = piece
    if source_step > 0:
        return Piece(0, start, step, source, source_step, length)
    return Piece(0, start + (length - 1) * step, -step, source + (length - 1) * source_step, -source_step, length)
