"""Layouts in Megatron's words, the search over them, and saved plans."""

import json
import signal

import numpy as np
import pytest
from checkpoints import saved
from support import assert_close, sample

import spmdpart
from spmdpart.cli import main
from spmdpart.compiler import parallel_search
from spmdpart.compiler.parallel import Parallel
from spmdpart.ir import walk
from spmdpart.passes.whole import weights

LLAMA_70B = {
    **{"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "rms_norm_eps": 1e-5},
}
JOB = {"grad": "loss", "hardware": "h100", "consts": {"B": 128, "S": 8192, "dtype": "bf16"}}
SMALL = ["pangu", "--grad", "loss", "--hardware", "h100", "--devices", "8", "--set", "B=16,L=2"]


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path


@pytest.fixture
def small_weights_are_split(monkeypatch):
    monkeypatch.setattr(weights, "LEAST_SPLIT", 64)


@pytest.mark.parametrize(
    ("text", "devices", "mesh", "experts"),
    [
        ("tp=2,pp=8,ep=32", 256, {"stage": 8, "expert": 16, "model": 2}, ("expert", "model")),
        ("tp=2,ep=8,fsdp=128", 256, {"fsdp": 32, "expert": 4, "model": 2}, ("expert", "model")),
        ("tp=8,ep=2,cp=2", 32, {"data": 2, "context": 2, "model": 4, "expert": 2}, ("expert",)),
        ("fsdp=4", None, {"fsdp": 4}, ()),
    ],
)
def test_experts_take_a_stages_fastest_devices(text, devices, mesh, experts):
    parallel = Parallel.of(text, devices)
    assert [pair for pair in parallel.mesh.sizes.items() if pair[1] > 1] == list(mesh.items())
    assert parallel.expert_axes == experts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parallel": "tq=2"}, "no parallelism called tq"),
        ({"parallel": "tp=two"}, "positive whole number"),
        ({"parallel": "tp=3", "devices": 8}, "does not divide 8"),
        ({"parallel": "vp=2"}, "need a pipeline"),
        ({"parallel": "tp=4,ep=6", "devices": 24}, "cannot be split over 6"),
        ({"parallel": "mbs=3", "devices": 2}, "does not divide into microbatches of 3"),
        ({"parallel": "tp=2", "mesh": {"model": 2}}, "no other"),
        ({"parallel": "tp=2", "consts": {"heads_on": "_"}}, "sets the const heads_on"),
        ({"devices": 8}, "goes with parallel"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(options, message):
    with pytest.raises(spmdpart.Error, match=message):
        spmdpart.load("pangu", **options)


def test_a_program_without_the_roles_is_told_which_it_lacks():
    with pytest.raises(spmdpart.Error, match="declare the consts batch_on"):
        spmdpart.load("mlp", parallel="tp=2")


def assert_like_one_device(name, parallel, consts, **options):
    model = spmdpart.load(name, parallel=parallel, devices=8, grad="loss", consts=consts, **options)
    alone = spmdpart.load(name, parallel="tp=1", grad="loss", consts=consts)
    values = sample(alone) | {name: np.asarray(x) for name, x in alone.init().items()}
    assert_close(model(**values), alone(**values))
    return model


@pytest.mark.usefixtures("small_weights_are_split")
@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("llama", "tp=2,cp=2,fsdp=2,mbs=2"),
        ("mixtral", "tp=2,pp=2,ep=4,mbs=1"),
        ("deepseek_v3", "ep=2,fsdp=4,mbs=1"),
    ],
)
def test_a_checkpoint_has_the_values_and_gradients_of_one_device(family, parallel, tmp_path_factory):
    model = assert_like_one_device(saved(family, tmp_path_factory), parallel, {"B": 16, "S": 8})
    assert model.report()["parallel"] == parallel and model.compiled.needs_gpipe is None


@pytest.mark.usefixtures("small_weights_are_split")
@pytest.mark.parametrize(("name", "parallel"), [("pangu", "cp=2,ep=4,mbs=1"), ("gshard", "tp=2,ep=4,fsdp=2,mbs=1")])
def test_an_example_has_the_values_and_gradients_of_one_device(name, parallel):
    """Pangu's balance loss is over the whole batch, so its microbatches run forward twice."""
    assert_like_one_device(name, parallel, {"S": 8, "L": 4, "dropout": 0.1})


