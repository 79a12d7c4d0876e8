"""Which strategies the planner weighs at each site, and what each costs by itself."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple, cast

import numpy as np

from spmdpart.ir import Axes, Backend, Dims, Graph, Mesh, TensorType, Types, Value, closure
from spmdpart.ir.kernel_sizes import CPU_BLOCK_ROWS, WITH_COPY, batch_of
from spmdpart.ir.ops import Attending, Routed
from spmdpart.ir.ops.control import Working
from spmdpart.ir.ops.packed import has_grouped_matmul, usage
from spmdpart.machine import Work, lasting_values
from spmdpart.passes.layout.choices import Choice, site_keys
from spmdpart.passes.layout.exchange import Exchanging, is_exchange, joint_moves
from spmdpart.passes.layout.hints import Reach, reach
from spmdpart.passes.layout.objective import Objective
from spmdpart.passes.layout.sites import Signature, Site, Sites
from spmdpart.passes.layout.solver import Floats
from spmdpart.passes.layout.strategies import Assignment, Freedom, Strategy, placements

# Packed rows cannot be resharded, so an annotation or a forced split among them may be impossible to meet.
# There it is a soft constraint, and violating it costs as much as receiving the site's operands this many times.
VIOLATION_PENALTY = 16
# Of two plans that cost the same, the one that follows the annotations wins.
UNHINTED = 0.05
# Uneven splits are slow to price, so a larger graph has them only where annotations lead to them.
MOST_SITES_PADDED = 300


class Menu(NamedTuple):
    strategies: Sequence[Strategy]
    costs: Floats


class Setting(NamedTuple):
    """What a site's costs depend on, beside its signature."""

    density: float | None  # given for a site among packed rows
    packed_dims: tuple[tuple[int, ...], ...]  # for each operand and result
    passes: int  # over packed rows: the backward pass makes those that it reads again
    fused: tuple[bool, ...]  # for each operand and result
    copies: tuple[float, ...]  # of each result, that stay in memory for long
    saves: bool


