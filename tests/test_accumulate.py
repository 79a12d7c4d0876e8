"""Several batches in a step, against plain JAX on one large batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import spmdpart
from spmdpart.ir.graph import walk
from spmdpart.train.settings import Phase, Settings
from spmdpart.train.trainer import Trainer

COUNT = 3
HEAD = """
    import nn
    import routers
    mesh data = 2, stage = 1
    const B = 4
    input x: f32[B, 5, 4] on [data, _, _]
    input ids: i32[B, 5]
    input valid: bool[B, 5]
    input seed: i32[]
    param w: f32[4, 4]
    h = tanh(x @ w)
    e = sum(h * h, axis=-1)
"""


def data(size):
    """The last batch has no valid entry, and the first has few labels."""
    rng, rows = np.random.default_rng(0), COUNT * size
    ids, valid = rng.integers(0, 4, (rows, 5), np.int32), rng.random((rows, 5)) < 0.6
    ids[:size, 1:], valid[-size:] = -100, False
    return {"x": rng.standard_normal((rows, 5, 4), np.float32), "ids": ids, "valid": valid}


def cut(large):
    seeds = [{"seed": np.int32(number)} for number in range(COUNT)]
    return [{name: np.split(x, COUNT)[number] for name, x in large.items()} | seed for number, seed in enumerate(seeds)]


def step(model, batches, held_out=False):
    """The outputs, state and gradients of a first step, and the weights that it starts from."""
    trainer = Trainer(model, Settings((Phase(1, 0.0, 0.0),), clip=0, accumulate=len(batches)))
    weights = jax.device_get(model.init(0))
    state = trainer.start(weights)
    found = {"held out": trainer.evaluate(state.weights, batches)["loss"]} if held_out else {}
    state, result = trainer.compiled(state, *trainer.arguments(batches, 0))
    gradients = {f"grad:{name}": 10 * np.asarray(mu) for name, mu in state.moments["mu"].items()}
    return found | result.outputs | state.weights | gradients | {"tokens": result.tokens}, weights


def energies(w, x):
    return (jnp.tanh(x @ w) ** 2).sum(-1)


# Each loss, the same in JAX, and the tokens that it counts.
LOSSES = {
    "mean(e)": (lambda e, ids, valid, w: e.mean(), lambda ids, valid: ids.size),
    "sum(e)": (lambda e, ids, valid, w: e.sum(), lambda ids, valid: ids.size),
    "0.01 * sum(where(valid, e, 0)) + sum(w * w)": (
        lambda e, ids, valid, w: 0.01 * (e * valid).sum() + (w * w).sum(),
        lambda ids, valid: valid.sum(),
    ),
    "sum(e) / B + sum(e * e / B) + mean(e) / 4": (
        lambda e, ids, valid, w: (e + e * e).sum() / len(e) + e.mean() / 4,
        None,
    ),
    "sum(e) * (1 / (B * 5)) + sum(mean(e, axis=1))": (lambda e, ids, valid, w: e.mean() + e.mean(1).sum(), None),
    "0.25 * sum(e) + sum(e * e) / 4 + sum(e) / (2 * B)": (
        lambda e, ids, valid, w: (e + e * e).sum() / 4 + e.sum() / (2 * len(e)),
        None,
    ),
    "mean(sum(h * h, axis=0))": (lambda e, ids, valid, w: e.sum() / 20, None),
    "sum(where(ids >= 0, e, 0)) / sum(ids >= 0) + sum(e * e * valid) / maximum(sum(valid), 1)": (
        lambda e, ids, valid, w: e[ids >= 0].mean() + (e * e)[valid].mean(),
        lambda ids, valid: (ids >= 0).sum(),
    ),
    "sum(e * (valid / sum(valid)))": (lambda e, ids, valid, w: e[valid].mean(), None),
    "reshape(e, [-1]) @ reshape(valid * 0.5, [-1]) / sum(valid * 0.5) * w[0, 0]": (
        lambda e, ids, valid, w: e[valid].mean() * w[0, 0],
        lambda ids, valid: valid.sum(),
    ),
    "sum(h * h * valid[..., none]) / (sum(valid) * 4)": (
        lambda e, ids, valid, w: e[valid].mean() / 4,
        lambda ids, valid: valid.sum(),
    ),
    "sum(e) / sum(ones_like(e))": (lambda e, ids, valid, w: e.mean(), lambda ids, valid: ids.size),
    "mean(e * (ids - mean(ids)) * rsqrt(mean((ids - mean(ids)) ** 2)))": (
        lambda e, ids, valid, w: (e * (ids - ids.mean()) / ids.std()).mean(),
        None,
    ),
}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_and_its_gradient_are_those_of_one_large_batch(loss, size):
    formula, tokens = LOSSES[loss]
    large = data(size)

    def reference(w):
        return formula(energies(w, large["x"]), large["ids"], large["valid"], w)

    found, weights = step(spmdpart.compile(f"{HEAD}output loss = {loss}", consts={"B": size}), cut(large), True)
    value, gradient = jax.value_and_grad(reference)(weights["w"])
    assert_close(found, {"loss": value, "held out": value, "grad:w": gradient})
    assert tokens is None or found["tokens"] == tokens(large["ids"], large["valid"])


def with_lines(text):
    return text.replace("; ", "\n")


def assert_is_one_large_batch(text, size, head=HEAD):
    large, text = data(size), with_lines(text)
    model = spmdpart.compile(head + text, consts={"B": size} if head is HEAD else {})
    found, _ = step(model, cut(large), held_out=True)
    whole = spmdpart.compile(HEAD + text, consts={"B": COUNT * size}, mesh={"data": 1}, grad="loss")
    expected = whole(**whole.init(0), **large, seed=0)
    assert_close(found, {**expected, "held out": expected["loss"]})


SHARES = [
    "output loss = sum(where(valid, e / len(e), 0))",
    "output loss = sum(0.5 * (e / len(e))) + sum(sum(e * e / len(e), axis=1))",
    "n = sum(one_hot(ids % 2, 2), (0, 1)); output loss = mean(e / n[ids % 2])",
]
SIZES = [
    "output loss = sum(tanh(e / B) + e) + sum(e * full([B, 5], 1 / B)) + sum(e / (B * (ids % 4 + 1)))",
    "output loss = mean(e) + sum(w * w) / B + sum(e * e) / (B * 5 - 1)",
    "output average = mean(e); output loss = average * B + sum(e * e) * (1 / B)",
    f"output loss = sum(e) / B + sum(e) / 4 + sum(e * e) / 20 + sum(tanh(e)) * ({COUNT} / B)",
    "state seen: i32[] = zeros; seen = seen + B; output loss = mean(e * seen)",
    "output padding = B * 5 - sum(valid); output length = sum(valid) // B; output loss = mean(e)",
    "output loss = sum(e[arange(B), ids[:, 0] % 5] / B * 0.5)",
    "t = 0; repeat s in 5 {; t = t + sum(tanh(e[:, s] / B)); }; output loss = t",
    "output loss = sum(e) / sum(ones([B, 7])) * mean(ones([B, 3]))",
    "output loss = sum(grad(mean(e), x) ** 2) + mean(grad(sum(e * e), x) ** 2)",
]


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("text", SHARES + SIZES)
def test_the_batchs_size_is_that_of_the_step_wherever_it_stands(text, size):
    assert_is_one_large_batch(text, size)


@pytest.mark.parametrize("text", SHARES)
def test_shares_of_a_batch_whose_size_is_written_as_a_number_are_those_of_the_step(text):
    assert_is_one_large_batch(text, 6, HEAD.replace("[B,", "[6,"))


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    "body",
    [
        "t = t + sum(e[:, s] * valid[:, s]); n = n + sum(valid[:, s])",
        "n = n + sum(valid[:, s]); t = t + sum(e[:, s] / (1 + n)) + sum(e[:, s] / (1 + sum(valid[:, s])))",
        "c = 1 + sum(valid[:, s]); repeat r in 2 {; n = n + sum(ids[:, s] > r); t = t + sum(e[:, r] * c / (1 + n)); }",
    ],
)
def test_a_count_that_a_loop_takes_is_that_of_the_step(body, size):
    assert_is_one_large_batch(f"t, n = 0, 0; repeat s in 5 {{; {body}; }}; output loss = t / n + mean(e * n)", size)


def test_a_constant_in_an_imported_file_is_not_taken_for_a_count(tmp_path):
    (tmp_path / "terms.spmd").write_text("def penalty(e) { return 0.25 * sum(e) + mean(e) }")
    (tmp_path / "main.spmd").write_text(f"{HEAD}import terms\noutput loss = terms.penalty(e)")
    found, weights = step(spmdpart.load(tmp_path / "main.spmd"), cut(large := data(4)))
    e = energies(weights["w"], large["x"])
    assert_close(found, {"loss": e.sum() / 4 + e.mean()})


def test_a_batch_whose_size_is_written_as_a_number_has_its_means_too():
    large, text = data(4), HEAD.replace("[B,", "[4,") + "output loss = mean(e) + sum(e * e) / 4 + 0.01 * sum(e)"
    found, weights = step(spmdpart.compile(text), cut(large))
    e = energies(weights["w"], large["x"])
    assert_close(found, {"loss": e.mean() + (e * e).sum() / len(e) + 0.01 * e.sum()})


@pytest.mark.parametrize("size", [1, 4])
def test_extremes_counts_and_state_are_those_of_one_large_batch(size):
    text = """
        state steps: i32[] = zeros
        state peak: f32[4] = zeros
        state average: f32[4] = ones
        state seen: i32[4] = zeros
        steps, peak, average = steps + 1, maximum(peak, max(h, axis=[0, 1])), 0.5 * average + mean(h, axis=[0, 1])
        seen = seen + count_indices(ids, 4)
        output loss = mean(e)
        output most = max(e)
        output least = min(ids)
        output some = any(valid)
        output every = all(ids >= 0)
        output many = sum(valid) > sum(ids == 0)
        output count = sum(valid)
        output perplexity = exp(loss)
        output width = 4 + sum(w > 9)
    """
    large = data(size)
    found, weights = step(spmdpart.compile(HEAD + text, consts={"B": size}), cut(large))
    h, e, ids, valid = np.tanh(large["x"] @ weights["w"]), energies(weights["w"], large["x"]), *list(large.values())[1:]
    state = {"steps": 1, "peak": h.max((0, 1)), "average": 0.5 + h.mean((0, 1)), "seen": np.bincount(ids[ids >= 0])}
    tests = {"some": True, "every": False, "many": valid.sum() > (ids == 0).sum()}
    numbers = {"most": e.max(), "least": -100, "count": valid.sum(), "perplexity": np.exp(e.mean()), "width": 4}
    assert_close(found, state | tests | numbers)


ROUTED = """
    const masked = true, flat = false, microbatches = 1
    h, real = (reshape(h, [-1, 4]), reshape(valid, [-1])) if flat else (h, valid)
    aux_loss, load, score = 0.0, zeros([4], i32), 0.0
    repeat layer in 2 (pipeline=stage, microbatches=microbatches) {
        param wg: f32[4, 4]
        state bias: f32[4] = zeros
        routes = routers.group_limited(sigmoid(h @ wg), 2, 2, 2, bias, mask=real if masked else none)
        bias = routers.balanced_bias(bias, routes)
        h = h + nn.experts(h, routes, 3)
        aux_loss, load, score = aux_loss + routes.aux_loss, load + routes.load, score + imbalance(routes, 2)
    }
    output aux_loss
    output load
    output score
    output loss = mean(h * h)
