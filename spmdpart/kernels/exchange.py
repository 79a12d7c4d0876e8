"""Sending each device only the rows that it needs."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from spmdpart.kernels.collectives import Ranks
from spmdpart.kernels.devices import on_cpu_hosts
from spmdpart.kernels.hosts import swap_in_pieces
from spmdpart.kernels.routing import take_rows

# From the usual rows to a buffer's capacity. Each size is one more collective to compile.
TRIMMED_SIZES = 4


def line_up(devices: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Put each token once in the line of each device among its `i32[T, K]`, in the order of the tokens.

    Returns its places as `device * T + position`, `i32[T, min(K, count)]` with -1 for none, and the lines' lengths.
    """
    tokens, choices = devices.shape
    numbers = jnp.arange(count, dtype=jnp.int32)
    is_sent = (devices[:, :, None] == numbers).any(1)
    places = jnp.where(is_sent, numbers * tokens + jnp.cumsum(is_sent, 0, dtype=jnp.int32) - 1, -1)
    if count > choices:
        is_repeat = ((devices[:, :, None] == devices[:, None, :]) & jnp.tri(choices, k=-1, dtype=bool)).any(-1)
        own = jnp.take_along_axis(places, devices, 1, mode="clip")
        places = jnp.where((devices >= 0) & (devices < count) & ~is_repeat, own, -1)
    return places, is_sent.sum(0, dtype=jnp.int32)


def send_trimmed(rows: jax.Array, most: jax.Array, usual: int, ranks: Ranks) -> Any:
    """An AllToAll of `[devices, capacity, M]`, in the least of a few sizes that holds `most` rows for each device."""
    capacity, group = rows.shape[1], ranks.arguments()
    if on_cpu_hosts():
        return swap_in_pieces(rows, most, usual, ranks)
    sizes = np.unique([-(-usual // 4), *np.linspace(usual, capacity, TRIMMED_SIZES).astype(int)])

    def send(size: int, rows: jax.Array) -> jax.Array:
        arrived = lax.all_to_all(rows[:, :size], split_axis=0, concat_axis=0, tiled=True, **group)
        return jnp.pad(arrived, [(0, 0), (0, capacity - size), (0, 0)])

    return lax.switch((sizes[:-1] < most).sum(), [partial(send, int(size)) for size in sizes], rows)


def emulate_ragged_all_to_all(
    operand: jax.Array,
    output: jax.Array,
    input_offsets: jax.Array,
    send_sizes: jax.Array,
    output_offsets: jax.Array,
    recv_sizes: jax.Array,
    **group: Any,
) -> jax.Array:
    """`lax.ragged_all_to_all` for matrices, with one slice for each device. It gathers every operand whole.

    A row arrives only if both its sender's size and its receiver's cover it, so a mistake in either shows.
    """
    told = jnp.stack([input_offsets, send_sizes, output_offsets], 1)
    sources, sent, targets = lax.all_to_all(told, split_axis=0, concat_axis=0, tiled=True, **group).T
    within = jnp.arange(len(output), dtype=jnp.int32)[:, None] - targets
    is_covered = (within >= 0) & (within < jnp.minimum(sent, recv_sizes))
    picks = jnp.where(is_covered, len(operand) * jnp.arange(len(sent), dtype=jnp.int32) + sources + within, 0)
    rows = take_rows(lax.all_gather(operand, tiled=True, **group), picks.sum(1))
    return jnp.where(is_covered.any(1, keepdims=True), rows, output)


def send_ragged(rows: jax.Array, sent: jax.Array, received: jax.Array, ranks: Ranks) -> jax.Array:
    """An AllToAll of the first `sent[device]` of `[devices, capacity, M]`. The rows that nobody sends are zeros."""
    devices, capacity, width = rows.shape
    group, table = ranks.arguments(), rows.reshape(devices * capacity, width)
    starts, targets = capacity * jnp.arange(devices, dtype=jnp.int32), jnp.full(devices, capacity * ranks.own())
    arrived: jax.Array = lax.platform_dependent(
        *(table, jnp.zeros_like(table), starts, sent, targets, received),
        cpu=partial(emulate_ragged_all_to_all, **group),
        default=partial(lax.ragged_all_to_all, **group),
    )
    return arrived.reshape(rows.shape)
