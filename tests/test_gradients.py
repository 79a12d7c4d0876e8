"""The backward pass: its values against `jax.grad`, and its plan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import QUICK, assert_close, sample, xla_bytes

import spmdpart
from spmdpart.ir.graph import walk

LAYERS = """
    mesh data = 4, model = 2
    const L = 6, B = 256, M = 16, H = 32
    input x: f32[B, M] on [data, _]
    param wi: f32[L, M, H] on [_, data, model]
    param wo: f32[L, H, M] on [_, model, data]
    def block(h, wi, wo) { return h + tanh(gelu(h @ wi / 4) @ wo / 4) }
    h = x
    LOOP
    output loss = mean(h * h)
    output dwi = grad(loss, wi)
    output dwo = grad(loss, wo)
"""
PLAIN = "repeat i in L { h = block(h, wi[i], wo[i]) }"
REMAT = "repeat i in L (remat=true) { h = block(h, wi[i], wo[i]) }"
REMAT_CALLS = "for i in range(L) { h = remat(block)(h, wi[i], wo[i]) }"


def layers(loop, **options):
    return spmdpart.compile(LAYERS.replace("LOOP", loop), **options)


@jax.jit
def plain_layers(values):
    def loss(wi, wo):
        def block(h, w):
            return h + jnp.tanh(jax.nn.gelu(h @ w[0] / 4) @ w[1] / 4), None

        return jnp.mean(jax.lax.scan(block, values["x"], (wi, wo))[0] ** 2)

    value, (dwi, dwo) = jax.value_and_grad(loss, (0, 1))(values["wi"], values["wo"])
    return {"loss": value, "dwi": dwi, "dwo": dwo}


def moves(model, axis):
    return sorted((c["phase"], c["kind"], c["times"]) for c in model.report()["collectives"] if c["axes"] == [axis])


@pytest.mark.parametrize(
    ("loop", "data", "model"),
    [(PLAIN, 1, 1), (PLAIN, 4, 2), (PLAIN, 2, 3), (REMAT, 4, 2), (REMAT, 3, 1), (REMAT_CALLS, 4, 1)],
)
def test_gradients_of_layers_equal_jaxs(loop, data, model):
    model = layers(loop, mesh={"data": data, "model": model})
    values = sample(model)
    assert_close(model(**values), plain_layers(values))


@pytest.mark.parametrize("loop", [PLAIN, REMAT])
def test_split_weights_are_gathered_layer_by_layer_in_both_directions(loop):
    model = layers(loop, mesh={"data": 8, "model": 1}, consts={"B": 1024})
    weights = [(phase == "forward", kind, times) for phase, kind, times in moves(model, "data") if kind != "AllReduce"]
    wanted = [(True, "AllGather", 6), (False, "AllGather", 6), (False, "ReduceScatter", 6)] * 2
    assert sorted(weights) == sorted(wanted)
    shapes = {value.shape for node, _ in walk(model.compiled.final.nodes) for value in node.outputs}
    assert shapes.isdisjoint([(6, 16, 32), (6, 32, 16)])
    assert [model.report()["tensors"][name]["local_shape"] for name in ("dwi", "dwo")] == [[6, 2, 32], [6, 32, 2]]
    assert xla_bytes(model.lower().compile(QUICK)) == model.report()["bytes_per_device"]


def test_a_loop_with_remat_needs_less_memory():
    def temporary_bytes(loop):
        model = layers(loop, consts={"L": 16, "H": 256})
        return model.lower().compile(QUICK).memory_analysis().temp_size_in_bytes

    assert temporary_bytes(REMAT) < temporary_bytes(PLAIN) / 2


def test_a_call_with_remat_keeps_only_its_arguments_for_the_backward_pass():
    def kept_bytes(loop):
        nodes = layers(loop, mesh={"data": 1, "model": 1}, consts={"H": 256}).compiled.final.nodes
        made = {value for node in nodes if node.origin.phase == "forward" for value in node.outputs}
        read = {value for node in nodes if node.origin.phase != "forward" for value in node.uses}
        return sum(value.type.bytes for value in made & read)

    assert kept_bytes(REMAT_CALLS) < kept_bytes(REMAT_CALLS.replace("remat(block)", "block")) / 4


ACCUMULATION = """
    mesh replica = 2, shard = 4
    input x: f32[5, 512, 8] on [_, (replica, shard), _]
    param w: f32[8, 8] on LAYOUT
    total = 0
    repeat microbatch in 5 { total = total + grad(sum(tanh(x[microbatch] @ w)), w) }
    output total on LAYOUT
