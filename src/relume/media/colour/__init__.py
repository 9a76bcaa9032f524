"""Transfer functions and primaries. Linear 1 is diffuse white: 203 nits in an HDR signal."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from relume.arrays import Array

WHITE_NITS = 203  # ITU-R BT.2408
SCRGB_NITS = 80  # at 1, in the linear light that Windows composes

Primaries = tuple[float, ...]
"""CIE x and y of red, green, blue and white."""

_D65 = (0.3127, 0.3290)
BT709: Primaries = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06, *_D65)
BT2020: Primaries = (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, *_D65)
DISPLAY_P3: Primaries = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, *_D65)
ACES_AP0: Primaries = (0.7347, 0.2653, 0.0, 1.0, 0.0001, -0.0770, 0.32168, 0.33767)
ACES_AP1: Primaries = (0.713, 0.293, 0.165, 0.830, 0.128, 0.044, 0.32168, 0.33767)
_SMPTE_C: Primaries = (0.630, 0.340, 0.310, 0.595, 0.155, 0.070, *_D65)

PRIMARIES_BY_CODE: dict[int, Primaries] = {
    1: BT709,
    5: (0.64, 0.33, 0.29, 0.60, 0.15, 0.06, *_D65),
    6: _SMPTE_C,
    7: _SMPTE_C,
    9: BT2020,
    11: (*DISPLAY_P3[:6], 0.314, 0.351),
    12: DISPLAY_P3,
}
"""By their numbers in ITU-T H.273, which FFmpeg, PNG, AVIF, HEIC and JPEG XL all use."""

_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)


def _to_xyz(primaries: Primaries) -> Array:
    """The matrix to XYZ, with the white adapted to D65."""
    xy = np.reshape([*primaries, *_D65], (5, 2))
    xyz = np.column_stack([xy, 1 - xy.sum(1)])
    white, d65 = xyz[3:] / xyz[3:, 1:2]
    matrix = xyz[:3].T * np.linalg.solve(xyz[:3].T, white)
    cones = (_BRADFORD @ d65) / (_BRADFORD @ white)
    return np.linalg.solve(_BRADFORD, cones[:, None] * _BRADFORD) @ matrix


def conversion(source: Primaries, target: Primaries) -> Array:
    """The float32 matrix M for which `linear @ M` changes primaries."""
    if source == target:
        return np.eye(3, dtype=np.float32)
    return np.linalg.solve(_to_xyz(target), _to_xyz(source)).T.astype(np.float32)


@dataclass(frozen=True)
class Transfer:
    """Between a signal and linear light, both float32 [..., 3]."""

    name: str
    decode: Callable[[Array], Array]
    encode: Callable[[Array], Array]


def _srgb_decode(signal: Array) -> Array:
    curve = ((np.maximum(signal, 0) + 0.055) / 1.055) ** 2.4
    return np.where(signal <= 0.04045, signal / 12.92, curve)


def _srgb_encode(linear: Array) -> Array:
    curve = 1.055 * np.maximum(linear, 0) ** (1 / 2.4) - 0.055
    return np.where(linear <= 0.0031308, linear * 12.92, curve)


# SMPTE ST 2084
_M1, _M2, _C1, _C2, _C3 = 2610 / 16384, 2523 / 32, 107 / 128, 2413 / 128, 2392 / 128
_PQ_PEAK = 10_000 / WHITE_NITS


def _pq_decode(signal: Array) -> Array:
    root = np.clip(signal, 0, 1) ** (1 / _M2)
    return (np.maximum(root - _C1, 0) / (_C2 - _C3 * root)) ** (1 / _M1) * _PQ_PEAK


def _pq_encode(linear: Array) -> Array:
    power = np.clip(linear / _PQ_PEAK, 0, 1) ** _M1
    return ((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2


# ITU-R BT.2100, on its reference display of 1000 nits
_A, _B, _C, _SYSTEM_GAMMA = 0.17883277, 0.28466892, 0.55991073, 1.2
_HLG_PEAK = 1000 / WHITE_NITS
_LUMINANCE_2020 = np.array([[0.2627], [0.6780], [0.0593]], np.float32)


def _hlg_decode(signal: Array) -> Array:
    signal = np.clip(signal, 0, 1)
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _C) / _A) + _B) / 12)
    return scene * (scene @ _LUMINANCE_2020) ** (_SYSTEM_GAMMA - 1) * _HLG_PEAK


def _hlg_encode(linear: Array) -> Array:
    display = np.maximum(linear, 0) / _HLG_PEAK
    scene = display * np.maximum(display @ _LUMINANCE_2020, 1e-12) ** (1 / _SYSTEM_GAMMA - 1)
    upper = _A * np.log(np.maximum(12 * scene - _B, 1e-6)) + _C
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def gamma(exponent: float) -> Transfer:
    return Transfer(
        f"gamma {exponent:.2g}",
        lambda signal: np.maximum(signal, 0) ** exponent,
        lambda linear: np.maximum(linear, 0) ** (1 / exponent),
    )


LINEAR = Transfer("linear", lambda signal: signal, lambda linear: linear)
SRGB = Transfer("sRGB", _srgb_decode, _srgb_encode)
PQ = Transfer("PQ", _pq_decode, _pq_encode)
HLG = Transfer("HLG", _hlg_decode, _hlg_encode)

HDR_TRANSFERS_BY_CODE = {16: PQ, 18: HLG}
"""By their numbers in ITU-T H.273."""
