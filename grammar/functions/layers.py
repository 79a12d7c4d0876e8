"""Attention and convolution: the two layers that are single ops."""

import math
from collections.abc import Sequence
from functools import reduce

from spmdpart.base import Error
from spmdpart.grammar.draft import Draft, check_shape
from spmdpart.grammar.functions.indexing import as_index
from spmdpart.grammar.functions.reductions import any_
from spmdpart.grammar.functions.registry import Integers, builtin, converted
from spmdpart.grammar.functions.shapes import pairs, with_rank
from spmdpart.grammar.promotion import common_kind, convert, promote, shape_of
from spmdpart.grammar.values import Operand, Tensor, expected, is_integer, strong
from spmdpart.ir import BOOL, F32, I32, Shape, Value, ceil_div
from spmdpart.ir.ops import Attention
from spmdpart.ir.ops.attention import Causal
from spmdpart.ir.ops.conv import Conv

LONGEST_WINDOW = 2**30  # so that a position plus a window fits in i32


@builtin
def attention(
    b: Draft,
    q: Value,
    k: Value,
    v: Value,
    causal: bool = False,
    mask: Value | None = None,
    scale: Operand | None = None,
    q_offset: object = None,
    kv_lengths: object = None,
    segments: object = None,
    window: object = None,
    sinks: Value | None = None,
) -> Value:
    _check_heads(q, k, v)
    result_shape, dtype = (*q.shape[:-1], v.shape[-1]), common_kind([q, k, v]).as_float().dtype
    q = with_rank(b, b.cast(q, dtype), 4)
    # The kernel widens a quantised cache as it reads it.
    k, v = (with_rank(b, x if x.dtype.is_quantised and not mask else b.cast(x, dtype), 4) for x in (k, v))
    scores = (*q.shape[:3], k.shape[1])  # batch, queries, heads, keys
    if isinstance(scale, Tensor) and not shape_of(scale):
        q, scale = b.mul(q, convert(b, scale, dtype)), 1
    if isinstance(scale, Tensor) or not math.isfinite(scale or 0):
        raise expected("attention's scale", "one finite number", scale)

    first, stop = _limits(b, scores, causal, q_offset, kv_lengths, window)
    masks = [] if segments is None else [_same_segment(b, scores, segments)]
    if mask:
        visible = reduce(lambda x, y: b.apply("and", x, y), masks, _heads_after_queries(b, scores, mask))
        if q_offset is not None or kv_lengths is not None:
            k, v = (_finite_past(b, x, stop) for x in (k, v))
        if not sinks:
            q, first, stop, visible = _open_blind_queries(b, q, first, stop, visible, scores[3])
        masks = [visible]
    is_triangle = causal and q_offset is None and scores[1] == scores[3] > 0
    hint = Causal(scores[3], window if is_integer(window) else scores[3]) if is_triangle else None
    op = Attention(max(q.shape[3], 1) ** -0.5 if scale is None else float(scale), bool(masks), hint)
    result, logsumexp = b.add(op, q, k, v, first, stop, *masks)
    return b.reshape(_beside_sinks(b, result, logsumexp, sinks) if sinks else result, result_shape)


def _beside_sinks(b: Draft, result: Value, logsumexp: Value, sinks: Value) -> Value:
    """A sink is one more score, of a value of zeros. So the keys keep only their share of the softmax."""
    if sinks.shape != result.shape[2:3]:
        raise expected("attention's sinks", f"a score for each of the {result.shape[2]} heads", sinks)
    share = b.apply("sigmoid", b.apply("sub", logsumexp, b.cast(sinks, F32)))
    return b.cast(b.mul(b.cast(result, F32), b.reshape(share, (*share.shape, 1))), result.dtype)


def _check_heads(q: Value, k: Value, v: Value) -> None:
    if not q.rank == k.rank == v.rank or q.rank not in (3, 4):
        problem = "each needs the dimensions [batch, tokens, heads, width], with or without the batch"
    elif k.shape[:-1] != v.shape[:-1]:
        problem = "k and v can differ only in their width"
    elif q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        problem = "q and k need the same batch and width"
    elif not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        problem = "q's heads must be a multiple of k's"
    else:
        return
    raise Error(f"attention cannot take q {q.type}, k {k.type} and v {v.type}", help=problem)


def _per_sequence(b: Draft, x: object, batch: int, name: str) -> Value:
    value = as_index(b, x, f"attention's {name}")
    if value.shape not in ((), (1,), (batch,)):
        raise expected(f"attention's {name}", f"an integer, or a tensor i32[] or i32[{batch}]", x)
    return b.reshape(value, (value.type.size, 1))


def _limits(
    b: Draft, scores: Shape, causal: bool, q_offset: object, kv_lengths: object, window: object
) -> tuple[Value, Value]:
    """The first key that each query sees, and the first that it no longer does."""
    position = b.positions((1, scores[1]), 1)
    if q_offset is not None:
        position = b.apply("add", position, _per_sequence(b, q_offset, scores[0], "q_offset"))
    first, stops = b.constant(0, I32, (1, 1)), [b.apply("add", position, 1)] if causal else []
    if window is not None:
        reach = _reach(b, window)
        first = b.apply("maximum", b.apply("sub", position, reach[0]), 0)
        stops += [] if causal else [b.apply("add", b.apply("add", position, reach[1]), 1)]
    if kv_lengths is not None:
        stops.append(_per_sequence(b, kv_lengths, scores[0], "kv_lengths"))
    return first, reduce(lambda x, y: b.apply("minimum", x, y), stops or [b.constant(scores[3], I32, (1, 1))])


