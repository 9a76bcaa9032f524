"""Padding a repeating picture with itself, and folding the padding back in."""

import numpy as np

from relume.frame.either import Picture, beside, contiguous, copied, taken

MARGIN = 64  # on every side, so that the network sees what lies across each edge
_FADE = 16  # pixels on each side of an edge


def padded(picture: Picture, margin: int = MARGIN) -> Picture:
    for axis in (1, 0):
        length = picture.shape[axis]
        picture = taken(picture, np.arange(-margin, length + margin) % length, axis)
    return picture


def folded(edit: Picture) -> Picture:
    """From the edit of a padded picture, [H, W, 3], to an edit that repeats.

    Noise and the grid of windows do not repeat, so the margin holds a second, slightly different
    edit for the pixels near each edge. Fading between the two leaves no step at the edge.
    """
    for _ in range(2):
        end = len(edit) - MARGIN
        inner = copied(edit[MARGIN:end])
        if fade := min(_FADE, len(inner) // 2):
            other = (0.5 - (np.arange(fade, dtype=np.float32) + 0.5) / (2 * fade))[:, None, None]
            falling, rising = beside(edit, np.stack([other, other[::-1]]))
            inner[:fade] += falling * (edit[end : end + fade] - inner[:fade])
            inner[-fade:] += rising * (edit[MARGIN - fade : MARGIN] - inner[-fade:])
        edit = inner.swapaxes(0, 1)
    return contiguous(edit)
