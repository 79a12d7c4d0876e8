"""Einsums in the form that the back end runs fastest."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from spmdpart.kernels.devices import on_cpu

# Below this many multiplications, arranging the operands costs more than it saves.
SMALL_PRODUCT = 2**18
FEW_ROWS = 128


def einsum(spec: str, x: jax.Array, y: jax.Array, dtype: Any = None, precise: bool = False) -> jax.Array:
    """`jnp.einsum` of two tensors.

    XLA's fast CPU matmul wants one dimension of each kind, and the left operand's summed one last. A weight's
    gradient has it first in both operands, so there the narrower one is transposed and goes on the left. It also
    repacks its right operand in every call, so a few rows of f32 take that place, and their weights go on the left.
    """
    lhs, rhs, out = spec.replace("->", ",").split(",")
    sizes = dict(zip(lhs + rhs, x.shape + y.shape))
    if not on_cpu() or math.prod(sizes.values()) < SMALL_PRODUCT:
        precision = "highest" if precise and x.dtype == jnp.float32 else None
        return jnp.einsum(spec, x, y, preferred_element_type=dtype, precision=precision)
    batch = [c for c in out if c in lhs and c in rhs]
    summed = [c for c in lhs if c not in out]

    def free(letters: str) -> list[str]:
        return [c for c in letters if c in out and c not in batch]

    def sums_last(letters: str) -> bool:
        """Whether the operand's innermost dimension, not counting those of size 1, is other than a free one."""
        long = [c for c in letters if sizes[c] > 1]
        return not free(letters) or long[-1:] != free("".join(long))[-1:]

    def matrices(tensor: jax.Array, letters: str, *kinds: list[str]) -> jax.Array:
        arranged = tensor.transpose([letters.index(c) for kind in kinds for c in kind])
        return arranged.reshape([math.prod(sizes[c] for c in kind) for kind in kinds])

    rows = math.prod(sizes[c] for c in free(lhs))
    has_few_rows = sums_last(lhs) and sums_last(rhs) and 1 < rows <= FEW_ROWS and 4 * x.size <= y.size
    has_few_rows &= x.dtype == jnp.float32
    is_swapped = has_few_rows or (not sums_last(lhs) and (sums_last(rhs) or y.size < x.size))
    if is_swapped:
        x, y, lhs, rhs = y, x, rhs, lhs
    left = matrices(x, lhs, batch, free(lhs), summed)
    if not sums_last(lhs):  # the barriers keep XLA from folding these transposes back into the matmul
        left = lax.optimization_barrier(left)
    # A product of bf16 is computed from operands widened to f32, unless its result is f32.
    dot = partial(jnp.einsum, preferred_element_type=jnp.float32 if x.dtype == jnp.bfloat16 else dtype)
    if sums_last(rhs) and not has_few_rows:
        product = dot("bmk,bnk->bmn", left, matrices(y, rhs, batch, free(rhs), summed))
    else:
        right = matrices(y, rhs, batch, summed, free(rhs))
        product = dot("bmk,bkn->bmn", left, lax.optimization_barrier(right) if has_few_rows else right)
    order = batch + free(lhs) + free(rhs)
    product = lax.optimization_barrier(product) if is_swapped else product
    return product.astype(dtype or x.dtype).reshape([sizes[c] for c in order]).transpose([order.index(c) for c in out])
