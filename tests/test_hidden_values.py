"""NaN and inf where nothing should look have no effect, and where something does, they show on every mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import SLOW, assert_close, kinds, sample

import spmdpart

ATTENTION = """
    mesh d = 1
    const T = 1, S = 600
    param q: f32[1, T, 2, 4]
    param k: f32[1, S, 1, 4] on [_, d, _, _]
    param v: f32[1, S, 1, 4] on [_, d, _, _]
    output y = attention(q, k, v, OPTIONS)
    output loss = sum(sin(y))
"""
HIDDEN = {
    "kv_lengths=100": np.s_[100:],
    "causal=true, q_offset=100 - T": np.s_[100:],
    "causal=true, q_offset=S - T, window=40": np.s_[:500],
    "mask=arange(S) % 3 > 0": np.s_[::3],
    "segments=[zeros([T], i32), arange(S) % 2]": np.s_[1::2],
}


@pytest.mark.parametrize(("queries", "devices", "hardware"), [(1, 1, None), (1, 7, None), (6, 2, SLOW)])
@pytest.mark.parametrize("options", HIDDEN)
def test_keys_and_values_that_no_query_sees_reach_neither_result_nor_gradient(options, queries, devices, hardware):
    text = ATTENTION.replace("OPTIONS", options)
    model = spmdpart.compile(text, mesh={"d": devices}, consts={"T": queries}, grad="loss", hardware=hardware)
    wanted = model(**(values := sample(model)))
    values["k"][:, HIDDEN[options]], values["v"][:, HIDDEN[options]] = np.inf, np.nan
    assert_close(model(**values), wanted)


@pytest.mark.parametrize("devices", [1, 7])
@pytest.mark.parametrize("limit", ["kv_lengths=100", "q_offset=100 - T"])
def test_a_query_that_sees_no_key_takes_nan_in_the_end_of_a_cache_for_zero(limit, devices):
    text = ATTENTION.replace("OPTIONS", f"causal=true, {limit}, mask=arange(S) > 200")
    model = spmdpart.compile(text, mesh={"d": devices}, consts={"T": 6}, grad="loss")
    values = sample(model)
    values["k"][:, 100:], values["v"][:, 100:] = np.inf, np.nan
    results, mean = model(**values), values["v"][:, :100].sum(1, keepdims=True) / 600
    assert_close(results, {"y": np.broadcast_to(mean, (1, 6, 2, 4))})
    assert all(np.isfinite(x).all() for x in results.values())


@pytest.mark.parametrize("devices", [1, 4])
def test_a_value_that_is_not_finite_spoils_just_the_queries_that_see_it(devices):
    model = spmdpart.compile(ATTENTION.replace("OPTIONS", "causal=true"), mesh={"d": devices}, consts={"T": 8, "S": 8})
    wanted = model(**(values := sample(model)))["y"]
    values["v"][:, 5] = np.inf
    y = np.asarray(model(**values)["y"])
    np.testing.assert_allclose(y[:, :5], wanted[:, :5], rtol=1e-5, atol=1e-6)
    assert not np.isfinite(y[:, 5:]).any()


EXPERTS = """
    mesh e = 1
    const C = 6
    param x: f32[2, 5, 4] on [e, _, _]
    param w: f32[3, 4, 4] on [e, _, _]
    param scale: f32[4]
    input choices: i32[2, 5, 1]
    routes = route(choices % 3, 0.5, count=3, capacity=C)
    def length(h) { return sqrt(sum(h * h, axis=-1, keepdims=true)) }
    def experts(rows) {
        h = einsum("egcm,emh->egch", rows, w)
        BODY
    }
    output loss = sum(sin(combine(remat(experts)(dispatch(x, routes)), routes)))
"""
BODIES = {
    "a norm": ("return h / length(h) * scale", lambda h, scale: h / length(h) * scale),
    "a logarithm": ("return log(h * h) * scale", lambda h, scale: jnp.log(h * h) * scale),
    "a power": ("return (h * h) ** sigmoid(scale)", lambda h, scale: (h * h) ** jax.nn.sigmoid(scale)),
    "other shapes": (
        "u = reshape(swapaxes(h, 0, 2), [-1, 4])\nreturn swapaxes(reshape(u / length(u), [C, 2, 3, 4]), 0, 2) * scale",
        lambda h, scale: h / length(h) * scale,
    ),
    "expert by expert": (
        "return stack([h[0] / length(h[0]), h[1] / length(h[1]), (h / length(h))[2]]) * scale",
        lambda h, scale: h / length(h) * scale,
    ),
    "slots in pieces": (
        "u = h / length(h)\nreturn concatenate([u[:, :, :2], u[:, :, 2:]], 2) * scale",
        lambda h, scale: h / length(h) * scale,
    ),
    "a loop": (
        "repeat i in 2 { h = h / length(h) * scale }\nreturn h",
        lambda h, scale: (u := h / length(h) * scale) / length(u) * scale,
    ),
}


def length(h):
    return jnp.linalg.norm(h, axis=-1, keepdims=True)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("body", "plain"), BODIES.values(), ids=BODIES)
def test_nan_made_in_an_empty_slot_reaches_no_gradient(body, plain, devices):
    model = spmdpart.compile(EXPERTS.replace("BODY", body), mesh={"e": devices}, grad="loss")
    values = sample(model)
    chosen = values["choices"][..., 0] % 3

    def loss(p):
        return jnp.sin(0.5 * plain(jnp.einsum("gsm,gsmh->gsh", p["x"], p["w"][chosen]), p["scale"])).sum()

    wanted = jax.grad(loss)({name: values[name] for name in ("x", "w", "scale")})
    assert_close(model(**values), {f"grad:{name}": gradient for name, gradient in wanted.items()}, 1e-3)


def test_empty_slots_that_a_program_reads_keep_their_values():
    text = EXPERTS.replace("BODY", "return exp(h) + mean(exp(h), axis=2, keepdims=true)")
    forward, training = (spmdpart.compile(text, grad=grad) for grad in (None, "loss"))
    assert_close(training(**(values := sample(forward))), forward(**values))


def test_no_mask_travels_to_experts_that_keep_zeros_finite():
    text = EXPERTS.replace("BODY", "return silu(h) * h")
    model = spmdpart.compile(text, mesh={"e": 2}, grad="loss")
    assert "jnp.bool" not in model.emit().partition("def program")[0] and kinds(model)


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_a_sum_that_meets_inf_is_not_finite_on_any_mesh(devices):
    text = "mesh d = 1\ninput a: f32[2, 6] on [_, d]\ninput w: f32[6, 2] on [d, _]\ninput s: f32[2, 2]\n"
    model = spmdpart.compile(text + "output y = sum((a @ w) * s)\noutput z = softmax(a @ w + s)", mesh={"d": devices})
    results = model(**sample(model) | {"s": [[0, -np.inf], [-np.inf, 0]]})
    assert not np.isfinite(results["y"])
    assert_close(results, {"z": np.eye(2)})
