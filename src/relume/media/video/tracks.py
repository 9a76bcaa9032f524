"""The streams beside the picture: each is copied, converted, or named as left out."""

import io
import logging
import math
import mimetypes
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Protocol

import av
from av.container import OutputContainer
from av.stream import Discard, Disposition, Stream
from av.subtitles.stream import SubtitleStream

from relume.media.codecs import Container
from relume.media.video import tags
from relume.media.video.reader import VideoReader
from relume.media.video.subtitles import Subtitles

_PRE_ROLL = Fraction(1, 10)  # seconds of sound before zero that a decoder may need
_log = logging.getLogger("relume")


class Track(Protocol):
    @property
    def stream(self) -> Stream: ...

    def convert(self, packet: "av.Packet[Any]") -> list["av.Packet[Any]"]: ...

    def finish(self) -> list["av.Packet[Any]"]: ...


class _Copy:
    def __init__(self, file: OutputContainer, source: Stream) -> None:
        self.stream = file.add_stream_from_template(source, opaque=True)
        self._hides = file.format.name in ("mp4", "mov")  # what lies before zero
        self._last: int | None = None

    def convert(self, packet: "av.Packet[Any]") -> list["av.Packet[Any]"]:
        tick = Fraction(packet.time_base)
        if packet.is_discard and not self._hides and (packet.pts or 0) * tick < -_PRE_ROLL:
            return []
        if packet.dts is not None and self.stream.type != "subtitle":
            # A muxer refuses a time that does not advance, by its own clock.
            step = math.ceil((self.stream.time_base or tick) / tick)
            if self._last is not None and packet.dts < self._last + step:
                packet.dts = self._last + step
                packet.pts = max(packet.dts, packet.pts or 0)
            self._last = packet.dts
        packet.stream = self.stream
        return [packet]

    def finish(self) -> list["av.Packet[Any]"]:
        return []


class _Sound:
    """Sound that has to be encoded again."""

    def __init__(self, file: OutputContainer, source: av.AudioStream, encoder: str) -> None:
        rates = av.Codec(encoder, "w").audio_rates
        decoder = source.codec_context
        rate = decoder.rate if not rates or decoder.rate in rates else 48_000
        channels = decoder.layout.nb_channels
        stream = file.add_stream(encoder, rate, layout=f"{channels}c")
        assert isinstance(stream, av.AudioStream)
        stream.codec_context.bit_rate = 96_000 * channels
        if encoder == "flac" and decoder.format and decoder.format.bits > 16:
            stream.codec_context.format = av.AudioFormat("s32")
        self.stream, self._source = stream, source
        self._end: Fraction | None = None  # seconds

    def convert(self, packet: "av.Packet[Any] | None") -> list["av.Packet[Any]"]:
        try:
            frames = self._source.codec_context.decode(packet)
        except av.InvalidDataError:
            _log.warning("Some sound in stream %d is broken, and is left out.", self._source.index)
            return []
        packets = []
        for frame in frames:
            if frame.pts is not None and frame.time_base:  # what a decoder held back has no time
                time = frame.pts * frame.time_base
                self._end = time if self._end is None else max(time, self._end)
            frame.time_base = Fraction(1, frame.rate)
            frame.pts = round((self._end or 0) * frame.rate)
            self._end = (self._end or 0) + Fraction(frame.samples, frame.rate)
            packets += self.stream.encode(frame)
        return packets

    def finish(self) -> list["av.Packet[Any]"]:
        return self.convert(None) + self.stream.encode(None)


def _fits(container: Container, add: Callable[[OutputContainer], Track], source: Stream) -> bool:
    """Only writing a header tells for sure whether a container takes a stream."""
    try:
        with av.open(io.BytesIO(), "w", container.format) as trial:
            add(trial).stream.disposition = source.disposition
            trial.start_encoding()
    except (av.FFmpegError, ValueError):
        return False
    return True


def _describe(stream: Stream) -> str:
    kind = "cover art" if Disposition.attached_pic in stream.disposition else stream.type
    named = stream.metadata.get("filename") or stream.metadata.get("title") or stream.language
    return f'the "{named}" ' * (named not in (None, "und")) + f"{kind} stream {stream.index}"


def _is_rewritten(stream: Stream, reader: VideoReader) -> bool:
    """MP4 keeps chapters and the timecode as streams, which are made anew from what they say."""
    chapters = stream.discard == Discard.all and bool(reader.file.chapters())
    return chapters or (stream.type == "data" and "timecode" in stream.metadata)


def _attach_cover(file: OutputContainer, stream: Stream, picture: bytes) -> None:
    default = "cover." + {"mjpeg": "jpg"}.get(stream.codec_context.name, stream.codec_context.name)
    name = stream.metadata.get("filename", default)
    kind = stream.metadata.get("mimetype") or mimetypes.guess_type(name)[0] or "image/jpeg"
    file.add_attachment(name, kind, picture)


def add_track(
    file: OutputContainer, container: Container, reader: VideoReader, source: Stream
) -> Track | None:
    """None if the stream's packets are not wanted."""
    name = _describe(source)
    cover = reader.cover(source) if isinstance(source, av.VideoStream) else None
    if _is_rewritten(source, reader):
        return None
    if container.format == "matroska" and (cover or source.type == "attachment"):
        if cover and source.codec_context:
            _attach_cover(file, source, cover)
        else:
            file.add_stream_from_template(source)
        return None
    if source.type == "video" and not cover and reader.span.is_range:
        _log.warning("Only the first picture can be cut to a range, so %s is left out.", name)
        return None

    ways: list[tuple[Callable[[OutputContainer], Track], str | None]] = []
    if source.type != "attachment" and not (cover and container.format != "mp4"):
        unchanged = (
            "Only the first picture is rendered; %s is copied unchanged."
            if source.type == "video" and not cover
            else None
        )
        ways.append((lambda file: _Copy(file, source), unchanged))
    becomes = "The output cannot hold %s as it is; it becomes "
    if isinstance(source, av.AudioStream) and source.codec_context:
        ways.append((lambda f: _Sound(f, source, container.sound), f"{becomes}{container.sound}."))
    decoder = source.codec_context
    if isinstance(source, SubtitleStream) and decoder and decoder.codec.text_sub:
        text = container.subtitles
        ways.append((lambda f: Subtitles(source, f, text), f"{becomes}{text}."))
    for add, warning in ways:
        if _fits(container, add, source):
            if warning:
                _log.warning(warning, name)
            track = add(file)
            tags.copy_stream_tags(source, track.stream, container)
            return track
    _log.warning("The output cannot hold %s, so it is left out.", name)
    return None
