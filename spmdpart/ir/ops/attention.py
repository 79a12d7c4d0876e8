"""Attention as one op, so that its scores are never stored.

The operands are q [B, T, N, D], k [B, S, K, D], v [B, S, K, V], then `first` and `stop` (i32[B, T]), and maybe
`mask` (bool[B, T, N, S]); those three broadcast. A query sees the keys first <= s < stop that the mask allows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from spmdpart.ir.graph import Node, Value
from spmdpart.ir.kernel_sizes import ACCELERATOR_SHARED_TILE, CPU_TILE_SIDE, KEY_BITS, LANES, PANEL
from spmdpart.ir.op import Backend, Cotangents, Dims, Factor, Op, Rule, Types, Values
from spmdpart.ir.ops.collectives import AllGather, AllReduce
from spmdpart.ir.ops.indexing import Gather, ScatterAdd, along
from spmdpart.ir.types import BF16, F16, F32, DType, TensorType

if TYPE_CHECKING:
    from spmdpart.ir import Builder, Tiles

ROWS: Dims = ("batch", "query", "head")
QUERIES: Dims = (*ROWS, None)
KEYS: Dims = ("batch", "key", "head", None)
ALL_KEY_HEADS: Dims = ("batch", "key", None, None)  # for more devices than key heads
LEAST_PEAK = -1e38  # finite, so that a query that sees no key never computes inf - inf


class Causal(NamedTuple):
    """Each of `length` queries sees its own key and those before it, `reach` at most. Only costs depend on it."""

    length: int
    reach: int

    def share(self, queries: int, spare: int = 0) -> float:
        """Of the scores of the last `queries`, if each also visits `spare` keys that it cannot see."""
        growing = range(self.length - queries, min(self.reach, self.length))
        seen = len(growing) * (growing.start + growing.stop) / 2 + (queries - len(growing)) * self.reach
        return min((seen / max(queries, 1) + spare) / self.length, 1)


class Attending(Op):
    scale: float
    has_mask: bool = field(repr=False)
    causal: Causal | None = field(default=None, repr=False)
    visited: float = field(default=1, repr=False)  # the share of the scores that the busiest device's kernel makes
    depth: int = field(default=1, repr=False)
    backend: Backend = field(default="cpu", repr=False)
    staged: int = field(default=0, repr=False)
    residuals: ClassVar[tuple[str, ...]] = ()
    score_copies: ClassVar[int] = 3  # that the kernel holds of each tile

    @property
    def operands(self) -> tuple[str, ...]:
        return "q", "k", "v", "first", "stop", *["mask"] * self.has_mask, *self.residuals

    def on(self, backend: Backend, types: Types) -> Op:
        """A fused kernel keeps its scores on the chip, but wants copies of some tensors with the heads first."""
        causal, (queries, keys) = self.causal, (type.shape[1] for type in types[:2])
        visited = causal.share(queries, LANES) if causal and causal.length == keys else 1  # it skips only whole tiles
        op = replace(self, visited=visited, depth=max(types[0].shape[3], 1))
        if self.has_mask or not _is_fusible(backend, *types[:3]):
            staged = round(self.score_bytes(types) * visited)
            return replace(op, backend="cpu" if backend == "cpu" else "xla", staged=staged)
        queries, keys = types[0].bytes, types[1].bytes + types[2].bytes
        is_forward, transposes_keys = not self.residuals, backend == "tpu"
        staged = 2 * queries + keys * transposes_keys if is_forward else 3 * queries + keys * (1 + transposes_keys)
        return replace(op, backend=backend, staged=staged)

    def occupancy(self, flops: float, entries: float, half_rate_size: float) -> float:
        """Each of its matmuls has the heads' width as one size."""
        return flops * self.visited * (1 + half_rate_size / self.depth)

    def score_bytes(self, types: Types, most: float = math.inf) -> int:
        return int(min(math.prod(types[0].shape[:3]) * types[1].shape[1], most)) * F32.itemsize * self.score_copies

    @property
    def is_fused(self) -> bool:
        return self.backend in ("hopper", "tpu")

    def scratch(self, types: Types) -> int:
        tile = CPU_TILE_SIDE**2 if self.backend == "cpu" else ACCELERATOR_SHARED_TILE
        return self.staged if self.is_fused else self.score_bytes(types, tile)

    def operand_factors(self, types: Types, keys: Dims) -> list[Dims]:
        sizes = (*types[0].shape[:3], types[1].shape[1])
        masks = [type for name, type in self.named(types).items() if name in ("first", "stop", "mask")]
        limits = [tuple(f if n == size else None for f, n, size in zip((*ROWS, "key"), t.shape, sizes)) for t in masks]
        return [QUERIES, keys, keys, *limits]

    def accepts(self, types: Types, rule: Rule, shards: dict[Factor, int]) -> bool:
        heads, key_heads = types[0].shape[2], types[1].shape[2]
        is_aligned = heads == key_heads or key_heads % shards.get("head", 1) == 0
        return is_aligned == (rule.inputs[1] == KEYS)

    def code(self, node: Node, args: Sequence[str]) -> str:
        given = {"mask": "None", **self.named(args)}
        plain = ", ".join(given[name] for name in replace(self, has_mask=True).operands)
        fused = f"{self.backend}_{self.name}({', '.join(args)}, {self.scale!r}) if on_{self.backend}() else "
        return f"{fused * self.is_fused}{self.name}({plain}, {self.scale!r})"

    def products(self, types: Types) -> tuple[int, int]:
        """The work of one matmul at the keys' width, and of one at the values'."""
        pairs = 2 * types[0].size * types[1].shape[1] // max(types[0].shape[3], 1)
        return pairs * types[0].shape[3], pairs * types[2].shape[3]

    def local_operands(self, b: Builder, tiles: Tiles, padded: Sequence[Factor]) -> tuple[list[Value], Value | None]:
        """The operands with zeros along `padded`, and this device's key heads, if it had to pick them out."""
        q, k, v, first, stop, *rest = (tiles.masked(operand, 0, padded) for operand in range(len(tiles.values)))
        heads, keys, key_heads = tiles.inputs[0].type.shape[2], *tiles.inputs[1].type.shape[1:3]
        if tiles.group("key"):
            first, stop = (tiles.to_local(end, "key", k.shape[1]) for end in (first, b.apply("minimum", stop, keys)))
        picked = None
        if tiles.rule.inputs[1] == ALL_KEY_HEADS and (group := tiles.group("head")):
            sharing, tile = heads // key_heads, q.shape[2]
            own = b.positions((1, 1, tile if sharing % tile else 1, 1), 2)
            picked = b.apply("floordiv", b.apply("add", own, b.tile_start(group, tile)), sharing)
            k, v = (b.one(Gather(along(4, 2)), x, picked) for x in (k, v))
        return [q, k, v, first, stop, *rest], picked


