"""Triton kernels for both passes of the dense FFN and of window attention.

Tokens are rows of C channels in FP16, and sums are FP32. WIDE is C rounded up to a power of two.
Nothing saturates: an overflow must reach the gradients, so that the step is skipped. A sum over
tokens is left in parts, one for each program, so that no result depends on the programs' order.
"""

import math

import triton
import triton.language as tl

from relume.backends.triton.kernels.arithmetic import cubic, matrix, read, scales, streamed, write
from relume.models.renderer.layout import KAPPA, LEAST_SQUARED_LENGTH, WINDOW_EXP

_KAPPA = tl.constexpr(KAPPA)
_LEAST = tl.constexpr(LEAST_SQUARED_LENGTH)
# A score's weight is 2 ** (SLOPE * clamp(score, LOW, HIGH)), but for a factor that cancels.
_EXP = WINDOW_EXP
_SLOPE = tl.constexpr(_EXP.slope / _EXP.steps)
_NATURAL_SLOPE = tl.constexpr(_EXP.slope / _EXP.steps * math.log(2))
_LOW = tl.constexpr((_EXP.low - _EXP.offset) / _EXP.slope)
_HIGH = tl.constexpr((_EXP.high - _EXP.offset) / _EXP.slope)


@triton.jit
def _cubic_slope(v):
    t = tl.clamp(v, -4.0, 4.0)
    gate = t * (_KAPPA - _KAPPA / 8 * tl.abs(t)) + 2 * _KAPPA
    return gate + t * (_KAPPA - _KAPPA / 4 * tl.abs(t))  # the gate is flat from 4 on


@triton.jit
def _skip_gradient(sums, x, dy, c, C: tl.constexpr):
    part = tl.sum(x.to(tl.float32) * dy.to(tl.float32), 0)
    tl.store(sums + tl.program_id(0).to(tl.int64) * C + c, part, c < C)


@triton.jit(do_not_specialize=["count"])
def ffn_forward(
    xs, w1, w2, skip, ys, count,
    C: tl.constexpr, WIDE: tl.constexpr, TOKENS: tl.constexpr, HIDDEN: tl.constexpr,
):  # fmt: skip
    """y = skip * x + cubic(x @ w1) @ w2"""
    tokens, c = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, WIDE)
    x = read(xs, tokens, tokens < count, c, C)
    y = x.to(tl.float32) * scales(skip, c, C)
    for first in range(0, 4 * C, HIDDEN):
        h = first + tl.arange(0, HIDDEN)
        hidden = cubic(tl.dot(x, tl.trans(matrix(w1, h, c, 4 * C, C))))
        y = tl.dot(hidden.to(tl.float16), tl.trans(matrix(w2, c, h, C, 4 * C)), y)
    write(ys, tokens, tokens < count, c, C, y.to(tl.float16))


@triton.jit(do_not_specialize=["count"])
def ffn_backward(
    xs, dys, w1, w2, skip, dxs, dskip, count,
    C: tl.constexpr, WIDE: tl.constexpr, TOKENS: tl.constexpr, HIDDEN: tl.constexpr,
):  # fmt: skip
    """The gradients of x and of the skip. The hidden units are computed again."""
    tokens, c = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, WIDE)
    x, dy = read(xs, tokens, tokens < count, c, C), read(dys, tokens, tokens < count, c, C)
    _skip_gradient(dskip, x, dy, c, C)
    dx = dy.to(tl.float32) * scales(skip, c, C)
    for first in range(0, 4 * C, HIDDEN):
        h = first + tl.arange(0, HIDDEN)
        inner = matrix(w1, h, c, 4 * C, C)  # [HIDDEN, WIDE]
        slope = _cubic_slope(tl.dot(x, tl.trans(inner)))
        dhidden = tl.dot(dy, matrix(w2, c, h, C, 4 * C)) * slope
        dx = tl.dot(dhidden.to(tl.float16), inner, dx)
    write(dxs, tokens, tokens < count, c, C, dx.to(tl.float16))


