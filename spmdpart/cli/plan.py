import json
import signal
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from spmdpart.base import Error, replacing
from spmdpart.cli.options import add_program, amount, assignments, compile_options, positive
from spmdpart.cli.paths import local_file


def add_arguments(parser: ArgumentParser) -> None:
    add_program(parser)
    add = parser.add_argument
    add("--sweep", action="append", default=[], metavar="NAME=A,B,...", help="rank these values of a const")
    add("--tpot", type=amount, metavar="MS", help="find the most tokens a second, with this long for each output token")
    add("--top", type=positive, default=8, metavar="N", help="how many plans the table shows (default: 8)")
    add("--save", type=local_file, metavar="FILE", help="write the first plan, for --plan")
    add("--json", action="store_true", help="print every plan that fits as JSON")


def run(args: Namespace) -> int:
    from spmdpart.cli.views.console import console, print_error
    from spmdpart.cli.views.plans import plans_view
    from spmdpart.cli.views.progress import working
    from spmdpart.grammar.elaborate import constant_expression
    from spmdpart.hub.loading import find_plans

    lists = assignments("--sweep", args.sweep, "E=32,64")
    sweep = {name: [constant_expression(value.strip()) for value in text.split(",")] for name, text in lists.items()}
    tpot = args.tpot and args.tpot / 1000
    if args.devices is None:
        raise Error("the following arguments are required: --devices", help="see spmdpart plan --help")
    options: Any = {name: value for name, value in compile_options(args).items() if name != "devices"}
    with working("searching"), _interruptible():
        result = find_plans(args.file, args.devices, program=args.program, sweep=sweep, tpot=tpot, **options)
    if args.save and result["saved"]:
        with replacing(args.save) as scratch:
            scratch.write_text(json.dumps(result["saved"]), encoding="utf-8")
    if args.json:
        print(json.dumps({key: value for key, value in result.items() if key != "saved"}, indent=2))
    elif result["plans"]:
        console().print(plans_view(result, args.top))
    if result["problem"]:
        print_error(Error(**result["problem"]))
    return 130 if result["interrupted"] else int(not result["plans"])


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ctrl-C ends a command at once, but a search can still give its best so far."""
    is_fatal = signal.getsignal(signal.SIGINT) is signal.SIG_DFL
    if is_fatal:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        if is_fatal:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
