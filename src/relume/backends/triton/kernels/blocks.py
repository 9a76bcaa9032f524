"""The renderer's blocks: entry and exit steps, attention, GEMMs, and the fused window kernel."""

import triton
import triton.language as tl

from relume.backends.triton.kernels.arithmetic import (
    cubic,
    dot,
    matmul,
    matrix,
    narrow,
    read,
    scales,
    streamed,
    widen,
    write,
)
from relume.backends.triton.kernels.inputs import frame_input
from relume.models.renderer.layout import (
    GLOBAL_EXP,
    GLOBAL_QUERY_GAIN,
    LEAST_SQUARED_LENGTH,
    WINDOW_EXP,
)

# What comes before a block's FFN and after its projection, for a window of 8x8 tokens.
#
# `source` is what an entry reads: the input channels, a `Frame`, or the level below. That has half
# the columns and rows, rounded up to a multiple of 4.


@triton.jit
def window_tokens(columns, rows, dx, dy):
    """Where this program's 64 tokens are, row by row, and which of them are inside the level."""
    slots = tl.arange(0, 64)
    x = tl.program_id(0) * 8 - dx + slots % 8
    y = tl.program_id(1) * 8 - dy + slots // 8
    return x, y, (x >= 0) & (x < columns) & (y >= 0) & (y < rows)


