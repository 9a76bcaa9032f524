"""Cosine attention of one head, within a window or over a whole level."""

import triton
import triton.language as tl

from relume.backends.triton.kernels.arithmetic import dot, matrix, narrow, read, write
from relume.backends.triton.kernels.ends import window_tokens
from relume.models.renderer.layout import (
    GLOBAL_EXP,
    GLOBAL_QUERY_GAIN,
    LEAST_SQUARED_LENGTH,
    WINDOW_EXP,
)

_LEAST = tl.constexpr(LEAST_SQUARED_LENGTH)
# A score's weight is 2 ** clamp(score * SLOPE + offset, -REACH, REACH). The spec's own exponents
# differ by a constant, which the division cancels; a range around zero takes one instruction less.
_WINDOW, _GLOBAL = WINDOW_EXP, GLOBAL_EXP
_SLOPE = tl.constexpr(_WINDOW.slope / _WINDOW.steps)
_REACH = tl.constexpr((_WINDOW.high - _WINDOW.low) / 2 / _WINDOW.steps)
_OFFSET = tl.constexpr((_WINDOW.offset - (_WINDOW.high + _WINDOW.low) / 2) / _WINDOW.steps)
# Global weights are rounded before the division, so their scale matters.
_GLOBAL_SLOPE = tl.constexpr(_GLOBAL.slope / _GLOBAL.steps)
_GLOBAL_OFFSET = tl.constexpr(_GLOBAL.offset / _GLOBAL.steps - 15)
_GLOBAL_LOW = tl.constexpr(_GLOBAL.low / _GLOBAL.steps - 15)
_GLOBAL_HIGH = tl.constexpr(_GLOBAL.high / _GLOBAL.steps - 15)
_GLOBAL_GAIN = tl.constexpr(GLOBAL_QUERY_GAIN)


@triton.jit
def _with_length(w, length):
    return w * (length * tl.rsqrt(tl.maximum(tl.sum(w * w, 1), _LEAST)))[:, None]


@triton.jit
def attend(q, k, v, weights, head, FP8: tl.constexpr):
    """From a window's unnormalised [64, 32] queries, keys and values to the head's output."""
    KIND: tl.constexpr = weights.qkv.dtype.element_ty
    q = narrow(_with_length(q, tl.load(weights.head_scale + head)), KIND, FP8)
    k = narrow(_with_length(k, 1.0), KIND, FP8)
    slots = tl.arange(0, 64)
    prior = tl.load(weights.prior + head * 4096 + slots[:, None] * 64 + slots[None, :])
    score = dot(q, tl.trans(k), prior.to(tl.float32))
    weight = tl.exp2(tl.clamp(score * _SLOPE + _OFFSET, -_REACH, _REACH))
    share = narrow(weight * (1.0 / tl.sum(weight, 1))[:, None], KIND, FP8)
    return narrow(dot(share, narrow(v, KIND, FP8), tl.full((64, 32), 0.0, tl.float32)), KIND, FP8)


@triton.jit
def _streamed_head(level, tokens, inside, qkv, head, C: tl.constexpr, STEP: tl.constexpr):
    n = head * 96 + tl.arange(0, 32)
    q = tl.full((tokens.shape[0], 32), 0.0, tl.float32)
    k, v = q, q
    for first in range(0, C, STEP):
        channels = first + tl.arange(0, STEP)
        y = read(level, tokens, inside, channels, C)
        q = dot(y, matrix(qkv, channels, n, C, 3 * C), q)
        k = dot(y, matrix(qkv, channels, n + 32, C, 3 * C), k)
        v = dot(y, matrix(qkv, channels, n + 64, C, 3 * C), v)
    return q, k, v


@triton.jit(do_not_specialize=["columns", "rows", "dx", "dy"])
def window_head(
    level, out, weights, columns, rows, dx, dy,
    C: tl.constexpr, FP8: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """For wide blocks: one program projects and attends for one head of one window."""
    head = tl.program_id(2)
    x, y, inside = window_tokens(columns, rows, dx, dy)
    tokens = y * columns + x
    q, k, v = _streamed_head(level, tokens, inside, weights.qkv, head, C, STEP)
    write(out, tokens, inside, head * 32 + tl.arange(0, 32), C, attend(q, k, v, weights, head, FP8))


@triton.jit(do_not_specialize=["count", "groups"])
def global_heads(
    level, heads, weights, count, groups,
    C: tl.constexpr, FP8: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Fills `heads`, [head, group of 64 tokens, 3, 2048]. Tokens past `count` give zeros.

    Queries and keys are [64, 32]. Values are [32, 64], with their product's sum along the rows.
    """
    KIND: tl.constexpr = heads.dtype.element_ty
    group, head, slots, d = tl.program_id(0), tl.program_id(1), tl.arange(0, 64), tl.arange(0, 32)
    tokens = group * 64 + slots
    q, k, v = _streamed_head(level, tokens, tokens < count, weights.qkv, head, C, STEP)
    q = _with_length(q, tl.load(weights.head_scale + head) * _GLOBAL_GAIN)
    at = heads + (head.to(tl.int64) * groups + group) * 6144
    by_token = slots[:, None] * 32 + d[None, :]
    tl.store(at + by_token, narrow(q, KIND, FP8))
    tl.store(at + 2048 + by_token, narrow(_with_length(k, 1.0), KIND, FP8))
    tl.store(at + 4096 + slots[:, None] + d[None, :] * 64, narrow(v, KIND, FP8))


@triton.jit
def _global_weight(score):
    return tl.exp2(tl.clamp(score * _GLOBAL_SLOPE + _GLOBAL_OFFSET, _GLOBAL_LOW, _GLOBAL_HIGH))


@triton.jit(do_not_specialize=["count", "groups"])
def global_attention(heads, out, count, groups, C: tl.constexpr, FP8: tl.constexpr):
    """Streams the keys past 64 queries. The weights are bounded, so no running maximum is kept."""
    KIND: tl.constexpr = heads.dtype.element_ty
    group, head, slots, d = tl.program_id(0), tl.program_id(1), tl.arange(0, 64), tl.arange(0, 32)
    at = heads + head.to(tl.int64) * groups * 6144
    q = tl.load(at + group.to(tl.int64) * 6144 + slots[:, None] * 32 + d[None, :])
    numerator = tl.full((64, 32), 0.0, tl.float32)
    total = tl.full((64,), 0.0, tl.float32)
    for _ in range(groups):
        k = tl.load(at + 2048 + slots[None, :] * 32 + d[:, None])
        v = tl.load(at + 4096 + slots[:, None] + d[None, :] * 64)
        weight = _global_weight(dot(q, k, tl.full((64, 64), 0.0, tl.float32)))
        total += tl.sum(weight, 1)
        # Hopper's FP8 sums keep too few bits for thousands of keys, so each group starts anew.
        numerator += dot(narrow(weight, KIND, FP8), v, tl.full((64, 32), 0.0, tl.float32))
        at += 6144
    total -= (groups * 64 - count) * _global_weight(tl.full((64,), 0.0, tl.float32))  # the padding
    tokens = group * 64 + slots
    output = narrow(numerator * (1.0 / total)[:, None], KIND, FP8)
    write(out, tokens, tokens < count, head * 32 + d, C, output)
