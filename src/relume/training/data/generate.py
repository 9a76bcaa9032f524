"""What filling a pair set and a clip set share: its manifest, its assets and worker processes."""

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

from relume.errors import RelumeError
from relume.files import atomic_write
from relume.training.allocator import keep_freed_memory
from relume.training.data.dataset import TRAIN, Dataset
from relume.training.scenes.library import LOOK, Library

ParallelMap = Callable[
    [Callable[[int], None], int, list[Path]], contextlib.AbstractContextManager[Iterator[None]]
]
"""Calls a function, which reads those files, with each number under a count."""


class Assets(NamedTuple):
    pack: Path
    variety: float


def begin(dataset: Dataset) -> None:
    """Write the manifest. A folder that was begun must have the same one."""
    folder = dataset.folder
    if (folder / dataset.manifest).exists():
        found = dataset.open(folder)
        if found.settings.get("look") != LOOK:
            raise RelumeError(
                f"{folder} holds a set of another kind, which cannot be added to. Choose another "
                "folder; `relume train` takes several."
            )
        if found != dataset:
            raise RelumeError(
                f"{folder} was made with other settings or assets ({found.settings}, not "
                f"{dataset.settings}). Repeat those, or choose another folder."
            )
    elif any((folder / name).exists() for name in ("pairs.json", "clips.json", "input", TRAIN)):
        raise RelumeError(f"{folder} holds pairs or clips of another kind. Choose another folder.")
    dataset.save()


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
