"""The places where the planner chooses a layout: each op, each port, and each operand of a loop."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal
from weakref import WeakValueDictionary

from spmdpart.ir import Dims, Factor, Graph, Node, Op, Origin, Pin, Port, Rule, TensorType, Value, Values
from spmdpart.ir.op import Nested
from spmdpart.ir.ops import Pick, Scan, Shard
from spmdpart.ir.ops.pipelining import PutAt

Role = Literal["op", "input", "param", "state", "output", "carry", "slice", "stack"]


@dataclass(frozen=True, eq=False)
class Signature:
    """All that a site's strategies depend on. Equal sites have the same one, and share the work of listing them."""

    role: Role
    op: Op | None
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    pin: Pin | None
    memo: dict[object, Any] = field(default_factory=dict, init=False)  # its strategies, and lists of them

    @cached_property
    def rules(self) -> Sequence[Rule]:
        """A port or a loop's operand has one layout for all its values, but for the leading dimension of a stack."""
        if self.op:
            return self.op.rules(self.inputs)
        rank = min(t.rank for t in self.inputs + self.outputs)

        def dims(types: Sequence[TensorType]) -> list[Dims]:
            return [(None,) * (t.rank - rank) + tuple(range(rank)) for t in types]

        linear = [range(len(self.inputs))] if self.role in ("carry", "stack") else []
        return [Rule(dims(self.inputs), dims(self.outputs), linear=linear)]

    @cached_property
    def sizes(self) -> dict[Factor, int]:
        """Each factor's size, in the first tensor that has it. Results come first."""
        sizes: dict[Factor, int] = {}
        for rule in self.rules:
            for dims, type in zip([*rule.outputs, *rule.inputs], self.outputs + self.inputs):
                for factor in dims:
                    if not (factor is None or factor in sizes or isinstance(factor, Nested)):
                        sizes[factor] = math.prod(size for other, size in zip(dims, type.shape) if other == factor)
        return sizes


# Those of the plans that are alive, so that a search lists a site's strategies once for all its plans.
_SIGNATURES = WeakValueDictionary[object, Signature]()


def _signature(role: Role, uses: Values, defines: Values, op: Op | None = None, pin: Pin | None = None) -> Signature:
    fields = role, op, tuple(value.type for value in uses), tuple(value.type for value in defines), pin
    return _SIGNATURES.setdefault(fields, Signature(*fields))


@dataclass(frozen=True, eq=False)
class Site:
    """`times` is how often it runs. `key` is its node, an output's port, or else the value that it defines first."""

    key: object
    signature: Signature
    uses: tuple[Value, ...]
    defines: tuple[Value, ...]
    times: int
    origin: Origin
    name: str
    size_names: Sequence[str | None] = ()
    saves: bool = False  # it keeps a value for the backward pass, where memory is short

    @property
    def role(self) -> Role:
        return self.signature.role

    @property
    def is_port(self) -> bool:
        return self.role in ("input", "param", "state", "output")

    def dimensions(self, factor: Factor) -> list[tuple[Value, int]]:
        """The values that have the factor, each with the dimension at which it starts."""
        dims = zip(self.uses + self.defines, self.signature.rules[0].follow(factor))
        return [(value, dim) for value, dim in dims if dim is not None]


