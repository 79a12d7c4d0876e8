"""A machine as the cost model sees it: a roofline for each device, and levels of network between them.

Devices are numbered in the mesh's order, so its last axes lie on the fastest level.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

from spmdpart.ir import Backend, DType, Group, Part, Transfer


class Level(NamedTuple):
    """A switch, or a torus with that many `dimensions`, which joins the units of the level below.

    `devices` is how many it joins in all, or None for any number. `bandwidth` is the bytes per second that one device
    receives: from the switch, or on each link of the torus. `latency` is the seconds for one hop.
    """

    name: str
    devices: int | None
    bandwidth: float
    latency: float
    dimensions: int = 0
    wraps_from: int = 0  # a torus of fewer units has no wrap-around links

    def seconds(self, kind: str, bytes: float, members: float, units: float) -> float:
        """A collective among `members` of the `units` that this level joins."""
        passes = 2 if kind == "AllReduce" else 1
        if not self.dimensions or kind == "CollectivePermute":
            return passes * self.latency + bytes / self.bandwidth
        # The torus is as near to a cube as can be, and the group is a smaller torus along its share of the dimensions.
        spanned = max(self.dimensions * math.log(members) / math.log(units), 1)
        side = math.pow(members, 1 / spanned)
        directions = 2 if units >= self.wraps_from else 1
        links = max(min(directions * spanned, members - 1), 1)
        mean_hops = max(spanned * side / 4, 1) if kind == "AllToAll" else 1
        return passes * self.latency * spanned * side / directions + bytes * mean_hops / (links * self.bandwidth)


class Crossing(NamedTuple):
    """The part of a transfer that one level carries."""

    level: Level
    bytes: float
    seconds: float


@dataclass(frozen=True, eq=False)
class Hardware:
    """Every figure is for one device, in bytes and seconds. `levels` go from the fastest to the slowest."""

    name: str
    flops: Mapping[DType, float]
    memory: int | None
    memory_bandwidth: float
    levels: tuple[Level, ...]
    op_latency: float = 0
    ragged_all_to_all: bool = False
    cpu: bool = False  # the kernels work in smaller tiles there
    kernels: Backend | None = None  # those that an accelerator runs, if the profile says
    sustained: float = 1  # the share of the peak rate that a large matmul reaches
    half_rate_size: float = 0

    def roofline(self, flops: float, dtype: DType, bytes: float) -> float:
        """The seconds for an op that reads and writes `bytes`. One that does nothing is free."""
        if not (flops or bytes):
            return 0
        return self.op_latency + max(flops / (self.flops[dtype] * self.sustained), bytes / self.memory_bandwidth)

    def seconds(self, transfer: Transfer) -> float:
        """An AllToAll uses all its levels at once, and other collectives take them in turn."""
        times = [crossing.seconds for crossing in self.crossings(transfer)]
        return max(times, default=0) if transfer.kind == "AllToAll" else sum(times)

    def crossings(self, transfer: Transfer) -> list[Crossing]:
        """How the transfer's bytes divide among the levels.

        Gathers and reductions cross a slow level while their data is smallest. An AllToAll sends each piece straight
        to its receiver. In a CollectivePermute, the busiest device is one that uses the slowest level.
        """
        spread = [(level, members, units) for level, members, units in self.spread(transfer.group) if members > 1]
        size, below, crossings = math.prod(members for _, members, _ in spread), 1.0, []
        for level, members, units in spread:
            if transfer.kind == "CollectivePermute":
                share = float(level is spread[-1][0])
            else:
                share = (members - 1) * (below if transfer.kind == "AllToAll" else size / below / members) / (size - 1)
            below *= members
            if share:
                bytes = share * transfer.bytes
                crossings.append(Crossing(level, bytes, level.seconds(transfer.kind, bytes, members, units)))
        return crossings

    def runs(self, group: Group) -> list[tuple[int, Group]]:
        """The group's digits, major first, in runs that each lie on one level, with that level's number.

        A torus is taken together with the level below it, whose links XLA's collectives use at once.
        """
        ends = [fast.devices or 1 for fast, slow in pairwise(self.levels) if not slow.dimensions]
        mesh, digits = group.mesh, []
        for axis, stride, size in group.parts:
            unit = mesh.size(mesh.axes[mesh.axes.index(axis) + 1 :])
            cuts = {math.gcd(size, end // (stride * unit)) for end in ends if end % (stride * unit) == 0}
            for high, low in pairwise(sorted({1, size, *cuts}, reverse=True)):
                level = sum(stride * unit * high > end for end in ends)
                digits.append((level, Part(axis, stride * low, high // low)))
        return [(level, Group.of(mesh, (part for _, part in run))) for level, run in groupby(digits, itemgetter(0))]

    def spread(self, group: Group) -> Iterator[tuple[Level, float, float]]:
        """For each level, how many of the units below it the group spans, and how many it joins in this mesh."""
        mesh, low = group.mesh, 1
        strides = [part.stride * mesh.size(mesh.axes[mesh.axes.index(part.axis) + 1 :]) for part in group.parts]
        for level in self.levels:
            high = max(min(level.devices or mesh.devices, mesh.devices), low)
            ends = [[min(max(end, low), high) for end in (s, s * part.size)] for s, part in zip(strides, group.parts)]
            yield level, math.prod(last / first for first, last in ends), high / low
            low = high
