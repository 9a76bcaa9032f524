"""Undoing the real-time priority that an encoder takes for itself."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Under root, SVT-AV1 makes the thread that opens it real-time, and its own threads too.

    Every later thread and process would inherit that, and starve the rest of the machine.
    """
    if sys.platform != "linux" or (policy := os.sched_getscheduler(0)) == os.SCHED_FIFO:
        yield
        return
    priority, others = os.sched_getparam(0), _real_time_threads()
    try:
        yield
    finally:
        for thread in _real_time_threads() - others:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(thread, policy, priority)


def _real_time_threads() -> set[int]:
    found = set()
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it may have ended
            if os.sched_getscheduler(int(task.name)) == os.SCHED_FIFO:
                found.add(int(task.name))
    return found
