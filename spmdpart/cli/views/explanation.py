"""An answer of `spmdpart.inspect.answers` in words."""

import re
from collections.abc import Iterator, Mapping
from textwrap import wrap
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.text import Text

from spmdpart.base import format_bytes, format_seconds, listed, plural
from spmdpart.cli.views.console import COLLECTIVE, LAYOUT, PHASES, one_line
from spmdpart.inspect.schema import AnnotationAnswer, Answer, Split, TensorAnswer, Totals, TrafficAnswer, TrafficSummary

MOST_TENSORS, MOST_CHANGES, MOST_STEPS = 3, 3, 4
# A smaller change in memory, work or time is not worth a mention.
SLIGHT = 0.02
_LAYOUT = re.compile(r"\[[\w?, ()]*\]")


def explanation(answer: Answer, pictures: Mapping[str, RenderableType]) -> Iterator[RenderableType]:
    """Paragraphs. `pictures` go under the tensors of those names."""
    now, tensors, moved = answer["totals"], answer["tensors"], answer["collectives"]
    yield from map(Text, map(one_line, filter(None, [answer["schedule"]])))
    for tensor in tensors[:MOST_TENSORS]:
        yield _tensor(tensor, pictures.get(tensor["name"]))
    if rest := tensors[MOST_TENSORS:]:
        yield Text(
            one_line(f"{plural(len(rest), 'more tensor')}, such as {rest[0]['name']}, can be asked for by name.")
        )
    yield from (_collective(traffic, now) for traffic in moved if "next_best" in traffic)
    if smaller := [traffic for traffic in moved if "next_best" not in traffic]:
        size = format_bytes(sum(traffic["total_bytes"] for traffic in smaller))
        yield Text(
            f"That leaves {plural(len(smaller), 'smaller collective')}, {size} in all. Ask by line, or raise --top."
        )
    if not moved:
        yield Text("No collective comes of this." if now["bytes"] else "No bytes move between devices.")
    free_first = sorted(answer["costly_annotations"], key=lambda found: bool(_prices(found["without"], now)))
    yield from (_annotation(found, now) for found in free_first)
    if answer["annotations_tried"] and not answer["costly_annotations"]:
        yield Text(
            f"I removed each of {plural(answer['annotations_tried'], 'annotation')} in turn, and none saved 1% of this."
        )
    if untried := answer["annotations_untried"]:
        yield Text(f"Raise --top to try removing {plural(untried, 'more annotation')}.", "dim")


class _Paragraph:
    """A heading, and under it each sentence on lines of its own."""

    def __init__(self, heading: Text, sentences: list[str], picture: RenderableType | None = None) -> None:
        self.heading, self.sentences, self.picture = heading, sentences, picture

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield self.heading
        for sentence in self.sentences:
            # Layouts, sizes and line numbers are not broken across lines.
            unbroken = rf"{_LAYOUT.pattern}|line \S+|\d \w?(?:i?B|s)\b"
            text = re.sub(unbroken, lambda m: m[0].replace(" ", "\0"), one_line(sentence))
            width = options.max_width
            for line in wrap(text, width, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False):
                row = Text(line.replace("\0", " "))
                row.highlight_regex(_LAYOUT, LAYOUT)
                yield row
        if self.picture:
            yield Padding(self.picture, (0, 0, 0, 2))


def _tensor(tensor: TensorAnswer, picture: RenderableType | None) -> _Paragraph:
    heading = Text.assemble((one_line(tensor["name"]), "bold"), f" is {tensor['type']} on ", (tensor["layout"], LAYOUT))
    heading.append(f", line {tensor['number']}" if tensor["line"] else "")
    sentences = [f"A device holds {tensor['tile']}, {format_bytes(tensor['tile_bytes'])}."]
    sentences += map(_split, tensor["splits"])
    if pending := tensor["pending_sum"]:
        sentences.append(f"It is still a partial sum over {listed(pending)}, which is added up where that costs least.")
    causes = {
        "annotated": "as annotated",
        "cost": "since splitting it would cost more",
        "unreached": "since no annotation brings that axis to it",
    }
    sentences += [f"It is copied over {copy['axis']}, {causes[copy['cause']]}." for copy in tensor["copies"]]
    return _Paragraph(heading, sentences, picture)


def _split(split: Split) -> str:
    start, cause = f"Dimension {split['dimension']} is split over {split['axis']}", split["annotation"]
    if split["is_own"]:
        return f"{start}, as annotated."
    if not cause:
        return f"{start}. No annotation asks for that, but it is the cheapest choice."
    steps = list(dict.fromkeys(f"{step['op']}{_at(step)}" for step in split["through"]))
    if len(steps) > MOST_STEPS:
        steps = [*steps[:2], plural(len(steps) - 3, "more op"), steps[-1]]
    way = f" The split comes through {listed(steps)}." if steps else ""
    return f"{start} because dimension {cause['dimension']} of {cause['name']} is{_at(cause)}.{way}"


