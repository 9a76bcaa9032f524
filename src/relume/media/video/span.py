"""Cutting a time range out of a video's frames, packets and chapters."""

from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import av
from av.stream import Disposition

from relume.media.video.decoder import Decoder, Frame

if TYPE_CHECKING:
    from av.container.core import Chapter

_ROUNDING = Fraction(1, 2000)  # Matroska's times are whole milliseconds
_PAUSE = Fraction(1, 4)  # a frame that shows this far into the range belongs to it


class Span:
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

    def seconds_in(self, picture: av.VideoFrame) -> Fraction:
        """How far into the source a frame of `cut` is."""
        return _time(picture) + self.origin - self._zero

    def cut(self, decoder: Decoder) -> Iterator["Frame | av.Packet[Any]"]:
        if not self.is_range:
            yield from decoder
            return
        waiting: list[av.Packet[Any]] | None = []  # until the first frame settles the origin
        showing: Frame | None = None
        for item in decoder:
            if isinstance(item, Frame):
                time = _time(item.picture)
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
                    self.origin = _time(frames[0].picture) if self.start is not None else Fraction()
                    yield from filter(self._trim, waiting)
                    waiting = showing = None
                for frame in frames:
                    frame.picture.pts = _ticks(frame.picture, _time(frame.picture) - self.origin)
                    yield frame
            elif waiting is not None:
                waiting += [item] * self._reaches(item, self.start)
            elif self._trim(item):
                yield item

    def within(self, decoder: Decoder) -> Iterator[Frame]:
        """The frames of `cut` once it has settled the origin, from wherever `decoder` begins."""
        for item in decoder:
            if isinstance(item, Frame):
                time = _time(item.picture)
                if self.end is not None and time >= self.end:
                    return
                if self.start is None or time >= self.start:
                    item.picture.pts = _ticks(item.picture, time - self.origin)
                    yield item

    def _from_start(self, frame: Frame, until: Fraction) -> Frame:
        assert self.start is not None
        start, picture = self.start + _ROUNDING, frame.picture
        picture.pts = _ticks(picture, start)
        picture.duration = _ticks(picture, min(until, self.end or until) - start)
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


def _time(picture: av.VideoFrame) -> Fraction:
    return (picture.pts or 0) * (picture.time_base or Fraction(1))


def _ticks(picture: av.VideoFrame, seconds: Fraction) -> int:
    return round(seconds / (picture.time_base or 1))
