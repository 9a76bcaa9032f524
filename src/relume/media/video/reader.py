"""Reading a video, or a time range of it: its frames, from any point, and its other streams."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import av
from av.stream import Disposition

from relume.errors import RelumeError
from relume.limits import check_size
from relume.media.video.container import check_length, damaged, open_video
from relume.media.video.decoder import Decoder, Frame, as_fields, deinterlaced
from relume.media.video.stream_info import Converter, StreamInfo, coding_of, read_stream_info

if TYPE_CHECKING:
    from av.container.core import Chapter

_ROUNDING = Fraction(1, 2000)  # Matroska's times are whole milliseconds
_PAUSE = Fraction(1, 4)  # a frame that shows this far into the range belongs to it

_RUN_UP = 2  # frames, since a deinterlaced one depends on the one before

_log = logging.getLogger("relume")


class TimeRange:
    """`start` and `end` are given from `zero`, the file's beginning, and kept on its own clock."""

    def __init__(self, zero: Fraction, start: Fraction | None, end: Fraction | None) -> None:
        self._zero = zero
        self.start = zero + start - _ROUNDING if start else None
        self.end = None if end is None else zero + end - _ROUNDING
        self.is_range = self.start is not None or self.end is not None
        self.origin = Fraction(0)  # the source's time at the output's zero, once a frame is out

    def length(self, whole: Fraction) -> Fraction:
        end = self._zero + whole
        return (end if self.end is None else min(end, self.end)) - (self.start or self._zero)

    def seconds_in(self, image: av.VideoFrame) -> Fraction:
        """How far into the source a frame of `cut` is."""
        return _time(image) + self.origin - self._zero

    def cut(self, decoder: Decoder) -> Iterator["Frame | av.Packet[Any]"]:
        if not self.is_range:
            yield from decoder
            return
        waiting: list[av.Packet[Any]] | None = []  # until the first frame settles the origin
        showing: Frame | None = None
        for item in decoder:
            if isinstance(item, Frame):
                time = _time(item.image)
                if self.start is not None and time < self.start:
                    showing = item
                    continue
                frames = [item]
                if self.end is not None and time >= self.end:
                    decoder.drop_frames(self.end)
                    frames = []
                if waiting is not None:
                    if showing and self.start is not None and time > self.start + _PAUSE:
                        frames.insert(0, self._from_start(showing, time))
                    if not frames:
                        return
                    self.origin = _time(frames[0].image) if self.start is not None else Fraction()
                    yield from filter(self._trim, waiting)
                    waiting = showing = None
                for frame in frames:
                    frame.image.pts = _ticks(frame.image, _time(frame.image) - self.origin)
                    yield frame
            elif waiting is not None:
                if self._reaches(item, self.start):
                    waiting.append(item)
            elif self._trim(item):
                yield item

    def within(self, decoder: Decoder) -> Iterator[Frame]:
        """The frames of `cut` once it has settled the origin, from wherever `decoder` begins."""
        for item in decoder:
            if isinstance(item, Frame):
                time = _time(item.image)
                if self.end is not None and time >= self.end:
                    return
                if self.start is None or time >= self.start:
                    item.image.pts = _ticks(item.image, time - self.origin)
                    yield item

    def _from_start(self, frame: Frame, until: Fraction) -> Frame:
        assert self.start is not None
        start, image = self.start + _ROUNDING, frame.image
        image.pts = _ticks(image, start)
        image.duration = _ticks(image, min(until, self.end or until) - start)
        return frame

    def _reaches(self, packet: "av.Packet[Any]", start: Fraction | None) -> bool:
        if start is None or packet.pts is None or _is_cover(packet):
            return True
        return (packet.pts + (packet.duration or 1)) * packet.time_base > start

    def _trim(self, packet: "av.Packet[Any]") -> bool:
        """Move a packet to the output's clock, and tell whether it is in the range."""
        if packet.pts is None or _is_cover(packet):
            return True
        tick = Fraction(packet.time_base)
        if self.end is not None and packet.pts * tick >= self.end:
            return False
        if not self._reaches(packet, None if self.start is None else self.origin):
            return False
        if packet.stream.type == "subtitle" and packet.duration:
            start, end = self._clip(packet.pts, packet.pts + packet.duration, tick)
            packet.pts, packet.dts, packet.duration = start, start, end - start
        else:
            shift = round(self.origin / tick)
            packet.pts -= shift
            if packet.dts is not None:
                packet.dts -= shift
        return True

    def _clip(self, start: int, end: int, tick: Fraction) -> tuple[int, int]:
        if self.end is not None:
            end = min(end, round((self.end + _ROUNDING) / tick))
        shift = round(self.origin / tick)
        return max(0, start - shift), end - shift

    def chapters(self, chapters: list["Chapter"]) -> list["Chapter"]:
        if not self.is_range:
            return chapters
        for chapter in chapters:
            tick = Fraction(chapter["time_base"] or 1)
            chapter["start"], chapter["end"] = self._clip(chapter["start"], chapter["end"], tick)
        return [chapter for chapter in chapters if chapter["end"] > chapter["start"]]


def _is_cover(packet: "av.Packet[Any]") -> bool:
    return Disposition.attached_pic in packet.stream.disposition


def _time(image: av.VideoFrame) -> Fraction:
    return (image.pts or 0) * (image.time_base or Fraction(1))


def _ticks(image: av.VideoFrame, seconds: Fraction) -> int:
    return round(seconds / (image.time_base or 1))


