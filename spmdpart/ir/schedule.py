"""A pipeline's schedule: which stage works on what, and when."""

import operator
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

from spmdpart.ir.types import ceil_div

Number = TypeVar("Number")
Order = Literal["gpipe", "1f1b", "zero_bubble"]
# The backward pass gives the weights' gradients too, unless they have a pass of their own.
Pass = Literal["forward", "backward", "weights"]
Arithmetic = Callable[[str, Number, Number | int], Number]


class Schedule(NamedTuple):
    """The layers are cut into `stages * virtual` virtual stages, which are dealt out to the stages in turn.

    Microbatches go in groups of `stages`. A group passes through all the layers before the next one starts, so each
    microbatch comes back to the first stage just when that is free, and nothing has to wait in a queue.
    """

    layers: int
    stages: int
    microbatches: int
    virtual: int = 1

    @property
    def stage_layers(self) -> int:
        return ceil_div(self.layers, self.stages * self.virtual)

    @property
    def padded_layers(self) -> int:
        return self.stage_layers * self.stages * self.virtual

    @property
    def is_reordered(self) -> bool:
        """Whether the stages' layers, end to end, are other than all layers in their order."""
        return self.virtual > 1 or self.padded_layers > self.layers

    @property
    def ticks(self) -> int:
        groups, last = divmod(self.microbatches - 1, self.stages)
        return (groups + 1) * self.stages * self.virtual + last

    @property
    def bubble(self) -> float:
        """The share of its ticks in which a stage is idle."""
        return 1 - self.microbatches * self.virtual / self.ticks

    def passes(self, order: Order) -> dict[Pass, range]:
        """The ticks in which some stage works on each pass.

        Outside GPipe, a microbatch turns back as soon as it has left the last stage, and a tick runs all its passes.
        Weights' gradients wait for no other stage, so with a pass of their own no stage is idle in it.
        """
        turn = self.ticks if order == "gpipe" else self.stages * self.virtual
        found: dict[Pass, range] = {"forward": range(self.ticks), "backward": range(turn, turn + self.ticks)}
        return found | {"weights": found["backward"][self.stages - 1 :]} if order == "zero_bubble" else found

    def step(self, name: Pass, tick: Number, stage: Number, apply: Arithmetic[Number]) -> Number:
        """How far a stage is in a pass that is `tick` ticks old. Each stage is a step behind the one that feeds it."""
        if name == "backward":
            return apply("sub", apply("add", tick, stage), self.stages - 1)
        return apply("sub", tick, stage) if name == "forward" else tick

    def task(self, name: Pass, step: Number, apply: Arithmetic[Number]) -> tuple[Number, Number]:
        """The microbatch and the virtual stage of a step. The stage is idle if there is no such microbatch.

        `apply` does the arithmetic, on integers or in a graph.
        """
        turn = apply("floordiv", step, self.stages)
        first = apply("mul", apply("floordiv", turn, self.virtual), self.stages)
        visit = turn if name == "forward" else apply("sub", apply("mul", turn, -1), 1)
        return apply("add", first, apply("mod", step, self.stages)), apply("mod", visit, self.virtual)

    def at(self, name: Pass, tick: int, stage: int) -> tuple[int, int] | None:
        """A stage's microbatch and virtual stage in a pass that is `tick` ticks old, unless it is idle."""
        microbatch, virtual = self.task(name, self.step(name, tick, stage, _on_integers), _on_integers)
        return (microbatch, virtual) if 0 <= microbatch < self.microbatches else None

    @property
    def slots(self) -> int:
        """How many virtual stages' activations a stage holds between its passes, outside GPipe."""
        return self.stages * (self.virtual + 1)

    def layers_of(self, stage: int) -> list[int]:
        """In the order in which the stage stores them, padding included."""
        size = self.stage_layers
        return [(own * self.stages + stage) * size + i for own in range(self.virtual) for i in range(size)]


def _on_integers(function: str, x: int, y: int) -> int:
    return int(getattr(operator, function)(x, y))
