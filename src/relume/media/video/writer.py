"""Writing a video that is like its source in all but the look of its frames.

Each of the other streams is copied, converted (text subtitles), or named as left out.
"""

import contextlib
import heapq
import io
import itertools
import logging
import math
import mimetypes
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import av
from av.container import OutputContainer
from av.stream import Discard, Disposition, Stream
from av.subtitles.stream import SubtitleStream
from av.subtitles.subtitle import AssSubtitle, SubtitleSet

from relume.media.video import side_data
from relume.media.video.codecs import VideoContainer
from relume.media.video.container import (
    ROOM,
    copy_stream_tags,
    current_tags,
    file_url,
    replace_invalid_tags,
    set_display_aspect,
    unusual_for_mp4,
)
from relume.media.video.encoding import Encoding, keep_priority
from relume.media.video.reader import VideoReader

TICK = Fraction(1, 1000)
_LONGEST = 10_000  # ticks, for a line that does not say when it ends

_PRE_ROLL = Fraction(1, 10)  # seconds of sound before zero that a decoder may need

_FIRST_PACKETS = 4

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


def _fits(
    container: VideoContainer, add: Callable[[OutputContainer], Track], source: Stream
) -> bool:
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


def _attach_cover(file: OutputContainer, stream: Stream, image: bytes) -> None:
    default = "cover." + {"mjpeg": "jpg"}.get(stream.codec_context.name, stream.codec_context.name)
    name = stream.metadata.get("filename", default)
    kind = stream.metadata.get("mimetype") or mimetypes.guess_type(name)[0] or "image/jpeg"
    file.add_attachment(name, kind, image)


