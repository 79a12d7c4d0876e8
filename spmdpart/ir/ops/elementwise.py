"""Ops that work entry by entry, on operands that broadcast."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from spmdpart.ir.graph import Node, Value
from spmdpart.ir.op import Cotangents, Op, Rule, Types, Values, aligned, only
from spmdpart.ir.types import BOOL, F16, F32, DType, TensorType, broadcast_shapes

if TYPE_CHECKING:
    from spmdpart.ir.builder import Builder


class Function(NamedTuple):
    code: str
    # From (builder, cotangent, result, *operands) to the operands' cotangents, before broadcasting is undone.
    gradient: Callable[..., Cotangents] = lambda *_: []
    linear: Sequence[Sequence[int]] = ()
    is_test: bool = False
    is_costly: bool = False
    is_partial: bool = False  # whether finite operands can give NaN or inf, in the result or in the gradient


def _extremum_gradient(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Cotangents:
    shared = b.where(b.apply("eq", x, y), b.mul(g, 0.5), g)
    return [b.where(b.apply("eq", operand, out), shared, 0) for operand in (x, y)]


def _power_gradient(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Cotangents:
    nonzero = b.where(b.apply("eq", x, 0), 1, x)
    slope = b.mul(y, b.apply("pow", b.where(b.apply("eq", y, 0), nonzero, x), b.apply("sub", y, 1)))
    return [b.mul(g, slope), b.mul(g, b.mul(out, b.apply("log", nonzero)))]


def _silu_gradient(b: Builder, g: Value, out: Value, x: Value) -> Cotangents:
    gate = b.apply("sigmoid", x)
    return [b.mul(g, b.mul(gate, b.apply("add", b.mul(x, b.apply("sub", 1, gate)), 1)))]


def _gelu_gradient(b: Builder, g: Value, out: Value, x: Value) -> Cotangents:
    # The tanh form is x * sigmoid(x * (c + k x²)).
    c = 2 * math.sqrt(2 / math.pi)
    x = b.apply("minimum", b.apply("maximum", x, -16), 16)  # past this the slope is 0 or 1, and x³ overflows f16
    cubic = b.mul(b.mul(x, x), c * 0.044715)
    gate = b.apply("sigmoid", b.mul(x, b.apply("add", cubic, c)))
    inner = b.mul(b.mul(x, b.apply("sub", 1, gate)), b.apply("add", b.mul(cubic, 3), c))
    return [b.mul(g, b.mul(gate, b.apply("add", inner, 1)))]


def _divide_gradient(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Cotangents:
    scaled = b.apply("div", g, y)
    return [scaled, b.apply("neg", b.mul(scaled, out))]


def _share_gradient(b: Builder, g: Value, out: Value, x: Value, total: Value) -> Cotangents:
    """It grows as 1 / total, so it is zero where that leaves `g` too little room below the dtype's largest value."""
    least = 2**-10 if total.dtype is F16 else 2**-100
    return _divide_gradient(b, g, out, x, b.where(b.apply("lt", b.apply("abs", total), least), math.inf, total))


FUNCTIONS = {
    "add": Function("{} + {}", lambda b, g, out, x, y: [g, g], [[0, 1]]),
    "sub": Function("{} - {}", lambda b, g, out, x, y: [g, b.apply("neg", g)], [[0, 1]]),
    "mul": Function("{} * {}", lambda b, g, out, x, y: [b.mul(g, y), b.mul(g, x)], [[0], [1]]),
    # A pending sum does not pass a division: 1 / 0 is inf, but 1 / 0 + 0 / 0 is NaN.
    "div": Function("{} / {}", _divide_gradient, is_partial=True, is_costly=True),
    "div_by_nonzero": Function("{} / {}", _divide_gradient, [[0]], is_costly=True),
    # XLA may multiply by 1 / total, which is finite only for a normal f32.
    "div_by_total": Function(
        "({0} / jnp.where(jnp.abs({1}) < jnp.float32(2**-126), jnp.float32(1), {1})).astype({0}.dtype)",
        _share_gradient,
        is_costly=True,
    ),
    "mul_by_nonfinite": Function("{} * {}", lambda b, g, out, x, y: [b.mul(g, y), b.mul(g, x)]),
    "floordiv": Function("{} // {}", is_partial=True),
    "mod": Function(
        "{} % {}", lambda b, g, out, x, y: [g, b.mul(b.apply("neg", g), b.apply("floordiv", x, y))], is_partial=True
    ),
    "pow": Function("{} ** {}", _power_gradient, is_partial=True, is_costly=True),
    "neg": Function("-{}", lambda b, g, out, x: [b.apply("neg", g)], [[0]]),
    "and": Function("{} & {}"),
    "or": Function("{} | {}"),
    "xor": Function("{} ^ {}"),
    "not": Function("~{}"),
    "eq": Function("{} == {}", is_test=True),
    "ne": Function("{} != {}", is_test=True),
    "lt": Function("{} < {}", is_test=True),
    "le": Function("{} <= {}", is_test=True),
    "gt": Function("{} > {}", is_test=True),
    "ge": Function("{} >= {}", is_test=True),
    "exp": Function("jnp.exp({})", lambda b, g, out, x: [b.mul(g, out)], is_partial=True, is_costly=True),
    "log": Function("jnp.log({})", lambda b, g, out, x: [b.apply("div", g, x)], is_partial=True, is_costly=True),
    "sqrt": Function(
        "jnp.sqrt({})", lambda b, g, out, x: [b.mul(g, b.apply("div", 0.5, out))], is_partial=True, is_costly=True
    ),
    "rsqrt": Function(
        "lax.rsqrt({})",
        lambda b, g, out, x: [b.mul(g, b.mul(b.apply("div", out, x), -0.5))],
        is_partial=True,
        is_costly=True,
    ),
    "tanh": Function(
        "jnp.tanh({})", lambda b, g, out, x: [b.mul(g, b.apply("sub", 1, b.mul(out, out)))], is_costly=True
    ),
    "sin": Function("jnp.sin({})", lambda b, g, out, x: [b.mul(g, b.apply("cos", x))], is_costly=True),
    "cos": Function("jnp.cos({})", lambda b, g, out, x: [b.apply("neg", b.mul(g, b.apply("sin", x)))], is_costly=True),
    "abs": Function("jnp.abs({})", lambda b, g, out, x: [b.where(b.apply("ge", x, 0), g, b.apply("neg", g))]),
    "sigmoid": Function(
        "jax.nn.sigmoid({})", lambda b, g, out, x: [b.mul(g, b.mul(out, b.apply("sub", 1, out)))], is_costly=True
    ),
    "relu": Function("jax.nn.relu({})", lambda b, g, out, x: [b.where(b.apply("gt", out, 0), g, 0)]),
    "gelu": Function("jax.nn.gelu({})", _gelu_gradient),
    "silu": Function("jax.nn.silu({})", _silu_gradient),
    "maximum": Function("jnp.maximum({}, {})", _extremum_gradient),
    "minimum": Function("jnp.minimum({}, {})", _extremum_gradient),
    "where": Function(
        "jnp.where({}, {}, {})", lambda b, g, out, c, x, y: [None, b.where(c, g, 0), b.where(c, 0, g)], [[1, 2]]
    ),
}


