"""Rendering segments with one loaded model, in this process or in a cluster's."""

import contextlib
import itertools
import math
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from relume.files import checksum
from relume.geometry import Size
from relume.jobs.networks import Networks
from relume.jobs.room import Room
from relume.jobs.segments import history, pace
from relume.jobs.segments.job import Cursor, Job, Mark, Written, changed_midway
from relume.jobs.segments.store import HISTORY, Segment, Store
from relume.jobs.setup import Ran, Setup


class Order(NamedTuple):
    """A segment that needs no other's result, so that any worker can render it at any time."""

    first: int
    length: int
    lead: Mark  # where reading begins. Frames from here to `first` only warm the history.
    counter: int  # the frames between the last cut and `lead`
    checksum: int | None  # of its marks, if they are known
    after: int | None = None  # the committed segment from whose history it goes on


class Stretch(NamedTuple):
    """Frames that have been searched for cuts."""

    until: float
    marks: list[Mark]
    afresh: list[bool]  # whether history starts afresh at each

    @property
    def is_whole(self) -> bool:
        """Otherwise the job ends in it."""
        return bool(self.marks) and self.marks[-1].time >= self.until


@dataclass(frozen=True)
class Draft:
    folder: Path
    segment: Segment


def checksum_of(marks: Iterable[Mark]) -> int:
    return zlib.crc32(b"".join(mark.checksum.to_bytes(4, "little") for mark in marks))


class Worker:
    def __init__(self, job: Job, setup: Setup, store: Store) -> None:
        self._job, self._store = job, store
        self._networks = networks = setup.networks(job.settings)
        self._room = Room(networks.engine, job.settings.controls, networks.upscaler)

    def ran(self) -> Ran:
        return Ran.by(self._networks)

    def frames_per_segment(self, size: Size) -> int:
        networks, controls = self._networks, self._job.settings.controls
        return pace.frames_per_segment(networks.engine, size, controls, networks.upscaler)

    def scan(self, start: Mark | None, until: float, after: int | None) -> Stretch:
        """Up to the first frame whose time is `until` or later, and that one too."""
        finder = self._networks.cut_finders(self._job.settings.controls)
        stretch = Stretch(until, [], [])
        with self._open(finder, start, after) as cursor:
            while not stretch.is_whole and (mark := cursor.at):
                cursor.show()
                stretch.marks.append(mark)
                stretch.afresh.append(finder.frames_since_reset <= 1)
        return stretch

    @contextlib.contextmanager
    def _open(self, networks: Networks, start: Mark | None, after: int | None) -> Iterator[Cursor]:
        """With the history of the committed segment that begins at `after`, or with none."""
        networks.forget()
        if after is not None and self._job.is_stream:
            history.load(networks, self._store.path(after) / HISTORY)
        with self._job.open(networks, self._room, start) as cursor:
            yield cursor

    def render(self, order: Order) -> Draft:
        with self._open(self._networks, order.lead, order.after) as cursor:
            for warmed in range(order.first - order.lead.place):
                cursor.show()
                if not warmed:
                    self._networks.count_from(order.counter + 1)
            # The outputs were checked at the start, and a lost worker may have written some.
            draft = self._write(cursor, order.length, math.inf, overwrite=True)
        segment = draft.segment
        if segment.count != order.length or order.checksum not in (None, segment.checksum):
            raise changed_midway()
        return self._sealed(draft)

    def render_rest(
        self, last: Segment | None, length: int, *, overwrite: bool, done: Callable[[int], None]
    ) -> Generator[Draft]:
        """All that comes after `last`, in order, each segment with its history."""
        # Files come out the same wherever segments end, so for them the clock may decide.
        seconds = pace.SECONDS if self._job.outputs else math.inf
        start, after = (last.next, last.first) if last else (None, None)
        with self._open(self._networks, start, after) as cursor:
            while cursor.at:
                draft = self._write(cursor, length, seconds, overwrite=overwrite, done=done)
                if cursor.at and self._job.is_stream:
                    history.save(self._networks, draft.folder / HISTORY)
                yield self._sealed(draft)

    def _write(
        self,
        cursor: Cursor,
        length: int,
        seconds: float,
        *,
        overwrite: bool,
        done: Callable[[int], None] | None = None,
    ) -> Draft:
        if not cursor.at:
            raise changed_midway()
        first, deadline, written = cursor.at.place, time.monotonic() + seconds, Written()
        folder, marks = self._store.draft(first), []
        with cursor.writing(folder, written, overwrite=overwrite) as write:
            for mark in itertools.islice(iter(lambda: cursor.at, None), length):
                marks.append(mark)
                if self._job.outputs:
                    self._store.claim(mark.place)
                write()
                if done:
                    done(mark.place + 1)
                if time.monotonic() > deadline:
                    break
        segment = Segment(
            first=first,
            count=len(marks),
            checksum=checksum_of(marks),
            counter=self._networks.frames_since_reset,
            next=cursor.at,
            frames=written.frames,
            failures=written.failures,
            files={},
        )
        return Draft(folder, segment)

    def _sealed(self, draft: Draft) -> Draft:
        files = {path.name: checksum(path) for path in draft.folder.iterdir()}
        segment = replace(draft.segment, files=files)
        self._store.seal(draft.folder, segment)
        return Draft(draft.folder, segment)