def test_replicas_share_the_optimisers_state_and_work_with_narrow_weights(llama):
    model = spmdpart.load(llama, parallel="tp=4,pp=8,vp=5,mbs=1", devices=64, **JOB)
    report, memory = model.report(), model.report()["predicted"]["memory"]
    assert memory["optimizer"] == pytest.approx(8 * report["parameters"] / 64, rel=0.01) and memory["fits"]
    between_replicas = [c for c in report["collectives"] if "data" in c["axes"] and c["bytes"] > 2**20]
    assert {c["times"] for c in between_replicas} == {1}
    sent = {
        kind: sum(c["bytes"] for c in between_replicas if c["kind"] == kind) for kind in ("AllGather", "ReduceScatter")
    }
    assert sent["AllGather"] == pytest.approx(2 * report["parameters"] / 64, rel=0.05)
    assert sent["ReduceScatter"] == pytest.approx(4 * report["parameters"] / 64, rel=0.05)


def test_the_report_says_how_fast_a_step_is_and_where_its_time_goes(llama):
    report = spmdpart.load(llama, parallel="fsdp=128,mbs=1", **JOB).report()
    predicted, tokens = report["predicted"], 128 * 8192
    step = predicted["seconds"]["step"]
    flops = tokens * (6 * (report["parameters"] - 128256 * 8192) + 6 * 80 * 8192 * 8192)
    assert predicted["tokens_per_second"] == pytest.approx(tokens / step)
    assert predicted["mfu"] == pytest.approx(flops / (128 * 989e12 * step), rel=0.01) and 0.3 < predicted["mfu"] < 0.7
    assert 0.9 * step < sum(line["compute"] + line["exposed"] for line in predicted["lines"]) < 1.0001 * step
    assert predicted["lines"][0]["number"] == "13"
    assert sum(c["predicted"]["exposed"] for c in report["collectives"]) == pytest.approx(
        predicted["seconds"]["exposed"], rel=0.05
    )
    assert not any("result of the cast" in c["reason"] for c in report["collectives"] if c["kind"] == "AllGather")


def test_recomputation_goes_op_by_op_as_memory_shrinks(llama):
    reports = [
        spmdpart.load(llama, parallel="fsdp=128,mbs=1", memory=f"{limit}GiB", **JOB).report() for limit in (200, 70, 30)
    ]
    flops = [report["predicted"]["remat"]["flops"] for report in reports]
    assert flops[0] < flops[1] < flops[2]


