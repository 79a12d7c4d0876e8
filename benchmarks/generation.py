"""Prefill and decode beside `transformers`, and beside what this machine's memory and matmul rate allow.

    python benchmarks/generation.py [--model NAME] [--prompt 512] [--tokens 32] [--batch 1] [--repeats 9]

Each contender has a process of its own, and the same prompts. Those of one arithmetic take turns, so that the
machine's drift meets all alike, and the median counts. Rates are for the whole batch. With --draft, one more contender
speculates with that model. Compilation and loading are reported apart. The ceilings are measured on the CPU, where all
of this is meant to run.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import spmdpart
from spmdpart.hub.loading import find_checkpoint, load

CONTENDERS = [
    "spmdpart f32",
    "spmdpart bf16",
    "spmdpart bf16 w8",
    "spmdpart bf16 w8a8",
    "transformers f32 eager",
    "transformers f32 grouped_mm",
    "transformers bf16 eager",
    "transformers bf16 grouped_mm",
]


def ours(args, prompts, dtype, variant=None):
    """The weights stay in the checkpoint's dtype or are quantised, and `dtype` is that of the arithmetic."""
    from spmdpart.hub.generation import Generator
    from spmdpart.runtime.devices import request_fake_devices
    from spmdpart.runtime.process import keep_freed_memory, use_wide_vectors

    # As the command does:
    keep_freed_memory()
    use_wide_vectors()
    request_fake_devices(1, least=1)
    draft = find_checkpoint(args.draft) if variant == "draft" else None
    checkpoint = find_checkpoint(args.folder / variant if variant and not draft else args.model)
    generator = Generator(checkpoint, args.batch, args.prompt, args.tokens, draft=draft, consts={"dtype": dtype})
    generator.compile()

    def request():
        steps = [(time.perf_counter(), tokens[0]) for tokens in generator.stream(prompts)]
        if draft:
            print(f"{generator.accepted} of {generator.guessed} guesses were accepted.", file=sys.stderr)
        return steps

    return request


def theirs(args, prompts, dtype, experts):
    import torch
    from transformers import AutoModelForCausalLM

    dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
    is_mixture = "num_experts_per_tok" in find_checkpoint(args.model).config.settings
    options = {"experts_implementation": experts} if is_mixture else {}
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **options)

    class Clock(list):
        def put(self, tokens):
            self.append((time.perf_counter(), int(tokens.ravel()[0])))

        def end(self):
            del self[0]  # the prompt

    def request():
        clock, count = Clock(), args.tokens
        model.generate(
            torch.tensor(prompts), max_new_tokens=count, min_new_tokens=count, do_sample=False, streamer=clock
        )
        return clock

    return request


def prompts_of(args, count, length):
    text = (Path(__file__).parents[1] / "docs" / "language.md").read_text(encoding="utf-8")
    return np.resize(find_checkpoint(args.model).tokenizer().encode(text).ids, (count, length))


def set_up(args, name):
    """In a contender's own process, which keeps its request."""
    global request
    library, *options = name.split()
    prompts, start = prompts_of(args, args.batch, args.prompt).tolist(), time.perf_counter()
    request = (ours if library == "spmdpart" else theirs)(args, prompts, *options)
    return time.perf_counter() - start


def timed(batch):
    start = time.perf_counter()
    times, tokens = zip(*request())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return times[0] - start, batch * (len(times) - 1) / (times[-1] - times[0]), peak, tokens


def apart():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_turns(args, names):
    with ExitStack() as stack:
        processes = [stack.enter_context(apart()) for _ in names]
        setups = [process.submit(set_up, args, name).result() for process, name in zip(processes, names)]
        rounds = [[process.submit(timed, args.batch).result() for process in processes] for _ in range(args.repeats)]
    for name, setup, results in zip(names, setups, zip(*rounds)):
        firsts, rates, peaks, tokens = zip(*results)
        times = {"setup": setup, "first": np.median(firsts), "decode": np.median(rates)}
        yield name, times | {"peak": max(peaks), "tokens": tokens[0]}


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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompt", type=int, default=512, help="its length in tokens")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--draft", help="a smaller model with the same tokenizer")
    parser.add_argument("--folder", type=Path, help="where quantised folders are kept, or are to be written")
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    args = parser.parse_args()
    names = [*(args.only or CONTENDERS), *["spmdpart bf16 draft"] * bool(args.draft)]
    with tempfile.TemporaryDirectory() as scratch:
        args.folder = args.folder or Path(scratch)
        for to in {"w8", "w8a8"} & {name.split()[-1] for name in names}:
            if not (args.folder / to).exists():
                texts = [(x[None], x[None] >= 0) for x in prompts_of(args, 8 * (to != "w8"), 512)]
                spmdpart.quantize(find_checkpoint(args.model), to, args.folder / to, texts)
        compare(args, names)


def compare(args, names):
    with apart() as process:
        most, (read, flops) = process.submit(ceilings).result(), needs(args)
    print(f"{args.model}: {args.batch} prompts of {args.prompt} tokens, and {args.tokens} new ones.")
    print(
        f"Memory gives {most['bytes'] / 1e9:.1f} GB/s, which allows {most['bytes'] / read:.1f} steps/s for one prompt."
    )
    for dtype in ("f32", "bf16"):
        print(
            f"Matmuls in {dtype} give {most[dtype] / 1e9:.0f} GFLOP/s: {most[dtype] / flops:.0f} tokens/s of prefill."
        )
    print("\n| | Prefill, tokens/s | First token, s | Decode, tokens/s | Peak, GB | Set-up, s | Tokens as in row 1 |")
    print("|---" * 7 + "|")
    first = None
    groups = [[name for name in names if name.split()[1] == dtype] for dtype in ("f32", "bf16")]
    for name, result in (row for group in groups for row in in_turns(args, group)):
        first, prefill = first or result["tokens"], args.batch * args.prompt / result["first"]
        cells = [
            name,
            f"{prefill:.0f} ({prefill * flops / most[name.split()[1]]:.0%})",
            f"{result['first']:.2f}",
            f"{result['decode']:.1f}",
            f"{result['peak'] / 1e9:.1f}",
            f"{result['setup']:.1f}",
            f"{np.cumprod(np.equal(first, result['tokens'])).sum()} of {args.tokens}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
