"""`repeat`: a loop whose body is elaborated into one `Scan`.

What a body carries, and in which types, is known only once it has run. So it is first tried in a scratch draft.
In another loop's trial that is all, and each trial starts from what the last one found, so nesting stays cheap.
"""

from collections.abc import Sequence
from itertools import count, pairwise
from typing import Any, NamedTuple, get_args

from spmdpart.base import Error, suggestion
from spmdpart.grammar.declarations import Declarations
from spmdpart.grammar.draft import Repeat, Step, check_shape
from spmdpart.grammar.limits import MAX_PIPELINE_OPTION
from spmdpart.grammar.overrides import Overrides
from spmdpart.grammar.parser import Syntax
from spmdpart.grammar.promotion import Kind, check_fits, common_kind, kind_of, shape_of
from spmdpart.grammar.scope import File
from spmdpart.grammar.values import OPEN, Axis, Operand, Unavailable, describe, expected, is_integer
from spmdpart.ir import BF16, F16, I32, Shape, TensorType, Value
from spmdpart.ir.ops import Pipeline
from spmdpart.ir.schedule import Order


class Header(NamedTuple):
    counter: str
    first: int
    length: int
    body: Syntax
    remat: bool = False
    shared: bool = False
    pipeline: Pipeline | None = None


class Carry(NamedTuple):
    kind: Kind
    shape: Shape

    @property
    def type(self) -> TensorType:
        return TensorType(self.kind.dtype, self.shape)


SWITCHES = ("remat", "shared")
LEAST = {"microbatches": 1, "virtual": 1, "dim": 0}
Carries = dict[str, Carry | Unavailable]


class Trial(NamedTuple):
    """What was last found of one loop: each name's first value and its carry, and the same for the loops inside."""

    carries: dict[str, tuple[Carry | None, Carry]]
    inner: dict[tuple[Syntax, int], "Trial"]


