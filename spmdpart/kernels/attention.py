"""Attention and its gradient, one tile of scores at a time.

Dimensions: batch B, queries T, keys S, heads N, key heads K, G = N / K, widths D and V. A query sees the keys
`first <= s < stop` for which `mask` holds. Blocks of keys that no query of a tile can see are never visited.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import layout as xla_layout

from spmdpart.ir.kernel_sizes import ACCELERATOR_SHARED_TILE, ACCELERATOR_TILE_SIDE, CPU_SHARED_TILE, CPU_TILE_SIDE
from spmdpart.kernels.devices import on_cpu, on_gpu
from spmdpart.kernels.stacks import Entry, read_window

# In decoding, the time goes into reading the cache. A window of all heads is contiguous, so it is read faster.
FEW_QUERIES = 8
CPU_KEY_WINDOW = 2**17
LEAST_KEYS = 64


class AttentionTile(NamedTuple):
    """The sizes of a tile along B, T, K and S."""

    batch: int
    queries: int
    heads: int
    keys: int


def even_block(length: int, limit: int) -> int:
    """The smallest size that covers `length` in as few blocks as `limit` does."""
    return math.ceil(length / math.ceil(length / max(limit, 1)))


def largest_divisor(number: int, limit: int) -> int:
    return next(size for size in range(min(number, max(limit, 1)), 0, -1) if number % size == 0)


def attention_tile(q_shape: Sequence[int], key_count: int) -> AttentionTile:
    """Fill a tile with queries and keys first, since they make the matmuls large, and then with heads and batch."""
    batch, query_count, heads, group, width = q_shape
    if on_cpu() and query_count <= FEW_QUERIES:
        keys = even_block(key_count, max(CPU_KEY_WINDOW // max(heads * width, 1), LEAST_KEYS))
        return AttentionTile(
            largest_divisor(batch, CPU_KEY_WINDOW // max(heads * width * keys, 1)), query_count, heads, keys
        )
    if on_cpu():
        side, shared = CPU_TILE_SIDE, CPU_SHARED_TILE
        queries = even_block(query_count, side // group)
        keys = even_block(key_count, side if 2 * queries * group > side else 2 * side)
    else:
        side, shared = ACCELERATOR_TILE_SIDE, ACCELERATOR_SHARED_TILE
        queries = even_block(query_count, side)
        keys = even_block(key_count, side * min(8, side // queries))
    spare = shared // ((queries * group + width) * keys)
    tile_heads = largest_divisor(heads, spare)
    return AttentionTile(largest_divisor(batch, spare // tile_heads), queries, tile_heads, keys)


def tile_store(total: jax.Array, part: jax.Array, starts: Sequence[Any]) -> jax.Array:
    """Write `part` into `total` at `starts` along the leading dimensions."""
    corner = [jnp.asarray(start, jnp.int32) for start in (*starts, *[0] * (total.ndim - len(starts)))]
    return lax.dynamic_update_slice(total, part.astype(total.dtype), corner, allow_negative_indices=False)


def tile_add(total: jax.Array, part: jax.Array, starts: Sequence[Any]) -> jax.Array:
    return tile_store(total, read_window(total, starts, part.shape) + part, starts)


def heads_first(x: jax.Array) -> jax.Array:
    """`[B, T, K, ...]` to `[B, K, T, ...]`, and back."""
    return x.swapaxes(1, 2)


def as_stored(window: jax.Array) -> Any:
    """XLA's GPU back end would give a whole cache the layout that a matmul wants of one window, and transpose it."""
    row_major = xla_layout.Layout(tuple(range(window.ndim)))
    return xla_layout.with_layout_constraint(window, row_major) if on_gpu() else window


