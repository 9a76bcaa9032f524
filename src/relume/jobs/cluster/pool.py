"""A cluster's workers, which come and go, and the calls that they share."""

import logging
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from relume.errors import RelumeError
from relume.jobs.cluster.host import Host, Needs, Reply
from relume.jobs.cluster.seats import Seat, Seating

T = TypeVar("T")
_LOST = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.NodeDiedError,
    exceptions.OutOfMemoryError,
    exceptions.WorkerCrashedError,
)
_LIVES = 3  # of a seat, and of a call
_POLL, _STRAGGLERS, _PATIENCE = 2, 30, 120  # seconds
_log = logging.getLogger("relume")


@dataclass
class _Call:
    arguments: tuple[Any, ...]
    losses: int = 0


@dataclass
class _Worker:
    actor: Any
    place: tuple[str, int]  # the node, and the seat in it
    name: str
    call: _Call | None = None  # None while it starts


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:300]


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


class Pool:
    """Call `start`, and always `close`."""

    def __init__(self, make: Callable[[Seat], object], seating: Seating, needs: Needs) -> None:
        self._make, self._seating, self._needs = ray.put(pickle.dumps(make)), seating, needs
        self._host: Any = ray.remote(Host)
        self._idle: deque[_Worker] = deque()
        self._busy: dict[Any, _Worker] = {}  # by the reply that is awaited
        self._losses: Counter[tuple[str, int]] = Counter()
        self._said: set[tuple[int, str]] = set()
        self._recruited = 0.0

    def __len__(self) -> int:
        """The workers that have started."""
        return len(self._idle) + sum(worker.call is not None for worker in self._busy.values())

    def _workers(self) -> list[_Worker]:
        return [*self._idle, *self._busy.values()]

    def close(self) -> None:
        for worker in self._workers():
            ray.kill(worker.actor)

    def _recruit(self) -> None:
        """Fill the empty seats, also those of machines that have joined since."""
        taken, self._recruited = {worker.place for worker in self._workers()}, time.monotonic()
        for node in _live_nodes():
            cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            for index, seat in enumerate(self._seating(cores, gpus)):
                place = node["NodeID"], index
                if place not in taken and self._losses[place] < _LIVES:
                    there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                    actor = self._host.options(
                        num_cpus=seat.cores, num_gpus=seat.gpus, scheduling_strategy=there
                    ).remote()
                    started = actor.start.remote(self._needs, self._make, seat)
                    self._busy[started] = _Worker(actor, place, node["NodeManagerAddress"])

    def _next_reply(self) -> tuple[_Worker, Reply | Exception] | None:
        ready, _ = ray.wait(list(self._busy), timeout=_POLL)
        if not ready:
            return None
        worker = self._busy.pop(ready[0])
        try:
            reply: Reply = ray.get(ready[0])
        except _LOST as error:
            return worker, error
        for note in reply.notes:
            if note not in self._said:
                self._said.add(note)
                _log.log(note[0], "%s", note[1])
        return worker, reply

    def _dismiss(self, worker: _Worker, losses: int = 1) -> None:
        self._losses[worker.place] += losses
        ray.kill(worker.actor)

    def start(self) -> None:
        """Wait for the workers. One that cannot do the job is an error now, and a warning later."""
        self._recruit()
        deadline = time.monotonic() + _PATIENCE
        while self._busy and time.monotonic() < deadline:
            if not (answer := self._next_reply()):
                continue
            worker, reply = answer
            self._idle.append(worker)
            if isinstance(reply, Exception):
                raise RelumeError(
                    f"The worker on {worker.name} did not start ({_last_line(reply)}). "
                    "Check that Relume is installed there, and that it has enough memory."
                ) from reply
            if reply.error:
                raise RelumeError(f"The worker on {worker.name} failed. {reply.error}")
            deadline = min(deadline, time.monotonic() + _STRAGGLERS)
        if not self._idle:
            raise RelumeError(
                "The cluster has no free machine with the cores or GPUs that this job needs. "
                "See `ray status`, and check --device."
            )
        _log.info("The cluster has %d worker%s.", len(self), "s" * (len(self) != 1))
        if self._busy:
            _log.warning("%d more are in use by others, and join when free.", len(self._busy))

    def _lose(self, worker: _Worker, call: _Call, error: Exception) -> None:
        self._dismiss(worker)
        # Where the whole machine is gone, the call is not to blame.
        call.losses += any(node["NodeID"] == worker.place[0] for node in _live_nodes())
        if call.losses == _LIVES:
            raise RelumeError(
                f"{_LIVES} workers died on the same part of the job ({_last_line(error)}). "
                "Check their memory, or lower --scale."
            ) from error
        _log.warning("The worker on %s was lost. Its part is done again.", worker.name)

    def map(self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """`function(made, *arguments)` for each, in any order. Calls are taken as they are due."""
        due = (_Call(arguments) for arguments in calls)
        waiting, manned = deque([call] if (call := next(due, None)) else []), time.monotonic()
        while waiting or any(worker.call for worker in self._busy.values()):
            if time.monotonic() > self._recruited + _POLL or not self._workers():
                self._recruit()
            while waiting and self._idle:
                worker = self._idle.popleft()
                worker.call = waiting.popleft()
                self._busy[worker.actor.call.remote(function, worker.call.arguments)] = worker
                if not waiting and (call := next(due, None)):
                    waiting.append(call)
            manned = time.monotonic() if len(self) else manned
            if not self._workers() or time.monotonic() > manned + _PATIENCE:
                raise RelumeError("The cluster has lost all its workers. See `ray status`.")
            if not (answer := self._next_reply()):
                continue
            worker, reply = answer
            call, worker.call = worker.call, None
            if isinstance(reply, Exception):
                if call:
                    self._lose(worker, call, reply)
                    waiting.appendleft(call)
                else:
                    self._dismiss(worker)
            elif reply.error and not call:
                self._dismiss(worker, _LIVES)
                _log.warning("The worker on %s is left out. %s", worker.name, reply.error)
            else:
                self._idle.append(worker)
                if reply.error:
                    raise reply.error
                if call:
                    yield reply.value
