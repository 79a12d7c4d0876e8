"""What can be shown about GPUs and TPUs without one: programs lower for them, and kernels work in an interpreter."""

import operator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_interpreter import interpreting
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding
from support import assert_close, sample
from test_exchange import cluster
from test_kernels import attention_by_loop, normal

import spmdpart
from spmdpart.kernels import hopper_attention, hopper_matmul, tpu
from spmdpart.kernels.devices import on_hopper
from spmdpart.kernels.stacks import Entry
from spmdpart.machine.profile import load_hardware
from spmdpart.runtime import executable

EXAMPLES = sorted(path.stem for path in (Path(__file__).parent.parent / "examples").glob("*.spmd"))
DEVICES = {
    "hopper": AbstractDevice("NVIDIA H100", 132, "gpu"),
    "xla": AbstractDevice("NVIDIA A100", 108, "gpu"),
    "tpu": AbstractDevice("TPU v5", 2, "tpu"),
}
KERNEL_CALLS = {"hopper": "mosaic_gpu_v2", "tpu": "tpu_custom_call"}
BF16 = jnp.bfloat16


def lowered(model, backend):
    """The model's StableHLO for a mesh of devices that we do not have."""
    module = executable.load_source(model.emit())
    sizes = module["MESH"]
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), abstract_device=DEVICES[backend])
    inputs = {
        name: jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
        for name, (shape, dtype, spec) in module["INPUTS"].items()
    }
    platform = "tpu" if backend == "tpu" else "cuda"
    return jax.jit(module["program"](mesh)).trace(inputs).lower(lowering_platforms=(platform,)).as_text()


def with_loss(name, **options):
    model = spmdpart.load(name, **options)
    return spmdpart.load(name, grad="loss", **options) if "loss" in model.outputs else model


def with_kernels(kernels, hardware="h100"):
    return replace(load_hardware(hardware), kernels=kernels)


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """The interpreter compiles a kernel again for each warpgroup, which takes most of the time here."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not on_hopper())
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def hopper(monkeypatch):
    """The GPU if there is one. Otherwise a simulated one with two multiprocessors, whose unwritten memory is NaN."""
    for module in () if on_hopper() else (hopper_matmul, hopper_attention):
        monkeypatch.setattr(module, "multiprocessors", lambda: 2)
    with nullcontext() if on_hopper() else interpreting():
        yield


def run_as(backend, text, values, replacements=None, hardware="h100", **options):
    """Run an accelerator's form of a program on any device, with some names in its text replaced."""
    device = {f"on_{name}": partial(operator.eq, name, backend) for name in ("cpu", "hopper", "tpu")}

    def load(source):
        module = original(source)
        module.update(device | (replacements or {}), multiprocessors=lambda: 1)
        return module

    original = executable.load_source
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable, "load_source", load)
        model = spmdpart.compile(text, hardware=with_kernels(backend, hardware), **options)
        return model(**values), model.emit()


