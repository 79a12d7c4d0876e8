"""Which annotations cost traffic, found by planning the program again without each."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from spmdpart.base import Span, place_of
from spmdpart.compiler.best import best
from spmdpart.compiler.compile import Compiled
from spmdpart.inspect.labels import annotation_label, annotator
from spmdpart.inspect.schema import AnnotationAnswer
from spmdpart.inspect.traffic import Traffic, difference
from spmdpart.ir import Axes, Graph, Node, Port, Rewriter, Value, closure, format_pin, walk
from spmdpart.ir.ops import Shard
from spmdpart.passes.layout.propagate import Plan
from spmdpart.passes.layout.sites import Site


def suspects(compiled: Compiled, moved: Iterable[Traffic]) -> list[Span]:
    """Where the annotations stand that lie behind these collectives, by the bytes at stake, the most first."""
    graph, stakes = compiled.elaborated, Counter[Span]()
    written = {port.span for port in graph.inputs + graph.outputs if port.pin is not None}
    written |= {node.origin.span for node, _ in walk(graph.nodes) if isinstance(node.op, Shard)}
    for traffic in moved:
        for reason in traffic.reasons:
            # The annotation that a value is moved to meet is the likeliest to be needless.
            weights = {s.origin.span: 1 + (s is reason.site) for s in reason.annotations if _says_anything(s)}
            weights |= {site.origin.span: 2 for site in _forbidding(compiled.plan, reason.site, traffic.axes)}
            share = traffic.bytes // len(traffic.reasons)
            stakes.update({span: weight * share for span, weight in weights.items() if span and span in written})
    return [span for span, _ in stakes.most_common()]


def _forbidding(plan: Plan, start: Site | None, axes: Axes) -> list[Site]:
    """The annotations that follow a site, with no split over the axes on the way, and leave those no dimension."""

    def is_whole(site: Site) -> bool:
        return not any(axis in layout.axes for layout in plan.strategies[site].outputs for axis in axes)

    def onwards(site: Site) -> Iterable[Site]:
        values = site.defines if site.signature.pin is None and is_whole(site) else ()
        return (user for value in values for user, _ in plan.sites.users.get(value, ()))

    found = closure(filter(None, [start]), onwards)
    return [site for site in found if site.role == "op" and _says_anything(site) and is_whole(site)]


def _says_anything(site: Site) -> bool:
    return any(axes is not None for axes in site.signature.pin or ())


def removal(compiled: Compiled, span: Span) -> AnnotationAnswer:
    """The annotations at `span`, which are several if it is a call of the library, and the plan without them."""
    sites = [site for site in compiled.plan.sites.all if site.origin.span == span and _says_anything(site)]
    other = best(_without(compiled.elaborated, span), compiled.target)
    before, after = ({p.name: p.placement.layout for p in s.final.inputs + s.final.outputs} for s in (compiled, other))
    return {
        **place_of(span),
        "library": annotator(sites[0]) if sites else None,
        "call": sites[0].origin.label.call if sites else None,
        "layouts": {annotation_label(site): format_pin(site.signature.pin or ()) for site in sites},
        "without": difference(compiled, other),
        "new_layouts": {s.name: str(after[s.name]) for s in sites if s.is_port and after[s.name] != before[s.name]},
    }


def _without(graph: Graph, span: Span) -> Graph:
    class Unpinning(Rewriter):
        def rewrite(self, node: Node) -> Sequence[Value]:
            is_removed = isinstance(node.op, Shard) and node.origin.span == span
            return [self(node.inputs[0])] if is_removed else super().rewrite(node)

    def unpinned(ports: Sequence[Port]) -> tuple[Port, ...]:
        return tuple(replace(port, pin=None) if port.span == span else port for port in ports)

    return Unpinning().run(replace(graph, inputs=unpinned(graph.inputs), outputs=unpinned(graph.outputs)))
