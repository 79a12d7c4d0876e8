"""Collectives that `lax` does not offer in one call."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from spmdpart.ir.shifts import Parcel, Shift, rounds_of
from spmdpart.kernels.devices import on_cpu


class Ranks(NamedTuple):
    """Groups among the devices of `axes`. Members differ in `digits` of their index, each given as (stride, size)."""

    axes: tuple[str, ...]
    digits: tuple[tuple[int, int], ...]

    def of(self, index: Any) -> Any:
        """A device's rank in its group."""
        rank = 0
        for stride, size in self.digits:
            rank = rank * size + index // stride % size
        return rank

    def own(self) -> Any:
        return self.of(lax.axis_index(self.axes))

    def groups(self) -> list[list[int]]:
        ranks = self.of(np.arange(lax.axis_size(self.axes)))
        members = np.argsort(ranks, kind="stable").reshape(math.prod(size for _, size in self.digits), -1)
        return [list(map(int, group)) for group in members.T]

    def arguments(self) -> dict[str, Any]:
        return {"axis_name": self.axes, "axis_index_groups": self.groups()}

    def send(self, x: jax.Array, pairs: Sequence[tuple[int, int]]) -> Any:
        return lax.ppermute(x, self.axes, [(group[a], group[b]) for group in self.groups() for a, b in pairs])


def reorder(x: jax.Array, source: Ranks, target: Ranks) -> Any:
    pairs = [pair for senders, receivers in zip(source.groups(), target.groups()) for pair in zip(senders, receivers)]
    return lax.ppermute(x, source.axes, pairs)


def rotate(x: jax.Array, ranks: Ranks, by: int, wrap: bool) -> Any:
    size = len(ranks.groups()[0])
    return ranks.send(x, [(rank, (rank + by) % size) for rank in range(size) if wrap or 0 <= rank + by < size])


def fence(x: jax.Array, awaited: jax.Array) -> jax.Array:
    """`x`, once `awaited` is there. A CPU's threads ignore a barrier, so it serves only to hide a constant."""
    if not (on_cpu() and awaited.size):
        return x
    is_unchanged = (awaited.ravel()[0] != 0) | lax.optimization_barrier(jnp.array(True))
    return jnp.where(is_unchanged, x, jnp.zeros((), x.dtype))


def float_extreme(collective: Callable[..., Any], x: jax.Array, axes: Any) -> jax.Array:
    """`lax.pmax` or `lax.pmin` in which NaN wins, as it does on one device. It compares the floats' bits."""
    bits = np.iinfo(f"int{8 * x.dtype.itemsize}")

    def in_order(word: jax.Array) -> jax.Array:
        return jnp.where(word < 0, word ^ bits.max, word)

    key = jnp.where(jnp.isnan(x), bits.max if collective is lax.pmax else bits.min, in_order(x.view(bits.dtype)))
    return in_order(collective(key, axes)).view(x.dtype)


def realign(operands: Sequence[jax.Array], dim: int, ranks: Ranks, shift: Shift) -> jax.Array:
    """This device's stretch of the result that `shift` describes, with zeros where no piece lands."""
    held, me = jnp.concatenate(operands, dim), ranks.own()
    arrived, wanted = [held], jnp.arange(shift.width, dtype=jnp.int32)
    picks = jnp.full(shift.width, -1, jnp.int32)  # where each entry stands in `arrived`, laid end to end

    def mine(parcels: Sequence[Parcel], role: str) -> Parcel:
        table = np.tile(np.array(Parcel(0, 0, 0, 1, 0, 1, 0), np.int32), (shift.devices, 1))
        table[[getattr(parcel, role) for parcel in parcels]] = parcels
        return Parcel(*jnp.asarray(table)[me])

    for parcels in rounds_of(shift):
        got = mine(parcels, "receiver")
        term, remainder = jnp.divmod(wanted - got.start, got.step)
        if parcels[0].sender == parcels[0].receiver:
            position = got.source + term * got.source_step
        else:
            sent = mine(parcels, "sender")
            entries = sent.source + sent.source_step * jnp.arange(parcels[0].length, dtype=jnp.int32)
            position = sum(part.shape[dim] for part in arrived) + term
            arrived.append(ranks.send(jnp.take(held, entries, dim, mode="clip"), [parcel[:2] for parcel in parcels]))
        picks = jnp.where((remainder == 0) & (term >= 0) & (term < got.length), position, picks)
    result = jnp.take(jnp.concatenate(arrived, dim), picks, dim, mode="clip")
    return jnp.where(lax.broadcast_in_dim(picks >= 0, result.shape, (dim,)), result, jnp.zeros((), result.dtype))