"""


@pytest.mark.parametrize(
    ("size", "consts", "stages"),
    [(4, {}, 1), (4, {"masked": False}, 1), (1, {"flat": True}, 1), (4, {"flat": True, "microbatches": 2}, 2)],
)
def test_a_routers_bias_moves_once_by_the_load_of_the_whole_step(size, consts, stages):
    large = data(size)
    found, _ = step(spmdpart.compile(HEAD + ROUTED, consts=consts | {"B": size}, mesh={"stage": stages}), cut(large))
    whole = spmdpart.compile(HEAD + ROUTED, consts=consts | {"B": COUNT * size}, mesh={"data": 1}, grad="loss")
    assert_close(found, whole(**whole.init(0), **large, seed=0))
    assert np.isin(np.abs(found["layer.bias"]), np.float32([0, 0.001])).all()


def test_a_count_of_noise_is_that_of_all_batches():
    text = "chosen = random_uniform(seed, e.shape) < 0.5\noutput chosen\noutput e\n"
    model = spmdpart.compile(f"{HEAD}{text}output loss = sum(where(chosen, e, 0)) / sum(chosen)")
    found, weights = step(model, batches := cut(data(4)))
    each = [model(**weights, **batch) for batch in batches]
    chosen = np.concatenate([np.asarray(outputs["e"])[outputs["chosen"]] for outputs in each])
    assert_close(found, {"loss": chosen.mean(), "tokens": len(chosen)})


def pairs_of_rows(e):
    return (e @ e.T).mean() + jnp.tanh(e @ e.T / 9).sum() / 12


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        ("mean((e - mean(e, axis=0)) ** 2)", lambda e: e.var(0).mean()),
        ("mean(logsumexp(e @ transpose(e), axis=1))", lambda e: jax.nn.logsumexp(e @ e.T, 1).mean()),
        ("sum(e * e / sum(e))", lambda e: (e * e / e.sum()).sum()),
        ("logsumexp(9 * e)", lambda e: jax.nn.logsumexp(9 * e) + np.log(COUNT)),
        ("e[0, 0] + mean(sort(e, axis=0)[:2])", lambda e: e[0, 0] + jnp.sort(e, 0)[:2].mean()),
        ("mean(e @ transpose(e)) + sum(tanh(e @ transpose(e) / 9)) / (B * (B - 1))", pairs_of_rows),
        ("mean(tanh(sum(e @ transpose(e), axis=1) * 0.1 / B))", lambda e: jnp.tanh(0.1 * (e @ e.T).mean(1)).mean()),
        ("sum(0.5 * (logsumexp(e @ transpose(e), axis=1) / B))", lambda e: jax.nn.logsumexp(e @ e.T, 1).mean() / 2),
        ("sum(e[:, 0] * (arange(B) / B)) / B", lambda e: (e[:, 0] * jnp.arange(4) / 4).mean()),
        ("mean(e * e[(arange(B) + 1) % B])", lambda e: (e * jnp.roll(e, -1, 0)).mean()),
        ("mean(e[cast(e[:, 0] > -1, i32) * (B - 1)])", lambda e: e[3].mean()),
        ("mean(e * argsort(e, axis=0) / B)", lambda e: (e * jnp.argsort(e, 0) / 4).mean()),
        (
            "cumsum(e[:, 0])[-1] / B + mean(e[0] / sum(e[0]) * e)",
            lambda e: e[:, 0].mean() + (e[0] / e[0].sum() * e).mean(),
        ),
        ("mean(sum(e @ transpose(e), axis=1) / B)", lambda e: (e @ e.T).mean()),
        ("mean(tanh(e * B / sum(e, axis=0)))", lambda e: jnp.tanh(e / e.mean(0)).mean()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_mixes_rows_is_the_mean_over_the_batches(loss, formula):
    found, weights = step(spmdpart.compile(f"{HEAD}output loss = {loss}"), batches := cut(data(4)))
    value, gradient = jax.value_and_grad(lambda w: sum(formula(energies(w, b["x"])) for b in batches) / COUNT)(
        weights["w"]
    )
    assert_close(found, {"loss": value, "grad:w": gradient})


def test_a_statistic_that_feeds_itself_in_a_loop_stays_with_each_batch():
    text = "y = x[..., 0]; repeat s in 2 {; y = tanh(y - mean(y)); }; output loss = mean(e * y)"
    model = spmdpart.compile(HEAD + with_lines(text))
    found, weights = step(model, batches := cut(data(4)))
    assert_close(found, {"loss": np.mean([model(**weights, **batch)["loss"] for batch in batches])})


def test_a_program_that_unrolls_its_batch_has_its_means_too():
    assert_is_one_large_batch("t = 0; for i in range(B) {; t = t + sum(e[i]); }; output loss = t / B + mean(e * e)", 4)


def test_a_capacity_that_follows_the_batch_is_that_of_each_batch():
    text = """
        flat = reshape(h, [-1, 4])
        routes = route_topk(softmax(flat), 2, capacity=B)
        output loss = mean(nn.experts(flat, routes, 3) ** 2)
    """
    model = spmdpart.compile(HEAD + text, grad="loss")
    found, weights = step(spmdpart.compile(HEAD + text), batches := cut(data(4)))
    each = [model(**weights, **batch) for batch in batches]
    assert_close(found, {name: np.mean([outputs[name] for outputs in each], 0) for name in each[0]})


def test_a_loss_that_is_not_linear_in_its_sums_is_exact_and_its_gradient_is_the_batches_mean():
    found, weights = step(spmdpart.compile(f"{HEAD}output loss = sqrt(mean(e))"), batches := cut(data(4)))
    gradient = jax.grad(lambda w: sum(jnp.sqrt(energies(w, b["x"]).mean()) for b in batches) / COUNT)(weights["w"])
    assert_close(found, {"loss": np.sqrt(energies(weights["w"], data(4)["x"]).mean()), "grad:w": gradient})


def test_state_that_is_made_of_rows_passes_from_batch_to_batch_with_its_counter():
    text = """
        state queue: f32[16, 5] = zeros
        state end: i32[] = zeros
        queue, end = dynamic_update_slice(queue, e, end), end + B
        output loss = mean(e)
    """
    found, weights = step(spmdpart.compile(HEAD + text), cut(data(4)))
    assert_close(found, {"queue": np.pad(energies(weights["w"], data(4)["x"]), [(0, 4), (0, 0)]), "end": 12})


def test_accumulation_repeats_no_matmul():
    def flops(count):
        graph = Trainer(model, Settings((Phase(1, 0.0, 0.0),), accumulate=count)).model.compiled.plan.graph
        return sum(node.op.flops(node.types) * times for node, times in walk(graph.nodes))

    model = spmdpart.load("pangu", mesh={"expert": 2})
    assert flops(4) == 4 * flops(1)
