"""The pictures in the terminal, and the exports."""

import re

import jax
import numpy as np
import pytest
from rich.cells import cell_len
from support import sample
from terminal import command, saved

import spmdpart
from spmdpart.api.loads import loads, with_routes
from spmdpart.cli.views.console import console
from spmdpart.cli.views.loads import loads_view
from spmdpart.inspect.report import report

LARGE = ["gshard_layer", "--mesh", "expert=2048", "--set", "G=2048,E=2048,S=1024,M=1024,H=8192"]
VIEWS = [["--graph"], ["--source"], ["--summary"], ["--tiles", "wi"], ["--peak"], ["--versus", "--set", "H=64"]]

MLP = """
mesh data = 2, model = 4
input x: f32[8, 16] on [data, _]    # a comment
param wi: f32[16, 64] on [_, model]
param wo: f32[64, 16]
hidden = relu(x @ wi)
output y on [data, _] = hidden @ wo
"""


def assert_tidy(text, most_lines=None):
    lines = text.splitlines()
    assert lines[-1]
    assert [line for line in lines if cell_len(line) > 80 or line != line.rstrip() or "\x1b" in line] == []
    assert len(lines) <= (most_lines or len(lines))


def test_the_graph_has_tiles_layouts_and_marked_collectives(tmp_path):
    lines = [" ".join(line.split()) for line in command("show", saved(tmp_path, MLP)).out.splitlines()]
    assert lines[3:8] == [
        "4 param wo f32[16, 16] [model, _]",
        "5 %1 = einsum(x, wi) f32[4, 16] [data, model]",
        "┊ 1 local op: hidden",
        "6 y = einsum(hidden, wo) f32[4, 16] [data, _] + sum(model)",
        "6 ▶ y'2 = AllReduce(y) over model, 384 B f32[4, 16] [data, _]",
    ]


def test_the_source_has_layouts_in_its_margin(tmp_path):
    lines = command("show", saved(tmp_path, MLP), "--source").out.splitlines()
    assert re.fullmatch(r"  4  param wo: f32\[64, 16\] +\[model, _\]", lines[4])
    assert re.fullmatch(r"  5  hidden = relu\(x @ wi\) +\[data, model\]", lines[5])
    assert lines[7].strip() == "▶ AllReduce over model, 384 B: y"


def test_a_long_program_is_shown_as_its_source_unless_the_graph_is_asked_for():
    assert command("show", "pangu").out.startswith("pangu.spmd")
    assert command("show", "pangu", "--graph").out.startswith("What each device runs")


@pytest.mark.parametrize("view", VIEWS, ids=lambda view: view[0])
def test_a_view_of_2048_devices_fits_one_screen(view):
    result = command("show", *LARGE, *view)
    assert result.status == 0
    assert_tidy(result.out, 36)


@pytest.mark.parametrize(
    "words",
    [
        ["show", "pangu", "--mesh", "data=2,expert=2,model=2", "--set", "h2p=true", "--stage", "all"],
        ["show", "pangu", "--mesh", "stage=2,expert=2", "--set", "microbatches=2", "--graph"],
        ["show", "pangu", "--grad", "loss", "--hardware", "h100"],
        ["explain", *LARGE, "rows"],
    ],
    ids=["stages", "pipeline", "training", "explain"],
)
def test_output_pipes_cleanly_in_80_columns(words):
    assert_tidy(command(*words).out)


def test_a_terminal_gets_colour_unless_it_asks_for_none():
    colour = re.compile(r"\x1b\[(\d+;)*3\d")
    assert colour.search(command("show", "mlp", FORCE_COLOR="1", TERM="xterm").out)
    assert not colour.search(command("show", "mlp", FORCE_COLOR="1", TERM="xterm", NO_COLOR="1").out)


def test_the_passes_of_a_training_step_are_told_apart(tmp_path):
    text = """
mesh d = 4
input h: f32[64, 8] on [d, _]
repeat layer in 2 (remat=true) {
    param w: f32[8, 8] on [d, _]
    h = tanh(h @ w)
}
output loss = mean(h)
"""
    out = command("show", saved(tmp_path, text), "--grad", "loss", "--summary").out
    rows = {tuple(line.split()[1:4:2]) for line in out.splitlines()}
    assert rows >= {("AllGather", "forward"), ("AllGather", "recompute"), ("ReduceScatter", "backward")}


def test_counts_and_predictions_are_labelled_apart():
    out = command("show", "gshard_layer", "--summary", "--hardware", "h100").out
    counted, _, predicted = out.partition("Counted exactly")[2].partition("Predicted")
    assert "receives" in counted
    assert re.search(r"\d [µm]s", predicted)
    assert not re.search(r"\d [µm]s|peak", counted)


