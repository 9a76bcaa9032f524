"""A pool of worker processes, which come and go, and what runs in each of them."""

import contextlib
import itertools
import logging
import os
import pickle
import secrets
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from relume.errors import RelumeError
from relume.jobs.executors import SlotPolicy, WorkerSlot
from relume.logs import MessageHandler, Messages
from relume.system import package_version

T = TypeVar("T")
_MOST_CHECKED = 1000  # files, spread over the list
_MOST_LOSSES = 3  # of a slot, and of a call
_POLL, _STRAGGLERS, _PATIENCE = 2, 30, 120  # seconds
_log = logging.getLogger("relume")


@dataclass(frozen=True)
class Requirements:
    """What a worker must see as the job's own process does."""

    version: str | None
    folder: Path  # the working one, which relative paths start from
    sizes: dict[Path, int]
    token: Path  # a new file, so a folder that only has the same name will not do


def _size(path: Path) -> int | None:
    try:
        with path.open("rb") as file:
            return file.seek(0, os.SEEK_END)
    except OSError:
        return None


@contextlib.contextmanager
def requirements(reads: Sequence[Path], writes: Path) -> Iterator[Requirements]:
    checked = [*reads[:: 1 + len(reads) // _MOST_CHECKED], *reads[-1:]]
    found = {path: _size(path) for path in checked if path.is_file()}
    sizes = {path: size for path, size in found.items() if size is not None}
    token = writes / f".relume-{secrets.token_hex(6)}.partial"
    token.touch()
    try:
        yield Requirements(package_version("relume"), Path.cwd(), sizes, token)
    finally:
        token.unlink(missing_ok=True)


def _unreachable(what: str, path: Path) -> RelumeError:
    return RelumeError(
        f"It cannot {what} {path}. Put the input and the output on storage that every worker has "
        "under the same path."
    )


def check_requirements(needs: Requirements) -> None:
    version = package_version("relume")
    if version != needs.version:
        raise RelumeError(f"It has Relume {version}. Install version {needs.version} there.")
    with contextlib.suppress(OSError):  # which matters only to relative paths, checked next
        os.chdir(needs.folder)
    for path, size in needs.sizes.items():
        if _size(path) != size:
            raise _unreachable("read", needs.folder / path)
    try:
        needs.token.stat()
        tempfile.TemporaryFile(dir=needs.token.parent).close()
    except OSError as error:
        raise _unreachable("write in", needs.folder / needs.token.parent) from error


class Reply(NamedTuple):
    value: Any
    error: RelumeError | OSError | None
    messages: Messages  # what it logged


class WorkerHost:
    """Lives in a worker's process, and holds the object that the calls are made on."""

    def __init__(self) -> None:
        self._handler = MessageHandler()
        self._handler.install()
        _log.propagate = False

    def _reply(self, work: Callable[[], object]) -> Reply:
        """Errors that a user can cause go back as they are, without Ray's wrapping."""
        with self._handler.collect(any_thread=True) as messages:
            try:
                return Reply(work(), None, messages)
            except (RelumeError, OSError) as error:
                return Reply(None, error, messages)

    def start(self, needs: Requirements, make: bytes, slot: WorkerSlot) -> Reply:
        """`make` comes from the job's process as a pickle, opened once the versions agree."""

        def work() -> None:
            check_requirements(needs)
            self._worker = pickle.loads(make)(slot)

        return self._reply(work)

    def call(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> Reply:
        return self._reply(lambda: function(self._worker, *arguments))


class Node(NamedTuple):
    id: str
    name: str
    cores: int
    gpus: int


class Process(Protocol):
    """A handle on a `WorkerHost`."""

    def submit(self, method: str, *arguments: object) -> futures.Future[Reply]: ...

    def kill(self) -> None: ...


class Cluster(Protocol):
    """Machines on which worker processes can be started."""

    losses: tuple[type[Exception], ...]  # what a future raises if its process has died
    advice: str  # for when it has no workers

    def nodes(self) -> list[Node]:
        """Those that are alive now."""

    def share(self, data: bytes) -> object:
        """An argument for `Process.submit` that arrives as `data`, however many get it."""

    def spawn(self, node: Node, index: int, slot: WorkerSlot) -> Process: ...


@dataclass
class _Call:
    arguments: tuple[Any, ...]
    losses: int = 0


@dataclass
class _Worker:
    process: Process
    node: Node
    index: int  # of its slot on the node
    call: _Call | None = None  # None while it starts

    @property
    def slot_id(self) -> tuple[str, int]:
        return self.node.id, self.index


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:300]


class Pool:
    """An `Executor` that gives a lost worker's call to another. Call `start`, and `close`."""

    def __init__(
        self,
        cluster: Cluster,
        make: Callable[[WorkerSlot], object],
        slots: SlotPolicy,
        needs: Requirements,
    ) -> None:
        self._cluster, self._slots, self._needs = cluster, slots, needs
        self._make = cluster.share(pickle.dumps(make))
        self._idle: deque[_Worker] = deque()
        self._busy: dict[futures.Future[Reply], _Worker] = {}
        self._losses: Counter[tuple[str, int]] = Counter()
        self._logged: set[str] = set()
        self._filled_at = 0.0

    def __len__(self) -> int:
        """The workers that have started."""
        return len(self._idle) + sum(worker.call is not None for worker in self._busy.values())

    def _workers(self) -> list[_Worker]:
        return [*self._idle, *self._busy.values()]

    def close(self) -> None:
        for worker in self._workers():
            worker.process.kill()

    def _fill_slots(self) -> None:
        """Also those of machines that have joined since."""
        taken, self._filled_at = {worker.slot_id for worker in self._workers()}, time.monotonic()
        for node in self._cluster.nodes():
            for index, slot in enumerate(self._slots(node.cores, node.gpus)):
                if (node.id, index) not in taken and self._losses[node.id, index] < _MOST_LOSSES:
                    process = self._cluster.spawn(node, index, slot)
                    started = process.submit("start", self._needs, self._make, slot)
                    self._busy[started] = _Worker(process, node, index)

    def _next_reply(self) -> tuple[_Worker, Reply | Exception] | None:
        ready, _ = futures.wait(self._busy, _POLL, futures.FIRST_COMPLETED)
        if not ready:
            return None
        future = ready.pop()
        try:
            reply = future.result()
        except self._cluster.losses as error:
            return self._busy.pop(future), error
        for message, level in reply.messages.items():
            if message not in self._logged:
                self._logged.add(message)
                _log.log(level, "%s", message)
        return self._busy.pop(future), reply

    def _dismiss(self, worker: _Worker, losses: int = 1) -> None:
        self._losses[worker.slot_id] += losses
        worker.process.kill()

    def start(self) -> None:
        """Wait for the workers. One that cannot do the job is an error now, and a warning later."""
        self._fill_slots()
        deadline = time.monotonic() + _PATIENCE
        while self._busy and time.monotonic() < deadline:
            if not (answer := self._next_reply()):
                continue
            worker, reply = answer
            self._idle.append(worker)
            if isinstance(reply, Exception):
                raise RelumeError(
                    f"The worker on {worker.node.name} did not start ({_last_line(reply)}). "
                    "Check that Relume is installed there, and that it has enough memory."
                ) from reply
            if reply.error:
                raise RelumeError(f"The worker on {worker.node.name} failed. {reply.error}")
            deadline = min(deadline, time.monotonic() + _STRAGGLERS)
        if not self._idle:
            raise RelumeError(
                "The cluster has no free machine with the cores or GPUs that this job needs. "
                f"Check --device. {self._cluster.advice}"
            )
        _log.info("The cluster has %d %s.", len(self), "worker" if len(self) == 1 else "workers")
        if self._busy:
            _log.warning("%d more are in use by others, and join when free.", len(self._busy))

    def _lose(self, worker: _Worker, call: _Call, error: Exception) -> None:
        self._dismiss(worker)
        # Where the whole machine is gone, the call is not to blame.
        if any(node.id == worker.node.id for node in self._cluster.nodes()):
            call.losses += 1
        if call.losses == _MOST_LOSSES:
            raise RelumeError(
                f"{_MOST_LOSSES} workers died on the same part of the job ({_last_line(error)}). "
                "Check their memory, or lower --scale."
            ) from error
        _log.warning("The worker on %s was lost. Its part is done again.", worker.node.name)

    def map(self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """`calls` are taken only as they are due."""
        self._needs.token.touch()  # the caller may have tidied it away, and later workers need it
        due = (_Call(arguments) for arguments in calls)
        waiting, last_alive = deque(itertools.islice(due, 1)), time.monotonic()
        while waiting or any(worker.call for worker in self._busy.values()):
            if time.monotonic() > self._filled_at + _POLL or not self._workers():
                self._fill_slots()
            while waiting and self._idle:
                worker = self._idle.popleft()
                worker.call = waiting.popleft()
                self._busy[worker.process.submit("call", function, worker.call.arguments)] = worker
                if not waiting:
                    waiting.extend(itertools.islice(due, 1))
            if len(self):
                last_alive = time.monotonic()
            if not self._workers() or time.monotonic() > last_alive + _PATIENCE:
                raise RelumeError(f"The cluster has lost all its workers. {self._cluster.advice}")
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
                self._dismiss(worker, _MOST_LOSSES)
                _log.warning("The worker on %s is left out. %s", worker.node.name, reply.error)
            else:
                self._idle.append(worker)
                if reply.error:
                    raise reply.error
                if call:
                    yield reply.value
