"""Who renders a job's segments: this process, or a cluster's workers."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from relume.jobs.segments.job import Job
from relume.jobs.segments.store import Store
from relume.jobs.segments.worker import Draft, Order, Worker
from relume.jobs.setup import Ran, Setup

if TYPE_CHECKING:
    from relume.jobs.cluster.pool import Pool
    from relume.jobs.cluster.seats import Seat

T = TypeVar("T")


class Crew:
    def __init__(self, job: Job, workers: "Worker | Pool") -> None:
        self._job, self._workers = job, workers
        self.sole_worker = workers if isinstance(workers, Worker) else None

    def __len__(self) -> int:
        return 1 if isinstance(self._workers, Worker) else len(self._workers)

    def map(self, method: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """A method of `Worker` with each set of arguments. The results come in any order."""
        if isinstance(self._workers, Worker):
            return (method(self._workers, *arguments) for arguments in calls)
        return self._workers.map(method, calls)

    def _ask_all(self, method: Callable[..., T], *arguments: object) -> list[T]:
        return list(self.map(method, [arguments] * len(self)))

    def ran(self) -> Ran:
        return Ran.by_all(self._ask_all(Worker.ran))

    def frames_per_segment(self) -> int:
        return min(self._ask_all(Worker.frames_per_segment, self._job.frame_size()))

    def render(self, orders: list[Order]) -> Iterator[Draft]:
        return self.map(Worker.render, zip(orders))


def _seated(job: Job, setup: Setup, store: Store, seat: "Seat") -> Worker:
    return Worker(job, replace(setup, threads=seat.threads, device=seat.device), store)


@contextlib.contextmanager
def crew_for(job: Job, setup: Setup, store: Store, cluster: str | None) -> Iterator[Crew]:
    if cluster is None:
        yield Crew(job, Worker(job, setup, store))
        return
    from relume.jobs.cluster import seats, spread

    with spread(
        cluster,
        functools.partial(_seated, job, setup, store),
        functools.partial(seats.by_device, device=setup.device, threads=setup.threads),
        reads=job.inputs,
        writes=store.folder,
    ) as pool:
        yield Crew(job, pool)