def test_logits_in_slices_give_the_same_values_in_less_memory():
    text = """
        import nn
        mesh data = 2, model = 2
        input x: f32[2, 512, 8] on [data, _, _]
        input labels: i32[2, 512] on [data, _]
        param table: f32[1001, 8] on [model, _]
        output loss = nn.cross_entropy(nn.unembed(table, x) / 2, labels)
    """
    whole = spmdpart.compile(text, grad="loss")
    sliced = spmdpart.compile(text, grad="loss", memory=whole.report()["predicted"]["memory"]["peak"] // 3)
    assert [chosen["kind"] for chosen in sliced.report()["predicted"]["remat"]["chosen"]] == ["logits"]
    assert max(x.type.size for node, _ in walk(sliced.compiled.final.nodes) for x in node.outputs) <= 64 * 501
    assert_close(sliced(**(values := sample(whole))), whole(**values))


def test_the_search_is_no_worse_than_a_common_recipe_and_repeats_no_layout(llama, monkeypatch):
    monkeypatch.setattr(parallel_search, "EFFORT", 10_000)
    found = spmdpart.find_plans(llama, 64, **JOB)
    layouts = [plan["parallel"] for plan in found["plans"]]
    recipe = spmdpart.load(llama, parallel="tp=8,pp=4,vp=5,mbs=1", devices=64, **JOB).report()["predicted"]
    assert found["plans"][0]["predicted"]["seconds"]["step"] <= recipe["seconds"]["step"]
    assert len(set(layouts)) == len(layouts) > 1 and found["annotations"]["options"]["parallel"] == layouts[0]


def test_an_interrupted_search_gives_its_best_so_far(monkeypatch, capsys):
    keep = parallel_search.ParallelSearch.keep
    monkeypatch.setattr(
        parallel_search.ParallelSearch, "keep", lambda *args: (keep(*args), signal.raise_signal(signal.SIGINT))
    )
    assert main(["plan", *SMALL]) == 130
    assert "from 1 plan" in (out := capsys.readouterr().out) and "interrupted" in out and "--parallel" in out


@pytest.fixture(scope="module")
def plan_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "plan.json"
    assert main(["plan", *SMALL, "--parallel", "tp=2,pp=1,ep=4,fsdp=1,mbs=2", "--save", str(path)]) == 0
    return path


def test_a_saved_plan_needs_no_planner_and_ignores_the_hardware(plan_file, monkeypatch):
    monkeypatch.setattr("spmdpart.passes.layout.propagate.solve", None)
    first, other = (spmdpart.load("pangu", plan=plan_file, hardware=name) for name in (None, "tpu-v3"))
    assert first.emit() == other.emit() and first.report()["parallel"] == "tp=2,ep=4,mbs=2"
    assert [model.report()["predicted"]["hardware"] for model in (first, other)] == ["H100", "TPU v3 core"]


def test_a_saved_plan_over_a_mesh_comes_back(tmp_path):
    found = spmdpart.find_plans("mlp", 8, hardware="h100", consts={"M": 2048})
    (tmp_path / "plan.json").write_text(json.dumps(found["saved"], indent=2))
    report = spmdpart.load("mlp", plan=tmp_path / "plan.json").report()
    assert (report["mesh"], report["predicted"]) == (found["plans"][0]["mesh"], found["plans"][0]["predicted"])


def test_a_saved_plan_says_when_it_no_longer_fits(plan_file, tmp_path, monkeypatch):
    with pytest.raises(spmdpart.Error, match="no longer fits"):
        spmdpart.load("pangu", plan=plan_file, consts={"H": 48})
    with pytest.raises(spmdpart.Error, match="has its own mesh"):
        spmdpart.load("pangu", plan=plan_file, mesh={"expert": 2})
    for text, message in [
        ("[1]", "no saved plan"),
        (plan_file.read_text().replace('"B": "16"', '"B": "8"'), "changed"),
    ]:
        (tmp_path / "bad.json").write_text(text)
        with pytest.raises(spmdpart.Error, match=message):
            spmdpart.load("pangu", plan=tmp_path / "bad.json")
    monkeypatch.setattr("spmdpart.compiler.compile.work_in_place", lambda graph: graph)
    with pytest.raises(spmdpart.Error, match="builds another program"):
        spmdpart.load("pangu", plan=plan_file).report()


def test_a_saved_plan_trains_as_one_device_does(plan_file, tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 600)
    common = ["train", "pangu", "--data", str(tmp_path / "text.txt"), "--steps", "3", "--held-out", "0.1"]
    logs = []
    for name, options in (
        ("saved", ["--plan", str(plan_file)]),
        ("alone", ["--mesh", "expert=1", "--set", "B=16,L=2"]),
    ):
        assert main([*common, *options, "--out", str(tmp_path / name)]) == 0
        logs.append([json.loads(line) for line in (tmp_path / name / "log.jsonl").read_text().splitlines()])
    for ours, theirs in zip(*logs, strict=True):
        shared = [key for key in ours if "loss" in key or key == "gradient_norm"]
        assert shared and {key: ours[key] for key in shared} == pytest.approx({k: theirs[k] for k in shared}, rel=1e-3)


def test_a_saved_plan_survives_reformatting_and_keeps_a_string(tmp_path):
    source, path = tmp_path / "kinds.spmd", tmp_path / "plan.json"
    source.write_text('const kind = "sum"\ninput x: f32[64, 8]\noutput y = sum(x) if kind == "sum" else max(x)')
    job = ["--devices", "2", "--hardware", "h100", "--set", 'kind="1 max"', "--save", str(path)]
    assert main(["plan", str(source), *job]) == 0
    as_jq_reads = json.loads(
        path.read_text(), parse_float=lambda x: int(float(x)) if float(x).is_integer() else float(x)
    )
    path.write_text(json.dumps(as_jq_reads, indent=2, sort_keys=True))
    assert spmdpart.load(source, plan=path)(x=np.ones((64, 8)))["y"] == 1


def test_a_saved_plans_consts_are_the_runs_own(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    layout, job = (
        ["--parallel", "tp=1,pp=1,ep=1,fsdp=1,mbs=2", "--devices", "2"],
        ["--grad", "loss", "--hardware", "h100"],
    )
    for rate in ("0.1", "0.3"):
        consts = ["--set", f"B=8,L=2,S=8,dropout={rate}"]
        assert main(["plan", "pangu", *job, *layout, *consts, "--save", str(tmp_path / rate)]) == 0
    train = ["train", "pangu", "--data", str(tmp_path / "text.txt"), "--steps", "1", "--held-out", "0.1", "--out"]
    assert main([*train, str(tmp_path / "saved"), "--plan", str(tmp_path / "0.3")]) == 0
    assert main([*train, str(tmp_path / "alone"), "--mesh", "expert=1", *consts]) == 0
    ours, theirs = (
        json.loads((tmp_path / run / "log.jsonl").read_text().splitlines()[-1]) for run in ("saved", "alone")
    )
    assert ours["held_out"] == pytest.approx(theirs["held_out"], rel=1e-4)
    assert main([*train, str(tmp_path / "saved"), "--plan", str(tmp_path / "0.1"), "--resume"]) == 2
    assert "dropout" in capsys.readouterr().err


@pytest.mark.parametrize(("text", "words"), [("dp=2", "--devices"), ("tp=2,tp=4", "twice")])
def test_a_size_that_would_be_ignored_is_refused(text, words):
    with pytest.raises(spmdpart.Error, match=words):
        Parallel.of(text, 8)
