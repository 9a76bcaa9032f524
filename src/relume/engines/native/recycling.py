"""Large arrays whose memory is used again, so that a stream of frames allocates nothing."""

import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

from relume.arrays import Array


class _Lease:
    """What an array and all its views keep alive, as their base."""

    def __init__(self, memory: Array) -> None:
        self.memory, self.__array_interface__ = memory, memory.__array_interface__


class Recycler:
    """Makes the arrays of one purpose. Memory comes back when nothing refers to it any more."""

    def __init__(self) -> None:
        # A stream holds one array while it makes the next, so one spare is enough.
        self._spare: deque[Array] = deque(maxlen=1)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        if memory.size != size:
            memory = np.empty(size, np.uint8)
        lease = _Lease(memory.view(dtype).reshape(shape))
        weakref.finalize(lease, self._spare.append, memory)
        return np.asarray(lease)
