"""Cutting work into microbatches: which dimensions are cut, and which work must wait for the whole batch."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from spmdpart.base import Error, Span
from spmdpart.ir import (
    Block,
    Builder,
    Factor,
    Graph,
    Mesh,
    Node,
    Origin,
    Rewriter,
    Scope,
    Shape,
    Value,
    closure,
    resized,
    walk,
)
from spmdpart.ir.ops import Collective, DeviceIndex, Pipeline, Scan
from spmdpart.ir.ops.routing import virtual_rows
from spmdpart.passes.layout.sites import Site, Sites
from spmdpart.passes.layout.strategies import Assignment, Strategy


@dataclass(frozen=True)
class Microbatches:
    """`dims` gives each value that is cut, and where. `sums` are the body's sums over the batch.

    The batch has `rows` rows, each of which may span several entries of a dimension, as a sequence spans its tokens.
    Row r goes to microbatch r % count. So where the batch is split, every device has a part of every microbatch.
    """

    count: int
    rows: int
    dims: dict[Value, int]
    sums: list[Value]

    def shape(self, value: Value) -> Shape:
        dim = self.dims.get(value)
        shape = value.shape
        return shape if dim is None or self.count == 1 else resized(shape, dim, shape[dim] // self.count)

    def resized(self, node: Node) -> Node:
        """With the op for one microbatch."""
        result = node.outputs[0]
        shape = self.shape(result)
        if packing := result.packing:
            shape = resized(shape, packing.dims[-1], virtual_rows(shape[packing.dims[-1]]))
        return replace(node, op=node.op.with_shape(shape))

    def cut(self, b: Builder, x: Value, dim: int) -> Value:
        """[..., n, ...] -> [count, ..., n / count, ...]"""
        if self.count == 1:
            return b.reshape(x, (1, *x.shape))
        parts = b.reshape(x, resized(x.shape, dim, *self._parts(x.shape[dim], self.count)))
        place = dim + (self.rows > self.count)
        apart = b.transpose(parts, [place, *(d for d in range(parts.rank) if d != place)])
        return b.reshape(apart, (self.count, *resized(x.shape, dim, x.shape[dim] // self.count)))

    def join(self, b: Builder, x: Value, dim: int) -> Value:
        """The inverse of `cut`."""
        if self.count == 1:
            return b.reshape(x, x.shape[1:])
        size, place = x.shape[dim + 1] * self.count, dim + (self.rows > self.count)
        parts = b.reshape(x, resized(x.shape, dim + 1, *self._parts(size)))
        together = b.transpose(parts, [*range(1, place + 1), 0, *range(place + 1, parts.rank)])
        return b.reshape(together, resized(x.shape[1:], dim, size))

    def _parts(self, size: int, *middle: int) -> list[int]:
        """Rows per microbatch, then `middle`, then entries per row; a 1 is left out, since it can hold no axis."""
        rows, entries = self.rows // self.count, size // self.rows
        return [*[rows] * (rows > 1), *middle, *[entries] * (entries > 1)]


class FromTotals(Rewriter):
    """A copy of a program in which sums over all microbatches are given. Pruning leaves what follows from those."""

    def __init__(self, b: Builder, outer: Callable[[Value], Value], totals: Mapping[Value, Value]) -> None:
        super().__init__(b, outer)
        self.totals = totals

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node.outputs[0] in self.totals:
            return [self.this_trip(self.totals[value], value) for value in node.outputs]
        return super().rewrite(node)


def microbatches(loop: Node, scan: Scan, pipeline: Pipeline) -> Microbatches:
    """Follow the main carry's batch dimension through the factor rules. Raises `Error` if the body mixes rows."""
    body, span = scan.body, loop.origin.span
    if pipeline.microbatches == 1:  # all rows stay together, so nothing has to wait
        return Microbatches(1, 1, dict.fromkeys([*body.carried, *body.outputs], 0), [])
    carried = [value for value in body.carried if value.rank > pipeline.dim]
    if not carried:
        fix = "assign a tensor from outside in the body, as in h = h + f(h)"
        raise Error(f"this pipeline carries no tensor with a dimension {pipeline.dim} to cut", span, help=fix)
    main = main_carry(body, carried)
    batch = cut_along(body.nodes, main, pipeline.dim, pipeline.microbatches, span, body.carried)
    own = Scope(body.nodes).producers
    for node, _ in walk(body.nodes):
        if any(value in batch.sums and value not in own for value in node.outputs):
            raise _mixes_rows(node.op.name, node.origin, "sums over the batch in an inner loop")
    return batch


