from __future__ import annotations

import json
import shlex
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from spmdpart.base import Error, plural
from spmdpart.cli import Parser
from spmdpart.cli.budget import add_budget, breaches, print_breaches
from spmdpart.cli.options import add_program, load_model

if TYPE_CHECKING:
    from rich.console import RenderableType

    from spmdpart.api.model import Model

STAGES = ["graph", "gradient", "layouts", "partitioned", "final", "code"]
# A program whose outline is longer than this is shown as its source.
LONGEST_OUTLINE = 32
MOST_TILED = 4


def add_arguments(parser: ArgumentParser) -> None:
    add_program(parser)
    add_budget(parser)
    views = parser.add_argument_group("views", "The default is --graph, or --source if that would be long.")
    view = views.add_mutually_exclusive_group().add_argument
    view("--graph", action="store_true", help="the partitioned graph: matmuls, routing and collectives")
    view("--source", action="store_true", help="the program, with layouts and collectives in the margin")
    view("--summary", action="store_true", help="only the table of collectives, and the totals")
    view("--stage", choices=[*STAGES, "all"], metavar="STAGE", help=f"every node at {', '.join(STAGES)}, or all")
    view("--tiles", metavar="NAME", help="which devices hold which tile of a tensor")
    view("--peak", action="store_true", help="predicted memory over the step, and what is alive at its peak")
    view("--schedule", action="store_true", help="each pipeline's schedule, its bubble and its stages' memory")
    view("--json", action="store_true", help="the report as JSON")
    view("--dot", action="store_true", help="the partitioned graph for Graphviz")
    view("--mermaid", action="store_true", help="the partitioned graph for Mermaid")
    view("--versus", nargs=REMAINDER, help="beside a second plan, made with the options or the FILE that follow")


def run(args: Namespace) -> int:
    model = load_model(args)
    found = breaches(model, args)
    if args.json:
        print(json.dumps(model.report(), indent=2))
    elif args.dot or args.mermaid:
        from spmdpart.cli.views.export import dot, mermaid

        print("\n".join((dot if args.dot else mermaid)(model.compiled.final)))
    else:
        from spmdpart.cli.views.console import print_apart

        print_apart(list(_views(model, args)))
    return print_breaches(found)


def _views(model: Model, args: Namespace) -> Iterator[RenderableType]:
    from spmdpart.cli.views.graph import outline, stage_view
    from spmdpart.cli.views.memory import memory_view
    from spmdpart.cli.views.schedule import schedule_views
    from spmdpart.cli.views.source import SourceView
    from spmdpart.cli.views.summary import summary
    from spmdpart.cli.views.tiles import tiles_view
    from spmdpart.cli.views.versus import versus_view
    from spmdpart.inspect.tensors import find_tensors

    compiled = model.compiled
    if args.tiles is not None:
        tensors = find_tensors(compiled.plan, args.tiles)
        yield from (tiles_view(tensor.name, tensor.placement, compiled.final.mesh) for tensor in tensors[:MOST_TILED])
        if rest := tensors[MOST_TILED:]:
            yield f"The name fits {plural(len(rest), 'more tensor')}."
    elif args.schedule:
        yield from list(schedule_views(compiled)) or ["The program has no pipeline of more than one stage."]
    elif args.peak:
        yield memory_view(compiled.memory)
    elif args.versus is not None:
        yield versus_view([args.file, shlex.join(args.versus)], [compiled, load_model(_second(args)).compiled])
    else:
        if args.stage:
            yield from (stage_view(compiled, stage) for stage in (STAGES if args.stage == "all" else [args.stage]))
        elif not args.summary:
            graph = outline(compiled)
            is_graph = args.graph or (not args.source and len(graph.shown) <= LONGEST_OUTLINE)
            yield graph if is_graph else SourceView(compiled)
            yield from schedule_views(compiled)
        yield summary(compiled, model.report())


def _second(args: Namespace) -> Namespace:
    """The first plan's options with those after --versus added. Another file has its own mesh, consts and layouts."""
    if not args.versus:
        raise Error("--versus needs something to change", help="write it like --versus --mesh data=4,model=2")
    parser, options = Parser(prog="spmdpart show"), dict(vars(args))
    add_program(parser)
    if args.versus[0].startswith("-"):
        return parser.parse_args([*args.versus, "--", args.file], Namespace(**options))
    return parser.parse_args(
        args.versus,
        Namespace(**options | {"mesh": [], "set": [], "layout": [], "parallel": None, "devices": None, "plan": None}),
    )
