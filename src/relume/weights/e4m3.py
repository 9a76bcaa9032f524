"""E4M3, the 8-bit float of NVIDIA's weights and activations."""

import numpy as np

from relume.arrays import Array

_EXPONENT, _FRACTION = np.divmod(np.arange(128), 8)
_MAGNITUDES = np.ldexp(_FRACTION + 8.0 * (_EXPONENT > 0), np.maximum(_EXPONENT, 1) - 10)
_MAGNITUDES[127] = np.nan
VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES]).astype(np.float32)  # by code


def has_nan(codes: Array) -> bool:
    return bool(codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F)


def nearest(values: Array) -> Array:
    """The nearest E4M3 values, as float32: ties to even, saturating at 448."""
    values = np.clip(values, -448, 448).astype(np.float32)
    step = np.ldexp(np.float32(1), np.maximum(np.frexp(values)[1] - 4, -9))
    return np.round(values / step) * step
