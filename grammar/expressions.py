"""Evaluating expressions. Compile-time values are computed, and operations on tensors are added to the graph."""

from collections.abc import Callable, Container, Mapping
from itertools import count
from typing import Any

from spmdpart.base import Error, Span, suggestion
from spmdpart.grammar.draft import Draft, Step, check_shape
from spmdpart.grammar.functions import BUILTINS
from spmdpart.grammar.functions.indexing import subscript
from spmdpart.grammar.functions.registry import Builtin, Rematerialised, bind
from spmdpart.grammar.labels import label
from spmdpart.grammar.limits import MAX_STEPS
from spmdpart.grammar.operators import binary, truth, unary
from spmdpart.grammar.parser import Syntax, covering
from spmdpart.grammar.promotion import kind_of
from spmdpart.grammar.scope import File, Frame, Function
from spmdpart.grammar.values import (
    Axis,
    Record,
    Tensor,
    Unavailable,
    checked,
    describe,
    expected,
    is_integer,
    leaves,
    strong,
    weight,
)
from spmdpart.ir import DType, Origin, TensorType
from spmdpart.ir.ops import Distinct

PREDEFINED: dict[str, object] = {**BUILTINS, **{dtype.value: dtype for dtype in DType}, "_": []}
FOREIGN_NAMES = {"True": "true", "False": "false", "None": "none", "int32": "i32"}
FOREIGN_NAMES |= {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "f64": "f32", "i64": "i32"}


