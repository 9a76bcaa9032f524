"""Prefetching and asynchronous writing, each on a thread of its own, while the caller renders.

Both keep the order of the items, hold at most `depth` of them, and raise a thread's error in the
caller. Leaving the block, also on Ctrl-C, waits for the one item in progress and drops the rest.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_END: Any = object()


@contextlib.contextmanager
def _thread(name: str) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(1, name)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def prefetch(items: Iterable[T], depth: int) -> Iterator[Iterator[T]]:
    """The same items, made before they are asked for."""
    source = iter(items)

    def made() -> Iterator[T]:
        pending = deque(pool.submit(next, source, _END) for _ in range(depth))
        while (item := pending.popleft().result()) is not _END:
            pending.append(pool.submit(next, source, _END))
            yield item

    with _thread("relume-read") as pool:
        yield made()


class Peekable(Generic[T]):
    """Items whose next one can be looked at. It is not asked for until then."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items
        self._next: list[T] = []

    def peek(self) -> T | None:
        self._next = self._next or list(itertools.islice(self._items, 1))
        return self._next[0] if self._next else None

    def take(self) -> T:
        return self._next.pop() if self._next else next(self._items)


@contextlib.contextmanager
def async_writer(consume: Callable[[T], None], depth: int) -> Iterator[Callable[[T], None]]:
    """A stand-in for `consume` that returns at once. All is consumed when the block succeeds."""
    pending: deque[Future[None]] = deque()

    def after(earlier: Future[None] | None, item: T) -> None:
        if earlier:
            earlier.result()  # nothing is written after a failure
        consume(item)

    def put(item: T) -> None:
        while pending and (len(pending) >= depth or pending[0].done()):
            pending.popleft().result()
        pending.append(pool.submit(after, pending[-1] if pending else None, item))

    with _thread("relume-write") as pool:
        yield put
        while pending:
            pending.popleft().result()
