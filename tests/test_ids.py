"""Ids outside the tables that they index."""

import numpy as np
import pytest

import spmdpart
from spmdpart.api import ids as checking
from spmdpart.api.ids import check_ids

HEAD = """
    import nn
    mesh d = 2
    input ids: i32[2, 3] on [d, _]
    input real: bool[2, 3]
    param table: f32[9, 4]
    param logits: f32[2, 3, 9]
    param x: f32[3]
    param head: f32[4, 9] = zeros
    param scale: f32[4] = ones
    def attend(h, mask=none) { return nn.multi_head_attention(h, 1, 4, causal=true, key_mask=mask) }
"""
REAL = np.array([[True, True, True], [False, True, False]])
COUNTED, PROMPT, PADDING = (0, 1), (1, 0), (1, 2)


def is_refused(expression, id, place, training):
    graph = spmdpart.compile(f"{HEAD}output y = {expression}").compiled.elaborated
    arrays = {"ids": np.zeros((2, 3), np.int32), "real": REAL}
    arrays["ids"][place] = id
    try:
        check_ids(graph, *(({}, arrays) if training else (arrays,)))
    except spmdpart.Error as error:
        assert error.message.startswith("ids has the id")
        return True
    return False


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("expression", "id", "place", "refused"),
    [
        ("table[ids]", 8, COUNTED, False),
        ("table[ids]", 9, COUNTED, True),
        ("table[ids]", -10, COUNTED, True),
        ("table[ids[:, 1:]]", 9, PROMPT, False),
        ("table[split(ids, 1, d) + 1]", 8, COUNTED, True),
        ("take(table, ids, axis=0)", 9, COUNTED, True),
        ("scatter_add(table, ids, 1)", 9, COUNTED, True),
        ("one_hot(ids, 9) * logits", 9, COUNTED, True),
        ("one_hot(ids, 9) * logits", -100, COUNTED, False),
        ("nn.embed(table, ids)", 9, COUNTED, True),
        ("nn.embed(table, ids)", -1, COUNTED, True),
        ("nn.cross_entropy(logits, ids, real)", 9, COUNTED, True),
        ("nn.cross_entropy(logits, ids, real)", 9, PROMPT, False),
        ("nn.cross_entropy(logits, ids)", -100, COUNTED, False),
        ("nn.cross_entropy(logits, ids)", -1, COUNTED, False),
        ("x[ids]", -1, COUNTED, False),
        ("table[ids % 9] + table[clip(ids, 0, 8)]", 99, COUNTED, False),
        ("take(table, ids, axis=0, fill_value=0) + take(table, ids, axis=0, fill_value=1)", 99, COUNTED, False),
        ('take(table, ids, axis=0, mode="clip") + take(table, ids, axis=0, mode="wrap")', -99, COUNTED, False),
        ('take_along_axis(logits, ids[..., none], mode="clip")', 99, COUNTED, False),
        ("table[where(real, ids, 0)]", 99, PROMPT, False),
        ("where(ids == 99, 0, sum(table[ids], axis=-1))", 99, COUNTED, False),
        ("table[ids] * real[..., none]", 99, PROMPT, False),
        ("table[ids] * real[..., none]", 99, COUNTED, True),
        ("where(real[..., none], attend(table[ids]), 0)", 99, PADDING, False),
        ("where(real[..., none], attend(table[ids]), 0)", 99, PROMPT, True),
        ("attend(table[ids], real)", 99, PROMPT, False),
        ("table[ids] + attend(table[ids], real)", 99, PADDING, False),
        ("sum(table[ids] + attend(table[ids], real))", 99, PADDING, True),
        ("(table[ids]) ** 2", 50, COUNTED, True),
        ("table[where(random_uniform(1, [2, 3]) < 0.01, 0, ids)]", 50, COUNTED, True),
        ("sum(table[ids] * real[..., none]) + sum(table[ids])", 50, PADDING, True),
        ("nn.cross_entropy((table[ids] * scale) @ head, ids % 9)", 50, COUNTED, True),
        ("nn.cross_entropy(table[ids][:, :-1] @ table.T, ids[:, 1:], real[:, 1:])", 9, PADDING, False),
        ("nn.cross_entropy(table[ids][:, :-1] @ table.T, ids[:, 1:], real[:, 1:])", 9, PROMPT, True),
        ("nn.cross_entropy(logits, ids, ids < 9)", 9, COUNTED, False),
        ("cast(ids[..., none] == arange(3), f32)", 3, COUNTED, False),
        ("table[ids[:, :, none] - ids[:, none, :]]", 2, COUNTED, False),
        ("scatter(table, where(real, ids, 9), 1)", 9, PADDING, False),
        ("scatter(table, where(real, ids, 9), 1)", 9, COUNTED, True),
        ("scatter_add(table, reshape(where(real, ids + 1, 9), [6]), 1)", 0, COUNTED, False),
        ("scatter_add(table, ids, real[..., none])", 9, PADDING, False),
    ],
    ids=str,
)
def test_an_id_outside_is_refused_unless_the_program_provides_for_it(expression, id, place, refused, training):
    assert is_refused(expression, id, place, training) == refused


@pytest.mark.parametrize("expression", ["table[ids]", "take_along_axis(logits, ids[..., none])"])
def test_in_training_a_negative_id_does_not_count_from_the_end_of_a_vocabulary(expression):
    assert is_refused(expression, -1, COUNTED, training=True)
    assert not is_refused(expression, -1, COUNTED, training=False)


