"""A plan's strategies as plain data, by keys that outlive the process."""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from spmdpart.ir import Axes
from spmdpart.passes.layout.sites import Site
from spmdpart.passes.layout.strategies import Strategy


class Choice(NamedTuple):
    site: str
    rule: int
    split: tuple[Axes, ...]
    pending: tuple[Axes, ...]

    @property
    def is_weight(self) -> bool:
        return self.site.startswith(("param", "state"))


def site_keys(sites: Iterable[Site]) -> dict[Site, str]:
    """They name no line, so comments can change. A site keeps its key when unlike ones come or go."""
    counts, keys = Counter[str](), {}
    for site in sites:
        signature, op = site.signature, site.signature.op
        names = site.name if site.is_port else op and op.name
        facts = (
            site.role,
            names,
            () if site.is_port else signature.inputs,
            signature.outputs,
            signature.pin,
            signature.rules[0].inputs if op else (),
        )
        stem = f"{site.role} {zlib.crc32(repr((*facts, site.origin.phase, site.origin.label.call)).encode()):x}"
        counts[stem] += 1
        keys[site] = f"{stem} {counts[stem]}"
    return keys


def choices_of(strategies: Mapping[Site, Strategy]) -> tuple[Choice, ...]:
    keys = site_keys(strategies)
    return tuple(Choice(keys[site], s.signature.rules.index(s.rule), *s.assignment) for site, s in strategies.items())
