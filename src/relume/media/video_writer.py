"""Writing a video that is like its source in all but the look of its frames."""

import io
import logging
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.stream import Stream

from relume.arrays import Array
from relume.media.codecs import Codec, Container
from relume.media.video_colour import Colour
from relume.media.video_reader import VideoReader, file_url

_log = logging.getLogger("relume")
_STALE_TAGS = ("DURATION", "BPS", "NUMBER_OF_", "_STATISTICS_", "ENCODER")


def _can_copy(stream: Stream, container: Container) -> bool:
    """Only writing a header tells for sure whether a container takes a stream."""
    try:
        with av.open(io.BytesIO(), "w", container.format) as trial:
            if stream.type == "attachment":  # a container needs at least one real stream
                return container.format == "matroska"
            trial.add_stream_from_template(stream, opaque=True)
            trial.start_encoding()
    except (av.FFmpegError, ValueError):
        return False
    return True


def _copy_tags(source: Stream, copy: Stream) -> None:
    tags = source.metadata.items()
    copy.metadata.update({k: v for k, v in tags if not k.upper().startswith(_STALE_TAGS)})
    copy.disposition = source.disposition


@dataclass
class _Sound:
    """A sound track that has to be encoded again."""

    stream: av.AudioStream
    end: Fraction = Fraction(0)  # seconds

    def convert(self, packet: "av.Packet[Any]") -> "list[av.Packet[Any]]":
        packets = []
        for frame in packet.decode():
            assert isinstance(frame, av.AudioFrame)
            if frame.pts is not None and frame.time_base:  # what a decoder held back has no time
                self.end = frame.pts * frame.time_base
            frame.time_base = Fraction(1, frame.rate)
            frame.pts = round(self.end * frame.rate)
            self.end += Fraction(frame.samples, frame.rate)
            packets += self.stream.encode(frame)
        return packets


class VideoWriter:
    """Settles on creation what it cannot keep, and says so."""

    def __init__(self, path: Path, source: VideoReader, container: Container, codec: Codec) -> None:
        self.colour = Colour(source.first_frame(), av.Codec(codec.encoder, "w"))
        # The muxer would otherwise shift all streams to make the earliest timestamp zero.
        options = {"avoid_negative_ts": "disabled"}
        self._file = av.open(file_url(path), "w", container.format, container_options=options)
        self._copies: dict[int, Stream] = {}
        self._sounds: dict[int, _Sound] = {}
        self._durations: dict[int, int] = {}  # by timestamp, while the encoder holds the frame
        self._last: tuple[int, int] | None = None
        self._video = self._add_video(source.stream, codec)
        for stream in source.container.streams:
            if stream.index != source.stream.index:
                self._add_other(stream, container)
        self._file.metadata.update(source.container.metadata)
        self._file.set_chapters(source.container.chapters())

    def _add_video(self, source: av.VideoStream, codec: Codec) -> av.VideoStream:
        colour, rate = self.colour, source.guessed_rate or source.average_rate or Fraction(25)
        self._time_base = source.time_base or 1 / rate
        self._usual_duration = max(1, round(1 / (rate * self._time_base)))
        video = self._file.add_stream(codec.encoder, rate, dict(codec.options))
        assert isinstance(video, av.VideoStream)
        context = video.codec_context
        video.time_base = context.time_base = self._time_base
        context.width, context.height = colour.width, colour.height
        context.pix_fmt = colour.pixel_format
        context.colorspace, context.color_range = colour.matrix, colour.range
        context.color_trc, context.color_primaries = colour.transfer, colour.primaries
        if source.sample_aspect_ratio:
            context.sample_aspect_ratio = source.sample_aspect_ratio
        if colour.display:
            video.set_display_matrix(colour.display)
        _copy_tags(source, video)
        return video

    def _add_other(self, stream: Stream, container: Container) -> None:
        name = f"{stream.type} stream {stream.index}"
        added: Stream
        if stream.type != "video" and _can_copy(stream, container):
            added = self._copies[stream.index] = self._file.add_stream_from_template(
                stream, opaque=True
            )
        elif isinstance(stream, av.AudioStream) and stream.codec_context is not None:
            _log.warning(
                "The output cannot hold %s as it is; it becomes %s.", name, container.sound
            )
            rate = stream.rate if container.sound == "flac" else 48000
            channels = stream.layout.nb_channels
            added = self._file.add_stream(container.sound, rate, layout=f"{channels}c")
            assert isinstance(added, av.AudioStream)
            added.bit_rate = 96_000 * channels
            self._sounds[stream.index] = _Sound(added)
        else:
            _log.warning("The output cannot hold %s, so it is left out.", name)
            return
        _copy_tags(stream, added)

    def write_frame(self, pixels: Array, like: av.VideoFrame) -> None:
        """Add upright RGB `pixels` at the time of the source's frame `like`."""
        time = like.pts
        if time is None or (self._last and time <= self._last[0]):
            if time is not None:
                _log.warning("The video's timestamps run backwards; such frames get new ones.")
            time = sum(self._last or ())
        self._last = time, like.duration or self._usual_duration
        self._durations[time] = self._last[1]
        frame = self.colour.from_rgb(pixels)
        frame.pts, frame.time_base = time, self._time_base
        self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._video.encode(frame):
            packet.duration = self._durations.pop(packet.pts or 0, self._usual_duration)
            self._file.mux(packet)

    def write_packet(self, packet: "av.Packet[Any]") -> None:
        index = packet.stream.index
        if index in self._copies and packet.size:
            packet.stream = self._copies[index]
            self._file.mux(packet)
        elif index in self._sounds:
            self._file.mux(self._sounds[index].convert(packet))

    def finish(self) -> None:
        self._encode(None)
        for sound in self._sounds.values():
            self._file.mux(sound.stream.encode(None))
        self._file.close()

    def close(self) -> None:
        self._file.close()