def assert_near(actual, wanted, tolerance):
    """By the norm of the error, which suits 16-bit numbers."""
    actual, wanted = np.asarray(actual, np.float64), np.asarray(wanted, np.float64)
    assert actual.shape == wanted.shape
    assert np.linalg.norm(actual - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_lowers_for_cuda_and_tpu_without_pallas(name):
    model = with_loss(name, hardware=with_kernels("xla"))
    assert "pallas" not in model.emit()
    for backend in ("xla", "tpu"):
        assert lowered(model, backend)


@pytest.mark.parametrize("backend", KERNEL_CALLS)
@pytest.mark.parametrize(
    ("name", "consts", "calls"),
    [
        ("gshard", {"L": 4}, ["{}_attention(", "{}_attention_grad("]),
        ("pangu", {"M": 128, "H": 384}, ["{}_attention_grad(", "block_matmul(", "block_add_product("]),
    ],
)
def test_the_fused_kernels_lower_for_their_devices_and_stay_off_others(name, consts, calls, backend):
    consts = {"dtype": "bf16", "S": 128, "head_size": 64, **consts}
    model = with_loss(name, consts=consts, hardware=with_kernels(backend, cluster(8)))
    assert all(f"= {call.format(backend)}" in model.emit() for call in calls)
    assert KERNEL_CALLS[backend] in lowered(model, backend)
    assert KERNEL_CALLS[backend] not in lowered(model, "xla")


def test_an_accelerators_blocks_and_tiles_give_the_values_of_a_cpus():
    text = """
        import nn
        input choices: i32[2, 300, 2]
        param x: f32[2, 300, 8]
        param by_group: f32[3, 2, 1, 8]
        routes = route(choices % 3, 0.5, count=3)
        y = nn.experts(nn.multi_head_attention(x, 2, 4, causal=true), routes, 8)
        output loss = sum(combine(dispatch(y, routes) * by_group, routes) ** 2)
    """
    model = spmdpart.compile(text, grad="loss")
    wanted = model(**(values := sample(model)))
    results, source = run_as("xla", text, values, grad="loss")
    assert "= for_row_batches(" in source and "= for_row_blocks(" in source
    assert_close(results, wanted)


ATTENDS = "mesh d = 1\ninput x: bf16[128, 2, 64]\noutput y = attention(x, x, x)"


@pytest.mark.parametrize(("package", "backend"), [("jax_plugins", "hopper"), ("libtpu", "tpu")])
def test_the_fused_kernels_are_the_default_where_jax_has_their_plugin(package, backend, monkeypatch, tmp_path):
    (tmp_path / package).mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    for options in ({}, {"hardware": cluster(8)}):
        assert f"{backend}_attention(" in spmdpart.compile(ATTENDS, **options).emit()
    assert "pallas" not in spmdpart.compile(ATTENDS, hardware=replace(cluster(8), cpu=True)).emit()
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert "pallas" not in spmdpart.compile(ATTENDS).emit()


@pytest.mark.parametrize("backend", DEVICES)
def test_the_callers_devices_choose_the_kernels(backend):
    model = spmdpart.compile(ATTENDS, mesh=AbstractMesh((1,), ("d",), abstract_device=DEVICES[backend]))
    assert [name for name in KERNEL_CALLS if f"{name}_attention(" in model.emit()] == [backend] * (backend != "xla")


@pytest.mark.parametrize(("transposed", "dtype"), [(False, BF16), (True, jnp.float32)])
def test_grouped_matmul_gives_each_tile_its_expert(transposed, dtype, hopper):
    rows, weights = normal(0, 4, 128, 192).astype(BF16), normal(1, 3, 192, 384).astype(BF16)
    experts = np.array([0, 2, 2, 3], np.int32)
    stored = weights.mT if transposed else weights
    product = hopper_matmul.grouped_matmul(rows.reshape(512, -1), stored, experts, 3, transposed, dtype)
    wanted = rows[:3].astype(np.float64) @ weights[experts[:3]].astype(np.float64)
    assert product.dtype == dtype
    assert_near(product.reshape(4, 128, -1)[:3], wanted, 4e-3 if dtype == BF16 else 1e-6)


def test_grouped_outer_sums_over_each_experts_tiles(hopper):
    bounds = 0, 1, 1, 3
    left, right = normal(0, 512, 192).astype(BF16), normal(1, 512, 128).astype(BF16)  # 192 is a tile and a half
    left[384:] = np.nan
    product = hopper_matmul.grouped_outer(left, right, np.array(bounds, np.int32), jnp.float32)
    spans = [slice(128 * first, 128 * stop) for first, stop in pairwise(bounds)]
    assert_near(product, [left[span].astype(np.float64).T @ right[span].astype(np.float64) for span in spans], 1e-6)


ATTENTION_CASES = {  # (B, T, S, K, G, D, V), first, stop
    "window and blind queries": ((1, 70, 192, 2, 2, 128, 64), [np.arange(70) * 6 - 270], [np.arange(70) * 6 - 200]),
    "decoding over split keys": ((2, 1, 512, 1, 3, 64, 64), [[0]], [[390], [0]]),
}


@pytest.mark.parametrize(("sizes", "first", "stop"), ATTENTION_CASES.values(), ids=ATTENTION_CASES)
def test_fused_attention_and_its_gradient_match_a_loop_over_queries(sizes, first, stop, hopper):
    B, T, S, K, G, D, V = sizes
    shapes = (B, T, K, G, D), (B, S, K, D), (B, S, K, V), (B, T, K, G, V)
    q, k, v, dout = (normal(seed, *shape).astype(BF16) for seed, shape in enumerate(shapes))
    limits = np.array(first, np.int32), np.array(stop, np.int32)
    wanted = attention_by_loop(*(x.astype(float) for x in (q, k, v)), *limits, None, dout.astype(float), 0.1)

    key = np.arange(S)[:, None, None]
    is_hidden = ~((limits[0] <= key) & (key < limits[1])).any(-1).T[..., None, None]
    k, v = (np.where(is_hidden, np.nan, x).astype(BF16) for x in (k, v))
    q, dout = q.reshape(B, T, -1, D), dout.reshape(B, T, -1, V)
    in_stack = Entry(np.stack([k * np.nan, k]).astype(BF16), 1)
    out, lse = hopper_attention.hopper_attention(q, in_stack, v, *limits, 0.1)
    delta = (out.astype(jnp.float32) * dout).sum(-1)
    gradients = hopper_attention.hopper_attention_grad(q, k, v, *limits, lse, delta, dout, 0.1)
    np.testing.assert_allclose(lse.reshape(wanted[1].shape), wanted[1], atol=1e-4)
    for result, expected in zip((out, *gradients), (wanted[0], *wanted[2:])):
        assert_near(result.reshape(expected.shape), expected, 0.01)


def finished(kernel, *args):
    """As one call. The TPU interpreter's callbacks run JAX ops, and can deadlock with eager ones that are queued."""
    placed = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, args)
    return jax.block_until_ready(jax.jit(lambda: kernel(*placed))())


