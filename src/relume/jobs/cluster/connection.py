"""Joining a Ray cluster, or starting one that keeps to this machine."""

import contextlib
import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray

from relume.errors import RelumeError
from relume.system import usable_cores

OBJECT_STORE = 100 << 20  # bytes. Frames never pass through it, and a larger model goes by disk.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_SECONDS_TO_ANSWER = 10


@contextlib.contextmanager
def private() -> Iterator[None]:
    """Ray nodes that start within this use the loopback address, and ask nothing of other hosts.

    Ray would otherwise find its own address by a route to a public name server. And with the
    dashboard and usage statistics off, it still starts a process that asks three clouds' metadata
    services where it runs, for which it has no setting.
    """
    with (
        mock.patch.dict(os.environ, _PRIVATE),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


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


def _start_local(stack: contextlib.ExitStack) -> None:
    stack.enter_context(private())
    # macOS's own folder for these has a name that is too long for Ray's sockets.
    root = "/tmp" if os.name == "posix" and len(tempfile.gettempdir()) > 20 else None
    logs = tempfile.TemporaryDirectory(prefix="ray", dir=root, ignore_cleanup_errors=True)
    folder = stack.enter_context(logs)
    stack.callback(ray.shutdown)
    ray.init(
        "local",
        num_cpus=usable_cores(),
        resources={"TPU": 0},  # finding one would ask a metadata service too
        object_store_memory=OBJECT_STORE,
        include_dashboard=False,
        _temp_dir=folder,
        _system_config={"worker_niceness": 0},  # as the job would run without a cluster
        **_QUIET,
    )


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """In a process that has joined a cluster already, that one is used, and stays joined."""
    if ray.is_initialized():
        yield
        return
    if address not in ("local", "auto"):
        _check_answers(address)
    with contextlib.ExitStack() as stack:
        on_term = signal.getsignal(signal.SIGTERM)
        try:
            if address == "local":
                _start_local(stack)
            else:
                stack.callback(ray.shutdown)
                ray.init(address, **_QUIET)
        except Exception as error:  # Ray has no one type for these
            raise RelumeError(
                f"Cannot use the Ray cluster {address} ({' '.join(str(error).split()):.300}). "
                "Run Relume on one of its machines, with the same versions of Python and Ray."
            ) from error
        finally:
            if on_term is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_term)  # which Ray replaces
        yield
