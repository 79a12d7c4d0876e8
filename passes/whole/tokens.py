"""How many tokens a loss counts, for the log of a training run."""

from dataclasses import replace

from spmdpart.ir import BOOL, I32, Builder, Graph, Port, Value, closure
from spmdpart.ir.op import QUOTIENT
from spmdpart.ir.ops import Cast
from spmdpart.passes.whole.batch_statistics import BatchStatistics, is_product, is_sum

# No name in a program has a colon.
TOKENS = "step:tokens"


def with_tokens(graph: Graph, loss: Value, batches: int) -> Graph:
    """Add an output with the count of the loss's main term, for a step that will be accumulated over `batches`.

    sum(x) / sum(weights)       the weights that are not 0
    sum(where(mask, x, 0))      the true entries of the mask
    mean(x)                     the entries of x if they have the shape of some ids, or else the examples
    """
    b, statistics = Builder(), BatchStatistics(graph)
    summed, is_count = _main_sum(graph, statistics, loss)
    node = graph.producers.get(summed) if summed else None
    is_weighted = node and (is_product(node.op) or "condition" in node.operands)
    selectors = [_uncast(graph, x) for x in node.inputs] if node and is_weighted else []
    masks = [x for x in selectors if x.dtype is BOOL and statistics.of[x].has_rows]
    if summed and is_count:
        counted = summed if summed.dtype is I32 else b.cast(b.apply("ne", summed, 0), I32)
        tokens = b.sum(counted, range(counted.rank))
    elif masks:
        tokens = b.sum(b.cast(masks[0], I32), range(masks[0].rank))
    else:
        ids = [port.type for port in graph.inputs if port.kind == "input" and port.type.dtype is I32]
        sizes = [type.size for type in ids if summed and type.shape == summed.shape]
        tokens = b.constant(max([statistics.size, *sizes]) * batches, I32)
    port = Port(TOKENS, "output", tokens, tokens.type, ())
    return replace(graph, nodes=graph.nodes + b.nodes, outputs=(*graph.outputs, port))


def _main_sum(graph: Graph, statistics: BatchStatistics, loss: Value) -> tuple[Value | None, bool]:
    """The operand of the sum over the batch that is nearest to the loss, or of the count by which that is divided."""
    nodes = {x: node for x, node in graph.producers.items() if not node.op.block and x in statistics.of}
    nodes = {x: node for x, node in nodes.items() if statistics.of[x].reductions}
    for value in closure([loss], lambda x: nodes[x].inputs if x in nodes and x not in statistics.combiners else ()):
        if node := nodes.get(value):
            if value in statistics.combiners and is_sum(node.op) and not value.rank:
                return node.inputs[0], False
            if node.op.powers == QUOTIENT and statistics.of[node.inputs[1]].degree == 1:
                return _main_sum(graph, statistics, node.inputs[1])[0], True
    return None, False


def _uncast(graph: Graph, x: Value) -> Value:
    node = graph.producers.get(x)
    return node.inputs[0] if node and isinstance(node.op, Cast) else x
