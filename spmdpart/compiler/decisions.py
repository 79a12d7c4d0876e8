"""Everything that is chosen about a program, apart from the layouts that the planner then finds."""

from typing import NamedTuple

from spmdpart.compiler.parallel import Parallel
from spmdpart.ir import Mesh
from spmdpart.ir.schedule import Order
from spmdpart.passes.layout.choices import Choice


class Decisions(NamedTuple):
    """Plain data. With a program and a target it fixes the compiled program, on every host."""

    mesh: Mesh | None = None  # in place of the program's
    pins: tuple[tuple[str, str], ...] = ()  # further layouts, by name
    pipeline: str | None = None  # the axis whose devices become the stages of each loop over layers
    parallel: Parallel | None = None  # in place of those three
    order: Order | None = None  # of a pipeline, in place of its own
    recomputed: int = 0  # how many of the candidates for rematerialisation, the cheapest first
    minimises_time: bool = False  # or else the planner minimises bytes
    exchanges: bool = False  # whether routing ops may move their own tokens; for the fewest bytes they always may
    explores: bool = False  # whether the planner may split what no annotation suggests
    memory_price: float = 0  # the seconds that the planner would spend to save a byte of memory
    exposed: float = 1  # the share of a collective's time that the planner expects no compute to hide
    choices: tuple[Choice, ...] = ()  # strategies that the planner must keep, as a saved plan has them