class Attention(Attending):
    """-> the result [B, T, N, V], and the scores' logsumexp f32[B, T, N]. Seeing no key gives 0 and -inf."""

    windowed = "k", "v"
    takes_8_bits = True  # in k and v

    def infer(self, types: Types) -> Types:
        rows = types[0].shape[:3]
        return [TensorType(types[0].dtype, (*rows, types[2].shape[3])), TensorType(F32, rows)]

    def rules(self, types: Types) -> Sequence[Rule]:
        results = [QUERIES, ROWS]
        return [Rule(self.operand_factors(types, keys), results, across=["key"]) for keys in (KEYS, ALL_KEY_HEADS)]

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        """With the keys split, each device's result is weighted by its share of the softmax, and the sum is pending."""
        result, own = b.add(self, *self.local_operands(b, tiles, ["key"])[0])
        if not (group := tiles.group("key")):
            return [result, own]
        if tiles.inputs[0].type.shape[1] == 1:  # in decoding only latency counts, so one gather beats two AllReduces
            others = b.one(AllGather(group, 1), own)
            peak = b.apply("maximum", b.reshape(b.reduce("max", others, [1]), own.shape), LEAST_PEAK)
            total = b.reshape(b.sum(b.apply("exp", b.apply("sub", others, peak)), [1]), own.shape)
        else:
            peak = b.apply("maximum", b.one(AllReduce(group, "max"), own), LEAST_PEAK)
            total = b.one(AllReduce(group), b.apply("exp", b.apply("sub", own, peak)))
        result, logsumexp = merged(b, [(result, own)], peak, result.dtype, total)
        return [result, b.as_pending(logsumexp, group)]

    def widened(self, b: Builder, operands: Values) -> tuple[Op, Values]:
        """A share of a weighted mean cannot overflow."""
        return self, operands

    def gradient(self, b: Builder, node: Node, cotangents: Cotangents) -> Cotangents:
        (result, logsumexp), (g, g_logsumexp) = node.outputs, cotangents
        g = g or b.zeros_like(result)
        delta = b.sum(b.mul(b.cast(g, F32), b.cast(result, F32)), [3])
        delta = b.apply("sub", delta, g_logsumexp) if g_logsumexp else delta
        q, k, v, *limits = node.inputs
        operands = q, b.cast(k, q.dtype), b.cast(v, q.dtype), *limits, logsumexp, delta, g
        return b.add(AttentionGrad(self.scale, self.has_mask, self.causal), *operands)

    def flops(self, types: Types) -> int:
        return sum(self.products(types))


