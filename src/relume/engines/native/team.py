"""The threads that the kernels share their work among."""

import os

from relume.engines.native import _kernels
from relume.errors import RelumeError


class Team:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._start()

    def _start(self) -> None:
        try:
            self._pool, self._process = _kernels.Pool(self._threads), os.getpid()
        except (RuntimeError, MemoryError) as error:
            raise RelumeError(
                f"Cannot start {self._threads} threads ({error}). Ask for fewer."
            ) from error

    @property
    def pool(self) -> _kernels.Pool:
        if self._process != os.getpid():  # a forked process inherits no threads
            self._start()
        return self._pool
