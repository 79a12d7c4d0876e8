"""The ops from which a pipeline is built.

Between `EnterStage` and `LeaveStage` each stage holds its own values. The nodes there name the axis as `manual` in
their origin, and the planner leaves it alone. All these ops have gradients, so the backward schedule follows by itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from spmdpart.ir.graph import Node, Value
from spmdpart.ir.groups import Group
from spmdpart.ir.op import Cotangents, Op, Rule, Types, Values, only
from spmdpart.ir.ops.collectives import Rotate
from spmdpart.ir.ops.control import Marker, Shard
from spmdpart.ir.schedule import Schedule
from spmdpart.ir.types import TensorType

if TYPE_CHECKING:
    from spmdpart.ir import Builder, Tiles


class EnterStage(Shard):
    """[stages, ...] -> this stage's entry. The pin has the stages' axis on the leading dimension."""

    def infer(self, types: Types) -> Types:
        return [TensorType(types[0].dtype, types[0].shape[1:])]

    def rule(self, types: Types) -> Rule:
        dims = tuple(range(types[0].rank))
        return Rule([dims], [dims[1:]], settled=[0], linear=[[0]])

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        return [b.reshape(tiles.values[0], tiles.result_shape)]

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return b.add(LeaveStage(self.pin, node.inputs[0].shape[0]), only(cotangents))


class LeaveStage(EnterStage):
    """Each stage's value -> [stages, ...]"""

    stages: int

    def infer(self, types: Types) -> Types:
        return [TensorType(types[0].dtype, (self.stages, *types[0].shape))]

    def rule(self, types: Types) -> Rule:
        dims = tuple(range(types[0].rank + 1))
        return Rule([dims[1:]], [dims], linear=[[0]])

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return b.add(EnterStage(self.pin), only(cotangents))


class Restack(Op):
    """A stack of layers in stage order, or back in layer order. Expanding pipelines replaces it, often by nothing."""

    schedule: Schedule
    by_stage: bool

    def infer(self, types: Types) -> Types:
        layers = self.schedule.padded_layers if self.by_stage else self.schedule.layers
        return [TensorType(types[0].dtype, (layers, *types[0].shape[1:]))]


class Handoff(Op):
    """Each stage's value goes to the stage `by` places on."""

    axis: str
    by: int
    wrap: bool

    def rule(self, types: Types) -> Rule:
        dims = tuple(range(types[0].rank))
        return Rule([dims], [dims], always_sends=True)

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        return b.add(Rotate(Group.over(tiles.mesh, (self.axis,)), self.by, self.wrap), *tiles.values)

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return b.add(Handoff(self.axis, -self.by, self.wrap), only(cotangents))


class GateGradient(Marker):
    """Lets the gradient through only if the second operand is true. So a NaN in an idle tick reaches nothing."""

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return [b.where(node.inputs[1], only(cotangents), 0)]


class Pick(Op):
    """stack[index]. As with a loop's slices, the planner never gathers the stack to read it.

    A `deferred` entry is not read here: the kernels that take it read their windows from the stack.
    """

    deferred: bool = False
    operands = "stack", "index"
    is_light = picks = True

    @property
    def aliasing(self) -> Literal["view"] | None:
        return "view" if self.deferred else None

    @property
    def windowed(self) -> tuple[str, ...]:
        return ("stack",) * self.deferred

    def infer(self, types: Types) -> Types:
        return [TensorType(types[0].dtype, types[0].shape[1:])]

    def fold(self, b: Builder, inputs: Values) -> Value | None:
        return b.reshape(inputs[0], inputs[0].shape[1:]) if inputs[0].shape[0] == 1 else None

    def rule(self, types: Types) -> Rule:
        dims = tuple(range(types[0].rank - 1))
        return Rule([(None, *dims), ()], [dims])

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return b.add(AddAt(), b.zeros_like(node.inputs[0]), only(cotangents), node.inputs[1])

    def code(self, node: Node, args: Sequence[str]) -> str:
        operands = ", ".join(args)
        return f"Entry({operands})" if self.deferred else f"read_window(Entry({operands}), (), ())"


class AddAt(Op):
    """The stack with `entry` added to stack[index]."""

    operands = "stack", "entry", "index"
    fuses_operands = True
    aliasing = "update"
    template = "lax.dynamic_update_index_in_dim({0}, {0}[{2}] + {1}, {2}, 0)"

    def rule(self, types: Types) -> Rule:
        dims = tuple(range(types[1].rank))
        return Rule([(None, *dims), dims, ()], [(None, *dims)], linear=[[0, 1]])

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return [only(cotangents), b.one(Pick(), only(cotangents), node.inputs[2])]


class PutAt(AddAt):
    """The stack with `entry` in place of stack[index]."""

    template = "lax.dynamic_update_index_in_dim({0}, {1}, {2}, 0)"

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        g, (_, entry, index) = only(cotangents), node.inputs
        return [b.one(self, g, b.zeros_like(entry), index), b.one(Pick(), g, index)]


class During(Op):
    """The `new` value in these trips of a pipeline's loop, and the `old` one in the others. Peeling replaces it."""

    ticks: range
    operands = "new", "old"
    aliasing = "view"
    hoistable = False

    def rule(self, types: Types) -> Rule:
        dims = tuple(range(types[0].rank))
        return Rule([dims, dims], [dims], linear=[[0, 1]])
