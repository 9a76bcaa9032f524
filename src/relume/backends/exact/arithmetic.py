"""The original's roundings and sums.

A value's type says how it was rounded: float16 for a half, and uint8 for an E4M3 code. NumPy adds
and multiplies halves with one rounding, as the original does, so + and * below are exact steps.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from relume.arrays import Array
from relume.backends.exact import _exact
from relume.models import e4m3
from relume.models.renderer.layout import (
    GLOBAL_EXP,
    KAPPA,
    LEAST_SQUARED_LENGTH,
    WINDOW_EXP,
    Exponential,
)

_E4M3_HALVES = e4m3.VALUES.astype(np.float16)


def fma(a: Array | float, b: Array | float, c: Array | float) -> Array:
    return (np.multiply(a, b, dtype=np.float64) + c).astype(np.float16)


def widen(codes: Array) -> Array:
    return _E4M3_HALVES.take(codes)


def _tabulated(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """A function of one half, worked out once for all 65,536."""
    with np.errstate(all="ignore"):
        table = function(np.arange(1 << 16, dtype=np.uint16).view(np.float16))
    return lambda halves: table.take(halves.view(np.uint16))


@_tabulated
def r8(halves: Array) -> Array:
    """The nearest E4M3 code, saturating. NaN becomes +0."""
    values = e4m3.nearest(np.where(np.isnan(halves), 0, halves))
    codes = np.searchsorted(e4m3.VALUES[:127], np.abs(values)) + 128 * np.signbit(values)
    return codes.astype(np.uint8)


@_tabulated
def activation(v: Array) -> Array:
    t = v.clip(-4, 4)
    return r8(v * fma(t, fma(-KAPPA / 8, np.abs(t), KAPPA), 2 * KAPPA))


def _staircase(curve: Exponential) -> Callable[[Array], Array]:
    def weight(score: Array) -> Array:
        steps = np.rint(curve.slope * np.nan_to_num(score).astype(np.float64) + curve.offset)
        octave, step = np.divmod(steps.clip(curve.low, curve.high).astype(np.int32), curve.steps)
        return np.ldexp(1 + step / curve.steps, octave - 15).astype(np.float16)

    return _tabulated(weight)


window_exp, global_exp = _staircase(WINDOW_EXP), _staircase(GLOBAL_EXP)


def reciprocal(halves: Array) -> Array:
    return (1 / np.maximum(halves.astype(np.float32), LEAST_SQUARED_LENGTH)).astype(np.float16)


def normalised(w: Array) -> Array:
    """Vectors of 32 halves, brought to length 1. Squares that overflow make them zero."""
    squares = fma(w[..., :16], w[..., :16], w[..., 16:] * w[..., 16:])
    for n in (8, 4, 2, 1):
        squares = squares[..., :n] + squares[..., n:]
    floored = np.maximum(squares.astype(np.float32), LEAST_SQUARED_LENGTH)
    return w * (1 / np.sqrt(floored)).astype(np.float16)


def in_order(terms: Array, axis: int) -> Array:
    """The sum along an axis, from first to last. NumPy's own sum would not round each step."""
    total, *others = np.moveaxis(terms, axis, 0)
    for term in others:
        total = total + term
    return total


def sum_of_64(e: Array) -> Array:
    """[..., 64] to [...], in the order in which the original's threads hold the weights."""
    pairs = in_order(e.reshape(*e.shape[:-1], 4, 2, 8), -2)
    eights = in_order(pairs, -2)
    return in_order(in_order(eights.reshape(*e.shape[:-1], 4, 2), -2), -1)


def pool(z: Array) -> Array:
    """Means of 2x2 tokens [H, W, C], with a margin of zeros up to a multiple of 4."""
    means = ((z[::2, ::2] + z[::2, 1::2]) + (z[1::2, ::2] + z[1::2, 1::2])) * np.float16(0.25)
    return np.pad(r8(means), ((0, -means.shape[0] % 4), (0, -means.shape[1] % 4), (0, 0)))


@dataclass(frozen=True)
class TensorCore:
    """GEMMs, as one generation of GPU sums them."""

    blackwell: bool  # the RTX 50 series, and not Ada, the RTX 40
    avx2: bool

    def __call__(self, x: Array, w: Array, start: Array | None = None, parts: int = 1) -> Array:
        """start + x w, in halves. x is [..., M, K], and w is [K, N] or has x's leading axes.

        K is cut into `parts` that are summed apart and then added.
        """
        if parts > 1:
            xs, ws = np.split(x, parts, -1), np.split(w, parts, -2)
            sums = [self(xs[i], ws[i], None if i else start) for i in range(parts)]
            return in_order(np.stack(sums), 0)
        result = np.zeros((*x.shape[:-1], w.shape[-1]), np.float16)
        if start is not None:
            result[...] = start
        bits = np.uint8 if x.dtype == np.uint8 else np.uint16
        b = np.ascontiguousarray(w).view(bits).reshape(-1, *w.shape[-2:])
        a = np.ascontiguousarray(x).view(bits).reshape(len(b), -1, x.shape[-1])
        c = result.view(np.uint16).reshape(len(b), -1, w.shape[-1])
        _exact.accumulate(a, b, c, self.blackwell, self.avx2)
        if x.dtype == np.float16:  # E4M3 saturates, so only a half can be infinite or NaN
            result[~np.isfinite(x).all(-1)] = np.nan
        return result
