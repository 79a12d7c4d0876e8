"""Propagation: a layout for every value, settled by cost over the whole graph.

Annotations flow both ways as hints. Then the mesh axes are placed one at a time: each site may put the axis on one of
its factors, keep a sum pending over it, or leave it idle, and the solver finds the cheapest choice for all sites
together. Each axis is placed again while that helps. So the time grows with the number of axes, not with the
number of ways to combine them. A small graph gets a last round with all axes free, which makes its plan optimal.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from types import MappingProxyType
from typing import Any

import numpy as np

from spmdpart.ir import Axes, Graph, Layout, Placement, TensorType, Value
from spmdpart.passes.layout.choices import Choice
from spmdpart.passes.layout.exchange import exchanged_dims, in_rounds
from spmdpart.passes.layout.hints import Reach, reach
from spmdpart.passes.layout.objective import Objective
from spmdpart.passes.layout.options import Menu, Options
from spmdpart.passes.layout.reshard import reshard_transfers
from spmdpart.passes.layout.sites import Site, Sites
from spmdpart.passes.layout.solver import End, Floats, Link, solve, total_cost
from spmdpart.passes.layout.strategies import Strategy

# A long program is solved in windows of sites, each of which looks some way into the next.
MOST_UNCUT, WINDOW, LOOKAHEAD = 2400, 800, 150
MOST_SWEEPS = 3
# A gathered tile counts as this many, so that one AllReduce beats a ReduceScatter with a later AllGather.
GATHERED = 4
# All axes are placed together where that takes at most this many pairs of options.
JOINT_BUDGET = 30_000
INPUTS, OUTPUTS = attrgetter("inputs"), attrgetter("outputs")


@dataclass(frozen=True)
class Plan:
    """A graph of whole tensors with a strategy for each site, and where each axis's annotations reach."""

    graph: Graph
    sites: Sites
    strategies: Mapping[Site, Strategy]
    reach: Mapping[str, Reach]
    objective: Objective

    def layout(self, value: Value) -> Layout | None:
        """None for a value that is made on demand, or is not computed."""
        if value not in self.sites.producers:
            return None
        site, position = self.sites.producers[value]
        return self.strategies[site].outputs[position]


def propagate(graph: Graph, objective: Objective, choices: Sequence[Choice] = ()) -> Plan:
    """Choose every layout that the program leaves open.

    x on [d, _], w on [d, _]; y = x @ w  ->  the einsum takes x on [d, _] and w on [_, _], and y is on [d, _]
    """
    planner = Planner(graph, objective)
    planner.options.keep(choices)
    planner.run()
    return planner.plan


