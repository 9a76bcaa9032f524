"""Bringing the warnings of the logger "relume" to the page."""

import contextlib
import logging
import threading
from collections.abc import Iterator


class Notes(logging.Handler):
    """Gives each message to the task whose thread logged it."""

    def __init__(self) -> None:
        super().__init__()
        self._by_thread: dict[int | None, list[str]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        notes = self._by_thread.get(record.thread, self._by_thread.get(None))
        if notes is not None and (message := record.getMessage()) not in notes:
            notes.append(message)

    @contextlib.contextmanager
    def collect(self, *, helpers: bool = False) -> Iterator[list[str]]:
        """With `helpers`, take what no other task claims: an export starts threads of its own."""
        key = None if helpers else threading.get_ident()
        notes = self._by_thread.setdefault(key, [])
        try:
            yield notes
        finally:
            del self._by_thread[key]

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        logger = logging.getLogger("relume")
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)
