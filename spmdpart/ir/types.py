"""Element types and tensor types."""

import math
from enum import StrEnum
from typing import NamedTuple

from spmdpart.base.errors import Error

Shape = tuple[int, ...]
Scalar = bool | int | float


class _Format(NamedTuple):
    """`most_terms` can be added in the type itself.

    In f16, two can overflow on their way to zero. Each addition in bf16 can be off by 2^-9 of the total, so 32 like
    terms lose at most 3%, and a sum stalls at 256.
    """

    numpy_name: str
    itemsize: int
    is_float: bool = False
    limits: tuple[Scalar, Scalar] = -math.inf, math.inf
    most_terms: float = math.inf


class DType(StrEnum):
    F32 = "f32"
    BF16 = "bf16"
    F16 = "f16"
    I32 = "i32"
    BOOL = "bool"

    @property
    def itemsize(self) -> int:
        return _TABLE[self].itemsize

    @property
    def is_float(self) -> bool:
        return _TABLE[self].is_float

    @property
    def wide(self) -> "DType":
        """The type of at least 32 bits that holds a float exactly."""
        return F32 if self.is_float else self

    def summed_in(self, terms: int) -> "DType":
        """The narrowest type in which that many terms can be added."""
        return self.wide if terms > _TABLE[self].most_terms else self

    @property
    def numpy_name(self) -> str:
        return _TABLE[self].numpy_name

    @property
    def code(self) -> str:
        return f"jnp.{self.numpy_name}"

    @property
    def limits(self) -> tuple[Scalar, Scalar]:
        """The lowest and highest value: what `max` and `min` ignore."""
        return _TABLE[self].limits


F32, BF16, F16, I32, BOOL = DType
_TABLE = {
    F32: _Format("float32", 4, is_float=True),
    BF16: _Format("bfloat16", 2, is_float=True, most_terms=32),
    F16: _Format("float16", 2, is_float=True, most_terms=1),
    I32: _Format("int32", 4, limits=(-(2**31), 2**31 - 1)),
    BOOL: _Format("bool", 1, limits=(False, True)),
}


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
        return math.prod(self.shape) * _TABLE[self.dtype].itemsize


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
