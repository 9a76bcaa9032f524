"""Converting text subtitles for a container that does not hold their format."""

import logging
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.container import OutputContainer
from av.subtitles.stream import SubtitleStream
from av.subtitles.subtitle import AssSubtitle, SubtitleSet

TICK = Fraction(1, 1000)
_LONGEST = 10_000  # ticks, for a line that does not say when it ends
_log = logging.getLogger("relume")


class _Line(NamedTuple):
    start: int
    end: int
    event: bytes  # as ASS has it, which is how FFmpeg decodes all text: 8 fields, then the text


def _text(event: bytes) -> bytes:
    return event.split(b",", 8)[-1]


class Subtitles:
    def __init__(self, source: SubtitleStream, file: OutputContainer, encoder: str) -> None:
        stream = file.add_stream(encoder)
        assert isinstance(stream, SubtitleStream)
        self._decoder, self.stream = source.codec_context, stream
        self._decoder.open(strict=False)
        stream.codec_context.subtitle_header = self._decoder.subtitle_header
        stream.time_base = stream.codec_context.time_base = TICK
        # MP4 shows one sample at a time, so lines that overlap are joined into one.
        self._joins = stream.codec_context.name == "mov_text"
        self._showing: list[_Line] = []

    def _packet(self, line: _Line) -> "av.Packet[Any]":
        subtitle = SubtitleSet.create(line.event, 0, line.end - line.start)
        packet = self.stream.codec_context.encode_subtitle(subtitle)
        packet.pts = packet.dts = line.start
        packet.stream, packet.time_base = self.stream, TICK
        return packet

    def _until(self, time: float) -> list["av.Packet[Any]"]:
        packets = []
        while self._showing and (start := self._showing[0].start) < time:
            end = int(min(time, *(line.end for line in self._showing)))
            first, *others = (line.event for line in self._showing)
            packets.append(
                self._packet(_Line(start, end, rb"\N".join([first, *map(_text, others)])))
            )
            self._showing = [line._replace(start=end) for line in self._showing if line.end > end]
        return packets

    def convert(self, packet: "av.Packet[Any]") -> list["av.Packet[Any]"]:
        if packet.pts is None:
            return []
        start = max(0, round(packet.pts * packet.time_base / TICK))
        length = round((packet.duration or 0) * packet.time_base / TICK)
        try:
            decoded = self._decoder.decode2(packet) or ()
        except av.FFmpegError:
            _log.warning(
                "A subtitle at %.1f seconds cannot be read, and is left out.", start * TICK
            )
            return []
        events = [part.ass for part in decoded if isinstance(part, AssSubtitle) and _text(part.ass)]
        if not self._joins:
            return [self._packet(_Line(start, start + (length or _LONGEST), e)) for e in events]
        packets = self._until(start)
        start = max([start] + [line.start for line in self._showing])
        self._showing += [_Line(start, start + (length or _LONGEST), event) for event in events]
        return packets

    def finish(self) -> list["av.Packet[Any]"]:
        return self._until(float("inf"))
