"""Spreading calls over a Ray cluster. It knows nothing of what they do."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from relume.errors import require
from relume.jobs.cluster.seats import Seat, Seating, by_core

if TYPE_CHECKING:
    from relume.jobs.cluster.pool import Pool


@contextlib.contextmanager
def spread(
    address: str,
    make: Callable[[Seat], object],
    seating: Seating,
    *,
    reads: Sequence[Path],
    writes: Path,
) -> Iterator["Pool"]:
    """Workers that have each called `make` once, after finding the files and the folder."""
    require("cluster", "ray")
    from relume.jobs.cluster import connection, host, pool

    with (
        connection.connected(address),
        host.needs(reads, writes) as needs,
        contextlib.closing(pool.Pool(make, seating, needs)) as workers,
    ):
        workers.start()
        yield workers


def _same(function: Callable[[int], None], _: Seat) -> Callable[[int], None]:
    return function


@contextlib.contextmanager
def on_every_core(
    address: str,
    function: Callable[[int], None],
    count: int,
    reads: Sequence[Path],
    *,
    writes: Path,
    most: int | None,
) -> Iterator[Iterator[None]]:
    """Calls `function` with each number under `count`, on `most` cores of each machine."""
    make, seating = functools.partial(_same, function), functools.partial(by_core, most=most)
    with spread(address, make, seating, reads=reads, writes=writes) as pool:
        yield pool.map(operator.call, zip(range(count)))
