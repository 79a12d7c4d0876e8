"""One training step: accumulation and the optimisers, against plain JAX and optax on one device."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, xla_traffic

import spmdpart
from spmdpart.passes.whole.accumulate import accumulate
from spmdpart.passes.whole.derive import with_gradients
from spmdpart.train.optimizers import schedule
from spmdpart.train.settings import Phase, Settings
from spmdpart.train.trainer import Trainer

LAYERS = """
    mesh data = 4
    const B = 64, width_on = _
    input x: f32[B, 16] on [data, _]
    input mask: bool[B] on [data]
    h = x
    repeat layer in 3 {
        param w: f32[16, 16] on [width_on, _]
        h = split(tanh(h @ w), 0, data)
    }
    output count = sum(mask)
    output loss = sum(where(mask[:, none], h * h, 0)) / count
"""


def accumulated(count, **consts):
    model = spmdpart.compile(LAYERS, grad="loss", consts=consts)
    return model.with_graph(accumulate(model.program.graph, count))


def weight_traffic(model):
    return [(c["kind"], c["times"]) for c in model.report()["collectives"] if c["bytes"] > 100]


def test_accumulation_reduces_a_replicated_weights_gradient_once():
    assert weight_traffic(accumulated(8)) == [("AllReduce", 1)]


def test_accumulation_scatters_a_split_weights_gradient_in_each_microbatch():
    traffic = weight_traffic(accumulated(8, width_on="data"))
    assert [entry for entry in traffic if entry[0] != "AllGather"] == [("ReduceScatter", 8 * 3)]


@pytest.mark.parametrize("width_on", ["_", "data"])
def test_microbatches_with_uneven_masks_give_the_gradient_of_one_large_batch(width_on):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((3, 64, 16), np.float32), rng.standard_normal((3, 16, 16), np.float32) / 4
    mask = np.arange(64) < np.array([[64], [5], [30]])

    def loss(w):
        return (jnp.tanh(jnp.tanh(jnp.tanh(x[mask] @ w[0]) @ w[1]) @ w[2]) ** 2).sum(1).mean()

    model = accumulated(3, width_on=width_on)
    results = model(x=x, mask=mask, **{"layer.w": w})
    value, gradient = jax.jit(jax.value_and_grad(loss))(w)
    assert_close(results, {"loss": value, "grad:layer.w": gradient, "count": 99})


UNEVEN = """
    mesh a = 2, b = 4
    input x: f32[4, 131] on [_, a]
    param w: f32[131, 133] on [a, b]
    param v: f32[133, 5] on [b, _]
    param bias: f32[133] on [b] = ones
    output loss = mean((tanh(x @ w + bias) @ v - 1) ** 2)
"""
DECAYS = {"w": True, "v": True, "bias": False}


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("adamw", optax.adamw(0.01, b2=0.95, weight_decay=0.5, mask=DECAYS)),
        ("adafactor", optax.adafactor(0.01, weight_decay_rate=0.5 * 0.01, weight_decay_mask=DECAYS)),
    ],
    ids=["adamw", "adafactor"],
)
def test_an_optimiser_ignores_padding_keeps_its_state_split_and_gathers_no_weight(name, rule):
    model = spmdpart.compile(UNEVEN)
    trainer = Trainer(model, Settings((Phase(9, 0.01, 0.01),), optimizer=name, weight_decay=0.5, clip=0.1))
    state = trainer.start(model.init(0))
    batch = {"x": np.random.default_rng(0).standard_normal((4, 131), np.float32)}
    rule = optax.chain(optax.clip_by_global_norm(0.1), rule)

    @jax.jit
    def reference(p, moments):
        gradients = jax.grad(lambda p: ((jnp.tanh(batch["x"] @ p["w"] + p["bias"]) @ p["v"] - 1) ** 2).mean())(p)
        updates, moments = rule.update(gradients, moments, p)
        return optax.apply_updates(p, updates), moments, optax.tree.norm(gradients)

    params = {name: np.array(x) for name, x in state.weights.items()}
    moments, step = rule.init(params), trainer.compiled.lower(state, *trainer.arguments([batch], 0)).compile()
    for done in range(3):
        old, (state, result) = state, step(state, *trainer.arguments([batch], done))
        params, moments, norm = reference(params, moments)
        np.testing.assert_allclose(result.gradient_norm, norm, rtol=1e-3)
    assert_close(state.weights, params)
    assert old.weights["w"].array.is_deleted()
    assert sum(xla_traffic(step).values()) < 131 * 133 * 4 / 8
    moment = state.moments["nu" if name == "adamw" else "v"]["v"]
    assert moment.array.sharding == state.weights["v"].array.sharding


def test_a_schedule_warms_up_and_joins_its_cosines():
    rate = schedule(Settings((Phase(100, 3e-4, 3e-5), Phase(30, 3e-5, 1e-5), Phase(4, 1e-5, 1e-7)), warmup=10))
    wanted = {0: 3e-5, 50: 1.65e-4, 100: 3e-5, 115: 2e-5, 130: 1e-5, 132: 5.05e-6, 134: 1e-7}
    np.testing.assert_allclose(rate(np.array(list(wanted))), list(wanted.values()), rtol=1e-5)


def test_in_bf16_the_weights_and_their_moments_stay_f32():
    model = spmdpart.compile("""
        import nn
        input x: f32[4, 8]
        output loss = mean(cast(nn.linear(cast(x, bf16), 2), f32))
    """)
    trainer = Trainer(model, Settings((Phase(1, 1e-5, 1e-5),), accumulate=2))
    state = trainer.start({"linear.w": np.ones((8, 2))})
    state, _ = trainer.compiled(state, *trainer.arguments([{"x": np.ones((4, 8))}] * 2, 0))
    assert {x.dtype for x in jax.tree.leaves(state)} == {np.dtype(np.float32)}
    np.testing.assert_allclose(state.weights["linear.w"], 1 - 1e-5, rtol=1e-6)  # a step that bf16 would lose


def run_steps(trainer, state, batches, steps):
    for done in range(steps):
        state, result = trainer.compiled(state, *trainer.arguments(batches, done))
    return state, result


NARROW = """
    mesh d = 2
    input x: f32[4, 7]
    param w: bf16[7] on [d] = ones
    param v: f32[] = ones
    output loss = sum(x * cast(w, f32)) + v