@triton.jit(do_not_specialize=["count"])
def ffn_weight_gradients(
    xs, dys, w1, w2, sums, count,
    C: tl.constexpr, WIDE: tl.constexpr, TOKENS: tl.constexpr, HIDDEN: tl.constexpr,
):  # fmt: skip
    """Fills `sums`, [part, 2, 4C, C], with the gradients of w1's transpose and of w2."""
    h, c = tl.program_id(0) * HIDDEN + tl.arange(0, HIDDEN), tl.arange(0, WIDE)
    inner, outer = matrix(w1, h, c, 4 * C, C), tl.trans(matrix(w2, c, h, C, 4 * C))
    dinner = tl.full((HIDDEN, WIDE), 0.0, tl.float32)
    douter = tl.full((HIDDEN, WIDE), 0.0, tl.float32)
    for first in range(tl.program_id(1) * TOKENS, count, tl.num_programs(1) * TOKENS):
        tokens = first + tl.arange(0, TOKENS)
        x, dy = read(xs, tokens, tokens < count, c, C), read(dys, tokens, tokens < count, c, C)
        v = tl.dot(inner, tl.trans(x))  # [HIDDEN, TOKENS]
        dinner = tl.dot((tl.dot(outer, tl.trans(dy)) * _cubic_slope(v)).to(tl.float16), x, dinner)
        douter = tl.dot(cubic(v).to(tl.float16), dy, douter)
    rows = tl.program_id(1) * (8 * C) + h
    write(sums, rows, h < 4 * C, c, C, dinner)
    write(sums, rows + 4 * C, h < 4 * C, c, C, douter)


