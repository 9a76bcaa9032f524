"""Changing an image until a format can hold it, and naming what is lost on the way."""

import logging
from dataclasses import replace

import numpy as np

from relume.errors import RelumeError
from relume.media import colour
from relume.media.colour import space as spaces
from relume.media.colour.space import ColourSpace
from relume.media.image import DecodedImage, Metadata, alpha, as_rgb, exif, formats, to_grey
from relume.media.image.formats import Format
from relume.media.pixels import Orientation, by_bands, to_float, to_type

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


def check_fits(image: DecodedImage, size: tuple[int, int], format: Format, name: object) -> None:
    """Raises, before any work, if the file `name` cannot become a `format` file of this size."""
    if max(size) > format.longest_side:
        raise RelumeError(
            f"The output would be {size[0]}x{size[1]}, and {format.name} is written with at most "
            f"{format.longest_side:,} on a side. Choose another format."
        )
    kind = "pages" if image.duration is None else "animation"
    if image.count > 1 and format.frames not in (kind, "pages"):
        able = [other.suffixes[0] for other in formats.FORMATS if other.frames == kind]
        raise RelumeError(
            f"{name} has {image.count} {'pages' if kind == 'pages' else 'frames'}, which "
            f"{format.name} cannot hold. Write it as {', '.join(able)}."
        )


def keeps_hdr(image: DecodedImage, format: Format) -> bool:
    if format is formats.AVIF and image.count > 1:
        return False  # its animations are written with 8 bits
    return bool(format.floats) or ("codes" in format and not image.space.is_linear)


def _recoloured(image: DecodedImage, space: ColourSpace, gain: float = 1.0) -> DecodedImage:
    """The same light in another space, as floats."""
    matrix = colour.conversion(image.space.primaries, space.primaries) * np.float32(gain)
    image = alpha.straight(image)
    decode, encode = image.space.transfer.decode, space.transfer.encode
    with np.errstate(invalid="ignore", over="ignore"):
        rgb = by_bands(lambda band: encode(decode(to_float(band)) @ matrix), image.pixels[..., :3])
    return replace(image, pixels=np.dstack([rgb, to_float(image.pixels[..., 3:])]), space=space)


