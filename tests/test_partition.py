"""Ops stay split along the dimension that they work on, and sums are reduced once, where they are smallest."""

import jax
import numpy as np
import pytest
from drawing.reference import NUMPY
from support import QUICK, assert_close, kinds, sample, xla_bytes

import spmdpart
from spmdpart.ir.graph import walk

ROW = 16 * 4  # the bytes in a row of 16 floats


def check(declarations, expression, layout, mesh="d = 8", **given):
    """Compiles `y = expression`, and compares it with NumPy and its report with XLA. Gives the model and its bytes."""
    model = spmdpart.compile(f"mesh {mesh}\n{declarations.replace('; ', chr(10))}\noutput y on {layout} = {expression}")
    values, compiled = sample(model) | given, model.lower().compile(QUICK)
    padded = compiled({name: jax.tree.leaves(x)[0] for name, x in model.place(values).items()})["y"]
    y = np.asarray(padded)[tuple(map(slice, model.outputs["y"].type.shape))]
    assert_close({"y": y}, {"y": eval(expression, NUMPY | values)})
    assert xla_bytes(compiled) == pytest.approx(model.report()["bytes_per_device"], abs=len(kinds(model)))
    return model, xla_bytes(compiled)


def largest_tile(model):
    return max(value.type.size for node, _ in walk(model.compiled.final.nodes) for value in node.outputs)


@pytest.mark.parametrize("rows", [1024, 1001])
@pytest.mark.parametrize(
    ("expression", "layout", "most_rows"),
    [
        ("top_k(x.T, 2)[1]", "[_, _]", 28),
        ("argmax(x, axis=0)", "[_]", 3.5),
        ("cumsum(x, axis=0)", "[d, _]", 3),
        ("softmax(x, axis=0)", "[d, _]", 3.5),
        ("logsumexp(x, axis=0)", "[_]", 3.5),
        ("x[500:503]", "[_, _]", 5.25),
        ("x[1:]", "[d, _]", 7),
        ("dynamic_slice(x, i + 124, 4, 0)", "[_, _]", 7),
        ("dynamic_update_slice(x, u, i + 124, 0)", "[d, _]", 0),
        ("scatter_add(x, [arange(4) * 200 + i], u)", "[d, _]", 0),
        ("concatenate([x, u])", "[d, _]", 7),
        ("pad(x, [[2, 1], [0, 0]])", "[d, _]", 7),
        ("roll(x, 3, 0)", "[d, _]", 10),
        ("flip(x, 0)", "[d, _]", 128),
        ("reshape(x, [-1])", "[d]", 7),
    ],
)
def test_an_op_stays_split_along_its_dimension(rows, expression, layout, most_rows):
    declarations = f"input x: f32[{rows}, 16] on [d, _]; input u: f32[4, 16] on [_, _]; input i: i32[]"
    model, moved = check(declarations, expression, layout)
    assert moved <= most_rows * ROW
    assert largest_tile(model) < rows * 16 / 4


def test_a_reshape_cuts_a_split_dimension_in_place():
    model, _ = check("input x: f32[64, 16] on [(a, b), _]", "reshape(x, [4, 16, 16])", "[a, b, _]", "a = 4, b = 2")
    assert kinds(model) == []


def test_an_embedding_table_split_by_vocabulary_stays_where_it_is():
    declarations = "param table: f32[1001, 16] on [d, _]; input ids: i32[32] on [d]"
    model, _ = check(declarations, "table[ids]", "[d, _]", ids=np.arange(32) * 32)
    assert kinds(model) == ["AllGather", "ReduceScatter"]
    assert model.report()["collectives"][0]["bytes"] == 28 * 4


def test_a_cross_entropy_split_by_vocabulary_moves_three_numbers_for_each_token():
    declarations = "input logits: f32[32, 1001] on [_, d]; input labels: i32[32, 1] on [_, _]"
    loss = "-mean(take_along_axis(log_softmax(logits, axis=1), labels, axis=1))"
    model, moved = check(declarations, loss, "[]", labels=np.arange(32)[:, None] * 32)
    assert moved <= 3 * 32 * 7
    assert largest_tile(model) == 32 * 126


@pytest.mark.parametrize(("size", "stride", "dilation"), [(64, 1, 1), (64, 2, 1), (64, 1, 2), (61, 3, 2)])
def test_a_convolution_exchanges_only_halos(size, stride, dilation):
    declarations = f"input x: f32[1, {size}, {size}, 1] on [_, a, b, _]; param w: f32[3, 3, 1, 1] on [_, _, _, _]"
    expression = f'conv(x, w, [{stride}, {stride}], "SAME", [{dilation}, {dilation}], 1)'
    model, moved = check(declarations, expression, "[_, a, b, _]", "a = 4, b = 2")
    assert set(kinds(model)) == {"CollectivePermute"}
    assert moved < size * size * 4 / 8


def test_activations_move_where_they_are_smaller_than_weights():
    _, moved = check("input x: f32[8, 256] on [d, _]; param w: f32[256, 256] on [_, d]", "x @ w", "[d, _]")
    assert moved < 8 * 256 * 4


FACTORS = "input a: f32[16, 64] on [_, d]; input b: f32[64, 16] on [d, _]; input c: f32[64, 16] on [d, _]"


@pytest.mark.parametrize(
    ("expression", "layout", "entries"),
    [
        ("a @ b + a @ c", "[_, _]", 256),
        ("sum(a @ b) + 10", "[]", 1),
        ("mean(reshape(2 * (a @ b).T, [4, 64])[1:, ::2] - 1, axis=1)", "[_]", 3),
        ("cumsum(a @ b, axis=1)[:, -1]", "[_]", 16),
    ],
)
def test_a_sum_passes_through_linear_ops_and_is_reduced_once(expression, layout, entries):
    model, moved = check(FACTORS, expression, layout)
    assert (kinds(model), moved) == (["AllReduce"], entries * 7)


def test_a_sum_is_reduced_before_it_grows():
    _, moved = check(FACTORS, "broadcast_to(a @ b, [32, 16, 16])", "[_, _, _]")
    assert moved == 256 * 7


def test_a_sum_is_scattered_where_its_consumer_is_split():
    model, _ = check(FACTORS, "relu(a @ b)", "[d, _]")
    assert kinds(model) == ["ReduceScatter"]


def test_a_sum_leaves_nested_loops_pending():
    model = spmdpart.compile("""
        mesh d = 8
        input x: f32[3, 5, 64, 16] on [_, _, d, _]
        total = 1
        repeat i in 3 {
            repeat j in 5 { total = total + sum(exp(x[i][j]), axis=0) }
        }
        output total on [_]
    """)
    values = sample(model)
    assert [(c["kind"], c["times"]) for c in model.report()["collectives"]] == [("AllReduce", 1)]
    assert_close(model(**values), {"total": 1 + np.exp(values["x"]).sum((0, 1, 2))})


def test_a_collective_that_never_changes_leaves_its_loop():
    model = spmdpart.compile("""
        mesh d = 8
        input h: f32[512, 16] on [d, _]
        param w: f32[16, 16] on [d, _]
        repeat i in 4 { h = tanh(h @ w / 4) }
        output h on [d, _]
    """)
    assert [(c["kind"], c["times"]) for c in model.report()["collectives"]] == [("AllGather", 1)]
    assert xla_bytes(model.lower().compile(QUICK)) == 14 * ROW