def add_track(
    file: OutputContainer, container: VideoContainer, reader: VideoReader, source: Stream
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
    if source.type == "video" and not cover and reader.time_range.is_range:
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
            copy_stream_tags(source, track.stream, container)
            return track
    _log.warning("The output cannot hold %s, so it is left out.", name)
    return None


def _movie_timescale(source: VideoReader, tick: Fraction) -> int:
    """MP4 states when each track starts in these units, and chapters in 31 bits of them."""
    ticks = [tick, *(stream.time_base for stream in source.file.streams.audio)]
    exact = math.lcm(1000, *(each.denominator for each in ticks if each))
    seconds = (source.file.duration or 0) // av.time_base + 1 if source.file.chapters() else 1
    return next((n for n in (exact, tick.denominator) if 1000 <= n < 2**30 / seconds), 1000)


def _seconds(packet: "av.Packet[Any]") -> float:
    return -math.inf if packet.dts is None else float(packet.dts * packet.time_base)


class VideoWriter:
    """Settles on creation what it cannot keep, and says so. Call `write`, and always `close`."""

    def __init__(self, path: Path, source: VideoReader, encoding: Encoding) -> None:
        self._path, self._encoding, self._info = path, encoding, encoding.info
        self._source = source
        self._tracks: dict[int, Track] = {}
        container = encoding.container
        # PyAV cannot tell Matroska's muxer the shape of the pixels, so `write` does.
        self._reshapes = container.is_matroska and self._info.pixel_aspect not in (None, 1)
        file_tags = current_tags(source.file.metadata)
        options = self._matroska_options() if container.is_matroska else self._mp4_options(source)
        # The muxer would otherwise shift all streams to make the earliest timestamp zero.
        options["avoid_negative_ts"] = "disabled"
        # `write` brings the streams in step, so the muxer need hold few packets to interleave them.
        options["max_interleave_delta"] = str(av.time_base)
        self._file = av.open(file_url(path), "w", container.format, container_options=options)
        with contextlib.ExitStack() as failure:
            failure.callback(self.close)
            for stream in source.file.streams:
                if stream.index == source.stream.index:
                    self._video = self._add_video(source.stream)
                elif track := add_track(self._file, container, source, stream):
                    self._tracks[stream.index] = track
            self._file.metadata.update(file_tags)
            self._settle_timecode(source)
            chapters = source.time_range.chapters(source.file.chapters())
            for chapter in chapters:
                replace_invalid_tags(chapter["metadata"])
            self._file.set_chapters(chapters)
            with keep_priority():
                self._file.start_encoding()
            failure.pop_all()
        assert (self._video.codec_context.extradata or b"") == encoding.header
        self._check_clock(source.frame_source.first_time)

    def _matroska_options(self) -> dict[str, str]:
        return {"default_mode": "passthrough", "write_crc32": str(int(not self._reshapes))}

    def _mp4_options(self, source: VideoReader) -> dict[str, str]:
        flags = "+faststart+write_colr"
        if "ICC_PROFILE" in self._info.side_data:
            flags += "+prefer_icc"
        if unusual := unusual_for_mp4(current_tags(source.file.metadata)):
            if any(Disposition.attached_pic in s.disposition for s in source.file.streams):
                _log.warning(
                    "Beside cover art, the output may lose the tags %s.", ", ".join(unusual)
                )
            else:
                flags += "+use_metadata_tags"
        timescale = _movie_timescale(source, self._info.time_base)
        # The boxes for 360-degree and stereo video count as unofficial.
        return {"movflags": flags, "movie_timescale": str(timescale), "strict": "unofficial"}

    def _add_video(self, source: av.VideoStream) -> av.VideoStream:
        encoding = self._encoding
        video = self._file.add_stream(encoding.encoder, self._info.rate)
        assert isinstance(video, av.VideoStream)
        side_data.carry(self._info, video, encoding.codec, encoding.container)
        encoding.configure(video.codec_context)
        video.time_base = self._info.time_base
        if encoding.codec.name == "hevc" and not encoding.container.is_matroska:
            video.codec_context.codec_tag = encoding.codec.tag  # Apple's players need this one
        copy_stream_tags(source, video, encoding.container)
        if self._reshapes:
            video.metadata["title"] = video.metadata.get("title", "") + ROOM
        return video

    def _settle_timecode(self, source: VideoReader) -> None:
        """A timecode counts frames from the source's first."""
        if source.time_range.start is None and not source.frame_source.deinterlaces:
            return
        holders = (self._file.metadata, *(stream.metadata for stream in self._file.streams))
        stale = [(each, key) for each in holders for key in each if key.lower() == "timecode"]
        for holder, key in stale:
            del holder[key]
        if stale:
            _log.warning("The timecode no longer fits the frames, so it is left out.")

    def _check_clock(self, first: Fraction) -> None:
        tick, info = Fraction(self._video.time_base or 1), self._info
        if info.time_base % tick and (first % tick or (1 / info.rate) % tick):
            _log.warning("The container rounds timestamps to %g ms.", float(tick * 1000))

    def _join(self, images: Iterable["av.Packet[Any]"]) -> Iterator["av.Packet[Any]"]:
        """With times of decoding that run on from piece to piece, as one encoder's would."""
        images = iter(images)
        first = list(itertools.islice(images, _FIRST_PACKETS))
        times = sorted(packet.pts or 0 for packet in first)
        # With a longer step than any between the frames, MP4 would lose the start's offset.
        step = min([first[0].duration or 1, *(b - a for a, b in itertools.pairwise(times))])
        shown = [times[0] + n * step for n in range(-self._encoding.codec.reordering, 0)]
        for packet in itertools.chain(first, images):
            packet.dts = heapq.heappushpop(shown, packet.pts or 0)
            packet.stream, packet.time_base = self._video, self._info.time_base
            yield packet

    def _mux_other(self, track: Track, packet: "av.Packet[Any]") -> None:
        index = packet.stream.index
        for converted in track.convert(packet):
            try:
                self._file.mux(converted)
            except av.InvalidDataError:  # a muxer parses some sound, such as a broadcast's AAC
                if track.stream.type != "audio":
                    raise
                _log.warning("Some sound in stream %d is broken, and is left out.", index)

    def write(self, images: Iterable["av.Packet[Any]"]) -> None:
        """The whole file, from these encoded frames and the source's other streams."""
        others = self._source.packets() if self._tracks else ()
        for packet in heapq.merge(self._join(images), others, key=_seconds):
            if packet.stream is self._video:
                self._file.mux(packet)
            elif packet.size and (track := self._tracks.get(packet.stream.index)):
                self._mux_other(track, packet)
        for track in self._tracks.values():
            self._file.mux(track.finish())
        self._file.close()
        if self._reshapes:
            info, (left, top, right, bottom) = self._info, self._info.crop
            shape = Fraction(info.width - left - right, info.height - top - bottom)
            aspect = (shape * (info.pixel_aspect or 1)).limit_denominator(100_000)
            set_display_aspect(self._path, aspect)

    def close(self) -> None:
        with contextlib.suppress(av.FFmpegError):
            self._file.close()