class AttentionGrad(Attending):
    """The cotangents of q, k and v. `delta` is sum(result * cotangent)."""

    residuals = "logsumexp", "delta", "cotangent"
    score_copies = 4

    def infer(self, types: Types) -> Types:
        return types[:3]

    def rules(self, types: Types) -> Sequence[Rule]:
        return [
            Rule([*self.operand_factors(types, keys), ROWS, ROWS, QUERIES], [QUERIES, keys, keys])
            for keys in (KEYS, ALL_KEY_HEADS)
        ]

    def partition(self, b: Builder, tiles: Tiles) -> Values:
        operands, picked = self.local_operands(b, tiles, ["query", "key", "head"])
        dq, *dkv = b.add(self, *operands)
        if picked:
            dkv = [b.one(ScatterAdd(along(4, 2), x.shape), g, picked) for x, g in zip(tiles.values[1:3], dkv)]
        return [dq, *dkv]

    def flops(self, types: Types) -> int:
        scores, values = self.products(types)
        return 3 * scores + 2 * values + (scores + values) * self.is_fused  # two kernels, which each make the scores


def _is_fusible(backend: Backend, q: TensorType, k: TensorType, v: TensorType) -> bool:
    queries, keys, widths = q.shape[1], k.shape[1], (k.shape[3], v.shape[3])
    if not (q.size and k.size and v.size and q.dtype is k.dtype is v.dtype):
        return False
    if backend == "hopper":  # with wider heads, the gradient's sums do not fit in registers
        return q.dtype in (BF16, F16) and keys % PANEL == 0 and {*widths} <= {PANEL, 2 * PANEL}
    is_aligned = queries % LANES == keys % LANES == 0 and {*widths} <= {LANES // 2 * n for n in range(1, 5)}
    return backend == "tpu" and q.dtype in (BF16, F32) and is_aligned and keys < 2**KEY_BITS


def merged(b: Builder, parts: Sequence[Values], peak: Value, dtype: DType, total: Value | None = None) -> Values:
    """Attention over several sets of keys, from each one's result and logsumexp. `peak` is the largest logsumexp.

    If other devices have further sets, `total` is the sum of exp(logsumexp - peak) over all, and the result is a term.
    """
    peak, add = b.apply("maximum", peak, LEAST_PEAK), partial(b.apply, "add")
    masses = [b.apply("exp", b.apply("sub", logsumexp, peak)) for _, logsumexp in parts]
    total = total or reduce(add, masses)
    shares = [b.reshape(b.apply("div", mass, b.apply("maximum", total, 1)), (*mass.shape, 1)) for mass in masses]
    terms = [b.mul(b.cast(result, dtype), b.cast(share, dtype)) for (result, _), share in zip(parts, shares)]
    return [reduce(add, terms), add(peak, b.apply("log", total))]