class FormatAdapter:
    """For the images of one file. It says each thing once."""

    def __init__(self, format: Format) -> None:
        self._format, self._said = format, set[str]()

    def __call__(self, image: DecodedImage) -> DecodedImage:
        for thing in image.lost:
            self._warn(f"The output leaves out {thing}.")
        if image.format != self._format.name:
            self._drop(*image.own_names)
            image = replace(image, own=None)
        if image.duration is not None and self._format.frames != "animation":
            self._drop("the frames' timing")
        for step in (self._colour, self._grey, self._alpha, self._depth, self._turn, self._notes):
            image = step(image)
        return image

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

    def _colour(self, image: DecodedImage) -> DecodedImage:
        format, space = self._format, image.space
        if image.own is not None:
            return image  # it is described as it was
        coded = "codes" in format and spaces.codes_for(space)
        if format is formats.JXR and space.is_hdr:
            # Windows takes floats to be scRGB. Scene-linear light has no brightness to keep.
            gain = 1 if space.is_linear else colour.WHITE_NITS / colour.SCRGB_NITS
            scrgb = _recoloured(image, ColourSpace(colour.LINEAR), gain)
            return replace(scrgb, bits=image.bits if space.is_linear else 32)
        if not space.is_linear and (not format.integers or (space.is_hdr and not coded)):
            linear = _recoloured(image, ColourSpace(colour.LINEAR, space.primaries))
            image = replace(linear, bits=16 if image.bits <= 8 else 32)
            space = image.space
        plain = (
            space.primaries == colour.BT709
            and space.transfer is spaces.plain(image.pixels).transfer
        )
        if "primaries" in format or (coded and (space.codes or not (space.icc or plain))):
            return replace(image, space=replace(space, codes=coded or None))
        if "icc" in format:
            icc = space.icc or (None if plain else spaces.profile_for(space))
            return replace(image, space=replace(space, icc=icc, codes=None))
        if not space.is_srgb:
            self._warn(f"{format.name} cannot hold a colour profile, so the colours become sRGB.")
            return _recoloured(image, ColourSpace())
        return image

    def _grey(self, image: DecodedImage) -> DecodedImage:
        if not image.grey or "grey" in self._format:
            return image
        grey, space = by_bands(to_grey, image.pixels), image.space
        if space.icc and spaces.is_grey_profile(space.icc):
            space = replace(space, icc=spaces.profile_for(space))
        return replace(image, pixels=as_rgb(grey), grey=False, space=space)

    def _alpha(self, image: DecodedImage) -> DecodedImage:
        format = self._format
        if not image.has_alpha:
            return image
        if "alpha" not in format:
            self._warn(
                f"{format.name} cannot hold transparency, so the picture is laid over black. "
                "Write a .png or an .exr to keep it."
            )
            flat = image if alpha.is_unused(image) else alpha.premultiplied(image)
            return replace(flat, pixels=flat.pixels[..., :3], premultiplied=False)
        if format is formats.EXR:
            return alpha.premultiplied(image)
        if format is formats.GIF and (to_float(image.pixels[..., 3]) % 1).any():
            self._drop("partial transparency")
        stays = format is formats.TIFF or (format is formats.TGA and image.own)
        if image.premultiplied and not stays:
            _log.info("The premultiplied colour is written as straight colour.")
            return alpha.straight(image)
        return image

    def _depth(self, image: DecodedImage) -> DecodedImage:
        format, bits = self._format, image.bits
        if format.floats and image.pixels.dtype.kind == "f":
            if format is formats.RADIANCE and image.format != format.name:
                self._warn(
                    "Radiance HDR holds 8 bits with a shared exponent, and no negative light."
                )
            return replace(image, bits=bits if bits in format.floats else 32)
        chosen = next((depth for depth in format.integers if depth >= bits), format.integers[-1])
        if image.count > 1 and format is formats.AVIF:
            chosen = 8
        if chosen < bits:
            self._warn(
                f"{format.name} holds {chosen} bits here, not {bits}. Write a .tif to keep them."
            )
        if format is formats.GIF and not image.grey:
            _log.info("GIF holds 256 colours a frame. WebP and PNG hold all of them.")
        pixels = to_type(image.pixels, np.uint8 if chosen == 8 else np.uint16)
        return replace(image, pixels=pixels, bits=chosen)

    def _turn(self, image: DecodedImage) -> DecodedImage:
        turn, metadata = image.orientation, image.metadata
        if image.own is not None and ("turn" in self._format or "exif" not in self._format):
            return image if self._format is not formats.JXR else self._upright(image)
        if "turn" not in self._format:
            image = self._upright(image)
            turn, metadata = image.orientation, image.metadata
        tags = exif.turned(metadata.exif, turn) if "exif" in self._format else metadata.exif
        metadata = replace(metadata, exif=tags, xmp=exif.turned_xmp(metadata.xmp, turn))
        return replace(image, metadata=metadata)

    @staticmethod
    def _upright(image: DecodedImage) -> DecodedImage:
        metadata = image.metadata
        if image.orientation.transpose:
            dpi = metadata.dpi and metadata.dpi[::-1]
            metadata = replace(metadata, dpi=dpi, aspect=1 / metadata.aspect)
        return replace(image, orientation=Orientation(), metadata=metadata)

    def _notes(self, image: DecodedImage) -> DecodedImage:
        format, metadata, unset = self._format, image.metadata, vars(Metadata())
        if image.own is not None:
            return image
        left = [k for k in _METADATA_NAMES if k not in format and vars(metadata)[k] != unset[k]]
        if "dpi" in format and metadata.dpi and "aspect" in left:
            left.remove("aspect")  # the two resolutions state it
        self._drop(*(_METADATA_NAMES[key] for key in left))
        return replace(image, metadata=replace(metadata, **{key: unset[key] for key in left}))
