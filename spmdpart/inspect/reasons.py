"""Why each collective is there, in a sentence or two."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from spmdpart.base import listed
from spmdpart.inspect.labels import annotation_label, annotator, at_line, op_label, size_label, value_label
from spmdpart.ir import Dims, Layout, Value, closure
from spmdpart.ir.reasons import Merging, NextStage, Reason, Resharding, WorkAcross
from spmdpart.passes.layout.exchange import is_exchange
from spmdpart.passes.layout.propagate import Plan
from spmdpart.passes.layout.sites import Site

# Annotated sites, each with a mesh axis that it names.
Causes = dict[Site, str]


class Why(NamedTuple):
    """It is about `value` on its way to `site`, or else about that site's own op. Only the planner's have a site."""

    sentences: Sequence[str]
    subject: str | None = None
    site: Site | None = None
    value: Value | None = None
    annotations: Sequence[Site] = ()

    def __str__(self) -> str:
        return " ".join(self.sentences)


def why(plan: Plan, reason: Reason | None) -> Why:
    match reason:
        case Resharding(value, site, position):
            return _resharding(plan, value, plan.sites.by_key[site], position)
        case WorkAcross(site):
            return _work_across(plan, plan.sites.by_key[site])
        case NextStage(name):
            return Why([f"each stage of the pipeline hands {name or 'its result'} on to the next"])
        case Merging(count, lines, first):
            where = f" (line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))})" if lines else ""
            leader = why(plan, first)
            subject = leader.subject and f"{leader.subject} and {count - 1} more"
            return Why([f"{count} small collectives travel together{where}. The first: {leader}"], subject)
    return Why([])


def sentence(text: str) -> str:
    """With a capital, unless it starts with one of the user's names."""
    return f"{text[0].upper()}{text[1:]}." if text.startswith(("the ", "a ", "it ")) else f"{text}."


def _resharding(plan: Plan, value: Value, user: Site, position: int) -> Why:
    producer, output = plan.sites.producers[value]
    producing, consuming = plan.strategies[producer], plan.strategies[user]
    source, target = producing.outputs[output], Layout(consuming.inputs[position].dims)
    moved = {axis for old, new in zip(source.dims, target.dims) if old != new for axis in old + new}
    subject = value_label(plan.sites, value)

    if reduced := [axis for axis in source.pending if axis not in consuming.inputs[position].pending]:
        given = _causes_of_sum(plan, value, reduced)
        arrives = f"{subject} is a partial sum over {listed(reduced)}"
        arrives += f": it sums over {_dimension(given)} split {_because(given)}" if given else ""
    else:
        given = _causes(plan, producer, producing.rule.outputs[output], moved)
        arrives = f"{subject} arrives {_lying(source, given)}"
        if producer in given or _is_annotated(producer, source, target):
            given, arrives = {}, f"{subject} arrives as {source}, as annotated{at_line(producer.origin.span)}"

    staying = {axis for old, new in zip(source.dims, target.dims) for axis in old if axis in new}
    changing = moved - staying or moved
    taken = _causes(plan, user, consuming.rule.inputs[position], changing)
    if user in taken or _is_annotated(user, source, target):
        who = f"{library} annotates it" if (library := annotator(user)) else "it is annotated"
        needs = f"{who} as {target}{at_line(user.origin.span)}"
    else:
        who = f"the {user.role} {user.name}" if user.is_port else op_label(user)
        needs = f"{who} needs {'the total' if reduced else 'it'}"
        if moved and not taken and (taken := _causes(plan, user, consuming.rule.factors, changing)):
            needs += f" {_plainly(target)}, since it splits another dimension {_like(taken)}"
        elif moved:
            needs += f" {_lying(target, taken)}"
    ends = [site for site in (producer, user) if site.signature.pin is not None]
    return Why([sentence(arrives), sentence(needs)], subject, user, value, [*dict.fromkeys([*given, *taken, *ends])])


def _work_across(plan: Plan, site: Site) -> Why:
    """For the collectives inside an op that works across a split dimension."""
    strategy = plan.strategies[site]
    axes = [axis for factor in strategy.rule.across for axis in strategy.split.get(factor, ())]
    causes, subject = _causes(plan, site, tuple(strategy.rule.across), axes), op_label(site)
    text = f"{subject} works across {_dimension(causes)} split over {listed(axes)}"
    if is_exchange(strategy):
        text = f"{subject} moves each token only to the devices of its experts, which are split over {listed(axes)}"
    return Why([sentence(f"{text} {_because(causes)}" if causes else text)], subject, site, None, list(causes))


def _causes(plan: Plan, site: Site, factors: Dims, axes: Collection[str]) -> Causes:
    """The annotations that brought `axes` to those of the site's `factors` that they split."""
    split = plan.strategies[site].split
    pairs = ((factor, axis) for factor in factors for axis in split.get(factor, ()) if axis in axes)
    return {cause: axis for factor, axis in pairs if (cause := plan.reach.get(axis, {}).get(site, {}).get(factor))}


def _causes_of_sum(plan: Plan, value: Value, axes: Collection[str]) -> Causes:
    """Those of the op that began a pending sum, which may since have passed through linear ops and loops."""
    producers, strategies = plan.sites.producers, plan.strategies

    def terms(pending: Value) -> list[Value]:
        site, _ = producers[pending]
        return [x for x, at in zip(site.uses, strategies[site].inputs) if x in producers and {*axes} & {*at.pending}]

    places = (producers[pending] for pending in closure([value], terms))
    found = (_causes(plan, site, tuple(strategies[site].rule.summed(output)), axes) for site, output in places)
    return next(filter(None, found), {})


def _is_annotated(site: Site, source: Layout, target: Layout) -> bool:
    """Whether the site's annotation fixes every dimension in which the two layouts differ."""
    pin = site.signature.pin
    dims = zip(pin or (), source.dims, target.dims)
    return pin is not None and all(axes is not None or old == new for axes, old, new in dims)


def _lying(layout: Layout, causes: Causes) -> str:
    """Such as "split along E, [expert, _], because w is (line 7)"."""
    sizes = _sizes(causes)
    if len(set(sizes)) == 1 and sum(map(bool, layout.dims)) == 1:
        return f"split along {sizes[0]}, {layout}, {_because(causes)}"
    if causes or layout.axes:
        return f"{_plainly(layout)}, " + (_like(causes) if causes else "by the planner's choice")
    return _plainly(layout)


def _plainly(layout: Layout) -> str:
    return f"as {layout}" if layout.axes else f"whole, {layout}"


def _sizes(causes: Causes) -> list[str]:
    return [size for site, axis in causes.items() if (size := size_label(site, axis))]


def _dimension(causes: Causes) -> str:
    sizes = _sizes(causes)
    return f"{sizes[0]}, which is" if len(set(sizes)) == 1 else "a dimension that is"


def _because(causes: Causes) -> str:
    first, *others = causes
    return _like(causes) if others else f"because {annotation_label(first)} is{at_line(first.origin.span)}"


def _like(causes: Causes) -> str:
    return f"to match {listed(annotation_label(site) + at_line(site.origin.span) for site in causes)}"