class Options:
    def __init__(self, graph: Graph, sites: Sites, hints: dict[str, Reach], objective: Objective) -> None:
        self.mesh, self.hints, self.objective = graph.mesh, hints, objective
        self.pads = len(sites.all) <= MOST_SITES_PADDED
        self.fused = objective.fused(graph)
        self.lasting = lasting_values(graph, objective.optimizer_state, self.fused)
        self.remade, self.may_pend = _remade(sites), _may_be_pending(sites)
        weights = [site for site in sites.all if site.role == "param" or isinstance(site.signature.op, Working)]
        self.splits_weights = cache(lambda axis: reach(sites, axis, weights))
        self.setting, self.listed = cache(self._setting), cache(self._list)
        self.sites, self.kept = sites, dict[Site, Strategy]()

    def keep(self, choices: Sequence[Choice]) -> None:
        """Leave the sites that these name no other strategy."""
        by_key = {choice.site: choice for choice in choices}
        for site, key in site_keys(self.sites.all).items() if choices else ():
            if (choice := by_key.get(key)) and choice.rule < len(site.signature.rules):
                self.kept[site] = _strategy(site.signature, self.mesh, Assignment(*choice[2:]), choice.rule)

    def unsplit(self, site: Site) -> Strategy:
        return _strategy(site.signature, self.mesh, Assignment.empty(site.signature), 0)

    def menu(self, site: Site, current: Strategy, axes: Axes, is_new: bool) -> Menu:
        """The site's strategies with `axes` placed anew and all others where `current` has them."""
        if site in self.kept:
            return Menu([self.kept[site]], np.zeros(1))
        freedoms = tuple(self._freedom(site, axis) for axis in axes)
        kept = None if is_new else current
        others = current.assignment.without(axes)
        strategies, costs = self.listed(site.signature, others, freedoms, self.setting(site), kept)
        return Menu(strategies, costs * site.times)

    def _setting(self, site: Site) -> Setting:
        values = site.uses + site.defines
        density = next((value.packing.density for value in values if value.packing), None)
        copies = tuple(self.lasting.get(value, 0) / site.times for value in site.defines)
        packed_dims = tuple(value.packing.dims if value.packing else () for value in values)
        passes = 1 + any(value in self.remade for value in site.defines)
        return Setting(density, packed_dims, passes, tuple(value in self.fused for value in values), copies, site.saves)

    def _freedom(self, site: Site, axis: str) -> Freedom:
        if axis in site.origin.manual:
            return Freedom(axis, frozenset(), False, ())
        linear = site.signature.rules[0].linear
        groups = tuple(n for n, group in enumerate(linear) if any(site.uses[i] in self.may_pend for i in group))
        if groups and site.role != "op" and site in self.splits_weights(axis):
            groups = ()  # a loop never holds the whole gradient of a weight that is split
        allows_unhinted = self.objective.explores or site.role not in ("input", "param", "state")
        allows_unhinted &= axis not in self.objective.confined
        return Freedom(axis, frozenset(self.hints[axis].get(site, ())), allows_unhinted, groups, self.pads)

    def _list(
        self,
        signature: Signature,
        base: Assignment,
        freedoms: Sequence[Freedom],
        setting: Setting,
        kept: Strategy | None,
    ) -> Menu:
        density = setting.density
        is_soft = density is not None and signature.pin is not None
        strategies = _strategies(signature, self.mesh, base, freedoms)
        if is_soft:
            free = replace(signature, pin=None)
            satisfying, strategies = {s.assignment for s in strategies}, _strategies(free, self.mesh, base, freedoms)
        if density is not None:
            strategies = [s for s in strategies if is_exchange(s) or not s.transfers]
        violations = [float(is_soft and s.assignment not in satisfying) for s in strategies]
        if self.objective.forces_splits and any(s.flops for s in strategies):
            least = min((s.flops for s in strategies if not _unhinted(s, freedoms)), default=np.inf)
            if density is None:
                strategies = [s for s in strategies if s.flops <= least * 1.001]
            violations = [max(s.flops / least - 1.001, 0) for s in strategies]
        if kept and kept not in strategies:
            strategies, violations = [*strategies, kept], [*violations, 0]
        penalty = VIOLATION_PENALTY * self.objective.byte * sum(t.bytes for t in signature.inputs) * (density or 0)
        if setting.saves and signature.inputs:  # it keeps the shard, and the backward pass gathers that again
            entry = signature.outputs[0] if signature.role == "stack" else signature.inputs[1]
            penalty = VIOLATION_PENALTY * self.objective.byte * entry.bytes
            violations = [sum(bool(f.hinted) and f.axis not in s.outputs[0].axes for f in freedoms) for s in strategies]
        costs = [
            self._cost(s, setting) + penalty * violation + self.objective.port_cost(UNHINTED * _unhinted(s, freedoms))
            for s, violation in zip(strategies, violations)
        ]
        return Menu(strategies, np.array(costs))

    def _cost(self, strategy: Strategy, setting: Setting) -> float:
        signature, (operands, results) = strategy.signature, strategy.tiles
        objective, share = self.objective, setting.density or 1
        cost = objective.memory_cost(sum(copies * tile.bytes for copies, tile in zip(setting.copies, results)))
        if signature.role in ("input", "param", "state", "output"):
            placement = (strategy.placements[1] or strategy.placements[0])[0]
            is_even = placement.layout.padded(placement.type.shape, self.mesh) == placement.type.shape
            return cost + objective.port_cost(placement.tile(self.mesh).bytes + (0 if is_even else 1))
        if signature.op and objective.counts_compute:
            work = _work(strategy, operands, results, setting, objective.backend)
            cost += objective.compute_cost(work, setting.fused)
        # A pending tile counts double, so that a sum is not put off for no gain.
        tiles = sum(tile.bytes * (2 if layout.pending else 1) for layout, tile in zip(strategy.outputs, results))
        traffic = objective.transfer_cost(strategy.transfers)
        if isinstance(signature.op, Exchanging):  # it fills a buffer for each, and sends the rows that are made again
            traffic += sum(objective.slice_cost(t.bytes) for t in strategy.transfers if t.bytes and setting.density)
            traffic *= setting.passes / signature.op.sharers
        return cost + traffic + objective.tile_cost(tiles * share)


def _strategy(signature: Signature, mesh: Mesh, assignment: Assignment, rule: int) -> Strategy:
    if (key := (mesh, assignment, rule)) not in signature.memo:
        signature.memo[key] = Strategy(mesh, signature, assignment, rule)
    return cast(Strategy, signature.memo[key])


