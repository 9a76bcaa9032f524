"""One run of a job: from what earlier runs left to the last segment."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from relume.errors import RelumeError
from relume.files import check_output
from relume.jobs.segments import identity, orders, pace, resume
from relume.jobs.segments.crews import Crew, crew_for
from relume.jobs.segments.job import Job, Written
from relume.jobs.segments.store import HEADER, HISTORY, PLAN, Segment, Store
from relume.jobs.segments.worker import Draft
from relume.jobs.setup import How

_log = logging.getLogger("relume")


class Run:
    def __init__(
        self, job: Job, how: How, store: Store, crew: Crew, earlier: resume.Earlier, length: int
    ) -> None:
        self._job, self._how, self._crew, self._length = job, how, crew, length
        self._done, self._plan = earlier.done, earlier.plan
        self.store, self.ran = store, crew.ran()
        self.overwrite = how.overwrite or bool(earlier.claims)

    @property
    def segments(self) -> list[Segment]:
        return [self._done[first] for first in sorted(self._done)]

    def _commit(self, draft: Draft) -> None:
        self.store.commit(draft.folder, draft.segment)
        self._done[draft.segment.first] = draft.segment

    def render(self, total: int | None) -> Written:
        """`total` is the expected number of frames or files."""

        def report(done: int) -> None:
            nonlocal total
            total = total and max(total, done)
            self._how.progress(done, total)

        report(self._count())
        last = self.segments[-1] if self._done else None
        if self._plan is None and (last is None or last.next):
            if worker := self._crew.sole_worker:
                rest = worker.render_rest(last, self._length, overwrite=self.overwrite, done=report)
                with contextlib.closing(rest):
                    for draft in rest:
                        self._commit(draft)
                        self._drop_old_history()
            else:
                self._plan = orders.plan(self._job, self._crew, last, total)
                self.store.write(PLAN, orders.to_record(self._plan))
                total = self._plan[-1].first + self._plan[-1].length
        for draft in self._crew.render([o for o in self._plan or () if o.first not in self._done]):
            self._commit(draft)
            report(self._count())
        if total != self._count():
            self._how.progress(self._count(), self._count())
        failures = [(name, why) for segment in self.segments for name, why in segment.failures]
        return Written(sum(segment.frames for segment in self.segments), failures)

    def _count(self) -> int:
        return sum(segment.count for segment in self._done.values())

    def _drop_old_history(self) -> None:
        """The one before the last stays, in case the last segment has to be done again."""
        for segment in self.segments[-3:-2]:
            (self.store.path(segment.first) / HISTORY).unlink(missing_ok=True)


def _check_outputs(job: Job, output: Path, earlier: resume.Earlier, overwrite: bool) -> None:
    finished = {n for s in earlier.done.values() for n in range(s.first, s.end) if job.outputs}
    for place, path in enumerate(job.outputs or [output]):
        check_output(path, overwrite=overwrite or place in finished or place in earlier.claims)
    failures = [failure for segment in earlier.done.values() for failure in segment.failures]
    for name, why in failures:
        _log.warning("%s failed. %s", name, why)
    gone = [n for n in sorted(finished) if not os.path.lexists(job.outputs[n])]
    if len(gone) > len(failures):
        _log.warning(
            "%d finished files have been moved or deleted, and are not rendered again.",
            len(gone) - len(failures),
        )


def _go_on(store: Store, earlier: resume.Earlier, output: Path) -> None:
    """Remove from the folder what is not to be used."""
    store.remove_drafts()
    for place in earlier.claims:
        store.claim(place)
    if earlier.plan is None:
        (store.folder / PLAN).unlink(missing_ok=True)
    for first in store.firsts():
        if first not in earlier.done:
            store.discard(first)
    done = sum(segment.count for segment in earlier.done.values())
    _log.info("Continuing %s, with %d frames done.", output, done)


def _length(job: Job, crew: Crew, earlier: resume.Earlier) -> int:
    """Of the segments that one machine renders."""
    if job.outputs:
        return pace.MOST_FRAMES  # and the clock ends them sooner
    if earlier.header and earlier.done:
        return earlier.header["length"]
    return crew.frames_per_segment()


def _has_work(job: Job, store: Store) -> bool:
    written = (job.outputs[place] for place in store.claims() if place < len(job.outputs))
    return bool(store.firsts()) or any(map(os.path.lexists, written))


@contextlib.contextmanager
def running(
    job: Job, output: Path, store: Store, how: How, own: dict[str, object], stamp: str = ""
) -> Iterator[Run]:
    """The job's folder is removed if the block succeeds, or if there is nothing in it to keep.

    `own` are more settings that must not change between runs. `stamp` may, but then the
    input is compared with what has been rendered.
    """
    header = {
        "model": how.setup.name,
        "identity": identity.of(job, how.setup, own),
        "stamp": identity.stamp(job, stamp),
    }
    with store.locked(output):
        earlier = resume.settle(
            job, store, output, header, resume=how.resume, overwrite=how.overwrite
        )
        _check_outputs(job, output, earlier, how.overwrite)
        try:
            with crew_for(job, how.setup, store, how.cluster) as crew:
                if earlier.header:
                    _go_on(store, earlier, output)
                else:
                    store.clear()
                length = _length(job, crew, earlier)
                store.write(HEADER, header | {"length": length})
                yield Run(job, how, store, crew, earlier, length)
        except BaseException:
            with contextlib.suppress(OSError, RelumeError):
                if store.has_job() and _has_work(job, store):
                    _log.warning(
                        "The work so far is kept in %s. Pass --resume to go on.", store.folder
                    )
                else:
                    store.clear()
            raise
        store.clear()
