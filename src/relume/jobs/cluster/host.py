"""What runs in each of a cluster's workers."""

import contextlib
import importlib.metadata
import logging
import os
import pickle
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from relume.errors import RelumeError
from relume.jobs.cluster.seats import Seat

_MOST_CHECKED = 1000  # files, spread over the list


@dataclass(frozen=True)
class Needs:
    """What a worker must see as the job's own process does."""

    version: str
    folder: Path  # the working one, which relative paths start from
    sizes: dict[Path, int]
    token: Path  # a new file, so a folder that only has the same name will not do


def _version() -> str:
    try:
        return importlib.metadata.version("relume")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def _size(path: Path) -> int | None:
    try:
        with path.open("rb") as file:
            return file.seek(0, os.SEEK_END)
    except OSError:
        return None


@contextlib.contextmanager
def needs(reads: Sequence[Path], writes: Path) -> Iterator[Needs]:
    checked = [*reads[:: 1 + len(reads) // _MOST_CHECKED], *reads[-1:]]
    sizes = {path: size for path in checked if path.is_file() and (size := _size(path)) is not None}
    token = writes / f".relume-{secrets.token_hex(6)}.partial"
    token.touch()
    try:
        yield Needs(_version(), Path.cwd(), sizes, token)
    finally:
        token.unlink(missing_ok=True)


def _unreachable(what: str, path: Path) -> RelumeError:
    return RelumeError(
        f"It cannot {what} {path}. Put the input and the output on storage that every worker has "
        "under the same path."
    )


def check(needs: Needs) -> None:
    if _version() != needs.version:
        raise RelumeError(f"It has Relume {_version()}. Install version {needs.version} there.")
    with contextlib.suppress(OSError):  # which matters only to relative paths, checked next
        os.chdir(needs.folder)
    for path, size in needs.sizes.items():
        if _size(path) != size:
            raise _unreachable("read", needs.folder / path)
    try:
        needs.token.stat()
        tempfile.TemporaryFile(dir=needs.token.parent).close()
    except OSError as error:
        raise _unreachable("write in", needs.folder / needs.token.parent) from error


class Reply(NamedTuple):
    value: Any
    error: RelumeError | OSError | None
    notes: list[tuple[int, str]]  # what it logged: levels and messages


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.notes: dict[tuple[int, str], None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.notes[record.levelno, record.getMessage()] = None


def _reply(work: Callable[[], object]) -> Reply:
    """Errors that a user can cause go back as they are, without Ray's wrapping."""
    handler, logger = _Notes(), logging.getLogger("relume")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        return Reply(work(), None, list(handler.notes))
    except (RelumeError, OSError) as error:
        return Reply(None, error, list(handler.notes))


class Host:
    def start(self, needs: Needs, make: bytes, seat: Seat) -> Reply:
        """`make` comes from the job's process as a pickle, opened once the versions agree."""

        def work() -> None:
            check(needs)
            self._guest = pickle.loads(make)(seat)

        return _reply(work)

    def call(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> Reply:
        return _reply(lambda: function(self._guest, *arguments))
