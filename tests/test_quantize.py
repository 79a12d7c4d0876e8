"""8-bit types against NumPy, and quantised folders against the checkpoints that they come from."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from checkpoints import edited, reference, reference_logits, saved, with_head
from test_generate import PROMPTS, continued
from test_hub import TOKENS, logits, with_tensors

import spmdpart
from spmdpart import Checkpoint, Generator
from spmdpart.cli import main
from spmdpart.hub import quantize as quantizing
from spmdpart.ir import walk
from spmdpart.runtime.files import read_arrays

RNG = np.random.default_rng(0)
TEXTS = [(RNG.integers(67, size=(4, 32)), np.ones((4, 32), bool)) for _ in range(4)]


@pytest.mark.parametrize("dtype", ["i8", "f8"])
def test_8_bit_tensors_are_moved_and_multiplied_exactly(dtype):
    model = spmdpart.compile(f"""
        mesh a = 2, b = 3
        input x: {dtype}[5, 7] on [a, b]
        input w: {dtype}[7, 4] on [b, _]
        input ids: i32[3]
        output product = x @ w
        output moved on [b, a] = concatenate([w.T, x[ids], where(x[:1] > 0.5 * ones([7]), x[1:2], 0)])
        output written on [a, b] = scatter(x, ids, w.T[:3])
    """)
    kind, ids = np.int8 if dtype == "i8" else ml_dtypes.float8_e4m3fn, [4, 0, 2]
    x, w = (RNG.integers(-128, 128, shape).astype(kind) for shape in [(5, 7), (7, 4)])
    found, written = model(x=x, w=w, ids=ids), x.copy()
    x, w, written[ids] = np.float32(x), np.float32(w), w.T[:3]
    wanted = {
        "product": x @ w,
        "moved": np.concatenate([w.T, x[ids], np.where(x[:1] > 0.5, x[1:2], 0)]),
        "written": written,
    }
    assert [str(port.type.dtype) for port in model.outputs.values()] == [
        "i32" if dtype == "i8" else "f32",
        dtype,
        dtype,
    ]
    for name, values in wanted.items():
        np.testing.assert_array_equal(np.asarray(found[name]).astype(np.float32), values.astype(np.float32))


def test_one_row_of_integers_has_an_exact_product_past_the_range_of_f32():
    model = spmdpart.compile('input x: i8[1, 4096]\nparam w: i8[9, 4096]\noutput y = einsum("bm,nm->bn", x, w)')
    x, w = (RNG.integers(100, 128, (rows, 4096), np.int8) for rows in (1, 9))
    assert "stored_einsum(" in model.emit()
    np.testing.assert_array_equal(model(x=x, w=w)["y"], np.int32(x) @ np.int32(w).T)


@pytest.mark.parametrize(
    "line, message",
    [
        ("x + x", "add cannot compute in i8"),
        ("sum(x)", "cannot compute in i8"),
        ("where(true, x, 300)", "300 does not fit"),
        ("arange(200, dtype=i8)", "199 does not fit"),
    ],
)
def test_arithmetic_in_8_bits_is_refused(line, message):
    with pytest.raises(spmdpart.Error, match=message):
        spmdpart.compile(f"input x: i8[4]\noutput y = {line}")


@pytest.mark.parametrize("dtype, error", [("i8", 1 / 254), ("f8", 1 / 16)])
@pytest.mark.parametrize("capacity", [None, 2048])
def test_quantised_tokens_reach_their_experts_in_half_the_bytes(dtype, error, capacity):
    text = f"""
        import quant
        mesh expert = 8
        const narrow = true
        input x: bf16[8, 512, 256] on [expert, _, _]
        input gates: f32[8, 512, 16] on [expert, _, _]
        param w: bf16[16, 256, 1] on [expert, _, _]
        routes = route_topk(gates, 1, capacity={str(capacity and 64).lower()})
        q = quant.dispatched(quant.quantize(x, {dtype}), routes)
        rows = split(q.values if narrow else dispatch(x, routes), 0, expert)
        y = einsum("egcm,emh->egch", cast(rows, f32), cast(w, f32)) * (q.scale if narrow else 1)
        output y on [expert, _, _] = combine(y, routes)
    """
    narrow, wide = (spmdpart.compile(text, consts={"narrow": flag}) for flag in (True, False))
    assert narrow.report()["bytes_per_device"] < 0.55 * wide.report()["bytes_per_device"]
    x, gates = RNG.normal(size=(8, 512, 256)).astype(ml_dtypes.bfloat16), RNG.random((8, 512, 16), np.float32)
    found = narrow(x=x, gates=gates, w=np.broadcast_to(np.eye(256, 1), (16, 256, 1)))["y"]
    np.testing.assert_allclose(found, np.float32(x[..., :1]), 0, error * np.float32(x).max() * 1.1)


def quantized(family, to, tmp_path_factory):
    if not (folder := tmp_path_factory.getbasetemp() / f"{family} {to}").exists():
        spmdpart.quantize(Checkpoint(saved(family, tmp_path_factory)), to, folder, TEXTS)
    return folder


def typical_error(found, wanted):
    """A median, since a token whose routing flips is far off."""
    return np.median(np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1))


@pytest.mark.parametrize(
    "family, to, error",
    [
        ("llama", "w8", 0.04),
        ("gpt_oss", "w8", 0.04),
        ("granitemoe", "w8a8", 0.06),
        ("deepseek_v3", "w8a8", 0.08),
        ("mixtral", "w4a8", 0.5),
    ],
)
def test_a_quantised_folder_is_near_its_source_and_the_same_on_a_mesh(family, to, error, tmp_path_factory):
    alone = logits(folder := quantized(family, to, tmp_path_factory))
    assert typical_error(alone, reference_logits(reference(family), TOKENS)) < error
    assert typical_error(logits(folder, mesh={"expert": 4, "model": 2}), alone) < 1e-5


def test_4_bit_experts_are_unpacked_only_where_they_have_rows(tmp_path_factory):
    model = spmdpart.load(saved("mixtral", tmp_path_factory), consts={"task": "generate", "S": 1, "quantized": "w4a8"})
    made = [x for node, _ in walk(model.compiled.final.nodes) for x in node.outputs if x.dtype == "i32"]
    assert max(x.type.size for x in made) < model.inputs["layer.mixture.wo"].type.size


def test_smoothing_saves_the_channels_beside_an_outlier(tmp_path, tmp_path_factory, monkeypatch):
    def with_outliers(weights):
        """The same function, with one channel of each normed input 300 times as large."""
        factors = np.where(np.arange(32) == 3, np.float32(300), 1)
        readers = ("q_proj", "k_proj", "v_proj", "w1", "w3", "gate.")
        norms = {name: x * factors for name, x in weights.items() if "layernorm" in name}
        return weights | norms | {name: x / factors for name, x in weights.items() if any(r in name for r in readers)}

    source = Checkpoint(with_tensors(edited(saved("mixtral", tmp_path_factory), tmp_path / "source"), with_outliers))
    spmdpart.quantize(source, "w8a8", tmp_path / "smooth", TEXTS)
    monkeypatch.setattr(quantizing, "smoothing_of", lambda weights, peaks, experts=1: 0 * peaks + 1)
    spmdpart.quantize(source, "w8a8", tmp_path / "rough", TEXTS)
    smooth, rough = (typical_error(logits(tmp_path / n), logits(source.folder)) for n in ("smooth", "rough"))
    assert smooth < 0.06 < rough / 5


def test_calibration_reads_on_until_every_expert_has_had_enough(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(quantizing, "CALIBRATION_TOKENS", 128)
    done = spmdpart.quantize(Checkpoint(saved("mixtral", tmp_path_factory)), "w8a8", tmp_path, TEXTS * 50)
    assert 128 < done.tokens < 200 * 128 and done.rare_experts == 0


@pytest.mark.parametrize("family, cache", [("llama", "i8"), ("llama", "f8"), ("deepseek_v3", "i8")])
def test_a_cache_of_8_bits_gives_nearly_the_same_tokens(family, cache, tmp_path_factory):
    folder = quantized(family, "w8" if family == "llama" else "w8a8", tmp_path_factory)
    prompts, mesh = RNG.integers(67, size=(32, 7)).tolist(), {"data": 2, "model": 3}
    exact, narrow = (
        Generator(Checkpoint(folder), 32, 7, 2, mesh=mesh, consts={"cache_dtype": c}) for c in ("f32", cache)
    )
    assert {p.type.dtype for p in narrow.decode.inputs.values() if p.name.endswith("keys")} == {cache}
    assert np.mean(np.equal(continued(narrow, prompts), continued(exact, prompts))) > 0.7


def test_a_quantised_folder_keeps_its_multi_token_head(tmp_path, tmp_path_factory):
    source, _ = with_head(saved("deepseek_v3", tmp_path_factory), tmp_path / "source")
    spmdpart.quantize(Checkpoint(source), "w8", tmp_path / "out")
    plain, ahead = (Generator(Checkpoint(tmp_path / "out"), 3, 7, 4, draft=draft) for draft in (None, "head"))
    assert continued(ahead, PROMPTS) == continued(plain, PROMPTS)


def test_every_command_reads_what_the_command_writes(tmp_path, tmp_path_factory, capsys):
    (text := tmp_path / "text.txt").write_text(" ".join(f"t{i * i % 67}" for i in range(1500)))
    source, out = edited(saved("mixtral", tmp_path_factory), tmp_path / "in", eos_token_id=0), tmp_path / "my [w8a8]"
    small = ["--set", "B=2,S=16"]
    for words in [
        ["quantize", source, "--to", "w8a8", "--data", text, "--out", out, *small],
        ["show", out, "--grad", "loss", "--mesh", "expert=2"],
        ["explain", out],
        ["plan", out, "--devices", 2, "--hardware", "h100"],
        ["check", out, "--mesh", "expert=2", *small],
        ["generate", out, "--prompt", "t1 t4", "--tokens", 3],
        ["train", out, "--data", text, "--out", tmp_path / "run", "--steps", 2, *small],
    ]:
        assert main(list(map(str, words))) == 0, capsys.readouterr().err
    assert "my [w8a8]" in capsys.readouterr().out


def test_a_failure_leaves_no_folder_and_replaces_none(tmp_path, tmp_path_factory):
    source = saved("llama", tmp_path_factory)
    broken = with_tensors(
        edited(source, tmp_path / "in"), lambda w: w | {"lm_head.weight": w["lm_head.weight"] * np.inf}
    )
    for checkpoint, to, out, message in [
        (broken, "w8", "out", "unembed.table has weights that are not finite"),
        (source, "w8a8", "out", "needs text to calibrate on"),
        (source, "w8", "in", "exists already"),
        (quantized("llama", "w8", tmp_path_factory), "w8", "out", "is quantised already"),
    ]:
        with pytest.raises(spmdpart.Error, match=message):
            spmdpart.quantize(Checkpoint(checkpoint), to, tmp_path / out)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_folder_that_is_cut_short_mismatched_or_too_new_is_named(tmp_path, tmp_path_factory):
    folder = quantized("llama", "w8", tmp_path_factory)
    written = json.loads((folder / "config.json").read_text())["quantization_config"]
    for change, message in [
        ({"version": 2}, r"config.json has format 2"),
        ({"to": "w8a8"}, r"has no tensor .*smoothing"),
    ]:
        with pytest.raises(spmdpart.Error, match=message):
            spmdpart.load(edited(folder, tmp_path, quantization_config=written | change)).init()
    shard = edited(folder, tmp_path) / "model-00001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(spmdpart.Error, match=r"cannot read .*model-00001"):
        spmdpart.load(tmp_path).init()


def test_a_folder_of_format_1_gives_the_logits_that_it_gave_when_it_was_written():
    folder = Path(__file__).parent / "data" / "quantized_format_1"
    assert typical_error(logits(folder), np.load(folder / "logits.npy")) < 1e-5


def test_decoding_with_8_bit_rows_moves_no_weights(tmp_path_factory):
    consts, mesh = {"task": "generate", "B": 2, "S": 1}, {"expert": 2, "model": 2}
    models = (
        spmdpart.load(saved("mixtral", tmp_path_factory), mesh=mesh, consts=consts | {"quantized": q})
        for q in ("no", "w8a8")
    )
    wide, narrow = (model.report()["bytes_per_device"] for model in models)
    assert narrow < 1.2 * wide


def test_a_folder_is_never_read_as_another_quantisation(tmp_path_factory):
    with pytest.raises(spmdpart.Error, match=r"config.json sets quantization_config.to to 'w8a8'"):
        spmdpart.load(quantized("granitemoe", "w8a8", tmp_path_factory), consts={"quantized": "w8"})


def test_a_program_of_your_own_keeps_a_param_that_the_checkpoint_lacks(tmp_path, tmp_path_factory):
    source, ending = Checkpoint(saved("llama", tmp_path_factory)), "param gain: f32[] = ones\nlogits = gain * "
    (program := tmp_path / "gain.spmd").write_text(source.program().read_text().replace("logits = ", ending))
    spmdpart.quantize(source, "w8", tmp_path / "out", program=program)
    assert typical_error(logits(tmp_path / "out", program=program), logits(source.folder)) < 0.04
    with pytest.raises(spmdpart.Error, match="run quantize with --data"):
        spmdpart.load(tmp_path / "out", consts={"task": "generate", "cache_dtype": "i8"})


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_commands_make_up_write_and_read_8_bit_tensors(tmp_path, suffix):
    first, second, *files = (tmp_path / name for name in ("a.spmd", "b.spmd", f"a{suffix}", f"b{suffix}"))
    first.write_text("input a: i8[4]\ninput b: f8[4]\noutput c = take(a, [0, 3])\noutput e = take(b, [1, 2])")
    second.write_text("param c: i8[2]\nparam e: f8[2]\noutput y = c * ones([2]) + e")
    for words in [["run", first, "--out", files[0]], ["run", second, "--weights", files[0], "--out", files[1]]]:
        assert main(list(map(str, words))) == 0
    written = read_arrays(files[0])
    np.testing.assert_array_equal(read_arrays(files[1])["y"], written["c"] + written["e"])


def test_devices_never_meet_in_different_exchanges():
    """Converting f8 keeps some devices busy inside one conditional, while others would go on to the next."""
    model = spmdpart.compile("""
        import quant
        mesh expert = 8
        input x: f32[8, 512, 256] on [expert, _, _]
        input gates: f32[8, 512, 16] on [expert, _, _]
        routes = route_topk(gates, 1)
        q = quant.dispatched(quant.quantize(x, f8), routes)
        output y on [expert, _, _] = combine(cast(split(q.values, 0, expert), f32) * q.scale, routes)
    """)
    values = model.place({"x": np.full((8, 512, 256), 3), "gates": RNG.random((8, 512, 16))})
    assert "fence(" in model.emit()
    for _ in range(10):
        np.testing.assert_allclose(model(**values)["y"], 3, 1e-6)
