"""No output of a command replaces one of its inputs, or another output."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from terminal import command

from spmdpart.machine.profile import bundled_profiles

MIXTRAL = Path(__file__).parent / "data" / "format_1" / "mixtral"
TRAIN = "train m.spmd --data data.npz --steps 1"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.spmd").write_text("import a\ninput x: f32[2]\nparam w: f32[2]\noutput loss = sum(x * w) * a.b.rate")
    Path("a.spmd").write_text("import b\nimport nn")
    Path("b.spmd").write_text("const rate = 2")
    np.savez("data.npz", x=np.ones(8))
    np.savez("w.npz", w=np.ones(2))
    shutil.copy(bundled_profiles()["h100"], "chip.toml")
    shutil.copytree(MIXTRAL, "model")
    shutil.copytree(MIXTRAL, "sharded")
    Path("sharded/model.safetensors").rename("sharded/part.safetensors")
    Path("sharded/model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "part.safetensors"}}')
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/log.jsonl").touch()
    shutil.copy("data.npz", "run/checkpoints")
    Path("here").symlink_to(".")
    Path("link.npz").symlink_to("w.npz")
    Path("log.npz").symlink_to("run/log.jsonl")
    Path("hard.npz").hardlink_to("w.npz")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    "line",
    [
        "compile m.spmd -o m.spmd",
        "compile m.spmd -o here/run/../m.spmd",
        "compile m.spmd -o b.spmd",
        "compile m.spmd -o nn.spmd",
        "compile m.spmd --hardware chip.toml -o chip.toml",
        "compile model -o model/config.json",
        "compile model/config.json -o model/tokenizer.json",
        "compile model --program m.spmd -o a.spmd",
        "run m.spmd --weights w.npz --out w.npz",
        "run m.spmd --weights w.npz --out link.npz",
        "run m.spmd --weights link.npz --out w.npz",
        "run m.spmd --weights w.npz --out hard.npz",
        "run m.spmd --input x=data.npz --out data.npz",
        "run m.spmd --weights run --out log.npz",
        "run m.spmd --weights run --out run/checkpoints/y.npz",
        "run model --out model/model.safetensors",
        "run sharded --out sharded/part.safetensors",
        "run sharded --out sharded/model.safetensors",
        f"{TRAIN} --out new --export data.npz",
        f"{TRAIN} --out new --weights w.npz --export here/w.npz",
        f"{TRAIN} --out new --tokenizer w.npz --export w.npz",
        f"{TRAIN} --out new.npz --export new.npz",
        f"{TRAIN} --out run --overwrite --export log.npz",
        f"{TRAIN} --out run --overwrite --data run/checkpoints/data.npz",
        f"{TRAIN} --out run --overwrite --data run/log.jsonl",
        f"{TRAIN} --out run/checkpoints/1 --weights run",
    ],
)
def test_an_output_over_an_input_or_another_output_is_refused(line):
    before, result = contents(), command(*line.split())
    assert result.status == 2 and "would write over" in result.err
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "compile model -o model/step.py",
        "compile m.spmd -o /dev/null",
        f"{TRAIN} --out here/new --resume --export here/new/w.npz",
    ],
)
def test_an_output_can_lie_beside_the_inputs_and_replace_an_earlier_output(line):
    assert [command(*line.split()).status for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("line", ["compile mlp -o nosuch://bucket/m.py", f"{TRAIN} --out nosuch://bucket/run"])
def test_a_url_is_never_taken_for_a_local_path(line):
    before, result = contents(), command(*line.split())
    assert result.status == 2 and "URL" in result.err and contents() == before
