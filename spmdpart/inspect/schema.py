"""The types of a report, and of what `explain` and `plan` find. They are JSON data, so each is a dict."""

from typing import Any, Literal, NotRequired, TypedDict

from spmdpart.base import Place
from spmdpart.compiler.pinning import Pinning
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
    predicted: dict[str, float] | None  # over all its runs: its `seconds`, and how many of them are `exposed`


class Seconds(TypedDict):
    step: float
    compute: float
    exposed: float
    hidden: float


class TimedLine(Place):
    compute: float
    exposed: float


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
    kind: Literal["repeat", "lines", "logits"]
    last_line: int | None
    kept_ops: int  # the calls in a repeat whose matmuls are not computed again


class RematReport(Recomputation):
    chosen: list[RecomputedStretch]
    lines: list[RecomputedLine]


class Predictions(TypedDict):
    hardware: str | None
    seconds: Seconds | None
    mfu: float | None  # the model's own FLOPs, without recomputation or padding, over those of the peak rate
    tokens_per_second: float | None  # on all devices together
    lines: list[TimedLine]  # the slowest first, and the optimiser's update with no place
    memory: MemoryReport
    remat: RematReport


class Counts(TypedDict):
    mesh: dict[str, int]
    parallel: str | None
    parameters: int
    parameter_bytes_per_device: int
    bytes_per_device: int
    bytes_by_level: dict[str, int]
    flops_per_device: float
    predicted: Predictions


class Report(Counts):
    tensors: dict[str, TensorReport]
    collectives: list[CollectiveReport]


class Totals(TypedDict):
    """What one device does in a step. `predicted` has `peak_memory`, and with hardware `seconds`."""

    bytes: int
    flops: float
    predicted: dict[str, float]


class TrafficSummary(Place):
    kind: str
    axes: list[str]
    of: list[str]
    total_bytes: int
    times: int
    phase: Phase


class Difference(Totals):
    added: list[TrafficSummary]
    removed: list[TrafficSummary]


class TrafficAnswer(TrafficSummary):
    bytes: int
    why: list[str]
    alike: list[str]
    next_best: NotRequired[Difference | None]


class AnnotationAnswer(Place):
    library: str | None
    call: str | None
    layouts: dict[str, str]
    without: Difference
    new_layouts: dict[str, str]


class Split(TypedDict):
    dimension: int
    axis: str
    annotation: dict[str, Any] | None  # its `name`, `line` and `dimension`
    is_own: bool
    through: list[dict[str, Any]]  # each `op` with its `line`


class TensorAnswer(Place):
    name: str
    type: str
    layout: str
    pending_sum: list[str]
    tile: str
    tile_bytes: int
    splits: list[Split]
    copies: list[dict[str, str]]  # an idle `axis`, and the `cause` of that
    annotated: bool


class Answer(TypedDict):
    schedule: str | None  # why a pipeline's backward pass waits for all of its forward pass, if it does
    totals: Totals
    tensors: list[TensorAnswer]
    collectives: list[TrafficAnswer]
    annotations_tried: int
    annotations_untried: int
    costly_annotations: list[AnnotationAnswer]


class PlanReport(Counts):
    consts: dict[str, str]
    pipelines: list[dict[str, float]]  # each one's `microbatches` and `bubble`
    layouts: dict[str, str]
    tokens_per_second: float | None  # under a bound on the time for each token


class Plans(TypedDict):
    hardware: str
    devices: int
    memory_limit: int
    tried: int
    plans: list[PlanReport]
    refused: list[dict[str, Any]]  # `consts`, and the `reason`
    annotations: Pinning | None
    saved: dict[str, Any] | None
    interrupted: bool
    problem: dict[str, Any] | None  # the arguments of an `Error`
