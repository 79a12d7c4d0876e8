"""Changing a tensor's layout: what it costs, and the nodes that do it.

`reshard_path` finds the collectives. This file adds what depends on sizes: padding for uneven tiles, and
detours where two layouts cut a dimension in ways that do not nest, such as halves and thirds.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import chain
from typing import NamedTuple

from spmdpart.ir import Axes, Builder, Layout, Mesh, Placement, Shape, TensorType, Transfer, Value, ceil_div, resized
from spmdpart.ir.groups import Group, Part, prime_parts
from spmdpart.ir.ops import AllGather, AllReduce, AllToAll, DeviceIndex, OwnTile, ReduceScatter
from spmdpart.ir.ops.collectives import Realign, Reorder
from spmdpart.passes.layout.reshard_path import Digit, Move, Split, Step, digits_of, shortest_path


class _Leg:
    """A reshard whose ends cut each dimension into the same digits, or that only reorders devices."""

    def __init__(self, mesh: Mesh, source: Split, pending: tuple[Part, ...], target: Split) -> None:
        self.mesh, self.source, self.target = mesh, source, target
        self.counts = _counts(source), _counts(target)
        self.finest = tuple(map(max, *self.counts))
        self.is_reordering = not pending and self.counts[0] == self.counts[1]
        self.steps = () if self.is_reordering else shortest_path(source, pending, target)
        # Each collective's kind, devices and share of the whole tensor.
        self.shares = [(s.kind, Group.of(mesh, [m.part for m in s.moves]), s.share) for s in self.steps if s.share]
        if self.is_reordering:
            group = Group.of(mesh, dict.fromkeys(self.reordered[0] + self.reordered[1]))
            self.shares = [("CollectivePermute", group, 1 / math.prod(self.finest))]

    @property
    def reordered(self) -> list[list[Part]]:
        changed = [(old, new) for old, new in zip(self.source, self.target) if old != new]
        return [[part for ends in changed for part in ends[end]] for end in (0, 1)]

    def padded(self, shape: Shape) -> Shape:
        """The least shape that both ends divide."""
        return tuple([-(-size // count) * count for size, count in zip(shape, self.finest)])

    def transfers(self, type: TensorType) -> list[Transfer]:
        padded = self.padded(type.shape)
        whole = math.prod(padded) * type.dtype.itemsize
        transfers = [Transfer(kind, group, share * whole) for kind, group, share in self.shares]
        if padded == type.shape:
            return transfers
        leaving = _retiling_transfers(self.mesh, self.source, type, type.shape, padded)
        return [*leaving, *transfers, *_retiling_transfers(self.mesh, self.target, type, padded, type.shape)]


@lru_cache(2**16)
def reshard_transfers(mesh: Mesh, type: TensorType, source: Layout, target: Layout) -> tuple[Transfer, ...]:
    if source == target:
        return ()
    type = type._replace(dtype=Placement(type, source).tile(mesh).dtype) if source.pending else type
    return tuple([transfer for leg in _legs(mesh, type, source, target) for transfer in leg.transfers(type)])


def reshard(b: Builder, mesh: Mesh, tile: Value, type: TensorType, source: Layout, target: Layout) -> Value:
    """From a tile of a `type` tensor in one layout to its tile in another."""
    for leg in _legs(mesh, type, source, target):
        if leg.is_reordering:
            tile = _permute(b, mesh, tile, *leg.reordered)
            continue
        tile = _retile(b, mesh, tile, leg.source, type.shape, leg.padded(type.shape))
        held = set(digits_of(leg.source).values())
        digits = {*held, *digits_of(leg.target).values()}
        for step in leg.steps:
            tile = _Mover(b, mesh, digits, held).take(step, tile)
        tile = _retile(b, mesh, tile, leg.target, type.shape, type.shape)
    tile = b.cast(tile, Placement(type, target).tile(mesh).dtype)
    newly_pending = tuple(axis for axis in target.pending if axis not in source.pending)
    return b.as_pending(tile, Group.over(mesh, newly_pending)) if newly_pending else tile


@cache
def _counts(split: Split) -> tuple[int, ...]:
    return tuple(math.prod(part.size for part in parts) for parts in split)


@cache
def _split(mesh: Mesh, dims: tuple[Axes, ...]) -> Split:
    return tuple(tuple(part for axis in axes for part in prime_parts(axis, mesh.size([axis]))) for axes in dims)


def _legs(mesh: Mesh, type: TensorType, source: Layout, target: Layout) -> list[_Leg]:
    reduced = tuple([axis for axis in source.pending if axis not in target.pending])
    routes = _routes(mesh, _split(mesh, source.dims), _split(mesh, (reduced,))[0], _split(mesh, target.dims))
    if len(routes) == 1:
        return routes[0]
    return min(routes, key=lambda legs: sum(transfer.bytes for leg in legs for transfer in leg.transfers(type)))


@cache
def _routes(mesh: Mesh, source: Split, pending: tuple[Part, ...], target: Split) -> list[list[_Leg]]:
    """One leg if there can be, and otherwise the detours, of which the tensor's sizes will pick one."""
    if source == target and not pending:
        return [[]]
    clashes = (dim for dim, ends in enumerate(zip(source, target)) if any(a.size != b.size for a, b in zip(*ends)))
    clash = next(clashes, None)
    if clash is None or (not pending and _counts(source) == _counts(target)):
        return [[_Leg(mesh, source, pending, target)]]

    def changed(split: Split, dim: int, parts: Iterable[Part]) -> Split:
        return (*split[:dim], tuple(parts), *split[dim + 1 :])

    def via(start: Split, end: Split) -> list[list[_Leg]]:
        (there,), (back,) = _routes(mesh, source, (), start), _routes(mesh, end, (), target)
        return [there + legs + back for legs in _routes(mesh, start, pending, end)]

    shared = sorted((Counter(p.size for p in source[clash]) & Counter(p.size for p in target[clash])).elements())
    start, end = (changed(split, clash, _sizes_first(split[clash], shared)) for split in (source, target))
    # Halves against thirds: both ends cut the dimension into sixths, by parts that they leave idle.
    source_rest, target_rest = start[clash][len(shared) :], end[clash][len(shared) :]
    finer = changed(source, clash, source[clash] + target_rest), changed(target, clash, target[clash] + source_rest)
    is_idle = all(len(parts := [*chain(*split), *busy]) == len(set(parts)) for split, busy in zip(finer, (pending, ())))
    refined = via(*finer) if source_rest and target_rest and is_idle else []
    if (start, end) != (source, target):
        return via(start, end) + refined
    # Or the source's share of the dimension waits on another, or is gathered.
    cleared, rest = changed(source, clash, source[clash][: len(shared)]), source[clash][len(shared) :]
    stops = [changed(cleared, dim, cleared[dim] + rest) for dim in range(len(source)) if dim != clash]
    wanted = _counts(target)
    nesting = [s for s in stops if all(a % b == 0 or b % a == 0 for a, b in zip(_counts(s)[: clash + 1], wanted))]
    return [legs for stop in [*nesting, cleared] for legs in via(stop, target)] + refined


