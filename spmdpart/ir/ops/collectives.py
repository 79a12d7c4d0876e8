"""Ops that only a partitioned graph holds: collectives, and a device's own position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field
from functools import lru_cache
from typing import Literal

from spmdpart.ir.graph import Node
from spmdpart.ir.groups import Group
from spmdpart.ir.op import Op, Rule, Transfer, Types
from spmdpart.ir.shifts import Piece, Shift, rounds_of
from spmdpart.ir.types import BOOL, I32, TensorType, resized

KINDS = ("AllToAll", "AllGather", "AllReduce", "ReduceScatter", "CollectivePermute")


def _scaled(type: TensorType, dim: int, times: int = 1, over: int = 1) -> TensorType:
    assert type.shape[dim] % over == 0, f"{over} does not divide dimension {dim} of {type}"
    return TensorType(type.dtype, resized(type.shape, dim, type.shape[dim] * times // over))


def _transposed_bytes(operand: TensorType, dim: int, times: int = 1) -> int:
    """A collective sends contiguous pieces, so along an inner dimension it works on a transposed copy."""
    return times * operand.bytes if math.prod(operand.shape[:dim]) > 1 else 0


def _arithmetic(template: str, node: Node, operand: str) -> str:
    """Booleans travel as bytes: JAX would widen them to 32 bits to add them."""
    if node.inputs[0].dtype is BOOL:
        return template.replace("$", f"{operand}.astype(jnp.int8)", 1) + ".astype(jnp.bool)"
    return template.replace("$", operand, 1)


class DeviceIndex(Op):
    """This device's place in the group."""

    group: Group

    def infer(self, types: Types) -> Types:
        return [TensorType(I32, ())]

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"lax.axis_index({self.group.arguments})" if self.group.is_whole_axes else f"{self.group.code}.own()"


class OwnTile(Op):
    """Of `tiles` equal parts of a dimension, the one that the second operand names."""

    dim: int
    tiles: int
    is_light = picks = True

    def infer(self, types: Types) -> Types:
        return [_scaled(types[0], self.dim, over=self.tiles)]

    def rule(self, types: Types) -> Rule:
        dims = tuple(None if dim == self.dim else dim for dim in range(types[0].rank))
        return Rule([dims, ()], [dims], linear=[[0]])

    def code(self, node: Node, args: Sequence[str]) -> str:
        size = node.outputs[0].shape[self.dim]
        return f"lax.dynamic_slice_in_dim({args[0]}, {args[1]} * {size}, {size}, {self.dim})"


class Collective(Op):
    group: Group = field(repr=False)

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def attributes(self) -> str:
        return ", ".join(filter(None, [f"over {self.group}", super().attributes]))

    def share(self) -> float:
        """Bytes received for each byte of the operand."""
        return (self.group.size - 1) / self.group.size

    def transfers(self, types: Types) -> Sequence[Transfer]:
        return [Transfer(self.name, self.group, self.share() * types[0].bytes)]


class Tiled(Collective):
    """Each device sends a tile to every other. If they are on different CPU hosts, it goes in pieces."""

    joins_cpu_hosts: bool = field(default=False, repr=False, kw_only=True)

    @property
    def nests_collectives(self) -> bool:
        return self.joins_cpu_hosts

    def either(self, plain: str, operand: str, split: int | None, concat: int | None) -> str:
        in_pieces = f"between_hosts({operand}, {split}, {concat}, {self.group.code}) if on_cpu_hosts() else "
        return in_pieces * self.joins_cpu_hosts + plain


class AllGather(Tiled):
    dim: int

    def code(self, node: Node, args: Sequence[str]) -> str:
        call = f"lax.all_gather({args[0]}, {self.group.arguments}, axis={self.dim}, tiled=True)"
        return self.either(call, args[0], None, self.dim)

    def infer(self, types: Types) -> Types:
        return [_scaled(types[0], self.dim, times=self.group.size)]

    def share(self) -> float:
        return self.group.size - 1

    def scratch(self, types: Types) -> int:
        return _transposed_bytes(types[0], self.dim, self.group.size)


