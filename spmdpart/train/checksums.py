"""Checksums of tensors, taken on the devices. Each is a sum over entries, so it is the same on every mesh."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from spmdpart.train.tensors import Tensors


def checksums(tensors: Tensors) -> dict[str, int]:
    return dict(zip(tensors, map(int, jax.device_get(_checksums(list(tensors.values()))))))


@jax.jit
def _checksums(tensors: list[jax.Array]) -> list[jax.Array]:
    return list(map(_checksum, tensors))


def _checksum(x: jax.Array) -> jax.Array:
    """A part of the stored format: the sum, modulo 2**32, of a bijection of each entry's bits and its index."""
    bits = x if x.dtype == bool else lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    index = jnp.uint32(0)
    for dim, size in enumerate(x.shape):
        index = index * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, x.shape, dim)
    word = bits.astype(jnp.uint32) + (index + 1) * np.uint32(0x9E3779B9)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        word = (word ^ (word >> 16)) * np.uint32(factor)
    return jnp.sum(word ^ (word >> 16), dtype=jnp.uint32)
