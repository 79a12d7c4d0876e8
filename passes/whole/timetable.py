"""A pipeline whose backward pass starts early: one loop of ticks, in each of which a stage runs all its passes.

The differentiated loop over microbatches has five parts, and each goes where `Schedule` says:

    before; layers forward; head and its gradient; layers backward; the gradient of what came before
      ->  for tick: if a microbatch enters: before
                    for layer of this stage: forward on one microbatch, backward on another
                    if one leaves the last stage: head and its gradient
                    if one is back from the first: the gradient of what came before

What stands outside the layers is ordinary code, which the planner can split over the stages too. The passes of a tick
do not depend on each other, so one's compute hides the other's collectives.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Literal, NamedTuple

from spmdpart.ir import BOOL, Graph, Loop, Node, Rewriter, Schedule, Value
from spmdpart.ir.ops import AddAt, After, Cast, EnterStage, Handoff, LeaveStage, Pick
from spmdpart.ir.ops.control import Guard
from spmdpart.ir.ops.pipelining import During, PutAt
from spmdpart.ir.reasons import NextStage
from spmdpart.ir.schedule import Pass
from spmdpart.passes.prune import prune
from spmdpart.passes.whole.interleave import Interleaver
from spmdpart.passes.whole.microbatch_parts import Part, Parts, Term, parts_of
from spmdpart.passes.whole.pipeline import OnStage

State = dict[object, Value]
DIRECTIONS: dict[Literal["forward", "backward"], int] = {"forward": 1, "backward": -1}


def run_by_timetable(graph: Graph, schedule: Schedule) -> Graph:
    """Raises `Error`, with the reason, if the step needs GPipe's order."""
    parts = parts_of(graph)

    class Scheduling(Interleaver):
        def rewrite(self, node: Node) -> Sequence[Value]:
            return _Ticks(self, parts, schedule).totals() if node is parts.loop else super().rewrite(node)

    return prune(Scheduling().run(graph))


class _Task(NamedTuple):
    """What a stage does in one pass of a tick."""

    step: Value
    microbatch: Value
    virtual: Value
    is_busy: Value


