"""Runs that an earlier version stored go on with a plain --resume, and a user's edits are still noticed."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from training_support import losses, train

import spmdpart
from spmdpart import examples
from spmdpart.train.batches import Batches

# Version 0.1.0 made these runs, so never write them again. Each has the checkpoint of step 3, and the log of 6 steps.
FORMAT_1 = Path(__file__).parent / "data" / "format_1"
DEFAULT_TYPES = json.loads((FORMAT_1 / "default_types.json").read_text())
COMMANDS = {
    "pangu": "pangu --data text.txt --mesh expert=1 --set B=2,S=4,V=257,L=1,M=2,heads=1,kv_heads=1,head_size=2,E=2,K=2"
    ",groups=1,H=2,shared_experts=1",
    "gshard": "gshard --data pairs.tsv --tokenizer mixtral/tokenizer.json --optimizer adafactor --mesh expert=1"
    " --set B=2,S=4,V=8,L=4,M=4,H=2,E=2,heads=1,head_size=2",
    "mixtral": "mixtral --data pairs.tsv --columns 2 --set B=2,S=4",
    "mixtral_jsonl": "mixtral --data rows.jsonl --set B=2,S=4",
    "narrow_adamw": "narrow.spmd --data arrays.npz",
    "narrow_adafactor": "narrow.spmd --data arrays.npz --optimizer adafactor",
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "stored"))
    with tarfile.open("runs.tar.xz") as archive:
        archive.extractall("runs", filter="data")


def resume(name, *options, program=None):
    file, *words = COMMANDS[name].split()
    command = ["train", program or file, *words, "--steps", "6", "--lr", "0.05", "--held-out", "0"]
    return train(command, Path("runs", name), "--resume", *options)


def stored_tensors(name, step):
    import orbax.checkpoint as ocp

    with ocp.PyTreeCheckpointer() as reader:
        return reader.restore(Path("runs", name, "checkpoints", str(step), "tensors").resolve())


def other_examples(monkeypatch):
    """As if an upgrade had changed how text is read."""
    monkeypatch.setattr(Batches, "digest", lambda _: "other")


@pytest.mark.parametrize(
    ("name", "tolerance"), [("pangu", 1e-4), ("gshard", 1e-4), ("narrow_adamw", 2e-2), ("narrow_adafactor", 2e-2)]
)
def test_a_run_of_format_1_goes_on_with_the_losses_that_it_would_have_had(name, tolerance):
    """Master weights keep the bits that bf16 lost, so there only the first loss is exactly the same."""
    wanted = losses(Path("runs", name))
    assert resume(name, "--stop-after", 5) == 0 and resume(name) == 0
    found = losses(Path("runs", name))
    np.testing.assert_allclose(found[:4], wanted[:4], rtol=1e-5)
    np.testing.assert_allclose(found, wanted, rtol=tolerance)


@pytest.mark.filterwarnings("ignore:Sharding info")
def test_the_optimisers_state_of_format_1_is_carried_over():
    assert resume("narrow_adamw", "--stop-after", 4) == 0
    before, after = stored_tensors("narrow_adamw", 3), stored_tensors("narrow_adamw", 4)
    for name in ("narrow", "factored"):
        gradient = (after["mu"][name] - 0.9 * before["mu"][name]) / 0.1
        np.testing.assert_allclose(after["nu"][name], 0.95 * before["nu"][name] + 0.05 * gradient**2, rtol=1e-3)
    np.testing.assert_array_equal(after["weights"]["frozen"], before["weights"]["frozen"])


@pytest.mark.parametrize(
    ("name", "file"), [("mixtral", "pairs.tsv"), ("mixtral_jsonl", "rows.jsonl"), ("gshard", "pairs.tsv")]
)
@pytest.mark.filterwarnings("ignore:Sharding info")
def test_format_1_knows_its_data_however_that_is_read_today(name, file, monkeypatch, capsys):
    other_examples(monkeypatch)
    assert resume(name, "--stop-after", 0, "--export", "w.npz") == 0
    assert "The data files are the same" in capsys.readouterr().out
    for key, wanted in stored_tensors(name, 3)["weights"].items():
        np.testing.assert_array_equal(np.load("w.npz")[key], wanted)
    Path(file).write_text(Path(file).read_text().replace("b a", "a a"))
    assert resume(name) == 2 and "the examples differ" in capsys.readouterr().err


def test_format_1_knows_its_data_whatever_the_batches_in_a_step(monkeypatch, capsys):
    other_examples(monkeypatch)
    assert resume("mixtral", "--accumulate", 3) == 2
    error = capsys.readouterr().err
    assert "--accumulate was 1" in error and "the examples differ" not in error


def test_a_hub_checkpoints_run_goes_on_through_one_upgrade_after_another(monkeypatch, capsys):
    assert resume("mixtral", "--stop-after", 4) == 0
    other_examples(monkeypatch)
    assert resume("mixtral") == 0 and len(losses(Path("runs/mixtral"))) == 6
    monkeypatch.setattr(Batches, "digest", lambda _: "yet other")
    assert resume("mixtral", "--columns", 1) == 2 and "the examples differ" in capsys.readouterr().err
    config = Path("mixtral/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 5}))
    assert resume("mixtral") == 2 and "config.json differs" in capsys.readouterr().err


def test_an_upgrade_of_a_bundled_program_is_no_edit_but_a_users_edit_of_a_copy_is(monkeypatch, capsys):
    assert resume("pangu", "--stop-after", 4) == 0
    text = Path(examples.__file__).with_name("pangu.spmd").read_text()
    Path("upgraded").mkdir()
    Path("upgraded/pangu.spmd").write_text(f"{text}\nstate added: f32[] = ones\nadded = added + 1")
    Path("pangu.spmd").write_text(text)
    monkeypatch.setattr(examples, "__file__", "upgraded/__init__.py")
    assert resume("pangu", "--stop-after", 0, "--export", "w.npz") == 0 and np.load("w.npz")["added"] == 1
    assert "bundled program has changed" in capsys.readouterr().out
    assert resume("pangu", "--stop-after", 0, program="pangu.spmd") == 0
    Path("pangu.spmd").write_text(f"{text}\noutput mine = 1")
    assert resume("pangu", program="pangu.spmd") == 2 and "has been edited" in capsys.readouterr().err


@pytest.mark.parametrize("name", DEFAULT_TYPES)
def test_a_bundled_example_keeps_the_weights_that_stored_runs_hold(name):
    ports = spmdpart.load(name).compiled.elaborated.inputs
    assert {port.name: str(port.type) for port in ports}.items() >= DEFAULT_TYPES[name].items()


def test_a_run_of_a_users_own_program_is_not_taken_for_one_of_the_bundled_program(capsys):
    file = Path("runs/pangu/checkpoints/3/record/metadata")
    record = json.loads(file.read_text())
    record["settings"]["program"] = "0" * 16
    file.write_text(json.dumps(record))
    assert resume("pangu") == 2 and "has been edited" in capsys.readouterr().err
