"""Padding a repeating picture with itself, and folding the padding back in."""

import numpy as np

from relume.arrays import Array

MARGIN = 64  # on every side, so that the network sees what lies across each edge
_FADE = 16  # pixels on each side of an edge


def padded(picture: Array, margin: int = MARGIN) -> Array:
    return np.pad(picture, [(margin, margin)] * 2 + [(0, 0)] * (picture.ndim - 2), mode="wrap")


def folded(edit: Array) -> Array:
    """From the edit of a padded picture, [H, W, 3], to an edit that repeats.

    Noise and the grid of windows do not repeat, so the margin holds a second, slightly different
    edit for the pixels near each edge. Fading between the two leaves no step at the edge.
    """
    for _ in range(2):
        end = len(edit) - MARGIN
        inner = edit[MARGIN:end].copy()
        if fade := min(_FADE, len(inner) // 2):
            other = (0.5 - (np.arange(fade, dtype=np.float32) + 0.5) / (2 * fade))[:, None, None]
            inner[:fade] += other * (edit[end : end + fade] - inner[:fade])
            inner[-fade:] += other[::-1] * (edit[MARGIN - fade : MARGIN] - inner[-fade:])
        edit = inner.swapaxes(0, 1)
    return np.ascontiguousarray(edit)
