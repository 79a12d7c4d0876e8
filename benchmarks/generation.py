"""Prefill and decode beside `transformers`, and beside what this machine's memory and matmul rate allow.

    python benchmarks/generation.py [--model NAME] [--prompt 512] [--tokens 32] [--repeats 3]

Each contender runs in a process of its own, on the same prompt and one sequence, and the best repeat counts.
Compilation and loading are reported apart. The ceilings are measured on the CPU, where all of this is meant to run.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from spmdpart.hub.loading import find_checkpoint, load

CONTENDERS = [
    "spmdpart f32",
    "spmdpart bf16",
    "transformers f32 eager",
    "transformers f32 grouped_mm",
    "transformers bf16 eager",
    "transformers bf16 grouped_mm",
]


def ours(args, prompt, dtype):
    """The weights stay in the checkpoint's dtype, and `dtype` is that of the arithmetic."""
    from spmdpart.hub.generation import Generator
    from spmdpart.runtime.process import keep_freed_memory

    keep_freed_memory()  # as the command does
    generator = Generator(find_checkpoint(args.model), 1, len(prompt), args.tokens, consts={"dtype": dtype})
    generator.compile()
    return lambda: [(time.perf_counter(), token) for (token,) in generator.stream([prompt])]


def theirs(args, prompt, dtype, experts):
    import torch
    from transformers import AutoModelForCausalLM

    dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
    is_mixture = "num_experts_per_tok" in find_checkpoint(args.model).config.settings
    options = {"experts_implementation": experts} if is_mixture else {}
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **options)

    class Clock(list):
        def put(self, tokens):
            self.append((time.perf_counter(), int(tokens.ravel()[-1])))

        def end(self):
            del self[0]  # the prompt

    def request():
        clock, count = Clock(), args.tokens
        model.generate(
            torch.tensor([prompt]), max_new_tokens=count, min_new_tokens=count, do_sample=False, streamer=clock
        )
        return clock

    return request


def contend(args, name):
    text = (Path(__file__).parents[1] / "docs" / "language.md").read_text(encoding="utf-8")
    prompt = np.resize(find_checkpoint(args.model).tokenizer().encode(text).ids, args.prompt).tolist()
    library, *options = name.split()
    start = time.perf_counter()
    request = (ours if library == "spmdpart" else theirs)(args, prompt, *options)
    setup, firsts, rates = time.perf_counter() - start, [], []
    for _ in range(args.repeats):
        start = time.perf_counter()
        times, tokens = zip(*request())
        firsts.append(times[0] - start)
        rates.append((len(times) - 1) / (times[-1] - times[0]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"setup": setup, "first": min(firsts), "decode": max(rates), "peak": peak, "tokens": tokens}


def ceilings():
    """Bytes read and FLOPs per second: the best that NumPy or PyTorch reaches."""
    import torch

    def best(action):
        def seconds():
            start = time.perf_counter()
            action()
            return time.perf_counter() - start

        return min(seconds() for _ in range(7))

    large, square = np.ones((2**16, 2**12), np.float32), np.ones((3072, 3072), np.float32)
    wide, narrow = torch.from_numpy(square), torch.from_numpy(square).bfloat16()
    work = 2 * len(square) ** 3
    return {
        "bytes": large.nbytes / min(best(lambda: large @ large[0]), best(torch.from_numpy(large).sum)),
        "f32": work / min(best(lambda: square @ square), best(lambda: wide @ wide)),
        "bf16": work / best(lambda: narrow @ narrow),
    }


def needs(args):
    """The bytes of weights that one new token reads, and the FLOPs of the matmuls for one token of the prompt."""
    settings = find_checkpoint(args.model).config.settings
    ports = load(args.model, consts={"task": "generate", "B": 1, "S": 1}).inputs
    head = ports.get("unembed.table") or ports["embedding"]
    read, multiplied = head.type.bytes, head.type.size / args.prompt
    for name, port in ports.items():
        if port.kind == "param" and name.startswith("layer."):
            is_routed = name in ("layer.mixture.wi", "layer.mixture.wo")
            share = settings["num_experts_per_tok"] / port.type.shape[1] if is_routed else 1
            read, multiplied = read + share * port.type.bytes, multiplied + share * port.type.size
    layers, heads, head_size, _ = ports["layer.attend.q.w"].type.shape
    return read, 2 * (multiplied + layers * heads * head_size * args.prompt)


def apart(name):
    command = [sys.executable, __file__, *sys.argv[1:], "--child", name]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompt", type=int, default=512, help="its length in tokens")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(ceilings() if args.child == "ceilings" else contend(args, args.child)))
        return
    most, (read, flops) = apart("ceilings"), needs(args)
    print(f"{args.model}: a prompt of {args.prompt} tokens, and {args.tokens} new ones.")
    print(f"Memory gives {most['bytes'] / 1e9:.1f} GB/s, which allows {most['bytes'] / read:.1f} tokens/s of decode.")
    for dtype in ("f32", "bf16"):
        print(
            f"Matmuls in {dtype} give {most[dtype] / 1e9:.0f} GFLOP/s: {most[dtype] / flops:.0f} tokens/s of prefill."
        )
    print("\n| | Prefill, tokens/s | First token, s | Decode, tokens/s | Peak, GB | Set-up, s | Tokens as in row 1 |")
    print("|---" * 7 + "|")
    first = None
    for name in args.only or CONTENDERS:
        result = apart(name)
        first, prefill = first or result["tokens"], args.prompt / result["first"]
        cells = [
            name,
            f"{prefill:.0f} ({prefill * flops / most[name.split()[1]]:.0%})",
            f"{result['first']:.2f}",
            f"{result['decode']:.1f} ({result['decode'] * read / most['bytes']:.0%})",
            f"{result['peak'] / 1e9:.1f}",
            f"{result['setup']:.1f}",
            f"{np.cumprod(np.equal(first, result['tokens'])).sum()} of {args.tokens}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
