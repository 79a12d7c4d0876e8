"""What every op defines: its types, its factor rule, its gradient, its work and its code."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, TypeVar, dataclass_transform

from spmdpart.base import Error
from spmdpart.ir.graph import Block, Node, Packing, Value
from spmdpart.ir.groups import Group
from spmdpart.ir.layout import Axes
from spmdpart.ir.types import BF16, Shape, TensorType

if TYPE_CHECKING:
    from spmdpart.ir import Builder, Tiles

Factor = Hashable
# A tensor's factor on each dimension, or None where the dimension must be whole.
Dims = tuple[Factor | None, ...]
Types = Sequence[TensorType]
Values = Sequence[Value]
Cotangents = Sequence[Value | None]
T = TypeVar("T")
# Whose kernels run. "xla" is an accelerator that gets no Pallas kernels, and the others fall back on its forms.
Backend = Literal["cpu", "xla", "hopper", "tpu"]
# The `Op.powers` of a product of two operands, and of a quotient.
PRODUCT, QUOTIENT = (1, 1), (1, -1)


@dataclass(frozen=True)
class Rule:
    """An einsum-like signature. Dimensions with the same factor are split over the same mesh axes.

    Splitting a factor that an output lacks leaves that output a pending sum, unless it is `settled`.
    A factor on neighbouring dimensions treats them as one, in row-major order.

        matmul: Rule([("m", "k"), ("k", "n")], [("m", "n")], linear=[[0], [1]])
    """

    inputs: Sequence[Dims]
    outputs: Sequence[Dims]
    across: Sequence[Factor] = ()  # the op itself communicates when one of these is split
    settled: Sequence[Factor] = ()
    linear: Sequence[Sequence[int]] = ()  # groups of operands whose pending sums pass through together
    unread: Sequence[int] = ()  # operands whose entries are not read, so that any layout will do
    always_sends: bool = False  # the op communicates however it is split

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        tensors = [*self.outputs, *self.inputs]
        return tuple(dict.fromkeys(factor for dims in tensors for factor in dims if factor is not None))

    def follow(self, factor: Factor) -> list[int | None]:
        """The dimension at which `factor` starts in each operand and then in each result, where it has one."""
        return [dims.index(factor) if factor in dims else None for dims in (*self.inputs, *self.outputs)]

    def summed(self, output: int) -> list[Factor]:
        return [factor for factor in self.factors if factor not in self.outputs[output] and factor not in self.settled]


class Nested(NamedTuple):
    """In a rule, a dimension that is split by the axes of `outer`, and each part again by those of `inner`."""

    outer: Factor
    inner: Factor


def aligned(shape: Shape, result: Shape) -> Dims:
    """The factors of an operand that broadcasts to `result`, whose factors are its dimensions' numbers."""
    return tuple(dim if size == result[dim] else None for dim, size in enumerate(shape, len(result) - len(shape)))


