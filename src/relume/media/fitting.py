"""Changing a picture until a format can hold it, and naming what is lost on the way."""

import logging
from dataclasses import replace

import numpy as np

from relume.errors import RelumeError
from relume.media import alpha, colour, exif, formats
from relume.media import space as spaces
from relume.media.bands import by_bands
from relume.media.formats import Format
from relume.media.orientation import Orientation
from relume.media.picture import Metadata, Picture, as_rgb, to_float, to_grey, to_type
from relume.media.space import Space

_METADATA_NAMES = {
    "exif": "the EXIF data",
    "xmp": "the XMP data",
    "comment": "the comment",
    "dpi": "the print resolution",
    "aspect": "the pixels' shape",
    "mastering": "the mastering display",
    "light_level": "the light levels",
}
_log = logging.getLogger("relume")


def check_fits(picture: Picture, size: tuple[int, int], format: Format, name: object) -> None:
    """Raises, before any work, if the file `name` cannot become a `format` file of this size."""
    if max(size) > format.longest_side:
        raise RelumeError(
            f"The output would be {size[0]}x{size[1]}, and {format.name} is written with at most "
            f"{format.longest_side:,} on a side. Choose another format."
        )
    kind = "pages" if picture.duration is None else "animation"
    if picture.count > 1 and format.frames not in (kind, "pages"):
        able = [other.suffixes[0] for other in formats.FORMATS if other.frames == kind]
        raise RelumeError(
            f"{name} has {picture.count} {'pages' if kind == 'pages' else 'frames'}, which "
            f"{format.name} cannot hold. Write it as {', '.join(able)}."
        )


def keeps_hdr(picture: Picture, format: Format) -> bool:
    if format is formats.AVIF and picture.count > 1:
        return False  # its animations are written with 8 bits
    return bool(format.floats) or ("codes" in format and not picture.space.is_linear)


def _recoloured(picture: Picture, space: Space, gain: float = 1.0) -> Picture:
    """The same light in another space, as floats."""
    matrix = colour.conversion(picture.space.primaries, space.primaries) * np.float32(gain)
    picture = alpha.straight(picture)
    decode, encode = picture.space.transfer.decode, space.transfer.encode
    with np.errstate(invalid="ignore", over="ignore"):
        rgb = by_bands(
            lambda band: encode(decode(to_float(band)) @ matrix), picture.pixels[..., :3]
        )
    return replace(picture, pixels=np.dstack([rgb, to_float(picture.pixels[..., 3:])]), space=space)


