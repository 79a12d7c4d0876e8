"""Places in a program's text."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple, TypedDict


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    text: str
    is_main: bool = field(default=True, kw_only=True)  # or else another file includes or imports it
    is_bundled: bool = field(default=False, kw_only=True)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")


class Span(NamedTuple):
    """Lines and columns count from 1, and `end_column` is the first one past the span."""

    source: Source
    line: int
    column: int
    end_line: int
    end_column: int

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    @property
    def number(self) -> str:
        """The line, as `explain` takes it: 12, or decoder:58 if it is not in the main file."""
        return str(self.line) if self.source.is_main else f"{PurePath(self.source.name).stem}:{self.line}"

    def excerpt(self) -> list[str]:
        """The span's first line, with carets under it."""
        text = self.source.lines[self.line - 1]
        end = self.end_column if self.end_line == self.line else len(text) + 1
        start, stop = (len(text[: column - 1].expandtabs(4)) for column in (self.column, end))
        margin = " " * len(str(self.line))
        return [f"{self.line} | {text.expandtabs(4)}", f"{margin} | {' ' * start}{'^' * max(stop - start, 1)}"]


class Place(TypedDict):
    file: str | None
    line: int | None
    number: str | None  # as `Span.number`


def place_of(span: Span | None) -> Place:
    return Place(file=span and span.source.name, line=span and span.line, number=span and span.number)