@pytest.mark.parametrize(("transposed", "dtype"), [(False, BF16), (True, jnp.float32)])
def test_megablox_takes_our_tiles(transposed, dtype):
    rows, weights = normal(0, 4, 128, 1100).astype(dtype), normal(1, 4, 1100, 600).astype(dtype)  # past whole tiles
    experts, (matmul, outer) = np.array([0, 2, 2, 3], np.int32), tpu.tpu_matmuls()
    rows[3] = np.nan
    flat, stored = rows.reshape(512, -1), weights.mT if transposed else weights
    with pltpu.force_tpu_interpret_mode():
        product = finished(matmul, flat, stored, experts, 3, transposed, dtype)
        sums = finished(outer, flat, product, np.array([0, 1, 1, 3, 3], np.int32), jnp.float32)
    product, rows = np.asarray(product, float).reshape(4, 128, -1)[:3], rows[:3].astype(float)
    assert_near(product, rows @ weights[experts[:3]].astype(float), 4e-3 if dtype == BF16 else 1e-6)
    assert_near(sums, np.einsum("te,tkn->ekn", np.eye(4)[experts[:3]], rows.mT @ product), 1e-6)


SPLASH_CASES = {  # (B, T, S, K, G, D, V), first, stop
    "causal": ((2, 384, 384, 2, 2, 64, 64), [[0]], [np.arange(384) + 1]),
    "windows and blind queries": ((2, 256, 640, 1, 2, 128, 64), [np.arange(256) * 3 - 90], [[500], [40]]),
}


