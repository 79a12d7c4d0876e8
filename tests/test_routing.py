"""Every router against a loop over tokens, on ordinary and awkward batches."""

from typing import NamedTuple

import numpy as np
import pytest

import spmdpart

G, S, M, E = 4, 12, 5, 8
PROGRAM = f"""
import routers
mesh d = 4, t = 2
input x: f32[{G}, {S}, {M}] on [d, _, _]
input gates: f32[{G}, {S}, {E}]
input noise: f32[{G}, {S}]
input mask: bool[{G}, {S}]
input scale: f32[{E}]
input w: f32[{E}, {M}, 6] on [d, _, t]
routes = ROUTER
output y = combine(cos(einsum("egcm,emn->egcn", dispatch(x, routes), w)), routes)
output weights = routes.weights
output kept = routes.kept
output load = routes.load
output dropped = routes.dropped
output aux_loss = routes.aux_loss
output score = imbalance(routes, 4)
"""


class Choice(NamedTuple):
    expert: int
    weight: float
    is_wanted: bool = True


def ranked(scores, candidates=range(E)):
    return sorted(candidates, key=lambda candidate: -scores[candidate])


def top2(v, g, s, noisy=True):
    gates = v["gates"][g, s]
    first, second = ranked(gates)[:2]
    share = gates[second] / (gates[first] + gates[second])
    return [Choice(first, 1 - share), Choice(second, share, not noisy or 2 * share > v["noise"][g, s])]


def topk(v, g, s, k=3, normalize=True):
    gates = v["gates"][g, s]
    best = ranked(gates)[:k]
    return [Choice(e, gates[e] / (gates[best].sum() if normalize else 1)) for e in best]


def grouped(v, g, s):
    gates = v["gates"][g, s]
    return [
        Choice(e, gates[e] * v["scale"][e]) for start in range(0, E, 2) for e in ranked(gates, [start, start + 1])[:1]
    ]


def own(v, g, s):
    return [Choice(s % E, 0.5), Choice(s, 0.5, s < E and v["noise"][g, s] < 0.5)]


