"""Sharing out rows among threads, in pieces whose intermediate values stay small."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from relume.arrays import Array

_PIECE = 1 << 17  # input values


class Team(ThreadPoolExecutor):
    """NumPy and the product both release the GIL."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.threads = threads

    def by_row(self, step: Callable[..., Array], *arrays: Array, row_values: int = 0) -> Array:
        """`step(*arrays)`, where no row of the result depends on another row of the arrays."""
        count = len(arrays[0])
        rows = max(1, min(_PIECE // max(arrays[0][0].size, row_values), -(-count // self.threads)))

        def piece(first: int) -> Array:
            with np.errstate(over="ignore", invalid="ignore"):  # halves overflow by design
                return step(*(array[first : first + rows] for array in arrays))

        firsts = range(0, count, rows)
        result = np.empty(0)
        for first, part in zip(firsts, self.map(piece, firsts), strict=True):
            if not first:
                result = np.empty((count, *part.shape[1:]), part.dtype)
            result[first : first + rows] = part
        return result

    def by_token(self, step: Callable[..., Array], *grids: Array) -> Array:
        """The same for grids [H, W, C], whose tokens `step` gets as rows."""
        result = self.by_row(step, *(grid.reshape(-1, grid.shape[2]) for grid in grids))
        return result.reshape(*grids[0].shape[:2], *result.shape[1:])
