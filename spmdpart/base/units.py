"""Sizes, counts and lists as people write them."""

import re
from collections.abc import Iterable

from spmdpart.base.errors import Error

_PREFIXES = "KMGTP"


def format_bytes(count: float) -> str:
    """1835008 -> 1.75 MiB"""
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(_PREFIXES))
    scaled = count / 1024**power
    return f"{_three_digits(scaled)} {_PREFIXES[power - 1]}iB" if power else f"{count:.0f} B"


def parse_bytes(text: str) -> int:
    """80GiB, 1.5 MB or 4096"""
    match = re.fullmatch(rf"(\d{{1,30}}(?:\.\d*)?) *(?:([{_PREFIXES}])(i?))?B?", text.strip(), re.IGNORECASE)
    if not match:
        raise Error(f"{text!r} is not a size", help="write it like 4096, 1.5MB or 80GiB")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    return round(float(number) * float(1024 if binary else 1000) ** power)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(words: Iterable[str]) -> str:
    """a, b and c"""
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} and {last}" if others else last


def format_seconds(seconds: float) -> str:
    """0.00125 -> 1.25 ms"""
    scale, unit = next((pair for pair in [(1, "s"), (1e-3, "ms"), (1e-6, "µs")] if seconds >= pair[0]), (1e-9, "ns"))
    return f"{_three_digits(seconds / scale)} {unit}"


def format_flops(count: float) -> str:
    """2.5e9 -> 2.5 GFLOP"""
    power = min((len(str(int(count))) - 1) // 3, len(_PREFIXES))
    return f"{_three_digits(count / 1000**power)} {_PREFIXES[power - 1] if power else ''}FLOP"


def _three_digits(number: float) -> str:
    return f"{number:.3g}" if number < 999.5 else f"{number:.0f}"
