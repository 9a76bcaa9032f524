"""What both networks need of the CPU kernels: an instruction set, threads and packed memory."""

import math
import os

import numpy as np

from relume.arrays import Array
from relume.backends.cpu import _kernels
from relume.errors import RelumeError


def instruction_set() -> _kernels.InstructionSet:
    """The best set that this CPU has, or the one that RELUME_ISA names."""
    usable = {option.name: option for option in _kernels.usable_instruction_sets()}
    name = os.environ.get("RELUME_ISA") or next(iter(usable))
    if name not in usable:
        raise RelumeError(
            f"RELUME_ISA is {name!r}, but this CPU runs only {', '.join(usable)}. "
            "Set it to one of those, or unset it."
        )
    return usable[name]


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._start()

    def _start(self) -> None:
        try:
            self._pool, self._process = _kernels.Pool(self._threads), os.getpid()
        except (RuntimeError, MemoryError) as error:
            raise RelumeError(
                f"Cannot start {self._threads} threads ({error}). Ask for fewer."
            ) from error

    @property
    def pool(self) -> _kernels.Pool:
        if self._process != os.getpid():  # a forked process inherits no threads
            self._start()
        return self._pool


_LINE = 16  # float32 values per cache line


def aligned(shape: tuple[int, ...]) -> Array:
    """Float32 zeros that start on a cache line."""
    count = math.prod(shape)
    memory = np.zeros(count + _LINE, np.float32)
    start = -memory.ctypes.data // 4 % _LINE
    return memory[start : start + count].reshape(shape)


def empty_panels(matrices: Array, pack: int) -> Array:
    count, inputs, outputs = matrices.shape
    return aligned((count, outputs // _kernels.PANEL, inputs // pack, _kernels.PANEL))


def pack_matrices(values: Array, pack: int, by_output: bool = False) -> Array:
    values = values.reshape(-1, *values.shape[-2:])
    packed = empty_panels(values, pack)
    _kernels.pack_matrices(values, packed, pack, by_output)
    return packed
