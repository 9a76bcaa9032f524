"""What a file says that its numbers mean."""

import functools
import struct
from dataclasses import dataclass, replace

import numpy as np

from relume.arrays import Array
from relume.media import colour

BOUNDED_LINEAR = colour.gamma(1)  # in integers, which end at white and so are not HDR
_TRANSFERS_BY_CODE = {
    4: colour.gamma(2.2),
    5: colour.gamma(2.8),
    8: BOUNDED_LINEAR,
    17: colour.gamma(2.6),
    **colour.HDR_TRANSFERS_BY_CODE,
}
_LINEAR_CODE, _SRGB_CODE = 8, 13
_D50 = (0.3457, 0.3585)
_SAMPLES = np.linspace(0, 1, 1024, dtype=np.float32)
_PROFILE_HEADER = 128


@dataclass(frozen=True)
class ColourSpace:
    transfer: colour.Transfer = colour.SRGB
    primaries: colour.Primaries = colour.BT709
    icc: bytes | None = None  # the file's own profile
    codes: tuple[int, int] | None = None  # the file's H.273 primaries and transfer
    stops: float | None = None  # for linear light whose brightness is absolute: its exposure

    @property
    def is_srgb(self) -> bool:
        return self.transfer is colour.SRGB and self.primaries == colour.BT709

    @property
    def is_linear(self) -> bool:
        return self.transfer is colour.LINEAR

    @property
    def is_hdr(self) -> bool:
        return self.is_linear or self.transfer in (colour.PQ, colour.HLG)


def plain(pixels: Array) -> ColourSpace:
    """For a file that says nothing: floats are linear, and integers sRGB."""
    return ColourSpace(colour.LINEAR if pixels.dtype.kind == "f" else colour.SRGB)


def from_codes(primaries: int, transfer: int, *, floats: bool = False) -> ColourSpace:
    curve = _TRANSFERS_BY_CODE.get(transfer, colour.SRGB)
    return ColourSpace(
        colour.LINEAR if floats and transfer == _LINEAR_CODE else curve,
        colour.PRIMARIES_BY_CODE.get(primaries, colour.BT709),
        codes=(primaries, transfer),
    )


def known_primaries(primaries: colour.Primaries) -> colour.Primaries:
    """The standard primaries that these are a rounding of, if any. Raises ValueError for junk."""
    with np.errstate(all="ignore"):
        matrix = colour.conversion(primaries, colour.BT709)
    if not np.isfinite(matrix).all() or np.linalg.cond(matrix) > 1e3:
        raise ValueError("its primaries are not three different colours")
    for known in colour.PRIMARIES_BY_CODE.values():
        if np.allclose(matrix, colour.conversion(known, colour.BT709), atol=0.004):
            return known
    return primaries


def _codes_in(profile: bytes) -> tuple[int, int] | None:
    (tags,) = struct.unpack_from(">I", profile, _PROFILE_HEADER)
    for index in range(tags):
        name, start = struct.unpack_from(">4sI", profile, _PROFILE_HEADER + 4 + 12 * index)
        if name == b"cicp":
            return profile[start + 8], profile[start + 9]
    return None


def is_grey_profile(profile: bytes) -> bool:
    return profile[16:20] == b"GRAY"


def _measured(profile: bytes) -> tuple[Array, colour.Primaries]:
    """The curve and primaries that LittleCMS finds, for a profile of any kind.

    They describe a matrix profile exactly. They only approximate one made of tables, which does
    no harm, since nothing but the edit passes through them on its way back.
    """
    import imagecodecs

    grey = is_grey_profile(profile)
    ramp = _SAMPLES[None] if grey else np.vstack([np.tile(_SAMPLES, (3, 1)).T, np.eye(3)])[None]
    xyz = imagecodecs.cms_transform(
        np.ascontiguousarray(ramp, np.float32),
        profile,
        imagecodecs.cms_profile("xyz"),
        colorspace="gray" if grey else "rgb",
        outcolorspace="xyz",
        outdtype=np.float32,
        intent=imagecodecs.CMS.INTENT.RELATIVE_COLORIMETRIC,
    )[0]
    light = np.maximum.accumulate(xyz[: len(_SAMPLES), 1])
    if not light[-1] > light[0]:
        raise ValueError("its white is no brighter than its black")
    curve = (light - light[0]) / (light[-1] - light[0])
    if grey:
        return curve, colour.BT709
    xy = xyz[-3:, :2] / xyz[-3:].sum(1, keepdims=True)
    return curve, known_primaries((*map(float, xy.flat), *_D50))


