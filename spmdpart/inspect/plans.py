"""What `spmdpart plan` finds, as plain data."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from spmdpart.base import Error, Source, format_seconds
from spmdpart.compiler.compile import Compiled
from spmdpart.compiler.mesh_search import MeshSearch, mesh_rank
from spmdpart.compiler.parallel import parsed, require_devices
from spmdpart.compiler.parallel_search import ParallelSearch
from spmdpart.compiler.pinning import annotations
from spmdpart.compiler.program import Options, Program, target_of
from spmdpart.compiler.saved import saved_form
from spmdpart.grammar.parser import parse
from spmdpart.inspect.report import as_declared, counts, too_large
from spmdpart.inspect.schema import PlanReport, Plans
from spmdpart.inspect.speed import tokens_per_second
from spmdpart.passes.whole.pipeline import schedules

# Under a bound on time, the batch grows by this factor, and is then bisected to within this share of itself.
BATCH_GROWTH, BATCH_PRECISION, LARGEST_BATCH = 8, 1 / 16, 2**21


class Candidate(NamedTuple):
    found: Compiled
    consts: dict[str, object]
    search: MeshSearch | ParallelSearch


def plans(
    source: Source,
    directory: Path | None,
    devices: int,
    sweep: Mapping[str, Sequence[object]] | None,
    options: Options,
    tpot: float | None = None,
) -> Plans:
    if tpot is not None and not (isinstance(tpot, int | float) and 0 < tpot < math.inf):
        raise Error(f"the time for each token must be positive, not {tpot!r}")
    if not isinstance(kept := options.get("mesh") or {}, Mapping):
        raise Error("a search takes the mesh as a dict of the sizes to keep", help='write {"model": 8}')
    target, has_mesh = target_of(options), any(statement.kind == "mesh" for statement in parse(source).parts)
    sweep, given, candidates, refusals, tried = sweep or {}, options.get("consts") or {}, [], [], 0
    if not isinstance(given, Mapping):
        raise Error(f"consts must be a dict, not {given!r}", help="write {name: value}")
    if not isinstance(sweep, Mapping) or not all(map(_are_values, sweep.values())):
        raise Error(f"a sweep needs a list of values for each const, not {sweep!r}", help='write {"E": [32, 64]}')
    if not target.hardware:
        raise Error("a search needs hardware to predict times for", help="add --hardware h100, for example")
    if options.get("plan"):
        raise Error("a search makes its own plan", help="use --save to write it, and --plan with other commands")
    require_devices(devices)
    searches_batch = bool(tpot) and "B" not in {*sweep, *given}

    def search_of(own: Options) -> MeshSearch | ParallelSearch:
        """A training step is laid out in Megatron's words, if its program allows that and the caller has not begun."""
        if own.get("parallel") is not None or (own.get("grad") and not (kept or own.get("layouts"))):
            sizes = parsed(own.get("parallel") or {})
            try:
                return ParallelSearch(Program.parse(source, directory, own | {"parallel": {}}), target, devices, sizes)
            except Error:
                if own.get("parallel") is not None:
                    raise
        return MeshSearch(Program.parse(source, directory, own), target, devices, kept, has_mesh)

    def searched(consts: dict[str, object]) -> list[Candidate]:
        nonlocal tried
        ranked = (search := search_of(options | {"consts": {**given, **consts}})).run()
        tried += len(ranked)
        return [Candidate(found, consts, search) for found in (ranked[:1] if consts else ranked)]

    def unfit(found: Compiled) -> Error | None:
        return too_large(found) if found.overflow else _too_slow(found, tpot)

    def rank(candidate: Candidate) -> tuple[object, ...]:
        found = candidate.found
        speed = _tokens_per_second(found) if tpot and not unfit(found) else 0
        return -speed, *mesh_rank(found)

    for values in product(*sweep.values()):
        consts = dict(zip(sweep, values))
        try:
            candidates += [min(_batches(searched, consts, unfit), key=rank)] if searches_batch else searched(consts)
        except Error as error:
            refusals.append((consts, error))
        if candidates and candidates[-1].search.is_interrupted:
            break
    if not candidates:
        raise refusals[0][1]
    candidates.sort(key=rank)
    problems = [unfit(candidate.found) for candidate in candidates]
    refusals += [(candidate.consts, error) for candidate, error in zip(candidates, problems) if sweep and error]
    (best, consts, search), problem = candidates[0], problems[0]
    assert best.hardware and best.target.limit
    return {
        "hardware": best.hardware.name,
        "devices": devices,
        "memory_limit": best.target.limit,
        "tried": tried,
        "plans": [_describe(c.consts, c.found, bool(tpot)) for c, error in zip(candidates, problems) if not error],
        "refused": [{"consts": _texts(consts), "reason": error.message} for consts, error in refusals],
        "annotations": None if problem else annotations(search, best, source.name, str(options["hardware"])),
        "saved": None if problem else saved_form(search.program, best, options | {"consts": {**given, **consts}}),
        "interrupted": any(candidate.search.is_interrupted for candidate in candidates),
        "problem": _problem(best, problem) if problem else None,
    }


