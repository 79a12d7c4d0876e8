"""Every change of layout gives the right tiles, within the memory bound, at the cost that the planner was told.

The nodes of a reshard run here on simulated devices, since XLA would take minutes for so many.
"""

import itertools

import jax
import numpy as np
import pytest
from support import QUICK, kinds, sample, xla_bytes

import spmdpart
from spmdpart.ir.builder import Builder
from spmdpart.ir.graph import Value
from spmdpart.ir.layout import Layout, Mesh, Placement
from spmdpart.ir.ops import collectives as ops
from spmdpart.ir.ops.constants import Constant
from spmdpart.ir.ops.elementwise import Elementwise
from spmdpart.ir.ops.rearrange import Rearrange
from spmdpart.ir.ops.shape import Broadcast, Reshape, Transpose
from spmdpart.ir.types import F32, TensorType
from spmdpart.passes.layout.reshard import reshard, reshard_transfers


def layouts(mesh, rank, with_sums=False):
    for places in itertools.product(range(-1 - with_sums, rank), repeat=len(mesh.axes)):
        pending, *dims = ([a for a, at in zip(mesh.axes, places) if at == place] for place in (-2, *range(rank)))
        for ordered in itertools.product(*map(itertools.permutations, dims)):
            yield Layout(ordered, tuple(pending))


