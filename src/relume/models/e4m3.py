"""E4M3, the 8-bit float of NVIDIA's weights and activations."""

import functools

import numpy as np

from relume.arrays import Array

_NAN = 0x7F
_RUN = 1 << 15
_EXPONENT, _FRACTION = np.divmod(np.arange(128), 8)
_MAGNITUDES = np.ldexp(_FRACTION + 8.0 * (_EXPONENT > 0), np.maximum(_EXPONENT, 1) - 10)
_MAGNITUDES[_NAN] = np.nan
VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES]).astype(np.float32)  # by code


def has_nan(codes: Array) -> bool:
    return bool(codes.max() == 0xFF or codes.view(np.int8).max() == _NAN)


@functools.cache
def _values_of_pairs() -> Array:
    return VALUES[np.arange(1 << 16, dtype=np.uint16).view(np.uint8)].view(np.uint64)


def widen(codes: Array) -> Array:
    """`VALUES[codes]`, four times as fast: two at a time, in runs whose indices stay in cache."""
    if codes.size % 2:
        return VALUES[codes]
    values = np.empty(codes.shape, np.float32)
    pairs, out = codes.ravel().view(np.uint16), values.ravel().view(np.uint64)
    for start in range(0, pairs.size, _RUN):
        run = slice(start, start + _RUN)
        _values_of_pairs().take(pairs[run], out=out[run], mode="wrap")  # "raise" would buffer `out`
    return values


def nearest(values: Array) -> Array:
    """The nearest E4M3 values, as float32: ties to even, saturating at 448."""
    values = np.clip(values, -448, 448).astype(np.float32)
    step = np.ldexp(np.float32(1), np.maximum(np.frexp(values)[1] - 4, -9))
    return np.round(values / step) * step


@functools.cache
def _codes_of_halves() -> Array:
    table = np.full(1 << 16, _NAN, np.uint8)
    table[VALUES.astype(np.float16).view(np.uint16)] = np.arange(256)
    return table


def codes(values: Array) -> Array:
    """The code of each value, and a NaN code for a value that E4M3 does not have."""
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16, copy=False)
    found = _codes_of_halves().take(halves.view(np.uint16))
    return found if halves is values else np.where(halves == values, found, _NAN)
