"""Commands that meet too much work, a damaged file or Ctrl-C end quickly, and with no traceback."""

import io
import os
import signal
import zipfile
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest
from safetensors.numpy import save_file
from terminal import command, saved
from training_support import problem, spawn

import spmdpart
from spmdpart.base.files import replacing
from spmdpart.cli import main

DOUBLE = "input x: f32[2, 3]\noutput y = 2 * x"
LARGE_ACTIVATIONS = """
input x: f32[2, 6]
param w: f32[2 ** 22]
output loss = mean(sort(w[:, none] * w) * sum(x))
"""
GSHARD_600B = "E=2048,L=36,M=1024,H=8192,heads=16,head_size=128,source_V=64000,V=32000"


@pytest.mark.parametrize("name", ["run", "check", "train"])
def test_activations_that_cannot_fit_are_refused(tmp_path, name):
    _, program, *data = problem(tmp_path, LARGE_ACTIVATIONS)
    result = command(name, program, *([*data, "--out", tmp_path / "run"] if name == "train" else []))
    assert result.status == 2 and "a step is predicted to take at least" in result.words


def test_a_600b_model_is_refused():
    result = command("run", "gshard", "--set", GSHARD_600B)
    assert result.status == 2 and "TiB on this machine" in result.words


def test_a_search_does_not_list_millions_of_meshes(tmp_path):
    axes = ", ".join(f"{axis} = 1" for axis in "abcdefgh")
    program = saved(tmp_path, f"mesh {axes}\ninput x: f32[]\noutput y = 2 * x")
    assert spmdpart.find_plans(program, 720_720, hardware="h100")["plans"]


@pytest.mark.parametrize(
    "wrong",
    [
        {"path": None},
        {"devices": 8.0},
        {"grad": ["y"]},
        {"consts": 3},
        {"sweep": {"B": 4}},
        {"sweep": [4]},
        {"mush": 1},
    ],
    ids=str,
)
def test_an_argument_of_the_wrong_kind_is_an_error(wrong):
    with pytest.raises(spmdpart.Error):
        spmdpart.find_plans(**{"path": "mlp", "devices": 8, "hardware": "h100"} | wrong)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "<i8"])
def test_an_array_of_another_width_or_order_is_converted(tmp_path, dtype):
    x = np.asfortranarray(np.arange(6, dtype=dtype).reshape(2, 3))
    np.save(tmp_path / "my x.npy", x)
    command("run", saved(tmp_path, DOUBLE), "--input", f"x={tmp_path / 'my x.npy'}", "--out", tmp_path / "my y.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "my y.npz")["y"], 2 * x)


def test_a_damaged_array_file_is_named(tmp_path):
    x, program = np.zeros((2, 3), np.float32), saved(tmp_path, DOUBLE)
    np.savez_compressed(tmp_path / "whole.npz", x=x)
    save_file({"x": x}, tmp_path / "whole.safetensors")
    with zipfile.ZipFile(tmp_path / "text.npz", "w") as archive:
        archive.writestr("x", "not an array")
    contents = {
        "short.npy": npy(x)[:-4],
        "header.npy": npy(x).replace(b"}", b"("),
        "shape.npy": npy(x.T),
        "short.npz": (tmp_path / "whole.npz").read_bytes()[:-30],
        "text.npz": (tmp_path / "text.npz").read_bytes(),
        "short.safetensors": (tmp_path / "whole.safetensors").read_bytes()[:-4],
        "eight bits.safetensors": (tmp_path / "whole.safetensors").read_bytes().replace(b"F32", b"F8_"),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        result = command("run", program, "--input", f"x={tmp_path / name}")
        assert result.status == 2 and name in result.err, name


@pytest.mark.parametrize("name", ["y.npy", "nowhere/y.safetensors", "folder.npz", "folder.safetensors"])
def test_an_output_that_cannot_be_written_is_named(tmp_path, name):
    if name.startswith("folder"):
        (tmp_path / name).mkdir()
    result = command("run", saved(tmp_path, DOUBLE), "--out", tmp_path / name)
    assert result.status == 2 and f"cannot write {tmp_path / name}" in result.err
    assert not list(tmp_path.glob(".*"))


def test_a_name_that_would_spoil_a_safetensors_file_is_refused(tmp_path):
    result = command("run", saved(tmp_path, "output __metadata__ = 1"), "--out", tmp_path / "y.safetensors")
    assert result.status == 2 and "reserves the name" in result.err


def test_a_full_disk_behind_standard_output_gets_a_message(capsys):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(28, "No space left on device")

    with redirect_stdout(Full()):
        assert main(["compile", "mlp"]) == 2
    assert "No space left" in capsys.readouterr().err


def test_closed_streams_do_no_harm():
    with redirect_stdout(None), redirect_stderr(None):
        assert main(["compile", "mlp"]) == 0


def test_ctrl_c_ends_a_command_at_once(tmp_path):
    os.mkfifo(tmp_path / "x.npy")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on SIG_IGN
    process = spawn("run", saved(tmp_path, DOUBLE), "--input", f"x={tmp_path / 'x.npy'}")
    signal.signal(signal.SIGINT, previous)
    with process, (tmp_path / "x.npy").open("wb"):  # which waits until the command reads it
        process.send_signal(signal.SIGINT)
        assert process.communicate() == ("", "") and process.returncode == -signal.SIGINT


def test_ctrl_c_during_a_write_leaves_no_file(tmp_path):
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "out") as scratch:
            scratch.write_text("half")
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not list(tmp_path.iterdir())


def test_a_terminal_sees_how_far_a_search_has_come(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    with redirect_stderr(Terminal()) as err:
        assert main(["plan", "mlp", "--devices", "2", "--hardware", "h100"]) == 0
    assert "searching: mesh 2 (data = " in err.getvalue()