def _sizes_first(parts: Sequence[Part], sizes: Sequence[int]) -> list[Part]:
    rest = list(parts)
    first = [rest.pop([part.size for part in rest].index(size)) for size in sizes]
    return first + rest


@lru_cache(2**12)
def _retiling_transfers(mesh: Mesh, split: Split, type: TensorType, old: Shape, new: Shape) -> list[Transfer]:
    """What `_retile` sends to go from tiles that cover `old` to tiles that cover `new`."""
    counts = _counts(split)
    if all(count == 1 or ceil_div(a, count) == ceil_div(b, count) for a, b, count in zip(old, new, counts)):
        return []
    b, tile = Builder(), Value(TensorType(type.dtype, tuple(map(ceil_div, old, counts))))
    _retile(b, mesh, tile, split, type.shape, new)
    return [transfer for node in b.nodes for transfer in node.transfers]


def _permute(b: Builder, mesh: Mesh, tile: Value, senders: list[Part], receivers: list[Part]) -> Value:
    """Parts that stand on one side only are idle on the other, where any of their devices has the tile."""
    joining, leaving = [p for p in receivers if p not in senders], [p for p in senders if p not in receivers]
    return b.one(Reorder(Group.of(mesh, senders + joining), Group.of(mesh, receivers + leaving)), tile)


def _retile(b: Builder, mesh: Mesh, tile: Value, split: Split, shape: Shape, padded: Shape) -> Value:
    """Resize a tile of `shape` so that the tiles cover `padded`. Uneven tiles do not nest, so entries may move."""
    for dim, count in enumerate(_counts(split)):
        length = ceil_div(padded[dim], count)
        if length > tile.shape[dim] == shape[dim] == 1:  # XLA in JAX 0.10 can fail to exchange a lone entry and zeros
            tile = b.broadcast(tile, resized(tile.shape, dim, length))
        elif length != tile.shape[dim] and shape[dim] <= min(length, tile.shape[dim]):
            tile = b.pad(tile, dim, 0, length)
        elif length != tile.shape[dim]:
            tile = b.one(Realign.retiling(Group.of(mesh, split[dim]), dim, shape[dim], tile.shape[dim], length), tile)
    return tile


