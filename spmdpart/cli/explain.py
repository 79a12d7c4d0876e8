import json
from argparse import ArgumentParser, Namespace

from spmdpart.cli.options import add_program, load_model, natural


def add_arguments(parser: ArgumentParser) -> None:
    add_program(parser)
    add = parser.add_argument
    add(
        "about",
        nargs="?",
        metavar="NAME|LINE",
        help="one tensor, or a line such as 12 or decoder:58 (default: the whole program)",
    )
    add(
        "--top", type=natural, default=4, metavar="N", help="how many collectives and annotations to weigh (default: 4)"
    )
    add("--json", action="store_true", help="print the answer as JSON")


def run(args: Namespace) -> int:
    compiled = load_model(args).compiled

    from spmdpart.cli.views.console import print_apart
    from spmdpart.cli.views.explanation import explanation
    from spmdpart.cli.views.progress import working
    from spmdpart.cli.views.tiles import tile_grid
    from spmdpart.inspect.answers import explain
    from spmdpart.inspect.tensors import find_tensors

    is_line = args.about is not None and args.about.rpartition(":")[2].isdecimal()
    with working("weighing the alternatives"):
        answer = explain(compiled, args.about, args.top)
    if args.json:
        print(json.dumps(answer, indent=2))
        return 0
    named = [] if is_line or args.about is None else find_tensors(compiled.plan, args.about)
    pictures = {tensor.name: tile_grid(tensor.placement, compiled.final.mesh) for tensor in named if len(named) == 1}
    print_apart(explanation(answer, pictures))
    return 0
