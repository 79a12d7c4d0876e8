"""A loop over blocks of packed rows, and the ops that stand only in its body.

Each block holds rows of one expert. `spmdpart.kernels.packed` says how they are found.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, field, replace
from typing import Literal, NamedTuple

from spmdpart.ir.graph import Block, Node
from spmdpart.ir.kernel_sizes import CPU_BLOCK_ROWS, PANEL, Batch
from spmdpart.ir.op import Backend, Op, Types
from spmdpart.ir.types import BF16, F16, F32, DType, Shape, TensorType, ceil_div


class BlockRows(int):
    """The rows in a block, or in each tile of a batch. Code leaves the number to the device that runs it."""

    def __repr__(self) -> str:
        return "block.size"


class BlockTiles(int):
    """The size along the experts: 1 in a block, and the number of tiles in a batch."""

    def __repr__(self) -> str:
        return "block.tiles"


class Usage(NamedTuple):
    """What even routing makes of batches: their number, and in each the shares of tiles and of experts with rows."""

    trips: int
    tiles: float
    experts: float


def usage(batch: Batch, rows: float, experts: int) -> Usage:
    if batch.is_dense:
        return Usage(math.ceil(rows / experts / batch.size), 1, 1)
    chosen = experts * (1 - (1 - 1 / experts) ** rows)
    tiles = min(max(rows / batch.size + chosen / 2, chosen), rows)  # an expert's last tile is half full
    trips = math.ceil(tiles / batch.tiles)
    return Usage(trips, tiles / trips / batch.tiles, chosen / trips / experts)


def has_grouped_matmul(backend: Backend, dtype: DType, widths: Iterable[int]) -> bool:
    if backend == "hopper":
        return dtype in (BF16, F16) and not any(width % PANEL for width in widths)
    return backend == "tpu" and dtype in (BF16, F32)


class RowLoop(Op):
    """(slots) -> totals, which start at zero and pass from block to block. `rows` is the number to expect.

    On an accelerator, a trip takes a `batch` of many experts' blocks. `grouped` says whose grouped matmuls it calls.
    A second operand is not read, but must have arrived by the end of the first batch.
    """

    body: Block = field(repr=False)
    experts: int
    rows: int
    by_group: bool = field(repr=False)
    batch: Batch | None = field(default=None, repr=False)
    grouped: Backend | None = field(default=None, repr=False)

    @property
    def block(self) -> Block:
        return self.body

    @property
    def trips(self) -> int:
        return usage(self.batch, self.rows, self.experts).trips if self.batch else ceil_div(self.rows, CPU_BLOCK_ROWS)

    def infer(self, types: Types) -> Types:
        return [value.type for value in self.body.outputs]

    def scratch(self, types: Types) -> int:
        """Several batches are summed in f32."""
        narrow = [total for total in self.body.outputs if total.dtype.itemsize < F32.itemsize]
        return sum(total.type.size * F32.itemsize for total in narrow) if self.batch and not self.batch.is_enough else 0


class BlockOp(Op):
    """A call of the kernel of its name. Among the `tensors` that it takes, None stands for one that is left out."""

    type: TensorType = field(repr=False)
    tensors: tuple[str | None, ...] = field(repr=False)
    options: tuple[object, ...] = field(default=(), repr=False)
    picks = True
    windowed = ("whole",)

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(filter(None, self.tensors))

    @property
    def aliasing(self) -> Literal["view", "update"] | None:
        return "update" if "total" in self.tensors else None

    def with_shape(self, shape: Shape) -> Op:
        return replace(self, type=TensorType(self.type.dtype, shape))

    def infer(self, types: Types) -> Types:
        return [self.type]

    def code(self, node: Node, args: Sequence[str]) -> str:
        tensors = [self.named(args)[name] if name else "None" for name in self.tensors]
        return f"{self.name}({', '.join([*tensors, 'block', *map(repr, self.options)])})"


class BlockDispatch(BlockOp):
    """The block's rows of the tokens."""


class BlockCombine(BlockOp):
    """The total, with each row added to its token."""


class BlockRowDots(BlockOp):
    """The total, with each row's dot product with its token added to its choice."""


class BlockMask(BlockOp):
    """The rows, with zeros in those that are unused."""


class BlockSlice(BlockOp):
    """The part of a tensor that belongs to the block's expert and token group."""

    is_view: bool = field(default=False, repr=False)  # a dense batch's slice is the whole

    @property
    def aliasing(self) -> Literal["view"] | None:
        return "view" if self.is_view else None


class BlockAdd(BlockOp):
    """The total, with a part added where `BlockSlice` would read it."""


class Grouped(BlockOp):
    """A grouped matmul, which skips the tiles and the experts that have no rows.

    `shares` is how much it touches of each operand and result, and it stages weights that need another dtype.
    """

    _: KW_ONLY
    work: int = field(repr=False)
    shares: tuple[float, ...] = field(repr=False)
    staged: int = field(default=0, repr=False)

    def flops(self, types: Types) -> int:
        return self.work

    def touched(self, sizes: Sequence[float]) -> Sequence[float]:
        return [size * share for size, share in zip(sizes, self.shares)]

    def scratch(self, types: Types) -> int:
        return self.staged


class BlockMatmul(Grouped):
    """Each tile of rows times its expert's matrix."""


class BlockAddProduct(Grouped):
    """The total, with the product of each tile's two sets of rows added to its expert's matrix."""
