import re

import numpy as np
import pytest
from support import assert_close, sample

import spmdpart

DECODER = """
mesh expert = 2, model = 2
const L = 3, T = 16384, E = 16, H = 256
input x: f32[2, 1, 4, 8]
input position: i32[]
param keys: f32[L, 32, 32]
param wi: f32[L, E, 32, H] on [_, expert, _, _]
param wo: f32[L, E, H, 32] on [_, expert, _, _]
param wg: f32[32, E]

def block(h, cache, layer) {
    cache = dynamic_update_slice(cache, reshape(reshape(h, [2, 32]) @ keys[layer], [2, 1, 4, 8]), position, 1)
    tokens = reshape(attention(h, cache, cache, causal=true, q_offset=position), [2, 32])
    routes = route_topk(softmax(tokens @ wg), k=2)
    rows = einsum("ech,ehm->ecm", tanh(einsum("ecm,emh->ech", dispatch(tokens, routes), wi[layer])), wo[layer])
    return h + reshape(combine(rows, routes), h.shape) / H, cache
}
"""
LOOPED = """
repeat layer in L {
    state cache: f32[2, T, 4, 8] on [_, _, model, _]
    x, cache = block(x, cache, layer)
}
output y = x
"""
UNROLLED = """
input old: f32[L, 2, T, 4, 8]
caches = []
for layer in range(L) {
    x, cache = block(x, old[layer], layer)
    caches = caches + [cache]
}
output y = x
output new = stack(caches)
"""


@pytest.fixture(scope="module")
def model():
    return spmdpart.compile(DECODER + LOOPED)


def test_a_cache_in_a_loop_gets_the_values_of_unrolled_layers(model):
    values = sample(model) | {"position": 700}
    got, old = model(**values), values.pop("layer.cache")
    wanted = spmdpart.compile(DECODER + UNROLLED, mesh={"expert": 1, "model": 1})(**values, old=old)
    assert_close(got, {"y": wanted["y"], "layer.cache": wanted["new"]}, 1e-3)


def test_decoding_copies_neither_a_layer_of_experts_nor_a_layer_of_the_cache(model):
    shapes = set(re.findall(r"= f32\[([\d,]+)\]", model.lower().compile().as_text()))
    assert {"3,2,16384,2,8", "3,8,32,256"} <= shapes
    assert shapes.isdisjoint({"2,16384,2,8", "1,2,16384,2,8", "8,32,256", "1,8,32,256"})


def test_state_keeps_its_buffer(model):
    values = model.place(sample(model))
    buffers = [shard.data.unsafe_buffer_pointer() for shard in values["layer.cache"].addressable_shards]
    cache = model(**values)["layer.cache"]
    assert [shard.data.unsafe_buffer_pointer() for shard in cache.addressable_shards] == buffers
    assert np.isfinite(cache).all()


def test_an_inner_loop_can_hand_out_the_outer_loops_slice():
    model = spmdpart.compile("""
        input h: f32[4]
        input scale: f32[4]
        param w: f32[3, 4]
        repeat i in 3 { repeat j in 2 { h, scale = h * scale, w[i] } }
        output h
    """)
    h, scale, w = sample(model).values()
    assert_close(model(h=h, scale=scale, w=w), {"h": h * scale * (w[0] * w[1]) ** 2 * w[2]})


def test_nested_loops_read_weights_in_place():
    model = spmdpart.compile("""
        input h: f32[1, 128]
        repeat i in 3 {
            repeat j in 2 {
                param w: f32[256, 128]
                h = h + tanh(einsum("bm,nm->bn", h, w) / 16)[:, ::2]
            }
        }
        output h
    """)
    h, w = (values := sample(model)).values()
    for layer in w.reshape(6, 256, 128):
        h = h + np.tanh(h @ layer.T / 16)[:, ::2]
    assert_close(model(**values), {"h": h}, 1e-3)
    assert not re.search(r"= f32\[(1,)?(2,)?256,128\]", model.lower().compile().as_text())
