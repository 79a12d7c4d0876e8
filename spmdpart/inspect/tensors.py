"""Finding a tensor by its name or line, and tracing its layout back to annotations."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from spmdpart.base import Error, place_of, suggestion
from spmdpart.inspect import schema
from spmdpart.inspect.labels import annotation_label, is_written, op_label
from spmdpart.ir import Factor, Layout, Origin, Placement, Value, closure
from spmdpart.passes.layout.propagate import Plan
from spmdpart.passes.layout.sites import Site


class Tensor(NamedTuple):
    """A named value, at the site that makes it or, for an output, takes it."""

    name: str
    value: Value
    site: Site
    layout: Layout
    origin: Origin

    @property
    def placement(self) -> Placement:
        return Placement(self.value.type, self.layout)


def named_tensors(plan: Plan) -> dict[str, Tensor]:
    """By dotted name. A name that is assigned several times stands for its last value."""
    graph, sites = plan.graph, plan.sites
    values = {**graph.names, **{port.name: port.value for port in graph.inputs}}
    found = {name: _made(plan, name, value) for name, value in values.items() if value in sites.producers}
    for port in graph.outputs:
        site, position = sites.outputs[port.name]
        if port.kind == "output":
            found[port.name] = Tensor(port.name, port.value, site, plan.strategies[site].inputs[position], port.origin)
    return found


def find_tensors(plan: Plan, pattern: str) -> list[Tensor]:
    """Those with this dotted name, or else with this glob or ending."""
    known = named_tensors(plan)
    if pattern in known:
        return [known[pattern]]
    if found := [t for name, t in known.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")]:
        return found
    if pattern in plan.graph.names:
        raise Error(f"{pattern} has no layout", notes=["no output needs it, or else each op makes its own part of it"])
    endings = {name.rpartition(".")[2] for name in known}
    help = suggestion(pattern, {*known, *endings}) or "give a tensor's dotted name, its last parts, or a glob"
    raise Error(f"the program has no tensor called {pattern}", help=help)


def tensors_by_line(plan: Plan) -> dict[tuple[str, int], list[Tensor]]:
    """For each file and line, the tensors that it names, one for each call. A library's own tensors are left out."""
    made = [_made(plan, value.name, value) for value in plan.sites.producers if value.name]
    lines: dict[tuple[str, int], dict[Value, Tensor]] = {}
    for tensor in [*made, *named_tensors(plan).values()]:
        is_own = tensor.site.is_port or (tensor.site.role == "op" and tensor.site.origin.phase != "recompute")
        if is_own and (span := tensor.origin.span) and is_written(tensor.name, tensor.origin):
            lines.setdefault((span.source.name, span.line), {})[tensor.value] = tensor
    return {place: list(tensors.values()) for place, tensors in lines.items()}


def describe(plan: Plan, tensor: Tensor) -> schema.TensorAnswer:
    mesh, (type, layout), pin = plan.graph.mesh, tensor.placement, tensor.site.signature.pin
    idle = [axis for axis, size in mesh.sizes.items() if size > 1 and axis not in layout.axes + layout.pending]
    return {
        "name": tensor.name,
        **place_of(tensor.origin.span),
        "type": str(type),
        "layout": str(Layout(layout.dims)),
        "pending_sum": list(layout.pending),
        "tile": str(tensor.placement.tile(mesh)),
        "tile_bytes": tensor.placement.tile(mesh).bytes,
        "splits": [_trace(plan, tensor, dim, axis) for dim, axes in enumerate(layout.dims) for axis in axes],
        "copies": [{"axis": axis, "cause": _idle_cause(plan, tensor, axis)} for axis in idle],
        "annotated": pin is not None and None not in pin,
    }


def _made(plan: Plan, name: str, value: Value) -> Tensor:
    site, position = plan.sites.producers[value]
    return Tensor(name, value, site, plan.strategies[site].outputs[position], site.origin)


def _factors(plan: Plan, tensor: Tensor) -> tuple[Factor | None, ...]:
    rule = plan.strategies[tensor.site].rule
    results = tensor.site.defines
    return rule.outputs[results.index(tensor.value)] if tensor.value in results else rule.inputs[0]


def _idle_cause(plan: Plan, tensor: Tensor, axis: str) -> str:
    """Why an axis splits nothing: an annotation forbids it, or none suggests it, or it would cost more."""
    pin = tensor.site.signature.pin
    if pin is not None and None not in pin:
        return "annotated"
    reached = plan.reach.get(axis, {}).get(tensor.site, {})
    return (
        "cost"
        if plan.objective.explores or any(factor in reached for factor in _factors(plan, tensor))
        else "unreached"
    )


def _trace(plan: Plan, tensor: Tensor, dim: int, axis: str) -> schema.Split:
    """The nearest annotation from which `axis` reaches the dimension with no reshard, and the ops on the way."""

    def split_alike(place: tuple[Site, Factor]) -> Iterator[tuple[Site, Factor]]:
        for value, at in place[0].dimensions(place[1]):
            ends = plan.sites.factors(value, at) if value in plan.sites.producers else ()
            yield from ((site, f) for site, f in ends if axis in plan.strategies[site].split.get(f, ()))

    before = closure([(tensor.site, _factors(plan, tensor)[dim])], split_alike)
    for found in before:
        (site, factor), pin = found, found[0].signature.pin
        if pin is not None and isinstance(factor, int) and axis in (pin[factor] or ()):
            _, *trail = closure([found], lambda place: [before[place]])
            cause = {"name": annotation_label(site), **place_of(site.origin.span), "dimension": factor}
            ops = [{"op": op_label(step), **place_of(step.origin.span)} for step, _ in trail if step.role == "op"]
            return schema.Split(dimension=dim, axis=axis, annotation=cause, is_own=site is tensor.site, through=ops)
    return schema.Split(dimension=dim, axis=axis, annotation=None, is_own=False, through=[])
