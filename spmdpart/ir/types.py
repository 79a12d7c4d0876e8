"""Element types and tensor types."""

import math
from enum import StrEnum
from typing import NamedTuple

from spmdpart.base.errors import Error

Shape = tuple[int, ...]
Scalar = bool | int | float
# Each addition in bf16 can be off by 2^-9 of the total, so this many like terms lose at most 3%. A sum stalls at 256.
MOST_BF16_TERMS = 32


class DType(StrEnum):
    F32 = "f32"
    BF16 = "bf16"
    F16 = "f16"
    I32 = "i32"
    BOOL = "bool"

    @property
    def itemsize(self) -> int:
        return _ITEMSIZE[self]

    @property
    def is_float(self) -> bool:
        return self not in (DType.I32, DType.BOOL)

    @property
    def wide(self) -> "DType":
        """The type of at least 32 bits that holds a float exactly."""
        return F32 if self.is_float else self

    def summed_in(self, terms: int) -> "DType":
        """The narrowest type in which that many terms can be added. In f16, two can overflow on their way to zero."""
        return self.wide if terms > (MOST_BF16_TERMS if self is BF16 else 1) else self

    @property
    def numpy_name(self) -> str:
        return _NUMPY_NAME[self]

    @property
    def code(self) -> str:
        return f"jnp.{self.numpy_name}"

    @property
    def limits(self) -> tuple[Scalar, Scalar]:
        """The lowest and highest value: what `max` and `min` ignore."""
        if self.is_float:
            return -math.inf, math.inf
        return (-(2**31), 2**31 - 1) if self is DType.I32 else (False, True)


F32, BF16, F16, I32, BOOL = DType
_ITEMSIZE = {F32: 4, BF16: 2, F16: 2, I32: 4, BOOL: 1}
_NUMPY_NAME = {F32: "float32", BF16: "bfloat16", F16: "float16", I32: "int32", BOOL: "bool"}


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * _ITEMSIZE[self.dtype]


def resized(shape: Shape, dim: int, *sizes: int) -> Shape:
    """`shape` with one dimension replaced by `sizes`, which may be none or several."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, rank - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise Error(
                    f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast",
                    notes=[f"dimension {dim - rank} has the sizes {result[dim]} and {size}"],
                    help="sizes must be equal or 1, counted from the right; x[..., none] adds a dimension",
                )
    return tuple(result)
