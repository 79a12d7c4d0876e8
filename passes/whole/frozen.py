"""Which params the gradient of a loss reaches. The others are frozen."""

from collections.abc import Sequence

from spmdpart.ir import Graph, Node, Rewriter, Value
from spmdpart.passes.prune import live_nodes


def trained_params(graph: Graph, loss: Value) -> set[str]:
    """Cut the graph wherever a gradient stops, and see which params the loss still needs.

    sum(x @ stop_gradient(v) @ w)  ->  {"w"}
    """

    class Cutting(Rewriter):
        def rewrite(self, node: Node) -> Sequence[Value]:
            stops = not node.op.is_differentiable
            return [Value(x.type) if stops or not x.dtype.is_float else x for x in super().rewrite(node)]

    cut = Cutting()
    cut.visit(graph.nodes)
    live_nodes(cut.b.nodes, needed := {cut(loss)})
    return {p.name for p in graph.inputs if p.kind == "param" and p.type.dtype.is_float and p.value in needed}
