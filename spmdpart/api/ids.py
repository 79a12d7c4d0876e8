"""Checking the ids that a command feeds to a program against the tables that they index.

The front end lists the program's lookups, and each step runs only if the one before it leaves a doubt:

1. Ids that reach a lookup unchanged are inside if the least and the largest of the data are.
2. The part of the program that computes the ids runs on all of the data, to find the batches with ids outside.
3. The whole program runs on some of those, as it is and with other results for those ids. If no output changes, they
   are hidden, whatever kind of mask does it.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from spmdpart.api.model import Model
from spmdpart.base import Error
from spmdpart.compiler.program import Program
from spmdpart.ir import BOOL, I32, Graph, Mesh, Node, Port, Rewriter, TensorType, Value, closure, walk
from spmdpart.ir.graph import Initializer, Lookup
from spmdpart.ir.ops import Constant, Elementwise, Routed, Scan, Scatter, ScatterAdd, Shard
from spmdpart.machine import Target
from spmdpart.passes.prune import live_nodes
from spmdpart.passes.whole.pipeline import without_pipelines
from spmdpart.runtime.arrays import Padded

Arrays = Mapping[str, NDArray[Any]]
Suspect = tuple[int, int]  # a lookup's number, and an id outside its table
ENTRIES_AT_ONCE = 2**22
MOST_BATCHES = 16  # on which the whole program runs
REPEATS = 4  # a GPU adds in no fixed order, so a change counts only where this many runs agree


def check_ids(
    graph: Graph,
    inputs: Arrays,
    examples: Arrays | None = None,
    made_up: Collection[str] = (),
    weights: Mapping[str, Any] | None = None,
    target: Target | None = None,
) -> None:
    """Raise `Error` for an id outside its table that changes an output. The inputs that are `made_up` are not checked.

    For training, `examples` have any number of rows of the other inputs. Without `weights`, random ones are used.
    """
    data = _Data(graph, inputs, examples)
    doubts = list(_doubts(graph, data, made_up))
    lookups = [lookup for _, lookup in doubts]
    if not (lookups and (batches := _survey(graph, lookups, data))):
        return
    # Training computes no large outputs, such as logits, and gradients follow from the loss.
    outputs = [port for port in graph.outputs if not port.follows]
    if data.is_training and any(not port.type.rank for port in outputs):
        outputs = [port for port in outputs if not port.type.rank or port.kind == "state"]
    experiment = _Experiment(replace(graph, outputs=tuple(outputs)), lookups, weights or {}, target or Target())
    for batch, suspects in batches:
        if culprit := experiment.culprit(batch, suspects):
            (name, lookup), id = doubts[culprit[0]], culprit[1]
            raise Error(
                f"{name} has the id {id}, but the table that it indexes has {lookup.size:,} rows",
                graph.producers[lookup.result].origin.span,
                help="mask it if it is padding; a label to ignore needs nn.cross_entropy or a mask"
                if id < 0
                else f"check the data and its tokenizer, or make the table at least {id + 1:,} long with --set",
            )


class _Data:
    """The examples in batches, of which the last is filled up from the start. An input without data is a seed."""

    def __init__(self, graph: Graph, inputs: Arrays, examples: Arrays | None) -> None:
        self.is_training, self.examples = examples is not None, examples or {}
        self.given = {**inputs, **self.examples}
        self.ports = [port for port in graph.inputs if port.kind == "input"]
        seeds = {port.name: np.zeros(port.type.shape, bool) for port in self.ports if port.name not in self.given}
        self.fixed = {name: x for name, x in {**seeds, **inputs}.items() if name not in self.examples}
        batched = [(len(self.given[p.name]), p.type.shape[0]) for p in self.ports if p.name in self.examples]
        self.rows, self.batch_size = batched[0] if batched else (1, 1)
        self.batches = -(-self.rows // self.batch_size)

    def stacked(self, numbers: NDArray[Any], names: Iterable[str]) -> Arrays:
        chosen = (numbers[..., None] * self.batch_size + np.arange(self.batch_size)) % self.rows
        return {name: self.examples[name][chosen] for name in names if name in self.examples}


def _doubts(graph: Graph, data: _Data, made_up: Collection[str]) -> Iterator[tuple[str, Lookup]]:
    """The lookups whose ids are made of the data, need no weights and may be outside, each with an input's name."""
    weights = {port.value for port in graph.inputs if port.kind != "input"}
    sizes = {size for port in data.ports for size in port.type.shape}
    sources, dependencies = _sources(graph, _numbers), _sources(graph, lambda node: node.inputs)
    for lookup in dict.fromkeys(graph.lookups):
        if lookup.result not in graph.producers or not lookup.result.type.size:
            continue
        values = _upstream(lookup.ids, sources)
        names = [port.name for port in data.ports if port.value in values]
        if not names or any(name in made_up or name not in data.given for name in names):
            continue
        ops = [graph.producers[value].op for value in values if value in graph.producers]
        least = min(data.given[name].min(initial=0) for name in names)
        largest = max(data.given[name].max(initial=0) for name in names)
        # A negative token is a mistake, but a negative position or difference counts from the end.
        is_position = lookup.size in sizes or any(-1 in op.signs for op in ops)
        if data.is_training and lookup.lowest == -lookup.size and least < 0 and not is_position:
            lookup = lookup._replace(lowest=0)
        is_unchanged = all(op.moves or isinstance(op, Constant) for op in ops)
        if is_unchanged and lookup.lowest <= least <= largest < lookup.size:
            continue
        if weights.isdisjoint(_upstream(lookup.ids, dependencies)) and not any(isinstance(op, Routed) for op in ops):
            yield min(names), lookup