@pytest.mark.parametrize("layout", ["[a, b]", "[(b, a), c]", "[c, (a, b)]", "[b, c]"])
def test_tiles_lie_where_jax_puts_them(tmp_path, layout):
    text = f"mesh a = 2, b = 2, c = 2\ninput x: f32[8, 8] on {layout}\noutput y = x"
    rows = [
        re.split(" *│ *", line)[1:-1] for line in command("show", saved(tmp_path, text), "--tiles", "x").out.split("\n")
    ]
    (_, *columns), *rows = filter(None, rows)
    shown = {
        int(device): (row[0], column)
        for row in rows
        for column, cell in zip(columns, row[1:])
        for device in re.findall(r"\d+", cell)
    }
    model = spmdpart.compile(text)
    order = list(model.mesh.devices.flat)
    shards = model.place({"x": np.zeros((8, 8))})["x"].addressable_shards
    assert shown == {order.index(s.device): tuple(f"{part.start}:{part.stop}" for part in s.index) for s in shards}


def test_uneven_tiles_end_early_or_hold_only_padding(tmp_path):
    out = command("show", saved(tmp_path, "mesh d = 4\ninput x: f32[5] on [d]\noutput y = x"), "--tiles", "x").out
    assert "│ 0:2 │ 2:4 │ 4:5 │ padding │" in out


def test_the_peak_names_what_is_alive(tmp_path):
    text = "input x: f32[512, 4]\nwide = x @ x.T\noutput y = wide @ x"
    out = command("show", saved(tmp_path, text), "--peak").out
    assert re.search(r"1 MiB +2 +activations +f32\[512, 512\] +wide", out)


def test_two_plans_stand_side_by_side(tmp_path):
    out = command("show", saved(tmp_path, MLP), "--versus", "--mesh", "data=8,model=1").out
    assert re.search(r"weights +2 KiB +8 KiB +4.00", out)
    assert re.search(r"AllReduce +384 B +0 B", out)
    assert re.search(r"wo +\[model, _\] +\[_, _\]", out)


def test_another_file_does_not_inherit_the_first_ones_consts():
    assert command("show", "gshard_layer", "--set", "E=16", "--versus", "mlp", "--set", "B=8").status == 0


def test_dot_and_mermaid_join_the_same_boxes(tmp_path):
    dot, mermaid = (command("show", saved(tmp_path, MLP), flag).out for flag in ("--dot", "--mermaid"))
    names = dict(re.findall(r'(n\d+) \[label="(.*?)\\n', dot))
    edges = re.findall(r"(n\d+) -> (n\d+)", dot)
    assert edges == re.findall(r"(n\d+) --> (n\d+)", mermaid)
    assert [(names[source], names[target]) for source, target in edges] == [
        ("input x", "einsum"),
        ("param wi", "einsum"),
        ("einsum", "y = einsum"),
        ("param wo", "y = einsum"),
        ("y = einsum", "y = AllReduce"),
        ("y = AllReduce", "output y"),
    ]


def test_exported_loops_are_closed():
    dot, mermaid = (command("show", "pangu", flag).out for flag in ("--dot", "--mermaid"))
    assert dot.count("{") == dot.count("}") == dot.count("subgraph") + 1
    assert mermaid.count("subgraph") == mermaid.count("  end\n") == dot.count("subgraph") > 0


@pytest.mark.parametrize("capacity", [None, 5])
def test_loads_count_each_experts_and_each_devices_rows(capacity, capsys):
    model = spmdpart.compile(f"""
        mesh d = 4
        input x: f32[4, 6, 8] on [d, _, _]
        input choices: i32[2, 4, 6, 1]
        repeat layer in 2 {{
            param w: f32[40, 8, 8] on [d, _, _]
            routes = route(choices[layer], 1.0, 40, {str(capacity).lower()})
            x = combine(einsum("egcm,emn->egcn", dispatch(x, routes), w), routes)
        }}
        output x
    """)
    choices = np.random.default_rng(0).integers(0, 40, (2, 4, 6, 1))
    values, watched = sample(model) | {"choices": choices}, with_routes(model)
    results = jax.tree.map(np.asarray, watched.call(values))
    (load,) = loads(model, results)
    wanted = np.array([np.bincount(layer.ravel(), minlength=40) for layer in choices])
    np.testing.assert_array_equal(load.experts, wanted)
    np.testing.assert_array_equal(load.devices, wanted.reshape(2, 4, 10).sum(-1))
    np.testing.assert_array_equal(results["x"], model(**values)["x"])
    assert report(watched.compiled)["bytes_per_device"] == model.report()["bytes_per_device"]
    console().print(loads_view([load]), width=80)
    assert_tidy(capsys.readouterr().out, 24)