class _Mover(NamedTuple):
    """Turns a step's moves into nodes, and keeps `held`, the digits that the mesh holds, up to date."""

    b: Builder
    mesh: Mesh
    digits: set[Digit]
    held: set[Digit]

    def take(self, step: Step, x: Value) -> Value:
        if step.kind == "AllReduce":
            return self.b.one(AllReduce(self.group(step.moves)), x)
        if step.kind == "CollectivePermute":
            senders = [part for _, part in sorted((m.source, m.part) for m in step.moves if m.source)]
            receivers = [part for _, part in sorted((m.target, m.part) for m in step.moves if m.target)]
            return _permute(self.b, self.mesh, x, senders, receivers)
        runs = _runs(step.moves)
        if step.kind == "AllToAll":
            return self.exchange(runs, x)
        for run in runs[::-1] if step.kind == "AllGather" else runs:
            group, digit = self.group(run), run[0].source or run[0].target
            assert digit is not None
            exposed, dim = self.expose(x, digit)
            if step.kind == "slice":
                exposed = self.b.one(OwnTile(dim, group.size), exposed, self.b.one(DeviceIndex(group)))
            else:
                exposed = self.b.one((AllGather if step.kind == "AllGather" else ReduceScatter)(group, dim), exposed)
            x = self.b.reshape(exposed, resized(x.shape, digit.dim, math.prod(exposed.shape[digit.dim : dim + 1])))
            self.held.symmetric_difference_update(d for move in run for d in (move.source, move.target) if d)
        return x

    def group(self, moves: Iterable[Move]) -> Group:
        return Group.of(self.mesh, [move.part for move in moves])

    def above(self, digit: Digit) -> int:
        """How many values the tile's own digits above this one take."""
        return math.prod(d.size for d in self.digits - self.held if d.dim == digit.dim and d.place < digit.place)

    def expose(self, x: Value, digit: Digit) -> tuple[Value, int]:
        """A view in which the digit is, or belongs, at the major end of a dimension, and that dimension."""
        above = self.above(digit)
        if above == 1:
            return x, digit.dim
        return self.b.reshape(x, resized(x.shape, digit.dim, above, x.shape[digit.dim] // above)), digit.dim + 1

    def exchange(self, runs: list[list[Move]], x: Value) -> Value:
        """One AllToAll. Several runs of digits are first pulled out into a leading dimension, and pushed back after."""
        b, group = self.b, self.group(move for run in runs for move in run)
        ends = [(run, self.group(run).size, run[0].source, run[0].target) for run in runs]
        _, _, source, target = ends[0]
        assert source and target
        if len(runs) == 1 and source.dim != target.dim and self.above(source) == self.above(target) == 1:
            self.held.symmetric_difference_update(d for move in runs[0] for d in (move.source, move.target) if d)
            return b.one(AllToAll(group, target.dim, source.dim), x)
        x = b.reshape(x, (1, *x.shape))
        for run, size, _, target in ends:
            assert target
            dim, above = target.dim + 1, self.above(target)
            rest = x.shape[dim] // (above * size)
            cut = b.reshape(x, resized(x.shape, dim, above, size, rest))
            pulled = b.transpose(cut, [0, dim + 1, *(d for d in range(1, cut.rank) if d != dim + 1)])
            x = b.reshape(pulled, (x.shape[0] * size, *resized(x.shape, dim, above * rest)[1:]))
            self.held.update(move.target for move in run if move.target)
        x = b.one(AllToAll(group, 0, 0), x)
        for run, size, source, _ in reversed(ends):
            assert source
            dim, above = source.dim + 1, self.above(source)
            cut = b.reshape(x, (x.shape[0] // size, size, *resized(x.shape, dim, above, x.shape[dim] // above)[1:]))
            pushed = b.transpose(cut, [0, *range(2, dim + 2), 1, *range(dim + 2, cut.rank)])
            x = b.reshape(pushed, (cut.shape[0], *resized(x.shape, dim, x.shape[dim] * size)[1:]))
            self.held.difference_update(move.source for move in run)
        return b.reshape(x, x.shape[1:])


def _runs(moves: Iterable[Move]) -> list[list[Move]]:
    """Moves whose digits are neighbours at both ends, and so act as one larger digit."""

    def follows(earlier: Digit | None, later: Digit | None) -> bool:
        return not (earlier and later) or (later.dim, later.place) == (earlier.dim, earlier.place + 1)

    runs: list[list[Move]] = []
    for move in sorted(moves, key=lambda move: move.target or move.source or ()):
        if runs and follows(runs[-1][-1].source, move.source) and follows(runs[-1][-1].target, move.target):
            runs[-1].append(move)
        else:
            runs.append([move])
    return runs
