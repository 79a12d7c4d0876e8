"""Ops that work entry by entry, on operands that broadcast."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from spmdpart.ir.graph import Node, Value
from spmdpart.ir.op import PRODUCT, QUOTIENT, Cotangents, Op, Rule, Types, Values, aligned, only
from spmdpart.ir.types import BOOL, F16, F32, DType, TensorType, broadcast_shapes

if TYPE_CHECKING:
    from spmdpart.ir.builder import Builder


class Function(NamedTuple):
    code: str
    # From (builder, cotangent, result, *operands) to the operands' cotangents, before broadcasting is undone.
    gradient: Callable[..., Cotangents] | None = None
    linear: Sequence[Sequence[int]] = ()
    is_test: bool = False
    is_costly: bool = False
    is_partial: bool = False  # whether finite operands can give NaN or inf, in the result or in the gradient
    powers: tuple[float, ...] | None = None
    is_homogeneous: bool = False  # whether scaling all its numbers by a positive factor scales the result by it
    signs: tuple[int, ...] = ()
    operands: tuple[str, ...] = ()
    choose: Callable[[Iterable[float]], float] | None = None  # for an extremum, Python's own
    fold: Callable[..., Value | None] = lambda *_: None  # from (builder, *operands)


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


def _erf_gradient(b: Builder, g: Value, out: Value, x: Value) -> Cotangents:
    return [b.mul(g, b.mul(b.apply("exp", b.apply("neg", b.mul(x, x))), 2 / math.sqrt(math.pi)))]


def _divide_gradient(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Cotangents:
    scaled = b.apply("div", g, y)
    return [scaled, b.apply("neg", b.mul(scaled, out))]


def _share_gradient(b: Builder, g: Value, out: Value, x: Value, total: Value) -> Cotangents:
    """It grows as 1 / total, so it is zero where that leaves `g` too little room below the dtype's largest value."""
    least = 2**-10 if total.dtype is F16 else 2**-100
    return _divide_gradient(b, g, out, x, b.where(b.apply("lt", b.apply("abs", total), least), math.inf, total))


def _fold_product(b: Builder, x: Value, y: Value) -> Value | None:
    left, right = b.constant_of(x), b.constant_of(y)
    if left == 1 or right == 1:
        return b.broadcast(y if left == 1 else x, broadcast_shapes(x.shape, y.shape))
    return None if math.isfinite(left or 0) and math.isfinite(right or 0) else b.apply("mul_by_nonfinite", x, y)


def _fold_quotient(b: Builder, x: Value, y: Value) -> Value | None:
    return b.apply("div_by_nonzero", x, y) if b.constant_of(y) else None


_MUL = Function("{} * {}", lambda b, g, out, x, y: [b.mul(g, y), b.mul(g, x)], powers=PRODUCT)
_DIV = Function("{} / {}", _divide_gradient, is_costly=True, powers=QUOTIENT)
_costly = partial(Function, is_costly=True)
_partial = partial(_costly, is_partial=True)
_homogeneous = partial(Function, is_homogeneous=True)
_dividing = partial(Function, is_partial=True, operands=("dividend", "divisor"))
FUNCTIONS = {
    "add": _homogeneous("{} + {}", lambda b, g, out, x, y: [g, g], [[0, 1]], signs=(1, 1)),
    "sub": _homogeneous("{} - {}", lambda b, g, out, x, y: [g, b.apply("neg", g)], [[0, 1]], signs=(1, -1)),
    "mul": _MUL._replace(linear=[[0], [1]], fold=_fold_product),
    "mul_by_nonfinite": _MUL,
    # A pending sum does not pass a division: 1 / 0 is inf, but 1 / 0 + 0 / 0 is NaN.
    "div": _DIV._replace(is_partial=True, fold=_fold_quotient),
    "div_by_nonzero": _DIV._replace(linear=[[0]]),
    # XLA may multiply by 1 / total, which is finite only for a normal f32.
    "div_by_total": _DIV._replace(
        code="({0} / jnp.where(jnp.abs({1}) < jnp.float32(2**-126), jnp.float32(1), {1})).astype({0}.dtype)",
        gradient=_share_gradient,
    ),
    "floordiv": _dividing("{} // {}"),
    "mod": _dividing("{} % {}", lambda b, g, out, x, y: [g, b.mul(b.apply("neg", g), b.apply("floordiv", x, y))]),
    "pow": _partial("{} ** {}", _power_gradient, operands=("base", "exponent")),
    "neg": _homogeneous("-{}", lambda b, g, out, x: [b.apply("neg", g)], [[0]], signs=(-1,)),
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
    "exp": _partial("jnp.exp({})", lambda b, g, out, x: [b.mul(g, out)]),
    "log": _partial("jnp.log({})", lambda b, g, out, x: [b.apply("div", g, x)]),
    "log1p": _partial("jnp.log1p({})", lambda b, g, out, x: [b.apply("div", g, b.apply("add", x, 1))]),
    "erf": _costly("lax.erf({})", _erf_gradient),
    "softplus": _costly("jax.nn.softplus({})", lambda b, g, out, x: [b.mul(g, b.apply("sigmoid", x))]),
    "sign": Function("jnp.sign({})"),
    "round": Function("jnp.round({})"),
    "sqrt": _partial("jnp.sqrt({})", lambda b, g, out, x: [b.mul(g, b.apply("div", 0.5, out))], powers=(0.5,)),
    "rsqrt": _partial(
        "lax.rsqrt({})", lambda b, g, y, x: [b.mul(g, b.mul(b.apply("div", y, x), -0.5))], powers=(-0.5,)
    ),
    "tanh": _costly("jnp.tanh({})", lambda b, g, out, x: [b.mul(g, b.apply("sub", 1, b.mul(out, out)))]),
    "sin": _costly("jnp.sin({})", lambda b, g, out, x: [b.mul(g, b.apply("cos", x))]),
    "cos": _costly("jnp.cos({})", lambda b, g, out, x: [b.apply("neg", b.mul(g, b.apply("sin", x)))]),
    "abs": _homogeneous("jnp.abs({})", lambda b, g, out, x: [b.where(b.apply("ge", x, 0), g, b.apply("neg", g))]),
    "sigmoid": _costly("jax.nn.sigmoid({})", lambda b, g, out, x: [b.mul(g, b.mul(out, b.apply("sub", 1, out)))]),
    "relu": Function("jax.nn.relu({})", lambda b, g, out, x: [b.where(b.apply("gt", out, 0), g, 0)]),
    "gelu": Function("jax.nn.gelu({})", _gelu_gradient),
    "silu": Function("jax.nn.silu({})", _silu_gradient),
    "maximum": _homogeneous("jnp.maximum({}, {})", _extremum_gradient, choose=max),
    "minimum": _homogeneous("jnp.minimum({}, {})", _extremum_gradient, choose=min),
    "where": _homogeneous(
        "jnp.where({}, {}, {})",
        lambda b, g, out, c, x, y: [None, b.where(c, g, 0), b.where(c, 0, g)],
        [[1, 2]],
        operands=("condition", "if_true", "if_false"),
    ),
}