def _sources(graph: Graph, operands: Callable[[Node], Sequence[Value]]) -> dict[Value, Sequence[Value]]:
    """For each value, those `operands` of its producer, or what a loop passes to it."""
    sources: dict[Value, Sequence[Value]] = {}
    for node, _ in walk(graph.nodes):
        if isinstance(scan := node.op, Scan):
            for number, (inner, outer) in enumerate(zip(scan.body.inputs, node.inputs)):
                sources[inner] = [outer, scan.body.outputs[number]] if number < scan.carries else [outer]
            sources |= {outer: [inner] for outer, inner in zip(node.outputs, scan.body.outputs)}
        else:
            sources |= dict.fromkeys(node.outputs, operands(node))
    return sources


def _numbers(node: Node) -> Sequence[Value]:
    """The operands other than a condition or an index."""
    given = [x for name, x in node.operands.items() if name in ("table", "if_true", "if_false")]
    return given if given and node.op.moves else node.inputs


def _upstream(value: Value, sources: Mapping[Value, Sequence[Value]]) -> Collection[Value]:
    return closure([value], lambda x: sources.get(x, ()))


class _Watcher(Rewriter):
    """Copies a graph, and can tell which of a lookup's ids are outside."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        super().__init__()
        self.lookups = lookups
        self.is_own: dict[Value, Value] = {}  # where an integer is the program's own, as V is in where(real, ids, V)

    def at(self, node: Node) -> list[tuple[int, Lookup]]:
        return [(number, lookup) for number, lookup in enumerate(self.lookups) if lookup.result in node.outputs]

    def outside(self, lookup: Lookup) -> tuple[Value, Value]:
        """The ids, and where the data has put them outside."""
        b, ids = self.b, self(lookup.ids)
        is_outside = b.apply("or", b.apply("lt", ids, lookup.lowest), b.apply("ge", ids, lookup.size))
        is_outside = b.apply("and", is_outside, b.apply("not", self._own(ids)))
        return b.reshape(ids, lookup.operand.shape), b.reshape(is_outside, lookup.operand.shape)

    def copy(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        b, op = self.b, node.op
        outputs = b.add(op, *operands)
        if outputs[0].dtype is not I32:
            return outputs
        if op.made_on_demand:
            self.is_own[outputs[0]] = b.constant(True, BOOL, outputs[0].shape)
        elif op.moves:
            marks = [self._own(new) if old in _numbers(node) else new for old, new in zip(node.inputs, operands)]
            self.is_own[outputs[0]] = b.one(op, *marks)
        elif isinstance(op, Elementwise):
            self.is_own[outputs[0]] = reduce(lambda x, y: b.apply("and", x, y), map(self._own, operands))
        return outputs

    def _own(self, value: Value) -> Value:
        for loop in self.loops:
            for stack, entry in loop.slices.items():
                if entry is value and stack in self.is_own:
                    return loop.slice(self.is_own[stack])
        return self.is_own.get(value) or self.b.constant(False, BOOL, value.shape)


class _Surveyor(_Watcher):
    """For one device. It keeps each lookup's ids, over all trips of its loops, with zeros for those inside."""

    def rewrite(self, node: Node) -> Sequence[Value]:
        if isinstance(node.op, Scan):
            return super().rewrite(node)
        operands = list(map(self, node.inputs))
        results = operands if isinstance(node.op, Shard) else list(self.copy(node, operands))
        for number, lookup in self.at(node):
            ids, is_outside = self.outside(lookup)
            self.kept[number] = self.b.where(is_outside, ids, 0)
        return results


