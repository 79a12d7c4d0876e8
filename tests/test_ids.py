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
    ],
    ids=str,
)
def test_an_id_outside_is_refused_unless_the_program_provides_for_it(expression, id, place, refused, training):
    assert is_refused(expression, id, place, training) == refused


@pytest.mark.parametrize("expression", ["table[ids]", "take_along_axis(logits, ids[..., none])"])
def test_in_training_a_negative_id_does_not_count_from_the_end_of_a_vocabulary(expression):
    assert is_refused(expression, -1, COUNTED, training=True)
    assert not is_refused(expression, -1, COUNTED, training=False)


def test_every_example_is_checked(monkeypatch):
    monkeypatch.setattr(checking, "ENTRIES_AT_ONCE", 24)
    graph = spmdpart.compile(f"{HEAD}output y = table[ids] * real[..., none]").compiled.elaborated
    examples = {"ids": np.full((21, 3), 50, np.int32), "real": np.zeros((21, 3), bool)}
    check_ids(graph, {}, examples)
    examples["real"][-1, -1] = True
    check_ids(graph, {}, examples, made_up=["ids"])
    with pytest.raises(spmdpart.Error, match="ids has the id 50, but the table that it indexes has 9 rows"):
        check_ids(graph, {}, examples)
