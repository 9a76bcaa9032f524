"""Opening a video, or a time range of it: what it is like, and its streams beside the picture."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.stream import Disposition

from relume.errors import RelumeError
from relume.limits import check_size
from relume.media.video import source
from relume.media.video.decoder import Decoder, Frame
from relume.media.video.footage import Footage
from relume.media.video.span import Span
from relume.media.video.traits import read_traits

_log = logging.getLogger("relume")


class VideoReader:
    """It decodes the first frame only. `footage` gives them all.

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
        self.file, self.stream = source.open_video(path)
        with contextlib.ExitStack() as failure:
            failure.callback(self.close)
            if end is None:
                source.check_length(path, self.file)
            self.span = Span(Fraction(self.file.start_time or 0, av.time_base), start, end)
            decoder = Decoder(path, self.file, self.stream, self.span.start)
            self._rest = self.span.cut(decoder)
            self._lead: list[av.Packet[Any]] = []
            first = self._first_frame()
            decoder.drop_frames(self.span.end)
            check_size(str(path), first.width, first.height)
            stored = read_traits(self.stream, first)
            self.footage = Footage(
                path=path,
                span=self.span,
                stored=stored,
                pixel_format=first.format.name,
                first_time=(first.pts or 0) * stored.time_base,
                frame_seconds=1 / (self.stream.average_rate or stored.rate) / (1 + deinterlace),
                deinterlaces=deinterlace,
            )
            if self.footage.traits.interlaced:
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
                return item.picture
            self._lead.append(item)
        if not self.span.is_range:
            raise source.damaged(self.path, "it has no frames")
        length = f"{self.file.duration / av.time_base:.2f} seconds" if self.file.duration else ""
        raise RelumeError(
            f"{self.path} has no frame between --start and --end. "
            f"Choose a range within its {length or 'length'}."
        )

    def cover(self, stream: av.VideoStream) -> bytes | None:
        """The picture of a stream that is cover art, which comes before any frame."""
        if Disposition.attached_pic not in stream.disposition:
            return None
        return next((bytes(p) for p in self._lead if p.stream.index == stream.index), None)

    def expected_frames(self) -> int | None:
        """An estimate, but for a whole file that lists its frames."""
        fields = 1 + self.footage.deinterlaces
        if self.stream.frames and not self.span.is_range:
            return self.stream.frames * fields
        rate, duration = self.stream.average_rate, self.file.duration
        if not rate or not duration:
            return None
        return max(1, round(self.span.length(Fraction(duration, av.time_base)) * rate)) * fields

    def packets(self) -> Iterator["av.Packet[Any]"]:
        """Of the other streams, once."""
        return (p for p in itertools.chain(self._lead, self._rest) if not isinstance(p, Frame))
