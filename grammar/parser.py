"""From text to a syntax tree."""

import math
import re
from collections import deque
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from spmdpart.base import Error, Source, Span, read_text, suggestion
from spmdpart.grammar.limits import MAX_NESTING
from spmdpart.grammar.tokens import prepare, span_of, too_deep
from spmdpart.grammar.values import OPEN, checked


class Syntax(NamedTuple):
    """`kind` is a rule of spmd.lark, and `parts` are its children: syntax, text, or None for one left out.

    A `chain` becomes `unary`, `binary`, `comparison` and `logical`. The last three hold operands and, between them,
    operators of one precedence. A `literal` holds its value, and a `group` only widens a span.
    """

    kind: str
    parts: tuple[Any, ...]
    span: Span


COMPARISONS = ("<", "<=", ">", ">=", "==", "!=", "in", "not in", "is", "is not")
LEVELS = [("or",), ("and",), ("not",), COMPARISONS, ("|",), ("^",), ("&",), ("<<", ">>"), ("+", "-")]
LEVELS += [("*", "/", "//", "%", "@"), ("~",), ("**",)]
PRECEDENCE = {operator: level for level, operators in enumerate(LEVELS) for operator in operators}
LITERALS = {"true": True, "false": False, "none": None, "inf": math.inf, "?": OPEN, "...": Ellipsis}
STATEMENT_WORDS = ["mesh", "const", "input", "param", "state", "output"]
STATEMENT_WORDS += ["def", "return", "repeat", "for", "import", "include"]
RESERVED = (*STATEMENT_WORDS, "if", "else", "on", "from", "as", "in", "is", "and", "or", "not", *LITERALS)
FORMS = {
    "mesh": "mesh data = 2, model = 4",
    "const": "const N = 8, M = 4 * N",
    "input": "input x: f32[8, 16] on [data, _]",
    "param": "param w: f32[16, 16] on [_, model] = normal(0.02)",
    "state": "state cache: f32[8, 16] = zeros",
    "output": "output y on [data, _] = x @ w",
    "def": "def f(a, b=1) { return a + b }",
    "return": "return x, y",
    "repeat": "repeat layer in 12 (remat=true) { ... }",
    "for": "for i in range(4) { ... }",
    "if": "if N > 1 { ... } else { ... }",
    "import": "import nn",
    "include": "include decoder",
    "from": "import nn",
}


def read_source(path: str | Path) -> Source:
    return Source(str(path), read_text(Path(path)))


def parse(source: Source) -> Syntax:
    text = re.sub(r"\r\n?", "\n", source.text.removeprefix("\ufeff"))
    source = source if text == source.text else replace(source, text=text)
    parser: Any = _lark().parse_interactive(text)  # lark leaves its methods untyped
    try:
        tokens = prepare(source, parser.lexer_thread.lex(parser.parser_state))
        for token in tokens:
            parser.feed_token(token)
    except UnexpectedCharacters as error:
        raise _stray_character(source, error) from None
    except UnexpectedToken as error:
        raise _misplaced_token(source, tokens, error.token) from None
    return _convert(source, parser.feed_eof(), 0)


def parse_expression(name: str, text: str) -> Syntax:
    """An expression that comes from outside a program. `name` says from where."""
    match parse(Source(name, text)).parts:
        case [Syntax("evaluate", (expression,))]:
            assert isinstance(expression, Syntax)
            return expression
    raise Error(f"{name} must be one expression, not {text!r}", help="write it as in a program: 512, bf16 or [data, _]")


def covering(first: Span, last: Span) -> Span:
    return Span(first.source, first.line, first.column, last.end_line, last.end_column)


@cache
def _lark() -> Lark:
    grammar = Path(__file__).with_name("spmd.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", start="program", propagate_positions=True)


