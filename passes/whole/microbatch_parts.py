"""Taking the differentiated loop over microbatches apart, so that a timetable can run each part at its own time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from spmdpart.base import Error
from spmdpart.ir import Block, Graph, Node, Scope, Value, leading_to, walk
from spmdpart.ir.ops import Scan
from spmdpart.ir.schedule import Pass

# Outside the layers: what precedes them, what stands between their passes, and what follows the backward one.
Part = Literal["before", "head", "after"]


class Term(NamedTuple):
    """What one part adds to a total, through a chain of copies. The layers' terms are stacks, and have no `part`."""

    value: Value
    part: Part | None
    chain: tuple[Node, ...] = ()


class Layers(NamedTuple):
    """The nodes of one layer in one pass. `slices` has each entry's stack, and `summed` each stack's entry."""

    nodes: Sequence[Node]
    carried: dict[Value, Value]
    slices: dict[Value, Value]
    captured: Sequence[Value]
    summed: dict[Value, Value]


def parts_of(graph: Graph) -> "Parts":
    """Raises `Error` if one part needs another's values other than through the layers' carries."""
    loops = [node for node in graph.nodes if node.op.block and _pipelined(node.op.block)]
    if len(loops) > 1:
        message = (
            "the loss is not linear in its sums over the batch, so no gradient is known before the last microbatch"
        )
        raise Error(message, help="give each sequence a balance loss of its own")
    if not loops or len(_pipelined(_body(loops[0]))) != 2:
        raise Error("the layers do not have one forward and one backward pass for each microbatch")
    if len(loops[0].outputs) > _body(loops[0]).carries:
        raise Error("the program has an output with an entry for each row of the batch", help="give only its sums")
    return Parts(loops[0])


class Parts:
    """`saved` has the backward layer's entries with the forward layer's values that they stand for.

    The `deferred` values go from a layer's backward pass to that of its weights. `terms` are by the loop's carries.
    """

    def __init__(self, loop: Node) -> None:
        body = _body(loop)
        self.loop, (self.forward, self.backward) = loop, _pipelined(body)
        assert isinstance(self.forward.op, Scan) and self.forward.op.pipeline
        self.pipeline, self.stacks = (
            self.forward.op.pipeline,
            dict(zip(body.inputs[body.carries :], loop.inputs[body.carries :])),
        )
        self._others = [node for node in body.nodes if node not in (self.forward, self.backward)]
        self._producers = Scope(self._others).producers
        self._entries = _stacked(self.forward) | _stacked(self.backward)
        self._sources: dict[Value, set[Part | None]] = {stack: {None} for stack in self._entries}
        self._sources |= {x: {part} for part in ("head", "after") for x in self.read_by(part)}
        for node in self._others:
            self._sources |= dict.fromkeys(node.outputs, set().union(*(self._sources.get(x, ()) for x in node.uses)))
        additions = {total: self._producers[end] for total, end in body.carried.items()}
        self.terms = {total: list(self._terms(add.inputs[1])) for total, add in additions.items()}
        self.origins = {total: add.origin for total, add in additions.items()}
        self.summed = list(dict.fromkeys(t.value for terms in self.terms.values() for t in terms if not t.part))
        self.saved = {x: self._entries[stack] for x, stack in _sliced(self.backward).items() if stack in self._entries}
        self._weights = _weight_gradients(_body(self.backward)) if self.pipeline.order == "zero_bubble" else []
        own = {*_body(self.backward).captured, *(x for node in self._weights for x in node.outputs)}
        self.deferred = [x for x in dict.fromkeys(x for node in self._weights for x in node.inputs) if x not in own]
        self._check()

    def carried(self, name: str) -> dict[Value, Value]:
        return _body(self.forward if name == "forward" else self.backward).carried

    def fed_by(self, part: Part) -> dict[Value, Value]:
        """The carries that start in a part, each with its first value."""
        loop = {"before": self.forward, "head": self.backward}.get(part)
        return dict(zip(_body(loop).carried, loop.inputs)) if loop else {}

    def read_by(self, part: Part) -> dict[Value, Value]:
        """The results of the layers that a part starts from, each with its carry."""
        loop = {"head": self.forward, "after": self.backward}.get(part)
        return dict(zip(loop.outputs, _body(loop).carried)) if loop else {}

    def leading_to(self, values: Iterable[Value]) -> list[Node]:
        """Outside the layers. A later part makes again what it needs of the first."""
        return leading_to(values, self._others)

    def layers(self, name: Pass) -> Layers:
        loop = self.forward if name == "forward" else self.backward
        body, is_weights = _body(loop), name == "weights"
        late = {x for node in self._weights for x in node.outputs}
        return Layers(
            [node for node in body.nodes if (node in self._weights) == is_weights],
            {} if is_weights else body.carried,
            {} if is_weights else {x: stack for x, stack in _sliced(loop).items() if x not in self.saved},
            body.captured,
            {stack: x for stack, x in _stacked(loop).items() if stack in self.summed and (x in late) == is_weights},
        )

    def _terms(self, value: Value) -> Iterator[Term]:
        sources = self._sources.get(value) or {"before"}
        if value in self._entries or (len(sources) == 1 and None not in sources):
            yield Term(value, next(iter(sources)))
        elif (node := self._producers[value]).op.signs == (1, 1) and len(set(node.types)) == 1:
            yield from (term for operand in node.inputs for term in self._terms(operand))
        elif node.op.is_copy and len(node.inputs) - len(node.rule.unread) == 1:
            yield from (term._replace(chain=(*term.chain, node)) for term in self._terms(node.inputs[0]))
        else:
            raise _entangled(node)

    def _check(self) -> None:
        """Each stage makes for itself what its layers read of the first part, so that must be cheap."""
        for name in ("forward", "backward"):
            layers, varying = self.layers(name), {*self.stacks, *self._sources}
            is_costly = any(node.flops for node, _ in walk(self.leading_to(layers.captured)))
            if is_costly or any(map(self._sources.get, layers.captured)) or varying & {*layers.slices.values()}:
                raise _entangled(self.forward)
        if any(self._sources.get(x, set()) - {"head"} for x in self.fed_by("head").values()):
            raise _entangled(self.backward)


def _body(loop: Node) -> Block:
    assert loop.op.block
    return loop.op.block


def _pipelined(body: Block) -> list[Node]:
    return [node for node in body.nodes if isinstance(node.op, Scan) and node.op.pipeline]


def _sliced(loop: Node) -> dict[Value, Value]:
    return dict(list(zip(_body(loop).inputs, loop.inputs))[_body(loop).carries :])


def _stacked(loop: Node) -> dict[Value, Value]:
    return dict(list(zip(loop.outputs, _body(loop).outputs))[_body(loop).carries :])


def _weight_gradients(body: Block) -> list[Node]:
    """The matmuls that no carry needs, and what follows from them. Packed rows cannot wait."""
    scope, needed = Scope(body.nodes), set(leading_to(body.carried.values(), body.nodes))
    following = (scope.descendants([node]) for node in body.nodes if node.flops and node not in needed)
    return scope.ordered(n for nodes in following if not any(n.packing or n.op.block for n in nodes) for n in nodes)


def _entangled(node: Node) -> Error:
    return Error("a value passes into the layers or around them, other than as a carry", node.origin.span)
