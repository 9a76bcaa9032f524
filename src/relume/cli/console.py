"""Messages and progress on stderr, and tables on stdout."""

import contextlib
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from relume.logs import MessageHandler

if TYPE_CHECKING:
    from rich.progress import Progress

Report = Callable[[int, int | None], None]
_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """Control characters from a file or its name are shown, and never reach the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """One line."""
    print(printable(message), file=sys.stderr)


def _echo(level: int, message: str) -> None:
    say(f"relume: {'note' if level < logging.WARNING else 'warning'}: {message}")


def show_warnings() -> None:
    MessageHandler(_echo).install()
    logger = logging.getLogger("relume")
    # Libraries warn of odd metadata, say, with a line of their source that means nothing to a user.
    warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    text_columns: int,
    first_width: int | None = None,
) -> None:
    """The columns after the first `text_columns` hold numbers."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [
        Column(name, justify="left" if index < text_columns else "right")
        for index, name in enumerate(header)
    ]
    columns[0].max_width = first_width
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(width=110, highlight=False, markup=False).print(table)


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
