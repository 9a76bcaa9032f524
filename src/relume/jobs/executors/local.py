"""Workers as child processes of this one. They talk through pipes, and open no socket.

`multiprocessing` would run the caller's main script again in each, and could not give each an
environment of its own.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import traceback
from concurrent.futures import Future, ThreadPoolExecutor

import psutil

from relume.errors import RelumeError, first_line
from relume.jobs.executors import WorkerSlot
from relume.jobs.executors.pool import Node, Reply, WorkerHost
from relume.system import find_gpu, usable_cores

# Ctrl-C is left to the parent. Replies get the pipe to themselves before any library can print.
_MAIN = f"""
import os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
replies = os.dup(1)
os.dup2(2, 1)
from {__name__} import serve
serve({{parent}}, replies)
"""


class WorkerDied(Exception):
    pass


def _exit_with(parent: int) -> None:
    """So that no worker goes on writing for a job that was killed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    os._exit(1)


def serve(parent: int, descriptor: int) -> None:
    """A worker's main loop. Calls come on stdin, and replies go to `descriptor`."""
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    host = WorkerHost()
    with os.fdopen(descriptor, "wb") as replies:
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                reply = getattr(host, method)(*arguments)
            except Exception:  # a fault of ours, which another worker would meet too
                reply = RuntimeError(f"A worker failed.\n{traceback.format_exc()}")
            pickle.dump(reply, replies)
            replies.flush()


class _Child:
    def __init__(self, environment: dict[str, str]) -> None:
        command = [sys.executable, "-P", "-c", _MAIN.format(parent=os.getpid())]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
        self._thread = ThreadPoolExecutor(1, "relume-worker")

    def _exchange(self, call: bytes) -> Reply:
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(call)
            process.stdin.flush()
            reply = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            process.kill()
            raise WorkerDied(f"its exit status was {process.wait()}") from error
        if isinstance(reply, Exception):
            raise reply
        return reply

    def submit(self, method: str, *arguments: object) -> Future[Reply]:
        return self._thread.submit(self._exchange, pickle.dumps((method, arguments)))

    def kill(self) -> None:
        self._process.kill()
        self._thread.shutdown()
        self._process.communicate()  # which closes the pipes


def _count_gpus() -> int:
    try:
        if find_gpu() != "cuda":
            return 0
        import torch

        return torch.cuda.device_count()
    except Exception as error:  # a broken install may raise anything on import
        raise RelumeError(
            f"PyTorch does not work ({first_line(error)}). Install it again, or remove it."
        ) from error


class LocalCluster:
    losses: tuple[type[Exception], ...] = (WorkerDied,)
    advice = "See `relume doctor`."

    def __init__(self) -> None:
        self._node = Node("local", "this machine", usable_cores(), _count_gpus())

    def nodes(self) -> list[Node]:
        return [self._node]

    def share(self, data: bytes) -> object:
        return data

    def spawn(self, node: Node, index: int, slot: WorkerSlot) -> _Child:
        return _Child(worker_environment(index, slot))


def worker_environment(index: int, slot: WorkerSlot) -> dict[str, str]:
    """This process's modules, the slot's threads, and the `index`th of the visible GPUs."""
    environment = {"OMP_NUM_THREADS": str(slot.threads), **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    if slot.gpus:
        # ROCm reads CUDA's variable too, unless its own is set.
        vendor = "HIP" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA"
        visible = os.environ.get(f"{vendor}_VISIBLE_DEVICES")
        own = visible.split(",")[index] if visible else str(index)
        environment[f"{vendor}_VISIBLE_DEVICES"] = own
    return environment
