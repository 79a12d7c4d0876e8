"""The papers' models at full size, from the bundled examples."""

import numpy as np
import pytest
from support import assert_close, sample

import spmdpart
from spmdpart.ir import Group, Mesh
from spmdpart.ir.op import Transfer
from spmdpart.machine.profile import load_hardware

GSHARD = {"M": 1024, "H": 8192, "heads": 16, "head_size": 128, "source_V": 64000, "V": 32000, "S": 1024}
PANGU = {"L": 48, "M": 5120, "heads": 40, "kv_heads": 8, "head_size": 128, "E": 64, "H": 1344, "V": 153376}
H2P = {"data": 2, "expert": 2, "model": 2}


def gshard(experts, layers, **options):
    consts = GSHARD | {"E": experts, "L": layers, "B": 2 * experts}
    return spmdpart.load("gshard", mesh={"expert": experts}, consts=consts, **options)


def weights(model):
    return sum(port.type.size for port in model.program.graph.inputs if port.kind == "param")


@pytest.mark.parametrize(
    "experts, layers, billions",
    [(2048, 36, 619.4), (2048, 12, 206.5), (512, 36, 155.5), (512, 12, 51.9), (128, 36, 39.5), (128, 12, 13.2)],
)
def test_gshards_six_models_have_their_weights(experts, layers, billions):
    feed_forward, attention, norms = 2 * 1024 * 8192, 4 * 1024 * 2048, 2 * 1024 * (5 * layers // 2 + 2)
    pair = feed_forward + experts * (feed_forward + 1024) + 3 * attention
    count = weights(gshard(experts, layers))
    assert count == layers // 2 * pair + 96_000 * 1024 + norms
    assert round(count / 1e9, 1) == billions


def test_pangu_has_its_weights():
    assert weights(spmdpart.load("pangu", consts=PANGU)) == 71_988_781_056


def test_gshards_memory_per_device_hardly_grows_with_the_experts():
    few, many = (gshard(experts, 12, grad="loss").report()["predicted"]["memory"]["peak"] for experts in (128, 2048))
    assert many == pytest.approx(few, rel=0.05)


def test_an_all_to_all_on_a_2d_torus_slows_with_the_root_of_its_devices():
    hardware, groups = load_hardware("tpu-v3"), (Group.over(Mesh(("d",), (n,)), ("d",)) for n in (128, 512, 2048))
    few, more, pod = (hardware.seconds(Transfer("AllToAll", group, 32e6)) for group in groups)
    assert more / few == pytest.approx(2, rel=0.05)
    assert pod / more == pytest.approx(2 / 2, rel=0.05)  # only a whole pod has wrap-around links, which halve the time


@pytest.mark.parametrize(
    "consts",
    [{}, PANGU | {"dtype": "bf16", "B": 2, "S": 2048}, PANGU | {"dtype": "bf16", "B": 456, "S": 1, "cache": 2304}],
    ids=["small", "prefill", "decode"],
)
def test_h2p_has_the_papers_four_collectives_in_each_layer(consts):
    report = spmdpart.load("pangu", mesh=H2P, consts=consts | {"h2p": True}).report()
    in_layers = [(c["kind"], Mesh.of(H2P).size(c["axes"])) for c in report["collectives"] if c["times"] > 1]
    assert in_layers == [("AllGather", 4), ("ReduceScatter", 4), ("AllGather", 8), ("ReduceScatter", 8)]


def test_h2p_gives_the_values_of_one_device():
    model, alone = spmdpart.load("pangu", mesh=H2P, consts={"h2p": True}), spmdpart.load("pangu", mesh={"expert": 1})
    values = {name: value / 8 if value.dtype.kind == "f" else value for name, value in sample(model).items()}
    assert_close(model(**values), alone(**values))


def test_h2p_decodes_through_its_cache_as_it_reads_a_whole_text():
    tokens = np.random.default_rng(0).integers(264, size=(8, 6))
    whole = spmdpart.load("pangu", mesh={"expert": 1}, consts={"S": 6, "cache": 6})
    step = spmdpart.load("pangu", mesh=H2P, consts={"h2p": True, "S": 1, "cache": 9})
    values, found = step.init(), []
    for place in range(6):
        outputs = step(**values, tokens=tokens[:, place, None], position=np.full(8, place), seed=0)
        found.append(outputs.pop("next_tokens"))
        values |= outputs
    wanted = whole(**whole.init(), tokens=tokens, position=np.zeros(8, int), seed=0)["next_tokens"]
    np.testing.assert_array_equal(np.concatenate(found, 1), wanted)
    # Training, which has no cache, finds those tokens likelier than any others.
    trains = spmdpart.load("pangu", consts={"S": 6})
    losses = [
        trains(**trains.init(), tokens=tokens, labels=labels, mask=tokens >= 0, seed=0)["cross_entropy"]
        for labels in (wanted, tokens)
    ]
    assert losses[0] < losses[1] - 2
