"""What decides a run's losses, apart from its program and data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# How many numbers an optimiser keeps for each weight. Adafactor's are too few to count.
WHOLE_MOMENTS = {"adamw": 2, "adafactor": 0}


class Phase(NamedTuple):
    """The learning rate follows half a cosine from `start` to `end`."""

    steps: int
    start: float
    end: float


@dataclass(frozen=True)
class Settings:
    """Each field is named after its option. A `clip` of 0 clips nothing."""

    phases: tuple[Phase, ...]
    warmup: int = 0
    optimizer: Literal["adamw", "adafactor"] = "adamw"
    weight_decay: float = 0.0
    clip: float = 1.0
    accumulate: int = 1
    loss: str = "loss"
    seed: int = 0
    held_out: float = 0.05

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)
