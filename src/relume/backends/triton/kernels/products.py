"""The products of wide and global blocks, each with its epilogue."""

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
    streamed,
    widen,
    write,
)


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
        hidden = product(group, weights.w1, own, branch * 256 + first + own, 64, 4 * C)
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
        result = narrow(product(hidden, weights.w2, own, n, 128, C), KIND, FP8)
    write(out, tokens, inside, n, C, result)