def _survey(graph: Graph, lookups: Sequence[Lookup], data: _Data) -> list[tuple[Arrays, list[Suspect]]]:
    """Some of the batches that have ids outside, each with those ids.

    The first with each combination of masks at such an id go first, and then the first with each id.
    """
    surveyor = _Surveyor(lookups)
    surveyor.visit(without_pipelines(graph).nodes)
    found = [surveyor.kept[number] for number in range(len(lookups))]
    nodes = live_nodes(surveyor.b.nodes, used := set(found))
    ports = tuple(replace(port, pin=None) for port in data.ports if port.value in used)
    one_device = jax.sharding.Mesh(np.array(jax.local_devices()[0]), ())
    outputs = tuple(Port(f"ids:{number}", "output", value, value.type) for number, value in enumerate(found))
    model = Model(Program(Graph(Mesh(), ports, nodes, outputs)), Target(), one_device)

    def in_batch(_: None, rows: Arrays) -> tuple[None, list[jax.Array]]:
        results = model(**{port.name: {**data.fixed, **rows}[port.name] for port in ports})
        return None, [results[port.name].ravel() for port in outputs]

    count = min(data.batches, max(ENTRIES_AT_ONCE // max(value.type.size for value in used), 1))
    run = jax.jit(lambda rows: jax.lax.scan(in_batch, None, rows, count)[1])
    names = [port.name for port in data.ports if port.value in used or port.type.dtype is BOOL]
    by_masks: dict[Suspect, int] = {}
    by_id: dict[Suspect, int] = {}
    doubtful: set[int] = set()
    for start in range(0, data.batches, count):
        numbers = np.arange(start, start + count) % data.batches
        rows = data.stacked(numbers, names)
        for lookup, ids in enumerate(jax.device_get(run(rows))):
            where = np.nonzero(ids)
            masks = [x.reshape(ids.shape)[where] for x in rows.values() if x.dtype == bool and x.size == ids.size]
            combination = reduce(lambda bits, mask: 2 * bits + mask, masks, np.zeros_like(where[0]))
            for firsts, kinds in ((by_masks, combination), (by_id, ids[where])):
                for kind, first in zip(*np.unique(kinds, return_index=True)):
                    firsts.setdefault((lookup, kind), numbers[where[0][first]])
            doubtful.update(numbers[ids.any(axis=1)])
    spread = sorted(doubtful)[:: -(-len(doubtful) // MOST_BATCHES) or 1]
    batches: list[tuple[Arrays, list[Suspect]]] = []
    for number in list(dict.fromkeys([*by_masks.values(), *by_id.values(), *spread]))[:MOST_BATCHES]:
        results = jax.device_get(run(data.stacked(np.full(count, number), names)))
        suspects = [(lookup, int(id)) for lookup, ids in enumerate(results) for id in np.unique(ids[0]) if id]
        batches.append(({**data.fixed, **data.stacked(np.array(number), data.examples)}, suspects))
    return batches


class _Experiment(_Watcher):
    """The program with a suspect as an input. From that one on, ids outside read otherwise, or write the last row."""

    def __init__(self, graph: Graph, lookups: Sequence[Lookup], weights: Mapping[str, Any], target: Target) -> None:
        super().__init__(lookups)
        self.first = Value(TensorType(I32, (2,)))
        self.visit(graph.nodes)
        ports = [Port("suspect:", "input", self.first, self.first.type, ((),))]
        ports += [replace(port, initializer=None) if port.name in weights else _random(port) for port in graph.inputs]
        ports = [replace(port, kind="param") if port.kind == "state" else port for port in ports]  # to keep its arrays
        used = {value for node in graph.nodes for value in node.uses}
        masks = [p.value for p in graph.inputs if p.kind == "input" and p.type.dtype is BOOL and p.value in used]
        outputs = tuple(
            replace(port, name=f"output:{port.name}", kind="output", value=self._unpadded(self(port.value), masks))
            for port in graph.outputs
        )
        self.model = Model(Program(Graph(graph.mesh, tuple(ports), self.b.nodes, outputs)), target)
        self.weights = self.model.place(weights) | (self.model.init() if any(p.initializer for p in ports) else {})
        for port in graph.inputs:
            if port.name not in weights and port.initializer == Initializer("ones") and _random(port) != port:
                self.weights[port.name] = jax.tree.map(lambda x: x + 1, self.weights[port.name])

    def _unpadded(self, x: Value, masks: Sequence[Value]) -> Value:
        """An output for each position is not expected to mean anything where an input mask is false."""
        for mask in masks:
            if mask.rank and x.shape[: mask.rank] == mask.shape:
                x = self.b.where(self.b.reshape(mask, mask.shape + (1,) * (x.rank - mask.rank)), x, 0)
        return x

    def rewrite(self, node: Node) -> Sequence[Value]:
        if isinstance(node.op, Scan):
            return super().rewrite(node)
        b, operands = self.b, list(map(self, node.inputs))
        if isinstance(node.op, Scatter | ScatterAdd):
            for number, lookup in self.at(node):
                if lookup.operand in node.inputs:
                    place = len(operands) - 1 - node.inputs[::-1].index(lookup.operand)
                    operands[place] = b.where(self._is_changed(number, lookup), lookup.size - 1, operands[place])
            return self.copy(node, operands)
        results = list(self.copy(node, operands))
        for number, lookup in self.at(node):
            x = results[place := node.outputs.index(lookup.result)]
            results[place] = b.where(self._is_changed(number, lookup), b.cast(b.apply("ne", x, 1), x.dtype), x)
        return results

    def _is_changed(self, number: int, lookup: Lookup) -> Value:
        b, (ids, is_outside) = self.b, self.outside(lookup)
        first_lookup, first_id = (b.reshape(b.slice(self.first, 0, range(n, n + 1)), ()) for n in (0, 1))
        is_later_id = b.apply("and", b.apply("eq", first_lookup, number), b.apply("ge", ids, first_id))
        return b.apply("and", is_outside, b.apply("or", b.apply("lt", first_lookup, number), is_later_id))

    def culprit(self, batch: Arrays, suspects: Sequence[Suspect]) -> Suspect | None:
        """The first that changes an output. It is compared with a run in which all are changed, which has no NaN."""
        values = self.model.place(batch) | self.weights
        firsts = [*suspects, (len(self.lookups), 0)]

        def run(spared: int) -> Any:
            return self.model(**values, **{"suspect:": np.array(firsts[spared], np.int32)})

        def matters(spared: int) -> bool:
            one, other = run(0), run(spared)
            changes = _unequal(one, other)
            for _ in range(REPEATS - 1):
                if _any(changes):
                    changes = _steady(changes, _unequal(one, run(0)), _unequal(other, run(spared)))
            return bool(_any(changes))

        if not matters(len(suspects)):
            return None
        return suspects[bisect_left(range(1, len(suspects)), True, key=matters)]


def _random(port: Port) -> Port:
    """Weights of zero would hide all that comes before them, and equal weights would give equal logits."""
    if (
        port.kind == "param"
        and port.type.dtype.is_float
        and not (port.initializer and port.initializer.kind == "normal")
    ):
        return replace(port, initializer=Initializer("normal", 0.05))
    return port if port.kind == "input" or port.initializer else replace(port, initializer=Initializer("zeros"))


@jax.jit
def _unequal(one: Any, other: Any) -> list[jax.Array]:
    """Where two runs' outputs differ. NaN equals NaN."""
    arrays = ([x.unpadded() if isinstance(x, Padded) else x for x in run.values()] for run in (one, other))
    return [(x != y) & ((x == x) | (y == y)) for x, y in zip(*arrays)]


@jax.jit
def _steady(changes: list[jax.Array], *noise: list[jax.Array]) -> list[jax.Array]:
    return [change & ~first & ~second for change, first, second in zip(changes, *noise)]


@jax.jit
def _any(changes: list[jax.Array]) -> jax.Array:
    return jnp.array([change.any() for change in changes]).any()
