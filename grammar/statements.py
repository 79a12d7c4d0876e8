"""Running statements: assignments, compile-time control flow, functions and imports."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from spmdpart.base import Error, suggestion
from spmdpart.grammar.declarations import PRELUDE
from spmdpart.grammar.draft import Step
from spmdpart.grammar.limits import MAX_CALL_DEPTH
from spmdpart.grammar.loops import Loops
from spmdpart.grammar.overrides import Overrides
from spmdpart.grammar.parser import Syntax, parse, read_source
from spmdpart.grammar.scope import File, Frame, Function
from spmdpart.grammar.values import Record, describe, expected

LIBRARY = Path(__file__).resolve().with_name("library")
MAX_NOTES = 4


class Returned(NamedTuple):
    """What a statement gives if it ends its function. The others give None."""

    value: object


class Interpreter(Loops):
    def __init__(self, file: File, overrides: Overrides) -> None:
        super().__init__(file, overrides)
        self._depth = 0
        self._modules: dict[Path, Record] = {}
        self._importing: list[Path] = []

    def _block(self, *statements: Syntax) -> Returned | None:
        for statement in statements:
            if returned := self.evaluate(statement):
                assert isinstance(returned, Returned)
                return returned
        return None

    def run(self, frame: Frame, statements: tuple[Syntax, ...]) -> object:
        """Run a file or a function's body in its own frame, and give what it returns."""
        if self._depth > MAX_CALL_DEPTH:
            help = "calls are inlined, so recursion must end at compile time; use repeat for a long loop"
            raise Error(f"calls or imports are nested more than {MAX_CALL_DEPTH} deep", help=help)
        caller, self.frame = self.frame, frame
        self._depth += 1
        try:
            returned = self._block(*statements)
            self.save_states(frame.states)
        finally:
            self.frame = caller
            self._depth -= 1
        return returned.value if returned else None

    def _evaluate(self, expression: Syntax) -> None:
        self.evaluate(expression)
        if expression.kind not in ("call", "scoped"):
            raise Error("this value is not used", help="assign it to a name, or write: output y = ...")

    def _assign(self, target: Syntax, expression: Syntax) -> None:
        self._unpack(target, self.evaluate(expression))

    def _unpack(self, target: Syntax, value: object) -> None:
        if target.kind == "name":
            self.assign(target.parts[0], value)
        elif target.kind != "list":
            help = "tensors never change: write x = scatter(x, indices, updates)" if target.kind == "index" else None
            raise Error("only a name can be assigned", target.span, help=help or "write: name = ...")
        elif not isinstance(value, list) or len(value) != len(target.parts):
            message = f"cannot unpack {describe(value)} into {len(target.parts)} names"
            raise Error(message, help="give one name for each entry of a list, and _ for those not needed")
        else:
            for part, entry in zip(target.parts, value):
                self._unpack(part, entry)

    def _if(self, condition: Syntax, then: Syntax, otherwise: Syntax | None) -> object:
        branch = then if self.holds(condition) else otherwise
        return branch and self.evaluate(branch)

    def _for(self, name: str, sequence: Syntax, body: Syntax) -> object:
        entries = self.evaluate(sequence)
        if not isinstance(entries, list):
            raise expected("what for runs over", "a list", entries, f"write: for {name} in range(n)")
        for entry in entries:
            self.bind(name, entry)
            if returned := self.evaluate(body):
                return returned
        return None

    def _define(self, name: str, signature: Syntax, body: Syntax) -> None:
        parameters: list[str] = []
        defaults = {}
        for parameter in signature.parts:
            if parameter.kind not in ("name", "binding") or parameter.parts[0] in parameters:
                raise Error("each parameter must be a new name", parameter.span, help="write: def f(a, b=1) { ... }")
            parameters.append(parameter.parts[0])
            if parameter.kind == "binding":
                defaults[parameters[-1]] = self.evaluate(parameter.parts[1])
        self.bind(name, Function(name, parameters, defaults, body, self.frame))

    def _return(self, expression: Syntax) -> Returned:
        if self.frame.parent is None:
            raise Error("return stands outside a function", help="a program's results are written: output y = ...")
        return Returned(self.evaluate(expression))

    def inline(self, function: Function, arguments: dict[str, object], scope: Step) -> object:
        file = function.frame.file
        frame = Frame(file, function.frame, (*self.frame.path, scope))
        frame.variables |= arguments
        try:
            return self.run(frame, function.body.parts)
        except Error as error:
            if not self.frame.file.is_bundled and len(error.notes) < MAX_NOTES:
                name = function.name if file.name in ("", PRELUDE) else f"{file.name}.{function.name}"
                note = f"in {name}" if file.is_bundled else f"in {name}, called at {self.b.origin.span}"
                error.notes += [note] * (note not in error.notes)
            raise

    def _import(self, name: str) -> None:
        path = self._find(name)
        self.bind(name, self._load(path.resolve(), File(name, path.parent, path.parent == LIBRARY)))

    def _include(self, name: str) -> None:
        self._require_top_level("include")
        with self._reading(path := self._find(name).resolve()):
            self._block(*_parse_file(path).parts)

    def _find(self, name: str) -> Path:
        directories = [directory for directory in (self.frame.file.directory, LIBRARY) if directory]
        for directory in directories:
            if _exists(path := directory / f"{name}.spmd"):
                return path
        known = [path.stem for directory in directories for path in directory.glob("*.spmd")]
        help = suggestion(name, known) or f"put {name}.spmd beside this program, or import the bundled nn or routers"
        raise Error(f"there is no {name}.spmd to import", help=help)

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        if path in self._importing:
            cycle = " imports ".join(step.stem for step in [*self._importing[self._importing.index(path) :], path])
            raise Error(f"the imports form a cycle: {cycle}", help="move what these files share into another one")
        self._importing.append(path)
        yield
        self._importing.pop()

    def _load(self, path: Path, file: File) -> Record:
        if path not in self._modules:
            if self.b.loops and not file.is_bundled:
                raise Error("a file cannot be imported inside a repeat", help="move the import to the top")
            frame = Frame(file, path=(Step(file.name, next(self.serial)),))
            with self._reading(path):
                self.run(frame, _parse_file(path).parts)
            public = {name: value for name, value in frame.variables.items() if not name.startswith("_")}
            self._modules[path] = Record(f"the file {path.name}", public)
        return self._modules[path]

    def prelude(self) -> Mapping[str, object]:
        return self._load(LIBRARY / f"{PRELUDE}.spmd", File(PRELUDE, None, is_bundled=True)).fields


def _parse_file(path: Path) -> Syntax:
    return _parse_bundled(path) if path.parent == LIBRARY else parse(replace(read_source(path), is_main=False))


@cache
def _parse_bundled(path: Path) -> Syntax:
    return parse(replace(read_source(path), is_main=False, is_bundled=True))


def _exists(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name that is too long for the file system
        return False
