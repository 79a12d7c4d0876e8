"""Full-size programs, compiled by XLA's CUDA back end for H100s that need not be there.

    pip install 'jax[cuda13]'
    python benchmarks/h100.py [CASE ...]

Nothing runs and nothing is tuned, so this shows structure and memory, and no times. For each case it gives:

    memory      the predicted peak over XLA's
    temporary   XLA's temporary memory
    waits       the conditionals and loops of unknown length, at each of which a GPU waits for its host
    hidden      the share of the communication that the report counts as hidden
    confirmed   the share of that for which XLA's schedule has work between the collective's start and its end
"""

import argparse
import json
import math
import os
import re
import tempfile
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

import spmdpart
from spmdpart.ir import walk
from spmdpart.ir.ops.exchange import SendRows
from spmdpart.machine import node_times
from spmdpart.passes.emit.lower import scope_name
from spmdpart.runtime.executable import load_source, scheduler_options

# JAX reads these when it starts. Sizing the scratch of CUB's sort needs a device.
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "XLA_FLAGS": "--xla_gpu_enable_cub_radix_sort=false",
}
# XLA's GpuTargetConfigProto for an H100 SXM.
TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  shared_memory_per_core: 233472 shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
"""
NODE = 8

CONFIG_KEYS = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads num_experts moe_intermediate_size"
QWEN3 = {"model_type": "qwen3_moe", "vocab_size": 151936, "head_dim": 128, "num_experts_per_tok": 8}
QWEN3 |= {"rms_norm_eps": 1e-6, "norm_topk_prob": True, "torch_dtype": "bfloat16"}
QWEN3_30B = QWEN3 | dict(zip(CONFIG_KEYS.split(), (48, 2048, 32, 4, 128, 768)))
QWEN3_235B = QWEN3 | dict(zip(CONFIG_KEYS.split(), (94, 4096, 64, 4, 128, 1536)))
LLAMA_7B = {"model_type": "llama", "vocab_size": 32000, "intermediate_size": 11008, "rms_norm_eps": 1e-5}
LLAMA_7B |= {"torch_dtype": "bfloat16"} | dict(zip(CONFIG_KEYS.split(), (32, 4096, 32, 32)))

MLP = """
mesh model = 8
input x: bf16[16384, 8192] on [model, _]
param wi: bf16[8192, 32768] on [_, model]
param wo: bf16[32768, 8192] on [model, _]
output y on [model, _] = gelu(x @ wi) @ wo
output loss = mean(cast(y, f32) ** 2)
"""
EXPERTS = """
mesh expert = 8
const capacity = none, tokens = [32768], K = 2, E = 16, H = 8192, has_shared = false
input x: bf16[tokens + [4096]] on [expert] + [_] * len(tokens)
param router: bf16[4096, E] on [_, _]
param wi: bf16[E, 4096, H] on [expert, _, _]
param wo: bf16[E, H, 4096] on [expert, _, _]
routes = route_topk(softmax(x @ router), k=K, capacity=capacity)
hidden = gelu(einsum("e...m,emh->e...h", dispatch(x, routes), wi))
y = split(combine(einsum("e...h,ehm->e...m", hidden, wo), routes), 0, expert)
if has_shared {
    param shared: bf16[4096, 16384] on [_, _]
    y = y + split(gelu(x @ shared), 0, expert) @ shared.T
}
output y
output loss = mean(cast(y, f32) ** 2)
"""
CONTEXT = """
mesh context = 8
param q: bf16[1, 65536, 2, 128] on [_, context, _, _]
param k: bf16[1, 65536, 2, 128] on [_, context, _, _]
param v: bf16[1, 65536, 2, 128] on [_, context, _, _]
output y on [_, context, _, _] = attention(q, k, v, causal=true)
"""


def checkpoint(config, devices, grad=None, **consts):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options = {"mesh": {"expert": devices}, "consts": {"dtype": "bf16", **consts}, "grad": grad}
        return spmdpart.load(folder, hardware="h100", optimizer_state=0, **options)


def recipe(model, devices, parallel, batch, length):
    consts, folder = (
        {"B": batch, "S": length, "dtype": "bf16"},
        Path(__file__).with_name("published") / "models" / model,
    )
    options = {"parallel": parallel, "devices": devices, "consts": consts, "grad": "loss"}
    # Without the optimiser's state, less must be free for the same recomputation.
    return spmdpart.load(folder, hardware="h100", optimizer_state=0, memory="64GiB", **options)


def program(text, grad=None, memory=None, **consts):
    return spmdpart.compile(text, consts=consts, grad=grad, hardware="h100", memory=memory, optimizer_state=0)


decoding = partial(checkpoint, task="generate", S=1, cache=4096)
SLOTS = {"capacity": 1024, "tokens": [8, 8192]}
CASES = {
    "decode": partial(decoding, QWEN3_30B, 1, B=8),
    "decode-8": partial(decoding, QWEN3_30B, 8, B=64),
    "decode-235b": partial(decoding, QWEN3_235B, 32, B=64),
    "decode-f32": partial(decoding, QWEN3_30B, 2, B=1, dtype="f32", cache=32768),
    "decode-dense": partial(decoding, LLAMA_7B, 1, B=8),
    "train": partial(checkpoint, QWEN3_30B, 8, "loss", B=8, S=4096, remat=True),
    "train-f32": partial(checkpoint, QWEN3_30B, 8, "loss", B=8, S=2048, remat=True, dtype="f32"),
    "fsdp": partial(recipe, "llama-3.1-8b", 8, "fsdp=8,mbs=2", 16, 8192),
    "pipeline": partial(recipe, "llama-3.1-70b", 64, "tp=4,pp=4,vp=5,cp=2,mbs=1", 128, 8192),
    "fsdp-experts": partial(recipe, "qwen3-30b-a3b", 8, "ep=8,fsdp=8,mbs=4", 512, 4096),
    "rings": partial(program, MLP),
    "rings-train": partial(program, MLP, "loss"),
    "ring-attention": partial(program, CONTEXT, memory="64MiB"),
    "slots": partial(program, EXPERTS, **SLOTS),
    "slots-train": partial(program, EXPERTS, "loss", **SLOTS),
    "packed": partial(program, EXPERTS, tokens=[131072]),
    "packed-train": partial(program, EXPERTS, "loss", tokens=[131072]),
    "shared": partial(program, EXPERTS, **SLOTS, H=512, has_shared=True),
}


class Figures(NamedTuple):
    memory: float
    temporary: int
    state: int
    received: int
    waits: int
    hidden: float
    confirmed: float


def compile_for_h100(model):
    """XLA's program for the model's text, with the state donated."""
    module = load_source(model.emit())
    sizes = module["MESH"]
    count = math.prod(sizes.values())
    topology = f"{math.ceil(count / NODE)}x1x{min(count, NODE)}"
    devices = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology=topology).devices
    mesh = jax.sharding.Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes))
    values = {
        name: jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))
        for name, (shape, dtype, spec) in module["INPUTS"].items()
    }
    state = {name: values.pop(name) for name, port in model.inputs.items() if port.kind == "state"}
    step = jax.jit(lambda values, state: module["program"](mesh)(values | state), donate_argnums=1)
    return step.lower(values, state).compile(scheduler_options(model.compiled))


INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\(%?([^,)]*)(.*)", re.M)
SCOPE = re.compile(r'op_name="[^"]*/([A-Z]\w+ line [^/"]*)/')
ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]+)\]")
RAGGED = "RaggedAllToAll"  # XLA drops the scopes of these


def waits(text):
    found = INSTRUCTION.findall(text)
    return sum(op == "conditional" or (op == "while" and "known_trip_count" not in rest) for *_, op, _, rest in found)


def work_seconds(name, result, op, rest, hardware):
    """A matmul, a kernel or a loop counts as long enough. Any other fusion reads about as much as it writes."""
    if op == "fusion" and "gemm" not in rest:
        bits = sum(int(width or 8) * math.prod(map(int, dims.split(","))) for width, dims in ARRAY.findall(result))
        return 0 if re.search("update|scatter", name) else 2 * bits / 8 / hardware.memory_bandwidth
    return math.inf if op in ("fusion", "custom-call") or "known_trip_count" in rest else 0


def work_beside(text, hardware):
    """For each of our scopes, the seconds of work between the start and the end of each of its collectives."""
    found, running = defaultdict(list), {}
    for name, result, op, operand, rest in INSTRUCTION.findall(text):  # a compiled module lists them as scheduled
        if op == "ragged-all-to-all-start":
            running[name] = RAGGED, []
        elif op.endswith("-start") and (scope := SCOPE.search(rest)):
            running[name] = scope[1], []
        elif op.endswith("-done") and operand in running:
            scope, seconds = running.pop(operand)
            found[scope].append(sum(seconds))
        for _, seconds in running.values():
            seconds.append(work_seconds(name, result, op, rest, hardware))
    return found


def confirmed_share(model, text):
    """The collectives of one scope are matched by rank. One that XLA has merged with others confirms nothing."""
    hidden, hardware = defaultdict(list), model.compiled.hardware
    for node, timing in node_times(model.compiled.final, hardware).items():
        if timing.hidden:
            runs = next(times for other, times in walk(model.compiled.final.nodes) if other is node)
            is_ragged = isinstance(node.op, SendRows) and node.op.hop.is_ragged
            hidden[RAGGED if is_ragged else scope_name(node)].append((timing.hidden / runs, runs))
    work, confirmed = work_beside(text, hardware), 0
    for scope, claims in hidden.items():
        pairs = zip(sorted(claims, reverse=True), sorted(work[scope], reverse=True))
        confirmed += sum(min(seconds, beside) * runs for (seconds, runs), beside in pairs)
    return confirmed / model.compiled.timing.hidden if hidden else math.nan


def measure(case):
    model = CASES[case]()
    compiled, report, timing = compile_for_h100(model), model.report(), model.compiled.timing
    memory, text = compiled.memory_analysis(), compiled.as_text()
    state, temporary = memory.alias_size_in_bytes, memory.temp_size_in_bytes
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes - state + temporary
    hidden = timing.hidden / timing.communication if timing.communication else 0
    ratio, received = report["predicted"]["memory"]["peak"] / total, report["bytes_per_device"]
    return Figures(ratio, temporary, state, received, waits(text), hidden, confirmed_share(model, text))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"there is no case called {min(unknown)}")
    if not find_spec("jax_cuda13_plugin"):
        parser.error("this needs JAX's CUDA plugin, but no GPU: pip install 'jax[cuda13]'")
    os.environ.update(ENVIRONMENT)
    jax.config.update("jax_platforms", "cpu")
    if not args.json:
        print(f"JAX {jax.__version__}\n{'':16}{'memory':>8}{'temporary':>14}{'waits':>7}{'hidden':>8}{'confirmed':>11}")
    for case in args.cases or CASES:
        f = measure(case)
        row = f"{case:16}{f.memory:8.2f}{f.temporary / 2**20:10,.0f} MiB{f.waits:7}{f.hidden:8.0%}{f.confirmed:11.0%}"
        print(json.dumps(f._asdict()) if args.json else row.replace("nan%", "   -"), flush=True)


if __name__ == "__main__":
    main()
