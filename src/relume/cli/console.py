"""Messages and progress, all on stderr."""

import contextlib
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from relume.cli.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

Report = Callable[[int, int | None], None]
_SECONDS_BETWEEN_LINES = 10


def say(message: str) -> None:
    """One line."""
    print(printable(message), file=sys.stderr)


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            say(f"relume: {'note' if record.levelno < logging.WARNING else 'warning'}: {message}")


def show_warnings() -> None:
    logger = logging.getLogger("relume")
    logger.handlers = [_Warnings()]
    logger.setLevel(logging.INFO)
    # Libraries warn of odd metadata, say, with a line of their source that means nothing to a user.
    warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)


def _new_bar(label: str) -> "Progress":
    from rich import console, progress

    bar = progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
    )
    bar.add_task(label, total=None)
    return bar


@contextlib.contextmanager
def progress(label: str) -> Iterator[Report]:
    """A bar on a terminal, from the first report on. In a log file, a line now and then."""
    bar: Progress | None = None
    last_line = time.monotonic()

    def report(done: int, total: int | None) -> None:
        nonlocal bar, last_line
        if sys.stderr.isatty():
            bar = bar or stack.enter_context(_new_bar(label))
            bar.update(bar.task_ids[0], completed=done, total=total)
        elif done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"{label} {done}/{total or '?'}")

    with contextlib.ExitStack() as stack:
        yield report
