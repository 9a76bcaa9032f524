"""PNG and JPEG, with their depth, transparency and metadata."""

import io
import logging
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin

from relume.arrays import LUMA, Array
from relume.errors import RelumeError
from relume.limits import check_size
from relume.media import png
from relume.media.orientation import Orientation

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_SHARED_METADATA = ("icc_profile", "exif", "xmp", "dpi", "comment")
_ORIENTATION_TAG = 0x0112
_HDR_TRANSFERS = (b"\x10", b"\x12")  # PQ and HLG, as a cICP chunk names them
_log = logging.getLogger("relume")


@dataclass(frozen=True)
class Picture:
    pixels: Array  # upright [H, W, 3 or 4], uint8 or uint16
    grey: bool
    orientation: Orientation
    info: dict[str, Any]  # the metadata that both formats can hold, as Pillow's options
    chunks: list[tuple[bytes, bytes]] | None  # a PNG's own metadata


def is_image(start: bytes) -> bool:
    return start.startswith((png.SIGNATURE, _JPEG_SIGNATURE))


def _from_cmyk(image: Image.Image, profile: bytes | None) -> Image.Image:
    if not profile:
        return image.convert("RGB")
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    except ImageCms.PyCMSError as error:
        raise ValueError(f"its colour profile is unusable: {error}") from error
    assert converted is not None
    return converted


def _orientation(path: Path, image: Image.Image) -> Orientation:
    try:
        return Orientation.from_exif(image.getexif().get(_ORIENTATION_TAG))
    except (SyntaxError, ValueError, struct.error):
        _log.warning("The EXIF data of %s is unreadable, so it is taken to be upright.", path)
        return Orientation()


def _decode(path: Path, data: bytes) -> Picture:
    is_png = data.startswith(png.SIGNATURE)
    opener = PngImagePlugin.PngImageFile if is_png else JpegImagePlugin.JpegImageFile
    image: Image.Image = opener(io.BytesIO(data))
    check_size(str(path), *image.size)
    if getattr(image, "n_frames", 1) > 1:
        raise RelumeError(
            f"{path} is an animated PNG, which is not supported. Convert it to video."
        )
    opener(io.BytesIO(data)).verify()
    chunks = png.metadata(data) if is_png else None
    if dict(chunks or []).get(b"cICP", b"")[9:10] in _HDR_TRANSFERS:
        raise RelumeError(f"{path} is HDR, which is not supported. Tone-map it to SDR first.")
    image.load()
    # Pillow files a PNG's text among its own findings, where a note called "dpi" would mislead it.
    image.info = {key: value for key, value in image.info.items() if not isinstance(value, str)}
    orientation = _orientation(path, image)
    info = {key: image.info[key] for key in _SHARED_METADATA if image.info.get(key)}
    grey = Image.getmodebase(image.mode) == "L"
    if png.is_16_bit(data):
        pixels = png.decode_16_bit(data)
        grey = pixels.shape[2] < 3
        pixels = pixels[..., [0, 0, *range(pixels.shape[2])]] if grey else pixels
    elif image.mode == "CMYK":
        _log.warning("%s is CMYK; the output is sRGB.", path)
        pixels = np.asarray(_from_cmyk(image, info.pop("icc_profile", None)))
    else:
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    return Picture(orientation.upright(pixels), grey, orientation, info, chunks)


def read(path: Path) -> Picture:
    try:
        return _decode(path, path.read_bytes())
    # Pillow reports a broken structure as a SyntaxError.
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error) as error:
        raise RelumeError(
            f"Cannot read {path}: the picture is damaged or cut short ({error}). "
            "Copy or export it again."
        ) from error


def _to_image(pixels: Array) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _encode_png(pixels: Array, like: Picture) -> bytes:
    if pixels.dtype == np.uint16:
        data = png.encode_16_bit(pixels)
    else:
        text, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
        for key, name in (("xmp", "XML:com.adobe.xmp"), ("comment", "Comment")):
            if like.chunks is None and key in like.info:
                text.add_itxt(name, like.info[key].decode(errors="replace"))
        _to_image(pixels).save(buffer, "PNG", compress_level=3, pnginfo=text, **like.info)
        data = buffer.getvalue()
    return data if like.chunks is None else png.with_metadata(data, like.chunks)


def _encode_jpeg(pixels: Array, like: Picture) -> bytes:
    if pixels.shape[2] % 2 == 0:
        _log.warning("JPEG cannot hold transparency, so it is left out. Write a .png to keep it.")
        pixels = pixels[..., :-1]
    if pixels.dtype == np.uint16:
        _log.warning("JPEG holds 8 bits, not 16. Write a .png to keep them.")
        pixels = np.round(pixels / np.float32(257)).astype(np.uint8)
    if left := {kind.decode() for kind, _ in like.chunks or []} - {"iCCP", "eXIf", "pHYs", "sRGB"}:
        _log.warning("JPEG cannot hold all of these PNG chunks: %s.", ", ".join(sorted(left)))
    buffer = io.BytesIO()
    try:
        _to_image(pixels).save(buffer, "JPEG", quality=95, subsampling=0, **like.info)
    except (ValueError, OSError) as error:
        raise RelumeError(
            f"JPEG cannot hold this picture's metadata ({error}). Write a .png."
        ) from error
    return buffer.getvalue()


def encode(pixels: Array, like: Picture, suffix: str) -> bytes:
    """A file of upright `pixels`, stored and described as `like` was."""
    pixels = like.orientation.stored(pixels)
    if like.grey:
        luma = np.round(pixels[..., :3] @ LUMA).astype(pixels.dtype)
        pixels = np.dstack([luma, pixels[..., 3:]])
    return (_encode_png if FORMATS[suffix.lower()] == "PNG" else _encode_jpeg)(pixels, like)