@triton.jit
def _below(length):
    return (length // 2 + 3) // 4 * 4


@triton.jit
def patch_embedding(
    source, width, height, key, switches, adapter, x, y, inside, columns, n,
    C: tl.constexpr, PATCH: tl.constexpr, FROM_FRAME: tl.constexpr,
):  # fmt: skip
    KIND: tl.constexpr = adapter.dtype.element_ty
    channel = tl.arange(0, 16)
    total = tl.full((64, n.shape[0]), 0.0, tl.float32)
    for pixel in range(PATCH * PATCH):
        across, down = x * PATCH + pixel % PATCH, y * PATCH + pixel // PATCH
        if FROM_FRAME:
            net_input = frame_input(source, width, height, key, switches, across, down, inside).to(
                KIND
            )
        else:
            pixels = down * (columns * PATCH) + across
            net_input = narrow(read(source, pixels, inside, channel, 16), KIND, False)
        total = dot(
            net_input, matrix(adapter, pixel * 16 + channel, n, 16 * PATCH * PATCH, C), total
        )
    return tl.where(inside[:, None], total, 0.0)


@triton.jit
def merged(
    level, source, weights, x, y, inside, columns, n,
    C: tl.constexpr, BELOW: tl.constexpr, ENTRY: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The skip, which `level` still holds, with the level below."""
    parents = y // 2 * _below(columns) + x // 2
    if ENTRY == "up":  # each GEMM is made four times, which costs less than sharing it
        coarse = streamed(source, parents, inside, weights.up, n, BELOW, C, STEP)
    else:
        coarse = widen(read(source, parents, inside, n, C)) * scales(weights.up_scale, n, C)
    skip = widen(read(level, y * columns + x, inside, n, C))
    return skip * scales(weights.skip_scale, n, C) + coarse


@triton.jit
def pooled(z, inside, columns, rows, dx, dy):
    """The means of 2x2 tokens, [16, N], with their numbers in the level below and which exist.

    That level's margin gets zeros, so the launch must have windows that cover it.
    """
    z = tl.reshape(tl.where(inside[:, None], z, 0.0), (4, 2, 4, 2, z.shape[1]))
    means = tl.reshape(tl.sum(tl.sum(z, 1), 2), (16, z.shape[4])) * 0.25
    slots = tl.arange(0, 16)
    x = tl.program_id(0) * 4 - dx // 2 + slots % 4
    y = tl.program_id(1) * 4 - dy // 2 + slots // 4
    exists = (x >= 0) & (x < _below(columns)) & (y >= 0) & (y < _below(rows))
    return means, y * _below(columns) + x, exists


@triton.jit
def head_values(z, head, n, total, C: tl.constexpr, PATCH: tl.constexpr):
    """`total`, [64, 16], plus the share of the channels `n`. Only 4 * PATCH**2 values are used."""
    weights = matrix(head, n, tl.arange(0, 16), C, 4 * PATCH * PATCH)
    return dot(narrow(z, head.dtype.element_ty, False), weights, total)


@triton.jit
def write_head(out, values, x, y, inside, columns, PATCH: tl.constexpr):
    column = tl.arange(0, 16)[None, :]
    corner = (y.to(tl.int64) * (PATCH * PATCH) * columns + x * PATCH)[:, None]
    at = (corner + column // (4 * PATCH) * (columns * PATCH)) * 4 + column % (4 * PATCH)
    wanted = inside[:, None] & (column < 4 * PATCH * PATCH)
    tl.store(out + at, narrow(values, out.dtype.element_ty, False), wanted)


@triton.jit(do_not_specialize=["columns", "rows", "width", "height", "key", "switches"])
def enter(
    level, source, weights, columns, rows, width, height, key, switches,
    C: tl.constexpr, BELOW: tl.constexpr, PATCH: tl.constexpr, ENTRY: tl.constexpr,
    FP8: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The bridge, or the entry of a wide block: OUTPUTS channels of 8x8 tokens."""
    x, y, inside = window_tokens(columns, rows, 0, 0)
    n = tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS)
    if ENTRY == "input" or ENTRY == "frame":
        z = patch_embedding(
            source, width, height, key, switches, weights.adapter, x, y, inside, columns, n,
            C, PATCH, ENTRY == "frame",
        )  # fmt: skip
    else:
        z = merged(level, source, weights, x, y, inside, columns, n, C, BELOW, ENTRY, STEP)
    write(level, y * columns + x, inside, n, C, narrow(z, level.dtype.element_ty, FP8))


@triton.jit(do_not_specialize=["columns", "rows"])
def leave(
    level, attended, out, weights, columns, rows,
    C: tl.constexpr, PATCH: tl.constexpr, HEAD: tl.constexpr,
    FP8: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A wide block's projection and residual, with the pool or the head that reads it unrounded.

    The head needs every channel, so there one program takes them all in turn.
    """
    KIND: tl.constexpr = level.dtype.element_ty
    x, y, inside = window_tokens(columns, rows, 0, 0)
    tokens, values = y * columns + x, tl.full((64, 16), 0.0, tl.float32)
    for first in range(0, C if HEAD else OUTPUTS, OUTPUTS):
        n = first + tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS)
        z = streamed(attended, tokens, inside, weights.projection, n, C, C, STEP)
        z += widen(read(level, tokens, inside, n, C)) * scales(weights.attention_skip, n, C)
        if HEAD:
            values = head_values(z, weights.head, n, values, C, PATCH)
        else:
            write(level, tokens, inside, n, C, narrow(z, KIND, FP8))
            means, parents, exists = pooled(z, inside, columns, rows, 0, 0)
            write(out, parents, exists, n, C, narrow(means, KIND, FP8))
    if HEAD:
        write_head(out, values, x, y, inside, columns, PATCH)


# Cosine attention of one head, within a window or over a whole level.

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

    Queries and keys are [64, 32]. Values are [32, 64], with their GEMM's sum along the rows.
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


# The GEMMs of wide and global blocks, each with its epilogue.


@triton.jit(do_not_specialize=["count"])
def linear(
    source, weights, skip, out, count,
    K: tl.constexpr, N: tl.constexpr, EPILOGUE: tl.constexpr,
    FP8: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """out = source @ weights: as it is, activated, or added to `out` times `skip`."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    n, inside = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), tokens < count
    total = streamed(source, tokens, inside, weights, n, K, N, STEP)
    if EPILOGUE == "cubic":
        total = cubic(total)
    elif EPILOGUE == "residual":
        total += widen(read(out, tokens, inside, n, N)) * scales(skip, n, N)
    write(out, tokens, inside, n, N, narrow(total, out.dtype.element_ty, FP8))


@triton.jit
def split_branch(group, weights, branch, C: tl.constexpr, FP8: tl.constexpr):
    """From one branch's 64 channels of x @ w0, [T, 64], through its 256 hidden ones to its 64."""
    KIND: tl.constexpr = weights.w1.dtype.element_ty
    own, group = tl.arange(0, 64), narrow(group, KIND, FP8)
    total = tl.full(group.shape, 0.0, tl.float32)
    for first in range(0, 256, 64):
        hidden = matmul(group, weights.w1, own, branch * 256 + first + own, 64, 4 * C)
        w2 = matrix(weights.w2, first + own, branch * 64 + own, 256, C)
        total = dot(narrow(cubic(hidden), KIND, FP8), w2, total)
    return narrow(total, KIND, FP8)


@triton.jit(do_not_specialize=["count"])
def branches(
    level, out, weights, count,
    C: tl.constexpr, FFN: tl.constexpr, FP8: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """An expert or split FFN up to w3: one program takes 64 tokens through one branch."""
    KIND: tl.constexpr = level.dtype.element_ty
    tokens, branch = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1)
    inside = tokens < count
    if FFN == "split":
        n = branch * 64 + tl.arange(0, 64)
        group = streamed(level, tokens, inside, weights.w0, n, C, C, STEP)
        result = split_branch(group, weights, branch, C, FP8)
    else:
        n, own = branch * 32 + tl.arange(0, 32), tl.arange(0, 128)
        hidden = streamed(level, tokens, inside, weights.w1, branch * 128 + own, C, 4 * C, STEP)
        hidden = narrow(cubic(hidden), KIND, FP8)
        result = narrow(matmul(hidden, weights.w2, own, n, 128, C), KIND, FP8)
    write(out, tokens, inside, n, C, result)


# A whole narrow block in one kernel: a program takes one window from its entry to its exit.
#
# Windows do not overlap, and all of a window is read before any of it is written, so the level is
# changed in place.


@triton.jit
def _feed_forward(
    x, total, weights, n,
    C: tl.constexpr, FFN: tl.constexpr, FP8: tl.constexpr, HIDDEN: tl.constexpr,
):  # fmt: skip
    """total + FFN(x), with HIDDEN hidden channels in registers at a time."""
    KIND: tl.constexpr = x.dtype
    if FFN == "dense":
        for first in range(0, 4 * C, HIDDEN):
            own = first + tl.arange(0, HIDDEN)
            hidden = narrow(cubic(matmul(x, weights.w1, n, own, C, 4 * C)), KIND, FP8)
            total = dot(hidden, matrix(weights.w2, own, n, 4 * C, C), total)
    elif FFN == "expert":
        for expert in range(C // 32):
            outputs = expert * 32 + tl.arange(0, 32)
            branch = tl.full((64, 32), 0.0, tl.float32)
            for first in range(0, 128, HIDDEN):
                own = first + tl.arange(0, HIDDEN)
                hidden = cubic(matmul(x, weights.w1, n, expert * 128 + own, C, 4 * C))
                w2 = matrix(weights.w2, own, outputs, 128, C)
                branch = dot(narrow(hidden, KIND, FP8), w2, branch)
            total = dot(narrow(branch, KIND, FP8), matrix(weights.w3, outputs, n, C, C), total)
    else:
        for group in range(C // 64):
            outputs = group * 64 + tl.arange(0, 64)
            branch = split_branch(matmul(x, weights.w0, n, outputs, C, C), weights, group, C, FP8)
            total = dot(branch, matrix(weights.w3, outputs, n, C, C), total)
    return total


@triton.jit(do_not_specialize=["columns", "rows", "dx", "dy", "width", "height", "key", "switches"])
def window_block(
    level, source, out, weights, columns, rows, dx, dy, width, height, key, switches,
    C: tl.constexpr, TILE: tl.constexpr, BELOW: tl.constexpr, PATCH: tl.constexpr,
    ENTRY: tl.constexpr, FFN: tl.constexpr, EXIT: tl.constexpr,
    FP8: tl.constexpr, HIDDEN: tl.constexpr,
):  # fmt: skip
    """TILE is C rounded up to a power of two. `out` is the level below, or the head."""
    KIND: tl.constexpr = level.dtype.element_ty
    across, down, inside = window_tokens(columns, rows, dx, dy)
    tokens, n = down * columns + across, tl.arange(0, TILE)
    # Tokens outside the level enter as zeros, and no step before the attention changes that.
    if ENTRY == "none":
        x = read(level, tokens, inside, n, C)
        total = widen(x)
    else:
        if ENTRY == "input" or ENTRY == "frame":
            total = patch_embedding(
                source, width, height, key, switches, weights.adapter, across, down, inside,
                columns, n, C, PATCH, ENTRY == "frame",
            )  # fmt: skip
        else:
            total = merged(
                level, source, weights, across, down, inside, columns, n, C, BELOW, ENTRY, 32
            )
        x = narrow(total, KIND, FP8)
        if FP8 and C != 32:  # only the narrowest blocks keep their residuals unrounded
            total = widen(x)

    total = _feed_forward(
        x, total * scales(weights.ffn_skip, n, C), weights, n, C, FFN, FP8, HIDDEN
    )
    y = narrow(total, KIND, FP8)
    if FP8 and C != 32:
        total = widen(y)
    total *= scales(weights.attention_skip, n, C)
    for head in range(C // 32):
        own = tl.arange(0, 32)
        q = matmul(y, weights.qkv, n, head * 96 + own, C, 3 * C)
        k = matmul(y, weights.qkv, n, head * 96 + 32 + own, C, 3 * C)
        v = matmul(y, weights.qkv, n, head * 96 + 64 + own, C, 3 * C)
        projection = matrix(weights.projection, head * 32 + own, n, C, C)
        total = dot(attend(q, k, v, weights, head, FP8), projection, total)

    if EXIT == "head":
        values = head_values(total, weights.head, n, tl.full((64, 16), 0.0, tl.float32), C, PATCH)
        write_head(out, values, across, down, inside, columns, PATCH)
    else:
        write(level, tokens, inside, n, C, narrow(total, KIND, FP8))
    if EXIT == "pool" or EXIT == "down":
        means, parents, exists = pooled(total, inside, columns, rows, dx, dy)
        means = narrow(means, KIND, FP8)
        if EXIT == "pool":
            write(out, parents, exists, n, C, means)
        else:
            for first in range(0, BELOW, 64):
                outputs = first + tl.arange(0, 64)
                below = matmul(means, weights.down, n, outputs, C, BELOW)
                write(out, parents, exists, outputs, BELOW, narrow(below, KIND, FP8))
