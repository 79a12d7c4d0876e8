"""Splitting weights over data-parallel replicas, as FSDP and a distributed optimiser do."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from spmdpart.ir import F32, Axes, DType, Graph, Mesh, Node, Pin, Port, Rewriter, Scope, Value, walk
from spmdpart.ir.ops import Cast, Grad, Scan
from spmdpart.ir.ops.control import Working

# A layer's tensor with fewer entries, such as a norm's scale, would take a collective and save no memory to speak of.
LEAST_SPLIT = 2**14


def split_weights(graph: Graph, sharding: Axes, replicas: Axes) -> Graph:
    """Also split each param over the axes that it does not use, each on the longest dimension that it divides.

    param w: f32[L, M, H] on [stage, _, model]  ->  on [stage, data, model]
    """
    stacks = {x for node in graph.nodes if isinstance(node.op, Scan) for x in node.inputs[node.op.carries :]}

    def split(port: Port) -> Port:
        spare = tuple(axis for axis in replicas if not any(axis in (own or ()) for own in port.pin or ()))
        return replace(port, pin=_split(port, graph.mesh, sharding + spare, port.value in stacks), replicas=spare)

    inputs = {port.name: split(port) if port.kind == "param" else port for port in graph.inputs}
    outputs = tuple(replace(port, pin=inputs[port.follows].pin) if port.follows else port for port in graph.outputs)
    return replace(graph, inputs=tuple(inputs.values()), outputs=outputs)


def _split(port: Port, mesh: Mesh, axes: Axes, is_stack: bool) -> Pin:
    shape, pin = port.type.shape, [own or () for own in port.pin or [()] * port.type.rank]
    is_large = math.prod(shape[is_stack:]) >= LEAST_SPLIT
    for axis in axes if is_large else ():
        dims = [dim for dim in range(is_stack, len(shape)) if shape[dim] % mesh.size((*pin[dim], axis)) == 0]
        if dims and not any(axis in own for own in pin):
            pin[max(dims, key=lambda dim: shape[dim] // mesh.size(pin[dim]))] += (axis,)
    return tuple(pin)


def with_working_copies(graph: Graph) -> Graph:
    """A step converts its weights once, and gathers them over their `replicas`, which split only the optimiser's work.

    repeat { einsum(x, cast(w[layer], bf16)) }  ->  copy = gathered(cast(w, bf16)); repeat { einsum(x, copy[layer]) }
    """
    users = Scope([node for node, _ in walk(graph.nodes)]).users
    results = {port.value for port in graph.outputs}
    results |= {x for node, _ in walk(graph.nodes) if node.op.block for x in node.op.block.outputs}

    def dtypes(value: Value) -> Iterator[DType]:
        """Those in which its entries are read."""
        yield from [value.dtype] * (value in results)
        for user in (user for user in users.get(value, ()) if value in user.inputs and not isinstance(user.op, Grad)):
            if isinstance(op := user.op, Cast):
                yield op.dtype
            elif isinstance(op, Scan) and value not in user.inputs[: op.carries]:
                yield from dtypes(op.body.inputs[user.inputs.index(value)])
            else:
                yield from dtypes(user.outputs[0]) if op.is_copy and len(user.inputs) == 1 else [value.dtype]

    class Copying(Rewriter):
        def rewrite(self, node: Node) -> Sequence[Value]:
            is_of_param = isinstance(node.op, Grad) and node.inputs[1] not in graph.producers
            return self.b.add(node.op, self(node.inputs[0]), node.inputs[1]) if is_of_param else super().rewrite(node)

    copy = Copying()
    for port in graph.inputs:
        if port.kind == "param" and port.type.dtype.is_float and port.pin and port.value not in results:
            read = set(dtypes(port.value))
            pin = tuple(tuple(axis for axis in own or () if axis not in port.replicas) for own in port.pin)
            is_narrow = port.type.dtype is F32 and len(read) == 1 and all(dtype.is_float for dtype in read)
            with copy.b.at(port.origin):
                narrow = copy.b.cast(port.value, read.pop()) if is_narrow else port.value
                narrow.name = port.name
                copy.bind([port.value], copy.b.add(Working(pin), narrow))
    return copy.run(graph)
