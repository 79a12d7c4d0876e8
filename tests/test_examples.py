"""The bundled examples: their values against NumPy models, their plans, and their sizes against the papers."""

from pathlib import Path

import numpy as np
import pytest
import reference_models

import spmdpart
from spmdpart.grammar.elaborate import elaborate
from spmdpart.grammar.parser import read_source
from spmdpart.ir.graph import walk
from spmdpart.ir.ops.einsum import Einsum

EXAMPLES = Path(__file__).parent.parent / "examples"
H2P = {"data": 2, "expert": 2, "model": 2}
PANGU = {"L": 48, "M": 5120, "heads": 40, "kv_heads": 8, "head_size": 128, "E": 64, "H": 1344, "V": 153376}


def graph_of(name, **consts):
    return elaborate(read_source(EXAMPLES / f"{name}.spmd"), consts=consts)


def random_values(name, **consts):
    """Biases and scales are random too, so that leaving one out would show."""
    rng, values = np.random.default_rng(0), {}
    for port in graph_of(name, **consts).inputs:
        shape = port.type.shape
        if port.type.dtype == "bool":
            values[port.name] = np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (shape[0], 1))
        elif port.type.dtype == "i32":
            values[port.name] = rng.integers(0, 259, shape).astype(np.int32)
        else:
            kind, scale = port.initializer or ("normal", 1)
            values[port.name] = rng.standard_normal(shape, np.float32) * (scale if kind == "normal" else 0.2) + (
                kind == "ones"
            )
    return values


def kinds(name, **options):
    return [collective["kind"] for collective in spmdpart.load(name, **options).report()["collectives"]]


@pytest.mark.parametrize(
    ("name", "mesh", "consts"),
    [
        ("gshard", {}, {"random_routing": False, "T": 12}),
        ("gshard", {"expert": 4, "model": 2}, {"random_routing": False}),
        ("pangu", {}, {}),
        ("pangu", {"expert": 4, "model": 2}, {}),
        ("pangu", H2P, {"h2p": True}),
    ],
    ids=str,
)
def test_a_transformer_matches_its_numpy_model(name, mesh, consts):
    consts = {"S": 16, "M": 32, **consts}
    values = random_values(name, **consts)
    results, wanted = spmdpart.load(name, mesh=mesh, consts=consts)(**values), getattr(reference_models, name)(values)
    assert results.keys() == wanted.keys()
    for output, value in wanted.items():
        np.testing.assert_allclose(results[output], value, rtol=1e-4, err_msg=output)


@pytest.mark.parametrize(("name", "consts"), [("gshard", {"random_routing": False}), ("pangu", {})], ids=str)
def test_a_prompt_is_context_and_padding_can_hold_any_id(name, consts):
    consts = {"S": 16, "M": 32, **consts}
    values = random_values(name, **consts)
    values["mask"] = values["mask"] & (np.arange(16) >= 3)
    values["labels"][:, 5::2] = -100
    wanted, (_, context) = getattr(reference_models, name)(values), reference_models.counted_and_context(values)
    for ids, is_real in {"tokens": context, "target": context, "source": values.get("source_mask")}.items():
        if ids in values:
            values[ids] = np.where(is_real, values[ids], -7000)
    results = spmdpart.load(name, mesh={"expert": 2}, consts=consts)(**values)
    for output, value in wanted.items():
        np.testing.assert_allclose(results[output], value, rtol=1e-4, err_msg=output)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_negative_label_is_ignored_and_no_other_id_outside_the_table_gives_a_loss(devices):
    model = spmdpart.compile(f"""
        import nn
        mesh d = {devices}
        input tokens: i32[3]
        input labels: i32[3]
        param table: f32[5, 4] on [d, _]
        output loss = nn.cross_entropy(nn.unembed(table, nn.embed(table, tokens)), labels)
    """)
    table, labels = np.random.default_rng(0).standard_normal((5, 4), np.float32), np.array([4, -1, 0])
    wanted = reference_models.cross_entropy(table[:3] @ table.T, labels, labels >= 0)
    np.testing.assert_allclose(model(table=table, tokens=[0, 1, 2], labels=labels)["loss"], wanted, 1e-5)
    for token, label in [(-1, 0), (5, 0), (0, 5), (0, 5000)]:
        assert np.isnan(model(table=table, tokens=[token, 1, 2], labels=[label, 1, 2])["loss"])


