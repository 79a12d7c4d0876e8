"""`explain`. Its figures are checked by hand, or against the program that it describes."""

import json

import pytest
from terminal import command, saved

import spmdpart
from spmdpart.compiler.best import best
from spmdpart.inspect import answers
from spmdpart.inspect.answers import explain
from spmdpart.ir import F32, Builder, Graph, Label, Mesh, Origin, Port, TensorType, Value
from spmdpart.machine import Target

MLP = """
mesh model = 4
const B = 8, M = 16, H = 64
input x: f32[B, M] on [_, _]
param wi: f32[M, H] on [_, model]
param wo: f32[H, M]
hidden = relu(x @ wi)
output y on [_, _] = hidden @ wo
"""

CONFLICT = """
mesh d = 4
const B = 256, M = 8
input x: f32[B, M] on [d, _]
param w: f32[M, M] on [d, _]
output y on [d, _] = x @ w
"""

NEEDLESS = """
mesh d = 4
input x: f32[64, 64] on [d, _]
a = exp(x)
b = shard(a, [_, d])
output y on [d, _] = b + 1
"""


def model(text, **options):
    return spmdpart.compile(text.removeprefix("\n"), **options)


def answer(text, about=None, **options):
    return explain(model(text, **options).compiled, about)


def test_a_collective_is_traced_to_the_annotations_on_both_sides():
    first = explain(spmdpart.load("gshard_layer").compiled)["collectives"][0]
    assert (first["kind"], first["bytes"]) == ("AllToAll", 8 * 32 * 256 * 4 * 7 // 8)
    assert first["why"] == [
        "rows arrives split along G, [_, expert, _, _], because x is (line 10).",
        "The einsum needs it split along E, [expert, _, _, _], because wi is (line 12).",
    ]


def test_a_partial_sum_names_the_dimension_that_it_sums():
    (reduction,) = answer(MLP)["collectives"]
    assert (
        reduction["why"][0] == "y is a partial sum over model: it sums over H, which is split because wi is (line 4)."
    )


def test_a_collective_inside_a_library_is_named_by_the_call():
    text = "import nn\nmesh d = 4\ninput s: f32[4, 64] on [_, d]\ninput t: i32[4]\noutput l = nn.cross_entropy(s, t)"
    assert all("nn.cross_entropy" in collective["reason"] for collective in model(text).report()["collectives"])


def test_the_next_best_has_its_true_cost():
    (gather,) = answer(CONFLICT)["collectives"]
    assert (gather["kind"], gather["of"]) == ("AllGather", ["w"])
    other = gather["next_best"]
    tile = 64 * 8 * 4
    assert other["bytes"] == tile * 3 // 4 + tile * 3  # x changes its split, and the partial products are scattered
    assert {added["kind"] for added in other["added"]} == {"AllToAll", "ReduceScatter"}
    assert [removed["of"] for removed in other["removed"]] == [["w"]]


def test_the_next_best_is_not_the_same_collective_one_op_later():
    text = CONFLICT.replace("x @ w", "x @ exp(w)")
    assert "AllGather" not in {added["kind"] for added in answer(text)["collectives"][0]["next_best"]["added"]}


def test_the_next_best_can_be_the_same_kind_of_collective_on_another_tensor():
    text = "mesh d = 4\ninput a: f32[32, 8] on [d, _]\ninput b: f32[8, 64] on [_, d]\noutput y = a @ b"
    (gather,) = answer(text)["collectives"]
    assert gather["of"] == ["a"]
    assert [(added["kind"], added["of"]) for added in gather["next_best"]["added"]] == [("AllGather", ["b"])]


def test_a_collective_that_annotations_demand_has_no_alternative(tmp_path):
    text = "mesh d = 4\ninput x: f32[8] on [d]\noutput y on [_] = x"
    assert answer(text)["collectives"][0]["next_best"] is None
    assert "no way around it" in command("explain", saved(tmp_path, text)).words


def test_an_op_that_works_across_devices_has_an_alternative():
    (merge, *_) = answer("mesh d = 4\ninput x: f32[8, 256] on [_, d]\noutput y = max(x, axis=1)")["collectives"]
    assert "works across" in merge["why"][0]
    assert merge["next_best"]["bytes"] > merge["total_bytes"]


def test_a_needless_annotation_is_pointed_out_with_its_true_saving(tmp_path):
    found = answer(NEEDLESS)
    best = found["costly_annotations"][0]
    assert (best["line"], best["layouts"]) == (4, {"b": "[_, d]"})
    assert (
        best["without"]["bytes"] == model(NEEDLESS.replace("shard(a, [_, d])", "a")).report()["bytes_per_device"] == 0
    )
    words = command("explain", saved(tmp_path, NEEDLESS)).words
    assert "b on [_, d] costs 6 KiB per device, line 4" in words
    assert "no more memory or work" in words


def test_a_saving_that_repeats_matmuls_says_so(tmp_path):
    assert "The price: each device does 4.00 times the matmul work" in command("explain", saved(tmp_path, MLP)).words


def test_a_layout_is_traced_through_the_ops_that_carry_it():
    (tensor,) = answer(MLP, "wo")["tensors"]
    (split,) = tensor["splits"]
    assert tensor["layout"] == "[model, _]"
    assert split["annotation"].items() >= {"name": "wi", "line": 4, "dimension": 1}.items()
    assert [step["op"] for step in split["through"]] == ["`x @ wi`", "the relu", "`hidden @ wo`"]


def test_a_line_gets_its_tensors_and_collectives():
    found = answer(MLP, 7)
    assert [tensor["name"] for tensor in found["tensors"]] == ["y"]
    assert [collective["kind"] for collective in found["collectives"]] == ["AllReduce"]
    assert answer(MLP, 6)["collectives"] == []


def test_a_tensor_is_found_by_the_end_of_its_name():
    found = explain(spmdpart.load("pangu").compiled, "experts.wi", top=0)
    assert [tensor["name"] for tensor in found["tensors"]] == ["layer.mixture.experts.wi"]


def test_explaining_leaves_the_plan_as_it_was():
    compiled = model(CONFLICT)
    strategies = dict(compiled.compiled.plan.strategies)
    explain(compiled.compiled)
    assert compiled.compiled.plan.strategies == strategies


@pytest.mark.parametrize(
    "words",
    [
        [
            "gshard_layer",
            "--mesh",
            "expert=2048",
            "--set",
            "G=2048,E=2048,S=1024,M=1024,H=8192",
            "--hardware",
            "tpu-v3",
        ],
        ["gshard_layer", "--grad", "aux_loss"],
        ["pangu", "--mesh", "stage=2,expert=2", "--set", "microbatches=2", "--top", "1"],
    ],
    ids=["2048 devices", "gradient", "pipeline"],
)
def test_the_json_accounts_for_every_byte(words):
    found = json.loads(command("explain", *words, "--json").out)
    assert sum(collective["total_bytes"] for collective in found["collectives"]) == found["totals"]["bytes"]
    assert all(collective["why"] for collective in found["collectives"])
    for other in filter(None, (collective.get("next_best") for collective in found["collectives"])):
        added, removed = (sum(c["total_bytes"] for c in other[side]) for side in ("added", "removed"))
        assert other["bytes"] == found["totals"]["bytes"] + added - removed


def test_a_program_without_text_is_explained_in_the_words_of_its_labels():
    b, x = Builder(), Value(TensorType(F32, (8, 4)), "x")
    with b.at(Origin(label=Label(call="column_totals"))):
        y = b.sum(x, [0])
    ports = Port("x", "input", x, x.type, (("d",), ())), Port("y", "output", y, y.type, ((),))
    compiled = best(Graph(Mesh(("d",), (2,)), ports[:1], b.nodes, ports[1:]), Target())
    (collective,) = answers.explain(compiled)["collectives"]
    assert collective["why"][0].startswith("The result of the sum in column_totals is a partial sum over d")


def test_a_sum_of_calls_is_not_taken_for_a_call():
    model = spmdpart.compile("mesh d = 2\ninput x: f32[8] on [d]\noutput y on [_] = exp(x) + sin(x)")
    assert model.report()["collectives"][0]["reason"].startswith("y arrives")
    labels = {node.op.name: node.origin.label for node in model.program.graph.nodes}
    assert labels["exp"] == ("exp", "exp(x)", ("y",)) and labels["add"] == (None, "exp(x) + sin(x)", ("y",))