PADDED = {"ids": np.array([[1, 2, 3], [1, 9, 9]], np.int32), "real": np.array([[1, 1, 1], [1, 0, 0]], bool)}
KEYS = "ones([2, 3, 1, 4]), table[ids][:, :, none], table[ids][:, :, none]"


def graph_of(lines):
    return spmdpart.compile(HEAD + lines.replace("; ", "\n")).program.graph


@pytest.mark.parametrize(
    "lines",
    [
        f"output y = attention({KEYS}, kv_lengths=sum(real, 1))",
        f"output y = attention({KEYS}, mask=real[:, none, none, :] & (arange(3)[:, none] >= arange(3)))",
        "output y = softmax(sum(table[ids], -1) + where(real, 0, -inf))",
        "output y = table[ids] * broadcast_to(real[..., none], [2, 3, 4])",
        "output y = table[ids][:, 1:] * real[:, 1:, none]",
        "output y = sum(table[ids], -1).T * real.T",
        "output y = sum(table[ids], (1, 2)) * (sum(real, 1) == 3)",
        "t = 0; repeat s in 3 {; t = t + sum(table[ids][:, s] * real[:, s, none]); }; output t",
        "t = 0; repeat s in 3 {; t = t + sum(table[ids[:, s]] * real[:, s, none]); }; output t",
        "t = 0; repeat s in 2 {; param own: f32[9]; t = t + sum(own[ids] * real); }; output t",
        "t, u = table, where(real, ids, 9).T; repeat s in 3 {; t = scatter(t, u[s], 1); }; output t",
        "output y = nn.experts(table[ids], route_topk(softmax(table[ids]), 1, mask=real), 4)",
        "state total: f32[3] on [d]; total = total + sum(x[ids - 1] * real, 0)",
        "output y = grad(sum(table[ids] ** 2 * real[..., none]), table)",
    ],
)
def test_any_kind_of_mask_hides_padding_and_nothing_else(lines):
    graph = graph_of(lines)
    check_ids(graph, {}, PADDED)
    with pytest.raises(spmdpart.Error, match=r"ids has the id (49|50),"):
        check_ids(graph, {}, PADDED | {"ids": np.array([[1, 50, 3], [1, 9, 9]], np.int32)})


def test_a_pipeline_is_checked():
    graph = spmdpart.compile("""
        mesh stage = 2
        input ids: i32[2, 3]
        input real: bool[2, 3]
        h = zeros([2, 3])
        repeat layer in 2 (pipeline=stage) {
            param table: f32[9]
            h = tanh(h + table[ids])
        }
        output y = sum(h * real)
    """).program.graph
    check_ids(graph, {}, PADDED)
    with pytest.raises(spmdpart.Error, match="ids has the id 9"):
        check_ids(graph, {}, PADDED | {"real": np.ones((2, 3), bool)})


def test_in_training_only_the_outputs_that_it_computes_count():
    graph = graph_of("output h = table[ids].T; output loss = sum(table[ids] * real[..., none])")
    check_ids(graph, {}, PADDED)
    with pytest.raises(spmdpart.Error, match="ids has the id 9"):
        check_ids(graph, PADDED)


def test_word_dropout_with_the_seed_of_the_step_does_not_excuse_an_id():
    graph = graph_of("input seed: i32[]; output y = table[where(random_uniform(seed, [2, 3]) < 0.1, 0, ids)]")
    with pytest.raises(spmdpart.Error, match="ids has the id 9"):
        check_ids(graph, {}, PADDED)


def test_ids_that_are_inside_compile_nothing(monkeypatch):
    monkeypatch.delattr(checking, "Model")
    graph = graph_of("output y = nn.cross_entropy(nn.embed(table, ids[:, :2]) @ head, ids[:, 1:])")
    check_ids(graph, {}, {"ids": np.array([[1, 8, 0]] * 4, np.int32)})
    check_ids(graph_of("output y = nn.cross_entropy(logits, ids)"), {}, {"ids": np.full((4, 3), -100, np.int32)})


@pytest.mark.parametrize(("id", "is_real"), [(50, False), (9, True)])
def test_one_bad_row_is_found_among_many_padded_ones_in_a_few_runs(monkeypatch, id, is_real):
    graph = graph_of("output y = sum(table[ids] * (real | (ids == 50))[..., none])")
    examples = {name: np.tile(x, (5000, 1)) for name, x in PADDED.items()}
    runs, culprit = [], checking._Experiment.culprit
    monkeypatch.setattr(checking._Experiment, "culprit", lambda *args: runs.append(args) or culprit(*args))
    check_ids(graph, {}, examples)
    assert len(runs) == checking.MOST_BATCHES
    examples["ids"][7777, 2], examples["real"][7777, 2] = id, is_real
    with pytest.raises(spmdpart.Error, match=f"ids has the id {id},"):
        check_ids(graph, {}, examples)


def test_every_example_is_checked(monkeypatch):
    monkeypatch.setattr(checking, "ENTRIES_AT_ONCE", 24)
    graph = spmdpart.compile(f"{HEAD}output y = table[ids] * real[..., none]").compiled.elaborated
    examples = {"ids": np.full((21, 3), 50, np.int32), "real": np.zeros((21, 3), bool)}
    check_ids(graph, {}, examples)
    examples["real"][-1, -1] = True
    check_ids(graph, {}, examples, made_up=["ids"])
    with pytest.raises(spmdpart.Error, match="ids has the id 50, but the table that it indexes has 9 rows"):
        check_ids(graph, {}, examples)