class Fitter:
    """For the pictures of one file. It says each thing once."""

    def __init__(self, format: Format) -> None:
        self._format, self._said = format, set[str]()

    def __call__(self, picture: Picture) -> Picture:
        for thing in picture.lost:
            self._warn(f"The output leaves out {thing}.")
        if picture.format != self._format.name:
            self._drop(*picture.own_names)
            picture = replace(picture, own=None)
        if picture.duration is not None and self._format.frames != "animation":
            self._drop("the frames' timing")
        for step in (self._colour, self._grey, self._alpha, self._depth, self._turn, self._notes):
            picture = step(picture)
        return picture

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _log.warning("%s", message)

    def _drop(self, *things: str) -> None:
        if things:
            self._warn(
                f"{self._format.name} cannot hold {', '.join(things)}. "
                "Write the input's own format to keep it all."
            )

    def _colour(self, picture: Picture) -> Picture:
        format, space = self._format, picture.space
        if picture.own is not None:
            return picture  # it is described as it was
        coded = "codes" in format and spaces.codes_for(space)
        if format is formats.JXR and space.is_hdr:
            # Windows takes floats to be scRGB. Scene-linear light has no brightness to keep.
            gain = 1 if space.is_linear else colour.WHITE_NITS / colour.SCRGB_NITS
            scrgb = _recoloured(picture, Space(colour.LINEAR), gain)
            return replace(scrgb, bits=picture.bits if space.is_linear else 32)
        if not space.is_linear and (not format.integers or (space.is_hdr and not coded)):
            linear = _recoloured(picture, Space(colour.LINEAR, space.primaries))
            picture = replace(linear, bits=16 if picture.bits <= 8 else 32)
            space = picture.space
        plain = (
            space.primaries == colour.BT709
            and space.transfer is spaces.plain(picture.pixels).transfer
        )
        if "primaries" in format or (coded and (space.codes or not (space.icc or plain))):
            return replace(picture, space=replace(space, codes=coded or None))
        if "icc" in format:
            icc = space.icc or (None if plain else spaces.profile_for(space))
            return replace(picture, space=replace(space, icc=icc, codes=None))
        if not space.is_srgb:
            self._warn(f"{format.name} cannot hold a colour profile, so the colours become sRGB.")
            return _recoloured(picture, Space())
        return picture

    def _grey(self, picture: Picture) -> Picture:
        if not picture.grey or "grey" in self._format:
            return picture
        grey, space = by_bands(to_grey, picture.pixels), picture.space
        if space.icc and spaces.is_grey_profile(space.icc):
            space = replace(space, icc=spaces.profile_for(space))
        return replace(picture, pixels=as_rgb(grey), grey=False, space=space)

    def _alpha(self, picture: Picture) -> Picture:
        format = self._format
        if not picture.has_alpha:
            return picture
        if "alpha" not in format:
            self._warn(
                f"{format.name} cannot hold transparency, so the picture is laid over black. "
                "Write a .png or an .exr to keep it."
            )
            flat = picture if alpha.is_unused(picture) else alpha.premultiplied(picture)
            return replace(flat, pixels=flat.pixels[..., :3], premultiplied=False)
        if format is formats.EXR:
            return alpha.premultiplied(picture)
        if format is formats.GIF and (to_float(picture.pixels[..., 3]) % 1).any():
            self._drop("partial transparency")
        stays = format is formats.TIFF or (format is formats.TGA and picture.own)
        if picture.premultiplied and not stays:
            _log.info("The premultiplied colour is written as straight colour.")
            return alpha.straight(picture)
        return picture

    def _depth(self, picture: Picture) -> Picture:
        format, bits = self._format, picture.bits
        if format.floats and picture.pixels.dtype.kind == "f":
            if format is formats.RADIANCE and picture.format != format.name:
                self._warn(
                    "Radiance HDR holds 8 bits with a shared exponent, and no negative light."
                )
            return replace(picture, bits=bits if bits in format.floats else 32)
        chosen = next((depth for depth in format.integers if depth >= bits), format.integers[-1])
        if picture.count > 1 and format is formats.AVIF:
            chosen = 8
        if chosen < bits:
            self._warn(
                f"{format.name} holds {chosen} bits here, not {bits}. Write a .tif to keep them."
            )
        if format is formats.GIF and not picture.grey:
            _log.info("GIF holds 256 colours a frame. WebP and PNG hold all of them.")
        pixels = to_type(picture.pixels, np.uint8 if chosen == 8 else np.uint16)
        return replace(picture, pixels=pixels, bits=chosen)

    def _turn(self, picture: Picture) -> Picture:
        turn, metadata = picture.orientation, picture.metadata
        if picture.own is not None and ("turn" in self._format or "exif" not in self._format):
            return picture if self._format is not formats.JXR else self._upright(picture)
        if "turn" not in self._format:
            picture = self._upright(picture)
            turn, metadata = picture.orientation, picture.metadata
        tags = exif.turned(metadata.exif, turn) if "exif" in self._format else metadata.exif
        metadata = replace(metadata, exif=tags, xmp=exif.turned_xmp(metadata.xmp, turn))
        return replace(picture, metadata=metadata)

    @staticmethod
    def _upright(picture: Picture) -> Picture:
        metadata = picture.metadata
        if picture.orientation.transpose:
            dpi = metadata.dpi and metadata.dpi[::-1]
            metadata = replace(metadata, dpi=dpi, aspect=1 / metadata.aspect)
        return replace(picture, orientation=Orientation(), metadata=metadata)

    def _notes(self, picture: Picture) -> Picture:
        format, metadata, unset = self._format, picture.metadata, vars(Metadata())
        if picture.own is not None:
            return picture
        left = [k for k in _METADATA_NAMES if k not in format and vars(metadata)[k] != unset[k]]
        if "dpi" in format and metadata.dpi and "aspect" in left:
            left.remove("aspect")  # the two resolutions state it
        self._drop(*(_METADATA_NAMES[key] for key in left))
        return replace(picture, metadata=replace(metadata, **{key: unset[key] for key in left}))