class _Ticks:
    """The loop's state is by key. What each stage has for itself has the stages as its first dimension."""

    def __init__(self, outer: Interleaver, parts: Parts, schedule: Schedule) -> None:
        self.b, self.outer, self.parts, self.schedule = outer.b, outer, parts, schedule
        self.axis, self.ticks = parts.pipeline.axis, schedule.passes(parts.pipeline.order)
        self.outside = parts.forward.origin
        self.inside = self.outside._replace(manual=(self.axis,))

    def totals(self) -> list[Value]:
        b, parts, schedule = self.b, self.parts, self.schedule
        with b.at(self.outside):
            staged, shared = self.initial_state()
            loop = Loop(b, self.ticks["backward"].stop)
            self.tick, state = loop.index, {key: loop.carry(x) for key, x in (staged | shared).items()}
            state = self.at_end(state, "before", "forward", 0, 0)
            ends, handed = self.on_stages({key: state[key] for key in staged})
            state = self.at_end(state | handed, "head", "forward", schedule.stages - 1, schedule.virtual - 1, ends)
            state = self.at_end(state, "after", "backward", 0, 0, ends)
            state = dict(zip(state, loop.close(list(state.values()))[0]))
        totals = []
        for total, terms in parts.terms.items():
            with b.at(parts.origins[total]):
                found = [self.chained(term, self.in_layer_order(state[term.value])) for term in terms if not term.part]
                found += [state[total]] if total in state else []
                totals.append(reduce(partial(b.apply, "add"), found))
        return totals

    def initial_state(self) -> tuple[State, State]:
        b, parts, schedule, layers = self.b, self.parts, self.schedule, self.schedule.stage_layers

        def zeros(like: Value, *entries: int) -> Value:
            return b.constant(0, like.dtype, (schedule.stages, *entries, *like.shape))

        staged: State = {start: zeros(start) for name in DIRECTIONS for start in parts.carried(name)}
        staged |= {("saved", x): zeros(x, schedule.slots * layers) for x in parts.saved.values()}
        staged |= {("deferred", x): zeros(x, schedule.stages * layers) for x in parts.deferred}
        for stack in parts.summed:
            staged[stack] = b.constant(
                0, stack.dtype.wide, (schedule.stages, schedule.virtual * layers, *stack.shape[1:])
            )
        outside = [total for total, terms in parts.terms.items() if any(term.part for term in terms)]
        return staged, {total: b.constant(0, total.dtype, total.shape) for total in outside}

    def in_layer_order(self, by_stage: Value) -> Value:
        stored = self.b.reshape(by_stage, (self.schedule.padded_layers, *by_stage.shape[2:]))
        return self.outer.in_layer_order(stored, self.schedule)

    def chained(self, term: Term, x: Value) -> Value:
        """The term as it joins its total, without any rounding on the way."""
        x = self.b.cast(x, x.dtype.wide)
        for node in term.chain:
            if not isinstance(node.op, Cast):
                x = self.outer.copied(node, [x, *map(self.outer, node.inputs[1:])])[0]
        return x

    def task(self, name: Pass, stage: Value) -> _Task:
        b, schedule = self.b, self.schedule
        step = schedule.step(name, b.apply("sub", self.tick, self.ticks[name].start), stage, b.apply)
        microbatch, virtual = schedule.task(name, step, b.apply)
        is_busy = b.apply("and", b.apply("ge", microbatch, 0), b.apply("lt", microbatch, schedule.microbatches))
        return _Task(step, b.where(is_busy, microbatch, 0), virtual, is_busy)

    def given(self, microbatch: Value) -> Callable[[Value], Value]:
        """The values that a microbatch's work starts from."""
        return lambda x: (
            self.b.one(Pick(), self.outer(self.parts.stacks[x]), microbatch)
            if x in self.parts.stacks
            else self.outer(x)
        )

    def at_end(
        self, state: State, part: Part, name: Pass, stage: int, virtual: int, ends: Mapping[Value, Value] | None = None
    ) -> State:
        """Run a part outside the layers, in the ticks in which that end of the pipeline has a microbatch in a pass."""
        b, parts, ticks = self.b, self.parts, self.ticks[name]
        terms = [(total, term) for total, terms in parts.terms.items() for term in terms if term.part == part]
        fed = parts.fed_by(part)
        read = {x: (ends or {})[end] for x, end in parts.read_by(part).items()}
        changed = list(dict.fromkeys([*fed, *(total for total, _ in terms)]))
        task = self.task(name, b.constant(stage, self.tick.dtype))
        is_due = b.apply("and", task.is_busy, b.apply("eq", task.virtual, virtual))

        # All that changes from tick to tick comes in as a carry, or the builder would lift its readers out.
        loop = Loop(b, 1)
        copy = Rewriter(b, self.given(loop.carry(b.where(is_due, task.microbatch, -1))))
        arrived, own = {x: loop.carry(whole) for x, whole in read.items()}, {x: loop.carry(state[x]) for x in changed}
        for x, whole in arrived.items():
            only = b.where(self.is_stage(whole, stage), whole, 0)
            copy.bind([x], [b.reduce("max" if x.dtype is BOOL else "sum", only, [0])])
        copy.visit(parts.leading_to([*fed.values(), *(term.value for _, term in terms)]))
        for start, x in fed.items():
            own[start] = b.where(self.is_stage(own[start], stage), copy(x), own[start])
        for total, term in terms:
            with b.at(parts.origins[total]):
                own[total] = b.apply("add", own[total], self.chained(term, copy(term.value)))
        tasks = {tick: self.schedule.at(name, tick - ticks.start, stage) for tick in ticks}
        due = frozenset(tick for tick, task in tasks.items() if task and task[1] == virtual)
        guard = Guard(due, len(due) / self.ticks["backward"].stop)
        results = loop.close([b.constant(-1, self.tick.dtype), *arrived.values(), *own.values()], guard=guard)[0]
        self.outer.bound = copy.bound | self.outer.bound  # for the tensors' names
        return state | {x: b.one(During(ticks), new, state[x]) for x, new in zip(own, results[1 + len(arrived) :])}

    def is_stage(self, by_stage: Value, stage: int) -> Value:
        return self.b.apply("eq", self.b.positions(by_stage.shape, 0), stage)

    def enter(self, x: Value) -> Value:
        with self.b.at(self.inside):
            return self.b.one(EnterStage(((self.axis,), *[None] * (x.rank - 1))), x)

    def leave(self, x: Value) -> Value:
        return self.b.one(LeaveStage(((self.axis,), *[None] * x.rank), self.schedule.stages), x)

    def on_stages(self, staged: State) -> tuple[dict[Value, Value], State]:
        """The carries after this tick's layers, and the state once they have been handed on."""
        b, parts = self.b, self.parts
        stage = self.enter(b.positions((self.schedule.stages,), 0))
        with b.at(self.inside):
            tasks, own = (
                {name: self.task(name, stage) for name in self.ticks},
                {k: self.enter(x) for k, x in staged.items()},
            )
            loop = Loop(b, self.schedule.stage_layers)
            layer = _Layer(self, stage, tasks, loop.index, {key: loop.carry(x) for key, x in own.items()})
            ends = dict(zip(own, loop.close(list(layer.state.values()))[0]))
            handed = dict(ends)
            for name, by in DIRECTIONS.items():
                for start in parts.carried(name):
                    with b.at(self.inside._replace(phase=name, reason=NextStage(start.name))):
                        arrived = b.one(Handoff(self.axis, by, wrap=self.schedule.virtual > 1), ends[start])
                        handed[start] = b.one(During(self.ticks[name]), arrived, own[start])
            finished = {start: self.leave(ends[start]) for name in DIRECTIONS for start in parts.carried(name)}
            return finished, {key: self.leave(x) for key, x in handed.items()}

    def own_layers(self, stack: Value) -> Value:
        schedule = self.schedule
        with self.b.at(self.outside):
            stored = self.outer.in_stage_order(self.outer(stack), schedule)
            shape = (schedule.stages, schedule.virtual * schedule.stage_layers, *stack.shape[1:])
            return self.enter(self.b.reshape(stored, shape))


