"""The types of a report. It is JSON data, so each is a dict."""

from typing import Literal, TypedDict

from spmdpart.base.spans import Place
from spmdpart.ir.graph import Phase


class TensorReport(TypedDict):
    shape: list[int]
    dtype: str
    layout: str
    local_shape: list[int]
    pending_sum: list[str]


class CollectiveReport(Place):
    kind: str
    axes: list[str]
    bytes: int
    ragged: bool  # then its bytes are expected at balanced routing
    times: int
    bytes_by_level: dict[str, int]
    phase: Phase
    reason: str


class Seconds(TypedDict):
    step: float
    compute: float
    exposed: float
    hidden: float


class BufferReport(Place):
    name: str
    kind: str
    bytes: int


class MemoryReport(Place):
    """Bytes on one device at the peak, and where in the program that is."""

    peak: int
    weights: int
    optimizer: int
    gradients: int
    activations: int
    limit: int | None
    fits: bool | None
    largest: list[BufferReport]


class Recomputation(TypedDict):
    flops: float
    bytes: int
    seconds: float | None


class RecomputedLine(Place, Recomputation):
    pass


class RecomputedStretch(Place):
    kind: Literal["repeat", "lines"]
    last_line: int | None


class RematReport(Recomputation):
    chosen: list[RecomputedStretch]
    lines: list[RecomputedLine]


class Predictions(TypedDict):
    hardware: str | None
    seconds: Seconds | None
    memory: MemoryReport
    remat: RematReport


class Report(TypedDict):
    mesh: dict[str, int]
    parameters: int
    parameter_bytes_per_device: int
    bytes_per_device: int
    bytes_by_level: dict[str, int]
    flops_per_device: float
    tensors: dict[str, TensorReport]
    collectives: list[CollectiveReport]
    predicted: Predictions
