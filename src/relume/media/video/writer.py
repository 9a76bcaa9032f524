"""Writing a video that is like its source in all but the look of its frames."""

import contextlib
import heapq
import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.stream import Disposition

from relume.media.video import matroska, priority, side_data, tags
from relume.media.video.encoding import Encoding
from relume.media.video.reader import VideoReader
from relume.media.video.source import file_url
from relume.media.video.tracks import Track, add_track

_FIRST_PACKETS = 4
_log = logging.getLogger("relume")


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
        self._path, self._encoding, self._traits = path, encoding, encoding.traits
        self._source = source
        self._tracks: dict[int, Track] = {}
        container = encoding.container
        # PyAV cannot tell Matroska's muxer the shape of the pixels, so `write` does.
        self._reshapes = container.is_matroska and self._traits.pixel_aspect not in (None, 1)
        file_tags = tags.current(source.file.metadata)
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
            chapters = source.span.chapters(source.file.chapters())
            for chapter in chapters:
                tags.replace_invalid(chapter["metadata"])
            self._file.set_chapters(chapters)
            with priority.kept():
                self._file.start_encoding()
            failure.pop_all()
        assert (self._video.codec_context.extradata or b"") == encoding.header
        self._check_clock(source.footage.first_time)

    def _matroska_options(self) -> dict[str, str]:
        return {"default_mode": "passthrough", "write_crc32": str(int(not self._reshapes))}

    def _mp4_options(self, source: VideoReader) -> dict[str, str]:
        flags = "+faststart+write_colr" + "+prefer_icc" * ("ICC_PROFILE" in self._traits.side_data)
        if unusual := tags.unusual_for_mp4(tags.current(source.file.metadata)):
            if any(Disposition.attached_pic in s.disposition for s in source.file.streams):
                _log.warning(
                    "Beside cover art, the output may lose the tags %s.", ", ".join(unusual)
                )
            else:
                flags += "+use_metadata_tags"
        timescale = _movie_timescale(source, self._traits.time_base)
        # The boxes for 360-degree and stereo video count as unofficial.
        return {"movflags": flags, "movie_timescale": str(timescale), "strict": "unofficial"}

    def _add_video(self, source: av.VideoStream) -> av.VideoStream:
        encoding = self._encoding
        video = self._file.add_stream(encoding.encoder, self._traits.rate)
        assert isinstance(video, av.VideoStream)
        side_data.carry(self._traits, video, encoding.codec, encoding.container)
        encoding.configure(video.codec_context)
        video.time_base = self._traits.time_base
        if encoding.codec.name == "hevc" and not encoding.container.is_matroska:
            video.codec_context.codec_tag = encoding.codec.tag  # Apple's players need this one
        tags.copy_stream_tags(source, video, encoding.container)
        if self._reshapes:
            video.metadata["title"] = video.metadata.get("title", "") + matroska.ROOM
        return video

    def _settle_timecode(self, source: VideoReader) -> None:
        """A timecode counts frames from the source's first."""
        if source.span.start is None and not source.footage.deinterlaces:
            return
        holders = (self._file.metadata, *(stream.metadata for stream in self._file.streams))
        stale = [(each, key) for each in holders for key in each if key.lower() == "timecode"]
        for holder, key in stale:
            del holder[key]
        if stale:
            _log.warning("The timecode no longer fits the frames, so it is left out.")

    def _check_clock(self, first: Fraction) -> None:
        tick, traits = Fraction(self._video.time_base or 1), self._traits
        if traits.time_base % tick and (first % tick or (1 / traits.rate) % tick):
            _log.warning("The container rounds timestamps to %g ms.", float(tick * 1000))

    def _join(self, pictures: Iterable["av.Packet[Any]"]) -> Iterator["av.Packet[Any]"]:
        """With times of decoding that run on from piece to piece, as one encoder's would."""
        pictures = iter(pictures)
        first = list(itertools.islice(pictures, _FIRST_PACKETS))
        times = sorted(packet.pts or 0 for packet in first)
        # With a longer step than any between the frames, MP4 would lose the start's offset.
        step = min([first[0].duration or 1, *(b - a for a, b in itertools.pairwise(times))])
        shown = [times[0] + n * step for n in range(-self._encoding.codec.reordering, 0)]
        for packet in itertools.chain(first, pictures):
            packet.dts = heapq.heappushpop(shown, packet.pts or 0)
            packet.stream, packet.time_base = self._video, self._traits.time_base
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

    def write(self, pictures: Iterable["av.Packet[Any]"]) -> None:
        """The whole file, from these encoded frames and the source's other streams."""
        others = self._source.packets() if self._tracks else ()
        for packet in heapq.merge(self._join(pictures), others, key=_seconds):
            if packet.stream is self._video:
                self._file.mux(packet)
            elif packet.size and (track := self._tracks.get(packet.stream.index)):
                self._mux_other(track, packet)
        for track in self._tracks.values():
            self._file.mux(track.finish())
        self._file.close()
        if self._reshapes:
            traits, (left, top, right, bottom) = self._traits, self._traits.crop
            shape = Fraction(traits.width - left - right, traits.height - top - bottom)
            aspect = (shape * (traits.pixel_aspect or 1)).limit_denominator(100_000)
            matroska.set_display_aspect(self._path, aspect)

    def close(self) -> None:
        with contextlib.suppress(av.FFmpegError):
            self._file.close()
