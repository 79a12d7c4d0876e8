"""The verifier rejects the graphs that a faulty pass could make."""

from dataclasses import replace

import pytest

import spmdpart
from spmdpart.inspect.answers import explain
from spmdpart.ir import Group, Layout, edited, walk
from spmdpart.ir.ops.collectives import AllReduce
from spmdpart.ir.rewrite import Rewriter
from spmdpart.ir.verify import verify

HEAD = "mesh a = 2, b = 2\ninput x: f32[4, 8] on [_, a]\nparam w: f32[8, 8] on [a, _]\n"
PROGRAMS = {
    "an output": "output y on [_, _] = x @ w",
    "before a function": "output y on [_, _] = tanh(replicate(x @ w))",
    "before a matmul that splits the same axis": "param v: f32[8, 8] on [_, a]\noutput y = replicate(x @ w) @ v",
    "in a loop": "repeat i in 3 { x = split(tanh(replicate(x @ w)), 1, a) }\noutput y = x",
    "a maximum": "output y on [_] = max(x, axis=1)",
}


def with_reductions_changed(graph, change):
    class Breaking(Rewriter):
        def rewrite(self, node):
            return (
                change(self.b, node.op, self(node.inputs[0]))
                if isinstance(node.op, AllReduce)
                else super().rewrite(node)
            )

    return Breaking().run(graph)


def deleted(b, op, x):
    return [x]


def over_the_other_axis(b, op, x):
    return b.add(replace(op, group=Group.over(op.group.mesh, ("b",))), x)


@pytest.mark.parametrize("change", [deleted, over_the_other_axis])
@pytest.mark.parametrize("text", PROGRAMS.values(), ids=PROGRAMS)
def test_a_missing_or_misplaced_reduction_is_rejected(text, change):
    graph = spmdpart.compile(HEAD + text).compiled.final
    verify(with_reductions_changed(graph, lambda b, op, x: b.add(op, x)))
    with pytest.raises(AssertionError, match=r"pending|differs along|nothing is left to sum"):
        verify(with_reductions_changed(graph, change))


def test_every_reduction_of_a_training_step_is_missed_if_it_is_deleted():
    graph = spmdpart.load("gshard", grad="loss", mesh={"expert": 2, "model": 2}, consts={"L": 4}).compiled.partitioned
    reductions = [node for node, _ in walk(graph.nodes) if isinstance(node.op, AllReduce)]
    assert len(reductions) > 20
    for victim in reductions:

        class Breaking(Rewriter):
            def rewrite(self, node, victim=victim):
                return [self(node.inputs[0])] if node is victim else super().rewrite(node)

        with pytest.raises(AssertionError):
            verify(Breaking().run(graph))


def test_a_value_that_is_used_before_it_is_made_is_rejected():
    graph = spmdpart.compile("input x: f32[2]\noutput y = exp(-x)").program.graph
    with pytest.raises(AssertionError, match="not defined"):
        verify(replace(graph, nodes=graph.nodes[::-1]))


def test_packed_rows_that_pass_for_a_buffer_are_rejected():
    graph = spmdpart.compile("""
        input x: f32[4, 8]
        routes = route_topk(softmax(x), k=2)
        rows = tanh(dispatch(x, routes))
        output y = combine(rows, routes)
    """).compiled.partitioned
    assert graph.names["rows"].packing.density == 2 / 8
    graph.names["rows"].packing = None
    with pytest.raises(AssertionError, match="tanh has the wrong packing"):
        verify(graph)


def test_a_tile_that_does_not_fit_its_placement_is_rejected():
    graph = spmdpart.compile(HEAD + "h = tanh(x)\noutput y = exp(h)").compiled.final
    graph.names["h"].placement = graph.names["h"].placement._replace(layout=Layout((("a",), ())))
    with pytest.raises(AssertionError, match="is no tile of"):
        verify(graph)


def test_an_operand_that_the_op_does_not_declare_is_rejected():
    text = "input x: f32[4, 8]\nr = route_top2(softmax(x), 2)\noutput y = combine(dispatch(x, r), r)"
    graph = spmdpart.compile(text).compiled.final
    nodes = edited(graph.nodes, lambda node: node.with_op(weighted=False) if "weights" in node.operands else node)
    with pytest.raises(AssertionError, match="combine takes"):
        verify(replace(graph, nodes=nodes))


def test_a_sum_that_is_taken_twice_or_too_late_is_rejected():
    graph = spmdpart.compile(HEAD + "output y on [_, _] = tanh(x @ w)").compiled.final
    with pytest.raises(AssertionError, match="nothing is left to sum"):
        verify(with_reductions_changed(graph, lambda b, op, x: b.add(op, b.one(op, x))))
    with pytest.raises(AssertionError, match="takes a pending sum"):
        verify(with_reductions_changed(graph, lambda b, op, x: b.add(op, b.apply("exp", x))))


def test_a_tile_whose_axes_stand_on_the_wrong_dimensions_is_rejected():
    graph = spmdpart.compile("mesh a = 2, b = 2\ninput x: f32[4, 4] on [a, b]\noutput y on [b, a] = exp(x)")
    graph = graph.compiled.final
    exp, _ = graph.nodes
    with pytest.raises(AssertionError, match="another layout"):
        verify(replace(graph, nodes=(exp,), outputs=(replace(graph.outputs[0], value=exp.outputs[0]),)))
    exp.outputs[0].placement = graph.outputs[0].placement
    with pytest.raises(AssertionError, match="layouts disagree"):
        verify(graph)


def test_a_compiled_program_and_its_source_graph_never_change():
    def snapshot(*graphs):
        values = [x for graph in graphs for node, _ in walk(graph.nodes) for x in node.inputs + node.outputs]
        return [(x.type, x.name, x.packing, x.placement) for x in values]

    model = spmdpart.load("pangu", grad="loss", hardware="h100", mesh={"stage": 2, "expert": 2}, consts={"remat": True})
    program = snapshot(model.program.graph)
    compiled = model.compiled
    graphs = compiled.elaborated, compiled.plan.graph, compiled.partitioned, compiled.final
    before = snapshot(*graphs)
    model.emit(), explain(compiled, top=1)
    assert snapshot(*graphs) == before and snapshot(model.program.graph) == program
    with pytest.raises(TypeError):
        compiled.plan.strategies[compiled.plan.sites.all[0]] = None
