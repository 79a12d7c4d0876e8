"""The train command, and the weights that it hands to run."""

import io

import checkpoints
import numpy as np
import pytest
from reference_models import cross_entropy
from rich.console import Console
from safetensors.numpy import load_file, save_file
from training_support import log, losses, problem, saved_steps, train

from spmdpart.base import extras
from spmdpart.cli import main
from spmdpart.cli.views.training import Progress
from spmdpart.train.folder import RunFolder

BIGRAMS = """
import nn
mesh data = 2
const B = 4, dropout = 0.5
input tokens: i32[B, 8] on [data, _]
input labels: i32[B, 8]
input mask: bool[B, 8]
input seed: i32[]
param table: f32[257, 257] on [_, _] = zeros
output loss = nn.cross_entropy(nn.dropout(table[tokens], dropout, seed), labels, mask)
"""


@pytest.fixture
def bigrams(tmp_path):
    (tmp_path / "model.spmd").write_text(BIGRAMS)
    (tmp_path / "text.txt").write_text("abcd" * 129)
    return ["train", str(tmp_path / "model.spmd"), "--data", str(tmp_path / "text.txt"), "--lr", "1"]


def test_a_model_learns_text_and_its_held_out_loss_has_no_dropout(bigrams, tmp_path, capsys):
    assert train(bigrams, tmp_path / "run", "--steps", 20) == 0
    first, *_, last = log(tmp_path / "run")
    assert first["loss"] == pytest.approx(np.log(257)) and last["step"] == 20
    assert last["held_out"]["loss"] < 0.1 < 1 < last["loss"]
    assert f"unigram entropy of {np.log(4):.3f}" in capsys.readouterr().out


def test_accumulating_batches_equals_one_larger_batch(bigrams, tmp_path):
    train(bigrams, tmp_path / "small", "--steps", 6, "--held-out", 0, "--set", "dropout=0", "--accumulate", 4)
    train(bigrams, tmp_path / "large", "--steps", 6, "--held-out", 0, "--set", "dropout=0,B=16")
    assert any(entry["tokens"] < 16 * 8 for entry in log(tmp_path / "small"))  # a batch with padding
    np.testing.assert_allclose(losses(tmp_path / "small"), losses(tmp_path / "large"), rtol=1e-4)


def test_a_hugging_face_checkpoint_trains_from_its_own_weights_and_tokenizer(tmp_path, tmp_path_factory):
    folder = checkpoints.edited(checkpoints.saved("llama", tmp_path_factory), tmp_path / "llama", eos_token_id=9)
    (tmp_path / "text.txt").write_text("t5 t6 t7")
    command = ["train", str(folder), "--data", str(tmp_path / "text.txt"), "--set", "B=1,S=4", "--steps", "3"]
    assert train(command, tmp_path / "run") == 0
    logits = checkpoints.reference_logits(checkpoints.reference("llama"), [[9, 5, 6, 7]])[0]
    first, _, last = losses(tmp_path / "run")
    assert first == pytest.approx(cross_entropy(logits, np.array([5, 6, 7, 9]), np.ones(4, bool)), rel=1e-4)
    assert last < first


def test_run_reads_exported_weights_or_the_run_itself_and_refuses_missing_params(tmp_path, capsys):
    command, file = problem(tmp_path), tmp_path / "weights.safetensors"
    train(command, tmp_path / "run", "--steps", 5, "--export", file)
    weights = load_file(file)
    assert weights["wi"].shape == (6, 10) and weights["calls"] == 5
    run = ["run", command[1], "--mesh", "data=1,model=3", "--out"]
    assert main([*run, str(tmp_path / "a.npz"), "--weights", str(file)]) == 0
    assert main([*run, str(tmp_path / "b.npz"), "--weights", str(tmp_path / "run")]) == 0
    assert dict(np.load(tmp_path / "a.npz")) == dict(np.load(tmp_path / "b.npz"))
    save_file({"wi": weights["wi"]}, file)
    assert main([*run, str(tmp_path / "c.npz"), "--weights", str(file)]) == 2
    assert "lacks the param wo" in capsys.readouterr().err


def test_a_run_is_overwritten_only_on_request_and_never_while_it_trains(tmp_path, capsys):
    command, out = problem(tmp_path), tmp_path / "run"
    train(command, out, "--steps", 5, "--held-out", 0)
    assert train(command, out, "--steps", 2) == 2 and "already holds a run" in capsys.readouterr().err
    other = RunFolder(str(out))
    other.claim("resume")
    assert train(command, out, "--overwrite") == 2 and "another process" in capsys.readouterr().err
    other.close()
    assert saved_steps(out) == [5] and len(log(out)) == 5
    assert train(command, out, "--steps", 5, "--held-out", 0, "--stop-after", 2, "--overwrite") == 0
    assert saved_steps(out) == [2] and len(log(out)) == 2


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("sum(w * x) + where(calls == 5, inf - inf, 0)", "the loss is nan at step 5"),
        ("sqrt(sum(w * w) * where(calls == 5, 0, 1))", "the gradient's norm is nan at step 5"),
    ],
    ids=["loss", "gradient"],
)
def test_a_number_that_is_not_finite_stops_the_run_and_keeps_the_last_checkpoint(tmp_path, capsys, loss, message):
    program = f"input x: f32[2, 6]\nparam w: f32[6]\nstate calls: i32[]\ncalls = calls + 1\noutput loss = {loss}"
    assert train(problem(tmp_path, program), tmp_path / "run", "--save-every", 2) == 1
    error = capsys.readouterr().err
    assert message in error and "step 4 is kept" in error
    assert saved_steps(tmp_path / "run") == [2, 4] and "NaN" not in (tmp_path / "run" / "log.jsonl").read_text()


def test_a_missing_extra_gets_the_install_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: name != "optax")
    assert train(problem(tmp_path), tmp_path / "run") == 2
    assert "pip install '.[train]'" in capsys.readouterr().err


def test_a_terminal_shows_the_curve_and_the_routers_statistics():
    out = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=80)
    progress = Progress(out, 10, [{"loss": 5.0}, {"loss": 3.0}])
    entry = {"step": 3, "loss": 1.0, "learning_rate": 0.1, "tokens": 64, "tokens_per_second": 1234.0}
    progress.add(entry | {"load": [8, 0, 4], "dropped": 7, "imbalance": 0.25, "held_out": {"loss": 1.5}})
    out.print(progress)
    for part in ("██▁", "load █▁▅", "dropped 7", "Imbalance Score 0.250", "1,234 tokens/s", "held out 1.5000"):
        assert part in out.file.getvalue()