def _collective(traffic: TrafficAnswer, now: Totals) -> _Paragraph:
    times = f", {traffic['times']:,} times" if traffic["times"] > 1 else ""
    heading = Text.assemble((traffic["kind"], COLLECTIVE), f" over {listed(traffic['axes'])}")
    heading.append(f", {format_bytes(traffic['bytes'])} per device{times}")
    heading.append(f", line {traffic['number']}" if traffic["line"] else "")
    if traffic["phase"] != "forward":
        heading.append(", ").append(traffic["phase"], PHASES[traffic["phase"]])
    other, why, alike = traffic["next_best"], traffic["why"], traffic["alike"]
    if alike:
        why = [
            *why,
            f"The same goes for {listed(alike) if len(alike) <= 2 else f'{alike[0]} and {len(alike) - 1} more'}.",
        ]
    if not other:
        return _Paragraph(heading, [*why, "I found no way around it that keeps the annotations."])
    return _Paragraph(heading, [*why, f"Next best: {_changes(other['added'])}.", _outcome(other, now)])


def _annotation(found: AnnotationAnswer, now: Totals) -> _Paragraph:
    other, layouts = found["without"], found["layouts"]
    what = f"The annotations in {found['library']}" if found["library"] else ""
    what = what or listed([f"{name} on {layout}" for name, layout in layouts.items()][:2] or ["The annotation"])
    # `replicate` and `split` do not spell the layout that they ask for.
    what += f", from {found['call']}," if found["call"] not in (None, "shard") and not found["library"] else ""
    cost = f" {'cost' if found['library'] else 'costs'} {format_bytes(now['bytes'] - other['bytes'])} per device"
    heading = Text.assemble((one_line(what), "bold"), f"{cost}, line {found['number']}")
    saved = f"Removing {'them' if found['library'] else 'it'} saves {_changes(other['removed'], 'the')}"
    saved += f", and adds {_changes(other['added'])}." if other["added"] else "."
    moves = [f"{name} would be on {layout}" for name, layout in found["new_layouts"].items()][:2]
    prices = _prices(other, now)
    verdict = f"The price: {listed(prices)}." if prices else "That takes no more memory or work."
    return _Paragraph(heading, [saved, *[f"{listed(moves)}." for _ in moves[:1]], _received(other, now), verdict])


def _changes(moved: list[TrafficSummary], article: str = "") -> str:
    def one(traffic: TrafficSummary) -> str:
        names = traffic["of"] if len(traffic["of"]) <= 2 else [traffic["of"][0], f"{len(traffic['of']) - 1} more"]
        what = f"{article or ('an' if traffic['kind'].startswith('A') else 'a')} {traffic['kind']}"
        what += f" of {listed(names)}" if names else ""
        line = f", line {traffic['number']}" if traffic["line"] else ""
        return f"{what} ({format_bytes(traffic['total_bytes'])}{line})"

    parts = list(map(one, moved[:MOST_CHANGES]))
    if rest := moved[MOST_CHANGES:]:
        parts.append(f"{len(rest)} more ({format_bytes(sum(traffic['total_bytes'] for traffic in rest))})")
    return listed(parts or ["no other collective"])


def _outcome(other: Totals, now: Totals) -> str:
    prices = _prices(other, now)
    return _received(other, now) + (f" Also, {listed(prices)}." if prices else "")


def _received(other: Totals, now: Totals) -> str:
    old, new = format_bytes(now["bytes"]), format_bytes(other["bytes"])
    change = other["bytes"] - now["bytes"]
    if not change:
        return "A device would receive just as much."
    if old == new:
        return f"A device would receive {format_bytes(abs(change))} {'more' if change > 0 else 'less'}."
    return f"A device would receive {new} in all, not {old}."


def _prices(other: Totals, now: Totals) -> list[str]:
    """What gets worse, apart from the bytes received."""
    prices = []
    if other["flops"] > now["flops"] * (1 + SLIGHT):
        prices.append(f"each device does {other['flops'] / max(now['flops'], 1):,.2f} times the matmul work")
    for key, what, format in (("peak_memory", "peak memory", format_bytes), ("seconds", "step", format_seconds)):
        old, new = now["predicted"].get(key, 0), other["predicted"].get(key, 0)
        if new > old * (1 + SLIGHT):
            prices.append(f"the predicted {what} grows from {format(old)} to {format(new)}")
    return prices


def _at(place: Mapping[str, Any]) -> str:
    return f" (line {place['number']})" if place["line"] else ""
