"""The contraction of two tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from spmdpart.ir.graph import Node
from spmdpart.ir.op import PRODUCT, Cotangents, Factor, Op, Rule, Types, Values, only
from spmdpart.ir.types import DType, TensorType

if TYPE_CHECKING:
    from spmdpart.ir.builder import Builder


class Einsum(Op):
    """No letter repeats within a tensor, each stands in at least two of the three, and none broadcasts."""

    lhs: str
    rhs: str
    out: str
    dtype: DType
    precise: bool = False  # an accelerator may not round f32 operands
    takes_8_bits = True
    combiner = "sum"
    powers = PRODUCT

    @property
    def spec(self) -> str:
        return f"{self.lhs},{self.rhs}->{self.out}"

    @property
    def attributes(self) -> str:
        return f'"{self.spec}"'

    def sizes(self, types: Types) -> dict[str, int]:
        return dict(zip(self.lhs + self.rhs, types[0].shape + types[1].shape, strict=True))

    def infer(self, types: Types) -> Types:
        sizes = self.sizes(types)
        assert types[0] == (types[1].dtype, tuple(sizes[letter] for letter in self.lhs)), f"{self.spec} on {types}"
        return [TensorType(self.dtype, tuple(sizes[letter] for letter in self.out))]

    def rule(self, types: Types) -> Rule:
        return Rule([tuple(self.lhs), tuple(self.rhs)], [tuple(self.out)], linear=[[0], [1]])

    def is_uniform_along(self, factor: Factor) -> bool:
        return True

    def widened(self, b: Builder, operands: Values) -> tuple[Op, Values]:
        if operands[0].dtype is not operands[1].dtype:
            _, operands = super().widened(b, operands)
        return replace(self, dtype=self.dtype.wide), operands

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        x, y = node.inputs
        g = b.cast(only(cotangents), x.dtype)
        return [
            b.einsum(f"{self.out},{self.rhs}->{self.lhs}", g, y),
            b.einsum(f"{self.lhs},{self.out}->{self.rhs}", x, g),
        ]

    def flops(self, types: Types) -> int:
        return 2 * math.prod(self.sizes(types).values())

    def code(self, node: Node, args: Sequence[str]) -> str:
        wider = f", {self.dtype.code}" if self.dtype is not node.inputs[0].dtype else ""
        return f"einsum({self.spec!r}, {args[0]}, {args[1]}{wider}{', precise=True' * self.precise})"
