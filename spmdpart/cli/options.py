"""Options that several commands share. Imports wait until a command runs, so that `--help` is quick."""

from __future__ import annotations

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spmdpart.base import Error

if TYPE_CHECKING:
    from spmdpart.api.model import Model
    from spmdpart.compiler.program import Options


def number(kind: Callable[[str], Any], least: int, limit: int = 2**31) -> Callable[[str], Any]:
    """An option's type: an `int` or a `float` from `least` to below `limit`."""

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value < limit:
            noun = "a whole number" if kind is int else "a number"
            raise ArgumentTypeError(f"{text!r} is not {noun} from {least} to below {limit:,}")
        return value

    return parse


natural, positive, amount = number(int, 0), number(int, 1), number(float, 0)


def add_program(parser: ArgumentParser, grad: bool = True) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a .spmd program, a bundled example, or a Hugging Face checkpoint")
    add("--program", metavar="FILE", help="your own .spmd program for a checkpoint")
    add("--mesh", action="append", default=[], metavar="AXIS=N,...", help="sizes for the mesh axes")
    add("--parallel", metavar="KEY=N,...", help="in place of a mesh: sizes for tp, cp, pp, vp, ep, fsdp and mbs")
    add("--devices", type=int, metavar="N", help="for --parallel or plan: how many there are")
    add("--plan", type=Path, metavar="FILE", help="exactly the plan that `plan --save` wrote")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="override a const")
    add("--layout", action="append", default=[], metavar="NAME=LAYOUT", help="such as 'wo=[expert, _, _]'")
    add("--hardware", metavar="NAME", help="minimise predicted time on h100, tpu-v5p, ... or a TOML file")
    add("--memory", metavar="SIZE", help="the most for each device, such as 80GiB: recompute to fit")
    if grad:
        add("--grad", metavar="LOSS", help="make it a training step: add every param's gradient")
        add("--optimizer-state", type=natural, metavar="N", help="f32 numbers kept for each weight (default: Adam's 2)")


def assignments(option: str, texts: Iterable[str], example: str) -> dict[str, str]:
    """NAME=VALUE pairs. One text can hold several, with commas between them."""
    pairs = {}
    for text in texts:
        for pair in re.split(r",(?=\s*[\w.*]+\s*=(?!=))", text.strip().removesuffix(",")):
            name, equals, value = (part.strip() for part in pair.partition("="))
            if not (name and equals and value):
                raise Error(f"{option} takes NAME=VALUE, not {pair!r}", help=f"write it like {option} {example}")
            pairs[name] = value
    return pairs


def compile_options(args: Namespace) -> Options:
    from spmdpart.grammar.elaborate import constant_expression

    sizes = assignments("--mesh", args.mesh, "data=2,model=4")
    if wrong := [f"{axis}={size}" for axis, size in sizes.items() if not (size.isdecimal() and len(size) < 20)]:
        raise Error(f"--mesh takes whole numbers, not {wrong[0]}", help="write it like --mesh data=2,model=4")
    return {
        "mesh": {axis: int(size) for axis, size in sizes.items()},
        "parallel": args.parallel,
        "devices": args.devices,
        "plan": args.plan,
        "consts": {name: constant_expression(text) for name, text in assignments("--set", args.set, "S=512").items()},
        "layouts": assignments("--layout", args.layout, "'wo=[expert, _, _]'"),
        "grad": getattr(args, "grad", None),
        "hardware": args.hardware,
        "memory": args.memory,
        "optimizer_state": getattr(args, "optimizer_state", None),
    }


def load_model(args: Namespace) -> Model:
    """With its plan made, which can take a while."""
    from spmdpart.cli.views.progress import working
    from spmdpart.hub.loading import load

    with working("planning"):
        model = load(args.file, program=args.program, **compile_options(args))
        _ = model.compiled
    return model
