"""What a video says about how its pictures are stored and shown."""

import logging
import struct
from dataclasses import dataclass, replace
from fractions import Fraction

import av

from relume.errors import RelumeError
from relume.media.colour import HDR_TRANSFERS_BY_CODE
from relume.media.orientation import Orientation
from relume.media.video import matroska
from relume.media.video import pixel_formats as formats
from relume.media.video.pixel_formats import Coding, Samples

PROGRESSIVE, TOP_FIRST, BOTTOM_FIRST = 1, 2, 3  # FFmpeg's field orders
_FROM_PRIMARIES = (12, 13)
_HIGHEST_RATE = 240
_log = logging.getLogger("relume")


@dataclass(frozen=True, kw_only=True)
class Traits:
    width: int
    height: int
    samples: Samples
    coding: Coding
    transfer: int  # these two by their numbers in ITU-T H.273
    primaries: int
    chroma_location: str | None
    crop: tuple[int, ...]  # what the container hides: left, top, right, bottom
    pixel_aspect: Fraction | None
    field_order: int
    rate: Fraction  # nominal, since timestamps rule
    time_base: Fraction
    side_data: dict[str, bytes]  # the first frame's, by FFmpeg's names

    @property
    def interlaced(self) -> bool:
        return self.field_order != PROGRESSIVE

    @property
    def is_hdr(self) -> bool:
        return self.transfer in HDR_TRANSFERS_BY_CODE

    @property
    def display_matrix(self) -> list[int] | None:
        data = self.side_data.get("DISPLAYMATRIX")
        return list(struct.unpack_from("=9i", data)) if data else None

    @property
    def turn(self) -> Orientation:
        matrix = self.display_matrix
        return Orientation.from_display_matrix(matrix) if matrix else Orientation()

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.turn.transpose else (self.width, self.height)

    def enlarged(self, width: int, height: int) -> "Traits":
        """To this upright size, in which the lines of two fields no longer alternate."""
        if self.turn.transpose:
            width, height = height, width
        scales = (width / self.width, height / self.height) * 2
        crop = tuple(round(margin * scale) for margin, scale in zip(self.crop, scales, strict=True))
        return replace(self, width=width, height=height, crop=crop, field_order=PROGRESSIVE)

    def with_upright_size(self, width: int, height: int) -> "Traits":
        """For a new picture made from this one, to which its margins and projection do not fit."""
        if (width, height) == self.upright_size:
            return self
        if self.turn.transpose:
            width, height = height, width
        kept = {k: v for k, v in self.side_data.items() if k not in ("SPHERICAL", "STEREO3D")}
        return replace(self, width=width, height=height, crop=(0, 0, 0, 0), side_data=kept)


def matrix_for_size(width: int, height: int) -> int:
    return formats.BT709 if width >= 1280 or height > 576 else formats.BT601


def _foreign_colour(kind: str) -> RelumeError:
    return RelumeError(
        f"The video's colour is {kind}, which Relume cannot turn into RGB. "
        "Export it as SDR, HDR10 or HLG first."
    )


def coding_of(frame: av.VideoFrame, guess: int) -> Coding:
    kind, matrix = Samples.of(frame.format).kind, frame.colorspace
    if kind == "rgb":
        return Coding(formats.RGB, formats.FULL)
    if matrix in _FROM_PRIMARIES:
        matrix = formats.BT2020 if frame.color_primaries == formats.BT2020 else formats.BT709
    elif matrix <= 3 and matrix != formats.BT709:
        matrix = guess
    elif matrix not in formats.MATRICES and matrix != formats.YCGCO:
        raise _foreign_colour(f"coded by matrix {matrix} of ITU-T H.273")
    full = kind == "grey" or frame.format.name.startswith("yuvj")
    return Coding(matrix, frame.color_range or (formats.FULL if full else formats.LIMITED))


def _samples_of(frame: av.VideoFrame) -> Samples:
    samples = Samples.of(frame.format)
    if frame.format.has_palette and min(bytes(frame.planes[1])[3::4]) < 255:
        return replace(samples, alpha=True)
    return samples


def _field_order(stream: av.VideoStream, frame: av.VideoFrame) -> int:
    if frame.interlaced_frame:  # PyAV does not show the frame's other flag, but a filter sees it
        graph = formats.filter_graph(frame, "select", "eq(interlace_type,TOPFIRST)")
        graph.vpush(frame)
        try:
            graph.vpull()
        except av.BlockingIOError:
            return BOTTOM_FIRST
        return TOP_FIRST
    # 4 and 5 say the same as 2 and 3, of fields that are stored woven together.
    orders = {2: TOP_FIRST, 3: BOTTOM_FIRST, 4: TOP_FIRST, 5: BOTTOM_FIRST}
    return orders.get(stream.codec_context.field_order, PROGRESSIVE)


def nominal_rate(stream: av.VideoStream) -> Fraction:
    """For uneven timestamps, FFmpeg guesses a rate high enough to hit them all."""
    guessed = stream.guessed_rate
    if guessed and guessed <= _HIGHEST_RATE:
        return Fraction(guessed)
    return Fraction(stream.average_rate or 30)


def time_base(stream: av.VideoStream) -> Fraction:
    return Fraction(stream.time_base or 1 / nominal_rate(stream))


def read_traits(stream: av.VideoStream, first: av.VideoFrame) -> Traits:
    samples, guess = _samples_of(first), matrix_for_size(first.width, first.height)
    hdr = first.color_trc in HDR_TRANSFERS_BY_CODE
    if hdr or first.color_primaries == formats.BT2020:
        guess = formats.BT2020
    coding = coding_of(first, guess)
    if samples.kind not in ("rgb", "grey") and first.colorspace in (0, formats.UNSPECIFIED, 3):
        name = {formats.BT709: "BT.709", formats.BT601: "BT.601"}.get(guess)
        reason = f"size suggests {name}" if name else "other tags suggest BT.2020"
        _log.warning("The video does not name its colour matrix; its %s.", reason)
    side_data = {kind.name: bytes(data) for kind, data in first.side_data.items()}
    if "DOVI_RPU_BUFFER" in side_data and first.color_trc == formats.UNSPECIFIED:
        raise _foreign_colour("Dolby Vision's own, with no HDR10 or HLG beneath it")
    location, crop = matroska.siting_and_crop(stream)
    return Traits(
        width=first.width,
        height=first.height,
        samples=samples,
        coding=coding,
        transfer=first.color_trc,
        primaries=first.color_primaries,
        chroma_location=location,
        crop=crop,
        pixel_aspect=Fraction(stream.sample_aspect_ratio or 0) or None,
        field_order=_field_order(stream, first),
        rate=nominal_rate(stream),
        time_base=time_base(stream),
        side_data=side_data,
    )
