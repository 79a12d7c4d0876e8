"""Collectives between CPU hosts, as AllToAlls in pieces.

On that transport, data can hold up its sender's word that it is ready to receive, so a large message often uses the
link one way at a time. And its own ReduceScatter sends some results twice.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from spmdpart.kernels.collectives import Ranks

HOST_PIECES = 16
LEAST_PIECE_BYTES = 2**14


def swap_in_pieces(rows: jax.Array, most: Any, usual: int, ranks: Ranks) -> Any:
    """An AllToAll of `[devices, capacity, ...]` that ends after `most` rows, which is about `usual`."""
    capacity, group = rows.shape[1], ranks.arguments()
    pieces = min(max(usual * rows[0].nbytes // (capacity * LEAST_PIECE_BYTES), 1), HOST_PIECES)
    size = math.ceil(usual / pieces)

    def swap(number: Any, arrived: jax.Array) -> jax.Array:
        piece = lax.dynamic_slice_in_dim(rows, number * size, size, 1)  # the last is moved back to fit
        piece = lax.all_to_all(piece, split_axis=0, concat_axis=0, tiled=True, **group)
        return lax.dynamic_update_slice_in_dim(arrived, piece, number * size, 1)

    return lax.fori_loop(0, (most + size - 1) // size, swap, jnp.zeros_like(rows))


def between_hosts(x: jax.Array, split: int | None, concat: int | None, ranks: Ranks) -> jax.Array:
    """An AllToAll. With no dimension to `split` it is an AllGather, and with none to `concat` a ReduceScatter."""
    count = math.prod(size for _, size in ranks.digits)
    parts = jnp.stack([x] * count if split is None else jnp.split(x, count, split))
    arrived = swap_in_pieces(parts.reshape(count, -1), parts[0].size, parts[0].size, ranks).reshape(parts.shape)
    return arrived.sum(0).astype(x.dtype) if concat is None else jnp.concatenate(list(arrived), concat)
