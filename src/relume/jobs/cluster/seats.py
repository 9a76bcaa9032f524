"""How many workers a machine gets, and what each may use."""

from collections.abc import Callable
from typing import NamedTuple

from relume.errors import RelumeError


class Seat(NamedTuple):
    cores: float  # reserved for it
    gpus: int
    threads: int
    device: str


Seating = Callable[[int, int], list[Seat]]
"""From a machine's cores and GPUs."""


def by_device(cores: int, gpus: int, *, device: str, threads: int | None) -> list[Seat]:
    """One for each GPU, or else one for the machine."""
    kind = device.partition(":")[0]
    if kind not in ("auto", "cpu", "cuda"):
        raise RelumeError(f"device is {device!r}. On a cluster, choose auto, cpu or cuda.")
    if gpus and kind != "cpu":  # Ray shows each worker its own GPU alone
        share = min(threads or cores, cores // gpus)
        return [Seat(share, 1, threads or max(share, 1), kind)] * gpus
    if cores and kind != "cuda":
        return [Seat(min(threads or cores, cores), 0, threads or cores, "cpu")]
    return []


def by_core(cores: int, _: int, *, most: int | None) -> list[Seat]:
    return [Seat(1, 0, 1, "cpu")] * min(most or cores, cores)