def _broadcast_rule(types: Types, linear: Sequence[Sequence[int]] = ()) -> Rule:
    shape = broadcast_shapes(*(t.shape for t in types))
    return Rule([aligned(t.shape, shape) for t in types], [tuple(range(len(shape)))], linear=linear)


@dataclass(frozen=True)
class Elementwise(Op):
    function: str = field(repr=False)
    is_light = True

    @property
    def is_costly(self) -> bool:
        return FUNCTIONS[self.function].is_costly

    @property
    def name(self) -> str:
        return self.function.partition("_by_")[0]

    def infer(self, types: Types) -> Types:
        dtype = types[-1].dtype
        assert all(t.dtype is dtype for t in types[self.function == "where" :]), f"{self.function} mixes dtypes"
        shape = broadcast_shapes(*(t.shape for t in types))
        return [TensorType(BOOL if FUNCTIONS[self.function].is_test else dtype, shape)]

    def fold(self, b: Builder, inputs: Values) -> Value | None:
        if self.function not in ("mul", "div"):
            return None
        x, y = inputs
        left, right = b.constant_of(x), b.constant_of(y)
        if self.function == "div":
            return b.apply("div_by_nonzero", x, y) if right else None
        if left == 1 or right == 1:
            return b.broadcast(y if left == 1 else x, broadcast_shapes(x.shape, y.shape))
        return None if math.isfinite(left or 0) and math.isfinite(right or 0) else b.apply("mul_by_nonfinite", x, y)

    def rule(self, types: Types) -> Rule:
        return _broadcast_rule(types, FUNCTIONS[self.function].linear)

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        results = FUNCTIONS[self.function].gradient(b, only(cotangents), *node.outputs, *node.inputs)
        return [g and b.unbroadcast(g, x.shape) for g, x in zip(results, node.inputs)]

    def code(self, node: Node, args: Sequence[str]) -> str:
        return FUNCTIONS[self.function].code.format(*args)


@dataclass(frozen=True)
class Cast(Op):
    dtype: DType = field(repr=False)
    is_light = True

    def infer(self, types: Types) -> Types:
        return [types[0]._replace(dtype=self.dtype)]

    def fold(self, b: Builder, inputs: Values) -> Value | None:
        return inputs[0] if inputs[0].dtype is self.dtype else None

    def rule(self, types: Types) -> Rule:
        is_exact = types[0].dtype.is_float and self.dtype is F32
        return _broadcast_rule(types, [[0]] if is_exact else [])

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return [b.cast(only(cotangents), node.inputs[0].dtype)]

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"{args[0]}.astype({self.dtype.code})"


@dataclass(frozen=True)
class Random(Op):
    """A hash of integer operands, which are seeds and each entry's position. So no layout can change it."""

    normal: bool
    is_light = True

    @property
    def is_costly(self) -> bool:
        return True

    def infer(self, types: Types) -> Types:
        return [TensorType(F32, broadcast_shapes(*(t.shape for t in types)))]

    def rule(self, types: Types) -> Rule:
        return _broadcast_rule(types)

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"{'hashed_normal' if self.normal else 'hashed_uniform'}({', '.join(args)})"
