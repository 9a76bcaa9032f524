"""Carrying what FFmpeg calls side data, such as HDR levels and 360-degree projection, to a file.

PyAV can read it from a frame, but can put it on a stream only by copying another stream. So it is
written as the header of an MP4 file with no frames, which FFmpeg reads back.
"""

import io
import logging
import struct
from fractions import Fraction

import av

from relume.media.codecs import Codec, Container
from relume.media.video.source import NO_DECODERS
from relume.media.video.traits import Traits

_MASTERING, _LIGHT = "MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"
_EVERYWHERE, _FLAT = ("mp4", "mov", "matroska", "webm"), ("mp4", "matroska", "webm")
# What a viewer would miss, and the containers that hold it.
_KINDS: dict[str, tuple[str, tuple[str, ...]]] = {
    _MASTERING: ("mastering display", _EVERYWHERE),
    _LIGHT: ("light levels", _EVERYWHERE),
    "AMBIENT_VIEWING_ENVIRONMENT": ("ambient light", ("mp4", "mov")),
    "ICC_PROFILE": ("ICC profile", ("mp4", "mov")),
    "SPHERICAL": ("360-degree projection", _FLAT),
    "STEREO3D": ("stereo layout", _FLAT),
    "DYNAMIC_HDR_PLUS": ("HDR10+ metadata", ()),
    "DYNAMIC_HDR_VIVID": ("HDR Vivid metadata", ()),
    "DOVI_RPU_BUFFER": ("Dolby Vision metadata", ()),
    "DOVI_METADATA": ("Dolby Vision metadata", ()),
    "AFD": ("active format description", ()),
}
_log = logging.getLogger("relume")


def _rationals(data: bytes, count: int) -> list[Fraction]:
    numbers = struct.unpack_from(f"={2 * count}i", data)
    return [Fraction(a, b or 1) for a, b in zip(numbers[::2], numbers[1::2], strict=True)]


def _mastering(data: bytes) -> list[int]:
    """As SMPTE ST 2086 counts them: x and y of green, blue, red and white; most and least light."""
    values = _rationals(data, 10)
    places = [min(max(round(v * 50_000), 0), 65_535) for v in values[:8]]
    light = [min(max(round(v * 10_000), 0), 2**31 - 1) for v in values[8:]]
    return [*places[2:6], *places[:2], *places[6:], *light[::-1]]


def _light_levels(data: bytes) -> list[int]:
    return [min(nits, 65_535) for nits in struct.unpack_from("=2I", data)]


def encoder_parameters(traits: Traits, codec: Codec) -> dict[str, str]:
    """The static HDR metadata, for the encoders that put it in the stream itself."""
    names = {
        "h264": ("mastering-display", "cll"),
        "hevc": ("master-display", "max-cll"),
        "av1": ("mastering-display", "content-light"),
    }.get(codec.name)
    parameters = {}
    if names and (data := traits.side_data.get(_MASTERING)):
        values: list[float] = [*_mastering(data)]
        if codec.name == "av1":
            values = [v / 50_000 for v in values[:8]] + [v / 10_000 for v in values[8:]]
        # x264 refuses a display that has no range of light.
        if values[8] > values[9]:
            parameters[names[0]] = "G({},{})B({},{})R({},{})WP({},{})L({},{})".format(*values)
    if names and (data := traits.side_data.get(_LIGHT)):
        parameters[names[1]] = "{},{}".format(*_light_levels(data))
    return parameters


def _box(name: str, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return struct.pack(">I4s", 8 + len(body), name.encode()) + body


def _projection(data: bytes) -> bytes | None:
    kind, *pose, left, top, right, bottom, padding = struct.unpack_from("=4i5I", data)
    if kind in (0, 2):  # equirectangular: whole, or a part
        shape = _box("equi", struct.pack(">5I", 0, top, bottom, left, right))
    elif kind == 1:
        shape = _box("cbmp", struct.pack(">3I", 0, 0, padding))
    else:
        return None
    turn = _box("prhd", struct.pack(">4i", 0, *pose))
    return _box("sv3d", _box("svhd", bytes(5)), _box("proj", turn, shape))


def _as_box(kind: str, data: bytes) -> bytes | None:
    """From FFmpeg's structure in memory to the box of ISO/IEC 14496-12 or Spherical Video V2."""
    if kind == _MASTERING:
        return _box("mdcv", struct.pack(">8H2I", *_mastering(data)))
    if kind == _LIGHT:
        return _box("clli", struct.pack(">2H", *_light_levels(data)))
    if kind == "AMBIENT_VIEWING_ENVIRONMENT":
        lux, x, y = _rationals(data, 3)
        values = round(lux * 10_000) % 2**32, round(x * 50_000) % 2**16, round(y * 50_000) % 2**16
        return _box("amve", struct.pack(">I2H", *values))
    if kind == "ICC_PROFILE":
        return _box("colr", b"prof", data)
    if kind == "SPHERICAL":
        return _projection(data)
    # Mono, side by side, or top and bottom; the left eye first.
    mode = {(0, 0): 0, (1, 0): 2, (2, 0): 1}.get(struct.unpack_from("=2i", data))
    return None if mode is None else _box("st3d", bytes([0, 0, 0, 0, mode]))


def _clean_aperture(traits: Traits) -> bytes:
    left, top, right, bottom = traits.crop
    size = traits.width - left - right, 1, traits.height - top - bottom, 1
    return _box("clap", struct.pack(">8i", *size, left - right, 2, top - bottom, 2))


def _header(traits: Traits, codec: Codec, boxes: list[bytes]) -> io.BytesIO:
    entry = struct.pack(">6xH16x2H46xHh", 1, traits.width, traits.height, 24, -1)
    described = _box("stsd", struct.pack(">2I", 0, 1), _box(codec.tag, entry, *boxes))
    media = (
        _box("mdhd", struct.pack(">12xI8x", 1000)),
        _box("hdlr", bytes(8), b"vide", bytes(13)),
        _box("minf", _box("stbl", described)),
    )
    movie = _box("moov", _box("trak", _box("mdia", *media)))
    return io.BytesIO(_box("ftyp", b"isom", bytes(4)) + movie + _box("mdat"))


def carry(traits: Traits, stream: av.VideoStream, codec: Codec, container: Container) -> None:
    """Call this first on a new stream, since it resets the stream's other settings."""
    boxes, lost = [_clean_aperture(traits)] * any(traits.crop), []
    for kind, data in traits.side_data.items():
        if kind in _KINDS:
            name, containers = _KINDS[kind]
            if container.format in containers and (box := _as_box(kind, data)):
                boxes.append(box)
            elif (kind, codec.name) != ("STEREO3D", "h264"):  # which has it in the stream
                lost.append(name)
    if "A53_CC" in traits.side_data and codec.name not in ("h264", "hevc"):
        lost.append("closed captions")
    for name in dict.fromkeys(lost):
        _log.warning("The output cannot keep the video's %s.", name)
    if boxes:
        with av.open(_header(traits, codec, boxes), "r", "mp4", NO_DECODERS) as model:
            av.BitStreamFilterContext("null", model.streams[0], stream)
    stream.codec_context.codec_tag = "\0" * 4
    if traits.display_matrix:
        stream.set_display_matrix(traits.display_matrix)
