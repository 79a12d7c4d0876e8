"""From files to batches."""

import csv
import gzip
import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import spmdpart
from spmdpart.train.batches import Batches
from spmdpart.train.examples import Examples, read_examples
from spmdpart.train.records import read_records
from spmdpart.train.text import Bytes, TokenizerFile

LANGUAGE_MODEL = """
    const V = 257
    input tokens: i32[2, 4]
    input labels: i32[2, 4]
    input mask: bool[2, 4]
    param table: f32[V, 2]
    output loss = sum(table[tokens])
"""
TRANSLATION = """
    input source: i32[2, 3]
    input source_mask: bool[2, 3]
    input target: i32[2, 4]
    input labels: i32[2, 4]
    input mask: bool[2, 4]
    output loss = mean(source)
"""
ARRAYS = "input x: f32[2, 3]\ninput ids: i32[2]\ninput scale: f32[]\noutput loss = sum(x)"
END = 256


def read(path, program, content=None, tokenizer=None, columns=None, **consts):
    if content is not None:
        path.write_bytes(content)
    return read_examples(
        spmdpart.compile(program, consts=consts).compiled.elaborated, [path], tokenizer or Bytes(), columns
    )


def rows(*args, **options):
    return {name: array.tolist() for name, array in read(*args, **options).rows.items()}


def test_text_is_cut_into_windows_whose_labels_are_one_step_ahead(tmp_path):
    assert rows(tmp_path / "a.txt", LANGUAGE_MODEL, b"abcde") == {
        "tokens": [[END, *b"abc"], [*b"de", 0, 0]],
        "labels": [[*b"abcd"], [*b"e", END, 0, 0]],
        "mask": [[True] * 4, [True, True, False, False]],
    }


def test_pairs_are_padded_masked_and_cut_short_with_a_note(tmp_path):
    found = rows(tmp_path / "a.tsv", TRANSLATION, b"a\txy\nbcde\tz\n")
    assert found["source"] == [[*b"a", END, 0], [*b"bcd"]] and found["source_mask"] == [[1, 1, 0], [1, 1, 1]]
    assert found["labels"] == [[*b"xy", END, 0], [*b"z", END, 0, 0]] and found["mask"] == [[1, 1, 1, 0], [1, 1, 0, 0]]
    assert [row[:2] for row in found["target"]] == [[END, *b"x"], [END, *b"z"]]
    assert "1 of 2 pairs" in read(tmp_path / "a.tsv", TRANSLATION).notes[0]


@pytest.mark.parametrize("program", [LANGUAGE_MODEL, TRANSLATION], ids=["text", "pairs"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("crlf.txt", "a\tñ\r\nb\tc\r\n".encode()),
        ("with bom.txt", "a\tñ\nb\tc".encode("utf-8-sig")),
        ("blank.txt", "\na\tñ\nb\tc\t\n\n\n".encode()),
        ("a.txt.gz", gzip.compress("a\tñ\nb\tc\n".encode(), mtime=0)),
    ],
    ids=["crlf", "bom", "blank", "gzip"],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, program, name, content):
    assert rows(tmp_path / name, program, content) == rows(tmp_path / "clean.txt", program, "a\tñ\nb\tc\n".encode())


