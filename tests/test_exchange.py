"""The exchanges in rounds and in two levels: when the planner picks them, what they move, and what they compute."""

import os
import random
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from support import QUICK, SLOW, assert_close, sample, xla_bytes

import spmdpart
from spmdpart.cli.views.summary import traffic_line
from spmdpart.compiler.decisions import Decisions
from spmdpart.compiler.search import Search
from spmdpart.grammar.elaborate import constant_expression
from spmdpart.ir.graph import walk
from spmdpart.ir.ops import Dispatch
from spmdpart.ir.ops.exchange import Rounds, SendRows
from spmdpart.ir.types import DType
from spmdpart.kernels.collectives import Ranks
from spmdpart.kernels.exchange import emulate_ragged_all_to_all, line_up, send_ragged, send_trimmed
from spmdpart.machine.hardware import Hardware, Level
from spmdpart.machine.profile import load_hardware
from spmdpart.passes.layout.exchange import is_exchange
from spmdpart.passes.layout.options import Options
from spmdpart.passes.local.overlap.chunks import rounds_in_chunks
from spmdpart.passes.local.pack import pack

WITH_EXCHANGES = Decisions(minimises_time=True, exchanges=True)
LAYER = """
import nn
mesh stage = 1, data = 1, node = 1, expert = 8, model = 1
const G = 8, S = 10, M = 256, H = 48, E = 16, K = 4, C = none, groups = 1, L = 0, remat = false, squash = false
const tokens_on = (data, node, expert), experts_on = (node, expert), shape = [G, S], sequence_on = _

param x: f32[G, S, M] on [tokens_on, sequence_on, _]
param logits: f32[G, S, E] on [tokens_on, sequence_on, _]
input mask: bool[G, S] on [tokens_on, sequence_on]

def mixture(x) {
    gates, real = reshape(softmax(logits), shape + [E]), reshape(mask, shape)
    routes = route_grouped(gates, K, groups, mask=real) if groups > 1 else route_topk(gates, K, capacity=C, mask=real)
    param wi: f32[E, M, H] on [experts_on, _, model]
    param wo: f32[E, H, M] on [experts_on, model, _]
    rows = split(dispatch(reshape(x, shape + [M]), routes), 0, experts_on)
    hidden = tanh(einsum("e...m,emh->e...h", rows, wi) / M)
    rows = einsum("e...h,ehm->e...m", hidden, wo)
    return reshape(combine(tanh(rows) if squash else rows, routes), x.shape)
}

h = x
if L == 0 { h = mixture(h) } else {
    repeat layer in L (remat=remat, pipeline=stage) { h = shard(h + mixture(h), [tokens_on, _, _]) }
}
output y on [tokens_on, sequence_on, _] = h
output loss = sum(sin(y))
"""
LARGE = {"G": 16, "S": 4096, "M": 2048, "H": 1024, "E": 64}


def cluster(chips, ragged=False):
    """A network so slow, and so free of latency, that bytes decide the plan even for tiny tensors."""
    levels = Level("inside", chips, 1e5, 0), Level("between", None, 2.5e4, 0)
    return Hardware("cluster", dict.fromkeys(DType, 1e9), 2**40, 1e12, levels, ragged_all_to_all=ragged)


@pytest.fixture
def bargain(monkeypatch):
    """On so few devices and tokens an exchange barely pays. At this price, every op that can make one does."""
    cost = Options._cost
    monkeypatch.setattr(Options, "_cost", lambda self, s, setting: cost(self, s, setting) / 1000 ** is_exchange(s))
    monkeypatch.setattr(Search, "best", lambda s, given: s.compiled(WITH_EXCHANGES if s.target.hardware else given))
    monkeypatch.setattr("spmdpart.ir.ops.exchange.FEW_TOKENS", 0)


def wide(model, phase="forward"):
    """The collectives that move rows, and not only choices or weights: (op, devices in its group)."""
    nodes = [node for node, _ in walk(pack(model.compiled.partitioned).nodes) if node.transfers]
    nodes = [node for node in nodes if node.origin.phase == phase and node.outputs[0].shape[-1:] >= (128,)]
    return [("rounds" if isinstance(n.op, SendRows) else n.op.name, n.op.group.size) for n in nodes]


def loops_of_rounds(model):
    return sum(isinstance(node.op, Rounds) for node, _ in walk(model.compiled.final.nodes))


def two_levels(nodes, chips, kind="AllToAll"):
    return [("AllGather", nodes), (kind, chips), (kind, chips), ("ReduceScatter", nodes)]


