"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from relume.limits import MAX_THREADS


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


def _quotas(root: Path) -> Iterator[float]:
    """The limit, in cores, of each Linux control group that this process is in or under."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = PurePosixPath(group.lstrip("/"))
        for path in (own, *own.parents):  # a container sees its own group as the root
            folder = root / "sys/fs/cgroup" / controllers / path
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            values = [word for name in names for word in _words(folder / name)]
            if len(values) == 2 and all(v.isdecimal() and int(v) for v in values):  # not max or -1
                yield int(values[0]) / int(values[1])


def usable_cores(root: Path = Path("/")) -> int:
    """Those in the affinity mask, but no more than a container's CPU limit keeps busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, MAX_THREADS, *map(math.ceil, _quotas(root))])