class _Layer:
    """One layer of each pass. The backward pass takes a stage's layers in reverse."""

    def __init__(self, ticks: _Ticks, stage: Value, tasks: Mapping[Pass, _Task], trip: Value, state: State) -> None:
        self.b, self.ticks, self.parts, self.schedule = ticks.b, ticks, ticks.parts, ticks.schedule
        self.stage, self.tasks, self.trip, self.state = stage, tasks, trip, state
        parts, backward = self.parts, self.parts.backward.origin._replace(manual=ticks.inside.manual)
        with self.b.at(backward):
            read = {x: self.read(("saved", x), self.saved_at("backward")) for x in parts.saved.values()}
        forward = self.run("forward", {})
        for x, entry in read.items():
            # XLA writes in place only after the read.
            self.update("backward", ("saved", x), self.b.one(After(), self.state["saved", x], entry))
            self.write("forward", ("saved", x), forward(x), self.saved_at("forward"))
        with self.b.at(backward):
            copy = self.run("backward", {entry: read[x] for entry, x in parts.saved.items()})
            for x in parts.deferred:
                self.write("backward", ("deferred", x), copy(x), self.deferred_at("backward"))
            if "weights" in tasks:
                self.run(
                    "weights", {x: self.read(("deferred", x), self.deferred_at("weights")) for x in parts.deferred}
                )

    def place(self, name: Pass, chunk: Value) -> Value:
        """Of this layer, among those of several virtual stages."""
        b, layers = self.b, self.schedule.stage_layers
        return b.apply(
            "add", b.mul(chunk, layers), self.trip if name == "forward" else b.apply("sub", layers - 1, self.trip)
        )

    def saved_at(self, name: Pass) -> Value:
        """Each second group of microbatches fills the slots in reverse, as the group before it frees them."""
        b, schedule, task = self.b, self.schedule, self.tasks[name]
        is_odd = b.apply("eq", b.apply("mod", b.apply("floordiv", task.step, schedule.stages * schedule.virtual), 2), 1)
        bank = b.where(is_odd, b.apply("sub", schedule.virtual, task.virtual), task.virtual)
        return self.place(
            name, b.apply("add", b.mul(bank, schedule.stages), b.apply("mod", task.step, schedule.stages))
        )

    def deferred_at(self, name: Pass) -> Value:
        return self.place(name, self.b.apply("mod", self.tasks[name].step, self.schedule.stages))

    def read(self, key: object, index: Value) -> Value:
        return self.b.one(Pick(), self.state[key], index)

    def write(self, name: Pass, key: object, entry: Value, index: Value) -> None:
        self.update(name, key, self.b.one(PutAt(), self.state[key], entry, index))

    def update(self, name: Pass, key: object, new: Value) -> None:
        self.state[key] = self.b.one(During(self.ticks.ticks[name]), new, self.state[key])

    def run(self, name: Pass, known: Mapping[Value, Value]) -> Rewriter:
        """A layer that only pads the count leaves the carries as they are. It adds nothing, nor does an idle stage."""
        b, parts, schedule, task = self.b, self.parts, self.schedule, self.tasks[name]
        own = self.place(name, task.virtual)
        is_real = b.apply(
            "lt", self.place(name, b.apply("add", b.mul(task.virtual, schedule.stages), self.stage)), schedule.layers
        )
        is_padded = schedule.padded_layers > schedule.layers
        counts = b.apply("and", task.is_busy, is_real) if is_padded else task.is_busy
        layers = parts.layers(name)
        copy = OnStage(b, self.ticks.axis, counts, self.ticks.given(task.microbatch))
        copy.visit(parts.leading_to(layers.captured))
        copy.bind(layers.slices, [b.one(Pick(), self.ticks.own_layers(stack), own) for stack in layers.slices.values()])
        copy.bind([*layers.carried, *known], [*(self.state[start] for start in layers.carried), *known.values()])
        copy.visit(layers.nodes)
        for start, end in layers.carried.items():
            self.update(name, start, b.where(is_real, copy(end), copy(start)) if is_padded else copy(end))
        for stack, entry in layers.summed.items():
            term = b.where(counts, b.cast(copy(entry), stack.dtype.wide), 0)
            self.update(name, stack, b.one(AddAt(), self.state[stack], term, own))
        self.ticks.outer.bound = copy.bound | self.ticks.outer.bound
        return copy