"""


@pytest.mark.parametrize(
    ("layout", "reductions"),
    [
        ("[_, _]", [("AllReduce", ["replica", "shard"], 1)]),
        ("[shard, _]", [("ReduceScatter", ["shard"], 5), ("AllReduce", ["replica"], 1)]),
    ],
)
def test_accumulation_reduces_once_except_over_axes_that_split_the_weight(layout, reductions):
    model = spmdpart.compile(ACCUMULATION.replace("LAYOUT", layout))
    values, collectives = sample(model), model.report()["collectives"]
    assert [(c["kind"], c["axes"], c["times"]) for c in collectives if "Reduce" in c["kind"]] == reductions
    wanted = jax.jit(jax.grad(lambda w: jnp.tanh(values["x"] @ w).sum()))(values["w"])
    assert_close(model(**values), {"total": wanted})


def test_several_gradients_of_one_loss_share_one_backward_pass():
    nodes = layers(PLAIN).compiled.final.nodes
    assert [node.origin.phase for node in nodes if node.op.block] == ["forward", "backward"]


def test_a_gradient_has_a_gradient():
    model = spmdpart.compile("""
        mesh d = 4
        input x: f32[10, 6] on [d, _]
        param w: f32[3, 6, 6] on [_, _, d]
        h = x
        repeat i in 3 { h = tanh(h @ w[i] / 2) }
        output dw = grad(sum(grad(sum(h), x) ** 2), w)
    """)
    values = sample(model)

    def penalty(w):
        slope = jax.grad(lambda x: jax.lax.scan(lambda h, w: (jnp.tanh(h @ w / 2), None), x, w)[0].sum())(values["x"])
        return (slope**2).sum()

    assert_close(model(**values), {"dw": jax.jit(jax.grad(penalty))(values["w"])})


def test_bf16_compute_gives_f32_gradients():
    model = spmdpart.compile("""
        mesh d = 4
        input x: bf16[64, 16] on [d, _]
        param w: f32[16, 16] on [d, _]
        output dw = grad(mean(cast(tanh(x @ cast(w, bf16) / 4), f32)) * 64, w)
    """)
    values = sample(model)
    wanted = jax.jit(jax.grad(lambda w: jnp.tanh(values["x"].astype(np.float32) @ w / 4).mean() * 64))(values["w"])
    assert model(**values)["dw"].dtype == np.float32
    assert_close(model(**values), {"dw": wanted}, tolerance=0.01)


def test_what_the_loss_does_not_depend_on_has_a_zero_gradient():
    model = spmdpart.compile("""
        mesh d = 4
        param used: f32[6] on [d]
        param stopped: f32[6] on [d]
        param idle: f32[6] on [d]
        a, b, c = grad(sum(used * stop_gradient(stopped)), [used, stopped, idle])
        output gradients = stack([a, b, c])
    """)
    values = sample(model)
    assert_close(model(**values), {"gradients": [values["stopped"], np.zeros(6), np.zeros(6)]})


def test_a_gradient_in_a_loop_reaches_the_stack_that_the_loop_slices():
    model = spmdpart.compile("""
        mesh d = 2
        input x: f32[4, 6] on [d, _]
        param w: f32[3, 6, 6]
        total = 0
        repeat i in 3 { total = total + grad(sum(tanh(x @ w[i])), w) }
        output total
    """)
    values = sample(model)
    assert_close(model(**values), {"total": jax.jit(jax.grad(lambda w: jnp.tanh(values["x"] @ w).sum()))(values["w"])})


@pytest.mark.parametrize(
    "rows",
    ["remat(expert)(dispatch(x, routes), w * 2)", "sum(stack([expert(dispatch(x, routes), w * 2)] * 2), 0) / 2"],
    ids=["remat", "stack"],
)
def test_packed_rows_have_gradients_with_one_expert_on_each_device(rows):
    model = spmdpart.compile(f"""
        mesh e = 4
        input x: f32[8, 6] on [e, _]
        param w: f32[4, 6, 6] on [e, _, _]
        def expert(rows, w) {{ return tanh(einsum("ecm,emn->ecn", rows, w)) }}
        routes = route(arange(8)[:, none] % 4, 1.0, count=4)
        output dw = grad(sum(combine({rows}, routes) ** 2), w)
    """)
    values = sample(model)

    def loss(w):
        return (jnp.tanh(jnp.einsum("tm,tmn->tn", values["x"], 2 * w[np.arange(8) % 4])) ** 2).sum()

    assert_close(model(**values), {"dw": jax.jit(jax.grad(loss))(values["w"])})


def test_packed_rows_can_be_sliced_along_a_split_width():
    model = spmdpart.compile("""
        mesh m = 2
        input x: f32[8, 3] on [_, _]
        param w: f32[2, 3, 256] on [_, _, m]
        routes = route(arange(8)[:, none] % 2, 1.0, count=2)
        output y = combine(einsum("ecm,emn->ecn", dispatch(x, routes), w)[..., 126:130], routes)
        output dx = grad(sum(y * y), x)
    """)
    x, w = sample(model).values()
    chosen = w[np.arange(8) % 2, :, 126:130]
    y = np.einsum("tm,tmn->tn", x, chosen)
    assert "realign(" in model.emit()
    assert_close(model(x=x, w=w), {"y": y, "dx": np.einsum("tn,tmn->tm", 2 * y, chosen)})


@pytest.mark.parametrize(
    ("target", "use"), [("x.T", "a.T"), ("reshape(x, [6])", "reshape(a, [2, 3])"), ("ones([2, 3])", "a")]
)
def test_a_tensor_that_would_be_simplified_away_has_its_gradient(target, use):
    model = spmdpart.compile(f"input x: f32[2, 3]\na = {target}\na = grad(sum({use} * x), a)\noutput y = {use}")
    assert_close(model(**(values := sample(model))), {"y": values["x"]})


TWINS = {
    "equal calls": "a, b = exp(x), exp(x)\noutput g = grad(sum(a + 10 * b), a)",
    "a whole slice": "a = x[:]\noutput g = grad(sum(a + 10 * x), a)",
    "a needless cast": "a = cast(x, f32)\noutput g = grad(sum(a + 10 * x), a)",
    "another name for the same tensor": "a = exp(x)\nb = a\noutput g = grad(sum(a) / 2 + sum(b) / 2, b)",
    "a second name": "b = exp(x)\na = b\noutput g = grad(sum(a) / 2 + sum(b) / 2, a)",
    "a function's result": "def f(v) {\nh = exp(v)\nreturn h, sum(h)\n}\na, l = f(x)\noutput g = grad(l, a)",
    "a written layout": "a = shard(x, [_])\noutput g = grad(sum(a + 10 * x), a)",
    "entries of a list": "both = [-x, -x]\noutput g = grad(sum(both[0] + 10 * both[1]), both[0])",
    "an argument": "def f(a) { return grad(sum(a + 10 * exp(x)), a) }\noutput g = f(exp(x))",
    "one of several results": "a, _ = top_k(x, 2)\nb, _ = top_k(x, 2)\noutput g = grad(sum(a + 10 * b), a)",
    "in a loop": "g = x * 0\nrepeat i in 2 {\na, b = x[i], x[i]\ng = g + grad(a + 10 * b, a) / 2\n}\noutput g",
    "a param of one trip": "g = x\nrepeat i in 1 {\nparam w: f32[2]\ng = grad(sum(w[none]), w)\n}\noutput g",
    "a state": "state c: f32[2]\noutput g = grad(sum(c), c)",
}


@pytest.mark.parametrize("layouts", [{}, {"*a": "[d]"}], ids=["", "with a layout from outside"])
@pytest.mark.parametrize("text", TWINS.values(), ids=TWINS)
def test_a_names_gradient_is_its_own(text, layouts):
    model = spmdpart.compile(f"mesh d = 2\ninput x: f32[2]\nextra = x\n{text}", layouts=layouts)
    assert_close(model(**sample(model)), {"g": [1, 1]})


def test_a_gradient_by_a_tensor_that_nothing_can_use_is_refused():
    with pytest.raises(spmdpart.Error, match="computed anew"):
        spmdpart.compile("input x: f32[2]\noutput g = grad(sum(exp(x)), exp(x))")
