"""A loop over blocks of packed rows, and the ops that stand only in its body.

Each block holds rows of one expert. `spmdpart.kernels.packed` says how they are found.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from spmdpart.ir.graph import Block, Node
from spmdpart.ir.op import Op, Types
from spmdpart.ir.types import TensorType, ceil_div

# Block sizes are chosen when the program is traced. Estimates of memory and work assume this one.
NOMINAL_BLOCK_ROWS = 512


class BlockRows(int):
    """The number of rows in a block: nominal to the compiler, and `block.size` in code."""

    def __repr__(self) -> str:
        return "block.size"


class BlockTiles(int):
    """A block's size along the experts: 1 to the compiler, and `block.tiles` in code, where a chunk has many."""

    def __repr__(self) -> str:
        return "block.tiles"


@dataclass(frozen=True)
class RowLoop(Op):
    """(slots) -> totals, which start at zero and pass from block to block. `rows` is the number to expect.

    `chunk_body` does the same for many experts at once, on a Hopper GPU. What it reads from outside follows the slots.
    """

    body: Block = field(repr=False)
    experts: int
    rows: int
    by_group: bool = field(repr=False)
    chunk_body: Block | None = field(default=None, repr=False)

    @property
    def block(self) -> Block:
        return self.body

    @property
    def trips(self) -> int:
        return ceil_div(self.rows, NOMINAL_BLOCK_ROWS)

    def infer(self, types: Types) -> Types:
        return [value.type for value in self.body.outputs]


@dataclass(frozen=True)
class BlockOp(Op):
    """A call of the kernel `block_<kind>`, whose first `operands` arguments are tensors or None."""

    kind: str = field(repr=False)
    type: TensorType = field(repr=False)
    operands: int = field(repr=False)
    options: tuple[object, ...] = field(default=(), repr=False)
    picks = True

    @property
    def accumulates(self) -> bool:
        return self.kind in ("add", "combine", "row_dots")

    @property
    def name(self) -> str:
        return f"block_{self.kind}"

    def infer(self, types: Types) -> Types:
        return [self.type]

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"{self.name}({', '.join([*[*args, 'None'][: self.operands], 'block', *map(repr, self.options)])})"


@dataclass(frozen=True)
class ChunkOp(BlockOp):
    """A call of the kernel `chunk_<kind>`, which takes the blocks of many experts at once."""

    @property
    def name(self) -> str:
        return f"chunk_{self.kind}"