@pytest.mark.parametrize(("sizes", "first", "stop"), SPLASH_CASES.values(), ids=SPLASH_CASES)
def test_splash_attention_and_its_gradient_match_a_loop_over_queries(sizes, first, stop, monkeypatch):
    monkeypatch.setattr(tpu, "SPLASH_BLOCK", 128)
    B, T, S, K, G, D, V = sizes
    shapes = (B, T, K, G, D), (B, S, K, D), (B, S, K, V), (B, T, K, G, V)
    q, k, v, dout = (normal(seed, *shape) for seed, shape in enumerate(shapes))
    limits = np.array(first, np.int32), np.array(stop, np.int32)
    wanted = attention_by_loop(q, k, v, *limits, None, dout, 0.1)
    q, dout, delta = q.reshape(B, T, -1, D), dout.reshape(B, T, -1, V), (wanted[0] * dout).sum(-1).reshape(B, T, -1)
    with pltpu.force_tpu_interpret_mode():
        out, lse = finished(tpu.tpu_attention, q, Entry(np.stack([k * np.nan, k]), 1), v, *limits, 0.1)
        gradients = finished(tpu.tpu_attention_grad, q, k, v, *limits, lse, delta.astype(np.float32), dout, 0.1)
        v[:, 200] = np.nan
        spoiled = np.isnan(finished(tpu.tpu_attention, q, k, v, *limits, 0.1)[0]).any((2, 3))
    np.testing.assert_allclose(lse.reshape(wanted[1].shape), wanted[1], atol=1e-4)
    for result, expected in zip((out, *gradients), (wanted[0], *wanted[2:])):
        assert_near(result.reshape(expected.shape), expected, 1e-5)
    assert np.array_equal(spoiled, np.broadcast_to((limits[0] <= 200) & (limits[1] > 200), (B, T)))


def plain_grouped_matmul(rows, weights, experts, live, transposed, dtype):
    chosen = (weights.mT if transposed else weights)[experts]
    product = jnp.matmul(rows.reshape(len(experts), 128, -1), chosen, preferred_element_type=dtype)
    return jnp.where(jnp.arange(len(experts))[:, None, None] < live, product, jnp.nan).reshape(len(rows), -1)


def plain_grouped_outer(left, right, bounds, dtype):
    tile = jnp.arange(len(left))[:, None] // 128
    owned = (bounds[:-1, None, None] <= tile) & (tile < bounds[1:, None, None])
    return jnp.matmul(jnp.where(owned, left, 0).mT, jnp.where(owned, right, 0), preferred_element_type=dtype)


PLAIN_MATMULS = {"grouped_matmul": plain_grouped_matmul, "grouped_outer": plain_grouped_outer}
# Pallas's simpler interpreter, since the TPU's makes all devices meet in each kernel.
MEGABLOX = {name: partial(getattr(tpu, name), interpret=True) for name in ("megablox_gmm", "megablox_tgmm")}
LAYERS = """
mesh expert = 1
const E = 4, L = 2, S = 96, M = 128, H = 128, dtype = f16, storage = dtype
input choices: i32[2, S, 2]
param x: dtype[2, S, M] on [expert, _, _]
param gates: f32[2, S, 2]
h = x
repeat layer in L {
    param wi: storage[E, 2, H, M] on [expert, _, _, _]
    param wo: storage[E, H, M] on [expert, _, _]
    param bias: dtype[E, 1, 1, M]
    param shared: dtype[H]
    routes = route(choices, gates, count=E)
    both = einsum("ebcm,eghm->ebcgh", split(dispatch(h, routes), 0, expert), cast(wi, dtype)) / 8
    hidden = tanh(both[..., 0, :]) * both[..., 1, :] * shared
    h = combine(einsum("ebch,ehm->ebcm", hidden, cast(wo, dtype)) / 32 + bias, routes)
}
output y = h
output loss = sum(cast(h, f32) ** 2)
"""


def layers_in_jax(values):
    """Every expert works on every token, in f32."""

    def loss(params):
        h, stacks = params["x"], [params[f"layer.{name}"] for name in ("wi", "wo", "bias", "shared")]
        for wi, wo, bias, shared in zip(*stacks):
            gate, up = jnp.einsum("bsm,eghm->gebsh", h, wi) / 8
            rows = jnp.einsum("ebsh,ehm->ebsm", jnp.tanh(gate) * up * shared, wo) / 32 + bias
            h = jnp.einsum("ebsm,bske,bsk->bsm", rows, jax.nn.one_hot(values["choices"], len(wi)), params["gates"])
        return (h**2).sum(), h

    params = {name: x.astype(np.float32) for name, x in values.items() if name != "choices"}
    gradients, y = jax.jit(jax.grad(loss, has_aux=True))(params)
    return {"y": y} | {f"grad:{name}": x for name, x in gradients.items()}


