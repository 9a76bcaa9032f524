"""The temporary folder that holds one run's uploads, masks and exports."""

import contextlib
import os
import re
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil


def _prefix() -> str:
    # Machines and containers may share a folder, and a process's number means nothing to another.
    return f"relume-studio-{zlib.crc32(socket.gethostname().encode()):08x}-"


def _remove_abandoned() -> None:
    """A studio that was killed could not clean up, so the next one does."""
    for path in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        owner = re.fullmatch(rf"{_prefix()}(\d{{1,9}})-\w+", path.name)
        if owner and not psutil.pid_exists(int(owner[1])):
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def working_folder() -> Iterator[Path]:
    _remove_abandoned()
    prefix = f"{_prefix()}{os.getpid()}-"
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as name:
        yield Path(name)