@triton.jit(do_not_specialize=["count"])
def residual_linear(
    inputs, weights, residuals, skip, outputs, skipped, dskip, count,
    K: tl.constexpr, C: tl.constexpr, BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """output = skip * residual + input @ weights.T, with weights of [C, K].

    Backward, the residual is a gradient, and `skipped` is what the skip multiplied going forward.
    """
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    c = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = streamed(inputs, tokens, tokens < count, weights, c, K, C, STEP)
    residual = read(residuals, tokens, tokens < count, c, C)
    total += residual.to(tl.float32) * scales(skip, c, C)
    write(outputs, tokens, tokens < count, c, C, total.to(tl.float16))
    if BACKWARD:
        _skip_gradient(dskip, read(skipped, tokens, tokens < count, c, C), residual, c, C)


@triton.jit(do_not_specialize=["count"])
def linear_weight_gradient(
    xs, dys, sums, count,
    K: tl.constexpr, N: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Fills `sums`, [part, K, N], with x.T @ dy. As one GEMM in FP16 it would overflow."""
    k = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(tl.program_id(2) * TOKENS, count, tl.num_programs(2) * TOKENS):
        tokens = first + tl.arange(0, TOKENS)
        x, dy = read(xs, tokens, tokens < count, k, K), read(dys, tokens, tokens < count, n, N)
        total = tl.dot(tl.trans(x), dy, total)
    write(sums, tl.program_id(2) * K + k, k < K, n, N, total)


@triton.jit
def _window_tokens(window, height, width, dx, dy):
    """The tokens in a window's 64 slots, which run by 4x4 quadrant, and which of them exist."""
    slots = tl.arange(0, 64)
    rows, columns = (height + dy + 7) // 8, (width + dx + 7) // 8
    y = window // columns % rows * 8 - dy + slots // 32 * 4 + slots // 4 % 4
    x = window % columns * 8 - dx + slots // 16 % 2 * 4 + slots % 4
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return (window // (columns * rows) * height + y) * width + x, inside


@triton.jit
def _normalised(w):
    """Rows of length 1, and their squared lengths before."""
    w = w.to(tl.float32)
    squared = tl.sum(w * w, 1)
    return w * tl.rsqrt(tl.maximum(squared, _LEAST))[:, None], squared


@triton.jit
def _before_normalising(gradient, unit, squared):
    along = tl.where(squared >= _LEAST, tl.sum(gradient * unit, 1), 0.0)
    return (gradient - unit * along[:, None]) * tl.rsqrt(tl.maximum(squared, _LEAST))[:, None]


@triton.jit
def _shares(q, k, scale, bias):
    """Each key's share of each query's output, and where the score is within its bounds."""
    score = tl.dot(q.to(tl.float16), tl.trans(k.to(tl.float16))) * scale + bias
    bounded = tl.clamp(score, _LOW, _HIGH)
    weight = tl.exp2(bounded * _SLOPE)
    return weight * (1.0 / tl.sum(weight, 1))[:, None], score == bounded


@triton.jit(do_not_specialize=["windows", "height", "width", "dx", "dy"])
def attention_forward(qkv, head_scale, biases, outputs, windows, height, width, dx, dy,
    C: tl.constexpr,
):  # fmt: skip
    """A program keeps one head's position bias, and takes a share of the windows."""
    head, slots, d = tl.program_id(0), tl.arange(0, 64), tl.arange(0, 32)
    bias = tl.load(biases + head * 4096 + slots[:, None] * 64 + slots[None, :])
    scale, n = tl.load(head_scale + head), head * 96 + d
    for window in range(tl.program_id(1), windows, tl.num_programs(1)):
        tokens, inside = _window_tokens(window, height, width, dx, dy)
        q, _q_squared = _normalised(read(qkv, tokens, inside, n, 3 * C))
        k, _k_squared = _normalised(read(qkv, tokens, inside, n + 32, 3 * C))
        share, _free = _shares(q, k, scale, bias)
        output = tl.dot(share.to(tl.float16), read(qkv, tokens, inside, n + 64, 3 * C))
        write(outputs, tokens, inside, head * 32 + d, C, output.to(tl.float16))


@triton.jit(do_not_specialize=["windows", "height", "width", "dx", "dy"])
def attention_backward(
    qkv, head_scale, biases, doutputs, dqkv, dscales, dbiases, windows, height, width, dx, dy,
    C: tl.constexpr,
):  # fmt: skip
    """`dscales` is [part, head], and `dbiases` is [part, head, 64, 64]."""
    head, slots, d = tl.program_id(0), tl.arange(0, 64), tl.arange(0, 32)
    pairs = slots[:, None] * 64 + slots[None, :]
    bias = tl.load(biases + head * 4096 + pairs)
    scale, n = tl.load(head_scale + head), head * 96 + d
    dbias, dscale = tl.full((64, 64), 0.0, tl.float32), tl.full((64,), 0.0, tl.float32)
    for window in range(tl.program_id(1), windows, tl.num_programs(1)):
        tokens, inside = _window_tokens(window, height, width, dx, dy)
        q, q_squared = _normalised(read(qkv, tokens, inside, n, 3 * C))
        k, k_squared = _normalised(read(qkv, tokens, inside, n + 32, 3 * C))
        share, free = _shares(q, k, scale, bias)
        doutput = read(doutputs, tokens, inside, head * 32 + d, C)
        dv = tl.dot(tl.trans(share.to(tl.float16)), doutput)
        write(dqkv, tokens, inside, n + 64, 3 * C, dv.to(tl.float16))
        dshare = tl.dot(doutput, tl.trans(read(qkv, tokens, inside, n + 64, 3 * C)))
        dscore = share * (dshare - tl.sum(dshare * share, 1)[:, None]) * _NATURAL_SLOPE
        dscore = tl.where(free, dscore, 0.0)
        dbias += dscore
        dq = tl.dot(dscore.to(tl.float16), k.to(tl.float16))  # these two still lack the scale
        dk = tl.dot(tl.trans(dscore.to(tl.float16)), q.to(tl.float16))
        dscale += tl.sum(dq * q, 1)
        dq, dk = _before_normalising(dq, q, q_squared), _before_normalising(dk, k, k_squared)
        write(dqkv, tokens, inside, n, 3 * C, (dq * scale).to(tl.float16))
        write(dqkv, tokens, inside, n + 32, 3 * C, (dk * scale).to(tl.float16))
    part = tl.program_id(1) * (C // 32) + head
    tl.store(dbiases + part * 4096 + pairs, dbias)
    tl.store(dscales + part, tl.sum(dscale, 0))
