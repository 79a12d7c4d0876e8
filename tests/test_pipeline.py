import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, sample, xla_bytes

import spmdpart
from spmdpart.cli import main
from spmdpart.hub.loading import examples
from spmdpart.ir.graph import walk
from spmdpart.ir.schedule import Schedule
from spmdpart.passes.whole.accumulate import accumulate

MLP = """
mesh stage = 4, data = 2
const L = 8, m = 4, v = 1, recompute = false, B = 24, fsdp = _
input x: f32[B, 6] on [data, _]
param shift: f32[6] on [_]
h, penalty = x, 0.0
repeat layer in L (pipeline=stage, microbatches=m, virtual=v, remat=recompute) {
    param w: f32[6, 6] on [fsdp, _]
    h = h + tanh(h @ w + shift) / (layer + 1)
    penalty = penalty + sum(mean(h, axis=0) ** 2)
}
output y = h
output loss = mean(h * h) + penalty
"""


def mlp_loss(params, x):
    h, penalty = x, 0
    for layer, w in enumerate(params["layer.w"]):
        h = h + jnp.tanh(h @ w + params["shift"]) / (layer + 1)
        penalty += (h.mean(0) ** 2).sum()
    return (h * h).mean() + penalty, h


def mlp_reference(values):
    params = {name: values[name] for name in ("layer.w", "shift")}
    (loss, y), gradients = jax.jit(jax.value_and_grad(mlp_loss, has_aux=True))(params, values["x"])
    return {"loss": loss, "y": y} | {f"grad:{name}": gradient for name, gradient in gradients.items()}


@pytest.mark.parametrize(
    "consts",
    [{}, {"m": 1}, {"m": 6, "L": 7, "recompute": True}, {"v": 2}, {"v": 2, "L": 11, "m": 6}, {"v": 3, "L": 2, "m": 3}],
    ids=str,
)
def test_values_and_gradients_are_those_of_a_plain_loop(consts):
    model = spmdpart.compile(MLP, consts=consts, grad="loss")
    values = sample(model)
    assert_close(model(**values), mlp_reference(values))
    assert model.report()["bytes_per_device"] == pytest.approx(xla_bytes(model.lower().compile()), abs=64)


@pytest.mark.parametrize(
    ("stages", "microbatches", "virtual"), [(4, 8, 1), (4, 3, 1), (4, 8, 3), (2, 6, 2), (5, 40, 5)]
)
def test_the_bubble_follows_the_known_formulas(stages, microbatches, virtual):
    consts = {"m": microbatches, "v": virtual, "L": 60, "B": 240}
    report = spmdpart.compile(MLP, mesh={"stage": stages, "data": 1}, consts=consts).report()
    (ticks,) = [c["times"] for c in report["collectives"] if c["kind"] == "CollectivePermute"]
    assert (ticks - microbatches * virtual) / (microbatches * virtual) == (stages - 1) / (virtual * microbatches)
    assert Schedule(60, stages, microbatches, virtual).bubble == pytest.approx((stages - 1) / ticks)


