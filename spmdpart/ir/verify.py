"""Checks that every pass must leave true. Tests run them after each one."""

from collections.abc import Iterable

from spmdpart.ir.graph import Graph, Node, Value, walk
from spmdpart.ir.ops.packed import RowLoop
from spmdpart.ir.verify_layouts import verify_layouts

IS_ON = False  # tests turn it on


def verified(graph: Graph) -> Graph:
    if IS_ON:
        verify(graph)
    return graph


def verify(graph: Graph) -> None:
    """Each value is defined once and before its uses, types follow the ops' rules, and tiles fit their layouts."""
    defined = _verify_nodes(graph.nodes, {port.value for port in graph.inputs})
    for port in (*graph.inputs, *graph.outputs):
        assert port.value in defined, f"{port.name} is not defined"
        if port.layout is None:
            assert port.value.type in (port.type, port.stored_type), f"{port.name} changed its type"
            continue
        assert port.value.type == port.placement.tile(graph.mesh), f"{port.name} is not a tile of {port.placement}"
        assert not port.layout.pending, f"{port.name} is a pending sum"
        assert len(set(port.layout.axes)) == len(port.layout.axes), f"{port.name} uses an axis twice"
    if all(port.layout for port in graph.outputs):
        verify_layouts(graph)


def _verify_nodes(nodes: Iterable[Node], outside: set[Value]) -> set[Value]:
    defined = set(outside)
    for node in nodes:
        assert defined.issuperset(node.uses), f"{node.op.name} uses a value that is not defined"
        assert [value.type for value in node.outputs] == list(node.op.infer(node.types)), f"{node.op.name} is mistyped"
        assert defined.isdisjoint(node.outputs), f"{node.op.name} defines a value again"
        if body := node.op.block:
            _verify_nodes(body.nodes, defined | set(body.inputs))
            if isinstance(node.op, RowLoop):
                talkers = [inner for inner, _ in walk(body.nodes) if inner.op.transfers(inner.types)]
                assert not talkers, "a collective would deadlock in a loop whose length differs by device"
        defined.update(node.outputs)
    return defined