SPREAD = np.random.default_rng(0).integers(-1, 4, (2, 96, 2), np.int32)
BATCH_CASES = {  # choices, consts, devices, the most rows in a batch
    "one batch, and weights read from their stack": (SPREAD, {}, 1, 2**17),
    "an expert in several batches": (np.full_like(SPREAD, 2), {"storage": "f32", "L": 1}, 1, 256),
    "a device with no rows": (SPREAD % 2, {"L": 1}, 2, 256),
    "fewer rows than experts": (SPREAD[:, :1] * 4, {"S": 1, "E": 16}, 1, 2**17),
}


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize(("choices", "consts", "devices", "rows"), BATCH_CASES.values(), ids=BATCH_CASES)
def test_batches_give_the_values_and_gradients_of_plain_jax(choices, consts, devices, rows, backend):
    consts = consts | ({} if backend == "hopper" else {"dtype": "f32", "H": 72})  # in f16, rounding hides less
    options = {"grad": "loss", "consts": consts, "mesh": {"expert": devices}}
    values = sample(spmdpart.compile(LAYERS, **options)) | {"choices": choices}
    replacements = PLAIN_MATMULS | MEGABLOX | {"MAX_BATCH_ROWS": rows, "SPARE_ROWS": rows // 8}
    results, source = run_as(backend, LAYERS, values, replacements, cluster(8), **options)
    assert source.count("= for_row_batches(") >= 2
    assert ("= block_matmul(" in source) == ("= block_add_product(" in source) == (backend != "xla")
    for name, wanted in layers_in_jax(values).items():
        assert_near(results[name], wanted, 0.005 if backend == "hopper" else 1e-5)


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_a_text_for_hopper_runs_on_other_devices(device):
    values = sample(spmdpart.compile(LAYERS)) | {"choices": SPREAD}
    others = {"on_hopper": lambda: False, "on_cpu": lambda: device == "cpu"}
    results, source = run_as("hopper", LAYERS, values, others, grad="loss")
    assert "hopper_matmuls() if" in source
    for name, wanted in layers_in_jax(values).items():
        assert_near(results[name], wanted, 0.005)


@pytest.mark.parametrize("backend", KERNEL_CALLS)
def test_a_lone_expert_takes_a_grouped_matmul_too(backend):
    text = """
        input choices: i32[200, 1]
        param x: bf16[200, 128]
        param w: bf16[1, 128, 64]
        routes = route(choices, 1.0, count=1)
        output y = combine(einsum("ecm,emh->ech", dispatch(x, routes), w), routes)
        output loss = sum(cast(y, f32))
    """
    values = sample(spmdpart.compile(text)) | {"choices": np.arange(200, dtype=np.int32)[:, None] % 4 // 3}
    results, source = run_as(backend, text, values, PLAIN_MATMULS | MEGABLOX, grad="loss")
    rows = values["x"].astype(float) * (values["choices"] == 0)
    assert "= block_matmul(" in source and "= block_add_product(" in source
    assert_near(results["y"], rows @ values["w"][0].astype(float), 0.005)
    assert_near(results["grad:w"][0], rows.T @ np.ones((200, 64)), 0.005)


def test_tiles_find_their_rows_after_a_ragged_exchange():
    text = """
        import nn
        mesh expert = 8
        input choices: i32[8, 10, 2] on [expert, _, _]
        param x: f16[8, 10, 256] on [expert, _, _]
        routes = route(choices * 5, 0.5, count=16)
        y = nn.experts(x / 16, routes, 64, tanh, experts_on=expert, hidden_on=_, width_on=_)
        output loss = sum(cast(shard(y, [expert, _, _]), f32) ** 2)
    """
    blocks = spmdpart.compile(text, grad="loss")
    wanted = blocks(**(values := sample(blocks)))
    options = {"grad": "loss", "hardware": cluster(8, ragged=True)}
    results, source = run_as("hopper", text, values, PLAIN_MATMULS, **options)
    assert "= for_row_batches(" in source and "send_ragged(" in source
    for name in wanted:
        assert_near(results[name], wanted[name], 0.005)


def test_a_generated_program_runs_its_own_copies_of_the_kernels(hopper):
    text = """
        input x: bf16[64, 1, 64]
        input choices: i32[64, 2]
        param w: bf16[4, 64, 64]
        routes = route(choices, 0.5, count=4)
        rows = dispatch(attention(x, x, x, causal=true)[:, 0], routes)
        output y = combine(einsum("ecm,emh->ech", rows, w), routes)
    """
    blocks = spmdpart.compile(text)
    wanted = blocks(**(values := sample(blocks)))
    results, source = run_as("hopper", text, values, {})
    assert source.count("if on_hopper()") == 2
    assert_near(results["y"], wanted["y"], 0.01)


@pytest.mark.parametrize("on_hopper", [True, False])
def test_a_few_rows_read_a_layers_weights_from_their_stack(on_hopper):
    text = """
        input h: f16[3, 2, 64]
        repeat layer in 3 {
            param wi: f16[2, 1408, 64]
            param wo: f16[64, 2816]
            both = einsum("bsm,ghm->bgsh", h, wi) / 8
            h = (both[:, 0] * tanh(both[:, 1]))[..., :64] + (h @ wo)[..., -64:] / 8
        }
        output y = h
    """
    values = sample(spmdpart.compile(text))
    results, source = run_as("hopper", text, values, PLAIN_MATMULS | {"on_hopper": lambda: on_hopper})
    h = values["h"].astype(float)
    for wi, wo in zip(values["layer.wi"].astype(float), values["layer.wo"].astype(float)):
        h = (h @ wi[0, :64].T / 8) * np.tanh(h @ wi[1, :64].T / 8) + h @ wo[:, -64:] / 8
    assert source.count("= hopper_stored_einsum(") == source.count("= Entry(") == 2
    assert_near(results["y"], h, 0.005)


def test_other_ops_on_rows_work_on_tiles_as_they_are():
    text = """
        input choices: i32[70, 2]
        param x: f16[70, 64]
        param w: f16[3, 64, 128]
        param shared: f16[128, 8]
        param probe: f16[3, 17]
        routes = route(choices, 0.5, count=3)
        hidden = softmax(einsum("emh,ecm->ech", w, dispatch(x, routes)) / 8)
        mixed = concatenate([hidden @ shared, flip(hidden[..., 3:12], -1)], axis=-1)
        turned = transpose(mixed, [1, 2, 0]) * einsum("ecn,en->ce", mixed, probe)[:, none]
        output y = combine(transpose(cumsum(turned, axis=1), [2, 0, 1]), routes)
        output loss = sum(cast(y, f32))
    """
    blocks = spmdpart.compile(text, grad="loss")
    wanted = blocks(**(values := sample(blocks)))
    results, source = run_as("hopper", text, values, PLAIN_MATMULS, grad="loss")
    assert "= for_row_batches(" in source
    for name in wanted:
        assert_near(results[name], wanted[name], 0.005)


@pytest.mark.parametrize("consts", [{"H": 200}, {"E": 1}, {"dtype": "f32"}], ids=str)
def test_what_the_kernels_cannot_take_runs_in_plain_batches(consts):
    source = spmdpart.compile(LAYERS, consts=consts, grad="loss", hardware="h100").emit()
    assert "pallas" not in source and "= for_row_batches(" in source


def test_decoding_on_a_gpu_visits_every_block_of_keys():
    text = """
        input q: f32[2, 1, 2, 4]
        input kv: f32[2, 9000, 1, 4]
        input lengths: i32[2]
        output y = attention(q, kv, kv, kv_lengths=lengths)
    """
    values = sample(spmdpart.compile(text)) | {"lengths": np.array([10, 8000], np.int32)}
    wanted = jax.nn.dot_product_attention(values["q"], *[values["kv"]] * 2, key_value_seq_lengths=values["lengths"])
    assert_close(run_as("xla", text, values)[0], {"y": wanted})