def group_limited(v, g, s):
    gates = v["gates"][g, s]
    biased = gates + v["scale"]
    groups = ranked(biased.reshape(4, 2).sum(1), range(4))[:2]
    best = ranked(biased, [e for e in range(E) if e // 2 in groups])[:3]
    return [Choice(e, 2.5 * gates[e] / gates[best].sum()) for e in best]


def expert_choice(v, g, s):
    real = np.flatnonzero(v["mask"][g])
    return [Choice(e, v["gates"][g, s, e], s in ranked(v["gates"][g, :, e], real)[:3]) for e in range(E)]


OWN = f"stack([arange({S}) % {E}, arange({S})], -1) + zeros([{G}, 1, 1], i32)"
ROUTERS = {
    "top2": ("route_top2(gates, 3, noise=noise, mask=mask)", top2, 3),
    "top2 with room for all": ("route_top2(gates, 40, mask=mask)", lambda *a: top2(*a, noisy=False), 40),
    "topk": ("route_topk(gates, 3, mask=mask)", topk, None),
    "switch": ("route_topk(gates, 1, false, capacity=2, mask=mask)", lambda *a: topk(*a, 1, False), 2),
    "grouped": ("route_grouped(gates, 4, groups=4, scale=scale, mask=mask)", grouped, None),
    "own": (f"route({OWN}, 0.5, {E}, 2, mask, (arange(2) == 0) | (noise[..., none] < 0.5), gates)", own, 2),
    "group-limited": ("routers.group_limited(gates, 3, 4, 2, bias=scale, scale=2.5, mask=mask)", group_limited, None),
    "expert choice": ("routers.expert_choice(gates, 3, mask)", expert_choice, 3),
}


def balance(v, tokens, choices):
    chosen = [choice.expert for token in tokens for choice in choices[token] if choice.is_wanted]
    return E * np.mean([v["gates"][token] for token in tokens], 0) @ np.bincount(chosen, minlength=E) / len(chosen)


def reference(v, choose, capacity, per_group, k):
    choices = {(g, s): choose(v, g, s) for g, s in np.argwhere(v["mask"])}
    y, weights, kept = np.zeros((G, S, 6)), np.zeros((G, S, k)), np.zeros((G, S, k), bool)
    taken, dropped = np.zeros((G, E), int), 0
    for rank in range(k):
        for (g, s), token in choices.items():
            expert, weight, is_wanted = token[rank]
            if is_wanted and taken[g, expert] == capacity:
                dropped += 1
            elif is_wanted:
                taken[g, expert] += 1
                weights[g, s, rank], kept[g, s, rank] = weight, True
                y[g, s] += weight * np.cos(v["x"][g, s] @ v["w"][expert])
    batches = [[token for token in choices if token[0] == g] for g in range(G)] if per_group else [list(choices)]
    counted = {token: listed[:1] if per_group else listed for token, listed in choices.items()}
    aux_loss = np.mean([balance(v, tokens, counted) for tokens in batches if tokens] or [0])
    score = np.ptp(taken.sum(0).reshape(4, -1).sum(1)) / max(len(choices), 1)
    return {
        "y": y,
        "weights": weights,
        "kept": kept,
        "load": taken.sum(0),
        "dropped": dropped,
        "aux_loss": aux_loss,
        "score": score,
    }


def batch(kind):
    rng = np.random.default_rng(1)
    shapes = {"x": (G, S, M), "w": (E, M, 6), "scale": (E,), "gates": (G, S, E)}
    v = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    gates = np.exp(v["gates"] * (kind != "tied") + 6 * (kind == "skewed") * (np.arange(E) < 2))
    mask = np.full((G, S), kind != "empty")
    if kind == "padded":
        mask = (rng.random((G, S)) < 0.5) & (np.arange(G) > 0)[:, None]
    gates = np.where(mask[..., None], gates / gates.sum(-1, keepdims=True), np.nan).astype(np.float32)
    return v | {"gates": gates, "mask": mask, "noise": rng.random((G, S), np.float32)}


@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_matches_its_token_loop(name):
    router, choose, capacity = ROUTERS[name]
    model = spmdpart.compile(PROGRAM.replace("ROUTER", router))
    for kind in ("ordinary", "skewed", "tied", "padded", "empty"):
        values = batch(kind)
        results = model(**values)
        wanted = reference(values, choose, capacity, name.startswith("top2"), results["kept"].shape[-1])
        for field, value in wanted.items():
            np.testing.assert_allclose(np.asarray(results[field], float), value, atol=2e-5, err_msg=f"{field}, {kind}")
        assert name != "grouped" or results["score"] == 0


def test_no_mask_is_a_mask_of_all_tokens():
    program = f"input gates: f32[{G}, {S}, {E}]\n"
    for number, call in enumerate(["route_top2(gates, 2", "route_topk(gates, 3", "route_grouped(gates, 4, 2"]):
        program += f"""
            a, b = {call}), {call}, mask=ones([{G}, {S}], bool))
            output y{number} = [a.aux_loss - b.aux_loss, imbalance(a, 4) - imbalance(b, 4), a.dropped - b.dropped]
        """
    for difference in spmdpart.compile(program)(gates=batch("ordinary")["gates"]).values():
        np.testing.assert_allclose(difference, 0, atol=1e-6)


def test_padding_with_nan_gates_gets_a_zero_gradient():
    program = f"import routers\ninput gates: f32[{G}, {S}, {E}]\ninput mask: bool[{G}, {S}]\n"
    calls = ["route_top2(gates, 2", "route_grouped(gates, 4, 2", "routers.group_limited(gates, 3, 4, 2"]
    for number, call in enumerate([*calls, "routers.expert_choice(gates, 3"]):
        program += f"r = {call}, mask=mask)\noutput y{number} = grad(r.aux_loss + sum(r.weights ** 2), gates)\n"
    values = batch("padded")
    for gradient in map(np.asarray, spmdpart.compile(program)(gates=values["gates"], mask=values["mask"]).values()):
        assert np.isfinite(gradient).all() and gradient.any() and not gradient[~values["mask"]].any()


def test_the_bias_moves_against_the_load():
    model = spmdpart.compile("""
        import routers
        state bias: f32[4]
        routes = route(cast([[0], [0], [1], [3]], i32), 1.0, 4)
        bias = routers.balanced_bias(bias, routes, rate=0.5)
    """)
    np.testing.assert_array_equal(model(bias=np.zeros(4, np.float32))["bias"], [-0.5, 0, 0.5, 0])


VANISHING = [
    "route_top2(scores, 4)",
    "route_top2(scores, 4, noise=full([S], 0.5), mask=arange(S) > 0)",
    "route_topk(scores, 1)",
    "route_topk(scores, 3)",
    "route_grouped(scores, 2, 2)",
    "routers.group_limited(scores, 2, 2, 1, scale=2.5)",
    "routers.group_limited(scores, 2, 2, 1, normalize=false)",
    "routers.expert_choice(scores, 2)",
]


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_vanishing_scores_give_finite_weights_losses_and_gradients(dtype):
    logits = np.arange(0, -112, -0.5)[:, None] - [0, 0.25, 0.5, 1]
    tiny = 2.0 ** -np.arange(len(logits))[:, None] * [1, 0.5, 0.25, 0]  # through the subnormals of each dtype, to zero
    program = f"import routers\nconst S = {2 * len(tiny)}\ninput z: {dtype}[S // 2, 4]\ninput s: {dtype}[S // 2, 4]\n"
    for number, router in enumerate(VANISHING):
        program += f"""
            scores = concatenate([sigmoid(z), s])
            r = {router}
            loss = 10 * sum(cast(r.weights[:, 0], f32)) + r.aux_loss
            output weights{number} = r.weights
            output loss{number} = loss
            output gradients{number} = grad(loss, [z, s])
        """
    results = spmdpart.compile(program)(z=logits, s=tiny)
    assert [name for name, x in results.items() if not np.isfinite(np.asarray(x, float)).all()] == []


@pytest.mark.parametrize(("dtype", "small", "smaller"), [("f32", 2**-90, 2**-120), ("f16", 2**-11, 2**-22)])
def test_small_scores_keep_their_shares_until_they_are_zero(dtype, small, smaller):
    model = spmdpart.compile(f"""
        input scores: {dtype}[4, 2]
        output weights = route_topk(scores, 2).weights
        output gradient = grad(sum(weights[:, 0]), scores)
    """)
    results = model(scores=np.outer([1 / 4, small, smaller, 0], [3, 1]))
    np.testing.assert_array_equal(results["weights"], [[0.75, 0.25]] * 3 + [[0, 0]])
    np.testing.assert_array_equal(results["gradient"], np.outer([4, 1 / small, 0, 0], [1 / 16, -3 / 16]))


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4)])
def test_a_batch_without_tokens_has_no_loss(shape):
    losses = "[route_top2(gates, 2).aux_loss, route_topk(gates, 2).aux_loss]"
    model = spmdpart.compile(f"input gates: f32{list(shape)}\noutput losses = {losses}")
    np.testing.assert_array_equal(model(gates=np.zeros(shape))["losses"], [0, 0])
