"""What the planner minimises: bytes, or predicted time."""

from collections.abc import Iterable, Sequence
from functools import cache

from spmdpart.base import Error
from spmdpart.ir import F32, Axes, Backend, Graph, Mesh, Node, Op, Transfer, Value
from spmdpart.machine import Target, Work, fused_values
from spmdpart.passes.layout.exchange import offered_exchanges

NANOSECONDS = 1e9
# What settles ties between equally fast plans, as a share of the time that it takes to read the bytes in question.
TIE = 1e-3


class Objective:
    """The objective when no hardware is named: bytes received, with small charges that only settle ties."""

    # Contractions use every axis that annotations bring to them, so bytes are never saved by repeating matmuls.
    forces_splits = True
    # Whether inputs and params may be split, and axes used, where no annotation suggests it.
    explores = False
    # An axis is not placed again for a gain below this share of the whole cost.
    negligible = 1e-3
    # The most that receiving one more byte can cost.
    byte = 1.0
    # The f32 numbers that stay beside each trained weight.
    optimizer_state = 0
    counts_compute = False
    backend: Backend = "cpu"
    # The axes that go only where annotations lead them, since the caller has said what each is for.
    confined: Axes = ()

    def transfer_cost(self, transfers: Iterable[Transfer]) -> float:
        return sum(transfer.bytes + 24 for transfer in transfers)

    def stand_ins(self, graph: Graph) -> dict[Node, Op]:
        """Ops with more strategies than the graph's own have."""
        return offered_exchanges(graph, None)

    def fused(self, graph: Graph) -> set[Value]:
        """The values that are never stored, if that changes what `compute_cost` charges."""
        return set()

    def compute_cost(self, work: Work, fused: Sequence[bool]) -> float:
        return 0

    def slice_cost(self, tile_bytes: float) -> float:
        """A reshard that sends nothing, and only cuts a device's tile out."""
        return 0

    def tile_cost(self, tile_bytes: float) -> float:
        """Any new tile. Of two plans that are otherwise equal, the one with smaller tiles wins."""
        return 1e-4 * tile_bytes

    def port_cost(self, tile_bytes: float) -> float:
        """Keeping an unannotated input or output. Just under a byte each, so that a whole copy beats gathering one."""
        return 0.95 * tile_bytes

    def memory_cost(self, tile_bytes: float) -> float:
        """Memory that stays in use for much of the step."""
        return 0


class TimeObjective(Objective):
    """In nanoseconds, by the same prices as `spmdpart.machine.timing`, plus a price for memory."""

    forces_splits = False
    negligible = 0.005
    counts_compute = True

    def __init__(
        self, target: Target, mesh: Mesh, exchanges: bool, explores: bool, memory_price: float, exposed: float
    ) -> None:
        assert target.hardware is not None
        self.hardware = hardware = target.hardware
        if mesh.devices > (most := hardware.levels[-1].devices or mesh.devices):
            help = "use fewer, or a profile with one more level of network"
            raise Error(f"{hardware.name} joins at most {most:,} devices, not {mesh.devices:,}", help=help)
        self.exchanges, self.explores, self.backend = exchanges, explores, target.backend
        self.memory_price, self.optimizer_state = memory_price * NANOSECONDS, target.optimizer_state
        self.per_byte = NANOSECONDS / hardware.memory_bandwidth
        self.byte = NANOSECONDS / min(level.bandwidth for level in hardware.levels)
        self.price = cache(lambda transfer: hardware.seconds(transfer) * exposed * NANOSECONDS)

    def transfer_cost(self, transfers: Iterable[Transfer]) -> float:
        return sum(map(self.price, transfers))

    def stand_ins(self, graph: Graph) -> dict[Node, Op]:
        return offered_exchanges(graph, self.hardware) if self.exchanges else {}

    def fused(self, graph: Graph) -> set[Value]:
        return fused_values(graph)

    def compute_cost(self, work: Work, fused: Sequence[bool]) -> float:
        return work.seconds(self.hardware, fused) * NANOSECONDS

    def slice_cost(self, tile_bytes: float) -> float:
        return self.hardware.roofline(0, F32, 2 * tile_bytes) * NANOSECONDS

    def tile_cost(self, tile_bytes: float) -> float:
        return TIE * self.per_byte * tile_bytes

    def port_cost(self, tile_bytes: float) -> float:
        return 10 * TIE * self.per_byte * tile_bytes

    def memory_cost(self, tile_bytes: float) -> float:
        return self.memory_price * tile_bytes
