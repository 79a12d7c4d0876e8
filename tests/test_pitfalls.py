"""Kinds of fault that users of other partitioners have met, each as a small program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from drawing.reference import JAX, NUMPY, random_uniform
from support import assert_close, kinds, sample

import spmdpart


def run(text, **given):
    model = spmdpart.compile(text)
    values = sample(model) | given
    return model, values, {name: np.asarray(value) for name, value in model(**values).items()}


def test_a_start_is_clamped_against_the_whole_tensor():
    text = """
        mesh d = 4
        input x: f32[8] on [d]
        input i: i32[]
        output written on [d] = dynamic_update_slice(x, [-1.0], i + 2, 0)
        output read = dynamic_slice(x, i, 6, 0)
    """
    _, _, out = run(text, x=np.arange(8), i=7)
    assert_close(out, {"written": [0, 1, 2, 3, 4, 5, 6, -1], "read": [2, 3, 4, 5, 6, 7]})


def test_a_lone_write_changes_no_other_shard():
    text = """
        mesh d = 4
        input x: f32[12] on [_]
        input i: i32[]
        output added on [d] = scatter_add(x, i, 100)
        output written on [d] = dynamic_update_slice(split(x, 0, d), [100.0], i, 0)
    """
    model, x = spmdpart.compile(text), np.arange(12)
    for i in range(12):
        assert_close(model(x=x, i=i), {"added": x + 100 * (x == i), "written": np.where(x == i, 100, x)})


def test_indices_count_from_the_start_of_the_whole_tensor():
    model = spmdpart.compile("mesh d = 4\ninput x: f32[4] on [d]\noutput best = argmax(x)\noutput top = top_k(x, 2)[1]")
    for winner in range(4):
        assert_close(model(x=np.eye(4)[winner]), {"best": winner, "top": [winner, int(winner == 0)]})


def test_a_constant_joins_a_pending_sum_once():
    _, _, out = run("mesh d = 4\ninput x: f32[10] on [d]\noutput y = sum(x) + 10", x=np.arange(10))
    assert out["y"] == 55


@pytest.mark.parametrize("expression", ["abs(p)", "max(p)", "sqrt(sum(p * p))", "cast(p, i32)", "cast(p, bf16)"])
def test_a_sum_is_reduced_before_an_op_that_is_not_linear(expression):
    text = f"""
        mesh d = 4
        input a: f32[2, 4] on [_, d]
        input b: f32[4, 2] on [d, _]
        p = a @ b
        output y = {expression}
    """
    a, b = np.array([[1000.5, -1000, 0.75, 0.75], [-3, 1.5, 0.5, -0.5]]), np.ones((4, 2))
    _, _, out = run(text, a=a, b=b)
    assert_close(out, {"y": eval(expression, NUMPY | {"p": a @ b})})


def test_an_idle_axis_doubles_nothing_on_any_replica():
    text = """
        mesh x = 4, y = 2
        input a: f32[4] on [x]
        input b: f32[12] on [x]
        output joined on [x] = concatenate([a, b])
    """
    joined = spmdpart.compile(text)(a=np.arange(4), b=np.arange(4, 16))["joined"]
    assert len(joined.addressable_shards) == 8
    for shard in joined.addressable_shards:
        np.testing.assert_array_equal(shard.data, np.arange(16)[shard.index])


@pytest.mark.parametrize("rows", [1, 3])
def test_padding_counts_in_nothing(rows):
    results = {
        "average": "mean(exp(x), axis=0)",
        "shares": "softmax(x, axis=0)",
        "highest": "max(-exp(x), axis=0)",
        "products": 'einsum("ri,rj->ij", exp(x), 1 / x)',
        "running": "cumsum(1 / x, axis=0)",
        "best": "argmax(-exp(x), axis=0)",
    }
    outputs = "\n".join(f"output {name} = {expression}" for name, expression in results.items())
    _, values, out = run(f"mesh d = 2\ninput x: f32[{rows}, 4] on [d, _]\n{outputs}")
    assert_close(out, {name: eval(expression, NUMPY | values) for name, expression in results.items()})


def test_infinities_and_nan_win_across_shards_as_on_one_device():
    results = ["max(x, axis=1)", "min(x, axis=1)", "argmax(x, axis=1)", "argmin(x, axis=1)", "top_k(x[:3], 4)[1]"]
    outputs = "\n".join(f"output y{number} = {expression}" for number, expression in enumerate(results))
    x = np.array([[-np.inf] * 5, [np.inf] * 5, [-np.inf, 1, -np.inf, -np.inf, np.inf], [np.inf, 0, np.nan, 1, np.nan]])
    _, _, out = run(f"mesh d = 4\ninput x: f32[4, 5] on [_, d]\n{outputs}", x=x)
    assert_close(out, {f"y{number}": eval(expression, NUMPY | {"x": x}) for number, expression in enumerate(results)})


def test_a_tensor_without_entries_can_be_split():
    results = ["e * 2", "sum(e, axis=0)", "concatenate([e, x, e])", "e.T @ e", "cumsum(e, axis=0)", "reshape(e, [0])"]
    results += ["any(e > 0, axis=0)", "shard(x[3:3], [_, d]) @ x.T", "pad(e, 1)", "flip(e, 0)"]
    outputs = "\n".join(f"output y{number} = {expression}" for number, expression in enumerate(results))
    _, values, out = run(f"mesh d = 4\ninput x: f32[6, 3] on [d, _]\ninput e: f32[0, 3] on [d, _]\n{outputs}")
    scope = NUMPY | values | {"d": "d"}
    assert_close(out, {f"y{number}": eval(expression, scope) for number, expression in enumerate(results)})


@pytest.mark.parametrize(
    ("mesh", "old", "source", "new", "target"),
    [
        ("d = 4", [12, 8], "[_, d]", [16, 6], "[d, _]"),
        ("d = 4", [6, 4], "[d, _]", [24], "[d]"),
        ("c = 2, d = 4", [2, 6, 9], "[c, d, _]", [12, 9], "[(c, d), _]"),
    ],
)
def test_a_reshape_keeps_row_major_order(mesh, old, source, new, target):
    _, values, out = run(f"mesh {mesh}\ninput x: f32{old} on {source}\noutput y on {target} = reshape(x, {new})")
    np.testing.assert_array_equal(out["y"], values["x"].reshape(new))


@pytest.mark.parametrize("devices", [1, 2, 8])
def test_random_numbers_do_not_follow_the_mesh(devices):
    model, _, out = run(f"mesh d = {devices}\noutput y on [d, _] = random_uniform(7, [16, 8])")
    np.testing.assert_array_equal(out["y"], random_uniform([7], (16, 8)))
    assert kinds(model) == []


@pytest.mark.parametrize("devices", [1, 2, 8])
def test_gradients_do_not_grow_with_the_devices(devices):
    loss = 'mean(tanh(einsum("bi,eij->ebj", x, w)) ** 2)'
    text = f"""
        mesh d = {devices}
        input x: f32[8, 4] on [d, _]
        param w: f32[2, 4, 4] on [d, _, _]
        output dw = grad({loss}, w)
    """
    _, values, out = run(text)
    assert_close(out, {"dw": jax.jit(jax.grad(lambda w: eval(loss, JAX | values | {"w": w})))(values["w"])})


def test_an_embeddings_gradient_lands_in_the_rows_that_were_read():
    text = """
        mesh d = 4
        param table: f32[8, 4] on [d, _]
        input ids: i32[4] on [d]
        output g = grad(sum(table[ids]), table)
    """
    _, _, out = run(text, ids=np.array([5, 0, 5, 7]))
    np.testing.assert_array_equal(out["g"], np.tile([1, 0, 0, 0, 0, 2, 0, 1], (4, 1)).T)


def test_one_norm_over_all_gradients_counts_each_entry_once():
    text = """
        mesh d = 4, e = 2
        input x: f32[8, 4] on [d, _]
        param shared: f32[4, 4] on [_, _]
        param experts: f32[3, 4, 6] on [e, _, d]
        a, b = grad(sum(tanh(einsum("bi,eij->ebj", x @ shared, experts))), [shared, experts])
        output norm = sqrt(sum(a * a) + sum(b * b))
    """
    _, v, out = run(text)
    gradients = jax.jit(jax.grad(lambda s, e: jnp.tanh(v["x"] @ s @ e).sum(), (0, 1)))(v["shared"], v["experts"])
    assert_close(out, {"norm": np.sqrt(sum(np.square(g).sum() for g in gradients))})


EXPERTS = """
    mesh d = 4
    input x: f32[8, 4] on [d, _]
    input gates: f32[8, 4] on [d, _]
    input mask: bool[8] on [d]
    param w: f32[4, 4, 4] on [d, _, _]
    param bias: f32[4, 1, 4] on [d, _, _]
    def layer(x, gates) {{
        routes = route_topk(gates, {k}, capacity={capacity}, mask=mask)
        rows = einsum("ecm,emh->ech", dispatch(x, routes), w) + bias
        return combine({rows}, routes)
    }}
    output y = {layer}(x, gates)
    loss = sum(sin(y))
    output dx = grad(loss, x)
    output dgates = grad(loss, gates)
    output dw = grad(loss, w)
    output dbias = grad(loss, bias)
