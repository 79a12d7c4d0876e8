"""Exit statuses, budgets, start-up, and users' text on the command line."""

import json
import os
import re
import subprocess
import sys

import pytest
from terminal import command, saved

from spmdpart.cli import COMMANDS
from spmdpart.machine.profile import bundled_profiles

GATHER = """
mesh d = 4
input x: f32[256] on [d]
input v: f32[256] on [d]
output y on [_] = x * 2
output z = sum(v)
"""
HOSTILE = "[red]\"'\\ \x1b[31m\x07\u202e<b>&amp; -->"
VIEWS = [[], ["--source"], ["--stage", "all"], ["--tiles", "lambda"], ["--peak"], ["--dot"], ["--mermaid"]]


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, env=os.environ | environment, check=False)


def imported_by(*command_lines):
    result = python(f"""
import contextlib, json, sys
from spmdpart.cli import main
for words in {command_lines!r}:
    try:
        assert main(words) == 0, words
    except SystemExit as exit:
        assert exit.code == 0, words
print(json.dumps(list(sys.modules)))
""")
    assert result.returncode == 0, result.stderr.decode()
    return set(json.loads(result.stdout.splitlines()[-1]))


def test_help_imports_nothing_heavy():
    modules = imported_by([], ["--help"], *([name, "--help"] for name in COMMANDS))
    assert not modules & {"jax", "numpy", "lark", "rich", "highspy"}


def test_inspection_does_not_import_jax():
    views = [[], ["--json"], ["--source"], ["--peak"], ["--dot"], ["--tiles", "x"], ["--versus", "mlp"]]
    lines = [["show", "gshard_layer", *view] for view in views]
    assert "jax" not in imported_by(*lines, ["explain", "mlp"], ["compile", "mlp"])


@pytest.mark.parametrize("encoding", ["ascii", "ascii:surrogateescape"])  # the second is the C locale's
def test_a_pipe_that_is_not_utf8_gets_no_traceback(encoding):
    result = python("from spmdpart.cli import main; exit(main(['show', 'gshard_layer']))", PYTHONIOENCODING=encoding)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_plan_within_its_budget_passes(tmp_path):
    result = command("show", saved(tmp_path, GATHER), "--max-bytes", "774", "--forbid", "AllToAll")
    assert (result.status, result.err) == (0, "")


@pytest.mark.parametrize(
    "budget, line",
    [(["--max-bytes", "773"], 4), (["--forbid", "AllGather"], 4), (["--forbid", "all_to_all,all-reduce"], 5)],
)
def test_a_broken_budget_exits_1_and_names_the_line(tmp_path, budget, line):
    result = command("show", saved(tmp_path, GATHER), "--json", *budget)
    assert result.status == 1
    assert re.findall(r"program.spmd:(\d+)", result.err) == [str(line)]
    assert json.loads(result.out)["bytes_per_device"] == 774


@pytest.mark.parametrize(
    "words, complaint",
    [
        ("frobnicate", "invalid choice"),
        ("show", "FILE"),
        ("show nowhere.spmd", "no file or example"),
        ("show .", "error"),
        ("show mlp --frob", "--frob"),
        ("show mlp --mesh model", "NAME=VALUE"),
        ("show mlp --mesh model=0", "positive"),
        ("show mlp --set Q=1", "no const Q"),
        ("show mlp --set B=(", "error"),
        ("show mlp --layout wi=[nowhere,_]", "nowhere"),
        ("show mlp --grad y", "scalar"),
        ("show mlp --hardware abacus", "abacus"),
        ("show mlp --stage none", "invalid choice"),
        ("show mlp --json --dot", "not allowed"),
        ("show mlp --tiles hiden", "did you mean hidden"),
        ("show mlp --tiles [", "no tensor"),
        ("show mlp --versus", "something to change"),
        ("show mlp --versus --json", "--json"),
        ("show mlp --versus nowhere", "no file or example"),
        ("show mlp --max-bytes lots", "not a size"),
        (f"show mlp --max-bytes {'9' * 400}", "not a size"),
        ("show mlp --forbid AllGater", "did you mean AllGather"),
        ("explain mlp 0", "no line 0"),
        ("explain mlp 999", "no line 999"),
        ("explain mlp nothing", "no tensor"),
        ("explain mlp --top -1", "whole number from 0"),
        ("check mlp --tolerance nan", "--tolerance"),
        ("check mlp --input x=nowhere.npy", "nowhere.npy"),
        ("compile mlp -o nowhere/out.py", "cannot write"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_exits_2_with_a_message(words, complaint):
    result = command(*words.split())
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith("error: ")
    assert complaint in result.err


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00\x01", b"input x: f32[4] on [", b"output y = 1 +"])
@pytest.mark.parametrize("name", ["show", "explain", "check", "compile"])
def test_a_bad_file_exits_2(tmp_path, name, content):
    (tmp_path / "bad.spmd").write_bytes(content)
    assert command(name, tmp_path / "bad.spmd").status == 2


def test_the_name_to_explain_can_follow_the_options():
    assert command("explain", "mlp", "--set", "B=8", "wo").out.startswith("wo is")


def test_compile_writes_what_it_prints(tmp_path):
    assert command("compile", "mlp", "-o", tmp_path / "mlp.py") == (0, "", "")
    assert (tmp_path / "mlp.py").read_text(encoding="utf-8") == command("compile", "mlp").out


def awkward(folder, name, text):
    """Python's own words as names, and `text` in a comment and in a string."""
    string = re.sub(r"""["'\\]""", "", text)
    program = f"""
mesh self = 4                               # {text}
const note = "{string}"
input lambda: f32[8, 8] on [self, _]
jax = sum(lambda, axis=0) if "{string}" else 0
output end on [_] = jax
"""
    return saved(folder, program, name)


@pytest.mark.parametrize(
    "words", [["show", *view] for view in VIEWS] + [["explain"], ["show", "--forbid", "AllReduce"]]
)
def test_a_users_text_cannot_steer_the_terminal(tmp_path, words):
    plain = command(words[0], awkward(tmp_path, "plain.spmd", "plain"), *words[1:])
    result = command(words[0], awkward(tmp_path, f"{HOSTILE}\nhelp: a.spmd", HOSTILE), *words[1:])
    assert result.status == plain.status != 2
    assert not re.search("[\x1b\x07\u202e]|^help: a", result.out + result.err, re.MULTILINE)
    if words[-1] == "--source":
        assert result.out.count("[red]") == 3
    elif words[-1] != "all":
        assert result.out == plain.out


@pytest.mark.parametrize("words", [["show"], ["plan", "--devices", 8]])
def test_a_profiles_text_cannot_steer_the_terminal(tmp_path, words):
    name = json.dumps(f"{HOSTILE}\nhelp: a")
    text = bundled_profiles()["h100"].read_text(encoding="utf-8").replace('"H100"', name).replace('"NVLink"', name)
    result = command(*words, "mlp", "--hardware", saved(tmp_path, text, f"{HOSTILE}\nhelp: a.toml"))
    assert result.status == 0 and "[red]" in result.out
    assert not re.search("[\x1b\x07\u202e]|^help: a", result.out, re.MULTILINE)


def test_an_error_shows_a_users_text_as_it_is(tmp_path):
    result = command("show", saved(tmp_path, 'require(false, "[red]\x1b[2J[/red] :smile:")'))
    assert result.err.startswith("error: [red]\ufffd[2J[/red] :smile:\n")


def test_pythons_words_run_as_names(tmp_path):
    assert command("check", awkward(tmp_path, "a b.spmd", HOSTILE)).status == 0
