"""A video's frames, which any process can read again from any point."""

import copy
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

import av

from relume.errors import RelumeError
from relume.limits import check_size
from relume.media.video import fields, source
from relume.media.video.decoder import Decoder, Frame
from relume.media.video.pixel_formats import Converter
from relume.media.video.span import Span
from relume.media.video.traits import Traits, coding_of

_RUN_UP = 2  # frames, since a deinterlaced one depends on the one before
_log = logging.getLogger("relume")


@dataclass(frozen=True, kw_only=True)
class Footage:
    """Every frame comes with the size, pixel format and coding of the first."""

    path: Path
    span: Span
    stored: Traits
    pixel_format: str
    first_time: Fraction  # seconds
    frame_seconds: Fraction  # from one to the next, on average
    deinterlaces: bool

    @property
    def traits(self) -> Traits:
        """Those of the frames that come out."""
        return fields.as_fields(self.stored) if self.deinterlaces else self.stored

    def frames(self, near: int | None = None) -> Generator[Frame]:
        """All of them, or those from somewhere before the timestamp `near`.

        Where the file's timestamps had to be mended, frames after a jump may get other ones.
        """
        jump = None if near is None else near * self.traits.time_base - _RUN_UP / self.stored.rate
        file, stream = source.open_video(self.path)
        with file:
            if jump is None or jump <= self.first_time:
                items = copy.copy(self.span).cut(Decoder(self.path, file, stream, self.span.start))
                frames: Iterator[Frame] = (item for item in items if isinstance(item, Frame))
            else:
                frames = self.span.within(Decoder(self.path, file, stream, jump + self.span.origin))
            frames = self._alike(frames)
            yield from fields.deinterlaced(frames, self.stored) if self.deinterlaces else frames

    def _alike(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        traits, warned = self.stored, False
        first = last = self.pixel_format, traits.width, traits.height
        convert = Converter(*first, traits.coding)
        for picture, follows in frames:
            shape = picture.format.name, picture.width, picture.height
            check_size(str(self.path), *shape[1:])
            if shape[1:] != first[1:] and not warned:
                warned = True
                _log.warning(
                    "The video changes size, first to %dx%d; all of it is scaled to %dx%d.",
                    *shape[1:],
                    *first[1:],
                )
            self._check_transfer(picture)
            coding = coding_of(picture, traits.coding.matrix)
            if shape != first or coding != traits.coding:
                picture = convert(picture, coding)
            yield Frame(picture, follows and shape == last)
            last = shape

    def _check_transfer(self, picture: av.VideoFrame) -> None:
        now = replace(self.stored, transfer=picture.color_trc)
        if now.transfer != self.stored.transfer and (now.is_hdr or self.stored.is_hdr):
            raise RelumeError(
                f"{self.path} changes between kinds of HDR and SDR at "
                f"{float(self.span.seconds_in(picture)):.3f} seconds. "
                "Render the parts one by one, with --start and --end."
            )
