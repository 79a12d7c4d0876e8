"""Why a pass made a collective, as data. `spmdpart.inspect.reasons` puts it into words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spmdpart.ir.graph import Value


@dataclass(frozen=True)
class Resharding:
    """A whole value is made in one layout, and the site with that key takes it in another, as operand `position`."""

    value: Value
    site: object
    position: int


@dataclass(frozen=True)
class WorkAcross:
    """The op at the site with that key works across a dimension that is split."""

    site: object


@dataclass(frozen=True)
class NextStage:
    """A pipeline's stage hands on the carry of that name."""

    name: str | None


@dataclass(frozen=True)
class Merging:
    """Several small collectives travel as one."""

    count: int
    lines: tuple[int, ...]
    first: Reason | None


Reason = Resharding | WorkAcross | NextStage | Merging