def tile_dot(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum in f32 whose operands and result all start with the dimensions B and K, which `spec` leaves out."""
    dot = partial(jnp.einsum, spec, preferred_element_type=jnp.float32)
    if left.shape[:2] == (1, 1):
        # XLA's CPU backend reads a transposed right operand in place only if there are no batch dimensions.
        return dot(left[0, 0], right[0, 0])[None, None]
    return jax.vmap(jax.vmap(dot))(left, right)


def tile_scores(queries: jax.Array, keys: jax.Array) -> Any:
    """With batch dimensions a CPU transposes the right operand, so in decoding the few queries take that place."""
    if on_cpu() and queries.shape[:2] != (1, 1) and 8 * math.prod(queries.shape[2:4]) <= keys.shape[2]:
        return jnp.moveaxis(lax.optimization_barrier(tile_dot("sd,tgd->stg", keys, queries)), 2, -1)
    return tile_dot("tgd,sd->tgs", queries, keys)


def finite(x: jax.Array) -> jax.Array:
    """`x` with zeros for NaN and inf. A hidden key has a weight of zero, but a matmul would still spread those."""
    return jnp.where(jnp.isfinite(x), x, 0)


def contained(scores: jax.Array, values: jax.Array, seen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The masked scores, and the values, such that one which is not finite spoils only the queries that see it."""
    if seen.shape[2:4] == (1, 1):  # all see the same keys, as in decoding, where a second pass over them would show
        return jnp.where(seen, scores, -jnp.inf), jnp.where(seen[:, :, 0, 0, :, None], values, 0)
    is_sound = jnp.isfinite(values).all(-1)[:, :, None, None]
    return jnp.where(seen, scores + jnp.where(is_sound, 0, jnp.nan), -jnp.inf), finite(values)


def for_query_tiles(
    body: Callable[[Any, Any, Any], Any], q_shape: Sequence[int], tile: AttentionTile, init: Any
) -> Any:
    """Fold `body(starts, fresh, carry)` over the tiles of `[B, T, K]`.

    The last tile along T is moved back to fit, and `fresh: bool[queries]` marks the queries that it does not repeat.
    """
    batch, query_count, heads = q_shape[:3]
    grid = (batch // tile.batch, heads // tile.heads, math.ceil(query_count / tile.queries))

    def run_tile(step: Any, carry: Any) -> Any:
        row, head, query = step // (grid[1] * grid[2]), step // grid[2] % grid[1], step % grid[2] * tile.queries
        start = jnp.minimum(query, query_count - tile.queries)
        return body((row * tile.batch, start, head * tile.heads), start + jnp.arange(tile.queries) >= query, carry)

    steps = math.prod(grid)
    return run_tile(0, init) if steps == 1 else lax.fori_loop(0, steps, run_tile, init)


def for_key_blocks(
    body: Callable[[Any, jax.Array, Any], Any],
    visible: tuple[jax.Array, jax.Array, jax.Array | None],
    starts: Sequence[Any],
    tile: AttentionTile,
    key_count: int,
    init: Any,
) -> Any:
    """Fold `body(key_starts, seen, carry)` over the blocks of keys that the tile at `starts` may see.

    `visible` is `(first, stop, mask)`. `key_starts` is along `[B, S, K]`, and `seen` broadcasts to `[b, k, t, G, s]`.
    """
    first, stop = (jnp.clip(read_window(bound, starts[:2], tile[:2]), 0, key_count) for bound in visible[:2])
    mask = visible[2]

    def run_block(nominal: Any, carry: Any) -> Any:
        # The last block is moved back to fit, and hides the keys that it repeats.
        start = jnp.minimum(nominal, key_count - tile.keys)
        key = start + jnp.arange(tile.keys, dtype=jnp.int32)
        seen = (key >= jnp.maximum(first, nominal)[:, None, :, None, None]) & (key < stop[:, None, :, None, None])
        if mask is not None:
            seen &= heads_first(read_window(mask, (*starts, 0, start), (*tile[:3], mask.shape[3], tile.keys)))
        return body((starts[0], start, starts[2]), seen, carry)

    if tile.keys == key_count:
        return run_block(0, init)
    if tile.queries == 1 and on_gpu():  # in decoding, a loop of unknown length would wait for the host at each block
        return lax.fori_loop(0, math.ceil(key_count / tile.keys), lambda n, x: run_block(n * tile.keys, x), init)
    lowest, highest = jnp.where(first < stop, first, key_count).min(), jnp.where(first < stop, stop, 0).max()
    blocks = (highest - lowest + tile.keys - 1) // tile.keys
    return lax.fori_loop(0, blocks, lambda step, carry: run_block(lowest + step * tile.keys, carry), init)


def by_key_head(key_heads: int, *tensors: Any) -> list[Any]:
    """Each `[B, T, N, ...]` as `[B, T, K, G, ...]`. A head dimension of 1 still broadcasts, and None stays None."""

    def grouped(x: jax.Array) -> jax.Array:
        heads = x.shape[2]
        return x.reshape(*x.shape[:2], min(key_heads, heads), max(heads // key_heads, 1), *x.shape[3:])

    return [x if x is None else grouped(x) for x in tensors]


def attention(
    q: jax.Array,
    k: jax.Array | Entry,
    v: jax.Array | Entry,
    first: jax.Array,
    stop: jax.Array,
    mask: jax.Array | None,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """`softmax(scale * q k) v` as `[B, T, N, V]`, and the log of the softmax's denominator, `f32[B, T, N]`.

    q is `[B, T, N, D]`, k `[B, S, K, D]` and v `[B, S, K, V]`. `first` and `stop` broadcast to `i32[B, T]`, and
    `mask` to `bool[B, T, N, S]`, rank for rank. A query that sees no key gives zeros and -inf. What a query does
    not see has no effect on it, even if that is NaN.
    """
    key_count, width, rows = k.shape[1], v.shape[-1], q.shape[:3]
    q, mask = by_key_head(k.shape[2], q, mask)
    results = jnp.zeros((*q.shape[:4], width), q.dtype), jnp.full(q.shape[:4], -jnp.inf, jnp.float32)
    if key_count == 0 or 0 in q.shape[:4]:
        return results[0].reshape(*rows, width), results[1].reshape(rows)
    tile = attention_tile(q.shape, key_count)
    key_sizes = (tile.batch, tile.keys, tile.heads)

    def attend(starts: Any, _: jax.Array, results: Any) -> Any:
        queries = heads_first(read_window(q, starts, tile[:3]))

        def add_keys(key_starts: Any, seen: jax.Array, carry: Any) -> Any:
            peak, mass, mixed = carry
            keys, values = (
                heads_first(as_stored(read_window(x, key_starts, key_sizes))).astype(q.dtype) for x in (k, v)
            )
            scores, values = contained(tile_scores(queries, keys) * scale, values, seen)
            new_peak = jnp.maximum(peak, scores.max(-1))
            shares, decay = jnp.exp(scores - new_peak[..., None]), jnp.exp(peak - new_peak)
            mixed = mixed * decay[..., None] + tile_dot("tgs,sv->tgv", shares.astype(values.dtype), values)
            return new_peak, mass * decay + shares.sum(-1), mixed

        # The peak starts finite, so that a query that has seen nothing yet never computes inf - inf.
        zeros = jnp.zeros(queries.shape[:4], jnp.float32)
        init = zeros + np.finfo(np.float32).min, zeros, jnp.zeros((*zeros.shape, width), jnp.float32)
        peak, mass, mixed = for_key_blocks(add_keys, (first, stop, mask), starts, tile, key_count, init)
        parts = mixed / jnp.where(mass == 0, 1, mass)[..., None], peak + jnp.log(mass)
        return tuple(tile_store(total, heads_first(part), starts) for total, part in zip(results, parts))

    out, lse = for_query_tiles(attend, q.shape, tile, results)
    return out.reshape(*rows, width), lse.reshape(rows)


def attention_grad(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    first: jax.Array,
    stop: jax.Array,
    mask: jax.Array | None,
    lse: jax.Array,
    delta: jax.Array,
    dout: jax.Array,
    scale: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of `attention` for q, k and v, which recompute the scores.

    `lse` and `delta = sum(out * dout, -1)` are `f32[B, T, N]`. A query whose `lse` is -inf contributes nothing.
    """
    key_count, shape = k.shape[1], q.shape
    if key_count == 0 or 0 in shape[:3]:
        return jnp.zeros_like(q), jnp.zeros_like(k), jnp.zeros_like(v)
    q, mask, lse, delta, dout = by_key_head(k.shape[2], q, mask, lse, delta, dout)
    tile = attention_tile(q.shape, key_count)
    key_sizes = (tile.batch, tile.keys, tile.heads)

    def attend(starts: Any, fresh: jax.Array, totals: Any) -> Any:
        queries, douts, deltas, lses = (heads_first(read_window(x, starts, tile[:3])) for x in (q, dout, delta, lse))
        active = (lses != -jnp.inf) & fresh[:, None]
        queries, douts = (jnp.where(active[..., None], x, 0) for x in (queries, douts))
        deltas, lses = jnp.where(active, deltas, 0), jnp.where(active, lses, jnp.inf)
        queries_by_width, douts_by_width = (jnp.moveaxis(x, -1, 2) for x in (queries, douts))

        def add_keys(key_starts: Any, seen: jax.Array, carry: Any) -> Any:
            dqueries, dk, dv = carry
            keys, values = (heads_first(read_window(x, key_starts, key_sizes)) for x in (k, v))
            scores = tile_dot("tgd,sd->tgs", queries, keys) * scale
            shares = jnp.where(seen, jnp.exp(scores - lses[..., None]), 0)
            dshares = tile_dot("tgv,sv->tgs", douts, values)
            dscores = jnp.where(seen, shares * (dshares - deltas[..., None]) * scale, 0).astype(q.dtype)
            dkeys = tile_dot("dtg,tgs->ds", queries_by_width, dscores)
            dvalues = tile_dot("vtg,tgs->vs", douts_by_width, shares.astype(dout.dtype))
            corner = key_starts[0], key_starts[2], 0, key_starts[1]
            return (
                dqueries + tile_dot("tgs,sd->tgd", dscores, finite(keys)),
                tile_add(dk, dkeys, corner),
                tile_add(dv, dvalues, corner),
            )

        init = jnp.zeros(queries.shape, jnp.float32), *totals[1:]
        dqueries, dk, dv = for_key_blocks(add_keys, (first, stop, mask), starts, tile, key_count, init)
        return tile_add(totals[0], heads_first(dqueries), starts), dk, dv

    # dk and dv are summed as [B, K, D, S], so that the tiles of scores are never transposed.
    totals = tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, jnp.moveaxis(k, 1, -1), jnp.moveaxis(v, 1, -1)))
    dq, dk, dv = for_query_tiles(attend, q.shape, tile, totals)
    dk, dv = (jnp.moveaxis(x, -1, 1).astype(q.dtype) for x in (dk, dv))
    return dq.astype(q.dtype).reshape(shape), dk, dv