def test_the_program_does_not_grow_with_the_microbatches():
    sizes = [len(spmdpart.compile(MLP, consts={"m": m, "B": 4096}, grad="loss").emit().splitlines()) for m in (8, 512)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("virtual", [1, 2])
def test_no_weight_and_no_weight_gradient_moves_between_stages(virtual):
    text = MLP.replace("6]", "512]").replace("[6,", "[512,").replace("penalty = penalty + ", "unused = ")
    report = spmdpart.compile(text, mesh={"data": 1}, consts={"v": virtual, "L": 15, "B": 4}, grad="loss").report()
    assert report["tensors"]["layer.w"]["layout"] == report["tensors"]["grad:layer.w"]["layout"] == "[stage, _, _]"
    assert report["bytes_per_device"] < 512 * 512
    assert {c["phase"] for c in report["collectives"] if c["kind"] == "CollectivePermute"} == {"forward", "backward"}


@pytest.mark.parametrize("virtual", [1, 2])
def test_split_weights_are_never_whole_in_a_pipeline(virtual):
    text = MLP.replace("6]", "64]").replace("[6,", "[64,").replace("fsdp = _", "fsdp = data")
    model = spmdpart.compile(text, consts={"v": virtual, "L": 24, "B": 2400}, grad="loss")
    shapes = [value.shape for node, _ in walk(model.compiled.final.nodes) for value in node.outputs]
    assert max(np.prod(shape[:-2]) for shape in shapes if shape[-2:] == (64, 64)) == 1


def test_accumulated_gradients_stay_on_their_stages():
    text = MLP.replace("6]", "128]").replace("[6,", "[128,")
    step = spmdpart.compile(text, mesh={"data": 1}, consts={"v": 2, "L": 15, "B": 4}, grad="loss")
    model = step.with_graph(accumulate(step.program.graph, 2))
    assert model.report()["bytes_per_device"] < 2 * 128 * 128 * 4
    values = sample(model)
    values["layer.w"] /= 16
    first, second = (mlp_reference(values | {"x": x}) for x in values["x"])
    # The penalty is not linear in its sums over the batch, so its gradient is the mean of the batches'.
    whole = mlp_reference(values | {"x": np.concatenate(values["x"])})
    assert_close(model(**values), {name: (first[name] + second[name]) / 2 for name in first} | {"loss": whole["loss"]})


def test_interleaved_weights_keep_their_order_through_the_api():
    model, plain = (spmdpart.compile(MLP, consts={"v": v, "L": 11}) for v in (2, 1))
    params = model.init(seed=3)
    assert_close(params, plain.init(seed=3))
    x = sample(model)["x"]
    gradients = jax.grad(lambda params: model(**params, x=x)["loss"])(params)
    wanted = mlp_reference({name: np.asarray(value) for name, value in params.items()} | {"x": x})
    assert_close(gradients, {name: wanted[f"grad:{name}"] for name in params})


def test_idle_ticks_and_padding_layers_leak_no_nan():
    text = """
    mesh stage = 4
    input x: f32[8, 3]
    param w: f32[5, 3]
    h = abs(x) + 1
    repeat layer in 5 (pipeline=stage, microbatches=2) { h = sqrt(h) / abs(w[layer]) }
    output loss = sum(h)
    output dx = grad(loss, x)
    """
    model = spmdpart.compile(text, grad="loss")
    values = sample(model)

    def loss(x, w):
        return jax.lax.scan(lambda h, row: (jnp.sqrt(h) / abs(row), None), abs(x) + 1, w)[0].sum()

    assert_close(model(**values), dict(zip(["dx", "grad:w"], jax.grad(loss, (0, 1))(values["x"], values["w"]))))


@pytest.mark.parametrize("virtual", [1, 2])
def test_state_masks_and_random_numbers_follow_their_rows(virtual):
    text = f"""
    mesh stage = 2, data = 2
    input x: f32[3, 8] on [_, data]
    input keep: bool[8]
    h, steps = x, 0
    repeat layer in 5 (pipeline=stage, microbatches=2, virtual={virtual}, dim=1) {{
        state seen: f32[3, 8]
        state count: i32[]
        h = where(keep, h + seen, -h) * random_uniform([7, layer], [3, 8]) + steps
        seen, count, steps = h, count + sum(h > 1), steps + 1
    }}
    output y = h
    output steps
    """
    model = spmdpart.compile(text)
    values = sample(model)
    assert_close(model(**values), spmdpart.compile(text, mesh={"stage": 1, "data": 1})(**values))


@pytest.mark.parametrize("example", ["pangu", "gshard"])
def test_transformers_pipeline_with_expert_and_tensor_parallelism(example):
    text, mesh = examples()[example].read_text(), {"stage": 2, "expert": 2, "model": 2}
    consts = {"remat": True, "dropout": 0.1}
    if example == "pangu":
        consts |= {"L": 3, "microbatches": 2, "virtual": 2}
    else:
        text = text.replace("\nmesh ", "\nmesh stage = 1, ").replace(
            "(remat=remat)", "(pipeline=stage, microbatches=2)"
        )
    model, alone = (spmdpart.compile(text, mesh=m, consts=consts, grad="loss") for m in (mesh, dict.fromkeys(mesh, 1)))
    values = sample(model) | {name: np.asarray(value) for name, value in alone.init().items()}
    assert_close(model(**values), alone(**values))
    assert model.report()["bytes_per_device"] == pytest.approx(xla_bytes(model.lower().compile()), rel=0.01)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("h = cumsum(h, axis=0)", "cumsum mixes the rows"),
        ("h = h - mean(h, axis=0)", "uses a sum over the batch"),
        ("h = h @ transpose(h) @ h", "mixes the rows"),
        ("h = take(h, argmax(h, axis=1), axis=0)", "mixes the rows"),
        ("h = h - grad(sum(h * h), h)", "grad cannot stand inside a pipeline"),
        ("h = split(h, 1, stage)", "holds the pipeline's stages"),
        ("r = route_top2(h, capacity=2)\nh = combine(dispatch(h, r), r)", "assign_slots mixes the rows"),
    ],
)
def test_a_body_that_mixes_rows_is_refused(body, message):
    text = f"mesh stage = 2\ninput h: f32[8, 8]\nrepeat i in 2 (pipeline=stage) {{\n{body}\n}}\noutput y = h"
    with pytest.raises(spmdpart.Error, match=message):
        spmdpart.compile(text).report()


