"""From frames of any size to those that an engine takes, and back, with no shift."""

from dataclasses import dataclass

import numpy as np

from relume.arrays import Array
from relume.media import resampling
from relume.network.geometry import Size

_LEAST_SIDE = 32
_MOST_PADDING = 64  # enough for an exact fit of every side under the least
_SLACK = 0.01  # output pixels, at the far edge


def enlarged(size: tuple[int, int], factor: float) -> Size:
    return Size(*(round(side * factor) for side in size))


def _fit(side: int, output: int) -> tuple[int, int, int]:
    """The padded side, the even side that an engine makes of it, and the part that is kept.

    Padding must keep the scale. Where none does, one pixel too many is made, to be resampled.
    """
    least = max(side, _LEAST_SIDE)
    for padded in range(least, least + _MOST_PADDING):
        made = 2 * round(padded * output / side / 2)
        if abs(made * side / padded - output) <= _SLACK:
            return padded, made, output
    return side, output + 1, output + 1


@dataclass(frozen=True)
class Geometry:
    output: Size
    padded: Size
    made: Size
    kept: Size

    @classmethod
    def of(cls, frame: Size, factor: float) -> "Geometry":
        output = enlarged(frame, factor)
        return cls(output, *map(Size, *map(_fit, frame, output)))

    def pad(self, picture: Array) -> Array:
        below, right = np.subtract(self.padded[::-1], picture.shape[:2])
        if below or right:
            margins = (0, below), (0, right), (0, 0)
            picture = np.pad(picture, margins[: picture.ndim], "edge")
        return np.ascontiguousarray(picture)

    def crop(self, made: Array) -> Array:
        return resampling.smooth(made[: self.kept.height, : self.kept.width], self.output)