def _looked_up(table: Array, values: Array) -> Array:
    """As `np.interp` over 0..1, which would search for what even steps let us compute."""
    places = values.clip(0, 1) * np.float32(len(table) - 1)
    below = np.floor(places)
    index = below.astype(np.intp)
    steps = np.diff(table, append=table[-1])
    return table.take(index, mode="clip") + steps.take(index, mode="clip") * (places - below)


def _tabled(curve: Array) -> colour.Transfer:
    # Under a gamma the curve is nearly straight, so interpolation is accurate in the shadows.
    bent = curve ** (1 / 2.2)
    inverse = np.interp(_SAMPLES, bent, _SAMPLES).astype(np.float32)
    return colour.Transfer(
        "a profile's curve",
        lambda signal: _looked_up(bent, signal) ** 2.2,
        lambda light: _looked_up(inverse, np.maximum(light, 0) ** (1 / 2.2)),
    )


@functools.lru_cache(maxsize=8)
def from_profile(profile: bytes, *, floats: bool = False) -> ColourSpace:
    """Raises ValueError if the ICC profile cannot be used."""
    try:
        codes = _codes_in(profile)
        if codes and codes[1] in colour.HDR_TRANSFERS_BY_CODE:
            return replace(from_codes(*codes), icc=profile)
        with np.errstate(all="ignore"):
            curve, primaries = _measured(profile)
    except (RuntimeError, IndexError, struct.error) as error:
        raise ValueError(str(error)) from error
    if np.allclose(curve, _SAMPLES, atol=0.002):
        transfer = colour.LINEAR if floats else BOUNDED_LINEAR
    elif np.allclose(colour.SRGB.encode(curve), _SAMPLES, atol=0.002):
        transfer = colour.SRGB
    else:
        transfer = _tabled(curve)
    return ColourSpace(transfer, primaries, icc=profile)


def profile_for(space: ColourSpace) -> bytes:
    """An RGB profile for a space that is SDR or linear."""
    import imagecodecs

    curve = space.transfer.decode(_SAMPLES[:, None])[:, 0]
    red, green, blue, white = ((*space.primaries[i : i + 2], 1.0) for i in range(0, 8, 2))
    table = np.round(np.clip(curve, 0, 1) * 65535).astype(np.uint16)
    return imagecodecs.cms_profile(
        "rgb",
        whitepoint=white,
        primaries=(*red, *green, *blue),
        **({"gamma": 1.0} if space.is_linear else {"transferfunction": table}),
    )


def codes_for(space: ColourSpace) -> tuple[int, int] | None:
    """H.273's numbers for a space, if it has any."""
    transfers = {colour.SRGB: _SRGB_CODE, colour.LINEAR: _LINEAR_CODE, colour.PQ: 16}
    primaries = {value: code for code, value in colour.PRIMARIES_BY_CODE.items()}
    if space.codes or space.transfer not in transfers or space.primaries not in primaries:
        return space.codes
    return primaries[space.primaries], transfers[space.transfer]


def from_cmyk(inks: Array, profile: bytes | None) -> Array:
    """sRGB [H, W, 3] of the type of `inks` [H, W, 4], in which 0 is bare paper."""
    if not profile:
        full = np.iinfo(inks.dtype).max
        light = (full - inks).astype(np.uint32)
        return ((light[..., :3] * light[..., 3:] + full // 2) // full).astype(inks.dtype)
    import imagecodecs

    try:
        return imagecodecs.cms_transform(
            np.ascontiguousarray(inks),
            profile,
            imagecodecs.cms_profile("srgb"),
            colorspace="cmyk",
            outcolorspace="rgb",
        )
    except RuntimeError as error:
        raise ValueError(f"its colour profile is unusable: {error}") from error
