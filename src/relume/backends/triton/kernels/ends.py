"""What comes before a block's FFN and after its projection, for a window of 8x8 tokens.

`source` is what an entry reads: lanes, a `Frame`, or the level below. The level below has half the
columns and rows, rounded up to a multiple of 4.
"""

import triton
import triton.language as tl

from relume.backends.triton.kernels.arithmetic import (
    dot,
    matrix,
    narrow,
    read,
    scales,
    streamed,
    widen,
    write,
)
from relume.backends.triton.kernels.lanes import frame_lanes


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
def adapted(
    source, width, height, key, switches, adapter, x, y, inside, columns, n,
    C: tl.constexpr, PATCH: tl.constexpr, FROM_FRAME: tl.constexpr,
):  # fmt: skip
    KIND: tl.constexpr = adapter.dtype.element_ty
    lane = tl.arange(0, 16)
    total = tl.full((64, n.shape[0]), 0.0, tl.float32)
    for pixel in range(PATCH * PATCH):
        across, down = x * PATCH + pixel % PATCH, y * PATCH + pixel // PATCH
        if FROM_FRAME:
            lanes = frame_lanes(source, width, height, key, switches, across, down, inside).to(KIND)
        else:
            pixels = down * (columns * PATCH) + across
            lanes = narrow(read(source, pixels, inside, lane, 16), KIND, False)
        total = dot(lanes, matrix(adapter, pixel * 16 + lane, n, 16 * PATCH * PATCH, C), total)
    return tl.where(inside[:, None], total, 0.0)


@triton.jit
def merged(
    level, source, weights, x, y, inside, columns, n,
    C: tl.constexpr, BELOW: tl.constexpr, ENTRY: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The skip, which `level` still holds, with the level below."""
    parents = y // 2 * _below(columns) + x // 2
    if ENTRY == "up":  # each product is made four times, which costs less than sharing it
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
    if ENTRY == "lanes" or ENTRY == "frame":
        z = adapted(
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
