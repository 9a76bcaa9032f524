"""The orders in which NVIDIA's records hold matrices, priors and a window's tokens."""

from typing import NamedTuple

import numpy as np

from relume.arrays import Array

SLOTS = np.arange(64).reshape(2, 2, 4, 4).transpose(0, 2, 1, 3).ravel()
"""The slot of each token, listed row by row. Slots go by 4x4 quadrant, and then by row."""
TOKENS = np.argsort(SLOTS)  # the inverse


class Tiling(NamedTuple):
    """Tensor-core fragments: tiles of 16 columns, which go row by row.

    A stack of matrices is therefore packed like one tall matrix.
    """

    tile: tuple[int, ...]  # a tile's axes as stored
    axes: tuple[int, ...]  # from those, after the two that count tiles, to rows and columns

    def unpack(self, stored: Array, shape: tuple[int, ...]) -> Array:
        tiles = stored.reshape(-1, shape[-1] // 16, *self.tile)
        return tiles.transpose(self.axes).copy().reshape(shape)

    def pack(self, matrix: Array) -> Array:
        stored = (-1, matrix.shape[-1] // 16, *self.tile)
        tiles = matrix.reshape([stored[axis] for axis in self.axes])
        return tiles.transpose(np.argsort(self.axes)).ravel()


FP8_TILES = Tiling((8, 4, 2, 4, 2), (0, 5, 3, 6, 1, 4, 2))
HALF_TILES = Tiling((8, 4, 2, 2, 2), (0, 5, 3, 6, 1, 4, 2))
PRIOR_TILES = Tiling((8, 4, 2, 2, 2), (0, 5, 2, 1, 4, 3, 6))
