"""What the segment runner needs of a video, a sequence or a folder."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from relume.errors import RelumeError
from relume.geometry import Size
from relume.jobs.networks import Networks
from relume.jobs.room import Room
from relume.jobs.settings import Settings

UNCOUNTED = -1  # a mark's place, where it stands for the first frame at or after its time


class Mark(NamedTuple):
    """One frame of a video, or one file of a sequence or folder."""

    place: int  # counted from 0
    time: int = 0  # by which it is found again: a video's timestamp, or else the place
    checksum: int = 0  # of what was read for it


@dataclass
class Written:
    frames: int = 0
    failures: list[tuple[str, str]] = field(default_factory=list)  # a file's name, and why


def changed_midway() -> RelumeError:
    return RelumeError(
        "The input no longer reads as it did earlier in this job. Put the first one back, or start "
        "again with --overwrite and without --resume."
    )


class Cursor(Protocol):
    """A place in a job. Each frame is either shown or written."""

    @property
    def at(self) -> Mark | None:
        """The frame whose turn it is, or None after the last."""

    def show(self) -> None:
        """Pass the frame to the networks, for their history alone."""

    def writing(
        self, scratch: Path, written: Written, *, overwrite: bool
    ) -> AbstractContextManager[Callable[[], None]]:
        """Gives what renders and writes one frame. When the block ends, all are on the disk.

        Files that are left in `scratch` are kept with the segment.
        """


class Job(Protocol):
    """It can be pickled, and gives the same frames in any process."""

    @property
    def settings(self) -> Settings: ...

    @property
    def is_stream(self) -> bool:
        """Whether history passes from frame to frame."""

    @property
    def outputs(self) -> list[Path]:
        """Each frame's file. A video has none, since its segments hold the frames."""

    @property
    def inputs(self) -> list[Path]:
        """Every file that it reads."""

    def frame_size(self) -> Size: ...

    def marks(self) -> Generator[Mark]: ...

    def guess(self, place: int) -> Mark:
        """Somewhere near that frame, found without reading any."""

    def open(
        self, networks: Networks, room: Room, start: Mark | None
    ) -> AbstractContextManager[Cursor]: ...
