"""A video's segments: reading, rendering and encoding run side by side, on a few frames."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import av

from relume.errors import RelumeError
from relume.geometry import Size
from relume.jobs.guides import GuideFiles
from relume.jobs.networks import Networks
from relume.jobs.overlap import Peeking, ahead, behind
from relume.jobs.room import Room
from relume.jobs.segments.job import UNCOUNTED, Mark, Written, changed_midway
from relume.jobs.settings import Settings
from relume.jobs.video_frames import Frames, Work
from relume.media.video.decoder import Frame
from relume.media.video.encoding import Encoding
from relume.media.video.footage import Footage
from relume.media.video.pieces import PieceWriter
from relume.media.video.planes import Planes
from relume.pipeline.stage import StageInputs

PIECE = "frames.packets"
_DEPTH = 2  # frames read ahead, and as many that wait to be written
_HELD = 150  # bytes a pixel, in the queues and the codecs
_log = logging.getLogger("relume")


@dataclass(frozen=True)
class Clip:
    """A video as a job of segments."""

    footage: Footage
    encoding: Encoding
    settings: Settings

    @property
    def is_stream(self) -> bool:
        return True

    @property
    def outputs(self) -> list[Path]:
        return []

    @property
    def inputs(self) -> list[Path]:
        guides = self.settings.sources.values()
        return [self.footage.path, *(path for path in guides if isinstance(path, Path))]

    def frame_size(self) -> Size:
        return Size(*self.footage.traits.upright_size)

    def _marked(self, frames: Iterator[Frame], first: int) -> Iterator[tuple[Mark, Frame]]:
        planes = Planes(self.footage.traits, self.encoding.traits)
        for place, (picture, follows) in enumerate(frames, first):
            stored = planes.stored(picture)
            yield Mark(place, stored.pts or 0, planes.checksum(stored)), Frame(stored, follows)

    def _frames(self, start: Mark | None) -> Generator[tuple[Mark, Frame]]:
        """In the output's format. A jump is trusted only if it lands on the very same frame."""
        if start and start.place:
            with contextlib.closing(self.footage.frames(start.time)) as frames:
                near = itertools.dropwhile(lambda f: (f.picture.pts or 0) < start.time, frames)
                marked = self._marked(near, start.place)
                first_found = list(itertools.islice(marked, 1))
                if start.place == UNCOUNTED or start in (mark for mark, _ in first_found):
                    yield from itertools.chain(first_found, marked)
                    return
            _log.info("The video cannot be entered midway, so it is decoded from its start.")
        first = start.place if start else 0
        with contextlib.closing(self.footage.frames()) as frames:
            marked = self._marked(itertools.islice(frames, first, None), first)
            if not (found := next(marked, None)) or (start and found[0] != start):
                raise changed_midway()
            yield from itertools.chain([found], marked)

    def marks(self) -> Generator[Mark]:
        with contextlib.closing(self._frames(None)) as frames:
            yield from (mark for mark, _ in frames)

    def guess(self, place: int) -> Mark:
        seconds = self.footage.first_time + place * self.footage.frame_seconds
        return Mark(UNCOUNTED, round(seconds / self.footage.traits.time_base))

    @contextlib.contextmanager
    def open(self, networks: Networks, room: Room, start: Mark | None) -> Iterator["_Cursor"]:
        history = self.settings.estimation is not None
        factor = self.settings.upscaling.factor if self.settings.upscaling else 1
        room.check(self.footage.path, *self.frame_size(), _HELD * factor**2, history=history)
        frames = Frames(self.footage.traits, self.encoding.traits, self.settings)

        def unpack(mark: Mark, frame: Frame) -> Work:
            work = frames.unpack(mark, frame)
            if networks.renderer:
                work.sent = networks.renderer.upload(work.shown)
            return work

        with (
            contextlib.closing(self._frames(start)) as marked,
            ahead(itertools.starmap(unpack, marked), _DEPTH) as works,
        ):
            yield _Cursor(self, frames, networks, Peeking(works))


@contextlib.contextmanager
def encoding_errors(clip: Clip) -> Iterator[None]:
    name, size = clip.encoding.codec.name, Size(*clip.encoding.traits.upright_size)
    try:
        yield
    except MemoryError as error:
        raise RelumeError(
            f"There is not enough memory to encode {size} frames as {name}. "
            "Try --codec ffv1, or fewer --threads."
        ) from error
    except av.FFmpegError as error:
        if isinstance(error, OSError):  # a full disk, say, which is reported with the output's name
            raise OSError(error.errno, error.strerror) from error
        raise RelumeError(
            f"Cannot encode {clip.footage.path} as {name} in {clip.encoding.container.format} "
            f"({error.strerror}). Try another codec or container: .mkv with ffv1 takes the most."
        ) from error


class _Cursor:
    def __init__(self, clip: Clip, frames: Frames, networks: Networks, works: Peeking[Work]):
        self._clip, self._frames, self._networks, self._works = clip, frames, networks, works
        self._guides = GuideFiles(clip.settings).of_frame(None)
        if renderer := networks.renderer:
            self._guides = {name: renderer.upload(p) for name, p in self._guides.items()}

    @property
    def at(self) -> Mark | None:
        return work.mark if (work := self._works.peek()) else None

    def _render(self) -> Work:
        work, settings = self._works.take(), self._clip.settings
        motion, reset = settings.estimation, not work.follows
        if renderer := self._networks.renderer:
            rendered = renderer.process(
                work.sent,
                StageInputs(controls=settings.controls, motion=motion, reset=reset, **self._guides),
            )
            work.fetch = renderer.download(rendered)
        if self._networks.upscaler:
            signal = self._frames.rendered(work)
            signal = signal.clip(0, 1) if signal.dtype.kind == "f" else signal
            work.larger = self._networks.upscale(signal, motion=motion, reset=reset)
        return work

    def show(self) -> None:
        self._render()

    @contextlib.contextmanager
    def writing(
        self, scratch: Path, written: Written, *, overwrite: bool
    ) -> Iterator[Callable[[], None]]:
        def write() -> None:
            put(self._render())
            written.frames += 1

        def encode(work: Work) -> None:
            piece.write(self._frames.pack(work))

        encoding = replace(self._clip.encoding, threads=self._networks.threads)
        with encoding_errors(self._clip), (scratch / PIECE).open("wb") as file:
            piece = PieceWriter(file, encoding)
            with behind(encode, _DEPTH) as put:
                yield write
            piece.finish()