"""


def check_experts(k=2, capacity="none", rows="rows", layer="layer", **given):
    """Runs EXPERTS, and compares it with the sum over each real token's choices: nothing may be dropped."""
    given = {"gates": np.random.default_rng(0).uniform(0.1, 1, (8, 4)), "mask": np.ones(8, bool)} | given
    _, values, out = run(EXPERTS.format(k=k, capacity=capacity, rows=rows, layer=layer), **given)
    mask, chosen = values.pop("mask"), np.argsort(-values["gates"], kind="stable")[:, :k]

    def loss(v):
        weights = jnp.take_along_axis(v["gates"], chosen, 1)
        rows = jnp.einsum("sm,skmh->skh", v["x"], v["w"][chosen]) + v["bias"][chosen, 0]
        y = jnp.einsum("sk,skh->sh", mask[:, None] * weights / weights.sum(1, keepdims=True), rows)
        return jnp.sin(y).sum(), y

    gradients, y = jax.jit(jax.grad(loss, has_aux=True))(values)
    assert_close(out, {"y": y} | {f"d{name}": gradient for name, gradient in gradients.items()})
    return out


def test_empty_slots_reach_no_output_and_no_gradient():
    check_experts(capacity=8, rows="rows + where(dispatch(ones([8, 1]), routes) == 0, inf - inf, 0)")