class AllReduce(Collective):
    kind: Literal["sum", "max", "min"] = "sum"

    def share(self) -> float:
        return 2 * (self.group.size - 1) / self.group.size

    def code(self, node: Node, args: Sequence[str]) -> str:
        if self.kind != "sum" and node.inputs[0].dtype.is_float:
            return f"float_extreme(lax.p{self.kind}, {args[0]}, {self.group.arguments})"
        return _arithmetic(f"lax.p{self.kind}($, {self.group.arguments})", node, args[0])


class ReduceScatter(Tiled):
    dim: int

    def infer(self, types: Types) -> Types:
        return [_scaled(types[0], self.dim, over=self.group.size)]

    def scratch(self, types: Types) -> int:
        return _transposed_bytes(types[0], self.dim)

    def code(self, node: Node, args: Sequence[str]) -> str:
        call = f"lax.psum_scatter($, {self.group.arguments}, scatter_dimension={self.dim}, tiled=True)"
        return self.either(_arithmetic(call, node, args[0]), args[0], self.dim, None)


class AllToAll(Tiled):
    split: int
    concat: int

    def code(self, node: Node, args: Sequence[str]) -> str:
        options = f"split_axis={self.split}, concat_axis={self.concat}, tiled=True"
        return self.either(
            f"lax.all_to_all({args[0]}, {self.group.arguments}, {options})", args[0], self.split, self.concat
        )

    def infer(self, types: Types) -> Types:
        return [_scaled(_scaled(types[0], self.split, over=self.group.size), self.concat, times=self.group.size)]

    def scratch(self, types: Types) -> int:
        return _transposed_bytes(types[0], max(self.split, self.concat))


class Permutation(Collective):
    @property
    def name(self) -> str:
        return "CollectivePermute"

    def share(self) -> float:
        return 1


class Reorder(Permutation):
    """The i-th device of `group` sends to the i-th of `target`, which is the same devices in another order."""

    target: Group
    template = "reorder({0}, {op.group.code}, {op.target.code})"


class Rotate(Permutation):
    """Each device sends to the one `by` places on. Without `wrap`, those that get nothing get zeros."""

    by: int
    wrap: bool
    template = "rotate({0}, {op.group.code}, {op.by}, wrap={op.wrap})"


class Realign(Permutation):
    """Move the boundaries between shards along `dim`, in as many CollectivePermutes as that takes, maybe none."""

    dim: int
    shift: Shift = field(repr=False)

    @classmethod
    def retiling(cls, group: Group, dim: int, size: int, tile: int, new_tile: int) -> Realign:
        return cls(group, dim, Shift(group.size, (tile,), (False,), (Piece(0, 0, 1, 0, 1, size),), new_tile, new_tile))

    @property
    def name(self) -> str:
        return super().name if _lengths_sent(self.shift) else "realign"

    def infer(self, types: Types) -> Types:
        return [TensorType(types[0].dtype, resized(types[0].shape, self.dim, self.shift.width))]

    def rule(self, types: Types) -> Rule:
        """One that sends nothing can stand among packed rows."""
        dims = tuple(None if dim == self.dim else dim for dim in range(types[0].rank))
        return Rule([dims] * len(types), [dims])

    def transfers(self, types: Types) -> Sequence[Transfer]:
        entry = TensorType(types[0].dtype, resized(types[0].shape, self.dim)).bytes
        return [Transfer(self.name, self.group, length * entry) for length in _lengths_sent(self.shift)]

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"realign([{', '.join(args)}], {self.dim}, {self.group.code}, {self.shift!r})"


@lru_cache(2**12)
def _lengths_sent(shift: Shift) -> list[int]:
    return [longest.length for longest, *_ in rounds_of(shift) if longest.sender != longest.receiver]
