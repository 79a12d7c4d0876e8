"""What can happen to a run's folder: damage, a full disk, another program's files, overwriting, and URLs."""

import errno
import json
import os
import resource
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from etils.epath import gpath, register
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from terminal import command as run
from training_support import log, losses, problem, saved_steps, spawn, train

from spmdpart.train import folder as folders
from spmdpart.train import log as logs
from spmdpart.train.checkpoints import Checkpoints
from spmdpart.train.checksums import checksums
from spmdpart.train.folder import RunFolder

PROGRAM = "input x: f32[4, 6]\nparam w: f32[6, 200]\noutput loss = mean((x @ w) ** 2)"


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    return [*problem(tmp_path_factory.mktemp("problem"), PROGRAM), "--steps", "4", "--held-out", "0"]


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train(command, out, "--save-every", 2, "--export", out / "w.npz")
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def exported(command, out, file, *options):
    status = train(command, out, "--resume", "--stop-after", 0, "--export", file, *options)
    return None if status else np.load(file)["w"]


@pytest.mark.parametrize("options", [["--resume"], []])
def test_untrained_weights_never_replace_an_export(command, out, tmp_path, options):
    before = contents(tmp_path)
    assert train(command, tmp_path / "rnu", *options, "--stop-after", 0, "--export", out / "w.npz") == 2
    assert contents(tmp_path) == before


@pytest.mark.parametrize("option", [[], ["--resume"], ["--overwrite"]])
@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("log.jsonl", '{"step": 1, "loss": 3.5}\n'),
        ("log.jsonl", "started"),
        ("checkpoints/100/default/_METADATA", "{}"),
        ("checkpoints/best.pt", "weights"),
    ],
)
def test_another_programs_folder_is_left_alone(command, tmp_path, capsys, file, text, option):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(text)
    before = contents(tmp_path)
    assert train(command, tmp_path, *option) == 2 and "spmdpart did not write" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_damaged_line_of_the_log_costs_no_other(command, out):
    first, *rest = (out / "log.jsonl").read_bytes().splitlines(keepends=True)
    (out / "log.jsonl").write_bytes(damaged := b"".join([bytes(9), first[9:], *rest]))
    assert train(command, out, "--resume") == 0 and (out / "log.jsonl").read_bytes() == damaged


def test_overwriting_keeps_the_old_run_until_the_new_one_has_a_checkpoint(command, out, capsys):
    (out / "checkpoints" / "notes.txt").write_text("mine")
    before = contents(out)
    assert train(command, out, "--overwrite", "--weights", out, "--lr", 1e9, "--weight-decay", 1e9) == 1
    assert "was in the folder is kept" in capsys.readouterr().err and contents(out) == before
    assert train(command, out, "--overwrite", "--weights", out, "--steps", 3) == 0
    assert saved_steps(out) == [3] and len(log(out)) == 3 and (out / "checkpoints" / "notes.txt").exists()
    assert sorted(os.listdir(out)) == ["checkpoints", "log.jsonl", "w.npz"]


def test_at_every_moment_of_overwriting_the_folder_holds_the_old_run_or_the_new(command, out, tmp_path, monkeypatch):
    """A copy of the folder, taken before and after each change to it, is what a kill would leave."""
    moments = {}

    def copy():
        if (key := str(sorted(contents(out).items()))) not in moments:
            moments[key] = shutil.copytree(out, tmp_path / str(len(moments)))

    def watched(method):
        def call(self, *args, **options):
            result = method(self, *args, **options)
            if isinstance(self, Checkpoints):
                self.wait()
            if isinstance(self, Checkpoints | logs.Log) or self.name in ("2", "4", "whole", "log.jsonl"):
                copy()
            return result

        return call

    old = (losses(out), np.load(out / "w.npz")["w"])
    with monkeypatch.context() as patch:
        changes = [(gpath.PosixGPath, name) for name in ("rmtree", "unlink", "write_text")]
        for owner, name in [*changes, (Checkpoints, "save"), (logs.Log, "publish")]:
            patch.setattr(owner, name, watched(getattr(owner, name)))
        assert train(command, out, "--overwrite", "--seed", 1, "--export", tmp_path / "new.npz") == 0
    new, seen = (losses(out), np.load(tmp_path / "new.npz")["w"]), []
    for moment in moments.values():
        weights = exported(command, moment, tmp_path / "w.npz", "--allow-changes")
        (is_new,) = (i for i, r in enumerate([old, new]) if losses(moment) == r[0] and np.array_equal(weights, r[1]))
        seen.append(is_new)
        assert saved_steps(moment) == [[2, 4], [4]][is_new] and len(os.listdir(moment)) == 3
    assert seen == sorted(seen) and seen.count(0) >= 2 and seen.count(1) >= 5


def test_a_run_that_was_killed_in_the_spare_can_be_read_and_overwritten(command, out, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "settle", lambda *_: None)
        train(command, out, "--overwrite", "--seed", 1, "--export", tmp_path / "new.npz")
    assert train(command, tmp_path / "copy", "--weights", out, "--stop-after", 0, "--export", tmp_path / "w.npz") == 0
    np.testing.assert_array_equal(np.load(tmp_path / "w.npz")["w"], np.load(tmp_path / "new.npz")["w"])
    assert train(command, out, "--overwrite", "--steps", 3) == 0
    assert saved_steps(out) == [3] and len(log(out)) == 3 and len(os.listdir(out)) == 3


