"""Doing a plan's tasks: files are read and written while others are rendered."""

import contextlib
import errno
import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

from relume.errors import RelumeError
from relume.frame.renderer import Renderer
from relume.jobs.overlap import ahead, behind
from relume.jobs.pictures import Pictures, Work
from relume.jobs.plan import Plan, Task
from relume.jobs.room import Room
from relume.media import images

Progress = Callable[[int, int | None], None]
_AT_ONCE = 3  # one being read, one rendered and one written
_HOPELESS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # every later file would fail too
_log = logging.getLogger("relume")


@dataclass
class Outcome:
    frames: int  # written
    failures: dict[Task, RelumeError]

    def check(self, plan: Plan) -> None:
        """Raises if any task failed."""
        if self.failures and len(plan.tasks) == 1:
            raise next(iter(self.failures.values()))
        if self.failures:
            names = [task.source.name for task in itertools.islice(self.failures, 5)]
            raise RelumeError(
                f"{len(self.failures)} of {len(plan.tasks)} files failed: {', '.join(names)}"
                f"{', ...' * (len(self.failures) > len(names))}. The others are in {plan.output}."
            )


class _Run:
    def __init__(self, plan: Plan, pictures: Pictures, overwrite: bool, progress: Progress) -> None:
        self._plan, self._pictures = plan, pictures
        self._overwrite, self._progress = overwrite, progress
        self._written: list[int] = []
        self._failures: dict[Task, RelumeError] = {}

    @contextlib.contextmanager
    def _attempt(self, task: Task) -> Iterator[None]:
        """One file's fault is noted, and the others go on."""
        try:
            try:
                yield
            except MemoryError as error:
                raise RelumeError(
                    f"There is not enough memory for {task.source}. Lower --scale, or close other "
                    "programs."
                ) from error
        except RelumeError as error:
            if getattr(error.__cause__, "errno", None) in _HOPELESS:
                raise
            # A traceback would keep the file's pixels alive.
            self._failures[task] = RelumeError(*error.args)
            if len(self._plan.tasks) > 1:
                _log.warning("%s failed. %s", task.source.name, error)

    def _opened(self, task: Task) -> tuple[Task, Work | None, Generator[Work]]:
        first, rest = None, self._pictures.unpack(task)
        with self._attempt(task):
            first = next(rest)
        return task, first, rest

    def _write(self, first: Work, rest: Iterable[Work] = ()) -> None:
        with self._attempt(first.task):
            images.write(
                first.task.target,
                map(self._pictures.pack, itertools.chain([first], rest)),
                first.format,
                self._plan.settings.quality,
                overwrite=self._overwrite,
            )
            self._written.append(first.shown.picture.count)

    def _later_frames(self, works: Iterable[Work], count: int) -> Iterator[Work]:
        for done, work in enumerate(works, 2):
            yield self._pictures.render(work)
            if len(self._plan.tasks) == 1:
                self._progress(done, count)

    def run(self, part: range) -> Outcome:
        tasks, broken = self._plan.tasks, False
        with (
            ahead((self._opened(tasks[index]) for index in part), 1) as opened,
            behind(self._write, 1) as put,
        ):
            for done, (task, first, rest) in enumerate(opened, part.start + 1):
                with contextlib.closing(rest), self._attempt(task):
                    was_broken, broken = broken, True
                    if first:
                        first.follows &= not was_broken
                        self._pictures.render(first)
                        broken = False
                        if (count := first.shown.picture.count) == 1:
                            put(first)
                        else:
                            with ahead(rest, 1) as works:
                                self._write(first, self._later_frames(works, count))
                if len(tasks) > 1:
                    self._progress(done, len(tasks))
        return Outcome(sum(self._written), self._failures)


def render_tasks(
    plan: Plan, part: range, renderer: Renderer, room: Room, *, overwrite: bool, progress: Progress
) -> Outcome:
    """Do the tasks with these indices. All their files are whole when this returns.

    The first goes on from the history in `renderer` if its task `follows`. `progress` counts from
    the plan's start: files, or the frames of a lone animation.
    """
    pictures = Pictures(plan.settings, renderer, room, min(len(part), _AT_ONCE))
    return _Run(plan, pictures, overwrite, progress).run(part)
