"""One decoded picture, with all that its file said about it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from relume.arrays import LUMA, Array
from relume.limits import check_size
from relume.media import space as spaces
from relume.media.bands import by_bands
from relume.media.orientation import Orientation
from relume.media.space import Space

_log = logging.getLogger("relume")


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """What can cross from one format to another."""

    exif: bytes | None = None  # from its TIFF header on
    xmp: bytes | None = None
    comment: bytes | None = None
    dpi: tuple[float, float] | None = None
    aspect: float = 1.0  # a pixel's width over its height
    mastering: bytes | None = None  # as HEIF's `mdcv` holds it
    light_level: tuple[int, int] | None = None  # MaxCLL and MaxFALL, in nits
    plays: int = 1  # of an animation; 0 is for ever


@dataclass(frozen=True)
class Picture:
    pixels: Array  # upright [H, W, 3 or 4]: uint8, uint16 over its whole range, or float32
    bits: int  # in the file; for floats, 16 or 32
    grey: bool = False
    premultiplied: bool = False
    lossy: bool = False
    space: Space = field(default_factory=Space)
    orientation: Orientation = field(default_factory=Orientation)
    metadata: Metadata = field(default_factory=Metadata)
    count: int = 1  # the frames or pages in the file
    duration: Fraction | None = None  # seconds, in an animation
    origin: tuple[int, int] = (0, 0)  # of an EXR's data window
    motion: Array | None = None  # from an engine's pass: [H, W, 2] as `Renderer` takes it
    depth: Array | None = None  # from another: [H, W]
    format: str = ""
    own: Any = None  # what only `format` can hold, in a form that its module chooses
    own_names: tuple[str, ...] = ()  # those things, for a warning
    lost: tuple[str, ...] = ()  # what no output will hold

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation.transpose else self.size

    @property
    def has_alpha(self) -> bool:
        return self.pixels.shape[2] == 4

    def samples(self) -> Array:
        """[H, W, 1 to 4] as a file stores them: not yet turned, and grey if the picture is."""
        pixels = by_bands(to_grey, self.pixels) if self.grey else self.pixels
        return np.ascontiguousarray(self.orientation.stored(pixels))


def to_grey(pixels: Array) -> Array:
    # Counted from green, three equal channels give exactly their value.
    green = pixels[..., 1:2].astype(np.float32)
    with np.errstate(invalid="ignore"):
        luma = green + np.nan_to_num(pixels[..., :3] - green) @ LUMA[:, None]
    luma = luma if pixels.dtype.kind == "f" else np.round(luma)
    return np.dstack([luma.astype(pixels.dtype), pixels[..., 3:]])


def as_rgb(samples: Array) -> Array:
    """Grey as three equal channels, and then any alpha."""
    return samples[..., [0, 0, *range(samples.shape[2])]] if samples.shape[2] < 3 else samples


def from_samples(samples: Array, *, bits: int | None = None, **fields: Any) -> Picture:
    """The inverse of `Picture.samples`. Integers use only their low `bits`."""
    samples, full = np.atleast_3d(samples), 8 * samples.dtype.itemsize
    if samples.dtype.kind == "f":
        samples = samples.astype(np.float32, copy=False)
    elif bits and bits != full:
        levels = np.minimum(np.arange(2**full) / (2**bits - 1), 1)
        samples = np.round(levels * (2**full - 1)).astype(samples.dtype)[samples]
    grey = samples.shape[2] < 3
    upright = fields.get("orientation", Orientation()).upright(as_rgb(samples))
    return Picture(upright, min(bits or full, 32), grey, **fields)


def low_bits(samples: Array, bits: int) -> Array:
    """Integers over their whole range, as `bits` hold them."""
    if bits == 8 * samples.dtype.itemsize:
        return samples
    return np.round(np.linspace(0, 2**bits - 1, 2**16)).astype(np.uint16)[samples]


def to_float(pixels: Array) -> Array:
    if pixels.dtype.kind == "f":
        return pixels
    return pixels / np.float32(np.iinfo(pixels.dtype).max)


def to_type(pixels: Array, dtype: Any) -> Array:
    """Rounds and clips if `dtype` is an integer."""
    if pixels.dtype == dtype:
        return pixels
    if np.dtype(dtype).kind == "f":
        return to_float(pixels)
    full = np.iinfo(dtype).max
    return by_bands(
        lambda band: np.round(np.nan_to_num(to_float(band).clip(0, 1)) * full).astype(dtype), pixels
    )


def to_half(values: Array) -> Array:
    """Finite values stay finite."""
    greatest = np.finfo(np.float16).max
    return np.where(np.isfinite(values), values.clip(-greatest, greatest), values).astype("f2")


@dataclass(frozen=True)
class Request:
    """What a format's reader is asked for."""

    path: Path
    layer: str | None = None  # the colour pass of an EXR
    motion: bool = False  # whether to look for an engine's pass
    check_memory: Callable[[int, int, int], None] | None = None  # given what `admit` is
    depth: bool = False  # whether to look for that pass

    def check_size(self, width: int, height: int) -> None:
        if min(width, height) < 1:
            raise ValueError(f"its size is {width}x{height}")
        check_size(str(self.path), width, height)

    def admit(self, width: int, height: int, pixel_bytes: int = 12) -> None:
        """Every reader calls this with its header's size, before it decodes a pixel."""
        self.check_size(width, height)
        if self.check_memory:
            self.check_memory(width, height, pixel_bytes)

    def space(self, profile: bytes | None, samples: Array) -> Space:
        plain = spaces.plain(samples)
        try:
            return spaces.from_profile(profile, floats=plain.is_linear) if profile else plain
        except ValueError:
            _log.warning(
                "The colour profile of %s is unreadable. It is kept, but the colours are taken "
                "to be %s.",
                self.path,
                plain.transfer.name,
            )
            return Space(plain.transfer, icc=profile)