def _batches(
    searched: Callable[[dict[str, object]], list[Candidate]],
    consts: dict[str, object],
    unfit: Callable[[Compiled], object],
) -> Iterator[Candidate]:
    """The best plan at each batch on the way to the largest that keeps within both memory and time."""
    within, beyond, batch = 0, 0, 1
    while batch <= LARGEST_BATCH and not (beyond and beyond - within <= max(within * BATCH_PRECISION, 1)):
        (candidate,) = searched(consts | {"B": batch})
        yield candidate
        if candidate.search.is_interrupted:
            return
        within, beyond = (within, batch) if unfit(candidate.found) else (batch, beyond)
        batch = _roundest(within, beyond) if beyond else batch * BATCH_GROWTH


def _roundest(low: int, high: int) -> int:
    """The middle, moved down to a multiple of a power of two, so that a mesh divides it."""
    unit = 2 ** max((high - low).bit_length() - 2, 0)
    return max((low + high) // 2 // unit * unit, low + 1)


def _tokens_per_second(compiled: Compiled) -> float:
    names = {port.name for port in compiled.final.inputs}
    if "tokens" not in names or "labels" in names:
        message = "a bound on the time for each token needs a step of generation, with tokens and without labels"
        raise Error(message, help="for a checkpoint, add --set task=generate,S=1")
    return tokens_per_second(compiled) or 0


def _too_slow(compiled: Compiled, tpot: float | None) -> Error | None:
    if tpot is None or compiled.timing.total <= tpot:
        return None
    took, bound = format_seconds(compiled.timing.total), format_seconds(tpot)
    help = "allow more time, add devices, or quantise the weights"
    return Error(f"a step is predicted to take {took}, over the bound of {bound}", help=help)


def _are_values(values: object) -> bool:
    return isinstance(values, Collection) and not isinstance(values, str) and len(values) > 0


def _problem(nearest: Compiled, error: Error) -> dict[str, Any]:
    notes = [f"that is for the nearest plan, on {nearest.final.mesh}", *error.notes]
    return {"message": f"nothing fits: {error.message}", "notes": notes, "help": error.help}


def _texts(consts: dict[str, object]) -> dict[str, str]:
    return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in consts.items()}


def _describe(consts: dict[str, object], compiled: Compiled, counts_tokens: bool) -> PlanReport:
    pipelines = [{"microbatches": s.microbatches, "bubble": s.bubble} for s in schedules(compiled.elaborated).values()]
    layouts = {port.name: str(as_declared(port).layout) for port in compiled.final.inputs}
    rate = _tokens_per_second(compiled) if counts_tokens else None
    return PlanReport(
        consts=_texts(consts), **counts(compiled), pipelines=pipelines, layouts=layouts, tokens_per_second=rate
    )