def test_a_checksum_is_the_same_on_every_mesh_and_in_every_version():
    def reference(x):
        total = 0
        for index, word in enumerate(x.view(f"u{x.itemsize}").ravel().tolist(), 1):
            word = (word + index * 0x9E3779B9) % 2**32
            for factor in (0x85EBCA6B, 0xC2B2AE35):
                word = (word ^ word >> 16) * factor % 2**32
            total += word ^ word >> 16
        return total % 2**32

    x, mesh = np.random.RandomState(0).randn(8, 4) * 9, Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
    arrays = {str(type): x.astype(type) for type in (np.float32, jnp.bfloat16, np.int32)} | {"bool": x > 0}
    for spec in [(), ("a", "b"), (("b", "a"),)]:
        placed = jax.device_put(arrays, NamedSharding(mesh, PartitionSpec(*spec)))
        assert checksums(placed) == {name: reference(array) for name, array in arrays.items()}


def test_damage_to_any_file_of_a_checkpoint_is_an_error_or_changes_nothing(command, out, tmp_path, capsys):
    wanted, errors = np.load(out / "w.npz")["w"], ""
    for file in sorted(path for path in (out / "checkpoints" / "4").rglob("*") if path.is_file()):
        whole = file.read_bytes()
        # Arrays lie in a data file in no fixed order, so one place could miss the weights.
        for start in range(500, len(whole), 1000) if len(whole) > 4000 else [len(whole) // 2]:
            file.write_bytes(whole[:start] + bytes(64) + whole[start + 64 :])
            if (weights := exported(command, out, tmp_path / "w.npz")) is None:
                errors += (error := capsys.readouterr().err)
                assert error.startswith("error: cannot read") and "Traceback" not in error
            else:
                np.testing.assert_array_equal(weights, wanted)
        file.write_bytes(whole)
    assert "does not match its checksum" in errors


@pytest.mark.parametrize("edit", [{"position": 12}, {"format": 1}])
def test_damage_that_leaves_the_record_readable_is_found(command, out, capsys, edit):
    file = out / "checkpoints" / "4" / "record" / "metadata"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    assert train(command, out, "--resume") == 2 and "record does not match its checksum" in capsys.readouterr().err
    (out / "checkpoints" / "4").rename(out / "checkpoints" / "4.damaged")
    assert train(command, out, "--resume") == 0 and saved_steps(out) == [2, 4]


def test_a_write_that_fails_is_a_plain_error_and_loses_nothing(command, out):
    """A limit on the size of files stands in for a disk that fills up."""
    before = contents(out / "checkpoints" / "4")
    with spawn(*command, "--out", out, "--resume", "--allow-changes", "--steps", 6, "--keep", 1) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4000, 4000))
        error = process.communicate()[1]
    assert process.returncode == 2 and os.strerror(errno.EFBIG) in error and "Traceback" not in error
    assert contents(out / "checkpoints" / "4") == before


def test_a_disk_without_room_is_found_before_the_first_step_but_can_be_exported_from(command, out, monkeypatch, capsys):
    usage = shutil.disk_usage(out)._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert train(command, out / "new") == 2 and "cannot take a checkpoint" in capsys.readouterr().err
    assert not log(out / "new") and exported(command, out, out / "again.npz") is not None


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A kind of URL whose files lie in a local folder. As in a real bucket, nothing can be appended to them."""
    (root := tmp_path / "bucket").mkdir()
    monkeypatch.setitem(register._URI_PREFIXES_TO_CLS, "local://", lambda url: epath.Path(root / url[8:]))
    for module in (folders, logs):
        monkeypatch.setattr(module, "is_url", lambda name: name.startswith(str(root)))
    monkeypatch.setattr(logs, "open", None, raising=False)
    monkeypatch.setattr(folders, "fcntl", None)
    monkeypatch.chdir(tmp_path)
    return root


def test_a_run_at_a_url_is_saved_resumed_read_and_overwritten(command, finished, bucket, tmp_path):
    assert train(command, "local://run", "--stop-after", 2) == 0 and train(command, "local://run") == 2
    assert train(command, "local://run", "--resume") == 0
    assert losses(bucket / "run") == losses(finished) and os.listdir(tmp_path) == ["bucket"]
    assert run("run", command[1], "--weights", "local://run").status == 0
    assert train(command, "local://run", "--overwrite", "--steps", 3) == 0
    assert saved_steps(bucket / "run") == [3] and len(log(bucket / "run")) == 3


def test_a_url_that_orbax_cannot_write_to_is_found_before_the_first_step(command, bucket, monkeypatch, capsys):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "no right to write")

    monkeypatch.setattr("tensorstore.open", lambda *args, **options: refuse())
    assert train(command, "local://run") == 2 and "no right to write" in capsys.readouterr().err
    assert not log(bucket / "run")