def _reach(b: Draft, window: object) -> Sequence[int | Value]:
    """How many keys a query sees before its own, and after it."""
    if isinstance(window, Tensor) and strong(window).type == (I32, ()):
        return [b.apply("sub", b.apply("minimum", b.apply("maximum", strong(window), 0), LONGEST_WINDOW), 1)] * 2
    sizes = converted(b, window, Integers, "attention's window")
    reach: Sequence[int] = (sizes[0] - 1,) * 2 if len(sizes) == 1 else sizes
    if len(reach) != 2 or not all(0 <= keys < LONGEST_WINDOW for keys in reach):
        raise expected("attention's window", "a positive size, or a pair [keys before, keys after]", list(sizes))
    return reach


def _same_segment(b: Draft, scores: Shape, segments: object) -> Value:
    batch, queries, _, keys = scores
    both = segments if isinstance(segments, list) and len(segments) == 2 else [segments] * 2
    of_queries, of_keys = (as_index(b, x, "attention's segments") for x in both)
    if of_queries.shape not in ((queries,), (batch, queries)) or of_keys.shape not in ((keys,), (batch, keys)):
        wanted = f"a tensor i32[{batch}, {queries}], or a list of the queries' and the keys' i32[{batch}, {keys}]"
        raise expected("attention's segments", wanted, segments)
    of_queries, of_keys = with_rank(b, of_queries, 2), with_rank(b, of_keys, 2)
    of_keys = b.reshape(of_keys, (of_keys.shape[0], 1, 1, keys))
    return b.apply("eq", b.reshape(of_queries, (*of_queries.shape, 1, 1)), of_keys)


def _heads_after_queries(b: Draft, scores: Shape, mask: Value) -> Value:
    wanted = (scores[0], scores[2], scores[1], scores[3])
    fits = mask.rank <= 4 and all(size in (1, whole) for size, whole in zip(mask.shape[::-1], wanted[::-1]))
    if mask.dtype is not BOOL or not fits:
        help = "its dimensions are [batch, heads, queries, keys]: for padding, write mask[:, none, none, :]"
        raise expected("attention's mask", f"a bool tensor that broadcasts to {list(wanted)}", mask, help)
    return b.transpose(with_rank(b, mask, 4), (0, 2, 1, 3))


def _finite_past(b: Draft, x: Value, stop: Value) -> Value:
    """Zeros for NaN and inf in the unfilled end of a cache, which a query that sees no key would average."""
    filled = b.reshape(b.reduce("max", stop, [1]), (stop.shape[0], 1, 1, 1))
    is_filled = b.apply("lt", b.positions((1, x.shape[1], 1, 1), 1), filled)
    return b.where(b.apply("or", is_filled, b.apply("lt", b.apply("abs", x), math.inf)), x, 0)


def _open_blind_queries(
    b: Draft, q: Value, first: Value, stop: Value, visible: Value, keys: int
) -> tuple[Value, Value, Value, Value]:
    """In JAX, a query that sees no key averages all the values. So does a query of zeros that sees every key."""
    is_limited = (b.constant_of(first), b.constant_of(stop)) != (0, keys)
    if is_limited:
        key = b.positions((1, 1, 1, keys), 3)
        low, high = (b.reshape(end, (*end.shape, 1, 1)) for end in (first, stop))
        visible = b.apply("and", visible, b.apply("and", b.apply("ge", key, low), b.apply("lt", key, high)))
    is_blind = b.apply("not", any_(b, visible, (3,), keepdims=True))
    if is_limited:
        has_blind_head = any_(b, is_blind, (2, 3))
        first, stop = b.where(has_blind_head, 0, first), b.where(has_blind_head, keys, stop)
    return b.where(is_blind, 0, q), first, stop, b.apply("or", visible, is_blind)


@builtin
def conv(
    b: Draft,
    x: Value,
    kernel: Value,
    stride: Integers = (1,),
    padding: object = "SAME",
    dilation: Integers = (1,),
    groups: int = 1,
) -> Value:
    space, window = x.shape[1:-1], kernel.shape[:-2]
    if x.rank < 3 or kernel.rank != x.rank or 0 in kernel.shape:
        help = "x is [batch, *space, in], and the kernel [*window, in / groups, out]"
        raise Error(f"cannot convolve {x.type} with the kernel {kernel.type}", help=help)
    if groups < 1 or x.shape[-1] != groups * kernel.shape[-2] or kernel.shape[-1] % groups:
        message = f"the kernel {kernel.type} does not fit {x.shape[-1]} channels in {groups} groups"
        raise Error(message, help="it is [*window, in / groups, out], and groups must divide out")
    stride, dilation = _per_dimension("stride", stride, len(space)), _per_dimension("dilation", dilation, len(space))
    if padding == "SAME":
        totals = [
            max((ceil_div(size, step) - 1) * step + (width - 1) * spread + 1 - size, 0)
            for size, step, width, spread in zip(space, stride, window, dilation)
        ]
        margins = [(total // 2, total - total // 2) for total in totals]
    elif isinstance(padding, str) and padding != "VALID":
        raise expected("conv's padding", '"SAME", "VALID", or a pair [before, after] for each dimension', padding)
    else:
        margins = pairs(b, 0 if padding == "VALID" else padding, len(space), "conv's padding")
    check_shape(tuple(size + sum(margin) for size, margin in zip(space, margins)))
    x, kernel = promote(b, [x, kernel])
    if x.dtype is BOOL:
        raise Error("cannot convolve bools", help="cast them to f32")
    return b.one(Conv(window, stride, tuple(margins), dilation, groups), x, kernel)


def _per_dimension(name: str, steps: Integers, count: int) -> Shape:
    if len(steps) not in (1, count) or not all(1 <= step <= I32.limits[1] for step in steps):
        raise expected(f"conv's {name}", f"a positive integer, or a list of {count}", list(steps))
    return (steps * count)[:count]