@partial(jax.jit, static_argnums=(3, 4, 5), compiler_options=QUICK)
@partial(jax.value_and_grad, has_aux=True)
def dense_loss(params, chosen, kept, normalize, is_stack, squash):
    gates, h = jax.nn.softmax(params["logits"]), params["x"]
    weights = kept * gates / ((gates * chosen).sum(-1, keepdims=True) if normalize else 1)
    wi, wo = (next(w for name, w in params.items() if name.endswith(end)) for end in ("wi", "wo"))
    for first, second in zip(wi, wo) if is_stack else [(wi, wo)]:
        rows = jnp.einsum("gseh,ehm->gsem", jnp.tanh(jnp.einsum("gsm,emh->gseh", h, first) / h.shape[-1]), second)
        h = (h if is_stack else 0) + jnp.einsum("gsem,gse->gsm", jnp.tanh(rows) if squash else rows, weights)
    return jnp.sin(h).sum(), h


def reference(values, K=4, C=None, groups=1, L=0, squash=False, **_):
    """Every expert on every token, weighted by a mask that NumPy builds."""
    logits, mask = values["logits"], values["mask"]
    G, S, E = logits.shape
    best = np.argsort(-logits.reshape(G, S, groups, -1), kind="stable")[..., : K // groups]
    best = (best + E // groups * np.arange(groups)[:, None]).reshape(G, S, K)
    chosen, kept = np.zeros((2, G, S, E))
    for g, k, s in np.ndindex(G, K, S):
        expert = best[g, s, k]
        chosen[g, s, expert] = 1
        kept[g, s, expert] = mask[g, s] and kept[g, :, expert].sum() < (C or S)
    params = {name: value for name, value in values.items() if name != "mask"}
    (loss, y), gradients = dense_loss(params, chosen, kept, groups == 1, bool(L), squash)
    return {"loss": loss, "y": y} | {f"grad:{name}": gradient for name, gradient in gradients.items()}


def batches(model):
    """Random routes with padding; every token to the last device; and nothing but padding."""
    values = sample(model)
    real, lean = np.ones_like(values["mask"]), np.linspace(0, 8, values["logits"].shape[-1], dtype=np.float32)
    return values, values | {"logits": values["logits"] / 100 + lean, "mask": real}, values | {"mask": ~real}


def check_values(model, consts):
    for values in batches(model):
        assert_close(model(**values), reference(values, **consts))


@pytest.mark.parametrize(
    ("mesh", "consts", "nodes", "chips"),
    [
        ({}, {"C": 3}, 2, 4),
        ({"node": 4, "expert": 2}, {"K": 8, "C": 4}, 4, 2),
        ({"expert": 6}, {"G": 11, "E": 17}, 2, 3),
        ({"expert": 4, "data": 2}, {"L": 2, "H": 8}, 2, 2),
        ({"expert": 4, "model": 2}, {"L": 2, "remat": True}, 2, 2),
    ],
    ids=["one axis", "two axes", "uneven", "data, repeat", "tensor, remat"],
)
def test_two_levels_give_the_values_of_one_device(bargain, mesh, consts, nodes, chips):
    consts = {"C": 2} | consts
    hardware = cluster(chips * mesh.get("model", 1))
    model = spmdpart.compile(LAYER, mesh=mesh, consts=consts, hardware=hardware, grad="loss")
    assert set(two_levels(nodes, chips)) <= set(wide(model)) & set(wide(model, "backward"))
    check_values(model, consts)


@pytest.mark.parametrize(
    ("mesh", "consts", "hardware", "hops"),
    [
        ({}, {"K": 2}, None, [8]),
        ({}, {"K": 3, "E": 29, "G": 11, "squash": True}, cluster(8, ragged=True), [8]),
        ({}, {"K": 2, "groups": 2, "shape": [320]}, cluster(8), [8]),
        ({}, {"K": 2, "tokens_on": "_", "sequence_on": "expert", "G": 2, "S": 160}, None, [8]),
        ({"expert": 4, "data": 2}, {"K": 1, "L": 2}, cluster(8, ragged=True), [4]),
        ({"expert": 4, "model": 2}, {"K": 1, "L": 2, "remat": True}, None, [4]),
        ({}, {"K": 2}, cluster(2), [4, 2]),
        ({"node": 4, "expert": 2}, {"K": 4, "G": 13}, cluster(2, ragged=True), [4, 2]),
        ({}, {"K": 5}, cluster(4), [4]),
    ],
    ids=["top-2", "uneven", "MoGE", "sequence", "data, repeat", "tensor, remat", "hosts", "two axes", "gathered first"],
)
def test_rounds_give_the_values_of_one_device(bargain, mesh, consts, hardware, hops):
    consts = {"S": 40, "M": 128, "H": 8} | consts
    written = {name: constant_expression(x) if isinstance(x, str) else x for name, x in consts.items()}
    model = spmdpart.compile(LAYER, mesh=mesh, consts=written, hardware=hardware, grad="loss")
    assert [size for kind, size in wide(model) if kind == "rounds"] == hops + hops[::-1]
    assert ("rounds", hops[0]) in wide(model, "backward") and loops_of_rounds(model) >= 2
    check_values(model, consts)


@pytest.mark.parametrize("hardware", [cluster(2), cluster(8, ragged=True)], ids=["two hops", "ragged"])
def test_rounds_in_chunks_give_the_same_values(bargain, monkeypatch, hardware):
    monkeypatch.setattr("spmdpart.compiler.compile.overlap", lambda graph, _: next(rounds_in_chunks(graph)))
    consts = {"K": 2, "S": 41, "M": 128, "H": 8}
    model = spmdpart.compile(LAYER, consts=consts, hardware=hardware, grad="loss")
    assert any(isinstance(n.op, SendRows) and n.op.hop.chunks == 2 for n, _ in walk(model.compiled.final.nodes))
    check_values(model, consts)


def test_devices_that_meet_in_a_later_hop_agree_on_the_rounds_of_the_first(bargain):
    """Only the first device's tokens crowd one host, so its neighbour alone would stop after one round."""
    consts = {"K": 2, "S": 40, "M": 128, "H": 8}
    model = spmdpart.compile(LAYER, consts=consts, hardware=cluster(2), grad="loss")
    values = sample(model)
    values["mask"] = np.ones_like(values["mask"])
    values["logits"] = np.concatenate([batches(model)[1]["logits"][:1], values["logits"][1:]])
    assert_close(model(**values), reference(values, **consts))


def test_a_few_tokens_take_no_loop():
    consts = {"K": 1, "S": 40, "M": 128, "H": 8}
    model = spmdpart.compile(LAYER, consts=consts, hardware=cluster(8, ragged=True), grad="loss")
    assert ("rounds", 8) in wide(model) and not loops_of_rounds(model)
    check_values(model, consts)


def test_skew_takes_rounds_and_no_memory():
    consts = {"K": 1, "S": 1024, "M": 128, "H": 8}
    model = spmdpart.compile(LAYER, consts=consts, grad="loss")
    check_values(model, consts)  # one of its batches sends every token to one device
    own_tokens = 1024 * 128 * 4
    assert (
        spmdpart.compile(LAYER, consts=consts).lower().compile().memory_analysis().temp_size_in_bytes < 8 * own_tokens
    )


def test_the_experts_work_hides_most_of_an_exchange():
    model = spmdpart.compile(LAYER, mesh={"expert": 8}, consts=LARGE | {"K": 2, "S": 16384}, hardware="h100")
    assert wide(model) == [("rounds", 8)] * 2
    assert model.compiled.timing.hidden > 0.4 * model.compiled.timing.communication


@settings(
    max_examples=int(os.environ.get("SPMDPART_PROGRAMS", 80)) // 20,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.integers(0, 2**32).map(random.Random))
def test_drawn_layers_give_the_values_of_one_device_in_any_exchange(bargain, rng):
    meshes = [{}, {"expert": 6}, {"node": 2, "expert": 4}, {"data": 2, "expert": 4}, {"expert": 4, "model": 2}]
    consts = {"G": rng.randint(6, 13), "S": rng.randint(1, 40), "E": rng.randint(8, 19), "K": rng.randint(1, 5)}
    consts |= {"C": rng.choice([None, 1, 3]), "L": rng.choice([0, 2]), "remat": rng.random() < 0.5, "H": 6, "M": 32}
    hardware = cluster(rng.choice([2, 4]), ragged=rng.random() < 0.7)
    check_values(
        spmdpart.compile(LAYER, mesh=rng.choice(meshes), consts=consts, hardware=hardware, grad="loss"), consts
    )


@pytest.mark.parametrize(("capacity", "exchange"), [("4", ("AllToAll", 2)), ("none", ("rounds", 4))])
def test_an_exchange_runs_inside_a_pipeline(bargain, capacity, exchange):
    program = f"""
    import nn
    mesh stage = 2, expert = 4
    param x: f32[8, 40, 256] on [expert, _, _]
    h = x
    repeat layer in 2 (pipeline=stage, microbatches=2) {{
        routes = route_topk(softmax(h[..., :8]), 1 if {capacity} == none else 3, capacity={capacity})
        h = shard(h + nn.experts(h, routes, 48, tanh, experts_on=expert, hidden_on=_, width_on=_) / 9, [expert, _, _])
    }}
    output loss = sum(sin(h))
    """
    model = spmdpart.compile(program, hardware=cluster(2, ragged=True), grad="loss")
    assert exchange in wide(model) and exchange in wide(model, "backward")
    values = sample(model)
    assert_close(model(**values), spmdpart.compile(program, mesh={"stage": 1, "expert": 1}, grad="loss")(**values))


def test_two_levels_move_the_bytes_that_the_report_gives():
    model = spmdpart.compile(LAYER, consts={"C": 3}, hardware=cluster(4), grad="loss")
    assert model.report()["bytes_per_device"] == xla_bytes(model.lower().compile(QUICK))


@pytest.mark.parametrize("mesh", [{"expert": 16}, {"node": 2, "expert": 8}], ids=str)
def test_a_token_crosses_the_slow_level_once_for_each_node(mesh):
    model = spmdpart.compile(LAYER, mesh=mesh, consts=LARGE | {"K": 8, "C": 512}, hardware="h100", grad="loss")
    model.compiled = Search(model.program, model.target).compiled(WITH_EXCHANGES)  # reshards alone come within 1%
    assert wide(model) == wide(model, "backward") == two_levels(2, 8)
    report, tokens = model.report(), 4096 * 2048 * 4
    assert report["mesh"].items() >= mesh.items()
    assert report["bytes_by_level"]["InfiniBand"] == pytest.approx(4 * tokens, rel=0.01)
    assert report["bytes_by_level"]["NVLink"] == pytest.approx(4 * 7 * tokens, rel=0.01)


@pytest.mark.parametrize(
    ("devices", "consts", "ragged", "wanted"),
    [
        (8, {"K": 4, "C": 256}, True, [("AllToAll", 8)] * 2),
        (16, {"K": 1, "C": 64}, True, [("AllToAll", 16)] * 2),
        (16, {"K": 32, "C": 2048}, True, [("AllGather", 16), ("ReduceScatter", 16)]),
        (8, {"K": 2}, True, [("rounds", 8)] * 2),
        (8, {"K": 2}, False, [("rounds", 8)] * 2),
        (16, {"K": 1}, True, [("rounds", 16)] * 2),
        (16, {"K": 4, "H": 128}, True, two_levels(2, 8, "rounds")),
        (64, {"K": 8, "G": 64, "E": 256}, True, [("rounds", 8)] * 4),
        (2, {"K": 8}, True, [("AllGather", 2), ("ReduceScatter", 2)]),
        (8, {"K": 8, "groups": 8}, True, [("AllGather", 8), ("ReduceScatter", 8)]),
    ],
    ids=str,
)
def test_the_planner_picks_the_exchange_that_pays(devices, consts, ragged, wanted):
    hardware = replace(load_hardware("h100"), ragged_all_to_all=ragged)
    assert wide(spmdpart.compile(LAYER, mesh={"expert": devices}, consts=LARGE | consts, hardware=hardware)) == wanted


def test_no_exchange_where_bytes_take_no_time():
    model = spmdpart.compile(LAYER, consts=LARGE | {"K": 2, "S": 16}, hardware="h100")
    assert not any(collective["ragged"] for collective in model.report()["collectives"])


@pytest.mark.parametrize(("limit", "groups"), [((1, 1), 1), ((2, 8), 1), ((3, 4), 1), ((1, 1), 2)])
@pytest.mark.parametrize("near", [4, 8, 16])
def test_the_chance_that_a_token_needs_a_device_is_that_of_drawn_routes(limit, groups, near):
    rng, (kept, shares) = np.random.default_rng(0), limit
    is_open = (rng.random((20_000, shares)).argsort() < kept).repeat(64 // shares, 1)
    scores = (rng.random((20_000, 64)) + is_open).reshape(-1, groups, 64 // groups)
    chosen = (-scores[:, 0]).argsort()[:, : 4 // groups]
    assert Dispatch(64, None, groups, limit).chance(4, near) == pytest.approx((chosen < near).any(1).mean(), abs=0.01)


def test_ragged_bytes_are_labelled_and_are_those_of_even_routing():
    model = spmdpart.compile(LAYER, consts=LARGE | {"G": 8, "K": 3}, hardware=cluster(8, ragged=True))
    report = model.report()
    experts = np.random.default_rng(0).random((8, 4096, 64)).argsort()[..., :3]
    rows = (experts[1:] // 8 == 0).any(-1).sum()
    ragged = sum(collective["bytes"] for collective in report["collectives"] if collective["ragged"])
    assert ragged == pytest.approx(2 * rows * 2048 * 4, rel=0.03)
    assert "balanced routing" in traffic_line(report)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_the_real_ragged_collective(platform):
    model = spmdpart.compile(LAYER, consts={"K": 2, "S": 512}, hardware=cluster(8, ragged=True))
    program = model.executable
    text = jax.jit(program.program).trace(program.inputs).lower(lowering_platforms=(platform,)).as_text()
    exchanges = sum(isinstance(node.op, SendRows) for node, _ in walk(model.compiled.final.nodes))
    assert text.count("custom_call @ragged_all_to_all") == exchanges >= 2
    assert text.count("stablehlo.all_to_all") == 1  # of the lines' lengths


def test_a_token_travels_once_to_each_device():
    places, lengths = line_up(jnp.array([[2, 0, 2], [-1, 4, -1], [0, 0, 0], [1, 2, 0]]), 4)
    assert places.tolist() == [[8, 0, -1], [-1, -1, -1], [1, -1, -1], [4, 9, 2]]
    assert lengths.tolist() == [3, 1, 2, 0]


def on_devices(function, *stacks):
    """`function` on each device's entry of `stacks`."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: len(stacks[0])]), ("d",))
    each = jax.shard_map(
        lambda *xs: function(*(x[0] for x in xs))[None], mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False
    )
    return np.asarray(jax.jit(each)(*stacks))


def test_the_emulation_writes_each_slice_where_its_sender_says():
    rng = np.random.default_rng(0)
    operands, outputs = rng.random((4, 9, 2), np.float32), rng.random((4, 16, 2), np.float32)
    sizes, sources = rng.integers(4, size=(4, 4)), rng.integers(7, size=(4, 4))
    targets = 4 * rng.random((4, 4)).argsort(0) + rng.integers(2, size=(4, 4))
    wanted = outputs.copy()
    for at in np.ndindex(4, 4):
        wanted[at[1], targets[at] :][: sizes[at]] = operands[at[0], sources[at] :][: sizes[at]]

    def emulate(*arguments):
        return emulate_ragged_all_to_all(*arguments, axis_name="d")

    np.testing.assert_array_equal(on_devices(emulate, operands, outputs, sources, sizes, targets, sizes.T), wanted)


def test_a_ragged_exchange_delivers_the_rows_that_count_and_zeros():
    sizes, ranks = np.array([[1, 0, 3], [0, 0, 4], [2, 0, 1]], np.int32), Ranks(("d",), ((1, 3),))
    rows = np.arange(1, 37, dtype=np.float32).reshape(3, 3, 4, 1)
    wanted = np.where(np.arange(4)[:, None] < sizes[..., None, None], rows, 0).swapaxes(0, 1)
    np.testing.assert_array_equal(on_devices(partial(send_ragged, ranks=ranks), rows, sizes, sizes.T), wanted)


@pytest.mark.parametrize(("most", "sent"), [(0, 2), (3, 8), (8, 8), (9, 12), (20, 20)])
def test_a_trimmed_exchange_sends_the_least_size_that_holds_the_rows(most, sent):
    rows, ranks = np.arange(1, 81, dtype=np.float32).reshape(2, 2, 20, 1), Ranks(("d",), ((1, 2),))
    arrived = on_devices(lambda own: send_trimmed(own, jnp.int32(most), 8, ranks), rows)
    np.testing.assert_array_equal(arrived, np.where(np.arange(20)[:, None] < sent, rows, 0).swapaxes(0, 1))


def test_a_hidden_ragged_exchange_has_its_scheduler_and_still_runs_in_the_callers_jit():
    text = """
    import nn
    mesh expert = 4
    input x: f32[4, 64, 16] on [expert, _, _]
    routes = route_topk(nn.gates(x, 8), 2)
    output y on [expert, _, _] = nn.experts(x, routes, 32, experts_on=expert) + nn.feed_forward(x, 64) as shared
    """
    model = spmdpart.compile(text, hardware=replace(SLOW, ragged_all_to_all=True))
    values = model.place(sample(model))
    assert model.executable.options
    wanted = spmdpart.compile(text, mesh={"expert": 1})(**sample(model))
    assert_close(model(**values), wanted)
    assert_close(jax.jit(lambda: model(**values))(), wanted)