@dataclass(frozen=True, kw_only=True)
class FrameSource:
    """Every frame comes with the size, pixel format and coding of the first."""

    path: Path
    time_range: TimeRange
    stored: StreamInfo
    pixel_format: str
    first_time: Fraction  # seconds
    frame_seconds: Fraction  # from one to the next, on average
    deinterlaces: bool

    @property
    def info(self) -> StreamInfo:
        """Those of the frames that come out."""
        return as_fields(self.stored) if self.deinterlaces else self.stored

    def frames(self, near: int | None = None) -> Generator[Frame]:
        """All of them, or those from somewhere before the timestamp `near`.

        Where the file's timestamps had to be mended, frames after a jump may get other ones.
        """
        jump = None if near is None else near * self.info.time_base - _RUN_UP / self.stored.rate
        file, stream = open_video(self.path)
        with file:
            if jump is None or jump <= self.first_time:
                items = copy.copy(self.time_range).cut(
                    Decoder(self.path, file, stream, self.time_range.start)
                )
                frames: Iterator[Frame] = (item for item in items if isinstance(item, Frame))
            else:
                frames = self.time_range.within(
                    Decoder(self.path, file, stream, jump + self.time_range.origin)
                )
            frames = self._alike(frames)
            yield from deinterlaced(frames, self.stored) if self.deinterlaces else frames

    def _alike(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        info, warned = self.stored, False
        first = last = self.pixel_format, info.width, info.height
        convert = Converter(*first, info.coding)
        for image, follows in frames:
            shape = image.format.name, image.width, image.height
            check_size(str(self.path), *shape[1:])
            if shape[1:] != first[1:] and not warned:
                warned = True
                _log.warning(
                    "The video changes size, first to %dx%d; all of it is scaled to %dx%d.",
                    *shape[1:],
                    *first[1:],
                )
            self._check_transfer(image)
            coding = coding_of(image, info.coding.matrix)
            if shape != first or coding != info.coding:
                image = convert(image, coding)
            yield Frame(image, follows and shape == last)
            last = shape

    def _check_transfer(self, frame: av.VideoFrame) -> None:
        now = replace(self.stored, transfer=frame.color_trc)
        if now.transfer != self.stored.transfer and (now.is_hdr or self.stored.is_hdr):
            raise RelumeError(
                f"{self.path} changes between kinds of HDR and SDR at "
                f"{float(self.time_range.seconds_in(frame)):.3f} seconds. "
                "Render the parts one by one, with --start and --end."
            )


class VideoReader:
    """It decodes the first frame only. `frame_source` gives them all.

    `start` and `end` are seconds from the beginning of the file. A range's first frame is at zero.
    """

    def __init__(
        self,
        path: Path,
        *,
        start: Fraction | None = None,
        end: Fraction | None = None,
        deinterlace: bool = False,
    ) -> None:
        self.path = path
        self.file, self.stream = open_video(path)
        with contextlib.ExitStack() as failure:
            failure.callback(self.close)
            if end is None:
                check_length(path, self.file)
            self.time_range = TimeRange(
                Fraction(self.file.start_time or 0, av.time_base), start, end
            )
            decoder = Decoder(path, self.file, self.stream, self.time_range.start)
            self._rest = self.time_range.cut(decoder)
            self._lead: list[av.Packet[Any]] = []
            first = self._first_frame()
            decoder.drop_frames(self.time_range.end)
            check_size(str(path), first.width, first.height)
            stored = read_stream_info(self.stream, first)
            self.frame_source = FrameSource(
                path=path,
                time_range=self.time_range,
                stored=stored,
                pixel_format=first.format.name,
                first_time=(first.pts or 0) * stored.time_base,
                frame_seconds=1 / (self.stream.average_rate or stored.rate) / (1 + deinterlace),
                deinterlaces=deinterlace,
            )
            if self.frame_source.info.interlaced:
                _log.warning(
                    "The video is interlaced, and its fields will mix. --deinterlace prevents that."
                )
            failure.pop_all()

    def close(self) -> None:
        self.file.close()

    @property
    def is_playlist(self) -> bool:
        return self.file.format.name in ("hls", "concat", "dash", "imf")

    def _first_frame(self) -> av.VideoFrame:
        for item in self._rest:
            if isinstance(item, Frame):
                return item.image
            self._lead.append(item)
        if not self.time_range.is_range:
            raise damaged(self.path, "it has no frames")
        length = f"{self.file.duration / av.time_base:.2f} seconds" if self.file.duration else ""
        raise RelumeError(
            f"{self.path} has no frame between --start and --end. "
            f"Choose a range within its {length or 'length'}."
        )

    def cover(self, stream: av.VideoStream) -> bytes | None:
        """The image of a stream that is cover art, which comes before any frame."""
        if Disposition.attached_pic not in stream.disposition:
            return None
        return next((bytes(p) for p in self._lead if p.stream.index == stream.index), None)

    def expected_frames(self) -> int | None:
        """An estimate, but for a whole file that lists its frames."""
        fields = 1 + self.frame_source.deinterlaces
        if self.stream.frames and not self.time_range.is_range:
            return self.stream.frames * fields
        rate, duration = self.stream.average_rate, self.file.duration
        if not rate or not duration:
            return None
        return (
            max(1, round(self.time_range.length(Fraction(duration, av.time_base)) * rate)) * fields
        )

    def packets(self) -> Iterator["av.Packet[Any]"]:
        """Of the other streams, once."""
        return (p for p in itertools.chain(self._lead, self._rest) if not isinstance(p, Frame))
