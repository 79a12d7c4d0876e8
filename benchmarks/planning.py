"""How planning time grows with a program's length and its mesh's axes, and how long a whole search takes.

    python benchmarks/planning.py

Each case runs in a fresh process, so that no cache carries over. Times are CPU seconds.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import spmdpart
from spmdpart.hub.loading import find_plans
from spmdpart.ir.graph import walk

UNROLLED = """
import nn
mesh data = 4, model = 2
const L = 1, M = 256
input x: f32[8, 64, M] on [data, _, _]
def block(h) {
    y = nn.multi_head_attention(nn.rms_norm(h) as first, 8, 32, causal=true, heads_on=model) as self
    h = h + y
    return h + nn.feed_forward(nn.rms_norm(h) as second, 4 * M, gelu, hidden_on=model)
}
h = x
for layer in range(L) { h = block(h) as layers[layer] }
output loss = mean(h * h)
"""

FIVE_AXES = """
import nn
mesh replica = 2, data = 4, context = 2, expert = 4, model = 4
const B = 32, S = 1024, M = 1024, E = 16
input x: f32[B, S, M] on [(replica, data, expert), context, _]
h = x
repeat layer in 12 {
    y = nn.multi_head_attention(nn.rms_norm(h) as first, 16, 64, causal=true, heads_on=model, width_on=data) as self
    h = h + y
    n = nn.rms_norm(h) as second
    routes = route_top2(nn.gates(n, E), 2 * S // E)
    h = h + nn.experts(n, routes, 4 * M, experts_on=expert, hidden_on=model, width_on=data)
}
output loss = mean(h * h)
"""

# The sizes of Llama 3 8B, without any annotation.
EIGHT_BILLION = """
import nn
const B = 128, S = 4096, V = 128256, M = 4096
input tokens: i32[B, S]
input labels: i32[B, S]
param embedding: f32[V, M]
param unembedding: f32[V, M]
h = nn.embed(embedding, tokens, bf16)
repeat layer in 32 {
    y = nn.multi_head_attention(nn.rms_norm(h) as first, 32, 128, 8, causal=true, rope_base=500000) as self
    h = h + y
    h = h + nn.feed_forward(nn.rms_norm(h) as second, 14336, silu, gated=true)
}
output loss = nn.cross_entropy(nn.unembed(unembedding, nn.rms_norm(h) as norm), labels)
"""


def planning(text, **options):
    model, start = spmdpart.compile(text, grad="loss", **options), time.process_time()
    ops = sum(1 for _ in walk(model.compiled.plan.graph.nodes))
    return {"ops": ops, "seconds": time.process_time() - start}


def unrolled(ops):
    def count(layers):
        return len(spmdpart.compile(UNROLLED, grad="loss", consts={"L": layers}).compiled.plan.graph.nodes)

    return planning(UNROLLED, consts={"L": round(ops / (count(2) - count(1)))})


def search():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.spmd")
        path.write_text(EIGHT_BILLION)
        start = time.process_time()
        result = find_plans(path, 64, hardware="h100", grad="loss")
    best = result["plans"][0]
    return {"weights": best["parameters"], "mesh": best["mesh"], "seconds": time.process_time() - start}


CASES = {
    "short": lambda: unrolled(1_000),
    "long": lambda: unrolled(10_000),
    "five-axes": lambda: planning(FIVE_AXES),
    "search": search,
}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(CASES[sys.argv[1]]()))
    else:
        results = {}
        for name in CASES:
            results[name] = json.loads(subprocess.check_output([sys.executable, __file__, name]))
            print(f"{name:10} {results[name]}", flush=True)
        short, long = results["short"], results["long"]
        print("{:.1f} times the ops take {:.1f} times as long".format(*(long[key] / short[key] for key in short)))