@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t"), ("a.txt", "\t")], ids=str
)
@pytest.mark.parametrize("header", [[], [("Source", "Target")]], ids=["bare", "header"])
def test_a_table_reads_as_the_csv_module_wrote_it(tmp_path, name, delimiter, header):
    pairs = [('"Go"', 'say "x"'), ("a\tb", "c\n\nd"), ("1,5; 2", "ñ" * 200_000), ("NA", "007")]
    with open(tmp_path / name, "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows([*header, *pairs, ("", "")])
    records, notes = read_records(tmp_path / name, None, pairs=True)
    assert records == pairs and bool(notes) == (name.lower() == "a.csv" and not header)


@pytest.mark.parametrize("pairs", [[('"Go"', 'say "x"')], [('"Go', 'home"'), ("a", "b")], [('"a', "b"), ("c", "d")]])
def test_an_authors_quotes_are_kept(tmp_path, pairs):
    (tmp_path / "a.tsv").write_text("\n".join(map("\t".join, pairs)))
    assert read_records(tmp_path / "a.tsv", None, pairs=True) == (pairs, [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b'{"source": "web", "text": "a\\n\\u00f1"}\r\n\r\n{"text": ""}\n{"text": "b"}'),
        ("a.jsonl.gz", gzip.compress('{"text": "a\\nñ"}\n{"text": "b"}\n'.encode(), mtime=0)),
        ("a.json", json.dumps([{"text": "a\nñ"}, {"text": "b"}], indent=2).encode()),
        ("lines.json", '{"text": "a\\nñ"}\n{"text": "b"}'.encode()),
        ("a.csv", 'id,text\n1,"a\nñ"\n2,b\n'.encode()),
        ("a.tsv", '"a\nñ"\nb\n'.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_record_is_a_text_with_an_end_mark(tmp_path, name, content):
    assert rows(tmp_path / name, LANGUAGE_MODEL, content)["labels"] == [[*"a\nñ".encode()], [END, *b"b", END, 0]]


def test_only_a_completion_counts_and_it_has_its_prompt_beside_it(tmp_path):
    pairs = [("ab", "c"), ("", "z"), ("a", "bcdef"), ("abcde", "f")]
    content = "\n".join(json.dumps({"prompt": prompt, "completion": rest}) for prompt, rest in pairs).encode()
    assert rows(tmp_path / "a.jsonl", LANGUAGE_MODEL, content) == {
        "tokens": [[*b"abc", END], [END, *b"z", END, 0], [*b"abcd"]],
        "labels": [[*b"bc", END, 0], [*b"z", END, 0, 0], [*b"bcde"]],
        "mask": [[0, 1, 1, 0], [1, 1, 0, 0], [1, 1, 1, 1]],
    }
    cut, left_out = read(tmp_path / "a.jsonl", LANGUAGE_MODEL).notes
    assert "1 of 4 pairs are cut short" in cut and "1 of 4 pairs are left out" in left_out


def test_each_text_starts_as_a_prompt_does_in_generation(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "</s>": 2, "▁the": 3, "▁cat": 4, "▁": 5}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    content = b'{"text": "the cat"} {"text": "cat"} {"prompt": "the", "completion": " cat"}'
    found = rows(tmp_path / "a.jsonl", LANGUAGE_MODEL, content, TokenizerFile(tmp_path / "tokenizer.json"))
    whole, short = (tokenizer.encode(text).ids for text in ("the cat", "cat"))
    assert found["tokens"] == [[*whole, 2], [*short, 0, 0], [*whole, 2]]
    assert found["mask"][2] == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("program", "digest"),
    [(LANGUAGE_MODEL, "2aa76521e0855f89"), (TRANSLATION, "18da305b6e13df8a")],
    ids=["text", "pairs"],
)
def test_text_and_pairs_keep_the_digest_that_stored_runs_hold(tmp_path, program, digest):
    examples = read(tmp_path / "a.txt", program, 'say "a"\tñ\n"b\tc \n'.encode())
    assert Batches(examples, 0, 0).digest() == digest


def test_columns_choose_a_language_or_reverse_the_direction(tmp_path):
    path, content = tmp_path / "a.tsv", b"1\ta\tx\n2\tb\ty\n"
    assert rows(path, LANGUAGE_MODEL, content, columns=[2])["labels"] == [[*b"a", END, *b"b", END]]
    assert rows(path, TRANSLATION, content, columns=[3, 2])["source"][0] == [*b"x", END, 0]


@pytest.mark.parametrize(("last", "end"), [("</s>", 2), ("dog", 3)])
def test_a_tokenizer_file_gives_its_own_ids_and_never_truncates(tmp_path, last, end):
    tokenizer = Tokenizer(models.WordLevel({"the": 0, "cat": 1, last: 2}, "the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    found = rows(tmp_path / "a.txt", LANGUAGE_MODEL, b"cat the cat", TokenizerFile(tmp_path / "tokenizer.json"))
    assert found["labels"] == [[1, 0, 1, end]]


@pytest.mark.parametrize(
    ("name", "program", "content", "message"),
    [
        ("a.tsv", TRANSLATION, b"a\tb\n\nc d\n", "a.tsv:3 has 1 tab-separated column"),
        ("a.tsv", TRANSLATION, b"\tb\n", "a.tsv:1 has nothing in column 1"),
        ("a.tsv", TRANSLATION, b"\n", "no examples"),
        ("a.txt", LANGUAGE_MODEL, b"", "no examples"),
        ("a.txt", LANGUAGE_MODEL, "ñu".encode("latin-1"), "a.txt is not UTF-8"),
        ("a.txt", LANGUAGE_MODEL, "ab".encode("utf-16-le"), "a.txt is not UTF-8"),
        ("a.gz", LANGUAGE_MODEL, gzip.compress(b"abc" * 99)[:-9], "cannot read .*a.gz"),
        ("a.txt", LANGUAGE_MODEL, None, "cannot read .*a.txt"),
        ("a.txt", LANGUAGE_MODEL.replace("257", "100"), b"a", "tokens has the id 256, but .* has 100 rows"),
        ("a.tsv", LANGUAGE_MODEL, b"a\tb\n", "a.tsv:1 has 2 tab-separated columns, not 1"),
        ("a.tsv", TRANSLATION, b'a"\tb\nc\td\n"e\tf"\tg\n', "a.tsv:3 has a quoted cell"),
        ("a.csv", LANGUAGE_MODEL, b"text\nyes, sir\n", "a.csv:2 has 2 columns"),
        ("a.csv", TRANSLATION, b'a,b\n"c,d\ne,f\n', "a.csv:2 has a quote out of place"),
        ("a.jsonl", LANGUAGE_MODEL, b'{"text": "a"}\n\n{"text": "b', "a.jsonl:3 is not JSON"),
        ("a.jsonl", LANGUAGE_MODEL, b'{"messages": []}', "a.jsonl:1 has messages"),
        ("a.jsonl", LANGUAGE_MODEL, b'{"body": "a"}', "its keys are body"),
        ("a.jsonl", LANGUAGE_MODEL, b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        ("a.jsonl", LANGUAGE_MODEL, b'{"prompt": "abcde", "completion": "f"}', "prompts have more than 4 tokens"),
        ("a.jsonl", TRANSLATION, b'{"text": "a"}', "has no prompt and completion"),
        ("a.json", LANGUAGE_MODEL, b'[{"text": "a"}, {"text": null}]', "item 2 of .* not a string"),
        ("a.parquet", LANGUAGE_MODEL, b"PAR1", ".parquet is not a format for training data"),
        ("a.txt", ARRAYS, b"a", "no input called tokens"),
        ("a.npz", ARRAYS, b"PK\3\4", "cannot read .*a.npz"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, program, content, message):
    with pytest.raises(spmdpart.Error, match=message):
        read(tmp_path / name, program, content)


def test_arrays_are_converted_and_those_without_a_batch_are_fixed(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.asfortranarray(np.arange(15.0).reshape(5, 3)), ids=np.arange(5), scale=2)
    batch = Batches(read(tmp_path / "a.npz", ARRAYS), seed=0, held_out=0).at(0)
    assert (batch["x"].dtype, batch["ids"].dtype, batch["scale"]) == (np.float32, np.int32, 2)
    np.testing.assert_array_equal(batch["x"][:, 0], 3 * batch["ids"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((5, 4))}, r"needs \[examples, 3\]"),
        ({"ids": np.arange(4)}, "x has 5, ids has 4"),
        ({"ids": np.full(5, 2**40)}, "cannot hold"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(tmp_path, change, message):
    np.savez(tmp_path / "a.npz", **{"x": np.zeros((5, 3)), "ids": np.arange(5), "scale": 2} | change)
    with pytest.raises(spmdpart.Error, match=message):
        read(tmp_path / "a.npz", ARRAYS)


def test_each_epoch_has_every_training_example_once_and_no_held_out_one():
    examples = Examples({"n": np.arange(50)}, 4, {})
    batches = Batches(examples, seed=1, held_out=0.1)
    stream = np.concatenate([batches.at(position)["n"] for position in range(0, 92, 4)])
    assert sorted(stream[:45]) == sorted(stream[45:90]) == [n for n in range(50) if n % 10 != 9]
    assert list(stream[:45]) != list(stream[45:90])
    assert all(n % 10 == 9 for batch in batches.each_held_out(9) for n in batch["n"])
    assert (
        list(Batches(examples, 1, 0.1).at(44)["n"])
        == list(stream[44:48])
        != list(Batches(examples, 2, 0.1).at(44)["n"])
    )