def _convert(source: Source, tree: Tree[Token], depth: int) -> Syntax:
    meta, kind = tree.meta, str(tree.data)
    ends = (1, 1, 1, 1) if meta.empty else (meta.line, meta.column, meta.end_line or meta.line, meta.end_column)
    span = Span(source, *ends)
    if depth > 3 * MAX_NESTING:  # a bracket takes several levels of the tree
        raise too_deep(span)
    parts: list[Any] = [_convert(source, c, depth + 1) if isinstance(c, Tree) else c for c in tree.children]
    if kind == "chain":
        return _nest(source, deque(parts), 0, 0)
    if kind == "group":
        return Syntax(parts[0].kind, parts[0].parts, span)
    if kind == "literal":
        return Syntax(kind, (_literal(parts[0], span),), span)
    return Syntax(kind, tuple(str(part) if isinstance(part, Token) else part for part in parts), span)


def _nest(source: Source, chain: deque[Any], least: int, depth: int) -> Syntax:
    """Take from `chain` the longest expression whose operators have at least the precedence `least`."""
    left = chain.popleft()
    if isinstance(left, Token):
        span = span_of(source, left)
        if depth > MAX_NESTING:
            raise too_deep(span)
        operand = _nest(source, chain, PRECEDENCE["not" if left == "not" else "~"], depth + 1)
        left = Syntax("unary", (str(left), operand), covering(span, operand.span))
    assert isinstance(left, Syntax)
    if depth > MAX_NESTING:
        raise too_deep(left.span)
    while chain and (level := PRECEDENCE[chain[0]]) >= least:
        parts: list[Any] = [left]
        while chain and PRECEDENCE[chain[0]] == level:
            operator = str(chain.popleft())
            parts += [operator, _nest(source, chain, level + (operator != "**"), depth + 1)]
        kind = "logical" if parts[1] in ("and", "or") else "comparison" if parts[1] in COMPARISONS else "binary"
        left = Syntax(kind, tuple(parts), covering(left.span, parts[-1].span))
    return left


def _literal(token: Token, span: Span) -> object:
    if token.type == "LITERAL":
        return LITERALS[token]
    if token.type == "STRING":
        return re.sub(r"\\(.)", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), token[1:-1])
    try:
        return checked(int(token) if token.replace("_", "").isdigit() else float(token))
    except (ValueError, Error):
        raise Error("this number is malformed or too large", span, help="write it like 1024, 0.5 or 1e-6") from None


def _stray_character(source: Source, error: UnexpectedCharacters) -> Error:
    span = Span(source, error.line, error.column, error.line, error.column + 1)
    if error.char in "\"'":
        return Error("this string is never closed", span, help=f"end it with {error.char} on the same line")
    hints = {
        ";": "write one statement per line",
        "!": "write not, or ~ for a tensor",
        "\\": "a line continues inside ( and [",
    }
    return Error(f"unexpected character {error.char!r}", span, help=hints.get(error.char, "remove it"))


def _misplaced_token(source: Source, tokens: list[Token], token: Token) -> Error:
    position = next(i for i, other in enumerate(tokens) if other is token)
    start = max((i + 1 for i in range(position) if tokens[i] in ("\n", "{")), default=0)
    first, previous = tokens[start], tokens[max(position - 1, start)]
    for word in (token, previous):
        following = tokens[start + 1 : start + 2] if word is first else tokens[position + 1 : position + 2]
        is_used_as_name = following == ["="] or (word is token and word in STATEMENT_WORDS and position > start)
        if word in RESERVED and is_used_as_name:
            help = "choose another name, and start each statement on a line of its own"
            return Error(f"{word} is a reserved word", span_of(source, word), help=help)
    message = "this line ends too soon" if token == "\n" else f"unexpected {token}"
    if first in FORMS:
        help = f"write it like: {FORMS[first]}"
    elif position == start + 1 and (close := suggestion(first, FORMS)):
        help = close
    elif token == "\n":
        help = "a line continues only inside ( and ["
    elif token == "=" and (previous.type == "SIGN" or previous.type == "OPERATOR"):
        help = f"write x = x {previous} y"
    else:
        help = "look for a missing comma, operator or bracket"
    return Error(message, span_of(source, token), help=help)
