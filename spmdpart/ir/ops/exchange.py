"""An exchange in rounds: how tokens reach experts without a capacity, each only the devices that need it.

`spmdpart.passes.local.rounds` builds it from these ops, and `spmdpart.kernels.exchange` has their code.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import NamedTuple

from spmdpart.ir.graph import Block, Node
from spmdpart.ir.groups import Group
from spmdpart.ir.op import Op, Transfer, Types
from spmdpart.ir.ops.collectives import Collective
from spmdpart.ir.types import I32, TensorType, ceil_div

# How many standard deviations above the mean the busiest pair of devices is, when tokens choose evenly.
DEVIATIONS = 2.5
# A buffer has room for this many times those rows, so that the skew of a trained router seldom takes a second round.
HEADROOM = 1.25
# For so few tokens on all devices together, as in decoding, buffers hold the worst case. A loop would cost more.
FEW_TOKENS = 2048


class Hop(NamedTuple):
    """Each device sends rows to those of `group`, each of which leads to `experts` experts.

    A round has room for `capacity` rows to each. Balanced routing sends `usual`. With no `capacity`, nearly all rows
    are needed everywhere, and they are gathered.
    """

    group: Group
    experts: int
    usual: int
    capacity: int | None
    is_ragged: bool
    chunks: int = 1  # a round is so many exchanges of that size, so that one travels while another is worked on

    @property
    def room(self) -> int:
        """The most rows that a device sends to another in one round."""
        return (self.capacity or self.usual) * self.chunks

    def transfer(self, row_bytes: int) -> Transfer:
        return Transfer("AllToAll", self.group, (self.group.size - 1) * self.usual * row_bytes)


def hops(
    groups: Sequence[Group], tokens: int, experts: int, chance: Callable[[int], float], is_ragged: bool
) -> list[Hop]:
    """From a device's `tokens` to each one's `experts`. `chance` is that a token needs any of so many experts."""
    found, held, are_few = [], tokens, tokens * math.prod(group.size for group in groups) <= FEW_TOKENS
    for number, group in enumerate(groups):
        behind = experts * math.prod(later.size for later in groups[number + 1 :])
        mean = tokens * chance(behind)
        busiest = math.ceil(mean + DEVIATIONS * math.sqrt(mean * (1 - chance(behind))))
        capacity = held if are_few else min(math.ceil(busiest * HEADROOM), held)
        if busiest >= 0.9 * held or (are_few and not is_ragged):
            found.append(Hop(group, behind, held, None, False))
        else:
            found.append(Hop(group, behind, math.ceil(mean) if is_ragged else busiest, capacity, is_ragged))
        tokens, held = tokens * group.size, (found[-1].capacity or held) * group.size
    return found


def in_chunks(way: Sequence[Hop], count: int) -> tuple[Hop, ...]:
    """The first hop that has rounds is cut, and each chunk takes the later hops by itself."""
    first = next(number for number, hop in enumerate(way) if hop.capacity)
    cut = [
        hop._replace(usual=ceil_div(hop.usual, count), capacity=hop.capacity and ceil_div(hop.capacity, count))
        for hop in way[first:]
    ]
    return *way[:first], cut[0]._replace(chunks=count), *cut[1:]


class Rounds(Op):
    """A loop whose last operand says how often it runs, and whose body's last input is the round's number.

    The devices have agreed on that count, so collectives can stand in it. Reports count the one round that balanced
    routing takes.
    """

    body: Block = field(repr=False)
    aliasing = "overwrite"

    @property
    def block(self) -> Block:
        return self.body

    def infer(self, types: Types) -> Types:
        return types[:-1]


class LineUp(Op):
    """Each token's devices [T, K] -> its place in each one's line, as `device * T + position` or -1; their lengths"""

    devices: int
    template = "line_up({0}, {op.devices})"

    def infer(self, types: Types) -> Types:
        tokens, choices = types[0].shape
        return [TensorType(I32, (tokens, min(choices, self.devices))), TensorType(I32, (self.devices,))]


class SendRows(Collective):
    """An AllToAll of rows [devices, capacity, M], of which only the first ones for each device count.

    On a ragged hop, `sizes` are how many this device sends to each, and how many it gets from each. On another, it is
    the most that any device of the group sends to any.
    """

    hop: Hop = field(repr=False)
    operands = "rows", "sizes"
    nests_collectives = True

    @property
    def name(self) -> str:
        return "AllToAll"

    def transfers(self, types: Types) -> Sequence[Transfer]:
        return [self.hop.transfer(types[0].shape[2] * types[0].dtype.itemsize)]

    def code(self, node: Node, args: Sequence[str]) -> str:
        if self.hop.is_ragged:
            return f"send_ragged({args[0]}, *{args[1]}, {self.group.code})"
        return f"send_trimmed({args[0]}, {args[1]}, {self.hop.usual}, {self.group.code})"
