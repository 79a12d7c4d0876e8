"""Made-up inputs, for running a program that was given none."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmdpart.ir import BOOL, I8, I32, Graph, Port, walk
from spmdpart.ir.ops import Indexed, Scan

# Integers that index nothing are drawn from below this.
SMALL = 8


def sample(graph: Graph, port: Port, seed: int) -> NDArray[Any]:
    """Normal floats, masks that are mostly true, and integers that stay within what they index."""
    rng = np.random.default_rng([seed % 2**32, zlib.crc32(port.name.encode())])
    if port.type.dtype is BOOL:
        return np.asarray(rng.random(port.type.shape) < 0.9)
    if port.type.dtype is I32:
        return rng.integers(0, index_bound(graph, port) or SMALL, port.type.shape, np.int32)
    if port.type.dtype is I8:
        return rng.integers(-127, 128, port.type.shape, np.int8)
    return rng.standard_normal(port.type.shape, np.float32)


def index_bound(graph: Graph, port: Port) -> int | None:
    """The size of the smallest dimension that the input, or integers computed from it, address."""
    derived, bounds = {port.value}, []
    for node, _ in walk(graph.nodes):
        if isinstance(node.op, Scan):
            derived.update(inner for outer, inner in zip(node.inputs, node.op.body.inputs) if outer in derived)
        elif isinstance(node.op, Indexed):
            operands = node.operands
            table = operands.get("table", node.outputs[0])
            bounds += [table.shape[dim] for dim in node.op.addressed if operands[f"index{dim}"] in derived]
            derived.update(node.outputs if node.inputs[0] in derived else ())
        elif "divisor" in node.operands:  # what its result addresses does not bound its operands
            continue
        elif not derived.isdisjoint(node.inputs) and all(not value.dtype.is_float for value in node.inputs):
            derived.update(value for value in node.outputs if value.dtype is I32)
    return min(bounds, default=None)