class Devices:
    """A value is a list with each device's tile."""

    def __init__(self, mesh):
        self.mesh = mesh
        self.positions = [dict(zip(mesh.axes, position)) for position in np.ndindex(mesh.shape)]

    def rank(self, device, parts):
        digits = [self.positions[device][axis] // stride % size for axis, stride, size in parts]
        return int(np.ravel_multi_index(digits, [size for *_, size in parts])) if parts else 0

    def rank_over(self, device, axes):
        return self.rank(device, [(axis, 1, self.mesh.sizes[axis]) for axis in axes])

    def members(self, device, parts):
        def outside(device):
            rest = dict(self.positions[device])
            for axis, stride, size in parts:
                rest[axis] -= self.positions[device][axis] // stride % size * stride
            return rest

        peers = [other for other in range(self.mesh.devices) if outside(other) == outside(device)]
        return sorted(peers, key=lambda other: self.rank(other, parts))

    def tiles(self, whole, layout):
        """With NaN for padding. The terms of a pending sum are unequal shares."""
        padding = [(0, n - m) for n, m in zip(layout.padded(whole.shape, self.mesh), whole.shape)]
        padded, terms = np.pad(whole, padding, constant_values=np.nan), self.mesh.size(layout.pending)
        for device in range(self.mesh.devices):
            tile = padded
            for dim, axes in enumerate(layout.dims):
                tile = np.split(tile, self.mesh.size(axes), dim)[self.rank_over(device, axes)]
            yield tile * (1 + self.rank_over(device, layout.pending)) / sum(range(terms + 1))

    def run(self, nodes, values):
        for node in nodes:
            operands = [values[value] for value in node.inputs]
            values[node.outputs[0]] = [self.step(node.op, device, *operands) for device in range(self.mesh.devices)]
        return values

    def step(self, op, device, *operands):
        own = [operand[device] for operand in operands]
        if hasattr(op, "group"):
            rank = self.rank(device, op.group.parts)
            tiles = [operands[0][other] for other in self.members(device, op.group.parts)] if operands else []
        match op:
            case ops.DeviceIndex():
                return rank
            case ops.AllGather():
                return np.concatenate(tiles, op.dim)
            case ops.AllReduce():
                return sum(tiles)
            case ops.ReduceScatter():
                return np.split(sum(tiles), len(tiles), op.dim)[rank]
            case ops.AllToAll():
                return np.concatenate([np.split(tile, len(tiles), op.split)[rank] for tile in tiles], op.concat)
            case ops.Reorder():
                return tiles[self.rank(device, op.target.parts)]
            case ops.Realign():
                joined = self.arranged(
                    np.concatenate(tiles, op.dim), op.dim, op.shift.pieces, len(tiles) * op.shift.width
                )
                return np.split(joined, len(tiles), op.dim)[rank]
            case ops.OwnTile():
                return np.split(own[0], op.tiles, op.dim)[own[1]]
            case Rearrange():
                return self.arranged(own[0], op.axis, op.pieces, op.size)
            case Reshape():
                return own[0].reshape(op.shape)
            case Transpose():
                return own[0].transpose(op.order)
            case Broadcast():
                return np.broadcast_to(own[0], op.shape)
            case Constant():
                return op.value
            case Elementwise():
                return {"eq": np.equal, "where": np.where}[op.function](*own)

    def arranged(self, x, dim, pieces, size):
        ((_, source, _, start, _, length),) = pieces
        padding = [(start, size - start - length) if other == dim else (0, 0) for other in range(x.ndim)]
        return np.pad(x.take(range(source, source + length), dim), padding)


CASES = [
    ({"a": 4, "b": 2}, (16, 8)),
    ({"a": 4, "b": 2}, (10, 3)),
    ({"a": 4, "b": 2}, (8, 1, 9)),
    ({"a": 2, "b": 3}, (12, 6)),
    ({"a": 2, "b": 3}, (6, 6, 6)),
    ({"a": 2, "b": 3}, (7, 4)),
    ({"a": 6, "b": 4}, (24, 24)),
    ({"a": 2, "b": 2, "c": 2}, (8, 8)),
    ({"a": 2, "b": 2, "c": 2}, (11,)),
    ({"a": 2, "b": 3, "c": 2}, (12,)),
]


@pytest.mark.parametrize(("sizes", "shape"), CASES, ids=str)
def test_every_pair_of_layouts_gives_the_right_tiles_at_the_predicted_cost(sizes, shape):
    mesh, type = Mesh.of(sizes), TensorType(F32, shape)
    devices, whole = Devices(mesh), np.arange(1.0, 1 + type.size).reshape(shape)
    sources, targets = (
        {layout: list(devices.tiles(whole, layout)) for layout in layouts(mesh, len(shape), with_sums)}
        for with_sums in (True, False)
    )
    for source, target in itertools.product(sources, targets):
        b, tile = Builder(), Value(Placement(type, source).tile(mesh))
        result = reshard(b, mesh, tile, type, source, target)
        got, wanted = np.array(devices.run(b.nodes, {tile: sources[source]})[result]), np.array(targets[target])
        assert got.shape == wanted.shape
        assert np.allclose(got[~np.isnan(wanted)], wanted[~np.isnan(wanted)]), f"{source} to {target}"
        built = [transfer for node in b.nodes for transfer in node.op.transfers(node.types)]
        predicted = reshard_transfers(mesh, type, source, target)
        assert {t.kind for t in built} == {t.kind for t in predicted}, f"{source} to {target}"
        assert sum(t.bytes for t in built) == pytest.approx(sum(t.bytes for t in predicted)), f"{source} to {target}"


@pytest.mark.parametrize("sizes", [(4, 2), (2, 2, 2), (2, 3), (6, 4), (8, 4, 2)], ids=str)
@pytest.mark.parametrize("rank", [2, 3])
def test_no_tile_on_the_way_is_larger_than_the_larger_end(sizes, rank):
    mesh = Mesh.of(dict(zip("abc", sizes)))
    type = TensorType(F32, (mesh.devices,) * rank)
    for source, target in itertools.permutations(layouts(mesh, rank), 2):
        b, tile = Builder(), Value(Placement(type, source).tile(mesh))
        bound = max(tile.type.size, reshard(b, mesh, tile, type, source, target).type.size)
        assert all(node.outputs[0].type.size <= bound for node in b.nodes), f"{source} to {target}"


def test_a_sum_can_stay_pending_or_become_so():
    mesh, type = Mesh.of({"a": 4, "b": 2}), TensorType(F32, (10, 4))
    devices, whole = Devices(mesh), np.arange(40.0).reshape(10, 4)
    for source, target in itertools.product(layouts(mesh, 2, with_sums=True), repeat=2):
        b, tile, summed = Builder(), Value(Placement(type, source).tile(mesh)), Layout.whole(2)
        result = reshard(b, mesh, reshard(b, mesh, tile, type, source, target), type, target, summed)
        tiles = devices.run(b.nodes, {tile: list(devices.tiles(whole, source))})[result]
        assert np.allclose(tiles, whole), f"{source} to {target}"


@pytest.mark.parametrize(("sizes", "shape"), [CASES[0], CASES[1], CASES[5], CASES[7]], ids=str)
def test_the_generated_collectives_do_the_same(sizes, shape):
    mesh = Mesh.of(sizes)
    pairs = list(itertools.permutations(layouts(mesh, len(shape)), 2))
    pairs = pairs[:: len(pairs) // 24]
    lines = [f"input x{n}: f32{list(shape)} on {a}\noutput y{n} on {b} = x{n}" for n, (a, b) in enumerate(pairs)]
    model = spmdpart.compile("\n".join([f"mesh {mesh}", *lines]))
    values, compiled = sample(model), model.lower().compile(QUICK)
    outputs = compiled({name: jax.tree.leaves(x)[0] for name, x in model.place(values).items()})
    for n in range(len(pairs)):
        np.testing.assert_array_equal(np.asarray(outputs[f"y{n}"])[tuple(map(slice, shape))], values[f"x{n}"])
    assert xla_bytes(compiled) == pytest.approx(model.report()["bytes_per_device"], abs=len(pairs))


@pytest.mark.parametrize(
    ("source", "target", "wanted", "share"),
    [
        ("[_, _]", "[a, b]", [], 0),
        ("[a, _]", "[_, a]", ["AllToAll"], 3 / 16),
        ("[(a, b), _]", "[_, (a, b)]", ["AllToAll"], 7 / 64),
        ("[(a, b), _]", "[(b, a), _]", ["CollectivePermute"], 1 / 8),
        ("[a, _]", "[_, (a, b)]", ["AllToAll"], 3 / 32),
        ("[b, _]", "[_, a]", ["AllGather"], 1 / 8),
    ],
)
def test_the_cheapest_collective_is_chosen(source, target, wanted, share):
    model = spmdpart.compile(f"mesh a = 4, b = 2\ninput x: f32[64, 64] on {source}\noutput y on {target} = x")
    assert (kinds(model), model.report()["bytes_per_device"]) == (wanted, share * 64 * 64 * 4)