def cut_along(
    nodes: Sequence[Node],
    start: Value,
    dim: int,
    count: int,
    span: Span | None,
    carried: Mapping[Value, Value] | None = None,
    known: Container[Value] = (),
) -> Microbatches:
    """Follow a dimension of `start` through the factor rules. Raises `Error` if the nodes mix its rows.

    They may read the sums in `known`, which the caller makes beforehand from the whole batch.
    """
    sites, pairs = Sites(Graph(Mesh(), (), tuple(nodes), ())), list((carried or {}).items())
    dims, factors = _follow(sites, pairs, start, dim)
    rows = math.gcd(*(value.shape[dim] for value, dim in dims.items()))
    if rows % count or not rows:
        note = f"they cut dimension {dim} of {start.name or 'the carried tensor'}, which is {start.type}"
        help = "change microbatches, or name another dimension with dim="
        raise Error(f"{rows} rows do not divide into {count} microbatches", span, notes=[note], help=help)
    for site, factor in factors.items():
        if not _treats_rows_alone(site, factor, count):
            raise _mixes_rows(site.name, site.origin)
    sums = [value for site in factors for value in site.defines if value not in dims]

    # What follows from a sum over the batch is known only after the last microbatch, so no row may depend on it.
    def onwards(value: Value) -> Iterator[Value]:
        yield from (result for user, _ in sites.users.get(value, ()) for result in user.defines)
        yield from (first for first, end in pairs if end is value)

    waiting = closure((value for value in sums if value not in known), onwards).keys()
    for site in sites.all:
        if not (waiting.isdisjoint(site.uses) or dims.keys().isdisjoint(site.uses + site.defines)):
            raise _needs_whole_batch(site)
    return Microbatches(count, rows, dims, sums)


def _follow(
    sites: Sites, carried: Sequence[tuple[Value, Value]], start: Value, dim: int
) -> tuple[dict[Value, int], dict[Site, Factor]]:
    """Every value and site that shares the dimension. Of a run of dimensions with one factor, the first is cut."""
    factors, dims = dict[Site, Factor](), dict[Value, int]()

    def onwards(place: tuple[Value, int]) -> Iterator[tuple[Value, int]]:
        value, dim = place
        yield from ((other, dim) for pair in carried if value in pair for other in pair)
        for site, factor in sites.factors(value, dim):
            if factor is None or factors.setdefault(site, factor) != factor or dims.setdefault(value, dim) != dim:
                raise _mixes_rows(site.name, site.origin)
            yield from site.dimensions(factor)

    return dict(closure([(start, dim)], onwards).keys()), factors


def _treats_rows_alone(site: Site, factor: Factor, count: int) -> bool:
    """Whether the op, were the microbatches devices, would neither communicate nor ask which device it is on."""
    signature = site.signature
    split = tuple(("microbatch",) if other == factor else () for other in signature.sizes)
    assignment = Assignment.empty(signature)._replace(split=split)
    strategy = Strategy(Mesh(("microbatch",), (count,)), signature, assignment, 0)
    nodes = strategy.built() if signature.op else ()
    return not any(isinstance(node.op, DeviceIndex | Collective) for node in nodes)


def main_carry(body: Block, carries: Iterable[Value]) -> Value:
    """Few values follow from a running total, and many from the activations."""
    scope = Scope(body.nodes)
    return max(carries, key=lambda value: (len(scope.descendants(scope.users.get(value, ()))), value.type.size))


_FIX = "move it out of the loop, or cut another dimension with dim="


def _needs_whole_batch(site: Site) -> Error:
    message = f"{site.name} mixes rows, since it uses a sum over the batch, so it cannot run in microbatches"
    note = "such sums are finished after the last microbatch: they can feed only losses and counts"
    return Error(message, site.origin.span, notes=[note], help=_FIX)


def _mixes_rows(name: str, origin: Origin, what: str = "mixes the rows of different microbatches") -> Error:
    return Error(f"{name} {what}, so it cannot run in microbatches", origin.span, help=_FIX)
