"""The processes that fill a pair set or a clip set with scenes, and the assets that they share."""

import contextlib
import functools
import multiprocessing
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cv2
import threadpoolctl

from relume.files import atomic_write
from relume.training.memory import keep_freed_memory
from relume.training.scenes.library import Library

Spread = Callable[
    [Callable[[int], None], int, list[Path]], contextlib.AbstractContextManager[Iterator[None]]
]
"""Calls a function, which reads those files, with each number under a count."""


class Assets(NamedTuple):
    pack: Path
    variety: float


def share_assets(pack: Path, folder: Path, variety: float, threads: int) -> Assets:
    """Copy the pack into a set, which all of a cluster's machines see, and build its library."""
    assets = Assets(folder / "assets.npz", variety)
    if not assets.pack.exists():
        with atomic_write(assets.pack) as partial:
            shutil.copyfile(pack, partial)
    with one_thread():
        Library.open(assets.pack, variety=variety, workers=threads)
    return assets


@functools.lru_cache(1)
def open_library(assets: Assets) -> Library:
    return Library.open(assets.pack, variety=assets.variety)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For OpenCV and BLAS, since each core has its own scene."""
    cv2.setNumThreads(1)
    with threadpoolctl.threadpool_limits(1):
        yield


@contextlib.contextmanager
def in_processes(
    workers: int, function: Callable[[int], None], count: int, _: list[Path]
) -> Iterator[Iterator[None]]:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), keep_freed_memory)
    try:
        yield pool.map(function, range(count))
    finally:
        pool.shutdown(cancel_futures=True)
