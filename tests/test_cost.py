"""Hardware profiles, predicted time and memory, and recomputation under a memory limit."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from support import assert_close, kinds, sample

import spmdpart
from spmdpart.compiler.compile import compile
from spmdpart.compiler.decisions import Decisions
from spmdpart.ir.groups import Group, Part
from spmdpart.ir.layout import Mesh
from spmdpart.ir.op import Transfer
from spmdpart.machine import node_times
from spmdpart.machine.profile import bundled_profiles, load_hardware
from spmdpart.passes.layout.objective import TimeObjective
from spmdpart.runtime.calibration import calibrate

PROFILE = """
memory = "1GiB"
memory_bandwidth = 1e11
[flops]
f32 = 1e12
[[levels]]
name = "fast"
devices = 4
bandwidth = 1e10
latency = 0
[[levels]]
name = "slow"
bandwidth = 1e9
latency = 0
"""
MESH = Mesh(("outer", "inner"), (2, 4))

LAYERS = """
mesh data = 2
input x: f32[512, 32] on [data, _]
h = x
repeat layer in 8 {
    param wi: f32[32, 128] on [_, _]
    param wo: f32[128, 32] on [_, _]
    h = h + tanh(h @ wi / 8) @ wo / 16
}
output loss = mean(h * h)
"""


@pytest.fixture
def hardware(tmp_path):
    (tmp_path / "mine.toml").write_text(PROFILE)
    return load_hardware(tmp_path / "mine.toml")


def peak(model):
    return model.report()["predicted"]["memory"]["peak"]


def xla_peak(model):
    stats = model.lower().compile().memory_analysis()
    return stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes


@pytest.mark.parametrize("name", bundled_profiles())
def test_every_figure_of_a_bundled_profile_has_a_source_or_is_marked_as_assumed(name):
    assert load_hardware(name).levels
    for line in bundled_profiles()[name].read_text().splitlines():
        if "=" in line and not line.startswith(("#", "name", "kernels", "cpu")):
            assert "# [" in line or "# assumed" in line, line


def test_a_profile_can_have_crlf_and_a_byte_order_mark(tmp_path, hardware):
    (tmp_path / "my profile.toml").write_bytes(b"\xef\xbb\xbf" + PROFILE.replace("\n", "\r\n").encode())
    assert load_hardware(tmp_path / "my profile.toml").levels == hardware.levels


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("memory_bandwidth", "memory_bandwith", "did you mean memory_bandwidth"),
        ("f32 = 1e12", "bf16 = 1e12", "flops needs a value for f32"),
        ("1e10", "0", "bandwidth must be a finite number"),
        ("1e10", "nan", "bandwidth must be a finite number"),
        ("devices = 4", "devices = 4.5", "devices must be a positive integer"),
        ("devices = 4", "", "more devices than the one before"),
        ('"1GiB"', '"lots"', "is not a size"),
        ("[flops]", "[flops", "cannot read the profile"),
    ],
)
def test_a_bad_profile_is_refused_with_its_file_and_the_cause(tmp_path, old, new, message):
    (tmp_path / "bad.toml").write_text(PROFILE.replace(old, new))
    with pytest.raises(spmdpart.Error, match=message) as caught:
        load_hardware(tmp_path / "bad.toml")
    assert "bad.toml" in caught.value.message


@pytest.mark.parametrize(
    "options", [{"hardware": "h10"}, {"hardware": 3}, {"memory": 0}, {"memory": "a"}, {"optimizer_state": -1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(spmdpart.Error):
        spmdpart.load("mlp", **options)


@pytest.mark.parametrize(
    "kind, axes, fast, slow",
    [
        ("AllGather", ("inner",), 700, 0),
        ("AllGather", ("outer",), 0, 700),
        ("AllGather", ("outer", "inner"), 600, 100),  # one tile crosses over, and then three pairs go round
        ("AllToAll", ("outer", "inner"), 300, 400),  # three peers are near, and four are far
        ("CollectivePermute", ("outer", "inner"), 0, 700),
    ],
)
def test_bytes_divide_among_the_levels(hardware, kind, axes, fast, slow):
    transfer = Transfer(kind, Group.over(MESH, axes), 700)
    crossed = {crossing.level.name: crossing.bytes for crossing in hardware.crossings(transfer)}
    assert [crossed.get("fast", 0), crossed.get("slow", 0)] == pytest.approx([fast, slow])
    together = max if kind == "AllToAll" else sum
    assert hardware.seconds(transfer) == pytest.approx(together([fast / 1e10, slow / 1e9]))


def test_a_part_of_an_axis_can_stay_on_the_fast_level(hardware):
    group = Group(Mesh(("all",), (8,)), (Part("all", 1, 4),))
    assert [crossing.level.name for crossing in hardware.crossings(Transfer("AllGather", group, 1))] == ["fast"]


def test_time_is_each_trips_roofline_plus_its_traffic(hardware):
    program = """
        mesh model = 2
        input x: f32[512, 512] on [_, _]
        h = x
        repeat layer in 3 {
            param wi: f32[512, 1024] on [_, model]
            param wo: f32[1024, 512] on [model, _]
            h = shard(shard(h @ wi, [_, model]) @ wo, [_, _])
        }
        output y on [_, _] = h
    """
    report = spmdpart.compile(program, hardware=hardware).report()
    flops, received = 3 * 2 * 2 * 512**3, 3 * 4 * 512**2
    assert (report["flops_per_device"], report["bytes_by_level"]) == (flops, {"fast": received})
    seconds = report["predicted"]["seconds"]
    assert seconds["compute"] == pytest.approx(flops / 1e12, rel=0.1)
    assert seconds["exposed"] + seconds["hidden"] == pytest.approx(received / 1e10)
    assert json.loads(json.dumps(report)) == report


def test_a_collective_does_not_hide_behind_a_loop_that_uses_the_network_too():
    timing = spmdpart.compile(
        """
        mesh d = 8
        input a: f32[16384, 12288] on [d, _]
        input h: f32[8192, 1024] on [d, _]
        repeat i in 8 { h = shard(tanh(shard(tanh(h), [_, d])), [d, _]) }
        output y on [d, _] = h
        output z on [_, d] = a
        """,
        hardware="h100",
    ).compiled.timing
    assert 0 < timing.hidden <= timing.compute
    assert timing.total >= timing.communication


def test_with_hardware_a_small_matmul_is_repeated_rather_than_reduced(hardware):
    program = """
        mesh d = 8
        input x: f32[256, 8] on [_, _]
        param w: f32[8, 256] on [d, _]
        output y on [_, _] = x @ w
    """
    model = spmdpart.compile(program, hardware=hardware)
    assert kinds(model) == ["AllGather"]
    values = sample(model)
    assert_close(model(**values), {"y": values["x"] @ values["w"]})


def test_memory_is_divided_into_weights_optimizer_state_and_the_rest():
    memory = spmdpart.compile(LAYERS, grad="loss").report()["predicted"]["memory"]
    weights = 8 * 2 * 32 * 128 * 4
    assert (memory["weights"], memory["optimizer"], memory["gradients"]) == (weights, 2 * weights, weights)
    assert memory["peak"] == 4 * weights + memory["activations"]
    assert memory["largest"][0]["bytes"] == 8 * 256 * 128 * 4  # the stack of hidden layers


@pytest.mark.parametrize("grad", [None, "loss"])
def test_predicted_memory_is_near_xlas(grad):
    model = spmdpart.compile(LAYERS, grad=grad, optimizer_state=0)
    assert peak(model) == pytest.approx(xla_peak(model), rel=0.2)


def test_nothing_is_recomputed_while_the_step_fits():
    remat = spmdpart.compile(LAYERS, grad="loss", memory="1GiB").report()["predicted"]["remat"]
    assert (remat["chosen"], remat["flops"]) == ([], 0)


def test_a_loop_is_recomputed_to_fit_the_limit():
    plain = spmdpart.compile(LAYERS, grad="loss")
    model = spmdpart.compile(LAYERS, grad="loss", memory=peak(plain) - 1)
    remat = model.report()["predicted"]["remat"]
    assert [(chosen["kind"], chosen["line"]) for chosen in remat["chosen"]] == [("repeat", 5)]
    assert remat["flops"] == model.report()["flops_per_device"] - plain.report()["flops_per_device"] > 0
    assert xla_peak(model) < 0.7 * xla_peak(plain)

    def loss(wi, wo, h):
        for layer in range(8):
            h = h + jnp.tanh(h @ wi[layer] / 8) @ wo[layer] / 16
        return jnp.mean(h * h)

    values = sample(model)
    wanted = jax.jit(jax.grad(loss, (0, 1)))(values["layer.wi"], values["layer.wo"], values["x"])
    assert_close(model(**values), dict(zip(["grad:layer.wi", "grad:layer.wo"], wanted)))


def test_a_tighter_limit_recomputes_more_of_straight_line_code():
    program = """
        input x: f32[1024, 16]
        param w: f32[16, 16]
        h = x
        for i in range(25) { h = tanh(h @ w / 4) }
        output loss = sum(h * h)
    """
    full = peak(spmdpart.compile(program, grad="loss"))
    loose, tight = (spmdpart.compile(program, grad="loss", memory=int(share * full)) for share in (0.95, 0.6))
    assert 0 < loose.report()["predicted"]["remat"]["flops"] < tight.report()["predicted"]["remat"]["flops"]

    def loss(w, h):
        for _ in range(25):
            h = jnp.tanh(h @ w / 4)
        return jnp.sum(h * h)

    values = sample(tight)
    assert_close(tight(**values), {"grad:w": jax.jit(jax.grad(loss))(values["w"], values["x"])}, 1e-3)


def test_a_limit_that_cannot_be_met_names_what_is_too_large():
    with pytest.raises(spmdpart.Error, match=r"(?s)limit is 1 KiB.*the largest are .*optimizer:layer\.w"):
        spmdpart.compile(LAYERS, grad="loss", memory="1KiB")


def test_a_calibration_is_a_profile(tmp_path):
    (tmp_path / "local.toml").write_text(calibrate(2))
    assert load_hardware(tmp_path / "local.toml").cpu


def test_state_that_is_updated_in_place_is_counted_once():
    text = "state c: f32[512, 512]\ninput row: f32[1, 512]\ninput i: i32[]\nc = dynamic_update_slice(c, row, i, 0)"
    assert spmdpart.compile(text).report()["predicted"]["memory"]["peak"] < 1.01 * 512 * 512 * 4


def test_the_planner_pays_for_reading_an_experts_weights_in_each_block_of_rows():
    consts = {"L": 1, "M": 5120, "E": 64, "H": 1344, "S": 2048, "B": 16, "dtype": "bf16"}
    model = spmdpart.load(
        "pangu", mesh={"data": 2, "expert": 2, "model": 4}, consts=consts, grad="loss", hardware="h100"
    )
    for_bytes, for_time = (compile(model.program, model.target, Decisions(minimises_time=x)) for x in (False, True))
    assert for_time.timing.total < for_bytes.timing.total


LAYER = """
const T = 8192, E = 8, M = 4096, H = 14336, dtype = bf16
input x: dtype[T, M]
input choices: i32[T, 2]
param w: dtype[E, M, H]
routes = route(choices, 0.5, count=E)
output y = combine(einsum("ecm,emh->ech", dispatch(x, routes), w), routes)
"""


def matmul_seconds(hardware, text=LAYER, **consts):
    times = node_times(spmdpart.compile(text, consts=consts, hardware=hardware).compiled.final, hardware)
    return sum(timing.compute for node, timing in times.items() if node.flops)


def at_peak():
    return replace(load_hardware("h100"), op_latency=0, sustained=1, half_rate_size=0)


def test_a_thin_matmul_reaches_less_of_the_peak_rate():
    def rate(rows, inner, columns):
        text = f"input x: bf16[{rows}, {inner}]\nparam w: bf16[{inner}, {columns}]\noutput y = x @ w"
        return 2 * rows * inner * columns / matmul_seconds(hardware, text) / 989e12

    hardware = replace(at_peak(), sustained=0.8, half_rate_size=512, memory_bandwidth=1e18)
    assert rate(2**17, 2**13, 2**17) == pytest.approx(0.75, rel=0.02)
    assert rate(2**17, 512, 2**17) == rate(512, 2**17, 2**17) == pytest.approx(0.4, rel=0.02)


def test_experts_are_priced_as_the_matmuls_that_run():
    h100 = at_peak()
    row, weights = 2 * 4096 * 14336 / 989e12, 2 * 4096 * 14336 / 3.35e12
    assert matmul_seconds(h100) == pytest.approx((16384 + 8 * 64) * row)  # each expert's last tile is half empty
    assert matmul_seconds(h100, T=1, E=64) == pytest.approx(2 * weights, rel=0.05)  # only two experts are read
    plain = replace(h100, kernels="xla")
    assert matmul_seconds(plain, T=16, E=64) == pytest.approx(64 * weights, rel=0.05)
    assert 1.25 < matmul_seconds(plain) / (16384 * row) < 1.35  # every expert's tile is multiplied whole
    assert matmul_seconds(replace(h100, cpu=True)) == pytest.approx(16384 * row)


@pytest.mark.parametrize("kernels", ["hopper", "xla"])
@pytest.mark.parametrize("tokens", [16, 8192])
def test_the_planner_prices_experts_as_the_report_does(kernels, tokens, monkeypatch):
    hardware, seconds, price = replace(load_hardware("h100"), kernels=kernels), [], TimeObjective.compute_cost
    monkeypatch.setattr("spmdpart.compiler.compile.overlap", lambda graph, target: graph)  # it comes after the planner

    def watched(objective, work, fused):
        seconds.extend([work.seconds(hardware, fused)] * bool(work.flops))
        return price(objective, work, fused)

    monkeypatch.setattr(TimeObjective, "compute_cost", watched)
    text = "mesh d = 2" + LAYER.replace("[E, M, H]", "[E, M, H] on [d, _, _]")
    assert pytest.approx(matmul_seconds(hardware, text, T=tokens, E=64), rel=0.01) in seconds


def test_only_attention_that_is_not_fused_pays_for_its_scores():
    text = "input q: bf16[1, 8192, 8, 128]\noutput y = attention(q, q, q)"
    h100, scores = at_peak(), 8 * 8192**2
    fused, plain = (spmdpart.compile(text, hardware=replace(h100, kernels=k)).compiled for k in ("hopper", "xla"))
    transposing = 4 * 8192 * 8 * 128 * 2 / 3.35e12  # the queries and the result, each written and read again
    assert fused.timing.total == pytest.approx(4 * scores * 128 / 989e12 + transposing)
    assert plain.timing.total > 2 * 4 * scores / 3.35e12
    assert fused.memory.peak.total < 0.1 * plain.memory.peak.total
