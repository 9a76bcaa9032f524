"""Choosing a few of a sequence's frames, and naming many."""

import itertools
from collections.abc import Iterable, Iterator

from relume.jobs.plan import Task


def spread(tasks: list[Task], count: int) -> list[Task]:
    """The first, the last and some between."""
    places = {k * (len(tasks) - 1) // (count - 1) for k in range(count)}
    return [tasks[place] for place in sorted(places) if tasks]


def spans(pairs: Iterable[tuple[int, int]]) -> str:
    texts = [str(first) if first == last else f"{first} to {last}" for first, last in pairs]
    return ", ".join(texts[:10]) + ", ..." * (len(texts) > 10)


def _runs(numbers: list[int]) -> Iterator[tuple[int, int]]:
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        members = [number for _, number in run]
        yield members[0], members[-1]


def listed(numbers: Iterable[int]) -> str:
    return spans(_runs(sorted(numbers)))