class Loops(Declarations):
    def __init__(self, file: File, overrides: Overrides) -> None:
        super().__init__(file, overrides)
        self._trial, self._visits = Trial({}, {}), count()  # of the body that is running, and its loops so far

    def _repeat(self, counter: str, trips: Syntax, options: Syntax | None, body: Syntax) -> None:
        first, length = 0, self.evaluate(trips)
        if isinstance(length, list) and all(map(is_integer, length)) and all(b == a + 1 for a, b in pairwise(length)):
            first, length = next(iter(length), 0), len(length)
            check_fits(I32, first, first + length)
        if not is_integer(length) or length < 0:
            error = expected(
                "the number of trips", "a compile-time integer, 0 or more, or a range in steps of 1", length
            )
            error.span = None if self.frame.file.is_bundled else trips.span
            raise error
        check_shape((length,))
        chosen = self.at(options.span, self._options, options) if options else {}
        header = Header(counter, first, length, body, **chosen)
        trial = self._trial.inner.setdefault((body, next(self._visits)), Trial({}, {}))
        outer, self._trial = (self._trial, self._visits), trial
        carries, results = self._find_carries(header)
        if self.b.is_trial:
            finals: Sequence[Value] = [Value(carry.type) for carry in _carried(carries).values()]
        else:
            results, finals = self._build(header, carries)
        self._trial, self._visits = outer
        for name in results.keys() - _carried(carries).keys():
            help = "to carry it out, give it a value of the same type before the loop"
            self.frame.variables[name] = Unavailable(f"{name} is assigned only inside a repeat", help)
        for name, absence in carries.items():
            if isinstance(absence, Unavailable):
                self.bind(name, absence)
        for (name, carry), final in zip(_carried(carries).items(), finals if header.length else ()):
            self.assign(name, carry.kind.mark(final))

    def _options(self, syntax: Syntax) -> dict[str, object]:
        options = self.arguments(syntax)[1]
        for name, value in options.items():
            if name not in (known := [*SWITCHES, "pipeline", *LEAST, "order"]):
                raise Error(f"repeat has no option {name}", help=suggestion(name, known, "it has"))
            if name in SWITCHES and not isinstance(value, bool):
                raise expected(f"the option {name}", "true or false", value)
            if name in LEAST and not (is_integer(value) and LEAST[name] <= value <= MAX_PIPELINE_OPTION):
                raise expected(f"the option {name}", f"an integer from {LEAST[name]} to {MAX_PIPELINE_OPTION}", value)
            if name == "order" and value not in get_args(Order):
                raise expected("the option order", f"one of the strings {', '.join(get_args(Order))}", value)
        return {name: options[name] for name in SWITCHES if name in options} | {"pipeline": self._pipeline(options)}

    def _pipeline(self, options: dict[str, Any]) -> Pipeline | None:
        numbers, axis = {name: options[name] for name in (*LEAST, "order") if name in options}, options.get("pipeline")
        if "pipeline" not in options and numbers:
            raise Error(f"{next(iter(numbers))} is an option of a pipeline", help="name its axis, as in pipeline=stage")
        if axis is None:
            return None
        if not isinstance(axis, Axis) or axis is OPEN:
            raise expected("the option pipeline", "a mesh axis", axis, "add one for the stages: mesh stage = 4")
        assert self.mesh
        return Pipeline(axis.name, **{"microbatches": self.mesh.size([axis.name]), **numbers})

    def _find_carries(self, header: Header) -> tuple[Carries, dict[str, object]]:
        """Try the body until no carried number or weak tensor changes its type. They only rise, so this ends."""
        before, last = self.frame.variables, self._trial
        carries: Carries = {
            name: carry if start == old else start
            for name, (old, carry) in last.carries.items()
            if (start := _start(before.get(name)))
        }
        while True:
            real, self.b = self.b, self.b.scratch()
            try:
                loop, results = self._run_body(header, carries)
            finally:
                scratch, self.b = self.b, real
            outer = [name for name in results if name in before]
            found = {name: _carry(name, carries.get(name), before[name], results[name]) for name in outer}
            if all(isinstance(before[name], Value) or found[name] == carries.get(name) for name in outer):
                break
            if any(carry.type.dtype in (BF16, F16) and carry != carries.get(n) for n, carry in _carried(found).items()):
                last.inner.clear()  # they took that number for an f32, and their own carries cannot narrow
            carries = found
        last.carries.clear()
        last.carries.update({name: (_start(before[name]), carry) for name, carry in _carried(found).items()})
        if self.b.is_trial:
            self.b.adopt(scratch, loop)
        return found, results

    def _run_body(self, header: Header, carries: Carries) -> tuple[Repeat, dict[str, object]]:
        """Open a loop and run its body. Gives the last values of the names that it assigned, and unbinds them."""
        frame, loop = self.frame, Repeat(self.b, header.length, header.shared, header.pipeline)
        self._visits = count()
        saved = frame.variables, frame.assigned, frame.states, frame.path
        frame.variables, frame.assigned, frame.states = dict(frame.variables), {}, dict(frame.states)
        frame.path += (Step(f"{header.counter}.{header.first}" if header.first else header.counter, next(self.serial)),)
        for name, carry in carries.items():
            if isinstance(carry, Carry):
                initial = self.conformed(frame.variables[name], carry.type)
                assert initial is not None
                inner = loop.carry(initial)
                frame.variables[name], inner.name = carry.kind.mark(inner), name
            else:
                frame.variables[name] = carry
        if header.counter != "_":
            counter = self.b.apply("add", loop.counter, header.first) if header.first else loop.counter
            frame.variables[header.counter], counter.name = counter, header.counter
        self.b.loops.append(loop)
        if self.evaluate(header.body):
            raise Error("return cannot stand in a repeat", help="assign the value, and return it after the loop")
        self.b.loops.pop()
        own_states = {name: dotted for name, dotted in frame.states.items() if name not in saved[2]}
        self.save_states(own_states)
        results = {name: frame.variables[name] for name in frame.assigned if name not in (header.counter, *own_states)}
        frame.variables, frame.assigned, frame.states, frame.path = saved
        return loop, results

    def _build(self, header: Header, carries: Carries) -> tuple[dict[str, object], Sequence[Value]]:
        """The last values that the body assigned, and the carries after the loop."""
        names = dict(self.b.names)
        loop, results = self._run_body(header, carries)
        ends = []
        for name, carry in _carried(carries).items():
            if (end := self.conformed(results[name], carry.type)) is None:
                problem = _changes_type(name, Value(carry.type), results[name])
                raise Error(problem.message, help=problem.help)
            ends.append(end)
        if not header.length:
            self._discard(loop, names)
            return results, ()
        states = [self.b.states[name] for name in loop.states]
        finals, stacks = loop.close(ends, states, remat=header.remat, pipeline=header.pipeline)
        self.b.states.update(zip(loop.states, stacks))
        return results, finals

    def _discard(self, loop: Repeat, names: dict[str, Value]) -> None:
        """Drop a loop without trips. What its body declared stays, with no entries."""
        self.b.close_block([], [], 0)
        self.b.names = {name: port.value for name, port in self.b.inputs.items()} | names
        for name in loop.states:
            value = self.b.inputs[name].value
            for outer in self.b.loops:
                value = outer.slice(value)
            self.b.states[name] = value


def _carried(carries: Carries) -> dict[str, Carry]:
    return {name: carry for name, carry in carries.items() if isinstance(carry, Carry)}


def _start(x: object) -> Carry | None:
    return Carry(kind_of(x), shape_of(x)) if isinstance(x, Operand) else None


def _carry(name: str, tried: Carry | Unavailable | None, initial: object, result: object) -> Carry | Unavailable:
    """How to carry a name. One that cannot be carried is a mistake only if the loop or what follows reads it."""
    if isinstance(tried, Unavailable):
        return tried
    if isinstance(initial, Unavailable):
        return initial
    if not (isinstance(initial, Operand) and isinstance(result, Operand)):
        culprit = result if isinstance(initial, Operand) else initial
        message = f"repeat cannot carry {name} from trip to trip, because it is {describe(culprit)}"
        return Unavailable(message, "only tensors and numbers are carried; for unrolls a loop at compile time")
    start = tried or Carry(kind_of(initial), shape_of(initial))
    sample = start.kind.mark(Value(start.type))
    end = Carry(common_kind([sample, result]), shape_of(result))
    if isinstance(result, Value):
        is_adaptable = not isinstance(initial, Value) and start.shape in ((), end.shape)
        if result.type == end.type and (end.type == start.type or is_adaptable):
            return end
    elif end.shape in ((), start.shape) and not (isinstance(initial, Value) and end.kind != start.kind):
        return Carry(end.kind, start.shape)
    elif not isinstance(initial, Value) and start.shape == ():
        return end
    return _changes_type(name, sample, result)


def _changes_type(name: str, start: object, end: object) -> Unavailable:
    message = f"{name} changes its type in a repeat: a trip starts with {describe(start)} and ends with {describe(end)}"
    return Unavailable(message, "a carried tensor keeps its shape and dtype: cast it back, or use another name")
