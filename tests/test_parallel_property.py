"""Any training layout, order of a pipeline and amount of recomputation gives the values and gradients of one device."""

import os
import random

import numpy as np
import pytest
from support import QUICK, assert_close, sample
from test_property import run_with_garbage_in_padding

import spmdpart
from spmdpart.compiler.compile import compile
from spmdpart.compiler.decisions import Decisions
from spmdpart.compiler.parallel import Parallel
from spmdpart.passes.whole import weights

TRANSFORMER = """
import nn
const B = 8, S = 8, L = 2, E = 4, V = 24, by_sequence = true, has_capacity = false, is_tied = false, dropout = 0.0
const batch_on = _, sequence_on = _, residual_on = _, heads_on = _, experts_on = _, hidden_on = _
input tokens: i32[B, S] on [batch_on, sequence_on]
input labels: i32[B, S] on [batch_on, sequence_on]
input mask: bool[B, S] on [batch_on, sequence_on]
param table: f32[V, 8] on [heads_on, _]
h, balance = shard(nn.embed(table, tokens), [batch_on, residual_on, _]), zeros([])
repeat layer in L {
    h = h + nn.multi_head_attention(tanh(h), 2, 4, causal=true, heads_on=heads_on, width_on=_) as self
    routes = route_topk(nn.gates(h, E), 2, capacity=S // 2 if has_capacity else none, by_sequence=by_sequence)
    y = nn.experts(tanh(h), routes, 12, experts_on=experts_on, hidden_on=hidden_on, width_on=_)
    h = shard(h + nn.dropout(y, dropout, [7, layer]), [batch_on, residual_on, _])
    balance = balance + routes.aux_loss
}
head = table
if not is_tied { param head: f32[V, 8] on [heads_on, _] }
output balance
output loss = nn.cross_entropy(einsum("bsm,vm->bsv", h, head), labels, mask) + 0.1 * balance
"""


def drawn_layout(draw):
    while True:
        sizes = {key: draw.choice([1, 1, 2, 2, 4]) for key in ("tp", "cp", "pp", "ep", "fsdp")}
        sizes |= {"vp": draw.choice([1, 2]) if sizes["pp"] > 1 else 1, "mbs": draw.choice([1, 2])}
        try:
            return Parallel.of(sizes, draw.choice([4, 8]))
        except spmdpart.Error:
            continue


@pytest.mark.parametrize("seed", range(int(os.environ.get("SPMDPART_PROGRAMS", 80)) // 10))
def test_a_drawn_recipe_has_the_values_and_gradients_of_one_device(seed):
    draw = random.Random(seed)
    layout = drawn_layout(draw)
    consts = {"B": layout.dp * layout.mbs * draw.randint(1, 5), "S": draw.choice([6, 8, 64]), "L": draw.randint(2, 5)}
    consts |= {"E": draw.choice([4, 6]), "dropout": draw.choice([0.0, 0.2]), "by_sequence": draw.random() < 0.75}
    consts |= {name: draw.random() < 0.5 for name in ("has_capacity", "is_tied")}
    order, recomputed = draw.choice(["1f1b", "zero_bubble", "gpipe"]), draw.choice([0, 1, 2, 3, 99])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "LEAST_SPLIT", 16)
        model = spmdpart.compile(TRANSFORMER, consts=consts, grad="loss", parallel=str(layout), devices=layout.devices)
    model.compiled = compile(
        model.program, model.target, Decisions(parallel=layout, order=order, recomputed=recomputed)
    )
    alone = spmdpart.compile(TRANSFORMER, consts=consts, grad="loss")
    # Weights of unit size would make five layers chaotic, and magnify rounding.
    values = sample(alone) | {name: np.asarray(x) for name, x in alone.init(seed).items()}
    got, wanted = (run_with_garbage_in_padding(m, m.lower().compile(QUICK), values) for m in (model, alone))
    assert_close(got, wanted, 2e-5)