"""


@pytest.mark.parametrize(("name", "rule"), [("adamw", optax.adam(1e-3, b2=0.95)), ("adafactor", optax.adafactor(1e-3))])
def test_updates_too_small_for_a_narrow_param_add_up_in_its_master_copy(name, rule):
    model, x = spmdpart.compile(NARROW), np.arange(28.0).reshape(4, 7) - 14
    trainer = Trainer(model, Settings((Phase(1, 1e-3, 1e-3),), optimizer=name, clip=0))
    state, _ = run_steps(trainer, trainer.start(model.init(0)), [{"x": x}], 30)
    w = jnp.ones(7)
    moments = rule.init(w)
    for _ in range(30):
        update, moments = rule.update(jnp.asarray(x.sum(0)), moments, w)
        w += update
    assert list(state.moments["master"]) == ["w"]
    np.testing.assert_allclose(state.moments["master"]["w"], w, rtol=1e-5)
    np.testing.assert_array_equal(state.weights["w"], w.astype(jnp.bfloat16))
    assert trainer.model.report()["predicted"]["memory"]["optimizer"] == 4 * 3 * 4 + 2 * 4


def test_accumulated_gradients_of_a_narrow_param_reach_the_optimiser_unrounded():
    model = spmdpart.compile(NARROW.replace("sum(", "28 * mean("))
    trainer = Trainer(model, Settings((Phase(1, 1e-3, 1e-3),), clip=0, accumulate=2))
    batches = [{"x": np.full((4, 7), x)} for x in (128, 0.125)]
    state, _ = run_steps(trainer, trainer.start(model.init(0)), batches, 1)
    np.testing.assert_allclose(state.moments["mu"]["w"], 0.1 * 256.25, rtol=1e-6)


def test_params_that_no_gradient_reaches_stay_as_they_are_and_have_no_state():
    model = spmdpart.compile("""
        input x: f32[4, 8]
        param unused: bf16[8]
        param chooser: f32[8, 8]
        h, side = x * (x @ chooser > 0), 0.0
        repeat layer in 2 {
            param stopped: f32[8, 8]
            param watched: f32[8]
            param rounded: f32[8]
            param w: f32[8, 8]
            h, side = h @ stop_gradient(stopped) @ w + round(rounded), side + sum(watched * h)
        }
        output side
        output loss = mean(h * h)
    """)
    trainer = Trainer(model, Settings((Phase(1, 0.1, 0.1),), weight_decay=0.5))
    before = jax.device_get(model.init(0))
    state, _ = run_steps(trainer, trainer.start(before), [{"x": np.ones((4, 8))}], 2)
    assert [name for name in before if not np.array_equal(before[name], state.weights[name])] == ["layer.w"]
    assert {kind: list(group) for kind, group in state.moments.items()} == {"mu": ["layer.w"], "nu": ["layer.w"]}
    assert trainer.model.report()["predicted"]["memory"]["optimizer"] == 2 * before["layer.w"].nbytes
    shown = model.with_graph(with_gradients(model.program.graph, "loss"))
    assert shown.report()["predicted"]["memory"]["optimizer"] == 2 * before["layer.w"].nbytes


def test_a_loss_whose_gradient_reaches_no_param_is_refused():
    model = spmdpart.compile("input x: f32[4]\nparam w: f32[4]\noutput loss = sum(x * stop_gradient(w))")
    with pytest.raises(spmdpart.Error, match="reaches no param"):
        Trainer(model, Settings((Phase(1, 0.1, 0.1),)))


def test_the_example_of_a_users_own_loop_learns_in_donated_buffers(capsys):
    example = runpy.run_module("spmdpart.examples.own_loop")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 2
    example["step"](example["params"], example["moments"], example["batch"]["x"])
    assert example["params"]["wi"].is_deleted()
