"""The one handler for the logger "relume": for the terminal, the studio and a cluster's workers."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

Messages = dict[str, int]
"""Each distinct message with its level, in the order in which they were logged."""


class MessageHandler(logging.Handler):
    """Collects messages for the task whose thread logged them. A repeated one counts once."""

    def __init__(self, echo: Callable[[int, str], None] | None = None) -> None:
        """`echo` is called with the level and the text of each new message, whoever logs it."""
        super().__init__()
        self._echo, self._echoed = echo, set[str]()
        self._by_thread: dict[int | None, Messages] = {}

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if self._echo and message not in self._echoed:
            self._echoed.add(message)
            self._echo(record.levelno, message)
        messages = self._by_thread.get(record.thread, self._by_thread.get(None))
        if messages is not None:
            messages.setdefault(message, record.levelno)

    @contextlib.contextmanager
    def collect(self, *, any_thread: bool = False) -> Iterator[Messages]:
        """This thread's messages. With `any_thread`, all that no other task collects."""
        key = None if any_thread else threading.get_ident()
        messages = self._by_thread.setdefault(key, {})
        try:
            yield messages
        finally:
            del self._by_thread[key]

    def install(self) -> None:
        """Make this the process's only handler, for notes as well as warnings."""
        logger = logging.getLogger("relume")
        logger.handlers = [self]
        logger.setLevel(logging.INFO)

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Listen beside the other handlers."""
        logger = logging.getLogger("relume")
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)
