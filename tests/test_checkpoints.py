"""Stopping a run in every way, and going on with the same losses on another mesh."""

import json
import shutil
import signal
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from training_support import PROGRAM, log, losses, problem, saved_steps, spawn, train

from spmdpart.base.spans import Source
from spmdpart.grammar.digest import digest
from spmdpart.train.folder import RunFolder

STEPS = 30
OTHER_MESH = ("--mesh", "data=1,model=3")
# Step 3 of `problem` with --steps 30. Every later release must go on from it, so never write it again.
FORMAT_1 = Path(__file__).parent / "data" / "run_format_1"


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    return [*problem(tmp_path_factory.mktemp("problem")), "--steps", str(STEPS)]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    train(command, out, "--save-every", 10)
    return out


def assert_resumes(command, out, unbroken):
    assert train(command, out, "--resume", *OTHER_MESH) == 0
    assert [entry["step"] for entry in log(out)] == list(range(1, STEPS + 1))
    np.testing.assert_allclose(losses(out), losses(unbroken), rtol=1e-4)


def is_saving(out):
    return any((out / "checkpoints").glob("*tmp*"))


MOMENTS = {
    "during the first save": is_saving,
    "as a checkpoint appears": lambda out: (out / "checkpoints" / "4").exists(),
    "while tensors are written": lambda out: any(out.glob("checkpoints/[6-9]*tmp*/tensors*/ocdbt*/d/*")),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_killed_run_resumes_on_another_mesh(command, unbroken, tmp_path, moment):
    with spawn(*command, "--out", tmp_path, "--save-every", 1, "--keep", 1) as process:
        while process.poll() is None:
            try:
                if MOMENTS[moment](tmp_path):
                    process.kill()
            except FileNotFoundError:  # a folder was renamed while it was listed
                continue
            time.sleep(0.002)
    assert process.returncode == -signal.SIGKILL
    assert_resumes(command, tmp_path, unbroken)
    assert not is_saving(tmp_path)


def test_a_torn_log_and_a_half_deleted_old_checkpoint_do_no_harm(command, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints" / "30")
    shutil.rmtree(tmp_path / "checkpoints" / "10" / "record")
    (tmp_path / "checkpoints" / "10" / "_CHECKPOINT_METADATA").unlink()
    lines = (tmp_path / "log.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "log.jsonl").write_text("".join(lines[:20]) + lines[20][:25])
    assert_resumes(command, tmp_path, unbroken)


def test_ctrl_c_saves_before_it_exits(command, unbroken, tmp_path, monkeypatch):
    append = RunFolder.append

    def append_and_interrupt(folder, entry):
        append(folder, entry)
        if entry["step"] == 7:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "append", append_and_interrupt)
        assert train(command, tmp_path) == 130
    assert saved_steps(tmp_path) == [8]
    assert_resumes(command, tmp_path, unbroken)


def test_adafactor_resumes_on_another_mesh(tmp_path):
    program = "mesh data = 2, model = 4\ninput x: f32[2, 6]\nparam w: f32[130, 131] on [data, model]\n"
    command = problem(tmp_path, program + "output loss = mean((w - mean(x)) ** 2)")
    command += ["--steps", "6", "--optimizer", "adafactor", "--held-out", "0", "--save-every", "3"]
    train(command, tmp_path / "run")
    wanted = losses(tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "6")
    assert train(command, tmp_path / "run", "--resume", *OTHER_MESH) == 0
    np.testing.assert_allclose(losses(tmp_path / "run"), wanted, rtol=1e-5)


def test_master_weights_are_resumed_and_serve_a_wider_program_while_an_export_has_the_programs_type(tmp_path):
    program = "mesh model = 2\nconst T = bf16\ninput x: f32[2, 6]\nparam w: T[3] on [model] = ones\n"
    command = [*problem(tmp_path, program + "output loss = sum(cast(w, f32)) + sum(x)"), "--phase", "6:1e-4:1e-4"]
    del command[4:6]  # the rate
    out, file = tmp_path / "run", tmp_path / "w.safetensors"
    assert train(command, out, "--stop-after", 3) == 0
    assert train(command, out, "--resume", "--mesh", "model=4", "--export", file) == 0
    assert load_file(file)["w"].dtype == jnp.bfloat16 and (load_file(file)["w"] == 1).all()
    wider = "--set", "T=f32", "--weights", out, "--stop-after", 0, "--export", tmp_path / "wide.npz"
    assert train(command, tmp_path / "wide", *wider) == 0
    np.testing.assert_allclose(np.load(tmp_path / "wide.npz")["w"], 1 - 6e-4, rtol=1e-6)


def test_a_checkpoint_of_format_1_still_resumes(command, unbroken, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    assert_resumes(command, tmp_path, unbroken)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--seed", 1], "--seed was 0, and is now 1"),
        (["--set", "B=4"], "the batch size was 8, and is now 4"),
        (["--set", "H=12", "--allow-changes"], "wi is f32[6, 12] in the program, but f32[6, 10]"),
        (["--optimizer", "adafactor", "--allow-changes"], "has the state of adamw"),
    ],
    ids=["seed", "batch", "shape", "optimizer"],
)
def test_resuming_with_other_settings_is_refused(command, unbroken, capsys, options, message):
    assert train(command, unbroken, "--resume", *options) == 2
    assert message in capsys.readouterr().err and len(log(unbroken)) == STEPS


def test_resuming_notices_an_edit_to_the_program_but_not_to_its_comments_or_layouts(unbroken, tmp_path, capsys):
    out = shutil.copytree(unbroken, tmp_path / "run")
    restyled = PROGRAM.replace("model = 4", "model=3  # fewer").replace("on [data, model]", "")
    assert train(problem(tmp_path, restyled), out, "--resume", "--steps", STEPS) == 0
    assert train(problem(tmp_path, PROGRAM.replace("tanh", "relu")), out, "--resume", "--steps", STEPS) == 2
    assert "has been edited" in capsys.readouterr().err


def test_the_programs_digest_covers_its_imports(tmp_path):
    digests = set()
    for rate in (1, 2):
        (tmp_path / "sizes.spmd").write_text(f"if false {{ import sizes }}\nconst rate = {rate}")
        digests.add(digest(Source("main.spmd", "import sizes\noutput y = sizes.rate"), tmp_path))
    assert len(digests) == 2


def test_a_finished_run_can_be_extended_on_request(command, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    assert train(command, tmp_path, "--resume", "--allow-changes", "--steps", 32, "--held-out", 0) == 0
    assert saved_steps(tmp_path) == [20, 30, 32]


def test_a_damaged_or_newer_checkpoint_is_named(command, tmp_path, capsys):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("checkpoints/3/tensors/**/d/*"):
        file.write_bytes(file.read_bytes()[:20])
    assert train(command, tmp_path, "--resume") == 2 and "cannot read" in capsys.readouterr().err
    record = tmp_path / "checkpoints" / "3" / "record" / "metadata"
    record.write_text(json.dumps({"format": 3}))
    assert train(command, tmp_path, "--resume") == 2 and "has the format 3" in capsys.readouterr().err
