"""Per-pixel arithmetic on a few rows at a time, so that NumPy's temporaries stay in cache."""

from collections.abc import Callable

import numpy as np

from relume.arrays import Array

_BAND_PIXELS = 1 << 15


def by_bands(function: Callable[..., Array], *pictures: Array) -> Array:
    """`function(*pictures)`, for a function that treats each row alone."""
    height, width = pictures[0].shape[:2]
    rows = max(1, _BAND_PIXELS // width)
    first = function(*(picture[:rows] for picture in pictures))
    result = np.empty((height, *first.shape[1:]), first.dtype)
    result[:rows] = first
    for top in range(rows, height, rows):
        result[top : top + rows] = function(*(picture[top : top + rows] for picture in pictures))
    return result
