"""Roundings, GEMMs and the activation."""

import triton
import triton.language as tl

from relume.models.renderer.layout import KAPPA

_KAPPA = tl.constexpr(KAPPA)


@triton.jit
def nearest_e4m3(x):
    """Without FP8 hardware. Adding 1.5 * 2**20 times x's own power of two rounds the rest off."""
    x = tl.clamp(x, -448.0, 448.0)
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, 0x3C800000)  # from 2**-6 up
    big = (exponent + 0x0A400000).to(tl.float32, bitcast=True)
    return (x + big) - big


@triton.jit
def narrow(x, KIND: tl.constexpr, FP8: tl.constexpr):
    """From FP32 to an operand of the type KIND. It saturates, so that no sum meets infinity."""
    if tl.float8e4nv == KIND:
        operand = x.to(KIND)
    elif tl.float8e4b8 == KIND:  # CDNA 3 reads each E4M3 code as half its value
        operand = (tl.clamp(x, -448.0, 448.0) * 0.5).to(KIND)
    elif FP8:
        operand = nearest_e4m3(x).to(KIND)
    elif tl.float16 == KIND:
        operand = tl.clamp(x, -65504.0, 65504.0).to(KIND)
    else:
        operand = x
    return operand


@triton.jit
def widen(operand):
    x = operand.to(tl.float32)
    if operand.dtype == tl.float8e4b8:
        x *= 2.0
    return x


@triton.jit
def dot(a, b, total):
    """total + a @ b"""
    if a.dtype == tl.float8e4b8:
        total = tl.dot(a, b, total * 0.25) * 4.0
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def matrix(weights, k, n, K: tl.constexpr, N: tl.constexpr):
    """The rows `k` and columns `n` of a [K, N] matrix, with zeros beyond it."""
    at = weights + n[None, :] * K + k[:, None]
    if tl.constexpr(K) % k.shape[0] == 0 and tl.constexpr(N) % n.shape[0] == 0:
        tile = tl.load(at)
    else:
        tile = tl.load(at, (k[:, None] < K) & (n[None, :] < N), 0.0)
    return tile


@triton.jit
def matmul(a, weights, k, n, K: tl.constexpr, N: tl.constexpr):
    """a @ weights[k, n]"""
    total = tl.full((a.shape[0], n.shape[0]), 0.0, tl.float32)
    return dot(a, matrix(weights, k, n, K, N), total)


@triton.jit
def scales(values, n, C: tl.constexpr):
    """[1, N] of a parameter that has one value for each channel."""
    return tl.load(values + n, n < C, 0.0)[None, :]


@triton.jit
def read(level, tokens, inside, n, C: tl.constexpr):
    """[T, N] operands: the channels `n` of some tokens, with zeros for those not `inside`."""
    wanted = inside[:, None]
    if tl.constexpr(C) % n.shape[0] != 0:
        wanted = wanted & (n[None, :] < C)
    return tl.load(level + tokens.to(tl.int64)[:, None] * C + n[None, :], wanted, 0.0)


@triton.jit
def write(level, tokens, inside, n, C: tl.constexpr, operands):
    wanted = inside[:, None]
    if tl.constexpr(C) % n.shape[0] != 0:
        wanted = wanted & (n[None, :] < C)
    tl.store(level + tokens.to(tl.int64)[:, None] * C + n[None, :], operands, wanted)


@triton.jit
def streamed(
    level, tokens, inside, weights, n, K: tl.constexpr, N: tl.constexpr, STEP: tl.constexpr
):
    """level[tokens] @ weights[:, n], with STEP channels in registers at a time."""
    total = tl.full((tokens.shape[0], n.shape[0]), 0.0, tl.float32)
    for first in range(0, K, STEP):
        k = first + tl.arange(0, STEP)
        total = dot(read(level, tokens, inside, k, K), matrix(weights, k, n, K, N), total)
    return total


@triton.jit
def cubic(v):
    t = tl.clamp(v, -4.0, 4.0)
    return v * (t * (_KAPPA - _KAPPA / 8 * tl.abs(t)) + 2 * _KAPPA)
