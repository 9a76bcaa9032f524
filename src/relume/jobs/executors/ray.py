"""Workers as actors on a Ray cluster that is already running."""

import contextlib
import logging
import signal
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from relume.errors import RelumeError
from relume.jobs.executors import WorkerSlot
from relume.jobs.executors.pool import Node, Reply, WorkerHost

_SECONDS_TO_ANSWER = 10


@dataclass(frozen=True)
class _Actor:
    handle: Any

    def submit(self, method: str, *arguments: object) -> Future[Reply]:
        return getattr(self.handle, method).remote(*arguments).future()

    def kill(self) -> None:
        ray.kill(self.handle)


class RayCluster:
    losses: tuple[type[Exception], ...] = (
        exceptions.RayActorError,
        exceptions.ActorUnschedulableError,
        exceptions.NodeDiedError,
        exceptions.OutOfMemoryError,
        exceptions.WorkerCrashedError,
    )
    advice = "See `ray status`."

    def __init__(self) -> None:
        self._host: Any = ray.remote(WorkerHost)

    def nodes(self) -> list[Node]:
        found = []
        for node in ray.nodes():  # type: ignore[no-untyped-call]
            if node["Alive"]:
                cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
                found.append(Node(node["NodeID"], node["NodeManagerAddress"], cores, gpus))
        return found

    def share(self, data: bytes) -> object:
        return ray.put(data)

    def spawn(self, node: Node, index: int, slot: WorkerSlot) -> _Actor:
        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        host = self._host.options(
            num_cpus=slot.cores, num_gpus=slot.gpus, scheduling_strategy=there
        )
        return _Actor(host.remote())


def _check_answers(address: str) -> None:
    """Ray itself would try for minutes."""
    try:
        url = urlsplit(f"{address}" if "://" in f"{address}" else f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not (host and port) or url.scheme not in ("", "ray"):
        raise RelumeError(
            f"cluster is {address!r:.80}. Give local, auto, or the HOST:PORT of a Ray head."
        )
    try:
        socket.create_connection((host, port), _SECONDS_TO_ANSWER).close()
    except (OSError, UnicodeError) as error:
        raise RelumeError(
            f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head`, "
            "or pass --cluster local."
        ) from error


@contextlib.contextmanager
def connected(address: str) -> Iterator[RayCluster]:
    """In a process that has joined a cluster already, that one is used, and stays joined."""
    if ray.is_initialized():
        yield RayCluster()
        return
    if address != "auto":
        _check_answers(address)
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        on_term = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray has no one type for these
            raise RelumeError(
                f"Cannot use the Ray cluster {address} ({' '.join(str(error).split()):.300}). "
                "Run Relume on one of its machines, with the same versions of Python and Ray."
            ) from error
        finally:
            if on_term is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_term)  # which Ray replaces
        yield RayCluster()