class Transfer(NamedTuple):
    """One collective, and the bytes that the busiest device receives in it."""

    kind: str
    group: Group
    bytes: float

    @property
    def axes(self) -> Axes:
        return self.group.axes


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class _Record:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Op(_Record):
    """An operation, as a frozen dataclass of its attributes. Equal ops on the same operands give the same values."""

    # Made afresh in whichever layout a consumer wants, and never moved.
    made_on_demand: ClassVar[bool] = False
    # Each entry of the result follows from a few of the operands', so XLA can compute it inside the ops that read it.
    is_light: ClassVar[bool] = False
    # Each entry of the result is a function of the operands' entries in the same place.
    is_entrywise: ClassVar[bool] = False
    # Each entry of the result is an operand's, maybe converted, from a place that is known at compile time.
    is_copy: ClassVar[bool] = False
    # XLA computes light operands inside it.
    fuses_operands: ClassVar[bool] = False
    # It reads only as much of an operand as it gives.
    picks: ClassVar[bool] = False
    # It compares entries, so that a rounding error in them can change its result by much.
    ranks: ClassVar[bool] = False
    # Its code, if that is only a matter of filling in the operands and the attributes of `op`.
    template: ClassVar[str]

    @property
    def name(self) -> str:
        return "".join(f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__)[1:]

    @property
    def attributes(self) -> str:
        """What the printer shows beside the operands."""
        return ", ".join(f"{f.name}={getattr(self, f.name)}" for f in fields(self) if f.repr)

    @property
    def block(self) -> Block | None:
        return None

    @property
    def trips(self) -> float:
        """How often `block` runs, in the mean."""
        return 1

    @property
    def hoistable(self) -> bool:
        return True

    @property
    def operands(self) -> tuple[str, ...]:
        """The operands' names, if they differ in their roles."""
        return ()

    def named(self, items: Sequence[T]) -> dict[str, T]:
        """An item for each operand, by its name."""
        return dict(zip(self.operands, items))

    @property
    def windowed(self) -> tuple[str, ...]:
        """The operands of which its kernel reads only windows, and which can therefore stay in a loop's stack."""
        return ()

    @property
    def aliasing(self) -> Literal["view", "update", "overwrite"] | None:
        """How the result shares memory with an operand.

        A view is the first operand's memory, or a part of it. An update writes its second operand into a part of its
        first. An op that overwrites, or updates, can take the memory of an operand that nothing else needs.
        """
        return None

    @property
    def moves(self) -> bool:
        """Whether each entry of the result is zero, or an entry of an operand that is no index or condition."""
        return False

    @property
    def takes_8_bits(self) -> bool:
        """Whether its operands can be quantised."""
        return self.moves or self.block is not None

    @property
    def combiner(self) -> Literal["sum", "max", "min"] | None:
        """How it combines entries along a dimension, if it does."""
        return None

    @property
    def powers(self) -> tuple[float, ...] | None:
        """Where scaling an operand scales the result, the power of the factor for each operand."""
        return None

    @property
    def signs(self) -> tuple[int, ...]:
        """Where it only adds and subtracts its operands, each one's sign."""
        return ()

    @property
    def is_differentiable(self) -> bool:
        """False if it passes no gradient on, though its operands be floats."""
        return True

    @property
    def is_costly(self) -> bool:
        """Of a light op: whether XLA would rather store its result than compute it twice."""
        return False

    def with_shape(self, shape: Shape) -> Op:
        """The op for operands of other sizes. Most do not know their result's shape, and so need no change."""
        return self

    def infer(self, types: Types) -> Types:
        """The outputs' types. Raises `Error` if the operands do not fit. By default, one like the first operand."""
        return types[:1]

    def packings(self, inputs: Values) -> Sequence[Packing | None]:
        """Results are packed rows where the rule leads an operand's packed dimensions to them. None need be listed."""
        if not any(value.packing for value in inputs) or self.block:
            return ()
        rule = self.rules([value.type for value in inputs])[0]
        packing, factors = packed_factors(rule, inputs)
        results = zip(*(rule.follow(factor)[len(inputs) :] for factor in factors))
        return [None if None in (*dims, *factors) else packing._replace(dims=dims) for dims in results]

    def fold(self, b: Builder, inputs: Values) -> Value | None:
        """A simpler value that equals the only output, if there is one."""
        return None

    def rule(self, types: Types) -> Rule:
        raise NotImplementedError

    def rules(self, types: Types) -> Sequence[Rule]:
        """Every way to partition the op. The planner chooses among them by cost."""
        return [self.rule(types)]

    def accepts(self, types: Types, rule: Rule, shards: dict[Factor, int]) -> bool:
        """Whether the op can run with each factor cut into that many shards."""
        return True

    def is_uniform_along(self, factor: Factor) -> bool:
        """Whether it can run on any slice of the factor. A factor with a name has positions, which a slice shifts."""
        return isinstance(factor, int)

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        """Build what one device computes. By default, the op itself, with padding masked out of its sums."""
        return b.add(self, *tiles.masked_for_sums())

    def widened(self, b: Builder, operands: Values) -> tuple[Op, Values]:
        """The op and its operands for making one term of a sum in f32, which must not overflow by itself.

        bf16 has the range of f32, so matrix units can go on working in it.
        """
        if self.flops([x.type for x in operands]) and all(x.dtype is BF16 for x in operands if x.dtype.is_float):
            return self, operands
        return self, [b.cast(x, x.dtype.wide) for x in operands]

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        """The cotangent of each operand, given the outputs'. None means zero, and trailing ones can be left out."""
        raise Error(f"{self.name} has no gradient", node.origin.span, help="wrap its result in stop_gradient")

    def flops(self, types: Types) -> int:
        """Work on the matrix units. The planner never saves bytes by repeating it."""
        return 0

    def occupancy(self, flops: float, entries: float, half_rate_size: float) -> float:
        """The FLOPs that the matrix units could do in its time. `entries` are those of its operands and results.

        A matmul runs at half its rate if one of its three sizes is `half_rate_size`, as in Hockney's model.
        """
        return flops + 2 * half_rate_size * entries

    def transfers(self, types: Types) -> Sequence[Transfer]:
        return ()

    @property
    def nests_collectives(self) -> bool:
        """Whether its code has them in a loop or a conditional."""
        return False

    def on(self, backend: Backend, types: Types) -> Op:
        """The op with the kernel that it has there, which decides its work, its scratch and its code."""
        return self

    def touched(self, sizes: Sequence[float]) -> Sequence[float]:
        """Given the bytes of each operand and result, how many of them one run reads or writes."""
        if self.aliasing == "view" or self.block:
            return ()
        most = sizes[1] if self.aliasing == "update" else sizes[-1] if self.picks else max(sizes)
        return [min(size, most) for size in sizes]

    @property
    def staged(self) -> int:
        """The bytes that one of its kernels writes for another to read. No arithmetic hides that traffic."""
        return 0

    def scratch(self, types: Types) -> int:
        """The bytes that it needs only while it runs."""
        return 0

    def code(self, node: Node, args: Sequence[str]) -> str:
        """A Python expression. It may name anything in `spmdpart.kernels`."""
        return self.template.format(*args, op=self)


class Shaped(Op):
    """An op with a field `shape`, that of its result."""

    def with_shape(self, shape: Shape) -> Op:
        return replace(self, shape=shape)  # type: ignore[call-arg]


def packed_factors(rule: Rule, inputs: Values) -> tuple[Packing, list[Factor | None]]:
    """The packing of the first operand that has one, and the factors on its packed dimensions."""
    packing, dims = next((value.packing, dims) for value, dims in zip(inputs, rule.inputs) if value.packing)
    return packing, [dims[dim] for dim in packing.dims]


def only(cotangents: Cotangents) -> Value:
    """The first output's cotangent, for ops whose other outputs have none."""
    assert cotangents[0] is not None
    return cotangents[0]
