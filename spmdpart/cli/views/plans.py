"""Predictions, and the plans that a search found."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.segment import Segment, Segments

from spmdpart.base import format_bytes, format_seconds, listed, plural
from spmdpart.cli.views.console import one_line, table
from spmdpart.inspect.schema import Plans, RecomputedStretch, Report
from spmdpart.machine.memory import KINDS


def level_lines(report: Report) -> list[str]:
    levels = ", ".join(f"{name} {format_bytes(size)}" for name, size in report["bytes_by_level"].items())
    return [one_line(f"By level: {levels}.")] if levels else []


def prediction_lines(report: Report) -> list[str]:
    """What to say of a report's predictions, if it was made for some hardware or memory limit."""
    predicted, lines = report["predicted"], level_lines(report)
    seconds, memory, remat = predicted["seconds"], predicted["memory"], predicted["remat"]
    if seconds:
        times = seconds["step"], seconds["compute"], seconds["exposed"], seconds["hidden"]
        step, compute, exposed, hidden = map(format_seconds, times)
        behind = f" ({hidden} more is hidden)" if seconds["hidden"] else ""
        lines.append(f"Predicted on {predicted['hardware']}: {step} = {compute} compute + {exposed} network{behind}.")
        rates = [f"{predicted['mfu']:.1%} MFU"] if predicted["mfu"] else []
        rates += [f"{predicted['tokens_per_second']:,.0f} tokens/s"] if predicted["tokens_per_second"] else []
        lines += [f"That is {listed(rates)}."] * bool(rates)
    if memory["limit"]:
        parts = ", ".join(f"{kind} {format_bytes(memory[kind])}" for kind in KINDS if memory[kind])
        verdict = f"{'within' if memory['fits'] else 'OVER'} the limit of {format_bytes(memory['limit'])}"
        lines.append(f"Predicted peak memory: {format_bytes(memory['peak'])}, {verdict} ({parts}).")
    if remat["chosen"]:
        share = remat["flops"] / max(report["flops_per_device"], 1)
        time = f", and a predicted {format_seconds(remat['seconds'])}" if remat["seconds"] is not None else ""
        lines.append(f"Recomputed to fit: {', '.join(dict.fromkeys(map(_stretch, remat['chosen'])))}.")
        lines.append(f"That takes {share:.0%} of the FLOPs, {format_bytes(remat['bytes'])} of traffic{time}.")
    return list(map(one_line, lines))


def _stretch(chosen: RecomputedStretch) -> str:
    if chosen["kind"] == "repeat":
        kept = f" but for {plural(chosen['kept_ops'], 'matmul')}" * bool(chosen["kept_ops"])
        return f"the repeat on line {chosen['number']}{kept}"
    if chosen["kind"] == "logits":
        return "the logits, in slices"
    first, last = chosen["line"], chosen["last_line"]
    return f"line {chosen['number']}" if first == last else f"lines {chosen['number']}-{last}"


def plans_view(result: Plans, top: int) -> RenderableType:
    plans, pinned = result["plans"], result["annotations"]
    assert pinned
    swept = ("consts", "weights") if plans[0]["consts"] else ()
    numbers = (
        *["tokens/s"] * bool(plans[0]["tokens_per_second"]),
        "step",
        "network",
        "memory",
        *["MFU"] * bool(plans[0]["parallel"]),
    )
    rows = table(
        *swept, "--parallel" if plans[0]["parallel"] else "mesh", *numbers, "with", right=("weights", *numbers)
    )
    for plan in plans[:top]:
        seconds, memory = plan["predicted"]["seconds"], plan["predicted"]["memory"]
        assert seconds
        extras = [f"{pipeline['microbatches']} microbatches" for pipeline in plan["pipelines"][:1]]
        rows.add_row(
            *([_pairs(plan["consts"], " "), f"{plan['parameters']:,}"] if swept else []),
            plan["parallel"]
            or _pairs({axis: size for axis, size in plan["mesh"].items() if size > 1}, " ")
            or "one device",
            *([f"{plan['tokens_per_second']:,.0f}"] if plan["tokens_per_second"] else []),
            format_seconds(seconds["step"]),
            format_seconds(seconds["exposed"]),
            format_bytes(memory["peak"]),
            *([f"{plan['predicted']['mfu'] or 0:.0%}"] if plan["parallel"] else []),
            ", ".join(extras + ["remat"] * bool(plan["predicted"]["remat"]["chosen"])),
        )
    machine = f"{result['devices']:,} × {one_line(result['hardware'])} with {format_bytes(result['memory_limit'])} each"
    lines: list[RenderableType] = [f"Predicted for {machine}, from {plural(result['tried'], 'plan')}:", "", rows, ""]
    lines += ["The search was interrupted, so these are its best so far."] * result["interrupted"]
    lines += [one_line(f"Not {_pairs(r['consts'], ' ')}: {r['reason']}.") for r in result["refused"]]
    lines.append("To pin the first plan, add these to your options:")
    flags = " \\\n".join(f"  {one_line(flag)}" for flag in _flags(pinned["options"], plans[0]["consts"]))
    lines.append(Segments([Segment(flags + "\n")]))  # which is never wrapped, and so can be pasted
    for edit in pinned["edits"]:
        place = f"to the repeat at {edit['file']}:{edit['line']}" if edit["line"] else "at the start of the mesh"
        lines.append(one_line(f"and add `{edit['add']}` {place}"))
    outcome = f"Predicted when so pinned: {format_seconds(pinned['seconds'])}, {format_bytes(pinned['peak'])}."
    advice = "" if "hardware" in pinned["options"] else " Keep --hardware to overlap the transfers."
    times = plans[0]["predicted"]["seconds"]
    return Group(*lines, outcome + advice * bool(times and times["hidden"]))


def _flags(options: dict[str, Any], consts: dict[str, str]) -> Iterator[str]:
    if options.get("mesh"):
        yield f"--mesh {shlex.quote(_pairs(options['mesh'], ','))}"
    for flag, pairs in (("set", consts), ("layout", options.get("layouts", {}))):
        yield from (f"--{flag} {shlex.quote(f'{name}={value}')}" for name, value in pairs.items())
    for name in ("parallel", "devices", "hardware", "memory"):
        yield from [f"--{name} {shlex.quote(str(options[name]))}"] if name in options else []


def _pairs(values: Mapping[str, object], separator: str) -> str:
    return one_line(separator.join(f"{name}={value}" for name, value in values.items()))
