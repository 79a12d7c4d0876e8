"""`param ... from "NAME"`: which tensors of a checkpoint make up a param."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

from spmdpart.base import Error, Source
from spmdpart.grammar.draft import Config, Draft, Repeat
from spmdpart.grammar.values import Tensor, expected, is_integer, leaves, strong
from spmdpart.ir import I32, TensorType, Value
from spmdpart.ir.op import PRODUCT
from spmdpart.ir.ops import Constant


@dataclass(frozen=True, eq=False)
class ConfiguredSource(Source):
    """A program's text, with the settings that its calls of `config` read."""

    config: Config


class Field(NamedTuple):
    """The part of a name that follows the param's index: `offset + sum(index * strides)`, or that one of `words`."""

    strides: tuple[int, ...]
    offset: int = 0
    words: tuple[str, ...] = ()

    def at(self, index: Sequence[int]) -> str:
        number = self.offset + sum(map(mul, index, self.strides))
        return self.words[number] if self.words else str(number)


class StoredName(NamedTuple):
    """The names of a grid of tensors, which are stacked along the first `depth` dimensions of a param."""

    parts: tuple[str | Field, ...]
    depth: int

    def at(self, index: Sequence[int]) -> str:
        return "".join(part if isinstance(part, str) else part.at(index) for part in self.parts)


def stored_names(
    b: Draft, written: object, type: TensorType, loops: Sequence[Repeat], evaluate: Callable[[str], object]
) -> tuple[StoredName, ...]:
    """The spellings that a checkpoint may use for a param of `type`, which `loops` stack."""
    names = [name for name in leaves(written) if isinstance(name, str)]
    if not names or len(names) < len(list(leaves(written))):
        help = 'write from "lm_head.weight"'
        raise expected("what follows from", "a tensor's name, or a list of them", written, help)
    return tuple(_parse(b, name, type, loops, evaluate) for name in names)


def _parse(
    b: Draft, name: str, type: TensorType, loops: Sequence[Repeat], evaluate: Callable[[str], object]
) -> StoredName:
    parts: list[str | Field] = []
    own = 0
    for number, piece in enumerate(re.split(r"(\*|\{[^{}]*\})", name)):
        words = tuple(word.strip() for word in piece[1:-1].split(",")) if piece != "*" else ()
        if number % 2 == 0:
            parts.append(piece)
        elif len(words) == 1:
            parts.append(_substitute(b, words[0], evaluate(words[0]), loops))
        else:
            if own == type.rank or (words and len(words) != type.shape[own]):
                help = "each * or {a,b} stands for the next of the param's dimensions, and has a name for each entry"
                raise Error(f"the {piece} in {name!r} does not fit {type}", help=help)
            parts.append(Field((0,) * (len(loops) + own) + (1,), words=words))
            own += 1
    fields = [part for part in parts if isinstance(part, Field)]
    if not all(any(field.strides[dim] for field in fields) for dim in range(len(loops))):
        help = 'put each counter in the name, as in "layers.{layer}.weight", or declare the param outside the repeat'
        raise Error(f"{name!r} would give every trip the same tensor", help=help)
    return StoredName(tuple(parts), len(loops) + own)


def _substitute(b: Draft, text: str, value: object, loops: Sequence[Repeat]) -> str | Field:
    if isinstance(value, str) or is_integer(value):
        return str(value)
    if not (isinstance(value, Tensor) and (terms := _affine(b, strong(value), loops))):
        wanted = "a string, an integer, or the counter of a repeat that stacks this param"
        raise expected(f"{{{text}}}", wanted, value, "a counter can be scaled and shifted, as in {2 * layer + 1}")
    return Field(tuple(terms[1:]), terms[0])


def _affine(b: Draft, value: Value, loops: Sequence[Repeat]) -> list[int] | None:
    """An integer as a constant and a multiple of each loop's counter, if it is no more than that."""
    if value.type != (I32, ()):
        return None
    counted, op = [int(value is loop.counter) for loop in loops], b.op_of(value)
    if any(counted) or isinstance(op, Constant):
        return [int(b.constant_of(value) or 0), *counted]
    if not (op and op.is_entrywise and (op.signs or op.powers == PRODUCT)):
        return None
    operands = list(filter(None, (_affine(b, operand, loops) for operand in b.producers[value].inputs)))
    if len(operands) < len(b.producers[value].inputs):
        return None
    if op.signs:
        return [sum(map(mul, op.signs, terms)) for terms in zip(*operands)]
    x, y = operands
    factor, terms = (y, x) if any(x[1:]) else (x, y)
    return None if any(factor[1:]) else [factor[0] * term for term in terms]