def _broadcast_rule(types: Types, linear: Sequence[Sequence[int]] = ()) -> Rule:
    shape = broadcast_shapes(*(t.shape for t in types))
    return Rule([aligned(t.shape, shape) for t in types], [tuple(range(len(shape)))], linear=linear)


class Elementwise(Op):
    function: str = field(repr=False)
    is_light = is_entrywise = True
    aliasing = "overwrite"

    @property
    def traits(self) -> Function:
        return FUNCTIONS[self.function]

    @property
    def operands(self) -> tuple[str, ...]:
        return self.traits.operands

    @property
    def moves(self) -> bool:
        return "condition" in self.operands

    @property
    def signs(self) -> tuple[int, ...]:
        return self.traits.signs

    @property
    def is_differentiable(self) -> bool:
        return self.traits.gradient is not None

    @property
    def powers(self) -> tuple[float, ...] | None:
        return self.traits.powers

    @property
    def is_costly(self) -> bool:
        return self.traits.is_costly

    @property
    def name(self) -> str:
        return self.function.partition("_by_")[0]

    def infer(self, types: Types) -> Types:
        dtype = types[-1].dtype
        assert all(t.dtype is dtype for t in types[self.moves :]), f"{self.function} mixes dtypes"
        shape = broadcast_shapes(*(t.shape for t in types))
        return [TensorType(BOOL if self.traits.is_test else dtype, shape)]

    def fold(self, b: Builder, inputs: Values) -> Value | None:
        return self.traits.fold(b, *inputs)

    def rule(self, types: Types) -> Rule:
        return _broadcast_rule(types, self.traits.linear)

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        results = rule(b, only(cotangents), *node.outputs, *node.inputs) if (rule := self.traits.gradient) else ()
        return [g and b.unbroadcast(g, x.shape) for g, x in zip(results, node.inputs)]

    def code(self, node: Node, args: Sequence[str]) -> str:
        return self.traits.code.format(*args)


class Cast(Op):
    dtype: DType = field(repr=False)
    is_light = is_entrywise = is_copy = takes_8_bits = True
    template = "{0}.astype({op.dtype.code})"

    def infer(self, types: Types) -> Types:
        return [types[0]._replace(dtype=self.dtype)]

    def fold(self, b: Builder, inputs: Values) -> Value | None:
        return inputs[0] if inputs[0].dtype is self.dtype else None

    def rule(self, types: Types) -> Rule:
        is_exact = types[0].dtype.is_float and self.dtype is F32
        return _broadcast_rule(types, [[0]] if is_exact else [])

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        return [b.cast(only(cotangents), node.inputs[0].dtype)]


class Random(Op):
    """A hash of integer operands, which are seeds and each entry's position. So no layout can change it."""

    normal: bool
    is_light = is_entrywise = is_costly = True

    def infer(self, types: Types) -> Types:
        return [TensorType(F32, broadcast_shapes(*(t.shape for t in types)))]

    def rule(self, types: Types) -> Rule:
        return _broadcast_rule(types)

    def code(self, node: Node, args: Sequence[str]) -> str:
        return f"{'hashed_normal' if self.normal else 'hashed_uniform'}({', '.join(args)})"
