from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spmdpart.base import format_bytes, plural
from spmdpart.cli.options import add_program, compile_options
from spmdpart.cli.paths import local_file

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from spmdpart.hub.checkpoint import Checkpoint

CALIBRATION_BATCH = {"B": 2, "S": 512}


def add_arguments(parser: ArgumentParser) -> None:
    add_program(parser, grad=False)
    add = parser.add_argument
    add("--to", required=True, metavar="w8|w8a8|w4a8", help="the bits of weights, and of activations")
    add("--data", action="append", default=[], type=local_file, metavar="FILE", help="text to calibrate on")
    add("--out", required=True, type=local_file, metavar="FOLDER", help="a new folder")


def run(args: Namespace) -> int:
    from spmdpart.cli.views.console import console, printable
    from spmdpart.cli.views.progress import working
    from spmdpart.hub.loading import find_checkpoint
    from spmdpart.hub.quantize import quantize
    from spmdpart.runtime.process import tune_process

    checkpoint, program = find_checkpoint(args.file), args.program and Path(args.program)
    tune_process()
    with working("quantising"):
        done = quantize(checkpoint, args.to, args.out, _texts(checkpoint, args), program, **compile_options(args))
    sizes = f"{format_bytes(done.bytes_after)}, {done.bytes_after / done.bytes_before:.0%} of the checkpoint's"
    lines = [f"Wrote {printable(str(args.out))}: {sizes}."]
    lines += [f"Calibrated on {plural(done.tokens, 'token')}."] * bool(done.tokens)
    if done.rare_experts:
        lines.append(f"{plural(done.rare_experts, 'expert')} had few of them, and got less smoothing.")
    console().print(" ".join(lines), markup=False, soft_wrap=True)
    return 0


def _texts(checkpoint: Checkpoint, args: Namespace) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """The data as training would read it, in a shuffled order, so that the first batches stand for all of it."""
    import numpy as np

    from spmdpart.hub.loading import load
    from spmdpart.train.examples import read_examples
    from spmdpart.train.text import TokenizerFile

    if not args.data:
        return
    options = compile_options(args)
    options["consts"] = {**CALIBRATION_BATCH, **(options["consts"] or {})}
    model = load(args.file, program=args.program, **options)
    tokenizer = TokenizerFile(checkpoint.require("tokenizer.json"), checkpoint.stop_tokens())
    examples = read_examples(model.program.graph, args.data, tokenizer, None, model.target)
    tokens, counted = examples.rows["tokens"], examples.rows["mask"]
    is_real = np.logical_or.accumulate(counted[:, ::-1], 1)[:, ::-1]  # up to the last label that counts
    order = np.random.default_rng(0).permutation(len(tokens))
    for start in range(0, len(order), examples.batch_size):
        rows = np.resize(order[start : start + examples.batch_size], examples.batch_size)
        yield tokens[rows], is_real[rows] & (start + np.arange(len(rows)) < len(order))[:, None]