def test_a_batch_that_does_not_divide_is_refused():
    with pytest.raises(spmdpart.Error, match="24 rows do not divide into 5 microbatches"):
        spmdpart.compile(MLP, consts={"m": 5}).report()


def test_show_draws_the_schedule(tmp_path, capsys):
    (path := tmp_path / "mlp.spmd").write_text(MLP)
    assert main(["show", str(path), "--schedule", "--mesh", "stage=2", "--set", "v=2,L=7", "--grad", "loss"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[1] == ["forward", "0", "0a", "1a", "0b", "1b", "2a", "3a", "2b", "3b", "·"]
    assert rows[4] == ["1", "3b", "2b", "3a", "2a", "1b", "0b", "1a", "0a", "·"]
    assert rows[5][-1] == "11.1%." and rows[-1][:5] == ["1", "2-3,", "6,", "1", "empty"]


def test_a_stage_with_one_layer_gathers_its_weight_once():
    model = spmdpart.compile(MLP.replace("fsdp = _", "fsdp = data"), consts={"L": 4, "B": 256}, grad="loss")
    values = sample(model)
    assert_close(model(**values), mlp_reference(values))
    assert model.report()["bytes_per_device"] == pytest.approx(xla_bytes(model.lower().compile()), abs=64)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_running_total_larger_than_the_activations_is_not_taken_for_them(microbatches):
    text = f"""
    mesh stage = 2
    input h: f32[4, 3]
    total = zeros([3, 9])
    repeat i in 3 (pipeline=stage, microbatches={microbatches}) {{
        h = tanh(h * 2)
        total = total + sum(h[..., none] * arange(9), axis=0)
    }}
    output total
    """
    h, total = np.arange(12.0).reshape(4, 3) / 9, 0
    got = spmdpart.compile(text)(h=h)
    for _ in range(3):
        h = np.tanh(h * 2)
        total += np.outer(h.sum(0), np.arange(9))
    assert_close(got, {"total": total})


# Its loss is linear in its sums over the batch. It has tied, shared and directly penalised weights, and a mask.
LINEAR = """
mesh stage = 4, data = 2
const L = 8, m = 4, v = 1, recompute = false, B = 48, order = "1f1b"
input x: i32[B] on [data]
input mask: bool[B] on [data]
param table: f32[4, 6]
param shift: f32[6] on [_]
h, penalty = take(table, x, axis=0), 0.0
repeat layer in L (pipeline=stage, microbatches=m, virtual=v, remat=recompute, order=order) {
    param w: f32[6, 6]
    h = h + where(mask[:, none], tanh(h @ w + shift), 0) / (layer + 1)
    penalty = penalty + mean(h ** 2) * layer
}
output loss = sum(where(mask[:, none], (h @ transpose(table)) ** 2, 0)) / sum(mask) + penalty + sum(shift * shift)
"""


def linear_loss(params, x, mask):
    h, penalty, table, shift = params["table"][x], 0, params["table"], params["shift"]
    for layer, w in enumerate(params["layer.w"]):
        h = h + jnp.where(mask[:, None], jnp.tanh(h @ w + shift), 0) / (layer + 1)
        penalty += (h**2).mean() * layer
    return jnp.where(mask[:, None], (h @ table.T) ** 2, 0).sum() / mask.sum() + penalty + (shift * shift).sum()


@pytest.mark.parametrize(
    "consts",
    [
        {"m": 6, "L": 7, "recompute": True},
        {"v": 2, "m": 12},
        {"v": 3, "L": 2, "m": 3},
        {"m": 24, "order": "zero_bubble"},
        {"v": 3, "L": 11, "m": 24, "order": "zero_bubble"},
    ],
    ids=str,
)
def test_an_early_backward_pass_gives_the_values_and_gradients_of_plain_jax(consts):
    model = spmdpart.compile(LINEAR, consts=consts, grad="loss")
    params = sample(model)
    batch = {name: params.pop(name) for name in ("x", "mask")}
    loss, gradients = jax.jit(jax.value_and_grad(linear_loss))(params, **batch)
    assert model.compiled.needs_gpipe is None
    assert_close(model(**params, **batch), {"loss": loss} | {f"grad:{name}": g for name, g in gradients.items()})


def test_memory_does_not_grow_with_the_microbatches():
    text = LINEAR.replace("6]", "256]").replace("[6,", "[256,")

    def temporaries(m, order):
        model = spmdpart.compile(text, consts={"m": m, "B": 256 * m, "order": order}, grad="loss")
        return model.lower().compile().memory_analysis().temp_size_in_bytes

    assert temporaries(64, "1f1b") < 1.1 * temporaries(8, "1f1b") < temporaries(64, "gpipe") / 4


def test_weight_gradients_apart_take_no_part_in_the_bubble():
    text = LINEAR.replace("6]", "64]").replace("[6,", "[64,").replace("[4, ", "[1, ")
    early, apart = (
        spmdpart.compile(text, mesh={"data": 1}, consts={"order": order}, grad="loss").report()["flops_per_device"]
        for order in ("1f1b", "zero_bubble")
    )
    matmuls = 2 * (2 * 12 * 64 * 64)  # of a stage's two layers, in one pass of a tick
    assert early - apart == 3 * matmuls and early == pytest.approx(3 * 7 * matmuls, rel=0.02)


def test_one_microbatchs_compute_hides_anothers_collectives():
    text = """
        mesh stage = 2, model = 4
        const order = "1f1b"
        input h: bf16[131072, 4096] on [_, _]
        repeat layer in 8 (pipeline=stage, microbatches=32, order=order) {
            param wi: bf16[4096, 16384] on [_, model]
            param wo: bf16[16384, 4096] on [model, _]
            h = replicate(h + relu(h @ wi) @ wo)
        }
        output loss = mean(cast(h, f32) ** 2)
    """

    def exposed(order):
        report = spmdpart.compile(text, consts={"order": order}, grad="loss", hardware="h100").report()
        return sum(c["predicted"]["exposed"] for c in report["collectives"] if c["axes"] == ["model"])

    assert exposed("1f1b") < 0.6 * exposed("gpipe")


def test_explain_says_why_a_pipeline_waits_for_its_last_microbatch(capsys):
    assert (
        main(
            [
                "explain",
                "pangu",
                "--grad",
                "loss",
                "--mesh",
                "stage=2,expert=1",
                "--set",
                "microbatches=4",
                "--top",
                "0",
            ]
        )
        == 0
    )
    assert "GPipe's order" in (out := " ".join(capsys.readouterr().out.split())) and "not linear" in out


@pytest.mark.parametrize("through", ["bool", "i32"])
def test_no_gradient_passes_a_cast_to_whole_numbers(through):
    text = f"""
    mesh stage = 2
    input x: f32[8, 4]
    param keep: f32[4]
    h = x * cast(cast(keep, {through}), f32)
    repeat layer in 2 (pipeline=stage, microbatches=2) {{
        param w: f32[4, 4]
        h = tanh(h @ w)
    }}
    output loss = mean(h * h)
    """
    model = spmdpart.compile(text, grad="loss")
    got = model(**sample(model) | {"keep": np.array([1.5, 2.5, -3.5, 1.0])})
    assert not np.any(got["grad:keep"]) and np.any(got["grad:layer.w"])