def test_the_mlp_needs_one_all_reduce():
    v = random_values("mlp")
    z = v["x"] @ v["wi"]
    wanted = 0.5 * z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) @ v["wo"]
    np.testing.assert_allclose(spmdpart.load("mlp")(**v)["y"], wanted, atol=1e-4)
    assert kinds("mlp") == ["AllReduce"]


def test_gshards_layer_needs_two_all_to_alls():
    v = random_values("gshard_layer")
    weights = {"gates.w": v["wg"], "experts.wi": v["wi"], "experts.wo": v["wo"]}
    y, aux_loss, load, _ = reference_models.top2_experts(weights, v["x"], np.ones(v["x"].shape[:2], bool))
    results = spmdpart.load("gshard_layer")(**v)
    for output, value in {"y": y, "aux_loss": aux_loss, "load": load}.items():
        np.testing.assert_allclose(results[output], value, atol=1e-4, err_msg=output)
    assert [kind for kind in kinds("gshard_layer") if kind != "AllReduce"] == ["AllToAll"] * 2


@pytest.mark.parametrize(("batch", "length"), [(2, 2048), (456, 1)], ids=["prefill", "decode"])
def test_h2p_gathers_and_scatters_tokens_in_the_papers_order(batch, length):
    consts = {**PANGU, "h2p": True, "B": batch, "S": length}
    collectives = spmdpart.load("pangu", mesh=H2P, consts=consts).report()["collectives"]
    tile = batch * length // 8 * PANGU["M"] * 4
    per_layer = [(c["kind"], c["bytes"] // tile + 1) for c in collectives if c["times"] > 1 and c["bytes"] >= tile]
    assert per_layer == [("AllGather", 4), ("ReduceScatter", 4), ("AllGather", 8), ("ReduceScatter", 8)]


@pytest.mark.parametrize(
    ("experts", "layers", "billions"),
    [(2048, 36, 619.4), (2048, 12, 206.5), (512, 36, 155.5), (512, 12, 51.9), (128, 36, 39.5), (128, 12, 13.2)],
)
def test_gshard_reaches_the_papers_sizes(experts, layers, billions):
    sizes = {"M": 1024, "H": 8192, "heads": 16, "head_size": 128, "source_V": 64000, "V": 32000, "B": 4096, "S": 1024}
    graph = graph_of("gshard", E=experts, L=layers, **sizes)
    assert round(sum(port.type.size for port in graph.inputs if port.kind == "param") / 1e9, 1) == billions


def test_pangu_reaches_the_papers_size():
    graph = graph_of("pangu", **PANGU, S=4096)
    assert sum(port.type.size for port in graph.inputs if port.kind == "param") == 71_988_781_056


@pytest.mark.parametrize(("name", "routers"), [("gshard", 2), ("pangu", 1)])
def test_in_bf16_only_the_routers_multiply_in_f32(name, routers):
    graph = graph_of(name, dtype="bf16", dropout=0.1, remat=True)
    products = [node.inputs[0].dtype for node, _ in walk(graph.nodes) if isinstance(node.op, Einsum)]
    assert products.count("f32") == routers
    assert {port.type.dtype for port in graph.inputs if port.kind == "param"} == {"f32"}
    assert {port.type.dtype for port in graph.outputs} == {"f32", "i32"}


def test_dropout_keeps_the_mean_and_masked_labels_can_be_anything():
    model = spmdpart.compile("""
        import nn
        input labels: i32[4]
        output thinned = nn.dropout(ones([64, 64]), 0.25, 5)
        output loss = nn.cross_entropy(log(cast([[1, 3], [1, 1], [0, 1], [1, 0]], f32)), labels, labels >= 0)
        output y = nn.linear(ones([2, 3]), 5, bias=true)
    """)
    weights = {"linear.w": np.ones((3, 5), np.float32), "linear.b": np.ones(5, np.float32)}
    results = model(labels=np.array([1, 0, -100, -1], np.int32), **weights)
    thinned = np.asarray(results["thinned"])
    assert abs(thinned.mean() - 1) < 0.03 and abs((thinned == 0).mean() - 0.25) < 0.03
    np.testing.assert_allclose(results["loss"], -np.log(0.75 * 0.5) / 2, rtol=1e-6)
    np.testing.assert_array_equal(results["y"], np.full((2, 5), 4))
