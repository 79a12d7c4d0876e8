"""`check`. Faults are injected into the code of ops that only a mesh runs, so one device stays right."""

import numpy as np
import pytest
from terminal import command, saved

from spmdpart.api.check import gap
from spmdpart.ir.ops.collectives import AllGather, AllReduce, AllToAll, Rotate

MLP = """
mesh d = 4
const dtype = f32, B = 8, H = 16
input x: dtype[B, 8] on [_, _]
param wi: dtype[8, H] on [_, d]
param wo: dtype[H, 8]
hidden = tanh(x @ wi)
mixed = tanh(replicate(hidden @ wo))
output y = mixed * 2
output loss = mean(cast(y, f32) ** 2)
"""

EXPERTS = """
mesh d = 4
const capacity = none
input x: f32[4, 6, 8] on [d, _, _]
param wg: f32[8, 4] on [_, _]
param w: f32[4, 8, 8] on [d, _, _]
routes = route_topk(softmax(x @ wg), 2, capacity=capacity)
rows = dispatch(x, routes)
output y on [d, _, _] = combine(tanh(einsum("egcm,emn->egcn", rows, w)), routes)
output loss = mean(y ** 2)
"""

LOOP = """
mesh d = 4
input h: f32[4, 8] on [_, _]
repeat layer in 3 {
    param w: f32[8, 8] on [d, _]
    early = tanh(h)
    h = replicate(split(early, 1, d) @ w)
}
output loss = mean(h ** 2)
"""


def spoil(monkeypatch, op, change=" + 1"):
    code = op.code
    monkeypatch.setattr(op, "code", lambda self, node, args: f"({code(self, node, args)}){change}")


@pytest.mark.parametrize(
    "text, options",
    [
        (MLP, ["--set", "B=5,H=7", "--grad", "loss"]),
        (MLP, ["--set", "dtype=bf16", "--grad", "loss"]),
        (LOOP, ["--grad", "loss"]),
        (EXPERTS, ["--grad", "loss"]),
        ("mesh d = 4\nstate n: f32[6] on [d] = ones\nn = cumsum(n)\noutput total = sum(n)", []),
    ],
    ids=["uneven", "bf16", "loop", "packed rows", "state"],
)
def test_a_right_program_passes(tmp_path, text, options):
    result = command("check", saved(tmp_path, text), *options)
    assert (result.status, result.err) == (0, "")
    assert "4 fake CPU devices (d = 4) agree with one device's" in result.words


@pytest.mark.parametrize("options", [[], ["--set", "B=5,H=7"], ["--set", "dtype=bf16"]], ids=["even", "uneven", "bf16"])
def test_the_first_value_that_differs_is_named_with_its_line(tmp_path, monkeypatch, options):
    spoil(monkeypatch, AllReduce)
    result = command("check", saved(tmp_path, MLP), *options)
    assert result.status == 1
    assert "the first value that differs" in result.err
    assert "program.spmd:7:" in result.err
    assert "the mesh has" in result.err


def test_in_a_loop_the_first_value_is_that_of_the_first_trip(tmp_path, monkeypatch):
    """`early` stands before the fault, but differs only from the second trip on."""
    spoil(monkeypatch, AllReduce)
    result = command("check", saved(tmp_path, LOOP))
    assert "program.spmd:6:" in result.err
    assert "in trip 0" in result.err


def test_a_fault_in_the_backward_pass_is_named_as_such(tmp_path, monkeypatch):
    text = """
mesh d = 4
input x: f32[8, 4] on [d, _]
param w: f32[4, 4] on [_, _]
output dw on [_, _] = grad(sum(tanh(x @ w)), w)
"""
    spoil(monkeypatch, AllReduce)
    result = command("check", saved(tmp_path, text))
    assert result.status == 1
    assert "dw" in result.err
    assert "program.spmd:4:" in result.err


def test_state_is_compared_from_its_first_value(tmp_path, monkeypatch):
    text = """
mesh d = 4
input x: f32[8] on [d]
state count: f32[] = ones
count = count * 2
output y = tanh(sum(x) / 8) + count
"""
    spoil(monkeypatch, AllReduce)
    result = command("check", saved(tmp_path, text))
    assert "program.spmd:5:" in result.err


def test_a_fault_on_the_way_to_an_output_names_the_output(tmp_path, monkeypatch):
    spoil(monkeypatch, AllGather)
    result = command("check", saved(tmp_path, "mesh d = 4\ninput x: f32[8] on [d]\nstate s: f32[8] on [_]\ns = x"))
    assert result.status == 1
    assert "difference: s " in result.err


@pytest.mark.parametrize("capacity, op", [("none", AllGather), ("3", AllToAll)], ids=["packed", "capacity"])
def test_a_fault_in_the_exchange_is_no_near_tie(tmp_path, monkeypatch, capacity, op):
    spoil(monkeypatch, op, "[::-1]" if op is AllGather else " * 2")
    result = command("check", saved(tmp_path, EXPERTS), "--set", f"capacity={capacity}")
    assert result.status == 1
    assert "program.spmd:8:" in result.err
    assert "near tie" not in result.words


def tied(tmp_path, monkeypatch):
    """Two scores that are equal on one device, and a millionth apart on the mesh."""
    text = """
mesh d = 4
input x: f32[4] on [d]
input table: f32[2, 4] on [_, d]
choice = argmax(stack([4.0, sum(x)]))
output y on [_] = table[choice]
"""
    np.save(tmp_path / "x.npy", np.ones(4))
    spoil(monkeypatch, AllReduce, " * 1.000001")
    return saved(tmp_path, text), "--input", f"x={tmp_path / 'x.npy'}"


def test_a_choice_that_rounding_flips_is_no_failure(tmp_path, monkeypatch):
    result = command("check", *tied(tmp_path, monkeypatch))
    assert result.status == 0
    assert "near tie: rounding flipped a near-tied choice: choice" in result.err
    assert "program.spmd:4:" in result.err


def test_a_flipped_choice_does_not_hide_a_fault_behind_it(tmp_path, monkeypatch):
    spoil(monkeypatch, AllGather)
    result = command("check", *tied(tmp_path, monkeypatch))
    assert result.status == 1
    assert "program.spmd:5:" in result.err


PIPELINE = """
mesh stage = 2, d = 2
input h: f32[4, 8] on [d, _]
repeat layer in 4 (pipeline=stage, microbatches=2) {
    param w: f32[8, 8]
    h = tanh(h @ w)
}
output loss = mean(h ** 2)
"""


def test_a_pipeline_is_compared_with_the_plain_loop(tmp_path):
    assert command("check", saved(tmp_path, PIPELINE), "--grad", "loss").status == 0


def test_a_fault_in_a_pipeline_names_its_loop(tmp_path, monkeypatch):
    spoil(monkeypatch, Rotate)
    result = command("check", saved(tmp_path, PIPELINE))
    assert result.status == 1
    assert "loss changes when this loop is pipelined" in result.err
    assert "program.spmd:3:" in result.err


def test_nans_must_match_and_integers_be_equal():
    nan = np.array([1, np.nan], np.float32)
    assert gap(nan, nan) == 0
    assert gap(nan, np.ones(2, np.float32)) == np.inf
    assert gap(np.array([10**9]), np.array([10**9 + 1])) == np.inf


def test_a_broken_budget_fails_a_check_whose_values_agree(tmp_path):
    result = command("check", saved(tmp_path, MLP), "--forbid", "all-reduce")
    assert result.status == 1
    assert "agree with" in result.words
    assert "program.spmd:7:" in result.err