class Evaluator:
    """Each kind of syntax has a method `_KIND`, which takes its parts."""

    def __init__(self, file: File) -> None:
        self.b = Draft()
        self.frame = Frame(file)
        self.axes: dict[str, Axis] = {}
        self.serial = count()
        self.distinct: Container[int | str] | None = ()  # the keys of the results to keep apart, or None for all
        self._results = count()
        self._steps = 0
        self._in_layout = False

    def inline(self, function: Function, arguments: dict[str, object], scope: Step) -> object:
        raise NotImplementedError

    def prelude(self) -> Mapping[str, object]:
        """The functions that need no import, but are written in the language."""
        raise NotImplementedError

    def evaluate(self, syntax: Syntax) -> Any:
        return self.at(syntax.span, getattr(self, f"_{syntax.kind}"), *syntax.parts, syntax=syntax)

    def at(self, span: Span, action: Callable[..., Any], *arguments: object, syntax: Syntax | None = None) -> Any:
        """Run `action`, and attribute its nodes and errors to `span`, unless a bundled function holds it."""
        is_in_library = self.frame.file.is_bundled or (span.source.is_bundled and self.frame.parent is not None)
        b, outer, is_visible = self.b, self.b.origin, not is_in_library
        if is_visible:
            b.origin = Origin(span, label(span, syntax, outer.label), remat=outer.remat)
        try:
            result = action(*arguments)
            self._steps += 1 + (weight(result) // 8 if isinstance(result, list) else 0)
            if self._steps > MAX_STEPS:
                message = f"the program takes more than {MAX_STEPS:,} steps to unroll"
                raise Error(message, help="repeat compiles its body once, where for and calls copy theirs")
            return result
        except Error as error:
            if is_visible and error.span is None:
                error.span = span
            raise
        finally:
            b.origin = outer

    def fresh(self, result: object, key: str | None = None) -> object:
        """What an operation gives: to the program a new tensor, even where the builder has found an old one for it."""
        if not isinstance(result, Tensor) or not strong(result).dtype.is_float:
            return result
        own = key or next(self._results)
        if self.distinct is None or own in self.distinct:
            return kind_of(result).mark(self.b.one(Distinct(own), strong(result)))
        return result

    def evaluate_layout(self, syntax: Syntax) -> object:
        """Here a mesh axis is not hidden by a tensor or a function of the same name."""
        outer, self._in_layout = self._in_layout, True
        try:
            return self.evaluate(syntax)
        finally:
            self._in_layout = outer

    def _literal(self, value: object) -> object:
        return value

    def _list(self, *entries: Syntax) -> object:
        return checked([self.evaluate(entry) for entry in entries])

    def _name(self, name: str) -> object:
        axis = None if self.frame.file.is_bundled else self.axes.get(name)
        if owner := self.frame.owner(name):
            value = owner.variables[name]
        elif name in PREDEFINED:
            value = PREDEFINED[name]
        elif (value := axis or self.prelude().get(name)) is None:
            raise self._unknown(name)
        if axis and self._in_layout and not isinstance(value, Axis | list):
            return axis
        return _available(value)

    def _unknown(self, name: str) -> Error:
        if name in FOREIGN_NAMES:
            return Error(f"{name} is not defined", help=f"write {FOREIGN_NAMES[name]}")
        if self._in_layout:
            notes = [f"the mesh's axes are {', '.join(self.axes)}" if self.axes else "the program has no mesh"]
            help = suggestion(name, self.axes) or f"declare it: mesh {name} = 2"
            return Error(f"{name} is not a mesh axis", notes=notes, help=help)
        known = [*self.frame.visible(), *PREDEFINED, *self.axes, *self.prelude()]
        remedy = f"add: import {name}" if name in ("nn", "routers") else suggestion(name, known)
        return Error(f"{name} is not defined", help=remedy or "declare or assign it before this line")

    def _choice(self, if_true: Syntax, condition: Syntax, if_false: Syntax) -> object:
        return self.evaluate(if_true if self.holds(condition) else if_false)

    def holds(self, condition: Syntax) -> bool:
        return bool(self.at(condition.span, truth, self.evaluate(condition)))

    def _unary(self, symbol: str, operand: Syntax) -> object:
        return self.fresh(unary(self.b, symbol, self.evaluate(operand)))

    def _binary(self, first: Syntax, *rest: Any) -> object:
        result = self.evaluate(first)
        for symbol, operand in zip(rest[::2], rest[1::2]):
            result = self.at(covering(first.span, operand.span), binary, self.b, symbol, result, self.evaluate(operand))
        return self.fresh(result)

    def _comparison(self, first: Syntax, *rest: Any) -> object:
        left = self.evaluate(first)
        result: object = True
        for symbol, operand in zip(rest[::2], rest[1::2]):
            if not truth(result):
                break
            right = self.evaluate(operand)
            left, result = right, binary(self.b, symbol, left, right)
        return result

    def _logical(self, first: Syntax, *rest: Any) -> object:
        result = self.evaluate(first)
        for symbol, operand in zip(rest[::2], rest[1::2]):
            if truth(result) == (symbol == "or"):
                break
            result = self.evaluate(operand)
        return result

    def _field(self, owner: Syntax, name: str) -> object:
        x = self.evaluate(owner)
        if isinstance(x, Tensor):
            value = strong(x)
            if name == "T":
                return self.fresh(kind_of(x).mark(self.b.transpose(value, reversed(range(value.rank)))))
            fields: Any = {"shape": [*value.shape], "dtype": value.dtype, "ndim": value.rank, "size": value.type.size}
        else:
            fields = x.fields if isinstance(x, Record) else {}
        if name in fields:
            return _available(fields[name])
        function = {"astype": "cast", "at": "scatter"}.get(name, name)
        is_method = isinstance(x, Tensor) and function in BUILTINS
        help = f"tensors have no methods: write {function}(x, ...)" if is_method else suggestion(name, fields, "it has")
        raise Error(f"{describe(x)} has no field {name}", help=help)

    def _slice(self, *bounds: Syntax | None) -> slice:
        values = [bound and self.evaluate(bound) for bound in bounds]
        for value in values:
            if value is not None and not is_integer(value):
                help = "use // to divide integers, and dynamic_slice for a start that is a tensor"
                raise expected("a slice's bound", "a compile-time integer", value, help)
        if values[2:] == [0]:
            raise Error("a slice's step cannot be 0", help="leave it out for a step of 1")
        return slice(*values)

    def _index(self, owner: Syntax, *subscripts: Syntax) -> object:
        x, key = self.evaluate(owner), [self.evaluate(entry) for entry in subscripts]
        if isinstance(x, Tensor):
            return self.fresh(kind_of(x).mark(subscript(self.b, strong(x), key)))
        if isinstance(x, DType):
            sizes: list[Any] = list(leaves(key))
            for size in sizes:
                if not is_integer(size):
                    raise expected("a size", "a compile-time integer", size, "use consts, and // to divide them")
            return TensorType(x, check_shape(tuple(sizes)))
        if not isinstance(x, list):
            raise Error(f"cannot index {describe(x)}", help="only tensors and lists have entries")
        if len(key) != 1 or not (is_integer(key[0]) or isinstance(key[0], slice)):
            help = "stack(list) makes a tensor, which a tensor can index"
            given = key[0] if len(key) == 1 else key
            raise expected("a list's index", "one compile-time integer or slice", given, help)
        if is_integer(key[0]) and not -len(x) <= key[0] < len(x):
            raise Error(f"{describe(x)} has no entry {key[0]}", help=f"it has {len(x)}, counted from 0")
        return x[key[0]]

    def _scoped(self, call: Syntax, name: str, number: Syntax | None) -> object:
        if call.kind != "call":
            raise Error("as must follow a call", help=f"write f(x) as {name}")
        if number:
            if not is_integer(value := self.evaluate(number)):
                raise expected("a scope's number", "a compile-time integer", value)
            name = f"{name}.{value}"
        return self._call(call.parts[0], call.parts[1], name)

    def _call(self, callee: Syntax, arguments: Syntax, scope: str | None = None) -> object:
        function = self.evaluate(callee)
        takes_layout = function is BUILTINS["split"] or function is BUILTINS["shard"]
        positional, keywords = self.arguments(arguments, takes_layout)
        outer, self._in_layout = self._in_layout, False
        try:
            return self._apply(function, positional, keywords, scope)
        finally:
            self._in_layout = outer

    def arguments(self, syntax: Syntax, takes_layout: bool = False) -> tuple[list[object], dict[str, object]]:
        positional: list[object] = []
        keywords: dict[str, object] = {}
        for number, argument in enumerate(syntax.parts):
            evaluate = self.evaluate_layout if takes_layout and 0 < number == len(syntax.parts) - 1 else self.evaluate
            if argument.kind == "binding":
                name, value = argument.parts
                if name in keywords:
                    raise Error(f"{name} is given twice", argument.span, help="remove one")
                keywords[name] = evaluate(value)
            elif keywords:
                raise Error("this argument follows a named one", argument.span, help="name it too, or move it forward")
            else:
                positional.append(evaluate(argument))
        return positional, keywords

    def _apply(
        self, function: object, positional: list[object], keywords: dict[str, object], scope: str | None
    ) -> object:
        if isinstance(function, Rematerialised):
            # `at` puts the origin back when the call's expression ends.
            if self.b.origin.remat is None:
                self.b.origin = self.b.origin._replace(remat=next(self.serial))
            return self._apply(function.function, positional, keywords, scope)
        if isinstance(function, Builtin):
            result = function.call(self.b, positional, keywords)
            return list(map(self.fresh, result)) if isinstance(result, list) else self.fresh(result)
        if not isinstance(function, Function):
            raise Error(f"cannot call {describe(function)}", help="has an assignment hidden a function of this name?")
        arguments = bind(function.name, function.parameters, function.defaults, positional, keywords)
        step = Step("" if scope == "_" else scope or function.name, next(self.serial), scope is not None)
        return self.inline(function, function.defaults | arguments, step)


def _available(value: object) -> object:
    if isinstance(value, Unavailable):
        raise Error(value.message, help=value.help)
    return value
