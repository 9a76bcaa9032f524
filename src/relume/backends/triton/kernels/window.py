"""A whole narrow block in one kernel: a program takes one window from its entry to its exit.

Windows do not overlap, and all of a window is read before any of it is written, so the level is
changed in place.
"""

import triton
import triton.language as tl

from relume.backends.triton.kernels.arithmetic import (
    cubic,
    dot,
    matrix,
    narrow,
    product,
    read,
    scales,
    widen,
    write,
)
from relume.backends.triton.kernels.attention import attend
from relume.backends.triton.kernels.ends import (
    adapted,
    head_values,
    merged,
    pooled,
    window_tokens,
    write_head,
)
from relume.backends.triton.kernels.products import split_branch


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
            hidden = narrow(cubic(product(x, weights.w1, n, own, C, 4 * C)), KIND, FP8)
            total = dot(hidden, matrix(weights.w2, own, n, 4 * C, C), total)
    elif FFN == "expert":
        for expert in range(C // 32):
            outputs = expert * 32 + tl.arange(0, 32)
            branch = tl.full((64, 32), 0.0, tl.float32)
            for first in range(0, 128, HIDDEN):
                own = first + tl.arange(0, HIDDEN)
                hidden = cubic(product(x, weights.w1, n, expert * 128 + own, C, 4 * C))
                w2 = matrix(weights.w2, own, outputs, 128, C)
                branch = dot(narrow(hidden, KIND, FP8), w2, branch)
            total = dot(narrow(branch, KIND, FP8), matrix(weights.w3, outputs, n, C, C), total)
    else:
        for group in range(C // 64):
            outputs = group * 64 + tl.arange(0, 64)
            branch = split_branch(product(x, weights.w0, n, outputs, C, C), weights, group, C, FP8)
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
        if ENTRY == "lanes" or ENTRY == "frame":
            total = adapted(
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
        q = product(y, weights.qkv, n, head * 96 + own, C, 3 * C)
        k = product(y, weights.qkv, n, head * 96 + 32 + own, C, 3 * C)
        v = product(y, weights.qkv, n, head * 96 + 64 + own, C, 3 * C)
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
                below = product(means, weights.down, n, outputs, C, BELOW)
                write(out, parents, exists, outputs, BELOW, narrow(below, KIND, FP8))
