"""What to call an op, a tensor or a dimension, in the words of the program's author."""

from spmdpart.base import Span
from spmdpart.ir import Origin, Value
from spmdpart.ir.ops import GradientOf
from spmdpart.passes.layout.sites import Site, Sites


def is_written(name: str, origin: Origin) -> bool:
    """Whether the user's statement assigns the last part of a dotted name. A library's own names it does not."""
    return name.rpartition(".")[2] in origin.label.assigned


def at_line(span: Span | None) -> str:
    return f" (line {span.number})" if span else ""


def op_label(site: Site) -> str:
    """Such as "the einsum", "`x @ w`" or "the sum in route_top2"."""
    if site.role != "op":
        return site.name
    if isinstance(site.signature.op, GradientOf):
        return "the finished gradient"
    (callee, text, _), is_backward = site.origin.label, site.origin.phase == "backward"
    op = "annotation" if site.signature.pin is not None else site.name
    if callee:
        written = f"the {op}" if callee == op else f"the {op} in {callee}"
        return f"the backward pass of {callee}" if is_backward else written
    if text:
        return f"the backward pass of `{text}`" if is_backward else f"`{text}`"
    return f"the backward {op}" if is_backward else f"the {op}"


def value_label(sites: Sites, value: Value) -> str:
    """Such as "rows", "rows in nn.experts", "the gradient of w" or "the result of the einsum"."""
    site, _ = sites.producers[value]
    name, callee = value.name, site.origin.label.call
    if not name and isinstance(site.signature.op, GradientOf) and site.uses[1].name:
        return f"the gradient of {site.uses[1].name}"
    if not name:
        if (op := site.signature.op) and op.is_copy and len(site.uses) == 1 and _is_weight(sites, site.uses[0]):
            return value_label(sites, site.uses[0])
        if site.role == "op":
            is_backward = site.origin.phase == "backward"
            return f"a gradient in {op_label(site)}" if is_backward else f"the result of {op_label(site)}"
        is_stacked = site.role == "stack" and site.uses[-1] in sites.producers
        return value_label(sites, site.uses[-1]) if is_stacked else "a value"
    if site.is_port or site.role == "slice" or is_written(name, site.origin):
        return name
    if site.origin.phase == "backward" and name.startswith("d"):
        return f"the gradient of {name[1:]}"
    return f"{name} in {callee}" if site.role == "op" and callee else name


def _is_weight(sites: Sites, value: Value) -> bool:
    """Whether it is a param, a layer's part of one, or a copy of either."""
    site = sites.producers[value][0] if value in sites.producers else None
    if site and (site.role == "slice" or (site.signature.op and site.signature.op.is_copy)):
        return _is_weight(sites, site.uses[0])
    return site is not None and site.role == "param"


def annotation_label(site: Site) -> str:
    """The annotated tensor's name. Inside a library, the call gives the context, so a short name will do."""
    library = annotator(site)
    return f"{site.name.rpartition('.')[2]} in {library}" if library else site.name


def annotator(site: Site) -> str | None:
    """The library function that made an annotation, if the user did not write it."""
    callee = site.origin.label.call
    return None if callee in ("shard", "split", "replicate") else callee


def size_label(annotation: Site, axis: str) -> str | None:
    """The const by which a declaration gives the size that `axis` splits: E, for `w: f32[E, M] on [axis, _]`."""
    sizes = zip(annotation.size_names, annotation.signature.pin or ())
    return next((name for name, axes in sizes if axes and axis in axes), None)