class Sites:
    """A graph's sites in program order, an input's just before its first use.

    Values that are made on demand have no site. For each other value, `producers` and `users` give the sites at
    its ends with its position there, and `times` is how often it is made. A node is planned as its op in `stand_ins`.
    """

    def __init__(self, graph: Graph, stand_ins: Mapping[Node, Op] | None = None) -> None:
        self._stand_ins = stand_ins or {}
        self.all: list[Site] = []
        self.producers: dict[Value, tuple[Site, int]] = {}
        self.users: dict[Value, list[tuple[Site, int]]] = {}
        self.times: dict[Value, int] = {}
        self._ends: dict[Value, list[tuple[Site, Dims]]] = {}
        self._waiting = {port.value: port for port in graph.inputs}
        # An output that shares an input's layout belongs to that input's site.
        self._followers: dict[str, list[Port]] = {}
        for port in graph.outputs:
            if port.follows or port.kind == "state":
                self._followers.setdefault(port.follows or port.name, []).append(port)
        self.outputs: dict[str, tuple[Site, int]] = {}
        self._add_nodes(graph.nodes, 1)
        for port in graph.outputs:
            if port.kind == "output" and not port.follows:
                self._add_port(port, [port])
        self._add_inputs(list(self._waiting))
        self.by_key = {site.key: site for site in self.all}
        for site in self.all:
            for position, value in enumerate(site.uses):
                if value in self.producers and position not in site.signature.rules[0].unread:
                    self.users.setdefault(value, []).append((site, position))

    def factors(self, value: Value, dim: int) -> list[tuple[Site, Factor | None]]:
        """Each site that makes or takes the value, with its factor that starts at the dimension, if it has one.

        With `Site.dimensions`, this follows a dimension through the graph.
        """
        return [(site, None if dims[dim] in dims[:dim] else dims[dim]) for site, dims in self._ends.get(value, ())]

    @cached_property
    def slicings(self) -> Counter[Value]:
        """How many times over loops read each stack, be it through a view or a cast."""
        counts: Counter[Value] = Counter()
        for site in reversed(self.all):
            if site.role == "slice":
                counts[site.uses[0]] += site.times // site.uses[0].shape[0]
            elif site.signature.op and site.signature.op.is_copy:
                counts[site.uses[0]] += counts[site.defines[0]]
        return counts

    def _add_nodes(self, nodes: Iterable[Node], times: int) -> None:
        for node in nodes:
            if isinstance(node.op, Scan):
                self._add_loop(node, node.op, times)
            elif not node.op.made_on_demand:
                self._add_op(node, times)

    def _add_op(self, node: Node, times: int) -> None:
        op, name, pin = self._stand_ins.get(node, node.op), node.op.name, None
        if isinstance(op, Shard):
            name, pin = node.outputs[0].name or node.inputs[0].name or "the annotation", op.pin
        signature = _signature("slice" if isinstance(op, Pick) else "op", node.inputs, node.outputs, op, pin)
        self._add(
            Site(node, signature, node.inputs, node.outputs, times, node.origin, name, saves=isinstance(op, PutAt))
        )

    def _add_loop(self, node: Node, scan: Scan, times: int) -> None:
        def add(role: Role, uses: tuple[Value, ...], defines: tuple[Value, ...], times: int) -> None:
            signature, saves = _signature(role, uses, defines), role == "stack" and scan.remat
            self._add(Site(defines[0], signature, uses, defines, times, node.origin, "the loop", saves=saves))

        body, count, trips = scan.body, scan.carries, round(times * scan.trips)
        for first, start, end, last in zip(node.inputs[:count], body.inputs, body.outputs, node.outputs):
            add("carry", (first, end), (start, last), trips)
            self.times[last] = times
        for stack, entry in zip(node.inputs[count:], body.inputs[count:]):
            add("slice", (stack,), (entry,), trips)
        self._add_nodes(body.nodes, trips)
        for entry, stack in zip(body.outputs[count:], node.outputs[count:]):
            add("stack", (entry,), (stack,), times)

    def _add_inputs(self, values: Iterable[Value]) -> None:
        for value in values:
            if port := self._waiting.pop(value, None):
                self._add_port(port, self._followers.get(port.name, []), value)

    def _add_port(self, port: Port, outputs: list[Port], *defines: Value) -> None:
        uses, key = tuple(output.value for output in outputs), defines[0] if defines else port
        signature = _signature(port.kind, uses, defines, pin=port.pin)
        self._add(Site(key, signature, uses, defines, 1, port.origin, port.name, port.size_names))
        self.outputs |= {output.name: (self.all[-1], position) for position, output in enumerate(outputs)}

    def _add(self, site: Site) -> None:
        self._add_inputs(site.uses)
        self.all.append(site)
        rule = site.signature.rules[0]
        for value, dims in zip(site.uses + site.defines, (*rule.inputs, *rule.outputs)):
            self._ends.setdefault(value, []).append((site, dims))
        for position, value in enumerate(site.defines):
            self.producers[value], self.times[value] = (site, position), site.times