def test_an_idle_expert_gets_a_zero_gradient_and_nothing_is_dropped():
    out = check_experts(k=1, gates=np.tile([0.1, 0.1, 0.7, 0.1], (8, 1)))
    assert [bool(g.any()) for g in out["dw"]] == [False, False, True, False]


def test_padding_tokens_take_no_slots():
    check_experts(capacity=2, gates=np.tile([0.4, 0.3, 0.2, 0.1], (8, 1)), mask=np.arange(8) >= 6)


@pytest.mark.parametrize("capacity", ["none", 8])
def test_ties_fall_the_same_way_when_recomputed(capacity):
    check_experts(capacity=capacity, layer="remat(layer)", gates=np.full((8, 4), 0.25))


def test_the_capacity_can_exceed_the_tokens():
    check_experts(capacity=32)


@pytest.mark.parametrize("layout", ["[d, _, _]", "[_, d, _]", "[e, d, _]", "[_, e, d]"])
def test_the_balance_loss_is_the_same_however_tokens_are_split(layout):
    text = f"""
        mesh d = 4, e = 2
        input logits: f32[3, 10, 4] on {layout}
        output per_group = route_top2(softmax(logits), capacity=3).aux_loss
        output overall = route_topk(softmax(logits), 2).aux_loss
    """
    _, values, out = run(text)
    gates = NUMPY["softmax"](values["logits"], -1)
    wanted = {"per_group": NUMPY["route_top2"](gates, 3), "overall": NUMPY["route_topk"](gates, 2)}
    assert_close(out, {name: routes.aux_loss for name, routes in wanted.items()})


def test_a_loops_stacked_gradient_stays_split():
    text = """
        mesh x = 4, y = 2
        input h: f32[8, 16] on [_, _]
        param w: f32[4, 16, 16] on [_, x, y]
        repeat layer in 4 { h = tanh(h @ w[layer] / 4) }
        output dw = grad(sum(h), w)
    """
    model, v, out = run(text)
    assert model.report()["tensors"]["dw"]["layout"] == "[_, x, y]"
    assert "f32[4,16,16]" not in model.lower().compile().as_text().partition("\n")[2]

    def loss(w):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w / 4), None), v["h"], w)[0].sum()

    assert_close(out, {"dw": jax.jit(jax.grad(loss))(v["w"])})


def test_accumulated_gradients_are_reduced_once():
    text = """
        mesh d = 4
        input x: f32[8, 16, 6] on [_, d, _]
        param w: f32[6, 6] on [_, _]
        total = 0
        repeat microbatch in 8 { total = total + grad(sum(tanh(x[microbatch] @ w)), w) }
        output total on [_, _]
    """
    model, v, out = run(text)
    assert [(c["kind"], c["times"]) for c in model.report()["collectives"]] == [("AllReduce", 1)]
    assert_close(out, {"total": jax.jit(jax.grad(lambda w: jnp.tanh(v["x"] @ w).sum()))(v["w"])})


def problem_size(monkeypatch, text):
    """How many pairs of layouts the planner weighs: a measure of its time that no machine changes."""
    sizes, solve = [], spmdpart.passes.layout.propagate.solve

    def counting(costs, links):
        sizes.extend(link.costs.size * len(link.users) for link in links)
        return solve(costs, links)

    with monkeypatch.context() as patch:
        patch.setattr(spmdpart.passes.layout.propagate, "solve", counting)
        spmdpart.compile(text).report()
    return sum(sizes)


def matmuls(axes, layers):
    return f"""
        mesh {", ".join(f"{axis} = 2" for axis in axes)}
        input h: f32[64, 64] on [({", ".join(axes[::2])},), _]
        param w: f32[{layers}, 64, 64] on [_, _, ({", ".join(axes[1::2] or axes)},)]
        for layer in range({layers}) {{ h = relu(h @ w[layer]) }}
        output h
    """


def test_planning_does_not_explode_with_the_axes(monkeypatch):
    assert problem_size(monkeypatch, matmuls("abcde", 1)) < 50_000


def test_planning_grows_no_faster_than_the_layers(monkeypatch):
    assert problem_size(monkeypatch, matmuls("a", 64)) < 10 * problem_size(monkeypatch, matmuls("a", 8))