class Planner:
    def __init__(self, graph: Graph, objective: Objective) -> None:
        mesh, sites = graph.mesh, Sites(graph, objective.stand_ins(graph))
        hints = {axis: reach(sites, axis, sites.all) for axis in mesh.axes if mesh.size([axis]) > 1}
        self.axes = sorted((axis for axis in hints if hints[axis] or objective.explores), key=lambda a: -mesh.size([a]))
        self.options = Options(graph, sites, hints, objective)
        self.strategies = {site: self.options.unsplit(site) for site in sites.all}
        self.plan = Plan(graph, sites, MappingProxyType(self.strategies), MappingProxyType(hints), objective)
        self.reshard_costs = cache(self._reshard_costs)
        self.agreeing = in_rounds(sites.all)
        self.is_cut = len(sites.all) > MOST_UNCUT

    def run(self) -> None:
        self.strategies |= self.options.kept
        if len(self.options.kept) == len(self.strategies):
            return
        is_small = len(self.axes) > 1 and self.joint_size() <= JOINT_BUDGET
        if is_small and not self.plan.objective.forces_splits:  # which splits are forced depends on the axes' order
            self.place(tuple(self.axes), is_new=True)
            return
        for axis in self.axes:
            self.place((axis,), is_new=True)
        settled = 0 if self.is_cut and len(self.axes) > 1 else 1
        for axis in self.axes * (MOST_SWEEPS - 1):
            if settled >= len(self.axes):
                break
            settled = 1 if self.place((axis,)) else settled + 1
        if is_small:
            self.place(tuple(self.axes))

    def joint_size(self) -> int:
        """A bound on the pairs of options when all axes are free."""
        sites = self.plan.sites

        def choices(site: Site) -> int:
            pin = site.signature.pin
            factors = len(site.signature.sizes) if pin is None else pin.count(None)
            return math.perm(factors + len(self.axes), len(self.axes)) if factors else 1

        edges = ((sites.producers[value][0], user) for value, users in sites.users.items() for user, _ in users)
        return sum(choices(producer) * choices(user) for producer, user in edges)

    def place(self, axes: Axes, is_new: bool = False) -> bool:
        """Choose afresh where `axes` go at every site, and say whether that gained enough to go on."""
        sites, strategies = self.plan.sites.all, self.strategies
        has_gained = False
        menus = {site: self.options.menu(site, strategies[site], axes, is_new) for site in sites}
        undecided = {site for site in sites if is_new and len(menus[site].strategies) > 1}
        strategies.update((site, menu.strategies[0]) for site, menu in menus.items() if len(menu.strategies) == 1)
        stride = WINDOW if self.is_cut else max(len(sites), 1)
        for start in range(0, max(len(sites) - LOOKAHEAD, 1), stride):
            window = {site: menus[site] for site in sites[start : start + stride + LOOKAHEAD]}
            undecided.difference_update(window)
            has_gained |= self.solve_window(window, undecided)
        return has_gained

    def solve_window(self, menus: dict[Site, Menu], undecided: set[Site]) -> bool:
        """Sites outside the window keep their strategies, and those that have none yet are ignored."""
        sites, strategies = self.plan.sites, self.strategies
        numbers = {site: number for number, site in enumerate(menus)}
        costs = [
            menu.costs - 1e-3 * np.array([s is strategies[site] for s in menu.strategies])
            for site, menu in menus.items()
        ]

        def end(site: Site, layouts: Callable[[Strategy], Sequence[Any]], position: int, known: dict[Any, int]) -> End:
            if site not in numbers:
                numbers[site] = len(costs)
                costs.append(np.zeros(1))
            options = menus[site].strategies if site in menus else [strategies[site]]
            return End(numbers[site], np.array([known.setdefault(layouts(s)[position], len(known)) for s in options]))

        links = []
        for value in dict.fromkeys(value for site in menus for value in site.uses + site.defines):
            users = [user for user in sites.users.get(value, ()) if user[0] not in undecided]
            if not users or sites.producers[value][0] in undecided:
                continue
            given: dict[Layout, int] = {}
            taken: dict[Layout, int] = {}
            source, output = sites.producers[value]
            producer, ends = end(source, OUTPUTS, output, given), [end(s, INPUTS, n, taken) for s, n in users]
            links.append(Link(producer, ends, self.link_costs(value, tuple(given), tuple(taken))))
        for group in self.agreeing:
            known = [site for site in group if site not in undecided]
            if not menus.keys().isdisjoint(known):
                numbered: dict[Hashable, int] = {}
                first, *others = (end(site, exchanged_dims, 0, numbered) for site in known)
                links += [Link(first, [other], np.where(np.eye(len(numbered)), 0, np.inf)) for other in others]

        old = [
            next((n for n, s in enumerate(menu.strategies) if s is strategies[site]), 0) for site, menu in menus.items()
        ]
        new = solve(costs, links)
        before, after = (total_cost(costs, links, choices) for choices in (old + new[len(old) :], new))
        for (site, menu), choice in zip(menus.items(), old if before < after else new):  # rounding can lose
            strategies[site] = menu.strategies[choice]
        return before - after > self.plan.objective.negligible * abs(after)

    def link_costs(self, value: Value, given: Sequence[Layout], taken: Sequence[Layout]) -> Floats:
        """What it costs to bring `value` from each layout in which it can be made to each in which it can be taken."""
        sites, packing = self.plan.sites, value.packing
        copies = (value in self.options.lasting) / sites.times[value]
        table = self.reshard_costs(value.type, given, taken, packing and packing.dims, sites.slicings[value], copies)
        return table * sites.times[value]

    def _reshard_costs(
        self,
        type: TensorType,
        given: Sequence[Layout],
        taken: Sequence[Layout],
        packed: tuple[int, ...] | None,
        slicings: int,
        copies: float,
    ) -> Floats:
        mesh, objective = self.plan.graph.mesh, self.plan.objective
        tiles = {layout: Placement(type, layout).tile(mesh).bytes for layout in (*given, *taken)}
        held = {layout: objective.memory_cost(copies * tiles[layout]) for layout in taken}
        fresh = {layout: objective.tile_cost(tiles[layout]) for layout in taken}

        def cost(source: Layout, target: Layout) -> float:
            if source == target:
                return 0
            transfers = reshard_transfers(mesh, type, source, target)
            if packed:
                # Devices loop over different numbers of packed rows, so a collective among them would deadlock.
                moves_rows = transfers or any(source.dims[dim] != target.dims[dim] for dim in packed)
                needs_padding = source.dims != target.dims and target.padded(type.shape, mesh) != type.shape
                return math.inf if moves_rows or needs_padding else held[target]
            # A stack that loops read is gathered slice by slice, though gathering it once would move less.
            work = objective.transfer_cost(transfers) * (1 + 2 * slicings) or objective.slice_cost(tiles[target])
            return work + fresh[target] * (GATHERED if tiles[target] > tiles[source] else 1) + held[target]

        return np.array([[cost(source, target) for target in taken] for source in given], np.float64)
