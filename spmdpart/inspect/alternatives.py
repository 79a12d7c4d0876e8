"""What the planner would do if a collective were ruled out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from types import MappingProxyType

import numpy as np

from spmdpart.compiler.compile import Compiled
from spmdpart.inspect.traffic import Traffic
from spmdpart.ir import Layout, Transfer, Value, closure
from spmdpart.passes.layout.options import Menu
from spmdpart.passes.layout.propagate import Planner
from spmdpart.passes.layout.reshard import reshard_transfers
from spmdpart.passes.layout.sites import Site
from spmdpart.passes.layout.solver import Floats

# How many sites around a collective may choose again. The others keep their strategies, which keeps it quick.
NEIGHBOURS = 250


class Replanner(Planner):
    """Solves again with a penalty on one collective, and on its like for any tensor as large, which would only move it.

    A penalty and not a ban, so that there is always a solution. If the best one pays it, there is no other way.
    """

    def __init__(self, compiled: Compiled) -> None:
        super().__init__(compiled.plan.graph, compiled.plan.objective)
        self.compiled = compiled
        self.chosen = {self.plan.sites.by_key[site.key]: chosen for site, chosen in compiled.plan.strategies.items()}

    def without(self, traffic: Traffic) -> Compiled | None:
        """The next best plan, if there is any."""
        sites, strategies = self.plan.sites, self.strategies
        strategies.update(self.chosen)
        # A ReduceScatter and an AllGather in place of an AllReduce would be the same thing in two steps.
        self.traffic, self.kinds = traffic, {traffic.kind, *["ReduceScatter"] * (traffic.kind == "AllReduce")}
        self.values = {reason.value for reason in traffic.reasons if reason.value}
        self.sizes = {value.type.size for value in self.values}
        moves = [(sites.by_key[reason.site.key], reason.value) for reason in traffic.reasons if reason.site]
        self.ops, near = {site for site, value in moves if not value}, self._around(site for site, _ in moves)
        # More than it costs to gather everything nearby.
        whole = sum(value.type.bytes * sites.times[value] for site in near for value in site.defines)
        first = traffic.members[0].transfer
        transfers = [Transfer("AllGather", first.group, whole), *[first] * len(near)]
        self.penalty = 4 * self.plan.objective.transfer_cost(transfers)
        # An axis that moved out of the way may find a better place once the others have.
        for axis in sorted(self.axes, key=lambda axis: axis not in traffic.axes) + list(traffic.axes[:-1]):
            self.solve_window({site: self._menu(site, axis) for site in near}, set())
        if any(map(self._pays, near)):
            return None
        return self.compiled.with_plan(replace(self.plan, strategies=MappingProxyType(dict(strategies))))

    def link_costs(self, value: Value, given: Sequence[Layout], taken: Sequence[Layout]) -> Floats:
        if value.type.size not in self.sizes:
            return super().link_costs(value, given, taken)
        offences = [[self._reshard_offences(value, source, target) for target in taken] for source in given]
        return super().link_costs(value, given, taken) + self.penalty * np.array(offences, np.float64)

    def _menu(self, site: Site, axis: str) -> Menu:
        menu = self.options.menu(site, self.plan.strategies[site], (axis,), False)
        offences = [self._op_offences(site, strategy.transfers) for strategy in menu.strategies]
        return menu._replace(costs=menu.costs + self.penalty * np.array(offences))

    def _offences(self, transfers: Iterable[Transfer]) -> int:
        """One for each axis, so that placing a single axis can lower the penalty."""
        return sum(axis in self.traffic.axes for t in transfers if t.kind in self.kinds for axis in t.axes)

    def _op_offences(self, site: Site, transfers: Sequence[Transfer]) -> int:
        return self._offences(transfers) if site in self.ops else 0

    def _reshard_offences(self, value: Value, source: Layout, target: Layout) -> int:
        if source == target or value.type.size not in self.sizes:
            return 0
        sites = self.plan.sites
        producer, output = sites.producers[value]
        if value not in self.values and self.chosen[producer].outputs[output] == source:
            targets = [self.chosen[user].inputs[position] for user, position in sites.users[value]]
            if target in targets:
                return 0
        return self._offences(reshard_transfers(self.plan.graph.mesh, value.type, source, target))

    def _pays(self, site: Site) -> bool:
        plan, strategy = self.plan, self.plan.strategies[site]
        return bool(self._op_offences(site, strategy.transfers)) or any(
            self._reshard_offences(value, source, plan.strategies[user].inputs[position])
            for value in site.uses + site.defines
            if (source := plan.layout(value))
            for user, position in plan.sites.users.get(value, ())
        )

    def _around(self, centres: Iterable[Site]) -> list[Site]:
        sites = self.plan.sites

        def neighbours(site: Site) -> Iterator[Site]:
            yield from (sites.producers[value][0] for value in site.uses if value in sites.producers)
            yield from (user for value in site.defines for user, _ in sites.users.get(value, ()))

        near = {*(centres := list(centres)), *islice(closure(centres, neighbours), NEIGHBOURS)}
        return [site for site in sites.all if site in near]
