"""Reading a video, or a time range of it, as like frames and the other streams' packets."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.stream import Disposition

from relume.errors import RelumeError
from relume.limits import check_size
from relume.media.video import source, traits
from relume.media.video.decoder import Decoder, Frame
from relume.media.video.fields import deinterlaced
from relume.media.video.pixel_formats import Converter
from relume.media.video.span import Span

_log = logging.getLogger("relume")


class VideoReader:
    """Iterate it once. Every frame has the size, pixel format and coding of the first.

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
        self.path, self.deinterlaces = path, deinterlace
        self.file, self.stream = source.open_video(path)
        with contextlib.ExitStack() as failure:
            failure.callback(self.close)
            if end is None:
                source.check_length(path, self.file)
            zero = Fraction(self.file.start_time or 0, av.time_base)
            self.span = Span(zero, start, end)
            self._rest = self._items()
            self._lead = self._up_to_first_frame()
            failure.pop_all()
        if self.traits.interlaced:
            _log.warning(
                "The video is interlaced, and its fields will mix. --deinterlace prevents that."
            )

    def close(self) -> None:
        self.file.close()

    def _items(self) -> Iterator["Frame | av.Packet[Any]"]:
        decoder = Decoder(self.path, self.file, self.stream, self.span.start)
        items = self._alike(self.span.cut(decoder))
        for first in items:
            if isinstance(first, Frame):
                break
            yield first
        else:
            return
        items = itertools.chain([first], items)
        if self.deinterlaces:
            stored = self.traits
            self.traits = replace(
                stored,
                field_order=traits.PROGRESSIVE,
                rate=stored.rate * 2,
                time_base=stored.time_base / 2,
            )
            items = deinterlaced(items, stored)
        yield from items

    def _alike(
        self, items: Iterator["Frame | av.Packet[Any]"]
    ) -> Iterator["Frame | av.Packet[Any]"]:
        first, last, warned = None, None, False
        for item in items:
            if not isinstance(item, Frame):
                yield item
                continue
            picture = item.picture
            shape = picture.format.name, picture.width, picture.height
            check_size(str(self.path), *shape[1:])
            if first is None:
                first = last = shape
                self.traits = traits.read_traits(self.stream, picture)
                convert = Converter(*shape, self.traits.coding)
            if shape[1:] != first[1:] and not warned:
                warned = True
                _log.warning(
                    "The video changes size, first to %dx%d; all of it is scaled to %dx%d.",
                    *shape[1:],
                    *first[1:],
                )
            self._check_transfer(picture)
            coding = traits.coding_of(picture, self.traits.coding.matrix)
            if shape != first or coding != self.traits.coding:
                picture = convert(picture, coding)
            yield Frame(picture, item.follows and shape == last)
            last = shape

    def _check_transfer(self, picture: av.VideoFrame) -> None:
        now = replace(self.traits, transfer=picture.color_trc)
        if now.transfer != self.traits.transfer and (now.is_hdr or self.traits.is_hdr):
            raise RelumeError(
                f"{self.path} changes between kinds of HDR and SDR at "
                f"{float(self.span.seconds_in(picture)):.3f} seconds. "
                "Render the parts one by one, with --start and --end."
            )

    def _up_to_first_frame(self) -> list["Frame | av.Packet[Any]"]:
        lead = []
        for item in self._rest:
            lead.append(item)
            if isinstance(item, Frame):
                self.first_time = (item.picture.pts or 0) * self.traits.time_base
                return lead
        if not self.span.is_range:
            raise source.damaged(self.path, "it has no frames")
        length = f"{self.file.duration / av.time_base:.2f} seconds" if self.file.duration else ""
        raise RelumeError(
            f"{self.path} has no frame between --start and --end. "
            f"Choose a range within its {length or 'length'}."
        )

    def cover(self, stream: av.VideoStream) -> bytes | None:
        """The picture of a stream that is cover art, which comes before any frame."""
        if Disposition.attached_pic in stream.disposition:
            for item in self._lead:
                if not isinstance(item, Frame) and item.stream.index == stream.index:
                    return bytes(item)
        return None

    def expected_frames(self) -> int | None:
        """An estimate, but for a whole file that lists its frames."""
        fields = 1 + self.deinterlaces
        if self.stream.frames and not self.span.is_range:
            return self.stream.frames * fields
        rate, duration = self.stream.average_rate, self.file.duration
        if not rate or not duration:
            return None
        return max(1, round(self.span.length(Fraction(duration, av.time_base)) * rate)) * fields

    def __iter__(self) -> Iterator["Frame | av.Packet[Any]"]:
        lead, self._lead = self._lead[::-1], []
        while lead:
            yield lead.pop()
        yield from self._rest
