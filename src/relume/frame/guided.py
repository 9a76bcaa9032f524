"""Enlarging an edit along the frame's edges, on arrays or tensors.

This is the fast guided filter (He and Sun, 2015) with a colour guide. Around each small pixel the
edit is fitted as a linear function of the colour. The functions are interpolated, and given the
frame's own colours. Unlike in the paper, each passes through its own pixel and is not averaged with
its neighbours, so the edit is not smoothed.

`native/guided.cpp` and `engines/triton/kernels/guided.py` are its twins.
"""

import itertools
from typing import NamedTuple

import numpy as np

from relume.frame.canvas import filters_for
from relume.frame.either import Picture, library, taken
from relume.frame.guides import size_of


class Fit(NamedTuple):
    """Where the colour varies too little to fit, the edit is taken to be light: a gain on it."""

    epsilon: float = 3e-4  # the variance below which that holds. Less amplifies the frame's noise.
    shade_floor: float = 0.05  # is added to the colour that a darkening edit is divided by
    glow_floor: float = 0.5  # more for a brightening one, or glow would bring out noise in blacks


FIT = Fit()
_WINDOW = {-1: 0.25, 0: 0.5, 1: 0.25}


def _shifted(picture: Picture, step: int, axis: int, repeats: bool) -> Picture:
    length = picture.shape[axis]
    places = np.arange(length) + step
    return taken(picture, places % length if repeats else places.clip(0, length - 1), axis)


def _slopes(edit: Picture, small: Picture, repeats: bool) -> list[Picture]:
    """For each of red, green and blue, how the edit changes with it: [h, w, 3]."""
    xp = library(edit)
    both = xp.concatenate([small, edit], -1)  # [h, w, 6]
    mean, *rows = (xp.zeros_like(both) for _ in range(4))  # rows of the normal equations
    for (down, wy), (across, wx) in itertools.product(_WINDOW.items(), repeat=2):
        step = _shifted(_shifted(both, down, 0, repeats), across, 1, repeats) - both
        mean += wy * wx * step
        for i, row in enumerate(rows):
            row += wy * wx * step[..., i, None] * step
    gain = edit / xp.where(edit < 0, small + FIT.shade_floor, small + FIT.glow_floor)
    for i, row in enumerate(rows):
        row -= mean[..., i, None] * mean
        row[..., i] += FIT.epsilon
        row[..., 3 + i] += FIT.epsilon * gain[..., i]
    for i in range(3):  # Gauss-Jordan. The matrix is positive definite, so it needs no pivoting.
        pivot = rows[i] / rows[i][..., i, None]
        rows = [pivot if j == i else row - row[..., i, None] * pivot for j, row in enumerate(rows)]
    return [row[..., 3:] for row in rows]


def enlarged(edit: Picture, small: Picture, colour: Picture, *, repeats: bool) -> Picture:
    """`edit` was made on `small`, which is `colour` shrunk. Both of those lie in 0..1."""
    slopes, size, bilinear = (
        _slopes(edit, small, repeats),
        size_of(colour),
        filters_for(edit).bilinear,
    )
    offset = edit - sum(slope * small[..., i, None] for i, slope in enumerate(slopes))
    total = bilinear(offset, size, repeats=repeats)
    for i, slope in enumerate(slopes):
        total += bilinear(slope, size, repeats=repeats) * colour[..., i, None]
    return total
