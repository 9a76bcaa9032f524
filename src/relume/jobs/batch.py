"""Doing a plan's tasks: files are read and written while others are rendered."""

import contextlib
import errno
import functools
import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from relume.errors import RelumeError
from relume.files import checksum, sync
from relume.geometry import Size
from relume.jobs.guides import path_for
from relume.jobs.networks import Networks
from relume.jobs.overlap import Peeking, ahead, behind
from relume.jobs.pictures import Pictures, Work
from relume.jobs.plan import Plan, Task
from relume.jobs.room import Room
from relume.jobs.segments.job import Mark, Written
from relume.jobs.segments.store import Store
from relume.jobs.settings import Settings
from relume.jobs.setup import How, Progress, Ran
from relume.media import formats, images
from relume.media.patterns import Pattern
from relume.media.picture import Request

_AT_ONCE = 3  # one being read, one rendered and one written
_HOPELESS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)  # later files would fail too
_log = logging.getLogger("relume")


@dataclass
class _Opened:
    mark: Mark
    task: Task
    rest: Generator[Work]
    first: Work | None = None
    failure: str | None = None


@contextlib.contextmanager
def _attempt(task: Task, fail: Callable[[str], None]) -> Iterator[None]:
    """One file's fault is noted, and the others go on."""
    try:
        yield
    except MemoryError:
        fail(
            f"There is not enough memory for {task.source}. Lower --scale or the upscaling factor, "
            "or close other programs."
        )
    except RelumeError as error:
        if getattr(error.__cause__, "errno", None) in _HOPELESS:
            raise
        fail(str(error))


@dataclass(frozen=True)
class Batch:
    """A plan as a job of segments."""

    plan: Plan

    @property
    def settings(self) -> Settings:
        return self.plan.settings

    @property
    def is_stream(self) -> bool:
        return self.plan.tasks[0].number is not None

    @functools.cached_property
    def outputs(self) -> list[Path]:
        return [task.target for task in self.plan.tasks]

    @property
    def inputs(self) -> list[Path]:
        return self.plan.inputs

    def frame_size(self) -> Size:
        for task in self.plan.tasks:
            with contextlib.suppress(RelumeError):
                return Size(*images.read(Request(task.source, self.settings.layer)).size)
        return Size(1, 1)

    def _mark(self, place: int) -> Mark:
        task, total = self.plan.tasks[place], 0
        numbered = (s for s in self.settings.sources.values() if isinstance(s, Pattern))
        for path in (task.source, *(path_for(source, task.number) for source in numbered)):
            with contextlib.suppress(OSError):  # reported when it is decoded
                total = checksum(path, total) if path.is_file() else total
        return Mark(place, place, total)

    def marks(self, start: Mark | None = None) -> Generator[Mark]:
        for place in range(start.place if start else 0, len(self.plan.tasks)):
            yield self._mark(place)

    def guess(self, place: int) -> Mark:
        return Mark(place, place)

    def _window_moves(self, place: int, work: Work) -> bool:
        """`Pictures` notices this only between the frames that it is given."""
        if work.picture.format != formats.EXR.name:
            return False
        with contextlib.suppress(RelumeError):
            before = images.read(Request(self.plan.tasks[place - 1].source, self.settings.layer))
            return before.origin != work.picture.origin
        return False

    def _opened(self, pictures: Pictures, mark: Mark, *, is_first: bool) -> _Opened:
        task = self.plan.tasks[mark.place]
        opened = _Opened(mark, task, pictures.unpack(task))
        with _attempt(task, functools.partial(setattr, opened, "failure")):
            opened.first = work = next(opened.rest)
            if is_first and work.follows:
                work.follows = not self._window_moves(mark.place, work)
        return opened

    @contextlib.contextmanager
    def open(
        self, networks: Networks, room: Room, start: Mark | None, frames: Progress | None = None
    ) -> Iterator["_Cursor"]:
        """`frames` is told how far an animation is."""
        pictures = Pictures(self.settings, networks, room, min(len(self.plan.tasks), _AT_ONCE))
        marks = enumerate(self.marks(start))
        with ahead((self._opened(pictures, m, is_first=not n) for n, m in marks), 1) as opened:
            yield _Cursor(self.plan, pictures, networks, Peeking(opened), frames)


@dataclass
class _Cursor:
    _plan: Plan
    _pictures: Pictures
    _networks: Networks
    _opened: Peeking[_Opened]
    _frames: Progress | None

    @property
    def at(self) -> Mark | None:
        return opened.mark if (opened := self._opened.peek()) else None

    def _render(self, opened: _Opened) -> Work | None:
        if opened.first:
            with _attempt(opened.task, functools.partial(setattr, opened, "failure")):
                return self._pictures.render(opened.first)
        self._networks.forget()  # the next frame does not follow the last good one
        return None

    def show(self) -> None:
        opened = self._opened.take()
        with contextlib.closing(opened.rest):
            self._render(opened)

    def _later_frames(self, works: Iterable[Work], count: int) -> Iterator[Work]:
        for done, work in enumerate(works, 2):
            yield self._pictures.render(work)
            if self._frames:
                self._frames(done, count)

    @contextlib.contextmanager
    def writing(
        self, scratch: Path | None, written: Written, *, overwrite: bool
    ) -> Iterator[Callable[[], None]]:
        counts: list[int] = []

        def fail(task: Task, why: str) -> None:
            written.failures.append((task.source.name, why))
            if len(self._plan.tasks) > 1:
                _log.warning("%s failed. %s", task.source.name, why)

        def save(first: Work, rest: Iterable[Work] = ()) -> None:
            with _attempt(first.task, functools.partial(fail, first.task)):
                images.write(
                    first.task.target,
                    map(self._pictures.pack, itertools.chain([first], rest)),
                    first.format,
                    self._plan.settings.quality,
                    overwrite=overwrite,
                    scratch=scratch,
                )
                counts.append(first.picture.count)

        def write() -> None:
            opened = self._opened.take()
            with contextlib.closing(opened.rest):
                if not (first := self._render(opened)):
                    fail(opened.task, opened.failure or "")
                elif (count := first.picture.count) == 1:
                    put(first)
                else:
                    with ahead(opened.rest, 1) as works:
                        save(first, self._later_frames(works, count))

        with behind(save, 1) as put:
            yield write
        written.frames = sum(counts)
        sync(self._plan.tasks[0].target.parent)


def render_alone(plan: Plan, how: How) -> tuple[Written, Ran]:
    """A plan of one file, which leaves nothing to continue."""
    networks, written = how.setup.networks(plan.settings), Written()
    room = Room(networks.engine, plan.settings.controls, networks.upscaler)
    with (
        Batch(plan).open(networks, room, None, how.progress) as cursor,
        cursor.writing(None, written, overwrite=how.overwrite) as write,
    ):
        write()
    return written, Ran.by(networks)


def render_batch(plan: Plan, store: Store, how: How) -> tuple[Written, Ran]:
    from relume.jobs.segments.run import running  # a lone picture does not wait for this

    with running(Batch(plan), plan.output, store, how, {}) as run:
        return run.render(len(plan.tasks)), run.ran


def check_failures(plan: Plan, failures: list[tuple[str, str]]) -> None:
    if failures and len(plan.tasks) == 1:
        raise RelumeError(failures[0][1])
    if failures:
        names = [name for name, _ in failures[:5]]
        raise RelumeError(
            f"{len(failures)} of {len(plan.tasks)} files failed: {', '.join(names)}"
            f"{', ...' * (len(failures) > len(names))}. The others are in {plan.output}."
        )