def _strategies(signature: Signature, mesh: Mesh, base: Assignment, freedoms: Sequence[Freedom]) -> list[Strategy]:
    if (key := (mesh, base, freedoms)) not in signature.memo:
        assignments = [base]
        for freedom in freedoms:
            assignments = [new for old in assignments for new in placements(mesh, signature, old, freedom)]
        distinct: dict[object, Strategy] = {}
        for assignment, rule in product(
            [*assignments, *joint_moves(signature, assignments)], range(len(signature.rules))
        ):
            strategy = _strategy(signature, mesh, assignment, rule)
            if strategy.is_possible and (not is_exchange(strategy) or strategy.transfers):
                distinct.setdefault((strategy.inputs, strategy.outputs), strategy)
        signature.memo[key] = list(distinct.values())
    return cast(list[Strategy], signature.memo[key])


def _work(strategy: Strategy, operands: Types, results: Types, setting: Setting, backend: Backend) -> Work:
    """Among packed rows an op runs once for each block or batch of them, as `select_kernels` leaves it."""
    signature, rule, tiles = strategy.signature, strategy.rule, [*operands, *results]
    op, dtype = signature.op, tiles[0].dtype
    assert op is not None
    op = op.routed if isinstance(op, Exchanging) else op.on(backend, operands)
    if setting.density is None:
        flops = op.flops(operands) if isinstance(op, Attending) else strategy.flops  # that depends on its kernel
        return Work(op, flops, dtype, [tile.bytes for tile in tiles])
    tensors = list(zip(tiles, [*rule.inputs, *rule.outputs], setting.packed_dims))
    first = next(number for number, dims in enumerate(setting.packed_dims) if dims)
    buffer, factors, dims = tensors[first]
    slots, experts, expert = math.prod(buffer.shape[dim] for dim in dims), buffer.shape[dims[0]], factors[dims[0]]
    rows = slots * setting.density
    # In one trip: the share of the buffer that is worked on, and the passes over an expert's tensors that it makes.
    trips = max(math.ceil(rows / CPU_BLOCK_ROWS), 1)
    share, expert_passes = setting.density / trips, float(WITH_COPY)
    if backend != "cpu" and rows:
        choices = math.ceil(rows / experts * [*signature.inputs, *signature.outputs][first].shape[dims[0]])
        widths = [tile.size // slots for tile, _, packed in tensors if packed and strategy.flops]
        is_grouped = has_grouped_matmul(backend, dtype, widths)
        batch = batch_of(choices, math.ceil(rows), experts, is_grouped)
        used = usage(batch, math.ceil(rows), experts)
        trips, share = used.trips, batch.tiles * batch.size * (used.tiles if strategy.flops else 1) / slots
        expert_passes = experts * used.experts if is_grouped or batch.is_dense else WITH_COPY * batch.tiles

    def in_trip(tile: TensorType, own: Dims, packed_dims: tuple[int, ...]) -> float:
        if packed_dims:  # a sum over rows first copies them, with zeros in the block's unused ones
            return tile.bytes * share * (1 if setting.packed_dims[-1] or isinstance(op, Routed) else WITH_COPY)
        if isinstance(op, Routed):  # it touches as much of the tokens as it has rows
            return min(tile.bytes, buffer.bytes * share)
        return expert_passes * tile.bytes / tile.shape[own.index(expert)] if expert in own else tile.bytes

    return Work(op, strategy.flops * share, dtype, [in_trip(*tensor) for tensor in tensors], trips * setting.passes)


def _remade(sites: Sites) -> set[Value]:
    """The packed rows of the forward pass that the backward pass needs."""
    found: set[Value] = set()
    for site in reversed(sites.all):
        if site.origin.phase != "forward" or not found.isdisjoint(site.defines):
            found.update(x for x in site.uses if x.packing and sites.producers[x][0].origin.phase == "forward")
    return found


def _unhinted(strategy: Strategy, freedoms: Sequence[Freedom]) -> int:
    return sum(f.axis in axes and factor not in f.hinted for f in freedoms for factor, axes in strategy.split.items())


def _may_be_pending(sites: Sites) -> Collection[Value]:
    """The results of sums, and what follows from them through linear ops and loops."""

    def linear_results(value: Value) -> Iterator[Value]:
        for site, position in sites.users.get(value, ()):
            if any(position in group for group in site.signature.rules[0].linear):
                yield from site.defines

    results = ((value, site.signature.rules, output) for value, (site, output) in sites.producers.items())
    return closure((value for value, rules, output in results if any(r.summed(output) for r in rules)), linear_results)
